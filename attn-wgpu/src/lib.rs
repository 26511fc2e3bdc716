//! The portable GPU backend of attn-kit: Vulkan, Metal, Direct3D 12, and WebGPU in a browser.
//!
//! Linking the crate registers the backend as `wgpu`. [`WgpuBackend`] also opens it directly, on a
//! device of its own or on yours.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use attn_api::{Attention, AttentionBackend, DType, Tensor, Tensors};
//! use attn_wgpu::WgpuBackend;
//!
//! # async fn example() -> attn_api::Result<()> {
//! let gpu: Arc<dyn AttentionBackend> = Arc::new(WgpuBackend::request().await?);
//! let shape = [1, 8, 512, 64];
//! let x = Tensor::from_f32(&gpu, DType::F16, &vec![0.5; 8 * 512 * 64], &shape)?;
//! let mut out = Tensor::zeros(&gpu, DType::F16, &shape)?;
//!
//! let tensors = Tensors::new(x.view(), x.view(), x.view(), out.view_mut());
//! Attention::new().causal().run(&gpu, tensors)?;
//! let values = out.to_f32().await?;
//! # Ok(())
//! # }
//! ```

mod approximate;
mod backend;
mod capabilities;
mod commands;
mod context;
mod fusion;
mod launch;
mod memory;
mod operations;
mod pipelines;
mod plan;
mod shape;
mod source;
#[cfg(all(test, not(target_arch = "wasm32")))]
mod tests;
#[cfg(not(target_arch = "wasm32"))]
mod timing;

pub use backend::WgpuBackend;
/// The version of wgpu whose devices, buffers and encoders this crate takes.
pub use wgpu;

use attn_api::Error;

/// What attn-kit's own crates share. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::features;
}

const NAME: &str = "wgpu";

// A browser opens its device asynchronously, which the registry cannot wait for.
#[cfg(not(target_arch = "wasm32"))]
attn_api::register_backend!(NAME, 50, || Ok(std::sync::Arc::new(WgpuBackend::new()?)));

fn unavailable(reason: impl ToString) -> Error {
    Error::Unavailable { backend: NAME.into(), reason: reason.to_string() }
}

fn unsupported(what: impl ToString) -> Error {
    Error::Unsupported { backend: NAME.into(), what: what.to_string() }
}

fn unusable_hint(reason: impl ToString) -> Error {
    Error::UnusableHint { backend: NAME.into(), reason: reason.to_string() }
}

fn failure(reason: impl ToString) -> Error {
    Error::Device { backend: NAME.into(), reason: reason.to_string() }
}
