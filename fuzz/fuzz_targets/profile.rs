//! Any bytes as a profile. One that loads must come back the same from a save.

#![no_main]

use attn_kit::profile::{Error, Profile};
use attn_kit_fuzz::file_of;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = file_of(bytes);
    let loaded = match Profile::load(file.path(), 2, 4) {
        Err(Error::OtherShape { found: [layers, heads], .. }) => {
            Profile::load(file.path(), layers, heads)
        }
        loaded => loaded,
    };
    let profile = match loaded {
        Ok(profile) => profile,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    for label in profile.labels() {
        for step in [0, 10, usize::MAX] {
            _ = profile.table(label, step).map(|table| table.row(0).is_ok());
        }
    }
    for size in 0..5 {
        _ = profile.table_for(&[0.5; 4][..size], 0);
    }
    profile.save(file.path()).expect("a loaded profile can be saved");
    let (layers, heads) = (profile.layers(), profile.heads());
    assert_eq!(Profile::load(file.path(), layers, heads).expect("a saved profile loads"), profile);
});
