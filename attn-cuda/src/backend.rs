use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use attn_api::backend::fusion::FusionBackend;
use attn_api::backend::{
    AppendProblem, BackwardProblem, CopyProblem, MergeProblem, Prepared, PreparedOperation, Problem,
};
use attn_api::{
    AttentionBackend, Error, Feature, Features, Hints, Layout, Memory, Result, View, ViewMut,
};
use cudarc::driver::CudaStream;

use crate::device::Device;
use crate::errors::DriverResult;
use crate::fusion::LazyBlas;
use crate::select::{self, Family};
use crate::{CudaGraph, CudaMemory, NAME, launch, timing};

/// Attention on one NVIDIA GPU, in the order of one stream.
///
/// It takes only memory that it allocated or [wrapped](Self::wrap) itself.
pub struct CudaBackend {
    pub(crate) device: Arc<Device>,
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) blas: LazyBlas,
}

impl CudaBackend {
    /// Opens a device, with a new stream.
    pub fn new(ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let stream = device.context.new_stream().while_doing("creating a stream")?;
        Ok(Self { device, stream, blas: LazyBlas::default() })
    }

    /// Opens a device, to work on the caller's `CUstream`. This is cheap after the first time.
    ///
    /// # Safety
    ///
    /// The stream must belong to the device's primary context, and outlive the backend, its plans
    /// and its memory. With the per-thread stream's handle, all three must stay on one thread.
    pub unsafe fn from_raw_stream(ordinal: usize, stream: *mut c_void) -> Result<Self> {
        let device = Device::open(ordinal)?;
        // SAFETY: the caller promises a live stream of this context.
        let stream = unsafe { device.context.wrap_borrowed_stream(stream.cast()) };
        Ok(Self { device, stream, blas: LazyBlas::default() })
    }

    /// Presents the caller's device memory to [`View::new`], with no copy. It is never freed here.
    ///
    /// # Safety
    ///
    /// `bytes` from `pointer` must be memory of this device. It must stay allocated until the runs
    /// that use it have finished, and other accesses to it must be ordered with this backend's
    /// stream. The elements of a run's outputs must overlap none of its other tensors.
    pub unsafe fn wrap(&self, pointer: u64, bytes: usize) -> CudaMemory {
        CudaMemory::borrowed(&self.stream, pointer, bytes)
    }

    /// Enqueues a copy of `bytes` over a tensor with no gaps, such as an input of a [`CudaGraph`].
    pub fn write(&self, target: ViewMut<'_>, bytes: &[u8]) -> Result<()> {
        let (view, layout) = (target.as_view(), target.layout());
        let (memory, offset) = CudaMemory::behind(&view, &self.stream)
            .ok_or_else(|| Error::WrongDevice { tensor: "target", backend: NAME.into() })?;
        let packed = Layout::new(layout.dtype(), layout.shape())?;
        let refuse = |reason| Err(Error::InvalidTensor { tensor: "target", reason });
        if layout.strides() != packed.strides() && !layout.is_empty() {
            return refuse("its elements must lie in order, with no gaps".into());
        }
        if bytes.len() != packed.byte_len() {
            return refuse(format!("it holds {} bytes, not {}", packed.byte_len(), bytes.len()));
        }
        memory.write(offset, bytes)
    }

    /// Records the runs of this backend's plans that `work` makes on this thread, instead of
    /// enqueuing them. Anything else that `work` does, such as planning or reading, happens at once.
    /// The plans must be kept, so the one-call forms such as `Attention::run` do not belong in it.
    ///
    /// The graph keeps each run's tensors and scalars. To change lengths and page tables between
    /// replays, plan [with a capacity](Hints::with_capacity) and [update](attn_api::Plan::update).
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        CudaGraph::capture(&self.stream, work)
    }

    /// Waits for all that was enqueued, and reports any failure in it.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().while_doing("waiting for the stream")
    }
}

/// What every device supports.
pub fn features() -> Features {
    use Feature::*;
    let inputs = [F32, F16, BF16, F8E4M3];
    let options = [
        GroupedHeads,
        SequenceLengths,
        Ragged,
        Band,
        MaskExpression,
        ScoreExpression,
        Sinks,
        Lse,
        Dropout,
        Backward,
        BlockSelection,
        Paged,
        QuantisedKeys,
        InactiveHeads,
        Append,
        CopyPages,
        Merge,
    ];
    Features::new(inputs.into_iter().chain(options), 576)
}

impl AttentionBackend for CudaBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn device(&self) -> String {
        let device = &self.device;
        format!(
            "{}, sm_{}, {} SMs",
            device.name, device.target.architecture, device.multiprocessors
        )
    }

    fn features(&self) -> Features {
        features()
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared> {
        launch::forward::prepare(&self.device, &self.stream, problem, hints)
    }

    fn plan_backward(&self, problem: &BackwardProblem, hints: &Hints) -> Result<Prepared> {
        let selections = select::select_backward(problem, hints, self.device.target)?;
        launch::backward::prepare(&self.device, &self.stream, problem, hints, &selections)
    }

    fn select_blocks(&self, call: attn_api::backend::selection::SelectionCall<'_>) -> Result<()> {
        launch::approximate::select_blocks(&self.device, &self.stream, call)
    }

    fn plan_append(&self, problem: &AppendProblem) -> Result<PreparedOperation<AppendProblem>> {
        launch::cache::prepare_append(&self.device, &self.stream, problem)
    }

    fn plan_copy(&self, problem: &CopyProblem) -> Result<PreparedOperation<CopyProblem>> {
        launch::cache::prepare_copy(&self.device, &self.stream, problem)
    }

    fn plan_merge(&self, problem: &MergeProblem) -> Result<PreparedOperation<MergeProblem>> {
        launch::cache::prepare_merge(&self.device, &self.stream, problem)
    }

    fn families(&self) -> Vec<&'static str> {
        let here = Family::ALL
            .into_iter()
            .filter(|family| family.runs_on(self.device.target.architecture));
        here.map(Family::name).collect()
    }

    fn fusion(&self) -> Option<&dyn FusionBackend> {
        Some(self)
    }

    fn reaches(&self, tensor: &View<'_>) -> bool {
        CudaMemory::behind(tensor, &self.stream).is_some()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(CudaMemory::zeroed(&self.stream, bytes)?))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Box<dyn Memory>> {
        Ok(Box::new(CudaMemory::copied(&self.stream, bytes)?))
    }

    fn time(&self, repeats: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        timing::time(&self.stream, repeats, work)
    }
}

impl fmt::Debug for CudaBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBackend({})", self.device())
    }
}
