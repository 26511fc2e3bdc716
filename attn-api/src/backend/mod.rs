//! What a backend implements, and what it is given.
//!
//! A backend lists its [`Features`], and turns a [`Problem`] into a [`Prepared`] kernel, which
//! receives one [`Call`] for each run. Only this crate builds problems and calls, and only after
//! checking them, so a kernel needs no bounds checks of its own. The backward pass has a
//! [`BackwardProblem`] and a [`BackwardCall`] in their place.
//!
//! Appending, copying pages and merging are optional. Each is an [`OperationKernel`], and [`host`]
//! has one of each for host memory.

mod backward;
mod band;
mod block_mask;
mod call;
pub(crate) mod contract;
pub(crate) mod coordinates;
mod dropout;
pub(crate) mod features;
#[doc(hidden)]
pub mod fusion;
mod heads;
pub mod host;
mod lower;
pub(crate) mod operation;
pub(crate) mod prefixes;
mod problem;
#[doc(hidden)]
pub mod selection;
mod sequences;
pub(crate) mod validate;

#[doc(hidden)]
pub use backward::LARGE_LSE;
pub use backward::{BackwardCall, BackwardProblem, LoadGradient};
pub use band::Band;
pub use block_mask::BlockMask;
pub use call::Call;

pub use contract::{BackwardKernel, Kernel, Prepared, Update};
pub use dropout::Dropout;
use features::{Feature, Features};
pub use operation::{OperationCall, OperationKernel, PreparedOperation};
pub use problem::{Operand, Problem};
pub use sequences::Sequence;

pub use crate::append::problem::{AppendCall, AppendProblem, RowViews, RowWrite};
pub use crate::append::rope::Rotation;
pub use crate::copy::{CopyCall, CopyProblem};
pub use crate::merge::{MergeCall, MergeProblem};
