//! The named options on random inputs: alone, on both paths, and in pairs.

use attn_api::DType::{self, BF16, Bool, F16, F32, I32, I64};

use super::Checks;
use super::build::{D, LONG, coin_flips, noise, random, single};
use super::probes::counting;
use crate::{Case, Result};

pub(super) type Setting = fn(Case) -> Result<Case>;

pub(super) fn add(checks: &mut Checks) {
    alone(checks);
    together(checks);
    padding(checks);
}

/// `[B, Hq, Lq, Lk]`.
fn scores(case: &Case) -> [usize; 4] {
    let [batch, heads, rows, _] = case.q.four_axes();
    [batch, heads, rows, case.k.shape()[2]]
}

pub(super) fn softcap(case: Case) -> Result<Case> {
    Ok(case.softcap(1.5))
}

pub(super) fn alibi(case: Case) -> Result<Case> {
    let slopes: Vec<f32> = (0..scores(&case)[1]).map(|head| 0.1 / (1 + 3 * head) as f32).collect();
    Ok(case.alibi(&slopes))
}

pub(super) fn bias(case: Case, dtype: DType) -> Result<Case> {
    let values = noise(dtype, &scores(&case), 2.0)?;
    Ok(case.bias(values))
}

pub(super) fn mask(case: Case, dtype: DType) -> Result<Case> {
    let keep = coin_flips(dtype, &scores(&case), 0.7)?;
    Ok(case.mask_tensor(keep))
}

pub(super) fn key_padding(case: Case, dtype: DType) -> Result<Case> {
    let [batch, .., keys] = scores(&case);
    Ok(case.key_padding(coin_flips(dtype, &[batch, keys], 0.7)?))
}

pub(super) fn sinks(case: Case, dtype: DType) -> Result<Case> {
    let logits = noise(dtype, &[scores(&case)[1]], 5.0)?;
    Ok(case.sinks(logits))
}

pub(super) fn lengths(case: Case) -> Result<Case> {
    let [_, _, rows, keys] = scores(&case);
    case.kv_lens(&[keys - 3, keys / 2]).q_lens(&[rows.div_ceil(2), rows]).with_garbage()
}

/// No option may be lost on the way to the prefill, decode or split path.
fn alone(checks: &mut Checks) {
    let settings: [(&str, Setting); 8] = [
        ("scale", |case| Ok(case.scale(0.3))),
        ("window", |case| Ok(case.window(200, 20))),
        ("softcap", softcap),
        ("alibi", alibi),
        ("bias", |case| bias(case, F32)),
        ("mask", |case| mask(case, Bool)),
        ("sinks", |case| sinks(case, F32)),
        ("lengths", lengths),
    ];
    for (name, set) in settings {
        let prefill = move |t| set(random([2, 2, 1, 100, 270, D], t)?);
        checks.add(format!("option/{name}/prefill"), prefill).splits(&[2]);
        let decode = move |t| set(random([2, 8, 2, 1, 705, D], t)?);
        checks.add(format!("option/{name}/decode"), decode).splits(&[1, 3]);
    }
    let no_lse = |t| Ok(random([1, 2, 1, 70, LONG, D], t)?.without_lse());
    checks.add("option/no_lse", no_lse).splits(&[2]).only(&[F32, F16, BF16]);

    let broadcasts: [&[usize]; 6] =
        [&[], &[90], &[20, 1], &[3, 1, 90], &[2, 1, 20, 90], &[2, 3, 1, 1]];
    for (turn, shape) in broadcasts.into_iter().enumerate() {
        let case = |t| random([2, 3, 1, 20, 90, D], t);
        let biased = move |t| Ok(case(t)?.bias(noise(F32, shape, 2.0)?));
        checks.add(format!("broadcast/bias_{turn}"), biased).in_turn(turn);
        let masked = move |t| Ok(case(t)?.mask_tensor(coin_flips(Bool, shape, 0.6)?));
        checks.add(format!("broadcast/mask_{turn}"), masked).in_turn(turn + 2);
    }
}

/// Each pair of options meets in at least one set, and each type of optional tensor is read.
fn together(checks: &mut Checks) {
    let sets: [(&str, Setting); 5] = [
        ("everything", |case| {
            let case = sinks(mask(bias(alibi(softcap(case)?)?, BF16)?, Bool)?, BF16)?;
            lengths(key_padding(case, I64)?.window(250, 9).scale(0.2))
        }),
        ("gemma", |case| softcap(case.causal().window_left(100).position_major())),
        ("bert", |case| key_padding(bias(case, F16)?, Bool)),
        ("sink_window", |case| sinks(case.causal().window_left(127), F16)),
        ("integer_mask", |case| alibi(mask(case.causal(), I32)?)),
    ];
    for (turn, (name, set)) in sets.into_iter().enumerate() {
        let paths = [("prefill", [2, 2, 1, 100, LONG, 128]), ("decode", [2, 6, 2, 2, 705, 128])];
        for (path, shape) in paths {
            let check =
                checks.add(format!("combined/{name}/{path}"), move |t| set(random(shape, t)?));
            check.splits(&[2]);
            if turn == 0 {
                check.small()
            } else {
                check.in_turn(turn)
            };
        }
    }
}

/// A score change must not bring back the keys that fill the last tile.
fn padding(checks: &mut Checks) {
    let changes: [(&str, Setting); 3] =
        [("softcap", softcap), ("alibi", alibi), ("bias", |case| bias(case, F32))];
    for (name, set) in changes {
        for keys in [1, 131] {
            let build = move |t| set(counting(single(5, keys), t, 1)?);
            checks.add(format!("padding/{name}/{keys}_keys"), build);
        }
        let hidden = move |t| set(counting(single(70, 131), t, 1)?.kv_lens(&[67]).window(40, 0));
        checks.add(format!("padding/{name}/hidden_keys"), hidden);
    }
}
