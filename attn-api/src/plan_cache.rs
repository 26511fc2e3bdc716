use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::backend::Call;
use crate::{Attention, AttentionBackend, Gradients, Hints, Plan, Result, Tensors, View};

/// The most recently used plans, so that layers which repeat a problem plan it once.
#[derive(Debug)]
pub struct PlanCache {
    newest_first: VecDeque<(Hints, Plan, u64)>,
    plans_made: u64,
    capacity: NonZeroUsize,
}

impl PlanCache {
    /// A cache of at most `capacity` plans.
    pub const fn new(capacity: NonZeroUsize) -> Self {
        Self { newest_first: VecDeque::new(), plans_made: 0, capacity }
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

    /// [`Attention::backward`] following `hints`, with a cached plan where one fits.
    pub fn run_backward(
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
                plans.truncate(self.capacity.get());
            }
        }
        plans[0].1.launch(call)
    }
}
