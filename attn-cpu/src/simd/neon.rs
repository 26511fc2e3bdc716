use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::{Simd, intrinsics};

/// NEON: 4 lanes, 32 registers.
#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    type Vector = float32x4_t;

    const REGISTERS: usize = 32;
    const HAS_FMA: bool = true;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }

        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }

        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }

        fn if_less(
            a: float32x4_t,
            b: float32x4_t,
            then: float32x4_t,
            otherwise: float32x4_t
        ) -> float32x4_t {
            vbslq_f32(vcltq_f32(a, b), then, otherwise)
        }

        fn shift_into_exponent(a: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)))
        }

        fn widen_f16(values: &[f16]) -> float32x4_t {
            vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(values[..4].as_ptr().cast())))
        }

        fn widen_bf16(values: &[bf16]) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(values[..4].as_ptr().cast())))
        }

        fn round_to_f16(vector: float32x4_t, values: &mut [f16]) {
            vst1_u16(values[..4].as_mut_ptr().cast(), vreinterpret_u16_f16(vcvt_f16_f32(vector)));
        }

        fn interleave(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
            [vzip1q_f32(a, b), vzip2q_f32(a, b)]
        }

        fn sum_each(vectors: [float32x4_t; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            bytemuck::cast(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        }
    }
}
