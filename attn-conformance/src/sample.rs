//! Picks the rows and keys by which a case is judged when the whole reference would take too long.

use std::collections::BTreeSet;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::reference::{GradientReference, Reference, Span};
use crate::{Case, Outputs};

/// The elements that a sample reads, which bounds the heads that it visits.
const BUDGET: usize = 1 << 24;

impl Case {
    pub(crate) fn sample(&self, rows: usize) -> Reference {
        let mut reference = Reference::default();
        let cost = |sequence| self.keys(sequence).len;
        let len = |sequence| Some(self.queries(sequence)).filter(|span| span.len > 0);
        let len = |sequence| len(sequence).map_or(0, |span: Span| span.capacity);
        let (active, inactive) = self.heads();
        for heads in [active, inactive] {
            for ([sequence, head], rows) in self.pick(rows, &heads, len, cost) {
                reference.add(self, sequence, head, &rows);
            }
        }
        reference
    }

    pub(crate) fn sample_gradients(&self, forward: &Outputs, count: usize) -> GradientReference {
        let mut reference = GradientReference::empty();
        let (q_heads, kv_heads) = (self.q.shape()[1], self.k.shape()[1]);
        let rows = |sequence| self.queries(sequence).len;
        let keys = |sequence| self.keys(sequence).len;
        for (head, rows) in self.pick(count, &self.heads().0, rows, keys) {
            reference.add_rows(self, forward, head, &rows);
        }
        let group_rows = |sequence| rows(sequence) * (q_heads / kv_heads);
        for (head, keys) in self.pick(count, &Vec::from_iter(0..kv_heads), keys, group_rows) {
            reference.add_group(self, forward, head, &keys, |_, _, _| {});
        }
        reference
    }

    /// The query heads that are on, and those that are off.
    fn heads(&self) -> (Vec<usize>, Vec<usize>) {
        (0..self.q.shape()[1]).partition(|&head| self.is_active(head))
    }

    /// About `count` positions, as lists for some sequences and heads. Each head of a sequence has
    /// `len` of them, and judging any of those reads `cost` others.
    fn pick(
        &self,
        count: usize,
        heads: &[usize],
        len: impl Fn(usize) -> usize,
        cost: impl Fn(usize) -> usize,
    ) -> Vec<([usize; 2], Vec<usize>)> {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut spread = |len: usize, count: usize| -> Vec<usize> {
            if len <= count {
                return (0..len).collect();
            }
            let between = (2..count).map(|_| rng.random_range(0..len));
            between.chain([0, len - 1]).collect::<BTreeSet<_>>().into_iter().collect()
        };
        let live: Vec<usize> =
            (0..self.sequences()).filter(|&sequence| len(sequence) > 0).collect();
        let longest = live.iter().map(|&sequence| cost(sequence)).max().unwrap_or(0);
        let head_cost = (longest * (self.k.shape()[3] + self.v.shape()[3])).max(1);
        let chosen = spread(live.len() * heads.len(), (BUDGET / head_cost).min(count / 4).max(4));
        let positions = |&index: &usize| {
            let sequence = live[index / heads.len()];
            (
                [sequence, heads[index % heads.len()]],
                spread(len(sequence), count.div_ceil(chosen.len())),
            )
        };
        chosen.iter().map(positions).collect()
    }
}
