//! Attention from candle's own operations, for devices with no fused kernel.
//!
//! It is a backend over candle tensors, so that it gets the same validation and the same lowered
//! problem as every other, and refuses features that were added after it.

mod expression;
mod sequence;

use std::any::Any;
use std::sync::{Arc, mpsc};

use attn_api::backend::{Call, Prepared, Problem};
use attn_api::internal::check_room;
use attn_api::{
    AttentionBackend, Choice, DType, Error, Feature, Features, Hints, Layout, Memory, Readback,
    Tensors, View, ViewMut,
};
use candle_core::{Result, Tensor};

use super::layouts::{self, Outputs};
use super::{Attention, wrap};
use expression::Expression;
use sequence::Inputs;

const NAME: &str = "candle-composed";

/// The output and the LSE, outside candle's graph.
pub(super) fn run(attention: &Attention, qkv: [&Tensor; 3]) -> Result<(Tensor, Tensor)> {
    let (results, received) = mpsc::channel();
    launch(&(Arc::new(Composed { results }) as _), attention, qkv).map_err(wrap)?;
    received.try_recv().expect("a run that succeeds has sent its results")
}

fn launch(
    backend: &Arc<dyn AttentionBackend>,
    attention: &Attention,
    qkv @ [q, k, v]: [&Tensor; 3],
) -> attn_api::Result<()> {
    let layout = Outputs::new(attention, qkv, false)?.out;
    let mut out = Held { tensor: None, layout };
    let [q, k, v] = [Held::new("q", q)?, Held::new("k", k)?, Held::new("v", v)?];
    let held = attention.try_map(Held::new)?;
    let tensors = Tensors::new(q.view()?, k.view()?, v.view()?, ViewMut::new(&mut out, layout)?);
    held.try_map(|_, held| held.view())?.run(backend, tensors)
}

/// A candle tensor as device memory. The output has none yet: the kernel makes it.
struct Held {
    tensor: Option<Tensor>,
    layout: Layout,
}

impl Held {
    fn new(name: &'static str, tensor: &Tensor) -> attn_api::Result<Self> {
        let layout = Layout::new(layouts::dtype(name, tensor)?, layouts::shape(name, tensor)?)?;
        Ok(Self { tensor: Some(tensor.detach()), layout })
    }

    fn view(&self) -> attn_api::Result<View<'_>> {
        View::new(self, self.layout)
    }

    fn behind<'a>(view: &View<'a>) -> Option<&'a Self> {
        (view.device_memory()? as &dyn Any).downcast_ref()
    }
}

impl Memory for Held {
    fn byte_len(&self) -> usize {
        self.layout.byte_len()
    }

    fn alignment(&self) -> usize {
        self.layout.dtype().size()
    }

    fn read(&self) -> Readback<Vec<u8>> {
        Readback::ready(Err(unsupported("reading a candle tensor as bytes")))
    }
}

struct Composed {
    results: mpsc::Sender<Result<(Tensor, Tensor)>>,
}

impl AttentionBackend for Composed {
    fn name(&self) -> &str {
        NAME
    }

    fn device(&self) -> String {
        "the tensors' candle device".into()
    }

    fn features(&self) -> Features {
        use Feature::*;
        let types = [F32, F16, BF16, F8E4M3];
        let batches = [GroupedHeads, SequenceLengths, Ragged];
        let scores = [Band, MaskExpression, ScoreExpression, Sinks, Lse];
        Features::new(types.into_iter().chain(batches).chain(scores), usize::MAX)
    }

    fn reaches(&self, tensor: &View<'_>) -> bool {
        Held::behind(tensor).is_some()
    }

    fn plan(&self, problem: &Problem, _: &Hints) -> attn_api::Result<Prepared> {
        let score = problem.score().map(Expression::new).transpose()?;
        let mask = problem.mask().map(Expression::new).transpose()?;
        let results = self.results.clone();
        let kernel = move |call: Call<'_>| {
            let computed = compute(&call, score.as_ref(), mask.as_ref());
            results.send(computed).expect("the receiver outlives the run");
            Ok(())
        };
        Ok(Prepared::new(problem, Choice::new("composed", "it was asked for"), kernel))
    }
}

fn compute(
    call: &Call<'_>,
    score: Option<&Expression>,
    mask: Option<&Expression>,
) -> Result<(Tensor, Tensor)> {
    // With the four axes that validation spread it over.
    let tensor = |view: View<'_>| {
        let held = Held::behind(&view).and_then(|held| held.tensor.as_ref());
        let (held, layout) = (held.expect("every input is held"), view.layout());
        if held.dims() == layout.shape() { Ok(held.clone()) } else { held.reshape(layout.shape()) }
    };
    let problem = call.problem();
    let inputs = Inputs {
        problem,
        qkv: [tensor(call.q())?, tensor(call.k())?, tensor(call.v())?],
        scales: call.input_scales().into_iter().flatten().map(tensor).collect::<Result<_>>()?,
        sinks: call.sinks().map(tensor).transpose()?,
        tensors: call.tensors().iter().copied().map(tensor).collect::<Result<_>>()?,
        score,
        mask,
    };
    let dtype = match problem.dtype() {
        DType::F8E4M3 => candle_core::DType::BF16,
        _ => inputs.qkv[0].dtype(),
    };
    let (shape, device) = (problem.out().shape(), inputs.qkv[0].device());
    if shape.contains(&0) {
        let lse = Tensor::zeros(&shape[..3], candle_core::DType::F32, device)?;
        return Ok((Tensor::zeros(&shape, dtype, device)?, lse));
    }

    if device.is_cpu() {
        // candle aborts where host memory runs out. Each operation may hold a tensor of scores.
        let programs = [problem.score(), problem.mask()].into_iter().flatten();
        let held = 6 + programs.map(|program| program.nodes().len()).sum::<usize>();
        let scores =
            (problem.q_heads() * problem.longest_q_len()).saturating_mul(problem.longest_kv_len());
        let others = inputs.qkv.iter().map(Tensor::elem_count).fold(0, usize::saturating_add);
        let others = others.saturating_add(shape.iter().product()).saturating_mul(3);
        check_room(scores.saturating_mul(held).saturating_add(others), size_of::<f32>())
            .map_err(wrap)?;
    }

    let sequences = problem.sequences().filter(|sequence| sequence.rows() > 0);
    let results = sequences.map(|sequence| inputs.attend(sequence));
    let (outs, lses): (Vec<_>, Vec<_>) = results.collect::<Result<_>>()?;
    // With one batch entry, any further sequences are packed along the positions.
    let axis = if shape[0] == 1 { 2 } else { 0 };
    Ok((Tensor::cat(&outs, axis)?.to_dtype(dtype)?, Tensor::cat(&lses, axis)?.squeeze(3)?))
}

fn unsupported(what: impl Into<String>) -> Error {
    Error::Unsupported { backend: NAME.into(), what: what.into() }
}
