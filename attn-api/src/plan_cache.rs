use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::backend::Call;
use crate::{Attention, AttentionBackend, Gradients, Hints, Plan, Result, Tensors, View};

/// The most plans, and the most bytes of their workspaces, that are kept beyond the capacity.
const LAYER_PLANS: usize = 256;
const LAYER_BYTES: usize = 256 << 20;

/// The most recently used plans, so that layers which repeat a problem plan it once.
#[derive(Debug)]
pub struct PlanCache {
    newest_first: VecDeque<(Hints, Plan, u64)>,
    plans_made: u64,
    capacity: NonZeroUsize,
    keeps_layers: bool,
}

impl PlanCache {
    /// A cache of at most `capacity` plans.
    pub const fn new(capacity: NonZeroUsize) -> Self {
        Self { newest_first: VecDeque::new(), plans_made: 0, capacity, keeps_layers: false }
    }

    /// Also keeps older plans that have the sizes of one of the last `capacity`, within a bound.
    /// Layers with masks of their own then all find theirs, and those of past lengths still go.
    #[doc(hidden)]
    pub const fn for_layers(capacity: NonZeroUsize) -> Self {
        Self { newest_first: VecDeque::new(), plans_made: 0, capacity, keeps_layers: true }
    }

    /// [`Attention::run`], with a cached plan where one fits.
    pub fn run(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        attention: &Attention<View<'_>>,
        tensors: Tensors<'_>,
    ) -> Result<()> {
        self.run_with(backend, attention, tensors, &Hints::new())
    }

    /// [`run`](Self::run), following `hints`.
    pub fn run_with(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        attention: &Attention<View<'_>>,
        tensors: Tensors<'_>,
        hints: &Hints,
    ) -> Result<()> {
        self.launch(backend, Call::new(attention, tensors)?, hints)
    }

    /// [`Attention::backward`], with a cached plan where one fits.
    pub fn run_backward(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        attention: &Attention<View<'_>>,
        gradients: Gradients<'_>,
    ) -> Result<()> {
        self.run_backward_with(backend, attention, gradients, &Hints::new())
    }

    /// [`run_backward`](Self::run_backward), following `hints`.
    pub fn run_backward_with(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        attention: &Attention<View<'_>>,
        gradients: Gradients<'_>,
        hints: &Hints,
    ) -> Result<()> {
        self.launch(backend, Call::backward(attention, gradients)?, hints)
    }

    /// The plan that was last run, with the number of plans that the cache had made before it.
    #[doc(hidden)]
    pub fn last_used(&self) -> Option<(u64, &Plan)> {
        self.newest_first.front().map(|(_, plan, serial)| (*serial, plan))
    }

    fn launch(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        call: Call<'_>,
        hints: &Hints,
    ) -> Result<()> {
        let plans = &mut self.newest_first;
        match plans
            .iter()
            .position(|(planned, plan, _)| planned == hints && plan.serves(backend, &call))
        {
            Some(found) => plans.make_contiguous()[..=found].rotate_right(1),
            None => {
                plans.push_front((
                    hints.clone(),
                    Plan::new(backend, &call, hints)?,
                    self.plans_made,
                ));
                self.plans_made += 1;
                self.evict();
            }
        }
        self.newest_first[0].1.launch(call)
    }

    fn evict(&mut self) {
        let plans = &mut self.newest_first;
        let older = plans.split_off(self.capacity.get().min(plans.len()));
        if !self.keeps_layers {
            return;
        }
        let sizes = |plan: &Plan| {
            let problem = plan.problem();
            (problem.q().shape(), problem.k().shape(), problem.longest_kv_len())
        };
        let in_use = Vec::from_iter(plans.iter().map(|(_, plan, _)| sizes(plan)));
        let mut bytes = 0_usize;
        let alike = older.into_iter().filter(|(_, plan, _)| in_use.contains(&sizes(plan)));
        plans.extend(alike.take(LAYER_PLANS).take_while(|(_, plan, _)| {
            bytes = bytes.saturating_add(plan.workspace_bytes());
            bytes <= LAYER_BYTES
        }));
    }
}
