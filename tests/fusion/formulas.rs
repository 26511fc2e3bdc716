//! Layers as users write them, for the tests and the benchmark.

use attn_kit::DType;
use attn_kit::fusion::{Result, Value};

/// A new input with one element for each index of `x`'s last axis.
pub fn per_feature<'g>(x: Value<'g>, name: &str) -> Result<Value<'g>> {
    x.graph().input(name, x.dtype(), [x.dim(-1)?])
}

/// `(x - mean) / sqrt(variance + epsilon)` along the last axis.
pub fn standardise(x: Value<'_>, epsilon: f64) -> Result<Value<'_>> {
    let centred = (x - x.mean_keepdim(-1)?)?;
    centred / (centred.sqr()?.mean_keepdim(-1)? + epsilon)?.sqrt()?
}

pub fn layer_norm(x: Value<'_>, epsilon: f64) -> Result<Value<'_>> {
    (standardise(x, epsilon)? * per_feature(x, "weight")?)? + per_feature(x, "bias")?
}

/// In f32 inside, as Llama has it.
pub fn rms_norm(x: Value<'_>, epsilon: f64) -> Result<Value<'_>> {
    let wide = x.to_dtype(DType::F32)?;
    let factor = (wide.sqr()?.mean_keepdim(-1)? + epsilon)?.powf(-0.5)?;
    (wide * factor)?.to_dtype(x.dtype())? * per_feature(x, "weight")?
}

fn per_channel<'g>(x: Value<'g>, name: &str) -> Result<Value<'g>> {
    x.graph().input(name, x.dtype(), [x.dim(1)?])?.reshape((x.dim(1)?, 1, 1))
}

/// Of `[batch, channel, height, width]`.
pub fn group_norm(x: Value<'_>, groups: usize) -> Result<Value<'_>> {
    let channels = x.dim(1)?.checked_div(groups).expect("whole groups");
    let grouped = x.reshape((x.dim(0)?, groups, channels * x.dim(2)? * x.dim(3)?))?;
    let y = standardise(grouped, 1e-5)?.reshape(x.dims())?;
    (y * per_channel(x, "weight")?)? + per_channel(x, "bias")?
}

pub fn batch_norm(x: Value<'_>) -> Result<Value<'_>> {
    let deviation = (per_channel(x, "variance")?.abs()? + 0.1)?.sqrt()?;
    let y = ((x - per_channel(x, "mean")?)? / deviation)?;
    (y * per_channel(x, "weight")?)? + per_channel(x, "bias")?
}

/// Pairs the halves of `[.., position, feature]`, with tables as wide as `x`.
pub fn rope_by_rotation(x: Value<'_>) -> Result<Value<'_>> {
    let table = |name| x.graph().input(name, x.dtype(), [x.dim(-2)?, x.dim(-1)?]);
    let halves = x.chunk(2, -1)?;
    let rotated = Value::cat(&[halves[1].neg()?, halves[0]], -1)?;
    (x * table("cos")?)? + (rotated * table("sin")?)?
}

/// Pairs halves or neighbours, with tables half as wide as `x`.
pub fn rope(x: Value<'_>, pairs_neighbours: bool) -> Result<Value<'_>> {
    let (mut shape, half) = (x.dims(), x.dim(-1)?.checked_div(2).expect("whole pairs"));
    let axis = if pairs_neighbours { -1 } else { -2 };
    shape.pop();
    shape.extend(if pairs_neighbours { [half, 2.into()] } else { [2.into(), half] });
    let pairs = x.reshape(shape)?.chunk(2, axis)?;
    let (a, b) = (pairs[0].squeeze(axis)?, pairs[1].squeeze(axis)?);
    let table = |name| x.graph().input(name, x.dtype(), [x.dim(-2)?, half]);
    let (cos, sin) = (table("cos")?, table("sin")?);
    let turned = [((a * cos)? - (b * sin)?)?, ((b * cos)? + (a * sin)?)?];
    Value::stack(&turned, axis)?.reshape(x.dims())
}

pub fn project(x: Value<'_>, outputs: usize) -> Result<Value<'_>> {
    x.matmul(x.graph().input("weight", x.dtype(), (outputs, x.dim(-1)?))?.t()?)
}

pub fn linear(x: Value<'_>, outputs: usize) -> Result<Value<'_>> {
    let y = project(x, outputs)?;
    y + per_feature(y, "bias")?
}

pub fn swiglu(x: Value<'_>, inner: usize) -> Result<Value<'_>> {
    let gate = project(x, inner)?;
    (gate * gate.sigmoid()?)? * project(x, inner)?
}

/// Repeats each head of `[batch, head, position, feature]`.
pub fn repeat_heads(x: Value<'_>, times: usize) -> Result<Value<'_>> {
    let [batch, heads, len, features] = x.dims()[..] else { panic!("{x:?} has no heads") };
    let repeated = x.unsqueeze(2)?.expand((batch, heads, times, len, features))?;
    repeated.reshape((batch, heads * times, len, features))
}

/// Attention, with `change` between the scaled scores and the softmax.
pub fn attention<'g>(
    [q, k, v]: [Value<'g>; 3],
    change: impl FnOnce(Value<'g>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let features = q.dim(-1)?.fixed().expect("a fixed head size") as f64;
    change((q.matmul(k.t()?)? / features.sqrt())?)?.softmax(-1)?.matmul(v)
}

pub fn causal(scores: Value<'_>) -> Result<Value<'_>> {
    let keep = scores.graph().tril2(scores.dim(-1)?, DType::Bool)?;
    keep.where_cond(scores, f64::NEG_INFINITY)
}
