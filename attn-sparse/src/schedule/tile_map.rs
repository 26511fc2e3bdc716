//! Finds the key tiles that each row tile sees.

use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{Coord, Op};
use attn_api::{Coverage, Region, Result};

use super::runs::RunList;
use super::{TileRun, Tiling, try_push};
use crate::Classifier;

/// Row tiles that are searched together, since neighbours see nearly the same keys.
const STRIP: usize = 16;

/// The runs of every row tile, stored once for all the heads and sequences that the mask treats
/// alike.
pub(super) struct TileMap {
    runs: Vec<TileRun>,
    /// List `n` is `runs[list_ends[n]..list_ends[n + 1]]`.
    list_ends: Vec<usize>,
    /// Each sequence's first list. Sequences past its end share those of sequence 0.
    first_lists: Vec<usize>,
    varies_by_head: bool,
}

impl TileMap {
    pub(super) fn new(
        problem: &Problem,
        tiling: Tiling,
        wanted: &dyn Fn(&Sequence) -> bool,
    ) -> Result<Self> {
        let reads = |coord| problem.mask().is_some_and(|mask| mask.reads(coord));
        // Tensors are opaque here, so the coordinates that only index them change nothing.
        let steers = |coord| reads(coord) && steers_classification(problem, coord);
        let varies_by_head = steers(Coord::Head) || steers(Coord::KvHead);
        let varies_by_sequence = steers(Coord::Batch) || !problem.is_uniform();
        let heads_per_list = if varies_by_head { tiling.folded_heads() } else { problem.q_heads() };

        let mut map =
            Self { runs: Vec::new(), list_ends: vec![0], first_lists: Vec::new(), varies_by_head };
        let mut classifier = Classifier::new(problem);
        for sequence in problem.sequences() {
            // A shortcut may know what a tensor holds for each sequence.
            let is_known_apart = classifier.took_shortcut() && reads(Coord::Batch);
            if !varies_by_sequence && !is_known_apart && sequence.index() > 0 {
                break;
            }
            try_push(&mut map.first_lists, map.list_ends.len() - 1)?;
            // Where sequences may share lists, the first one is needed whoever wants it.
            if sequence.rows() == 0 || varies_by_sequence && !wanted(&sequence) {
                continue;
            }
            for head in (0..problem.q_heads()).step_by(heads_per_list) {
                let heads = head..head + heads_per_list;
                let mut search = Search { classifier: &mut classifier, tiling, sequence, heads };
                let row_tiles = tiling.row_tiles(&sequence);
                for first in (0..row_tiles).step_by(STRIP) {
                    map.add_strip(problem, &mut search, first..row_tiles.min(first + STRIP))?;
                }
            }
        }
        Ok(map)
    }

    /// Searches the row tiles together, and then each one only where that left a doubt.
    fn add_strip(
        &mut self,
        problem: &Problem,
        search: &mut Search<'_, '_>,
        row_tiles: Range<usize>,
    ) -> Result<()> {
        let (tiling, sequence) = (search.tiling, search.sequence);
        let band = |row_tile| tiling.band_tiles(problem, &sequence, row_tile);
        let queries = |row_tile| tiling.queries(&sequence, row_tile);
        let bands = row_tiles.clone().map(band).filter(|tiles| !tiles.is_empty());
        let reach = bands.reduce(|first, last| first.start..last.end).unwrap_or_default();
        let all_queries = queries(row_tiles.start).start..queries(row_tiles.end - 1).end;
        let mut shared = Vec::new();
        search.bisect(&all_queries, reach, &mut RunList::after(&mut shared))?;

        for row_tile in row_tiles.clone() {
            let (band, queries) = (band(row_tile), queries(row_tile));
            let mut own = RunList::after(&mut self.runs);
            for run in &shared {
                let tiles = run.tiles().start.max(band.start)..run.tiles().end.min(band.end);
                if run.is_masked && row_tiles.len() > 1 {
                    search.bisect(&queries, tiles, &mut own)?;
                } else if !tiles.is_empty() {
                    own.append(TileRun::new(tiles, run.is_masked))?;
                }
            }
            try_push(&mut self.list_ends, self.runs.len())?;
        }
        Ok(())
    }

    /// The indices of the runs of one row tile, whose first query head is `head`.
    pub(super) fn list(
        &self,
        tiling: Tiling,
        sequence: &Sequence,
        head: usize,
        row_tile: usize,
    ) -> Range<usize> {
        let head_lists = if self.varies_by_head { head / tiling.folded_heads() } else { 0 };
        let first = self.first_lists.get(sequence.index()).copied().unwrap_or(0);
        let list = first + head_lists * tiling.row_tiles(sequence) + row_tile;
        self.list_ends[list]..self.list_ends[list + 1]
    }

    /// The sequence whose lists this one uses.
    pub(super) fn owner(&self, sequence: &Sequence) -> usize {
        if sequence.index() < self.first_lists.len() { sequence.index() } else { 0 }
    }

    pub(super) fn varies_by_head(&self) -> bool {
        self.varies_by_head
    }

    pub(super) fn take_runs(&mut self) -> Vec<TileRun> {
        std::mem::take(&mut self.runs)
    }
}

/// Whether anything but a tensor load reads the coordinate.
fn steers_classification(problem: &Problem, coord: Coord) -> bool {
    let nodes = problem.mask().map_or(&[][..], |mask| mask.nodes());
    let mut readers =
        nodes.iter().map(|node| node.op()).filter(|op| !matches!(op, Op::Load { .. }));
    readers.any(|op| op.inputs().any(|input| nodes[input.index()].op() == Op::Coord(coord)))
}

/// Classifies the key tiles of some heads of one sequence.
struct Search<'a, 'p> {
    classifier: &'a mut Classifier<'p>,
    tiling: Tiling,
    sequence: Sequence,
    heads: Range<usize>,
}

impl Search<'_, '_> {
    fn bisect(
        &mut self,
        queries: &Range<usize>,
        tiles: Range<usize>,
        found: &mut RunList<'_>,
    ) -> Result<()> {
        if tiles.is_empty() {
            return Ok(());
        }
        let end = tiles.end.saturating_mul(self.tiling.keys()).min(self.sequence.kv_len());
        let keys = tiles.start * self.tiling.keys()..end;
        let region = Region::new(self.sequence, self.heads.clone(), queries.clone(), keys);
        match self.classifier.classify_program(&region) {
            Coverage::Empty => Ok(()),
            Coverage::Partial
                if tiles.len() > 1 && self.classifier.may_sharpen(&region, self.tiling.keys()) =>
            {
                let middle = tiles.start + tiles.len() / 2;
                self.bisect(queries, tiles.start..middle, found)?;
                self.bisect(queries, middle..tiles.end, found)
            }
            coverage => found.append(TileRun::new(tiles, coverage == Coverage::Partial)),
        }
    }
}
