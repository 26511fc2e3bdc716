//! A gradient through attention is an error, whichever input it is for.

use attn_kit::candle::{Attention, Forward};
use attn_kit::expr::Slot;
use candle_core::{DType, Device, Error, Result, Tensor, Var};

use crate::support::{assert_close, inputs, random};

/// The fused and composed results, from q, k, v, a bias, sinks and a slot's tensor.
fn results([q, k, v, bias, sinks, gains]: &[Tensor; 6]) -> Result<[Tensor; 4]> {
    let slot = Slot::<f32>::new();
    let attention = Attention::new()
        .bias(bias)
        .sinks(sinks)
        .score(|s, at| s * slot.at([at.head()]))
        .bind(&slot, gains);
    let fused = attention.forward_with_lse(q, k, v)?;
    let composed = attention.forward_composed_with_lse(q, k, v)?;
    Ok([fused.0, fused.1, composed.0, composed.1])
}

fn constants(device: &Device) -> Result<[Tensor; 6]> {
    let [q, k, v] = inputs([1, 2, 2, 3, 5, 16], DType::F32, device)?;
    let q = q.transpose(1, 2)?.contiguous()?.transpose(1, 2)?;
    Ok([q, k, v, random(&[3, 5], 4, device)?, random(&[2], 5, device)?, random(&[2], 6, device)?])
}

fn variable(tensor: &Tensor) -> Result<Tensor> {
    Ok(Var::from_tensor(tensor)?.into_inner())
}

#[track_caller]
fn assert_no_backward(result: &Tensor) {
    let error = result.sum_all().and_then(|loss| loss.backward()).map(drop).unwrap_err();
    assert!(matches!(error, Error::BackwardNotSupported { op } if op.contains("attn-kit")));
}

pub fn each_variable_runs_forward_and_fails_backward(device: &Device) -> Result<()> {
    let constants = constants(device)?;
    let want = results(&constants)?;
    assert!(want.iter().all(|result| !result.track_op()));
    for tracked in 0..constants.len() {
        let mut tensors = constants.clone();
        tensors[tracked] = variable(&tensors[tracked])?;
        for (got, want) in results(&tensors)?.iter().zip(&want) {
            assert_close(got, want);
            assert_no_backward(got);
        }
    }
    Ok(())
}

#[test]
fn each_variable_fails_backward_on_the_cpu() -> Result<()> {
    each_variable_runs_forward_and_fails_backward(&Device::Cpu)
}

#[test]
fn an_input_that_candle_prunes_does_not_hide_another() -> Result<()> {
    let mut tensors = constants(&Device::Cpu)?;
    tensors[0] = variable(&tensors[0])?.round()?;
    tensors[3] = variable(&tensors[3])?.exp()?;
    tensors[5] = variable(&tensors[5])?.floor()?;
    results(&tensors)?.iter().for_each(assert_no_backward);
    Ok(())
}

#[test]
fn layers_after_frozen_attention_still_train() -> Result<()> {
    let [out, ..] = results(&constants(&Device::Cpu)?)?;
    let weight = variable(&out.ones_like()?)?;
    let gradients = (&out * &weight)?.sum_all()?.backward()?;
    assert_close(gradients.get(&weight).unwrap(), &out);
    Ok(())
}
