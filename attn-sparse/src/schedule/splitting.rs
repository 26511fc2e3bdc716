//! Cuts long row tiles into parts that run apart.

use std::cmp::Reverse;

use attn_api::internal::try_with_capacity;
use attn_api::limits::MAX_SPLITS;
use attn_api::{Hints, Result};

use super::runs::{cut_list, even_sizes};
use super::{Merge, Schedule, WorkItem, try_push};

/// When a row tile's keys are cut into parts that run apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Splitting {
    /// Into this many parts, or one for each key tile if those are fewer.
    Always(usize),
    /// Only row tiles that hold more than their share of the work.
    Balanced {
        /// The number of equal items that would keep the device busy.
        items: usize,
        /// The fewest key tiles worth an item of their own.
        min_tiles: usize,
    },
    /// As [`Balanced`](Self::Balanced) would if each sequence were alone, for batch invariance.
    PerSequence {
        /// The number of equal items that would keep the device busy.
        items: usize,
        /// The fewest key tiles worth an item of their own.
        min_tiles: usize,
    },
    /// Into unequal parts, in such an order that workers who each take the next one finish together
    /// however uneven the lengths are. It takes all key tiles to cost the same, as in decoding.
    Even {
        /// The items that run at once.
        workers: usize,
        /// The fewest key tiles worth an item of their own.
        min_tiles: usize,
    },
}

impl Splitting {
    /// This splitting, unless the hints ask for a number of splits or for batch invariance.
    pub fn following(self, hints: &Hints) -> Self {
        match (hints.splits(), self) {
            (Some(parts), _) => Self::Always(parts),
            (_, Self::Balanced { items, min_tiles } | Self::Even { workers: items, min_tiles })
                if hints.is_batch_invariant() =>
            {
                Self::PerSequence { items, min_tiles }
            }
            _ => self,
        }
    }

    /// The equal parts for a row tile with `tiles` key tiles, in a problem with `total` of them.
    /// For [`PerSequence`](Self::PerSequence), the total is that of its sequence.
    #[doc(hidden)]
    pub fn parts(&self, tiles: usize, total: u64) -> usize {
        let parts = match *self {
            Self::Always(parts) => parts.min(tiles),
            Self::Balanced { items, min_tiles }
            | Self::PerSequence { items, min_tiles }
            | Self::Even { workers: items, min_tiles } => {
                let share = tiles as u128 * items as u128 / u128::from(total.max(1));
                share.min((tiles / min_tiles.max(1)) as u128) as usize
            }
        };
        parts.clamp(1, MAX_SPLITS)
    }
}

impl Schedule {
    pub(super) fn split(&mut self, splitting: Splitting) -> Result<()> {
        let total = self.tiles();
        let parts = |item: &WorkItem, total| splitting.parts(item.tiles(), total);
        if let Splitting::Even { workers: workers @ 1.., min_tiles } = splitting {
            let count: usize = self.items.iter().map(|item| parts(item, total)).sum();
            let longest =
                self.items.iter().map(|item| item.tiles().div_ceil(parts(item, total))).max();
            let (share, min_tiles) = (total / workers as u64, min_tiles.clamp(1, 1 << 30) as u64);
            // One wave of equal parts is the quickest, where it is even enough.
            if count > workers
                || longest.unwrap_or(0) as u64 > share + (share / 16).max(2 * min_tiles)
            {
                return self.share_out(workers as u64, min_tiles);
            }
        }
        let is_apart = matches!(splitting, Splitting::PerSequence { .. });
        if !is_apart && self.items.iter().all(|item| parts(item, total) == 1) {
            return Ok(());
        }
        let wholes = std::mem::take(&mut self.items);
        for together in
            wholes.chunk_by(|a, b| !is_apart || a.row_tile.sequence == b.row_tile.sequence)
        {
            let total = together.iter().map(|item| u64::from(item.tiles)).sum();
            for whole in together {
                self.push_parts(whole, even_sizes(whole.tiles, parts(whole, total)))?;
            }
        }
        Ok(())
    }

    /// Lays the items end to end and cuts that line into equal shares, which is McNaughton's rule.
    /// The parts are then listed by the time at which their worker would start them.
    fn share_out(&mut self, workers: u64, min_tiles: u64) -> Result<()> {
        // What it costs to start and finish an item, in key tiles.
        let overhead = min_tiles.div_ceil(4);
        let line = self.tiles() + overhead * self.items.len() as u64;
        let workers = workers.min(line / min_tiles).max(1);
        // A cut this near to an item's end is not worth a merge.
        let slack = min_tiles.max(line / workers / 32);
        let (mut worker, mut position) = (0, 0);
        let (mut sizes, mut turns) = (Vec::new(), Vec::new());
        for whole in std::mem::take(&mut self.items) {
            let mut left = u64::from(whole.tiles);
            position += overhead;
            sizes.clear();
            loop {
                let end = (u128::from(line) * u128::from(worker + 1) / u128::from(workers)) as u64;
                let is_last = position + left < end + slack || sizes.len() + 1 == MAX_SPLITS;
                let taken = if is_last { left } else { end.saturating_sub(position) };
                if is_last || taken >= slack {
                    try_push(&mut turns, (worker, Reverse(taken), self.items.len() + sizes.len()))?;
                    sizes.push(taken as u32);
                    (position, left) = (position + taken, left - taken);
                }
                if is_last {
                    break;
                }
                worker += 1;
            }
            self.push_parts(&whole, sizes.iter().copied())?;
        }

        // Short parts go last, where they make up for whatever the costs above left out.
        turns.sort_unstable();
        for own in turns.chunk_by_mut(|a, b| a.0 == b.0) {
            let mut time = 0;
            for (start, Reverse(tiles), _) in own {
                *start = time;
                time += *tiles + overhead;
            }
        }
        turns.sort_unstable();
        let mut ordered = try_with_capacity(turns.len())?;
        ordered.extend(turns.into_iter().map(|(.., index)| self.items[index].clone()));
        self.items = ordered;
        self.is_ordered = true;
        Ok(())
    }

    /// Adds an item as parts with these numbers of key tiles.
    fn push_parts(
        &mut self,
        whole: &WorkItem,
        sizes: impl ExactSizeIterator<Item = u32> + Clone,
    ) -> Result<()> {
        if sizes.len() == 1 {
            return try_push(&mut self.items, whole.clone());
        }
        let partials = self.partials()..self.partials() + sizes.len();
        let lists = cut_list(&mut self.runs, whole.runs.start, sizes.clone())?;
        for ((slot, tiles), runs) in partials.clone().zip(sizes).zip(lists) {
            let partial = Some(slot as u32);
            try_push(&mut self.items, WorkItem { row_tile: whole.row_tile, runs, tiles, partial })?;
        }
        try_push(&mut self.merges, Merge { row_tile: whole.row_tile, partials })
    }
}
