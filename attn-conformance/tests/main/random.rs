//! The random run passes a right backend, and finds, names and saves a wrong one's failures.

use attn_api::Feature;
use attn_conformance::{Case, Error, Suite, case_files};

use crate::emulated::{self, Arithmetic, Emulated, Fault};

/// Seeds that share no structure.
fn spread(count: usize) -> impl Iterator<Item = u64> {
    (0..).step_by(51).take(count)
}

#[test]
fn kernels_that_round_as_real_ones_do_pass() {
    let families = vec![Arithmetic::Scalar, Arithmetic::TensorCores];
    let backend = Emulated { families, ..Emulated::new(Arithmetic::Scalar) }.shared();
    let report = Suite::new().run_random(&backend, spread(200));
    assert!(report.is_success() && report.passed() == 200, "{report}");
}

#[test]
fn a_small_backend_gets_only_what_it_lists() {
    let features = vec![Feature::F16, Feature::Band];
    let backend = Emulated { features, ..Emulated::new(Arithmetic::Scalar) }.shared();
    let report = Suite::new().run_random(&backend, spread(60));
    assert!(report.is_success() && report.passed() == 60, "{report}");
    assert!(!Suite::new().run_random(&backend, 0..0).is_success());
}

#[test]
fn faults_of_every_kind_are_found() {
    let faults = [
        Fault::DropsKeyAtSplit,
        Fault::AssumesUnitStride,
        Fault::ReadsUnusedValues,
        Fault::SharesOneMask,
        Fault::RepeatsTheSink,
        Fault::RedrawsDropout,
        Fault::IgnoresTheSlope,
        Fault::OverwritesGroups,
        Fault::WritesPastTheEnd,
    ];
    let folder = tempfile::tempdir().unwrap();
    let suite = Suite::new().failure_folder(folder.path());
    for fault in faults {
        let backend = emulated::with_fault(fault);
        let is_found = spread(600).any(|seed| !suite.run_random(&backend, [seed]).is_success());
        assert!(is_found, "{fault:?}");
    }
}

#[test]
fn a_failure_gives_its_seed_and_a_file_that_replays_it() {
    let (wrong, right) = (emulated::with_fault(Fault::InterleavesGroups), emulated::correct());
    let folder = tempfile::tempdir().unwrap();
    let suite = Suite::new().failure_folder(folder.path().join("new"));
    let report = suite.run_random(&wrong, spread(200));
    let text = report.to_string();
    assert!(text.contains("not saved: a case file cannot hold"), "{text}");

    let files = case_files(folder.path().join("new")).unwrap();
    assert!((2..=10).contains(&files.len()));
    for file in files {
        let name = file.to_str().unwrap();
        let failure = report.failures().iter().find(|x| x.message().contains(name)).unwrap();
        let seed: u64 = failure.check().strip_prefix("seed ").unwrap().parse().unwrap();
        assert!(text.contains(&format!("FAILED seed {seed}:")));
        let again = suite.run_random(&wrong, [seed]);
        assert_eq!(again.failures()[0].message().lines().next(), failure.message().lines().next());

        let case = Case::load(&file).unwrap();
        case.check_expected(&case.run(&right).unwrap()).unwrap();
        let replayed = case.check_expected(&case.run(&wrong).unwrap());
        assert!(matches!(replayed, Err(Error::Mismatch { .. })), "{name}");
    }
}
