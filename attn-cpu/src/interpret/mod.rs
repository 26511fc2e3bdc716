//! Runs mask and score programs over a line of scores, one operation at a time.
//!
//! A register holds one node's value at every score of the line, as 32-bit words; true is all ones.
//! A node is computed only as often as it varies: once for an item, for a tile of keys, for a
//! line's rows, or for every score.

mod compile;
mod loads;
mod math;
pub(crate) mod operations;

use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{Coord, NodeId, Op, Program, Scalar, Type, Varies};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::kernel::{Lanes, Query};
use crate::simd::{Simd, vectorized};
use crate::tensor::Input;
pub(crate) use compile::Compiled;

/// One thread's state for one program.
pub(crate) struct Interpreter<'a, S: Simd> {
    simd: S,
    compiled: &'a Compiled,
    program: &'a Program,
    tensors: &'a [Input<'a>],
    scale: f32,
    registers: &'a mut [S::Vector],
    /// One register's worth, for rows that are about to be transposed.
    staging: &'a mut [S::Vector],
    lanes: Lanes,
    /// The sequence, and the key and value head.
    item: Option<(Sequence, usize)>,
    first_key: usize,
}

impl<'a, S: Simd> Interpreter<'a, S> {
    /// `memory` has the length that [`Compiled::vectors`] gives.
    pub(crate) fn new(
        simd: S,
        compiled: &'a Compiled,
        program: &'a Program,
        problem: &Problem,
        tensors: &'a [Input<'a>],
        memory: &'a mut [S::Vector],
    ) -> Self {
        let (staging, registers) = memory.split_at_mut(memory.len() / (compiled.registers + 1));
        let (scale, lanes) = (problem.scale(), Lanes::Rows);
        let (item, first_key) = (None, 0);
        Self { simd, compiled, program, tensors, scale, registers, staging, lanes, item, first_key }
    }

    /// Computes what is fixed for a work item.
    pub(crate) fn begin_item(&mut self, lanes: Lanes, sequence: Sequence, kv_head: usize) {
        (self.lanes, self.item) = (lanes, Some((sequence, kv_head)));
        let steps = lanes.steps_touching::<S>(self.staging.len());
        self.compute([Varies::Never; 2], &[], 0..steps, &[]);
    }

    /// Computes what varies only with the key. Steps count from the first of these keys.
    pub(crate) fn begin_tile(&mut self, keys: Range<usize>) {
        self.first_key = keys.start;
        self.compute([Varies::ByKey; 2], &[], 0..self.lanes.steps_touching::<S>(keys.len()), &[]);
    }

    /// Replaces a line's unscaled scores, from `first_step` on, by the program's results.
    pub(crate) fn run(&mut self, queries: &[Query], first_step: usize, line: &mut [S::Vector]) {
        let steps = first_step..first_step + line.len();
        self.compute([Varies::ByRow, Varies::ByScore], queries, steps.clone(), line);
        let result = self.compiled.steps[self.compiled.steps.len() - 1].register;
        line.copy_from_slice(&self.registers[result * self.staging.len()..][steps]);
    }

    fn compute(
        &mut self,
        kinds: [Varies; 2],
        queries: &[Query],
        steps: Range<usize>,
        scores: &[S::Vector],
    ) {
        vectorized!(self.simd, {
            for (index, step) in self.compiled.steps.iter().enumerate() {
                if step.varies == kinds[0] || step.varies == kinds[1] {
                    self.compute_node(index, queries, steps.clone(), scores);
                }
            }
        });
    }

    #[inline(always)]
    fn compute_node(
        &mut self,
        index: usize,
        queries: &[Query],
        steps: Range<usize>,
        scores: &[S::Vector],
    ) {
        let (simd, lanes, program, plan) =
            (self.simd, self.lanes, self.program, &self.compiled.steps);
        let (node, step, stride) = (program.nodes()[index], plan[index], self.staging.len());
        let len =
            if matches!(step.varies, Varies::Never | Varies::ByRow) { 1 } else { steps.len() };
        let first_key = self.first_key + steps.start * lanes.keys_per_step::<S>();

        let (before, rest) = self.registers.split_at_mut(step.register * stride);
        let (register, after) = rest.split_at_mut(stride);
        let register = &mut register[steps.start..];
        let input = |id: NodeId| -> &[u32] {
            let from = plan[id.index()].register;
            let vectors = match from.checked_sub(step.register + 1) {
                Some(later) => &after[later * stride..],
                None => &before[from * stride..],
            };
            cast_slice(&vectors[steps.start..][..len])
        };
        let type_of = |id: NodeId| program.nodes()[id.index()].ty();
        let out: &mut [u32] = cast_slice_mut(&mut register[..len]);

        match node.op() {
            Op::Score => {
                let scale = self.scale;
                operations::map(out, cast_slice(scores), |score: f32| score * scale);
            }
            Op::Coord(Coord::Kv) => {
                let shift = if lanes == Lanes::Rows { S::LANES.ilog2() } else { 0 };
                for (out, place) in out.iter_mut().zip(0_u32..) {
                    *out = first_key as u32 + (place >> shift);
                }
            }
            Op::Coord(coord) => {
                let (sequence, kv_head) = self.item.as_ref().expect("an item was begun");
                for (lane, out) in out.iter_mut().enumerate() {
                    // Lanes with no row of their own repeat the last.
                    let query = || &queries[lane.min(queries.len() - 1)];
                    *out = match coord {
                        Coord::Batch => sequence.index() as u32,
                        Coord::Head => query().head as u32,
                        Coord::KvHead => *kv_head as u32,
                        Coord::Q => (query().row as u32).wrapping_add_signed(sequence.q_offset()),
                        Coord::Row => query().row as u32,
                        Coord::QLen => sequence.q_len() as u32,
                        Coord::KvLen => sequence.kv_len() as u32,
                        _ => unreachable!("the plan let {coord:?} through"),
                    };
                }
            }
            Op::Constant(value) => out.fill(word(value)),
            Op::Parameter(parameter) => out.fill(word(program.parameters()[parameter])),
            Op::Table { table, index } => {
                loads::table(program.tables()[table].words(), input(index), out);
                if node.ty() == Type::Bool {
                    out.iter_mut().for_each(|word| *word = operations::truth(*word != 0));
                }
            }
            Op::Load { tensor, index } => {
                let (tensor, ty, index) = (&self.tensors[tensor], node.ty(), index.map(input));
                match step.key_axis {
                    Some(axis) => {
                        let keys = first_key..first_key + len * lanes.keys_per_step::<S>();
                        let walk = loads::Walk { tensor, ty, index, axis, keys };
                        walk.read(simd, lanes, self.staging, register);
                    }
                    None => loads::gather(tensor, ty, index, out),
                }
            }
            Op::Unary(op, a) => operations::unary::<S>(op, type_of(a), input(a), out),
            Op::Binary(op, a, b) => operations::binary(op, type_of(a), input(a), input(b), out),
            Op::Select { condition, then, otherwise } => {
                operations::select(input(condition), input(then), input(otherwise), out);
            }
            op => unreachable!("the plan let {op:?} through"),
        }
        if step.is_spread {
            let first = register[0];
            register[..steps.len()].fill(first);
        }
    }
}

fn word(value: Scalar) -> u32 {
    match value {
        Scalar::Bool(value) => operations::truth(value),
        number => number.to_bits(),
    }
}
