//! Makes the manual's Rust samples doctests. A test fails if a page with a sample is missing here.

#[doc = include_str!("../../docs/attention.md")]
struct Attention;

#[doc = include_str!("../../docs/masks.md")]
struct Masks;

#[doc = include_str!("../../docs/sparsity.md")]
struct Sparsity;

#[doc = include_str!("../../docs/training.md")]
struct Training;

#[doc = include_str!("../../docs/backends.md")]
struct Backends;

#[doc = include_str!("../../docs/conformance.md")]
struct Conformance;

#[doc = include_str!("../../docs/case-files.md")]
struct CaseFiles;

#[cfg(feature = "cuda")]
#[doc = include_str!("../../docs/cuda.md")]
struct Cuda;

#[cfg(all(feature = "wgpu", feature = "candle"))]
#[doc = include_str!("../../docs/wgpu.md")]
struct Wgpu;

#[cfg(feature = "candle")]
#[doc = include_str!("../../docs/from-candle-flash-attn.md")]
struct FromCandleFlashAttn;

#[cfg(feature = "candle")]
#[doc = include_str!("../../docs/from-pytorch.md")]
struct FromPyTorch;

#[cfg(feature = "fusion")]
#[doc = include_str!("../../docs/fusion.md")]
struct Fusion;

#[cfg(all(feature = "candle", feature = "ndarray"))]
#[doc = include_str!("../../docs/candle.md")]
struct Adapters;

#[cfg(feature = "candle")]
#[doc = include_str!("../../docs/serving.md")]
struct Serving;

#[cfg(feature = "candle")]
#[doc = include_str!("../../README.md")]
struct Readme;
