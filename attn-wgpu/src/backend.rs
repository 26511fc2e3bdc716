use std::sync::Arc;

use attn_api::backend::fusion::FusionBackend;
use attn_api::backend::{
    AppendProblem, BackwardProblem, CopyProblem, MergeProblem, Prepared, PreparedOperation, Problem,
};
use attn_api::{AttentionBackend, Error, Feature, Features, Hints, Memory, Result, View};

use crate::capabilities::{self, Capabilities};
use crate::context::Context;
use crate::memory::DeviceMemory;
use crate::{NAME, commands, operations, plan, shape, unavailable};

const MAX_HEAD_SIZE: usize = 576;

/// Attention on one wgpu device. Clones share the device, its memory and its compiled kernels.
#[derive(Clone)]
pub struct WgpuBackend {
    pub(crate) context: Arc<Context>,
    pub(crate) submit_flops: u64,
}

impl WgpuBackend {
    /// [`request`](Self::request), blocking.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn new() -> Result<Self> {
        // wgpu panics at a driver that withholds a feature which it has listed.
        std::panic::catch_unwind(|| pollster::block_on(Self::request()))
            .unwrap_or_else(|_| Err(unavailable("the driver failed while the device was opened")))
    }

    /// Opens the fastest adapter, which may be a software one. wgpu's `WGPU_BACKEND` and
    /// `WGPU_POWER_PREF` variables steer the choice.
    pub async fn request() -> Result<Self> {
        let adapter = fastest_adapter().await?;
        let descriptor = Self::device_descriptor(&adapter);
        let (device, queue) = adapter.request_device(&descriptor).await.map_err(unavailable)?;
        let backend = Self::from_device(&adapter, device, queue).await?;
        backend.context.watch_for_loss();
        Ok(backend)
    }

    /// The features and limits that let the fastest kernels run on this adapter. Start from it
    /// when you make your own device. None of them is required.
    pub fn device_descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
        wgpu::DeviceDescriptor {
            label: Some("attn-kit"),
            required_features: adapter.features() & capabilities::WANTED,
            required_limits: adapter.limits(),
            // SAFETY: the one experimental feature is cooperative matrices. The kernels use only
            // the sizes and types that the adapter lists, inside their own workgroup memory.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        }
    }

    /// Works on your device, which `adapter` made, with whatever features and limits it has. Its
    /// callbacks for errors and loss stay yours.
    ///
    /// This runs one short kernel, and refuses a driver that gets it wrong. Outside a browser, it
    /// also refuses a device of another adapter.
    pub async fn from_device(
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
    ) -> Result<Self> {
        let capabilities = Capabilities::of(adapter, &device).await?;
        let context = Arc::new(Context::new(device, queue, capabilities));
        capabilities::check_long_loops(&context).await?;
        Ok(Self { submit_flops: context.capabilities.submit_flops(), context })
    }

    /// Cuts jobs into submits of about this many floating-point operations, so that none outlasts
    /// a desktop's watchdog. The default follows the kind of adapter.
    #[must_use]
    pub fn with_submit_budget(self, flops: u64) -> Self {
        Self { submit_flops: flops, ..self }
    }

    /// The device, for making buffers and encoders.
    pub fn wgpu_device(&self) -> &wgpu::Device {
        &self.context.device
    }

    /// The queue that runs are submitted to.
    pub fn wgpu_queue(&self) -> &wgpu::Queue {
        &self.context.queue
    }

    /// Lends a buffer of this device to [`View::new`] and [`ViewMut::new`](attn_api::ViewMut::new),
    /// with no copy. It needs the usages `STORAGE` and `COPY_SRC`, and a size in whole words. A
    /// run that reads and writes the same buffer is refused.
    pub fn wrap(&self, buffer: wgpu::Buffer) -> Result<Box<dyn Memory>> {
        let (usage, size) = (buffer.usage(), buffer.size());
        let invalid = |reason| Error::InvalidTensor { tensor: "buffer", reason };
        if !usage.contains(wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC) {
            return Err(invalid(format!("it needs STORAGE and COPY_SRC, but has {usage:?}")));
        }
        match usize::try_from(size) {
            Ok(bytes) if bytes % 4 == 0 => {
                Ok(Box::new(DeviceMemory::new(&self.context, buffer, bytes)))
            }
            _ => Err(invalid(format!("its {size} bytes are not an addressable number of words"))),
        }
    }

    /// The buffer that holds a tensor of this backend, for use in your own passes. The layout's
    /// offset counts from its start.
    pub fn buffer<'a>(&self, tensor: &View<'a>) -> Option<&'a wgpu::Buffer> {
        self.context.buffer_of(tensor)
    }

    /// Calls `work`, and records the runs that it makes on this backend and this thread into
    /// `encoder` instead of submitting them. If `work` fails, nothing is recorded.
    ///
    /// The results exist once you have submitted the encoder, and the submit's length is yours to
    /// mind. Uploads and reads are not recorded: they happen at once.
    pub fn record<T>(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (value, commands) = self.context.capture(work)?;
        self.context.checked(|| commands::encode(&commands, encoder, None))?;
        Ok(value)
    }
}

/// What every device supports.
pub fn features() -> Features {
    use Feature::*;
    let types = [F32, F16, BF16, F8E4M3];
    let batches = [GroupedHeads, SequenceLengths, Ragged];
    let options = [Band, MaskExpression, ScoreExpression, Sinks, Lse, BlockSelection];
    let training = [Dropout, Backward];
    let serving = [Paged, QuantisedKeys, InactiveHeads, Append, CopyPages, Merge];
    Features::new([&types[..], &batches, &options, &training, &serving].concat(), MAX_HEAD_SIZE)
}

pub(crate) async fn fastest_adapter() -> Result<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // The default for a debug build slows the driver's compiler and the kernels.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let power_preference =
        wgpu::PowerPreference::from_env().unwrap_or(wgpu::PowerPreference::HighPerformance);
    let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    instance.request_adapter(&options).await.map_err(|error| {
        unavailable(format!(
            "there is no adapter; it needs a Vulkan, Metal or Direct3D 12 driver, or a browser \
                 with WebGPU ({error})"
        ))
    })
}

impl std::fmt::Debug for WgpuBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "WgpuBackend({})", self.device())
    }
}

impl AttentionBackend for WgpuBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn device(&self) -> String {
        self.context.capabilities.description.clone()
    }

    fn is_emulated(&self) -> bool {
        self.context.capabilities.is_software()
    }

    fn features(&self) -> Features {
        features()
    }

    fn families(&self) -> Vec<&'static str> {
        shape::families(&self.context.capabilities)
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared> {
        self.features().check(NAME, problem)?;
        plan::forward(self, problem, hints)
    }

    fn plan_backward(&self, problem: &BackwardProblem, hints: &Hints) -> Result<Prepared> {
        self.features().check(NAME, problem)?;
        plan::backward(self, problem, hints)
    }

    fn plan_append(&self, problem: &AppendProblem) -> Result<PreparedOperation<AppendProblem>> {
        operations::append(self, problem)
    }

    fn plan_copy(&self, problem: &CopyProblem) -> Result<PreparedOperation<CopyProblem>> {
        operations::copy_pages(self, problem)
    }

    fn plan_merge(&self, problem: &MergeProblem) -> Result<PreparedOperation<MergeProblem>> {
        operations::merge(self, problem)
    }

    fn fusion(&self) -> Option<&dyn FusionBackend> {
        Some(self)
    }

    fn select_blocks(&self, call: attn_api::backend::selection::SelectionCall<'_>) -> Result<()> {
        crate::approximate::select_blocks(&self.context, call)
    }

    fn reaches(&self, tensor: &View<'_>) -> bool {
        self.buffer(tensor).is_some()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let buffer = self.context.storage(bytes as u64, &[])?;
        Ok(Box::new(DeviceMemory::new(&self.context, buffer, bytes)))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Box<dyn Memory>> {
        let buffer = self.context.storage(bytes.len() as u64, bytes)?;
        Ok(Box::new(DeviceMemory::new(&self.context, buffer, bytes.len())))
    }

    #[cfg(not(target_arch = "wasm32"))]
    fn time(
        &self,
        repeats: usize,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<std::time::Duration>> {
        crate::timing::time(&self.context, repeats, work)
    }

    #[cfg(target_arch = "wasm32")]
    fn time(
        &self,
        _: usize,
        _: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<std::time::Duration>> {
        Err(crate::unsupported(
            "timing in a browser, which cannot wait; time an awaited read instead",
        ))
    }
}
