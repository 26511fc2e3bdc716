//! Fast, exact attention for the CPU and GPUs, with your own masks and score changes.
//!
//! An [`Attention`] holds the options, [`Tensors`] holds the data, and a backend does the work.
//!
//! ```
//! use attn_kit::{Attention, Tensors, View, ViewMut, registry};
//!
//! // [batch, head, position, feature]
//! let shape = [1, 1, 3, 1];
//! let zeros = View::from_slice(&[0.0_f32; 3], &shape)?;
//! let values = View::from_slice(&[2.0_f32, 4.0, 9.0], &shape)?;
//! let mut out = [0.0_f32; 3];
//!
//! let tensors = Tensors::new(zeros, zeros, values, ViewMut::from_slice(&mut out, &shape)?);
//! Attention::new().causal().run(&registry::named("cpu")?, tensors)?;
//! assert_eq!(out.map(f32::round), [2.0, 3.0, 5.0]);
//! # Ok::<(), attn_kit::Error>(())
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `cpu` (default) | the SIMD backend |
//! | `cuda` | the NVIDIA backend, which builds with no CUDA toolkit |
//! | `wgpu` | the backend for any GPU, through Vulkan, Metal, Direct3D 12 or WebGPU |
//! | `ndarray` | the `ndarray` module |
//! | `candle` | the `candle` module, for CPU and Metal tensors |
//! | `candle-cuda` | the same for CUDA tensors; candle needs the toolkit to build |
//! | `profiles` | the `profile` module, which keeps head tables in JSON files |
//! | `fusion` | the `fusion` module, which compiles graphs of plain operations |
//! | `cli` | the `attn-kit` command |

#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "fusion")]
pub mod fusion;
#[cfg(any(feature = "candle", feature = "ndarray"))]
mod host;
#[cfg(all(any(test, doctest), feature = "cpu"))]
mod manual;
#[cfg(feature = "ndarray")]
pub mod ndarray;
#[cfg(feature = "profiles")]
pub mod profile;

pub use attn_api::{
    Append, AppendPlan, AppendTensors, Attention, AttentionBackend, CacheConfig, Capacity, Choice,
    CombinedMask, CopyPlan, Coverage, DType, Element, Error, F8E4M3, Feature, Features, Gradients,
    Hints, KvCache, Layout, Memory, MergePlan, MergeTensors, PageCopy, PageTables, Pairing, Plan,
    PlanCache, Pool, Readback, Region, Result, Rope, SequenceId, SparseMask, Step, Tensor, Tensors,
    View, ViewMut, WritableElement, backend, bf16, copy_pages, expr, f16, ir, limits, merge,
    register_backend, registry,
};
// Naming a backend's crate also links it, which is what puts it in the registry.
#[cfg(feature = "cpu")]
pub use attn_cpu as cpu;
#[cfg(feature = "cuda")]
pub use attn_cuda as cuda;
pub use attn_sparse::{Pattern, Picture, approximate, heads, masks, schedule, scores};
#[cfg(feature = "wgpu")]
pub use attn_wgpu as wgpu;
