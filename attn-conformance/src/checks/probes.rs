//! Inputs on which a single wrong key changes the output by far more than any rounding.

use attn_api::DType;
use rand::Rng;

use super::Checks;
use super::build::{D, LONG, averaging, given, rng_for, single, truths};
use crate::{Case, Result, Shape};

/// The bands that both probes try, as a name and the left and right bounds.
const BANDS: [(&str, Option<i64>, Option<i64>); 3] =
    [("causal", None, Some(0)), ("window", Some(130), Some(45)), ("left_only", Some(64), None)];

pub(super) fn add(checks: &mut Checks) {
    counting_probes(checks);
    needle_probes(checks);
}

/// Each feature counts the visible keys with one value of `(j / run) % Dv`.
pub(super) fn counting(shape: impl Into<Shape>, dtype: DType, run: usize) -> Result<Case> {
    let shape = shape.into();
    let features = shape.tensors()[2][3];
    averaging(shape, dtype, |[_, _, key, feature]| u8::from(key / run % features == feature).into())
}

fn counting_probes(checks: &mut Checks) {
    for (name, run) in [("count_keys", 1), ("count_runs", 64)] {
        let name = |mask| format!("probe/{name}/{mask}");
        checks.add(name("open"), move |t| counting(single(70, 705), t, run)).splits(&[3]);
        for (mask, left, right) in BANDS {
            let build = move |t| Ok(banded(counting(single(200, LONG), t, run)?, left, right));
            checks.add(name(mask), build).splits(&[2]);
        }
        let long_window = move |t| Ok(counting(single(9, 4096), t, run)?.window(3000, 0));
        checks.add(name("long_window"), long_window).splits(&[1, 5]);
        let decode = move |t| {
            let case = counting([3, 4, 1, 1, 1025, D], t, run)?;
            case.kv_lens(&[1025, 513, 1]).with_garbage()
        };
        checks.add(name("decode"), decode).splits(&[1, 2, 4]);
    }
    // More parts than a merge takes in one round.
    let long = |t| Ok(counting([2, 2, 1, 1, 9000, D], t, 141)?.kv_lens(&[9000, 4200]));
    checks
        .add("probe/count_runs/many_splits", long)
        .only(&[DType::F32, DType::F16])
        .splits(&[37, 70]);
}

/// Gives each query a score of `D` at the key `target([batch, head, row])`, far above its others.
/// Keys and values are random signs, so the output names the key that won.
pub(super) fn needles(
    shape: [usize; 6],
    dtype: DType,
    target: impl Fn([usize; 3]) -> i64,
) -> Result<Case> {
    let [.., keys, head_size] = shape;
    let mut rng = rng_for(&shape);
    let signs: Vec<f32> =
        (0..2 * keys * head_size).map(|_| [-1.0, 1.0][rng.random_range(0..2)]).collect();
    let key = |key: usize, feature| signs[key * head_size + feature];
    let query = |[batch, head, row, feature]: [usize; 4]| {
        key(target([batch, head, row]).clamp(0, keys as i64 - 1) as usize, feature)
    };
    let (k, v) =
        (|[_, _, j, f]: [usize; 4]| key(j, f), |[_, _, j, f]: [usize; 4]| key(keys + j, f));
    Ok(given(shape, dtype, [&query, &k, &v])?.scale(1.0))
}

fn needle_probes(checks: &mut Checks) {
    // Every key is some row's needle, so each side of every tile and split edge is tried.
    for (head_size, splits) in [(D, &[2, 3][..]), (128, &[2])] {
        let shape = [1, 1, 1, LONG, LONG, head_size];
        let build = move |t| needles(shape, t, |[_, _, row]| (row * 7 % LONG) as i64);
        checks.add(format!("probe/needle/every_key/d{head_size}"), build).splits(splits);
    }
    let decode = |t| {
        needles([9, 16, 1, 1, 1025, D], t, |[batch, head, _]| {
            let turn = (batch * 16 + head) as i64;
            turn / 2 * 16 - turn % 2
        })
    };
    checks.add("probe/needle/decode", decode).splits(&[1, 2, 5]);

    for (name, left, right) in BANDS {
        // One head aims at each edge's last visible key, and one at its first hidden key.
        let left_edge = left.into_iter().flat_map(|left| [-left, -left - 1]);
        let aims: Vec<i64> = left_edge.chain(right.into_iter().flat_map(|r| [r, r + 1])).collect();
        let build = move |t| {
            let (rows, keys) = (200, 331);
            let aim = |[_, head, row]: [usize; 3]| (row + keys - rows) as i64 + aims[head];
            Ok(banded(needles([1, aims.len(), 1, rows, keys, D], t, aim)?, left, right))
        };
        checks.add(format!("probe/needle/{name}"), build).splits(&[2]);
    }
    let length = |t| {
        const LENS: [usize; 8] = [1, 63, 64, 128, 129, 176, 255, 352];
        let aim = |[batch, head, _]: [usize; 3]| (LENS[batch] + head) as i64 - 1;
        Ok(needles([8, 2, 1, 3, LONG, D], t, aim)?.kv_lens(&LENS))
    };
    checks.add("probe/needle/length", length).splits(&[2]);
    let mask = |t| {
        let keep = truths(&[LONG], |[.., key]| key / 16 % 3 != 1)?;
        let aim = |[_, _, row]: [usize; 3]| (row / 2 * 16) as i64 - (row % 2) as i64;
        Ok(needles(single(50, LONG), t, aim)?.mask_tensor(keep))
    };
    checks.add("probe/needle/mask_tensor", mask).splits(&[2]);
}

fn banded(mut case: Case, left: Option<i64>, right: Option<i64>) -> Case {
    case.options.window_left = left;
    case.options.window_right = right.filter(|&right| right > 0);
    case.options.causal = right == Some(0);
    case
}
