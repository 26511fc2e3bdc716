//! Turns work into the kernels' item records, in the order that they run.

use std::ops::Range;

use attn_api::Result;
use attn_api::backend::{Problem, Sequence};
use attn_api::internal::try_with_capacity;
use attn_api::ir::Coord;

use super::work::{Held, Work};
use crate::launch::{Addressed, NONE, Record, RecordWords, Role, Window};

/// Which steps run the items that are whole, the parts of the others, and each of their merges.
pub(super) struct Turns {
    pub(super) whole: usize,
    pub(super) parts: usize,
    pub(super) merges: Range<usize>,
}

/// What all the records of one pass share.
pub(super) struct Listing<'a> {
    pub(super) problem: &'a Problem,
    pub(super) work: &'a Work,
    /// The cost of streaming one position past an item.
    pub(super) position_flops: u64,
}

/// A work item, or a merge.
#[derive(Clone)]
pub(super) struct ItemRecord<'a> {
    listing: &'a Listing<'a>,
    held: &'a Held,
    pub(super) step: usize,
    /// The records of one batch have the workspace to themselves.
    pub(super) batch: usize,
    pub(super) part: usize,
    runs: Range<usize>,
    /// Its own slot, if it has one, or those that it merges.
    slots: Range<usize>,
    length: usize,
    merges: bool,
}

impl<'a> Listing<'a> {
    /// A batch of items that fills at most `slots` slots, its merges, and then the next batch in the
    /// same slots. `by_part` brings together the items that stream the same memory, so that they
    /// can share a window.
    pub(super) fn records(
        &'a self,
        turns: &Turns,
        slots: usize,
        by_part: bool,
    ) -> Result<Vec<ItemRecord<'a>>> {
        let Work { items, merges, .. } = self.work;
        let mut first_slots = vec![0];
        for (_, parts) in merges {
            if parts.end - first_slots[first_slots.len() - 1] > slots {
                first_slots.push(parts.start);
            }
        }
        let in_batch = |slots: Range<usize>| {
            let batch = first_slots.partition_point(|&first| first <= slots.start) - 1;
            (batch, slots.start - first_slots[batch]..slots.end - first_slots[batch])
        };

        let mut records = try_with_capacity(items.len() + merges.len() * turns.merges.len())?;
        records.extend(items.iter().map(|item| {
            let (batch, slots) = in_batch(item.slot.map_or(0..0, |slot| slot..slot + 1));
            let step = if item.slot.is_some() { turns.parts } else { turns.whole };
            let (held, part, runs, length) =
                (&item.held, item.part, item.runs.clone(), item.length);
            ItemRecord {
                listing: self,
                held,
                step,
                batch,
                part,
                runs,
                slots,
                length,
                merges: false,
            }
        }));
        for step in turns.merges.clone() {
            records.extend(merges.iter().map(|(held, parts)| {
                let (batch, slots) = in_batch(parts.clone());
                let (part, runs, length) = (0, 0..0, 0);
                ItemRecord {
                    listing: self,
                    held,
                    step,
                    batch,
                    part,
                    runs,
                    slots,
                    length,
                    merges: true,
                }
            }));
        }
        // Every sequence reads the same pool of pages.
        let is_paged = self.problem.pages().is_some();
        records.sort_by_key(|record| {
            let owner = (!is_paged).then_some((record.held.sequence, record.held.head));
            (record.batch, record.step, by_part.then_some((owner, record.part)))
        });
        Ok(records)
    }
}

impl ItemRecord<'_> {
    /// The same tile for another step, which streams nothing.
    pub(super) fn held_only(&self, step: usize) -> Self {
        Self { step, batch: 0, runs: 0..0, length: 0, ..self.clone() }
    }

    /// The streamed positions that the band leaves to all that it holds.
    fn open(&self, sequence: &Sequence) -> Range<usize> {
        let (band, folded) = (self.listing.problem.band(), self.listing.work.folded_heads);
        let (first, last) = (self.held.positions.start, self.held.positions.end - 1);
        if !self.listing.work.holds_keys {
            return band.keys(sequence, last / folded).start
                ..band.keys(sequence, first / folded).end;
        }
        let row = |position: i64| {
            let query = position - i64::from(sequence.q_offset());
            query.clamp(0, sequence.q_len() as i64) as usize * folded
        };
        row(last as i64 - i64::from(band.upper()))..row(first as i64 - i64::from(band.lower()) + 1)
    }

    /// The indices of its keys on the batch and position axes.
    fn key_places(&self, sequence: &Sequence, keys: &Range<usize>) -> [Range<usize>; 2] {
        let Some(tables) = self.listing.problem.pages() else {
            let (batch, start) = (sequence.kv_batch(), sequence.kv_start());
            return [batch..batch + 1, start + keys.start..start + keys.end];
        };
        let (ids, size) = (tables.table(sequence.index()), tables.page_size());
        let read = self.listing.work.runs[self.runs.clone()].iter().flat_map(|run| {
            &ids[run.tiles().start / size..run.tiles().end.div_ceil(size).min(ids.len())]
        });
        [spanning(read.map(|&id| id as usize)), 0..size]
    }
}

/// The shortest range that holds them all.
fn spanning(indices: impl Iterator<Item = usize>) -> Range<usize> {
    let ranges = indices.map(|index| index..index + 1);
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

impl Record for ItemRecord<'_> {
    fn turn(&self) -> (usize, usize) {
        (self.step, self.batch)
    }

    fn flops(&self) -> u64 {
        self.listing.position_flops.saturating_mul(self.length as u64)
    }

    /// `Item` in `items.wgsl`.
    fn words(&self) -> RecordWords {
        let (problem, held) = (self.listing.problem, self.held);
        let sequence = problem.sequence(held.sequence);
        let (list, open) =
            (if self.merges { &self.slots } else { &self.runs }, self.open(&sequence));
        [
            held.sequence,
            held.head,
            held.positions.start,
            held.positions.len(),
            list.start,
            list.end,
            if self.merges || self.slots.is_empty() { NONE as usize } else { self.slots.start },
            sequence.q_batch(),
            sequence.q_start(),
            sequence.q_len(),
            sequence.q_offset().cast_unsigned() as usize,
            sequence.kv_batch(),
            // The table starts with the page ids.
            problem.pages().map_or(sequence.kv_start(), |tables| tables.start(held.sequence)),
            sequence.kv_len(),
            open.start,
            open.end,
        ]
        .map(|word| word as u32)
    }

    fn windows(&self) -> impl Fn(&Addressed) -> Window {
        let Listing { problem, work, .. } = *self.listing;
        let (sequence, folded) = (problem.sequence(self.held.sequence), work.folded_heads);
        let runs = &work.runs[self.runs.clone()];
        let streamed = runs.first().zip(runs.last());
        let streamed = streamed.map_or(0..0, |(first, last)| first.tiles().start..last.tiles().end);
        let (rows, keys) = match work.holds_keys {
            true => (
                streamed.start..streamed.end.min(sequence.q_len() * folded),
                self.held.positions.clone(),
            ),
            false => {
                (self.held.positions.clone(), streamed.start..streamed.end.min(sequence.kv_len()))
            }
        };
        let queries = rows.start / folded..rows.end.div_ceil(folded);
        let heads = self.held.head..self.held.head + folded;
        let out_heads = spanning(heads.clone().filter_map(|head| problem.out_head(head)));
        let kv_head = self.held.head / problem.group_size();
        let [key_batches, key_positions] = self.key_places(&sequence, &keys);

        move |tensor| {
            let (one, all) = (|index: usize| index..index + 1, || 0..usize::MAX);
            let rows_of = |heads: &Range<usize>| {
                let positions =
                    sequence.q_start() + queries.start..sequence.q_start() + queries.end;
                tensor.span([one(sequence.q_batch()), heads.clone(), positions, all()])
            };
            let indices = |coord| match coord {
                Some(Coord::Batch) => one(sequence.index()),
                Some(Coord::Head) => heads.clone(),
                Some(Coord::KvHead) => one(kv_head),
                Some(Coord::Row) => queries.clone(),
                Some(Coord::Kv) => keys.clone(),
                _ => all(),
            };
            match &tensor.role {
                Role::Queries => rows_of(&heads),
                Role::FinalResults if !self.merges && !self.slots.is_empty() => Window::EMPTY,
                Role::Results | Role::FinalResults => rows_of(&out_heads),
                Role::Keys => {
                    tensor.span([key_batches.clone(), one(kv_head), key_positions.clone(), all()])
                }
                Role::Partials => tensor.span([self.slots.clone(), all(), all(), all()]),
                Role::Loads(loads) => {
                    let windows = loads.iter().map(|axes| tensor.span(axes.map(indices)));
                    windows.fold(Window::EMPTY, Window::join)
                }
                Role::ReadBlock | Role::WrittenBlock => tensor.whole(),
            }
        }
    }
}
