use std::fmt;
use std::sync::Arc;

use crate::backend::{BackwardProblem, Call, Prepared, Problem, Update, prefixes};
use crate::internal::check_room;
use crate::{
    Attention, AttentionBackend, Choice, DType, Error, Gradients, Hints, Result, Tensor, Tensors,
    View, ViewMut,
};

impl Attention<View<'_>> {
    /// Plans and runs in one call. On a GPU the work is enqueued, and reading a result waits for it.
    pub fn run(&self, backend: &Arc<dyn AttentionBackend>, tensors: Tensors<'_>) -> Result<()> {
        run_once(backend, Call::new(self, tensors)?)
    }

    /// Compiles and schedules the problem, for any number of runs. The tensors are not touched, and
    /// may be [placeholders](View::placeholder).
    pub fn plan(&self, backend: &Arc<dyn AttentionBackend>, tensors: Tensors<'_>) -> Result<Plan> {
        self.plan_with(backend, tensors, &Hints::new())
    }

    /// [`plan`](Self::plan), following `hints`.
    pub fn plan_with(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        tensors: Tensors<'_>,
        hints: &Hints,
    ) -> Result<Plan> {
        Plan::new(backend, &Call::new(self, tensors)?, hints)
    }

    /// [`run`](Self::run) for the backward pass. The options are those of the forward pass, the
    /// dropout's seed included.
    pub fn backward(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        gradients: Gradients<'_>,
    ) -> Result<()> {
        run_once(backend, Call::backward(self, gradients)?)
    }

    /// [`plan`](Self::plan) for the backward pass, giving a plan for [`Plan::run_backward`].
    pub fn plan_backward(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        gradients: Gradients<'_>,
    ) -> Result<Plan> {
        self.plan_backward_with(backend, gradients, &Hints::new())
    }

    /// [`plan_backward`](Self::plan_backward), following `hints`.
    pub fn plan_backward_with(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        gradients: Gradients<'_>,
        hints: &Hints,
    ) -> Result<Plan> {
        Plan::new(backend, &Call::backward(self, gradients)?, hints)
    }
}

fn run_once(backend: &Arc<dyn AttentionBackend>, call: Call<'_>) -> Result<()> {
    let mut hints = Hints::new();
    hints.borrows_workspace = call.workspace.is_some();
    Plan::new(backend, &call, &hints)?.launch(call)
}

/// A compiled and scheduled problem, which the layers of a model can share.
///
/// It fixes the shapes, strides, alignments, lengths, pages, active heads, masks and tables. From
/// run to run, the tensors' addresses and contents, the scale, the numbers in a score change, and
/// the dropout's seed and rate are free. A scale outside 2^-40 to 2^40 counts as a score change, so
/// it does not share a plan with one inside, and a rate of 0 does not share one with a rate above 0.
pub struct Plan {
    backend: Arc<dyn AttentionBackend>,
    hints: Hints,
    prepared: Prepared,
    workspace: Option<Tensor>,
}

impl Plan {
    pub(crate) fn new(
        backend: &Arc<dyn AttentionBackend>,
        call: &Call<'_>,
        hints: &Hints,
    ) -> Result<Self> {
        check_support(&**backend, call)?;
        Self::of(backend, &call.problem, hints)
    }

    pub(crate) fn of(
        backend: &Arc<dyn AttentionBackend>,
        problem: &Problem,
        hints: &Hints,
    ) -> Result<Self> {
        hints.validate()?;
        backend.features().check(backend.name(), problem)?;
        let unusable = |reason: &str| Error::UnusableHint {
            backend: backend.name().into(),
            reason: reason.into(),
        };
        if hints.is_batch_invariant() && problem.dropout().is_some() {
            return Err(unusable(
                "dropout follows a sequence's place, so it is not batch invariant",
            ));
        }
        let prepared = match BackwardProblem::of(problem) {
            Some(_)
                if hints.capacity().is_some()
                    || hints.is_batch_invariant()
                    || hints.shares_prefixes =>
            {
                let reason =
                    "a capacity, batch invariance and shared prefixes are for the forward pass";
                return Err(unusable(reason));
            }
            Some(problem) => {
                check_room_to_plan(&problem, hints)?;
                backend.plan_backward(&problem, hints)?
            }
            None => {
                hints.capacity().map_or(Ok(()), |capacity| capacity.admit(problem))?;
                check_room_to_plan(problem, hints)?;
                match hints.shares_prefixes {
                    true => prefixes::prepare(backend, problem, hints)?,
                    false => backend.plan(problem, hints)?,
                }
            }
        };
        // A backend can return a kernel that it made for something else, and callers in this crate
        // lay out tensors by the plan's problem.
        problem.difference(&prepared.problem).map_or(Ok(()), mismatch)?;
        if let Some(reason) = hints.ignored_by(&prepared.choice) {
            return Err(unusable(&reason));
        }
        let bytes = if hints.borrows_workspace { 0 } else { prepared.workspace_bytes };
        let workspace = (bytes > 0).then(|| Tensor::zeros(backend, DType::Bool, &[bytes]));
        Ok(Self {
            backend: backend.clone(),
            hints: hints.clone(),
            prepared,
            workspace: workspace.transpose()?,
        })
    }

    /// Runs the problem, or on a GPU enqueues it. Anything that the plan fixes must be as planned.
    pub fn run(&mut self, attention: &Attention<View<'_>>, tensors: Tensors<'_>) -> Result<()> {
        self.launch(Call::new(attention, tensors)?)
    }

    /// [`run`](Self::run), for a plan from [`Attention::plan_backward`].
    pub fn run_backward(
        &mut self,
        attention: &Attention<View<'_>>,
        gradients: Gradients<'_>,
    ) -> Result<()> {
        self.launch(Call::backward(attention, gradients)?)
    }

    /// Takes new lengths, ragged bounds, offsets and page tables, within the plan's
    /// [capacity](Hints::with_capacity). All else must be as planned, the tensors' shapes included.
    /// The tensors are not touched, and may be placeholders.
    ///
    /// On CUDA every address and launch dimension stays as it is, so a captured graph of this
    /// plan's runs now computes the new problem. After an error the plan is as it was.
    pub fn update(&mut self, attention: &Attention<View<'_>>, tensors: Tensors<'_>) -> Result<()> {
        let problem = Problem::new(attention, tensors)?;
        if self.update_in_place(&problem)? == Update::PlanAgain {
            *self = Self::of(&self.backend, &problem, &self.hints)?;
        }
        Ok(())
    }

    pub(crate) fn update_in_place(&mut self, problem: &Problem) -> Result<Update> {
        let fixed = || Error::option("capacity", "only a plan made with one can be updated");
        let capacity = self.hints.capacity().ok_or_else(fixed)?;
        problem.lasting_difference(self.problem()).map_or(Ok(()), mismatch)?;
        capacity.admit(problem)?;
        let update = self.prepared.kernel.update(problem)?;
        if update == Update::Done {
            self.prepared.problem = problem.clone();
        }
        Ok(update)
    }

    /// The kernel that was picked, and why.
    pub fn choice(&self) -> &Choice {
        &self.prepared.choice
    }

    /// The problem as it was planned.
    pub fn problem(&self) -> &Problem {
        &self.prepared.problem
    }

    /// The scratch memory that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.prepared.workspace_bytes
    }

    pub(crate) fn serves(&self, backend: &Arc<dyn AttentionBackend>, call: &Call<'_>) -> bool {
        Arc::ptr_eq(&self.backend, backend) && call.problem.difference(self.problem()).is_none()
    }

    pub(crate) fn launch<'a>(&'a mut self, mut call: Call<'a>) -> Result<()> {
        call.problem.difference(&self.prepared.problem).map_or(Ok(()), mismatch)?;
        if call.workspace.is_none() {
            call.workspace = self.workspace.as_mut().map(Tensor::view_mut);
        }
        check_workspace(call.workspace.as_ref(), self.prepared.workspace_bytes)?;
        check_present(call.views())?;
        check_reach(&*self.backend, call.views())?;
        self.prepared.kernel.run(call)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({}: {})", self.backend.name(), self.choice())
    }
}

pub(crate) fn check_support(backend: &dyn AttentionBackend, call: &Call<'_>) -> Result<()> {
    backend.features().check(backend.name(), &call.problem)?;
    check_reach(backend, call.views())
}

/// For the copies that a backend makes of a problem's tables, sequences and heads. The scheduler
/// does the same for work items.
fn check_room_to_plan(problem: &Problem, hints: &Hints) -> Result<()> {
    let programs = [problem.score(), problem.mask()].into_iter().flatten();
    let entries = programs.flat_map(|program| program.tables()).map(|table| table.words().len());
    let words = entries.sum::<usize>() + problem.pages().map_or(0, |pages| pages.ids().len());
    let listed = if problem.is_uniform() { 0 } else { problem.sequences().len() };
    let room = hints.capacity().map_or(0, |capacity| capacity.sequences());
    let sequences = listed.max(room);
    check_room(words.saturating_add(12 * sequences + 4 * problem.q_heads()), 3 * size_of::<u32>())
}

pub(crate) fn mismatch((what, tensor): (&str, Option<&str>)) -> Result<()> {
    let what = tensor.map_or_else(|| what.into(), |name| format!("the {what} of `{name}`"));
    Err(Error::PlanMismatch { what })
}

pub(crate) fn check_present<'a>(
    mut views: impl Iterator<Item = (&'static str, View<'a>)>,
) -> Result<()> {
    match views.find(|(_, view)| view.is_placeholder()) {
        Some((name, _)) => {
            Err(Error::tensor(name, "a placeholder can be planned for, but not run on"))
        }
        None => Ok(()),
    }
}

pub(crate) fn check_reach<'a>(
    backend: &dyn AttentionBackend,
    mut views: impl Iterator<Item = (&'static str, View<'a>)>,
) -> Result<()> {
    match views.find(|(_, view)| !view.is_placeholder() && !backend.reaches(view)) {
        Some((tensor, _)) => Err(Error::WrongDevice { tensor, backend: backend.name().into() }),
        None => Ok(()),
    }
}

pub(crate) fn check_host<'a>(
    backend: &str,
    mut views: impl Iterator<Item = (&'static str, View<'a>)>,
) -> Result<()> {
    match views.find(|(_, view)| view.host_ptr().is_none()) {
        Some((tensor, _)) => Err(Error::WrongDevice { tensor, backend: backend.into() }),
        None => Ok(()),
    }
}

fn check_workspace(workspace: Option<&ViewMut<'_>>, needed: usize) -> Result<()> {
    let mut bytes = 0;
    if let Some(workspace) = workspace {
        let layout = workspace.layout();
        if layout.strides() != [1] || workspace.as_view().alignment() < 16 {
            let reason = "it must have one axis with no gaps, and be aligned to 16 bytes";
            return Err(Error::tensor("workspace", reason));
        }
        bytes = layout.len() * layout.dtype().size();
    }
    if bytes < needed {
        return Err(Error::tensor(
            "workspace",
            format!("it has {bytes} bytes, but needs {needed}"),
        ));
    }
    Ok(())
}
