//! The optional second half of a backend: kernels for the programs that a fusion engine makes.
//!
//! A [`Job`] applies a [`Program`] at every point of a box, reading and writing tensors through
//! strided [`Access`]es. It is elementwise, or reduces along rows, or is the epilogue of a matrix
//! product. Graphs and patterns never reach a backend.
//!
//! A job exists only once it is checked, and a [`FusedPlan`] checks each run against it, so a
//! kernel needs no bounds checks of its own.
//!
//! ```
//! use attn_api::backend::fusion::{Access, Draft, Kind, Program, Step};
//! use attn_api::ir::{BinaryOp, Type};
//! use attn_api::{DType, Layout, View};
//!
//! // x[2, 3, 8] + bias[8]
//! let mut program = Program::new();
//! let x = program.push(Step::Read(0, Type::F32))?;
//! let bias = program.push(Step::Read(1, Type::F32))?;
//! let sum = program.push(Step::Binary(BinaryOp::Add, x, bias))?;
//! program.write(sum)?;
//!
//! let tensor = |len| Layout::new(DType::F32, &[len]).map(View::placeholder);
//! let job = Draft::new(program, &[2, 3, 8])
//!     .reads([Access::new(0, 0, &[24, 8, 1]), Access::new(1, 0, &[0, 0, 1])])
//!     .writes([Access::new(0, 0, &[24, 8, 1])])
//!     .check(&[tensor(48)?, tensor(8)?], &[tensor(48)?])?;
//! assert_eq!((job.kind(), job.shape()), (Kind::Elementwise, &[6, 8][..]));
//! # Ok::<(), attn_api::Error>(())
//! ```

mod access;
mod draft;
pub mod gpu;
mod job;
mod linear;
mod plan;
mod program;
mod rates;

pub use access::{Access, part_of, part_of_mut};
pub use draft::Draft;
pub use job::{Job, Kind, Level, Signature};
pub use linear::Linear;
pub use plan::{FusedCall, FusedKernel, FusedPlan, FusionBackend, PreparedJob};
pub use program::{Activation, Program, Reduction, Step};
pub use rates::Rates;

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
