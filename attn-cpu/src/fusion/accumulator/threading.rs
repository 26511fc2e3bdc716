//! Each operation is a function that takes the accumulator as arguments and ends by calling the
//! next. The C calling conventions pass eight vectors in registers, and an optimised build makes
//! the call a jump. One `match` in a loop would spill the accumulator for its largest arm's sake.

use super::actions::{Action, Here};
use super::{LENGTHS, Operation, Span, VECTORS};
use crate::fusion::strip::Strip;
use crate::simd::{self, Simd};

/// One of an instruction set's functions, whose true type only that set knows.
pub(super) type Handler = *const ();

/// Takes a span through the operations. It asks what [`run`](super::Operations::run) does, and
/// unless its strips are single vectors, that the span's columns are whole strips.
pub(super) type Walk<S> = unsafe fn(S, *const Operation, Span<'_>);

/// An instruction set that has the accumulator's functions.
#[expect(private_bounds)]
pub(in crate::fusion) trait Threaded: Simd {
    /// The function that applies `A` to strips of `N` vectors.
    fn handler<A: Action, const N: usize>() -> Handler;

    /// The walk that takes strips of `N` vectors from handler to handler.
    fn walk<const N: usize>() -> Walk<Self>;

    /// The walk of the longest strips through `A`, with no handler. It copies `LEN` operations.
    fn compiled<A: Action, const LEN: usize>() -> Walk<Self>;
}

/// Runs the body at each strip of `N` vectors in a span, after its prefetches.
macro_rules! each_strip {
    ($simd:ident, $operation:expr, $span:ident, |$here:ident| $body:expr) => {
        let points = Strip::<S, N>::POINTS;
        let first = $span.ahead.first().copied();
        let others = $span.ahead.get(1..).unwrap_or_default();
        for row in 0..$span.rows {
            let mut column = $span.start;
            while column < $span.end {
                let point = row * $span.columns + column;
                // The first is mostly the only one. Set apart, it stays in registers.
                if let Some(ahead) = first {
                    ahead.prefetch::<S, N>($simd, point);
                    for ahead in others {
                        ahead.prefetch::<S, N>($simd, point);
                    }
                }
                let len = if N == 1 { points.min($span.end - column) } else { points };
                let $here = Here { operation: $operation, row, column, len };
                $body;
                column += points;
            }
        }
    };
}

/// Which of an operation's handlers takes strips of this many vectors.
const fn slot(vectors: usize) -> usize {
    (vectors < LENGTHS[0]) as usize + (vectors < LENGTHS[1]) as usize
}

macro_rules! threaded {
    ($simd:ty, $abi:literal $(, $features:literal)?) => {
        // The convention is only ever spoken between these functions.
        #[allow(improper_ctypes_definitions, clippy::too_many_arguments)]
        const _: () = {
            type S = $simd;
            type V = <S as Simd>::Vector;
            type Function = unsafe extern $abi fn(
                *const Operation, usize, usize, usize, V, V, V, V, V, V, V, V, S,
            );

            /// # Safety
            ///
            /// `here` is at an operation that was made for `S`, as [`run`](super::Operations::run) asks.
            #[inline]
            $(#[target_feature(enable = $features)])?
            unsafe fn call<const N: usize>(simd: S, here: Here, vectors: [V; VECTORS]) {
                let (Here { operation, row, column, len }, [a, b, c, d, e, f, g, h]) = (here, vectors);
                // SAFETY: the handler is a `step` of this instruction set.
                unsafe {
                    let next: Function = std::mem::transmute((*operation).handlers[slot(N)]);
                    next(operation, row, column, len, a, b, c, d, e, f, g, h, simd);
                }
            }

            /// # Safety
            ///
            /// As for `call`, and the operation's action is `A`.
            $(#[target_feature(enable = $features)])?
            unsafe extern $abi fn step<A: Action, const N: usize>(
                operation: *const Operation, row: usize, column: usize, len: usize,
                a: V, b: V, c: V, d: V, e: V, f: V, g: V, h: V, simd: S,
            ) {
                let (here, mut all) = (Here { operation, row, column, len }, [a, b, c, d, e, f, g, h]);
                // SAFETY: the caller's promise, and more operations follow all but the last.
                unsafe {
                    let x = A::apply(Strip { simd, vectors: all }.part::<N>(0), here);
                    all[..N].copy_from_slice(&x.vectors);
                    if A::OPERATIONS > 0 {
                        call::<N>(simd, Here { operation: operation.add(A::OPERATIONS), ..here }, all);
                    }
                }
            }

            /// # Safety
            ///
            /// As for a [`Walk`].
            $(#[target_feature(enable = $features)])?
            unsafe fn walk<const N: usize>(simd: S, first: *const Operation, span: Span<'_>) {
                // SAFETY: the first operation loads, and others follow it.
                unsafe {
                    // The commonest load is made here, which saves a jump.
                    let loads = (*first).operand.is_whole_strips();
                    each_strip!(simd, first, span, |here| {
                        let mut all = [simd.zero(); VECTORS];
                        if loads {
                            all[..N].copy_from_slice(&here.whole_strip::<S, N>(simd).vectors);
                        }
                        call::<N>(simd, Here { operation: first.add(loads.into()), ..here }, all)
                    });
                }
            }

            /// # Safety
            ///
            /// As for a [`Walk`], and `A`'s operations are among the first `LEN` of the list.
            $(#[target_feature(enable = $features)])?
            unsafe fn compiled<A: Action, const LEN: usize>(
                simd: S, first: *const Operation, span: Span<'_>,
            ) {
                const N: usize = VECTORS;
                simd::align_stack::<S>();
                // SAFETY: the caller's promise.
                unsafe {
                    // No store can change a copy, so its addresses stay in registers.
                    let own = first.cast::<[Operation; LEN]>().read();
                    each_strip!(simd, own.as_ptr(), span, |here| {
                        A::apply(Strip::<S, N>::splat(simd, 0.0), here)
                    });
                }
            }

            #[expect(private_bounds)]
            impl Threaded for S {
                fn handler<A: Action, const N: usize>() -> Handler {
                    step::<A, N> as Function as Handler
                }

                fn walk<const N: usize>() -> Walk<S> {
                    walk::<N>
                }

                fn compiled<A: Action, const LEN: usize>() -> Walk<S> {
                    compiled::<A, LEN>
                }
            }
        };
    };
}

#[cfg(target_arch = "x86_64")]
threaded!(simd::Avx2, "sysv64-unwind", "avx2,fma,f16c");
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
threaded!(simd::Neon, "C-unwind", "neon");
threaded!(simd::Portable<4, 16>, "Rust");
