//! `attn-kit check`.

use std::io::{Write, stdout};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use attn_conformance::{Case, Error, Suite, case_files, required_backends};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Backend, named, named_or_all};

#[derive(clap::Args)]
pub struct Arguments {
    /// The backend to check [default: every available one]
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Run N seeded random problems over all options, in place of the suite
    #[arg(long, value_name = "N", conflicts_with = "cases")]
    random: Option<NonZeroU64>,
    /// The seed of the first random problem. The others count up from it
    #[arg(
        long,
        value_name = "S",
        default_value_t = 0,
        requires = "random",
        conflicts_with = "cases"
    )]
    seed: u64,
    /// Where failed random problems are saved as case files [default: the temporary folder]
    #[arg(long, value_name = "FOLDER", requires = "random", conflicts_with = "cases")]
    failure_folder: Option<PathBuf>,
    /// The checks or random problems that run at once [default: one for each core]
    #[arg(long, value_name = "N", conflicts_with = "cases")]
    threads: Option<NonZeroUsize>,
    /// Case files, and folders of them
    cases: Vec<PathBuf>,
}

pub fn check(arguments: &Arguments) -> Result<()> {
    for name in required_backends() {
        named(&name).with_context(|| format!("ATTN_REQUIRE names `{name}`"))?;
    }
    let backends = named_or_all(arguments.backend.as_deref())?;
    let has_passed = match &arguments.cases[..] {
        [] => run_suite(&backends, arguments)?,
        cases => check_cases(&backends, cases)?,
    };
    ensure!(has_passed, "the check failed");
    Ok(())
}

fn run_suite(backends: &[Backend], arguments: &Arguments) -> Result<bool> {
    let last_seed = |count: NonZeroU64| arguments.seed.checked_add(count.get() - 1);
    let last_seed = arguments.random.map(|count| last_seed(count).context("seeds end at 2^64 - 1"));
    let last_seed = last_seed.transpose()?;
    let mut has_passed = true;
    for backend in backends {
        let bar = progress_bar(0).with_prefix(backend.name().to_owned());
        let suite = Suite::new().on_progress(|progress| {
            bar.set_message(progress.check.to_owned());
            bar.set_length(progress.total as u64);
            bar.set_position(progress.done as u64);
        });
        let suite = suite.threads(arguments.threads.map_or(0, NonZeroUsize::get));
        let suite = arguments.failure_folder.iter().fold(suite, Suite::failure_folder);
        let report = match last_seed {
            Some(last) => suite.run_random(backend, arguments.seed..=last),
            None => suite.run(backend),
        };
        bar.finish_and_clear();
        writeln!(stdout(), "{report}")?;
        has_passed &= report.is_success();
    }
    Ok(has_passed)
}

fn check_cases(backends: &[Backend], paths: &[PathBuf]) -> Result<bool> {
    // A path that gives no files counts as one failed case.
    let mut files = Vec::new();
    for path in paths {
        match case_files(path) {
            Ok(found) => files.extend(found.into_iter().map(Ok)),
            Err(error) => files.push(Err(error)),
        }
    }
    let total = files.len();
    let (bar, mut passed) = (progress_bar(total), vec![0; backends.len()]);
    for file in bar.wrap_iter(files.into_iter()) {
        // Read once for all backends, since it may be a pipe.
        let (case, file) = match file.and_then(|file| Ok((Case::load(&file)?, file))) {
            Ok((case, file)) => (case, file.display().to_string()),
            Err(error) => {
                bar.suspend(|| writeln!(stdout(), "FAILED: {error}"))?;
                continue;
            }
        };
        bar.set_message(file.clone());
        for (backend, passed) in backends.iter().zip(&mut passed) {
            let name = backend.name();
            match check_case(backend, &case) {
                Ok(()) => *passed += 1,
                Err(why) => {
                    bar.suspend(|| writeln!(stdout(), "FAILED on {name}: {file}: {why}"))?
                }
            }
        }
    }
    bar.finish_and_clear();
    for (backend, passed) in backends.iter().zip(&passed) {
        writeln!(stdout(), "{}: {passed} passed, {} failed", backend.name(), total - passed)?;
    }
    Ok(passed.iter().all(|&passed| passed == total))
}

fn check_case(backend: &Backend, case: &Case) -> Result<(), Error> {
    if !case.has_expected() {
        return Err(Error::NothingExpected);
    }
    case.check_expected(&case.run(backend)?).map(drop)
}

fn progress_bar(len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {wide_msg}");
    ProgressBar::new(len as u64).with_style(style.expect("the template is valid"))
}
