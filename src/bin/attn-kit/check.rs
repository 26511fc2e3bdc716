//! `attn-kit check`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use attn_conformance::{Case, Error, Suite, case_files, required_backends};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Backend, named, named_or_all};

pub fn check(backend: Option<&str>, cases: &[PathBuf]) -> Result<()> {
    for name in required_backends() {
        named(&name).with_context(|| format!("ATTN_REQUIRE names `{name}`"))?;
    }
    let has_passed =
        if cases.is_empty() { run_suite(backend)? } else { check_cases(backend, cases)? };
    ensure!(has_passed, "the check failed");
    Ok(())
}

fn run_suite(backend: Option<&str>) -> Result<bool> {
    let bar = progress_bar(0);
    let suite = Suite::new().on_progress(|progress| {
        bar.set_prefix(progress.backend.to_owned());
        bar.set_message(progress.check.to_owned());
        bar.set_length(progress.total as u64);
        bar.set_position(progress.done as u64);
    });
    let (has_passed, report) = match backend {
        Some(name) => {
            let report = suite.run(&named(name)?);
            (report.is_success(), report.to_string())
        }
        None => {
            let survey = suite.run_registered();
            (survey.is_success(), survey.to_string())
        }
    };
    bar.finish_and_clear();
    writeln!(stdout(), "{report}")?;
    Ok(has_passed)
}

fn check_cases(backend: Option<&str>, paths: &[PathBuf]) -> Result<bool> {
    let backends = named_or_all(backend)?;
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
