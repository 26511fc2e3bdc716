//! A Llama over a whole text, which leaves each layer's attention to its caller.

use anyhow::{Result, bail};
use candle_core::{DType, Module, Tensor};
use candle_nn::rotary_emb::{rope, rope_slow};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, ops, rms_norm};
use candle_transformers::models::llama::Config;

/// Positions whose logits are held at once: few enough for the allocator to reuse their memory.
const LOGIT_ROWS: usize = 160;

pub struct Model {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    /// The cosine and sine of each position's rotary angles.
    turns: [Tensor; 2],
    pub heads: usize,
}

struct Layer {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    gate_up_down: [Linear; 3],
}

impl Layer {
    fn load(weights: &VarBuilder, config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let kv_width = width / config.num_attention_heads * config.num_key_value_heads;
        let projection = |name, to| linear_no_bias(width, to, weights.pp("self_attn").pp(name));
        let mlp = |name, from, to| linear_no_bias(from, to, weights.pp("mlp").pp(name));
        let norm = |name| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
            qkv: [
                projection("q_proj", width)?,
                projection("k_proj", kv_width)?,
                projection("v_proj", kv_width)?,
            ],
            out: projection("o_proj", width)?,
            gate_up_down: [
                mlp("gate_proj", width, inner)?,
                mlp("up_proj", width, inner)?,
                mlp("down_proj", inner, width)?,
            ],
        })
    }
}

/// candle's fused operations have no gradients, so tracked tensors take the composed ones.
fn normalised(norm: &RmsNorm, x: &Tensor) -> Result<Tensor> {
    Ok(if x.track_op() { norm.forward_diff(x)? } else { norm.forward(x)? })
}

impl Model {
    pub fn load(weights: &VarBuilder, config: &Config, tokens: usize) -> Result<Self> {
        if tokens > config.max_position_embeddings {
            bail!(
                "{tokens} tokens are past the model's limit of {}",
                config.max_position_embeddings
            );
        } else if config.rope_scaling.is_some() {
            bail!("this example does not implement the model's `rope_scaling`");
        }
        let (width, heads) = (config.hidden_size, config.num_attention_heads);
        let pairs = width / heads / 2;
        let angle = |n: usize| {
            (n / pairs) as f32 * config.rope_theta.powf(-((n % pairs) as f32) / pairs as f32)
        };
        let angles = Tensor::from_iter((0..tokens * pairs).map(angle), weights.device())?
            .reshape((tokens, pairs))?;

        let embedding = embedding(config.vocab_size, width, weights.pp("model.embed_tokens"))?;
        let layers = (0..config.num_hidden_layers)
            .map(|n| Layer::load(&weights.pp("model.layers").pp(n), config));
        Ok(Self {
            head: match config.tie_word_embeddings {
                true => Linear::new(embedding.embeddings().clone(), None),
                false => linear_no_bias(width, config.vocab_size, weights.pp("lm_head"))?,
            },
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?,
            turns: [angles.cos()?, angles.sin()?],
            heads,
        })
    }

    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    /// The input of the first layer, `[tokens, width]`.
    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(self.embedding.forward(&Tensor::new(tokens, self.turns[0].device())?)?)
    }

    /// Runs one layer. `attend` turns Q, K and V, each `[1, heads, tokens, size]`, into its output.
    pub fn layer(
        &self,
        index: usize,
        x: &Tensor,
        attend: impl FnOnce([Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (layer, (tokens, width)) = (&self.layers[index], x.dims2()?);
        let input = normalised(&layer.norms[0], x)?;
        let [q, k, v] = layer.qkv.each_ref().map(|linear| {
            linear
                .forward(&input)?
                .reshape((1, tokens, (), width / self.heads))?
                .transpose(1, 2)?
                .contiguous()
        });
        let turn = if x.track_op() { rope_slow } else { rope };
        let [cos, sin] = &self.turns;
        let y = attend([turn(&q?, cos, sin)?, turn(&k?, cos, sin)?, v?])?;
        let x = (x + layer.out.forward(&y.transpose(1, 2)?.reshape((tokens, width))?)?)?;

        let ([gate, up, down], input) = (&layer.gate_up_down, normalised(&layer.norms[1], &x)?);
        Ok((x + down.forward(&(gate.forward(&input)?.silu()? * up.forward(&input)?)?)?)?)
    }

    /// Runs the layers from `first` on.
    pub fn layers_from(
        &self,
        first: usize,
        x: Tensor,
        mut attend: impl FnMut(usize, [Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        (first..self.layers())
            .try_fold(x, |x, index| self.layer(index, &x, |qkv| attend(index, qkv)))
    }

    /// The logits of each next token, from the last layer's output.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.head.forward(&normalised(&self.norm, x)?)?)
    }

    /// The perplexity of all tokens but the first, from the last layer's output.
    pub fn perplexity(&self, x: &Tensor, tokens: &[u32]) -> Result<f64> {
        let mut sum = 0.0;
        for (chunk, next) in tokens[1..].chunks(LOGIT_ROWS).enumerate() {
            let logits = self.logits(&x.narrow(0, chunk * LOGIT_ROWS, next.len())?)?;
            let next = Tensor::new(next, x.device())?.unsqueeze(1)?;
            let chances = ops::softmax_last_dim(&logits)?.gather(&next, 1)?;
            sum -= chances.to_dtype(DType::F64)?.log()?.sum_all()?.to_scalar::<f64>()?;
        }
        Ok((sum / (tokens.len() - 1) as f64).exp())
    }
}
