//! all-MiniLM-L6-v2 written in plain operations and fused, against candle-transformers' model.
//!
//! ```text
//! cargo run --release --features candle,fusion --example fused_encoder -- --explain
//! ```

#[path = "../common/mod.rs"]
mod common;
mod model;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use attn_kit::fusion::{Engine, Graph};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::{BertModel, Config, HiddenAct};
use clap::Parser;

use common::{DeviceName, ModelFiles};

const TOLERANCE: f32 = 1e-4;
const SENTENCES: [&str; 4] = [
    "The night train crossed the border while most of its passengers slept. ",
    "A compiler may fuse two loops when neither reads what the other has yet to write. ",
    "Salt the water, bring it to the boil, and only then add the pasta. ",
    "The council voted to plant four hundred trees along the old canal. ",
];

/// Times a BERT encoder as a fused graph and as candle-transformers' model, and compares them.
#[derive(Parser)]
struct Arguments {
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and
    /// model.safetensors
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    #[arg(long, value_enum, default_value = "cpu")]
    device: DeviceName,
    /// Texts in the batch
    #[arg(long, default_value = "4")]
    batch: NonZeroUsize,
    /// Tokens in each text
    #[arg(long, default_value = "512")]
    length: NonZeroUsize,
    /// Timed calls of each model
    #[arg(long, default_value = "7")]
    repeats: NonZeroUsize,
    /// Lists the kernels, and the near matches that were refused
    #[arg(long)]
    explain: bool,
    /// Writes the kernels as a Graphviz file
    #[arg(long, value_name = "FILE")]
    graphviz: Option<PathBuf>,
    /// Ends with one line of JSON
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let (files, device) = (ModelFiles(&arguments.model), arguments.device.open()?);
    let (config, weights) = (files.config::<Config>()?, files.weights(DType::F32, &device)?);
    let (batch, length) = (arguments.batch.get(), arguments.length.get());
    ensure!(config.hidden_act == HiddenAct::Gelu, "the model's activation is not the exact GELU");
    let limit = config.max_position_embeddings;
    ensure!(length <= limit, "{length} tokens are past the model's limit of {limit}");

    let sizes = model::Sizes {
        vocabulary: config.vocab_size,
        positions: limit,
        token_types: config.type_vocab_size,
        width: config.hidden_size,
        heads: config.num_attention_heads,
        inner: config.intermediate_size,
        layers: config.num_hidden_layers,
        epsilon: config.layer_norm_eps,
    };
    let graph = Graph::new();
    let states = model::encoder(&graph, &sizes, attn_kit::DType::F32, [batch, length])?;
    let mut fused = Engine::for_device(&device)?.compile(&graph, &[states])?;
    let explanation = fused.explain();
    if let Some(path) = &arguments.graphviz {
        std::fs::write(path, explanation.graphviz())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if arguments.explain {
        println!("{explanation}");
    }

    let ids = tokens(&files, batch, length, &device)?;
    let (types, mask) = (ids.zeros_like()?, ids.ones_like()?);
    let named = fused.input_names().skip(3).map(|name| weights.get_unchecked(name));
    let named = named.collect::<candle_core::Result<Vec<_>>>()?;
    let inputs: Vec<&Tensor> = [&ids, &types, &mask].into_iter().chain(&named).collect();
    let stock = BertModel::load(weights, &config)?;

    let mut ours = || Ok(fused.forward(&inputs)?.remove(0));
    let mut theirs = || Ok(stock.forward(&ids, &types, Some(&mask))?);
    let differences = (ours()? - theirs()?)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
    // `total_cmp` puts NaN on top, where `max` would drop it.
    let difference = differences.into_iter().max_by(f32::total_cmp).unwrap_or(0.0);
    let [fused_ms, candle_ms] =
        medians(&device, arguments.repeats.get(), [&mut ours, &mut theirs])?;
    let (speedup, kernels) = (candle_ms / fused_ms, explanation.groups().len());

    println!("{batch} texts of {length} tokens, in f32");
    println!("fused, {kernels} kernels: {fused_ms:.1} ms");
    println!("candle-transformers: {candle_ms:.1} ms");
    println!("speed-up {speedup:.2}; largest difference {difference:.1e}");
    if arguments.json {
        let figures = serde_json::json!({
            "speedup": speedup, "max_abs_diff": difference, "fused_ms": fused_ms,
            "candle_ms": candle_ms, "kernels": kernels, "batch": batch, "length": length,
        });
        println!("{figures}");
    }
    ensure!(difference <= TOLERANCE, "the states differ by more than {TOLERANCE:e}");
    Ok(())
}

/// A batch of texts, each cut to `length` tokens.
fn tokens(files: &ModelFiles<'_>, batch: usize, length: usize, device: &Device) -> Result<Tensor> {
    let text = |row: usize| {
        SENTENCES.iter().cycle().skip(row % 4).take(length).copied().collect::<String>()
    };
    let texts: Vec<String> = (0..batch).map(text).collect();
    let encodings = files.tokenizer()?.encode_batch(texts, true).map_err(Error::from_boxed)?;
    let ids = encodings.iter().flat_map(|encoding| encoding.get_ids().iter().copied().take(length));
    Ok(Tensor::from_iter(ids, device)?.reshape((batch, length))?)
}

/// Each model's median milliseconds. They take turns, so that a busy moment slows both.
fn medians(
    device: &Device,
    repeats: usize,
    mut models: [&mut dyn FnMut() -> Result<Tensor>; 2],
) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..repeats {
        for (model, times) in models.iter_mut().zip(&mut times) {
            let start = Instant::now();
            model()?;
            device.synchronize()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable_by(repeats / 2, f64::total_cmp).1))
}
