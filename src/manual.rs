//! Makes the manual's Rust samples doctests. A test fails if a page with a sample is missing here.

#[doc = include_str!("../docs/attention.md")]
struct Attention;

#[doc = include_str!("../docs/masks.md")]
struct Masks;

#[doc = include_str!("../docs/sparsity.md")]
struct Sparsity;

#[doc = include_str!("../docs/training.md")]
struct Training;

#[cfg(feature = "fusion")]
#[doc = include_str!("../docs/fusion.md")]
struct Fusion;

#[cfg(all(feature = "candle", feature = "ndarray"))]
#[doc = include_str!("../docs/candle.md")]
struct Adapters;

#[cfg(feature = "candle")]
#[doc = include_str!("../docs/serving.md")]
struct Serving;

#[cfg(feature = "candle")]
#[doc = include_str!("../README.md")]
struct Readme;
