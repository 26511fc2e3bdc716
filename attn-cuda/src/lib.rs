//! The CUDA backend of attn-kit.
//!
//! Kernels are compiled at run time by NVRTC and cached on disk, so building this crate needs no
//! CUDA toolkit. Running it needs the driver and the NVRTC library.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `ATTN_CACHE_DIR` | where compiled kernels are kept, instead of `attn-kit` in the user's cache folder |
//! | `ATTN_CUDA_DUMP` | a folder that receives the source and PTX of each kernel as it is first used |

mod backend;
mod codegen;
mod compiler;
mod device;
mod disk_cache;
mod errors;
mod fusion;
mod graph;
mod kernel_code;
mod launch;
mod libraries;
mod memory;
mod select;
mod timing;

pub use backend::CudaBackend;
pub use graph::CudaGraph;

pub use memory::CudaMemory;

/// What attn-kit's own crates share. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::features;
    pub use crate::kernel_code::KernelCode;
}

const NAME: &str = "cuda";

attn_api::register_backend!(NAME, 100, || Ok(std::sync::Arc::new(CudaBackend::new(0)?)));
