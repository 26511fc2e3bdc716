use std::sync::Arc;

use crate::internal::{check_room, try_with_capacity};
use crate::limits::{self, MAX_LENGTH, MAX_SEQUENCES, MAX_TABLE_LENGTH};
use crate::{Error, Result};

/// The pages that hold each sequence's keys, and how many keys it has.
///
/// Key `j` lies in slot `j % page_size` of page `table[j / page_size]`. Sequences may share pages.
/// The tables are checked once, here. Clones share them, and compare in constant time, so make one
/// for each step and give it to every layer.
#[derive(Clone, Debug)]
pub struct PageTables(Arc<Tables>);

#[derive(Debug, PartialEq, Eq)]
struct Tables {
    page_size: usize,
    lens: Vec<usize>,
    /// Table `n` is `ids[starts[n]..starts[n + 1]]`.
    starts: Vec<usize>,
    ids: Vec<u32>,
    /// The highest id, and a sequence that has it.
    highest: Option<(u32, usize)>,
}

impl PageTables {
    /// One table and one length for each sequence. Entries past a sequence's length are dropped
    /// unread, so they may hold anything.
    pub fn new(
        page_size: usize,
        tables: impl IntoIterator<Item = impl AsRef<[u32]>>,
        lens: &[usize],
    ) -> Result<Self> {
        let invalid = |reason: String| Error::option("page tables", reason);
        if page_size == 0 {
            return Err(invalid("a page needs at least one slot".into()));
        }
        limits::check("the number of sequences", lens.len(), MAX_SEQUENCES)?;
        let longest = lens.iter().copied().max().unwrap_or(0);
        limits::check("the number of positions", longest, MAX_LENGTH)?;
        let count = lens.iter().map(|len| len.div_ceil(page_size)).fold(0, usize::saturating_add);
        limits::check("the number of page ids", count, MAX_TABLE_LENGTH)?;
        check_room(lens.len(), 4 * size_of::<usize>())?;
        let (mut starts, mut ids, mut highest) = (vec![0], try_with_capacity(count)?, None);
        let mut tables = tables.into_iter();
        for (sequence, &len) in lens.iter().enumerate() {
            let missing = || invalid(format!("{sequence} tables for {} lengths", lens.len()));
            let table = tables.next().ok_or_else(missing)?;
            let (table, needed) = (table.as_ref(), len.div_ceil(page_size));
            let live = table.get(..needed).ok_or_else(|| {
                invalid(format!(
                    "sequence {sequence} has length {len}, but its table has {} pages of {page_size}",
                    table.len()
                ))
            })?;
            highest = highest.max(live.iter().copied().reduce(u32::max).map(|id| (id, sequence)));
            ids.extend_from_slice(live);
            starts.push(ids.len());
        }
        if tables.next().is_some() {
            return Err(invalid(format!("there are more tables than the {} lengths", lens.len())));
        }
        Ok(Self(Arc::new(Tables { page_size, lens: lens.to_vec(), starts, ids, highest })))
    }

    /// The slots in a page.
    #[inline]
    pub fn page_size(&self) -> usize {
        self.0.page_size
    }

    /// The keys of each sequence.
    pub fn lens(&self) -> &[usize] {
        &self.0.lens
    }

    /// The pages that one sequence has in use.
    ///
    /// # Panics
    ///
    /// If there is no such sequence.
    #[inline]
    pub fn table(&self, sequence: usize) -> &[u32] {
        &self.0.ids[self.0.starts[sequence]..self.0.starts[sequence + 1]]
    }

    /// Every [`table`](Self::table), end to end.
    pub fn ids(&self) -> &[u32] {
        &self.0.ids
    }

    /// Where one sequence's table starts in [`ids`](Self::ids).
    ///
    /// # Panics
    ///
    /// If `sequence` is past the number of sequences.
    pub fn start(&self, sequence: usize) -> usize {
        self.0.starts[sequence]
    }

    pub(crate) fn check_pool(&self, pages: usize, page_size: usize) -> Result<()> {
        let reason = match self.0.highest {
            _ if page_size != self.page_size() => {
                format!("they have pages of {}, but k has pages of {page_size}", self.page_size())
            }
            Some((id, sequence)) if id as usize >= pages => {
                format!("sequence {sequence} has page {id}, but the pool has {pages} pages")
            }
            _ => return Ok(()),
        };
        Err(Error::option("page tables", reason))
    }
}

impl PartialEq for PageTables {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Eq for PageTables {}
