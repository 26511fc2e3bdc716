//! Runs the frozen tests of docs/compatibility.md, and fails if one of their files has changed.
//!
//! This file is not frozen, so a lint or formatter that troubles them is silenced here.

#[allow(warnings, clippy::all)]
#[rustfmt::skip]
#[path = "."]
mod frozen {
    mod adapters;
    #[path = "../../examples/custom_backend.rs"]
    mod custom_backend;
    mod files;
    mod mask;
    mod program;
    mod seeds;
    mod tiled_backend;
}

use std::fs;
use std::path::Path;

use attn_conformance::Suite;
use attn_kit::registry;
use sha2::{Digest, Sha256};

/// Plain loops are slow unoptimised, so they get the f32 checks of the small suite. .ci/run also runs
/// the example, which gives `plain` the whole suite.
#[test]
fn the_frozen_backends_conform() -> attn_kit::Result<()> {
    for name in ["plain", "tiled"] {
        let report = Suite::new().small().filter("/f32").run(&registry::named(name)?);
        assert!(report.is_success() && report.passed() > 0, "{report}");
        println!("{report}");
    }
    Ok(())
}

#[test]
fn the_frozen_files_are_unchanged() -> std::io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sums = fs::read_to_string(root.join("tests/frozen/SHA256SUMS"))?;
    for (want, path) in sums.lines().map(|line| line.split_once("  ").unwrap()) {
        let digest = Sha256::digest(fs::read(root.join(path))?);
        let got: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(got, want, "{path} is frozen: restore it, and keep it passing");
    }
    for entry in fs::read_dir(root.join("tests/frozen"))? {
        let name = entry?.file_name().into_string().unwrap();
        let is_listed = sums.lines().any(|line| line.ends_with(&format!(" tests/frozen/{name}")));
        let is_free = name.starts_with('.') || ["main.rs", "SHA256SUMS"].contains(&name.as_str());
        assert!(is_listed || is_free, "{name} has no checksum");
    }
    Ok(())
}
