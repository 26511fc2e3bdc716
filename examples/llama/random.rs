//! SmolLM2-135M's architecture with seeded random weights, for machines with no network.

use std::collections::HashMap;

use candle_core::{DType, Device, Result, Tensor};
use candle_transformers::models::llama::Config;
use rand::Rng;
use rand::rngs::SmallRng;

pub fn config() -> Config {
    Config {
        hidden_size: 576,
        intermediate_size: 1536,
        vocab_size: 49152,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        rope_theta: 100_000.0,
        max_position_embeddings: 8192,
        tie_word_embeddings: true,
        ..Config::config_7b_v2(false)
    }
}

pub fn weights(
    config: &Config,
    rng: &mut SmallRng,
    device: &Device,
) -> Result<HashMap<String, Tensor>> {
    let (width, inner) = (config.hidden_size, config.intermediate_size);
    let kv_width = width / config.num_attention_heads * config.num_key_value_heads;
    // Each matrix multiplies the size of its input by about `gain`.
    let mut matrix = |rows: usize, columns: usize, gain: f32| {
        let bound = gain * (3.0 / columns as f32).sqrt();
        let values = (0..rows * columns).map(|_| (2.0 * rng.random::<f32>() - 1.0) * bound);
        Tensor::from_iter(values, device)?.reshape((rows, columns))
    };
    let ones = || Tensor::ones(width, DType::F32, device);

    let mut all = HashMap::new();
    all.insert("model.embed_tokens.weight".into(), matrix(config.vocab_size, width, 24.0)?);
    all.insert("model.norm.weight".into(), ones()?);
    for layer in 0..config.num_hidden_layers {
        let tensors = [
            ("input_layernorm", ones()?),
            // Flat attention would average the values away, and hide any fault in it.
            ("self_attn.q_proj", matrix(width, width, 2.0)?),
            ("self_attn.k_proj", matrix(kv_width, width, 1.0)?),
            ("self_attn.v_proj", matrix(kv_width, width, 1.0)?),
            ("self_attn.o_proj", matrix(width, width, 1.0)?),
            ("post_attention_layernorm", ones()?),
            ("mlp.gate_proj", matrix(inner, width, 1.0)?),
            ("mlp.up_proj", matrix(inner, width, 1.0)?),
            ("mlp.down_proj", matrix(width, inner, 0.5)?),
        ];
        all.extend(tensors.map(|(name, t)| (format!("model.layers.{layer}.{name}.weight"), t)));
    }
    Ok(all)
}
