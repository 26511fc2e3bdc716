//! Merging the results of attention over two sets of keys.

use std::sync::Arc;

use crate::backend::operation::{Operation, OperationPlan, Views};
use crate::backend::validate::{ALL_AXES, LSE_AXES, WIDE_FLOATS, expect, four_axes};
use crate::backend::{Operand, OperationCall, PreparedOperation};
use crate::{AttentionBackend, DType, Feature, Result, View, ViewMut, limits};

/// The inputs and outputs of a [`merge`].
#[derive(Debug)]
#[must_use]
pub struct MergeTensors<'a> {
    parts: [[View<'a>; 2]; 2],
    out: ViewMut<'a>,
    lse: Option<ViewMut<'a>>,
}

impl<'a> MergeTensors<'a> {
    /// Each part is an output, `[B, H, L, Dv]`, and its f32 LSE, `[B, H, L]`. Each output may be
    /// f32, f16 or bf16 whatever the others are, so a running result can stay in f32.
    pub fn new(parts: [[View<'a>; 2]; 2], out: ViewMut<'a>) -> Self {
        Self { parts, out, lse: None }
    }

    /// Also writes the merged LSE, which a further merge needs.
    pub fn lse(mut self, lse: ViewMut<'a>) -> Self {
        self.lse = Some(lse);
        self
    }

    fn checked(self) -> Result<(MergeProblem, Views<'a>)> {
        // A compact output may have no heads.
        let shape = match *self.out.layout().shape() {
            [batch, 0, rows, features] => [batch, 0, rows, features],
            _ => four_axes("out", &self.out.layout())?,
        };
        limits::check("the number of features", shape[3], limits::MAX_ROW_SIZE)?;
        limits::check("the number of query rows", shape[..3].iter().product(), limits::MAX_ROWS)?;
        let mut views = Views::default();
        let mut part = |[out_name, lse_name]: [&'static str; 2], [out, lse]: [View<'a>; 2]| {
            expect(out_name, &out.layout(), WIDE_FLOATS, &shape)?;
            expect(lse_name, &lse.layout(), &[DType::F32], &shape[..3])?;
            Ok([
                views.read(out_name, out.spread(ALL_AXES)),
                views.read(lse_name, lse.spread(LSE_AXES)),
            ])
        };
        let parts = [
            part(["first out", "first lse"], self.parts[0])?,
            part(["second out", "second lse"], self.parts[1])?,
        ];
        expect("out", &self.out.layout(), WIDE_FLOATS, &shape)?;
        if let Some(lse) = &self.lse {
            expect("lse", &lse.layout(), &[DType::F32], &shape[..3])?;
        }
        let out = views.write("out", self.out.spread(ALL_AXES));
        let lse = self.lse.map(|lse| views.write("lse", lse.spread(LSE_AXES)));
        Ok((MergeProblem { parts, out, lse }, views))
    }
}

/// Turns the results of the same queries over two sets of keys into the result over both. On a GPU
/// the work is enqueued.
///
/// A sink must be in one part only. The weights come from f32 LSEs, so they lose precision as those
/// grow: under a bias of `-1e9` on every key, both parts weigh the same.
pub fn merge(backend: &Arc<dyn AttentionBackend>, tensors: MergeTensors<'_>) -> Result<()> {
    let (problem, views) = tensors.checked()?;
    OperationPlan::new(backend, &problem, &views)?.run(views)
}

/// A [`merge`], prepared for any number of runs on tensors of the same layouts.
#[derive(Debug)]
pub struct MergePlan(OperationPlan<MergeProblem>);

impl MergePlan {
    /// Checks the tensors, which are not touched and may be placeholders.
    pub fn new(backend: &Arc<dyn AttentionBackend>, tensors: MergeTensors<'_>) -> Result<Self> {
        let (problem, views) = tensors.checked()?;
        OperationPlan::new(backend, &problem, &views).map(Self)
    }

    /// Merges, or on a GPU enqueues the merge.
    pub fn run(&mut self, tensors: MergeTensors<'_>) -> Result<()> {
        self.0.run(tensors.checked()?.1)
    }
}

/// A checked merge. For each row, with `m` the greater LSE and `w = exp(lse - m)` for each part:
///
/// ```text
/// out = (w[0] * out[0] + w[1] * out[1]) / (w[0] + w[1])
/// lse = m + ln(w[0] + w[1])
/// ```
///
/// A part whose LSE is `-inf` is left out, whatever its output holds. With both left out, the
/// result is 0 and `-inf`. An LSE that is NaN makes the row and its LSE NaN.
#[derive(Clone, Debug)]
pub struct MergeProblem {
    parts: [[Operand; 2]; 2],
    out: Operand,
    lse: Option<Operand>,
}

impl MergeProblem {
    /// Checks the tensors, which may be placeholders, with no backend.
    #[doc(hidden)]
    pub fn new(tensors: MergeTensors<'_>) -> Result<Self> {
        Ok(tensors.checked()?.0)
    }

    /// Each part's output, in f32, f16 or bf16, and its f32 LSE, which has one feature.
    pub fn parts(&self) -> &[[Operand; 2]; 2] {
        &self.parts
    }

    /// The merged output, in f32, f16 or bf16.
    pub fn out(&self) -> &Operand {
        &self.out
    }

    /// The merged LSE.
    pub fn lse(&self) -> Option<&Operand> {
        self.lse.as_ref()
    }
}

impl Operation for MergeProblem {
    const FEATURE: Feature = Feature::Merge;

    fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.parts.iter().flatten().chain([&self.out]).chain(&self.lse)
    }

    fn prepare(&self, backend: &dyn AttentionBackend) -> Result<PreparedOperation<Self>> {
        backend.plan_merge(self)
    }
}

/// One checked run of a [`MergeProblem`].
pub type MergeCall<'a> = OperationCall<'a, MergeProblem>;

impl<'a> MergeCall<'a> {
    /// Each part's output and LSE.
    pub fn parts(&self) -> [[View<'a>; 2]; 2] {
        [[0, 1], [2, 3]].map(|part| part.map(|index| self.views.inputs[index].1))
    }

    /// The merged output.
    pub fn out(&mut self) -> ViewMut<'_> {
        self.views.outputs[0].1.reborrow()
    }

    /// The merged LSE.
    pub fn lse(&mut self) -> Option<ViewMut<'_>> {
        self.views.outputs.get_mut(1).map(|(_, lse)| lse.reborrow())
    }
}
