//! Masks made from a caller's tensors, closures and other masks.

use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords, Slot};
use attn_api::{CombinedMask, Result, SparseMask};

use super::per::{Numbers, Per};

/// Keeps the scores where a boolean or integer tensor, which broadcasts to `[B, Hq, Lq, Lk]`, is
/// not 0. Unlike [`Attention::mask_tensor`](attn_api::Attention::mask_tensor), it combines with
/// `or` and `not`.
#[derive(Clone, Copy, Debug)]
pub struct Dense(Slot<bool>);

impl Dense {
    /// Reads the tensor that is [bound](attn_api::Attention::bind) to `slot`.
    pub fn new(slot: &Slot<bool>) -> Self {
        Self(*slot)
    }
}

impl SparseMask for Dense {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0.for_score(at)
    }
}

/// Keeps the keys where a boolean or integer `[B, Lk]` tensor is not 0. Where the padding is known
/// on the host, a [`KeyRange`](super::KeyRange) lets the plan leave its tiles out.
#[derive(Clone, Copy, Debug)]
pub struct KeyPadding(Slot<bool>);

impl KeyPadding {
    /// Reads the tensor that is [bound](attn_api::Attention::bind) to `slot`.
    pub fn new(slot: &Slot<bool>) -> Self {
        Self(*slot)
    }
}

impl SparseMask for KeyPadding {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0.for_key(at)
    }
}

/// The mask of an [expression](attn_api::expr), for any lengths.
///
/// ```
/// let even_keys = attn_sparse::masks::from_expr(|at| (at.kv() % 2).eq(0));
/// ```
pub fn from_expr(
    keep: impl for<'t> Fn(Coords<'t>) -> Bool<'t> + Clone + Send + Sync + 'static,
) -> impl SparseMask + Clone {
    Expression(keep)
}

#[derive(Clone)]
struct Expression<F>(F);

impl<F: for<'t> Fn(Coords<'t>) -> Bool<'t> + Send + Sync + 'static> SparseMask for Expression<F> {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0(at)
    }
}

/// The mask `then` in the heads or sequences where `condition` holds, and `otherwise` in the rest.
/// Both are checked against every sequence.
pub fn select(
    condition: Per<bool>,
    then: impl SparseMask,
    otherwise: impl SparseMask,
) -> CombinedMask {
    let chosen = Chosen(Numbers::new(condition.map(|&holds| usize::from(holds))));
    chosen.clone().and(then).or(chosen.not().and(otherwise))
}

/// Keeps everything in some heads or sequences, and nothing in the rest.
#[derive(Clone)]
struct Chosen(Numbers);

impl SparseMask for Chosen {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0.at(at).ne(at.constant(0))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.0.check("select", problem)
    }
}
