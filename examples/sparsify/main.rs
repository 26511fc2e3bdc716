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
mod timing;

use std::fs;
use std::io::Write;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use attn_kit::approximate::Selection;
use attn_kit::heads::{HeadTable, Workload};
use attn_kit::profile::Profile;
use attn_kit::registry;
use candle_core::{DType, Device};
use candle_transformers::models::llama::LlamaConfig;
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokenizers::Tokenizer;

use attend::{Backend, Score, Sparsity};
use common::ModelFiles;
use model::Model;
use report::{Point, Results, Scored, Series};

/// Shares of the dense scores, for head tables.
const BUDGETS: [f64; 5] = [0.7, 0.55, 0.4, 0.25, 0.1];
/// Shares of the estimated mass, for prefill.
const SHARES: [f64; 5] = [0.98, 0.95, 0.9, 0.8, 0.5];
/// Pages kept, for decode.
const PAGES: [f64; 3] = [32.0, 16.0, 6.0];
const BLOCK: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Stage {
    /// Write profile.json, and start results.json afresh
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
    /// How many random tables are scored at each budget. The best of them is shown
    #[arg(long, default_value = "3")]
    shuffles: NonZeroU64,
    /// How many times each layer is timed
    #[arg(long, default_value = "1")]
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

    let (study, out) = (Study { model, backend }, &arguments.out);
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let (profile_path, runs) = (out.join("profile.json"), |stage| arguments.stage.contains(&stage));
    let calibrated = Results::new(&arguments.model, sample.clone());
    if runs(Stage::Calibrate) {
        let profile = study.calibrate(&sample)?;
        profile.save(&profile_path)?;
        calibrated.save(out)?;
        if !runs(Stage::Score) && !runs(Stage::Time) {
            return Ok(());
        }
    }

    let mut results = Results::load(out)?;
    ensure!(
        (&results.model, &results.sample) == (&calibrated.model, &calibrated.sample),
        "{} was calibrated for another model, text or number of tokens; run `--stage calibrate`",
        out.display()
    );
    let profile = Profile::load(&profile_path, layers, heads)?;
    let tables = BUDGETS.iter().map(|&budget| Ok(profile.table(&label(budget), 0)?.to_string()));
    let scored = Some(Scored { tokens: held_out.clone(), tables: tables.collect::<Result<_>>()? });
    if runs(Stage::Score) {
        let points = study.score_all(&profile, &held_out, arguments.shuffles.get())?;
        results = Results { scored, points, ..calibrated };
        results.save(out)?;
    } else {
        ensure!(
            results.scored == scored,
            "{} has no scores for this text and profile; run `--stage score`",
            out.display()
        );
    }
    if runs(Stage::Time) {
        study.time(&mut results.points, &profile, &held_out, arguments.repeats.get())?;
        results.device = Some(study.backend.device());
        results.save(out)?;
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
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let encoded = tokenizer.encode(text, true).map_err(Error::from_boxed)?;
    ensure!(encoded.len() >= count, "{name} has {} tokens, but --tokens is {count}", encoded.len());
    Ok(encoded.get_ids()[..count].into())
}

fn progress(what: &str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:24} {wide_bar} {pos}/{len}, {eta} left");
    let bar = ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"));
    bar.with_message(what.to_owned()).with_finish(ProgressFinish::AndClear)
}

fn label(budget: f64) -> String {
    format!("budget {budget}")
}

/// `seed` deals the random heads.
fn sparsity(profile: &Profile, series: Series, setting: f64, seed: u64) -> Result<Sparsity> {
    let (layers, heads) = (profile.layers(), profile.heads());
    let calibrated = || profile.table(&label(setting), 0).cloned();
    Ok(match series {
        Series::Dense | Series::DenseDecode => Sparsity::Heads(HeadTable::full(layers, heads)?),
        Series::Calibrated => Sparsity::Heads(calibrated()?),
        Series::Random => {
            Sparsity::Heads(calibrated()?.shuffled(setting.to_bits().wrapping_add(seed)))
        }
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

    fn score_all(&self, profile: &Profile, tokens: &[u32], shuffles: u64) -> Result<Vec<Point>> {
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
            if series == Series::DenseDecode {
                points.push(Point { series, ..points[0] });
                continue;
            }
            let seeds = 0..if series == Series::Random { shuffles } else { 1 };
            let tried =
                seeds.map(|seed| self.score_point(profile, (series, setting, seed), tokens));
            let mut tried = tried.collect::<Result<Vec<_>>>()?;
            tried.sort_by(|a, b| a.perplexity.total_cmp(&b.perplexity));
            let worst = tried[1..].last().map(|point| point.perplexity);
            points.push(Point { worst, ..tried[0] });
        }
        Ok(points)
    }

    fn score_point(
        &self,
        profile: &Profile,
        (series, setting, seed): (Series, f64, u64),
        tokens: &[u32],
    ) -> Result<Point> {
        let name = format!("{} {setting}", series.name());
        let sparsity = sparsity(profile, series, setting, seed)?;
        let Score { perplexity, density, statistics } = self.score(&name, &sparsity, tokens)?;
        let (kept, detail) = match sparsity {
            Sparsity::Heads(table) => {
                (table.cost(Workload::Causal(tokens.len())), statistics.to_string())
            }
            Sparsity::Content(_) => (density, format!("{:.1}% of blocks kept", 100.0 * density)),
        };
        eprintln!("{name}: perplexity {perplexity:.3}; {detail}");
        let (worst, seconds, estimate) = (None, None, None);
        Ok(Point { series, setting, seed, perplexity, worst, kept, seconds, estimate })
    }
}
