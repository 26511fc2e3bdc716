//! Trains a small Llama on a text file twice from one seed, through attn-kit and through candle's
//! composed attention, and fails unless the two loss curves agree within 1% at every step.
//!
//! ```text
//! cargo run --release --features candle --example train
//! cargo run --release --features candle-cuda --example train -- book.txt --device cuda --length 4096
//! cargo run --release --features candle --example train -- --attention-alone 1 --length 8192
//! ```

mod alone;
mod attention;
#[path = "../common/device.rs"]
mod device;
mod memory;
mod model;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::{AdamW, Optimizer};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use attention::Kind;
use device::DeviceName;
use model::Model;

const LEARNING_RATE: f64 = 1e-3;
const LARGEST_GAP: f32 = 0.01;
const MOST_ROWS: usize = 1 << 24;
const PRINTED_STEPS: usize = 20;

/// Trains a byte-level language model in f32, with fused and with composed attention.
#[derive(Parser)]
struct Arguments {
    /// The text to learn, in any encoding [default: the Apache licence]
    text: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "cpu")]
    device: DeviceName,
    #[arg(long, default_value = "200")]
    steps: NonZeroUsize,
    /// The bytes in each sequence
    #[arg(long, default_value = "1024")]
    length: NonZeroUsize,
    /// The sequences in each step
    #[arg(long, default_value = "1")]
    batch: NonZeroUsize,
    /// Of the weights and of the order of the text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Use this attention only, as for a length at which the composed one does not fit
    #[arg(long, value_enum)]
    only: Option<Kind>,
    /// Train nothing: measure the memory of one attention call with this many heads, forward and
    /// backward. The composed one takes about 60 * batch * heads * length^2 bytes
    #[arg(long, value_name = "HEADS", conflicts_with_all = ["text", "steps"])]
    attention_alone: Option<NonZeroUsize>,
}

impl Arguments {
    fn kinds(&self) -> Vec<Kind> {
        self.only.map_or(vec![Kind::Fused, Kind::Composed], |kind| vec![kind])
    }
}

struct Run {
    kind: Kind,
    losses: Vec<f32>,
    median_step: Duration,
    peak_bytes: usize,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let sizes = [arguments.batch, arguments.length].into_iter().chain(arguments.attention_alone);
    let rows = sizes.map(usize::from).fold(1, usize::saturating_mul);
    ensure!(rows <= MOST_ROWS, "--batch, --length and any heads multiply to over {MOST_ROWS}");
    let device = arguments.device.open()?;
    if let Some(heads) = arguments.attention_alone {
        return alone::compare(heads, &arguments, &device);
    }
    let text = match &arguments.text {
        Some(path) => std::fs::read(path).with_context(|| path.display().to_string())?,
        None => include_bytes!("../../LICENSE-APACHE").into(),
    };
    let (bytes, length) = (text.len(), arguments.length.get());
    ensure!(bytes > length, "the text has {bytes} bytes, but needs more than --length, {length}");
    let runs = arguments.kinds().into_iter().map(|kind| train(kind, &text, &arguments, &device));
    let runs = runs.collect::<Result<Vec<_>>>()?;

    print_table(&runs);
    let [fused, composed] = &runs[..] else { return Ok(()) };
    let gaps = fused.losses.iter().zip(&composed.losses).map(|(a, b)| ((a - b) / b).abs());
    let gap = gaps.fold(0.0, f32::max);
    println!("the losses differ by at most {:.5}%", 100.0 * gap);
    ensure!(gap <= LARGEST_GAP, "the curves are more than 1% apart");
    Ok(())
}

fn train(kind: Kind, text: &[u8], arguments: &Arguments, device: &Device) -> Result<Run> {
    let (steps, batch, length) = (arguments.steps, arguments.batch.get(), arguments.length.get());
    let before = memory::reset_peak(device)?;
    let mut rng = SmallRng::seed_from_u64(arguments.seed);
    let model = Model::new(kind, length, &mut rng, device)?;
    let mut optimizer = AdamW::new_lr(model.variables.clone(), LEARNING_RATE)?;
    let style = ProgressStyle::with_template("{prefix:8} {bar:30} {pos}/{len} loss {msg}")?;
    let bar =
        ProgressBar::new(steps.get() as u64).with_style(style).with_prefix(format!("{kind:?}"));

    let (mut losses, mut times) = (Vec::new(), Vec::new());
    for step in bar.wrap_iter(1..=steps.get()) {
        let windows = (0..batch).flat_map(|_| {
            text[rng.random_range(0..text.len() - length)..][..=length]
                .iter()
                .map(|&b| u32::from(b))
        });
        let windows = Tensor::from_iter(windows, device)?.reshape((batch, length + 1))?;
        let start = Instant::now();
        let loss = model.loss(&windows)?;
        optimizer.backward_step(&loss)?;
        // Reading it also waits for the device.
        let loss: f32 = loss.to_scalar()?;
        times.push(start.elapsed());
        ensure!(loss.is_finite(), "the loss is {loss} at step {step} of the {kind:?} run");
        bar.set_message(format!("{loss:.4}"));
        losses.push(loss);
    }
    bar.finish_and_clear();
    times.sort_unstable();
    let peak_bytes = memory::peak(device)? - before;
    Ok(Run { kind, losses, median_step: times[times.len() / 2], peak_bytes })
}

fn print_table(runs: &[Run]) {
    let row = |label: &str, cell: &dyn Fn(&Run) -> String| {
        let cells: Vec<String> = runs.iter().map(|run| format!("{:>10}", cell(run))).collect();
        println!("{label:<18}{}", cells.concat());
    };
    row("", &|run| format!("{:?}", run.kind));
    let steps = runs[0].losses.len();
    let is_printed =
        |&step: &usize| step == 1 || step == steps || step % steps.div_ceil(PRINTED_STEPS) == 0;
    for step in (1..=steps).filter(is_printed) {
        row(&format!("loss at step {step}"), &|run| format!("{:.5}", run.losses[step - 1]));
    }
    row("median step, ms", &|run| format!("{:.1}", run.median_step.as_secs_f64() * 1e3));
    row("peak memory, MiB", &|run| format!("{:.1}", memory::mebibytes(run.peak_bytes)));
}
