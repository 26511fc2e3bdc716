//! The candle adapter.

mod composed;
#[cfg(feature = "candle-cuda")]
mod cuda;
mod fused;
mod gradients;
mod serving;
mod sparsity;
mod support;
