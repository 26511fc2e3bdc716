//! Compares results with what is wanted, and says where they differ.

use attn_api::DType;

use crate::host_tensor::unravel;
use crate::reference::{GradientReference, Reference, Wanted};
use crate::storage::is_unwritten;
use crate::tolerance::{Rounding, Tolerance};
use crate::{Case, Error, HostTensor, Outputs, Result};

/// The most error that a sample may hold, as a share of the results' own root mean square.
const SAMPLE_NOISE: f64 = 0.25;

/// How close an accepted output was.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    max_error: f64,
    tolerance_used: f64,
}

impl Accuracy {
    /// The largest absolute error of an element of the output or of a gradient.
    pub fn max_error(&self) -> f64 {
        self.max_error
    }

    /// The largest share of its tolerance that an element of the output, the LSE or a gradient
    /// used, from 0 to 1.
    pub fn tolerance_used(&self) -> f64 {
        self.tolerance_used
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            max_error: self.max_error.max(other.max_error),
            tolerance_used: self.tolerance_used.max(other.tolerance_used),
        }
    }
}

impl Case {
    /// Compares every element of `outputs` with the f64 reference.
    pub fn judge(&self, outputs: &Outputs) -> Result<Accuracy> {
        self.check_fit(outputs)?;
        self.check_room_to_judge(true)?;
        let forward = Reference::whole(self).judge(outputs)?;
        if !self.has_backward() {
            return Ok(forward);
        }
        Ok(forward.and(GradientReference::whole(self, outputs).judge(outputs)?))
    }

    /// Compares about `rows` rows with the f64 reference: the first and last of some heads, and
    /// seeded ones between. It is meant for large random cases.
    ///
    /// With a backward pass, it also compares as many rows of `dq`, and keys of `dk` and `dv`. A
    /// key's gradients sum over every row, so they are worked out from the output and the LSE in
    /// `outputs`. The gradients of a bias and of sinks are left to [`judge`](Self::judge).
    pub fn judge_sample(&self, outputs: &Outputs, rows: usize) -> Result<Accuracy> {
        self.check_fit(outputs)?;
        self.check_room_to_judge(false)?;
        let reference = self.sample(rows);
        let accuracy = reference.judge(outputs)?;
        check_noise("out", &outputs.out, reference.elements(&outputs.out))?;
        if !self.has_backward() {
            return Ok(accuracy);
        }
        let reference = self.sample_gradients(outputs, rows);
        let accuracy = accuracy.and(reference.judge(outputs)?);
        for (name, elements) in &reference.gradients {
            check_noise(name, outputs.require(name)?, elements.iter().copied())?;
        }
        Ok(accuracy)
    }

    /// Whether the case's file held results with at least one element.
    #[doc(hidden)]
    pub fn has_expected(&self) -> bool {
        self.expected.iter().any(|(_, tensor)| tensor.len() > 0)
    }

    /// Compares `outputs` with the results in the case's file.
    pub fn check_expected(&self, outputs: &Outputs) -> Result<Accuracy> {
        self.check_fit(outputs)?;
        if !self.has_expected() {
            return Err(Error::NothingExpected);
        }
        let mut gradients = None;
        if self.expected.iter().any(|(name, _)| !matches!(*name, "out" | "lse")) {
            self.check_room_to_judge(true)?;
            // The gradients' bounds allow for the forward pass's errors, which must so be small.
            Reference::whole(self).judge(outputs)?;
            gradients = Some(GradientReference::whole(self, outputs));
        }
        let compare = |forward: &Reference| {
            let mut verdict = Verdict::default();
            for (name, expected) in &self.expected {
                // Large scores, and a gradient's terms that cancel, leave each side an error that
                // the size of the result hides.
                let bounds: Vec<f64> = match &gradients {
                    _ if matches!(*name, "out" | "lse") => forward.large_score_bounds(name),
                    Some(all) => all.of(name).iter().map(|(_, want)| want.allowed).collect(),
                    None => Vec::new(),
                };
                let wanted = self.wanted_by_file(name, expected, &bounds);
                verdict.compare(name, outputs.require(name)?, wanted);
            }
            verdict.finish()
        };
        // The reference is slow, and most files pass without it.
        let verdict = compare(&Reference::default()).or_else(|_| {
            self.check_room_to_judge(true)?;
            compare(&Reference::whole(self))
        });
        verdict.map_err(|error| match error {
            Error::Mismatch(text) => Error::Mismatch(self.with_notes_on_values(text)),
            error => error,
        })
    }

    /// Each expected element, where `bounds` has a correct kernel's error in any that need it.
    fn wanted_by_file(
        &self,
        name: &str,
        expected: &HostTensor,
        bounds: &[f64],
    ) -> impl Iterator<Item = (usize, Wanted)> {
        let rms = root_mean_square(expected);
        let arriving = self.options.d_out.as_ref().map_or(0.0, root_mean_square);
        let t = Tolerance::for_files(self.q.dtype()).max(Tolerance::for_files(expected.dtype()));
        expected.values().enumerate().map(move |(place, value)| {
            let both_sides = 2.0 * bounds.get(place).unwrap_or(&0.0);
            let size = value.abs() + rms;
            let allowed = match name {
                // It is computed in f32 whatever the inputs are. As a logarithm it has an absolute
                // error, and one huge row excuses no other.
                "lse" => {
                    let computing = Tolerance::for_files(DType::F32) * (value.abs() + 1.0);
                    computing.max(both_sides) + Rounding::to(expected.dtype()).error(value.abs())
                }
                // Beside a bias such as `f32::MIN`, the bound alone would let anything pass.
                _ => {
                    let cap = if name == "out" { size } else { size + arriving };
                    (t * size).max(both_sides.min(Tolerance::for_files(DType::BF16) * cap))
                }
            };
            (place, Wanted { value, allowed })
        })
    }

    fn check_fit(&self, outputs: &Outputs) -> Result<()> {
        self.problem()?;
        let out_shape = self.out_shape();
        let mut shapes = vec![("out", &out_shape[..])];
        if self.has_backward() {
            shapes.push(("lse", &out_shape[..3]));
            shapes.extend(self.trained().into_iter().map(|(which, t)| (which.name(), t.shape())));
        }
        for (name, want) in shapes {
            let got = outputs.require(name)?.shape();
            if got != want {
                return Err(Error::Mismatch(format!("`{name}` has shape {got:?}, not {want:?}")));
            }
        }
        Ok(())
    }
}

/// Of the finite elements.
fn root_mean_square(tensor: &HostTensor) -> f64 {
    let finite = tensor.values().filter(|value| value.is_finite());
    let squares: f64 = finite.clone().map(|value| value * value).sum();
    (squares / finite.count().max(1) as f64).sqrt()
}

/// Over many keys the results shrink below their worst-case bounds, and zeros would pass.
fn check_noise(
    name: &str,
    tensor: &HostTensor,
    wanted: impl Iterator<Item = (usize, Wanted)>,
) -> Result<()> {
    let (mut noise, mut signal, mut allowed) = (0.0, 0.0, 0.0);
    for (place, want) in wanted {
        noise += (tensor.value(place) - want.value).powi(2);
        signal += want.value.powi(2);
        allowed += want.allowed.powi(2);
    }
    let share = (noise / signal).sqrt();
    // Terms that cancel exactly, as in `dq` with one key, leave nothing but noise.
    if share > SAMPLE_NOISE && signal > 1e-12 * allowed {
        let reason = format!("the error of `{name}` is {share:.2} of its root mean square");
        return Err(Error::Mismatch(reason));
    }
    Ok(())
}

impl GradientReference {
    pub(crate) fn judge(&self, outputs: &Outputs) -> Result<Accuracy> {
        let mut verdict = Verdict::default();
        for (name, elements) in &self.gradients {
            verdict.compare(name, outputs.require(name)?, elements.iter().copied());
        }
        verdict.finish()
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

    /// The bound on each element of `out` or `lse`, in order, or 0 in a row of ordinary scores.
    fn large_score_bounds(&self, name: &str) -> Vec<f64> {
        let wanted = if name == "lse" { &self.lse } else { &self.out };
        let bound = |(place, want): (usize, &Wanted)| {
            let row = place / (wanted.len() / self.rows.len());
            if self.has_large_scores[row] { want.allowed } else { 0.0 }
        };
        wanted.iter().enumerate().map(bound).collect()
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
pub(crate) struct Verdict {
    accuracy: Accuracy,
    complaints: Vec<String>,
}

impl Verdict {
    pub(crate) fn compare(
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
                if name != "lse" {
                    self.accuracy.max_error = self.accuracy.max_error.max(error);
                }
            } else {
                wrong.push(WrongElement { place, want, used });
            }
        }
        self.complaints.extend(complaint(name, tensor, &wrong, judged));
    }

    pub(crate) fn finish(self) -> Result<Accuracy> {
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
    let axes = match name {
        "dk" | "dv" => &["batch", "head", "key", "feature"],
        "d_bias" => &["batch", "head", "row", "key"][4 - rank..],
        "d_sinks" => &["head"],
        _ if name.contains("pool") => &["page", "head", "slot", "feature"],
        _ if name.starts_with("d_table") => &["axis 0", "axis 1", "axis 2", "axis 3"],
        _ => &["batch", "head", "row", "feature"],
    };
    let axes = axes.iter().zip(tensor.shape()).enumerate();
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
