//! Plain scalar kernels for the operations beside attention, in host memory. They define the
//! results, and let a small backend offer each operation in one line:
//! `Ok(PreparedOperation::new(problem, host::append))`.

use super::{AppendCall, CopyCall, MergeCall, Rotation, RowViews};
use crate::{Append, Result, View};

/// The least computed scale, whose inverse is finite and sends subnormal numbers to 0.
#[doc(hidden)]
pub const LEAST_SCALE: f32 = 1.0 / (1_u64 << 60) as f32;

/// Every index on the first three axes.
fn rows([batch, heads, positions, _]: [usize; 4]) -> impl Iterator<Item = [usize; 3]> {
    let count = batch * heads * positions;
    (0..count).map(move |n| [n / positions / heads, n / positions % heads, n % positions])
}

/// Rotates, quantises and stores new rows, as [`AppendProblem`](super::AppendProblem) says.
pub fn append(mut call: AppendCall<'_>) -> Result<()> {
    call.check_host("host")?;
    let problem = call.problem();
    for (write, mut views) in problem.writes().iter().zip(call.writes()) {
        let shape @ [.., positions, features] = write.source().shape();
        let mut row = Vec::new();
        for [batch, head, position] in rows(shape) {
            let token = batch * positions + position;
            let (slot, size) = (problem.slots()[token], problem.page_size());
            let place = match slot {
                _ if !write.is_pooled() => [batch, head, position],
                Append::SKIP => continue,
                slot => [slot as usize / size, head, slot as usize % size],
            };
            row.clear();
            row.extend((0..features).map(|f| views.source.get([batch, head, position, f])));
            if let Some(rotation) = problem.rotation().filter(|_| write.is_rotated()) {
                rotate(&mut row, rotation, token);
            }
            store(&mut row, &mut views, place);
        }
    }
    Ok(())
}

fn rotate(row: &mut [f32], rotation: &Rotation, token: usize) {
    let pairs = rotation.width() / 2;
    for (pair, [cos, sin]) in rotation.cos_sin()[token * pairs..][..pairs].iter().enumerate() {
        let [first, second] = rotation.features(pair);
        let (a, b) = (row[first], row[second]);
        (row[first], row[second]) = (a * cos - b * sin, b * cos + a * sin);
    }
}

fn store(row: &mut [f32], views: &mut RowViews<'_>, [page, head, slot]: [usize; 3]) {
    if let Some(limit) = views.target.layout().dtype().largest_code() {
        let mut scale =
            views.fixed_scales.map_or(1.0, |all| broadcast(&all, [page, head, slot, 0]));
        if let Some(scales) = &mut views.computed_scales {
            let is_finite = row.iter().all(|value| value.is_finite());
            if !is_finite {
                row.fill(0.0);
            }
            let peak = row.iter().fold(0.0, |peak, value| value.abs().max(peak));
            scale = (peak * limit.recip()).max(LEAST_SCALE);
            scales.set([page, head, slot, 0], if is_finite { scale } else { f32::NAN });
        }
        let inverse = scale.recip();
        for value in row.iter_mut() {
            let code = (*value * inverse).clamp(-limit, limit);
            // The sign of a NaN differs between machines.
            *value = if code.is_nan() { code.abs() } else { code };
        }
    }
    for (feature, &value) in row.iter().enumerate() {
        views.target.set([page, head, slot, feature], value);
    }
}

fn broadcast(view: &View<'_>, index: [usize; 4]) -> f32 {
    let shape = view.layout().padded_shape();
    view.get(std::array::from_fn(|axis| index[axis].min(shape[axis] - 1)))
}

/// Copies the first rows of pages over other pages.
pub fn copy_pages(mut call: CopyCall<'_>) -> Result<()> {
    call.check_host("host")?;
    let (problem, mut pool) = (call.problem(), call.pool());
    let [_, heads, _, features] = problem.pool().shape();
    for copy in problem.copies() {
        for [head, slot, feature] in rows([heads, copy.slots() as usize, features, 1]) {
            let [from, to] =
                [copy.source(), copy.target()].map(|page| [page as usize, head, slot, feature]);
            pool.copy_within(from, to);
        }
    }
    Ok(())
}

/// Merges two partial results, as [`MergeProblem`](super::MergeProblem) says.
pub fn merge(mut call: MergeCall<'_>) -> Result<()> {
    call.check_host("host")?;
    let (shape, parts) = (call.problem().out().shape(), call.parts());
    for [batch, head, row] in rows(shape) {
        let at = |feature| [batch, head, row, feature];
        let lses = parts.map(|[_, lse]| lse.get(at(0)));
        let peak = lses[0].max(lses[1]);
        let present = (0..2).filter(|&part| lses[part] != f32::NEG_INFINITY);
        let weights = lses.map(|lse| (lse - peak).exp());
        let sum: f32 = present.clone().map(|part| weights[part]).sum();
        for feature in 0..shape[3] {
            let terms = present.clone().map(|part| weights[part] * parts[part][0].get(at(feature)));
            call.out()
                .set(at(feature), terms.reduce(|a, b| a + b).map_or(0.0, |total| total / sum));
        }
        if let Some(mut lse) = call.lse() {
            lse.set(at(0), peak + sum.ln());
        }
    }
    Ok(())
}
