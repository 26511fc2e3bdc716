//! What fused programs add to the expression language, as loops that the compiler vectorises.

use std::f32::consts::LOG2_E;

use attn_api::backend::fusion::{Activation, Reduction};

use crate::interpret::operations::{map, truth};
use crate::simd::{Simd, mul_add};

/// Terms from the highest power down.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    let mut sum = terms[0];
    for &term in &terms[1..] {
        sum = mul_add::<S>(sum, x, term);
    }
    sum
}

/// For `x` from -126 to 128, within 2e-7 of the result.
#[inline(always)]
fn exp2<S: Simd>(x: f32) -> f32 {
    /// Adding it leaves the nearest whole number, with an exponent's bias, in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    const FIT: [f32; 6] =
        [1.327_648_8e-3, 9.675_547e-3, 0.055_507_13, 0.240_221_2, 0.693_146_94, 1.0];
    let rounded = x + ROUNDER;
    polynomial::<S, 6>(x - (rounded - ROUNDER), FIT) * f32::from_bits(rounded.to_bits() << 23)
}

/// `x / (1 + 2^exponent)`.
#[inline(always)]
fn gated<S: Simd>(x: f32, exponent: f32) -> f32 {
    x / (1.0 + exp2::<S>(exponent.clamp(-126.0, 128.0)))
}

#[inline(always)]
fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
pub(super) fn activate<S: Simd>(activation: Activation, a: &[u32], out: &mut [u32]) {
    /// A minimax fit of the base-2 logarithm of the normal distribution's tail, up to 6.
    const TAIL: [f32; 7] = [
        1.917_831_3e-5,
        -6.586_248e-4,
        7.754_446_5e-3,
        -0.052_965_418,
        -0.459_060_25,
        -1.151_122_1,
        -0.999_999_7,
    ];
    /// `-2 * sqrt(2 / pi) * log2(e)`.
    const SLOPE: f32 = -2.302_208_2;
    let values = out.iter_mut().zip(a).map(|(out, &word)| (out, f32::from_bits(word)));
    // Plain loops, since a closure this large would be compiled without the vector instructions.
    match activation {
        Activation::Relu => map(out, a, relu),
        Activation::Silu => {
            for (out, x) in values {
                *out = gated::<S>(x, x * -LOG2_E).to_bits();
            }
        }
        Activation::GeluTanh => {
            for (out, x) in values {
                *out = gated::<S>(x, x * mul_add::<S>(x * x, SLOPE * 0.044715, SLOPE)).to_bits();
            }
        }
        Activation::Gelu => {
            for (out, x) in values {
                let size = if x.abs() < 6.0 { x.abs() } else { 6.0 };
                *out = mul_add::<S>(-size, exp2::<S>(polynomial::<S, 7>(size, TAIL)), relu(x))
                    .to_bits();
            }
        }
        _ => unreachable!("the plan let {activation:?} through"),
    }
}

#[inline(always)]
pub(super) fn larger(a: f32, b: f32) -> f32 {
    // All ones is a NaN, and a mask is cheaper than another choice.
    f32::from_bits(if a > b { a } else { b }.to_bits() | truth(a.is_nan()))
}

#[inline(always)]
pub(super) fn reduce(reduction: Reduction, values: &[f32]) -> f32 {
    match reduction {
        Reduction::Max => fold(values, f32::NEG_INFINITY, larger),
        _ => fold(values, 0.0, |a, b| a + b),
    }
}

/// In an order that is the same on every instruction set.
#[inline(always)]
fn fold(values: &[f32], identity: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (wide, rest) = values.as_chunks::<32>();
    let (narrow, rest) = rest.as_chunks::<8>();
    let mut lanes = [identity; 32];
    for chunk in wide {
        for lane in 0..32 {
            lanes[lane] = join(lanes[lane], chunk[lane]);
        }
    }
    let mut few = [identity; 8];
    for chunk in lanes.as_chunks::<8>().0.iter().chain(narrow) {
        for lane in 0..8 {
            few[lane] = join(few[lane], chunk[lane]);
        }
    }
    let [a, b, c, d] = [0, 1, 2, 3].map(|lane| join(few[lane], few[lane + 4]));
    rest.iter().fold(join(join(a, c), join(b, d)), |all, &value| join(all, value))
}
