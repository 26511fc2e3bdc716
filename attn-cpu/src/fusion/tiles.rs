//! Cuts an elementwise or a row job into tiles, and shares them among the threads.

use attn_api::backend::fusion::{Job, Kind};

use super::accumulator::Threaded;
use super::machine::{self, MAX_ROWS, Machine, Source, Tile};
use super::memory::Tensors;
use super::schedule::Schedule;
use crate::{scratch, threads};

/// The least work that is worth waking another thread for.
const POINTS_PER_ITEM: usize = 32 << 10;
/// An item is one share of the tiles that are left, of this many for each thread.
const SHARES_PER_THREAD: usize = 2;
/// Tables this small stay in the level-2 cache from run to run.
const CACHED_TABLE_BYTES: usize = 256 << 10;

struct Tiles {
    /// The job's rows are runs of neighbours along the last axis before the columns.
    runs: usize,
    run: usize,
    columns: usize,
    height: usize,
    width: usize,
    /// Whether the same rows of every run follow each other, so that a large table which the runs share,
    /// as RoPE's heads do, is read from the cache.
    crosses_runs: bool,
}

impl Tiles {
    fn new(job: &Job, points: usize) -> Self {
        let (columns, row_axis) = (job.columns(), job.shape().len() - job.column_axes() - 1);
        let width = match job.kind() == Kind::Rows || columns <= points {
            true => columns,
            false => columns.div_ceil(columns.div_ceil(points)).next_multiple_of(64),
        };
        let run = job.shape()[row_axis];
        let mut table_bytes = vec![0; job.input_types().len()];
        for read in job.reads().iter().filter(|read| !job.is_per_row(read)) {
            if let (Some(input), &[.., 0, pitch]) = (read.tensor(), &read.strides()[..=row_axis]) {
                let size = job.input_types()[input].size();
                table_bytes[input] = run.saturating_mul(pitch).saturating_mul(size);
            }
        }
        Self {
            runs: job.rows() / run,
            run,
            columns,
            height: (points / width).clamp(1, MAX_ROWS.min(run)),
            width,
            crosses_runs: table_bytes.into_iter().fold(0, usize::saturating_add)
                > CACHED_TABLE_BYTES,
        }
    }

    fn len(&self) -> usize {
        self.runs * self.run.div_ceil(self.height) * self.columns.div_ceil(self.width)
    }

    fn at(&self, index: usize) -> Tile {
        let Self { runs, run, columns, height, width, crosses_runs } = *self;
        let (across, down) = (columns.div_ceil(width), run.div_ceil(height));
        let (band, column) = (index / across, index % across * width);
        let (outer, inner) =
            if crosses_runs { (band % runs, band / runs) } else { (band / down, band % down) };
        let (rows, columns) = (height.min(run - inner * height), width.min(columns - column));
        Tile { row: outer * run + inner * height, rows, column, columns }
    }
}

pub(super) fn run(simd: impl Threaded, job: &Job, schedule: &Schedule, tensors: &Tensors) {
    let tiles = Tiles::new(job, machine::tile_points(schedule));
    let least = POINTS_PER_ITEM.div_ceil(tiles.width * tiles.height);
    threads::share(tiles.len(), tiles.len().div_ceil(least), &|queue| {
        // An item's first tile is not prefetched, so items are long until the threads near the end.
        let shares = if queue.threads() > 1 { queue.threads() * SHARES_PER_THREAD } else { 1 };
        let count = |first: usize| {
            let left = tiles.len() - first;
            (left / shares).max(least).min(left)
        };
        scratch::with_buffers([machine::words(schedule)], |[words]| {
            let mut machine = Machine::new(simd, job, schedule, tensors, words);
            while let Some(indices) = queue.take_some(count) {
                let mut own = indices.map(|index| tiles.at(index)).peekable();
                while let Some(tile) = own.next() {
                    // SAFETY: the tile is inside the job, within one run, and no other has its
                    // points. It has whole rows in a row job, and one row if it is long.
                    unsafe { machine.run(tile, Source::Walk { next: own.peek().copied() }) };
                }
            }
        });
    });
}
