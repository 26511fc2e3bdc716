//! A plan cache that counts.

use std::collections::VecDeque;
use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use attn_api::{Attention, AttentionBackend, PlanCache, Result, Tensors, View};

use super::Work;

/// What a [`Meter`] has run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Statistics {
    calls: u64,
    cache_hits: u64,
    work: Work,
}

impl Statistics {
    /// The calls that succeeded.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Those that found their plan in the cache.
    pub fn cache_hits(&self) -> u64 {
        self.cache_hits
    }

    /// Their work, with its sparsity and the FLOPs skipped.
    pub fn work(&self) -> Work {
        self.work
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { calls, cache_hits, work } = self;
        let (sparsity, skipped) = (100.0 * work.sparsity(), work.flops_skipped() / 1e9);
        write!(
            f,
            "{calls} calls, {cache_hits} cache hits, {sparsity:.1}% sparse, {skipped:.1} GFLOP skipped"
        )
    }
}

/// Runs attention through a bounded cache of plans, and keeps [`Statistics`].
///
/// Each distinct row of a [`HeadTable`](super::HeadTable) has its own plan, so give it room for all
/// layers. The least recently used plan makes way for a new one.
#[derive(Debug)]
pub struct Meter {
    plans: PlanCache,
    /// The work of the cached plans, by their serial numbers.
    newest_first: VecDeque<(u64, Work)>,
    capacity: NonZeroUsize,
    statistics: Statistics,
}

impl Meter {
    /// It keeps at most `capacity` plans.
    pub fn new(capacity: NonZeroUsize) -> Self {
        let (newest_first, statistics) = Default::default();
        Self { plans: PlanCache::new(capacity), newest_first, capacity, statistics }
    }

    /// [`Attention::run`], with a cached plan where one fits.
    pub fn run(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        attention: &Attention<View<'_>>,
        tensors: Tensors<'_>,
    ) -> Result<()> {
        self.plans.run(backend, attention, tensors)?;
        let (serial, plan) = self.plans.last_used().expect("a plan has just run");
        let known = self.newest_first.iter().position(|&(own, _)| own == serial);
        let known = known.and_then(|place| self.newest_first.remove(place));
        let work = known.map_or_else(|| Work::of(plan), |(_, work)| Ok(work))?;
        self.newest_first.push_front((serial, work));
        self.newest_first.truncate(self.capacity.get());

        self.statistics.calls += 1;
        self.statistics.cache_hits += u64::from(known.is_some());
        self.statistics.work = self.statistics.work + work;
        Ok(())
    }

    /// The totals so far.
    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Gives the totals and starts them again. The plans stay.
    pub fn take_statistics(&mut self) -> Statistics {
        std::mem::take(&mut self.statistics)
    }
}
