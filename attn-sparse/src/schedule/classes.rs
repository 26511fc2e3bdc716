//! Sorts a batch's sequences by their number of queries, so that each gets the kernel that suits it.

use std::ops::RangeInclusive;

use attn_api::backend::{Problem, Sequence};

/// The sequences whose number of queries lies in a range.
#[derive(Clone, Debug)]
pub struct Class {
    queries: RangeInclusive<usize>,
    ignores_padding: bool,
}

impl Class {
    /// One class for each of the rising `limits` on the rows that share a sequence's keys, if a
    /// query fits it, and one for the rest. Under batch invariance padding must be ignored, so that
    /// it moves no sequence to another class.
    pub fn all(problem: &Problem, limits: &[usize], ignores_padding: bool) -> Vec<Self> {
        let ends = limits.iter().map(|rows| rows / problem.group_size()).filter(|&end| end > 0);
        let (mut classes, mut start) = (Vec::new(), 0);
        for end in ends.chain([usize::MAX]) {
            classes
                .extend((start <= end).then_some(Self { queries: start..=end, ignores_padding }));
            start = end.saturating_add(1);
        }
        classes
    }

    /// The most queries that a member may have.
    pub fn most_queries(&self) -> usize {
        *self.queries.end()
    }

    /// The most rows, padding included, that a member has if no sequence has over `longest`.
    pub fn most_rows(&self, longest: usize) -> usize {
        if self.ignores_padding { longest } else { longest.min(self.most_queries()) }
    }

    /// Whether a sequence is a member.
    pub fn holds(&self, sequence: &Sequence) -> bool {
        self.queries.contains(&if self.ignores_padding {
            sequence.q_len()
        } else {
            sequence.rows()
        })
    }

    /// The members that have rows to write.
    pub fn members(&self, problem: &Problem) -> impl Iterator<Item = Sequence> {
        problem.sequences().filter(|sequence| sequence.rows() > 0 && self.holds(sequence))
    }

    /// This class and a longer one, with all between them.
    #[must_use]
    pub fn through(&self, longer: &Self) -> Self {
        Self { queries: *self.queries.start()..=longer.most_queries(), ..*self }
    }
}
