//! Sorts a batch's sequences by their number of queries, so that each gets the kernel that suits it.

use std::ops::RangeInclusive;

use attn_api::backend::{Problem, Sequence};
use attn_api::{Hints, Result};

use super::{DECODE_ROWS, Pass, SHORT_ROWS, Selection, Target, select_for};

/// A launch costs more than a few sequences with this many keys lose in the wrong kernel.
const FEW_KEYS: usize = 128;

/// The sequences that one kernel takes.
pub(crate) struct Class {
    pub(crate) selection: Selection,
    queries: RangeInclusive<usize>,
    /// Under batch invariance, padding must not move a sequence to another class.
    ignores_padding: bool,
}

impl Class {
    pub(crate) fn holds(&self, sequence: &Sequence) -> bool {
        self.queries.contains(&length(sequence, self.ignores_padding))
    }

    /// The most rows, padding included, that one of its sequences has if none has over `longest`.
    pub(crate) fn most_rows(&self, longest: usize) -> usize {
        if self.ignores_padding { longest } else { longest.min(*self.queries.end()) }
    }
}

fn length(sequence: &Sequence, ignores_padding: bool) -> usize {
    if ignores_padding { sequence.q_len() } else { sequence.rows() }
}

/// The most rows that a sequence of the plan can ever have.
pub(crate) fn longest_query(problem: &Problem, hints: &Hints) -> usize {
    hints.capacity().map_or(problem.longest_query(), |capacity| capacity.queries())
}

/// At least one class, with the shortest first. Every sequence is in exactly one.
pub(crate) fn classes(problem: &Problem, hints: &Hints, target: Target) -> Result<Vec<Class>> {
    let (is_invariant, longest) = (hints.is_batch_invariant(), longest_query(problem, hints));
    let is_forced = hints.family().is_some() || hints.tile().is_some();
    let ends = [DECODE_ROWS, SHORT_ROWS].map(|rows| rows / problem.group_size());
    let ends = ends.into_iter().filter(|_| is_invariant || !(is_forced || problem.is_uniform()));

    let mut classes: Vec<Class> = Vec::new();
    let mut start = 0;
    for end in ends.filter(|&end| end > 0).chain([usize::MAX]) {
        let is_last = end >= longest;
        let mut members = problem
            .sequences()
            .filter(|s| s.rows() > 0 && (start..=end).contains(&length(s, is_invariant)));
        let is_worth_a_launch = |s: Sequence| is_invariant || s.kv_len() > FEW_KEYS;
        if is_last || hints.capacity().is_some() || members.any(is_worth_a_launch) {
            let queries = if is_invariant { end } else { end.min(longest) };
            let selection = select_for(Pass::Forward(problem), hints, target, queries)?;
            // Neighbours with one kernel need only one launch.
            let same = |last: &mut Class| {
                last.selection.variant == selection.variant
                    && last.selection.tiling == selection.tiling
            };
            let first = classes.pop_if(same).map_or(start, |last| *last.queries.start());
            classes.push(Class { selection, queries: first..=end, ignores_padding: is_invariant });
            start = end.saturating_add(1);
        }
        if is_last {
            break;
        }
    }
    Ok(classes)
}

#[cfg(test)]
mod tests {
    use attn_api::{Attention, Capacity, DType, Layout, Tensors, View, ViewMut};

    use super::*;

    /// The family and tile rows that each of these numbers of queries gets, in groups of four heads.
    fn kernels(queries: &[usize], keys: usize, hints: &Hints) -> Vec<(&'static str, usize)> {
        let bounds = Vec::from_iter((0..=queries.len()).map(|n| queries[..n].iter().sum()));
        let layout = |shape: [usize; 4]| Layout::new(DType::BF16, &shape).unwrap();
        let q = layout([1, 4, bounds[queries.len()], 128]);
        let kv = View::placeholder(layout([queries.len(), 1, keys, 128]));
        let tensors = Tensors::new(View::placeholder(q), kv, kv, ViewMut::placeholder(q).unwrap());
        let problem = Problem::new(&Attention::new().ragged_queries(&bounds), tensors).unwrap();
        let classes = classes(&problem, hints, Target::typical(90)).unwrap();
        Vec::from_iter(problem.sequences().map(|sequence| {
            let holders = Vec::from_iter(classes.iter().filter(|class| class.holds(&sequence)));
            assert_eq!(holders.len(), 1);
            let variant = &holders[0].selection.variant;
            (variant.family.name(), variant.shape.rows)
        }))
    }

    #[test]
    fn each_sequence_of_a_mixed_batch_gets_its_own_kernel() {
        let (decode, run, prefill) = (("decode", 16), ("decode", 64), ("wgmma", 192));
        let (queries, apart) = ([1, 4, 5, 16, 17], [decode, decode, run, run, prefill]);
        assert_eq!(kernels(&queries, 4096, &Hints::new()), apart);
        assert_eq!(kernels(&queries, FEW_KEYS, &Hints::new()), [prefill; 5]);
        for hints in [
            Hints::new().with_batch_invariance(),
            Hints::new().with_capacity(Capacity::new(5, 99, 4096)),
        ] {
            assert_eq!(kernels(&queries, FEW_KEYS, &hints), apart);
        }
    }
}
