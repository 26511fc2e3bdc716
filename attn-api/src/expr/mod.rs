//! The language of masks and score changes.
//!
//! A closure or a [`SparseMask`](crate::SparseMask) receives handles, not numbers. Arithmetic on
//! them records an expression, which each backend compiles into its kernel.
//!
//! ```
//! use attn_api::expr::Table;
//! use attn_api::{Attention, View};
//!
//! let slopes = Table::new([0.5_f32, 0.25]);
//! let attention = Attention::<View>::new()
//!     .score(|s, at| s - (at.q() - at.kv()).to_f32() * slopes.at(at.head()));
//! ```
//!
//! A Rust number in an expression is a run-time parameter: changing it never recompiles. Every
//! operation is total. Integers wrap, divide by flooring, and give 0 for a zero divisor. Floats
//! follow IEEE 754, with functions and division good to a few units in the last place. Indices
//! are clamped.

mod coords;
mod handles;
mod lookup;
mod trace;

pub use coords::Coords;
pub(crate) use handles::sealed::Handle;
pub use handles::{Bool, F32, I32, Value, ValueKind};
pub(crate) use lookup::{Fit, SlotId, SlotUse};
pub use lookup::{Slot, Table};
pub(crate) use trace::Trace;
