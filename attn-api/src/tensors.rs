use crate::{View, ViewMut};

/// The inputs and outputs of one call, each logically `[batch, head, position, feature]`.
#[derive(Debug)]
#[must_use]
pub struct Tensors<'a> {
    pub(crate) q: View<'a>,
    pub(crate) k: View<'a>,
    pub(crate) v: View<'a>,
    pub(crate) out: ViewMut<'a>,
    pub(crate) lse: Option<ViewMut<'a>>,
    pub(crate) workspace: Option<ViewMut<'a>>,
}

impl<'a> Tensors<'a> {
    /// `q` is `[B, Hq, Lq, D]`, `k` is `[B, Hkv, Lk, D]`, `v` is `[B, Hkv, Lk, Dv]` and `out` is
    /// `[B, Hq, Lq, Dv]`. All have one type, except that fp8 inputs give f16 or bf16, and that
    /// `k` and `v` may be [quantised](crate::Attention::kv_scales).
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>, out: ViewMut<'a>) -> Self {
        Self { q, k, v, out, lse: None, workspace: None }
    }

    /// Also writes each row's natural log of the softmax denominator, as f32 `[B, Hq, Lq]`.
    pub fn lse(mut self, lse: ViewMut<'a>) -> Self {
        self.lse = Some(lse);
        self
    }

    /// Lends the run its scratch memory: one axis with no gaps, aligned to 16 bytes, of at least
    /// [`Plan::workspace_bytes`](crate::Plan::workspace_bytes). Its type and contents do not matter.
    pub fn workspace(mut self, workspace: ViewMut<'a>) -> Self {
        self.workspace = Some(workspace);
        self
    }
}
