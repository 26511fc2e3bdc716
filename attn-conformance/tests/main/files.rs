//! Case files as users save them.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use attn_conformance::{Case, Error, Result, case_files};
use bytemuck::{Pod, cast_slice};
use half::bf16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::emulated;

/// Two sequences and two heads, in which one zero query averages `V = [0, 1, 2, 3]`.
#[derive(Clone)]
struct File {
    tensors: BTreeMap<&'static str, (Dtype, Vec<usize>, Vec<u8>)>,
    metadata: HashMap<String, String>,
}

fn file() -> File {
    File { tensors: BTreeMap::new(), metadata: HashMap::new() }
        .with("q", Dtype::F32, &[2, 2, 1, 1], &[0.0_f32; 4])
        .with("k", Dtype::F32, &[2, 1, 4, 1], &[1.0_f32; 8])
        .with("v", Dtype::F32, &[2, 1, 4, 1], &[0.0_f32, 1.0, 2.0, 3.0].repeat(2))
}

fn trained() -> File {
    file().with("d_out", Dtype::F64, &[2, 2, 1, 1], &[1.0; 4])
}

impl File {
    fn with<T: Pod>(
        mut self,
        name: &'static str,
        dtype: Dtype,
        shape: &[usize],
        data: &[T],
    ) -> Self {
        self.tensors.insert(name, (dtype, shape.into(), cast_slice(data).into()));
        self
    }

    fn option(mut self, name: &str, text: &str) -> Self {
        self.metadata.insert(name.into(), text.into());
        self
    }

    fn bytes(&self) -> Vec<u8> {
        let views = self.tensors.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        safetensors::serialize(views, Some(self.metadata.clone())).unwrap()
    }
}

fn load(bytes: &[u8]) -> Result<Case> {
    let stored = tempfile::NamedTempFile::new().unwrap();
    fs::write(&stored, bytes).unwrap();
    Case::load(&stored)
}

#[test]
fn each_spelling_gives_the_right_result() {
    let (min, inf) = (f64::MIN, f64::INFINITY);
    let top_left = || file().with("q_offset", Dtype::I64, &[], &[0_i64]);
    let spellings = [
        (file().option("format", "pt").option("softcap", "None"), [1.5; 4]),
        (file().with("bias", Dtype::F64, &[4], &[0.0, min, -inf, 0.0]), [1.5; 4]),
        (file().with("bias", Dtype::F64, &[4], &[min, min, -inf, -inf]), [0.5; 4]),
        (file().with("bias", Dtype::F16, &[], &[0x3c00_u16]), [1.5; 4]),
        (file().with("mask", Dtype::U8, &[1, 4], &[255_u8, 0, 1, 0]), [1.0; 4]),
        (file().with("mask", Dtype::I64, &[4], &[0, 0, 1_i64 << 40, 7]), [2.5; 4]),
        (file().with("mask", Dtype::BOOL, &[2, 1, 1], &[1_u8, 0]), [1.5, 0.0, 1.5, 0.0]),
        (file().with("mask", Dtype::I16, &[2, 1, 1, 1], &[0_i16, 256]), [0.0, 0.0, 1.5, 1.5]),
        (file().with("kv_len", Dtype::I32, &[2], &[1, 3]), [0.0, 0.0, 1.0, 1.0]),
        (file().with("kv_len", Dtype::F32, &[], &[2.0_f32]), [0.5; 4]),
        (
            file().with("sinks", Dtype::F64, &[1, 2, 1, 1], &[4_f64.ln(), -inf]),
            [0.75, 1.5, 0.75, 1.5],
        ),
        (file().with("alibi", Dtype::F64, &[2, 1, 1], &[0.0, 1e3]), [1.5, 3.0, 1.5, 3.0]),
        (file().option("window_left", "1.0").option("scale", " 1e-1 "), [2.5; 4]),
        (top_left().option("causal", "True"), [0.0; 4]),
        (top_left().option("causal", "FALSE").option("window_right", "2"), [1.0; 4]),
    ];
    for (index, (file, want)) in spellings.into_iter().enumerate() {
        let case = load(&file.with("out", Dtype::F64, &[2, 2, 1, 1], &want).bytes()).unwrap();
        let outputs = case.run(&emulated::correct()).unwrap();
        case.check_expected(&outputs).unwrap_or_else(|error| panic!("{index}: {error}"));
    }
}

#[test]
fn gradients_are_checked_and_saved() {
    // The sink takes half of each row, so each key has a weight of 1/8 and the output is 3/4.
    let right = trained()
        .with("bias", Dtype::F32, &[4], &[0.0_f32; 4])
        .with("sinks", Dtype::F64, &[2, 1, 1], &[4_f64.ln(); 2])
        .with("dq", Dtype::F32, &[2, 2, 1, 1], &[0.375_f32; 4])
        .with("dk", Dtype::F32, &[2, 1, 4, 1], &[0.0_f32; 8])
        .with("dv", Dtype::F64, &[2, 1, 4, 1], &[0.25; 8])
        .with("d_bias", Dtype::F64, &[4], &[-0.375, 0.125, 0.625, 1.125])
        .with("d_sinks", Dtype::F64, &[2, 1, 1], &[-0.75; 2]);
    let case = load(&right.bytes()).unwrap();
    let outputs = case.run(&emulated::correct()).unwrap();
    case.check_expected(&outputs).unwrap();
    let wrong = right.with("d_sinks", Dtype::F64, &[2], &[-0.75, -0.751]);
    let error = load(&wrong.bytes()).unwrap().check_expected(&outputs).unwrap_err();
    assert!(error.to_string().starts_with("`d_sinks`: 1 of 2"), "{error}");

    let stored = tempfile::NamedTempFile::new().unwrap();
    outputs.save(&stored).unwrap();
    let bytes = fs::read(&stored).unwrap();
    let saved = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(saved.len(), 7);
    assert_eq!(saved.tensor("d_sinks").unwrap().shape(), [2, 1, 1]);
}

#[test]
fn neither_a_huge_bias_nor_a_wrong_output_excuses_a_gradient() {
    let dv = |value: f32| trained().with("dv", Dtype::F32, &[2, 1, 4, 1], &[value; 8]);
    let passes = |file: File, backend| {
        let case = load(&file.bytes()).unwrap();
        case.check_expected(&case.run(&backend).unwrap()).is_ok()
    };
    let biased = |value| dv(value).with("bias", Dtype::F32, &[], &[f32::MIN]);
    assert!(passes(biased(0.5), emulated::correct()));
    assert!(!passes(biased(1.0), emulated::correct()));
    assert!(!passes(dv(0.5), emulated::with_fault(emulated::Fault::ReportsLog2)));
}

#[test]
fn active_heads_are_honoured_in_any_type() {
    let files = [
        file().with("active_heads", Dtype::BOOL, &[2], &[0_u8, 1]),
        file().with("active_heads", Dtype::F32, &[1, 2, 1, 1], &[0.0_f32, 1.0]),
    ];
    for file in files {
        let outputs = load(&file.bytes()).unwrap().run(&emulated::correct()).unwrap();
        assert_eq!(outputs.out().to_f32(), [0.0, 1.5, 0.0, 1.5]);
        assert_eq!(outputs.lse().unwrap().to_f32()[0], f32::NEG_INFINITY);
    }
}

#[test]
fn each_bad_file_is_refused_with_its_cause() {
    let scalar = |name| file().with(name, Dtype::F32, &[], &[1.0_f32]);
    let mut no_keys = file();
    no_keys.tensors.remove("k");
    let bad = [
        (no_keys, "no tensor `k`"),
        (scalar("attn_mask"), "unknown tensor `attn_mask`"),
        (scalar("d_out"), "`d_out` has shape []"),
        (scalar("dq"), "it has `dq`, but no `d_out`"),
        (trained().with("d_bias", Dtype::F32, &[], &[0.0_f32]), "but no `bias`"),
        (trained().with("dk", Dtype::F32, &[8], &[0.0_f32; 8]), "`dk` has shape [8]"),
        (scalar("active_heads"), "one value for each query head"),
        (file().with("active_heads", Dtype::I64, &[2], &[0_i64, 5]), "holds 5, not true"),
        (scalar("scale"), "belongs in the metadata"),
        (scalar("mask"), "additive mask as `bias`"),
        (scalar("q"), "is not [batch, head, position, feature]"),
        (scalar("sinks"), "one value for each query head"),
        (scalar("out"), "`out` has shape []"),
        (file().with("q", Dtype::F64, &[2, 2, 1, 1], &[0.0; 4]), "`q` is F64"),
        (file().with("q", Dtype::F16, &[2, 2, 1, 1], &[0_u16; 4]), "must be f16"),
        (file().with("bias", Dtype::BOOL, &[4], &[1_u8; 4]), "save booleans as `mask`"),
        (file().with("mask", Dtype::BOOL, &[2, 4], &[1_u8; 8]), "does not broadcast"),
        (file().with("mask", Dtype::BOOL, &[1; 5], &[1_u8]), "more than 4 axes"),
        (file().with("kv_len", Dtype::I64, &[2], &[1_i64, -1]), "below 0"),
        (file().with("kv_len", Dtype::I64, &[2], &[1_i64, 5]), "has length 5"),
        (file().with("kv_len", Dtype::I32, &[3], &[1; 3]), "one value for each sequence"),
        (file().with("q_offset", Dtype::F32, &[], &[f32::NAN]), "not a whole number"),
        (file().with("mask", Dtype::I64, &[4], &[0_i64, -10_000, 0, 0]), "additive mask as `bias`"),
        (scalar("from_the_future").option("version", "2"), "update it"),
        (file().option("is_causal", "true"), "unknown option `is_causal`"),
        (file().option("q_offset", "0"), "must be saved as a tensor"),
        (file().option("causal", "yes"), "not true or false"),
        (file().option("scale", "tensor(0.5)"), "not a number"),
        (file().option("scale", "nan"), "not finite"),
        (file().option("softcap", "0.0"), "leave the option out"),
        (file().option("window_left", "-1"), "leave the option out"),
        (file().option("window_left", "1.5"), "not a whole number"),
    ];
    let whole = file().bytes();
    let longer = [&whole[..], b"\n"].concat();
    let damaged: [(&[u8], _); 10] = [
        (&[], "it has 0 bytes"),
        (&whole[..20], "cut short inside its header"),
        (&whole[..whole.len() - 1], "cut short, at 79 of 80 bytes"),
        (&longer, "bytes follow its last tensor"),
        (&[0; 64], "does not start with the length of a header"),
        (b"PK\x03\x04\0\0\x08\x08", "torch.save and numpy.savez"),
        (b"\x93NUMPY\x01\0", "numpy.save"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF", "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "a web page"),
    ];
    let damaged = damaged.map(|(bytes, cause)| (bytes.to_vec(), cause));
    for (bytes, cause) in bad.map(|(file, cause)| (file.bytes(), cause)).into_iter().chain(damaged)
    {
        let error = load(&bytes).expect_err(cause);
        assert!(
            matches!(error, Error::InvalidFile { .. }) && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn wrong_expected_values_fail() {
    let wrong = [
        file().with("out", Dtype::F32, &[2, 2, 1, 1], &[1.5_f32, 1.5, 1.5, 1.5002]),
        file().with("out", Dtype::F32, &[2, 2, 1, 1], &[1.5, 1.5, f32::NAN, 1.5]),
        file().with("out", Dtype::F32, &[2, 2, 1, 1], &[f32::INFINITY; 4]),
        file().with("lse", Dtype::F32, &[2, 2, 1], &[2.0_f32; 4]),
    ];
    for file in wrong {
        let case = load(&file.bytes()).unwrap();
        let checked = case.check_expected(&case.run(&emulated::correct()).unwrap());
        assert!(matches!(checked, Err(Error::Mismatch { .. })), "{checked:?}");
    }
}

fn check(file: File) -> Result<()> {
    let case = load(&file.bytes()).unwrap();
    case.check_expected(&case.run(&emulated::correct()).unwrap()).map(drop)
}

#[test]
fn a_failure_names_the_conventions_that_may_have_caused_it() {
    let wrong = |value: f32| file().with("out", Dtype::F32, &[2, 2, 1, 1], &[value; 4]);
    let plain = check(wrong(9.0)).unwrap_err().to_string();
    assert!(plain.contains("ascontiguousarray"), "{plain}");
    let heads_last = ["q", "k", "v", "out"].into_iter().zip([0.0_f32, 0.0, 0.0, 9.0]);
    let heads_last = heads_last.fold(file(), |file, (name, value)| {
        file.with(name, Dtype::F32, &[1, 4, 2, 1], &[value; 8])
    });
    let two_rows = file().with("q", Dtype::F32, &[2, 1, 2, 1], &[0.0_f32; 4]).with(
        "out",
        Dtype::F32,
        &[2, 1, 2, 1],
        &[9.0_f32; 4],
    );
    let files = [
        (wrong(9.0).option("causal", "True"), "`is_causal`"),
        (wrong(9.0).with("mask", Dtype::BOOL, &[], &[1_u8]), "true keeps"),
        (two_rows.with("bias", Dtype::F32, &[2, 4], &[0.0_f32; 8]), "save padding as"),
        (wrong(f32::NAN), "sees no key"),
        (file().with("lse", Dtype::F32, &[2, 2, 1], &[2.0_f32; 4]), "natural logarithm"),
        (heads_last, "[B, L, H, D]"),
    ];
    for (file, note) in files {
        let text = check(file).unwrap_err().to_string();
        assert!(text.contains(note) && !plain.contains(note), "{text}");
    }
}

#[test]
fn an_lse_is_held_to_its_own_type() {
    let keys = vec![bf16::ZERO; 4096];
    let file = file()
        .with("q", Dtype::BF16, &[1; 4], &[bf16::ZERO])
        .with("k", Dtype::BF16, &[1, 1, 4096, 1], &keys)
        .with("v", Dtype::BF16, &[1, 1, 4096, 1], &keys);
    let single = |keys: f32| check(file.clone().with("lse", Dtype::F32, &[1; 3], &[keys.ln()]));
    let half = |keys: f32| {
        check(file.clone().with("lse", Dtype::BF16, &[1; 3], &[bf16::from_f32(keys.ln())]))
    };
    single(4096.0).and(half(4096.0)).unwrap();
    for wrong in [single(4094.0), half(3700.0)] {
        assert!(matches!(wrong, Err(Error::Mismatch { .. })), "{wrong:?}");
    }
}

#[test]
fn only_large_scores_excuse_their_rounding() {
    // Two scores about 0.3 apart, whose size alone differs from file to file.
    let off_by = |size: f32, error: f64| {
        let (q, k) = (1.1_f32, [size, size + 0.3]);
        let weight = 1.0 / (1.0 + (f64::from(q) * f64::from(k[1] - k[0])).exp());
        let file = file()
            .with("q", Dtype::F32, &[1; 4], &[q])
            .with("k", Dtype::F32, &[1, 1, 2, 1], &k)
            .with("v", Dtype::F32, &[1, 1, 2, 1], &[1.0_f32, -1.0]);
        check(file.with("out", Dtype::F64, &[1; 4], &[2.0 * weight - 1.0 + error]))
    };
    for size in [0.0, 15.0, 300.0, 1000.0, 3000.0, 7000.0] {
        off_by(size, 0.0).unwrap_or_else(|error| panic!("{size}: {error}"));
    }
    for (size, error) in [(0.0, 1e-5), (15.0, 1e-5), (300.0, 3e-3), (1e30, 0.01)] {
        assert!(matches!(off_by(size, error), Err(Error::Mismatch { .. })), "{size}");
    }
}

#[test]
fn empty_expected_values_check_nothing() {
    let empty = |file: File, name| file.with::<f32>(name, Dtype::F32, &[2, 2, 0, 1], &[]);
    assert!(matches!(check(empty(empty(file(), "q"), "out")), Err(Error::NothingExpected)));
}

#[test]
fn results_are_saved_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(case_files(&folder), Err(Error::InvalidFile { .. })));
    let outputs = load(&file().bytes()).unwrap().run(&emulated::correct()).unwrap();
    let path = folder.path().join("results.safetensors");
    fs::write(&path, "older").unwrap();
    outputs.save(&path).unwrap();

    let bytes = fs::read(&path).unwrap();
    let saved = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(saved.tensor("out").unwrap().data(), cast_slice::<f32, u8>(&[1.5; 4]));
    assert_eq!(saved.tensor("lse").unwrap().shape(), [2, 2, 1]);

    assert!(matches!(outputs.save(folder.path().join("absent/results")), Err(Error::Io { .. })));
    assert!(matches!(outputs.save(&folder), Err(Error::Io { .. })));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    fs::write(folder.path().join("README.md"), "").unwrap();
    assert_eq!(case_files(&folder).unwrap(), [path]);
}

#[cfg(unix)]
#[test]
fn a_replaced_file_keeps_its_mode() {
    use std::os::unix::fs::PermissionsExt;

    let outputs = load(&file().bytes()).unwrap().run(&emulated::correct()).unwrap();
    let stored = tempfile::NamedTempFile::new().unwrap();
    for mode in [0o600, 0o666] {
        fs::set_permissions(&stored, fs::Permissions::from_mode(mode)).unwrap();
        outputs.save(&stored).unwrap();
        assert_eq!(fs::metadata(&stored).unwrap().permissions().mode() & 0o777, mode);
    }
}
