//! A Llama that leaves attention, with its rotation and its cache, to its caller.

use anyhow::{Error, ensure};
use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use candle_transformers::models::llama::{Config, Llama3RopeType, LlamaEosToks};
use tokenizers::Tokenizer;

/// The prompt's tokens, as a chat turn if the model has tokens for one.
pub fn encode(tokenizer: &Tokenizer, prompt: &str) -> anyhow::Result<Vec<u32>> {
    let text = match tokenizer.token_to_id("<|im_start|>") {
        Some(_) => format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
        None => prompt.into(),
    };
    let tokens = tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec();
    ensure!(!tokens.is_empty(), "the prompt is empty");
    Ok(tokens)
}

pub fn ends_text(config: &Config, token: u32) -> bool {
    match &config.eos_token_id {
        Some(LlamaEosToks::Single(end)) => token == *end,
        Some(LlamaEosToks::Multiple(ends)) => ends.contains(&token),
        None => false,
    }
}

pub fn head_size(config: &Config) -> usize {
    config.hidden_size / config.num_attention_heads
}

pub fn check_length(config: &Config, tokens: usize) -> Result<()> {
    if tokens > config.max_position_embeddings {
        bail!("{tokens} tokens are past the model's limit of {}", config.max_position_embeddings);
    }
    Ok(())
}

pub struct Network {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    head_size: usize,
}

impl Network {
    pub fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let scaling = config.rope_scaling.as_ref().map(|scaling| &scaling.rope_type);
        if let Some(Llama3RopeType::Llama3) = scaling {
            bail!("this example does not implement the model's `rope_scaling`");
        }
        let (width, words) = (config.hidden_size, config.vocab_size);
        let embedding = embedding(words, width, weights.pp("model.embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(width, words, weights.pp("lm_head"))?
        };
        let layer = |index| Layer::load(&weights.pp("model.layers").pp(index), config);
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?,
            head,
            head_size: head_size(config),
        })
    }

    /// The last layer's `[tokens, width]` states. `attend` gets a layer's index and its q, k and v as
    /// `[1, tokens, heads, D]`, and gives `[1, heads, tokens, D]`.
    pub fn states(
        &self,
        tokens: &[u32],
        mut attend: impl FnMut(usize, [Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let device = self.embedding.embeddings().device();
        let mut x = self.embedding.forward(&Tensor::new(tokens, device)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = layer.attention_norm.forward(&x)?;
            let heads = |linear: &Linear| {
                linear.forward(&normed)?.reshape((1, tokens.len(), (), self.head_size))
            };
            let y = attend(index, [heads(&layer.q)?, heads(&layer.k)?, heads(&layer.v)?])?;
            x = (layer.out.forward(&y.transpose(1, 2)?.reshape((tokens.len(), ()))?)? + x)?;
            x = (layer.feed_forward(&x)? + x)?;
        }
        Ok(x)
    }

    /// The f32 logits of the token after each of these states.
    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        self.head.forward(&self.norm.forward(states)?)?.to_dtype(DType::F32)
    }
}

struct Layer {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    feed_forward_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let kv_width = config.num_key_value_heads * head_size(config);
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            q: linear("self_attn.q_proj", width, width)?,
            k: linear("self_attn.k_proj", width, kv_width)?,
            v: linear("self_attn.v_proj", width, kv_width)?,
            out: linear("self_attn.o_proj", width, width)?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", width, inner)?,
            up: linear("mlp.up_proj", width, inner)?,
            down: linear("mlp.down_proj", inner, width)?,
        })
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.feed_forward_norm.forward(x)?;
        self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)
    }
}
