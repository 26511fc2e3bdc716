//! Head sizes, strides and the memory that a kernel may use.

use attn_api::DType::{self, BF16, F8E4M3, F16, F32};

use super::build::{D, LONG, coin_flips, given, noise, random, single, tensor};
use super::{Checks, Procedure};
use crate::storage::Storage;
use crate::{Case, HostTensor, Result, Shape};

pub(super) fn add(checks: &mut Checks) {
    head_sizes(checks);
    views(checks);

    for kib in [16, 48, 99] {
        let build = |t| Ok(random([1, 1, 1, 70, 200, 256], t)?.causal());
        let check = checks.add(format!("shared_memory/{kib}_kib"), build);
        check.procedure(Procedure::SharedMemory(kib << 10));
        if kib != 48 {
            check.only(&[F32, F16]);
        }
    }
    // A backend's own kernel copies these values into place, so they are exact in any arithmetic.
    let far = |t| {
        let values = noise(F32, &[3, 5, D], 2.0)?;
        let input = |input| {
            let values = &values;
            move |[.., row, f]: [usize; 4]| (values.at(&[input, row, f]).floor() as f32 + 0.5) / 2.0
        };
        Ok(given(single(5, 5), t, [&input(0), &input(1), &input(2)])?.window(4, 3).without_lse())
    };
    checks.add("index_32_bits", far).procedure(Procedure::FarRows);
}

fn head_sizes(checks: &mut Checks) {
    let every_type = &[F32, F16, BF16, F8E4M3][..];
    let sizes: [(usize, usize, &[DType]); 19] = [
        (1, 1, &[F32, BF16]),
        (3, 3, &[F16, F8E4M3]),
        (8, 8, &[BF16]),
        (32, 32, &[F16]),
        (40, 40, &[F32, BF16]),
        (64, 64, every_type),
        (80, 80, &[F16, F8E4M3]),
        (96, 96, &[F32, BF16]),
        (100, 100, &[F32, F16]),
        (128, 128, every_type),
        (129, 129, &[BF16, F8E4M3]),
        (160, 160, &[F16]),
        (256, 256, every_type),
        (257, 257, &[F32, F16]),
        (512, 512, &[F32, BF16]),
        (192, 128, &[BF16, F8E4M3]),
        (64, 200, &[F16]),
        (72, 24, &[F32]),
        (17, 5, &[BF16]),
    ];
    for (head_size, value_size, dtypes) in sizes {
        let name = format!("head_size/{head_size}_{value_size}");
        let shape = move |[heads, rows]: [usize; 2]| {
            Shape::new([1, heads, 1, rows, LONG, head_size]).with_value_size(value_size)
        };
        let prefill = move |t| Ok(random(shape([1, 200]), t)?.causal());
        let check = checks.add(format!("{name}/prefill"), prefill).only(dtypes);
        if [3, 40, 100, 128, 192].contains(&head_size) {
            check.small();
        }
        let decode = move |t| random(shape([4, 1]), t);
        checks.add(format!("{name}/decode"), decode).only(dtypes).splits(&[2]);
    }
}

fn views(checks: &mut Checks) {
    const SHAPE: [usize; 6] = [2, 2, 2, 20, 190, D];
    const ALL: &[&str] = &["q", "k", "v", "out"];
    let aligned = [
        ("position_major", Storage::Swapped(1, 2)),
        ("head_major", Storage::Swapped(0, 1)),
        ("gaps_16", Storage::Gaps(16)),
        ("offset_16", Storage::Offset(16)),
    ];
    for (name, storage) in aligned {
        let build = move |t| Ok(random([2, 4, 2, 50, 190, D], t)?.stored(ALL, storage));
        checks.add(format!("view/all/{name}"), build).splits(&[2]);
    }
    let awkward = [
        ("transposed", Storage::Swapped(2, 3)),
        ("offset_1", Storage::Offset(1)),
        ("offset_2", Storage::Offset(2)),
        ("offset_3", Storage::Offset(3)),
        ("gaps_1", Storage::Gaps(1)),
        ("reversed_heads", Storage::Reversed(1)),
        ("reversed_rows", Storage::Reversed(2)),
        ("reversed_features", Storage::Reversed(3)),
    ];
    for (index, (name, storage)) in awkward.into_iter().enumerate() {
        let together =
            move |t| Ok(random(SHAPE, t)?.stored(ALL, storage).stored(&["lse"], storage));
        let check = checks.add(format!("view/all/{name}"), together).splits(&[2]);
        if ["transposed", "offset_1", "reversed_rows"].contains(&name) {
            check.small();
        }
        // Alone, so that a test of one tensor's strides cannot stand in for another's.
        for (turn, &role) in (index..).zip(ALL) {
            let alone = move |t| Ok(random(SHAPE, t)?.stored(&[role], storage));
            checks.add(format!("view/{role}/{name}"), alone).in_turn(turn);
        }
        let masked = move |t| {
            let keep = coin_flips(DType::Bool, &[2, 20, 190], 0.6)?;
            Ok(random(SHAPE, t)?.mask_tensor(keep).stored(&["mask"], storage))
        };
        checks.add(format!("view/mask/{name}"), masked).in_turn(index);
        let biased = move |t| {
            Ok(random(SHAPE, t)?.bias(noise(F32, &[2, 20, 190], 2.0)?).stored(&["bias"], storage))
        };
        checks.add(format!("view/bias/{name}"), biased).in_turn(index + 2);
    }
    for axis in 0..4 {
        for (turn, role) in (axis..).zip(["q", "k", "v", "mask"]) {
            let build = move |t| repeating(random(SHAPE, t)?, role, axis);
            checks.add(format!("view/{role}/stride_0_on_axis_{axis}"), build).in_turn(turn);
        }
    }
}

/// Repeats one tensor's first entry along an axis, and stores it with stride 0.
pub(super) fn repeating(mut case: Case, role: &'static str, axis: usize) -> Result<Case> {
    let [batch, heads, rows, _] = case.q.four_axes();
    let scores = [batch, heads, rows, case.k.shape()[2]];
    let chosen: &mut HostTensor = match role {
        "q" => &mut case.q,
        "k" => &mut case.k,
        "v" => &mut case.v,
        "d_out" => case.options.d_out.as_mut().expect("the case has a backward pass"),
        _ => case.options.mask.insert(coin_flips(DType::Bool, &scores, 0.6)?),
    };
    *chosen = tensor(chosen.dtype(), chosen.shape(), |mut index| {
        index[axis] = 0;
        chosen.at(&index) as f32
    })?;
    Ok(case.stored(&[role], Storage::Repeated(axis)))
}
