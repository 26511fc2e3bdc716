//! Every linked backend passes the suite, and ONNX's cases where they are at hand.

use std::path::Path;

use attn_api::registry;
use attn_conformance::{Case, Suite, case_files};
use attn_kit as _;

#[test]
fn every_backend_conforms() {
    let survey = Suite::new().run_registered();
    println!("{survey}");
    assert!(survey.is_success());
    let mut declined = survey.reports().iter().flat_map(|report| report.declined_checks());
    assert!(declined.all(|name| name.starts_with("backward/") || name.starts_with("dropout/")));
}

#[test]
fn every_backend_passes_the_onnx_cases() -> attn_conformance::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/cases/onnx");
    if !folder.is_dir() {
        println!("skipped: there is no {}", folder.display());
        return Ok(());
    }
    for backend in registry::all().iter().filter_map(|entry| entry.open().ok()) {
        for path in case_files(&folder)? {
            let case = Case::load(&path)?;
            if let Err(error) = case.run(&backend).and_then(|got| case.check_expected(&got)) {
                panic!("{} on {}: {error}", path.display(), backend.name());
            }
        }
    }
    Ok(())
}
