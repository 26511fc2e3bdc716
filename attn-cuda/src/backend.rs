use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use attn_api::backend::{BackwardProblem, Prepared, Problem};
use attn_api::{AttentionBackend, Feature, Features, Hints, Memory, Result, View};
use cudarc::driver::CudaStream;

use crate::device::Device;
use crate::errors::DriverResult;
use crate::select::{self, Family, Pass};
use crate::{CudaMemory, NAME, launch, timing};

/// Attention on one NVIDIA GPU, in the order of one stream.
///
/// It takes only memory that it allocated or [wrapped](Self::wrap) itself.
pub struct CudaBackend {
    device: Arc<Device>,
    stream: Arc<CudaStream>,
}

impl CudaBackend {
    /// Opens a device, with a new stream.
    pub fn new(ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let stream = device.context.new_stream().while_doing("creating a stream")?;
        Ok(Self { device, stream })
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
        Ok(Self { device, stream })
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

    /// Waits for all that was enqueued, and reports any failure in it.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().while_doing("waiting for the stream")
    }
}

pub(crate) fn features() -> Features {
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
    ];
    Features::new(inputs.into_iter().chain(options), 512)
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
        let selection = select::select(Pass::Forward(problem), hints, self.device.target)?;
        launch::forward::prepare(&self.device, &self.stream, problem, hints, &selection)
    }

    fn plan_backward(&self, problem: &BackwardProblem, hints: &Hints) -> Result<Prepared> {
        let selections = select::select_backward(problem, hints, self.device.target)?;
        launch::backward::prepare(&self.device, &self.stream, problem, hints, &selections)
    }

    fn families(&self) -> Vec<&'static str> {
        let here = Family::ALL
            .into_iter()
            .filter(|family| family.runs_on(self.device.target.architecture));
        here.map(Family::name).collect()
    }

    fn reaches(&self, tensor: &View<'_>) -> bool {
        CudaMemory::address_of(tensor, &self.stream).is_some()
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
