use super::BackwardProblem;
use crate::backend::Call;
use crate::{View, ViewMut};

/// The tensors that a backward call has beyond a forward one's inputs.
#[derive(Debug)]
pub(crate) struct BackwardViews<'a> {
    pub(super) out: View<'a>,
    pub(super) lse: View<'a>,
    pub(super) d_out: View<'a>,
    pub(super) d_lse: Option<View<'a>>,
    pub(super) d_inputs: [ViewMut<'a>; 3],
    pub(super) d_sinks: Option<ViewMut<'a>>,
    pub(super) d_tensors: Vec<ViewMut<'a>>,
}

impl BackwardViews<'_> {
    /// Every tensor, with its role.
    pub(crate) fn views(&self) -> impl Iterator<Item = (&'static str, View<'_>)> {
        let outputs = ["dq", "dk", "dv"].into_iter().zip(&self.d_inputs);
        let outputs = outputs
            .chain(self.d_sinks.iter().map(|view| ("d_sinks", view)))
            .chain(self.d_tensors.iter().map(|view| ("d_bias or d_slot", view)));
        [("out", self.out), ("lse", self.lse), ("d_out", self.d_out)]
            .into_iter()
            .chain(self.d_lse.map(|view| ("d_lse", view)))
            .chain(outputs.map(|(name, view)| (name, view.as_view())))
    }
}

/// One checked backward run, with the guarantees of a [`Call`].
#[derive(Debug)]
pub struct BackwardCall<'a> {
    problem: BackwardProblem,
    inputs: [View<'a>; 3],
    sinks: Option<View<'a>>,
    tensors: Vec<View<'a>>,
    views: BackwardViews<'a>,
    workspace: Option<ViewMut<'a>>,
}

impl<'a> BackwardCall<'a> {
    /// `None` for a forward call.
    pub(crate) fn of(call: Call<'a>) -> Option<Self> {
        let Call { problem, q, k, v, sinks, tensors, workspace, backward, .. } = call;
        let (problem, inputs) = (BackwardProblem(problem), [q, k, v]);
        backward.map(|views| Self { problem, inputs, sinks, tensors, views: *views, workspace })
    }

    /// Refuses tensors that are not in host memory, in the name of `backend`.
    #[doc(hidden)]
    pub fn check_host(&self, backend: &str) -> crate::Result<()> {
        let read = self.problem.tensors().iter().zip(&self.tensors);
        let views = (["q", "k", "v"].into_iter().zip(self.inputs))
            .chain(self.views.views())
            .chain(self.sinks.map(|sinks| ("sinks", sinks)))
            .chain(read.map(|(operand, &view)| (operand.name(), view)))
            .chain(self.workspace.iter().map(|workspace| ("workspace", workspace.as_view())));
        crate::plan::check_host(backend, views)
    }

    /// The problem, with this run's scale and parameters.
    pub fn problem(&self) -> &BackwardProblem {
        &self.problem
    }

    /// `[q, k, v]`.
    pub fn inputs(&self) -> [View<'a>; 3] {
        self.inputs
    }

    /// The sink logits.
    pub fn sinks(&self) -> Option<View<'a>> {
        self.sinks
    }

    /// The tensors that the programs read.
    pub fn tensors(&self) -> &[View<'a>] {
        &self.tensors
    }

    /// The forward pass's output.
    pub fn out(&self) -> View<'a> {
        self.views.out
    }

    /// The forward pass's log-sum-exp.
    pub fn lse(&self) -> View<'a> {
        self.views.lse
    }

    /// The gradient that arrives at the output.
    pub fn d_out(&self) -> View<'a> {
        self.views.d_out
    }

    /// The gradient that arrives at the log-sum-exp.
    pub fn d_lse(&self) -> Option<View<'a>> {
        self.views.d_lse
    }

    /// The outputs `[dq, dk, dv]`.
    pub fn d_inputs(&mut self) -> [ViewMut<'_>; 3] {
        self.views.d_inputs.each_mut().map(ViewMut::reborrow)
    }

    /// The output for the sinks' gradient.
    pub fn d_sinks(&mut self) -> Option<ViewMut<'_>> {
        self.views.d_sinks.as_mut().map(ViewMut::reborrow)
    }

    /// The outputs of [`BackwardProblem::d_tensors`].
    pub fn d_tensors(&mut self) -> Vec<ViewMut<'_>> {
        self.views.d_tensors.iter_mut().map(ViewMut::reborrow).collect()
    }

    /// Scratch memory, as [`Call::workspace`] gives it.
    pub fn workspace(&mut self) -> Option<ViewMut<'_>> {
        self.workspace.as_mut().map(ViewMut::reborrow)
    }
}
