//! Masks, tile classification and work scheduling for attn-kit.
//!
//! Users take ready-made [`masks`]. Backends take a [`Schedule`](schedule::Schedule), which cuts a
//! problem into work items that hold only the tiles its mask does not hide.

mod classify;
pub mod masks;
pub mod schedule;

pub use classify::Classifier;
