//! Which pages each sequence holds. Nothing here touches a device.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::internal::check_room;
use crate::{Error, PageCopy, PageTables, Result};

/// Names a sequence of one [`KvCache`](super::KvCache). No name is ever used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sequence #{}", self.0)
    }
}

#[derive(Clone, Default)]
struct Held {
    pages: Vec<u32>,
    len: usize,
}

pub(super) struct Allocator {
    page_size: usize,
    /// The number of sequences that hold each page.
    holders: Vec<usize>,
    /// Pages are taken from the end.
    free: Vec<u32>,
    sequences: HashMap<SequenceId, Held>,
}

/// How a batch of sequences would grow. It holds only while the allocator does not change.
pub(super) struct Growth {
    pub(super) ids: Vec<SequenceId>,
    pub(super) tables: PageTables,
    pub(super) copies: Vec<PageCopy>,
    pub(super) slots: Vec<u32>,
    pub(super) positions: Vec<usize>,
    /// Each sequence's part of the new tokens.
    pub(super) bounds: Vec<usize>,
    new_pages: usize,
}

fn unknown(id: SequenceId) -> Error {
    Error::option("sequence", format!("{id} was freed, or belongs to another cache"))
}

impl Allocator {
    pub(super) fn new(pages: usize, page_size: usize) -> Result<Self> {
        check_room(pages, size_of::<usize>() + size_of::<u32>())?;
        let free = (0..pages as u32).rev().collect();
        Ok(Self { page_size, holders: vec![0; pages], free, sequences: HashMap::new() })
    }

    pub(super) fn free_pages(&self) -> usize {
        self.free.len()
    }

    fn held(&self, id: SequenceId) -> Result<&Held> {
        self.sequences.get(&id).ok_or_else(|| unknown(id))
    }

    pub(super) fn len(&self, id: SequenceId) -> Result<usize> {
        Ok(self.held(id)?.len)
    }

    pub(super) fn tables(&self, ids: &[SequenceId]) -> Result<PageTables> {
        let held = ids.iter().map(|&id| self.held(id)).collect::<Result<Vec<_>>>()?;
        let lens: Vec<usize> = held.iter().map(|held| held.len).collect();
        PageTables::new(self.page_size, held.iter().map(|held| &held.pages), &lens)
    }

    pub(super) fn add(&mut self) -> SequenceId {
        self.insert(Held::default())
    }

    pub(super) fn fork(&mut self, id: SequenceId) -> Result<SequenceId> {
        check_room(self.held(id)?.pages.len(), size_of::<u32>())?;
        Ok(self.insert(self.held(id)?.clone()))
    }

    fn insert(&mut self, held: Held) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        held.pages.iter().for_each(|&page| self.holders[page as usize] += 1);
        self.sequences.insert(id, held);
        id
    }

    pub(super) fn truncate(&mut self, id: SequenceId, len: usize) -> Result<()> {
        let held = self.sequences.get_mut(&id).ok_or_else(|| unknown(id))?;
        if len > held.len {
            return Err(Error::option(
                "length",
                format!("{id} has {} tokens, not {len}", held.len),
            ));
        }
        held.len = len;
        let dropped = held.pages.split_off(len.div_ceil(self.page_size));
        dropped.into_iter().rev().for_each(|page| self.release(page));
        Ok(())
    }

    pub(super) fn remove(&mut self, id: SequenceId) -> Result<()> {
        self.truncate(id, 0)?;
        self.sequences.remove(&id);
        Ok(())
    }

    fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
    }

    /// Whether new tokens would go into a page that another sequence holds too.
    ///
    /// It is copied even if all its holders are growing: the step may be abandoned, and a write in
    /// place could by then have overwritten the tokens of a longer holder.
    fn must_copy(&self, held: &Held, tokens: usize) -> bool {
        let is_shared = held.pages.last().is_some_and(|&page| self.holders[page as usize] > 1);
        tokens > 0 && is_shared && !held.len.is_multiple_of(self.page_size)
    }

    pub(super) fn pages_needed(&self, batch: &[(SequenceId, usize)]) -> Result<usize> {
        let mut seen = HashSet::with_capacity(batch.len());
        batch.iter().try_fold(0_usize, |needed, &(id, tokens)| {
            let held = self.held(id)?;
            if !seen.insert(id) {
                return Err(Error::option("sequence", format!("{id} is in the batch twice")));
            }
            let more = held.len.saturating_add(tokens).div_ceil(self.page_size) - held.pages.len();
            Ok(needed.saturating_add(more).saturating_add(self.must_copy(held, tokens).into()))
        })
    }

    pub(super) fn growth(&self, batch: &[(SequenceId, usize)]) -> Result<Growth> {
        let (needed, free, size) = (self.pages_needed(batch)?, self.free.len(), self.page_size);
        if needed > free {
            return Err(Error::CacheFull { needed, free });
        }
        // Each new token has a slot and a position, in lists that double, and each table is copied.
        let listed = batch.iter().map(|(id, tokens)| self.sequences[id].pages.len() / 2 + tokens);
        check_room(listed.sum(), 48)?;
        let mut unused = self.free.iter().rev().copied();
        let (mut copies, mut slots, mut positions) = (Vec::new(), Vec::new(), Vec::new());
        let (mut tables, mut lens, mut bounds) = (Vec::new(), Vec::new(), vec![0]);
        for &(id, tokens) in batch {
            let held = self.held(id)?;
            let (mut pages, len) = (held.pages.clone(), held.len + tokens);
            let copied = pages.pop_if(|_| self.must_copy(held, tokens));
            pages.extend(unused.by_ref().take(len.div_ceil(size) - pages.len()));
            let rows = (held.len % size) as u32;
            copies.extend(copied.map(|from| PageCopy::new(from, pages[held.len / size], rows)));
            slots.extend(
                (held.len..len).map(|at| pages[at / size] * size as u32 + (at % size) as u32),
            );
            positions.extend(held.len..len);
            bounds.push(slots.len());
            tables.push(pages);
            lens.push(len);
        }
        let (ids, tables) =
            (batch.iter().map(|&(id, _)| id).collect(), PageTables::new(size, tables, &lens)?);
        Ok(Growth { ids, tables, copies, slots, positions, bounds, new_pages: needed })
    }

    pub(super) fn grow(&mut self, growth: &Growth) {
        for page in self.free.drain(self.free.len() - growth.new_pages..) {
            self.holders[page as usize] = 1;
        }
        growth.copies.iter().for_each(|copy| self.release(copy.source()));
        for (index, &id) in growth.ids.iter().enumerate() {
            let (pages, len) = (growth.tables.table(index).to_vec(), growth.tables.lens()[index]);
            self.sequences.insert(id, Held { pages, len });
        }
    }
}
