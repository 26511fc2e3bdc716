//! The sequences of a random problem.

use rand::Rng;
use rand::rngs::SmallRng;

use super::among;
use super::structure::{Keys, Structure};
use crate::Case;

/// Where tiles, pages and splits end on some backend.
const EDGES: [usize; 16] =
    [8, 16, 24, 32, 48, 64, 96, 128, 176, 192, 256, 384, 512, 768, 1024, 2048];

/// From 1 to `most`: beside an edge, or spread evenly over the magnitudes.
pub(super) fn length(rng: &mut SmallRng, most: usize) -> usize {
    let edges = &EDGES[..EDGES.partition_point(|&edge| edge < most)];
    if !edges.is_empty() && rng.random_bool(0.5) {
        return among(rng, edges) + rng.random_range(0..3) - 1;
    }
    let ceiling = (2_usize << rng.random_range(0..=most.max(1).ilog2())).min(most.max(1));
    rng.random_range(ceiling.div_ceil(2)..=ceiling)
}

/// The queries, or the keys, of every sequence.
pub(super) struct Side {
    capacities: Vec<usize>,
    pub(super) lens: Option<Vec<usize>>,
    pub(super) is_ragged: bool,
}

impl Side {
    /// Some sequence has room for `longest`.
    fn draw(
        rng: &mut SmallRng,
        sequences: usize,
        longest: usize,
        [is_ragged, has_lens]: [bool; 2],
    ) -> Self {
        let shorter = |rng: &mut SmallRng, most: usize| match rng.random_range(0..12) {
            0 => 0,
            1..4 => most,
            4..8 => length(rng, most).min(most),
            _ => rng.random_range(0..=most),
        };
        let mut capacities = vec![longest; sequences];
        if is_ragged {
            capacities.iter_mut().for_each(|capacity| *capacity = shorter(rng, longest));
            capacities[rng.random_range(0..sequences)] = longest;
        }
        let lens = has_lens.then(|| capacities.iter().map(|&most| shorter(rng, most)).collect());
        Self { capacities, lens, is_ragged }
    }

    /// The sizes of its tensor's batch and position axes.
    pub(super) fn extent(&self) -> [usize; 2] {
        match self.is_ragged {
            true => [1, self.capacities.iter().sum()],
            false => [self.capacities.len(), self.longest()],
        }
    }

    /// With any padding.
    pub(super) fn longest(&self) -> usize {
        self.capacities.iter().copied().max().unwrap_or(0)
    }

    pub(super) fn len(&self, sequence: usize) -> usize {
        self.lens.as_ref().unwrap_or(&self.capacities)[sequence]
    }

    fn bounds(&self) -> Option<Vec<usize>> {
        let bound = |end: usize| self.capacities[..end].iter().sum();
        self.is_ragged.then(|| (0..=self.capacities.len()).map(bound).collect())
    }
}

pub(super) struct Batch {
    pub(super) sequences: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) queries: Side,
    pub(super) keys: Side,
    offsets: Option<Vec<i64>>,
}

impl Batch {
    /// Most are small, and a few in a hundred span many tiles.
    pub(super) fn draw(
        rng: &mut SmallRng,
        structure: &Structure,
        may_have_lens: bool,
        may_be_ragged: bool,
    ) -> Self {
        // In the reference's time for one score, which is about a tenth of a microsecond.
        let (mut budget, least) = match rng.random_range(0..100) {
            0..80 => (8_000, 0),
            80..97 => (50_000, 10_000),
            _ => (400_000, 100_000),
        };
        loop {
            let batch = Self::any(rng, structure, may_have_lens, may_be_ragged);
            if (least..=budget).contains(&batch.cost(structure)) {
                return batch;
            }
            // Some structures have no problem that small.
            budget += budget / 64;
        }
    }

    fn any(
        rng: &mut SmallRng,
        structure: &Structure,
        may_have_lens: bool,
        may_be_ragged: bool,
    ) -> Self {
        let sequences = among(rng, &[1, 1, 1, 2, 2, 2, 3, 3, 5, 9, 33]);
        let kv_heads = among(rng, &[1, 1, 1, 2, 2, 3, 5]);
        let [fewest, most] =
            [structure.rows[0].div_ceil(structure.group), structure.rows[1] / structure.group];
        let rows = match length(rng, 600) {
            rows if (fewest..=most).contains(&rows) => rows,
            rows => fewest + rows % (most.max(fewest) - fewest + 1),
        };
        let keys = match rng.random_range(0..400) {
            0 => 0,
            1..60 => rows,
            _ => length(rng, 5000),
        };
        let rows = if rng.random_bool(0.001) { 0 } else { rows };
        let has_ragged_keys = match structure.keys {
            Keys::Dense => false,
            Keys::Ragged => true,
            Keys::Paged(_) => may_be_ragged && rng.random(),
        };
        let has_ragged_queries =
            may_be_ragged && rng.random_bool(if has_ragged_keys { 0.7 } else { 0.1 });
        let [has_q_lens, has_kv_lens, has_offsets] =
            [0.2, 0.4, 0.1].map(|share| rng.random_bool(share) && may_have_lens);
        let queries = Side::draw(rng, sequences, rows, [has_ragged_queries, has_q_lens]);
        let side = Side::draw(rng, sequences, keys, [has_ragged_keys, has_kv_lens]);
        let count = if has_offsets { sequences } else { usize::from(rng.random_bool(0.15)) };
        let offset = |_| match rng.random_range(0..3) {
            0 => 0,
            _ => rng.random_range(-(rows as i64) / 2 - 2..keys as i64 + 2),
        };
        let offsets = (count > 0).then(|| (0..count).map(offset).collect());
        let heads = kv_heads * structure.group;
        Self { sequences, heads, kv_heads, queries, keys: side, offsets }
    }

    fn cost(&self, structure: &Structure) -> usize {
        let features = structure.head_size + structure.value_size;
        let each = |(&rows, &keys): (&usize, &usize)| {
            (rows * keys * (128 + features) + (keys * 8 + rows * 24 + 300) * features) / 128
        };
        let pairs = self.queries.capacities.iter().zip(&self.keys.capacities);
        self.heads * pairs.map(each).sum::<usize>() * if structure.has_backward { 2 } else { 1 }
    }

    pub(super) fn describe(&self, mut case: Case) -> Case {
        let options = &mut case.options;
        (options.q_bounds, options.kv_bounds) = (self.queries.bounds(), self.keys.bounds());
        (options.q_lens, options.kv_lens) = (self.queries.lens.clone(), self.keys.lens.clone());
        options.q_offsets = self.offsets.clone();
        case
    }

    /// Whether every query sits at one of its sequence's keys.
    pub(super) fn has_queries_among_keys(&self) -> bool {
        self.offsets.is_none()
            && (0..self.sequences).all(|n| self.queries.len(n) <= self.keys.len(n))
    }
}
