//! Batches: lengths, offsets, packing, grouped heads, and more tiles than a device has workers.

use attn_api::DType::{self, BF16, F8E4M3, F16, F32};
use rand::Rng;

use super::Checks;
use super::build::{D, LONG, averaging, bounds, noise, ramp, random, rng_for, single};
use crate::{Case, Result};

pub(super) fn add(checks: &mut Checks) {
    lengths(checks);
    ragged_batches(checks);
    groups(checks);
    large_grids(checks);
}

fn lengths(checks: &mut Checks) {
    for (used, answer) in [(3, 1.0), (13, 6.0)] {
        let build = move |t| ramp(single(1, 128), t)?.kv_lens(&[used]).with_garbage();
        checks.add(format!("garbage/{used}_of_128"), build).answer([answer]);
    }
    let keys = |t| random([4, 2, 1, 33, LONG, D], t)?.kv_lens(&[0, 129, 353, 256]).with_garbage();
    checks.add("garbage/keys", keys).splits(&[2]).small();
    let queries = |t| {
        let case = random([4, 2, 1, LONG, 70, D], t)?.q_lens(&[0, 1, 130, LONG]);
        case.causal().with_garbage()
    };
    checks.add("garbage/queries", queries).small();
    let split_queries = |t| random([2, 2, 1, 200, LONG, D], t)?.q_lens(&[3, 0]).with_garbage();
    checks.add("garbage/split_queries", split_queries).splits(&[2]);

    let default = |t| Ok(ramp([2, 1, 1, 2, 8, D], t)?.kv_lens(&[5, 3]).causal());
    checks.add("sequence_offset/default", default).answer([1.5, 2.0, 0.5, 1.0]);
    let listed = |t| {
        let case = random([4, 1, 1, 70, LONG, D], t)?.kv_lens(&[LONG, 300, 100, 200]);
        Ok(case.q_offsets(&[-30, 190, 150, 0]).window(150, 0))
    };
    checks.add("sequence_offset/listed", listed).splits(&[2]);

    let empty = [("batch", [0, 2, 1, 3, 3, D]), ("queries", single(0, 5)), ("keys", single(5, 0))];
    for (name, shape) in empty {
        checks.add(format!("empty/{name}"), move |t| random(shape, t));
    }
    let no_sequences = |t| Ok(random(single(0, 0), t)?.ragged_queries(&[0]).ragged_keys(&[0]));
    checks.add("empty/ragged", no_sequences);
    let no_keys_in_use = |t| random([2, 1, 1, 3, 9, D], t)?.kv_lens(&[0, 0]).with_garbage();
    checks.add("empty/lengths", no_keys_in_use);
}

/// Random sequences of these lengths, packed.
pub(super) fn ragged(
    heads: [usize; 2],
    q_lens: &[usize],
    kv_lens: &[usize],
    t: DType,
) -> Result<Case> {
    let shape = [1, heads[0], heads[1], q_lens.iter().sum(), kv_lens.iter().sum(), D];
    Ok(random(shape, t)?.ragged_queries(&bounds(q_lens)).ragged_keys(&bounds(kv_lens)))
}

fn ragged_batches(checks: &mut Checks) {
    let with_empty =
        |t| Ok(ramp(single(3, 5), t)?.ragged_queries(&[0, 0, 2, 3]).ragged_keys(&[0, 2, 5, 5]));
    checks.add("ragged/empty_sequences", with_empty).answer([3.0, 3.0, 0.0]);
    let mixed = |t| {
        let case = ragged([2, 1], &[1, 200, 0, 65, 7, 3], &[LONG, 200, 9, 191, 0, 1], t)?;
        Ok(case.causal().position_major())
    };
    checks.add("ragged/causal", mixed).splits(&[2]).small();
    // A tile that runs past its sequence meets the next one's NaNs.
    let apart = |t| {
        let case = ragged([2, 2], &[70, 5, 130], &[200, 60, 140], t)?;
        case.q_lens(&[66, 0, 130]).kv_lens(&[190, 0, 129]).with_garbage()
    };
    checks.add("ragged/with_lengths", apart).splits(&[2]);
    let cached_keys = |t| {
        let case = random([1, 4, 2, 75, 1, D], t)?.ragged_queries(&[0, 1, 71, 75]);
        let Case { k, v, .. } = random([3, 4, 2, 1, LONG, D], t)?;
        Case { k, v, ..case }.kv_lens(&[LONG, 100, 260]).causal().with_garbage()
    };
    checks.add("ragged/queries_only", cached_keys).splits(&[2]);
    let packed_keys = |t| {
        let Case { k, v, .. } = random([1, 2, 2, 1, 500, D], t)?;
        let case = Case { k, v, ..random([3, 2, 2, 4, 1, D], t)? };
        case.ragged_keys(&[3, 300, 301, 490]).with_garbage()
    };
    checks.add("ragged/keys_only", packed_keys).splits(&[2]);
    let biased = |t| {
        let case = ragged([2, 1], &[70, 3, 20], &[90, 200, 20], t)?;
        Ok(case.bias(noise(F32, &[3, 2, 70, 200], 2.0)?))
    };
    checks.add("ragged/bias", biased);
}

fn groups(checks: &mut Checks) {
    let sevens = |t| {
        let value = |[_, group, key, _]: [usize; 4]| (key + 1000 * group) as f32;
        Ok(averaging([1, 14, 2, 130, 130, D], t, value)?.causal())
    };
    let answer = (0..14 * 130).map(|n| f64::from(n % 130) / 2.0 + f64::from(n / 130 / 7 * 1000));
    checks.add("group_size/7", sevens).answer(answer);
    for group in [3, 5, 6, 12, 16] {
        let shape = |rows, keys| [1, 2 * group, 2, rows, keys, D];
        let (prefill, decode) = (shape(210 / group, 140), shape(1, LONG));
        checks.add(format!("group_size/{group}"), move |t| Ok(random(prefill, t)?.causal()));
        checks.add(format!("group_size/{group}_decode"), move |t| random(decode, t)).splits(&[2]);
    }
    checks.add("group_size/200", |t| Ok(random([1, 200, 1, 2, 70, D], t)?.causal()));
}

fn large_grids(checks: &mut Checks) {
    const PAST_16_BITS: usize = 65_537;
    checks.add("grid_limit/batch", |t| random([PAST_16_BITS, 1, 1, 1, 1, 16], t)).only(&[F32, F16]);
    let heads = |t| random([1, PAST_16_BITS, PAST_16_BITS, 1, 1, 16], t);
    checks.add("grid_limit/heads", heads).only(&[BF16, F8E4M3]);

    // Each worker of a persistent kernel takes many tiles, with any number of key tiles in each.
    let uneven = |t| {
        let mut rng = rng_for(&[]);
        let mut lens = |usual: usize, rare: usize| -> Vec<usize> {
            let limits: Vec<_> =
                (0..900).map(|_| if rng.random_bool(0.1) { rare } else { usual }).collect();
            limits.into_iter().map(|limit| rng.random_range(0..limit)).collect()
        };
        Ok(ragged([1, 1], &lens(6, 70), &lens(24, LONG), t)?.causal())
    };
    checks.add("many_tiles/uneven", uneven).splits(&[2]);
    let tall = |t| Ok(random([2, 32, 2, 1400, 12, D], t)?.position_major());
    checks.add("many_tiles/tall", tall).only(&[BF16]);
    let short = |t| random([90, 6, 6, 3, 5, 128], t);
    checks.add("many_tiles/short", short).small();
}
