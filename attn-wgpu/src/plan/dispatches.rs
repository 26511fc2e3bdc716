//! Turns a schedule into the kernels' item records, and cuts those into dispatches.

use std::ops::Range;

use attn_api::backend::Problem;
use attn_api::{Error, Result};
use attn_sparse::schedule::{Merge, RowTile, Schedule};

use super::PARTIALS;
use super::windows::{Addressed, Extent, Window};

/// The words of `Item` in `problem.wgsl`.
const ITEM_WORDS: usize = 16;
const NO_SLOT: u32 = u32::MAX;

/// Neighbouring records that run as one grid.
#[derive(Clone, Debug)]
pub(super) struct Dispatch {
    pub(super) records: Range<usize>,
    pub(super) merges: bool,
    pub(super) starts_submit: bool,
    /// One for each bound tensor.
    pub(super) windows: Vec<Window>,
}

/// What bounds a dispatch.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) window_bytes: u64,
    /// The most bytes in one buffer.
    pub(super) buffer_bytes: u64,
    pub(super) workgroups: usize,
    pub(super) submit_tiles: u64,
}

/// A work item, or a merge.
pub(super) struct Record {
    row_tile: RowTile,
    /// The records of one batch have the workspace to themselves.
    batch: usize,
    /// Its place among the parts of its row tile.
    part: usize,
    /// Its runs, or the slots that it merges.
    parts: Range<usize>,
    slot: Option<usize>,
    tiles: usize,
    merges: bool,
}

/// The records in the order that they run: a batch of items that fills at most `slots` slots, its
/// merges, and then the next batch in the same slots. `by_part` brings together the items of a head
/// that read the same keys, so that they can share a window.
pub(super) fn records(schedule: &Schedule, slots: usize, by_part: bool) -> Result<Vec<Record>> {
    let merges = schedule.merges();
    let mut first_slots = vec![0];
    for partials in merges.iter().map(Merge::partials) {
        if partials.end - first_slots[first_slots.len() - 1] > slots {
            first_slots.push(partials.start);
        }
    }
    let batch_of = |slot: usize| first_slots.partition_point(|&first| first <= slot) - 1;
    let part_of = |slot: usize| {
        let merge = merges.partition_point(|merge| merge.partials().end <= slot);
        slot - merges[merge].partials().start
    };

    let mut records = reserved(schedule.items().len() + merges.len())?;
    records.extend(schedule.items().iter().map(|item| {
        let batch = item.partial().map_or(0, batch_of);
        Record {
            row_tile: item.row_tile(),
            batch,
            part: item.partial().map_or(0, part_of),
            parts: item.runs(),
            slot: item.partial().map(|slot| slot - first_slots[batch]),
            tiles: item.tiles(),
            merges: false,
        }
    }));
    records.extend(merges.iter().map(|merge| {
        let Range { start, end } = merge.partials();
        let batch = batch_of(start);
        Record {
            row_tile: merge.row_tile(),
            batch,
            part: 0,
            parts: start - first_slots[batch]..end - first_slots[batch],
            slot: None,
            tiles: 0,
            merges: true,
        }
    }));
    records.sort_by_key(|record| {
        let keys = (record.row_tile.sequence(), record.row_tile.head(), record.part);
        (record.batch, record.merges, by_part.then_some(keys))
    });
    Ok(records)
}

fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let (mut list, bytes) = (Vec::new(), len.saturating_mul(size_of::<T>()));
    list.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    Ok(list)
}

impl Record {
    fn extent(&self, problem: &Problem, schedule: &Schedule) -> Extent {
        let (tiling, head) = (schedule.tiling(), self.row_tile.head());
        let sequence = problem.sequence(self.row_tile.sequence());
        let (rows, folded) =
            (tiling.folded_rows(&sequence, self.row_tile.index()), tiling.folded_heads());
        let runs = if self.merges { &[] } else { &schedule.runs()[self.parts.clone()] };
        let keys = runs.first().zip(runs.last()).map_or(0..0, |(first, last)| {
            first.tiles().start * tiling.keys()
                ..(last.tiles().end * tiling.keys()).min(sequence.kv_len())
        });
        let own_slot = self.slot.map_or(0..0, |slot| slot..slot + 1);
        Extent {
            sequence,
            heads: head..head + folded,
            kv_head: head / problem.group_size(),
            queries: rows.start / folded..rows.end.div_ceil(folded),
            keys,
            slots: if self.merges { self.parts.clone() } else { own_slot },
            reads: !self.merges,
            writes: self.slot.is_none(),
        }
    }

    fn words(&self, problem: &Problem, schedule: &Schedule) -> [u32; ITEM_WORDS] {
        let (tiling, tile) = (schedule.tiling(), self.row_tile);
        let sequence = problem.sequence(tile.sequence());
        let rows = tiling.folded_rows(&sequence, tile.index());
        let keys_of = |row: usize| problem.band().keys(&sequence, row / tiling.folded_heads());
        [
            tile.sequence(),
            tile.head(),
            rows.start,
            rows.len(),
            self.parts.start,
            self.parts.end,
            self.slot.unwrap_or(NO_SLOT as usize),
            sequence.q_batch(),
            sequence.q_start(),
            sequence.q_len(),
            sequence.q_offset().cast_unsigned() as usize,
            sequence.kv_batch(),
            sequence.kv_start(),
            sequence.kv_len(),
            keys_of(rows.end - 1).start,
            keys_of(rows.start).end,
        ]
        .map(|word| word as u32)
    }
}

/// The records and then the runs, and the word at which the runs start.
pub(super) fn table(
    problem: &Problem,
    schedule: &Schedule,
    records: &[Record],
) -> Result<(Vec<u32>, usize)> {
    let first_run = records.len() * ITEM_WORDS;
    let mut words = reserved(first_run + 2 * schedule.runs().len())?;
    words.extend(records.iter().flat_map(|record| record.words(problem, schedule)));
    let keys = schedule.tiling().keys();
    words.extend(schedule.runs().iter().flat_map(|run| {
        let [start, end] = [run.tiles().start, run.tiles().end].map(|tile| (tile * keys) as u32);
        [start, end << 1 | u32::from(run.is_masked())]
    }));
    Ok((words, first_run))
}

/// The dispatches in order, or the index of a tensor of which one record alone needs too much.
pub(super) fn cut(
    problem: &Problem,
    schedule: &Schedule,
    records: &[Record],
    tensors: &[Option<Addressed>],
    bounds: Bounds,
) -> std::result::Result<Vec<Dispatch>, usize> {
    let fits = |window: &Window| window.bytes() <= bounds.window_bytes;
    let wholes =
        tensors.iter().map(|tensor| tensor.as_ref().map_or(Window::EMPTY, Addressed::whole));
    let mut windows: Vec<Window> = wholes.collect();
    if windows[PARTIALS].bytes() > bounds.buffer_bytes {
        return Err(PARTIALS);
    }
    let large = tensors.iter().enumerate().filter(|&(index, _)| !fits(&windows[index]));
    let large: Vec<_> =
        large.filter_map(|(index, tensor)| Some((index, tensor.as_ref()?))).collect();

    let mut dispatches: Vec<Dispatch> = Vec::new();
    let mut submit_tiles = 0;
    for (place, record) in records.iter().enumerate() {
        if !large.is_empty() {
            let extent = record.extent(problem, schedule);
            for &(index, tensor) in &large {
                windows[index] = Some(tensor.window(&extent)).filter(fits).ok_or(index)?;
            }
        }
        let tiles = record.tiles as u64;
        let starts_submit =
            submit_tiles > 0 && tiles > 0 && submit_tiles + tiles > bounds.submit_tiles;
        submit_tiles = if starts_submit { tiles } else { submit_tiles + tiles };

        let has_room = |last: &&mut Dispatch| {
            !starts_submit
                && last.merges == record.merges
                && last.records.len() < bounds.workgroups
                && large.iter().all(|&(index, _)| fits(&last.windows[index].join(windows[index])))
        };
        if let Some(last) = dispatches.last_mut().filter(has_room) {
            last.records.end += 1;
            for &(index, _) in &large {
                last.windows[index] = last.windows[index].join(windows[index]);
            }
        } else {
            let (records, windows) = (place..place + 1, windows.clone());
            dispatches.push(Dispatch { records, merges: record.merges, starts_submit, windows });
        }
    }
    Ok(dispatches)
}
