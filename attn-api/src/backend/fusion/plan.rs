use std::fmt;
use std::sync::Arc;

use super::job::Promise;
use super::{Job, Kind, MAX_TENSORS};
use crate::{AttentionBackend, Error, Result, View, ViewMut};

/// Kernels for fused jobs, which a backend hands out from [`AttentionBackend::fusion`]. Memory,
/// timing and the order of work are that backend's.
pub trait FusionBackend: Send + Sync {
    /// Finds or compiles the kernel for the job's [`Signature`](super::Signature), and works out
    /// its launch. Scratch memory is allocated here.
    ///
    /// Every elementwise and row job within [`max_tensors`](Self::max_tensors) must be taken. A
    /// product may be refused as [`Error::Unsupported`] for its epilogue, or if a factor or the
    /// result has no stride of 1 along either axis of its matrix.
    fn plan(&self, job: &Job) -> Result<PreparedJob>;

    /// Whether this product's epilogue runs inside the product. If not, an engine gives it a job of
    /// its own. It compiles nothing.
    fn fuses_epilogue(&self, _job: &Job) -> bool {
        true
    }

    /// The most inputs and outputs that one job may have together: at least 4.
    fn max_tensors(&self) -> usize {
        MAX_TENSORS
    }
}

/// What runs one planned job. Closures implement it.
pub trait FusedKernel: Send + 'static {
    /// Runs or enqueues the job, with no compilation, device allocation or wait. It makes every
    /// write and touches no other element. Equal calls give equal bits.
    fn run(&mut self, call: FusedCall<'_, '_>) -> Result<()>;
}

impl<F: FnMut(FusedCall<'_, '_>) -> Result<()> + Send + 'static> FusedKernel for F {
    fn run(&mut self, call: FusedCall<'_, '_>) -> Result<()> {
        self(call)
    }
}

/// One checked run. Its tensors have the planned types, shapes, strides and alignments, and the
/// backend [reaches](AttentionBackend::reaches) them. Their offsets may differ from run to run.
#[derive(Debug)]
pub struct FusedCall<'a, 'v> {
    job: &'a Job,
    inputs: &'a [View<'a>],
    outputs: &'a mut [ViewMut<'v>],
}

impl<'a> FusedCall<'a, '_> {
    /// The job that was planned.
    pub fn job(&self) -> &'a Job {
        self.job
    }

    /// The inputs.
    pub fn inputs(&self) -> &'a [View<'a>] {
        self.inputs
    }

    /// The outputs.
    pub fn outputs(&mut self) -> impl Iterator<Item = ViewMut<'_>> {
        self.outputs.iter_mut().map(ViewMut::reborrow)
    }
}

/// A kernel, sealed with the job that it was made for so that it meets no other.
pub struct PreparedJob {
    job: Job,
    source: Arc<str>,
    kernel: Box<dyn FusedKernel>,
}

impl PreparedJob {
    /// `source` is what was generated, or a line that names a library's routine. Jobs that share a
    /// kernel have the same source.
    pub fn new(job: &Job, source: Arc<str>, kernel: impl FusedKernel) -> Self {
        Self { job: job.clone(), source, kernel: Box::new(kernel) }
    }
}

/// A job with its kernel, for any number of runs.
pub struct FusedPlan {
    backend: Arc<dyn AttentionBackend>,
    prepared: PreparedJob,
}

impl FusedPlan {
    /// Plans the job on a backend that offers fusion.
    pub fn new(backend: &Arc<dyn AttentionBackend>, job: &Job) -> Result<Self> {
        let unsupported = |what| Error::Unsupported { backend: backend.name().into(), what };
        let fusion = backend.fusion().ok_or_else(|| unsupported("fusion".into()))?;
        let (tensors, limit) = (job.inputs.len() + job.outputs.len(), fusion.max_tensors());
        if tensors > limit {
            return Err(unsupported(format!("{tensors} tensors in a fused job, only {limit}")));
        }
        let prepared = if job.is_empty() {
            PreparedJob::new(job, "".into(), |_: FusedCall<'_, '_>| Ok(()))
        } else if job.kind == Kind::Product && !fusion.fuses_epilogue(job) {
            return Err(unsupported("this epilogue of a matrix product".into()));
        } else {
            fusion.plan(job)?
        };
        Ok(Self { backend: backend.clone(), prepared })
    }

    /// The job.
    pub fn job(&self) -> &Job {
        &self.prepared.job
    }

    /// The kernel's source. It is empty for a job with no points.
    pub fn source(&self) -> &Arc<str> {
        &self.prepared.source
    }

    /// Runs the job, or on a GPU enqueues it.
    pub fn run(&mut self, inputs: &[View<'_>], outputs: &mut [ViewMut<'_>]) -> Result<()> {
        let job = &self.prepared.job;
        self.check("input", &job.inputs, inputs.iter().copied())?;
        self.check("output", &job.outputs, outputs.iter().map(ViewMut::as_view))?;
        self.prepared.kernel.run(FusedCall { job, inputs, outputs })
    }

    fn check<'a>(
        &self,
        role: &'static str,
        promises: &[Promise],
        views: impl ExactSizeIterator<Item = View<'a>>,
    ) -> Result<()> {
        if views.len() != promises.len() {
            return Err(Error::PlanMismatch { what: format!("the number of {role}s") });
        }
        for (index, (view, promise)) in views.zip(promises).enumerate() {
            let (layout, planned) = (view.layout(), promise.layout);
            if (layout.dtype(), layout.shape(), layout.strides())
                != (planned.dtype(), planned.shape(), planned.strides())
                || view.alignment() < promise.alignment
            {
                let what = format!("the layout or alignment of {role} {index}");
                return Err(Error::PlanMismatch { what });
            }
            if view.is_placeholder() {
                return Err(Error::tensor(
                    role,
                    "a placeholder can be planned for, but not run on",
                ));
            }
            if !self.backend.reaches(&view) {
                return Err(Error::WrongDevice {
                    tensor: role,
                    backend: self.backend.name().into(),
                });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for FusedPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let job = self.job();
        write!(f, "FusedPlan({}: {:?} {:?})", self.backend.name(), job.kind, job.shape)
    }
}
