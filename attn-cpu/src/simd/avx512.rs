use std::arch::x86_64::*;

use attn_api::F8E4M3;
use half::{bf16, f16};

use super::{Avx2, Simd, intrinsics};

/// AVX-512 F, BW, DQ and VL: 16 lanes, 32 registers.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect().filter(|_| is_present).map(Self)
    }

    intrinsics! {
        fn add_halves(a: __m512) -> __m256 {
            _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a))
        }
    }
}

impl Simd for Avx512 {
    type Vector = __m512;

    const REGISTERS: usize = 32;
    const HAS_FMA: bool = true;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        let (a, b) = (self.add_halves(a), self.add_halves(b));
        self.0.sum_each([a, b, self.add_halves(c), self.add_halves(d)])
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }

        fn shift_into_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }

        fn widen_f16(values: &[f16]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(values[..16].as_ptr().cast()))
        }

        fn widen_bf16(values: &[bf16]) -> __m512 {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(values[..16].as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }

        // Through f16, as for AVX2.
        fn widen_fp8(values: &[F8E4M3]) -> __m512 {
            let codes = _mm256_cvtepi8_epi16(_mm_loadu_si128(values[..16].as_ptr().cast()));
            let moved = _mm256_slli_epi16::<7>(codes);
            let spare = _mm256_add_epi16(moved, _mm256_set1_epi16(0x80));
            let halves = _mm256_xor_si256(moved, _mm256_and_si256(spare, _mm256_set1_epi16(0x4000)));
            _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(256.0))
        }

        fn widen_i8(values: &[i8]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(values[..16].as_ptr().cast())))
        }

        fn round_to_f16(vector: __m512, values: &mut [f16]) {
            let rounded = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector);
            _mm256_storeu_si256(values[..16].as_mut_ptr().cast(), rounded);
        }

        fn interleave(a: __m512, b: __m512) -> [__m512; 2] {
            // Indices from 16 on pick from `b`.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }
}
