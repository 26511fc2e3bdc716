//! Runs a pass's instructions, and computes the steps that no chain takes.

use std::slice;

use attn_api::DType;
use attn_api::backend::fusion::Step;
use attn_api::ir::{NodeId, Scalar};

use super::{Machine, Source, Tile, Values};
use crate::fusion::accumulator::Threaded;
use crate::fusion::functions::{activate, unary};
use crate::fusion::memory::{self, Place};
use crate::fusion::schedule::Instruction;
use crate::interpret::operations::{self, truth};
use crate::simd::vectorized;

impl<'a, S: Threaded> Machine<'a, S> {
    /// # Safety
    ///
    /// The step's inputs must have their values for these rows, which are the tile's if it reads.
    pub(super) unsafe fn compute_by_row(&self, index: usize, rows: usize) {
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
                    let read = &self.reads[read];
                    self.fetch(read, read.start, [0, read.strides[0]], rows, out);
                }
                Step::Gather(table, ids) => {
                    let table = &self.reads[table];
                    for (row, &id) in self.by_row(ids.index(), rows).iter().enumerate() {
                        let start = table.start + Self::looked_up(table, row, id);
                        self.fetch(table, start, [0; 2], 1, &mut out[row..=row]);
                    }
                }
                step => self.apply(step, &|input| self.by_row(input.index(), rows), out),
            }
        }
    }

    /// A step that only computes.
    fn apply(&self, step: Step, input: &dyn Fn(NodeId) -> &'a [u32], out: &mut [u32]) {
        let (simd, types) = (self.simd, self.job.program().types());
        match step {
            Step::Unary(op, a) => unary(simd, op, types[a.index()], input(a), out),
            Step::Activate(activation, a) => activate(simd, activation, input(a), out),
            Step::Binary(op, a, b) => {
                vectorized!(
                    simd,
                    operations::binary(op, types[a.index()], input(a), input(b), out)
                );
            }
            Step::Select(a, b, c) => {
                vectorized!(simd, operations::select(input(a), input(b), input(c), out));
            }
            Step::Round(dtype, a) => {
                // SAFETY: nothing else is staged during a step.
                let staging = unsafe { self.staging() };
                vectorized!(simd, memory::round(simd, dtype, input(a), staging, out));
            }
            _ => unreachable!("{step:?} does more than compute"),
        }
    }

    /// # Safety
    ///
    /// The instructions must be a pass of the schedule, in its turn, and the tile fit a register.
    pub(super) unsafe fn execute(&mut self, instructions: &[Instruction]) {
        let Tile { rows, columns, .. } = self.tile;
        // SAFETY: the caller's promise gives each instruction its operands and its own registers.
        unsafe {
            for instruction in instructions {
                match *instruction {
                    Instruction::Compute { step, register } => {
                        let out =
                            slice::from_raw_parts_mut(self.register(register), rows * columns);
                        self.points[step] = self.compute(step, out);
                    }
                    Instruction::Spread { step, register } => {
                        let out =
                            slice::from_raw_parts_mut(self.register(register), rows * columns);
                        self.points[step] = Values::Rows(self.register(register), columns);
                        let rows = out.chunks_exact_mut(columns).zip(self.by_row(step, rows));
                        vectorized!(
                            self.simd,
                            for (out, &value) in rows {
                                out.fill(value);
                            }
                        );
                    }
                    Instruction::Chain(ref chain) => self.run_chain(chain),
                }
            }
        }
    }

    /// The step's values at the tile's points, which are `out` unless they lie ready in memory.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    #[inline(always)]
    unsafe fn compute(&self, index: usize, out: &mut [u32]) -> Values {
        let (columns, may_have_gaps) = (self.tile.columns, self.schedule.may_have_gaps[index]);
        // SAFETY: the operands are there, and the job's accesses were checked against its tensors.
        unsafe {
            match self.job.program().steps()[index] {
                Step::Read(read, _) => return self.read(&self.reads[read], may_have_gaps, out),
                Step::Gather(read, ids) => self.gather(&self.reads[read], ids, out),
                Step::Product => {
                    let Source::Product(values, pitch) = self.source else {
                        unreachable!("a product's tile has its values")
                    };
                    if pitch == columns || may_have_gaps {
                        return Values::Rows(values.cast(), pitch);
                    }
                    let from = Place { address: values.cast_mut().cast(), dtype: DType::F32 };
                    memory::load(self.simd, from, [pitch, 1], columns, out);
                }
                step => self.apply(step, &|input| self.at_points(input), out),
            }
        }
        Values::Rows(out.as_ptr(), columns)
    }
}
