//! Merges two partial results by their LSEs.

use attn_api::Result;
use attn_api::backend::MergeCall;

use super::for_each_row;
use crate::backend::NAME;
use crate::tensor::{Input, Output};

pub(crate) fn merge(mut call: MergeCall<'_>) -> Result<()> {
    call.check_host(NAME)?;
    let (problem, views) = (call.problem(), call.parts());
    let input = |part: usize, n: usize| Input::new(views[part][n], &problem.parts()[part][n]);
    let [outs, lses] = [0, 1].map(|n| [input(0, n), input(1, n)]);
    let out = call.out().host_ptr().expect("a call's tensors are in its backend's memory");
    let lse = call.lse().and_then(|mut lse| lse.host_ptr());
    // SAFETY: these are the call's outputs, which stay exclusively borrowed until this returns.
    let output = |(start, operand)| unsafe { Output::new(start, operand) };
    let (out, lse) = (output((out, problem.out())), lse.zip(problem.lse()).map(output));

    for_each_row(problem.out().shape(), |at @ [batch, head, row], [total, part]| {
        let lses = lses.map(|lse| lse.get::<f32>([batch, head, row, 0]));
        let top = lses[0].max(lses[1]);
        let weights = lses.map(|lse| (lse != f32::NEG_INFINITY).then(|| (lse - top).exp()));
        let sum: f32 = weights.iter().flatten().sum();
        total.fill(0.0);
        for (weight, values) in weights.into_iter().zip(&outs) {
            let Some(share) = weight.map(|weight| weight / sum) else { continue };
            values.read_row(at, part);
            total.iter_mut().zip(&*part).for_each(|(total, value)| *total += share * value);
        }
        // SAFETY: each row is visited once.
        unsafe {
            out.write_floats(at, total);
            lse.iter().for_each(|lse| lse.write_floats(at, &[top + sum.ln()]));
        }
    });
    Ok(())
}
