//! Dropout keeps the scores that its definition says, in both passes.

use attn_api::DType::{self, BF16, F16, F32};

use super::backward::sorting;
use super::build::{D, LONG, averaging, noise, random, single, tensor};
use super::probes::counting;
use super::sequences::ragged;
use super::{Checks, Procedure, TRAINED};
use crate::{Case, Result, Shape};

/// Both of its halves matter.
const SEED: u64 = 0x9e37_79b9_0000_0007;

pub(super) fn add(checks: &mut Checks) {
    forward(checks);
    backward(checks);
}

/// Sequences whose index, row and key all differ from their places in the tensors.
fn packed(dtype: DType) -> Result<Case> {
    let case = ragged([4, 2], &[70, 0, 131, 1], &[150, 9, 131, 200], dtype)?;
    Ok(case.causal().dropout(0.25, SEED))
}

fn with_options(dtype: DType) -> Result<Case> {
    let case = random([2, 2, 1, 140, 270, 128], dtype)?.softcap(2.0).window(150, 7);
    let case = case.bias(noise(F32, &[2, 140, 270], 1.0)?).sinks(noise(F32, &[2], 4.0)?);
    Ok(case.dropout(0.1, 1))
}

fn forward(checks: &mut Checks) {
    let pattern = |t| Ok(counting([2, 2, 1, 140, LONG, D], t, 1)?.dropout(0.5, SEED));
    checks.add("dropout/forward/pattern", pattern).splits(&[2]).small();
    let decode = |t| Ok(counting([3, 8, 2, 1, 705, D], t, 1)?.dropout(0.3, SEED));
    checks.add("dropout/forward/decode", decode).only(&TRAINED).splits(&[1, 3]);
    checks.add("dropout/forward/ragged", packed).only(&[BF16]);
    checks.add("dropout/forward/with_options", with_options).only(&[F32, BF16]).splits(&[2]);
    for (name, rate) in [("rare", 1e-3), ("nearly_all", 0.99)] {
        let build = move |t| Ok(counting(single(70, 200), t, 1)?.dropout(rate, 0));
        checks.add(format!("dropout/forward/{name}"), build).only(&[F32, F16]);
    }
    let reused = |t| Ok(counting(single(70, 200), t, 1)?.dropout(0.5, 1));
    let check = checks.add("dropout/forward/plan_reuse", reused).only(&[F32, BF16]);
    check.procedure(Procedure::AfterOther(|case| case.dropout(0.5, 2)));
}

fn backward(checks: &mut Checks) {
    // With `V` and `dO` the identity, the output is the dropped weights, and `dV` their transpose.
    let transposed = |t| {
        let identity = |[.., row, column]: [usize; 4]| f32::from(u8::from(row == column));
        let case = averaging(Shape::new(single(65, 65)).with_value_size(65), t, identity)?;
        Ok(case.d_out(tensor(t, &[1, 1, 65, 65], identity)?).dropout(0.5, SEED))
    };
    checks.add_trained("dropout/backward/identity", transposed).only(&[F32]);
    let pattern = |t| Ok(sorting([2, 2, 1, 140, 270, D], t)?.dropout(0.5, SEED));
    checks.add_trained("dropout/backward/pattern", pattern).small();
    checks.add_trained("dropout/backward/ragged", packed).only(&[F32, BF16]);
    checks.add_trained("dropout/backward/with_options", with_options).only(&[F32, BF16]);
    let reused = |t| Ok(sorting(single(70, 200), t)?.dropout(0.5, 1));
    let check = checks.add_trained("dropout/backward/plan_reuse", reused).only(&[F16]);
    check.procedure(Procedure::AfterOther(|case| case.dropout(0.5, 2)));
}
