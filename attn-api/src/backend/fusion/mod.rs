//! The optional second half of a backend: kernels for the programs that a fusion engine makes.
//!
//! A [`Job`] applies a [`Program`] at every point of a box, reading and writing tensors through
//! strided [`Access`]es. It is elementwise, or reduces along rows, or is the epilogue of a matrix
//! product. Graphs and patterns never reach a backend.
//!
//! A job exists only once it is checked, and each [`FusedCall`] is checked against it, so a kernel
//! needs no bounds checks of its own. `attn_conformance::FusedCase` has jobs with known results.
//!
//! ```
//! use attn_api::backend::fusion::{FusedCall, FusionBackend, Job, PreparedJob};
//!
//! struct Mine;
//!
//! impl FusionBackend for Mine {
//!     fn plan(&self, job: &Job) -> attn_api::Result<PreparedJob> {
//!         // Compile `job.program()` here, once for each `job.signature()`.
//!         let source = format!("{:#?}", job.program().steps());
//!         Ok(PreparedJob::new(job, source.into(), |call: FusedCall<'_, '_>| {
//!             // Launch it here, over `call.job().shape()`.
//!             Ok(())
//!         }))
//!     }
//! }
//! ```

mod access;
mod draft;
#[cfg(feature = "_gpu")]
pub mod gpu;
mod job;
mod linear;
mod plan;
mod program;

pub use access::{Access, part_of, part_of_mut};
pub use draft::Draft;
pub use job::{Job, Kind, Level, Signature};
pub use linear::Linear;
pub use plan::{FusedCall, FusedKernel, FusedPlan, FusionBackend, PreparedJob};
pub use program::{Activation, Program, Reduction, Step};

/// Axes of a job, once those that can be are merged.
pub const MAX_AXES: usize = 6;
/// Steps in one program.
pub const MAX_STEPS: usize = 256;
/// Reads in one job.
pub const MAX_READS: usize = 24;
/// Writes in one job.
pub const MAX_WRITES: usize = 8;
/// Inputs and outputs of one job, together.
pub const MAX_TENSORS: usize = 16;

fn invalid(reason: impl Into<String>) -> crate::Error {
    crate::Error::option("fused job", reason)
}
