//! Checks and times the model against candle-transformers' own.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{self as stock, Config};

use crate::model::{LanguageModel, Llama};

const PROMPT_TOKENS: usize = 2048;
const DECODED_TOKENS: usize = 32;
/// The length of the text that [`logits_and_speed`] reads.
pub const TEXT_TOKENS: usize = PROMPT_TOKENS + DECODED_TOKENS;

/// The root-mean-square difference allowed in f32, as a share of the logits' own.
const F32_TOLERANCE: f32 = 1e-4;

pub struct Stock {
    model: stock::Llama,
    cache: stock::Cache,
    empty_cache: stock::Cache,
    device: Device,
}

impl Stock {
    pub fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let device = weights.device().clone();
        let cache = stock::Cache::new(true, weights.dtype(), config, &device)?;
        let model = stock::Llama::load(weights.clone(), config)?;
        Ok(Self { model, empty_cache: cache.clone(), cache, device })
    }
}

impl LanguageModel for Stock {
    fn logits(&mut self, tokens: &[u32], position: usize) -> candle_core::Result<Tensor> {
        if position == 0 {
            self.cache = self.empty_cache.clone();
        }
        let tokens = Tensor::new(tokens, &self.device)?.unsqueeze(0)?;
        self.model.forward(&tokens, position, &mut self.cache)?.squeeze(0)
    }
}

/// Reads a long prompt and then one token at a time, with both models in turn, and prints the
/// medians. In f32 the logits must agree. In a narrower type, where rounding moves both models, ours
/// must be at most twice as far as the stock one from the stock model in f32.
pub fn logits_and_speed(
    weights: &VarBuilder,
    f32_weights: &VarBuilder,
    config: &Config,
    text: &[u32],
    rounds: usize,
) -> Result<()> {
    let (dtype, device) = (weights.dtype(), weights.device());
    let mut ours = Llama::load(weights, config, TEXT_TOKENS)?;
    let mut stock = Stock::load(weights, config)?;
    let (mut our_runs, mut stock_runs) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        our_runs.push(Run::of(&mut ours, text, device)?);
        stock_runs.push(Run::of(&mut stock, text, device)?);
    }

    let name = dtype.as_str();
    let (ours, stock) = (&our_runs[0].logits, &stock_runs[0].logits);
    if dtype == DType::F32 {
        let difference = distance(ours, stock)?;
        println!("{name} logits: {difference:.1e} from stock candle's (relative RMS)");
        ensure!(difference <= F32_TOLERANCE, "the logits differ by more than {F32_TOLERANCE:e}");
    } else {
        let exact = Run::of(&mut Stock::load(f32_weights, config)?, text, device)?.logits;
        let (ours, stock) = (distance(ours, &exact)?, distance(stock, &exact)?);
        println!("{name} logits: ours {ours:.1e} and stock {stock:.1e} from f32 (relative RMS)");
        ensure!(ours <= 2.0 * stock, "our logits are more than twice as far off as stock candle's");
    }

    let report = |what: &str, time: fn(&Run) -> f64| {
        let [ours, stock] = [&our_runs, &stock_runs].map(|runs| median(runs.iter().map(time)));
        let speed_up = stock / ours;
        println!("{name} {what}: ours {ours:.2} ms, stock {stock:.2} ms, {speed_up:.2}x as fast");
    };
    report(&format!("prompt of {PROMPT_TOKENS} tokens"), |run| run.prompt_ms);
    report("each token after it", |run| run.token_ms);
    Ok(())
}

struct Run {
    prompt_ms: f64,
    token_ms: f64,
    /// After the prompt and after each later token.
    logits: Tensor,
}

impl Run {
    fn of(model: &mut dyn LanguageModel, text: &[u32], device: &Device) -> Result<Self> {
        let mut logits = Vec::new();
        let mut timed = |start: usize, len: usize| -> Result<f64> {
            device.synchronize()?;
            let clock = Instant::now();
            logits.push(model.logits(&text[start..start + len], start)?);
            device.synchronize()?;
            Ok(clock.elapsed().as_secs_f64() * 1e3)
        };
        let prompt_ms = timed(0, PROMPT_TOKENS)?;
        let tokens = (PROMPT_TOKENS..TEXT_TOKENS).map(|position| timed(position, 1));
        let token_ms = median(tokens.collect::<Result<Vec<_>>>()?);
        Ok(Self { prompt_ms, token_ms, logits: Tensor::stack(&logits, 0)? })
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2]
}

fn distance(logits: &Tensor, expected: &Tensor) -> Result<f32> {
    let energy = |values: &Tensor| values.sqr()?.sum_all()?.to_scalar::<f32>();
    Ok((energy(&(logits - expected)?)? / energy(expected)?).sqrt())
}
