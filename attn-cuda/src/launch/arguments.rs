//! The kernels' arguments. The structures mirror `work.cuh` and `operations.cuh`.

use std::ops::Range;

use attn_api::DType;
use attn_api::backend::{Dropout, Operand, Problem, Sequence};
use attn_sparse::schedule::Tiling;
use bytemuck::{Pod, Zeroable};

/// A null address stands for an absent tensor.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Tensor {
    pub(super) address: u64,
    pub(super) strides: [i64; 4],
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
    /// The slot for a partial result, in a backward pass the next item of its chain, or -1.
    pub(super) partial: i32,
    pub(super) first_tile: u32,
    pub(super) tiles: u32,
    /// Where its tile list starts, under a mask program.
    pub(super) list: u32,
    /// Where its sequence and head start among the transposed fp8 values. In a backward pass, its
    /// head of the output. In the `decode` family, [which part](Self::set_part) of its row tile it is.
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

    /// A paged item's keys start in the page tables.
    pub(super) fn set_table(&mut self, start: usize) {
        self.keys[1] = start as u32;
    }

    pub(super) fn set_part(&mut self, part: usize, parts: usize) {
        self.value_tile = bytemuck::cast([part as u16, parts as u16]);
    }

    /// The keys from `first` on, of slots that no row sees. `list` is an empty one.
    pub(super) fn of_slots(
        batch: usize,
        slots: Range<usize>,
        head: usize,
        first: usize,
        list: u32,
    ) -> Self {
        let keys = [batch, slots.start, slots.len()].map(|n| n as u32);
        Self { head: head as u32, row: first as u32, partial: -1, list, keys, ..Self::default() }
    }

    /// The rows from `first` on, with none in use. `list` is an empty one.
    pub(super) fn of_padding(sequence: &Sequence, head: usize, first: usize, list: u32) -> Self {
        let mut item = Self { list, ..Self::new(sequence, head, first) };
        item.queries[3] = 0;
        item
    }
}

/// How the items of a uniform batch follow from their index. See `uniform_item`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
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
    pub(super) sink_type: u32,
    /// The rows in one slot for a partial result.
    pub(super) partial_rows: u32,
    pub(super) grid: Grid,
    /// The logarithm of `fold`, where that is a power of two.
    pub(super) fold_bits: u32,
    pub(super) scale: f32,
    pub(super) dropout_factor: f32,
    /// Zeros that the compiler cannot see through.
    pub(super) zero: [u32; 2],
    pub(super) kv_scales: [Tensor; 2],
    pub(super) pages: u64,
    /// Each query head's place in the output, or -1.
    pub(super) out_heads: u64,
    /// Counts the finished parts of each split row tile, at its first slot. Null where a kernel of
    /// its own merges them.
    pub(super) arrivals: u64,
    pub(super) page_size: u32,
    /// A key's page is the high word of `2 * key * page_multiplier`, shifted right by `page_shift`.
    pub(super) page_multiplier: u32,
    pub(super) page_shift: u32,
    pub(super) page_ids: u32,
    /// The keys in one bulk copy.
    pub(super) box_keys: u32,
    pub(super) q_positions: u32,
    /// See `clear.cuh`. It is 0 where no head is zeroed.
    pub(super) cleared_strips: u32,
    /// Whether `decode` marks its keys as the first to leave L2.
    pub(super) evicts_first: u32,
}

impl Params {
    pub(super) fn with_tiling(self, tiling: Tiling) -> Self {
        let fold = tiling.folded_heads() as u32;
        let box_keys = box_keys(self.page_size as usize, tiling.keys()) as u32;
        Self { fold, fold_bits: fold.ilog2(), box_keys, ..self }
    }

    /// The fields that the problem decides.
    pub(super) fn untiled(problem: &Problem) -> Self {
        let page_size = problem.pages().map_or(0, |pages| pages.page_size() as u64);
        let page_shift = page_size.next_power_of_two().ilog2();
        Self {
            page_size: page_size as u32,
            page_multiplier: (1_u64 << (31 + page_shift)).div_ceil(page_size.max(1)) as u32,
            page_shift,
            q_heads: problem.q_heads() as u32,
            group: problem.group_size() as u32,
            lower: problem.band().lower(),
            upper: problem.band().upper(),
            sink_type: problem.sinks().map_or(0, |sinks| type_code(sinks.dtype())),
            scale: problem.scale(),
            dropout_factor: problem.dropout().map_or(1.0, Dropout::factor),
            ..Self::default()
        }
    }
}

/// The largest pieces of a tile that never cross a page: the sizes' greatest common divisor. With no
/// pages, the size is 0 and the piece is the tile.
fn box_keys(page_size: usize, keys: usize) -> usize {
    if page_size == 0 { keys } else { box_keys(keys % page_size, page_size) }
}

/// A type that a kernel learns at run time.
pub(super) fn type_code(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 1,
        DType::BF16 => 2,
        DType::F8E4M3 => 3,
        DType::I8 => 4,
        _ => 0,
    }
}

/// The `Expression` argument: the tensors and their shapes, the tables, and this run's parameters.
pub(super) fn expression(
    problem: &Problem,
    tensors: &[(Tensor, [usize; 4])],
    tables: &[u64],
) -> Vec<u64> {
    let programs = || problem.programs().map(|(_, program)| program);
    let mut words = Vec::new();
    for &(tensor, shape) in tensors {
        let last = shape.map(|size| size.saturating_sub(1).min(i32::MAX as usize) as u32);
        words.extend(bytemuck::cast::<_, [u64; 5]>(tensor));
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
