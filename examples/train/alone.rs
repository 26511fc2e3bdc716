//! The memory of one attention call, forward and backward, with no model around it.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor, Var};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::attention::Kind;
use crate::model::HEAD_SIZE;
use crate::{Arguments, memory};

const LARGEST_ERROR: f32 = 1e-4;

struct Run {
    peak_bytes: usize,
    /// Of `q`, `k` and `v`, end to end.
    gradients: Vec<f32>,
}

pub fn compare(heads: NonZeroUsize, arguments: &Arguments, device: &Device) -> Result<()> {
    let [batch, heads, length] = [arguments.batch, heads, arguments.length].map(usize::from);
    println!("B{batch} H{heads} L{length} D{HEAD_SIZE}, f32, no mask, forward and backward");
    let mut runs = Vec::new();
    for kind in arguments.kinds() {
        let run = measure(kind, [batch, heads, length, HEAD_SIZE], arguments.seed, device)?;
        println!("{kind:?} peaks at {:.1} MiB", memory::mebibytes(run.peak_bytes));
        runs.push(run);
    }

    let [fused, composed] = &runs[..] else { return Ok(()) };
    let pairs = || fused.gradients.iter().zip(&composed.gradients);
    ensure!(pairs().all(|(a, b)| a.is_finite() && b.is_finite()), "a gradient is not finite");
    let largest = pairs().map(|(_, b)| b.abs()).fold(0.0, f32::max);
    let error = pairs().map(|(a, b)| (a - b).abs()).fold(0.0, f32::max) / largest;
    let ratio = composed.peak_bytes as f64 / fused.peak_bytes as f64;
    println!(
        "that is {ratio:.1} times as much; the gradients differ by {error:.1e} of the largest"
    );
    ensure!(error <= LARGEST_ERROR, "the gradients differ by more than {LARGEST_ERROR:e}");
    Ok(())
}

/// The peak counts the inputs, the output, the gradients and whatever candle's graph holds.
fn measure(kind: Kind, shape: [usize; 4], seed: u64, device: &Device) -> Result<Run> {
    let before = memory::reset_peak(device)?;
    let mut rng = SmallRng::seed_from_u64(seed);
    let mut random = || {
        let values = (0..shape.iter().product()).map(|_| rng.random_range(-2.0..2.0_f32));
        Var::from_vec(values.collect(), &shape[..], device)
    };
    let inputs @ [q, k, v] = &[random()?, random()?, random()?];
    let store =
        kind.prepare(false, shape[2], device)?.forward(q, k, v)?.sqr()?.sum_all()?.backward()?;
    let peak_bytes = memory::peak(device)? - before;

    let gradients = inputs.iter().map(|input| store.get(input).context("a gradient is missing"));
    let gradients = Tensor::cat(&gradients.collect::<Result<Vec<_>>>()?, 0)?;
    Ok(Run { peak_bytes, gradients: gradients.flatten_all()?.to_vec1()? })
}
