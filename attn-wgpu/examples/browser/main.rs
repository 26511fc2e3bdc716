//! The Rust half of a page that runs attention on WebGPU, checks it, and times it.
//!
//! docs/wgpu.md has the commands that build and serve it.
#![cfg(target_arch = "wasm32")]

use std::sync::Arc;

use attn_api::{Attention, AttentionBackend, DType, Tensor, Tensors};
use attn_wgpu::WgpuBackend;
use wasm_bindgen::prelude::*;

const HEADS: usize = 8;
const HEAD_SIZE: usize = 64;
const CHECKED_ROWS: usize = 32;
const TIMED_MS: f64 = 300.0;

/// An open GPU.
#[wasm_bindgen]
pub struct Gpu(Arc<dyn AttentionBackend>);

/// What one problem gave.
#[wasm_bindgen(getter_with_clone)]
pub struct Outcome {
    /// The kernel that the plan chose.
    pub kernel: String,
    /// The largest difference from an f64 reference, on rows spread over the output.
    pub error: f64,
    /// The mean time of a run, with the data already on the device.
    pub milliseconds: f64,
    /// The rate on the scores that the mask keeps.
    pub gflops: f64,
}

#[wasm_bindgen]
impl Gpu {
    /// Opens the browser's adapter.
    pub async fn open() -> Result<Gpu, JsError> {
        Ok(Self(Arc::new(WgpuBackend::request().await?)))
    }

    /// The adapter, as far as the browser tells.
    pub fn name(&self) -> String {
        self.0.device()
    }

    /// Runs `queries` rows against `keys` keys. `dtype` is `f32`, `f16` or `bf16`.
    pub async fn run(
        &self,
        dtype: &str,
        queries: usize,
        keys: usize,
        causal: bool,
    ) -> Result<Outcome, JsError> {
        let dtypes = [DType::F32, DType::F16, DType::BF16];
        let known = dtypes.into_iter().find(|known| known.to_string() == dtype);
        let dtype = known.ok_or_else(|| JsError::new("the type must be f32, f16 or bf16"))?;
        if queries == 0 || queries > keys || keys > 1 << 16 {
            return Err(JsError::new("it needs 1 <= queries <= keys <= 65536"));
        }
        let gpu = &self.0;
        let random = |length: usize| {
            let value = |_| (4.0 * js_sys::Math::random() - 2.0) as f32;
            let values: Vec<f32> = (0..HEADS * length * HEAD_SIZE).map(value).collect();
            Tensor::from_f32(gpu, dtype, &values, &[1, HEADS, length, HEAD_SIZE])
        };
        let (q, k, v) = (random(queries)?, random(keys)?, random(keys)?);
        let mut out = Tensor::zeros(gpu, dtype, &[1, HEADS, queries, HEAD_SIZE])?;
        let attention = if causal { Attention::new().causal() } else { Attention::new() };
        let mut plan =
            attention.plan(&self.0, Tensors::new(q.view(), k.view(), v.view(), out.view_mut()))?;

        // Reading anything waits for the work before it. The first batch also compiles the kernel.
        let fence = Tensor::zeros(gpu, DType::F32, &[1])?;
        let mut batch = async |runs: u32| -> attn_api::Result<f64> {
            let start = js_sys::Date::now();
            for _ in 0..runs {
                plan.run(&attention, Tensors::new(q.view(), k.view(), v.view(), out.view_mut()))?;
            }
            fence.to_f32().await?;
            Ok((js_sys::Date::now() - start) / f64::from(runs))
        };
        batch(1).await?;
        let runs = (TIMED_MS / batch(1).await?.max(1.0)).ceil() as u32;
        let milliseconds = batch(runs).await?;

        // Read back, so that the reference starts from the same rounded inputs.
        let [q, k, v, out] =
            [q.to_f32().await?, k.to_f32().await?, v.to_f32().await?, out.to_f32().await?];
        let visible = |query: usize| if causal { keys - queries + query + 1 } else { keys };
        let error = (0..CHECKED_ROWS).map(|sample| {
            let row = sample * (HEADS * queries - 1) / (CHECKED_ROWS - 1);
            let own = row * HEAD_SIZE..(row + 1) * HEAD_SIZE;
            let start = row / queries * keys * HEAD_SIZE;
            let seen = start..start + visible(row % queries) * HEAD_SIZE;
            row_error(&q[own.clone()], &k[seen.clone()], &v[seen], &out[own])
        });
        let scores: f64 = (0..queries).map(|query| visible(query) as f64).sum();
        Ok(Outcome {
            kernel: plan.choice().to_string(),
            error: largest(error),
            milliseconds,
            gflops: (4 * HEADS * HEAD_SIZE) as f64 * scores / milliseconds / 1e6,
        })
    }
}

fn row_error(query: &[f32], keys: &[f32], values: &[f32], out: &[f32]) -> f64 {
    let weight = |key: &[f32]| {
        let dot: f64 = query.iter().zip(key).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
        (dot / (HEAD_SIZE as f64).sqrt()).exp()
    };
    let weights: Vec<f64> = keys.chunks(HEAD_SIZE).map(weight).collect();
    let total: f64 = weights.iter().sum();
    largest(out.iter().enumerate().map(|(feature, &found)| {
        let column = values[feature..].iter().step_by(HEAD_SIZE);
        let sum: f64 = column.zip(&weights).map(|(&value, weight)| f64::from(value) * weight).sum();
        sum / total - f64::from(found)
    }))
}

/// The largest magnitude, with NaN above all.
fn largest(differences: impl Iterator<Item = f64>) -> f64 {
    differences.map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
}
