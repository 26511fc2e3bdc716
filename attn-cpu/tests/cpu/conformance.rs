use attn_conformance::Suite;

use crate::{cpu, families};

/// `ATTN_CPU_CHECKS` keeps only the checks whose names hold one of its words, for emulators.
#[test]
fn every_family_conforms() {
    let mut suite = Suite::new();
    if let [family] = families()[..] {
        suite = suite.family(family);
    }
    let words = std::env::var("ATTN_CPU_CHECKS").unwrap_or_default();
    let suite = words.split_whitespace().fold(suite, Suite::filter);
    let (kept, all) = (suite.names().len(), Suite::new().names().len());
    println!("running {kept} of {all} checks, with the filters [{words}]");

    let report = suite.run(&cpu());
    println!("{report}");
    assert!(report.is_success());
    assert_eq!((report.declined(), report.unusable()), (0, 0));
}

#[test]
fn every_family_passes_random_problems() {
    for family in families() {
        let report = Suite::new().family(family).run_random(&cpu(), (1..).step_by(53).take(100));
        assert!(report.is_success() && report.passed() == 100, "{report}");
    }
}
