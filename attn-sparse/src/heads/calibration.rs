//! Measures how much each head matters, and how much of it a window loses.

use attn_api::{Error, Result, View};

use super::table::{check_index, count_heads};
use super::{HeadMode, HeadTable};
use crate::invalid;

/// A way to say how much a head matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Measure {
    /// The mean squared norm of its output rows. It needs one forward pass, but is blind to what
    /// the model does with the output.
    OutputNorm,
    /// The mean square, over tokens, of the loss's gradient by a gate on its output. It needs a
    /// backward pass.
    GateGradient,
    /// The rise in the loss when it alone is off, or 0 if the loss falls. It needs a pass for each
    /// head.
    Ablation,
}

/// A running mean.
#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    sum: f64,
    count: f64,
}

impl Mean {
    fn add(&mut self, sum: f64, count: usize) {
        (self.sum, self.count) = (self.sum + sum, self.count + count as f64);
    }

    fn get(self) -> Option<f64> {
        (self.count > 0.0).then(|| self.sum / self.count)
    }
}

/// What sample inputs show of a model's heads. Each method may be called for any number of samples,
/// and records nothing if it fails.
///
/// Outputs and gradients are row-major, of the shape `[B, Hq, Lq, Dv]`.
#[derive(Clone, Debug)]
pub struct Calibration {
    heads: usize,
    windows: Vec<HeadMode>,
    /// For each [`Measure`], by layer and head.
    importance: [Vec<Mean>; 3],
    /// For each window, by layer and head: the squared error, over the squared norm.
    window_errors: Vec<Vec<Mean>>,
}

impl Calibration {
    /// For a model of this shape, whose heads may be given these windows.
    pub fn new(layers: usize, heads: usize, windows: &[HeadMode]) -> Result<Self> {
        if let Some(other) = windows.iter().find(|mode| !matches!(mode, HeadMode::Window { .. })) {
            return invalid("windows", format!("`{other}` is not a window"));
        }
        let none = vec![Mean::default(); count_heads(layers, heads)?];
        Ok(Self {
            heads,
            windows: windows.into(),
            window_errors: vec![none.clone(); windows.len()],
            importance: [none.clone(), none.clone(), none],
        })
    }

    /// The windows.
    pub fn windows(&self) -> &[HeadMode] {
        &self.windows
    }

    fn layers(&self) -> usize {
        self.importance[0].len() / self.heads
    }

    /// Runs one layer's attention in full and under each window, waits for the results, and
    /// [records](Self::record_outputs) them. It gives the full output, for the model to go on with.
    /// The sample should be as long as real inputs are. A browser cannot wait, and lacks this method.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn observe(
        &mut self,
        layer: usize,
        backend: &std::sync::Arc<dyn attn_api::AttentionBackend>,
        attention: &attn_api::Attention<View<'_>>,
        [q, k, v]: [View<'_>; 3],
    ) -> Result<Vec<f32>> {
        use attn_api::{Attention, DType, Tensor, Tensors};

        use super::table::mode_mask;

        check_index("layer", layer, self.layers())?;
        let (layout, values) = (q.layout(), v.layout());
        // Planning names the fault of a tensor that lacks one of these axes.
        let size =
            |axis: usize| if axis == 3 { &values } else { &layout }.shape().get(axis).copied();
        let shape = [0, 1, 2, 3].map(|axis| size(axis).unwrap_or(1));
        if attention.output_heads(shape[1]) != shape[1] {
            let reason = "a calibration needs every head's place in the output".into();
            return Err(attn_api::Error::InvalidOption { option: "compact_output", reason });
        }
        let dtype = if layout.dtype() == DType::F8E4M3 { DType::BF16 } else { layout.dtype() };
        let mut out = Tensor::zeros(backend, dtype, &shape)?;
        let mut run = |attention: &Attention<View<'_>>| {
            attention.run(backend, Tensors::new(q, k, v, out.view_mut()))?;
            out.to_f32().wait()
        };
        let exact = run(attention)?;
        let windowed =
            self.windows.iter().map(|&mode| run(&attention.clone().mask(mode_mask(mode))));
        self.record_outputs(layer, shape, &exact, &windowed.collect::<Result<Vec<_>>>()?)?;
        Ok(exact)
    }

    /// Records a layer's `exact` output, and its output under each of the [windows](Self::windows).
    pub fn record_outputs(
        &mut self,
        layer: usize,
        shape: [usize; 4],
        exact: &[f32],
        windowed: &[impl AsRef<[f32]>],
    ) -> Result<()> {
        if windowed.len() != self.windows.len() {
            let (given, wanted) = (windowed.len(), self.windows.len());
            return invalid("windowed", format!("{given} outputs for {wanted} windows"));
        }
        let (norms, rows) =
            self.sum_rows((layer, shape), [exact, exact], |a, _| a * a, |sum| sum)?;
        let errors = windowed.iter().map(|other| {
            Ok(self
                .sum_rows(
                    (layer, shape),
                    [exact, other.as_ref()],
                    |a, b| (a - b) * (a - b),
                    |sum| sum,
                )?
                .0)
        });
        let errors = errors.collect::<Result<Vec<_>>>()?;
        for (head, &norm) in norms.iter().enumerate() {
            let place = layer * self.heads + head;
            self.importance[Measure::OutputNorm as usize][place].add(norm, rows);
            for (means, errors) in self.window_errors.iter_mut().zip(&errors) {
                means[place].sum += errors[head];
                means[place].count += norm;
            }
        }
        Ok(())
    }

    /// Records a layer's output, and the gradient of the loss by that output.
    pub fn record_gradient(
        &mut self,
        layer: usize,
        shape: [usize; 4],
        out: &[f32],
        d_out: &[f32],
    ) -> Result<()> {
        let (sums, rows) =
            self.sum_rows((layer, shape), [out, d_out], |a, b| a * b, |gate| gate * gate)?;
        let means = &mut self.importance[Measure::GateGradient as usize][layer * self.heads..];
        means.iter_mut().zip(sums).for_each(|(mean, sum)| mean.add(sum, rows));
        Ok(())
    }

    /// Calls `loss` with every head full, and then with each head off in turn, layer by layer. A
    /// loss that is 0 for the full model, such as the divergence from its predictions, needs far
    /// fewer tokens than the cross-entropy does.
    pub fn ablate<E: From<Error>>(
        &mut self,
        mut loss: impl FnMut(&HeadTable) -> Result<f64, E>,
    ) -> Result<(), E> {
        let (layers, heads) = (self.layers(), self.heads);
        let full = HeadTable::full(layers, heads)?;
        let base = loss(&full)?;
        let mut rises = Vec::new();
        for place in 0..layers * heads {
            let (layer, head) = (place / heads, place % heads);
            rises.push(finite(
                loss(&full.clone().with(layer, head, HeadMode::Off)?)? - base,
                layer,
                head,
            )?);
        }
        let means = self.importance[Measure::Ablation as usize].iter_mut();
        means.zip(rises).for_each(|(mean, rise)| mean.add(rise, 1));
        Ok(())
    }

    /// For each head, the sum over its rows of `finish` of the row's sum of `term`. Also the rows.
    fn sum_rows(
        &self,
        (layer, shape): (usize, [usize; 4]),
        [a, b]: [&[f32]; 2],
        term: impl Fn(f64, f64) -> f64,
        finish: impl Fn(f64) -> f64,
    ) -> Result<(Vec<f64>, usize)> {
        check_index("layer", layer, self.layers())?;
        View::from_slice(a, &shape).and(View::from_slice(b, &shape))?;
        let [batch, heads, rows, features] = shape;
        if heads != self.heads || features == 0 {
            let reason = match features {
                0 => format!("its shape is {shape:?}, which has no features"),
                _ => format!("its shape is {shape:?}, but the model has {} heads", self.heads),
            };
            return Err(Error::InvalidTensor { tensor: "out", reason });
        }
        let mut sums = vec![0.0; heads];
        for (row, (a, b)) in a.chunks(features).zip(b.chunks(features)).enumerate() {
            sums[row / rows % heads] +=
                finish(a.iter().zip(b).map(|(&a, &b)| term(a.into(), b.into())).sum());
        }
        sums.iter().enumerate().try_for_each(|(head, &sum)| finite(sum, layer, head).map(drop))?;
        Ok((sums, batch * rows))
    }

    /// How much each head of each layer matters. Every layer must have been measured.
    pub fn importance(&self, measure: Measure) -> Result<Vec<Vec<f64>>> {
        let rows = self.importance[measure as usize].chunks(self.heads).enumerate();
        rows.map(|(layer, means)| {
            match means.iter().map(|mean| Some(mean.get()?.max(0.0))).collect() {
                Some(row) => Ok(row),
                None => {
                    invalid("calibration", format!("layer {layer} has no sample for {measure:?}"))
                }
            }
        })
        .collect()
    }

    /// For each head of each layer, the squared error of its output under one of the
    /// [windows](Self::windows), as a share of its squared norm.
    pub fn window_errors(&self, window: HeadMode) -> Result<Vec<Vec<f64>>> {
        let Some(index) = self.windows.iter().position(|&own| own == window) else {
            return invalid("window", format!("`{window}` is not among the calibration's"));
        };
        self.importance(Measure::OutputNorm).or_else(|_| {
            invalid(
                "calibration",
                "a window's error needs `observe` or `record_outputs` on every layer",
            )
        })?;
        // A head whose output is all zeros has no norm, so any change counts as all of it.
        let share = |mean: &Mean| mean.get().unwrap_or(f64::from(mean.sum > 0.0));
        let layers = self.window_errors[index].chunks(self.heads);
        Ok(layers.map(|row| row.iter().map(share).collect()).collect())
    }

    /// Estimates the harm of each mode, in the units of `measure`: a head's importance when it is
    /// off, and that times its [window error](Self::window_errors) under a window.
    pub fn errors(&self, measure: Measure) -> Result<HeadErrors> {
        let importance = self.importance(measure)?;
        let mut errors = HeadErrors::new(self.layers(), self.heads)?;
        for &mode in &self.windows {
            let shares = self.window_errors(mode)?;
            errors =
                errors.with(mode, |layer, head| importance[layer][head] * shares[layer][head])?;
        }
        errors.with(HeadMode::Off, |layer, head| importance[layer][head])
    }
}

fn finite(value: f64, layer: usize, head: usize) -> Result<f64> {
    if !value.is_finite() {
        return invalid("calibration", format!("head {head} of layer {layer} gave {value}"));
    }
    Ok(value)
}

/// The harm of giving each head each of some modes. A full head does none, and the harms of several
/// heads are taken to add up.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadErrors {
    pub(super) layers: usize,
    pub(super) heads: usize,
    /// By layer and head.
    pub(super) modes: Vec<(HeadMode, Vec<f64>)>,
}

impl HeadErrors {
    /// No mode but `Full` yet, for measures of your own.
    pub fn new(layers: usize, heads: usize) -> Result<Self> {
        count_heads(layers, heads)?;
        Ok(Self { layers, heads, modes: vec![(HeadMode::Full, vec![0.0; layers * heads])] })
    }

    /// Adds or replaces a mode, with a finite error of 0 or more for each layer and head.
    pub fn with(self, mode: HeadMode, error: impl Fn(usize, usize) -> f64) -> Result<Self> {
        let errors = (0..self.layers * self.heads).map(|place| {
            let (layer, head) = (place / self.heads, place % self.heads);
            match finite(error(layer, head), layer, head)? {
                error if error < 0.0 || error > 0.0 && mode == HeadMode::Full => invalid(
                    "head errors",
                    format!("head {head} of layer {layer} has {error} for `{mode}`"),
                ),
                error => Ok(error),
            }
        });
        let errors = errors.collect::<Result<_>>()?;
        let mut all = self.without(mode);
        all.modes.extend((mode != HeadMode::Full).then_some((mode, errors)));
        Ok(all)
    }

    /// Forbids a mode other than `Full`.
    #[must_use]
    pub fn without(mut self, mode: HeadMode) -> Self {
        self.modes.retain(|&(own, _)| own != mode || own == HeadMode::Full);
        self
    }

    /// The estimated harm of a whole table.
    pub fn total(&self, table: &HeadTable) -> Result<f64> {
        let (own, given) = ([self.layers, self.heads], [table.layers(), table.heads()]);
        if own != given {
            return invalid(
                "head table",
                format!("it has {given:?} layers and heads, but the errors have {own:?}"),
            );
        }
        let error = |(place, mode): (usize, &HeadMode)| match self
            .modes
            .iter()
            .find(|own| own.0 == *mode)
        {
            Some((_, errors)) => Ok(errors[place]),
            None => invalid("head table", format!("the error of `{mode}` was not measured")),
        };
        table.rows().flatten().enumerate().map(error).sum()
    }
}
