//! Tensors as kernels address them. A dispatch binds a window of one that is larger than a binding.

use std::ops::Range;

use attn_api::DType;
use attn_api::backend::Operand;
use attn_api::ir::Coord;

/// Bytes counted from a tensor's first element, which negative strides put in the middle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) start: i64,
    pub(crate) end: i64,
}

impl Window {
    pub(crate) const EMPTY: Self = Self { start: i64::MAX, end: i64::MIN };

    pub(crate) fn bytes(self) -> u64 {
        self.end.saturating_sub(self.start).max(0) as u64
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// Some indices on each axis.
pub(crate) type Region = [Range<usize>; 4];

/// Which of a run's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// Q, K or V.
    Input(usize),
    Out,
    Lse,
    Sinks,
    InputScale(usize),
    KvScale(usize),
    /// One of those that the expressions read.
    Loaded(usize),
    DOut,
    DLse,
    DInput(usize),
    DSinks,
    DTensor(usize),
    Workspace,
    /// A tensor of an operation beside attention, which numbers them itself.
    Numbered(usize),
}

/// How a record indexes a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Queries,
    /// As the queries, with the output's heads.
    Results,
    /// The same, in the items that are not split.
    FinalResults,
    Keys,
    Partials,
    /// For each load in the expressions, the axes that a plain coordinate indexes.
    Loads(Vec<[Option<Coord>; 4]>),
    /// By the block that it reads, or by the one that it writes.
    ReadBlock,
    WrittenBlock,
}

#[derive(Clone, Debug)]
pub(crate) struct Addressed {
    pub(crate) name: &'static str,
    pub(crate) source: Source,
    pub(crate) role: Role,
    pub(crate) dtype: DType,
    pub(crate) shape: [usize; 4],
    /// In bytes, as is the first element's offset from that of the source.
    pub(crate) strides: [i64; 4],
    pub(crate) offset: i64,
    element_bytes: i64,
}

impl Addressed {
    pub(crate) fn new(source: Source, tensor: &Operand, role: Role) -> Self {
        let (name, dtype, shape) = (tensor.name(), tensor.dtype(), tensor.shape());
        let element_bytes = dtype.size() as i64;
        let strides = tensor.strides().map(|stride| stride as i64 * element_bytes);
        Self { name, source, role, dtype, shape, strides, offset: 0, element_bytes }
    }

    /// A row-major array in the workspace, whose elements are `words` long. Rows start at
    /// multiples of `row_alignment` bytes.
    pub(crate) fn workspace(role: Role, shape: [usize; 4], words: i64, row_alignment: u64) -> Self {
        let element_bytes = 4 * words;
        let row = (shape[3] as u64 * element_bytes as u64).next_multiple_of(row_alignment) as i64;
        let head = row.saturating_mul(shape[2] as i64);
        let strides = [head.saturating_mul(shape[1] as i64), head, row, element_bytes];
        let (name, source, dtype) = ("workspace", Source::Workspace, DType::F32);
        Self { name, source, role, dtype, shape, strides, offset: 0, element_bytes }
    }

    /// The same with no gaps, in any type.
    pub(crate) fn packed(dtype: DType, role: Role, shape: [usize; 4]) -> Self {
        let (of_words, element_bytes) = (Self::workspace(role, shape, 1, 4), dtype.size() as i64);
        let strides = of_words.strides.map(|stride| stride / 4 * element_bytes);
        Self { dtype, strides, element_bytes, ..of_words }
    }

    pub(crate) fn at(self, offset: u64) -> Self {
        Self { offset: offset as i64, ..self }
    }

    pub(crate) fn as_role(&self, role: Role) -> Self {
        Self { role, ..self.clone() }
    }

    pub(crate) fn region(&self) -> Region {
        self.shape.map(|size| 0..size)
    }

    pub(crate) fn whole(&self) -> Window {
        self.span(self.region())
    }

    /// The bytes that its source needs to hold it, in whole quads.
    pub(crate) fn end(&self) -> u64 {
        self.offset as u64 + self.whole().bytes().next_multiple_of(16)
    }

    /// The window over these indices, each clamped into its axis.
    pub(crate) fn span(&self, indices: Region) -> Window {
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
