//! Every linked backend passes the suite, and ONNX's cases where they are at hand.

use std::fmt::Display;
use std::io::{Write, stderr};
use std::path::Path;

use attn_api::registry;
use attn_conformance::{Case, Suite, case_files, required_backends};
use attn_kit as _;

/// Writes directly, since the harness hides what a passing test prints.
fn say(text: impl Display) {
    writeln!(stderr().lock(), "{text}").unwrap();
}

#[test]
fn every_backend_conforms() {
    let survey = Suite::new().run_registered();
    say(&survey);
    assert!(survey.is_success());
    for report in survey.reports() {
        assert_eq!(report.declined(), 0, "{report}");
    }
}

#[test]
fn every_backend_passes_the_onnx_cases() -> attn_conformance::Result<()> {
    for name in required_backends() {
        registry::named(&name)?;
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/cases/onnx");
    if !folder.is_dir() {
        say(format_args!("SKIPPED the ONNX cases: there is no {}", folder.display()));
        return Ok(());
    }
    registry::best()?;
    for entry in registry::all() {
        let backend = match entry.open() {
            Ok(backend) => backend,
            Err(reason) => {
                say(format_args!("SKIPPED the ONNX cases on {}: {reason}", entry.name()));
                continue;
            }
        };
        for path in case_files(&folder)? {
            let case = Case::load(&path)?;
            if let Err(error) = case.run(&backend).and_then(|got| case.check_expected(&got)) {
                panic!("{} on {}: {error}", path.display(), backend.name());
            }
        }
    }
    Ok(())
}
