//! Evaluates a job in f64, a point at a time.

use attn_api::DType;
use attn_api::backend::fusion::{Access, Job, Reduction, Step};
use attn_api::ir::{BinaryOp, Scalar, UnaryOp};

use super::{FusedCase, Outcome, PERIOD, decode, encode};

/// Past this many steps and terms, rows are sampled.
const MOST_WORK: usize = 1 << 23;
/// What f32 arithmetic may lose, as a share of an output's largest value.
const ARITHMETIC_ERROR: f64 = 1e-5;

struct Reference<'a> {
    job: &'a Job,
    /// One period of each input.
    inputs: Vec<Vec<f64>>,
    point: Vec<usize>,
    /// Integers and booleans are exact in these. Reductions keep theirs from pass to pass.
    values: Vec<f64>,
}

impl Reference<'_> {
    fn index(&self, access: &Access) -> usize {
        access.offset() + self.point.iter().zip(access.strides()).map(|(a, b)| a * b).sum::<usize>()
    }

    fn read(&self, access: &Access, depth: usize) -> f64 {
        let index = self.index(access) + depth * access.depth().1;
        access.tensor().map_or(f64::from(index as i32), |input| self.inputs[input][index % PERIOD])
    }

    fn evaluate(&mut self, mut point: usize) {
        let job = self.job;
        for (index, size) in self.point.iter_mut().zip(job.shape()).rev() {
            (*index, point) = (point % size, point / size);
        }
        let number = |scalar| match scalar {
            Scalar::F32(value) => f64::from(value),
            other => other.to_bits().cast_signed().into(),
        };
        for (index, &step) in job.program().steps().iter().enumerate() {
            let mut inputs = step.inputs().map(|input| self.values[input.index()]);
            let [a, b, c] = [(); 3].map(|()| inputs.next().unwrap_or(0.0));
            drop(inputs);
            self.values[index] = match step {
                Step::Read(read, _) => self.read(&job.reads()[read], 0),
                Step::Gather(read, _) => {
                    let table = &job.reads()[read];
                    self.read(table, (a as usize).min(table.depth().0 - 1))
                }
                Step::Product => {
                    let [left, right] = job.factors().expect("the job was checked");
                    (0..left.depth().0).map(|k| self.read(left, k) * self.read(right, k)).sum()
                }
                Step::Constant(value) => number(value),
                Step::Parameter(index, _) => number(job.parameters()[index]),
                Step::Unary(UnaryOp::Exp, _) => a.exp(),
                Step::Unary(UnaryOp::Sqrt, _) => a.sqrt(),
                Step::Unary(UnaryOp::Tanh, _) => a.tanh(),
                Step::Unary(UnaryOp::ToF32, _) => a,
                Step::Binary(BinaryOp::Add, ..) => a + b,
                Step::Binary(BinaryOp::Sub, ..) => a - b,
                Step::Binary(BinaryOp::Mul, ..) => a * b,
                Step::Binary(BinaryOp::Div, ..) => a / b,
                Step::Select(..) => [c, b][usize::from(a != 0.0)],
                Step::Activate(activation, _) => activation.apply(a),
                Step::Round(dtype, _) => decode(dtype, &encode(dtype, a as f32), 0),
                Step::Reduce(..) => continue,
                other => unreachable!("no case has {other:?}"),
            };
        }
    }

    fn reduce(&mut self, row: usize) {
        let (program, columns) = (self.job.program(), self.job.columns());
        for (index, &step) in program.steps().iter().enumerate() {
            let Step::Reduce(reduction, input) = step else { continue };
            let terms = (row * columns..(row + 1) * columns).map(|point| {
                self.evaluate(point);
                self.values[input.index()]
            });
            self.values[index] = match reduction {
                Reduction::Sum => terms.sum(),
                _ => terms.fold(f64::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b }),
            };
        }
    }
}

/// Evenly spaced numbers below `count`, with the first and the last, and about `most` in all.
fn sample(count: usize, most: usize) -> impl Iterator<Item = usize> {
    (0..count - 1).step_by(count.div_ceil(most.max(1)) | 1).chain([count - 1])
}

pub(super) fn judge(case: &FusedCase, outputs: &[Vec<u8>]) -> Outcome<()> {
    let job = &case.job()?;
    let period = |tensor: usize| {
        let (dtype, bytes) = (case.tensors[tensor].dtype(), case.period(tensor));
        (0..bytes.len() / dtype.size()).map(|index| decode(dtype, &bytes, index)).collect()
    };
    let (steps, columns) = (job.program().steps().len(), job.columns());
    let (inputs, point) = ((0..case.inputs).map(period).collect(), job.shape().into());
    let mut reference = Reference { job, inputs, point, values: vec![0.0; steps] };
    let most_points = MOST_WORK / (steps + job.factors().map_or(0, |[left, _]| left.depth().0));

    let mut expected = vec![Vec::new(); outputs.len()];
    for row in sample(job.rows(), most_points / columns) {
        reference.reduce(row);
        for column in sample(columns, most_points) {
            reference.evaluate(row * columns + column);
            for (write, result) in job.writes().iter().zip(job.program().results()) {
                let element = (reference.index(write), reference.values[result.index()]);
                expected[write.tensor().expect("the job was checked")].push(element);
            }
        }
    }

    for (output, (bytes, expected)) in outputs.iter().zip(expected).enumerate() {
        let layout = case.tensors[case.inputs + output];
        let (dtype, largest) = (layout.dtype(), expected.iter().fold(0.0, |a, b| b.1.abs().max(a)));
        let bound = |value: f64| match dtype {
            DType::I32 => 0.0,
            DType::F16 => (value.abs() / 2048.0).max(3e-8) + ARITHMETIC_ERROR * largest,
            DType::BF16 => value.abs() / 256.0 + ARITHMETIC_ERROR * largest,
            _ => ARITHMETIC_ERROR * largest,
        };
        let is_whole = job.rows() * columns <= most_points;
        let mut is_spare = vec![true; if is_whole { layout.shape()[0] } else { 0 }];
        for (index, wanted) in expected {
            let got = decode(dtype, bytes, index);
            if !((got - wanted).abs() <= bound(wanted) || (got.is_nan() && wanted.is_nan())) {
                return Err(format!("output {output} has {got} at {index}, not {wanted}").into());
            }
            is_spare.get_mut(index).into_iter().for_each(|is_spare| *is_spare = false);
        }
        let before: Vec<f64> = period(case.inputs + output);
        let has_changed = |&i: &usize| is_spare[i] && decode(dtype, bytes, i) != before[i % PERIOD];
        if let Some(index) = (0..is_spare.len()).find(has_changed) {
            return Err(format!("element {index} of output {output} should not be written").into());
        }
    }
    Ok(())
}
