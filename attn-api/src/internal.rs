//! What attn-kit's own crates share. It is no part of the API, and may change in any release.

use crate::{Error, Result};

/// Refuses a `value` past its `limit`.
pub fn check_limit(what: &'static str, value: usize, limit: usize) -> Result<()> {
    if value > limit {
        return Err(Error::LimitExceeded { what, value, limit });
    }
    Ok(())
}

/// `Vec::with_capacity`, with an error where that would abort.
pub fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    Ok(values)
}

/// `Vec::reserve`, likewise.
pub fn try_reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = list.len().saturating_add(more).saturating_mul(size_of::<T>());
    list.try_reserve(more).map_err(|_| Error::OutOfMemory { bytes })
}

/// `Vec::push`, likewise.
pub fn try_push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    try_reserve(list, 1).map(|()| list.push(item))
}
