//! The f64 reference, conformance suite and case files of attn-kit.
//!
//! A backend's author tests it in one line:
//!
//! ```no_run
//! # let backend = attn_api::registry::best().unwrap();
//! attn_conformance::assert_conforms(&backend);
//! ```
//!
//! A [`Suite`] runs some of those checks, or seeded random problems, and gives a [`Report`]. A
//! [`Case`] is one problem, read from a file or built in Rust, which any backend can run:
//!
//! ```no_run
//! use attn_api::DType;
//! use attn_conformance::{Case, Suite};
//!
//! let backend = attn_api::registry::best()?;
//! let report = Suite::new().run_random(&backend, 0..1000);
//! assert!(report.is_success(), "{report}");
//!
//! let case = Case::random([1, 8, 2, 300, 300, 64], DType::BF16, 0)?.causal();
//! case.judge(&case.run(&backend)?)?;
//! # Ok::<(), attn_conformance::Error>(())
//! ```

mod case;
mod checks;
mod error;
mod fused;
mod host_tensor;
mod judge;
mod mask_check;
mod random;
mod reference;
mod resident;
mod sample;
mod storage;
mod suite;
mod tolerance;

pub use case::{Case, Position, Shape, case_files};
pub use error::{Error, Result};
pub use host_tensor::HostTensor;
pub use judge::Accuracy;
pub use mask_check::check_mask;
pub use resident::Outputs;
pub use suite::{Failure, Report, Suite, assert_conforms};
// For attn-kit's own command, tests and benchmarks. They may change in any release.
#[doc(hidden)]
pub use {
    fused::FusedCase,
    resident::Resident,
    suite::{Progress, required_backends},
};
