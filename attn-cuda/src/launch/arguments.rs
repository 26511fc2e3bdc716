//! The kernels' arguments. The structures mirror `work.cuh` and `operations.cuh`.

use attn_api::backend::{Operand, Problem, Sequence};
use bytemuck::{Pod, Zeroable};

/// A null address stands for an absent tensor.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tensor {
    pub(super) address: u64,
    strides: [i64; 4],
}

impl Tensor {
    pub(super) fn new(address: u64, operand: &Operand) -> Self {
        Self { address, strides: operand.strides().map(|stride| stride as i64) }
    }
}

/// One block's work, with all that it needs to know of its sequence.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Item {
    sequence: u32,
    /// The first query head.
    head: u32,
    /// The first folded row.
    row: u32,
    /// The slot for a partial result, or -1.
    pub(super) partial: i32,
    pub(super) first_tile: u32,
    pub(super) tiles: u32,
    /// Where its tile list starts, under a mask program.
    pub(super) list: u32,
    /// Where its sequence and head start among the transposed fp8 values.
    pub(super) value_tile: u32,
    queries: [u32; 4],
    keys: [u32; 3],
    q_offset: i32,
}

impl Item {
    pub(super) fn new(sequence: &Sequence, head: usize, row: usize) -> Self {
        let queries = [sequence.q_batch(), sequence.q_start(), sequence.rows(), sequence.q_len()];
        Self {
            sequence: sequence.index() as u32,
            head: head as u32,
            row: row as u32,
            partial: -1,
            queries: queries.map(|n| n as u32),
            keys: [sequence.kv_batch(), sequence.kv_start(), sequence.kv_len()].map(|n| n as u32),
            q_offset: sequence.q_offset(),
            ..Self::default()
        }
    }
}

/// How the items of a uniform batch follow from their index. See `uniform_item`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Grid {
    pub(super) q_len: u32,
    pub(super) kv_len: u32,
    pub(super) q_offset: i32,
    pub(super) row_tiles: u32,
    pub(super) units: u32,
    pub(super) last_units: u32,
    pub(super) splits: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Params {
    pub(super) q: Tensor,
    pub(super) k: Tensor,
    pub(super) v: Tensor,
    pub(super) out: Tensor,
    pub(super) lse: Tensor,
    pub(super) sinks: Tensor,
    pub(super) input_scales: [Tensor; 3],
    /// Null where `grid` gives the items.
    pub(super) items: u64,
    pub(super) lists: u64,
    pub(super) partials: u64,
    pub(super) value_tiles: u64,
    /// Deals items to persistent blocks. Null where each block has one.
    pub(super) counter: u64,
    pub(super) item_count: u32,
    pub(super) q_heads: u32,
    pub(super) group: u32,
    pub(super) fold: u32,
    pub(super) lower: i32,
    pub(super) upper: i32,
    /// 0 for f32, 1 for f16 and 2 for bf16.
    pub(super) sink_type: u32,
    /// The rows in one slot for a partial result.
    pub(super) partial_rows: u32,
    pub(super) grid: Grid,
    /// The logarithm of `fold`, where that is a power of two.
    pub(super) fold_bits: u32,
    pub(super) scale: f32,
    /// A zero that the compiler cannot see through.
    pub(super) zero: u32,
}

/// The `Expression` argument: the tensors, the tables, and then this run's parameters.
pub(super) fn expression(problem: &Problem, tensors: &[u64], tables: &[u64]) -> Vec<u64> {
    let programs = || problem.score().into_iter().chain(problem.mask());
    let mut words = Vec::new();
    for (&address, operand) in tensors.iter().zip(problem.tensors()) {
        let last = operand.shape().map(|size| (size - 1).min(i32::MAX as usize) as u32);
        words.extend(bytemuck::cast::<_, [u64; 5]>(Tensor::new(address, operand)));
        words.extend(bytemuck::cast::<_, [u64; 2]>(last));
    }
    for (&address, table) in tables.iter().zip(programs().flat_map(|program| program.tables())) {
        words.extend([address, table.words().len() as u64 - 1]);
    }
    let mut parameters =
        programs().flat_map(|program| program.parameters()).map(|value| value.to_bits());
    while let Some(first) = parameters.next() {
        words.push(bytemuck::cast([first, parameters.next().unwrap_or(0)]));
    }
    // An empty structure still takes a byte.
    words.push(0);
    words
}
