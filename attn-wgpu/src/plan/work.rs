//! A schedule in the terms that the kernels have: what each item holds, and what it streams.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use attn_api::backend::Problem;
use attn_api::internal::try_with_capacity;
use attn_api::{PageTables, Result};
use attn_sparse::internal::{RunList, cut_list, even_sizes};
use attn_sparse::schedule::{KeySchedule, RowTile, Schedule, Splitting, TileRun};

/// Folded rows of the heads from `head` on, or keys of that head's group.
#[derive(Clone, Debug)]
pub(super) struct Held {
    pub(super) sequence: usize,
    pub(super) head: usize,
    pub(super) positions: Range<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub(super) held: Held,
    pub(super) runs: Range<usize>,
    /// The positions in its runs.
    pub(super) length: usize,
    /// The parts of different tiles that have the same number stream about the same memory.
    pub(super) part: usize,
    pub(super) slot: Option<usize>,
}

pub(super) struct Work {
    pub(super) holds_keys: bool,
    pub(super) folded_heads: usize,
    /// Runs of streamed positions. The kernel cuts the last one short at the sequence's end.
    pub(super) runs: Vec<TileRun>,
    pub(super) items: Vec<Item>,
    /// The tiles that were split, each with the slots of its parts.
    pub(super) merges: Vec<(Held, Range<usize>)>,
}

fn in_positions(runs: &[TileRun], tile: usize) -> Vec<TileRun> {
    let positions = |run: &TileRun| run.tiles().start * tile..run.tiles().end * tile;
    runs.iter().map(|run| TileRun::new(positions(run), run.is_masked())).collect()
}

impl Work {
    pub(super) fn of_rows(problem: &Problem, schedule: &Schedule) -> Result<Self> {
        let (tiling, merges) = (schedule.tiling(), schedule.merges());
        let held = |tile: RowTile| Held {
            sequence: tile.sequence(),
            head: tile.head(),
            positions: tiling.folded_rows(&problem.sequence(tile.sequence()), tile.index()),
        };
        let mut items = try_with_capacity(schedule.items().len())?;
        items.extend(schedule.items().iter().map(|item| {
            Item {
                held: held(item.row_tile()),
                runs: item.runs(),
                length: item.tiles() * tiling.keys(),
                part: item
                    .partial()
                    .zip(schedule.merge_of(item))
                    .map_or(0, |(slot, merge)| slot - merge.partials().start),
                slot: item.partial(),
            }
        }));
        Ok(Self {
            holds_keys: false,
            folded_heads: tiling.folded_heads(),
            runs: in_positions(schedule.runs(), tiling.keys()),
            items,
            merges: merges.iter().map(|merge| (held(merge.row_tile()), merge.partials())).collect(),
        })
    }

    /// Where heads are not folded, each of a group is a part of its own.
    pub(super) fn of_keys(
        problem: &Problem,
        schedule: &KeySchedule,
        splitting: Splitting,
    ) -> Result<Self> {
        let (tiling, total) = (schedule.tiling(), schedule.tiles());
        let mut work = Self {
            holds_keys: true,
            folded_heads: tiling.folded_heads(),
            runs: in_positions(schedule.runs(), tiling.rows()),
            items: try_with_capacity(schedule.items().len())?,
            merges: Vec::new(),
        };
        // Heads and sequences that share their runs share the parts too.
        let mut cuts = HashMap::new();
        for item in schedule.items() {
            let (sequence, start) = (item.sequence(), item.index() * tiling.keys());
            let positions = start..problem.sequence(sequence).kv_len().min(start + tiling.keys());
            let held = Held { sequence, head: item.kv_head() * problem.group_size(), positions };
            let mut parts = Vec::new();
            for (head, runs) in schedule.heads(item).filter(|(_, runs)| !runs.is_empty()) {
                let cut = match cuts.entry(runs.clone()) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        let splits = splitting.parts(work.length(&runs) / tiling.rows(), total);
                        new.insert(work.cut(runs, tiling.rows(), splits)?)
                    }
                };
                parts.extend(cut.iter().enumerate().map(|(part, runs)| (head, part, runs.clone())));
            }
            work.push(held, &parts);
        }
        Ok(work)
    }

    fn length(&self, runs: &Range<usize>) -> usize {
        self.runs[runs.clone()].iter().map(|run| run.tiles().len()).sum()
    }

    /// Cuts runs into even parts of whole tiles, and gives the runs of each.
    fn cut(&mut self, runs: Range<usize>, tile: usize, parts: usize) -> Result<Vec<Range<usize>>> {
        if parts == 1 {
            return Ok(vec![runs]);
        }
        let sizes = even_sizes((self.length(&runs) / tile) as u32, parts);
        cut_list(&mut self.runs, runs.start, sizes.map(|tiles| tiles * tile as u32))
    }

    /// Adds a tile, whose parts each have a head, a number and runs.
    fn push(&mut self, held: Held, parts: &[(usize, usize, Range<usize>)]) {
        let nothing = [(held.head, 0, 0..0)];
        let parts = if parts.is_empty() { &nothing } else { parts };
        let first_slot = (parts.len() > 1).then(|| self.slots());
        for (n, (head, part, runs)) in parts.iter().cloned().enumerate() {
            let (held, length) = (Held { head, ..held.clone() }, self.length(&runs));
            self.items.push(Item {
                held,
                runs,
                length,
                part,
                slot: first_slot.map(|first| first + n),
            });
        }
        self.merges.extend(first_slot.map(|first| (held, first..first + parts.len())));
    }

    /// Splits whole tiles anew, so that each part reads one stretch of `pages` pages of the pool.
    /// `splitting` then cuts those further, counting in tiles of `keys`.
    pub(super) fn split_by_pages(
        &mut self,
        tables: &PageTables,
        pages: usize,
        splitting: Splitting,
        keys: usize,
    ) -> Result<()> {
        let mut cuts = HashMap::new();
        let total = self.items.iter().map(|item| (item.length / keys) as u64).sum();
        for Item { held, runs, .. } in std::mem::take(&mut self.items) {
            let cut: &Vec<_> = match cuts.entry((held.sequence, runs.clone())) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let mut cut = Vec::new();
                    for (stretch, runs) in self.by_stretch(runs, tables, held.sequence, pages)? {
                        let parts = splitting.parts(self.length(&runs) / keys, total);
                        cut.extend(
                            self.cut(runs, 1, parts)?.into_iter().map(|runs| (stretch, runs)),
                        );
                    }
                    new.insert(cut)
                }
            };
            let parts =
                Vec::from_iter(cut.iter().map(|(part, runs)| (held.head, *part, runs.clone())));
            self.push(held, &parts);
        }
        Ok(())
    }

    /// Each stretch of `pages` pages that these runs of a sequence read, with new runs for it.
    fn by_stretch(
        &mut self,
        runs: Range<usize>,
        tables: &PageTables,
        sequence: usize,
        pages: usize,
    ) -> Result<Vec<(usize, Range<usize>)>> {
        let (ids, len, size) =
            (tables.table(sequence), tables.lens()[sequence], tables.page_size());
        let mut pieces = Vec::new();
        for run in &self.runs[runs] {
            let (start, end) = (run.tiles().start, run.tiles().end.min(len));
            pieces.extend((start / size..end.div_ceil(size)).map(|page| {
                let positions = start.max(page * size)..end.min((page + 1) * size);
                (ids[page] as usize / pages, TileRun::new(positions, run.is_masked()))
            }));
        }
        pieces.sort_by_key(|(stretch, _)| *stretch);
        let list = |stretch: &[(usize, TileRun)]| {
            let mut list = RunList::after(&mut self.runs);
            stretch.iter().try_for_each(|&(_, run)| list.append(run))?;
            Ok((stretch[0].0, list.place()))
        };
        pieces.chunk_by(|a, b| a.0 == b.0).map(list).collect()
    }

    /// Gives each tile that was not split a slot and a merge all the same.
    pub(super) fn merge_all(&mut self) {
        let first = self.slots();
        for (item, slot) in self.items.iter_mut().filter(|item| item.slot.is_none()).zip(first..) {
            item.slot = Some(slot);
            self.merges.push((item.held.clone(), slot..slot + 1));
        }
    }

    /// For a kernel whose parts add to its results themselves.
    pub(super) fn merge_none(&mut self) {
        self.items.iter_mut().for_each(|item| item.slot = None);
        self.merges.clear();
    }

    pub(super) fn slots(&self) -> usize {
        self.merges.last().map_or(0, |(_, slots)| slots.end)
    }

    pub(super) fn most_splits(&self) -> usize {
        self.merges.iter().map(|(_, slots)| slots.len()).max().unwrap_or(1)
    }

    /// The most positions that a split tile holds.
    pub(super) fn most_merged(&self) -> usize {
        self.merges.iter().map(|(held, _)| held.positions.len()).max().unwrap_or(0)
    }

    /// The runs as `items.wgsl` reads them.
    pub(super) fn run_words(&self) -> Vec<u32> {
        let words = |run: &TileRun| {
            [run.tiles().start as u32, (run.tiles().end as u32) << 1 | u32::from(run.is_masked())]
        };
        self.runs.iter().flat_map(words).collect()
    }
}
