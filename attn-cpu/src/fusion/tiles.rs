//! Cuts an elementwise or a row job into tiles, and shares them among the threads.

use attn_api::backend::fusion::{Access, Job, Kind};

use super::accumulator::Threaded;
use super::machine::{self, MAX_ROWS, Machine, Source, Tile};
use super::memory::Tensors;
use super::schedule::Schedule;
use crate::{scratch, threads};

/// The least work that is worth waking another thread for.
const POINTS_PER_ITEM: usize = 32 << 10;
/// Enough for threads of unlike speeds to end together.
const ITEMS_PER_THREAD: usize = 16;

struct Tiles {
    /// The job's rows are runs of neighbours along the last axis before the columns.
    runs: usize,
    run: usize,
    columns: usize,
    height: usize,
    width: usize,
    /// Whether the same rows of every run follow each other, so that a table which the runs share,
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
        let is_table = |read: &Access| {
            matches!(read.strides()[..=row_axis], [.., 0, pitch] if pitch > 0)
                && !job.is_per_row(read)
        };
        Self {
            runs: job.rows() / run,
            run,
            columns,
            height: (points / width).clamp(1, MAX_ROWS.min(run)),
            width,
            crosses_runs: job.reads().iter().any(is_table),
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
    // An item's first tile is not prefetched, so a large job has long items.
    let per_item = POINTS_PER_ITEM.div_ceil(tiles.width * tiles.height);
    let per_item = per_item.max(tiles.len() / (ITEMS_PER_THREAD * threads::available()));
    let items = tiles.len().div_ceil(per_item);
    threads::share(items, items, &|queue| {
        scratch::with_buffers([machine::words(schedule)], |[words]| {
            let mut machine = Machine::new(simd, job, schedule, tensors, words);
            while let Some(item) = queue.take() {
                let indices = item * per_item..tiles.len().min((item + 1) * per_item);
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
