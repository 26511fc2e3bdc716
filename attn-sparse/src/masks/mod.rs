//! Ready-made masks. Combine them with `and`, `or` and `not`, and vary them with [`Per`].
//!
//! ```
//! use attn_api::{Attention, SparseMask, View};
//! use attn_sparse::masks::{Causal, Documents, Per, SlidingWindow};
//!
//! let packed = Causal.and(Documents::from_lengths(&[300, 84, 640]));
//! let by_head = SlidingWindow::causal(Per::head([64, 64, 256, 1024]));
//! let attention = Attention::<View>::new().mask(packed).mask(by_head);
//! ```
//!
//! No constructor fails. A bad value, or a mask built for other lengths, is an error when the
//! problem is planned. Sizes, lengths and lists are data, so changing them never compiles a kernel.

mod blocks;
mod custom;
mod neighbourhood;
mod per;
mod tokens;
mod windows;

use attn_api::Coverage;

pub use blocks::{BlockList, big_bird, from_fn, from_fn_each};
pub use custom::{Dense, KeyPadding, from_expr, select};
pub use neighbourhood::Neighbourhood;
pub use per::Per;
pub use tokens::{Documents, GlobalTokens, Tree, longformer};
pub use windows::{Causal, Chunked, Dilated, KeyRange, PrefixLm, SlidingWindow, Streaming};

fn coverage(keeps_any: bool, keeps_all: bool) -> Coverage {
    match (keeps_any, keeps_all) {
        (false, _) => Coverage::Empty,
        (true, false) => Coverage::Partial,
        (true, true) => Coverage::Full,
    }
}

/// The coverage of a region, from those of its parts. It stops at the first difference.
fn joined(mut parts: impl Iterator<Item = Coverage>) -> Option<Coverage> {
    let first = parts.next()?;
    let is_uniform = first != Coverage::Partial && parts.all(|part| part == first);
    Some(if is_uniform { first } else { Coverage::Partial })
}
