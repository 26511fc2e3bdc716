//! What each [`Code`] does to a strip.

use attn_api::ir::Type;
use attn_api::{bf16, f16};

use super::operand::*;
use super::threading::{Handler, Threaded};
use super::{Code, LENGTHS, Operation};
use crate::fusion::functions::{decay, exp, gelu, gelu_tanh, larger, silu, unary};
use crate::fusion::strip::Strip;
use crate::simd::{Simd, align_stack, lanes_mut};

/// An operation, at a strip's first point.
#[derive(Clone, Copy)]
pub(super) struct Here {
    pub(super) operation: *const Operation,
    pub(super) row: usize,
    pub(super) column: usize,
    /// The strip's points, which only a single vector may lack some of.
    pub(super) len: usize,
}

impl Here {
    #[inline(always)]
    fn len<S: Simd, const N: usize>(self) -> usize {
        if N == 1 { self.len } else { Strip::<S, N>::POINTS }
    }

    /// The strip's place in the operand, whose `sort` is known.
    ///
    /// # Safety
    ///
    /// The operation must be alive.
    #[inline(always)]
    unsafe fn place<T>(self, sort: Sort) -> *mut T {
        // SAFETY: the caller's promise.
        let Operand { first, pitch, .. } = unsafe { (*self.operation).operand };
        let row = first.wrapping_add(self.row.wrapping_mul(pitch));
        row.wrapping_add(self.column * step(sort)).cast()
    }

    /// # Safety
    ///
    /// The operand must be of [whole strips](Operand::is_whole_strips).
    #[inline(always)]
    pub(super) unsafe fn whole_strip<S: Simd, const N: usize>(self, simd: S) -> Strip<S, N> {
        // SAFETY: the caller's promise.
        unsafe {
            let is_one = (*self.operation).operand.sort == STRIP;
            let from = if is_one { self.place(STRIP) } else { self.place(WORDS) };
            Strip::load(simd, from, self.len::<S, N>())
        }
    }

    /// # Safety
    ///
    /// The operand must be of this `SORT`.
    #[inline(always)]
    pub(super) unsafe fn operand<S: Simd, const N: usize, const SORT: Sort>(
        self,
        simd: S,
    ) -> Strip<S, N> {
        // SAFETY: the caller's promise.
        unsafe {
            let (from, len) = (self.place::<u32>(SORT), self.len::<S, N>());
            match SORT {
                NUMBER => Strip::splat(simd, f32::from_bits(*from)),
                F16 => Strip::load_halves::<f16, 1>(simd, from.cast(), len),
                BF16 => Strip::load_halves::<bf16, 1>(simd, from.cast(), len),
                DEALT => Strip::load_dealt(simd, from.cast(), len),
                ALTERNATE_WORDS => Strip::load_alternate(simd, from, len),
                ALTERNATE_F16 => Strip::load_halves::<f16, 2>(simd, from.cast(), len),
                ALTERNATE_BF16 => Strip::load_halves::<bf16, 2>(simd, from.cast(), len),
                _ => Strip::load(simd, from, len),
            }
        }
    }

    /// # Safety
    ///
    /// The operation must be alive.
    #[inline(always)]
    unsafe fn with_short_nans<S: Simd, const N: usize>(self, x: Strip<S, N>) -> Strip<S, N> {
        // SAFETY: the caller's promise.
        if unsafe { (*self.operation).operand.has_short_nans } { x } else { x.with_short_nans() }
    }

    /// The same point of a later operation.
    #[inline(always)]
    pub(super) fn after(self, operations: usize) -> Self {
        Self { operation: self.operation.wrapping_add(operations), ..self }
    }

    /// Writes a strip, and in an alternate sort the even elements before it.
    ///
    /// # Safety
    ///
    /// The operand must be of this `SORT`, and `STREAM` be its own.
    #[inline(always)]
    unsafe fn write<S: Simd, const N: usize, const SORT: Sort, const STREAM: usize>(
        self,
        x: Strip<S, N>,
        evens: Strip<S, N>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let (to, len) = (self.place(SORT), self.len::<S, N>());
            match SORT {
                F16 => x.write_halves::<f16, STREAM>(false, to, len),
                BF16 | DEALT => x.write_halves::<bf16, STREAM>(SORT == DEALT, to, len),
                ALTERNATE_WORDS => x.write_pairs::<STREAM>(evens, to, len),
                ALTERNATE_F16 => x.write_half_pairs::<f16, STREAM>(evens, to, len),
                ALTERNATE_BF16 => x.write_half_pairs::<bf16, STREAM>(evens, to, len),
                _ => x.write::<STREAM>(to, len),
            }
        }
    }

    /// [`write`](Self::write), round the cache if the operand streams.
    ///
    /// # Safety
    ///
    /// The operand must be of this `SORT`.
    #[inline(always)]
    pub(super) unsafe fn write_out<S: Simd, const N: usize, const SORT: Sort>(
        self,
        x: Strip<S, N>,
        evens: Strip<S, N>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let (x, evens) = match SORT {
                BF16 | DEALT => (self.with_short_nans(x), evens),
                ALTERNATE_BF16 => (self.with_short_nans(x), self.with_short_nans(evens)),
                _ => (x, evens),
            };
            match (*self.operation).operand.stream {
                32 if cfg!(target_arch = "x86_64") => self.write::<S, N, SORT, 32>(x, evens),
                16 if cfg!(target_arch = "x86_64") => self.write::<S, N, SORT, 16>(x, evens),
                _ => self.write::<S, N, SORT, 0>(x, evens),
            }
        }
    }
}

pub(super) trait Action {
    /// How far on the next operation is, or 0 at the end.
    const OPERATIONS: usize;

    /// # Safety
    ///
    /// The operand must have the words that the action reads or writes here.
    unsafe fn apply<S: Simd, const N: usize>(x: Strip<S, N>, here: Here) -> Strip<S, N>;
}

/// Declares actions that take this many operations. Their bodies see the strip, the place, and
/// `S`, `N` and the sort `K` of the operand.
macro_rules! actions {
    ($operations:literal, |$x:ident, $here:ident| $($name:ident => $body:expr,)*) => {$(
        pub(super) struct $name<const K: Sort = STRIP>;

        impl<const K: Sort> Action for $name<K> {
            const OPERATIONS: usize = $operations;

            #[inline(always)]
            #[allow(unused_unsafe, unused_variables)]
            unsafe fn apply<S: Simd, const N: usize>($x: Strip<S, N>, $here: Here) -> Strip<S, N> {
                // SAFETY: each body touches only its own operand's words at this strip.
                unsafe { $body }
            }
        }
    )*};
}

/// A function that holds several values for each vector would spill them on the longest strip.
macro_rules! in_halves {
    ($function:ident($x:ident)) => {{
        const HALF: usize = LENGTHS[1];
        align_stack::<S>();
        let mut y = $x;
        if N > HALF {
            y.vectors[..HALF].copy_from_slice(&$function($x.part::<HALF>(0)).vectors);
            y.vectors[HALF..].copy_from_slice(&$function($x.part::<HALF>(HALF)).vectors);
            y
        } else {
            $function($x)
        }
    }};
}

actions! { 1, |x, here|
    Load => here.operand::<S, N, K>(x.simd),
    Add => x + here.operand::<S, N, K>(x.simd),
    Sub => x - here.operand::<S, N, K>(x.simd),
    SubFrom => here.operand::<S, N, K>(x.simd) - x,
    Mul => x * here.operand::<S, N, K>(x.simd),
    Div => match (K == NUMBER).then(|| (*here.place::<f32>(K)).recip()) {
        Some(reciprocal) if reciprocal.is_normal() => x * x.number(reciprocal),
        _ => x / here.operand::<S, N, K>(x.simd),
    },
    DivInto => here.operand::<S, N, K>(x.simd) / x,
    Min => x.zip(here.operand::<S, N, K>(x.simd), |a, b| if a < b || a.is_nan() { a } else { b }),
    Max => x.zip(here.operand::<S, N, K>(x.simd), larger),
    Square => x * x,
    Abs => x.map(f32::abs),
    Relu => x.at_least(0.0),
    Exp => in_halves!(exp(x)),
    Decay => in_halves!(decay(x)),
    Silu => in_halves!(silu(x)),
    GeluTanh => in_halves!(gelu_tanh(x)),
    Gelu => in_halves!(gelu(x)),
    Call => {
        let (Code::Call(op), mut result) = ((*here.operation).code, x) else { unreachable!() };
        unary(x.simd, op, Type::F32, x.words(), result.words_mut());
        result
    },
    RoundF16 => x.rounded::<f16>(),
    RoundBf16 => here.with_short_nans(x).rounded::<bf16>(),
    Store => {
        here.write::<S, N, K, 0>(x, x);
        x
    },
    Write => {
        here.write_out::<S, N, K>(x, x);
        x
    },
    FoldSum => {
        let so_far = Strip::<S, 1>::load(x.simd, here.place(K), S::LANES);
        (so_far + sum(padded(x, here.len, 0.0))).write::<0>(here.place(K), S::LANES);
        x
    },
    FoldSquares => {
        let so_far = Strip::<S, 1>::load(x.simd, here.place(K), S::LANES);
        (so_far + sum_of_squares(padded(x, here.len, 0.0))).write::<0>(here.place(K), S::LANES);
        x * x
    },
    FoldMax => {
        let so_far = Strip::<S, 1>::load(x.simd, here.place(K), S::LANES);
        peak(so_far, padded(x, here.len, f32::NEG_INFINITY)).write::<0>(here.place(K), S::LANES);
        x
    },
}

actions! { 2, |x, here|
    MulAdd => x.mul_add(here.operand::<S, N, K>(x.simd), here.after(1).operand::<S, N, K>(x.simd)),
    WritePairs => {
        let evens = here.after(1).whole_strip(x.simd);
        here.write_out::<S, N, K>(x, evens);
        x
    },
}

actions! { 0, |x, here|
    End => x,
}

pub(super) fn handlers<S: Threaded>(code: Code, sort: Sort) -> [Handler; 3] {
    fn of<S: Threaded, A: Action>() -> [Handler; 3] {
        [S::handler::<A, { LENGTHS[0] }>(), S::handler::<A, { LENGTHS[1] }>(), S::handler::<A, 1>()]
    }
    macro_rules! by_sort {
        ($action:ident) => {
            by_sort!($action: STRIP WORDS ALTERNATE_WORDS NUMBER;
                F16 BF16 DEALT ALTERNATE_F16 ALTERNATE_BF16)
        };
        // Those after the semicolon are for instruction sets that read halves in place.
        ($action:ident: $($sort:ident)+ $(; $($halves:ident)+)?) => {
            match sort {
                $($sort => of::<S, $action<$sort>>(),)+
                $($($halves if S::WIDENS_CHEAPLY => of::<S, $action<$halves>>(),)+)?
                _ => unreachable!("{code:?} takes no operand of sort {sort}"),
            }
        };
    }
    match code {
        Code::Load => by_sort!(Load),
        Code::Add => by_sort!(Add),
        Code::Sub => by_sort!(Sub),
        Code::SubFrom => by_sort!(SubFrom),
        Code::Mul => by_sort!(Mul),
        Code::MulAdd => by_sort!(MulAdd: WORDS NUMBER; F16 BF16 DEALT),
        Code::Div => by_sort!(Div),
        Code::DivInto => by_sort!(DivInto),
        Code::Min => by_sort!(Min),
        Code::Max => by_sort!(Max),
        Code::Square => of::<S, Square>(),
        Code::Abs => of::<S, Abs>(),
        Code::Relu => of::<S, Relu>(),
        Code::Exp => of::<S, Exp>(),
        Code::Decay => of::<S, Decay>(),
        Code::Silu => of::<S, Silu>(),
        Code::GeluTanh => of::<S, GeluTanh>(),
        Code::Gelu => of::<S, Gelu>(),
        Code::Call(_) => of::<S, Call>(),
        Code::RoundF16 => of::<S, RoundF16>(),
        Code::RoundBf16 => of::<S, RoundBf16>(),
        Code::Store => by_sort!(Store: STRIP WORDS),
        Code::Write => by_sort!(Write: WORDS F16 BF16; DEALT),
        Code::WritePairs => by_sort!(WritePairs: ALTERNATE_WORDS ALTERNATE_F16 ALTERNATE_BF16),
        Code::FoldSum => of::<S, FoldSum>(),
        Code::FoldSquares => of::<S, FoldSquares>(),
        Code::FoldMax => of::<S, FoldMax>(),
        Code::End => of::<S, End>(),
    }
}

#[inline(always)]
fn padded<S: Simd, const N: usize>(mut x: Strip<S, N>, len: usize, identity: f32) -> Strip<S, N> {
    if N == 1 {
        for (lane, value) in lanes_mut(&mut x.vectors[0]).iter_mut().enumerate() {
            *value = if lane < len { *value } else { identity };
        }
    }
    x
}

#[inline(always)]
fn sum<S: Simd, const N: usize>(mut x: Strip<S, N>) -> Strip<S, 1> {
    for n in 2..N {
        x.vectors[n % 2] = x.simd.add(x.vectors[n % 2], x.vectors[n]);
    }
    if N == 1 { x.part(0) } else { x.part(0) + x.part(1) }
}

#[inline(always)]
fn sum_of_squares<S: Simd, const N: usize>(x: Strip<S, N>) -> Strip<S, 1> {
    let mut sums = x * x;
    for n in 2..N {
        sums.vectors[n % 2] = x.simd.mul_add(x.vectors[n], x.vectors[n], sums.vectors[n % 2]);
    }
    if N == 1 { sums.part(0) } else { sums.part(0) + sums.part(1) }
}

/// One comparison finds a NaN in either of two vectors.
#[inline(always)]
fn peak<S: Simd, const N: usize>(so_far: Strip<S, 1>, x: Strip<S, N>) -> Strip<S, 1> {
    let (simd, mut peak) = (x.simd, x.vectors[0]);
    for n in 1..N {
        peak = simd.max(peak, x.vectors[n]);
    }
    peak = simd.max(peak, so_far.vectors[0]);
    for pair in 0..N.div_ceil(2) {
        peak = simd.or_nan(peak, x.vectors[2 * pair], x.vectors[(2 * pair + 1) % N]);
    }
    Strip { simd, vectors: [peak] }
}
