//! Every linked backend passes the suite, and ONNX's cases where they are at hand.

use std::fmt::Display;
use std::io::{Write, stderr};
use std::path::Path;
use std::sync::Arc;

use attn_api::{AttentionBackend, registry};
use attn_conformance::{Case, Suite, case_files, required_backends};
use attn_kit as _;

/// Writes directly, since the harness hides what a passing test prints.
fn say(text: impl Display) {
    writeln!(stderr().lock(), "{text}").unwrap();
}

/// Every backend that has a device. The others are reported, unless they are required.
fn backends() -> Vec<Arc<dyn AttentionBackend>> {
    for name in required_backends() {
        registry::named(&name).unwrap();
    }
    registry::best().unwrap();
    let open = |entry: &registry::Registration| {
        entry.open().inspect_err(|why| say(format_args!("SKIPPED {}: {why}", entry.name()))).ok()
    };
    registry::all().into_iter().filter_map(open).collect()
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
