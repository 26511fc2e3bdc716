//! Sentence embeddings from a batch of mixed lengths, packed with no padding, and checked against
//! candle-transformers' padded BERT.
//!
//! ```text
//! cargo run --release --features candle --example embed -- "A first text" "And a second one"
//! ```

mod common;

use std::time::Instant;

use anyhow::{Error, ensure};
use attn_kit::candle::{Attention, Forward};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, linear};
use candle_transformers::models::bert::{BertModel, Config, HiddenAct};
use clap::Parser;

use common::{DeviceName, ModelFiles};

const TOLERANCE: f32 = 1e-4;

/// Embeds texts with a BERT model, and prints each one's cosine similarity to the first.
#[derive(Parser)]
struct Arguments {
    /// The texts [default: eight samples, of 6 to about 400 tokens]
    texts: Vec<String>,
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and
    /// model.safetensors
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    #[arg(long, value_enum, default_value = "cpu")]
    device: DeviceName,
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let texts = if arguments.texts.is_empty() { samples() } else { arguments.texts };
    let (files, device) = (ModelFiles(&arguments.model), arguments.device.open()?);
    let (config, weights) = (files.config::<Config>()?, files.weights(DType::F32, &device)?);
    let encodings =
        files.tokenizer()?.encode_batch(texts.clone(), true).map_err(Error::from_boxed)?;
    let batch: Vec<&[u32]> = encodings.iter().map(|encoding| encoding.get_ids()).collect();
    let longest = batch.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
    let limit = config.max_position_embeddings;
    ensure!(longest <= limit, "a text has {longest} tokens, past the model's limit of {limit}");

    let (model, stock) = (Bert::load(&weights, &config)?, BertModel::load(weights, &config)?);
    let (ours, our_ms) = timed(&device, || model.embed(&batch))?;
    let (expected, stock_ms) = timed(&device, || embed_padded(&stock, &batch, longest))?;

    println!("similarity  tokens  text");
    let similarities = ours.broadcast_mul(&ours.get(0)?)?.sum(1)?.to_vec1::<f32>()?;
    for ((text, tokens), similarity) in texts.iter().zip(&batch).zip(similarities) {
        println!("{similarity:>10.3}  {:>6}  {text:.60}", tokens.len());
    }
    let (packed, padded) = (batch.concat().len(), batch.len() * longest);
    println!("\npacked: {packed} tokens in {our_ms:.1} ms");
    println!("stock candle, padded: {padded} tokens in {stock_ms:.1} ms");
    let differences = (ours - expected)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
    // `total_cmp` puts NaN on top, where `max` would drop it.
    let difference = differences.into_iter().max_by(f32::total_cmp).unwrap_or(0.0);
    println!("largest difference between their embeddings: {difference:.1e}");
    ensure!(difference <= TOLERANCE, "the embeddings differ by more than {TOLERANCE:e}");
    Ok(())
}

struct Bert {
    words: Embedding,
    positions: Embedding,
    token_type: Tensor,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

impl Bert {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (inputs, width) = (weights.pp("embeddings"), config.hidden_size);
        let table = |name, rows| embedding(rows, width, inputs.pp(name));
        let layer = |index| Layer::load(&weights.pp("encoder.layer").pp(index), config);
        let token_types = table("token_type_embeddings", config.type_vocab_size)?;
        Ok(Self {
            words: table("word_embeddings", config.vocab_size)?,
            positions: table("position_embeddings", config.max_position_embeddings)?,
            token_type: token_types.embeddings().get(0)?,
            norm: layer_norm(width, config.layer_norm_eps, inputs.pp("LayerNorm"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
        })
    }

    /// Runs the whole batch as one `[tokens, width]` matrix.
    fn embed(&self, batch: &[&[u32]]) -> Result<Tensor> {
        let mut bounds = vec![0];
        for tokens in batch {
            bounds.push(bounds[bounds.len() - 1] + tokens.len());
        }
        // Only attention has to know where one text ends and the next begins.
        let attention = Attention::new().ragged_queries(&bounds).ragged_keys(&bounds);

        let device = self.token_type.device();
        let positions = batch.iter().flat_map(|tokens| 0..tokens.len() as u32);
        let x = self.words.forward(&Tensor::new(batch.concat(), device)?)?;
        let x = (x + self.positions.forward(&Tensor::from_iter(positions, device)?)?)?;
        let mut x = self.norm.forward(&x.broadcast_add(&self.token_type)?)?;
        for layer in &self.layers {
            x = layer.forward(&x, &attention)?;
        }
        pool(bounds.windows(2).map(|ends| x.narrow(0, ends[0], ends[1] - ends[0])))
    }
}

struct Layer {
    heads: usize,
    qkv: [Linear; 3],
    out: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    activation: HiddenAct,
    down: Linear,
    output_norm: LayerNorm,
}

impl Layer {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let square = |name| linear(width, width, weights.pp("attention").pp(name));
        let norm = |name| layer_norm(width, config.layer_norm_eps, weights.pp(name));
        Ok(Self {
            heads: config.num_attention_heads,
            qkv: [square("self.query")?, square("self.key")?, square("self.value")?],
            out: square("output.dense")?,
            attention_norm: norm("attention.output.LayerNorm")?,
            up: linear(width, inner, weights.pp("intermediate.dense"))?,
            activation: config.hidden_act,
            down: linear(inner, width, weights.pp("output.dense"))?,
            output_norm: norm("output.LayerNorm")?,
        })
    }

    fn forward(&self, x: &Tensor, attention: &Attention) -> Result<Tensor> {
        let [q, k, v] = self.qkv.each_ref().map(|linear| {
            linear.forward(x)?.reshape((1, x.dim(0)?, self.heads, ()))?.transpose(1, 2)
        });
        let y = attention.forward(&q?, &k?, &v?)?.transpose(1, 2)?.reshape(x.shape())?;
        let x = self.attention_norm.forward(&(self.out.forward(&y)? + x)?)?;

        let inner = self.up.forward(&x)?;
        let inner = match self.activation {
            HiddenAct::Gelu => inner.gelu_erf(),
            HiddenAct::GeluApproximate => inner.gelu(),
            HiddenAct::Relu => inner.relu(),
        };
        self.output_norm.forward(&(self.down.forward(&inner?)? + x)?)
    }
}

fn embed_padded(model: &BertModel, batch: &[&[u32]], longest: usize) -> Result<Tensor> {
    let padded = |value: fn(u32) -> u32| {
        let rows = batch.iter().flat_map(|tokens| {
            (0..longest).map(move |position| tokens.get(position).map_or(0, |&token| value(token)))
        });
        Tensor::from_iter(rows, &model.device)?.reshape((batch.len(), longest))
    };
    let states = model.forward(&padded(|token| token)?, &padded(|_| 0)?, Some(&padded(|_| 1)?))?;
    pool(batch.iter().enumerate().map(|(row, tokens)| states.get(row)?.narrow(0, 0, tokens.len())))
}

/// The mean of each text's token states, scaled to length 1.
fn pool(texts: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
    let means = texts.map(|states| states?.mean(0)).collect::<Result<Vec<_>>>()?;
    let means = Tensor::stack(&means, 0)?;
    means.broadcast_div(&means.sqr()?.sum_keepdim(1)?.sqrt()?)
}

/// The result of a warm call, and its milliseconds.
fn timed(device: &Device, work: impl Fn() -> Result<Tensor>) -> Result<(Tensor, f64)> {
    work()?;
    device.synchronize()?;
    let start = Instant::now();
    let result = work()?;
    device.synchronize()?;
    Ok((result, start.elapsed().as_secs_f64() * 1e3))
}

fn samples() -> Vec<String> {
    let samples = [
        ("The ferry leaves the harbour at dawn.", 1),
        ("A boat departs from the port early in the morning.", 1),
        ("Interest rates rose.", 1),
        ("Knead the dough until it is smooth, then let it rise in a warm place. ", 3),
        ("Gulls followed the trawler out past the breakwater and into open sea. ", 6),
        ("The compiler rejects any program that uses a value after moving it. ", 12),
        ("Passengers for the islands should be on the quay before sunrise. ", 18),
        ("The committee met again and once more put off its vote on the budget. ", 26),
    ];
    samples.map(|(sentence, times)| sentence.repeat(times)).into()
}
