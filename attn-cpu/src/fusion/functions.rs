//! The exponential and the activations, on strips.

use std::f32::consts::LOG2_E;

use attn_api::backend::fusion::Activation;
use attn_api::ir::{Type, UnaryOp};

use super::strip::Strip;
use crate::interpret::operations;
use crate::simd::{Simd, vectorized};

/// Terms from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize, const TERMS: usize>(
    x: Strip<S, N>,
    terms: [f32; TERMS],
) -> Strip<S, N> {
    let mut sum = x.number(terms[0]);
    for &term in &terms[1..] {
        sum = sum.mul_add(x, x.number(term));
    }
    sum
}

/// [`polynomial`], with the even and the odd powers apart. It takes one more step, and waits for
/// half as many.
#[inline(always)]
fn polynomial_in_two<S: Simd, const N: usize, const TERMS: usize>(
    x: Strip<S, N>,
    terms: [f32; TERMS],
) -> Strip<S, N> {
    let (square, mut sums) = (x.square(), [x.number(terms[0]), x.number(terms[1])]);
    for term in 2..TERMS {
        sums[term % 2] = sums[term % 2].mul_add(square, x.number(terms[term]));
    }
    sums[TERMS % 2].mul_add(x, sums[(TERMS + 1) % 2])
}

/// A minimax fit of the exponential up to half of `ln 2`.
const NEAR_ZERO: [f32; 7] =
    [1.381_446_7e-3, 8.368_781e-3, 0.041_668_393, 0.166_665_2, 0.499_999_94, 1.0, 1.0];

/// The nearest whole number to `x / ln 2`, plus `bias`, in the low bits; and what it leaves of `x`.
#[inline(always)]
fn split<S: Simd, const N: usize>(x: Strip<S, N>, bias: i32) -> [Strip<S, N>; 2] {
    /// `ln 2` in two parts, the first so short that its product with a whole number is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let rounder = x.number(((3 << 22) + bias) as f32);
    let rounded = x.mul_add(x.number(LOG2_E), rounder);
    let whole = rounded - rounder;
    [rounded, whole.mul_add(x.number(-LN_2_LOW), whole.mul_add(x.number(-LN_2_HIGH), x))]
}

/// Within one unit in the last place, over all floats.
#[inline(always)]
pub(super) fn exp<S: Simd, const N: usize>(x: Strip<S, N>) -> Strip<S, N> {
    let [rounded, rest] = split(x.at_least(-105.0).at_most(89.0), 2 * 127);
    let fraction = polynomial(rest, NEAR_ZERO);
    // In two factors, so that the result overflows and underflows where it should.
    let half = rounded.map(|x| f32::from_bits(x.to_bits() >> 1)).shift_into_exponent();
    let other_half = (rounded.shift_into_exponent())
        .zip(half, |all, half| f32::from_bits(all.to_bits().wrapping_sub(half.to_bits())));
    fraction * half * other_half
}

/// [`exp`] for `x` up to 0. With nothing to overflow, one factor can reach the subnormals.
#[inline(always)]
pub(super) fn decay<S: Simd, const N: usize>(x: Strip<S, N>) -> Strip<S, N> {
    const RAISED_BY: i32 = 30;
    let [rounded, rest] = split(x.at_least(-105.0), 127 + RAISED_BY);
    let mut terms = NEAR_ZERO;
    for term in &mut terms {
        *term /= (1 << RAISED_BY) as f32;
    }
    polynomial(rest, terms) * rounded.shift_into_exponent()
}

/// `x / (1 + 2^(slope * of))`. `slope` must be negative.
#[inline(always)]
fn gated<S: Simd, const N: usize>(x: Strip<S, N>, of: Strip<S, N>, slope: f32) -> Strip<S, N> {
    /// Adding it leaves the nearest whole number, with an exponent's bias, in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    const FIT: [f32; 6] =
        [1.327_648_8e-3, 9.675_547e-3, 0.055_507_13, 0.240_221_2, 0.693_146_94, 1.0];
    let (of, rounder) = (of.at_least(128.0 / slope).at_most(-126.0 / slope), x.number(ROUNDER));
    let rounded = of.mul_add(x.number(slope), rounder);
    let fraction = polynomial_in_two(of.mul_add(x.number(slope), rounder - rounded), FIT);
    x / fraction.mul_add(rounded.shift_into_exponent(), x.number(1.0))
}

#[inline(always)]
pub(super) fn silu<S: Simd, const N: usize>(x: Strip<S, N>) -> Strip<S, N> {
    gated(x, x, -LOG2_E)
}

#[inline(always)]
pub(super) fn gelu_tanh<S: Simd, const N: usize>(x: Strip<S, N>) -> Strip<S, N> {
    /// `-2 * sqrt(2 / pi) * log2(e)`.
    const SLOPE: f32 = -2.302_208_2;
    gated(x, x * polynomial(x * x, [0.044715, 1.0]), SLOPE)
}

/// Within 2.5e-7, and within 5e-7 of `x`, before its last rounding.
#[inline(always)]
pub(super) fn gelu<S: Simd, const N: usize>(x: Strip<S, N>) -> Strip<S, N> {
    /// A minimax fit of the normal distribution's tail to the power -1/8, up to 0. Squaring and
    /// dividing take fewer steps than an exponential.
    const ROOT: [f32; 9] = [
        2.920_177e-6,
        1.474_487_1e-5,
        8.856_59e-5,
        -1.679_899_3e-4,
        1.002_819_2e-3,
        -9.420_566e-3,
        0.048_823_293,
        -0.108_761_67,
        1.090_507_7,
    ];
    let below = x.map(|x| -x.abs()).at_least(-10.0);
    x.at_least(0.0) + below / polynomial(below, ROOT).square().square().square()
}

/// An activation of the values of rows, which are in no chain.
pub(super) fn activate<S: Simd>(simd: S, activation: Activation, a: &[u32], out: &mut [u32]) {
    vectorized!(simd, {
        for (out, a) in out.chunks_mut(S::LANES).zip(a.chunks(S::LANES)) {
            let mut x = Strip::<S, 1>::splat(simd, 0.0);
            x.words_mut()[..a.len()].copy_from_slice(a);
            let y = match activation {
                Activation::Relu => x.at_least(0.0),
                Activation::Silu => silu(x),
                Activation::GeluTanh => gelu_tanh(x),
                Activation::Gelu => gelu(x),
                _ => unreachable!("the plan let {activation:?} through"),
            };
            out.copy_from_slice(&y.words()[..out.len()]);
        }
    });
}

/// The expression language's own loop, compiled once.
#[inline(never)]
pub(super) fn unary<S: Simd>(simd: S, op: UnaryOp, ty: Type, a: &[u32], out: &mut [u32]) {
    vectorized!(simd, operations::unary::<S>(op, ty, a, out));
}

/// A NaN on either side gives one.
#[inline(always)]
pub(super) fn larger(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{self, lanes};

    fn check_exp<S: Simd>(simd: S) {
        let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY];
        for x in (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(special) {
            let got = vectorized!(simd, lanes(&exp(Strip::<S, 1>::splat(simd, x)).vectors[0])[0]);
            let wanted = f64::from(x).exp() as f32;
            let is_close = wanted.to_bits().abs_diff(got.to_bits()) <= 1;
            assert!(if x.is_nan() { got.is_nan() } else { is_close }, "exp({x}) gave {got}");
            let same =
                vectorized!(simd, lanes(&decay(Strip::<S, 1>::splat(simd, x)).vectors[0])[0]);
            assert!(x > 0.0 || same == got || same.is_nan() && got.is_nan(), "at {x}");
        }
    }

    fn check_gelu<S: Simd>(simd: S) {
        let everywhere = (0..=u32::MAX).step_by(9973).map(f32::from_bits);
        for x in everywhere.chain((-12_000..12_000).map(|step| step as f32 / 1000.0)) {
            let got = vectorized!(simd, lanes(&gelu(Strip::<S, 1>::splat(simd, x)).vectors[0])[0]);
            let wanted = Activation::Gelu.apply(x.into());
            let rounding =
                wanted.abs() * f64::from(f32::EPSILON) / 2.0 + f64::from(f32::from_bits(1));
            let bound = 5e-7 * f64::from(x.abs().min(0.5)) + rounding;
            let is_close = (f64::from(got) - wanted).abs() <= bound;
            assert!(if x.is_nan() { got.is_nan() } else { is_close }, "gelu({x}) gave {got}");
        }
    }

    fn check_silu<S: Simd>(simd: S) {
        for x in (-80_000..100_000).map(|step| step as f32 / 1000.0) {
            let got = vectorized!(simd, lanes(&silu(Strip::<S, 1>::splat(simd, x)).vectors[0])[0]);
            let wanted = Activation::Silu.apply(x.into());
            // Rounding the exponent matters more as it grows.
            let bound = wanted.abs() * (5e-7 + 8e-8 * f64::from(-x.min(0.0)));
            assert!((f64::from(got) - wanted).abs() <= bound, "silu({x}) gave {got}");
        }
    }

    #[test]
    fn silu_is_within_its_bound_with_and_without_fma() {
        check_silu(simd::Portable::<4, 16>);
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::detect().into_iter().for_each(check_silu);
    }

    #[test]
    fn gelu_is_within_its_bound_with_and_without_fma() {
        check_gelu(simd::Portable::<4, 16>);
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::detect().into_iter().for_each(check_gelu);
    }

    #[test]
    fn exp_is_within_one_ulp_with_and_without_fma() {
        check_exp(simd::Portable::<4, 16>);
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::detect().into_iter().for_each(check_exp);
    }
}
