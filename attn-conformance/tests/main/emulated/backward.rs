//! The backward pass from the saved output and LSE, one group of query heads at a time.

use std::f32::consts::LOG2_E;

use attn_api::backend::{BackwardCall, BackwardProblem, Sequence};
use attn_api::ir::{Point, Program, Scalar};
use attn_api::{DType, View, ViewMut};

use super::arithmetic::off_by;
use super::{Arithmetic, Fault::*, Kernel};

const HIDDEN: f32 = f32::NEG_INFINITY;

type Matrix = Vec<Vec<f32>>;

struct Pass<'a> {
    kernel: Kernel,
    problem: BackwardProblem,
    tensors: Vec<View<'a>>,
    /// Whether sums run from their last term, as those of atomic additions may.
    is_reversed: bool,
    d_sinks: Vec<f32>,
    /// Row-major.
    d_tensors: Matrix,
}

/// What a row has besides its scores.
struct Row {
    sequence: Sequence,
    head: usize,
    row: usize,
    lse: f32,
    delta: f32,
    sink: f32,
}

fn transposed(matrix: &Matrix, columns: usize) -> Matrix {
    (0..columns).map(|column| matrix.iter().map(|row| row[column]).collect()).collect()
}

fn write_all(mut view: ViewMut<'_>, value: impl Fn(usize) -> f32) {
    let layout = view.layout();
    let [_, b, c, d] = layout.shape().try_into().unwrap();
    (0..layout.len())
        .for_each(|n| view.set([n / d / c / b, n / d / c % b, n / d % c, n % d], value(n)));
}

impl Kernel {
    pub fn run_backward(&mut self, mut call: BackwardCall<'_>, is_ordered: bool) {
        self.runs += 1;
        let problem = call.problem().clone();
        let sizes = problem.d_tensors().iter().map(|output| output.shape().iter().product());
        let mut pass = Pass {
            kernel: *self,
            tensors: call.tensors().to_vec(),
            is_reversed: !is_ordered && self.runs.is_multiple_of(2),
            d_sinks: vec![0.0; problem.q_heads()],
            d_tensors: sizes.map(|size| vec![0.0; size]).collect(),
            problem: problem.clone(),
        };
        let cleared = if self.has(SkipsUnusedKeys) { 1 } else { 3 };
        call.d_inputs().into_iter().take(cleared).for_each(|view| write_all(view, |_| 0.0));
        for sequence in problem.sequences() {
            (0..problem.kv_heads()).for_each(|kv_head| pass.group(&mut call, sequence, kv_head));
        }
        call.d_sinks().into_iter().for_each(|view| write_all(view, |head| pass.d_sinks[head]));
        for (view, sums) in call.d_tensors().into_iter().zip(&pass.d_tensors) {
            write_all(view, |place| sums[place]);
        }
    }
}

impl Pass<'_> {
    fn dot(&self, sum: f32, a: &[f32], b: &[f32]) -> f32 {
        let (arithmetic, dtype) = (self.kernel.arithmetic, self.problem.dtype());
        let add = |sum, (a, b)| arithmetic.dot(sum, a, b, dtype);
        let parts = a.chunks(128).zip(b.chunks(128));
        if self.is_reversed { parts.rev().fold(sum, add) } else { parts.fold(sum, add) }
    }

    fn group(&mut self, call: &mut BackwardCall<'_>, sequence: Sequence, kv_head: usize) {
        let (kernel, [q, k, v]) = (self.kernel, call.inputs());
        let (rows, keys, group) = (sequence.q_len(), sequence.kv_len(), self.problem.group_size());
        let (sizes, scale) = ([q, v].map(|view| view.layout().shape()[3]), self.problem.scale());
        let key_at =
            |key, feature| [sequence.kv_batch(), kv_head, sequence.kv_start() + key, feature];
        let load = |view: View<'_>, len, at: &dyn Fn(usize, usize) -> [usize; 4]| -> Matrix {
            let size = view.layout().shape()[3];
            (0..len).map(|n| (0..size).map(|feature| view.get(at(n, feature))).collect()).collect()
        };
        let [k, v] = [k, v].map(|view| load(view, keys, &key_at));
        let k_columns = transposed(&k, sizes[0]);
        let leftover = call.workspace().map_or(0.0, |scratch| scratch.as_view().get([0; 4]));
        let dq_start = if kernel.has(TrustsTheDqSum) { leftover } else { 0.0 };

        let mut sums = sizes.map(|size| vec![vec![0.0; size]; keys]);
        for head in kv_head * group..(kv_head + 1) * group {
            let at = |row, feature| [sequence.q_batch(), head, sequence.q_start() + row, feature];
            let out_head = match (self.problem.out_head(head), kernel.fault) {
                (Some(_), Some(IgnoresCompactGradients)) => head % self.problem.active_head_count(),
                (Some(out_head), _) => out_head,
                (None, Some(SumsInactiveHeads)) => head,
                (None, _) => continue,
            };
            let out_at =
                |row, feature| [sequence.q_batch(), out_head, sequence.q_start() + row, feature];
            let q = load(q, rows, &at);
            let [out, d_out] = [call.out(), call.d_out()].map(|view| load(view, rows, &out_at));
            let (mut weights, mut d_dots) = (Matrix::new(), Matrix::new());
            for row in 0..rows {
                let d_lse = call.d_lse().filter(|_| !kernel.has(IgnoresLseGradient));
                let delta = Arithmetic::Scalar.dot(0.0, &d_out[row], &out[row], DType::F32)
                    - d_lse.map_or(0.0, |d_lse| d_lse.get(out_at(row, 0)));
                let sink = call.sinks().map_or(HIDDEN, |sinks| sinks.get([0, head, 0, 0]));
                let totals =
                    Row { sequence, head, row, lse: call.lse().get(out_at(row, 0)), delta, sink };
                let (row_weights, row_d_dots) = self.row(&totals, [&q[row], &d_out[row]], [&k, &v]);
                for (feature, column) in k_columns.iter().enumerate() {
                    let dq = self.dot(dq_start, &row_d_dots, column) * scale;
                    call.d_inputs()[0].set(at(row, feature), dq);
                }
                weights.push(row_weights);
                d_dots.push(row_d_dots);
            }
            for (index, (left, right)) in [(d_dots, q), (weights, d_out)].iter().enumerate() {
                let (left, right) = (transposed(left, keys), transposed(right, sizes[index]));
                for (sums, left) in sums[index].iter_mut().zip(&left) {
                    for (sum, right) in sums.iter_mut().zip(&right) {
                        *sum = self.add_rows(*sum, left, right);
                    }
                }
            }
        }
        for (index, factor) in [scale, 1.0].into_iter().enumerate() {
            for (key, sums) in sums[index].iter().enumerate() {
                let view = &mut call.d_inputs()[1 + index];
                sums.iter().enumerate().for_each(|(f, sum)| view.set(key_at(key, f), sum * factor));
            }
        }
    }

    fn add_rows(&self, sum: f32, left: &[f32], right: &[f32]) -> f32 {
        let narrow = |x| match self.problem.dtype() {
            DType::F32 => Arithmetic::TensorCores.round_weight(x, DType::F16),
            dtype => Arithmetic::TensorCores.round_weight(x, dtype),
        };
        match self.kernel.fault {
            Some(OverwritesGroups) => self.dot(0.0, left, right),
            Some(SumsGradientsInHalf) => {
                left.iter().zip(right).fold(sum, |sum, (a, b)| narrow(sum + a * b))
            }
            _ => self.dot(sum, left, right),
        }
    }

    fn evaluate(&self, program: &Program, score: f32, at: &Point) -> Scalar {
        self.kernel.evaluate(program, score, at, &self.tensors)
    }

    fn float(&self, program: Option<&Program>, score: f32, at: &Point) -> Option<f32> {
        program.map(|program| f32::from_bits(self.evaluate(program, score, at).to_bits()))
    }

    /// The row's weights after dropout, and the gradients of its scaled dot products, both rounded.
    fn row(
        &mut self,
        row: &Row,
        [q, d_out]: [&[f32]; 2],
        [k, v]: [&Matrix; 2],
    ) -> (Vec<f32>, Vec<f32>) {
        let (kernel, problem) = (self.kernel, &self.problem);
        let point = |head, key| Point::new(problem, row.sequence, head, row.row, key);
        let position = row.row as i64 + i64::from(row.sequence.q_offset());
        let band = i64::from(problem.band().lower())..=i64::from(problem.band().upper());
        let is_kept = |key: usize| {
            let keeps =
                |mask| self.evaluate(mask, 0.0, &point(row.head, key)) == Scalar::Bool(true);
            band.contains(&(key as i64 - position)) && problem.mask().is_none_or(keeps)
        };
        // Each key's scaled dot product, and its score.
        let score = |key: usize| {
            let dot = is_kept(key).then(|| self.dot(0.0, q, &k[key]) * problem.scale());
            let changed =
                |dot| self.float(problem.score(), dot, &point(row.head, key)).unwrap_or(dot);
            dot.map_or((0.0, HIDDEN), |dot| (dot, changed(dot)))
        };
        let scores: Vec<(f32, f32)> = (0..k.len()).map(score).collect();

        let mut correction = 0.0;
        let is_large = row.lse.abs() >= self.problem.large_lse() || kernel.has(IgnoresTheGivenLse);
        if row.lse.is_finite() && is_large && !kernel.has(TrustsLargeLse) {
            let all = scores.iter().map(|&(_, score)| score).chain([row.sink]);
            correction = all.map(|score| (score - row.lse).exp()).sum::<f32>().ln();
        }
        let weight = |score: f32| match score {
            HIDDEN if !kernel.has(EmptyRowGradientIsNan) => 0.0,
            _ if is_large => (score - row.lse - correction).exp(),
            _ => off_by(2, score.mul_add(LOG2_E, -row.lse * LOG2_E).exp2()),
        };
        if !kernel.has(SkipsSinkOfEmptyRows) || scores.iter().any(|&(_, score)| score != HIDDEN) {
            self.d_sinks[row.head] -= weight(row.sink) * row.delta;
        }

        let (mut weights, mut d_dots) = (vec![0.0; k.len()], vec![0.0; k.len()]);
        for (key, &(dot, score)) in scores.iter().enumerate() {
            let is_lost = kernel.has(LosesOneScore) && (row.row, key) == (1024, 64);
            let (weight, at) = (weight(score), point(row.head, key));
            if is_lost || weight == 0.0 && !kernel.has(MultipliesHiddenSlopes) {
                continue;
            }
            let drawn_for = if kernel.has(RedrawsDropout) { 0 } else { row.head };
            let factor = kernel.dropout(problem, &point(drawn_for, key));
            let passed = if kernel.has(KeepsDroppedGradients) { 1.0 } else { factor };
            let d_score = weight * (passed * self.dot(0.0, d_out, &v[key]) - row.delta);
            let slope = problem.slope().filter(|_| !kernel.has(IgnoresTheSlope));
            let round = |x| kernel.arithmetic.round_weight(x, problem.dtype());
            weights[key] = round(weight * factor);
            d_dots[key] = round(d_score * self.float(slope, dot, &at).unwrap_or(1.0));
            for load in problem.loads() {
                let axes = load.index().iter().zip(problem.d_tensors()[load.output()].shape());
                let place = axes.fold(0, |place, (index, size)| {
                    let index = self.evaluate(index, dot, &at).to_bits().cast_signed();
                    place * size + (index.max(0) as usize).min(size - 1)
                });
                let term = d_score * self.float(load.slope(), dot, &at).unwrap_or(1.0);
                let sum = &mut self.d_tensors[load.output()][place];
                *sum = if kernel.has(OverwritesBiasGradient) { term } else { *sum + term };
            }
        }
        (weights, d_dots)
    }
}
