//! Merging two partial results, each an output and its LSE.

use std::sync::Arc;

use attn_api::DType::{self, BF16, F16, F32};
use attn_api::{AttentionBackend, Feature, MergeTensors};

use crate::checks::Checks;
use crate::checks::build::{noise, tensor, with_nans};
use crate::judge::Verdict;
use crate::reference::Wanted;
use crate::storage::{Placed, Storage};
use crate::tolerance::{EXPONENT, RECOMPUTING, Rounding, Tolerance};
use crate::{Accuracy, HostTensor, Outputs, Result};

const EMPTY: f32 = f32::NEG_INFINITY;

/// The LSEs of the two parts, which the rows take in turn.
const LSES: [[f32; 2]; 11] = [
    [0.3, 1.7],
    [5.0, 5.0],
    [-2.5, -9.0],
    [EMPTY, 1.0],
    [-3.0, EMPTY],
    [EMPTY, EMPTY],
    [1000.0, 1001.5],
    [-1e4, -1e4 - 1.0],
    [f32::MIN, f32::MAX],
    [f32::NAN, 0.0],
    [EMPTY, f32::NAN],
];

pub(super) fn add(checks: &mut Checks) {
    let mut add = |name: &str, shape: [usize; 4], types: Option<[DType; 2]>, storage, wants_lse| {
        let run = move |backend: &_, dtype| {
            let parts = [0, 1].map(|part| made_up(part, shape, types.map_or(dtype, |t| t[part])));
            let [a, b] = parts;
            let parts = [a?, b?];
            judge(&parts, &merge(backend, &parts, dtype, storage, wants_lse)?)
        };
        let check = checks.scenario(format!("merge/{name}"), &[Feature::Merge], run);
        if name != "rows" {
            check.only(&[if types.is_some() { F16 } else { BF16 }]);
        }
        if name == "odd_size" {
            check.small();
        }
    };
    add("rows", [2, 3, 37, 128], None, Storage::Packed, true);
    add("mixed_types", [1, 2, 20, 512], Some([F32, BF16]), Storage::Swapped(1, 2), true);
    add("odd_size", [2, 2, 11, 3], None, Storage::Offset(1), true);
    add("transposed_without_lse", [1, 2, 13, 40], None, Storage::Swapped(2, 3), false);
    add("grid_limit", [65_537, 1, 1, 1], None, Storage::Packed, true);
    add("empty", [2, 2, 0, 8], None, Storage::Packed, true);
}

/// A part whose empty rows hold NaN.
fn made_up(part: usize, shape: [usize; 4], dtype: DType) -> Result<Outputs> {
    let lse = |[batch, head, row]: [usize; 3]| LSES[(batch + 3 * head + row) % LSES.len()][part];
    let values = noise(F32, &[2, shape.iter().product()], 1.0)?;
    let out = HostTensor::generate(dtype, &shape, |place| values.at(&[part, place]) as f32)?;
    let out = with_nans(&out, |[batch, head, row, _]| lse([batch, head, row]) == EMPTY)?;
    Ok(Outputs::forward(out, Some(tensor(F32, &shape[..3], |[_, at @ ..]| lse(at))?)))
}

/// On the backend, into an output of this type. The first part and the results take `storage`.
pub(super) fn merge(
    backend: &Arc<dyn AttentionBackend>,
    [a, b]: &[Outputs; 2],
    dtype: DType,
    storage: Storage,
    wants_lse: bool,
) -> Result<Outputs> {
    let place = |part: &Outputs, storage| -> Result<_> {
        let place = |tensor| Placed::input(&**backend, tensor, storage);
        Ok([place(&part.out)?, place(part.require("lse")?)?])
    };
    let shape = a.out.shape();
    let ([a, a_lse], [b, b_lse]) = (place(a, storage)?, place(b, Storage::Packed)?);
    let mut out = Placed::output(&**backend, dtype, shape, storage)?;
    let mut lse = Placed::output(&**backend, F32, &shape[..3], storage)?;
    let parts = [[a.view()?, a_lse.view()?], [b.view()?, b_lse.view()?]];
    let tensors = MergeTensors::new(parts, out.view_mut()?);
    attn_api::merge(backend, if wants_lse { tensors.lse(lse.view_mut()?) } else { tensors })?;
    Ok(Outputs::forward(out.read("out")?, wants_lse.then(|| lse.read("lse")).transpose()?))
}

/// Holds a merge to the exact one of these parts, as they were rounded.
pub(super) fn judge(parts: &[Outputs; 2], merged: &Outputs) -> Result<Accuracy> {
    let lses = [parts[0].require("lse")?, parts[1].require("lse")?];
    let (size, rounding) = (merged.out.shape()[3], Rounding::to(merged.out.dtype()));
    let (mut out, mut lse) = (Vec::new(), Vec::new());
    for row in 0..lses[0].len() {
        let live = (0..2).map(|part| (part, lses[part].value(row)));
        let live: Vec<_> = live.filter(|&(_, lse)| lse != f64::NEG_INFINITY).collect();
        let top = live.iter().fold(f64::NEG_INFINITY, |top, &(_, lse)| top.max(lse));
        let sum: f64 = live.iter().map(|(_, lse)| (lse - top).exp()).sum();
        let value = top + sum.ln();
        lse.push(Wanted { value, allowed: Tolerance::lse(value, 0).min(f64::MAX) });
        out.extend((row * size..(row + 1) * size).map(|place| {
            let (mut value, mut error) = (0.0, 0.0);
            for &(part, lse) in &live {
                let term = (lse - top).exp() / sum * parts[part].out.value(place);
                value += term;
                error += term.abs() * (RECOMPUTING + EXPONENT * (top - lse));
            }
            let allowed = if live.is_empty() { 0.0 } else { rounding.after(value, error) };
            Wanted { value, allowed }
        }));
    }
    let mut verdict = Verdict::default();
    verdict.compare("out", &merged.out, out.into_iter().enumerate());
    if let Some(found) = &merged.lse {
        verdict.compare("lse", found, lse.into_iter().enumerate());
    }
    verdict.finish()
}
