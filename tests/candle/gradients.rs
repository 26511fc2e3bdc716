//! Gradients through the fused op are those of candle's own operations in f64, and any that cannot
//! be computed is an error.

use std::sync::{Arc, Mutex};

use attn_kit::candle::{Attention, Forward, set_deterministic};
use attn_kit::expr::Slot;
use candle_core::{
    CpuStorage, CustomOp1, DType, Device, Error, Layout, Result, Shape, Tensor, Var,
};

use crate::support::{assert_close, inputs, random, refusal};

/// q, k, v, a bias, sinks and a slot's tensor.
type Inputs = [Tensor; 6];

const ROWS: usize = 5;
const KEYS: usize = 7;

fn attention([.., bias, sinks, gains]: &Inputs) -> Attention {
    let slot = Slot::<f32>::new();
    let attention = Attention::new().causal().bias(bias).sinks(sinks);
    attention.score(|s, at| s * slot.at([at.head()])).bind(&slot, gains)
}

fn fused(inputs @ [q, k, v, ..]: &Inputs) -> Result<(Tensor, Tensor)> {
    attention(inputs).forward_with_lse(q, k, v)
}

/// The same from its definition, in f64 on the CPU.
fn defined(inputs: &Inputs) -> Result<(Tensor, Tensor)> {
    let [q, k, v, bias, sinks, gains] =
        inputs.each_ref().map(|x| x.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.contiguous());
    let is_kept = |n: usize| f64::from(u8::from(n % KEYS <= n / KEYS + KEYS - ROWS));
    let kept = Tensor::from_iter((0..ROWS * KEYS).map(is_kept), &Device::Cpu)?;
    let scores = (q?.broadcast_matmul(&k?.t()?)? / 4.0)?.broadcast_add(&bias?)?;
    let weights = scores.broadcast_mul(&gains?.reshape((2, 1, 1))?)?.exp()?;
    let weights = weights.broadcast_mul(&kept.reshape((ROWS, KEYS))?)?;
    let sums = weights.sum_keepdim(3)?.broadcast_add(&sinks?.exp()?.reshape((2, 1, 1))?)?;
    Ok((weights.broadcast_matmul(&v?)?.broadcast_div(&sums)?, sums.log()?.squeeze(3)?))
}

fn constants(dtype: DType, device: &Device) -> Result<Inputs> {
    let [q, k, v] = inputs([2, 2, 1, ROWS, KEYS, 16], dtype, device)?;
    let [bias, sinks, gains] = [&[2, 1, KEYS][..], &[2], &[2]].map(|s| random(s, 4, device));
    Ok([q, k, v, bias?, sinks?.to_dtype(dtype)?, (gains? * 0.5)?])
}

fn variable(tensor: &Tensor) -> Result<Tensor> {
    Ok(Var::from_tensor(tensor)?.into_inner())
}

/// A seeded weighted sum, in f64 on the CPU.
fn weighted(result: &Tensor) -> Result<Tensor> {
    let weights = random(result.dims(), 9, &Device::Cpu)?.to_dtype(DType::F64)?;
    (result.to_device(&Device::Cpu)?.to_dtype(DType::F64)? * weights)?.sum_all()
}

type Loss = fn((Tensor, Tensor)) -> Result<Tensor>;

const LOSSES: [Loss; 3] = [
    |(out, lse)| weighted(&out)? + weighted(&lse)?,
    |(out, _)| weighted(&out),
    |(_, lse)| weighted(&lse),
];

/// Compares the gradient of each of `variables`, within `share` of its largest element or of 1.
#[track_caller]
fn assert_gradients(inputs: &Inputs, variables: &[Tensor], loss: Loss, share: f64) -> Result<()> {
    let (got, want) = (loss(fused(inputs)?)?.backward()?, loss(defined(inputs)?)?.backward()?);
    for (place, variable) in variables.iter().enumerate() {
        let got = got.get(variable).unwrap_or_else(|| panic!("no gradient for variable {place}"));
        assert_eq!((got.dims(), got.dtype()), (variable.dims(), variable.dtype()));
        // The LSE does not depend on `v`.
        let want = want.get(variable).map_or_else(|| variable.zeros_like(), |x| Ok(x.clone()))?;
        let [got, want] = [got, &want].map(|x| x.to_dtype(DType::F32)?.flatten_all());
        let (got, want) = (got?.to_vec1::<f32>()?, want?.to_vec1::<f32>()?);
        let allowed = share as f32 * want.iter().fold(1.0, |most, x| x.abs().max(most));
        let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= allowed);
        assert!(is_close, "variable {place}: {got:?} is not {want:?}");
    }
    Ok(())
}

pub fn every_input_gets_its_gradient(device: &Device) -> Result<()> {
    let alone = (0..6).map(|input| vec![input]);
    for chosen in alone.chain([vec![0, 1, 2], vec![2, 4], vec![3, 5], (0..6).collect()]) {
        let mut inputs = constants(DType::F32, device)?;
        for &input in &chosen {
            inputs[input] = variable(&inputs[input])?;
        }
        let variables: Vec<Tensor> = chosen.iter().map(|&input| inputs[input].clone()).collect();
        for loss in LOSSES {
            assert_gradients(&inputs, &variables, loss, 2e-5)?;
        }
    }
    Ok(())
}

pub fn half_precision_and_views_train(device: &Device) -> Result<()> {
    for (dtype, share) in [(DType::F32, 2e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)] {
        let mut variables = constants(dtype, device)?;
        variables[0] = variables[0].transpose(1, 2)?.contiguous()?;
        for tensor in &mut variables {
            *tensor = variable(tensor)?;
        }
        let mut inputs = variables.clone();
        inputs[0] = inputs[0].transpose(1, 2)?;
        inputs[3] = inputs[3].broadcast_as((2, 2, ROWS, KEYS))?;
        assert_gradients(&inputs, &variables, LOSSES[0], share)?;
    }
    Ok(())
}

/// With `V` and `dO` the identity, `dV` is the output transposed.
pub fn dropout_is_the_same_in_both_passes(device: &Device) -> Result<()> {
    let [q, k, _] = inputs([1, 1, 1, 65, 65, 16], DType::F32, device)?;
    let identity = Tensor::eye(65, DType::F32, device)?.reshape((1, 1, 65, 65))?;
    let v = variable(&identity)?;
    let out = Attention::new().dropout(0.5, 7).forward(&q, &k, &v)?;
    let zeros: f32 = out.eq(0_f32)?.to_dtype(DType::F32)?.mean_all()?.to_scalar()?;
    assert!((0.45..0.55).contains(&zeros), "{zeros} of the weights were dropped");
    assert_close((&out * identity)?.sum_all()?.backward()?.get(&v).unwrap(), &out.t()?);
    Ok(())
}

pub fn determinism_gives_the_same_bits(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([1, 2, 1, 300, 1100, 64], DType::F32, device)?;
    let q = variable(&q)?;
    let loss = Attention::new().forward(&q, &k, &v)?.sqr()?.sum_all()?;
    set_deterministic(true);
    let dq = || loss.backward()?.get(&q).unwrap().flatten_all()?.to_vec1::<f32>();
    let first = dq()?;
    assert!(first.iter().any(|&value| value != 0.0));
    (0..3).try_for_each(|_| dq().map(|again| assert!(again == first)))
}

#[test]
fn on_the_cpu() -> Result<()> {
    every_input_gets_its_gradient(&Device::Cpu)?;
    half_precision_and_views_train(&Device::Cpu)?;
    dropout_is_the_same_in_both_passes(&Device::Cpu)?;
    determinism_gives_the_same_bits(&Device::Cpu)
}

#[test]
fn one_tensor_may_have_several_roles() -> Result<()> {
    let mut inputs = constants(DType::F32, &Device::Cpu)?;
    let variables = [variable(&inputs[1])?, variable(&inputs[5])?];
    (inputs[1], inputs[2]) = (variables[0].clone(), variables[0].clone());
    (inputs[4], inputs[5]) = (variables[1].clone(), variables[1].clone());
    assert_gradients(&inputs, &variables, LOSSES[0], 2e-5)
}

#[test]
fn an_input_that_candle_prunes_does_not_hide_another() -> Result<()> {
    let mut inputs = constants(DType::F32, &Device::Cpu)?;
    let sinks = variable(&inputs[4])?;
    for pruned in [0, 2, 3, 5] {
        inputs[pruned] = variable(&inputs[pruned])?.ceil()?;
    }
    inputs[4] = sinks.exp()?;
    assert_gradients(&inputs, &[sinks], LOSSES[0], 2e-5)?;
    let [q, k, v, ..] = &inputs;
    assert_no_backward(&attention(&inputs).composed().forward(q, k, v)?);
    Ok(())
}

#[test]
fn one_graph_may_be_walked_again_for_another_loss() -> Result<()> {
    let mut inputs = constants(DType::F32, &Device::Cpu)?;
    inputs[3] = variable(&inputs[3])?;
    let results = fused(&inputs)?;
    for loss in LOSSES {
        let (got, want) =
            (loss(results.clone())?.backward()?, loss(defined(&inputs)?)?.backward()?);
        assert_close(got.get(&inputs[3]).unwrap(), want.get(&inputs[3]).unwrap());
    }
    Ok(())
}

/// Its forward pass copies a contiguous tensor, and its backward pass first calls the closure.
struct Interruption<F>(F);

impl<F: Fn() -> Result<()>> CustomOp1 for Interruption<F> {
    fn name(&self) -> &'static str {
        "interruption"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.0().map(|()| Some(gradient.clone()))
    }
}

#[test]
fn a_walk_that_fails_leaves_nothing_for_the_next() -> Result<()> {
    let mut inputs = constants(DType::F32, &Device::Cpu)?;
    inputs[3] = variable(&inputs[3])?;
    let (out, lse) = fused(&inputs)?;
    // candle walks a sum from the right, so this fails after the LSE and before the output.
    let failing = out.apply_op1(Interruption(|| candle_core::bail!("interrupted")))?;
    for loss in LOSSES {
        assert!(LOSSES[0]((failing.clone(), lse.clone()))?.backward().is_err());
        let got = loss((out.clone(), lse.clone()))?.backward()?;
        let want = loss(defined(&inputs)?)?.backward()?;
        assert_close(got.get(&inputs[3]).unwrap(), want.get(&inputs[3]).unwrap());
    }
    Ok(())
}

/// As when a rayon worker takes up another loss while it waits.
#[test]
fn a_walk_may_start_inside_another() -> Result<()> {
    let inner = Arc::new(Mutex::new(None::<Tensor>));
    let interrupted = |tensor: &Tensor| {
        let inner = inner.clone();
        tensor.apply_op1(Interruption(move || {
            let loss = inner.lock().unwrap().take();
            loss.map_or(Ok(()), |loss| loss.backward().map(drop))
        }))
    };
    let mut plain = constants(DType::F32, &Device::Cpu)?;
    (plain[3], plain[4]) = (variable(&plain[3])?, variable(&plain[4])?);
    let want = LOSSES[0](defined(&plain)?)?.backward()?;
    let mut inputs = plain.clone();
    inputs[4] = interrupted(&plain[4])?;
    let (out, lse) = fused(&inputs)?;
    for outer in [interrupted(&out)?, out.clone()] {
        *inner.lock().unwrap() = Some(out.sum_all()?);
        let got = LOSSES[0]((outer, lse.clone()))?.backward()?;
        assert!(inner.lock().unwrap().is_none());
        plain[3..5].iter().for_each(|x| assert_close(got.get(x).unwrap(), want.get(x).unwrap()));
    }
    Ok(())
}

#[track_caller]
fn assert_no_backward(result: &Tensor) {
    let error = result.sum_all().and_then(|loss| loss.backward()).map(drop).unwrap_err();
    assert!(matches!(error, Error::BackwardNotSupported { op } if op.contains("attn-kit")));
}

#[test]
fn the_composition_and_second_derivatives_are_errors() -> Result<()> {
    for tracked in 0..6 {
        let mut inputs = constants(DType::F32, &Device::Cpu)?;
        inputs[tracked] = variable(&inputs[tracked])?;
        let [q, k, v, ..] = &inputs;
        let (out, lse) = attention(&inputs).composed().forward_with_lse(q, k, v)?;
        let gradients = LOSSES[0](fused(&inputs)?)?.backward()?;
        [&out, &lse, gradients.get(&inputs[tracked]).unwrap()]
            .into_iter()
            .for_each(assert_no_backward);
    }
    Ok(())
}

#[test]
fn fp8_is_an_error() -> Result<()> {
    let [q, k, v] = inputs([1, 2, 2, 3, 5, 16], DType::F8E4M3, &Device::Cpu)?;
    let scale = variable(&Tensor::new(1_f32, &Device::Cpu)?)?;
    let out = Attention::new().input_scales(&scale, &scale, &scale).forward(&q, &k, &v)?;
    let error = refusal(out.sum_all()?.backward().map(drop));
    assert!(error.to_string().contains("fp8 has no gradients"), "{error}");
    Ok(())
}

#[test]
fn layers_after_frozen_attention_still_train() -> Result<()> {
    let (out, lse) = fused(&constants(DType::F32, &Device::Cpu)?)?;
    assert!(!out.track_op() && !lse.track_op());
    let weight = variable(&out.ones_like()?)?;
    let gradients = (&out * &weight)?.sum_all()?.backward()?;
    assert_close(gradients.get(&weight).unwrap(), &out);
    Ok(())
}
