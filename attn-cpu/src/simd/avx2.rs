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

    #[cfg(feature = "fusion")]
    intrinsics! {
        fn or_nan(value: __m256, a: __m256, b: __m256) -> __m256 {
            _mm256_or_ps(value, _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b))
        }

        fn round_to_bf16(vector: __m256, values: &mut [bf16]) {
            let bits = _mm256_castps_si256(vector);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let raised = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
            let nan = _mm256_set1_epi32(i32::from(bf16::NAN.to_bits()));
            let rounded = _mm256_blendv_epi8(_mm256_srli_epi32::<16>(raised), nan, is_nan);
            let high = _mm256_extracti128_si256::<1>(rounded);
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(rounded), high);
            _mm_storeu_si128(values[..8].as_mut_ptr().cast(), halves);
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
