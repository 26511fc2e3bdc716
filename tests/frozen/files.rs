// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! Stored files of version 1 open, and mean what they meant.

use std::path::{Path, PathBuf};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen").join(name)
}

/// It has every tensor and option of its version. PyTorch 2.13 computed its expected values, in
/// f64 from the definition and by autograd.
#[test]
fn a_case_file() -> Result {
    let case = attn_conformance::Case::load(stored("case-1.safetensors"))?;
    case.check_expected(&case.run(&attn_kit::registry::named("cpu")?)?)?;
    Ok(())
}

#[cfg(feature = "profiles")]
#[test]
fn a_profile() -> Result {
    use attn_kit::heads::HeadTable;
    use attn_kit::profile::Profile;

    let profile = Profile::load(stored("profile-1.json"), 2, 3)?;
    let late_portrait: HeadTable = "full 4+256 full \n off full full".parse()?;
    assert_eq!(
        profile.table("café", 1000)?,
        &"off 0+16 full \n 4+512 4+512 off".parse::<HeadTable>()?
    );
    assert_eq!(profile.table("portrait", 10)?, &late_portrait);
    assert_ne!(profile.table("portrait", 9)?, &late_portrait);
    assert!(profile.table("portrait", 50).is_err());
    assert_eq!(profile.table_for(&[0.0, 1.0], 49)?, &late_portrait);
    Ok(())
}
