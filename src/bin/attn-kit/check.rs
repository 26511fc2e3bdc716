//! `attn-kit check`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use attn_conformance::{Case, Error, Suite, case_files};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Backend, named_or_all};

pub fn check(backend: Option<&str>, cases: &[PathBuf]) -> Result<()> {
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
            let report = suite.run(&attn_kit::registry::named(name)?);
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
    let files = paths.iter().map(case_files).collect::<Result<Vec<_>, _>>()?.concat();
    let mut all_passed = true;
    for backend in named_or_all(backend)? {
        let bar = progress_bar(files.len()).with_prefix(backend.name().to_owned());
        let mut failed = 0;
        for file in bar.wrap_iter(files.iter()) {
            bar.set_message(file.display().to_string());
            if let Err(fault) = check_case(&backend, file) {
                failed += 1;
                bar.suspend(|| writeln!(stdout(), "FAILED on {}: {fault}", backend.name()))?;
            }
        }
        bar.finish_and_clear();
        writeln!(stdout(), "{}: {} passed, {failed} failed", backend.name(), files.len() - failed)?;
        all_passed &= failed == 0;
    }
    Ok(all_passed)
}

/// What is wrong with the file or with its results, starting with the file's name.
fn check_case(backend: &Backend, file: &Path) -> Result<(), String> {
    let case = Case::load(file).map_err(|error| error.to_string())?;
    let outputs = if case.has_expected() { case.run(backend) } else { Err(Error::NothingExpected) };
    let accuracy = outputs.and_then(|outputs| case.check_expected(&outputs));
    accuracy.map(drop).map_err(|error| format!("{}: {error}", file.display()))
}

fn progress_bar(len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {wide_msg}");
    ProgressBar::new(len as u64).with_style(style.expect("the template is valid"))
}
