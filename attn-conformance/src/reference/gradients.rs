//! Sums the blocks' terms into the gradients of the inputs.

use ndarray::s;

use super::block::{Inexact, Keys};
use super::{BLOCK_ROWS, Span, Wanted};
use crate::case::Trained;
use crate::tolerance::{Rounding, Tolerance};
use crate::{Case, HostTensor, Outputs};

/// Wanted elements, each with its row-major place.
type Elements = Vec<(usize, Wanted)>;

/// The right answer for some elements of each gradient.
pub(crate) struct GradientReference {
    /// `dq`, `dk` and `dv` come first.
    pub(crate) gradients: Vec<(&'static str, Elements)>,
}

/// The terms of one element of the gradient of a bias, a sink or a table.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    error: f64,
    size: f64,
    terms: usize,
}

impl Sum {
    fn add(&mut self, term: Wanted) {
        self.value += term.value;
        self.error += term.allowed;
        self.size += term.value.abs();
        self.terms += 1;
    }

    fn wanted(self, case: &Case, trained: &HostTensor) -> Wanted {
        let tolerance = Tolerance::new(case.q.dtype(), trained.dtype(), 0);
        let error = self.error + tolerance.sum(self.terms) * (self.size + self.value.abs()) / 2.0;
        Wanted { value: self.value, allowed: tolerance.output(self.value, error) }
    }
}

impl GradientReference {
    /// Of `dq`, `dk` and `dv`, with no elements yet.
    pub(crate) fn empty() -> Self {
        let names = [Trained::Q, Trained::K, Trained::V].map(Trained::name);
        Self { gradients: names.map(|name| (name, Vec::new())).into() }
    }

    /// Every element of every gradient of a valid case, whose forward pass gave `forward`.
    pub(crate) fn whole(case: &Case, forward: &Outputs) -> Self {
        let trained = case.trained();
        let (inputs, options) = trained.split_at(3);
        let mut sums: Vec<_> = options.iter().map(|(_, t)| vec![Sum::default(); t.len()]).collect();
        let mut add = |which, place: usize, term| {
            if let Some(index) = options.iter().position(|(trained, _)| *trained == which) {
                sums[index][place].add(term);
            }
        };
        let mut reference = Self::empty();
        for sequence in (0..case.sequences()).filter(|&n| case.queries(n).len > 0) {
            let keys: Vec<usize> = (0..case.keys(sequence).len).collect();
            for kv_head in 0..case.k.shape()[1] {
                reference.add_group(case, forward, [sequence, kv_head], &keys, &mut add);
            }
        }
        // What no sequence uses has a gradient of exactly 0.
        for ((_, elements), (_, input)) in reference.gradients.iter_mut().zip(inputs) {
            let mut all: Elements = (0..input.len()).map(|n| (n, Wanted::exactly(0.0))).collect();
            elements.iter().for_each(|&element| all[element.0] = element);
            *elements = all;
        }
        for ((which, tensor), sums) in options.iter().zip(sums) {
            let elements = sums.into_iter().map(|sum| sum.wanted(case, tensor)).enumerate();
            reference.gradients.push((which.name(), elements.collect()));
        }
        reference
    }

    /// The elements of the gradient of this name.
    pub(crate) fn of(&self, name: &str) -> &[(usize, Wanted)] {
        let found = self.gradients.iter().find(|(listed, _)| *listed == name);
        found.map_or(&[], |(_, elements)| elements)
    }

    /// Adds `dq` for some used rows of one query head.
    pub(crate) fn add_rows(
        &mut self,
        case: &Case,
        forward: &Outputs,
        [sequence, head]: [usize; 2],
        rows: &[usize],
    ) {
        let which: Vec<usize> = (0..case.keys(sequence).len).collect();
        let kv_head = case.position(sequence, head, 0).kv_head as usize;
        let keys = Keys::new(case, forward, [sequence, kv_head], &which);
        let summing = keys.tolerance.sum(which.len()) / 2.0;
        for rows in rows.chunks(BLOCK_ROWS) {
            let block = keys.block(head, rows, |_, _, _| {});
            let dq = block.d_dots.dot(keys.k.slice(s![block.seen, ..]), summing);
            self.push(0, &case.q, (case.queries(sequence), head, rows), &dq, summing);
        }
    }

    /// Adds `dk` and `dv` for some used keys of one head, and `dq` too if those are all the keys.
    ///
    /// With fewer, each row's LSE and output are taken from `forward`, which keeps the cost linear.
    pub(crate) fn add_group(
        &mut self,
        case: &Case,
        forward: &Outputs,
        [sequence, kv_head]: [usize; 2],
        which: &[usize],
        mut add: impl FnMut(Trained, usize, Wanted),
    ) {
        let keys = Keys::new(case, forward, [sequence, kv_head], which);
        let (queries, group) = (case.queries(sequence), case.q.shape()[1] / case.k.shape()[1]);
        let rows: Vec<usize> = (0..queries.len).collect();
        let [over_keys, over_rows] =
            [which.len(), group * rows.len()].map(|terms| keys.tolerance.sum(terms) / 2.0);
        let mut sums = [&case.k, &case.v].map(|t| Inexact::zeros((which.len(), t.shape()[3])));
        for head in (kv_head * group..(kv_head + 1) * group).filter(|&head| case.is_active(head)) {
            for rows in rows.chunks(BLOCK_ROWS) {
                let block = keys.block(head, rows, &mut add);
                let seen = s![block.seen, ..];
                if which.len() == case.keys(sequence).len {
                    let dq = block.d_dots.dot(keys.k.slice(seen), over_keys);
                    self.push(0, &case.q, (queries, head, rows), &dq, over_keys);
                }
                let factors = [(block.d_dots, block.q), (block.weights, block.d_out)];
                for (sum, (left, right)) in sums.iter_mut().zip(factors) {
                    let part = left.transposed().dot(right.view(), over_rows);
                    sum.values.slice_mut(seen).scaled_add(1.0, &part.values);
                    sum.errors.slice_mut(seen).scaled_add(1.0, &part.errors);
                }
            }
        }
        let place = (case.keys(sequence), kv_head, which);
        self.push(1, &case.k, place, &sums[0], over_rows);
        self.push(2, &case.v, place, &sums[1], over_rows);
    }

    /// Appends finished rows to the gradient of `input`, which is the `index`-th.
    fn push(
        &mut self,
        index: usize,
        input: &HostTensor,
        (span, head, rows): (Span, usize, &[usize]),
        found: &Inexact,
        summing: f64,
    ) {
        let rounding = Rounding::to(input.dtype());
        let elements = found.values.indexed_iter().map(|((row, feature), &value)| {
            let error = found.errors[[row, feature]] + summing * value.abs();
            let place = input.place(&[span.batch, head, span.start + rows[row], feature]);
            (place, Wanted { value, allowed: rounding.after(value, error) })
        });
        self.gradients[index].1.extend(elements);
    }
}
