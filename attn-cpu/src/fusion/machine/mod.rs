//! Runs a program over one tile of points at a time.

mod bf16;
mod chains;
mod reads;
mod route;
mod steps;

use std::marker::PhantomData;
use std::mem::swap;
use std::slice;

use attn_api::backend::fusion::{Job, Kind, Level};
use attn_api::ir::NodeId;

use super::accumulator::{Code, MAX_STRIP, Operand, Operations, Threaded};
use super::memory::{self, Place, Tensors, locate};
use super::order::is_row_write;
use super::schedule::{Overlap, Schedule};
use route::Route;

/// A row up to this long is read only once.
const HELD_POINTS: usize = 16 << 10;
pub(super) const MAX_ROWS: usize = 128;
/// Each step has a value for each row, room for one strip, and a reciprocal for each row.
const STEP_WORDS: usize = MAX_ROWS + MAX_STRIP + MAX_ROWS;
/// A last axis this long is worth a piece of its own.
const LONG_RUN: usize = 512;

/// A machine's memory: a bank, and another to keep the values of a chain that is put off.
pub(super) fn words(schedule: &Schedule) -> usize {
    bank_words(schedule) * (1 + usize::from(schedule.overlap.is_some()))
}

/// Points in a register. Halves fill the cache more slowly.
fn register_points(schedule: &Schedule) -> usize {
    HELD_POINTS << usize::from(schedule.reads_halves)
}

/// Not a multiple of the page size, or all registers would compete for the same cache sets.
fn register_words(schedule: &Schedule) -> usize {
    register_points(schedule) + 272
}

/// A bank has the registers, one more for staging, and each step's own words.
fn bank_words(schedule: &Schedule) -> usize {
    (schedule.registers + 1) * register_words(schedule) + schedule.levels.len() * STEP_WORDS
}

/// Points in a tile: enough to hide the cost of setting out, and few enough for the registers to
/// stay in the level-2 cache. Pairs take two words a point.
pub(super) fn tile_points(schedule: &Schedule) -> usize {
    let share = schedule.registers.div_ceil(4).next_power_of_two();
    register_points(schedule) / share.clamp(1 + usize::from(schedule.writes_pairs), 4)
}

/// The length of the runs that no piece of a row crosses, if the job's rows go piece by piece.
/// Along GroupNorm's runs, its weights are then single numbers.
fn run_of_pieces(job: &Job) -> Option<usize> {
    let (columns, last) = (job.columns(), job.shape()[job.shape().len() - 1]);
    match job.kind() {
        Kind::Rows if last < columns && last >= LONG_RUN => Some(last),
        Kind::Rows if columns > HELD_POINTS => Some(columns),
        _ => None,
    }
}

/// Where a step's values at a tile's points begin, and the distance from row to row.
#[derive(Clone, Copy)]
enum Values {
    /// In a register, or in place in an input.
    Rows(*const u32, usize),
    /// In place in an input, as halves or as every other word, with the step along a row.
    Elements(Place, usize, usize),
    /// One for each row.
    Numbers(*const u32, usize),
    /// Only those of the strip that a chain is at.
    Strip(*const u32),
}

/// Rows that are neighbours along the last axis before the columns, and a range of their columns.
#[derive(Clone, Copy, Default)]
pub(super) struct Tile {
    pub(super) row: usize,
    pub(super) rows: usize,
    pub(super) column: usize,
    pub(super) columns: usize,
}

/// Who hands a machine its tile.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// With the tile that it will hand over next. Until then, this one may be unfinished.
    Walk { next: Option<Tile> },
    /// With the tile's products, and the distance between their rows.
    Product(*const f32, usize),
}

/// One thread's state for one run of a job.
pub(super) struct Machine<'a, S: Threaded> {
    simd: S,
    job: &'a Job,
    schedule: &'a Schedule,
    /// Whether writes go round the cache.
    streams: bool,
    /// The tile's bank, and the other one if there are two.
    bank: *mut u32,
    other_bank: *mut u32,
    borrow: PhantomData<&'a mut [u32]>,
    points: Vec<Values>,
    reads: Vec<Route<'a>>,
    writes: Vec<Route<'a>>,
    /// The writes that have one element for a row.
    row_writes: Vec<usize>,
    /// The axes before the columns, and the points in a row.
    row_shape: &'a [usize],
    columns: usize,
    tile: Tile,
    source: Source,
    /// Each step's reductions of rows that go piece by piece, so far.
    partials: Vec<f64>,
    run_of_pieces: Option<usize>,
    /// For each chain.
    operations: Vec<Operations<S>>,
    /// The operations of the chain that is being set out.
    draft: Vec<(Code, Operand)>,
    /// See [`bf16`].
    has_short_nans: bool,
    all_deal: bool,
    /// For each input of the next tile, where prefetching has got to, and its bytes for a point.
    ahead: Vec<(*const u8, u8)>,
    overlap: Option<Overlap>,
    /// The last tile's last chain, and its rows and columns while it has yet to run.
    late: Operations<S>,
    late_shape: Option<[usize; 2]>,
}

impl<'a, S: Threaded> Machine<'a, S> {
    pub(super) fn new(
        simd: S,
        job: &'a Job,
        schedule: &'a Schedule,
        tensors: &'a Tensors,
        memory: &'a mut [u32],
    ) -> Self {
        let steps = schedule.levels.len();
        let bank = memory[..words(schedule)].as_mut_ptr();
        let mut machine = Self {
            simd,
            job,
            schedule,
            streams: tensors.streams,
            bank,
            other_bank: bank.wrapping_add(words(schedule) - bank_words(schedule)),
            borrow: PhantomData,
            points: vec![Values::Strip(std::ptr::null()); steps],
            reads: job
                .reads()
                .iter()
                .map(|read| Route::new(job, read, tensors.input(read)))
                .collect(),
            writes: job
                .writes()
                .iter()
                .map(|write| Route::new(job, write, Some(tensors.output(write))))
                .collect(),
            row_writes: (0..job.writes().len()).filter(|&write| is_row_write(job, write)).collect(),
            row_shape: &job.shape()[..job.shape().len() - job.column_axes()],
            columns: job.columns(),
            tile: Tile::default(),
            source: Source::Walk { next: None },
            partials: vec![0.0; if run_of_pieces(job).is_some() { steps * MAX_ROWS } else { 0 }],
            run_of_pieces: run_of_pieces(job),
            operations: (0..schedule.chains).map(|_| Operations::new(simd)).collect(),
            draft: Vec::new(),
            has_short_nans: bf16::has_short_nans(job),
            all_deal: false,
            ahead: Vec::new(),
            overlap: schedule.overlap.filter(|_| run_of_pieces(job).is_none()),
            late: Operations::new(simd),
            late_shape: None,
        };
        let routes = machine.reads.iter().chain(&machine.writes);
        machine.all_deal = bf16::all_deal::<S>(job, &schedule.levels, routes);
        for _ in 0..words(schedule) / bank_words(schedule) {
            for step in (0..steps).filter(|&step| schedule.levels[step] == Level::Uniform) {
                // SAFETY: a uniform step reads no tensor, and its inputs came earlier in this loop.
                unsafe { machine.compute_by_row(step, MAX_ROWS) };
            }
            swap(&mut machine.bank, &mut machine.other_bank);
        }
        machine
    }

    /// # Safety
    ///
    /// The tile must lie inside the job, and no other thread may be given its points. It has at
    /// most [`MAX_ROWS`] rows and [`tile_points`] points, or in a row job it is one whole
    /// row. A product's tile comes with its values.
    pub(super) unsafe fn run(&mut self, tile: Tile, source: Source) {
        let (job, schedule) = (self.job, self.schedule);
        (self.tile, self.source) = (tile, source);
        if self.late_shape.is_some() {
            swap(&mut self.bank, &mut self.other_bank);
        }
        for route in self.reads.iter_mut().chain(&mut self.writes) {
            route.start =
                locate(route.access.offset(), tile.row, self.row_shape, route.row_strides);
        }
        let passes = if self.run_of_pieces.is_some() { &schedule.streamed } else { &schedule.held };
        self.ahead.clear();
        if let Source::Walk { next: Some(next) } = source {
            self.look_ahead(next);
        }
        // SAFETY: the schedule computes each value before its readers, into a register that none of
        // its operands has, and each piece fits a register.
        unsafe {
            for pass in passes {
                pass.row_steps.iter().for_each(|&step| self.compute_by_row(step, tile.rows));
                let (run, piece) = match self.run_of_pieces {
                    Some(run) if pass.reads.iter().any(|&read| self.reads[read].jumps()) => {
                        (run, tile_points(schedule))
                    }
                    Some(_) => (tile.columns, tile_points(schedule)),
                    None => (tile.columns, tile.columns),
                };
                let (mut done, mut end) = (0, 0);
                while done < tile.columns {
                    self.tile.column = tile.column + done;
                    end += if done == end { run } else { 0 };
                    self.tile.columns = piece.min(end - done);
                    self.execute(&pass.instructions);
                    done += self.tile.columns;
                }
            }
            for &write in &self.row_writes {
                let values = self.by_row(job.program().results()[write].index(), tile.rows);
                let route = &self.writes[write];
                let (to, stride) = (route.written(route.start), route.strides[0]);
                memory::store(
                    self.simd,
                    to,
                    [0, stride],
                    tile.rows,
                    (values, self.staging()),
                    false,
                );
            }
        }
    }

    fn register(&self, register: usize) -> *mut u32 {
        self.bank.wrapping_add(register * register_words(self.schedule))
    }

    /// # Safety
    ///
    /// No other borrow of the staging register may be alive.
    unsafe fn staging(&self) -> &'a mut [u32] {
        let first = self.register(self.schedule.registers);
        // SAFETY: it follows the other registers.
        unsafe { slice::from_raw_parts_mut(first, register_points(self.schedule)) }
    }

    /// # Safety
    ///
    /// No other borrow of the step's values may be alive while they are written.
    unsafe fn by_row_mut(&self, step: usize, rows: usize) -> &'a mut [u32] {
        // SAFETY: each step has `MAX_ROWS` words after the registers, and a tile has no more rows.
        unsafe { slice::from_raw_parts_mut(self.row_values(step), rows) }
    }

    fn by_row(&self, step: usize, rows: usize) -> &'a [u32] {
        // SAFETY: as above. A step's values are written before its readers run.
        unsafe { slice::from_raw_parts(self.row_values(step), rows) }
    }

    fn row_values(&self, step: usize) -> *mut u32 {
        self.register(self.schedule.registers + 1).wrapping_add(step * STEP_WORDS)
    }

    /// # Safety
    ///
    /// The step must have been computed or spread for this tile, and still hold its register.
    unsafe fn at_points(&self, step: NodeId) -> &'a [u32] {
        let Values::Rows(first, _) = self.points[step.index()] else {
            unreachable!("only chains read other values")
        };
        // SAFETY: its pointer is then to one word for each point.
        unsafe { slice::from_raw_parts(first, self.tile.rows * self.tile.columns) }
    }
}

impl<S: Threaded> Drop for Machine<'_, S> {
    fn drop(&mut self) {
        memory::fence();
    }
}
