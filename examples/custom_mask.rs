//! A mask of your own: written once, drawn, checked, and run on the best device here.
//!
//! ```text
//! cargo run --release --example custom_mask
//! ```

use std::time::Duration;

use anyhow::Result;
use attn_conformance::{Case, Position};
use attn_kit::expr::{Bool, Coords};
use attn_kit::{Attention, DType, Hints, Pattern, SparseMask, Tensor, Tensors, registry};

/// For video: a token sees its own frame, the frame before it, and every earlier key frame.
#[derive(Clone, Copy)]
struct KeyFrames {
    tokens_per_frame: i32,
    key_frame_every: i32,
}

impl SparseMask for KeyFrames {
    // This runs on handles, not numbers. The expression that it records is compiled into the
    // kernel, and the two sizes stay run-time parameters.
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let [own, seen] = [at.q(), at.kv()].map(|position| position / self.tokens_per_frame);
        seen.le(own) & (seen.ge(own - 1) | (seen % self.key_frame_every).eq(0))
    }
}

const MASK: KeyFrames = KeyFrames { tokens_per_frame: 256, key_frame_every: 6 };
const HEADS: usize = 2;
const TOKENS: usize = 4096;
const SIZE: usize = 64;

fn main() -> Result<()> {
    let pattern = Pattern::of(MASK, [1, HEADS, TOKENS, TOKENS])?;
    println!(
        "{}{:.1}% of the scores are kept",
        pattern.draw(0, 0, [16, 32])?,
        100.0 * pattern.density()
    );

    // With equal scores and each value set to its frame, a token's output is the mean frame it sees.
    let backend = registry::best()?;
    let shape = [1, 1, TOKENS, 1];
    let frames: Vec<f32> = (0..TOKENS as i32).map(|j| (j / MASK.tokens_per_frame) as f32).collect();
    let values = Tensor::from_slice(&backend, &frames, &shape)?;
    let zeros = Tensor::zeros(&backend, DType::F32, &shape)?;
    let mut out = Tensor::zeros(&backend, DType::F32, &shape)?;
    let tensors = Tensors::new(zeros.view(), zeros.view(), values.view(), out.view_mut());
    Attention::new().mask(MASK).run(&backend, tensors)?;
    let mean = out.to_f32().wait()?[TOKENS - 1];
    println!("the last token sees frames 0, 6, 12, 14 and 15, whose mean is {mean:.1}");

    // The same mask in plain Rust lets the f64 reference judge it on random data.
    let unmasked = Case::random([1, HEADS, HEADS, TOKENS, TOKENS, SIZE], DType::F32, 0)?;
    let masked = unmasked.clone().mask(MASK, |Position { q, kv, .. }| {
        let (own, seen) = (q / 256, kv / 256);
        seen == own || seen == own - 1 || seen < own && seen % 6 == 0
    });
    for (name, case) in [("with the mask", masked), ("with none", unmasked)] {
        let mut resident = case.upload(&backend)?;
        let mut plan = resident.plan(&Hints::new())?;
        let times = backend.time(5, &mut || resident.run(&mut plan))?;
        let best = times.into_iter().min().unwrap_or(Duration::ZERO);
        let error = case.judge_sample(&resident.outputs()?, 64)?.max_error();
        println!("{}, {name}: {best:.2?}, largest error {error:.1e}", backend.name());
    }
    Ok(())
}
