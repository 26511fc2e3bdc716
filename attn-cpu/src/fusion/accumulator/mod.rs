//! The inner loop: a machine whose one accumulator is a strip in the processor's registers.
//!
//! A strip is read, taken through a whole chain of operations and written before the next is
//! begun, so the arithmetic runs while memory is busy, and a strip's vectors share one jump.

mod actions;
mod loops;
mod operand;
mod rope;
mod shorten;
mod threading;

use attn_api::ir::UnaryOp;

use crate::simd::{CACHE_LINE, MAX_LANES, Simd};
pub(super) use operand::Operand;
use operand::step;
pub(super) use threading::Threaded;
use threading::{Handler, Walk};

/// The vectors that a call can pass in registers.
const VECTORS: usize = 8;
/// The fewest vectors in a strip, but for the single ones at the end of a row.
pub(super) const SHORT_VECTORS: usize = VECTORS / 2;
/// The vectors in a strip. A row takes the longest ones that fit.
const LENGTHS: [usize; 3] = [VECTORS, SHORT_VECTORS, 1];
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
    /// Times the operand, plus the next operation's, which is of the same sort.
    MulAdd,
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
    /// These two round to 16 bits, and widen again.
    RoundF16,
    RoundBf16,
    /// To a register or a strip.
    Store,
    /// To an output's type, and round the cache if the operand streams.
    Write,
    /// The accumulator has the odd elements, and the next operation's operand the even ones.
    WritePairs,
    /// Into the row's one vector.
    FoldSum,
    /// [`Square`](Self::Square) and then that.
    FoldSquares,
    FoldMax,
    End,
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

    /// The part of a strip of `N` vectors. An odd step asks for some lines twice, which is quicker
    /// than counting.
    #[inline(always)]
    fn prefetch<S: Simd, const N: usize>(self, simd: S, point: usize) {
        let first = self.first.wrapping_add(point * self.step);
        let lines = |step: usize| (N * S::LANES * step).div_ceil(CACHE_LINE);
        let (half, all) = (lines(Self::MAX_STEP / 2), lines(Self::MAX_STEP));
        (0..half).for_each(|line| simd.prefetch(first.wrapping_add(line * CACHE_LINE)));
        if self.step > Self::MAX_STEP / 2 {
            (half..all).for_each(|line| simd.prefetch(first.wrapping_add(line * CACHE_LINE)));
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

    /// Adds a chain's operations and the end, and empties their list. See [`shorten::deal`].
    pub(super) fn finish(&mut self, chain: &mut Vec<(Code, Operand)>, all_deal: bool) {
        shorten::fuse(chain);
        shorten::deal(chain, all_deal);
        chain.drain(..).for_each(|(code, operand)| self.push(code, operand));
        self.push(Code::End, Operand::NONE);
    }

    #[inline(always)]
    fn push(&mut self, code: Code, operand: Operand) {
        match self.list.get_mut(self.len) {
            Some(known) if (known.code, known.operand.sort) == (code, operand.sort) => {
                known.operand = operand;
            }
            _ => self.replace(code, operand),
        }
        self.len += 1;
    }

    #[cold]
    fn replace(&mut self, code: Code, operand: Operand) {
        self.list.truncate(self.len);
        self.list.push(Operation {
            handlers: actions::handlers::<S>(code, operand.sort),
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
    /// The first is [`Code::Load`], and the last [`Code::End`]. Each operand has the elements
    /// that its code reads or writes, at every point.
    pub(super) unsafe fn run(&self, rows: usize, columns: usize) {
        let is_flat =
            |Operation { operand, .. }: &Operation| operand.pitch == step(operand.sort) * columns;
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
