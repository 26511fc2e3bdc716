//! What `benches/peers/serving.py` runs: paged and quantised caches, inactive heads and graphs.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Arc;

use attn_api::{
    Attention, AttentionBackend, Capacity, Hints, Layout, PageTables, Plan, Tensors, View, ViewMut,
};
use attn_cuda::{CudaBackend, CudaGraph, CudaMemory};
use serde::Deserialize;

use super::{Result, TorchTensor, say};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    q: TorchTensor,
    k: TorchTensor,
    /// Without it, the values are the first features of the keys.
    v: Option<TorchTensor>,
    out: TorchTensor,
    scales: Option<[TorchTensor; 2]>,
    /// Each sequence's pages, and its number of keys.
    pages: Option<(Vec<Vec<u32>>, Vec<usize>)>,
    query_bounds: Option<Vec<usize>>,
    #[serde(default)]
    causal: bool,
    active_heads: Option<Vec<bool>>,
    /// The most sequences, queries and keys.
    capacity: Option<[usize; 3]>,
    #[serde(default)]
    invariant: bool,
    #[serde(default)]
    shared_prefixes: bool,
    family: Option<String>,
    tile: Option<(usize, usize)>,
    /// A run replays a graph of this many calls.
    graph_calls: Option<usize>,
}

impl Request {
    fn attention(&self, page_size: usize) -> Result<Attention<View<'static>>> {
        let mut attention = Attention::new();
        if self.causal {
            attention = attention.causal();
        }
        if self.v.is_none() {
            attention = attention.values_in_keys();
        }
        if let Some((tables, lens)) = &self.pages {
            attention = attention.paged(&PageTables::new(page_size, tables, lens)?);
        }
        if let Some(bounds) = &self.query_bounds {
            attention = attention.ragged_queries(bounds);
        }
        if let Some(active) = &self.active_heads {
            attention = attention.active_heads(active);
        }
        Ok(attention)
    }

    fn hints(&self) -> Hints {
        let mut hints = self.family.iter().fold(Hints::new(), Hints::with_family);
        if let Some((rows, keys)) = self.tile {
            hints = hints.with_tile(rows, keys);
        }
        if let Some([sequences, queries, keys]) = self.capacity {
            hints = hints.with_capacity(Capacity::new(sequences, queries, keys));
        }
        if self.shared_prefixes {
            hints = hints.with_shared_prefixes();
        }
        if self.invariant { hints.with_batch_invariance() } else { hints }
    }
}

struct Wrapped(CudaMemory, Layout);

impl Wrapped {
    fn view(&self) -> attn_api::Result<View<'_>> {
        View::new(&self.0, self.1)
    }
}

struct Operands {
    attention: Attention<View<'static>>,
    q: Wrapped,
    k: Wrapped,
    v: Option<Wrapped>,
    out: Wrapped,
    scales: Vec<Wrapped>,
}

impl Operands {
    fn views(&mut self) -> attn_api::Result<(Attention<View<'_>>, Tensors<'_>)> {
        let (k, Wrapped(out, layout)) = (self.k.view()?, &mut self.out);
        let v = self.v.as_ref().map_or_else(|| k.narrow(3, 0, layout.shape()[3]), Wrapped::view)?;
        let attention = match &self.scales[..] {
            [k, v] => self.attention.clone().kv_scales(k.view()?, v.view()?),
            _ => self.attention.clone(),
        };
        Ok((attention, Tensors::new(self.q.view()?, k, v, ViewMut::new(out, *layout)?)))
    }

    fn run(&mut self, plan: &mut Plan) -> attn_api::Result<()> {
        self.views().and_then(|(attention, tensors)| plan.run(&attention, tensors))
    }
}

/// A planned request.
pub struct Step {
    operands: Operands,
    plan: Plan,
    graph: Option<CudaGraph>,
}

/// # Safety
///
/// As for [`serving_plan`].
unsafe fn plan(request: &CStr) -> Result<Step> {
    let request: Request = serde_json::from_slice(request.to_bytes())?;
    // SAFETY: null is the default stream, which always exists and is the one PyTorch works on.
    let cuda = Arc::new(unsafe { CudaBackend::from_raw_stream(0, ptr::null_mut()) }?);
    let wrap = |tensor: &TorchTensor| -> Result<_> {
        let layout = tensor.layout()?;
        // SAFETY: the caller keeps its tensors alive and apart, on the same stream.
        Ok(Wrapped(unsafe { cuda.wrap(tensor.pointer, layout.byte_len()) }, layout))
    };
    let mut operands = Operands {
        attention: request.attention(request.k.shape[2])?,
        q: wrap(&request.q)?,
        k: wrap(&request.k)?,
        v: request.v.as_ref().map(wrap).transpose()?,
        out: wrap(&request.out)?,
        scales: request.scales.iter().flatten().map(wrap).collect::<Result<_>>()?,
    };
    let backend: Arc<dyn AttentionBackend> = cuda.clone();
    let (attention, tensors) = operands.views()?;
    let mut plan = attention.plan_with(&backend, tensors, &request.hints())?;
    let capture = |calls| cuda.capture(|| (0..calls).try_for_each(|_| operands.run(&mut plan)));
    let graph = request.graph_calls.map(capture).transpose()?;
    Ok(Step { operands, plan, graph })
}

/// Plans a JSON request. The message then gives the kernel chosen, or with `None` the error.
///
/// # Safety
///
/// `request` is a C string. Its tensors are on device 0, do not overlap, and outlive the step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn serving_plan(request: *const c_char) -> Option<Box<Step>> {
    // SAFETY: the caller's promises are the ones needed.
    let step = unsafe { plan(CStr::from_ptr(request)) };
    step.inspect(|step| say(step.plan.choice())).map(Box::new).map_err(say).ok()
}

/// Enqueues one run. With `false`, the message gives the error.
#[unsafe(no_mangle)]
pub extern "C" fn serving_run(step: &mut Step) -> bool {
    let enqueued = match &mut step.graph {
        Some(graph) => graph.replay(),
        None => step.operands.run(&mut step.plan),
    };
    enqueued.map_err(say).is_ok()
}

/// Frees a step.
#[unsafe(no_mangle)]
pub extern "C" fn serving_free(_step: Option<Box<Step>>) {}
