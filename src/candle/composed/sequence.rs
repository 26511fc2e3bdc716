//! One sequence's scores, softmax and output, in f32.

use attn_api::backend::{Problem, Sequence};
use candle_core::{DType, Device, Result, Tensor};

use super::expression::{Expression, Scores, select};

/// A call's tensors, each with four axes.
pub(super) struct Inputs<'a> {
    pub(super) problem: &'a Problem,
    pub(super) qkv: [Tensor; 3],
    /// The factors of fp8 queries, keys and values: all three or none.
    pub(super) scales: Vec<Tensor>,
    pub(super) sinks: Option<Tensor>,
    pub(super) tensors: Vec<Tensor>,
    pub(super) score: Option<&'a Expression>,
    pub(super) mask: Option<&'a Expression>,
}

impl Inputs<'_> {
    /// The output, `[1, Hq, rows, Dv]`, and the LSE, `[1, Hq, rows, 1]`, padding rows included.
    pub(super) fn attend(&self, sequence: Sequence) -> Result<(Tensor, Tensor)> {
        let mut parts = Vec::new();
        if sequence.q_len() > 0 {
            parts.push(self.rows_in_use(sequence)?);
        }
        if sequence.rows() > sequence.q_len() {
            parts.push(self.weightless(sequence.rows() - sequence.q_len(), None)?);
        }
        let (outs, lses): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        Ok((Tensor::cat(&outs, 1)?.unsqueeze(0)?, Tensor::cat(&lses, 1)?.unsqueeze(0)?))
    }

    fn rows_in_use(&self, sequence: Sequence) -> Result<(Tensor, Tensor)> {
        let (heads, rows, keys) = (self.problem.q_heads(), sequence.q_len(), sequence.kv_len());
        let sinks = self.sinks.as_ref().map(|sinks| sinks.get(0)?.to_dtype(DType::F32));
        let sinks = sinks.transpose()?;
        if keys == 0 {
            return self.weightless(rows, sinks);
        }
        // A group's query heads are folded into rows, so keys and values are never repeated.
        let kv_heads = self.problem.kv_heads();
        let q = self.input(0, sequence)?.reshape((kv_heads, (), self.problem.head_size()))?;
        let products = q.matmul(&self.input(1, sequence)?.t()?)?.reshape((heads, rows, keys))?;
        let scores = self.final_scores((products * f64::from(self.problem.scale()))?, sequence)?;

        let mut peak = scores.max_keepdim(2)?;
        if let Some(sinks) = &sinks {
            peak = peak.broadcast_maximum(sinks)?;
        }
        let peak = select(&peak.eq(f32::NEG_INFINITY)?, &self.number(0.0)?, &peak)?;
        let weights = scores.broadcast_sub(&peak)?.exp()?;
        let mut sum = weights.sum_keepdim(2)?;
        if let Some(sinks) = &sinks {
            sum = (sum + sinks.broadcast_sub(&peak)?.exp()?)?;
        }
        let divisor = select(&sum.eq(0_f32)?, &self.number(1.0)?, &sum)?;
        let weights = weights.broadcast_div(&divisor)?.reshape((kv_heads, (), keys))?;
        let out = weights.matmul(&self.input(2, sequence)?)?.reshape((heads, rows, ()))?;
        Ok((out, (peak + sum.log()?)?))
    }

    /// Rows that see no key.
    fn weightless(&self, rows: usize, sinks: Option<Tensor>) -> Result<(Tensor, Tensor)> {
        let (heads, features) = (self.problem.q_heads(), self.problem.value_size());
        let lse = sinks.map_or_else(|| self.number(f32::NEG_INFINITY), Ok)?;
        let out = Tensor::zeros((heads, rows, features), DType::F32, self.device())?;
        Ok((out, lse.broadcast_as((heads, rows, 1))?.contiguous()?))
    }

    /// The part of q (0), k (1) or v (2) that the sequence uses. The rest may hold NaN.
    fn input(&self, which: usize, sequence: Sequence) -> Result<Tensor> {
        let (batch, start, len) = match which {
            0 => (sequence.q_batch(), sequence.q_start(), sequence.q_len()),
            _ => (sequence.kv_batch(), sequence.kv_start(), sequence.kv_len()),
        };
        let part = self.qkv[which].get(batch)?.narrow(1, start, len)?;
        let part = part.to_dtype(DType::F32)?.contiguous()?;
        match self.scales.get(which) {
            Some(all) => part.broadcast_mul(&all.get(sequence.index().min(all.dim(0)? - 1))?),
            None => Ok(part),
        }
    }

    /// Applies the score change, the mask and the band.
    fn final_scores(&self, scaled: Tensor, sequence: Sequence) -> Result<Tensor> {
        let at = Scores { problem: self.problem, sequence, tensors: &self.tensors, scaled };
        let mut scores = match self.score {
            Some(score) => score.evaluate(&at)?.broadcast_as(at.scaled.shape())?,
            None => at.scaled.clone(),
        };
        let hidden = self.number(f32::NEG_INFINITY)?;
        if let Some(mask) = self.mask {
            scores = select(&mask.evaluate(&at)?, &scores, &hidden)?;
        }
        if !self.problem.band().is_open() {
            scores = select(&self.band(sequence)?, &scores, &hidden)?;
        }
        scores.contiguous()
    }

    fn band(&self, sequence: Sequence) -> Result<Tensor> {
        let seen = (0..sequence.q_len()).map(|row| self.problem.band().keys(&sequence, row));
        let (starts, ends): (Vec<_>, Vec<_>) =
            seen.map(|keys| (keys.start as u32, keys.end as u32)).unzip();
        let column = |bounds| Tensor::from_vec(bounds, (sequence.q_len(), 1), self.device());
        let keys = Tensor::arange(0, sequence.kv_len() as u32, self.device())?;
        keys.broadcast_ge(&column(starts)?)? * keys.broadcast_lt(&column(ends)?)?
    }

    fn number(&self, value: f32) -> Result<Tensor> {
        Tensor::new(value, self.device())
    }

    fn device(&self) -> &Device {
        self.qkv[0].device()
    }
}
