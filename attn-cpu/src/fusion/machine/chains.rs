//! Gives a chain's links their addresses in a tile, and completes its reductions and writes.

use std::slice;

use attn_api::DType;
use attn_api::backend::fusion::{Level, Reduction, Step};
use bytemuck::cast_slice;

use super::{MAX_ROWS, Machine, Source, Tile, Values};
use crate::fusion::accumulator::{Ahead, Code, MAX_STRIP, Operand, Threaded};
use crate::fusion::chain::{Chain, Link};
use crate::fusion::functions::larger;
use crate::fusion::memory::{self, is_worth_streaming};
use crate::simd::{MAX_LANES, Simd};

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
        self.begin(chain);
        for &link in &chain.links[1..] {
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
                    let (operand, code) = self.in_output(write, step).unwrap_or_else(|| {
                        staged |= 1 << write;
                        (Operand::words(self.register(register), step * columns, step), Code::Store)
                    });
                    match evens {
                        None => (code, operand),
                        Some(evens) => {
                            let code = if code == Code::Store {
                                Code::StorePairs
                            } else {
                                Code::StreamPairs
                            };
                            self.push(chain, code, operand);
                            (Code::Load, self.operand(evens))
                        }
                    }
                }
            };
            self.push(chain, code, operand);
        }
        self.push(chain, Code::End, Operand::NONE);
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
    fn push(&mut self, chain: &Chain, code: Code, operand: Operand) {
        self.operations[chain.index].push(code, operand);
    }

    /// The chain's first load, and its share of the prefetches. The hardware fetches nothing ahead
    /// while a tile is computed, and many prefetches at once would only wait for each other.
    #[inline(always)]
    fn begin(&mut self, chain: &Chain) {
        let Tile { rows, columns, .. } = self.tile;
        let first = self.operand(chain.links[0].operand().expect("a chain begins with a load"));
        if !first.is_whole_strips() {
            let staging = self.register(self.schedule.registers);
            self.push(chain, Code::Load, Operand::words(staging, 0, 0));
        }
        self.push(chain, Code::Load, first);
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
        match (self.schedule.levels[step], self.points[step]) {
            (Level::Uniform, _) => Operand::numbers(self.row_values(step), 0),
            (Level::Row, _) => Operand::numbers(self.row_values(step), 1),
            (_, Values::Rows(first, pitch)) => Operand::words(first, pitch, 1),
            (_, Values::Alternate(first, pitch)) => Operand::words(first, pitch, 2),
            (_, Values::Numbers(first, pitch)) => Operand::numbers(first, pitch),
            (_, Values::Strip(first)) => Operand::words(first, 0, 0),
        }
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

    /// The tile's place in an output, if each row is a run of elements with `step` for each point,
    /// and how to write it.
    #[inline(always)]
    fn in_output(&self, write: usize, step: usize) -> Option<(Operand, Code)> {
        let (route, Tile { rows, columns, .. }) = (&self.writes[write], self.tile);
        let ((start, len), strides) = (route.run_from(self.tile, 0), route.strides);
        let to = route.written(start);
        let size = to.dtype.size();
        (len == columns && strides[1] == step && (size == 4 || step == 1)).then_some(())?;
        let pitch = if rows == 1 { step * columns } else { strides[0] };
        let run = if pitch == step * columns { rows * pitch } else { step * columns };
        let starts = to.address.addr() | if rows == 1 { 0 } else { size * pitch };
        let streams = self.streams && is_worth_streaming(to.address, size * run);
        let code = match (to.dtype, streams && starts.is_multiple_of(16)) {
            (DType::F16, false) => Code::StoreF16,
            (DType::F16, true) => Code::StreamF16,
            (DType::BF16, false) => Code::StoreBf16,
            (DType::BF16, true) => Code::StreamBf16,
            _ if size != 4 => return None,
            (_, false) => Code::Store,
            (_, true) if starts.is_multiple_of(32) => Code::Stream,
            (_, true) => Code::StreamNarrow,
        };
        Some((Operand::elements(to.address, size, pitch, step), code))
    }

    /// # Safety
    ///
    /// The register must have the reduction's vector for each row.
    unsafe fn finish_fold(&mut self, step: usize, register: usize) {
        let (rows, is_max) = (self.tile.rows, self.is_max(step));
        // SAFETY: the caller's promise, and nothing reads the result before the next pass.
        let (vectors, out) = unsafe {
            (
                slice::from_raw_parts(self.register(register), rows * S::LANES),
                self.by_row_mut(step, rows),
            )
        };
        for (row, lanes) in cast_slice(vectors).chunks_exact(S::LANES).enumerate() {
            let mut all =
                if is_max { join::<S>(lanes, larger) } else { join::<S>(lanes, |a, b| a + b) };
            if let Some(partial) = self.partials.get_mut(step * MAX_ROWS + row) {
                *partial = match is_max {
                    _ if self.tile.column == 0 => all.into(),
                    true => larger(*partial as f32, all).into(),
                    false => *partial + f64::from(all),
                };
                all = *partial as f32;
            }
            out[row] = all.to_bits();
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

/// A vector's lanes as one, half against half.
#[inline(always)]
fn join<S: Simd>(lanes: &[f32], both: impl Fn(f32, f32) -> f32) -> f32 {
    let mut all = [0.0; MAX_LANES];
    all[..S::LANES].copy_from_slice(lanes);
    for half in (0..S::LANES.ilog2()).rev().map(|level| 1 << level) {
        for lane in 0..half {
            all[lane] = both(all[lane], all[lane + half]);
        }
    }
    all[0]
}
