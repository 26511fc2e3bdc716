//! Forward and backward on one long causal head, against f64 on sampled rows and keys.

use attn_api::{Attention, Gradients, Tensors, View, ViewMut};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::cpu;

const SIZE: usize = 64;
const SCALE: f64 = 0.125;

fn row(tensor: &[f32], index: usize) -> impl Iterator<Item = f64> {
    tensor[index * SIZE..][..SIZE].iter().map(|&value| value.into())
}

fn dot(a: &[f32], i: usize, b: &[f32], j: usize) -> f64 {
    row(a, i).zip(row(b, j)).map(|(a, b)| a * b).sum()
}

/// The error of row `index` of `got` against a weighted sum of rows, over that sum's largest value.
fn error(
    got: &[f32],
    index: usize,
    rows: &[f32],
    weights: impl Iterator<Item = (usize, f64)>,
) -> f64 {
    let mut sums = [0.0; SIZE];
    for (index, weight) in weights {
        sums.iter_mut().zip(row(rows, index)).for_each(|(sum, value)| *sum += weight * value);
    }
    let errors = row(got, index).zip(sums).map(|(got, wanted)| (got - wanted).abs());
    errors.max_by(f64::total_cmp).unwrap() / sums.map(f64::abs).into_iter().fold(0.0, f64::max)
}

fn check(len: usize) {
    let (mut rng, shape) = (SmallRng::seed_from_u64(1), [1, 1, len, SIZE]);
    let [q, k, v, d_out]: [Vec<f32>; 4] =
        [(); 4].map(|()| (0..len * SIZE).map(|_| rng.random_range(-2.0..2.0)).collect());
    let [mut out, mut dq, mut dk, mut dv] = [(); 4].map(|()| vec![f32::NAN; len * SIZE]);
    let mut lse = vec![f32::NAN; len];
    let (view, view_mut) =
        (|x| View::from_slice(x, &shape).unwrap(), |x| ViewMut::from_slice(x, &shape).unwrap());

    let (attention, inputs) = (Attention::new().causal(), [view(&q), view(&k), view(&v)]);
    let tensors = Tensors::new(
        inputs[0],
        inputs[1],
        inputs[2],
        ViewMut::from_slice(&mut out, &shape).unwrap(),
    );
    attention
        .run(&cpu(), tensors.lse(ViewMut::from_slice(&mut lse, &shape[..3]).unwrap()))
        .unwrap();
    let outputs = [view_mut(&mut dq), view_mut(&mut dk), view_mut(&mut dv)];
    let saved_lse = View::from_slice(&lse, &shape[..3]).unwrap();
    attention
        .backward(&cpu(), Gradients::new(inputs, view(&out), saved_lse, view(&d_out), outputs))
        .unwrap();

    let score = |i, j| SCALE * dot(&q, i, &k, j);
    let mut worst = [0.0_f64; 4];
    for n in (0..16).map(|_| rng.random_range(2..len - 8)).chain([2, len - 8]) {
        let sum: f64 = (0..=n).map(|j| score(n, j).exp()).sum();
        let weights: Vec<f64> = (0..=n).map(|j| score(n, j).exp() / sum).collect();
        let delta: f64 = (0..=n).map(|j| weights[j] * dot(&d_out, n, &v, j)).sum();
        let by_key = (0..=n).map(|j| (j, SCALE * weights[j] * (dot(&d_out, n, &v, j) - delta)));
        // A key's sums need every later row's softmax, so they take it from the forward pass.
        let weight = |i: usize| (score(i, n) - f64::from(lse[i])).exp();
        let slope = |i| SCALE * weight(i) * (dot(&d_out, i, &v, n) - dot(&d_out, i, &out, i));
        let errors = [
            error(&out, n, &v, weights.iter().copied().enumerate()),
            error(&dq, n, &k, by_key),
            error(&dk, n, &q, (n..len).map(|i| (i, slope(i)))),
            error(&dv, n, &d_out, (n..len).map(|i| (i, weight(i)))),
        ];
        assert!(errors.iter().all(|&error| error < 2e-5), "position {n}: {errors:?}");
        worst = [0, 1, 2, 3].map(|tensor| worst[tensor].max(errors[tensor]));
    }
    let worst = worst.map(|error| format!("{error:.1e}")).join(", ");
    println!("{len} tokens, worst relative errors of out, dq, dk and dv: {worst}");
}

#[test]
fn a_head_of_1500_tokens_is_right_on_samples() {
    check(1500);
}

#[test]
#[ignore = "2 TFLOP"]
fn a_head_of_65536_tokens_is_right_on_samples() {
    check(65_536);
}
