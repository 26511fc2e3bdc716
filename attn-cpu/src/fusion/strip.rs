//! A few vectors of neighbouring points, with arithmetic on all of them at once.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::simd::{Simd, lanes, lanes_mut};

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

    /// Stores the points up to `len`.
    ///
    /// # Safety
    ///
    /// `len` is [`POINTS`](Self::POINTS), or less in a single vector, and that many words must be
    /// writable. `STREAM` is as for [`put`].
    #[inline(always)]
    pub(super) unsafe fn write<const STREAM: usize>(self, to: *mut u8, len: usize) {
        let bytes = size_of::<f32>() * len.min(S::LANES);
        for n in 0..N {
            // SAFETY: these are the vector's words, or fewer where `len` ends.
            unsafe { put::<S, STREAM>(self.vectors[n], to.add(n * size_of::<S::Vector>()), bytes) };
        }
    }

    /// Stores each point after the same one of `evens`.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write), with two words for each point.
    #[inline(always)]
    pub(super) unsafe fn write_pairs<const STREAM: usize>(
        self,
        evens: Self,
        to: *mut u8,
        len: usize,
    ) {
        let (size, bytes) = (size_of::<S::Vector>(), 2 * size_of::<f32>() * len.min(S::LANES));
        for n in 0..N {
            let [low, high] = self.simd.interleave(evens.vectors[n], self.vectors[n]);
            // SAFETY: these are the vector's pairs, or fewer where `len` ends.
            unsafe {
                put::<S, STREAM>(low, to.add(2 * n * size), bytes.min(size));
                if bytes > size {
                    put::<S, STREAM>(high, to.add((2 * n + 1) * size), bytes - size);
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn has_nan(self) -> bool {
        let mut marks = self.simd.zero();
        for pair in 0..N.div_ceil(2) {
            marks =
                self.simd.or_nan(marks, self.vectors[2 * pair], self.vectors[(2 * pair + 1) % N]);
        }
        self.simd.is_marked(marks)
    }

    /// Keeps the compiler from working out what follows before a branch, to save the branch.
    #[inline(always)]
    pub(super) fn pinned(self) -> Self {
        each!(self, n => self.simd.pin(self.vectors[n]))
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

/// Stores a vector's first bytes. Unless `STREAM` is 0, they go round the cache if they can.
///
/// # Safety
///
/// There are at most a vector's bytes, and they must be writable. `STREAM` is 0, 16 or 32. If it is
/// not 0, all of a row's vectors must start on multiples of it, or of their size if that is less,
/// and the thread must [`fence`](super::memory::fence) later.
#[inline(always)]
pub(super) unsafe fn put<S: Simd, const STREAM: usize>(
    vector: S::Vector,
    to: *mut u8,
    bytes: usize,
) {
    let size = size_of::<S::Vector>();
    // SAFETY: each way writes `bytes` of the vector, and only AVX2's vectors have 32.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if STREAM > 0 && (bytes == 16 || (size, bytes) == (32, 32)) {
            use std::arch::x86_64::{
                _mm_loadu_ps, _mm_stream_ps, _mm256_loadu_ps, _mm256_stream_ps,
            };
            let from = lanes(&vector).as_ptr();
            if (STREAM, size, bytes) == (32, 32, 32) {
                return _mm256_stream_ps(to.cast(), _mm256_loadu_ps(from));
            }
            _mm_stream_ps(to.cast(), _mm_loadu_ps(from));
            if bytes > 16 {
                _mm_stream_ps(to.add(16).cast(), _mm_loadu_ps(from.add(4)));
            }
            return;
        }
        if bytes == size {
            to.cast::<S::Vector>().write_unaligned(vector);
        } else if bytes == size / 2 {
            to.copy_from_nonoverlapping(lanes(&vector).as_ptr().cast(), size / 2);
        } else {
            to.copy_from_nonoverlapping(lanes(&{ vector }).as_ptr().cast(), bytes);
        }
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
