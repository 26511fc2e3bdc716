//! The number types of tensors, and their conversions to and from f32.
//!
//! Conversions have no branches, so that loops over them vectorise.

use attn_api::F8E4M3;
use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::Simd;

/// A type that the kernel reads.
pub(crate) trait Element: Pod {
    /// Whether widening takes several steps, with constants that need registers.
    const WIDENS_IN_STEPS: bool = false;

    fn widen(self) -> f32;

    /// Widens the first `S::LANES` values.
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_lanes(values)
    }
}

/// Evaluates `$body` with `$T` as the [`Element`] of a float type or of int8.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            attn_api::DType::F32 => {
                type $T = f32;
                $body
            }
            attn_api::DType::F16 => {
                type $T = half::f16;
                $body
            }
            attn_api::DType::BF16 => {
                type $T = half::bf16;
                $body
            }
            attn_api::DType::F8E4M3 => {
                type $T = attn_api::F8E4M3;
                $body
            }
            attn_api::DType::I8 => {
                type $T = i8;
                $body
            }
            other => unreachable!("the plan let {other} through as a float type"),
        }
    };
}
pub(crate) use with_element;

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(_: S, values: &[Self]) -> S::Vector {
        let values = &values[..S::LANES];
        // SAFETY: a vector is `LANES` floats, and the slice has that many.
        unsafe { values.as_ptr().cast::<S::Vector>().read_unaligned() }
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let size = bits & 0x7fff;
        let rebias = if size >= 0x7c00 { 255 - 31 } else { 127 - 15 };
        let subnormal = (size.cast_signed() as f32 / (1 << 24) as f32).to_bits();
        let size = if size < 0x400 { subnormal } else { (size << 13) + (rebias << 23) };
        f32::from_bits((bits & 0x8000) << 16 | size)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_f16(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_bf16(values)
    }
}

impl Element for F8E4M3 {
    const WIDENS_IN_STEPS: bool = true;

    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let size = bits & 0x7f;
        let normal = if size == 0x7f { f32::NAN.to_bits() } else { (size << 20) + (120 << 23) };
        let subnormal = (size.cast_signed() as f32 / 512.0).to_bits();
        f32::from_bits((bits & 0x80) << 24 | if size < 8 { subnormal } else { normal })
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_fp8(values)
    }
}

impl Element for i8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.widen_i8(values)
    }
}

/// Rounds to nearest, ties to even, and saturates. Every NaN gives the positive one.
#[inline(always)]
pub(crate) fn round_to_fp8(value: f32) -> F8E4M3 {
    let size = if value.abs() < 448.0 { value.abs() } else { 448.0 };
    let bits = size.to_bits();
    let normal = ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    // Beside 2^14, the last place of an f32 is the step of the subnormals.
    let subnormal = (size + 16_384.0).to_bits() & 0xf;
    let code = value.to_bits() >> 24 & 0x80 | if size < 1.0 / 64.0 { subnormal } else { normal };
    F8E4M3::from_bits(if value.is_nan() { 0x7f } else { code as u8 })
}

/// Rounds to nearest, ties to even, and saturates at 127 on either side. A NaN gives 0.
#[inline(always)]
pub(crate) fn round_to_i8(value: f32) -> i8 {
    let bounded = if value.is_nan() { 0.0 } else { value.clamp(-127.0, 127.0) };
    // The sum's low bits hold the nearest whole number.
    (bounded + (3 << 22) as f32).to_bits() as i8
}

/// Rounds to nearest, ties to even.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> bf16 {
    if value.is_nan() { bf16::NAN } else { round_number_to_bf16(value) }
}

/// [`round_to_bf16`], where a NaN's low half is 0.
#[inline(always)]
pub(crate) fn round_number_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    bf16::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
    }

    #[test]
    fn every_bit_pattern_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (half, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
            let byte = F8E4M3::from_bits(bits as u8);
            assert!(same(half.widen(), half.to_f32()), "f16 {bits:#x}");
            assert!(same(brain.widen(), brain.to_f32()), "bf16 {bits:#x}");
            assert!(same(byte.widen(), byte.to_f32()), "fp8 {bits:#x}");
        }
    }

    #[test]
    fn narrow_types_round_as_their_scalar_versions_do() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                assert!(same(round_to_bf16(value).to_f32(), bf16::from_f32(value).to_f32()));
                assert!(same(round_to_fp8(value).to_f32(), F8E4M3::from_f32(value).to_f32()));
                assert_eq!(round_to_i8(value), (value.round_ties_even() as i8).max(-127));
            }
        }
    }
}
