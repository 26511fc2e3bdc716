//! Random backward problems against the scalar evaluator, on every family and several pools.
//!
//! Odd, small tiles are forced, so that small problems run in many rounds and with copied sums.

use std::collections::HashMap;

use attn_api::backend::BackwardProblem;
use attn_api::expr::Slot;
use attn_api::ir::{Point, Program};
use attn_api::{Attention, DType, Gradients, Hints, Tensors, View, ViewMut, bf16, f16};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::scattered::{Scattered, indices};
use crate::{cpu, families};

/// For each of `dq`, `dk`, `dv` and the slot's gradient: each element's sum, and its terms' size.
type Sums = [HashMap<[usize; 4], [f64; 2]>; 4];

/// The formulas of [`BackwardProblem`], a score at a time.
fn reference(
    problem: &BackwardProblem,
    [q, k, v, out, lse, d_out]: [View<'_>; 6],
    read: &[View<'_>],
) -> Sums {
    let mut sums = Sums::default();
    let mut add = |tensor: usize, index, [term, size]: [f64; 2], factor: f64| {
        let [sum, total]: &mut [f64; 2] = sums[tensor].entry(index).or_default();
        (*sum, *total) = (*sum + term * factor, *total + size * factor.abs());
    };
    let get = |view: View<'_>, [b, h, i]: [usize; 3], d| f64::from(view.get([b, h, i, d]));
    let dot = |a: View<'_>, at, b, bt| {
        (0..a.layout().shape()[3]).map(|d| get(a, at, d) * get(b, bt, d)).sum::<f64>()
    };
    let [batch, heads, rows, size] = problem.q().shape();
    for [b, h, i, _] in indices([batch, heads, rows, 1]) {
        let (sequence, row) = (problem.sequence(b), [b, h, i]);
        for j in problem.band().keys(&sequence, i).filter(|_| i < sequence.q_len()) {
            let (key, point) =
                ([b, h / problem.group_size(), j], Point::new(problem, sequence, h, i, j));
            let x = dot(q, row, k, key) * f64::from(problem.scale());
            let bits = |program: &Program| program.evaluate(x as f32, &point, read).to_bits();
            let float = |program: Option<&Program>, default| {
                program.map_or(default, |p| f32::from_bits(bits(p)).into())
            };
            let score = float(problem.score(), x);
            if problem.mask().is_some_and(|mask| bits(mask) == 0) || score == f64::NEG_INFINITY {
                continue;
            }
            let p = (score - get(lse, [0, b, h], i)).exp();
            let kept = problem
                .dropout()
                .map_or(1.0, |d| f64::from(bits(d.keep())) * f64::from(d.factor()));
            let ds = p * (kept * dot(d_out, row, v, key) - dot(d_out, row, out, row));
            let ds = [ds, p * problem.value_size() as f64];
            let slope = float(problem.slope(), 1.0) * f64::from(problem.scale());
            for d in 0..size {
                add(0, [b, h, i, d], ds, slope * get(k, key, d));
                add(1, [b, key[1], j, d], ds, slope * get(q, row, d));
            }
            for d in 0..problem.value_size() {
                add(2, [b, key[1], j, d], [p; 2], kept * get(d_out, row, d));
            }
            for load in problem.loads() {
                let shape = problem.d_tensors()[0].shape();
                let clamped = |a: usize| {
                    (bits(&load.index()[a]).cast_signed().max(0) as usize).min(shape[a] - 1)
                };
                add(3, [0, 1, 2, 3].map(clamped), ds, float(load.slope(), 1.0));
            }
        }
    }
    sums
}

fn check(seed: u64, pools: &[ThreadPool]) {
    let (rng, cpu) = (&mut SmallRng::seed_from_u64(seed), cpu());
    let mut pick = |sizes: &[usize]| *sizes.choose(rng).unwrap();
    let (batch, kv_heads, group) = (pick(&[1, 2]), pick(&[1, 2]), pick(&[1, 1, 2, 3]));
    let (heads, rows, keys) = (kv_heads * group, pick(&[1, 3, 29, 70]), pick(&[1, 17, 70, 150]));
    let (size, value_size) = (pick(&[1, 7, 16, 40]), pick(&[1, 9, 32, 72]));
    let slot_shape =
        [batch, heads, rows, keys].map(|size| pick(&[1, size, size, size.div_ceil(2)]));
    let dtype = *[DType::F32, DType::F32, DType::F16, DType::BF16].choose(rng).unwrap();
    let shapes = [
        [batch, heads, rows, size],
        [batch, kv_heads, keys, size],
        [batch, kv_heads, keys, value_size],
        slot_shape,
        [batch, heads, rows, value_size],
    ];
    let [q, k, v, table, d_out] = shapes.map(|shape| Scattered::new(rng, dtype, shape));

    let (slot, form) = (Slot::<f32>::new(), rng.random_range(0..4));
    let mut attention = Attention::<View<'_>>::new();
    if form > 0 {
        attention = attention.bind(&slot, table.view()).score(|s, at| {
            let read = |key| slot.at([at.batch(), at.head(), at.row(), key]);
            match form {
                1 => s + read(at.kv()),
                2 => s.tanh() * read(at.kv() - at.row()) + read(at.kv()),
                // The slope is infinite at the keys that this hides.
                _ => (s.exp() * (at.kv() % 3).to_f32()).ln() + read(at.kv()),
            }
        });
    }
    if rng.random_bool(0.5) {
        attention = attention.window(rng.random_range(0..100), rng.random_range(0..3));
    }
    if rng.random_bool(0.4) {
        attention = attention.dropout(0.3, rng.random());
    }
    if rng.random_bool(0.3) {
        let mut lens = |most| (0..batch).map(|_| rng.random_range(0..=most)).collect::<Vec<_>>();
        attention = attention.q_lens(&lens(rows)).kv_lens(&lens(keys));
    }
    let mut hints = Hints::new().with_determinism();
    if rng.random_bool(0.8) {
        hints = hints.with_tile(rng.random_range(1..40), rng.random_range(1..20));
    }
    if rng.random_bool(0.2) {
        hints = hints.with_splits(3);
    }

    let (mut out, mut lse) =
        (Scattered::new(rng, dtype, shapes[4]), vec![0.0_f32; batch * heads * rows]);
    let forward = Tensors::new(q.view(), k.view(), v.view(), out.view_mut());
    let lse_shape = [batch, heads, rows];
    attention.run(&cpu, forward.lse(ViewMut::from_slice(&mut lse, &lse_shape).unwrap())).unwrap();
    let lse = View::from_slice(&lse, &lse_shape).unwrap();
    let saved @ [q, k, v, out, _, d_out] =
        [q.view(), k.view(), v.view(), out.view(), lse, d_out.view()];
    let mut outputs = [0, 1, 2, 3].map(|n| Scattered::new(rng, dtype, shapes[n]));
    macro_rules! gradients {
        () => {{
            let [dq, dk, dv, d_table] = outputs.each_mut().map(Scattered::view_mut);
            let gradients = Gradients::new([q, k, v], out, lse, d_out, [dq, dk, dv]);
            if form > 0 { gradients.d_slot(&slot, d_table) } else { gradients }
        }};
    }
    let expected =
        reference(&BackwardProblem::new(&attention, gradients!()).unwrap(), saved, &[table.view()]);
    let rounding = match dtype {
        DType::F16 => f16::EPSILON.to_f64(),
        DType::BF16 => bf16::EPSILON.to_f64(),
        _ => 0.0,
    };

    for family in families() {
        let hints = hints.clone().with_family(family);
        let mut plan = attention.plan_backward_with(&cpu, gradients!(), &hints).unwrap();
        let runs = pools.iter().map(|pool| {
            for (output, shape) in outputs.iter_mut().zip(shapes) {
                let mut view = output.view_mut();
                indices(shape).for_each(|index| view.set(index, f32::NAN));
            }
            pool.install(|| plan.run_backward(&attention, gradients!())).unwrap();
            let written = outputs[..3 + usize::from(form > 0)].iter().zip(shapes).enumerate();
            let each = written.flat_map(|(n, (output, shape))| {
                indices(shape).map(move |at| (n, at, output.view().get(at)))
            });
            each.collect::<Vec<_>>()
        });
        let runs: Vec<_> = runs.collect();
        for &(tensor, at, got) in &runs[0] {
            let [wanted, size] = expected[tensor].get(&at).copied().unwrap_or_default();
            let bound = 1e-5 * size + rounding / 2.0 * (wanted.abs() + f16::MIN_POSITIVE.to_f64());
            let error = (f64::from(got) - wanted).abs();
            assert!(
                error <= bound,
                "seed {seed}, {plan:?}, output {tensor} at {at:?}: {got} for {wanted}"
            );
        }
        assert!(runs.iter().all(|run| *run == runs[0]), "seed {seed}, {plan:?}: threads matter");
    }
}

#[test]
fn random_gradients_agree_with_the_scalar_evaluator_on_any_pool() {
    let pools = [1, 5].map(|n| ThreadPoolBuilder::new().num_threads(n).build().unwrap());
    (0..150).for_each(|seed| check(seed, &pools));
}
