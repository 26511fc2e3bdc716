//! The two attentions that are compared.

use attn_kit::candle::{Attention, Forward};
use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::softmax;
use candle_transformers::utils::repeat_kv;
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Kind {
    /// attn-kit's op
    Fused,
    /// candle's matmul and softmax
    Composed,
}

impl Kind {
    /// Prepares attention over sequences of `length`.
    pub fn prepare(self, is_causal: bool, length: usize, device: &Device) -> Result<Attend> {
        Ok(match (self, is_causal) {
            (Self::Fused, false) => Attend::Fused(Attention::new().into()),
            (Self::Fused, true) => Attend::Fused(Attention::new().causal().into()),
            (Self::Composed, false) => Attend::Composed { mask: None },
            (Self::Composed, true) => {
                Attend::Composed { mask: Some(Tensor::tril2(length, DType::F32, device)?.log()?) }
            }
        })
    }
}

pub enum Attend {
    Fused(Box<Attention>),
    Composed { mask: Option<Tensor> },
}

impl Attend {
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        match self {
            Self::Fused(attention) => attention.forward(q, k, v),
            Self::Composed { mask } => composed([q, k, v], mask.as_ref()),
        }
    }
}

fn composed([q, k, v]: [&Tensor; 3], mask: Option<&Tensor>) -> Result<Tensor> {
    let group = q.dim(1)? / k.dim(1)?;
    let repeated = |x: &Tensor| repeat_kv(x.clone(), group)?.contiguous();
    // Scaling the queries saves a copy of the scores.
    let q = (q.contiguous()? / (q.dim(3)? as f64).sqrt())?;
    let mut scores = q.matmul(&repeated(k)?.t()?)?;
    if let Some(mask) = mask {
        scores = scores.broadcast_add(mask)?;
    }
    softmax(&scores, D::Minus1)?.matmul(&repeated(v)?)
}
