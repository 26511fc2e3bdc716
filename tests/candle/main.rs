//! The candle adapter.

mod composed;
#[cfg(feature = "candle-cuda")]
mod cuda;
mod fused;
mod gradients;
mod pytorch;
mod serving;
mod sparsity;
mod support;
