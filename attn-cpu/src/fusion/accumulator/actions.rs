//! What each [`Code`] does to a strip.

use attn_api::ir::Type;

use super::threading::{Handler, Threaded};
use super::{Code, LENGTHS, Operand, Operation};
use crate::fusion::functions::{decay, exp, gelu, gelu_tanh, larger, silu, unary};
use crate::fusion::strip::Strip;
use crate::simd::{Simd, lanes_mut};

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

    /// The strip's place in the operand, whose `step` is known.
    ///
    /// # Safety
    ///
    /// The operation must be alive.
    #[inline(always)]
    unsafe fn place(self, step: usize) -> *mut u32 {
        // SAFETY: the caller's promise.
        let Operand { first, pitch, .. } = unsafe { (*self.operation).operand };
        first.wrapping_add(self.row.wrapping_mul(pitch)).wrapping_add(self.column * step).cast()
    }

    /// # Safety
    ///
    /// The operand must be of [whole strips](Operand::is_whole_strips).
    #[inline(always)]
    pub(super) unsafe fn whole_strip<S: Simd, const N: usize>(self, simd: S) -> Strip<S, N> {
        // SAFETY: the caller's promise.
        unsafe { Strip::load(simd, self.place((*self.operation).operand.step), self.len::<S, N>()) }
    }

    /// # Safety
    ///
    /// The operand must be of this `SORT`.
    #[inline(always)]
    unsafe fn operand<S: Simd, const N: usize, const SORT: usize>(self, simd: S) -> Strip<S, N> {
        // SAFETY: the caller's promise.
        unsafe {
            match SORT {
                NUMBER => Strip::splat(simd, f32::from_bits(*self.place(0))),
                ALTERNATE => Strip::load_alternate(simd, self.place(SORT), self.len::<S, N>()),
                step => Strip::load(simd, self.place(step), self.len::<S, N>()),
            }
        }
    }
}

// The sorts of operand. The first three are their steps.
const STRIP: usize = 0;
pub(super) const ROWS: usize = size_of::<u32>();
const ALTERNATE: usize = 2 * ROWS;
pub(super) const NUMBER: usize = usize::MAX;

/// The step of a 16-bit output.
const HALVES: usize = size_of::<u16>();

pub(super) trait Action {
    /// How far on the next operation is, or 0 at the end.
    const OPERATIONS: usize;

    /// # Safety
    ///
    /// The operand must have the words that the action reads or writes here.
    unsafe fn apply<S: Simd, const N: usize>(x: Strip<S, N>, here: Here) -> Strip<S, N>;
}

/// Declares actions that take this many operations. Their bodies see the strip, the place, and
/// `S`, `N` and a number `K` that tells apart an action's variants.
macro_rules! actions {
    ($operations:literal, |$x:ident, $here:ident| $($name:ident => $body:expr,)*) => {$(
        pub(super) struct $name<const K: usize = 0>;

        impl<const K: usize> Action for $name<K> {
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
    Div => match (K == NUMBER).then(|| f32::from_bits(*here.place(0)).recip()) {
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
    Store => {
        x.store(here.place(K), here.len::<S, N>());
        x
    },
    Stream => {
        x.stream::<32>(here.place(ROWS), here.len::<S, N>());
        x
    },
    StreamNarrow => {
        x.stream::<16>(here.place(ROWS), here.len::<S, N>());
        x
    },
    StoreF16 => {
        x.store_halves::<false, false>(here.place(HALVES).cast(), here.len::<S, N>());
        x
    },
    StoreBf16 => {
        x.store_halves::<true, false>(here.place(HALVES).cast(), here.len::<S, N>());
        x
    },
    StreamF16 => {
        x.store_halves::<false, true>(here.place(HALVES).cast(), here.len::<S, N>());
        x
    },
    StreamBf16 => {
        x.store_halves::<true, true>(here.place(HALVES).cast(), here.len::<S, N>());
        x
    },
    FoldSum => {
        let so_far = Strip::<S, 1>::load(x.simd, here.place(0), S::LANES);
        (so_far + sum(padded(x, here.len, 0.0))).store(here.place(0), S::LANES);
        x
    },
    FoldMax => {
        let so_far = Strip::<S, 1>::load(x.simd, here.place(0), S::LANES);
        peak(so_far, padded(x, here.len, f32::NEG_INFINITY)).store(here.place(0), S::LANES);
        x
    },
}

actions! { 2, |x, here|
    Pairs => {
        let other = Here { operation: here.operation.add(1), ..here };
        let evens = match (*other.operation).operand.step {
            ALTERNATE => other.operand::<S, N, ALTERNATE>(x.simd),
            _ => other.whole_strip::<S, N>(x.simd),
        };
        let to = here.place(ALTERNATE);
        for n in 0..N {
            let vectors = x.simd.interleave(evens.vectors[n], x.vectors[n]);
            let (pairs, to) = (Strip { simd: x.simd, vectors }, to.add(2 * n * S::LANES));
            let len = 2 * here.len::<S, N>().min(S::LANES);
            if K == 0 { pairs.store(to, len) } else { pairs.stream::<K>(to, len) }
        }
        x
    },
}

actions! { 0, |x, here|
    End => x,
}

pub(super) fn handlers<S: Threaded>(code: Code, operand: &Operand) -> [Handler; 3] {
    fn of<S: Threaded, A: Action>() -> [Handler; 3] {
        [S::handler::<A, { LENGTHS[0] }>(), S::handler::<A, { LENGTHS[1] }>(), S::handler::<A, 1>()]
    }
    macro_rules! by_sort {
        ($action:ident) => {
            match operand.sort() {
                NUMBER => of::<S, $action<NUMBER>>(),
                STRIP => of::<S, $action<STRIP>>(),
                ROWS => of::<S, $action<ROWS>>(),
                _ => of::<S, $action<ALTERNATE>>(),
            }
        };
    }
    match code {
        Code::Load => by_sort!(Load),
        Code::Add => by_sort!(Add),
        Code::Sub => by_sort!(Sub),
        Code::SubFrom => by_sort!(SubFrom),
        Code::Mul => by_sort!(Mul),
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
        Code::Store if operand.step == STRIP => of::<S, Store<STRIP>>(),
        Code::Store => of::<S, Store<ROWS>>(),
        Code::Stream => of::<S, Stream>(),
        Code::StreamNarrow => of::<S, StreamNarrow>(),
        Code::StoreF16 => of::<S, StoreF16>(),
        Code::StoreBf16 => of::<S, StoreBf16>(),
        Code::StreamF16 => of::<S, StreamF16>(),
        Code::StreamBf16 => of::<S, StreamBf16>(),
        Code::StorePairs => of::<S, Pairs>(),
        Code::StreamPairs => of::<S, Pairs<16>>(),
        Code::FoldSum => of::<S, FoldSum>(),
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
