//! Random strides, tiles, splits and expressions against the scalar evaluator, on every family.
//!
//! The conformance suite cannot know this backend's panels and lines, so odd tiles are forced here.

use std::sync::Arc;

use attn_api::backend::Problem;
use attn_api::expr::{Slot, Table};
use attn_api::ir::{Point, Scalar};
use attn_api::{
    Attention, AttentionBackend, DType, Hints, Layout, Tensors, View, ViewMut, bf16, f16,
};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::{cpu, families};

/// A tensor in a random layout, with NaN in its gaps.
pub struct Scattered {
    words: Vec<u64>,
    layout: Layout,
}

impl Scattered {
    pub fn new(rng: &mut SmallRng, dtype: DType, shape: [usize; 4]) -> Self {
        let mut order = [3, 2, 1, 0];
        let is_plain = rng.random_bool(0.6);
        if !is_plain {
            order.shuffle(rng);
        }
        let (mut strides, mut offset, mut step) = ([0; 4], rng.random_range(0..3), 1);
        for axis in order {
            strides[axis] = step as isize;
            if !is_plain && rng.random_bool(0.3) {
                strides[axis] *= -1;
                offset += step * (shape[axis] - 1);
            }
            step = step * shape[axis] + rng.random_range(0..2);
        }
        let layout = Layout::strided(dtype, &shape, &strides, offset).unwrap();
        let mut tensor = Self { words: vec![u64::MAX; layout.byte_len().div_ceil(8)], layout };
        let mut view = tensor.view_mut();
        for index in indices(shape) {
            view.set(index, rng.random_range(-2.0..2.0));
        }
        tensor
    }

    pub fn view(&self) -> View<'_> {
        View::from_bytes(bytemuck::cast_slice(&self.words), self.layout).unwrap()
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::from_bytes(bytemuck::cast_slice_mut(&mut self.words), self.layout).unwrap()
    }
}

pub fn indices([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |n| [n / (b * c * d), n / (c * d) % b, n / d % c, n % d])
}

/// The weight of each key for one row, and the row's LSE.
fn softmax(
    problem: &Problem,
    inputs: [View<'_>; 2],
    read: &[View<'_>],
    at: [usize; 3],
) -> (Vec<f64>, f64) {
    let ([q, k], [batch, head, row]) = (inputs, at);
    let sequence = problem.sequence(batch);
    let mut scores = vec![f64::NEG_INFINITY; sequence.kv_len()];
    for key in problem.band().keys(&sequence, row).filter(|_| row < sequence.q_len()) {
        let point = Point::new(problem, sequence, head, row, key);
        if problem
            .mask()
            .is_some_and(|mask| mask.evaluate(0.0, &point, read) == Scalar::Bool(false))
        {
            continue;
        }
        let product = |d| {
            let key = k.get([batch, head / problem.group_size(), key, d]);
            f64::from(q.get([batch, head, row, d])) * f64::from(key)
        };
        let score = (0..problem.head_size()).map(product).sum::<f64>() as f32 * problem.scale();
        let changed = problem.score().map(|change| change.evaluate(score, &point, read));
        scores[key] = changed.map_or(score, |value| f32::from_bits(value.to_bits())).into();
    }
    let sum: f64 = scores.iter().map(|score| score.exp()).sum();
    (scores.iter().map(|score| if sum > 0.0 { score.exp() / sum } else { 0.0 }).collect(), sum.ln())
}

fn check(cpu: &Arc<dyn AttentionBackend>, seed: u64) {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut pick = |sizes: &[usize]| *sizes.choose(rng).unwrap();
    let (batch, kv_heads, group) = (pick(&[1, 2]), pick(&[1, 2]), pick(&[1, 1, 2, 3, 4]));
    let (heads, rows, keys) = (kv_heads * group, pick(&[1, 1, 3, 13, 50]), pick(&[1, 17, 70, 150]));
    let (size, value_size) = (pick(&[1, 7, 16, 40]), pick(&[1, 9, 16, 48, 80]));
    let floats = [DType::F32, DType::F16, DType::BF16, DType::F8E4M3];
    let dtype = *floats.choose(rng).unwrap();
    let out_type = if dtype == DType::F8E4M3 { DType::F16 } else { dtype };

    let q = Scattered::new(rng, dtype, [batch, heads, rows, size]);
    let k = Scattered::new(rng, dtype, [batch, kv_heads, keys, size]);
    let v = Scattered::new(rng, dtype, [batch, kv_heads, keys, value_size]);
    let (bias_type, bias_keys) = (*floats.choose(rng).unwrap(), rng.random_range(1..=keys));
    let bias = Scattered::new(rng, bias_type, [1, heads, rows, bias_keys]);
    let mask_type = *[DType::I32, DType::I64].choose(rng).unwrap();
    let mask = Scattered::new(rng, mask_type, [batch, 1, rows, keys]);

    let (mut attention, mut read) = (Attention::<View<'_>>::new(), Vec::new());
    let slot = Slot::<f32>::new();
    let table = Table::new((0..9).map(|_| rng.random_range(-1.0..1.0_f32)));
    attention = match rng.random_range(0..7) {
        0 => attention.softcap(1.5).alibi(&vec![0.05; heads]),
        1 => attention.score(|s, at| s + table.at((at.kv() - at.q()) / 3 % -5 + at.head() * 2)),
        2 => attention.score(|_, at| (at.kv().to_f32() * -0.1).exp()),
        form @ (3 | 4) => {
            read.push(bias.view());
            attention.bind(&slot, bias.view()).score(|s, at| {
                let key = if form == 3 { at.kv() } else { at.kv() - at.row() };
                s + slot.at([at.batch(), at.head(), at.row(), key])
            })
        }
        _ => attention,
    };
    if rng.random_bool(0.3) {
        read.push(mask.view());
        attention = attention.mask_tensor(mask.view());
    }
    if rng.random_bool(0.5) {
        attention = attention.window(rng.random_range(0..100), rng.random_range(0..3));
    }
    if rng.random_bool(0.3) {
        let mut lens = |most| (0..batch).map(|_| rng.random_range(0..=most)).collect::<Vec<_>>();
        attention = attention.q_lens(&lens(rows)).kv_lens(&lens(keys));
    }
    let mut hints = Hints::new().with_splits(*[1, 1, 2, 5].choose(rng).unwrap());
    if rng.random_bool(0.6) {
        hints = hints.with_tile(rng.random_range(1..70), rng.random_range(1..70));
    }

    let mut expected = Vec::new();
    for family in families() {
        let mut out = Scattered::new(rng, out_type, [batch, heads, rows, value_size]);
        let mut lse = vec![f32::NAN; batch * heads * rows];
        macro_rules! tensors {
            () => {
                Tensors::new(q.view(), k.view(), v.view(), out.view_mut())
                    .lse(ViewMut::from_slice(&mut lse, &[batch, heads, rows]).unwrap())
            };
        }
        let hints = hints.clone().with_family(family);
        let mut plan = attention.plan_with(cpu, tensors!(), &hints).unwrap();
        plan.run(&attention, tensors!()).unwrap();

        let rounding = match out_type {
            DType::F16 => f16::EPSILON.to_f64(),
            DType::BF16 => bf16::EPSILON.to_f64(),
            _ => 0.0,
        };
        for (index, [b, h, i, _]) in indices([batch, heads, rows, 1]).enumerate() {
            if index == expected.len() {
                let (weights, lse) =
                    softmax(plan.problem(), [q.view(), k.view()], &read, [b, h, i]);
                let value = |j, d| f64::from(v.view().get([b, h / group, j, d]));
                let feature = |d| weights.iter().enumerate().map(|(j, p)| p * value(j, d)).sum();
                expected.push(((0..value_size).map(feature).collect::<Vec<f64>>(), lse));
            }
            let (row, row_lse) = &expected[index];
            let context = || format!("seed {seed}, {plan:?}, row {:?}", [b, h, i]);
            let got = f64::from(lse[index]);
            assert!(got == *row_lse || (got - row_lse).abs() < 1e-5, "{}: LSE {got}", context());
            for (d, wanted) in row.iter().enumerate() {
                let got = f64::from(out.view().get([b, h, i, d]));
                let bound = 1e-5 + rounding / 2.0 * wanted.abs();
                assert!((got - wanted).abs() <= bound, "{}: {got} for {wanted}", context());
            }
        }
    }
}

#[test]
fn random_problems_agree_with_the_scalar_evaluator() {
    (0..300).for_each(|seed| check(&cpu(), seed));
}
