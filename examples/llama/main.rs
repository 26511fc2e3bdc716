//! A language model that generates text through attn-kit, and compares itself with
//! candle-transformers' stock model.
//!
//! ```text
//! cargo run --release --features candle --example llama -- "Why is the sky blue?"
//! cargo run --release --features candle --example llama -- --compare
//! cargo run --release --features candle-cuda --example llama -- --random-weights --device cuda
//! ```

#[path = "../common/mod.rs"]
mod common;
mod compare;
mod model;
#[path = "../common/network.rs"]
mod network;
mod random;

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Error, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Config, LlamaConfig};
use clap::Parser;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use common::{DeviceName, ModelFiles};
use compare::{Stock, TEXT_TOKENS};
use model::{LanguageModel, Llama};
use network::{encode, ends_text};

const COMPARED_TOKENS: usize = 64;

/// Generates text with a Llama-style model whose attention is attn-kit's.
#[derive(Parser)]
struct Arguments {
    /// What to ask the model
    #[arg(default_value = "Explain how a lighthouse works, step by step.")]
    prompt: String,
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and
    /// model.safetensors
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, value_enum, default_value = "cpu")]
    device: DeviceName,
    /// The most tokens to generate
    #[arg(long, default_value_t = 200, conflicts_with = "timed")]
    tokens: usize,
    /// Check 64 greedy tokens against stock candle, then time both on a prompt of 2,048 tokens
    #[arg(long, group = "timed")]
    compare: bool,
    /// Check the logits and time both with seeded weights: no network or files. On CUDA, in bf16 too
    #[arg(long, group = "timed", conflicts_with_all = ["prompt", "model"])]
    random_weights: bool,
    /// How many times each model is timed
    #[arg(long, default_value = "3", requires = "timed")]
    rounds: NonZeroUsize,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = arguments.device.open()?;
    if arguments.random_weights {
        return compare_with_random_weights(&device, arguments.rounds.get());
    }

    let files = ModelFiles(&arguments.model);
    let config = files.config::<LlamaConfig>()?.into_config(false);
    let (tokenizer, weights) = (files.tokenizer()?, files.weights(DType::F32, &device)?);
    let prompt = encode(&tokenizer, &arguments.prompt)?;
    if arguments.compare {
        let answer = compare_tokens(&weights, &config, &prompt)?;
        println!("{}\n", tokenizer.decode(&answer, true).map_err(Error::from_boxed)?);
        println!("f32 greedy tokens: all {COMPARED_TOKENS} are the same as stock candle's");
        let text: Vec<u32> =
            [prompt, answer].concat().into_iter().cycle().take(TEXT_TOKENS).collect();
        return compare::logits_and_speed(
            &weights,
            &weights,
            &config,
            &text,
            arguments.rounds.get(),
        );
    }

    let mut model = Llama::load(&weights, &config, prompt.len().saturating_add(arguments.tokens))?;
    let mut decoder = tokenizer.decode_stream(true);
    for token in greedy(&mut model, &prompt).take(arguments.tokens) {
        let token = token?;
        if ends_text(&config, token) {
            break;
        }
        let piece = decoder.step(token).map_err(Error::from_boxed)?;
        write!(std::io::stdout(), "{}", piece.unwrap_or_default())?;
        std::io::stdout().flush()?;
    }
    Ok(writeln!(std::io::stdout())?)
}

/// The likeliest next token, without end.
fn greedy(model: &mut dyn LanguageModel, prompt: &[u32]) -> impl Iterator<Item = Result<u32>> {
    let (mut unread, mut position) = (prompt.to_vec(), 0);
    std::iter::repeat_with(move || {
        let token = model.logits(&unread, position)?.argmax(0)?.to_scalar()?;
        position += unread.len();
        unread = vec![token];
        Ok(token)
    })
}

fn compare_tokens(weights: &VarBuilder, config: &Config, prompt: &[u32]) -> Result<Vec<u32>> {
    let answer = |model: &mut dyn LanguageModel| -> Result<Vec<u32>> {
        greedy(model, prompt).take(COMPARED_TOKENS).collect()
    };
    let ours = answer(&mut Llama::load(weights, config, prompt.len() + COMPARED_TOKENS)?)?;
    let stock = answer(&mut Stock::load(weights, config)?)?;
    ensure!(ours == stock, "the greedy tokens differ:\nours  {ours:?}\nstock {stock:?}");
    Ok(ours)
}

fn compare_with_random_weights(device: &Device, rounds: usize) -> Result<()> {
    let (config, mut rng) = (random::config(), SmallRng::seed_from_u64(0));
    let tensors = random::weights(&config, &mut rng, device)?;
    let weights = |dtype| VarBuilder::from_tensors(tensors.clone(), dtype, device);
    let text: Vec<u32> =
        (0..TEXT_TOKENS).map(|_| rng.random_range(0..config.vocab_size as u32)).collect();
    // candle has no bf16 matrix product on the CPU.
    let dtypes = if device.is_cpu() { &[DType::F32][..] } else { &[DType::F32, DType::BF16] };
    dtypes.iter().try_for_each(|&dtype| {
        compare::logits_and_speed(&weights(dtype), &weights(DType::F32), &config, &text, rounds)
    })
}
