//! What a backend implements, and what it is given.
//!
//! A backend lists its [`Features`], and turns a [`Problem`] into a [`Prepared`] kernel, which
//! receives one [`Call`] for each run. Only this crate builds problems and calls, and only after
//! checking them, so a kernel needs no bounds checks of its own. The backward pass has a
//! [`BackwardProblem`] and a [`BackwardCall`] in their place.

mod backward;
mod band;
mod call;
mod contract;
mod dropout;
mod features;
mod lower;
mod problem;
mod sequences;
mod validate;

pub use backward::{BackwardCall, BackwardProblem, LARGE_LSE, LoadGradient};
pub use band::Band;
pub use call::Call;
pub use contract::{AttentionBackend, BackwardKernel, Kernel, Prepared};
pub use dropout::Dropout;
pub use features::{Feature, Features};
pub use problem::{Operand, Problem};
pub use sequences::Sequence;
