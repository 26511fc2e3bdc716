//! The inner loop: a machine whose one accumulator is a strip in the processor's registers.
//!
//! A strip is read, taken through a whole chain of operations and written before the next is
//! begun, so the arithmetic runs while memory is busy, and a strip's vectors share one jump.

mod actions;
mod loops;
mod threading;

use attn_api::ir::UnaryOp;

use crate::simd::{CACHE_LINE, MAX_LANES, Simd};
pub(super) use threading::Threaded;
use threading::{Handler, Walk};

/// The vectors that a call can pass in registers.
const VECTORS: usize = 8;
/// The vectors in a strip. A row takes the longest ones that fit.
const LENGTHS: [usize; 3] = [VECTORS, VECTORS / 2, 1];
/// The points of the longest strip on any instruction set.
pub(super) const MAX_STRIP: usize = VECTORS * MAX_LANES;

/// What an operation does to the accumulator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Code {
    Load,
    Add,
    Sub,
    /// The operand less the accumulator.
    SubFrom,
    Mul,
    Div,
    /// The operand over the accumulator.
    DivInto,
    Min,
    Max,
    Square,
    Abs,
    Relu,
    Exp,
    /// The exponential of a number that is not above 0.
    Decay,
    Silu,
    GeluTanh,
    Gelu,
    /// Any other function of a float, through memory.
    Call(UnaryOp),
    Store,
    /// Round the cache, to rows that start on multiples of 32 bytes.
    Stream,
    /// The same, on multiples of 16 bytes.
    StreamNarrow,
    /// These four round to 16 bits. They stream to rows that start on multiples of 16 bytes.
    StoreF16,
    StoreBf16,
    StreamF16,
    StreamBf16,
    /// The accumulator has the odd elements, and the next operation's operand the even ones.
    StorePairs,
    /// The same, round the cache and on multiples of 16 bytes.
    StreamPairs,
    /// Into the row's one vector.
    FoldSum,
    FoldMax,
    End,
}

/// Where a value is over a tile. Distances are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    first: *mut u8,
    /// From row to row.
    pitch: usize,
    /// From point to point. With 0, all of a row's strips have one place.
    step: usize,
    /// Whether that place has one word for all the points.
    is_number: bool,
}

impl Operand {
    pub(super) const NONE: Self = Self::words(std::ptr::null(), 0, 0);

    /// The distances are in words.
    pub(super) const fn words(first: *const u32, pitch: usize, step: usize) -> Self {
        Self::elements(first.cast_mut().cast(), size_of::<u32>(), pitch, step)
    }

    /// The distances are in elements of this many bytes.
    pub(super) const fn elements(first: *mut u8, size: usize, pitch: usize, step: usize) -> Self {
        Self { first, pitch: pitch.wrapping_mul(size), step: step * size, is_number: false }
    }

    /// One word for each row.
    pub(super) fn numbers(first: *const u32, pitch: usize) -> Self {
        Self { is_number: true, ..Self::words(first, pitch, 0) }
    }

    fn sort(&self) -> usize {
        if self.is_number { actions::NUMBER } else { self.step }
    }

    /// Whether each strip's words are neighbours, as those of a chain's first operand must be.
    pub(super) fn is_whole_strips(&self) -> bool {
        !self.is_number && self.step <= size_of::<u32>()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    /// For each of the [`LENGTHS`].
    handlers: [Handler; 3],
    operand: Operand,
    code: Code,
}

/// Memory to prefetch, a few bytes for each point of a tile.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub(super) first: *const u8,
    /// At most [`MAX_STEP`](Self::MAX_STEP).
    pub(super) step: usize,
}

impl Ahead {
    pub(super) const MAX_STEP: usize = 4;

    /// The part of a strip of `N` vectors. Asking for a line twice is quicker than a branch.
    #[inline(always)]
    fn prefetch<S: Simd, const N: usize>(self, simd: S, point: usize) {
        const POINTS: usize = CACHE_LINE / Ahead::MAX_STEP;
        for line in 0..(N * S::LANES).div_ceil(POINTS) {
            simd.prefetch(self.first.wrapping_add((point + line * POINTS) * self.step));
        }
    }
}

/// Some columns of each row of a tile.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    rows: usize,
    start: usize,
    end: usize,
    /// All the tile's columns.
    columns: usize,
    ahead: &'a [Ahead],
}

/// A chain's operations. They are given again for each tile, and mostly only their operands move.
pub(super) struct Operations<S> {
    simd: S,
    list: Vec<Operation>,
    len: usize,
    /// For the longest strips: the chain's own loop, if it has one.
    walk: Walk<S>,
    pub(super) ahead: Vec<Ahead>,
}

impl<S: Threaded> Operations<S> {
    pub(super) fn new(simd: S) -> Self {
        Self { simd, list: Vec::new(), len: 0, walk: S::walk::<VECTORS>(), ahead: Vec::new() }
    }

    pub(super) fn rewind(&mut self) {
        self.len = 0;
        self.ahead.clear();
    }

    #[inline(always)]
    pub(super) fn push(&mut self, code: Code, operand: Operand) {
        let Operand { first, pitch, step, is_number } = operand;
        match self.list.get_mut(self.len) {
            Some(Operation { code: known, operand: own, .. })
                if (*known, own.step, own.is_number) == (code, step, is_number) =>
            {
                (own.first, own.pitch) = (first, pitch);
            }
            _ => self.replace(code, Operand { first, pitch, step, is_number }),
        }
        self.len += 1;
    }

    #[cold]
    fn replace(&mut self, code: Code, operand: Operand) {
        self.list.truncate(self.len);
        self.list.push(Operation {
            handlers: actions::handlers::<S>(code, &operand),
            operand,
            code,
        });
        if code == Code::End {
            self.walk = loops::find(&self.list[..self.len]).unwrap_or(S::walk::<VECTORS>());
        }
    }

    /// Adds another chain's operations, all but its end.
    pub(super) fn append(&mut self, other: &Self) {
        for operation in &other.list[..other.len - 1] {
            self.push(operation.code, operation.operand);
        }
    }

    /// Takes each point of a tile through the operations.
    ///
    /// # Safety
    ///
    /// The first loads [whole strips](Operand::is_whole_strips), and the last is [`Code::End`]. Each operand has
    /// the words that its code reads or writes, at every point.
    pub(super) unsafe fn run(&self, rows: usize, columns: usize) {
        let is_flat =
            |Operation { operand, .. }: &Operation| operand.pitch == operand.step * columns;
        let is_one_row = rows > 1 && self.list[..self.len].iter().all(is_flat);
        let [rows, columns] = if is_one_row { [1, rows * columns] } else { [rows, columns] };
        let [long, short] = [0, 1].map(|length| columns - columns % (LENGTHS[length] * S::LANES));
        for (walk, start, end) in [
            (self.walk, 0, long),
            (S::walk::<{ LENGTHS[1] }>(), long, short),
            (S::walk::<1>(), short, columns),
        ] {
            if start < end {
                let span = Span { rows, start, end, columns, ahead: &self.ahead };
                // SAFETY: the caller's promise. Only single vectors meet the end of a row, and a
                // loop was found when the list last changed, since that always replaces its end.
                unsafe { walk(self.simd, self.list.as_ptr(), span) };
            }
        }
    }
}
