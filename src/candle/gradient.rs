//! The fused backward pass as a part of candle's graph.
//!
//! candle's operations have three inputs and one output at most, so a call is several of them:
//!
//! ```text
//! v, bias -> link;  link, sinks -> link;  q, k, link -> output;  output -> LSE
//! ```
//!
//! Backward, they run from right to left. The LSE leaves its gradient for the output, which runs
//! the kernel once, and leaves for the links the gradients that it has no operand for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use attn_api::{Error, Gradients, Hints, Layout, View, ViewMut};
use candle_core::op::BackpropOp;
use candle_core::{Device, Result, Storage, Tensor};

use super::handover::Handover;
use super::layouts::{self, Input, Outputs};
use super::{Attention, cpu, refusal};

static IS_DETERMINISTIC: AtomicBool = AtomicBool::new(false);

/// Makes every later backward pass in this process give the same bits on every run, which may cost
/// time on a GPU. The CPU, and every forward pass, always do.
pub fn set_deterministic(is_deterministic: bool) {
    IS_DETERMINISTIC.store(is_deterministic, Ordering::Relaxed);
}

/// The options' tensors that need a gradient, each with its place among them.
fn trained(attention: &Attention) -> impl Iterator<Item = (usize, &Tensor)> {
    let tensors = attention.tensors().map(|(_, tensor)| tensor).enumerate();
    tensors.filter(|(_, tensor)| tensor.track_op() && tensor.dtype().is_float())
}

pub(super) fn is_tracked(attention: &Attention, qkv: [&Tensor; 3]) -> bool {
    qkv.iter().any(|tensor| tensor.track_op()) || trained(attention).next().is_some()
}

/// What the operations of one call share.
struct Saved {
    attention: Attention,
    qkv: [Tensor; 3],
    lse: Tensor,
    is_transposed: bool,
    /// By thread, since several may walk one graph at once.
    pending: Mutex<HashMap<ThreadId, Pending>>,
}

/// What one operation leaves for a later one.
#[derive(Default)]
struct Pending {
    d_lse: Option<Tensor>,
    /// Those of `v` and of the trained options, in order. Links take them from the end.
    gradients: Vec<Storage>,
}

/// The output in its stored shape, and the LSE if it is asked for, both in the graph.
pub(super) fn track(
    attention: &Attention,
    qkv @ [q, k, v]: [&Tensor; 3],
    outputs: &Outputs,
    (out, lse): (Storage, Storage),
    with_lse: bool,
) -> Result<(Tensor, Option<Tensor>)> {
    let saved = Arc::new(Saved {
        attention: attention.clone(),
        qkv: qkv.map(Tensor::clone),
        lse: Tensor::from_storage(lse, &outputs.shape[..3], BackpropOp::none(), false),
        is_transposed: outputs.is_transposed,
        pending: Mutex::default(),
    });
    let mut third = v.clone();
    for (place, (_, tensor)) in trained(attention).enumerate() {
        let saved = saved.clone();
        let link = Handover::link(v)?.with_rule(move |operands, link, nothing| {
            let take = |operand: &Tensor| {
                let storage = saved.pending(|pending| pending.gradients.pop());
                finished(storage.expect("the output's rule has run"), operand, link)
            };
            let second = take(operands[1])?;
            let first = if place == 0 { take(operands[0])? } else { Some(nothing.clone()) };
            Ok([first, second, None])
        });
        third = third.apply_op2(tensor, link)?;
    }

    let shared = saved.clone();
    let handover = Handover::new(out, &outputs.stored_shape());
    let rule =
        move |operands: &[&Tensor], out: &_, d_out: &_| shared.pull_back(operands, out, d_out);
    let out = q.apply_op3(k, &third, handover.with_rule(rule))?;
    if !with_lse {
        return Ok((out, None));
    }
    let lse = Handover::copy_of(&saved.lse)?.with_rule(move |operands, _, d_lse| {
        saved.pending(|pending| pending.d_lse = Some(d_lse.detach()));
        let zero = Tensor::zeros((), operands[0].dtype(), operands[0].device())?;
        Ok([Some(zero.broadcast_as(operands[0].shape())?), None, None])
    });
    let lse = out.apply_op1(lse)?;
    Ok((out, Some(lse)))
}

/// The gradient of `input`. It depends on `result`, so that a second derivative is an error.
fn finished(gradient: Storage, input: &Tensor, result: &Tensor) -> Result<Option<Tensor>> {
    input.track_op().then(|| result.apply_op1(Handover::new(gradient, input.shape()))).transpose()
}

impl Saved {
    fn pending<T>(&self, visit: impl FnOnce(&mut Pending) -> T) -> T {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        visit(pending.entry(thread::current().id()).or_default())
    }

    fn pull_back(
        &self,
        operands: &[&Tensor],
        out: &Tensor,
        d_out: &Tensor,
    ) -> Result<[Option<Tensor>; 3]> {
        let logical =
            |x: &Tensor| if self.is_transposed { x.transpose(1, 2) } else { Ok(x.clone()) };
        let d_lse = self.pending(|pending| pending.d_lse.take());
        let results = [logical(out)?, self.lse.clone(), logical(d_out)?];
        let pass = Pass { attention: &self.attention, qkv: &self.qkv, results, d_lse };
        let mut gradients = pass.run().map_err(refusal)?.into_iter();
        let mut next = |operand| finished(gradients.next().expect("one each"), operand, out);
        let (dq, dk) = (next(operands[0])?, next(operands[1])?);
        if trained(&self.attention).next().is_none() {
            return Ok([dq, dk, next(operands[2])?]);
        }
        self.pending(|pending| pending.gradients = gradients.collect());
        Ok([dq, dk, Some(operands[2].zeros_like()?)])
    }
}

/// One run of the backward kernel.
pub(super) struct Pass<'a> {
    pub(super) attention: &'a Attention,
    qkv: &'a [Tensor; 3],
    /// The output, the LSE and the output's gradient.
    results: [Tensor; 3],
    d_lse: Option<Tensor>,
}

impl Pass<'_> {
    /// The gradients of `q`, `k`, `v` and the trained options, in order.
    fn run(&self) -> attn_api::Result<Vec<Storage>> {
        let options = trained(self.attention).map(|(place, _)| place);
        let options = options.filter_map(|place| self.attention.tensors().nth(place));
        let layout = |(name, tensor): (&'static str, &Tensor)| match layouts::dtype(name, tensor)? {
            attn_api::DType::F8E4M3 => Err(Error::InvalidTensor {
                tensor: name,
                reason: "fp8 has no gradients; train in bf16, f16 or f32".into(),
            }),
            dtype => Layout::new(dtype, tensor.dims()),
        };
        let inputs = ["q", "k", "v"].into_iter().zip(self.qkv);
        let layouts = inputs.chain(options).map(layout).collect::<attn_api::Result<Vec<_>>>()?;
        let is_deterministic = IS_DETERMINISTIC.load(Ordering::Relaxed);
        let hints = if is_deterministic { Hints::new().with_determinism() } else { Hints::new() };
        match self.qkv[0].device() {
            Device::Cpu => cpu::run_backward(self, &layouts, &hints),
            #[cfg(feature = "candle-cuda")]
            Device::Cuda(device) => super::cuda::run_backward(device, self, &layouts, &hints),
            _ => unreachable!("the forward pass ran on this device"),
        }
    }

    /// Locks the tensors that [`call`](Self::call) wants views of.
    pub(super) fn inputs(&self) -> attn_api::Result<Vec<Input<'_>>> {
        let names = ["q", "k", "v", "out", "lse", "d_out", "d_lse"];
        let tensors = self.qkv.iter().chain(&self.results).chain(&self.d_lse);
        names.into_iter().zip(tensors).map(|(name, tensor)| Input::new(name, tensor)).collect()
    }

    /// Takes views of the [`inputs`](Self::inputs), and of one output for each layout.
    pub(super) fn call<'v>(&self, inputs: &[View<'v>], outputs: Vec<ViewMut<'v>>) -> Gradients<'v> {
        let mut outputs = outputs.into_iter();
        let d_inputs = [(); 3].map(|()| outputs.next().expect("q, k and v each have a layout"));
        let qkv = [inputs[0], inputs[1], inputs[2]];
        let call = Gradients::new(qkv, inputs[3], inputs[4], inputs[5], d_inputs);
        let call = inputs[6..].iter().copied().fold(call, Gradients::d_lse);
        let options = trained(self.attention).zip(outputs);
        options.fold(call, |call, ((place, _), view)| call.d_tensor(self.attention, place, view))
    }
}
