//! `exp`, `tanh` and `erf` with no branches, to a few units in the last place over their whole range.

use std::f32::consts::LOG2_E;

use crate::simd::{Simd, mul_add};

/// `(n, q)` with `exp(x) = 2^n * (1 + q)`. `q` keeps its relative accuracy near 0.
#[inline(always)]
fn reduce<S: Simd>(x: f32) -> (i32, f32) {
    /// Adding it leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// `ln 2` in two parts, the first so short that its product with `n` is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let rounded = mul_add::<S>(x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = mul_add::<S>(n, -LN_2_LOW, mul_add::<S>(n, -LN_2_HIGH, x));
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0] {
        series = mul_add::<S>(series, r, 1.0 / factorial);
    }
    (
        rounded.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed(),
        mul_add::<S>(series, r * r, r),
    )
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23)
}

#[inline(always)]
pub(super) fn exp<S: Simd>(words: &[u32], out: &mut [u32]) {
    for (out, &word) in out.iter_mut().zip(words) {
        let (n, q) = reduce::<S>(f32::from_bits(word).clamp(-105.0, 89.0));
        // In two factors, so that the result overflows and underflows where it should.
        *out = ((1.0 + q) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))).to_bits();
    }
}

#[inline(always)]
pub(super) fn tanh<S: Simd>(words: &[u32], out: &mut [u32]) {
    for (out, &word) in out.iter_mut().zip(words) {
        let x = f32::from_bits(word);
        let size = if x.abs() > 10.0 { 10.0 } else { x.abs() };
        let (n, q) = reduce::<S>(size + size);
        let exp_less_one = mul_add::<S>(power_of_two(n), q, power_of_two(n) - 1.0);
        *out = (exp_less_one / (exp_less_one + 2.0)).copysign(x).to_bits();
    }
}

#[inline(always)]
pub(super) fn erf<S: Simd>(words: &[u32], out: &mut [u32]) {
    /// A minimax fit of `-ln(erfc(x)) / x` up to 4, highest power first.
    const DECAY: [f32; 8] = [
        4.070_319e-5,
        -3.809_65e-4,
        1.251_642_8e-3,
        2.058_645e-4,
        -0.019_321_825,
        0.102_814_45,
        0.636_616_47,
        std::f32::consts::FRAC_2_SQRT_PI,
    ];
    for (out, &word) in out.iter_mut().zip(words) {
        let x = f32::from_bits(word);
        let size = if x.abs() > 4.0 { 4.0 } else { x.abs() };
        let mut decay = DECAY[0];
        for &term in &DECAY[1..] {
            decay = mul_add::<S>(decay, size, term);
        }
        let (n, q) = reduce::<S>(-size * decay);
        *out = mul_add::<S>(power_of_two(n), q, power_of_two(n) - 1.0).copysign(x).to_bits();
    }
}

#[cfg(test)]
mod tests {
    use attn_api::ir::{Scalar, UnaryOp};

    use super::*;
    use crate::simd;

    /// The largest error over a sweep of all floats, in units in the last place.
    fn worst_error(function: fn(&[u32], &mut [u32]), exact: fn(f64) -> f64) -> u32 {
        let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY].map(f32::to_bits);
        let words: Vec<u32> = (0..=u32::MAX).step_by(9973).chain(special).collect();
        let mut results = vec![0; words.len()];
        function(&words, &mut results);
        let errors = words.iter().zip(results).map(|(&word, result)| {
            let wanted = exact(f32::from_bits(word).into()) as f32;
            assert_eq!(wanted.is_nan(), f32::from_bits(result).is_nan(), "at {word:#x}");
            if wanted.is_nan() { 0 } else { wanted.to_bits().abs_diff(result) }
        });
        errors.max().unwrap()
    }

    fn check<S: Simd>() {
        let errors = [worst_error(exp::<S>, f64::exp), worst_error(tanh::<S>, f64::tanh)];
        assert!(errors[0] <= 1 && errors[1] <= 3, "{errors:?}");
        let erf_error = worst_error(erf::<S>, |x| {
            f32::from_bits(UnaryOp::Erf.apply(Scalar::F32(x as f32)).to_bits()).into()
        });
        assert!(erf_error <= 4, "{erf_error}");
    }

    #[test]
    fn exp_and_tanh_are_within_a_few_ulp_with_and_without_fma() {
        check::<simd::Portable<4, 16>>();
        #[cfg(target_arch = "x86_64")]
        check::<simd::Avx2>();
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        check::<simd::Neon>();
    }
}
