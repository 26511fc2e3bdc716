//! Answers several prompts at once from a paged cache, checks that each gets the tokens that it gets
//! alone, and measures what quantising the cache costs in perplexity.
//!
//! ```text
//! cargo run --release --features candle --example serve
//! cargo run --release --features candle --example serve -- --cache fp8 "Why is ice slippery?" "Name a bird."
//! ```

#[path = "../common/mod.rs"]
mod common;
mod engine;
#[path = "../common/network.rs"]
mod network;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use attn_kit::DType;
use candle_core::Tensor;
use candle_nn::loss::cross_entropy;
use candle_transformers::models::llama::LlamaConfig;
use clap::{Parser, ValueEnum};
use indicatif::ProgressIterator;
use tokenizers::Tokenizer;

use common::{DeviceName, ModelFiles};
use engine::{Model, PAGE_SIZE, serve};
use network::{Network, check_length, encode};

const PROMPTS: [&str; 8] = [
    "Why is the sky blue?",
    "What is the capital of France?",
    "I have two eggs, half an onion, some cold rice, a carrot and a bottle of soy sauce, and about \
     twenty minutes before I must leave for work. What can I cook, and in what order?",
    "Write a Python function that reverses a string.",
    "Name three planets.",
    "Explain how a lighthouse works, step by step.",
    "Say hello in Spanish.",
    "Give me one tip for sleeping better.",
];
const TEXT: &str = include_str!("../sparsify/texts/tom-sawyer.txt");
/// The tokens scored in one step, which bounds the logits' memory.
const SCORED_AT_ONCE: usize = 256;

/// Serves a Llama-style model from attn-kit's paged cache.
#[derive(Parser)]
struct Arguments {
    /// What to ask the model
    #[arg(default_values = PROMPTS, hide_default_value = true)]
    prompts: Vec<String>,
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and
    /// model.safetensors
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, value_enum, default_value = "cpu")]
    device: DeviceName,
    /// The type of the cache that the prompts are answered from
    #[arg(long, value_enum, default_value = "f32")]
    cache: CacheType,
    /// The pages in that cache, of 16 tokens each
    #[arg(long, default_value = "64")]
    pages: NonZeroUsize,
    /// The most prompts that run at once
    #[arg(long, default_value = "4")]
    width: NonZeroUsize,
    /// The most tokens in an answer
    #[arg(long, default_value = "40")]
    tokens: NonZeroUsize,
    /// A UTF-8 text to measure perplexity on [default: public-domain prose]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The most tokens of that text to score; 0 leaves perplexity out
    #[arg(long, default_value_t = 2048)]
    scored_tokens: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum CacheType {
    F32,
    Fp8,
    Int8,
}

impl CacheType {
    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Fp8 => DType::F8E4M3,
            Self::Int8 => DType::I8,
        }
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let read =
        |path: &PathBuf| std::fs::read_to_string(path).with_context(|| path.display().to_string());
    let text = arguments.text.as_ref().map_or(Ok(TEXT.into()), read)?;
    let (files, device) = (ModelFiles(&arguments.model), arguments.device.open()?);
    let (config, tokenizer) =
        (files.config::<LlamaConfig>()?.into_config(false), files.tokenizer()?);

    // However an editor saved the text, it gives the same tokens.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut scored = tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec();
    scored.truncate(arguments.scored_tokens.saturating_add(1));
    ensure!(scored.len() > 1 || arguments.scored_tokens == 0, "the text has under two tokens");
    check_length(&config, scored.len().saturating_sub(1))?;

    let network = Network::load(&files.weights(candle_core::DType::F32, &device)?, &config)?;
    let model = Model { network, config, device };
    answer(&model, &tokenizer, &arguments)?;
    if arguments.scored_tokens > 0 {
        compare_caches(&model, &scored)?;
    }
    Ok(())
}

fn answer(model: &Model, tokenizer: &Tokenizer, arguments: &Arguments) -> Result<()> {
    let prompts = arguments.prompts.iter().map(|prompt| encode(tokenizer, prompt));
    let (prompts, tokens) = (prompts.collect::<Result<Vec<_>>>()?, arguments.tokens.get());
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0).saturating_add(tokens);
    check_length(&model.config, longest)?;
    let needed = longest.div_ceil(PAGE_SIZE);
    ensure!(
        needed <= arguments.pages.get(),
        "the longest prompt and its answer need --pages {needed}"
    );

    let mut cache = model.cache(arguments.cache.dtype(), arguments.pages.get())?;
    let mut timed = |width| -> Result<_> {
        let start = Instant::now();
        let served = serve(model, &mut cache, &prompts, tokens, width)?;
        let count: usize = served.answers.iter().map(Vec::len).sum();
        Ok((served, count as f64 / start.elapsed().as_secs_f64()))
    };
    let (together, rate) = timed(arguments.width.get())?;
    for (prompt, answer) in arguments.prompts.iter().zip(&together.answers) {
        println!("> {prompt}\n{}\n", tokenizer.decode(answer, true).map_err(Error::from_boxed)?);
    }
    println!(
        "together: {rate:.1} tokens a second in {} steps, of which {} mixed prompts with decoding; {} evictions",
        together.steps, together.mixed_steps, together.evictions
    );
    let (alone, rate) = timed(1)?;
    println!("alone:    {rate:.1} tokens a second in {} steps", alone.steps);
    for ((prompt, together), alone) in
        arguments.prompts.iter().zip(&together.answers).zip(&alone.answers)
    {
        ensure!(
            together == alone,
            "the answers to `{prompt}` differ:\ntogether {together:?}\nalone    {alone:?}"
        );
    }
    println!("all {} prompts get the tokens that they get alone", prompts.len());
    Ok(())
}

fn compare_caches(model: &Model, text: &[u32]) -> Result<()> {
    let (inputs, targets) = (&text[..text.len() - 1], &text[1..]);
    let (pages, mut plain) = (inputs.len().div_ceil(PAGE_SIZE), None);
    println!("\nover {} tokens:\ncache   bytes a token  perplexity   change", inputs.len());
    for dtype in CacheType::value_variants().iter().map(|name| name.dtype()) {
        let mut cache = model.cache(dtype, pages)?;
        let (sequence, mut loss) = (cache.add(), 0.0);
        for (inputs, targets) in
            inputs.chunks(SCORED_AT_ONCE).zip(targets.chunks(SCORED_AT_ONCE)).progress()
        {
            let logits = model.network.logits(&model.read(
                &mut cache,
                &[(sequence, inputs.len())],
                inputs,
            )?)?;
            let mean = cross_entropy(&logits, &Tensor::new(targets, &model.device)?)?;
            loss += f64::from(mean.to_scalar::<f32>()?) * targets.len() as f64;
        }
        let perplexity = (loss / targets.len() as f64).exp();
        let change = 100.0 * (perplexity / *plain.get_or_insert(perplexity) - 1.0);
        let bytes = cache.byte_len() / (pages * PAGE_SIZE);
        println!("{dtype:<7} {bytes:>13} {perplexity:>11.3} {change:>+7.2}%");
    }
    Ok(())
}
