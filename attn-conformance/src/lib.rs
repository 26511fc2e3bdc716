//! The f64 reference, conformance suite and case files of attn-kit.
//!
//! A backend's author tests it in one line:
//!
//! ```no_run
//! # let backend = attn_api::registry::best().unwrap();
//! attn_conformance::assert_conforms(&backend);
//! ```
//!
//! [`Suite`] runs the same checks with a filter and progress, and gives a [`Report`]. A [`Case`] is
//! one problem, read from a file or made at random, which any backend can run:
//!
//! ```no_run
//! use attn_api::{DType, Hints};
//! use attn_conformance::Case;
//!
//! let backend = attn_api::registry::best()?;
//! let case = Case::random([1, 16, 4, 4096, 4096, 128], DType::BF16, 0)?.causal();
//! let mut resident = case.upload(&backend)?;
//! let mut plan = resident.plan(&Hints::new())?;
//! let times = backend.time(20, &mut || resident.run(&mut plan))?;
//! let accuracy = case.judge_sample(&resident.outputs()?, 64)?;
//! # Ok::<(), attn_conformance::Error>(())
//! ```

mod case;
mod checks;
mod error;
mod fused;
mod host_tensor;
mod judge;
mod mask_check;
mod reference;
mod resident;
mod sample;
mod storage;
mod suite;
mod tolerance;

pub use case::{Case, Position, Shape, case_files};
pub use error::{Error, Result};
pub use fused::FusedCase;
pub use host_tensor::HostTensor;
pub use judge::Accuracy;
pub use mask_check::check_mask;
pub use resident::{Outputs, Resident};
pub use suite::{Failure, Progress, Report, Suite, Survey, assert_conforms, required_backends};
