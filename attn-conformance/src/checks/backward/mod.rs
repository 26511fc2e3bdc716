//! The backward pass: which scores it visits, and where its results go.

mod options;
mod values;

use attn_api::DType::{self, BF16, F16, F32};

use super::build::{D, LONG, given, noise, random, single, tensor};
use super::layouts::repeating;
use super::sequences::ragged;
use super::{Check, Checks, Procedure, TRAINED};
use crate::storage::Storage;
use crate::{Case, Result, Shape};
pub(super) use options::d_lse;

pub(super) fn add(checks: &mut Checks) {
    probes(checks);
    sequences(checks);
    head_sizes(checks);
    views(checks);
    reruns(checks);
    options::add(checks);
    values::add(checks);
}

impl Checks {
    /// Adds a check of both passes, in every type that has gradients. Unless the case has a
    /// `d_out`, it gets a random one, with NaN in the rows that no sequence uses.
    pub(super) fn add_trained(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(DType) -> Result<Case> + Send + Sync + 'static,
    ) -> &mut Check {
        let build = move |t| match build(t)? {
            case if case.has_backward() => Ok(case),
            case => case.random_d_out(0)?.with_garbage(),
        };
        self.add(name, build).only(&TRAINED)
    }

    fn backward(
        &mut self,
        name: &str,
        build: impl Fn(DType) -> Result<Case> + Send + Sync + 'static,
    ) -> &mut Check {
        self.add_trained(format!("backward/{name}"), build)
    }
}

/// Equal scores, with each element of a gradient summing a few terms only, so that one more or
/// fewer stands out. `q` and `k` are one-hot in separate halves of the features, and so is `d_out`.
pub(super) fn sorting(shape: [usize; 6], dtype: DType) -> Result<Case> {
    let (size, keys) = (shape[5], shape[4]);
    let half = size / 2;
    let one_if = |holds: bool| f32::from(u8::from(holds));
    let values = noise(F32, &[keys, size], 1.0)?;
    let q = |[_, head, row, feature]: [usize; 4]| one_if((row + head) % half == feature);
    let k = |[.., key, feature]: [usize; 4]| one_if(half + key % half == feature);
    let case = given(shape, dtype, [&q, &k, &|index| values.at(&index).signum() as f32])?;
    // Large enough that f16 keeps the scores' gradients out of its subnormals.
    let d_out = |[_, head, row, f]: [usize; 4]| 16.0 * one_if((row + 7 * head) % size == f);
    let d_out = tensor(dtype, &case.out_shape(), d_out)?;
    Ok(case.d_out(d_out))
}

fn probes(checks: &mut Checks) {
    checks.backward("probe/open", |t| sorting(single(270, LONG), t));
    checks.backward("probe/causal", |t| Ok(sorting(single(LONG, LONG), t)?.causal())).small();
    for (turn, offset) in [-150, 0, 77, 500].into_iter().enumerate() {
        let build = move |t| Ok(sorting(single(270, 260), t)?.causal().q_offsets(&[offset]));
        checks.backward(&format!("probe/offset_{offset}"), build).in_trained_turn(turn + 1);
    }
    let windows = [(0, 0), (63, 1), (64, 0), (127, 0), (128, 45), (5, 127), (5, 128)];
    for (turn, (left, right)) in windows.into_iter().enumerate() {
        let build = move |t| Ok(sorting(single(LONG, 420), t)?.window(left, right));
        checks.backward(&format!("probe/window_{left}_{right}"), build).in_trained_turn(turn + 1);
    }
    for (turn, size) in [128, 256].into_iter().enumerate() {
        let build = move |t| Ok(sorting([1, 2, 1, 300, LONG, size], t)?.window(170, 0));
        checks.backward(&format!("probe/head_size_{size}"), build).in_trained_turn(turn + 1);
    }
    checks.backward("probe/many_rows", |t| sorting(single(1500, 70), t)).only(&[BF16]);
    checks.backward("probe/many_keys", |t| sorting(single(40, 1500), t)).only(&[BF16]);
}

fn sequences(checks: &mut Checks) {
    let keys = |t| Ok(random([4, 2, 1, 33, LONG, D], t)?.kv_lens(&[0, 129, 353, 256]));
    checks.backward("garbage/keys", keys).small();
    let queries = |t| Ok(random([4, 2, 1, 270, 70, D], t)?.q_lens(&[0, 1, 130, 270]).causal());
    checks.backward("garbage/queries", queries).small();
    let offsets = |t| {
        let case = random([4, 1, 1, 70, LONG, D], t)?.kv_lens(&[LONG, 300, 100, 200]);
        Ok(case.q_offsets(&[-30, 190, 150, 0]).window(150, 0))
    };
    checks.backward("sequence_offsets", offsets);
    let empty = [("batch", [0, 2, 1, 3, 3, D]), ("queries", single(0, 5)), ("keys", single(5, 0))];
    for (name, shape) in empty {
        checks.backward(&format!("empty/{name}"), move |t| random(shape, t));
    }

    let mixed = |t| {
        let case = ragged([2, 1], &[1, 200, 0, 65, 7, 3], &[LONG, 200, 9, 191, 0, 1], t)?;
        Ok(case.causal().position_major())
    };
    checks.backward("ragged/causal", mixed).small();
    let apart = |t| {
        let case = ragged([2, 2], &[70, 5, 130], &[200, 60, 140], t)?;
        Ok(case.q_lens(&[66, 0, 130]).kv_lens(&[190, 0, 129]))
    };
    checks.backward("ragged/with_lengths", apart);
    let cached_keys = |t| {
        let case = random([1, 4, 2, 75, 1, D], t)?.ragged_queries(&[0, 1, 71, 75]);
        let Case { k, v, .. } = random([3, 4, 2, 1, 270, D], t)?;
        Ok(Case { k, v, ..case }.kv_lens(&[270, 100, 260]).causal())
    };
    checks.backward("ragged/queries_only", cached_keys).only(&[F32, BF16]);
    let packed_keys = |t| {
        let Case { k, v, .. } = random([1, 2, 2, 1, 500, D], t)?;
        Ok(Case { k, v, ..random([3, 2, 2, 4, 1, D], t)? }.ragged_keys(&[3, 300, 301, 490]))
    };
    checks.backward("ragged/keys_only", packed_keys).only(&[F32, F16]);

    for (turn, group) in [3, 5, 7, 16].into_iter().enumerate() {
        let build = move |t| Ok(sorting([2, 2 * group, 2, 210 / group, 140, D], t)?.causal());
        checks.backward(&format!("group_size/{group}"), build).in_trained_turn(turn + 1);
    }
    checks.backward("group_size/decode", |t| random([2, 8, 2, 1, LONG, D], t));
    checks.backward("many_tiles", |t| random([90, 4, 2, 3, 5, 128], t)).only(&[F32, BF16]);
    let batch = |t| random([65_537, 1, 1, 1, 2, 3], t);
    checks.backward("grid_limit/batch", batch).only(&[F16]);
    let heads = |t| random([1, 65_537, 65_537, 1, 2, 3], t);
    checks.backward("grid_limit/heads", heads).only(&[F16]);
}

fn head_sizes(checks: &mut Checks) {
    let sizes: [(usize, usize, &[DType]); 12] = [
        (1, 1, &[F32]),
        (3, 3, &[F16]),
        (40, 40, &[BF16]),
        (64, 64, &TRAINED),
        (80, 80, &[F16]),
        (100, 100, &[F32]),
        (128, 128, &TRAINED),
        (129, 129, &[BF16]),
        (256, 256, &TRAINED),
        (512, 512, &[BF16]),
        (192, 128, &[BF16]),
        (24, 72, &[F16]),
    ];
    for (head_size, value_size, dtypes) in sizes {
        let name = format!("head_size/{head_size}_{value_size}");
        let shape = move |rows, keys| {
            Shape::new([1, 1, 1, rows, keys, head_size]).with_value_size(value_size)
        };
        let causal = move |t| Ok(random(shape(270, 300), t)?.causal());
        let check = checks.backward(&format!("{name}/causal"), causal).only(dtypes);
        if [3, 40, 100, 128].contains(&head_size) {
            check.small();
        }
        if [64, 128, 256].contains(&head_size) {
            // Whole tiles, as a benchmark has them.
            let open = move |t| random(shape(256, 384), t);
            checks.backward(&format!("{name}/open"), open).only(&[BF16]);
        }
    }
}

fn views(checks: &mut Checks) {
    const SHAPE: [usize; 6] = [2, 2, 2, 20, 140, D];
    const ALL: &[&str] = &["q", "k", "v", "out", "d_out", "dq", "dk", "dv"];
    let storages = [
        ("head_major", Storage::Swapped(0, 1)),
        ("position_major", Storage::Swapped(1, 2)),
        ("gaps_16", Storage::Gaps(16)),
        ("transposed", Storage::Swapped(2, 3)),
        ("offset_1", Storage::Offset(1)),
        ("gaps_1", Storage::Gaps(1)),
        ("reversed_rows", Storage::Reversed(2)),
    ];
    for (turn, (name, storage)) in storages.into_iter().enumerate() {
        let build = move |t| Ok(random(SHAPE, t)?.stored(ALL, storage).stored(&["lse"], storage));
        let check = checks.backward(&format!("view/all/{name}"), build).in_trained_turn(turn + 1);
        if ["transposed", "offset_1"].contains(&name) {
            check.small();
        }
    }
    // Alone, so that one tensor's strides cannot stand in for another's.
    for &role in ALL {
        let build = move |t| Ok(random(SHAPE, t)?.stored(&[role], Storage::Swapped(1, 2)));
        checks.backward(&format!("view/{role}/position_major"), build).only(&[BF16]);
    }
    // A sum's gradient arrives as one number with every stride 0.
    for (role, axis) in [("d_out", 3), ("d_out", 2), ("k", 0), ("q", 1)] {
        let build = move |t| repeating(random(SHAPE, t)?.random_d_out(0)?, role, axis);
        checks.backward(&format!("view/{role}/stride_0_on_axis_{axis}"), build).only(&[F16]);
    }
}

fn reruns(checks: &mut Checks) {
    let causal = |t| Ok(random([1, 2, 1, 257, LONG, D], t)?.causal());
    checks.backward("deterministic/causal", causal).procedure(Procedure::Reruns(10)).small();
    let wide = |t| random([1, 1, 1, 130, 900, 128], t);
    checks.backward("deterministic/many_keys", wide).only(&[BF16]).procedure(Procedure::Reruns(10));
    let shared = |t| {
        let case = random([3, 2, 1, 140, 270, D], t)?.bias(noise(F32, &[2, 1, 270], 1.0)?);
        Ok(case.sinks(noise(F32, &[2], 3.0)?))
    };
    let check = checks.backward("deterministic/bias_and_sinks", shared);
    check.only(&[BF16]).procedure(Procedure::Reruns(5));

    let other_scale = Procedure::AfterOther(|case| Case { v: case.k.clone(), ..case.scale(0.01) });
    let plain = |t| Ok(random(single(140, 270), t)?.scale(0.2));
    checks.backward("plan_reuse", plain).procedure(other_scale);
}
