//! Strips to and from the 16-bit types, in registers.

use attn_api::{bf16, f16};
use bytemuck::cast_slice;

use super::strip::{Strip, put};
use crate::element::{Element, round_number_to_bf16};
use crate::simd::{MAX_LANES, Simd, from_fn, lanes};

/// A 16-bit float. Rounding is to nearest, ties to even. For bf16, NaNs must be
/// [short](Strip::with_short_nans).
pub(super) trait Half: Element {
    /// Widens the first `S::LANES` values.
    fn widen_run<S: Simd>(simd: S, values: &[Self]) -> S::Vector;

    /// Widens the first half of each word, or the second.
    fn widen_alternate<S: Simd>(simd: S, words: S::Vector, is_second: bool) -> S::Vector;

    /// Rounds, and widens again.
    fn round<S: Simd>(simd: S, a: S::Vector) -> S::Vector;

    /// Rounds into one vector of halves: all of `a` and then `b`, or each in turn.
    fn pack<S: Simd>(simd: S, a: S::Vector, b: S::Vector, alternates: bool) -> S::Vector;
}

/// The shift that brings the first or the second half of a word into its low bits.
const fn shift_of(is_second: bool) -> u32 {
    if is_second == cfg!(target_endian = "little") { 16 } else { 0 }
}

impl Half for bf16 {
    #[inline(always)]
    fn widen_run<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_bf16_by_shuffle(values)
    }

    #[inline(always)]
    fn widen_alternate<S: Simd>(_: S, words: S::Vector, is_second: bool) -> S::Vector {
        from_fn(|lane| f32::from_bits(lanes(&words)[lane].to_bits() >> shift_of(is_second) << 16))
    }

    #[inline(always)]
    fn round<S: Simd>(_: S, a: S::Vector) -> S::Vector {
        from_fn(|lane| round_number_to_bf16(lanes(&a)[lane]).widen())
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, a: S::Vector, b: S::Vector, alternates: bool) -> S::Vector {
        simd.pack_bf16(a, b, alternates)
    }
}

impl Half for f16 {
    #[inline(always)]
    fn widen_run<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_f16(values)
    }

    #[inline(always)]
    fn widen_alternate<S: Simd>(simd: S, words: S::Vector, is_second: bool) -> S::Vector {
        let mut halves = [Self::ZERO; MAX_LANES];
        for (half, word) in halves.iter_mut().zip(lanes(&words)) {
            *half = Self::from_bits((word.to_bits() >> shift_of(is_second)) as u16);
        }
        simd.widen_f16(&halves)
    }

    #[inline(always)]
    fn round<S: Simd>(simd: S, a: S::Vector) -> S::Vector {
        let mut halves = [Self::ZERO; MAX_LANES];
        simd.round_to_f16(a, &mut halves);
        simd.widen_f16(&halves)
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, a: S::Vector, b: S::Vector, alternates: bool) -> S::Vector {
        simd.pack_f16(a, b, alternates)
    }
}

impl<S: Simd, const N: usize> Strip<S, N> {
    /// A short NaN has a low half of 0. Rounding to bf16 could carry another into a number. One test
    /// of the strip is cheaper than a choice in each vector.
    #[inline(always)]
    pub(super) fn with_short_nans(self) -> Self {
        match self.has_nan() {
            true => self.pinned().map(|x| if x.is_nan() { f32::NAN } else { x }),
            false => self,
        }
    }

    /// [`load_halves`](Self::load_halves) of neighbours, but each two vectors have the even points
    /// and then the odd ones. That takes no shuffle.
    ///
    /// # Safety
    ///
    /// As for `load_halves`.
    #[inline(always)]
    pub(super) unsafe fn load_dealt(simd: S, from: *const bf16, len: usize) -> Self {
        let mut strip = Self::splat(simd, 0.0);
        // SAFETY: each two vectors read their own elements.
        unsafe {
            if N == 1 {
                return Self::load_halves::<bf16, 1>(simd, from, len);
            }
            for n in 0..N {
                let words = from.cast::<S::Vector>().add(n / 2).read_unaligned();
                strip.vectors[n] = bf16::widen_alternate(simd, words, n % 2 == 1);
            }
        }
        strip
    }

    /// Widens elements that are `STEP` apart, which is 1 or 2. Points past `len` are 0.
    ///
    /// # Safety
    ///
    /// `len` is at most [`POINTS`](Self::POINTS). That many elements, and those between them, must
    /// be readable.
    #[inline(always)]
    pub(super) unsafe fn load_halves<T: Half, const STEP: usize>(
        simd: S,
        from: *const T,
        len: usize,
    ) -> Self {
        let mut strip = Self::splat(simd, 0.0);
        // SAFETY: nothing is read before the first element or after the last: a pair begins with
        // its element in the first vector, and ends with it in the others.
        unsafe {
            if len != Self::POINTS || (N, STEP) == (1, 2) {
                let mut halves = [0_u16; MAX_LANES];
                for (point, half) in halves[..len].iter_mut().enumerate() {
                    *half = *from.add(STEP * point).cast();
                }
                strip.vectors[0] = T::widen_run(simd, cast_slice(&halves));
                return strip;
            }
            for n in 0..N {
                let from = from.add(STEP * n * S::LANES);
                strip.vectors[n] = if STEP == 1 {
                    T::widen_run(simd, std::slice::from_raw_parts(from, S::LANES))
                } else {
                    let words = from.sub(n.min(1)).cast::<S::Vector>().read_unaligned();
                    T::widen_alternate(simd, words, n > 0)
                };
            }
        }
        strip
    }

    #[inline(always)]
    pub(super) fn rounded<T: Half>(self) -> Self {
        let mut strip = self;
        for vector in &mut strip.vectors {
            *vector = T::round(self.simd, *vector);
        }
        strip
    }

    /// Stores a strip that is in order, or [dealt](Self::load_dealt).
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write), of halves.
    #[inline(always)]
    pub(super) unsafe fn write_halves<T: Half, const STREAM: usize>(
        self,
        is_dealt: bool,
        to: *mut u8,
        len: usize,
    ) {
        for pair in 0..N.div_ceil(2) {
            let [a, b] = [self.vectors[2 * pair], self.vectors[(2 * pair + 1) % N]];
            let packed = T::pack(self.simd, a, b, is_dealt && N > 1);
            let bytes = size_of::<T>() * len.min(2 * S::LANES);
            // SAFETY: these are the two vectors' halves, or fewer where `len` ends.
            unsafe { put::<S, STREAM>(packed, to.add(pair * size_of::<S::Vector>()), bytes) };
        }
    }

    /// # Safety
    ///
    /// As for [`write_pairs`](Self::write_pairs), of halves.
    #[inline(always)]
    pub(super) unsafe fn write_half_pairs<T: Half, const STREAM: usize>(
        self,
        evens: Self,
        to: *mut u8,
        len: usize,
    ) {
        for n in 0..N {
            let packed = T::pack(self.simd, evens.vectors[n], self.vectors[n], true);
            let bytes = 2 * size_of::<T>() * len.min(S::LANES);
            // SAFETY: these are the vector's pairs, or fewer where `len` ends.
            unsafe { put::<S, STREAM>(packed, to.add(n * size_of::<S::Vector>()), bytes) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::round_to_bf16;
    use crate::simd::{self, vectorized};

    /// Every way in and out, on each 16-bit pattern with the low bits where rounding turns.
    fn check<S: Simd, T: Half>(simd: S, round: fn(f32) -> T) {
        const LOW: [u32; 16] = [
            0, 1, 0xfff, 0x1000, 0x1001, 0x2fff, 0x3000, 0x3001, 0x7ffe, 0x7fff, 0x8000, 0x8001,
            0xefff, 0xf000, 0xfffe, 0xffff,
        ];
        let len = Strip::<S, 4>::POINTS;
        let bits = |x: f32| if x.is_nan() { u32::MAX } else { x.to_bits() };
        let all = (0..=u32::from(u16::MAX)).flat_map(|high| LOW.map(|low| high << 16 | low));
        // An odd offset puts numbers and NaNs in one strip.
        for words in all.skip(5).collect::<Vec<_>>().chunks_exact(2 * len) {
            let (mut run, mut pairs) = (vec![T::zeroed(); len], vec![T::zeroed(); 2 * len]);
            let (to, pairs_to) = (run.as_mut_ptr(), pairs.as_mut_ptr());
            // SAFETY: `run` has a strip's elements, and `words` and `pairs` have twice as many.
            let [rounded, widened, evens, odds] = vectorized!(simd, unsafe {
                let first = Strip::<S, 4>::load(simd, words.as_ptr(), len).with_short_nans();
                let second =
                    Strip::<S, 4>::load(simd, words[len..].as_ptr(), len).with_short_nans();
                first.write_halves::<T, 0>(false, to.cast(), len);
                second.write_half_pairs::<T, 0>(first, pairs_to.cast(), len);
                [
                    first.rounded::<T>(),
                    Strip::load_halves::<T, 1>(simd, to, len),
                    Strip::load_halves::<T, 2>(simd, pairs_to, len),
                    Strip::load_halves::<T, 2>(simd, pairs_to.add(1), len),
                ]
            });
            for point in 0..len {
                let wanted = |at: usize| bits(round(f32::from_bits(words[at])).widen());
                let got = |strip: Strip<S, 4>| bits(f32::from_bits(strip.words()[point]));
                let written = [run[point], pairs[2 * point]].map(|half| bits(half.widen()));
                assert_eq!(written, [wanted(point); 2], "{:#x}", words[point]);
                assert_eq!([rounded, widened, evens].map(got), [wanted(point); 3]);
                assert_eq!(got(odds), wanted(len + point), "{:#x}", words[len + point]);
            }
        }
    }

    fn check_both<S: Simd>(simd: S) {
        check(simd, round_to_bf16);
        check(simd, f16::from_f32);
    }

    #[test]
    fn strips_round_and_widen_as_numbers_do() {
        check_both(simd::Portable::<4, 16>);
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::detect().into_iter().for_each(check_both);
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        simd::Neon::detect().into_iter().for_each(check_both);
    }
}
