//! Gradients that are known without a program, and values at the edge of what the types hold.

use attn_api::DType::{self, BF16, F16, F32};

use crate::checks::Checks;
use crate::checks::build::{
    D, LONG, averaging, floats, given, noise, ramp, random, single, tensor, truths,
};
use crate::{Case, Result};

pub(super) fn add(checks: &mut Checks) {
    empty_rows(checks);
    extreme_biases(checks);
    large_scores(checks);
    sums(checks);
}

fn with_ones(case: Case) -> Result<Case> {
    let ones = tensor(case.out_dtype, &case.out_shape(), |_| 1.0)?;
    Ok(case.d_out(ones))
}

fn one_and_three(rows: usize, dtype: DType) -> Result<Case> {
    with_ones(averaging(single(rows, 2), dtype, |[_, _, key, _]| [1.0, 3.0][key])?)
}

fn empty_rows(checks: &mut Checks) {
    let masked =
        |t| Ok(one_and_three(2, t)?.mask_tensor(truths(&[2, 2], |[.., row, _]| row == 0)?));
    let check = checks.backward("empty_row/mask", masked).only(&[F32, BF16]);
    check.gradient("dq", [0.0, 0.0]).gradient("dv", [0.5, 0.5]);
    let biased = |t| {
        let values = noise(F32, &[140, 270], 1.0)?;
        let bias = tensor(F32, &[140, 270], |index @ [.., row, key]| match row % 5 == 2 {
            false if (row + key) % 3 > 0 => values.at(&index) as f32,
            _ => f32::NEG_INFINITY,
        })?;
        Ok(random(single(140, 270), t)?.bias(bias))
    };
    checks.backward("empty_row/bias", biased).only(&[F32, BF16]);
    checks.backward("empty_row/whole_tiles", |t| Ok(random(single(LONG, 100), t)?.causal()));

    let sequences = |t| {
        with_ones(ramp(single(3, 5), t)?.ragged_queries(&[0, 0, 2, 3]).ragged_keys(&[0, 2, 5, 5]))
    };
    let check = checks.backward("ragged/empty_sequences", sequences);
    check.gradient("dk", [0.0; 5]).gradient("dv", [0.0, 0.0, 2.0 / 3.0, 2.0 / 3.0, 2.0 / 3.0]);
}

/// The LSE of such a row is its largest score, whatever the sum was.
fn extreme_biases(checks: &mut Checks) {
    let (min, max) = (f32::MIN, f32::MAX);
    let pairs = [
        ("both", [min, min], [0.5, 0.5]),
        ("one", [min, 0.0], [0.0, 1.0]),
        ("span", [max, min], [1.0, 0.0]),
    ];
    for (name, bias, dv) in pairs {
        let build = move |t| Ok(one_and_three(1, t)?.bias(floats(&bias)?).with_separate_scores());
        let check = checks.backward(&format!("extreme_bias/{name}"), build);
        check.only(&[F32, BF16]).gradient("dv", dv);
    }
    let long_rows = move |t| {
        let level = |[.., row, key]: [usize; 4]| match key % 3 == 0 || key > 200 {
            true => [-1e9, min, 1e9, 0.0, -1e4][row % 5],
            false => f32::NEG_INFINITY,
        };
        let case = super::sorting(single(140, LONG), t)?;
        Ok(case.bias(tensor(F32, &[140, LONG], level)?).with_separate_scores())
    };
    checks.backward("extreme_bias/long_rows", long_rows).only(&[F32, BF16]);
    let padded = move |t| {
        let level = |[.., key]: [usize; 4]| if (200..300).contains(&key) { 0.0 } else { min };
        Ok(random(single(70, LONG), t)?.bias(tensor(F32, &[LONG], level)?))
    };
    checks.backward("extreme_bias/as_padding", padded).only(&[F32, BF16]);
}

/// A score that is made again must not land above its row's LSE by enough to overflow.
fn large_scores(checks: &mut Checks) {
    for (name, size) in [("1e4", 1e4), ("1e12", 1e12), ("minus_1e12", -1e12)] {
        // Two keys in three are far below the others, which share the weight.
        let build = move |t| {
            let far = if size > 0.0 { 0.5 } else { 2.0 };
            let key = |[_, _, key, _]: [usize; 4]| if key % 3 == 1 { 1.0 } else { far };
            let value = |[_, _, key, feature]: [usize; 4]| ((key + feature) % 7) as f32;
            let case = given(single(20, 270), t, [&|_| f32::signum(size), &key, &value])?;
            Ok(case.scale(f32::abs(size) / D as f32).with_separate_scores())
        };
        checks.backward(&format!("large_scores/{name}"), build).only(&[F32, BF16]);
    }
}

fn sums(checks: &mut Checks) {
    // Each of 4,096 rows adds a half to `dv`, which a sum in half precision would stop taking.
    let tall = |t| one_and_three(4096, t);
    checks.backward("sums/4096_rows", tall).gradient("dv", [2048.0; 2]);
    checks.backward("sums/few_keys", |t| random([1, 4, 4, 3, 3, 64], t));
    checks.backward("sums/sharp", |t| Ok(random(single(140, 270), t)?.scale(1.0)));
    // With no cancelling in the products, truncation adds up, and `dP - delta` loses most digits.
    let positive = |t| {
        let mut case = random([1, 1, 1, 300, 270, 128], t)?.random_d_out(0)?;
        let d_out = case.options.d_out.as_mut().expect("it was just added");
        for input in [&mut case.q, &mut case.k, &mut case.v, d_out] {
            *input = tensor(t, input.shape(), |index| input.at(&index).abs() as f32)?;
        }
        Ok(case)
    };
    checks.backward("sums/positive", positive);
    // Loss scaling makes gradients large, and its absence puts them among f16's subnormals.
    for (name, spread) in [("large", 500.0), ("small", 1e-3)] {
        let build =
            move |t| Ok(random(single(140, 270), t)?.d_out(noise(t, &[1, 1, 140, 64], spread)?));
        checks.backward(&format!("sums/{name}_d_out"), build).only(&[F16]);
    }
}
