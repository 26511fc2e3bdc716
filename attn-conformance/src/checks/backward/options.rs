//! Gradients through each option, and of the tensors that the options hold.

use attn_api::DType::{self, BF16, Bool, F16, F32, I64};
use attn_api::expr::Slot;

use crate::checks::Checks;
use crate::checks::build::{D, LONG, floats, noise, random, single, tensor};
use crate::checks::library::masked;
use crate::checks::options::{Setting, alibi, bias, key_padding, lengths, mask, sinks, softcap};
use crate::checks::sequences::ragged;
use crate::storage::Storage;
use crate::{Case, Position, Result};

pub(super) fn add(checks: &mut Checks) {
    named(checks);
    biases(checks);
    score_changes(checks);
    tables(checks);
    for (turn, name) in ["documents", "window_by_head", "blocks", "dense"].into_iter().enumerate() {
        let check = checks.backward(&format!("mask/{name}"), move |t| masked(name, t));
        check.in_trained_turn(turn + 2);
        if name == "documents" {
            check.small();
        }
    }
}

fn grouped(dtype: DType) -> Result<Case> {
    random([2, 2, 1, 140, 270, D], dtype)
}

/// With NaN in the rows past each sequence's length, and in inactive heads.
pub(in crate::checks) fn d_lse(case: Case) -> Result<Case> {
    let shape = &case.out_shape()[..3];
    let values = noise(F32, shape, 8.0)?;
    let gradient = tensor(F32, shape, |index @ [_, batch, _, row]| match row {
        row if row < case.queries(batch).len => values.at(&index) as f32,
        _ => f32::NAN,
    })?;
    let gradient = case.spoil_results(&gradient)?;
    Ok(case.d_lse(gradient))
}

fn named(checks: &mut Checks) {
    let settings: [(&str, Setting, &[DType]); 9] = [
        ("scale", |case| Ok(case.scale(0.3)), &[F16]),
        ("negative_scale", |case| Ok(case.scale(-0.2)), &[BF16]),
        ("softcap", softcap, &[F32, BF16]),
        ("alibi", alibi, &[F16]),
        ("mask", |case| mask(case, Bool), &[F32, BF16]),
        ("frozen_bias", |case| Ok(bias(case, F32)?.with_frozen_options()), &[BF16]),
        ("sinks", |case| sinks(case, F32), &[F32, BF16]),
        ("d_lse", d_lse, &[F32, F16, BF16]),
        ("d_lse_transposed", |case| d_lse(case.stored(&["d_lse"], Storage::Swapped(2, 3))), &[F16]),
    ];
    for (name, set, dtypes) in settings {
        checks.backward(&format!("option/{name}"), move |t| set(grouped(t)?)).only(dtypes);
    }
    let everything = |t| {
        let case = alibi(softcap(random([2, 2, 1, 140, LONG, 128], t)?)?)?;
        let case = sinks(mask(bias(case, BF16)?, Bool)?, BF16)?;
        d_lse(lengths(key_padding(case, I64)?.window(250, 9).scale(0.2))?)
    };
    checks.backward("combined/everything", everything).only(&[F32, BF16]).small();
    // An empty row's LSE is its sink, which so takes that row's whole `d_lse`.
    let empty_rows = |t| {
        let case = random([2, 6, 2, 150, 20, D], t)?.causal().q_lens(&[150, 40]);
        d_lse(case.sinks(floats(&[1.5, -3.0, 200.0, -200.0, f32::NEG_INFINITY, 0.0])?))
    };
    checks.backward("sink/empty_rows", empty_rows).only(&[F32, BF16]);
}

fn biases(checks: &mut Checks) {
    let shapes: [(&str, &[usize]); 7] = [
        ("whole", &[2, 2, 140, 270]),
        ("by_head", &[2, 140, 270]),
        ("by_sequence", &[2, 1, 140, 270]),
        ("by_key", &[270]),
        ("by_head_and_key", &[2, 1, 270]),
        ("by_row", &[140, 1]),
        ("scalar", &[]),
    ];
    for (turn, (name, shape)) in shapes.into_iter().enumerate() {
        // With no sink, a shift of a whole row would have a gradient of 0.
        let build = move |t| {
            let case = grouped(t)?.bias(noise(F32, shape, 2.0)?).window(200, 20);
            if shape.last() == Some(&270) { Ok(case) } else { d_lse(case) }
        };
        let check = checks.backward(&format!("bias/{name}"), build).in_trained_turn(2 * (turn % 2));
        if name == "by_head" {
            check.small();
        }
    }
    let own_type = |t| {
        let case = grouped(t)?.bias(noise(t, &[2, 140, 270], 2.0)?);
        Ok(case.stored(&["bias", "d_bias"], Storage::Swapped(2, 3)))
    };
    checks.backward("bias/half_and_transposed", own_type).only(&[F16]);
    let packed = |t| {
        let case = ragged([2, 1], &[70, 3, 20], &[90, 200, 20], t)?;
        Ok(case.bias(noise(F32, &[3, 2, 70, 200], 2.0)?))
    };
    checks.backward("bias/ragged", packed).only(&[F32, BF16]);
}

fn score_changes(checks: &mut Checks) {
    let functions = |t| {
        Ok(grouped(t)?.score(
            |s, at| {
                let smooth = s.tanh() * 2.0 + (s * 0.25).exp() + (s * s + 1.0).sqrt();
                let distance = (at.q() - at.kv()).to_f32().abs();
                smooth / (distance * 0.125 + 1.0) - (s * s + 2.0).ln() + s / (s * s + 3.0)
            },
            |s, at| {
                let smooth = s.tanh() * 2.0 + (s * 0.25).exp() + (s * s + 1.0).sqrt();
                let distance = (at.q - at.kv).abs() as f64;
                smooth / (distance * 0.125 + 1.0) - (s * s + 2.0).ln() + s / (s * s + 3.0)
            },
        ))
    };
    checks.backward("expression/functions", functions).only(&[F32, BF16]);
    let kinks = |t| {
        Ok(grouped(t)?.softcap(3.0).score(
            |s, at| (s.max(-1.0).min(1.5) - s.abs() * 0.25).when((at.kv() % 3).ne(0), -s),
            |s, at| if at.kv % 3 != 0 { s.clamp(-1.0, 1.5) - s.abs() * 0.25 } else { -s },
        ))
    };
    checks.backward("expression/kinks", kinks).only(&[F16]);
    // Nothing reaches `q` or `k`, and neither the padding nor a hidden key may gain a weight.
    let constant = |t| {
        let case = random([2, 1, 1, 70, 131, D], t)?.kv_lens(&[131, 3]).q_lens(&[70, 9]);
        Ok(case.causal().score(|_, at| at.parameter(2.0), |_, _| 2.0))
    };
    checks.backward("expression/constant", constant).only(&[BF16]);
    // Where the mask hides a key, the change and its slope are NaN or infinite.
    let undefined = |t| {
        Ok(random(single(140, 140), t)?.causal().score(
            |s, at| s / (at.q() - at.kv() + 1).to_f32().sqrt(),
            |s, at| s / ((at.q - at.kv + 1) as f64).sqrt(),
        ))
    };
    checks.backward("expression/undefined_where_hidden", undefined).only(&[F32, F16]);
    let hiding = |t| {
        Ok(random(single(20, 300), t)?.score(
            |s, at| s.when(at.row().ne(3) & at.kv().gt(140), f32::NEG_INFINITY),
            |s, at| if at.row != 3 && at.kv > 140 { s } else { f64::NEG_INFINITY },
        ))
    };
    checks.backward("expression/hides_keys", hiding).only(&[BF16]);
}

fn tables(checks: &mut Checks) {
    // As in T5: many scores share an entry, and indices past either end are clamped.
    let buckets = |t| {
        let slot = Slot::<f32>::new();
        let bucket = |at: Position| ((at.kv - at.q).div_euclid(8) + 20).clamp(0, 31);
        Ok(grouped(t)?.table(&slot, noise(F32, &[32, 2], 1.0)?).score_reading(
            |s, at| s + slot.at([(at.kv() - at.q()) / 8 + 20, at.head()]),
            0,
            move |at| (bucket(at) * 2 + at.head) as usize,
            |s, entry| s + entry,
        ))
    };
    checks.backward("table/buckets", buckets).only(&[F32, BF16]).small();
    // Two tables, one of them read twice, with a bias whose gradient passes through all three.
    let several = |t| {
        let (gains, shifts) = (Slot::<f32>::new(), Slot::<f32>::new());
        let case = grouped(t)?.causal().bias(noise(F32, &[140, 270], 1.0)?);
        let case = case.table(&gains, noise(F32, &[2], 0.5)?);
        Ok(case
            .table(&shifts, noise(t, &[300], 0.5)?)
            .score_reading(
                |s, at| s * gains.at([at.head()]).exp(),
                0,
                |at| at.head as usize,
                |s, gain| s * gain.exp(),
            )
            .score_reading(|s, at| s + shifts.at([at.kv()]), 1, |at| at.kv as usize, |s, x| s + x)
            .score_reading(
                |s, at| s * shifts.at([at.row()]),
                1,
                |at| at.row as usize,
                |s, x| s * x,
            ))
    };
    checks.backward("table/several", several).only(&[F16]);
}
