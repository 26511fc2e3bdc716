//! What attn-kit's own crates share. It is no part of the API, and may change in any release.

pub use crate::costs::TileCosts;
use crate::{Error, Result, limits};

/// Refuses a `value` past its `limit`.
pub fn check_limit(what: &'static str, value: usize, limit: usize) -> Result<()> {
    if value > limit {
        return Err(Error::LimitExceeded { what, value, limit });
    }
    Ok(())
}

/// Refuses queries of a shape that is past the limits. Adapters ask before they allocate outputs.
pub fn check_query_shape([batch, heads, rows, _]: [usize; 4]) -> Result<()> {
    check_limit("the number of positions", rows, limits::MAX_LENGTH)?;
    check_limit("the number of sequences", batch, limits::MAX_SEQUENCES)?;
    check_limit("the number of heads", heads, limits::MAX_HEADS)?;
    let all_rows = batch.saturating_mul(heads).saturating_mul(rows);
    check_limit("the number of query rows", all_rows, limits::MAX_ROWS)
}

/// `Vec::with_capacity`, with an error where that would abort.
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes, is_on_device: false })?;
    Ok(values)
}

/// `Vec::reserve`, likewise.
pub fn try_reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = list.len().saturating_add(more).saturating_mul(size_of::<T>());
    list.try_reserve(more).map_err(|_| Error::OutOfMemory { bytes, is_on_device: false })
}

/// `Vec::push`, likewise.
pub fn try_push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    try_reserve(list, 1).map(|()| list.push(item))
}

/// Fails unless `count` times `bytes_each` could be allocated now.
///
/// Sorting, collecting and other crates' tensors abort where memory runs out. This goes ahead of
/// them, with a bound on what they take. Less than 1 MiB is not asked about.
pub fn check_room(count: usize, bytes_each: usize) -> Result<()> {
    match count.saturating_mul(bytes_each) {
        ..0x10_0000 => Ok(()),
        // The optimiser may drop an allocation that nothing uses.
        bytes => try_with_capacity::<u8>(bytes).map(|room| drop(std::hint::black_box(room))),
    }
}
