//! Appending, copying pages and merging, an element at a time.

use attn_api::backend::{
    AppendCall, AppendProblem, CopyCall, MergeCall, OperationKernel, RowViews, Update,
};
use attn_api::{Append, DType, Pairing, Result, bf16};

use super::kernel::broadcast;
use super::{Fault, Fault::*};

/// Every index on the first three axes.
fn rows([batch, heads, len, _]: [usize; 4]) -> impl Iterator<Item = [usize; 3]> {
    (0..batch * heads * len).map(move |row| [row / len / heads, row / len % heads, row % len])
}

pub struct Appender {
    pub fault: Option<Fault>,
    pub problem: AppendProblem,
}

impl OperationKernel<AppendProblem> for Appender {
    fn run(&mut self, mut call: AppendCall<'_>) -> Result<()> {
        let size = self.problem.page_size();
        for (write, mut views) in self.problem.writes().iter().zip(call.writes()) {
            let shape = write.source().shape();
            for [batch, head, position] in rows(shape) {
                let token = batch * shape[2] + position;
                let at = match self.problem.slots()[token] {
                    _ if !write.is_pooled() => [batch, head, position],
                    Append::SKIP if self.fault == Some(WritesSkippedTokens) => [4, head, 0],
                    Append::SKIP => continue,
                    slot => [slot as usize / size, head, slot as usize % size],
                };
                let feature = |feature| views.source.get([batch, head, position, feature]);
                let mut row: Vec<f32> = (0..shape[3]).map(feature).collect();
                if write.is_rotated() && (write.is_pooled() || self.fault != Some(LeavesQueries)) {
                    self.rotate(&mut row, token);
                }
                self.store(&row, &mut views, at);
            }
        }
        Ok(())
    }

    fn update(&mut self, problem: &AppendProblem) -> Result<Update> {
        if self.fault != Some(KeepsPlannedSlots) {
            self.problem = problem.clone();
        }
        Ok(Update::Done)
    }
}

impl Appender {
    fn rotate(&self, row: &mut [f32], token: usize) {
        let rotation = self.problem.rotation().expect("the row is rotated");
        let start = if self.fault == Some(RotatesFirstFeatures) { 0 } else { rotation.start() };
        let (row, pairs) = (&mut row[start..], rotation.width() / 2);
        for pair in 0..pairs {
            let [cos, sin] = match (self.fault, rotation.cos_sin()[token * pairs + pair]) {
                (Some(NarrowsTheRotation), exact) => exact.map(|x| bf16::from_f32(x).to_f32()),
                (Some(RotatesBackwards), [cos, sin]) => [cos, -sin],
                (_, exact) => exact,
            };
            let is_halves =
                rotation.pairing() == Pairing::Halves || self.fault == Some(PairsHalves);
            let (a, b) = if is_halves { (pair, pairs + pair) } else { (2 * pair, 2 * pair + 1) };
            // Fused, as WGSL may do it.
            (row[a], row[b]) =
                (row[a].mul_add(cos, -row[b] * sin), row[b].mul_add(cos, row[a] * sin));
        }
    }

    fn store(&self, row: &[f32], views: &mut RowViews<'_>, [page, head, slot]: [usize; 3]) {
        let limit: f32 = if views.target.layout().dtype() == DType::I8 { 127.0 } else { 448.0 };
        let mut scale = views.fixed_scales.map(|all| broadcast(all, [page, head, slot, 0]));
        if let Some(scales) = &mut views.computed_scales {
            let peak = row.iter().fold(0.0, |peak, value| value.abs().max(peak));
            let least = if self.fault == Some(DividesByZeroScale) { 0.0 } else { 0.5_f32.powi(60) };
            let is_finite = row.iter().all(|value| value.is_finite());
            let computed = if is_finite { (peak * limit.recip()).max(least) } else { f32::NAN };
            scales.set([page, head, slot, 0], *scale.insert(computed));
        }
        for (feature, &value) in row.iter().enumerate() {
            let code = scale.map_or(value, |scale| match value * scale.recip() {
                _ if scale.is_nan() => 0.0,
                code if self.fault == Some(RoundsTiesAway) => code.clamp(-limit, limit).round(),
                code => code.clamp(-limit, limit),
            });
            views.target.set([page, head, slot, feature], code);
        }
    }
}

pub fn copy_pages(fault: Option<Fault>, mut call: CopyCall<'_>) -> Result<()> {
    let (pool, copies) = (*call.problem().pool(), call.problem().copies());
    let ([_, heads, page_size, features], size) = (pool.shape(), pool.dtype().size());
    let start = call.pool().host_ptr().unwrap();
    let address = |index: [usize; 4]| {
        let steps = index.into_iter().zip(pool.strides()).map(|(at, step)| at as isize * step);
        start.wrapping_offset(steps.sum::<isize>() * size as isize)
    };
    for copy in copies {
        let slots = if fault == Some(CopiesWholePages) { page_size } else { copy.slots() as usize };
        for [head, slot, feature] in rows([heads, slots, features, 1]) {
            let [from, to] =
                [copy.source(), copy.target()].map(|page| [page as usize, head, slot, feature]);
            // SAFETY: both are elements of the pool, in different pages.
            unsafe { address(to).copy_from_nonoverlapping(address(from), size) };
        }
    }
    Ok(())
}

pub fn merge(fault: Option<Fault>, mut call: MergeCall<'_>) -> Result<()> {
    let (shape, parts) = (call.problem().out().shape(), call.parts());
    for [batch, head, row] in rows(shape) {
        let at = |feature| [batch, head, row, feature];
        let lses = parts.map(|[_, lse]| lse.get(at(0)));
        let top = if fault == Some(MergeOverflows) { 0.0 } else { lses[0].max(lses[1]) };
        let weights = lses.map(|lse| match lse {
            f32::NEG_INFINITY => 0.0,
            _ if fault == Some(MergesInBase2) => (lse - top).exp2(),
            _ => (lse - top).exp(),
        });
        let sum = weights[0] + weights[1];
        for feature in 0..shape[3] {
            let term = |part: usize| match weights[part] {
                0.0 if fault != Some(MultipliesEmptyParts) => 0.0,
                weight => weight * parts[part][0].get(at(feature)),
            };
            call.out().set(at(feature), if sum == 0.0 { 0.0 } else { (term(0) + term(1)) / sum });
        }
        call.lse().into_iter().for_each(|mut lse| lse.set(at(0), top + sum.ln()));
    }
    Ok(())
}
