use std::fs;

use attn_sparse::heads::{HeadMode, HeadTable};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{Error, Predictor, Profile, Result};

/// Frozen: every later release must read it.
const VERSION_1: &str = include_str!("version-1.json");

fn load(bytes: impl AsRef<[u8]>) -> Result<Profile> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Profile::load(&file, 2, 3)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_version_1_file_reads_and_saves_as_it_was() -> Result<()> {
    let profile = load(VERSION_1)?;
    assert!(profile.labels().eq(["café", "portrait"]));
    let wanted = [HeadMode::Off, HeadMode::window(0, 16), HeadMode::Full];
    assert_eq!(profile.table("café", 1 << 20)?.row(0)?, wanted);
    assert_eq!(profile.table("portrait", 9)?, &HeadTable::full(2, 3)?);
    assert_eq!(profile.table_for(&[0.0, 1.0], 10)?.row(1)?[0], HeadMode::Off);
    assert_eq!(profile.table_for(&[1.0, 0.0], 10)?.row(0)?, wanted);
    assert_refused(profile.table("portrait", 50), "no table for step 50");
    assert_refused(profile.table("sea", 0), "`sea` is not among");

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    fs::write(&path, "older").unwrap();
    profile.save(&path)?;
    assert!(fs::read_to_string(&path).unwrap().lines().eq(VERSION_1.lines()));
    assert_refused(profile.save(folder.path()), "not a regular file");
    assert_refused(profile.save(folder.path().join("absent/profile.json")), "cannot write");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    let error = Profile::load(&path, 30, 9).unwrap_err();
    assert!(matches!(error, Error::OtherShape { found: [2, 3], wanted: [30, 9], .. }), "{error}");
    assert_refused(
        Profile::load(&path, 30, 9),
        "profile.json is a profile for 2 layers of 3 heads",
    );
    Ok(())
}

#[test]
fn a_file_as_editors_save_it_is_the_same_profile() -> Result<()> {
    let marked = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    let saved = [
        marked.clone().into_bytes(),
        VERSION_1.trim_end().into(),
        format!("\n{VERSION_1}\n\n").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        VERSION_1.replace("  ", "\t").replace("off 0+16 full", " Off,  0+16, FULL").into_bytes(),
    ];
    for bytes in saved {
        assert_eq!(load(bytes)?, load(VERSION_1)?);
    }
    assert_refused(load(encoding_rs::WINDOWS_1252.encode(VERSION_1).0), "save it as UTF-8");
    let unmarked = VERSION_1.replace('é', "e");
    let unmarked = Vec::from_iter(unmarked.encode_utf16().flat_map(u16::to_le_bytes));
    assert_refused(load(unmarked), "save it as UTF-8");
    Ok(())
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let edits = [
        (
            "\"version\": 1,",
            "\"version\": 2, \"later\": [],",
            "version 2, but this attn-kit reads up to 1",
        ),
        ("head profile", "case", "its format is `attn-kit case`"),
        ("\"last_step\": 9", "\"last_stop\": 9", "unknown field `last_stop`"),
        ("\"last_step\": 9", "\"last_step\": 10", "two tables for step 10"),
        ("\"last_step\": 49", "\"last_step\": 3", "end before step 10"),
        (
            "4+256",
            "4-256",
            "`portrait`, invalid head table: layer 0 has an invalid head mode: `4-256`",
        ),
        ("off 0+16 full", "off full", "layer 1 has 3 heads, but layer 0 has 2"),
        ("\"layers\": 2", "\"layers\": 3", "`café` is given 2 layers of 3 heads"),
        ("\"café\",\n      \"bias\"", "\"tea\",\n      \"bias\"", "`tea` has no table"),
        ("\"café\",\n      \"bias\"", "\"portrait\",\n      \"bias\"", "lists `portrait` twice"),
        ("\"off full full\"", "\"\", \"off full full\"", "is not one line of modes"),
        ("off full full", "off full full\\noff full full", "is not one line of modes"),
        ("4+256", "4++256", "invalid head mode: `4++256`"),
        ("\"tables\": [", "\"tables\": [[\"a\", 0, null, []],", "expected an object"),
        ("\"predictor\": [", "\"predictor\": [[\"a\", 0, []],", "expected an object"),
        ("\"heads\": 3,", "\u{a0}\"heads\": 3,", "the invisible character U+00A0"),
        ("\"rows\": [", "\"rows\": [\"\u{feff}\",", "row 0 is not one line of modes"),
        ("-1.0,", "", "it has 1 values, but needs 2"),
        ("\"heads\": 3,", "\"heads\": 3", "line 6"),
        (
            "\"heads\": 3,",
            "\"heads\": 3, // query heads",
            "at `// query heads`; it must be plain JSON",
        ),
        ("\"off full full\"", "\"off full full\",", "trailing commas"),
    ];
    for (from, to, cause) in edits {
        assert_refused(load(VERSION_1.replace("\r\n", "\n").replace(from, to)), cause);
    }
    assert_refused(load(""), "not a valid profile");
    assert_refused(load(format!("[{VERSION_1}]")), "expected an object");
    assert_refused(load(format!("\u{feff}\u{feff}{VERSION_1}")), "the invisible character U+FEFF");
}

#[test]
fn a_predictor_labels_unseen_embeddings_whatever_their_scale() -> Result<()> {
    let (mut rng, labels) = (SmallRng::seed_from_u64(1), ["code", "prose", "verse"]);
    for (offset, scale) in [(0.0, 1.0), (500.0, 100.0), (0.1, 1e-3)] {
        let mut sample = |n: usize| {
            let feature = |f| f32::from(f == n % 3) + rng.random_range(-0.4..0.4);
            ((0..8).map(feature).map(|x| offset + scale * x).collect::<Vec<_>>(), labels[n % 3])
        };
        let predictor = Predictor::fit(&(0..30).map(&mut sample).collect::<Vec<_>>())?;
        for (embedding, label) in (0..60).map(sample) {
            assert_eq!(predictor.predict(&embedding)?, label);
        }
        assert_refused(predictor.predict(&[0.0; 7]), "7 values, but needs 8");
        assert_refused(predictor.predict(&[f32::NAN; 8]), "is NaN");
    }
    // With nothing to go by, it learns how often each label occurs.
    let priors = Predictor::fit(&[([1.0], "a"), ([1.0], "a"), ([1.0], "a"), ([1.0], "b")])?;
    assert!((priors.probabilities(&[1.0])?[0] - 0.75).abs() < 0.01);
    assert_refused(Predictor::fit(&[] as &[([f32; 1], &str)]), "there are none");
    Ok(())
}
