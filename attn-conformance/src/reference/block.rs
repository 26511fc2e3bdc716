//! The gradient of each score in a block of rows, with a bound on a correct kernel's error in it.
//!
//! With weights `p`, dropout's factors `m`, and `delta = dO . O - dLSE`, a score's gradient is
//! `p (m dO . v - delta)`. A kernel takes `p` and `delta` from the forward pass's rounded results.
//! Those are judged by themselves, so the bounds here allow for the errors that they really have.

use std::ops::Range;

use ndarray::{Array2, ArrayView1, ArrayView2, Axis, s};

use super::slopes::Slopes;
use super::{Wanted, seen_keys};
use crate::case::Trained;
use crate::tolerance::{EXPONENT, F32_ROUNDING, LARGE_LSE, RECOMPUTING, Tolerance};
use crate::{Case, Outputs, Position};

/// Exact values, and how far from each a kernel's may be.
pub(super) struct Inexact {
    pub(super) values: Array2<f64>,
    pub(super) errors: Array2<f64>,
}

impl Inexact {
    pub(super) fn zeros(shape: (usize, usize)) -> Self {
        Self { values: Array2::zeros(shape), errors: Array2::zeros(shape) }
    }

    fn set(&mut self, index: [usize; 2], wanted: Wanted) {
        (self.values[index], self.errors[index]) = (wanted.value, wanted.allowed);
    }

    pub(super) fn transposed(self) -> Self {
        Self { values: self.values.reversed_axes(), errors: self.errors.reversed_axes() }
    }

    /// The product with exact numbers, where summing loses `summing` of each term.
    pub(super) fn dot(&self, other: ArrayView2<f64>, summing: f64) -> Self {
        let errors = &self.errors + &self.values.mapv(|value| summing * value.abs());
        Self { values: self.values.dot(&other), errors: errors.dot(&other.mapv(f64::abs)) }
    }
}

/// Some keys and values of one head of one sequence.
pub(super) struct Keys<'c> {
    case: &'c Case,
    forward: &'c Outputs,
    sequence: usize,
    /// Their indices in the sequence.
    which: &'c [usize],
    pub(super) k: Array2<f64>,
    v: Array2<f64>,
    pub(super) tolerance: Tolerance,
    /// The error of a dot product over `Dv`, relative to the sum of its terms' sizes.
    value_dot: f64,
}

/// Some rows of one query head, against the keys that they see.
pub(super) struct Block {
    /// Of the [`Keys`].
    pub(super) seen: Range<usize>,
    pub(super) q: Array2<f64>,
    pub(super) d_out: Array2<f64>,
    /// After dropout, as they enter the product that gives `dv`.
    pub(super) weights: Inexact,
    /// The gradients of the unscaled dot products, as they enter those that give `dq` and `dk`.
    pub(super) d_dots: Inexact,
}

/// What a row's gradients need of its whole softmax.
struct RowTotals {
    /// Kept apart from `log_sum`, which even f64 would lose beside `f32::MIN`.
    max: f64,
    log_sum: f64,
    lse_error: f64,
    delta: Wanted,
}

impl RowTotals {
    fn weight(&self, score: f64, score_error: f64) -> Wanted {
        let (exponent, error) = (score - self.max - self.log_sum, score_error + self.lse_error);
        let value = exponent.exp();
        let small = error < 1.0;
        let allowed = if small { value * error * (1.0 + error) } else { (exponent + error).exp() };
        Wanted { value, allowed }
    }
}

impl<'c> Keys<'c> {
    pub(super) fn new(
        case: &'c Case,
        forward: &'c Outputs,
        [sequence, kv_head]: [usize; 2],
        which: &'c [usize],
    ) -> Self {
        let [k, v] =
            [&case.k, &case.v].map(|all| case.keys(sequence).rows(all, kv_head, which, 1.0));
        let tolerance = |size| Tolerance::new(case.q.dtype(), case.q.dtype(), size);
        let (tolerance, value_dot) = (tolerance(k.ncols()), tolerance(v.ncols()).dot);
        Self { case, forward, sequence, which, k, v, tolerance, value_dot }
    }

    /// `add` gets each term of the gradient of a bias, a sink or a table, with its row-major place.
    pub(super) fn block(
        &self,
        head: usize,
        rows: &[usize],
        mut add: impl FnMut(Trained, usize, Wanted),
    ) -> Block {
        let (case, queries) = (self.case, self.case.queries(self.sequence));
        let starts: Vec<Position> =
            rows.iter().map(|&row| case.position(self.sequence, head, row)).collect();
        let at = |row: usize, key: usize| Position { kv: self.which[key] as i64, ..starts[row] };
        let shape = (rows.len(), self.which.len());
        let kept = Array2::from_shape_fn(shape, |(row, key)| case.keeps(at(row, key)));
        let seen = seen_keys(&kept);

        let arriving = case.options.d_out.as_ref().expect("the case has a backward pass");
        let (q, out_head) = (queries.rows(&case.q, head, rows, 1.0), case.out_head(head));
        let [d_out, out] =
            [arriving, &self.forward.out].map(|all| queries.rows(all, out_head, rows, 1.0));
        let product = |left: &Array2<f64>, right: &Array2<f64>, factor: f64, relative: f64| {
            let right = right.slice(s![seen.clone(), ..]).reversed_axes();
            let sizes = left.mapv(f64::abs).dot(&right.mapv(f64::abs));
            Inexact { values: left.dot(&right) * factor, errors: sizes * factor.abs() * relative }
        };
        let scale = case.real_scale();
        let dots = product(&q, &self.k, scale, self.tolerance.dot);
        let mut d_weights = product(&d_out, &self.v, 1.0, self.value_dot);

        let shape = dots.values.dim();
        let (mut scores, mut factors) = (Inexact::zeros(shape), Array2::ones(shape));
        for ((row, column), &dot) in dots.values.indexed_iter() {
            let (index, key) = ([row, column], seen.start + column);
            let (value, error) = match kept[[row, key]] {
                true => case.change_score(dot, dots.errors[index], at(row, key), |_, _| {}),
                false => (f64::NEG_INFINITY, 0.0),
            };
            let is_exact = case.has_separate_scores || value == f64::NEG_INFINITY;
            scores.set(index, Wanted { value, allowed: if is_exact { 0.0 } else { error } });
            if let Some(dropout) = case.options.dropout {
                factors[index] = dropout.factor(at(row, key));
            }
        }
        d_weights.values *= &factors;
        d_weights.errors *= &factors;

        let (mut weights, mut d_dots) = (Inexact::zeros(shape), Inexact::zeros(shape));
        let mut slopes = Slopes::new();
        for (row, row_scores) in scores.values.axis_iter(Axis(0)).enumerate() {
            let place = [queries.batch, out_head, queries.start + rows[row]];
            let mut totals = self.forward_totals(place, d_out.row(row), out.row(row));
            if self.which.len() == case.keys(self.sequence).len {
                let (errors, d_weights) = (scores.errors.row(row), d_weights.values.row(row));
                self.make_exact(&mut totals, (head, place), row_scores, errors, d_weights);
            }
            if case.sink(head) != f64::NEG_INFINITY {
                let minus_delta = Wanted { value: -totals.delta.value, ..totals.delta };
                let error = EXPONENT * case.sink(head).abs().min(LARGE_LSE);
                add(Trained::Sinks, head, totals.weight(case.sink(head), error).times(minus_delta));
            }
            for (column, &score) in row_scores.iter().enumerate() {
                if score == f64::NEG_INFINITY {
                    continue;
                }
                let index = [row, column];
                let weight = totals.weight(score, scores.errors[index]);
                let d_score = weight.times(Wanted {
                    value: d_weights.values[index] - totals.delta.value,
                    allowed: d_weights.errors[index] + totals.delta.allowed,
                });
                slopes.reset();
                let (dot, error) = (dots.values[index], dots.errors[index]);
                let follow = |stage: super::Stage<'_>, input| slopes.follow(stage, input);
                case.change_score(dot, error, at(row, seen.start + column), follow);
                for &(trained, place, slope) in &slopes.by_element {
                    add(trained, place, d_score.times(slope));
                }
                weights.set(index, self.rounded(weight, factors[index]));
                d_dots.set(index, self.rounded(d_score.times(slopes.by_dot), scale));
            }
        }
        Block { seen, q, d_out, weights, d_dots }
    }

    /// Rounded to the inputs' type, before or after its product with `factor`.
    fn rounded(&self, number: Wanted, factor: f64) -> Wanted {
        let product = number.times(Wanted::exactly(factor));
        let size = |number: Wanted| number.value.abs() + number.allowed;
        let before = self.tolerance.weight.error(size(number)) * factor.abs();
        let rounding = self.tolerance.weight.error(size(product)).max(before).min(size(product));
        Wanted { allowed: product.allowed + rounding, ..product }
    }

    fn d_lse(&self, place: [usize; 3]) -> f64 {
        self.case.options.d_lse.as_ref().map_or(0.0, |d_lse| d_lse.at(&place))
    }

    /// The totals that the forward pass's results give. With only some keys, there are no others.
    fn forward_totals(
        &self,
        place: [usize; 3],
        d_out: ArrayView1<f64>,
        out: ArrayView1<f64>,
    ) -> RowTotals {
        let lse = self.forward.lse.as_ref().expect("a backward pass has the LSE").at(&place);
        let sizes: f64 = d_out.iter().zip(out).map(|(a, b)| (a * b).abs()).sum();
        let d_lse = self.d_lse(place);
        let allowed = self.value_dot * sizes + EXPONENT * d_lse.abs();
        RowTotals {
            max: lse,
            log_sum: 0.0,
            lse_error: RECOMPUTING + 2.0 * EXPONENT * lse.abs().min(LARGE_LSE),
            delta: Wanted { value: d_out.dot(&out) - d_lse, allowed },
        }
    }

    /// Puts the exact totals in place of the forward pass's, and allows for the difference.
    fn make_exact(
        &self,
        totals: &mut RowTotals,
        (head, place): (usize, [usize; 3]),
        scores: ArrayView1<f64>,
        score_errors: ArrayView1<f64>,
        d_weights: ArrayView1<f64>,
    ) {
        let sink = self.case.sink(head);
        let max = scores.fold(sink, |max, &score| max.max(score));
        if max == f64::NEG_INFINITY {
            return;
        }
        let weights = scores.mapv(|score| (score - max).exp());
        let sum = weights.sum() + (sink - max).exp();
        let delta = weights.dot(&d_weights) / sum - self.d_lse(place);
        let given_error = (totals.max - max - sum.ln()).abs();
        // A kernel may also sum the row again, and must where the LSE has swallowed the sum.
        let own_error = weights.dot(&score_errors) / sum + F32_ROUNDING * scores.len() as f64 / 2.0;
        let is_trusted = totals.max.abs() < LARGE_LSE;
        *totals = RowTotals {
            max,
            log_sum: sum.ln(),
            lse_error: totals.lse_error + own_error + if is_trusted { given_error } else { 0.0 },
            delta: Wanted {
                value: delta,
                allowed: totals.delta.allowed + (totals.delta.value - delta).abs(),
            },
        };
    }
}
