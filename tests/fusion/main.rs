//! The fusion engine, on every backend that offers fusion. Only `candle` needs candle.
//!
//! `ATTN_FUSION_BACKEND` names one backend to test, and `ATTN_FUSION_SEEDS`, such as `0..500`, the
//! random graphs.

mod attention;
mod calls;
#[cfg(feature = "candle")]
mod candle;
mod constraints;
mod formulas;
mod halves;
mod kernels;
mod patterns;
mod random;
mod support;
