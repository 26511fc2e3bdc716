use std::arch::asm;
use std::arch::x86_64::*;

use attn_api::F8E4M3;
use half::{bf16, f16};

use super::{Simd, intrinsics};

/// AVX2 with FMA and F16C: 8 lanes, 16 registers.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        is_present.then_some(Self(()))
    }

    intrinsics! {
        fn transpose_halves(a: __m256, b: __m256, c: __m256, d: __m256) -> [__m256; 4] {
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
            ]
        }
    }
}

/// A shuffle's pattern. If the compiler saw it, it would choose other and slower shuffles.
#[cfg(feature = "_fusion")]
#[inline]
#[target_feature(enable = "avx")]
fn hidden(words: [u32; 8]) -> __m256i {
    let mut pattern: __m256i = bytemuck::cast(words);
    // SAFETY: the template is a comment, so no instruction runs.
    unsafe { asm!("/* {} */", inout(ymm_reg) pattern, options(pure, nomem, nostack)) };
    pattern
}

impl Simd for Avx2 {
    type Vector = __m256;

    const REGISTERS: usize = 16;
    const HAS_FMA: bool = true;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn pin(self, a: __m256) -> __m256 {
        #[inline]
        #[target_feature(enable = "avx")]
        fn opaque(mut a: __m256) -> __m256 {
            // SAFETY: the template is a comment, so no instruction runs.
            unsafe { asm!("/* {} */", inout(ymm_reg) a, options(nostack, preserves_flags)) };
            a
        }
        // SAFETY: `detect` found AVX2.
        unsafe { opaque(a) }
    }

    #[cfg(feature = "_fusion")]
    intrinsics! {
        fn or_nan(value: __m256, a: __m256, b: __m256) -> __m256 {
            _mm256_or_ps(value, _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b))
        }

        fn is_marked(marks: __m256) -> bool { _mm256_movemask_ps(marks) != 0 }

        fn widen_bf16_by_shuffle(values: &[bf16]) -> __m256 {
            let both = _mm256_broadcastsi128_si256(_mm_loadu_si128(values[..8].as_ptr().cast()));
            let places = std::array::from_fn(|half| 0x0100_ffff + 0x0202_0000 * half as u32);
            _mm256_castsi256_ps(_mm256_shuffle_epi8(both, hidden(places)))
        }

        // The high and the low halves are gathered first, so that sixteen round at once.
        fn pack_bf16(a: __m256, b: __m256, alternates: bool) -> __m256 {
            let (a, b) = (_mm256_castps_si256(a), _mm256_castps_si256(b));
            let (high, low) = if alternates {
                (
                    _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(a), b),
                    _mm256_blend_epi16::<0xaa>(a, _mm256_slli_epi32::<16>(b)),
                )
            } else {
                const SORTED: [u32; 4] = [0x0504_0100, 0x0d0c_0908, 0x0706_0302, 0x0f0e_0b0a];
                let places = hidden(std::array::from_fn(|word| SORTED[word % 4]));
                let (a, b) = (_mm256_shuffle_epi8(a, places), _mm256_shuffle_epi8(b, places));
                (_mm256_unpackhi_epi64(a, b), _mm256_unpacklo_epi64(a, b))
            };
            let is_even = _mm256_andnot_si256(high, _mm256_set1_epi16(1));
            let carry = _mm256_srli_epi16::<15>(_mm256_subs_epu16(low, is_even));
            let rounded = _mm256_add_epi16(high, carry);
            _mm256_castsi256_ps(match alternates {
                true => rounded,
                false => _mm256_permute4x64_epi64::<0xd8>(rounded),
            })
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn if_less(a: __m256, b: __m256, then: __m256, otherwise: __m256) -> __m256 {
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }

        fn shift_into_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }

        fn widen_f16(values: &[f16]) -> __m256 {
            _mm256_cvtph_ps(_mm_loadu_si128(values[..8].as_ptr().cast()))
        }

        fn widen_bf16(values: &[bf16]) -> __m256 {
            // One shuffle would do, but its pattern takes a register that full tiles cannot spare.
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(values[..8].as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        }

        // Moved into an f16's fields, a code is 256 times too small. The exponent's spare bit gets
        // a copy of the sign, and then in its place the carry that only NaN's code gives.
        fn widen_fp8(values: &[F8E4M3]) -> __m256 {
            let codes = _mm_cvtepi8_epi16(_mm_loadl_epi64(values[..8].as_ptr().cast()));
            let moved = _mm_slli_epi16::<7>(codes);
            let spare = _mm_add_epi16(moved, _mm_set1_epi16(0x80));
            let halves = _mm_xor_si128(moved, _mm_and_si128(spare, _mm_set1_epi16(0x4000)));
            _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(256.0))
        }

        fn widen_i8(values: &[i8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(values[..8].as_ptr().cast())))
        }

        fn round_to_f16(vector: __m256, values: &mut [f16]) {
            let rounded = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector);
            _mm_storeu_si128(values[..8].as_mut_ptr().cast(), rounded);
        }

        fn interleave(a: __m256, b: __m256) -> [__m256; 2] {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }

        fn sum_each(vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let all =
                _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
        }

        // A third of the general method's shuffles across halves, which are the slow ones.
        fn transpose(from: &[__m256], from_stride: usize, to: &mut [__m256], to_stride: usize) {
            let (simd, row) = (Avx2(()), |index: usize| from[index * from_stride]);
            let top = simd.transpose_halves(row(0), row(1), row(2), row(3));
            let bottom = simd.transpose_halves(row(4), row(5), row(6), row(7));
            for i in 0..4 {
                to[i * to_stride] = _mm256_permute2f128_ps::<0x20>(top[i], bottom[i]);
                to[(i + 4) * to_stride] = _mm256_permute2f128_ps::<0x31>(top[i], bottom[i]);
            }
        }
    }
}
