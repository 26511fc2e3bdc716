//! The `attn-kit` command. It exits with 2 for bad arguments, and with 1 for any other failure.

mod bench;
mod check;

use std::io::{self, ErrorKind, Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use attn_conformance::Case;
use attn_kit::{AttentionBackend, Error, registry};
use clap::{Parser, Subcommand};

type Backend = Arc<dyn AttentionBackend>;

/// The backends that a cargo feature of the same name adds.
const OPTIONAL_BACKENDS: [&str; 3] = ["cpu", "cuda", "wgpu"];
/// What a shell reports for a program whose reader has left.
const BROKEN_PIPE: u8 = 141;

/// Runs, checks and times attention on this machine's devices.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List each backend with its features, or why it is unavailable
    Devices,
    /// Run a case file and write its results
    Run {
        /// A safetensors file with q, k and v
        case: PathBuf,
        /// The safetensors file to write `out`, `lse` and, if the case has `d_out`, the gradients to
        #[arg(short, long = "output", value_name = "OUT")]
        out: PathBuf,
        /// The backend to use [default: the best available]
        #[arg(long, value_name = "NAME")]
        backend: Option<String>,
    },
    /// Run the conformance suite or random problems, or check case files against their expected values
    Check(check::Arguments),
    /// Check a random problem against the reference, then time it
    ///
    /// With no flags, or with --backend alone, it prints a short table.
    Bench(bench::Arguments),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Devices => devices(),
        Command::Run { case, out, backend } => run(&case, &out, backend.as_deref()),
        Command::Check(arguments) => check::check(&arguments),
        Command::Bench(arguments) => bench::bench(&arguments),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Quiet, but no success: a check may have been cut short.
    if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe) {
        return BROKEN_PIPE.into();
    }
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn devices() -> Result<()> {
    let mut out = stdout();
    for entry in registry::all() {
        match entry.open() {
            Ok(backend) => {
                writeln!(out, "{}: {}", entry.name(), backend.device())?;
                writeln!(out, "  features: {}", backend.features())?;
                writeln!(out, "  kernels: {}", backend.families().join(", "))?;
            }
            Err(error) => writeln!(out, "{}: unavailable: {}", entry.name(), reason(&error))?,
        }
    }
    Ok(())
}

fn run(case: &Path, out: &Path, backend: Option<&str>) -> Result<()> {
    let loaded = Case::load(case)?;
    // A pipe has no canonical path.
    let is_same_file = case.canonicalize().is_ok_and(|case| out.canonicalize().ok() == Some(case));
    ensure!(!is_same_file, "{} is the case itself, whose inputs would be lost", out.display());
    let backend = named_or_best(backend)?;
    let outputs = loaded.run(&backend).with_context(|| case.display().to_string())?;
    Ok(outputs.save(out)?)
}

fn named(name: &str) -> Result<Backend> {
    match registry::named(name) {
        Err(error @ Error::UnknownBackend { .. }) if OPTIONAL_BACKENDS.contains(&name) => {
            bail!("{error}; build with the cargo feature `{name}`: --features cli,{name}")
        }
        opened => Ok(opened?),
    }
}

fn named_or_best(name: Option<&str>) -> Result<Backend> {
    name.map_or_else(|| Ok(registry::best()?), named)
}

/// The named backend, or else every available one. Each missing one is reported as skipped.
fn named_or_all(name: Option<&str>) -> Result<Vec<Backend>> {
    if let Some(name) = name {
        return Ok(vec![named(name)?]);
    }
    // Fails, with every backend's reason, if there is none.
    registry::best()?;
    let mut available = Vec::new();
    for entry in registry::all() {
        match entry.open() {
            Ok(backend) => available.push(backend),
            Err(error) => writeln!(stdout(), "{}: skipped: {}", entry.name(), reason(&error))?,
        }
    }
    Ok(available)
}

/// Why a backend did not open, without its name.
fn reason(error: &Error) -> String {
    match error {
        Error::Unavailable { reason, .. } => reason.clone(),
        other => other.to_string(),
    }
}
