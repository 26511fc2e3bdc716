use std::time::{Duration, Instant};

use super::{
    AppendProblem, BackwardCall, BackwardProblem, Call, CopyProblem, Feature, Features,
    MergeProblem, PreparedOperation, Problem,
};
use crate::memory::HostMemory;
use crate::{Choice, Error, Hints, Memory, Result, View};

/// A device and the kernels that run attention on it.
///
/// The provided methods describe a backend that works in host memory and finishes each run before
/// it returns.
pub trait AttentionBackend: Send + Sync {
    /// A short name, such as `cpu`.
    fn name(&self) -> &str;

    /// The device, in words for a person.
    fn device(&self) -> String;

    /// Whether the device is only a program that imitates one, such as a software GPU driver.
    /// Automatic choice then takes this backend last, whatever its priority.
    fn is_emulated(&self) -> bool {
        false
    }

    /// What the backend supports. [`plan`](Self::plan) sees no problem that needs more.
    fn features(&self) -> Features;

    /// Picks and compiles a kernel, and schedules its work.
    ///
    /// A backend may leave hints unread: a [`Choice`] that goes against them is refused for it.
    ///
    /// Safe code can call this method directly, as a backend that wraps another does, and so skip
    /// the checks of [`features`](Self::features) and [`reaches`](Self::reaches). Unsafe code may
    /// rely on what [`Problem`] and [`Call`] say of shapes and bounds, but checks those two itself.
    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared>;

    /// [`plan`](Self::plan) for the backward pass, giving [`Prepared::backward`]. Only a backend
    /// that lists [`Feature::Backward`] needs it.
    fn plan_backward(&self, _problem: &BackwardProblem, _hints: &Hints) -> Result<Prepared> {
        Err(Error::lacking(self.name(), Feature::Backward))
    }

    /// Prepares to write new rows into pools. Only a backend that lists [`Feature::Append`] needs
    /// it.
    fn plan_append(&self, _problem: &AppendProblem) -> Result<PreparedOperation<AppendProblem>> {
        Err(Error::lacking(self.name(), Feature::Append))
    }

    /// Prepares to copy pages inside a pool. Only a backend that lists [`Feature::CopyPages`] needs
    /// it.
    fn plan_copy(&self, _problem: &CopyProblem) -> Result<PreparedOperation<CopyProblem>> {
        Err(Error::lacking(self.name(), Feature::CopyPages))
    }

    /// Prepares to merge two partial results. Only a backend that lists [`Feature::Merge`] needs it.
    fn plan_merge(&self, _problem: &MergeProblem) -> Result<PreparedOperation<MergeProblem>> {
        Err(Error::lacking(self.name(), Feature::Merge))
    }

    /// The backend's kernels for [fused jobs](crate::backend::fusion), if it has any.
    #[doc(hidden)]
    fn fusion(&self) -> Option<&dyn crate::backend::fusion::FusionBackend> {
        None
    }

    /// Runs or enqueues the steps of a [selection](super::selection), and may compile their kernels
    /// the first time. Only a backend that lists [`Feature::BlockSelection`] needs it.
    #[doc(hidden)]
    fn select_blocks(&self, _call: super::selection::SelectionCall<'_>) -> Result<()> {
        Err(Error::lacking(self.name(), Feature::BlockSelection))
    }

    /// The kernel families that [`Hints::with_family`] can force on this device.
    fn families(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Whether the backend's kernels can reach this tensor's memory.
    fn reaches(&self, tensor: &View<'_>) -> bool {
        tensor.host_ptr().is_some()
    }

    /// Allocates zeroed memory on the device, aligned to at least 16 bytes.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::zeroed(bytes)?))
    }

    /// Copies bytes into new memory on the device, aligned to at least 16 bytes.
    fn upload(&self, bytes: &[u8]) -> Result<Box<dyn Memory>> {
        let mut memory = HostMemory::zeroed(bytes.len())?;
        memory.bytes_mut().copy_from_slice(bytes);
        Ok(Box::new(memory))
    }

    /// Calls `work` `repeats` times, and gives the time that the device spent on each. A GPU
    /// flushes its cache before each one.
    fn time(&self, repeats: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        let timed = |_| {
            let start = Instant::now();
            work().map(|()| start.elapsed())
        };
        (0..repeats).map(timed).collect()
    }
}

impl std::fmt::Debug for dyn AttentionBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.name(), self.device())
    }
}

/// The part of a plan that a backend supplies. Closures implement it.
pub trait Kernel: Send + 'static {
    /// Runs or enqueues the call, with no compilation, device allocation or wait.
    ///
    /// It writes every element of the outputs and nothing else outside the workspace. The call's
    /// problem equals the planned one, except for its scale, the parameters of its score change
    /// and dropout, and alignments that are greater. Equal calls give equal bits.
    fn run(&mut self, call: Call<'_>) -> Result<()>;

    /// Makes `problem` the planned one. It differs only in its sequences and page tables, and lies
    /// within the [capacity](Hints::capacity) that the caller planned with. A backend that wraps
    /// another may have changed the hints, so unsafe code checks that the work fits its buffers.
    ///
    /// After an error the kernel must be as it was.
    fn update(&mut self, _problem: &Problem) -> Result<Update> {
        Ok(Update::PlanAgain)
    }
}

/// What a kernel did when it was asked to take new lengths, pages or slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// It took them, in the order of its stream. Every device address, launch dimension and kernel
    /// argument is as before, so a captured graph stays valid.
    Done,
    /// It changed nothing, and a new kernel is to replace it. This suits a backend with no graphs.
    PlanAgain,
}

impl<F: FnMut(Call<'_>) -> Result<()> + Send + 'static> Kernel for F {
    fn run(&mut self, call: Call<'_>) -> Result<()> {
        self(call)
    }
}

/// A [`Kernel`] for the backward pass. Closures implement it.
pub trait BackwardKernel: Send + 'static {
    /// As [`Kernel::run`], but equal calls need give equal bits only if the plan's [`Choice`] says
    /// that they do.
    fn run(&mut self, call: BackwardCall<'_>) -> Result<()>;
}

impl<F: FnMut(BackwardCall<'_>) -> Result<()> + Send + 'static> BackwardKernel for F {
    fn run(&mut self, call: BackwardCall<'_>) -> Result<()> {
        self(call)
    }
}

pub(crate) enum AnyKernel {
    Forward(Box<dyn Kernel>),
    Backward(Box<dyn BackwardKernel>),
}

impl AnyKernel {
    pub(crate) fn update(&mut self, problem: &Problem) -> Result<Update> {
        match self {
            Self::Forward(kernel) => kernel.update(problem),
            Self::Backward(_) => Ok(Update::PlanAgain),
        }
    }

    pub(crate) fn run(&mut self, call: Call<'_>) -> Result<()> {
        let other_pass = || Error::PlanMismatch { what: "its direction".into() };
        match self {
            Self::Forward(_) if call.backward.is_some() => Err(other_pass()),
            Self::Forward(kernel) => kernel.run(call),
            Self::Backward(kernel) => kernel.run(BackwardCall::of(call).ok_or_else(other_pass)?),
        }
    }
}

/// A kernel, sealed with the problem that it was made for so that it meets no other.
pub struct Prepared {
    pub(crate) problem: Problem,
    pub(crate) choice: Choice,
    pub(crate) kernel: AnyKernel,
    pub(crate) workspace_bytes: usize,
}

impl Prepared {
    /// A kernel that needs no workspace.
    pub fn new(problem: &Problem, choice: Choice, kernel: impl Kernel) -> Self {
        let (choice, kernel) = (choice.with_determinism(), AnyKernel::Forward(Box::new(kernel)));
        Self { problem: problem.clone(), choice, kernel, workspace_bytes: 0 }
    }

    /// A backward kernel that needs no workspace.
    pub fn backward(
        problem: &BackwardProblem,
        choice: Choice,
        kernel: impl BackwardKernel,
    ) -> Self {
        let kernel = AnyKernel::Backward(Box::new(kernel));
        Self { problem: Problem::clone(problem), choice, kernel, workspace_bytes: 0 }
    }

    /// Asks for [`Call::workspace`] to hold at least this many bytes.
    pub fn with_workspace(mut self, bytes: usize) -> Self {
        // Never lowered: a backend that wraps another could starve the inner kernel.
        self.workspace_bytes = self.workspace_bytes.max(bytes);
        self
    }
}
