//! A Llama whose attention is one call to attn-kit.

use attn_kit::candle::{Attention, Forward};
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::rotary_emb::rope_thd;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use candle_transformers::models::llama::{Config, Llama3RopeType};

pub trait LanguageModel {
    /// The f32 logits of the token after `tokens`, which start at `position`. Position 0 starts a
    /// new text, and any other follows on from the last call.
    fn logits(&mut self, tokens: &[u32], position: usize) -> Result<Tensor>;
}

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
}

impl Llama {
    /// A model with room for `capacity` tokens.
    pub fn load(weights: &VarBuilder, config: &Config, capacity: usize) -> Result<Self> {
        if capacity > config.max_position_embeddings {
            let limit = config.max_position_embeddings;
            bail!("{capacity} tokens are past the model's limit of {limit}");
        }
        let (width, words) = (config.hidden_size, config.vocab_size);
        let embedding = embedding(words, width, weights.pp("model.embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(width, words, weights.pp("lm_head"))?
        };
        let layer = |index| Layer::load(&weights.pp("model.layers").pp(index), config, capacity);
        let angles = rotary_angles(config, capacity, weights.device())?;
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?,
            head,
            cos: angles.cos()?.to_dtype(weights.dtype())?,
            sin: angles.sin()?.to_dtype(weights.dtype())?,
        })
    }
}

impl LanguageModel for Llama {
    fn logits(&mut self, tokens: &[u32], position: usize) -> Result<Tensor> {
        let cos = self.cos.narrow(0, position, tokens.len())?;
        let sin = self.sin.narrow(0, position, tokens.len())?;
        let mut x = self.embedding.forward(&Tensor::new(tokens, cos.device())?)?;
        for layer in &self.layers {
            x = (layer.attend(&x, position, &cos, &sin)? + x)?;
            x = (layer.feed_forward(&x)? + x)?;
        }
        let last = self.norm.forward(&x.narrow(0, tokens.len() - 1, 1)?)?;
        self.head.forward(&last)?.squeeze(0)?.to_dtype(DType::F32)
    }
}

fn rotary_angles(config: &Config, positions: usize, device: &Device) -> Result<Tensor> {
    let scaling = config.rope_scaling.as_ref().map(|scaling| &scaling.rope_type);
    if let Some(Llama3RopeType::Llama3) = scaling {
        bail!("this example does not implement the model's `rope_scaling`");
    }
    let size = config.hidden_size / config.num_attention_heads;
    let frequency = |pair: usize| config.rope_theta.powf((2 * pair) as f32 / size as f32).recip();
    let frequencies = Tensor::from_iter((0..size / 2).map(frequency), device)?;
    let positions = Tensor::arange(0, positions as u32, device)?.to_dtype(DType::F32)?;
    positions.unsqueeze(1)?.broadcast_mul(&frequencies)
}

struct Layer {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    /// `[1, Hkv, capacity, D]`, allocated once.
    keys: Tensor,
    values: Tensor,
    feed_forward_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn load(weights: &VarBuilder, config: &Config, capacity: usize) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let (kv_heads, size) = (config.num_key_value_heads, width / config.num_attention_heads);
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        let cache =
            || Tensor::zeros((1, kv_heads, capacity, size), weights.dtype(), weights.device());
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            q: linear("self_attn.q_proj", width, width)?,
            k: linear("self_attn.k_proj", width, kv_heads * size)?,
            v: linear("self_attn.v_proj", width, kv_heads * size)?,
            out: linear("self_attn.o_proj", width, width)?,
            keys: cache()?,
            values: cache()?,
            feed_forward_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", width, inner)?,
            up: linear("mlp.up_proj", width, inner)?,
            down: linear("mlp.down_proj", inner, width)?,
        })
    }

    /// `x` is `[tokens, width]`.
    fn attend(&self, x: &Tensor, position: usize, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let x = self.attention_norm.forward(x)?;
        let (tokens, size) = (x.dim(0)?, self.keys.dim(3)?);
        let heads = |linear: &Linear| linear.forward(&x)?.reshape((1, tokens, (), size));
        let cached = |cache: &Tensor, new: Tensor| {
            cache.slice_set(&new.transpose(1, 2)?.contiguous()?, 2, position)?;
            cache.narrow(2, 0, position + tokens)
        };
        let q = rope_thd(&heads(&self.q)?, cos, sin)?.transpose(1, 2)?;
        let k = cached(&self.keys, rope_thd(&heads(&self.k)?, cos, sin)?)?;
        let v = cached(&self.values, heads(&self.v)?)?;

        // One call for the prompt and for each later token: no mask tensor, no repeated heads,
        // and no copy of the cache.
        let y = Attention::new().causal().forward(&q, &k, &v)?;

        self.out.forward(&y.transpose(1, 2)?.reshape((tokens, ()))?)
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.feed_forward_norm.forward(x)?;
        self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)
    }
}
