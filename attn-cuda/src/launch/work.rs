//! A problem's work items, in the form that the kernels read.

use std::collections::HashMap;
use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::internal::{check_limit, try_push};
use attn_api::ir::Coord;
use attn_api::{Capacity, Result};
use attn_sparse::schedule::{RowTile, Schedule, Splitting, TileRun, Tiling};

use super::arguments::{Grid, Item};
use crate::codegen::Variant;
use crate::select::Family;

/// An entry of a tile list. See `TileCursor`.
pub(super) type ListEntry = [u32; 2];

/// Items and list entries are indexed in 32 bits.
const MOST_ENTRIES: usize = i32::MAX as usize;

/// The items of one launch: listed, or only counted where they follow from a [`Grid`].
#[derive(Default)]
pub(super) struct Items {
    pub(super) count: usize,
    pub(super) listed: Vec<Item>,
}

impl Items {
    fn counted(count: usize) -> Self {
        Self { count, listed: Vec::new() }
    }

    pub(super) fn push(&mut self, item: Item) -> Result<()> {
        try_push(&mut self.listed, item)?;
        self.count += 1;
        Ok(())
    }

    /// Adds items with no rows, which every kernel passes over.
    fn pad(&mut self, count: usize) -> Result<()> {
        (self.count..count).try_for_each(|_| self.push(Item::default()))
    }
}

/// The most that a plan with a capacity can have of each thing in its [`Work`].
pub(super) struct Room {
    items: usize,
    merges: usize,
    partials: usize,
    most_splits: usize,
    pub(super) list_entries: usize,
    refines: bool,
    transpositions: usize,
    value_tiles: usize,
}

impl Room {
    pub(super) fn new(
        problem: &Problem,
        variant: &Variant,
        sharing: &Sharing,
        most: Capacity,
    ) -> Result<Self> {
        let key_tiles = most.keys().div_ceil(variant.shape.keys);
        let bounds = |splitting| Schedule::sizes_within(problem, sharing.tiling, splitting, most);
        let (row_tiles, bounds) = (bounds(Splitting::Always(1)).items(), bounds(sharing.splitting));
        // A list is a header and at worst a run for each tile, and a row tile's parts share its tiles.
        let list_entries = row_tiles.saturating_mul(key_tiles).saturating_add(bounds.items());
        let kv_heads = most.sequences().saturating_mul(problem.kv_heads());
        let transpositions = if variant.transposes_values() { kv_heads } else { 0 };
        let room = Self {
            items: bounds.items(),
            merges: bounds.merges(),
            partials: bounds.partials(),
            most_splits: bounds.most_splits(),
            list_entries: problem.mask().map_or(0, |_| list_entries),
            refines: variant.refines_lists(),
            transpositions,
            value_tiles: transpositions.saturating_mul(key_tiles),
        };
        check_counts([room.items, room.list_entries, room.value_tiles]).map(|()| room)
    }
}

#[derive(Default)]
pub(super) struct Work {
    pub(super) grid: Grid,
    /// Those of the main kernel.
    pub(super) main: Items,
    pub(super) merges: Items,
    pub(super) refinements: Items,
    pub(super) transpositions: Items,
    pub(super) lists: Vec<ListEntry>,
    /// Room for the lists that `refine_lists` writes.
    pub(super) refined_entries: usize,
    pub(super) partials: usize,
    pub(super) most_splits: usize,
    pub(super) value_tiles: usize,
}

/// How to share the work out.
pub(super) struct Sharing {
    pub(super) tiling: Tiling,
    pub(super) splitting: Splitting,
    /// The items that run at once.
    pub(super) workers: usize,
}

pub(super) fn check_counts<const N: usize>(counts: [usize; N]) -> Result<()> {
    check_indices("the number of tiles to list", counts)
}

/// Refuses counts that a kernel could not index in 32 bits.
pub(super) fn check_indices<const N: usize>(what: &'static str, counts: [usize; N]) -> Result<()> {
    counts.into_iter().try_for_each(|count| check_limit(what, count, MOST_ENTRIES))
}

/// Appends a tile list, and gives its start.
fn push_list(lists: &mut Vec<ListEntry>, tiles: u32, runs: &[TileRun]) -> u32 {
    let start = lists.len();
    lists.push([tiles, runs.len() as u32]);
    let head = |run: &TileRun| 2 * run.tiles().start as u32 + u32::from(run.is_masked());
    lists.extend(runs.iter().map(|run| [head(run), run.tiles().end as u32]));
    start as u32
}

impl Work {
    /// The work of the `wanted` sequences. With `None` that is all of them, maybe in closed form.
    pub(super) fn new(
        problem: &Problem,
        variant: &Variant,
        sharing: &Sharing,
        wanted: Option<&dyn Fn(&Sequence) -> bool>,
    ) -> Result<Self> {
        let is_regular = problem.mask().is_none() && problem.active_heads().is_none();
        let work = if problem.out().shape().contains(&0) {
            Self { most_splits: 1, ..Self::default() }
        } else if wanted.is_none() && problem.is_uniform() && is_regular {
            Self::uniform(problem, variant, sharing)
        } else {
            Self::listed(problem, variant, sharing, wanted.unwrap_or(&|_| true))?
        };
        check_counts([work.main.count, work.lists.len(), work.refined_entries, work.value_tiles])?;
        Ok(work)
    }

    /// Fills the room, so that every problem within a capacity has the same launches and layout.
    pub(super) fn pad(&mut self, room: &Room) -> Result<()> {
        self.main.pad(room.items)?;
        self.merges.pad(room.merges)?;
        self.transpositions.pad(room.transpositions)?;
        if room.refines {
            self.refinements.pad(room.items)?;
            self.refined_entries = self.refined_entries.max(room.list_entries);
        }
        self.partials = self.partials.max(room.partials);
        self.most_splits = self.most_splits.max(room.most_splits);
        self.value_tiles = self.value_tiles.max(room.value_tiles);
        Ok(())
    }

    fn uniform(problem: &Problem, variant: &Variant, sharing: &Sharing) -> Self {
        let (sequence, tiling) = (problem.sequence(0), sharing.tiling);
        let row_tiles = tiling.row_tiles(&sequence);
        let units = problem.sequences().len() * problem.q_heads() / tiling.folded_heads();
        let lengths =
            (0..row_tiles).map(|row_tile| tiling.band_tiles(problem, &sequence, row_tile).len());
        let (longest, sum) =
            lengths.fold((0, 0), |(longest, sum), n| (n.max(longest), sum + n as u64));
        let splits = sharing.splitting.parts(longest, sum * units as u64);

        // Enough work that the longest of it is over before the rest runs out.
        let is_even = sum == (longest * row_tiles) as u64;
        let last_units =
            if is_even { 1 } else { ((sharing.workers * longest) as u64).div_ceil(sum) as usize };

        let kv_heads = if variant.transposes_values() {
            problem.sequences().len() * problem.kv_heads()
        } else {
            0
        };
        let merges = if splits > 1 { units * row_tiles } else { 0 };
        Self {
            grid: Grid {
                q_len: sequence.q_len() as u32,
                kv_len: sequence.kv_len() as u32,
                q_offset: sequence.q_offset(),
                row_tiles: row_tiles as u32,
                units: units as u32,
                last_units: last_units.min(units) as u32,
                splits: splits as u32,
            },
            main: Items::counted(units * row_tiles * splits),
            merges: Items::counted(merges),
            transpositions: Items::counted(kv_heads),
            partials: merges * splits,
            most_splits: splits,
            value_tiles: kv_heads * sequence.kv_len().div_ceil(tiling.keys()),
            ..Self::default()
        }
    }

    fn listed(
        problem: &Problem,
        variant: &Variant,
        sharing: &Sharing,
        wanted: &dyn Fn(&Sequence) -> bool,
    ) -> Result<Self> {
        let tiling = sharing.tiling;
        let mut schedule =
            Schedule::of_sequences(&problem.with_blocks_kept(), tiling, sharing.splitting, wanted)?;
        // One head at a time keeps the least in L2.
        schedule.balance(problem, 0, sharing.workers);
        let mut work = Self {
            partials: schedule.partials(),
            most_splits: schedule.most_splits(),
            ..Self::default()
        };
        if variant.transposes_values() {
            work.list_transpositions(problem, tiling, wanted)?;
        }
        let item_of = |tile: RowTile| {
            let sequence = problem.sequence(tile.sequence());
            let mut item = Item::new(&sequence, tile.head(), tile.index() * tiling.rows());
            if let Some(pages) = problem.pages() {
                item.set_table(pages.start(tile.sequence()));
            }
            item
        };

        let mut lister = Lister::new(problem, schedule.runs(), variant);
        for scheduled in schedule.items() {
            let tile = scheduled.row_tile();
            let mut item = item_of(tile);
            let kv_head = tile.sequence() * problem.kv_heads() + tile.head() / problem.group_size();
            item.value_tile =
                work.transpositions.listed.get(kv_head).map_or(0, |head| head.value_tile);
            lister.describe(
                &mut work,
                scheduled.runs(),
                (tile.sequence(), tile.head()),
                &mut item,
            )?;
            item.partial = scheduled.partial().map_or(-1, |slot| slot as i32);
            if let Some(merge) =
                schedule.merge_of(scheduled).filter(|_| variant.family == Family::Decode)
            {
                item.set_part(
                    item.partial as usize - merge.partials().start,
                    merge.partials().len(),
                );
            }
            work.main.push(item)?;
        }
        for merge in schedule.merges() {
            let mut item = item_of(merge.row_tile());
            (item.partial, item.tiles) =
                (merge.partials().start as i32, merge.partials().len() as u32);
            work.merges.push(item)?;
        }
        Ok(work)
    }

    fn list_transpositions(
        &mut self,
        problem: &Problem,
        tiling: Tiling,
        wanted: &dyn Fn(&Sequence) -> bool,
    ) -> Result<()> {
        for sequence in problem.sequences() {
            for head in (0..problem.q_heads()).step_by(problem.group_size()) {
                if !wanted(&sequence) || !problem.is_kv_active(head / problem.group_size()) {
                    self.transpositions.push(Item::default())?;
                    continue;
                }
                let mut item = Item::new(&sequence, head, 0);
                item.value_tile = self.value_tiles as u32;
                self.value_tiles += sequence.kv_len().div_ceil(tiling.keys());
                self.transpositions.push(item)?;
            }
        }
        Ok(())
    }
}

/// Writes each distinct tile list once, however many items share it.
pub(super) struct Lister<'a> {
    runs: &'a [TileRun],
    has_mask: bool,
    /// Whether a refined list depends on the sequence, and on the head. `None` if none is refined.
    refined_by: Option<(bool, bool)>,
    /// The most runs that refining may add to a list.
    most_new_runs: usize,
    /// The start and the tiles of each list.
    written: HashMap<Range<usize>, (u32, u32)>,
    refined: HashMap<(u32, usize, usize), u32>,
}

impl<'a> Lister<'a> {
    pub(super) fn new(problem: &Problem, runs: &'a [TileRun], variant: &Variant) -> Self {
        let varies = |coord| problem.mask_varies_with(coord);
        let refined_by = variant
            .refines_lists()
            .then(|| (varies(Coord::Batch), varies(Coord::Head) || varies(Coord::KvHead)));
        let has_mask = problem.mask().is_some();
        // A limit keeps the backward pass's workspace linear in the length.
        let most_new_runs = if variant.is_backward() { 512 } else { usize::MAX };
        Self {
            runs,
            has_mask,
            refined_by,
            most_new_runs,
            written: HashMap::new(),
            refined: HashMap::new(),
        }
    }

    /// Tells an item its tiles: a range of them, or under a mask program the list to read.
    pub(super) fn describe(
        &mut self,
        work: &mut Work,
        runs: Range<usize>,
        (sequence, head): (usize, usize),
        item: &mut Item,
    ) -> Result<()> {
        let own = &self.runs[runs.clone()];
        let tiles = || own.iter().map(|run| run.tiles().len() as u32).sum();
        if !self.has_mask {
            item.first_tile = own.first().map_or(0, |run| run.tiles().start as u32);
            item.tiles = tiles();
            return Ok(());
        }
        let write = || (push_list(&mut work.lists, tiles(), own), tiles());
        (item.list, item.tiles) = *self.written.entry(runs).or_insert_with(write);
        let Some((by_sequence, by_head)) = self.refined_by else { return Ok(()) };

        // Items share runs only if they have the same rows and lengths, or no tiles.
        let key = (item.list, sequence * usize::from(by_sequence), head * usize::from(by_head));
        let next = work.refined_entries as u32;
        let start = *self.refined.entry(key).or_insert(next);
        if start == next {
            let mut refinement = *item;
            refinement.partial = start as i32;
            let room = own.len().saturating_add(self.most_new_runs).min(item.tiles as usize);
            refinement.first_tile = room as u32;
            work.refined_entries += 1 + room;
            work.refinements.push(refinement)?;
        }
        item.list = start;
        Ok(())
    }

    /// A list with no tiles.
    pub(super) fn empty_list(&mut self, work: &mut Work) -> Result<u32> {
        let mut item = Item::default();
        self.describe(work, 0..0, (0, 0), &mut item).map(|()| item.list)
    }
}
