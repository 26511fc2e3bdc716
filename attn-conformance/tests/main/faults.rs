//! The suite catches each kind of wrong backend, and passes a right one.

use attn_conformance::{Suite, assert_conforms};

use crate::emulated::{self, Arithmetic, Emulated, FAULTS};

#[test]
fn a_correct_backend_passes_everything() {
    assert_conforms(&emulated::correct());
}

#[test]
fn the_operations_that_attn_api_offers_to_backends_pass() {
    let backend = Emulated { borrows_operations: true, ..Emulated::new(Arithmetic::Scalar) };
    let suite = Suite::new().filter("append/").filter("copy_pages/").filter("merge/");
    let report = suite.run(&backend.shared());
    assert!(report.is_success() && report.declined() == 0, "{report}");
}

#[test]
fn every_forward_fault_is_caught() {
    assert_caught(|checks| !checks.contains("backward/"));
}

#[test]
fn every_backward_fault_is_caught() {
    assert_caught(|checks| checks.contains("backward/"));
}

/// In every type that the fault's checks run in.
fn assert_caught(is_chosen: fn(&str) -> bool) {
    let mut missed = Vec::new();
    for &(fault, checks) in FAULTS.iter().filter(|(_, checks)| is_chosen(checks)) {
        let suite = Suite::new().filter(checks);
        let report = suite.run(&emulated::with_fault(fault));
        assert!(!suite.names().is_empty(), "no check is named {checks}");
        for dtype in ["/f32", "/f16", "/bf16", "/f8e4m3"] {
            let has_run = suite.names().iter().any(|name| name.ends_with(dtype));
            let has_failed = report.failures().iter().any(|x| x.check().ends_with(dtype));
            if has_run && !has_failed && report.skipped() == 0 {
                missed.push(format!("{fault:?} in {dtype}"));
            }
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");
}
