//! Compares results with what is wanted, and says where they differ.

use std::collections::BTreeSet;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::host_tensor::unravel;
use crate::reference::{Reference, Wanted};
use crate::storage::is_unwritten;
use crate::tolerance::Tolerance;
use crate::{Case, Error, HostTensor, Outputs, Result};

/// The keys' and values' elements that a sample reads, which bounds the heads that it visits.
const SAMPLE_BUDGET: usize = 1 << 24;
/// The most error that a sample may hold, as a share of the results' own root mean square.
const SAMPLE_NOISE: f64 = 0.25;

/// How close an accepted output was.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    max_error: f64,
    tolerance_used: f64,
}

impl Accuracy {
    /// The largest absolute error of an element of the output.
    pub fn max_error(&self) -> f64 {
        self.max_error
    }

    /// The largest share of its tolerance that an element of the output or LSE used, from 0 to 1.
    pub fn tolerance_used(&self) -> f64 {
        self.tolerance_used
    }
}

impl Case {
    /// Compares every element of `outputs` with the f64 reference.
    pub fn judge(&self, outputs: &Outputs) -> Result<Accuracy> {
        self.check_fit(outputs)?;
        Reference::whole(self).judge(outputs)
    }

    /// Compares about `rows` rows with the f64 reference: the first and last of some heads, and
    /// seeded ones between. It is meant for large random cases.
    pub fn judge_sample(&self, outputs: &Outputs, rows: usize) -> Result<Accuracy> {
        self.check_fit(outputs)?;
        let reference = self.sample(rows);
        let accuracy = reference.judge(outputs)?;
        // Over many keys the outputs shrink below their worst-case bounds, and zeros would pass.
        let (mut noise, mut signal) = (0.0, 0.0);
        for (place, want) in reference.elements(&outputs.out) {
            noise += (outputs.out.value(place) - want.value).powi(2);
            signal += want.value.powi(2);
        }
        let share = (noise / signal).sqrt();
        if share > SAMPLE_NOISE {
            let reason = format!("the error of `out` is {share:.2} of its root mean square");
            return Err(Error::Mismatch(reason));
        }
        Ok(accuracy)
    }

    /// Whether the case's file held results.
    pub fn has_expected(&self) -> bool {
        !self.expected.is_empty()
    }

    /// Compares `outputs` with the results in the case's file.
    pub fn check_expected(&self, outputs: &Outputs) -> Result<Accuracy> {
        self.check_fit(outputs)?;
        if !self.has_expected() {
            return Err(Error::NothingExpected);
        }
        let mut verdict = Verdict::default();
        for (name, expected) in &self.expected {
            let missing = || Error::Mismatch(format!("the run gave no `{name}`"));
            let (_, got) = outputs.named().find(|(got, _)| got == name).ok_or_else(missing)?;
            let finite = expected.values().filter(|value| value.is_finite());
            let squares: f64 = finite.clone().map(|value| value * value).sum();
            let rms = (squares / finite.count().max(1) as f64).sqrt();
            // An LSE is a logarithm: its error is absolute, and one huge row excuses no other.
            let floor = if *name == "lse" { 1.0 } else { rms };
            let t =
                Tolerance::for_files(self.q.dtype()).max(Tolerance::for_files(expected.dtype()));
            let wanted = |value: f64| Wanted { value, allowed: t * (value.abs() + floor) };
            verdict.compare(name, got, expected.values().map(wanted).enumerate());
        }
        verdict.finish()
    }

    fn check_fit(&self, outputs: &Outputs) -> Result<()> {
        self.problem()?;
        let (got, want) = (outputs.out.shape(), self.out_shape());
        if got != want {
            return Err(Error::Mismatch(format!("`out` has shape {got:?}, not {want:?}")));
        }
        Ok(())
    }

    fn sample(&self, rows: usize) -> Reference {
        let mut rng = SmallRng::seed_from_u64(0);
        let mut spread = |len: usize, count: usize| -> Vec<usize> {
            if len <= count {
                return (0..len).collect();
            }
            let between = (2..count).map(|_| rng.random_range(0..len));
            between.chain([0, len - 1]).collect::<BTreeSet<_>>().into_iter().collect()
        };
        let heads = self.q.shape()[1];
        let live: Vec<usize> = (0..self.sequences()).filter(|&s| self.queries(s).len > 0).collect();
        let longest = live.iter().map(|&sequence| self.keys(sequence).len).max().unwrap_or(0);
        let head_cost = (longest * (self.k.shape()[3] + self.v.shape()[3])).max(1);
        let chosen = spread(live.len() * heads, (SAMPLE_BUDGET / head_cost).min(rows / 4).max(4));
        let mut reference = Reference::default();
        for &index in &chosen {
            let sequence = live[index / heads];
            let rows = spread(self.queries(sequence).capacity, rows.div_ceil(chosen.len()));
            reference.add(self, sequence, index % heads, &rows);
        }
        reference
    }
}

impl Reference {
    pub(crate) fn judge(&self, outputs: &Outputs) -> Result<Accuracy> {
        let mut verdict = Verdict::default();
        verdict.compare("out", &outputs.out, self.elements(&outputs.out));
        if let Some(lse) = &outputs.lse {
            let rows = self.rows.iter().map(|row| lse.place(row)).zip(self.lse.iter().copied());
            // The contract sends a NaN to the output, and says nothing of that row's LSE.
            verdict.compare("lse", lse, rows.filter(|(_, want)| !want.value.is_nan()));
        }
        verdict.finish()
    }

    /// Each wanted element, with its row-major place in `out`.
    fn elements(&self, out: &HostTensor) -> impl Iterator<Item = (usize, Wanted)> {
        let rows = self.rows.iter().zip(self.out.chunks(out.shape()[3]));
        rows.flat_map(|(&[batch, head, position], wanted)| {
            (out.place(&[batch, head, position, 0])..).zip(wanted.iter().copied())
        })
    }
}

#[derive(Default)]
struct Verdict {
    accuracy: Accuracy,
    complaints: Vec<String>,
}

impl Verdict {
    fn compare(
        &mut self,
        name: &str,
        tensor: &HostTensor,
        wanted: impl Iterator<Item = (usize, Wanted)>,
    ) {
        let (mut wrong, mut judged) = (Vec::new(), 0);
        for (place, want) in wanted {
            judged += 1;
            let got = tensor.value(place);
            if got == want.value || got.is_nan() && want.value.is_nan() {
                continue;
            }
            let error = (got - want.value).abs();
            let used = if error.is_finite() { error / want.allowed } else { f64::INFINITY };
            if used <= 1.0 {
                self.accuracy.tolerance_used = self.accuracy.tolerance_used.max(used);
                if name == "out" {
                    self.accuracy.max_error = self.accuracy.max_error.max(error);
                }
            } else {
                wrong.push(WrongElement { place, want, used });
            }
        }
        self.complaints.extend(complaint(name, tensor, &wrong, judged));
    }

    fn finish(self) -> Result<Accuracy> {
        if self.complaints.is_empty() {
            return Ok(self.accuracy);
        }
        Err(Error::Mismatch(self.complaints.join("\n")))
    }
}

struct WrongElement {
    place: usize,
    want: Wanted,
    used: f64,
}

fn complaint(
    name: &str,
    tensor: &HostTensor,
    wrong: &[WrongElement],
    judged: usize,
) -> Option<String> {
    let (first, worst) = (wrong.first()?, wrong.iter().max_by(|a, b| a.used.total_cmp(&b.used))?);
    let rank = tensor.shape().len();
    let index = |element: &WrongElement| {
        let mut index = unravel(element.place, tensor.four_axes());
        index.rotate_left(4 - rank);
        index
    };
    let describe = |element: &WrongElement| {
        let (got, Wanted { value, allowed }) = (tensor.value(element.place), element.want);
        let index = &index(element)[..rank];
        format!("{index:?} is {:?}, want {:?}, allowed {allowed:.2e}", got as f32, value as f32)
    };
    let axes = ["batch", "head", "row", "feature"].iter().zip(tensor.shape()).enumerate();
    let pattern: Vec<String> = axes
        .filter(|(_, (_, size))| **size > 1)
        .map(|(axis, (name, &size))| {
            format!("{name} {}", ranges(wrong.iter().map(|element| index(element)[axis]), size))
        })
        .collect();
    let count = |holds: &dyn Fn(usize) -> bool| wrong.iter().filter(|e| holds(e.place)).count();
    Some(format!(
        "`{name}`: {} of {judged} elements are wrong ({} NaN, {} unwritten, {} zero)\n  \
         worst: {}\n  first: {}\n  where: {}",
        wrong.len(),
        count(&|place| tensor.value(place).is_nan() && !is_unwritten(tensor, place)),
        count(&|place| is_unwritten(tensor, place)),
        count(&|place| tensor.value(place) == 0.0),
        describe(worst),
        describe(first),
        pattern.join("; "),
    ))
}

/// Indices along an axis of `size`, as in `0-7, 16-23 of 64`.
fn ranges(indices: impl Iterator<Item = usize>, size: usize) -> String {
    const SHOWN: usize = 10;
    let mut is_listed = vec![false; size];
    indices.for_each(|index| is_listed[index] = true);
    let listed: Vec<usize> = (0..size).filter(|&index| is_listed[index]).collect();
    if listed.len() == size {
        return format!("all {size}");
    }
    let runs = listed.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<String> = runs.collect();
    if runs.len() > SHOWN {
        runs.splice(SHOWN - 1..runs.len() - 1, ["...".into()]);
    }
    format!("{} ({} of {size})", runs.join(", "), listed.len())
}
