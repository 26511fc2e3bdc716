//! The `attn-kit` command, as a user runs it.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// A folder to run the command in.
struct Folder(TempDir);

struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Three positions with equal scores and the values 2, 4 and 9.
    fn write_case(&self, name: &str, option: (&str, &str), out: Option<[f32; 3]>) {
        self.write_case_with(name, option, out.map(|out| ("out", out)).as_slice());
    }

    fn write_case_with(&self, name: &str, option: (&str, &str), more: &[(&str, [f32; 3])]) {
        let tensors = [("q", [0.0; 3]), ("k", [0.0; 3]), ("v", [2.0, 4.0, 9.0])];
        let tensors = tensors.into_iter().chain(more.iter().copied());
        let bytes: Vec<_> = tensors.map(|(name, all)| (name, all.map(f32::to_le_bytes))).collect();
        let views = bytes.iter().map(|(name, bytes)| {
            (*name, TensorView::new(Dtype::F32, vec![1, 1, 3, 1], bytes.as_flattened()).unwrap())
        });
        let options = HashMap::from([(option.0.into(), option.1.into())]);
        fs::write(self.path(name), safetensors::serialize(views, Some(options)).unwrap()).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_attn-kit"));
        command.args(line.split_whitespace()).current_dir(&self.0);
        command
    }

    fn run(&self, line: &str) -> Outcome {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|s| String::from_utf8(s).unwrap());
        Outcome { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> String {
        let Outcome { code, stdout, stderr } = self.run(line);
        assert_eq!(code, Some(0), "{line}\n{stdout}{stderr}");
        stdout
    }

    /// The command fails with `code`, names `cause`, and changes no file.
    #[track_caller]
    fn refuses(&self, line: &str, code: i32, cause: &str) -> Outcome {
        let before = self.contents();
        let outcome = self.run(line);
        let said = format!("{}{}", outcome.stdout, outcome.stderr);
        assert_eq!(outcome.code, Some(code), "{line}\n{said}");
        assert!(said.contains(cause), "{line}\n{said}");
        assert_eq!(self.contents(), before, "{line}");
        outcome
    }

    fn contents(&self) -> HashMap<PathBuf, Option<Vec<u8>>> {
        let paths = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
    }

    #[track_caller]
    fn bench(&self, flags: &str) -> Value {
        let json = self.succeeds(&format!("bench --backend cpu --json {flags}"));
        serde_json::from_str(&json).unwrap()
    }
}

const CAUSAL: (&str, &str) = ("causal", "true");

#[track_caller]
fn assert_near(got: f64, want: f64) {
    assert!((got - want).abs() <= 1e-6 * want.abs(), "{got} is not {want}");
}

#[test]
fn devices_lists_every_backend() {
    let listing = Folder::new().succeeds("devices");
    for entry in attn_kit::registry::all() {
        assert!(listing.lines().any(|line| line.starts_with(entry.name())), "{listing}");
    }
    assert!(listing.contains("grouped heads"), "{listing}");
}

#[test]
fn run_writes_the_results() {
    let folder = Folder::new();
    folder.write_case("case", CAUSAL, None);
    fs::write(folder.path("results"), "older results").unwrap();
    folder.succeeds("run case -o results --backend cpu");

    let bytes = fs::read(folder.path("results")).unwrap();
    let results = SafeTensors::deserialize(&bytes).unwrap();
    for (name, want) in [("out", [2.0, 3.0, 5.0]), ("lse", [1.0, 2.0, 3.0].map(f64::ln))] {
        let tensor = results.tensor(name).unwrap();
        let (values, _) = tensor.data().as_chunks();
        assert_eq!(values.len(), want.len());
        for (&value, want) in values.iter().zip(want) {
            assert_near(f32::from_le_bytes(value).into(), want);
        }
    }
    assert_eq!(folder.contents().len(), 2);
}

#[test]
fn a_case_with_d_out_gives_gradients() {
    let folder = Folder::new();
    let (d_out, dv) = (("d_out", [6.0; 3]), [11.0, 5.0, 2.0]);
    folder.write_case_with("right", CAUSAL, &[d_out, ("dv", dv), ("dq", [0.0; 3])]);
    folder.write_case_with("wrong", CAUSAL, &[d_out, ("dv", [6.0; 3])]);
    folder.succeeds("check right --backend cpu");
    folder.refuses("check wrong --backend cpu", 1, "`dv`: 3 of 3 elements are wrong");

    folder.succeeds("run right -o results --backend cpu");
    let bytes = fs::read(folder.path("results")).unwrap();
    let results = SafeTensors::deserialize(&bytes).unwrap();
    let mut names = results.names();
    names.sort_unstable();
    assert_eq!(names, ["dk", "dq", "dv", "lse", "out"]);
    let saved = results.tensor("dv").unwrap();
    for (&value, want) in saved.data().as_chunks().0.iter().zip(dv) {
        assert_near(f32::from_le_bytes(value).into(), want.into());
    }
}

#[test]
fn bench_times_the_backward_pass() {
    let folder = Folder::new();
    let json = folder.bench("--shape 1,2,1,90,90,16 --backward --deterministic --dropout 0.1");
    assert!(json["backward"] == true && json["deterministic"] == true, "{json}");
    let operations = json["tflops"].as_f64().unwrap() * json["median_ms"].as_f64().unwrap() * 1e9;
    assert_near(operations, 2.5 * 4.0 * 2.0 * 90.0 * 90.0 * 16.0);
    folder.refuses("bench --deterministic", 2, "--backward");
    folder.refuses("bench --backend cpu --shape 1,1,1,9,9,8 --dropout 1", 1, "below 1");
}

#[test]
fn a_refused_run_changes_no_file() {
    let folder = Folder::new();
    folder.write_case("case", CAUSAL, None);
    folder.write_case("misspelt", ("casual", "true"), None);
    folder.write_case("uncapped", ("softcap", "0"), None);
    let whole = fs::read(folder.path("case")).unwrap();
    fs::write(folder.path("cut"), &whole[..whole.len() - 1]).unwrap();
    fs::write(folder.path("results"), "older results").unwrap();
    fs::create_dir(folder.path("folder")).unwrap();

    folder.refuses("run absent -o results", 1, "absent");
    folder.refuses("run cut -o results", 1, "safetensors");
    folder.refuses("run misspelt -o new", 1, "casual");
    folder.refuses("run uncapped -o results", 1, "softcap");
    folder.refuses("run case -o results --backend tpu", 1, "cpu");
    folder.refuses("run case -o ./case", 1, "the case itself");
    folder.refuses("run case -o folder --backend cpu", 1, "folder");
    folder.refuses("run case -o absent/results --backend cpu", 1, "absent");
    folder.refuses("run case", 2, "OUT");
}

#[test]
fn check_fails_unless_every_case_is_right() {
    let folder = Folder::new();
    folder.refuses("check --backend cpu .", 1, "safetensors");
    folder.write_case("right.safetensors", CAUSAL, Some([2.0, 3.0, 5.0]));
    assert!(folder.succeeds("check --backend cpu .").contains("cpu: 1 passed, 0 failed"));

    folder.write_case("bare", CAUSAL, None);
    folder.refuses("check --backend cpu bare", 1, "no expected values");
    folder.refuses("check --backend cpu absent", 1, "absent");

    folder.write_case("off.safetensors", CAUSAL, Some([2.0, 3.0, 5.1]));
    fs::write(folder.path("damaged.safetensors"), "").unwrap();
    let report = folder.refuses("check --backend cpu .", 1, "cpu: 1 passed, 2 failed").stdout;
    assert!(report.contains("off.safetensors") && report.contains("damaged.safetensors"));
}

#[test]
fn check_runs_random_problems() {
    let folder = Folder::new();
    let report = folder.succeeds("check --backend cpu --random 70 --seed 1234 --threads 3");
    assert!(report.contains("70 passed, 0 failed"), "{report}");
    folder.refuses("check --random 0", 2, "--random");
    folder.refuses("check --seed 1", 2, "--random");
    folder.refuses("check --random 1 case", 2, "--random");
    folder.refuses(&format!("check --backend cpu --random 2 --seed {}", u64::MAX), 1, "seeds end");
}

#[test]
fn check_goes_on_past_a_path_with_no_case() {
    let folder = Folder::new();
    folder.write_case("right", CAUSAL, Some([2.0, 3.0, 5.0]));
    let report = folder.refuses("check absent . right", 1, "cpu: 1 passed, 2 failed").stdout;
    assert!(report.contains("FAILED: absent"), "{report}");
}

#[test]
fn check_fails_without_a_required_backend() {
    let folder = Folder::new();
    folder.write_case("right", CAUSAL, Some([2.0, 3.0, 5.0]));
    let requiring = |names, line| folder.command(line).env("ATTN_REQUIRE", names).output().unwrap();
    assert!(requiring("cpu", "check right").status.success());
    for line in ["check", "check right", "check --backend cpu right"] {
        let output = requiring("cpu,tpu", line);
        assert_eq!(output.status.code(), Some(1), "{line}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("ATTN_REQUIRE names `tpu`"));
    }
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_backend_left_out_of_the_build_names_its_feature() {
    let folder = Folder::new();
    folder.write_case("case", CAUSAL, None);
    for line in ["bench", "bench --json", "check", "check case", "run case -o results"] {
        folder.refuses(&format!("{line} --backend cuda"), 1, "cargo feature `cuda`");
    }
}

#[cfg(unix)]
#[test]
fn a_case_may_come_through_a_pipe() {
    use std::io::Write;

    let folder = Folder::new();
    folder.write_case("case", CAUSAL, Some([2.0, 3.0, 5.0]));
    for line in ["run /dev/stdin -o results", "check /dev/stdin"] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&fs::read(folder.path("case")).unwrap()).unwrap();
        drop(writer);
        let output = folder.command(line).stdin(reader).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    assert!(folder.path("results").is_file());
}

#[test]
fn a_reader_that_leaves_stops_it_quietly() {
    for line in ["devices", "check absent", "bench --backend cpu --json --shape 1,1,1,4,4,8"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = Folder::new().command(line).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &[][..]), "{line}");
    }
}

#[test]
fn bench_counts_only_what_is_kept() {
    let json = Folder::new().bench("--shape 2,4,2,3,100,16 --dtype f16 --window 9,1 --softcap 30");
    let number = |key: &str| json[key].as_f64().unwrap();
    // The rows sit at 97, 98 and 99, and so see 11, 11 and 10 of the keys from 88 on.
    let (scores, keys) = (2.0 * 4.0 * 32.0, 2.0 * 2.0 * 12.0);
    assert_near(number("kept_fraction"), 32.0 / 300.0);
    assert_near(number("tflops") * number("median_ms") * 1e9, 4.0 * scores * 16.0);
    assert_near(number("kv_gb_per_s") * number("median_ms") * 1e6, keys * 2.0 * 16.0 * 2.0);
    assert!(number("max_error") > 0.0 && number("tolerance_used") <= 1.0);
    assert_eq!((json["dtype"].as_str(), json["softcap"].as_f64()), (Some("f16"), Some(30.0)));
}

#[test]
fn bench_counts_a_quantised_cache_and_only_the_active_heads() {
    let json =
        Folder::new().bench("--shape 2,8,4,1,100,16 --page-size 7 --kv-dtype i8 --active-heads 3");
    let number = |key: &str| json[key].as_f64().unwrap();
    assert_near(number("kept_fraction"), 3.0 / 8.0);
    assert_near(number("tflops") * number("median_ms") * 1e9, 4.0 * 2.0 * 3.0 * 100.0 * 16.0);
    // Two of the four key and value heads are read, with two f32 scales for each token.
    assert_near(
        number("kv_gb_per_s") * number("median_ms") * 1e6,
        2.0 * 2.0 * 100.0 * (32.0 + 8.0),
    );
    assert!(
        json["page_size"] == 7 && json["kv_dtype"] == "i8" && json["active_heads"] == 3,
        "{json}"
    );
}

#[test]
fn bench_runs_every_mask() {
    let folder = Folder::new();
    let refusal = folder.refuses("bench --mask none-such", 2, "possible values").stderr;
    let names = refusal.split_once("possible values: ").unwrap().1.split_once(']').unwrap().0;
    assert!(names.contains("documents"));
    std::thread::scope(|scope| {
        for name in names.split(", ") {
            let folder = &folder;
            scope.spawn(move || {
                let json = folder.bench(&format!("--shape 1,2,1,1300,1300,8 --mask {name}"));
                let kept = json["kept_fraction"].as_f64().unwrap();
                assert!(kept > 0.0 && kept < 1.0, "{json}");
                assert_eq!(json["mask"], name);
            });
        }
    });
}

#[test]
fn plain_bench_prints_speed_and_error() {
    let table = Folder::new().succeeds("bench --backend cpu");
    assert!(table.contains("max error"), "{table}");
    assert_eq!(table.matches("FLOP/s").count(), 4, "{table}");
}

#[test]
fn bench_refuses_bad_values_and_prints_no_result() {
    let folder = Folder::new();
    let refused = [
        ("--shape 1,2,3", 2, "6 numbers"),
        ("--shape 1,1,1,0,4,8", 2, "at least 1"),
        ("--shape 1,1,1,x,4,8", 2, "`x`"),
        ("--shape 1,3,2,4,4,8", 1, "heads"),
        ("--shape 1,1,1,4,4,4097", 1, "4097"),
        ("--shape 1,1,1,4,999999999999,8", 1, "limit"),
        ("--shape 16777216,1048576,1,1024,1,64", 1, "limit"),
        ("--shape 1,1,1,4194304,4194304,576 --mask from-fn", 1, "limit"),
        ("--shape 1,1048576,1048576,1,268435456,512", 1, "out of memory"),
        ("--dtype f64", 2, "bf16"),
        ("--window 4", 2, "2 numbers"),
        ("--window -1,0", 1, "leave the option out"),
        ("--softcap 0", 1, "leave the option out"),
        ("--softcap -2", 1, "softcap"),
        ("--softcap nan", 1, "softcap"),
        ("--page-size 0", 2, "--page-size"),
        ("--page-size 999999999", 1, "limit"),
        ("--page-size 16 --backward", 2, "--backward"),
        ("--kv-dtype i4", 2, "f8e4m3"),
        ("--active-heads 9", 1, "8 query heads"),
        ("--fast", 2, "--fast"),
    ];
    for (flags, code, cause) in refused {
        let outcome = folder.refuses(&format!("bench --backend cpu --json {flags}"), code, cause);
        assert_eq!(outcome.stdout, "", "{flags}");
    }
    folder.refuses("bench --backend tpu", 1, "tpu");
}
