//! Finds the part of each tensor that a work item touches, so that a dispatch can bind a window
//! of a tensor that is larger than a binding.

use std::ops::Range;

use attn_api::backend::{Operand, Problem, Sequence};
use attn_api::ir::{Coord, Op};

use crate::source;

/// Bytes counted from a tensor's first element, which negative strides put in the middle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Window {
    pub(super) start: i64,
    pub(super) end: i64,
}

impl Window {
    pub(super) const EMPTY: Self = Self { start: i64::MAX, end: i64::MIN };

    pub(super) fn bytes(self) -> u64 {
        self.end.saturating_sub(self.start).max(0) as u64
    }

    pub(super) fn join(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// The coordinates that one work item or merge covers.
pub(super) struct Extent {
    pub(super) sequence: Sequence,
    pub(super) heads: Range<usize>,
    pub(super) kv_head: usize,
    pub(super) queries: Range<usize>,
    pub(super) keys: Range<usize>,
    pub(super) slots: Range<usize>,
    /// Whether it reads inputs, and whether it writes the results.
    pub(super) reads: bool,
    pub(super) writes: bool,
}

/// How an extent indexes a tensor.
#[derive(Clone, Debug)]
enum Role {
    Queries,
    Keys,
    Results,
    Partials,
    /// For each load in the expressions, the axes that a plain coordinate indexes.
    Loads(Vec<[Option<Coord>; 4]>),
}

/// A tensor as the kernels address it.
#[derive(Clone, Debug)]
pub(super) struct Addressed {
    pub(super) name: &'static str,
    role: Role,
    pub(super) shape: [usize; 4],
    /// In bytes.
    pub(super) strides: [i64; 4],
    element_bytes: i64,
}

impl Addressed {
    fn new(tensor: &Operand, role: Role) -> Self {
        let element_bytes = tensor.dtype().size() as i64;
        let strides = tensor.strides().map(|stride| stride as i64 * element_bytes);
        Self { name: tensor.name(), role, shape: tensor.shape(), strides, element_bytes }
    }

    pub(super) fn queries(tensor: &Operand) -> Self {
        Self::new(tensor, Role::Queries)
    }

    pub(super) fn keys(tensor: &Operand) -> Self {
        Self::new(tensor, Role::Keys)
    }

    pub(super) fn results(tensor: &Operand) -> Self {
        Self::new(tensor, Role::Results)
    }

    /// A tensor that is read anywhere.
    pub(super) fn lookup(tensor: &Operand) -> Self {
        Self::new(tensor, Role::Loads(vec![[None; 4]]))
    }

    /// The tensor at `index` among those that the expressions read.
    pub(super) fn loaded(problem: &Problem, index: usize) -> Self {
        let loads = source::programs(problem).flat_map(|(_, program)| {
            let coordinate = |node: attn_api::ir::NodeId| match program.nodes()[node.index()].op() {
                Op::Coord(coord) => Some(coord),
                _ => None,
            };
            program.nodes().iter().filter_map(move |node| match node.op() {
                Op::Load { tensor, index: axes } if tensor == index => Some(axes.map(coordinate)),
                _ => None,
            })
        });
        Self::new(&problem.tensors()[index], Role::Loads(loads.collect()))
    }

    /// The workspace, as `output.wgsl` lays it out.
    pub(super) fn partials(slots: usize, rows: usize, value_size: usize) -> Self {
        let quads = 1 + value_size.div_ceil(4);
        let row_bytes = 16 * quads as i64;
        let (shape, strides) =
            ([slots, rows, 1, quads], [row_bytes * rows as i64, row_bytes, 0, 16]);
        Self { name: "workspace", role: Role::Partials, shape, strides, element_bytes: 16 }
    }

    pub(super) fn whole(&self) -> Window {
        self.span(self.shape.map(|size| 0..size))
    }

    /// The most bytes that one load may reach for a single score, which no tiling can lessen.
    pub(super) fn widest_load(&self) -> u64 {
        let Role::Loads(loads) = &self.role else { return 0 };
        let indices = |coord| match coord {
            Some(Coord::Batch | Coord::Head | Coord::KvHead | Coord::Row | Coord::Kv) => 0..1,
            _ => 0..usize::MAX,
        };
        loads.iter().map(|axes| self.span(axes.map(indices)).bytes()).max().unwrap_or(0)
    }

    pub(super) fn window(&self, extent: &Extent) -> Window {
        let one = |index: usize| index..index + 1;
        let from = |start: usize, range: &Range<usize>| start + range.start..start + range.end;
        let (sequence, all) = (&extent.sequence, 0..usize::MAX);
        let rows = || {
            let positions = from(sequence.q_start(), &extent.queries);
            self.span([one(sequence.q_batch()), extent.heads.clone(), positions, all.clone()])
        };
        match &self.role {
            Role::Queries if extent.reads => rows(),
            Role::Results if extent.writes => rows(),
            Role::Keys => {
                let positions = from(sequence.kv_start(), &extent.keys);
                self.span([one(sequence.kv_batch()), one(extent.kv_head), positions, all])
            }
            Role::Partials => self.span([extent.slots.clone(), all.clone(), all.clone(), all]),
            Role::Loads(loads) if extent.reads => {
                let indices = |coord| match coord {
                    Some(Coord::Batch) => one(sequence.index()),
                    Some(Coord::Head) => extent.heads.clone(),
                    Some(Coord::KvHead) => one(extent.kv_head),
                    Some(Coord::Row) => extent.queries.clone(),
                    Some(Coord::Kv) => extent.keys.clone(),
                    _ => all.clone(),
                };
                let windows = loads.iter().map(|axes| self.span(axes.map(indices)));
                windows.fold(Window::EMPTY, Window::join)
            }
            _ => Window::EMPTY,
        }
    }

    /// The window over these indices, each clamped into its axis.
    fn span(&self, indices: [Range<usize>; 4]) -> Window {
        let mut window = Window { start: 0, end: self.element_bytes };
        for ((range, size), stride) in indices.into_iter().zip(self.shape).zip(self.strides) {
            if range.is_empty() || size == 0 {
                return Window::EMPTY;
            }
            let [a, b] = [range.start, range.end - 1].map(|i| i.min(size - 1) as i64 * stride);
            window.start += a.min(b);
            window.end += a.max(b);
        }
        window
    }
}
