//! The CPU backend of attn-kit.
//!
//! One tiled kernel is compiled for AVX-512, AVX2, NEON and plain Rust, and the best that the host
//! has is picked at run time. Work runs on the current rayon pool, and results do not depend on its
//! size.
//!
//! ```
//! use std::sync::Arc;
//!
//! use attn_api::{Attention, AttentionBackend, Tensors, View, ViewMut};
//!
//! let cpu: Arc<dyn AttentionBackend> = Arc::new(attn_cpu::CpuBackend::new());
//! let shape = [1, 1, 2, 1];
//! let zeros = View::from_slice(&[0.0_f32; 2], &shape)?;
//! let values = View::from_slice(&[1.0_f32, 3.0], &shape)?;
//! let mut out = [0.0_f32; 2];
//! let tensors = Tensors::new(zeros, zeros, values, ViewMut::from_slice(&mut out, &shape)?);
//! Attention::new().causal().run(&cpu, tensors)?;
//! assert_eq!(out, [1.0, 2.0]);
//! # Ok::<(), attn_api::Error>(())
//! ```

mod backend;
mod block_mask;
mod costs;
mod element;
#[cfg(feature = "_fusion")]
mod fusion;
mod interpret;
mod kernel;
mod operations;
mod plan;
mod scratch;
mod select;
mod simd;
mod tensor;
mod threads;

pub use backend::CpuBackend;
