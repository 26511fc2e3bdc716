//! Runs a program over one tile of points at a time.

use std::marker::PhantomData;
use std::slice;

use attn_api::DType;
use attn_api::backend::fusion::{Access, Activation, Job, Kind, Level, Reduction, Step};
use attn_api::ir::{NodeId, Scalar, UnaryOp};
use bytemuck::{cast_slice, cast_slice_mut};

use super::arithmetic::Operand;
use super::functions::{activate, larger, reduce};
use super::memory::{self, Ahead, BYTES_PER_BEAT, Place, Tensors, locate};
use super::schedule::{Instruction, Pass, Schedule, is_row_write};
use crate::interpret::operations::{self, truth};
use crate::simd::{CACHE_LINE, Simd, vectorized};

/// Points in a tile: enough to hide the cost of interpreting, and few enough for the cache.
pub(super) const TILE_POINTS: usize = 4096;
/// Points in a register. A row up to this long is read only once.
pub(super) const MAX_POINTS: usize = 8192;
pub(super) const MAX_ROWS: usize = 64;
/// Not a multiple of the page size, or all registers would compete for the same cache sets.
pub(super) const REGISTER_WORDS: usize = MAX_POINTS + 272;

const POINTS_PER_BEAT: usize = BYTES_PER_BEAT / size_of::<f32>();

fn is_slow(step: Step) -> bool {
    use UnaryOp::{Erf, Exp, Ln, Tanh};
    matches!(step, Step::Unary(Exp | Ln | Tanh | Erf, _))
        || matches!(step, Step::Activate(activation, _) if activation != Activation::Relu)
}

/// Rows that are neighbours along the last axis before the columns, and a range of their columns.
#[derive(Clone, Copy, Default)]
pub(super) struct Tile {
    pub(super) row: usize,
    pub(super) rows: usize,
    pub(super) column: usize,
    pub(super) columns: usize,
}

/// One thread's state for one run of a job.
pub(super) struct Machine<'a, S: Simd> {
    simd: S,
    job: &'a Job,
    schedule: &'a Schedule,
    tensors: &'a Tensors,
    /// Laid out as [`Schedule::words`] says.
    words: *mut u32,
    borrow: PhantomData<&'a mut [u32]>,
    /// Each step's values at the tile's points: in a register, or in place in an input, with the
    /// distance between their rows.
    points: Vec<(*const u32, usize)>,
    /// Each read's and then each write's offset and strides.
    accesses: Vec<(usize, &'a [usize])>,
    /// Each one's element at the start of the tile's first row.
    starts: Vec<usize>,
    /// The last axis before the columns.
    row_axis: usize,
    tile: Tile,
    /// The tile's products, and the distance between their rows.
    product: Option<(*const f32, usize)>,
    /// The reductions of a long row, so far.
    partials: Vec<f64>,
    ahead: Ahead,
}

impl<'a, S: Simd> Machine<'a, S> {
    pub(super) fn new(
        simd: S,
        job: &'a Job,
        schedule: &'a Schedule,
        tensors: &'a Tensors,
        words: &'a mut [u32],
    ) -> Self {
        let steps = schedule.steps.levels.len();
        let machine = Self {
            simd,
            job,
            schedule,
            tensors,
            words: words[..schedule.words()].as_mut_ptr(),
            borrow: PhantomData,
            points: vec![(std::ptr::null(), 0); steps],
            accesses: job
                .reads()
                .iter()
                .chain(job.writes())
                .map(|a| (a.offset(), a.strides()))
                .collect(),
            starts: vec![0; job.reads().len() + job.writes().len()],
            row_axis: job.shape().len() - job.column_axes() - 1,
            tile: Tile::default(),
            product: None,
            partials: vec![0.0; steps],
            ahead: Ahead::default(),
        };
        for step in (0..steps).filter(|&step| schedule.steps.levels[step] == Level::Uniform) {
            // SAFETY: a uniform step reads no tensor, and its inputs came earlier in this loop.
            unsafe { machine.compute_by_row(step, MAX_ROWS) };
        }
        machine
    }

    /// # Safety
    ///
    /// The tile must lie inside the job, and no other thread may be given its points. It has at
    /// most [`MAX_ROWS`] rows and [`MAX_POINTS`] points, or in a row job it is one whole row. A
    /// product's tile comes with its values.
    pub(super) unsafe fn run(&mut self, tile: Tile, product: Option<(*const f32, usize)>) {
        let (job, schedule) = (self.job, self.schedule);
        (self.tile, self.product) = (tile, product);
        let (shape, mut rest) = (&job.shape()[..=self.row_axis], tile.row);
        self.starts.iter_mut().zip(&self.accesses).for_each(|(start, access)| *start = access.0);
        for axis in (0..shape.len()).rev() {
            let index;
            (rest, index) =
                if axis == 0 { (0, rest) } else { (rest / shape[axis], rest % shape[axis]) };
            for (start, access) in self.starts.iter_mut().zip(&self.accesses) {
                *start = start.wrapping_add(index.wrapping_mul(access.1[axis]));
            }
        }
        let is_long = tile.columns > MAX_POINTS;
        let passes = if is_long { &schedule.streamed } else { &schedule.held };
        let piece = if is_long { TILE_POINTS } else { tile.columns };
        self.look_ahead(passes, tile.columns.div_ceil(piece));
        // SAFETY: the schedule computes each value before its readers, into a register that none of
        // its operands has, and each piece fits a register.
        unsafe {
            for pass in passes {
                pass.row_steps.iter().for_each(|&step| self.compute_by_row(step, tile.rows));
                for first in (0..tile.columns).step_by(piece) {
                    self.tile.column = tile.column + first;
                    self.tile.columns = piece.min(tile.columns - first);
                    self.execute(&pass.instructions);
                }
            }
            for write in (0..job.writes().len()).filter(|&write| is_row_write(job, write)) {
                let values = self.by_row(job.program().results()[write].index(), tile.rows);
                let (to, stride) =
                    (self.written(write), job.writes()[write].strides()[self.row_axis]);
                memory::store(
                    self.simd,
                    to,
                    [0, stride],
                    tile.rows,
                    (values, self.staging(0)),
                    None,
                );
            }
        }
    }

    /// Spreads the next tile's inputs over this one's beats, supposing that it follows in memory.
    fn look_ahead(&mut self, passes: &[Pass], pieces: usize) {
        const MOST_BYTES: usize = 256 << 10;
        let (job, tile) = (self.job, self.tile);
        let points = tile.rows * tile.columns;
        let beats = |instruction: &Instruction| match *instruction {
            Instruction::Compute { step, .. } if is_slow(job.program().steps()[step]) => {
                points / POINTS_PER_BEAT
            }
            Instruction::Store { write } if self.tensors.streams => {
                points * self.tensors.output(&job.writes()[write]).dtype.size() / BYTES_PER_BEAT
            }
            _ => 0,
        };
        let instructions = passes.iter().flat_map(|pass| &pass.instructions);
        let beats: usize = instructions.map(|instruction| pieces + beats(instruction)).sum();
        self.ahead.inputs.clear();
        let mut seen = 0_u32;
        for (read, &start) in
            job.reads().iter().zip(&self.starts).filter(|_| job.kind() != Kind::Product)
        {
            let (Some(input), Some(place)) = (read.tensor(), self.tensors.input(read)) else {
                continue;
            };
            let (pitch, step) =
                (read.strides()[self.row_axis], read.strides()[job.shape().len() - 1]);
            let span = if tile.columns < job.columns() {
                tile.columns.saturating_mul(step)
            } else {
                tile.rows.saturating_mul(pitch)
            };
            let bytes = span.saturating_mul(place.dtype.size());
            if seen >> input & 1 == 0
                && step > 0
                && span <= 2 * tile.rows * tile.columns
                && bytes <= MOST_BYTES
            {
                let next = place
                    .plus(start.wrapping_add(tile.column.wrapping_mul(step)).wrapping_add(span));
                let lines = bytes.div_ceil(CACHE_LINE * beats.max(1));
                self.ahead.inputs.push((next.address.cast_const().into(), lines));
                seen |= 1 << input;
            }
        }
    }

    fn register(&self, register: usize) -> *mut u32 {
        self.words.wrapping_add(register * REGISTER_WORDS)
    }

    /// # Safety
    ///
    /// No other borrow of this one of the two staging registers may be alive.
    unsafe fn staging(&self, which: usize) -> &'a mut [u32] {
        // SAFETY: they follow the other registers.
        unsafe {
            slice::from_raw_parts_mut(self.register(self.schedule.registers + which), MAX_POINTS)
        }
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
        self.register(self.schedule.registers + 2).wrapping_add(step * MAX_ROWS)
    }

    /// # Safety
    ///
    /// The step must have been computed or spread for this tile, and still hold its register.
    unsafe fn at_points(&self, step: NodeId) -> &'a [u32] {
        // SAFETY: its pointer is then to one word for each point.
        unsafe {
            slice::from_raw_parts(self.points[step.index()].0, self.tile.rows * self.tile.columns)
        }
    }

    fn written(&self, write: usize) -> Place {
        self.tensors
            .output(&self.job.writes()[write])
            .plus(self.starts[self.job.reads().len() + write])
    }

    /// Cuts the tile's columns where they pass the end of the last axis. Each cut has its first
    /// column in the tile, its length, and its distance from the start of the row in `access`.
    fn runs(&self, access: &'a Access) -> impl Iterator<Item = (usize, usize, usize)> + use<'a, S> {
        let (shape, strides) =
            (&self.job.shape()[self.row_axis + 1..], &access.strides()[self.row_axis + 1..]);
        let (tile, mut done) = (self.tile, 0);
        std::iter::from_fn(move || {
            let (first, column, left) = (done, tile.column + done, tile.columns - done);
            let len = match shape {
                [_, .., last] => left.min(last - column % last),
                _ => left,
            };
            done += len;
            (len > 0).then(|| (first, len, locate(0, column, shape, strides)))
        })
    }

    /// # Safety
    ///
    /// The step's inputs must have their values for these rows, which are the tile's if it reads.
    unsafe fn compute_by_row(&self, index: usize, rows: usize) {
        let word = |value: Scalar| {
            if let Scalar::Bool(value) = value { truth(value) } else { value.to_bits() }
        };
        // SAFETY: no step is its own input, and the job's accesses were checked against its tensors.
        unsafe {
            let out = self.by_row_mut(index, rows);
            match self.job.program().steps()[index] {
                Step::Constant(value) => out.fill(word(value)),
                Step::Parameter(parameter, _) => out.fill(word(self.job.parameters()[parameter])),
                Step::Read(read, _) => {
                    let access = &self.job.reads()[read];
                    self.fetch(
                        access,
                        self.starts[read],
                        [0, access.strides()[self.row_axis]],
                        rows,
                        out,
                    );
                }
                Step::Gather(read, ids) => {
                    for (row, &id) in self.by_row(ids.index(), rows).iter().enumerate() {
                        self.fetch(
                            &self.job.reads()[read],
                            self.looked_up(read, row, id),
                            [0; 2],
                            1,
                            &mut out[row..=row],
                        );
                    }
                }
                step => self.apply(step, &|input| self.by_row(input.index(), rows), out),
            }
        }
    }

    /// The start of one of the tile's rows in a table, at a clamped index.
    fn looked_up(&self, read: usize, row: usize, id: u32) -> usize {
        let access = &self.job.reads()[read];
        let (count, stride) = access.depth();
        let id = (id.cast_signed().max(0) as usize).min(count - 1);
        self.starts[read] + row * access.strides()[self.row_axis] + id * stride
    }

    /// [`memory::load`] from an element of a read's input, or the positions themselves.
    ///
    /// # Safety
    ///
    /// The elements must be among those that the read reaches.
    unsafe fn fetch(
        &self,
        read: &Access,
        start: usize,
        strides: [usize; 2],
        width: usize,
        out: &mut [u32],
    ) {
        if let Some(input) = self.tensors.input(read) {
            // SAFETY: the caller's promise.
            return unsafe { memory::load(self.simd, input.plus(start), strides, width, out) };
        }
        for (row, out) in out.chunks_exact_mut(width).enumerate() {
            let first = start.wrapping_add(row.wrapping_mul(strides[0])) as u32;
            for (out, column) in out.iter_mut().zip(0_u32..) {
                *out = first.wrapping_add(column.wrapping_mul(strides[1] as u32));
            }
        }
    }

    /// A step that only computes.
    fn apply(&self, step: Step, input: &dyn Fn(NodeId) -> &'a [u32], out: &mut [u32]) {
        let (simd, types) = (self.simd, self.job.program().types());
        vectorized!(
            simd,
            match step {
                Step::Unary(op, a) => operations::unary::<S>(op, types[a.index()], input(a), out),
                Step::Binary(op, a, b) =>
                    operations::binary(op, types[a.index()], input(a), input(b), out),
                Step::Select(a, b, c) => operations::select(input(a), input(b), input(c), out),
                Step::Activate(activation, a) => activate::<S>(activation, input(a), out),
                Step::Round(dtype, a) => {
                    // SAFETY: nothing else is staged during a step.
                    let staging = unsafe { self.staging(0) };
                    memory::round(simd, dtype, input(a), staging, out);
                }
                _ => unreachable!("{step:?} does more than compute"),
            }
        );
    }

    /// # Safety
    ///
    /// The instructions must be a pass of the schedule, in its turn, and the tile fit a register.
    unsafe fn execute(&mut self, instructions: &[Instruction]) {
        let Tile { rows, columns, .. } = self.tile;
        // SAFETY: the caller's promise gives each instruction its operands and its own register.
        vectorized!(self.simd, unsafe {
            for &instruction in instructions {
                self.ahead.beat(self.simd);
                match instruction {
                    Instruction::Compute { step, register } => {
                        let out =
                            slice::from_raw_parts_mut(self.register(register), rows * columns);
                        self.points[step] = self.compute(step, out);
                    }
                    Instruction::Spread { step, register } => {
                        let out =
                            slice::from_raw_parts_mut(self.register(register), rows * columns);
                        for (out, &value) in
                            out.chunks_exact_mut(columns).zip(self.by_row(step, rows))
                        {
                            out.fill(value);
                        }
                        self.points[step] = (out.as_ptr(), columns);
                    }
                    Instruction::Fold { step } => self.fold(step),
                    Instruction::Store { write } => self.store(write),
                }
            }
        });
    }

    /// The step's values at the tile's points, which are `out` unless they lie ready in memory.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    #[inline(always)]
    unsafe fn compute(&self, index: usize, out: &mut [u32]) -> (*const u32, usize) {
        let (columns, how) = (self.tile.columns, &self.schedule.steps);
        let operand = |step: usize| {
            let (first, pitch) = match how.levels[step] {
                Level::Point => self.points[step],
                level => (self.row_values(step).cast_const(), usize::from(level == Level::Row)),
            };
            Operand { first: first.cast(), pitch, is_number: how.levels[step] < Level::Point }
        };
        // SAFETY: the operands are there, and the job's accesses were checked against its tensors.
        unsafe {
            match (self.job.program().steps()[index], &how.arithmetic[index]) {
                (_, Some(arithmetic)) => {
                    let [a, b, c] = arithmetic.operands;
                    arithmetic.run(
                        [operand(a), operand(b), operand(c)],
                        columns,
                        cast_slice_mut(out),
                    );
                }
                (Step::Read(read, _), _) => return self.read(read, how.may_have_gaps[index], out),
                (Step::Gather(read, ids), _) => self.gather(read, ids, out),
                (Step::Product, _) => {
                    let (values, pitch) = self.product.expect("a product's tile has its values");
                    if pitch == columns || how.may_have_gaps[index] {
                        return (values.cast(), pitch);
                    }
                    let from = Place { address: values.cast_mut().cast(), dtype: DType::F32 };
                    memory::load(self.simd, from, [pitch, 1], columns, out);
                }
                (step, _) if is_slow(step) && !self.ahead.inputs.is_empty() => {
                    for (piece, out) in out.chunks_mut(4 * POINTS_PER_BEAT).enumerate() {
                        (0..4).for_each(|_| self.ahead.beat(self.simd));
                        self.apply(
                            step,
                            &|input| &self.at_points(input)[piece * 4 * POINTS_PER_BEAT..],
                            out,
                        );
                    }
                }
                (step, _) => self.apply(step, &|input| self.at_points(input), out),
            }
        }
        (out.as_ptr(), columns)
    }

    /// # Safety
    ///
    /// `out` has a word for each point of the tile.
    unsafe fn read(
        &self,
        read: usize,
        may_have_gaps: bool,
        out: &mut [u32],
    ) -> (*const u32, usize) {
        let (Tile { rows, columns, .. }, access) = (self.tile, &self.job.reads()[read]);
        let strides =
            [self.row_axis, self.job.shape().len() - 1].map(|axis| access.strides()[axis]);
        // SAFETY: each run is of the tile's points, whose elements were checked to be in the input.
        unsafe {
            for (first, len, distance) in self.runs(access) {
                let start = self.starts[read].wrapping_add(distance);
                match self.tensors.input(access) {
                    Some(input @ Place { dtype: DType::F32 | DType::I32, .. })
                        if len == columns
                            && strides[1] == 1
                            && (may_have_gaps || rows == 1 || strides[0] == len) =>
                    {
                        return (
                            input.plus(start).address.cast_const().cast(),
                            if rows == 1 { len } else { strides[0] },
                        );
                    }
                    _ if len == columns => self.fetch(access, start, strides, len, out),
                    _ => {
                        for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                            let start = start.wrapping_add(row.wrapping_mul(strides[0]));
                            self.fetch(access, start, strides, len, &mut out[first..][..len]);
                        }
                    }
                }
            }
        }
        (out.as_ptr(), columns)
    }

    /// # Safety
    ///
    /// As for [`read`](Self::read), and the indices must be there.
    unsafe fn gather(&self, read: usize, ids: NodeId, out: &mut [u32]) {
        let (Tile { rows, columns, .. }, access) = (self.tile, &self.job.reads()[read]);
        let step = access.strides()[self.job.shape().len() - 1];
        let is_by_row = self.schedule.steps.levels[ids.index()] < Level::Point;
        // SAFETY: the indices are clamped into the depth, which was checked with the other axes.
        unsafe {
            for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                for (first, len, distance) in self.runs(access) {
                    let width = if is_by_row { len } else { 1 };
                    for at in (0..len).step_by(width) {
                        let id = match is_by_row {
                            true => self.by_row(ids.index(), rows)[row],
                            false => self.at_points(ids)[row * columns + first + at],
                        };
                        let start = self.looked_up(read, row, id) + distance + at * step;
                        self.fetch(
                            access,
                            start,
                            [0, step],
                            width,
                            &mut out[first + at..][..width],
                        );
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// The reduction's input must be there.
    #[inline(always)]
    unsafe fn fold(&mut self, step: usize) {
        let Step::Reduce(reduction, input) = self.job.program().steps()[step] else { return };
        // SAFETY: the caller's promise, and nothing reads the result before the next pass.
        let (values, out) =
            unsafe { (self.at_points(input), self.by_row_mut(step, self.tile.rows)) };
        for (out, row) in out.iter_mut().zip(values.chunks_exact(self.tile.columns)) {
            let (piece, partial) =
                (f64::from(reduce(reduction, cast_slice(row))), &mut self.partials[step]);
            *partial = match reduction {
                _ if self.tile.column == 0 => piece,
                Reduction::Max => larger(*partial as f32, piece as f32).into(),
                _ => *partial + piece,
            };
            *out = (*partial as f32).to_bits();
        }
    }

    /// # Safety
    ///
    /// The write's value must be there, and the tile's points be this thread's.
    #[inline(always)]
    unsafe fn store(&self, write: usize) {
        let (simd, job, Tile { rows, columns, .. }) = (self.simd, self.job, self.tile);
        let (access, results) = (&job.writes()[write], job.program().results());
        let strides = [self.row_axis, job.shape().len() - 1].map(|axis| access.strides()[axis]);
        let streams = self.tensors.streams.then_some(&self.ahead);
        // SAFETY: no two points write one element, and each was checked to be in the output.
        unsafe {
            let values = self.at_points(results[write]);
            // RoPE on neighbours writes the even and the odd elements of the same lines.
            if let [even, odd] = job.writes()
                && (even.tensor(), even.offset() + 1, strides[1]) == (odd.tensor(), odd.offset(), 2)
                && (job.kind(), 2 * values.len() <= MAX_POINTS) == (Kind::Elementwise, true)
            {
                if write == 1 {
                    let (pairs, evens) =
                        (&mut self.staging(1)[..2 * values.len()], self.at_points(results[0]));
                    for ((pair, &even), &odd) in
                        pairs.as_chunks_mut().0.iter_mut().zip(evens).zip(values)
                    {
                        *pair = [even, odd];
                    }
                    let to = self.written(0).plus(2 * self.tile.column);
                    memory::store(
                        simd,
                        to,
                        [strides[0], 1],
                        2 * columns,
                        (pairs, self.staging(0)),
                        streams,
                    );
                }
                return;
            }
            for (first, len, distance) in self.runs(access) {
                let to = self.written(write).plus(distance);
                if len == columns {
                    let width = if strides == [len, 1] { rows * len } else { len };
                    return memory::store(
                        simd,
                        to,
                        strides,
                        width,
                        (values, self.staging(0)),
                        streams,
                    );
                }
                for (row, values) in values.chunks_exact(columns).enumerate() {
                    let (to, values) = (to.plus(row * strides[0]), &values[first..][..len]);
                    memory::store(simd, to, strides, len, (values, self.staging(0)), streams);
                }
            }
        }
    }
}

impl<S: Simd> Drop for Machine<'_, S> {
    fn drop(&mut self) {
        memory::fence();
    }
}
