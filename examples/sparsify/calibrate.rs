//! Measures the heads in all three ways, and solves with the one that predicts best.

use anyhow::{Context, Result};
use attn_kit::candle::{Attention, Forward};
use attn_kit::heads::{Calibration, HeadMode, Measure, Solver, Workload};
use attn_kit::profile::Profile;
use candle_core::{DType, Tensor, Var};
use candle_nn::{loss, ops};

use crate::attend::{Layer, Sparsity};
use crate::{BUDGETS, Study, label, progress};

const WINDOWS: [HeadMode; 3] =
    [HeadMode::window(4, 128), HeadMode::window(4, 512), HeadMode::window(4, 1024)];
const MEASURES: [Measure; 3] = [Measure::OutputNorm, Measure::GateGradient, Measure::Ablation];
/// The budget at which the measures are compared.
const TRIAL_BUDGET: f64 = 0.4;
/// candle keeps every activation for the backward pass, about 5 GB at this length.
const GRADIENT_TOKENS: usize = 1024;
/// Each head costs a pass over this many tokens.
const ABLATION_TOKENS: usize = 96;

fn dense([q, k, v]: &[Tensor; 3]) -> Result<Tensor> {
    Ok(Attention::new().causal().forward(q, k, v)?)
}

impl Study {
    pub fn calibrate(&self, tokens: &[u32]) -> Result<Profile> {
        let (layers, heads) = (self.model.layers(), self.model.heads);
        let mut calibration = Calibration::new(layers, heads, &WINDOWS)?;
        let first = |count: usize| &tokens[..count.min(tokens.len())];
        self.record_gradients(&mut calibration, first(GRADIENT_TOKENS))?;
        let exact = self.record_outputs(&mut calibration, tokens)?;
        self.ablate(&mut calibration, first(ABLATION_TOKENS))?;

        println!(
            "On the calibration text, dense perplexity is {exact:.3}. At a budget of {TRIAL_BUDGET}:"
        );
        let (workload, mut trials) = (Workload::Causal(tokens.len()), Vec::new());
        for measure in MEASURES {
            let errors = calibration.errors(measure)?;
            let table = Solver::new(&errors, workload).within_budget(TRIAL_BUDGET)?;
            let perplexity =
                self.score(&format!("{measure:?}"), &Sparsity::Heads(table), tokens)?.perplexity;
            println!("  {perplexity:.3} by {measure:?}");
            trials.push((perplexity, errors));
        }
        let (_, errors) = trials.iter().min_by(|a, b| a.0.total_cmp(&b.0)).context("no measure")?;
        let solver = Solver::new(errors, workload);
        BUDGETS.into_iter().try_fold(Profile::new(layers, heads)?, |profile, budget| {
            Ok(profile.with(&label(budget), .., solver.within_budget(budget)?)?)
        })
    }

    /// Gives the dense perplexity too.
    fn record_outputs(&self, calibration: &mut Calibration, tokens: &[u32]) -> Result<f64> {
        let bar = progress("windows", self.model.layers());
        let x = self.model.layers_from(0, self.model.embed(tokens)?, |index, qkv| {
            let (layer, causal) =
                (Layer::new(&self.backend, &qkv)?, attn_kit::Attention::new().causal());
            let exact = calibration.observe(index, &self.backend, &causal, layer.inputs())?;
            bar.inc(1);
            Ok(Tensor::from_vec(exact, qkv[0].shape(), qkv[0].device())?)
        })?;
        self.model.perplexity(&x, tokens)
    }

    fn record_gradients(&self, calibration: &mut Calibration, tokens: &[u32]) -> Result<()> {
        let (model, bar) = (&self.model, progress("gradients", self.model.layers()));
        let (inputs, next) = (&tokens[..tokens.len() - 1], &tokens[1..]);
        // The gradient by a zero that is added to an output is the gradient by that output.
        let mut probes = Vec::new();
        let x = model.layers_from(0, model.embed(inputs)?, |_, qkv| {
            let out = dense(&qkv)?;
            let zero = Var::zeros(out.shape(), DType::F32, out.device())?;
            probes.push((out.detach(), zero.clone()));
            bar.inc(1);
            Ok((out + zero.as_tensor())?)
        })?;
        let gradients =
            loss::cross_entropy(&model.logits(&x)?, &Tensor::new(next, x.device())?)?.backward()?;
        for (layer, (out, zero)) in probes.iter().enumerate() {
            let d_out = gradients.get(zero).context("a layer's output got no gradient")?;
            let [values, slopes] = [out, d_out].map(|x| x.flatten_all()?.to_vec1::<f32>());
            calibration.record_gradient(layer, out.dims4()?.into(), &values?, &slopes?)?;
        }
        Ok(())
    }

    /// The loss is the divergence from the full model's predictions over the window's second half.
    fn ablate(&self, calibration: &mut Calibration, tokens: &[u32]) -> Result<()> {
        let model = &self.model;
        let bar = progress("ablation", model.layers() * model.heads + 1);
        let mut inputs = vec![model.embed(tokens)?];
        for layer in 0..model.layers() {
            inputs.push(model.layer(layer, &inputs[layer], |qkv| dense(&qkv))?);
        }
        let rows = tokens.len() / 2;
        let predictions = |x: &Tensor| -> Result<Vec<f32>> {
            let logits = model.logits(&x.narrow(0, tokens.len() - rows, rows)?)?;
            Ok(ops::softmax_last_dim(&logits)?.flatten_all()?.to_vec1()?)
        };
        let exact = predictions(&inputs[model.layers()])?;
        calibration.ablate(|table| {
            // The layers below the change give what they gave before.
            let is_changed = |row: &[HeadMode]| row.contains(&HeadMode::Off);
            let first = table.rows().position(is_changed).unwrap_or(model.layers());
            let x = model.layers_from(first, inputs[first].clone(), |layer, [q, k, v]| {
                Ok(table.apply(layer, Attention::new().causal())?.forward(&q, &k, &v)?)
            })?;
            let pairs = exact.iter().zip(predictions(&x)?).filter(|(exact, _)| **exact > 0.0);
            let terms =
                pairs.map(|(&p, q)| f64::from(p * (p / q.max(f32::MIN_POSITIVE)).ln() - p + q));
            bar.inc(1);
            Ok(terms.sum::<f64>() / rows as f64)
        })
    }
}
