//! Gives a chain's links their addresses in a tile, and completes its reductions and writes.

use std::slice;

use attn_api::backend::fusion::{Level, Reduction, Step};
use bytemuck::{cast_slice, cast_slice_mut};

use super::{MAX_ROWS, Machine, Source, Tile, Values};
use crate::fusion::accumulator::{Ahead, Code, MAX_STRIP, Operand, Threaded};
use crate::fusion::chain::{Chain, Link};
use crate::fusion::functions::larger;
use crate::fusion::memory::{self, is_worth_streaming};
use crate::simd::{Simd, lanes, vectorized};

impl<S: Threaded> Machine<'_, S> {
    /// # Safety
    ///
    /// The chain's operands must be there, its registers be free, and the tile be this thread's.
    pub(super) unsafe fn run_chain(&mut self, chain: &Chain) {
        let Tile { rows, columns, .. } = self.tile;
        self.operations[chain.index].rewind();
        // A bit for each write that goes by way of its register.
        let mut staged = 0_u32;
        if self.overlap.is_some_and(|overlap| overlap.carrier == chain.index) {
            // SAFETY: the late chain's values are in the other bank, which this tile leaves alone.
            unsafe { self.carry_late(chain) };
        }
        self.share_prefetches(chain);
        for &link in &chain.links {
            let (code, operand) = match link {
                Link::With(Code::Div, step) => self.divide_by(step),
                Link::With(code, step) => (code, self.operand(step)),
                Link::Map(code) => (code, Operand::NONE),
                Link::Keep { step, register } => {
                    self.points[step] = match register {
                        Some(register) => Values::Rows(self.register(register), columns),
                        None => Values::Strip(self.row_values(step).wrapping_add(MAX_ROWS)),
                    };
                    (Code::Store, self.operand(step))
                }
                Link::Fold { step, register } => {
                    let (code, identity) = match self.is_max(step) {
                        true => (Code::FoldMax, f32::NEG_INFINITY),
                        false => (Code::FoldSum, 0.0),
                    };
                    let first = self.register(register);
                    // SAFETY: the register is free, and has room for a vector for each row.
                    unsafe { slice::from_raw_parts_mut(first, rows * S::LANES) }
                        .fill(identity.to_bits());
                    (code, Operand::words(first, S::LANES, 0))
                }
                Link::Write { write, evens, register } => {
                    let step = 1 + usize::from(evens.is_some());
                    let operand = self.in_output(write, step).unwrap_or_else(|| {
                        staged |= 1 << write;
                        Operand::words(self.register(register), step * columns, step)
                    });
                    match evens {
                        None => (Code::Write, operand),
                        Some(evens) => {
                            self.push(Code::WritePairs, operand);
                            (Code::Load, self.operand(evens))
                        }
                    }
                }
            };
            self.push(code, operand);
        }
        self.operations[chain.index].finish(&mut self.draft, self.all_deal);
        let is_late = self.overlap.is_some_and(|overlap| overlap.late == chain.index);
        if is_late && staged == 0 && matches!(self.source, Source::Walk { next: Some(_) }) {
            std::mem::swap(&mut self.late, &mut self.operations[chain.index]);
            self.late_shape = Some([rows, columns]);
            return;
        }
        // SAFETY: a chain begins with a load, and each operand is a value that is there, a free
        // register, or the tile's own elements of an output.
        unsafe {
            self.operations[chain.index].run(rows, columns);
            for &link in &chain.links {
                match link {
                    Link::Fold { step, register } => self.finish_fold(step, register),
                    Link::Write { write, evens, register } if staged >> write & 1 == 1 => {
                        self.write_out(write, evens.is_some(), register);
                    }
                    _ => {}
                }
            }
        }
    }

    /// Begins a chain with the one that the last tile put off, or runs that now if they differ.
    ///
    /// # Safety
    ///
    /// The late chain's operands must still be there.
    unsafe fn carry_late(&mut self, chain: &Chain) {
        match self.late_shape.take() {
            Some(shape) if shape == [self.tile.rows, self.tile.columns] => {
                self.operations[chain.index].append(&self.late);
            }
            // SAFETY: the caller's promise, and the chain was made for this shape.
            Some([rows, columns]) => unsafe { self.late.run(rows, columns) },
            None => {}
        }
    }

    #[inline(always)]
    fn push(&mut self, code: Code, operand: Operand) {
        self.draft.push((code, Operand { has_short_nans: self.has_short_nans, ..operand }));
    }

    /// Gives the chain its share of the prefetches. The hardware fetches nothing ahead
    /// while a tile is computed, and many prefetches at once would only wait for each other.
    #[inline(always)]
    fn share_prefetches(&mut self, chain: &Chain) {
        let Tile { rows, columns, .. } = self.tile;
        let inputs = self.ahead.len() as f32;
        for (input, (next, bytes)) in self.ahead.iter_mut().enumerate() {
            // The inputs round at different places, so that their errors do not add up.
            let rounding = (input as f32 + 0.5) / inputs;
            let until = |time: f32| (time * f32::from(*bytes) + rounding) as u8;
            let mut share = usize::from(until(chain.time.end) - until(chain.time.start));
            while share > 0 {
                let step = share.min(Ahead::MAX_STEP);
                self.operations[chain.index].ahead.push(Ahead { first: *next, step });
                (*next, share) = (next.wrapping_add(step * rows * columns), share - step);
            }
        }
    }

    #[inline(always)]
    fn operand(&self, step: usize) -> Operand {
        let operand = match (self.schedule.levels[step], self.points[step]) {
            (Level::Uniform, _) => Operand::numbers(self.row_values(step), 0),
            (Level::Row, _) => Operand::numbers(self.row_values(step), 1),
            (_, Values::Rows(first, pitch)) => Operand::words(first, pitch, 1),
            (_, Values::Elements(first, pitch, step)) => Operand::elements(first, pitch, step),
            (_, Values::Numbers(first, pitch)) => Operand::numbers(first, pitch),
            (_, Values::Strip(first)) => Operand::words(first, 0, 0),
        };
        Operand { value: step as u32, ..operand }
    }

    /// [`Code::Div`] multiplies by a row's reciprocal if that is normal. Where all are, they are
    /// worked out here, once.
    fn divide_by(&self, step: usize) -> (Code, Operand) {
        let (first, pitch) = match (self.schedule.levels[step], self.points[step]) {
            (Level::Uniform | Level::Row, _) => (self.row_values(step).cast_const(), 1),
            (_, Values::Numbers(first, pitch)) => (first, pitch),
            _ => return (Code::Div, self.operand(step)),
        };
        let to = self.row_values(step).wrapping_add(MAX_ROWS + MAX_STRIP);
        let rows = if self.schedule.levels[step] == Level::Uniform { 1 } else { self.tile.rows };
        for row in 0..rows {
            // SAFETY: the step has a number for each row, and room for as many reciprocals.
            unsafe {
                let reciprocal = f32::from_bits(*first.add(row * pitch)).recip();
                if !reciprocal.is_normal() {
                    return (Code::Div, self.operand(step));
                }
                *to.add(row) = reciprocal.to_bits();
            }
        }
        (Code::Mul, Operand::numbers(to, usize::from(rows > 1)))
    }

    fn is_max(&self, step: usize) -> bool {
        matches!(self.job.program().steps()[step], Step::Reduce(Reduction::Max, _))
    }

    /// The tile's place in an output, if each row is a run of elements with `step` for each point.
    #[inline(always)]
    fn in_output(&self, write: usize, step: usize) -> Option<Operand> {
        let (route, Tile { rows, columns, .. }) = (&self.writes[write], self.tile);
        let ((start, len), strides) = (route.run_from(self.tile, 0), route.strides);
        let to = route.written(start);
        let size = to.dtype.size();
        (len == columns && strides[1] == step && matches!(size, 2 | 4)).then_some(())?;
        let pitch = if rows == 1 { step * columns } else { strides[0] };
        let run = if pitch == step * columns { rows * pitch } else { step * columns };
        let operand = Operand::elements(to, pitch, step);
        let streams = self.streams && is_worth_streaming(to.address, size * run);
        Some(if streams { operand.streamed(rows) } else { operand })
    }

    /// # Safety
    ///
    /// The register must have the reduction's vector for each row.
    unsafe fn finish_fold(&mut self, step: usize, register: usize) {
        let (rows, is_max) = (self.tile.rows, self.is_max(step));
        // SAFETY: the caller's promise, and nothing reads the result before the next pass. The
        // register and the step both have room for `MAX_ROWS`, which is whole fours.
        let (vectors, out) = unsafe {
            let rows = rows.next_multiple_of(4);
            (
                slice::from_raw_parts(self.register(register), rows * S::LANES),
                self.by_row_mut(step, rows),
            )
        };
        let (simd, out) = (self.simd, cast_slice_mut::<_, f32>(out));
        let (fours, results) = (cast_slice(vectors).as_chunks().0, out.as_chunks_mut().0);
        vectorized!(simd, {
            for (&four, results) in fours.iter().zip(results) {
                *results = if is_max { peak_each::<S>(four) } else { simd.sum_each(four) };
            }
        });
        let partials = self.partials.iter_mut().skip(step * MAX_ROWS);
        for (partial, all) in partials.zip(&mut out[..rows]) {
            *partial = match is_max {
                _ if self.tile.column == 0 => (*all).into(),
                true => larger(*partial as f32, *all).into(),
                false => *partial + f64::from(*all),
            };
            *all = *partial as f32;
        }
    }

    /// # Safety
    ///
    /// The register must have the write's values, and the tile's points be this thread's.
    unsafe fn write_out(&self, write: usize, has_pairs: bool, register: usize) {
        let (route, Tile { rows, columns, .. }) = (&self.writes[write], self.tile);
        let (each, [pitch, step]) = (1 + usize::from(has_pairs), route.strides);
        let (strides, streams) = ([pitch, step / each], self.streams);
        // SAFETY: no two points write one element, and each was checked to be in the output.
        unsafe {
            let values = slice::from_raw_parts(self.register(register), rows * columns * each);
            let store = |to, width, values| {
                memory::store(self.simd, to, strides, width, (values, self.staging()), streams);
            };
            for (first, start, len) in route.runs(self.tile) {
                let to = route.written(start);
                if len == columns {
                    let is_flat = strides == [len * each, 1];
                    return store(to, if is_flat { values.len() } else { len * each }, values);
                }
                for (row, values) in values.chunks_exact(columns).enumerate() {
                    store(to.plus(row * pitch), len, &values[first..][..len]);
                }
            }
        }
    }
}

/// The largest lane of each vector, or a short NaN if it has any.
#[inline(always)]
fn peak_each<S: Simd>(vectors: [S::Vector; 4]) -> [f32; 4] {
    let mut peaks = [0.0; 4];
    for (peak, vector) in peaks.iter_mut().zip(&vectors) {
        let lanes = lanes(vector);
        let largest = lanes.iter().fold(lanes[0], |a, &b| if a > b { a } else { b });
        let has_nan = lanes.iter().fold(false, |any, lane| any | lane.is_nan());
        *peak = if has_nan { f32::NAN } else { largest };
    }
    peaks
}
