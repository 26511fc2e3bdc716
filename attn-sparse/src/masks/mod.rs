//! Ready-made masks. Combine them with `and`, `or` and `not`.

use attn_api::SparseMask;
use attn_api::expr::{Bool, Coords};

/// Keeps the keys at or before the query's position.
#[derive(Clone, Copy, Debug)]
pub struct Causal;

impl SparseMask for Causal {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().le(at.q())
    }
}
