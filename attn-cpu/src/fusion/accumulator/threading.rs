//! Each operation is a function that takes the accumulator as arguments and ends by calling the
//! next. The C calling conventions pass eight vectors in registers, and an optimised build makes
//! the call a jump. One `match` in a loop would spill the accumulator for its largest arm's sake.

use std::ops::Range;

use super::actions::{Action, Here};
use super::{LENGTHS, Operation, VECTORS};
use crate::fusion::strip::Strip;
use crate::simd::{self, Simd};

/// One of an instruction set's functions, whose true type only that set knows.
pub(super) type Handler = *const ();

/// An instruction set that has the accumulator's functions.
pub(in crate::fusion) trait Threaded: Simd {
    /// The function that applies `A` to strips of `N` vectors.
    #[expect(private_bounds)]
    fn handler<A: Action, const N: usize>() -> Handler;

    /// Takes these columns of each row through the operations, `N` vectors at a time.
    ///
    /// # Safety
    ///
    /// As for [`run`](super::Operations::run). Unless `N` is 1, the columns are whole strips.
    unsafe fn walk<const N: usize>(
        self,
        first: *const Operation,
        rows: usize,
        columns: Range<usize>,
    );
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
            /// As for [`Threaded::walk`].
            $(#[target_feature(enable = $features)])?
            unsafe fn walk<const N: usize>(
                simd: S, operation: *const Operation, rows: usize, columns: Range<usize>,
            ) {
                let points = Strip::<S, N>::POINTS;
                for row in 0..rows {
                    let mut column = columns.start;
                    while column < columns.end {
                        let len = if N == 1 { points.min(columns.end - column) } else { points };
                        let (here, mut all) = (Here { operation, row, column, len }, [simd.zero(); VECTORS]);
                        // SAFETY: the first operation loads whole strips, and others follow it.
                        unsafe {
                            all[..N].copy_from_slice(&here.whole_strip::<S, N>(simd).vectors);
                            call::<N>(simd, Here { operation: operation.add(1), ..here }, all);
                        }
                        column += points;
                    }
                }
            }

            impl Threaded for S {
                #[expect(private_bounds)]
                fn handler<A: Action, const N: usize>() -> Handler {
                    step::<A, N> as Function as Handler
                }

                unsafe fn walk<const N: usize>(
                    self, first: *const Operation, rows: usize, columns: Range<usize>,
                ) {
                    // SAFETY: the caller's promise, and `self` proves that the host has the features.
                    unsafe { walk::<N>(self, first, rows, columns) }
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
