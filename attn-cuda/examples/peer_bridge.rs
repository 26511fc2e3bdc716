//! A C library through which `benches/peers/gpu.py` runs this backend on PyTorch's own tensors, so
//! that it and its peers are timed in turn, in one process, on the same data.

#[path = "peer_bridge/serving.rs"]
mod serving;

use std::cell::RefCell;
use std::error::Error;
use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::Arc;

use attn_api::{
    Attention, AttentionBackend, DType, Gradients, Hints, Layout, Plan, Tensors, View, ViewMut,
};
use attn_cuda::{CudaBackend, CudaMemory};
use attn_sparse::masks::{self, BlockList, Documents};
use serde::Deserialize;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    /// Q, K, V and the output.
    tensors: [TorchTensor; 4],
    lse: Option<TorchTensor>,
    /// d_out, dQ, dK and dV, which make this a backward pass.
    gradients: Option<[TorchTensor; 4]>,
    #[serde(default)]
    deterministic: bool,
    keep: Option<TorchTensor>,
    #[serde(default)]
    causal: bool,
    #[serde(default)]
    causal_expression: bool,
    window_left: Option<i64>,
    softcap: Option<f32>,
    bounds: Option<Vec<usize>>,
    documents: Option<Vec<usize>>,
    /// The blocks of 128 keys that each block of 128 queries sees.
    blocks: Option<Vec<Vec<usize>>>,
    family: Option<String>,
    tile: Option<(usize, usize)>,
}

#[derive(Deserialize)]
struct TorchTensor {
    pointer: u64,
    dtype: String,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl TorchTensor {
    fn layout(&self) -> Result<Layout> {
        let dtype = match self.dtype.as_str() {
            "torch.float32" => DType::F32,
            "torch.float16" => DType::F16,
            "torch.bfloat16" => DType::BF16,
            "torch.float8_e4m3fn" => DType::F8E4M3,
            "torch.int8" => DType::I8,
            "torch.bool" => DType::Bool,
            other => return Err(format!("no support for {other}").into()),
        };
        Ok(Layout::strided(dtype, &self.shape, &self.strides, 0)?)
    }
}

impl Request {
    fn attention(&self) -> Attention<View<'static>> {
        let mut attention = Attention::new();
        if self.causal {
            attention = attention.causal();
        }
        if self.causal_expression {
            attention = attention.mask(masks::from_expr(|at| at.q().ge(at.kv())));
        }
        if let Some(left) = self.window_left {
            attention = attention.window_left(left);
        }
        if let Some(cap) = self.softcap {
            attention = attention.softcap(cap);
        }
        if let Some(bounds) = &self.bounds {
            attention = attention.ragged_queries(bounds).ragged_keys(bounds);
        }
        if let Some(lengths) = &self.documents {
            attention = attention.mask(Documents::from_lengths(lengths));
        }
        if let Some(rows) = &self.blocks {
            attention = attention.mask(BlockList::new([128 * rows.len(); 2], [128; 2], rows));
        }
        attention
    }

    fn hints(&self) -> Hints {
        let hints = self.family.iter().fold(Hints::new(), Hints::with_family);
        let hints = if self.deterministic { hints.with_determinism() } else { hints };
        self.tile.into_iter().fold(hints, |hints, (rows, keys)| hints.with_tile(rows, keys))
    }
}

type Wrapped = (CudaMemory, Layout);

/// A request's options and tensors.
struct Operands {
    attention: Attention<View<'static>>,
    main: [Wrapped; 4],
    lse: Option<Wrapped>,
    gradients: Option<Vec<Wrapped>>,
    keep: Option<Wrapped>,
}

enum Pass<'a> {
    Forward(Box<Tensors<'a>>),
    Backward(Box<Gradients<'a>>),
}

fn view((memory, layout): &Wrapped) -> attn_api::Result<View<'_>> {
    View::new(memory, *layout)
}

fn view_mut((memory, layout): &mut Wrapped) -> attn_api::Result<ViewMut<'_>> {
    ViewMut::new(memory, *layout)
}

impl Operands {
    fn views(&mut self) -> Result<(Attention<View<'_>>, Pass<'_>)> {
        let [q, k, v, out] = &mut self.main;
        let [q, k, v] = [view(q)?, view(k)?, view(v)?];
        let keep = self.keep.as_ref().map(view).transpose()?;
        let attention = keep.into_iter().fold(self.attention.clone(), Attention::mask_tensor);
        let Some([d_out, dq, dk, dv]) = self.gradients.as_deref_mut() else {
            let lse = self.lse.as_mut().map(view_mut).transpose()?;
            let tensors = lse.into_iter().fold(Tensors::new(q, k, v, view_mut(out)?), Tensors::lse);
            return Ok((attention, Pass::Forward(tensors.into())));
        };
        let lse = view(self.lse.as_ref().ok_or("a backward pass needs the LSE")?)?;
        let outputs = [view_mut(dq)?, view_mut(dk)?, view_mut(dv)?];
        let gradients = Gradients::new([q, k, v], view(out)?, lse, view(d_out)?, outputs);
        Ok((attention, Pass::Backward(gradients.into())))
    }
}

/// A planned request.
pub struct Job {
    operands: Operands,
    plan: Plan,
}

/// # Safety
///
/// As for [`attn_plan`].
unsafe fn plan(request: &CStr) -> Result<Job> {
    let request: Request = serde_json::from_slice(request.to_bytes())?;
    // SAFETY: null is the default stream, which always exists and is the one PyTorch works on.
    let backend = unsafe { CudaBackend::from_raw_stream(0, ptr::null_mut()) }?;
    let wrap = |tensor: &TorchTensor| -> Result<_> {
        let layout = tensor.layout()?;
        // SAFETY: the caller keeps its tensors alive and apart, on the same stream.
        Ok((unsafe { backend.wrap(tensor.pointer, layout.byte_len()) }, layout))
    };
    let [q, k, v, out] = request.tensors.each_ref().map(wrap);
    let gradients = request.gradients.as_ref().map(|all| all.iter().map(wrap).collect());
    let mut operands = Operands {
        attention: request.attention(),
        main: [q?, k?, v?, out?],
        lse: request.lse.as_ref().map(wrap).transpose()?,
        gradients: gradients.transpose()?,
        keep: request.keep.as_ref().map(wrap).transpose()?,
    };
    let (backend, hints): (Arc<dyn AttentionBackend>, _) = (Arc::new(backend), request.hints());
    let plan = match operands.views()? {
        (options, Pass::Forward(tensors)) => options.plan_with(&backend, *tensors, &hints)?,
        (options, Pass::Backward(tensors)) => {
            options.plan_backward_with(&backend, *tensors, &hints)?
        }
    };
    Ok(Job { operands, plan })
}

fn say(message: impl ToString) {
    MESSAGE.set(CString::new(message.to_string()).unwrap_or_default());
}

/// Plans a JSON request. The message then gives the kernel chosen, or with `None` the error.
///
/// # Safety
///
/// `request` is a C string. Its tensors are on device 0, do not overlap, and outlive the job.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn attn_plan(request: *const c_char) -> Option<Box<Job>> {
    // SAFETY: the caller's promises are the ones needed.
    let job = unsafe { plan(CStr::from_ptr(request)) };
    job.inspect(|job| say(job.plan.choice())).map(Box::new).map_err(say).ok()
}

/// Enqueues one run. With `false`, the message gives the error.
#[unsafe(no_mangle)]
pub extern "C" fn attn_run(job: &mut Job) -> bool {
    let ran = job.operands.views().and_then(|views| match views {
        (options, Pass::Forward(tensors)) => Ok(job.plan.run(&options, *tensors)?),
        (options, Pass::Backward(tensors)) => Ok(job.plan.run_backward(&options, *tensors)?),
    });
    ran.map_err(say).is_ok()
}

/// Frees a job.
#[unsafe(no_mangle)]
pub extern "C" fn attn_free(_job: Option<Box<Job>>) {}

/// This thread's last message, which is valid until its next call.
#[unsafe(no_mangle)]
pub extern "C" fn attn_message() -> *const c_char {
    MESSAGE.with_borrow(|message| message.as_ptr())
}
