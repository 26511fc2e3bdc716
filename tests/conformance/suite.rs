//! The suite, a share of the random problems, and ONNX's cases where they are at hand.

use std::path::Path;

use attn_conformance::{Case, Suite, case_files, required_backends};
use attn_kit::registry;

use crate::{Backend, Outcome, on_each_backend, open, say};

/// Every linked backend that has a device. There is at least one.
fn backends() -> Vec<Backend> {
    for name in required_backends() {
        registry::named(&name).unwrap();
    }
    registry::best().unwrap();
    registry::all().into_iter().filter_map(|entry| open(entry.name())).collect()
}

on_each_backend!(random_problems: random_problems);

fn random_problems(name: &str) -> Outcome {
    let Some(backend) = open(name) else { return Ok(()) };
    // On a GPU, each new structure costs a compile.
    let (step, count) = if name == "cpu" { (17, 2000) } else { (5, 70) };
    let report = Suite::new().threads(16).run_random(&backend, (0..).step_by(step).take(count));
    say(&report);
    assert!(report.is_success() && report.passed() == count);
    Ok(())
}

on_each_backend!(sixteen_threads: sixteen_threads);

/// Apart from the whole suite, where other checks' compiles would hold the threads up.
fn sixteen_threads(name: &str) -> Outcome {
    let Some(backend) = open(name) else { return Ok(()) };
    let report = Suite::new().filter("races/threads").run(&backend);
    assert!(report.is_success() && report.declined() == 0, "{report}");
    Ok(())
}

#[test]
fn every_backend_conforms() {
    for backend in backends() {
        let report = Suite::new().run(&backend);
        say(&report);
        assert!(report.is_success() && report.declined() == 0);
    }
}

#[test]
fn every_backend_passes_the_onnx_cases() -> attn_conformance::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/cases/onnx");
    if !folder.is_dir() {
        say(format_args!("SKIPPED the ONNX cases: there is no {}", folder.display()));
        return Ok(());
    }
    for backend in backends() {
        for path in case_files(&folder)? {
            let case = Case::load(&path)?;
            if let Err(error) = case.run(&backend).and_then(|got| case.check_expected(&got)) {
                panic!("{} on {}: {error}", path.display(), backend.name());
            }
        }
    }
    Ok(())
}
