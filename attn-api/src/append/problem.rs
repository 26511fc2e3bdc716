//! An append, as a backend sees it.

use std::sync::Arc;

use crate::backend::operation::Operation;
use crate::backend::{Operand, OperationCall, PreparedOperation, Rotation};
use crate::{AttentionBackend, Feature, Result, View, ViewMut};

/// A checked append.
///
/// Each row of each [write](Self::writes) goes through these steps, in f32, with every operation
/// rounded to nearest even and none fused, so that all backends store the same bits:
///
/// 1. If it is rotated, each pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. A
///    device that cannot be kept from fusing may differ in the last bit here.
/// 2. For an f32, f16 or bf16 target it is rounded and stored. Otherwise `limit` is 448 for fp8 and
///    127 for int8.
/// 3. A computed scale is `max(max(|x|) * (1 / limit), 2^-60)`. If the row is not all finite, the
///    scale is NaN and every code is 0.
/// 4. Each code is `x * (1 / scale)`, clamped to `±limit` and rounded. Under a fixed scale, a NaN
///    gives `0x7f` in fp8 and 0 in int8.
#[derive(Clone, Debug)]
pub struct AppendProblem {
    pub(super) writes: Arc<[RowWrite]>,
    pub(super) slots: Arc<[u32]>,
    pub(super) rotation: Option<Rotation>,
}

impl AppendProblem {
    /// The keys, then any values, then any queries.
    pub fn writes(&self) -> &[RowWrite] {
        &self.writes
    }

    /// The number of tokens. Every source is `[B, heads, L, features]`, and token `b * L + l` is
    /// its `[b, _, l, _]`.
    pub fn tokens(&self) -> usize {
        self.slots.len()
    }

    /// The slots in a page of each pool.
    pub fn page_size(&self) -> usize {
        self.writes[0].target.shape()[2]
    }

    /// Each token's `page * page_size + slot`. They are distinct and inside the pools, but for
    /// [`Append::SKIP`](crate::Append::SKIP).
    pub fn slots(&self) -> &[u32] {
        &self.slots
    }

    /// How the keys and queries turn.
    pub fn rotation(&self) -> Option<&Rotation> {
        self.rotation.as_ref()
    }
}

impl Operation for AppendProblem {
    const FEATURE: Feature = Feature::Append;

    fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.writes
            .iter()
            .flat_map(|write| [&write.source, &write.target].into_iter().chain(&write.scales))
    }

    fn prepare(&self, backend: &dyn AttentionBackend) -> Result<PreparedOperation<Self>> {
        backend.plan_append(self)
    }
}

/// One tensor of new rows, and where they go.
#[derive(Clone, Copy, Debug)]
pub struct RowWrite {
    pub(super) source: Operand,
    pub(super) target: Operand,
    pub(super) scales: Option<Operand>,
    pub(super) computes_scales: bool,
    pub(super) is_pooled: bool,
    pub(super) is_rotated: bool,
}

impl RowWrite {
    /// The new rows, in f32, f16 or bf16.
    pub fn source(&self) -> &Operand {
        &self.source
    }

    /// A pool, `[pages, heads, page size, features]`, in f32, f16, bf16, fp8 or int8. For queries,
    /// a tensor of the source's shape in one of the first three.
    pub fn target(&self) -> &Operand {
        &self.target
    }

    /// Whether each row goes to its token's slot, and not to the index that it came from.
    pub fn is_pooled(&self) -> bool {
        self.is_pooled
    }

    /// Whether the problem's rotation applies.
    pub fn is_rotated(&self) -> bool {
        self.is_rotated
    }

    /// The f32 scales of an fp8 or int8 target, indexed as it is, with one feature.
    pub fn scales(&self) -> Option<&Operand> {
        self.scales.as_ref()
    }

    /// Whether the kernel writes the scales. If not it reads them, and an axis of size 1 broadcasts.
    pub fn computes_scales(&self) -> bool {
        self.computes_scales
    }
}

/// The tensors of one [`RowWrite`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RowViews<'a> {
    /// The new rows.
    pub source: View<'a>,
    /// Where they go.
    pub target: ViewMut<'a>,
    /// The scales to write.
    pub computed_scales: Option<ViewMut<'a>>,
    /// The scales to read.
    pub fixed_scales: Option<View<'a>>,
}

/// One checked run of an [`AppendProblem`].
pub type AppendCall<'a> = OperationCall<'a, AppendProblem>;

impl AppendCall<'_> {
    /// The tensors of each of [`AppendProblem::writes`].
    pub fn writes(&mut self) -> Vec<RowViews<'_>> {
        let writes = self.problem().writes();
        let mut inputs = self.views.inputs.iter().map(|&(_, view)| view);
        let mut outputs = self.views.outputs.iter_mut().map(|(_, view)| view.reborrow());
        let views = |write: &RowWrite| {
            let (source, target) = (inputs.next()?, outputs.next()?);
            let (computed_scales, fixed_scales) = match write.scales {
                Some(_) if write.computes_scales => (outputs.next(), None),
                Some(_) => (None, inputs.next()),
                None => (None, None),
            };
            Some(RowViews { source, target, computed_scales, fixed_scales })
        };
        writes.iter().filter_map(views).collect()
    }
}
