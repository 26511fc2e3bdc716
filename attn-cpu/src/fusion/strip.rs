//! A few vectors of neighbouring points, with arithmetic on all of them at once.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::simd::{MAX_LANES, Simd, lanes, lanes_mut};

/// `N` vectors that are meant to stay in the processor's registers.
#[derive(Clone, Copy)]
pub(super) struct Strip<S: Simd, const N: usize> {
    pub(super) simd: S,
    pub(super) vectors: [S::Vector; N],
}

/// The strip whose vector `$index` is `$vector`. A closure could be compiled apart, without the
/// vector instructions.
macro_rules! each {
    ($like:expr, $index:ident => $vector:expr) => {{
        let mut strip = $like;
        for $index in 0..strip.vectors.len() {
            strip.vectors[$index] = $vector;
        }
        strip
    }};
}

impl<S: Simd, const N: usize> Strip<S, N> {
    pub(super) const POINTS: usize = N * S::LANES;

    #[inline(always)]
    pub(super) fn splat(simd: S, value: f32) -> Self {
        Self { simd, vectors: [simd.splat(value); N] }
    }

    #[inline(always)]
    pub(super) fn number(self, value: f32) -> Self {
        Self::splat(self.simd, value)
    }

    #[inline(always)]
    pub(super) fn words(&self) -> &[u32] {
        cast_slice(&self.vectors)
    }

    #[inline(always)]
    pub(super) fn words_mut(&mut self) -> &mut [u32] {
        cast_slice_mut(&mut self.vectors)
    }

    /// Points past `len` are 0.
    ///
    /// # Safety
    ///
    /// `len` is at most [`POINTS`](Self::POINTS), and that many words must be readable.
    #[inline(always)]
    pub(super) unsafe fn load(simd: S, from: *const u32, len: usize) -> Self {
        let mut strip = Self::splat(simd, 0.0);
        // SAFETY: both ways read `len` words.
        unsafe {
            if len == Self::POINTS {
                return each!(strip, n => from.cast::<S::Vector>().add(n).read_unaligned());
            }
            strip.words_mut().as_mut_ptr().copy_from_nonoverlapping(from, len);
        }
        strip
    }

    /// [`load`](Self::load), of every other word.
    ///
    /// # Safety
    ///
    /// As for `load`. The words between must be readable too, but their values are not used.
    #[inline(always)]
    pub(super) unsafe fn load_alternate(simd: S, from: *const u32, len: usize) -> Self {
        let mut strip = Self::splat(simd, 0.0);
        // SAFETY: no word is read past the last of the `len`.
        unsafe {
            if len != Self::POINTS {
                for point in 0..len {
                    strip.words_mut()[point] = *from.add(2 * point);
                }
                return strip;
            }
            each!(strip, n => {
                let from = from.add(2 * n * S::LANES);
                let low = simd.pin(from.cast::<S::Vector>().read_unaligned());
                let high = simd.pin(from.add(S::LANES - 1).cast::<S::Vector>().read_unaligned());
                let mut both = low;
                for lane in 0..S::LANES / 2 {
                    lanes_mut(&mut both)[lane] = lanes(&low)[2 * lane];
                    lanes_mut(&mut both)[S::LANES / 2 + lane] = lanes(&high)[2 * lane + 1];
                }
                both
            })
        }
    }

    /// # Safety
    ///
    /// `len` is at most [`POINTS`](Self::POINTS), and that many words must be writable.
    #[inline(always)]
    pub(super) unsafe fn store(self, to: *mut u32, len: usize) {
        // SAFETY: both ways write `len` words.
        unsafe {
            if len != Self::POINTS {
                return to.copy_from_nonoverlapping({ self }.words().as_ptr(), len);
            }
            for n in 0..N {
                to.cast::<S::Vector>().add(n).write_unaligned(self.vectors[n]);
            }
        }
    }

    /// [`store`](Self::store), round the cache where the processor can.
    ///
    /// # Safety
    ///
    /// `to` must also be a multiple of `BYTES`, which is 16 or 32, and the thread must
    /// [`fence`](super::memory::fence) later.
    #[inline(always)]
    pub(super) unsafe fn stream<const BYTES: usize>(self, to: *mut u32, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if len == Self::POINTS {
            use std::arch::x86_64::{
                _mm_loadu_ps, _mm_stream_ps, _mm256_loadu_ps, _mm256_stream_ps,
            };
            for (n, vector) in self.vectors.iter().enumerate() {
                let (from, to) = (lanes(vector).as_ptr(), to.wrapping_add(n * S::LANES).cast());
                // SAFETY: these are the vector's lanes and their aligned place, and only AVX2's
                // vectors have eight.
                unsafe {
                    if (BYTES, S::LANES) == (32, 8) {
                        _mm256_stream_ps(to, _mm256_loadu_ps(from));
                        continue;
                    }
                    for four in 0..S::LANES / 4 {
                        _mm_stream_ps(to.add(4 * four), _mm_loadu_ps(from.add(4 * four)));
                    }
                }
            }
            return;
        }
        // SAFETY: the caller's promise.
        unsafe { self.store(to, len) }
    }

    /// Rounds to bf16 or else f16, and stores that, round the cache if it `STREAMS` and can.
    ///
    /// # Safety
    ///
    /// `len` is at most [`POINTS`](Self::POINTS), and that many halves must be writable. If it
    /// `STREAMS`, as for [`stream`](Self::stream) on multiples of 16 bytes.
    #[inline(always)]
    pub(super) unsafe fn store_halves<const IS_BF16: bool, const STREAMS: bool>(
        self,
        to: *mut u16,
        len: usize,
    ) {
        for n in 0..N {
            let mut halves = [0_u16; MAX_LANES];
            if IS_BF16 {
                self.simd.round_to_bf16(self.vectors[n], cast_slice_mut(&mut halves));
            } else {
                self.simd.round_to_f16(self.vectors[n], cast_slice_mut(&mut halves));
            }
            let (to, count) = (to.wrapping_add(n * S::LANES), len.saturating_sub(n * S::LANES));
            // SAFETY: each way writes this vector's halves, or fewer where `len` ends.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                if STREAMS && S::LANES == 8 && count >= S::LANES {
                    use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
                    _mm_stream_si128(to.cast(), _mm_loadu_si128(halves.as_ptr().cast()));
                    continue;
                }
                if count >= S::LANES {
                    to.copy_from_nonoverlapping(halves.as_ptr(), S::LANES);
                } else {
                    to.copy_from_nonoverlapping({ halves }.as_ptr(), count);
                }
            }
        }
    }

    /// For a `function` so small that the compiler finds its vector instruction.
    #[inline(always)]
    pub(super) fn zip(self, other: Self, function: impl Fn(f32, f32) -> f32) -> Self {
        each!(self, n => {
            let (mut a, b) = (self.vectors[n], other.vectors[n]);
            for lane in 0..S::LANES {
                lanes_mut(&mut a)[lane] = function(lanes(&a)[lane], lanes(&b)[lane]);
            }
            a
        })
    }

    /// As [`zip`](Self::zip).
    #[inline(always)]
    pub(super) fn map(self, function: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |a, _| function(a))
    }

    /// Pinned, or the compiler would finish one vector's polynomial before it began the next, and
    /// each step would wait for the one before.
    #[inline(always)]
    pub(super) fn mul_add(self, factor: Self, addend: Self) -> Self {
        each!(self, n => {
         self.simd.pin(self.simd.mul_add(self.vectors[n], factor.vectors[n], addend.vectors[n]))
        })
    }

    /// Pinned, as [`mul_add`](Self::mul_add) is.
    #[inline(always)]
    pub(super) fn square(self) -> Self {
        each!(self, n => self.simd.pin(self.simd.mul(self.vectors[n], self.vectors[n])))
    }

    /// A NaN stays.
    #[inline(always)]
    pub(super) fn at_least(self, low: f32) -> Self {
        each!(self, n => self.simd.max(self.simd.splat(low), self.vectors[n]))
    }

    /// A NaN stays.
    #[inline(always)]
    pub(super) fn at_most(self, high: f32) -> Self {
        self.map(|x| if high < x { high } else { x })
    }

    #[inline(always)]
    pub(super) fn shift_into_exponent(self) -> Self {
        each!(self, n => self.simd.shift_into_exponent(self.vectors[n]))
    }

    /// `K` of the vectors, from `first` on.
    #[inline(always)]
    pub(super) fn part<const K: usize>(self, first: usize) -> Strip<S, K> {
        each!(Strip::splat(self.simd, 0.0), n => self.vectors[first + n])
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<S: Simd, const N: usize> $operator for Strip<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(self, n => self.simd.$method(self.vectors[n], other.vectors[n]))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul);

impl<S: Simd, const N: usize> Div for Strip<S, N> {
    type Output = Self;

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        self.zip(other, |a, b| a / b)
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::element::round_to_bf16;
    use crate::simd::{Avx2, vectorized};

    #[test]
    fn vectors_round_to_bf16_as_numbers_do() {
        let Some(simd) = Avx2::detect() else { return };
        for high in 0..=u32::from(u16::MAX) {
            let words =
                [0, 1, 0x7ffe, 0x7fff, 0x8000, 0x8001, 0xfffe, 0xffff].map(|low| high << 16 | low);
            // SAFETY: both arrays have the eight elements of a vector.
            let got = vectorized!(simd, unsafe {
                let mut halves = [0; 8];
                Strip::<_, 1>::load(simd, words.as_ptr(), 8)
                    .store_halves::<true, false>(halves.as_mut_ptr(), 8);
                halves
            });
            assert_eq!(got, words.map(|word| round_to_bf16(f32::from_bits(word)).to_bits()));
        }
    }
}
