//! The fused backward pass as a part of candle's graph.
//!
//! candle's operations have three inputs and one output at most, so a call is several of them:
//!
//! ```text
//! v, bias -> link;  link, sinks -> link;  q, k, link -> core;  core -> output;  output, core -> LSE
//! ```
//!
//! Backward, they run from right to left. The core is shaped like the LSE, so candle brings it the
//! LSE's gradient, and the output leaves it its own. It runs the kernel once, and leaves for the
//! links the gradients that it has no operand for. No walk reaches an operation without passing the
//! one that leaves something for it, so what a failed walk left behind is never read.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use attn_api::{Error, Gradients, Hints, Layout, View, ViewMut};
use candle_core::{Result, Storage, Tensor};

use super::handover::Handover;
use super::layouts::{self, Outputs};
use super::route::Route;
use super::{Attention, wrap};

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
    is_transposed: bool,
    with_lse: bool,
    route: Route,
    /// The output and its gradient, for the core.
    output: Mailbox<[Tensor; 2]>,
    /// The gradients of `v` and of the trained options, in order, for the links.
    linked: Vec<Mailbox<Storage>>,
}

/// What one operation leaves for a later one of the same walk. Several threads may walk one graph
/// at once, and a rayon worker that waits inside one walk may start another, so each has a stack.
struct Mailbox<T>(Mutex<HashMap<ThreadId, Vec<T>>>);

impl<T> Mailbox<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn leave(&self, item: T) {
        let mut stacks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        stacks.entry(thread::current().id()).or_default().push(item);
    }

    fn take(&self) -> T {
        let mut stacks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let item = stacks.get_mut(&thread::current().id()).and_then(Vec::pop);
        item.expect("the operation that leaves it comes first in every walk")
    }
}

/// The output in its stored shape, and the LSE if it is asked for, both in the graph.
pub(super) fn track(
    attention: &Attention,
    qkv @ [q, k, v]: [&Tensor; 3],
    outputs: &Outputs,
    (out, lse): (Storage, Storage),
    with_lse: bool,
    route: &Route,
) -> Result<(Tensor, Option<Tensor>)> {
    let saved = Arc::new(Saved {
        attention: attention.clone(),
        qkv: qkv.map(Tensor::clone),
        is_transposed: outputs.is_transposed,
        with_lse,
        route: route.clone(),
        output: Mailbox::new(),
        linked: (0..=trained(attention).count()).map(|_| Mailbox::new()).collect(),
    });
    let mut third = v.clone();
    for (place, (_, tensor)) in trained(attention).enumerate() {
        let saved = saved.clone();
        let link = Handover::link(v)?.with_rule(move |operands, link, nothing| {
            let take = |place: usize, operand| finished(saved.linked[place].take(), operand, link);
            let first = if place == 0 { take(0, operands[0])? } else { Some(nothing.clone()) };
            Ok([first, take(place + 1, operands[1])?, None])
        });
        third = third.apply_op2(tensor, link)?;
    }

    let shared = saved.clone();
    let core = Handover::new(lse, &outputs.shape[..3])
        .with_rule(move |operands, lse, d_lse| shared.pull_back(operands, lse, d_lse));
    let core = q.apply_op3(k, &third, core)?;

    let out = Handover::new(out, &outputs.stored_shape()).with_rule(move |operands, out, d_out| {
        saved.output.leave([out.detach(), d_out.detach()]);
        Ok([Some(zeros_like(operands[0])?), None, None])
    });
    let out = core.apply_op1(out)?;
    if !with_lse {
        return Ok((out, None));
    }
    let lse = Handover::copy_of(&core)?.with_rule(|operands, _, d_lse| {
        Ok([Some(zeros_like(operands[0])?), Some(d_lse.clone()), None])
    });
    let lse = out.apply_op2(&core, lse)?;
    Ok((out, Some(lse)))
}

/// Takes the memory of one element.
fn zeros_like(tensor: &Tensor) -> Result<Tensor> {
    Tensor::zeros((), tensor.dtype(), tensor.device())?.broadcast_as(tensor.shape())
}

/// The gradient of `input`. It depends on `result`, so that a second derivative is an error.
fn finished(gradient: Storage, input: &Tensor, result: &Tensor) -> Result<Option<Tensor>> {
    input.track_op().then(|| result.apply_op1(Handover::new(gradient, input.shape()))).transpose()
}

impl Saved {
    fn pull_back(
        &self,
        operands: &[&Tensor],
        lse: &Tensor,
        d_lse: &Tensor,
    ) -> Result<[Option<Tensor>; 3]> {
        let logical = |x: Tensor| if self.is_transposed { x.transpose(1, 2) } else { Ok(x) };
        let [out, d_out] = self.output.take().map(logical);
        let results = [out?, lse.clone(), d_out?];
        let d_lse = self.with_lse.then(|| d_lse.clone());
        let pass = Pass { attention: &self.attention, qkv: &self.qkv, results, d_lse };
        let layouts = pass.layouts().map_err(wrap)?;
        let mut gradients = pass.run(&self.route, &layouts)?.into_iter();
        let mut next = |operand| finished(gradients.next().expect("one each"), operand, lse);
        let (dq, dk) = (next(operands[0])?, next(operands[1])?);
        if trained(&self.attention).next().is_none() {
            return Ok([dq, dk, next(operands[2])?]);
        }
        self.linked.iter().zip(gradients).for_each(|(mailbox, gradient)| mailbox.leave(gradient));
        Ok([dq, dk, Some(operands[2].zeros_like()?)])
    }
}

/// One run of the backward kernel.
struct Pass<'a> {
    attention: &'a Attention,
    qkv: &'a [Tensor; 3],
    /// The output, the LSE and the output's gradient.
    results: [Tensor; 3],
    d_lse: Option<Tensor>,
}

impl Pass<'_> {
    /// Those of the gradients of `q`, `k`, `v` and the trained options, in order.
    fn layouts(&self) -> attn_api::Result<Vec<Layout>> {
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
        inputs.chain(options).map(layout).collect()
    }

    fn run(&self, route: &Route, layouts: &[Layout]) -> Result<Vec<Storage>> {
        let is_deterministic =
            route.hints.is_deterministic() || IS_DETERMINISTIC.load(Ordering::Relaxed);
        let hints = if is_deterministic { Hints::new().with_determinism() } else { Hints::new() };
        let names = ["q", "k", "v", "out", "lse", "d_out", "d_lse"];
        let tensors = self.qkv.iter().chain(&self.results).chain(&self.d_lse);
        route.fill(
            self.attention,
            &Vec::from_iter(names.into_iter().zip(tensors)),
            layouts,
            |run| {
                let gradients = self.call(run.inputs, run.outputs);
                run.plans.run_backward_with(run.backend, run.attention, gradients, &hints)
            },
        )
    }

    fn call<'v>(&self, inputs: &[View<'v>], outputs: Vec<ViewMut<'v>>) -> Gradients<'v> {
        let mut outputs = outputs.into_iter();
        let d_inputs = [(); 3].map(|()| outputs.next().expect("q, k and v each have a layout"));
        let qkv = [inputs[0], inputs[1], inputs[2]];
        let call = Gradients::new(qkv, inputs[3], inputs[4], inputs[5], d_inputs);
        let call = inputs[6..].iter().copied().fold(call, Gradients::d_lse);
        let options = trained(self.attention).zip(outputs);
        options.fold(call, |call, ((place, _), view)| call.d_tensor(self.attention, place, view))
    }
}
