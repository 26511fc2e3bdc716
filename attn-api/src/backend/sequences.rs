use std::sync::Arc;

use crate::attention::{Offsets, Options};
use crate::internal::check_room;
use crate::limits::{self, MAX_LENGTH, MAX_SEQUENCES};
use crate::{Error, PageTables, Result};

/// A list that doubles as it is collected, and its shared copy.
const LISTING_BYTES: usize = 3 * size_of::<Sequence>();

/// Where one sequence lies in the tensors, however the batch is stored.
///
/// Its query row `i` is `q[q_batch, head, q_start + i]`, and likewise in the outputs. Its key `j`
/// is `k[kv_batch, kv_head, kv_start + j]`, and likewise in `v`, unless the keys are
/// [paged](super::Problem::key_place).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence {
    index: u32,
    queries: Span,
    keys: Span,
    q_offset: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    batch: u32,
    start: u32,
    capacity: u32,
    len: u32,
}

impl Sequence {
    /// Its place in the batch.
    pub fn index(&self) -> usize {
        self.index as usize
    }

    /// Its index on the batch axis of the queries and outputs.
    pub fn q_batch(&self) -> usize {
        self.queries.batch as usize
    }

    /// Its first index on the position axis of the queries and outputs.
    pub fn q_start(&self) -> usize {
        self.queries.start as usize
    }

    /// The output rows that it owns. Those from [`q_len`](Self::q_len) on are padding: they get
    /// zeros and an LSE of `-inf`, sink or not, and their queries may hold anything.
    pub fn rows(&self) -> usize {
        self.queries.capacity as usize
    }

    /// The queries in use.
    pub fn q_len(&self) -> usize {
        self.queries.len as usize
    }

    /// The position of its first query.
    pub fn q_offset(&self) -> i32 {
        self.q_offset
    }

    /// Its index on the batch axis of the keys and values.
    pub fn kv_batch(&self) -> usize {
        self.keys.batch as usize
    }

    /// Its first index on the position axis of the keys and values.
    pub fn kv_start(&self) -> usize {
        self.keys.start as usize
    }

    /// The keys in use. Slots after them may hold anything.
    pub fn kv_len(&self) -> usize {
        self.keys.len as usize
    }
}

/// Every sequence of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Sequences {
    /// Alike but for their batch index, which takes no memory for each.
    Uniform { first: Sequence, count: usize },
    Listed {
        all: Arc<[Sequence]>,
        ragged_queries: bool,
        ragged_keys: bool,
        /// The most rows, and the most keys.
        longest: [usize; 2],
    },
}

impl Sequences {
    pub(crate) fn new(options: &Options, q_shape: [usize; 4], k_shape: [usize; 4]) -> Result<Self> {
        let queries = Side {
            names: ["q", "ragged_queries", "q_lens"],
            shape: q_shape,
            bounds: options.q_bounds.as_deref(),
            lens: options.q_lens.as_deref(),
            pages: None,
        };
        let keys = Side {
            names: ["k", "ragged_keys", "kv_lens"],
            shape: k_shape,
            bounds: options.kv_bounds.as_deref(),
            lens: options.kv_lens.as_deref(),
            pages: options.pages.as_ref(),
        };
        let (count, key_count) = (queries.count()?, keys.count()?);
        if key_count != count && keys.pages.is_some() {
            let reason = format!("there are {key_count} tables, but q holds {count} sequences");
            return Err(Error::option("paged", reason));
        }
        if key_count != count {
            let reason = format!("it holds {key_count} sequences, but q holds {count}");
            return Err(Error::tensor("k", reason));
        }
        if let Some(bounds) = queries.bounds.filter(|b| (b[0], b[count]) != (0, q_shape[2])) {
            let (first, last, total) = (bounds[0], bounds[count], q_shape[2]);
            let reason = format!("the bounds span {first}..{last}, but q has positions 0..{total}");
            return Err(Error::option("ragged_queries", reason));
        }
        let mut is_uniform = queries.is_uniform() && keys.is_uniform();
        if let Some(Offsets::Each(offsets)) = &options.q_offsets {
            check_count("q_offsets", offsets.len(), count)?;
            is_uniform = false;
        }

        let sequence = |index: usize| {
            let (queries, keys) = (queries.span(index)?, keys.span(index)?);
            let offset = match &options.q_offsets {
                None => i64::from(keys.len) - i64::from(queries.len),
                Some(Offsets::Same(offset)) => *offset,
                Some(Offsets::Each(offsets)) => offsets[index],
            };
            Ok(Sequence { index: index as u32, queries, keys, q_offset: checked_offset(offset)? })
        };
        if is_uniform {
            return Ok(Self::Uniform { first: sequence(0)?, count });
        }
        check_room(count, LISTING_BYTES)?;
        let ragged = [queries.bounds.is_some(), keys.bounds.is_some()];
        Ok(Self::listed((0..count).map(sequence).collect::<Result<_>>()?, ragged))
    }

    /// The same queries, each sequence with the number of keys and the offset that `keys` gives.
    /// `is_same` says that it treats sequences of equal lengths alike.
    pub(super) fn with_keys(
        &self,
        is_same: bool,
        keys: impl Fn(&Sequence) -> (usize, i64),
    ) -> Result<Self> {
        let changed = |old: Sequence| {
            let (len, offset) = keys(&old);
            Ok(Sequence {
                keys: Span { len: len as u32, ..old.keys },
                q_offset: checked_offset(offset)?,
                ..old
            })
        };
        match *self {
            Self::Uniform { first, count } if is_same => {
                Ok(Self::Uniform { first: changed(first)?, count })
            }
            _ => {
                check_room(self.len(), LISTING_BYTES)?;
                let all = (0..self.len()).map(|index| changed(self.get(index)));
                Ok(Self::listed(all.collect::<Result<_>>()?, self.ragged()))
            }
        }
    }

    fn listed(all: Arc<[Sequence]>, [ragged_queries, ragged_keys]: [bool; 2]) -> Self {
        let most = |size: fn(&Sequence) -> usize| all.iter().map(size).max().unwrap_or(0);
        let longest = [most(Sequence::rows), most(Sequence::kv_len)];
        Self::Listed { all, ragged_queries, ragged_keys, longest }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Uniform { count, .. } => *count,
            Self::Listed { all, .. } => all.len(),
        }
    }

    pub(crate) fn get(&self, index: usize) -> Sequence {
        match self {
            Self::Uniform { first, count } => {
                assert!(index < *count, "no sequence {index} in a batch of {count}");
                let batch = index as u32;
                let (queries, keys) =
                    (Span { batch, ..first.queries }, Span { batch, ..first.keys });
                Sequence { index: batch, queries, keys, ..*first }
            }
            Self::Listed { all, .. } => all[index],
        }
    }

    /// The most rows, and the most keys, of any sequence.
    pub(crate) fn longest(&self) -> [usize; 2] {
        match self {
            Self::Uniform { count: 0, .. } => [0; 2],
            Self::Uniform { first, .. } => [first.rows(), first.kv_len()],
            Self::Listed { longest, .. } => *longest,
        }
    }

    /// Whether the queries, and whether the keys, are packed.
    pub(crate) fn ragged(&self) -> [bool; 2] {
        match *self {
            Self::Uniform { .. } => [false; 2],
            Self::Listed { ragged_queries, ragged_keys, .. } => [ragged_queries, ragged_keys],
        }
    }
}

/// The queries' or the keys' half of the description.
struct Side<'a> {
    /// Of the tensor, the bounds and the lengths.
    names: [&'static str; 3],
    shape: [usize; 4],
    bounds: Option<&'a [usize]>,
    lens: Option<&'a [usize]>,
    pages: Option<&'a PageTables>,
}

impl Side<'_> {
    fn is_uniform(&self) -> bool {
        self.bounds.is_none() && self.lens.is_none() && self.pages.is_none()
    }

    /// Checks the lists, and counts the sequences.
    fn count(&self) -> Result<usize> {
        let [tensor, bounds_name, lens_name] = self.names;
        let [batch, _, positions, _] = self.shape;
        limits::check("the number of positions", positions, MAX_LENGTH)?;
        if let Some(pages) = self.pages {
            if self.bounds.is_some() || self.lens.is_some() {
                let other = if self.bounds.is_some() { bounds_name } else { lens_name };
                return Err(Error::option(other, "page tables already give the keys' lengths"));
            }
            return pages.check_pool(batch, positions).map(|()| pages.lens().len());
        }
        let count = match self.bounds {
            None => batch,
            Some(_) if batch != 1 => {
                let reason = format!("a ragged tensor has a batch size of 1, not {batch}");
                return Err(Error::tensor(tensor, reason));
            }
            Some([]) => return Err(Error::option(bounds_name, "there are no bounds")),
            Some(bounds @ [.., last]) => {
                if let Some(pair) = bounds.windows(2).find(|pair| pair[0] > pair[1]) {
                    let reason = format!("the bounds fall from {} to {}", pair[0], pair[1]);
                    return Err(Error::option(bounds_name, reason));
                }
                if *last > positions {
                    let reason = format!("bound {last} is past {tensor}'s {positions} positions");
                    return Err(Error::option(bounds_name, reason));
                }
                bounds.len() - 1
            }
        };
        limits::check("the number of sequences", count, MAX_SEQUENCES)?;
        self.lens.map_or(Ok(()), |lens| check_count(lens_name, lens.len(), count))?;
        Ok(count)
    }

    fn span(&self, index: usize) -> Result<Span> {
        if let Some(pages) = self.pages {
            let len = pages.lens()[index] as u32;
            return Ok(Span { batch: 0, start: 0, capacity: len, len });
        }
        let (batch, start, capacity) = match self.bounds {
            Some(bounds) => (0, bounds[index], bounds[index + 1] - bounds[index]),
            None => (index, 0, self.shape[2]),
        };
        let len = self.lens.map_or(capacity, |lens| lens[index]);
        if len > capacity {
            let [tensor, _, lens_name] = self.names;
            let reason =
                format!("sequence {index} has length {len}, but {tensor} holds {capacity}");
            return Err(Error::option(lens_name, reason));
        }
        let [batch, start, capacity, len] = [batch, start, capacity, len].map(|n| n as u32);
        Ok(Span { batch, start, capacity, len })
    }
}

fn checked_offset(offset: i64) -> Result<i32> {
    let size = usize::try_from(offset.unsigned_abs()).unwrap_or(usize::MAX);
    limits::check("the size of a query offset", size, MAX_LENGTH).map(|()| offset as i32)
}

fn check_count(option: &'static str, given: usize, sequences: usize) -> Result<()> {
    if given != sequences {
        return Err(Error::option(option, format!("{given} values for {sequences} sequences")));
    }
    Ok(())
}
