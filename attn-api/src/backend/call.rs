use super::Problem;
use super::backward::BackwardViews;
use crate::{View, ViewMut};

/// One checked run: a problem and its tensors.
///
/// Each view has the four axes and the strides of its [`Operand`](super::Operand), and lies inside
/// memory that the backend [reaches](crate::AttentionBackend::reaches).
#[derive(Debug)]
pub struct Call<'a> {
    pub(crate) problem: Problem,
    pub(super) q: View<'a>,
    pub(super) k: View<'a>,
    pub(super) v: View<'a>,
    pub(super) out: ViewMut<'a>,
    pub(super) lse: Option<ViewMut<'a>>,
    pub(super) sinks: Option<View<'a>>,
    pub(super) input_scales: Option<[View<'a>; 3]>,
    pub(super) kv_scales: Option<[View<'a>; 2]>,
    pub(super) tensors: Vec<View<'a>>,
    pub(crate) workspace: Option<ViewMut<'a>>,
    /// With these, `out` and `lse` are placeholders, and no forward kernel is given the call.
    pub(crate) backward: Option<Box<BackwardViews<'a>>>,
}

impl<'a> Call<'a> {
    /// The problem, with this run's scale and parameters.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The queries.
    pub fn q(&self) -> View<'a> {
        self.q
    }

    /// The keys.
    pub fn k(&self) -> View<'a> {
        self.k
    }

    /// The values.
    pub fn v(&self) -> View<'a> {
        self.v
    }

    /// The sink logits.
    pub fn sinks(&self) -> Option<View<'a>> {
        self.sinks
    }

    /// The factors of fp8 queries, keys and values.
    pub fn input_scales(&self) -> Option<[View<'a>; 3]> {
        self.input_scales
    }

    /// The factors of quantised keys and values.
    pub fn kv_scales(&self) -> Option<[View<'a>; 2]> {
        self.kv_scales
    }

    /// The tensors that the score and mask programs read.
    pub fn tensors(&self) -> &[View<'a>] {
        &self.tensors
    }

    /// The output.
    pub fn out(&mut self) -> ViewMut<'_> {
        self.out.reborrow()
    }

    /// The log-sum-exp output.
    pub fn lse(&mut self) -> Option<ViewMut<'_>> {
        self.lse.as_mut().map(ViewMut::reborrow)
    }

    /// Scratch memory with no gaps, aligned to 16 bytes, and with any contents. It is there
    /// whenever the plan asked for some.
    pub fn workspace(&mut self) -> Option<ViewMut<'_>> {
        self.workspace.as_mut().map(ViewMut::reborrow)
    }

    /// Refuses tensors that are not in host memory, in the name of `backend`.
    #[doc(hidden)]
    pub fn check_host(&self, backend: &str) -> crate::Result<()> {
        crate::plan::check_host(backend, self.views())
    }

    /// Every tensor, with its role.
    pub(crate) fn views(&self) -> impl Iterator<Item = (&'static str, View<'_>)> {
        let scales = self.input_scales.into_iter().flatten().map(|view| ("input_scales", view));
        let read = self.problem.tensors.iter().zip(&self.tensors);
        let lse = self.lse.iter().map(|lse| ("lse", lse.as_view()));
        let results = [("out", self.out.as_view())].into_iter().chain(lse);
        [("q", self.q), ("k", self.k), ("v", self.v)]
            .into_iter()
            .chain(results.filter(|_| self.backward.is_none()))
            .chain(self.backward.iter().flat_map(|backward| backward.views()))
            .chain(self.sinks.map(|sinks| ("sinks", sinks)))
            .chain(scales)
            .chain(["k_scales", "v_scales"].into_iter().zip(self.kv_scales.into_iter().flatten()))
            .chain(read.map(|(operand, &view)| (operand.name(), view)))
            .chain(self.workspace.iter().map(|workspace| ("workspace", workspace.as_view())))
    }
}
