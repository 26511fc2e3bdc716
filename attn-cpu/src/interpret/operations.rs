//! The language's arithmetic, as flat loops that the compiler vectorises.

use attn_api::ir::{BinaryOp, Type, UnaryOp};
use bytemuck::{Pod, cast};

use super::math;
use crate::simd::Simd;

#[inline(always)]
pub(crate) fn truth(value: bool) -> u32 {
    u32::from(value).wrapping_neg()
}

/// Words are read as `A` and written from `B`.
#[inline(always)]
pub(crate) fn map<A: Pod, B: Pod>(out: &mut [u32], a: &[u32], function: impl Fn(A) -> B) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = cast(function(cast(a)));
    }
}

#[inline(always)]
fn zip<A: Pod, B: Pod>(out: &mut [u32], [a, b]: [&[u32]; 2], function: impl Fn(A, A) -> B) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = cast(function(cast(a), cast(b)));
    }
}

#[inline(always)]
pub(crate) fn select(condition: &[u32], then: &[u32], otherwise: &[u32], out: &mut [u32]) {
    for (((out, condition), then), otherwise) in
        out.iter_mut().zip(condition).zip(then).zip(otherwise)
    {
        *out = then & condition | otherwise & !condition;
    }
}

/// `ty` is the type of `a`.
#[inline(always)]
pub(crate) fn unary<S: Simd>(op: UnaryOp, ty: Type, a: &[u32], out: &mut [u32]) {
    match (op, ty) {
        (UnaryOp::Neg, Type::F32) => map(out, a, |a: f32| -a),
        (UnaryOp::Neg, _) => map(out, a, i32::wrapping_neg),
        (UnaryOp::Abs, Type::F32) => map(out, a, f32::abs),
        (UnaryOp::Abs, _) => map(out, a, i32::wrapping_abs),
        (UnaryOp::Not, _) => map(out, a, |a: u32| !a),
        (UnaryOp::Exp, _) => math::exp::<S>(a, out),
        (UnaryOp::Tanh, _) => math::tanh::<S>(a, out),
        (UnaryOp::Erf, _) => math::erf::<S>(a, out),
        (UnaryOp::Ln, _) => map(out, a, f32::ln),
        (UnaryOp::Sqrt, _) => map(out, a, f32::sqrt),
        (UnaryOp::Floor, _) => map(out, a, f32::floor),
        (UnaryOp::ToF32, _) => map(out, a, |a: i32| a as f32),
        (UnaryOp::ToI32, Type::F32) => map(out, a, |a: f32| a as i32),
        (UnaryOp::ToI32, _) => map(out, a, |a: u32| a & 1),
        _ => unreachable!("the plan let {op:?} through"),
    }
}

/// `ty` is the type of `a` and `b`.
#[inline(always)]
pub(crate) fn binary(op: BinaryOp, ty: Type, a: &[u32], b: &[u32], out: &mut [u32]) {
    let both = [a, b];
    match (op, ty) {
        (BinaryOp::Add, Type::F32) => zip(out, both, |a: f32, b| a + b),
        (BinaryOp::Sub, Type::F32) => zip(out, both, |a: f32, b| a - b),
        (BinaryOp::Mul, Type::F32) => zip(out, both, |a: f32, b| a * b),
        (BinaryOp::Div, Type::F32) => zip(out, both, |a: f32, b| a / b),
        (BinaryOp::Min, Type::F32) => {
            zip(out, both, |a: f32, b| if a < b || a.is_nan() { a } else { b })
        }
        (BinaryOp::Max, Type::F32) => {
            zip(out, both, |a: f32, b| if a > b || a.is_nan() { a } else { b })
        }
        (BinaryOp::Lt, Type::F32) => zip(out, both, |a: f32, b| truth(a < b)),
        (BinaryOp::Le, Type::F32) => zip(out, both, |a: f32, b| truth(a <= b)),
        (BinaryOp::Eq, Type::F32) => zip(out, both, |a: f32, b| truth(a == b)),
        (BinaryOp::Ne, Type::F32) => zip(out, both, |a: f32, b| truth(a != b)),
        (BinaryOp::Add, _) => zip(out, both, i32::wrapping_add),
        (BinaryOp::Sub, _) => zip(out, both, i32::wrapping_sub),
        (BinaryOp::Mul, _) => zip(out, both, i32::wrapping_mul),
        (BinaryOp::Div, _) => zip(out, both, floor_div),
        (BinaryOp::Rem, _) => zip(out, both, floor_rem),
        (BinaryOp::Min, _) => zip(out, both, i32::min),
        (BinaryOp::Max, _) => zip(out, both, i32::max),
        (BinaryOp::And, _) => zip(out, both, |a: u32, b| a & b),
        (BinaryOp::Or, _) => zip(out, both, |a: u32, b| a | b),
        (BinaryOp::Xor, _) => zip(out, both, |a: u32, b| a ^ b),
        (BinaryOp::Shl, _) => zip(out, both, u32::wrapping_shl),
        (BinaryOp::Shr, _) => zip(out, both, |a: i32, b| a.wrapping_shr(b.cast_unsigned())),
        (BinaryOp::Lt, _) => zip(out, both, |a: i32, b| truth(a < b)),
        (BinaryOp::Le, _) => zip(out, both, |a: i32, b| truth(a <= b)),
        (BinaryOp::Eq, _) => zip(out, both, |a: i32, b| truth(a == b)),
        (BinaryOp::Ne, _) => zip(out, both, |a: i32, b| truth(a != b)),
        _ => unreachable!("the plan let {op:?} through"),
    }
}

/// Vector units divide only floats. An f64 quotient of two i32s never rounds across a whole number.
#[inline(always)]
fn floor_div(a: i32, b: i32) -> i32 {
    /// Adding it leaves the nearest whole number in the low bits, wrapped.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    let quotient = f64::from(a) / f64::from(b);
    let nearest = quotient + ROUNDER;
    let floor = (nearest.to_bits() as i32).wrapping_sub(i32::from(nearest - ROUNDER > quotient));
    if b == 0 { 0 } else { floor }
}

#[inline(always)]
fn floor_rem(a: i32, b: i32) -> i32 {
    if b == 0 { 0 } else { a.wrapping_sub(floor_div(a, b).wrapping_mul(b)) }
}

#[cfg(test)]
mod tests {
    use attn_api::ir::Scalar;

    use super::*;

    #[test]
    fn division_through_floats_is_exact_at_the_extremes() {
        let near = |n: i32| [-2, -1, 0, 1, 2].map(|step| n.wrapping_add(step));
        let values = [0, 7, -7, 46_341, 1 << 24, -(1 << 30), 1 << 30, i32::MAX].map(near).concat();
        for (&a, &b) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
            let exact = |op: BinaryOp| op.apply(Scalar::I32(a), Scalar::I32(b));
            assert_eq!(Scalar::I32(floor_div(a, b)), exact(BinaryOp::Div), "{a} / {b}");
            assert_eq!(Scalar::I32(floor_rem(a, b)), exact(BinaryOp::Rem), "{a} % {b}");
        }
    }
}
