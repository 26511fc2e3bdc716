//! Merging partial results, with gradients.

use attn_api::backend::MergeProblem;
use attn_api::{Layout, MergeTensors, View, ViewMut};
use candle_core::{D, DType, Result, Tensor};

use super::layouts::{self, Input, Outputs};
use super::lender::Lender;
use super::{check_device, wrap};

const NAMES: [&str; 4] = ["first out", "first lse", "second out", "second lse"];

/// Turns the outputs and LSEs of the same queries over two sets of keys, as
/// [`forward_with_lse`](super::Forward::forward_with_lse) gives them, into those over both. See
/// [`merge`](crate::merge) for the meaning.
///
/// The output has the type of the first. Gradients flow to all four inputs: where one is tracked,
/// and on Metal, the merge is made of candle's own operations. Otherwise it is one kernel.
pub fn merge(first: (&Tensor, &Tensor), second: (&Tensor, &Tensor)) -> Result<(Tensor, Tensor)> {
    let inputs = [first.0, first.1, second.0, second.1];
    let device = first.0.device();
    check_device(device, NAMES[0], NAMES.into_iter().zip(inputs))?;
    let outputs = checked(inputs).map_err(wrap)?;
    if device.is_metal() || inputs.iter().any(|tensor| tensor.track_op()) {
        return composed([first, second]);
    }
    let filled = Lender::shared(device, |lender, _| {
        let inputs = NAMES.into_iter().zip(inputs).map(|(name, tensor)| Input::new(name, tensor));
        lender.fill(
            &inputs.collect::<attn_api::Result<Vec<_>>>()?,
            &outputs.layouts(),
            |views, outputs| attn_api::merge(&lender.backend(), tensors(views, outputs)),
        )
    });
    let (out, lse) = outputs.tensors(filled.map_err(wrap)?)?;
    Ok((out, lse.expect("it was asked for")))
}

fn tensors<'v>(views: &[View<'v>], outputs: Vec<ViewMut<'v>>) -> MergeTensors<'v> {
    let [out, lse] = outputs.try_into().expect("an output and an LSE");
    MergeTensors::new([[views[0], views[1]], [views[2], views[3]]], out).lse(lse)
}

fn checked(inputs: [&Tensor; 4]) -> attn_api::Result<Outputs> {
    let [_, heads, _, features] = layouts::four_axes(NAMES[0], inputs[0])?;
    let outputs = Outputs::like(NAMES[0], inputs[0], heads, features, true)?;
    let stand_in = |(name, tensor)| {
        Layout::new(layouts::dtype(name, tensor)?, layouts::shape(name, tensor)?)
            .map(View::placeholder)
    };
    let views =
        NAMES.into_iter().zip(inputs).map(stand_in).collect::<attn_api::Result<Vec<_>>>()?;
    let results = outputs.layouts().into_iter().map(ViewMut::placeholder);
    MergeProblem::new(tensors(&views, results.collect::<attn_api::Result<_>>()?)).map(|_| outputs)
}

/// Empty parts and rows are replaced before any arithmetic, so that no gradient meets a NaN.
fn composed(parts: [(&Tensor, &Tensor); 2]) -> Result<(Tensor, Tensor)> {
    let [(first, first_lse), (_, second_lse)] = parts;
    let peak = first_lse.detach().maximum(&second_lse.detach())?;
    let is_empty = (first_lse.eq(f32::NEG_INFINITY)? * second_lse.eq(f32::NEG_INFINITY)?)?;
    let shift = is_empty.where_cond(&peak.zeros_like()?, &peak)?;
    let weights = [(first_lse - &shift)?.exp()?, (second_lse - &shift)?.exp()?];
    let sum = is_empty.where_cond(&peak.ones_like()?, &(&weights[0] + &weights[1])?)?;
    let term = |part: usize| {
        let (out, lse) = (parts[part].0.to_dtype(DType::F32)?, parts[part].1);
        let is_absent =
            lse.eq(f32::NEG_INFINITY)?.unsqueeze(D::Minus1)?.broadcast_as(out.shape())?;
        let share = (&weights[part] / &sum)?.unsqueeze(D::Minus1)?;
        is_absent.where_cond(&out.zeros_like()?, &out)?.broadcast_mul(&share)
    };
    let out = (term(0)? + term(1)?)?.to_dtype(first.dtype())?;
    Ok((out, is_empty.where_cond(&peak, &(shift + sum.log()?)?)?))
}
