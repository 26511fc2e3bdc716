//! Masks, score changes, tile classification and work scheduling for attn-kit.
//!
//! Users take ready-made [`masks`] and [`scores`], and look at a mask through its [`Pattern`].
//! [`heads`] and [`approximate`] trade accuracy for speed.
//! Backends take a [`Schedule`](schedule::Schedule), which cuts a problem into work items that hold
//! only the tiles its mask does not hide.

pub mod approximate;
mod classify;
pub mod heads;
pub mod masks;
mod pattern;
mod picture;
mod random;
pub mod schedule;
pub mod scores;

use attn_api::internal::check_limit;
use attn_api::{Error, Result};

use classify::Classifier;
pub use pattern::Pattern;
pub use picture::Picture;

/// What attn-kit's own crates share. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::classify::Classifier;
    pub use crate::schedule::classes::Class;
    pub use crate::schedule::runs::{RunList, cut_list, even_sizes};
}

fn invalid<T>(option: &'static str, reason: impl Into<String>) -> Result<T> {
    Err(Error::InvalidOption { option, reason: reason.into() })
}
