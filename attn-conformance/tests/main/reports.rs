//! What a report counts, and when it is a success.

use std::sync::Mutex;

use attn_api::{DType, Feature};
use attn_conformance::Suite;

use crate::emulated::{self, Arithmetic, Emulated, Fault};

#[test]
fn a_failure_names_the_check_the_path_and_the_pattern() {
    let backend = emulated::with_fault(Fault::DropsKeyAtSplit);
    let text = Suite::new().filter("probe/needle/decode/bf16").run(&backend).to_string();
    println!("{text}");
    let parts = [
        "FAILED probe/needle/decode/bf16: hints: family scalar, 2 splits; plan: scalar, 2 splits",
        "q bf16[9, 16, 1, 64]",
        "worst: [4, 0, 0, ",
        "where: batch 4 (1 of 9); head 0 (1 of 16)",
        "2 passed, 2 failed, 0 declined",
    ];
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in\n{text}"));
}

#[test]
fn what_is_not_listed_is_declined_and_does_not_fail() {
    let features = vec![Feature::F32, Feature::Band];
    let backend = Emulated { features, ..Emulated::new(Arithmetic::Scalar) }.shared();
    let report = Suite::new().filter("causal_alignment/default").run(&backend);
    assert_eq!((report.passed(), report.declined()), (1, 3));
    assert!(report.is_success());

    let report = Suite::new().filter("sink/last_key").run(&backend);
    assert!(!report.is_success() && report.to_string().contains("nothing ran"));
}

#[test]
fn a_filter_that_matches_nothing_fails() {
    assert!(!Suite::new().filter("no such check").run(&emulated::correct()).is_success());
}

#[test]
fn a_family_that_runs_nothing_fails() {
    let features = vec![Feature::F16];
    let idle =
        Emulated { idle_family: Some("idle"), features, ..Emulated::new(Arithmetic::Scalar) };
    let report = Suite::new().small().run(&idle.shared());
    assert!(report.passed() > 0 && report.unusable() > 0 && report.failures().is_empty());
    assert!(!report.is_success() && report.to_string().contains("`idle` ran nothing"));
}

#[test]
fn every_family_and_split_count_is_forced() {
    let families = vec![Arithmetic::Scalar, Arithmetic::TensorCores];
    let backend = Emulated { families, ..Emulated::new(Arithmetic::Scalar) }.shared();
    let suite = || Suite::new().filter(format!("sink/last_key/{}", DType::F16));
    assert_eq!(suite().run(&backend).passed(), 2 * [0, 1, 2, 4, 7].len());
    assert_eq!(suite().family("tensor_cores").run(&backend).passed(), 5);
    assert!(!suite().family("unknown").run(&backend).is_success());
}

#[test]
fn progress_counts_each_check_once() {
    let seen = Mutex::new(Vec::new());
    let suite = Suite::new().filter("empty/").threads(3).on_progress(|progress| {
        seen.lock().unwrap().push((progress.done, progress.total));
    });
    let total = suite.names().len();
    assert!(suite.run(&emulated::correct()).is_success());
    assert_eq!(*seen.lock().unwrap(), (1..=total).map(|done| (done, total)).collect::<Vec<_>>());
}
