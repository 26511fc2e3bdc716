//! Trades perplexity for attention time on a real model. It calibrates head sparsity on one text,
//! scores that and content-based sparsity on another, and plots the whole curve.
//!
//! ```text
//! cargo run --release --features candle,profiles --example sparsify
//! cargo run --release --features candle,profiles --example sparsify -- --stage time
//! ```

mod attend;
mod calibrate;
#[path = "../common/mod.rs"]
#[allow(
    dead_code,
    unused_imports,
    reason = "the model stays on the CPU, so there is no `--device`"
)]
mod common;
mod model;
mod report;

use std::fs;
use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use attn_kit::approximate::Selection;
use attn_kit::candle::{Attention, Forward};
use attn_kit::heads::{HeadTable, Savings, Workload};
use attn_kit::profile::Profile;
use attn_kit::registry;
use candle_core::{DType, Device};
use candle_transformers::models::llama::LlamaConfig;
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokenizers::Tokenizer;

use attend::{Backend, Layer, Score, Sparsity};
use common::ModelFiles;
use model::Model;
use report::{Point, Results, Series, Timing};

/// Shares of the dense scores, for head tables.
const BUDGETS: [f64; 5] = [0.7, 0.55, 0.4, 0.25, 0.1];
/// Shares of the estimated mass, for prefill.
const SHARES: [f64; 5] = [0.98, 0.95, 0.9, 0.8, 0.5];
/// Pages kept, for decode.
const PAGES: [f64; 3] = [32.0, 16.0, 6.0];
const BLOCK: usize = 64;
/// A decode step is so short that it is timed this many times as often.
const DECODE_REPEATS: usize = 15;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// Write profile.json
    Calibrate,
    /// Read the profile, and write each perplexity to results.json
    Score,
    /// Add times to the results, and write plot.svg. It wants an idle machine
    Time,
}

/// Measures what sparse attention costs in perplexity, and saves in time.
#[derive(Parser)]
struct Arguments {
    /// The text to calibrate on [default: from Newton's Opticks]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// The held-out text to score [default: from Twain's Tom Sawyer]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The tokens to take from each text
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(4..))]
    tokens: u32,
    /// A name on the Hugging Face hub, or a folder with the model's files
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Where attention runs. The rest of the model is on the CPU
    #[arg(long, default_value = "cpu")]
    backend: String,
    /// The folder for the profile, the results and the plot
    #[arg(long, default_value = "target/sparsify")]
    out: PathBuf,
    /// The stages to run. Each starts from the files of the one before
    #[arg(long, value_enum, value_delimiter = ',', default_value = "calibrate,score,time")]
    stage: Vec<Stage>,
    /// Time only the layers from START up to END, and keep the others' saved times
    #[arg(long, num_args = 2, value_names = ["START", "END"], action = clap::ArgAction::Set)]
    layers: Vec<usize>,
    /// How many times each layer is timed
    #[arg(long, default_value = "3")]
    repeats: NonZeroUsize,
}

struct Study {
    model: Model,
    backend: Backend,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let (files, count) = (ModelFiles(&arguments.model), arguments.tokens as usize);
    let (backend, tokenizer) = (registry::named(&arguments.backend)?, files.tokenizer()?);
    let sample =
        read_tokens(&tokenizer, &arguments.calibration, include_str!("texts/opticks.txt"), count)?;
    let held_out =
        read_tokens(&tokenizer, &arguments.text, include_str!("texts/tom-sawyer.txt"), count)?;
    ensure!(sample != held_out, "the scored text must differ from the calibration text");
    let config = files.config::<LlamaConfig>()?.into_config(false);
    let model = Model::load(&files.weights(DType::F32, &Device::Cpu)?, &config, count)?;
    let (layers, heads) = (model.layers(), model.heads);
    let timed = if let [start, end] = arguments.layers[..] { start..end } else { 0..layers };
    ensure!(
        !timed.is_empty() && timed.end <= layers,
        "--layers must be a range within 0 to {layers}"
    );

    let (study, out) = (Study { model, backend }, &arguments.out);
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let [profile_path, results_path, plot_path] =
        ["profile.json", "results.json", "plot.svg"].map(|name| out.join(name));
    if arguments.stage.contains(&Stage::Calibrate) {
        study.calibrate(&sample)?.save(&profile_path)?;
    }
    if arguments.stage.iter().all(|&stage| stage == Stage::Calibrate) {
        return Ok(());
    }
    let profile = Profile::load(&profile_path, layers, heads)?;
    let subject = format!("{}, {count} tokens", arguments.model);
    if arguments.stage.contains(&Stage::Score) {
        let points = study.score_all(&profile, &held_out)?;
        let results = Results { subject: subject.clone(), device: None, points };
        replace(&results_path, &serde_json::to_string_pretty(&results)?)?;
    }
    let saved = fs::read(&results_path)
        .map_err(Error::from)
        .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    let mut results: Results =
        saved.with_context(|| format!("cannot read {}", results_path.display()))?;
    ensure!(results.subject == subject, "the saved results are for {}", results.subject);
    if arguments.stage.contains(&Stage::Time) {
        study.time(&mut results, &profile, &held_out, timed, arguments.repeats.get())?;
        replace(&results_path, &serde_json::to_string_pretty(&results)?)?;
        replace(&plot_path, &results.to_svg()?)?;
    }
    Ok(writeln!(std::io::stdout(), "\n{results}\nThe files are in {}.", out.display())?)
}

fn read_tokens(
    tokenizer: &Tokenizer,
    path: &Option<PathBuf>,
    default: &str,
    count: usize,
) -> Result<Vec<u32>> {
    let name = path.as_ref().map_or("the built-in text".into(), |path| path.display().to_string());
    let bytes = path
        .as_ref()
        .map_or_else(|| Ok(default.into()), fs::read)
        .with_context(|| format!("cannot read {name}"))?;
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged, "{name} is not {} text; save it as UTF-8", encoding.name());
    let text = text.lines().collect::<Vec<_>>().join("\n");
    let encoded = tokenizer.encode(text, true).map_err(Error::from_boxed)?;
    ensure!(encoded.len() >= count, "{name} has {} tokens, but --tokens is {count}", encoded.len());
    Ok(encoded.get_ids()[..count].into())
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, text)
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn progress(what: &str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:24} {wide_bar} {pos}/{len}, {eta} left");
    let bar = ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"));
    bar.with_message(what.to_owned()).with_finish(ProgressFinish::AndClear)
}

fn label(budget: f64) -> String {
    format!("budget {budget}")
}

fn sparsity(profile: &Profile, series: Series, setting: f64) -> Result<Sparsity> {
    let [layers, heads] = profile.shape();
    let calibrated = || profile.table(&label(setting), 0).cloned();
    Ok(match series {
        Series::Dense | Series::DenseDecode => Sparsity::Heads(HeadTable::full(layers, heads)?),
        Series::Calibrated => Sparsity::Heads(calibrated()?),
        Series::Random => Sparsity::Heads(calibrated()?.shuffled(setting.to_bits())),
        Series::TopMass => {
            Sparsity::Content(Selection::top_mass(setting as f32, BLOCK).nearby(2 * BLOCK))
        }
        Series::TopPages => {
            Sparsity::Content(Selection::top_pages(setting as usize, BLOCK).nearby(2 * BLOCK))
        }
    })
}

impl Study {
    fn score(&self, name: &str, sparsity: &Sparsity, tokens: &[u32]) -> Result<Score> {
        let bar = progress(name, self.model.layers());
        sparsity.score(&self.backend, &self.model, tokens, || bar.inc(1))
    }

    fn score_all(&self, profile: &Profile, tokens: &[u32]) -> Result<Vec<Point>> {
        let curves = [
            (Series::Dense, &[1.0][..]),
            (Series::Calibrated, &BUDGETS),
            (Series::Random, &BUDGETS),
            (Series::TopMass, &SHARES),
            (Series::DenseDecode, &[1.0]),
            (Series::TopPages, &PAGES),
        ];
        let mut points: Vec<Point> = Vec::new();
        for (series, setting) in
            curves.into_iter().flat_map(|(series, all)| all.iter().map(move |&one| (series, one)))
        {
            let times = vec![None; self.model.layers()];
            if series == Series::DenseDecode {
                points.push(Point { series, times, ..points[0] });
                continue;
            }
            let (name, sparsity) =
                (format!("{} {setting}", series.name()), sparsity(profile, series, setting)?);
            let Score { perplexity, density, statistics } = self.score(&name, &sparsity, tokens)?;
            let (kept, detail) = match sparsity {
                Sparsity::Heads(table) => {
                    (table.cost(Workload::Causal(tokens.len())), statistics.to_string())
                }
                Sparsity::Content(_) => {
                    (density, format!("{:.1}% of blocks kept", 100.0 * density))
                }
            };
            eprintln!("{name}: perplexity {perplexity:.3}; {detail}");
            points.push(Point { series, setting, perplexity, kept, times });
        }
        Ok(points)
    }

    /// Times every point in turn on each layer's dense Q, K and V, so that they share any drift in
    /// the machine's speed.
    fn time(
        &self,
        results: &mut Results,
        profile: &Profile,
        tokens: &[u32],
        layers: Range<usize>,
        repeats: usize,
    ) -> Result<()> {
        let device = Some(self.backend.device());
        for point in &mut results.points {
            point.times.retain(|_| results.device == device);
            point.times.resize(self.model.layers(), None);
        }
        results.device = device;
        let (mut x, bar) = (self.model.embed(tokens)?, progress("times", layers.end));
        for index in 0..layers.end {
            x = self.model.layer(index, &x, |qkv| {
                let (mut layer, mut dense) = (Layer::new(&self.backend, &qkv)?, None);
                for point in results.points.iter_mut().filter(|_| layers.contains(&index)) {
                    let sparsity = sparsity(profile, point.series, point.setting)?;
                    let is_decode = point.series.baseline() == Series::DenseDecode;
                    let repeats =
                        if is_decode { repeats.saturating_mul(DECODE_REPEATS) } else { repeats };
                    let (time, work) =
                        layer.time(&self.backend, (&sparsity, index), is_decode, repeats)?;
                    let (dense_time, dense_work) = *dense.get_or_insert((time, work));
                    let is_table = matches!(point.series, Series::Calibrated | Series::Random);
                    let estimate = Savings::new(dense_work, work).sparse_time(dense_time);
                    let (seconds, estimate) =
                        (time.as_secs_f64(), is_table.then_some(estimate.as_secs_f64()));
                    point.times[index] = Some(Timing { seconds, estimate });
                }
                bar.inc(1);
                Ok(Attention::new().causal().forward(&qkv[0], &qkv[1], &qkv[2])?)
            })?;
        }
        Ok(())
    }
}
