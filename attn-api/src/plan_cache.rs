use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use crate::backend::Call;
use crate::{Attention, AttentionBackend, Hints, Plan, Result, Tensors, View};

/// The most recently used plans, so that layers which repeat a problem plan it once.
#[derive(Debug)]
pub struct PlanCache {
    newest_first: VecDeque<Plan>,
    capacity: NonZeroUsize,
}

impl PlanCache {
    /// A cache of at most `capacity` plans.
    pub const fn new(capacity: NonZeroUsize) -> Self {
        Self { newest_first: VecDeque::new(), capacity }
    }

    /// [`Attention::run`], with a cached plan where one fits.
    pub fn run(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        attention: &Attention<View<'_>>,
        tensors: Tensors<'_>,
    ) -> Result<()> {
        let call = Call::new(attention, tensors)?;
        let plans = &mut self.newest_first;
        match plans.iter().position(|plan| plan.serves(backend, &call)) {
            Some(found) => plans.make_contiguous()[..=found].rotate_right(1),
            None => {
                plans.push_front(Plan::new(backend, &call, &Hints::new())?);
                plans.truncate(self.capacity.get());
            }
        }
        plans[0].launch(call)
    }
}
