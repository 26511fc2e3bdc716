//! Values at the edge of what the types hold, and results that must not change from run to run.

use std::panic::resume_unwind;
use std::sync::{Arc, Barrier};
use std::thread;

use attn_api::DType::{self, BF16, F8E4M3, F16, F32};
use attn_api::{AttentionBackend, Feature};

use super::build::{D, LONG, averaging, floats, given, noise, random, single, tensor};
use super::probes::needles;
use super::{Checks, Procedure};
use crate::{Accuracy, Case, Error, Result};

pub(super) fn add(checks: &mut Checks) {
    extreme_biases(checks);
    sums(checks);
    large_scores(checks);
    scales(checks);
    reruns(checks);
}

fn one_and_three(dtype: DType, scores: [f32; 2]) -> Result<Case> {
    let query = |[.., feature]: [usize; 4]| u8::from(feature == 0).into();
    let (key, value) = (|at: [usize; 4]| scores[at[2]], |at: [usize; 4]| [1.0, 3.0][at[2]]);
    Ok(given(single(1, 2), dtype, [&query, &key, &value])?.scale(1.0).with_separate_scores())
}

fn extreme_biases(checks: &mut Checks) {
    let (min, max) = (f32::MIN, f32::MAX);
    let pairs = [("both", [min, min], 2.0), ("one", [min, 0.0], 3.0), ("span", [max, min], 1.0)];
    for (name, bias, answer) in pairs {
        let build = move |t| Ok(one_and_three(t, [0.0; 2])?.bias(floats(&bias)?));
        checks.add(format!("extreme_bias/{name}"), build).answer([answer]);
    }
    // In f32, -1e9 + ln n is -1e9: a merge of splits by their LSE alone weighs them all alike.
    let uneven_splits = move |t| {
        let level = |[.., row, key]: [usize; 4]| match key % 3 == 0 || key > 400 {
            true => [-1e9, min, 1e9][row],
            false => f32::NEG_INFINITY,
        };
        let case = averaging(single(3, 705), t, |[_, _, key, _]| (key / 64) as f32)?;
        Ok(case.bias(tensor(F32, &[3, 705], level)?).with_separate_scores())
    };
    checks.add("extreme_bias/splits", uneven_splits).splits(&[2, 3]);
    let padded = move |t| {
        let bias =
            tensor(F32, &[LONG], |[.., key]| if (200..300).contains(&key) { 0.0 } else { min })?;
        Ok(random(single(70, LONG), t)?.bias(bias))
    };
    checks.add("extreme_bias/as_padding", padded).splits(&[2]);
}

fn sums(checks: &mut Checks) {
    for (keys, value) in [(1024, 1024.0), (4096, 1.0)] {
        let build = move |t| averaging(single(17, keys), t, |_| value);
        checks.add(format!("half_sums/{keys}_keys"), build).splits(&[1]).answer([value.into(); 17]);
    }
    // With no cancelling, truncation adds up.
    let positive = |t| {
        let mut case = random([1, 1, 1, 20, 1500, 128], t)?;
        for input in [&mut case.q, &mut case.k, &mut case.v] {
            *input = tensor(t, input.shape(), |index| input.at(&index).abs() as f32)?;
        }
        Ok(case)
    };
    checks.add("sums/positive", positive).splits(&[1]);
    // Few keys leave no room to hide inputs that were narrowed.
    checks.add("sums/few_keys", |t| random([1, 4, 4, 70, 3, D], t));
    checks.add("sums/sharp", |t| Ok(random(single(70, LONG), t)?.scale(1.0))).splits(&[2]);

    // The maximum moves in every tile, by less and by more than a lazy rescale lets pass.
    for (name, slope) in [("rising", 0.03), ("falling", -0.03), ("steep", 0.5)] {
        let build = move |t| {
            let values = noise(F32, &[705, D], 1.0)?;
            let query = |[.., row, feature]: [usize; 4]| match feature {
                0 => slope * (1.0 + row as f32 / 8.0),
                _ => 0.0,
            };
            let (key, value) =
                (|at: [usize; 4]| at[2] as f32, |at: [usize; 4]| values.at(&at) as f32);
            Ok(given(single(20, 705), t, [&query, &key, &value])?.scale(1.0))
        };
        checks.add(format!("moving_maximum/{name}"), build).splits(&[1, 2]);
    }
}

fn large_scores(checks: &mut Checks) {
    let aim = |[_, _, row]: [usize; 3]| (row * 11 % LONG) as i64;
    for (name, size) in [("1e4", 1e4), ("1e8", 1e8), ("1e12", 1e12)] {
        let positive = move |t| {
            Ok(needles(single(40, LONG), t, aim)?.scale(size / D as f32).with_separate_scores())
        };
        checks.add(format!("large_scores/{name}"), positive).splits(&[2]);
        // Scores of -size, and -2 size at two keys in three.
        let negative = move |t| {
            let key = |[_, _, key, _]: [usize; 4]| if key % 3 == 1 { 1.0 } else { 2.0 };
            let value = |[_, _, key, feature]: [usize; 4]| ((key + feature) % 7) as f32;
            let case = given(single(5, LONG), t, [&|_| -1.0, &key, &value])?;
            Ok(case.scale(size / D as f32).with_separate_scores())
        };
        checks.add(format!("large_scores/minus_{name}"), negative).splits(&[2]);
    }
    for (name, sign) in [("softcap", 1.0), ("minus_softcap", -1.0)] {
        let build = move |t| Ok(one_and_three(t, [5000.0 * sign, 10_000.0 * sign])?.softcap(50.0));
        checks.add(format!("large_scores/{name}"), build).answer([2.0]);
    }
}

fn scales(checks: &mut Checks) {
    for (name, scale) in [("zero", 0.0), ("negative", -0.2), ("tiny", 1e-20)] {
        let build = move |t| Ok(random(single(70, 200), t)?.causal().scale(scale));
        checks.add(format!("scale/{name}"), build).only(&[F32, BF16]);
    }
    let by_sequence = |t| {
        let scales = |heads, first| {
            tensor(F32, &[3, heads], |[.., b, h]| (first + b as f32 * 0.4 + h as f32 * 0.2) / 40.0)
        };
        let case = random([3, 4, 2, 40, LONG, 128], t)?;
        Ok(case.input_scales([scales(4, 0.5)?, scales(2, 0.7)?, scales(2, 1.0)?]))
    };
    checks.add("input_scales/by_sequence", by_sequence).only(&[F8E4M3]).splits(&[2]).small();
    let scalars = |t| {
        let one = |value| tensor(F32, &[], |_| value);
        let case = random([2, 2, 1, 70, 200, D], t)?.softcap(2.0);
        Ok(case.input_scales([one(0.02)?, one(0.07)?, one(3.0)?]))
    };
    checks.add("input_scales/scalars", scalars).only(&[F8E4M3]);
    let unscaled = |t| {
        let input = |rows| noise(t, &[1, 2, rows, D], 1.0);
        let case = Case::new(input(70)?, input(200)?, noise(t, &[1, 2, 200, 128], 2.0)?);
        Ok(Case { out_dtype: F16, ..case })
    };
    checks.add("input_scales/none_to_f16", unscaled).only(&[F8E4M3]).splits(&[2]);
}

fn reruns(checks: &mut Checks) {
    let causal = |t| Ok(random(single(257, 257), t)?.causal());
    checks.add("races/prefill", causal).procedure(Procedure::Reruns(250));
    let decode = |t| random([2, 8, 2, 1, 1025, D], t);
    checks.add("races/splits", decode).splits(&[4]).procedure(Procedure::Reruns(20));
    let busy = |t| Ok(random([140, 3, 3, 2, 30, 128], t)?.causal());
    checks.add("races/many_tiles", busy).only(&[F32, BF16]).procedure(Procedure::Reruns(3));

    checks
        .scenario("races/threads", &[Feature::Band], share_among_threads)
        .only(&[F32, BF16])
        .small();

    let other_scale = Procedure::AfterOther(|case| Case { v: case.k.clone(), ..case.scale(0.01) });
    let plain = |t| Ok(random(single(70, LONG), t)?.scale(0.2));
    checks.add("plan_reuse/scale", plain).splits(&[2]).procedure(other_scale).small();
    let capped = |t| Ok(random(single(70, 200), t)?.softcap(1.5));
    checks.add("plan_reuse/softcap", capped).procedure(Procedure::AfterOther(|c| c.softcap(30.0)));
}

/// Sixteen threads upload, plan, run and read at once, each with data and lengths of its own.
fn share_among_threads(backend: &Arc<dyn AttentionBackend>, dtype: DType) -> Result<Accuracy> {
    const THREADS: usize = 16;
    let start = Barrier::new(THREADS);
    let work = |thread: usize| {
        start.wait();
        let mut accuracy = Accuracy::default();
        for rows in [1, 70 + thread] {
            let case = random(single(rows, 130 + 41 * thread), dtype)?.causal();
            let first = case.run(backend)?;
            accuracy = accuracy.and(case.judge(&first)?);
            for _ in 0..3 {
                if case.run(backend)?.out.bytes() != first.out.bytes() {
                    return Err(Error::Mismatch(format!(
                        "thread {thread} got other bits in a rerun"
                    )));
                }
            }
        }
        Ok(accuracy)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || work(thread))));
        let results =
            threads.into_iter().map(|one| one.join().unwrap_or_else(|why| resume_unwind(why)));
        results.reduce(|all, one| Ok(all?.and(one?))).expect("there are threads")
    })
}
