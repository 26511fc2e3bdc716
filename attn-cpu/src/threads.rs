//! Shares work items among the caller and the current rayon pool.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How often the caller looks for the others to finish before it sleeps. Being woken takes longer
/// than the last item of a decode step does.
const SPINS: usize = 2000;

/// Hands out each index once, in order.
pub(crate) struct Queue {
    next: AtomicUsize,
    len: usize,
    threads: usize,
}

impl Queue {
    /// How many threads share it.
    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    pub(crate) fn take(&self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < self.len)
    }

    /// Takes `count(first)` indices at once, from the first that is left.
    pub(crate) fn take_some(&self, count: impl Fn(usize) -> usize) -> Option<Range<usize>> {
        let end = |first| (first < self.len).then(|| first + count(first));
        let first = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, end).ok()?;
        Some(first..end(first)?)
    }
}

/// The threads of the current rayon pool.
pub(crate) fn available() -> usize {
    rayon_core::current_num_threads()
}

/// Gives `run` each of `tasks` once, on any thread. A thread takes `grain` of them at a time.
pub(crate) fn for_each<T: Send>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    grain: usize,
    run: &(dyn Fn(T) + Sync),
) {
    let (batches, tasks) = (tasks.len().div_ceil(grain), Mutex::new(tasks));
    share(batches, batches, &|queue| {
        let mut batch = Vec::new();
        while queue.take().is_some() {
            batch.extend(tasks.lock().expect("listing tasks does not panic").by_ref().take(grain));
            batch.drain(..).for_each(run);
        }
    });
}

/// Runs `worker` on up to `threads` threads, which share one queue of `items` indices.
pub(crate) fn share(items: usize, threads: usize, worker: &(dyn Fn(&Queue) + Sync)) {
    let others = if threads > 1 { threads.min(available()) - 1 } else { 0 };
    let queue = Queue { next: AtomicUsize::new(0), len: items, threads: others + 1 };
    if others == 0 {
        return worker(&queue);
    }
    let running = AtomicUsize::new(others);
    // The caller works too, so the first items do not wait for a thread to wake.
    rayon_core::in_place_scope(|scope| {
        for _ in 0..others {
            scope.spawn(|_| {
                worker(&queue);
                running.fetch_sub(1, Ordering::Relaxed);
            });
        }
        worker(&queue);
        for _ in (0..SPINS).take_while(|_| running.load(Ordering::Relaxed) > 0) {
            std::hint::spin_loop();
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_thread_of_the_pool_works_and_each_item_runs_once() {
        let pool = rayon_core::ThreadPoolBuilder::new().num_threads(5).build().unwrap();
        let (all_five, taken) = (Barrier::new(5), Mutex::new(Vec::new()));
        let worker = |queue: &Queue| {
            all_five.wait();
            while let Some(index) = queue.take() {
                taken.lock().unwrap().push(index);
            }
        };
        pool.install(|| share(100, 64, &worker));
        let mut taken = taken.into_inner().unwrap();
        taken.sort_unstable();
        assert!(taken.into_iter().eq(0..100));
    }
}
