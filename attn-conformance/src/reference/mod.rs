//! Attention in f64, straight from its definition, with a bound on each result's error.
//!
//! It reads the [`Case`] alone, so it shares no lowering, mask or scheduling code with a backend.

mod block;
mod dropout;
mod gradients;
mod slopes;
#[cfg(test)]
mod tests;

use std::ops::Range;

use attn_api::internal::check_room;
use ndarray::{Array2, ArrayViewMut1, s};

use crate::tolerance::{self, F32_ROUNDING, Tolerance};
use crate::{Case, HostTensor, Position};
pub(crate) use dropout::Dropout;
pub(crate) use gradients::GradientReference;
use slopes::Stage;

/// Query rows whose scores are held at once.
const BLOCK_ROWS: usize = 64;

/// An exact value, and how far from it a result may be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub(crate) value: f64,
    pub(crate) allowed: f64,
}

impl Wanted {
    pub(crate) const fn exactly(value: f64) -> Self {
        Self { value, allowed: 0.0 }
    }
}

/// The right answer for some rows of the output.
#[derive(Default)]
pub(crate) struct Reference {
    /// Each row's batch, head and position in the output.
    pub(crate) rows: Vec<[usize; 3]>,
    /// `Dv` values for each row.
    pub(crate) out: Vec<Wanted>,
    pub(crate) lse: Vec<Wanted>,
    /// For each row, whether its top score may round by more than an ordinary one does.
    pub(crate) has_large_scores: Vec<bool>,
}

/// Where one sequence's queries, or its keys, lie in their tensor.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) batch: usize,
    pub(crate) start: usize,
    pub(crate) capacity: usize,
    pub(crate) len: usize,
}

impl Span {
    fn new(
        tensor: &HostTensor,
        bounds: &Option<Vec<usize>>,
        lens: &Option<Vec<usize>>,
        sequence: usize,
    ) -> Self {
        let (batch, start, end) = match bounds {
            Some(bounds) => (0, bounds[sequence], bounds[sequence + 1]),
            None => (sequence, 0, tensor.shape()[2]),
        };
        let capacity = end - start;
        Self { batch, start, capacity, len: lens.as_ref().map_or(capacity, |lens| lens[sequence]) }
    }

    /// Its positions in use, as a batch of one.
    pub(crate) fn cut(&self, tensor: &HostTensor) -> crate::Result<HostTensor> {
        let [_, heads, _, size] = tensor.four_axes();
        let source =
            |[_, head, position]: [usize; 3]| Some([self.batch, head, self.start + position]);
        tensor.gather([1, heads, self.len, size], source)
    }

    /// Some of its positions in one head, as rows of real values.
    fn rows(&self, tensor: &HostTensor, head: usize, which: &[usize], factor: f64) -> Array2<f64> {
        let size = tensor.shape()[3];
        let first = tensor.place(&[self.batch, head, 0, 0]) + self.start * size;
        let value = |(row, feature)| tensor.value(first + which[row] * size + feature) * factor;
        Array2::from_shape_fn((which.len(), size), |index: (usize, usize)| value(index))
    }
}

impl Case {
    pub(crate) fn sequences(&self) -> usize {
        self.options.q_bounds.as_ref().map_or(self.q.shape()[0], |bounds| bounds.len() - 1)
    }

    pub(crate) fn queries(&self, sequence: usize) -> Span {
        Span::new(&self.q, &self.options.q_bounds, &self.options.q_lens, sequence)
    }

    pub(crate) fn keys(&self, sequence: usize) -> Span {
        Span::new(&self.k, &self.options.kv_bounds, &self.options.kv_lens, sequence)
    }

    /// The position of one row's first score.
    pub(crate) fn position(&self, sequence: usize, head: usize, row: usize) -> Position {
        let [q_len, kv_len] = [self.queries(sequence), self.keys(sequence)].map(|s| s.len as i64);
        let offset = match self.options.q_offsets.as_deref() {
            None => kv_len - q_len,
            Some(&[offset]) => offset,
            Some(offsets) => offsets[sequence],
        };
        let kv_head = head / (self.q.shape()[1] / self.k.shape()[1]);
        let [batch, head, kv_head, row] = [sequence, head, kv_head, row].map(|n| n as i64);
        Position { batch, head, kv_head, q: row + offset, row, kv: 0, q_len, kv_len }
    }

    /// Whether every mask keeps this score.
    pub(crate) fn keeps(&self, at: Position) -> bool {
        let (options, index) = (&self.options, tensor_index(at));
        (!options.causal || at.kv <= at.q)
            && options.window_left.is_none_or(|left| at.q - at.kv <= left)
            && options.window_right.is_none_or(|right| at.kv - at.q <= right)
            && options.mask.as_ref().is_none_or(|mask| mask.at(&index) != 0.0)
            && options.key_padding.as_ref().is_none_or(|k| k.at(&[index[0], index[3]]) != 0.0)
            && options.bias.as_ref().is_none_or(|bias| bias.at(&index) != f64::NEG_INFINITY)
            && self.predicates.iter().all(|keeps| keeps(at))
    }

    /// Fails unless there is memory for the reference of one head, and if `is_whole` for every
    /// result's wanted value too.
    pub(crate) fn check_room_to_judge(&self, is_whole: bool) -> crate::Result<()> {
        let [features, rows] = [self.k.shape()[3] + self.v.shape()[3], self.q.shape()[2]];
        let (keys, passes) =
            (self.k.shape()[2].min(self.k.len()), 1 + usize::from(self.has_backward()));
        let head = keys * (3 * features + 6 * passes * rows.min(BLOCK_ROWS) + 4) * passes;
        let trained = self.trained().into_iter().filter(|_| self.has_backward());
        let results = trained.map(|(_, tensor)| 2 * tensor.len()).sum::<usize>();
        let [batch, heads, rows, size] = self.out_shape();
        let results = results + (batch * heads * rows).saturating_mul(size + 3);
        Ok(check_room(
            head.saturating_add(if is_whole { results.saturating_mul(6) } else { 0 }),
            size_of::<f64>(),
        )?)
    }

    fn real_scale(&self) -> f64 {
        self.options.scale.map_or((self.q.shape()[3] as f64).sqrt().recip(), f64::from)
    }

    fn sink(&self, head: usize) -> f64 {
        self.options.sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| sinks.value(head))
    }

    /// Takes a scaled dot product, and the bound on its error, through the score changes. `observe`
    /// is told what enters each stage that matters to a gradient.
    fn change_score(
        &self,
        mut score: f64,
        mut error: f64,
        at: Position,
        mut observe: impl FnMut(Stage<'_>, Wanted),
    ) -> (f64, f64) {
        let options = &self.options;
        if let Some(cap) = options.softcap.map(f64::from) {
            observe(Stage::Softcap(cap), Wanted { value: score, allowed: error });
            let tanh = (score / cap).tanh();
            let steepest = (1.0 - tanh * tanh + error / cap).min(1.0);
            score = cap * tanh;
            error = (error * steepest).min(2.0 * cap) + tolerance::SOFTCAP * score.abs();
        }
        if let Some(bias) = &options.bias {
            let place = bias.place(&tensor_index(at));
            observe(Stage::Bias(place), Wanted { value: score, allowed: error });
            score += bias.value(place);
            error += F32_ROUNDING * score.abs();
        }
        if let Some(slopes) = &options.alibi {
            let penalty = f64::from(slopes[at.head as usize]) * (at.q - at.kv).abs() as f64;
            score -= penalty;
            error += F32_ROUNDING * (2.0 * penalty.abs() + score.abs());
        }
        for change in &self.score_changes {
            let read = change.reads.as_ref().map(|(table, place)| (*table, place(at)));
            let entry = read.map_or(0.0, |(table, place)| self.tables[table].1.value(place));
            let apply = |score, entry| (change.apply)(score, entry, at);
            let input = Wanted { value: score, allowed: error };
            observe(Stage::Change { apply: &apply, entry, read }, input);
            let changed = apply(score, entry);
            let own_error = tolerance::SCORE_CHANGE * (1.0 + score.abs() + changed.abs());
            (score, error) = (changed, (apply(score + error, entry) - changed).abs() + own_error);
        }
        (score, error + tolerance::EXPONENT * score.abs())
    }
}

fn tensor_index(at: Position) -> [usize; 4] {
    [at.batch, at.head, at.row, at.kv].map(|n| n as usize)
}

impl Reference {
    /// Every row of a valid case.
    pub(crate) fn whole(case: &Case) -> Self {
        let mut reference = Self::default();
        for sequence in (0..case.sequences()).filter(|&n| case.queries(n).capacity > 0) {
            let rows: Vec<usize> = (0..case.queries(sequence).capacity).collect();
            (0..case.q.shape()[1]).for_each(|head| reference.add(case, sequence, head, &rows));
        }
        reference
    }

    /// Adds some rows of one head of one sequence, given in rising order.
    pub(crate) fn add(&mut self, case: &Case, sequence: usize, head: usize, rows: &[usize]) {
        let (queries, is_active) = (case.queries(sequence), case.is_active(head));
        if !is_active && case.options.is_compact {
            return;
        }
        let in_use = rows.partition_point(|&row| is_active && row < queries.len);
        let (used, padding) = rows.split_at(in_use);
        if !used.is_empty() {
            let head = Head::new(case, sequence, head);
            used.chunks(BLOCK_ROWS).for_each(|block| head.attend(block, self));
        }
        self.lse.extend(padding.iter().map(|_| Wanted::exactly(f64::NEG_INFINITY)));
        self.has_large_scores.resize(self.lse.len(), false);
        self.out.resize(self.lse.len() * case.v.shape()[3], Wanted::exactly(0.0));
        let head = case.out_head(head);
        self.rows.extend(rows.iter().map(|row| [queries.batch, head, queries.start + row]));
    }
}

/// One query head of one sequence, with its keys and values.
struct Head<'c> {
    case: &'c Case,
    sequence: usize,
    head: usize,
    tolerance: Tolerance,
    q_factor: f64,
    sink: f64,
    k: Array2<f64>,
    v: Array2<f64>,
    k_sizes: Array2<f64>,
    v_sizes: Array2<f64>,
}

/// What the softmax of one row leaves besides its weights.
struct RowTotals {
    lse: Wanted,
    /// The output's error, as a multiple of its own size.
    relative_error: f64,
    is_empty: bool,
    is_large: bool,
}

impl<'c> Head<'c> {
    fn new(case: &'c Case, sequence: usize, head: usize) -> Self {
        let (options, head_size) = (&case.options, case.q.shape()[3]);
        let kv_head = case.position(sequence, head, 0).kv_head as usize;
        let factor = |input: usize, head| {
            options.input_scales.as_ref().map_or(1.0, |all| all[input].at(&[sequence, head]))
        };
        let keys = case.keys(sequence);
        let used: Vec<usize> = (0..keys.len).collect();
        let mut k = keys.rows(&case.k, kv_head, &used, factor(1, kv_head));
        let mut v = keys.rows(&case.v, kv_head, &used, factor(2, kv_head));
        for (codes, scales) in [&mut k, &mut v].into_iter().zip(options.kv_scales.iter().flatten())
        {
            for (key, mut row) in codes.rows_mut().into_iter().enumerate() {
                row *= scales.at(&[keys.batch, kv_head, keys.start + key, 0]);
            }
        }
        Self {
            case,
            sequence,
            head,
            tolerance: Tolerance::new(case.q.dtype(), case.out_dtype, head_size),
            q_factor: case.real_scale() * factor(0, head),
            sink: case.sink(head),
            k_sizes: k.mapv(f64::abs),
            v_sizes: v.mapv(f64::abs),
            k,
            v,
        }
    }

    fn attend(&self, rows: &[usize], reference: &mut Reference) {
        let case = self.case;
        let starts: Vec<Position> =
            rows.iter().map(|&row| case.position(self.sequence, self.head, row)).collect();
        let kept = Array2::from_shape_fn((rows.len(), self.k.nrows()), |(row, key)| {
            case.keeps(Position { kv: key as i64, ..starts[row] })
        });
        let keys = seen_keys(&kept);
        let seen = s![keys.clone(), ..];

        let q = case.queries(self.sequence).rows(&case.q, self.head, rows, self.q_factor);
        let mut scores = q.dot(&self.k.slice(seen).t());
        let mut errors = q.mapv(f64::abs).dot(&self.k_sizes.slice(seen).t());
        for ((row, column), score) in scores.indexed_iter_mut() {
            let (key, error) = (keys.start + column, &mut errors[[row, column]]);
            let at = Position { kv: key as i64, ..starts[row] };
            (*score, *error) = match kept[[row, key]] {
                true => case.change_score(*score, *error * self.tolerance.dot, at, |_, _| {}),
                false => (f64::NEG_INFINITY, 0.0),
            };
        }

        let pairs = scores.rows_mut().into_iter().zip(errors.rows_mut());
        let totals: Vec<RowTotals> = pairs.map(|(row, errors)| self.softmax(row, errors)).collect();
        if let Some(dropout) = case.options.dropout {
            for ((row, column), weight) in scores.indexed_iter_mut() {
                let at = Position { kv: (keys.start + column) as i64, ..starts[row] };
                let factor = dropout.factor(at);
                *weight *= factor;
                errors[[row, column]] *= factor;
            }
        }
        let (out, errors) =
            (scores.dot(&self.v.slice(seen)), errors.dot(&self.v_sizes.slice(seen)));
        for (row, totals) in totals.into_iter().enumerate() {
            let wanted = |(&value, &error): (&f64, &f64)| {
                let error = error + totals.relative_error * value.abs();
                let inexact = Wanted { value, allowed: self.tolerance.output(value, error) };
                if totals.is_empty { Wanted::exactly(0.0) } else { inexact }
            };
            reference.out.extend(out.row(row).iter().zip(errors.row(row)).map(wanted));
            reference.lse.push(totals.lse);
            reference.has_large_scores.push(totals.is_large);
        }
    }

    /// Turns scores into weights, and the scores' errors into each value's share of the output's.
    fn softmax(&self, mut scores: ArrayViewMut1<f64>, mut errors: ArrayViewMut1<f64>) -> RowTotals {
        let keys = scores.iter().filter(|&&score| score != f64::NEG_INFINITY).count();
        let sink_error = tolerance::EXPONENT * self.sink.abs().min(f64::MAX);
        // The sink is one more score, with no value.
        let all = scores.iter().copied().zip(errors.iter().copied());
        let all = all.chain([(self.sink, sink_error)]).enumerate();
        let (top, (max, top_error)) = all.max_by(|a, b| a.1.0.total_cmp(&b.1.0)).expect("the sink");
        if keys == 0 {
            scores.fill(0.0);
            errors.fill(0.0);
            let allowed = if max.is_finite() { Tolerance::lse(max, 0) } else { 0.0 };
            let lse = Wanted { value: self.sink, allowed };
            return RowTotals { lse, relative_error: 0.0, is_empty: true, is_large: false };
        }

        // Only differences of scores count, so the top score's error moves to all the others.
        let (mut sum, mut least_sum) = (0.0, 0.0);
        let mut weigh = |index: usize, score: f64, error: f64| {
            if score == f64::NEG_INFINITY {
                return (0.0, 0.0);
            }
            let is_exact = index == top || self.case.has_separate_scores;
            let error = if is_exact { 0.0 } else { error + top_error };
            let weight = (score - max).exp();
            sum += weight;
            least_sum += weight * (1.0 - error).max(0.0);
            let growth = match error < 1.0 {
                true => weight * error * (1.0 + error),
                false => (score - max + error).exp(),
            };
            (weight, growth)
        };
        for (index, (score, error)) in scores.iter_mut().zip(&mut errors).enumerate() {
            (*score, *error) = weigh(index, *score, *error);
        }
        let (_, sink_growth) = weigh(scores.len(), self.sink, sink_error);

        let summing = self.tolerance.sum(keys) / 2.0;
        let mut drift = (sink_growth / least_sum).min(1.0);
        for (weight, error) in scores.iter_mut().zip(&mut errors) {
            let shift = (*error / least_sum).min(1.0);
            let rounding = self.tolerance.weight.error(*weight).min(*weight);
            drift += shift;
            *weight /= sum;
            *error = shift + rounding / sum + summing * *weight;
        }
        let lse = max + sum.ln();
        let lse = Wanted { value: lse, allowed: Tolerance::lse(lse, keys) + top_error + drift };
        let is_large = top_error > tolerance::ORDINARY_SCORE * self.tolerance.dot;
        RowTotals { lse, relative_error: drift + summing, is_empty: false, is_large }
    }
}

/// The keys from the first to the last that any row keeps.
fn seen_keys(kept: &Array2<bool>) -> Range<usize> {
    let is_seen = |key: &usize| kept.column(*key).iter().any(|&kept| kept);
    let start = (0..kept.ncols()).find(is_seen).unwrap_or(0);
    start..(0..kept.ncols()).rfind(is_seen).map_or(start, |last| last + 1)
}
