//! A Llama whose attention is one call to attn-kit.

use attn_kit::candle::{Attention, Forward};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::rotary_emb::rope_thd;
use candle_transformers::models::llama::Config;

use crate::network::{Network, check_length, head_size};

pub trait LanguageModel {
    /// The f32 logits of the token after `tokens`, which start at `position`. Position 0 starts a
    /// new text, and any other follows on from the last call.
    fn logits(&mut self, tokens: &[u32], position: usize) -> Result<Tensor>;
}

pub struct Llama {
    network: Network,
    /// Each layer's keys and values: `[1, Hkv, capacity, D]`, allocated once.
    caches: Vec<[Tensor; 2]>,
    cos: Tensor,
    sin: Tensor,
}

impl Llama {
    /// A model with room for `capacity` tokens.
    pub fn load(weights: &VarBuilder, config: &Config, capacity: usize) -> Result<Self> {
        check_length(config, capacity)?;
        let shape = (1, config.num_key_value_heads, capacity, head_size(config));
        let cache = || Tensor::zeros(shape, weights.dtype(), weights.device());
        let angles = rotary_angles(config, capacity, weights.device())?;
        Ok(Self {
            network: Network::load(weights, config)?,
            caches: (0..config.num_hidden_layers)
                .map(|_| Ok([cache()?, cache()?]))
                .collect::<Result<_>>()?,
            cos: angles.cos()?.to_dtype(weights.dtype())?,
            sin: angles.sin()?.to_dtype(weights.dtype())?,
        })
    }
}

impl LanguageModel for Llama {
    fn logits(&mut self, tokens: &[u32], position: usize) -> Result<Tensor> {
        let cos = self.cos.narrow(0, position, tokens.len())?;
        let sin = self.sin.narrow(0, position, tokens.len())?;
        let cached = |cache: &Tensor, new: Tensor| {
            cache.slice_set(&new.transpose(1, 2)?.contiguous()?, 2, position)?;
            cache.narrow(2, 0, position + tokens.len())
        };
        let states = self.network.states(tokens, |layer, [q, k, v]| {
            let [keys, values] = &self.caches[layer];
            let q = rope_thd(&q, &cos, &sin)?.transpose(1, 2)?;
            let (k, v) = (cached(keys, rope_thd(&k, &cos, &sin)?)?, cached(values, v)?);

            // One call for the prompt and for each later token: no mask tensor, no repeated heads,
            // and no copy of the cache.
            Attention::new().causal().forward(&q, &k, &v)
        })?;
        self.network.logits(&states.narrow(0, tokens.len() - 1, 1)?)?.squeeze(0)
    }
}

fn rotary_angles(config: &Config, positions: usize, device: &Device) -> Result<Tensor> {
    let size = head_size(config);
    let frequency = |pair: usize| config.rope_theta.powf((2 * pair) as f32 / size as f32).recip();
    let frequencies = Tensor::from_iter((0..size / 2).map(frequency), device)?;
    let positions = Tensor::arange(0, positions as u32, device)?.to_dtype(DType::F32)?;
    positions.unsqueeze(1)?.broadcast_mul(&frequencies)
}
