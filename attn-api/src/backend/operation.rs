//! What appending, copying and merging share: a kernel sealed with its problem, and the checks of
//! each run.

use std::fmt;
use std::sync::Arc;

use super::{Operand, Update};
use crate::plan::{check_host, check_present, check_reach, mismatch};
use crate::{AttentionBackend, Error, Feature, Result, View, ViewMut};

/// The kernel of an operation beside attention, whose problem is `P`. Closures implement it.
pub trait OperationKernel<P>: Send + 'static {
    /// Runs or enqueues the call, with no compilation, device allocation or wait. The call's
    /// problem is the planned one, and any of its tensors may be empty.
    fn run(&mut self, call: OperationCall<'_, P>) -> Result<()>;

    /// Makes `problem` the planned one. Only an append is updated, to new slots and rotations of
    /// the same sizes. After an error the kernel must be as it was.
    fn update(&mut self, _problem: &P) -> Result<Update> {
        Ok(Update::PlanAgain)
    }
}

impl<P, F: FnMut(OperationCall<'_, P>) -> Result<()> + Send + 'static> OperationKernel<P> for F {
    fn run(&mut self, call: OperationCall<'_, P>) -> Result<()> {
        self(call)
    }
}

/// A kernel, sealed with the problem that it was made for so that it meets no other.
pub struct PreparedOperation<P> {
    problem: P,
    kernel: Box<dyn OperationKernel<P>>,
}

impl<P: Clone> PreparedOperation<P> {
    /// Seals them.
    pub fn new(problem: &P, kernel: impl OperationKernel<P>) -> Self {
        Self { problem: problem.clone(), kernel: Box::new(kernel) }
    }
}

/// One checked run of an operation, with the guarantees of a [`Call`](super::Call).
#[derive(Debug)]
pub struct OperationCall<'a, P> {
    problem: &'a P,
    pub(crate) views: Views<'a>,
}

impl<'a, P> OperationCall<'a, P> {
    /// The planned problem.
    pub fn problem(&self) -> &'a P {
        self.problem
    }

    /// Refuses tensors that are not in host memory, in the name of `backend`.
    #[doc(hidden)]
    pub fn check_host(&self, backend: &str) -> Result<()> {
        check_host(backend, self.views.all())
    }
}

/// The tensors of a run, each with four axes and its role.
#[derive(Debug, Default)]
pub(crate) struct Views<'a> {
    pub(crate) inputs: Vec<(&'static str, View<'a>)>,
    pub(crate) outputs: Vec<(&'static str, ViewMut<'a>)>,
}

impl<'a> Views<'a> {
    pub(crate) fn read(&mut self, name: &'static str, view: View<'a>) -> Operand {
        self.inputs.push((name, view));
        Operand::of(name, &view)
    }

    pub(crate) fn write(&mut self, name: &'static str, view: ViewMut<'a>) -> Operand {
        let operand = Operand::of(name, &view.as_view());
        self.outputs.push((name, view));
        operand
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&'static str, View<'_>)> {
        let outputs = self.outputs.iter().map(|(name, view)| (*name, view.as_view()));
        self.inputs.iter().map(|&(name, view)| (name, view)).chain(outputs)
    }
}

pub(crate) trait Operation: Sized + 'static {
    const FEATURE: Feature;

    /// Every tensor, each under a name of its own.
    fn operands(&self) -> impl Iterator<Item = &Operand>;

    fn prepare(&self, backend: &dyn AttentionBackend) -> Result<PreparedOperation<Self>>;
}

pub(crate) struct OperationPlan<P> {
    backend: Arc<dyn AttentionBackend>,
    prepared: PreparedOperation<P>,
}

impl<P: Operation> OperationPlan<P> {
    pub(crate) fn new(
        backend: &Arc<dyn AttentionBackend>,
        problem: &P,
        views: &Views<'_>,
    ) -> Result<Self> {
        if !backend.features().has(P::FEATURE) {
            return Err(Error::lacking(backend.name(), P::FEATURE));
        }
        check_reach(&**backend, views.all())?;
        Ok(Self { backend: backend.clone(), prepared: problem.prepare(&**backend)? })
    }

    pub(crate) fn problem(&self) -> &P {
        &self.prepared.problem
    }

    /// Whether a run on these tensors would be taken, and if not, why.
    pub(crate) fn check(&self, views: &Views<'_>) -> Result<()> {
        let other_tensors = ("which tensors it has", None);
        if self.problem().operands().count() != views.all().count() {
            return mismatch(other_tensors);
        }
        for (name, view) in views.all() {
            let Some(planned) = self.problem().operands().find(|known| known.name() == name) else {
                return mismatch(other_tensors);
            };
            if let Some(what) = Operand::of(name, &view).difference(planned) {
                return mismatch((what, Some(name)));
            }
        }
        check_present(views.all())?;
        check_reach(&*self.backend, views.all())
    }

    pub(crate) fn run(&mut self, views: Views<'_>) -> Result<()> {
        self.check(&views)?;
        self.prepared.kernel.run(OperationCall { problem: &self.prepared.problem, views })
    }

    pub(crate) fn update(&mut self, problem: P) -> Result<()> {
        match self.prepared.kernel.update(&problem)? {
            Update::Done => self.prepared.problem = problem,
            Update::PlanAgain => self.prepared = problem.prepare(&*self.backend)?,
        }
        Ok(())
    }
}

impl<P> fmt::Debug for OperationPlan<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.backend.name())
    }
}
