//! `attn-kit bench`.

mod masks;
mod measure;

use std::fmt;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;

use anyhow::Result;
use attn_kit::backend::Problem;
use attn_kit::{Attention, DType, Layout, Tensors, View, ViewMut};
use clap::ValueEnum;
use serde_json::json;

use crate::{Backend, named_or_all, named_or_best};
use masks::MaskName;
use measure::{Measurement, measure};

const DEFAULT_SHAPE: [usize; 6] = [1, 8, 8, 2048, 2048, 64];
/// A device that passes this on the table's first problem gets the large ones after it.
const FAST_FLOPS: f64 = 2e12;

#[derive(clap::Args)]
pub struct Arguments {
    /// The backend to time [default: every available one for the table, or else the best]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    #[command(flatten)]
    job: Job,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The problem to time.
#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
struct Job {
    /// Batch, query heads, key and value heads, queries, keys, head size [default: 1,8,8,2048,2048,64]
    #[arg(long, value_name = "B,Hq,Hkv,Lq,Lk,D", value_parser = parse_shape)]
    shape: Option<[usize; 6]>,
    /// The inputs' type [default: f32 on the CPU, bf16 on a GPU]
    #[arg(long, value_enum)]
    dtype: Option<TypeName>,
    /// Keep the keys at or before each query
    #[arg(long)]
    causal: bool,
    /// Keep the keys from LEFT before each query to RIGHT after it
    #[arg(long, value_name = "LEFT,RIGHT", value_parser = parse_list::<2>, allow_hyphen_values = true)]
    window: Option<[i64; 2]>,
    /// Replace each score s by C * tanh(s / C)
    #[arg(long, value_name = "C", allow_negative_numbers = true)]
    softcap: Option<f32>,
    /// A mask from the library. It adds to --causal and --window
    #[arg(long, value_enum, value_name = "NAME")]
    mask: Option<MaskName>,
    /// Zero this share of the weights
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    dropout: Option<f32>,
    /// Store the keys and values in shuffled pages of N tokens
    #[arg(long, value_name = "N", conflicts_with = "backward")]
    page_size: Option<NonZeroUsize>,
    /// Quantise the keys and values, with a scale for each token and head
    #[arg(long, value_enum, value_name = "TYPE", conflicts_with = "backward")]
    kv_dtype: Option<CacheTypeName>,
    /// Keep the first N query heads, and switch the others off
    #[arg(long, value_name = "N")]
    active_heads: Option<usize>,
    /// Time the backward pass alone, which counts 2.5 times the forward's operations
    #[arg(long)]
    backward: bool,
    /// Ask the backward pass for the same bits on every run
    #[arg(long, requires = "backward")]
    deterministic: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TypeName {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum CacheTypeName {
    #[value(alias = "fp8")]
    F8e4m3,
    #[value(alias = "int8")]
    I8,
}

impl Job {
    fn kv_dtype(&self) -> Option<DType> {
        self.kv_dtype.map(|name| match name {
            CacheTypeName::F8e4m3 => DType::F8E4M3,
            CacheTypeName::I8 => DType::I8,
        })
    }

    fn active_heads(&self) -> usize {
        self.active_heads.unwrap_or(self.shape()[1])
    }

    fn shape(&self) -> [usize; 6] {
        self.shape.unwrap_or(DEFAULT_SHAPE)
    }

    fn dtype(&self, is_on_host: bool) -> DType {
        match self.dtype {
            Some(TypeName::F16) => DType::F16,
            Some(TypeName::F32) => DType::F32,
            None if is_on_host => DType::F32,
            Some(TypeName::Bf16) | None => DType::BF16,
        }
    }
}

/// The options in words.
impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = [
            self.causal.then(|| "causal".into()),
            self.window.map(|[left, right]| format!("window {left},{right}")),
            self.softcap.map(|cap| format!("softcap {cap}")),
            self.mask.map(MaskName::name),
            self.dropout.map(|rate| format!("dropout {rate}")),
            self.page_size.map(|size| format!("pages of {size}")),
            self.kv_dtype().map(|dtype| format!("{dtype} cache")),
            self.active_heads.map(|heads| format!("{heads} heads on")),
            self.backward.then(|| "backward".into()),
            self.deterministic.then(|| "deterministic".into()),
        ];
        let options: Vec<String> = options.into_iter().flatten().collect();
        f.pad(&if options.is_empty() { "full".into() } else { options.join(", ") })
    }
}

/// Checks and lowers a problem of this shape, with no data.
fn problem(attention: &Attention<View<'_>>, shape: [usize; 6]) -> Result<Problem> {
    let [batch, heads, kv_heads, rows, keys, size] = shape;
    let q = Layout::new(DType::F32, &[batch, heads, rows, size])?;
    let k = View::placeholder(Layout::new(DType::F32, &[batch, kv_heads, keys, size])?);
    let tensors = Tensors::new(View::placeholder(q), k, k, ViewMut::placeholder(q)?);
    Ok(Problem::new(attention, tensors)?)
}

fn parse_list<const N: usize>(text: &str) -> Result<[i64; N], String> {
    let number = |part: &str| part.trim().parse().map_err(|error| format!("`{part}`: {error}"));
    let numbers: Vec<i64> = text.split(',').map(number).collect::<Result<_, _>>()?;
    let count = numbers.len();
    numbers.try_into().map_err(|_| format!("it takes {N} numbers with commas between, not {count}"))
}

fn parse_shape(text: &str) -> Result<[usize; 6], String> {
    let sizes = parse_list::<6>(text)?.map(|size| usize::try_from(size).unwrap_or(0));
    if sizes.contains(&0) { Err("each size is at least 1".into()) } else { Ok(sizes) }
}

pub fn bench(Arguments { backend, job, json }: &Arguments) -> Result<()> {
    if *job == Job::default() && !json {
        return named_or_all(backend.as_deref())?.iter().try_for_each(|each| {
            if each.is_emulated() && backend.is_none() {
                let (name, device) = (each.name(), each.device());
                let advice = format!("`--backend {name}` times it anyway");
                return Ok(writeln!(stdout(), "{name}: skipped: {device} is emulated; {advice}")?);
            }
            print_table(each)
        });
    }
    let backend = named_or_best(backend.as_deref())?;
    let measurement = measure(&backend, job)?;
    if *json {
        return Ok(writeln!(stdout(), "{}", to_json(&backend, job, &measurement))?);
    }
    print_heading(&backend)?;
    print_row(job, &measurement)?;
    let Measurement { choice, plan_ms, kept_fraction, .. } = measurement;
    let kept = 100.0 * kept_fraction;
    Ok(writeln!(stdout(), "{kept:.1}% of scores kept; planned in {plan_ms:.2} ms: {choice}")?)
}

fn print_table(backend: &Backend) -> Result<()> {
    let full = |shape| Job { shape: Some(shape), ..Job::default() };
    let causal = |shape| Job { causal: true, ..full(shape) };
    let window = |shape, left| Job { window: Some([left, 0]), ..full(shape) };
    let row = |job: Job| -> Result<f64> {
        let measurement = measure(backend, &job)?;
        print_row(&job, &measurement).map(|()| measurement.flops)
    };

    print_heading(backend)?;
    let rest = if row(full([1, 8, 8, 1024, 1024, 64]))? < FAST_FLOPS {
        vec![causal(DEFAULT_SHAPE), window(DEFAULT_SHAPE, 511), full([1, 32, 8, 1, 8192, 128])]
    } else {
        let large = [1, 16, 16, 8192, 8192, 128];
        vec![full(large), causal(large), window(large, 1023), full([1, 32, 8, 1, 32768, 128])]
    };
    rest.into_iter().try_for_each(|job| row(job).map(drop))
}

fn print_heading(backend: &Backend) -> Result<()> {
    writeln!(stdout(), "{}: {}", backend.name(), backend.device())?;
    print_columns([
        "B,Hq,Hkv,Lq,Lk,D",
        "type",
        "options",
        "median ms",
        "rate",
        "K and V",
        "max error",
    ])
}

fn print_row(job: &Job, measurement: &Measurement) -> Result<()> {
    print_columns([
        &job.shape().map(|size| size.to_string()).join(","),
        &measurement.dtype.to_string(),
        &job.to_string(),
        &format!("{:.3}", measurement.median_ms),
        &per_second(measurement.flops, "FLOP"),
        &measurement.kv_bytes_per_second.map_or("-".into(), |rate| per_second(rate, "B")),
        &format!("{:.1e}", measurement.accuracy.max_error()),
    ])
}

fn print_columns([shape, dtype, options, time, rate, read, error]: [&str; 7]) -> Result<()> {
    let problem = format!("{shape:<23} {dtype:<4} {options:<14}");
    Ok(writeln!(stdout(), "{problem} {time:>9} {rate:>14} {read:>11} {error:>10}")?)
}

fn per_second(rate: f64, unit: &str) -> String {
    let (value, prefix) = if rate < 1e12 { (rate / 1e9, 'G') } else { (rate / 1e12, 'T') };
    let decimals = if value < 10.0 { 2 } else { 1 };
    format!("{value:.decimals$} {prefix}{unit}/s")
}

fn to_json(backend: &Backend, job: &Job, measurement: &Measurement) -> serde_json::Value {
    let choice = &measurement.choice;
    json!({
        "backend": backend.name(),
        "device": backend.device(),
        "shape": job.shape(),
        "dtype": measurement.dtype.to_string(),
        "causal": job.causal,
        "window": job.window,
        "softcap": job.softcap,
        "mask": job.mask.map(MaskName::name),
        "dropout": job.dropout,
        "page_size": job.page_size,
        "kv_dtype": job.kv_dtype().unwrap_or(measurement.dtype).to_string(),
        "active_heads": job.active_heads(),
        "backward": job.backward,
        "deterministic": choice.is_deterministic(),
        "median_ms": measurement.median_ms,
        "min_ms": measurement.min_ms,
        "calls": measurement.calls,
        "kept_fraction": measurement.kept_fraction,
        "tflops": measurement.flops / 1e12,
        "kv_gb_per_s": measurement.kv_bytes_per_second.map(|rate| rate / 1e9),
        "max_error": measurement.accuracy.max_error(),
        "tolerance_used": measurement.accuracy.tolerance_used(),
        "first_plan_ms": measurement.first_plan_ms,
        "plan_ms": measurement.plan_ms,
        "workspace_bytes": measurement.workspace_bytes,
        "choice": {
            "family": choice.family(),
            "tile": choice.tile(),
            "splits": choice.splits(),
            "reason": choice.reason(),
        },
    })
}
