//! Which keys a row sees: masks, bands, empty rows and sinks.

use attn_api::DType;

use super::Checks;
use super::build::{D, LONG, averaging, floats, ramp, random, single, tensor, truths, with_nans};
use super::probes::counting;

pub(super) fn add(checks: &mut Checks) {
    empty_rows(checks);
    bands(checks);
    mask_tensors(checks);
    nans(checks);
    sinks(checks);
}

fn empty_rows(checks: &mut Checks) {
    let two_keys = |t| averaging(single(2, 2), t, |[_, _, key, _]| [1.0, 3.0][key]);
    let masked = move |t| Ok(two_keys(t)?.mask_tensor(truths(&[2, 2], |[.., row, _]| row == 0)?));
    checks.add("empty_row/mask", masked).answer([2.0, 0.0]);
    let biased = move |t| {
        let bias = tensor(DType::F32, &[2, 2], |[.., row, _]| [0.0, f32::NEG_INFINITY][row])?;
        Ok(two_keys(t)?.bias(bias))
    };
    checks.add("empty_row/bias", biased).answer([2.0, 0.0]);
    let among_others = |t| {
        let keep = truths(&[200, LONG], |[.., row, key]| row % 5 != 2 && (row + key) % 3 > 0)?;
        Ok(random(single(200, LONG), t)?.mask_tensor(keep))
    };
    checks.add("empty_row/among_others", among_others).splits(&[2]).small();
    let before_the_keys = |t| Ok(random(single(LONG + 200, 190), t)?.causal());
    checks.add("empty_row/whole_tiles", before_the_keys).splits(&[2]);

    for (name, only) in [("first", 256), ("last", 0)] {
        let build = move |t| {
            // One more than the ramp, so that a lost key 0 does not look like an empty row.
            let case = averaging(single(1, 257), t, |[_, _, key, _]| (key + 1) as f32)?;
            Ok(case.mask_tensor(truths(&[257], |[.., key]| key == only)?))
        };
        let check = checks.add(format!("empty_tile/{name}"), build);
        check.splits(&[1, 2, 8]).answer([(only + 1) as f64]);
    }
    let each_row_its_own = |t| {
        let keep = truths(&[70, 1500], |[.., row, key]| key / 22 == row)?;
        Ok(random(single(70, 1500), t)?.mask_tensor(keep))
    };
    checks.add("empty_tile/all_but_one", each_row_its_own).splits(&[1, 2, 8]);
}

fn bands(checks: &mut Checks) {
    let causal = |t| Ok(ramp(single(2, 5), t)?.causal());
    checks.add("causal_alignment/default", causal).answer([1.5, 2.0]);
    let top_left = move |t| Ok(causal(t)?.q_offsets(&[0]));
    checks.add("causal_alignment/top_left", top_left).answer([0.0, 0.5]);
    for offset in [-150, 0, 77, 500] {
        let build = move |t| Ok(counting(single(200, 260), t, 1)?.causal().q_offsets(&[offset]));
        checks.add(format!("causal_alignment/offset_{offset}"), build);
    }

    let window = |t| Ok(ramp(single(6, 6), t)?.causal().window_left(2));
    checks.add("window_edge/left_2", window).answer([0.0, 0.5, 1.0, 2.0, 3.0, 4.0]);
    for left in [0, 31, 32, 63, 64, 127, 128, 175, 176] {
        let build = move |t| Ok(counting(single(200, LONG), t, 1)?.causal().window_left(left));
        checks.add(format!("window_edge/left_{left}"), build);
    }
    for right in [0, 1, 127, 128] {
        let build = move |t| Ok(counting(single(200, 260), t, 1)?.window(5, right).q_offsets(&[0]));
        checks.add(format!("window_edge/right_{right}"), build);
    }
    let huge = |t| Ok(random(single(70, 200), t)?.window(i64::MAX, i64::from(i32::MAX)));
    checks.add("window_edge/huge", huge);

    let decode = |t| Ok(ramp(single(1, 40), t)?.causal().window_left(7));
    checks.add("decode/window", decode).answer([35.5]);
    let long = |t| ramp(single(1, 1025), t);
    checks.add("decode/subgroup_width", long).splits(&[1, 3]).answer([512.0]);
}

fn mask_tensors(checks: &mut Checks) {
    let per_head = |t| {
        let keep = truths(&[1, 4, 4, 4], |[_, head, _, key]| key == head)?;
        Ok(ramp([1, 4, 2, 4, 4, D], t)?.mask_tensor(keep))
    };
    checks.add("per_head_mask/heads", per_head).answer((0..16).map(|row| f64::from(row / 4)));
    let per_batch = |t| {
        let keep = truths(&[3, 1, 1, 4], |[batch, .., key]| key == batch + 1)?;
        Ok(ramp([3, 2, 2, 2, 4, D], t)?.mask_tensor(keep))
    };
    checks.add("per_head_mask/batch", per_batch).answer((0..12).map(|row| f64::from(row / 4 + 1)));
    // Whole tiles are hidden from one head and kept for the next.
    let blocks = |t| {
        let keeps = |[b, h, row, key]: [usize; 4]| (b + h + row / 100 + key / 192) % 2 == 0;
        Ok(random([2, 2, 1, 130, LONG, D], t)?.mask_tensor(truths(&[2, 2, 130, LONG], keeps)?))
    };
    checks.add("per_head_mask/blocks", blocks).splits(&[2]);
}

fn nans(checks: &mut Checks) {
    let hidden = |t| -> crate::Result<crate::Case> {
        let mut case = averaging(single(1, 2), t, |[_, _, key, _]| [5.0, 9.0][key])?;
        case.k = with_nans(&case.k, |[_, _, key, _]| key == 1)?;
        Ok(case)
    };
    let masked = move |t| Ok(hidden(t)?.mask_tensor(truths(&[2], |[.., key]| key == 0)?));
    checks.add("hidden_nan/mask", masked).answer([5.0]);
    let biased = move |t| Ok(hidden(t)?.bias(floats(&[0.0, f32::NEG_INFINITY])?));
    checks.add("hidden_nan/bias", biased).answer([5.0]);

    // The rows that see the key give NaN, and those before it do not.
    for (name, is_capped) in [("key", false), ("key_under_softcap", true)] {
        let build = move |t| {
            let mut case = random(single(200, LONG), t)?.causal();
            case.k = with_nans(&case.k, |[_, _, key, feature]| (key, feature) == (300, 3))?;
            Ok(if is_capped { case.softcap(20.0) } else { case })
        };
        checks.add(format!("visible_nan/{name}"), build).splits(&[2]);
    }
    let query = |t| {
        let mut case = random(single(70, LONG), t)?;
        case.q = with_nans(&case.q, |[_, _, row, feature]| row % 9 == 4 && feature == 17)?;
        Ok(case)
    };
    checks.add("visible_nan/query", query).splits(&[2]);
    let value = |t| {
        let mut case = random([1, 2, 2, 3, LONG, D], t)?;
        case.v = with_nans(&case.v, |index| index == [0, 1, 200, 5])?;
        Ok(case)
    };
    checks.add("visible_nan/value", value).splits(&[2]);
}

fn sinks(checks: &mut Checks) {
    let last_key = |t| {
        let case = averaging(single(1, 512), t, |_| 1.0)?.sinks(floats(&[0.0])?);
        Ok(case.mask_tensor(truths(&[512], |[.., key]| key == 511)?))
    };
    checks.add("sink/last_key", last_key).splits(&[1, 2, 4, 7]).answer([0.5]);
    let extremes = |t| {
        let logits = floats(&[7.0, -2.0, 200.0, -200.0, f32::NEG_INFINITY, 0.0])?;
        Ok(random([1, 6, 2, 5, 1300, D], t)?.sinks(logits))
    };
    checks.add("sink/splits", extremes).splits(&[1, 2, 4, 7]).small();
    // An empty row's LSE is its sink, and a padding row's is not.
    let empty = |t| {
        let case = random([2, 2, 1, 230, 20, D], t)?.causal().q_lens(&[230, 40]);
        Ok(case.sinks(floats(&[1.5, -3.0])?))
    };
    checks.add("sink/empty_rows", empty);
}
