//! Correct kernels, with the worst roundings that hardware is known for, stay within tolerance and
//! use a fair part of it. Run with `--nocapture` for the shares.

use attn_api::DType::{self, BF16, F8E4M3, F16, F32};
use attn_api::Feature;
use attn_conformance::{Case, Suite};

use crate::emulated::{Arithmetic, Emulated};

/// The checks in which rounding matters most.
const CHECKS: [&str; 14] = [
    "sums/",
    "moving_maximum/",
    "large_scores/",
    "extreme_bias/",
    "padding/",
    "sink/",
    "input_scales/",
    "probe/needle/decode",
    "probe/count_keys/long_window",
    "combined/everything/decode",
    "head_size/256_256/decode",
    "head_size/512_512/decode",
    "expression/functions",
    "_cache/paged/decode",
];

fn tensor_cores() -> Emulated {
    let families = vec![Arithmetic::TensorCores, Arithmetic::LazyTensorCores];
    Emulated { families, ..Emulated::new(Arithmetic::TensorCores) }
}

const GRADIENT_CHECKS: [&str; 10] = [
    "backward/sums/",
    "backward/extreme_bias/",
    "backward/probe/window_63",
    "backward/probe/many",
    "backward/group_size/decode",
    "backward/head_size/1_1",
    "backward/expression/",
    "backward/table/",
    "backward/sink/",
    "dropout/backward/with_options",
];

fn calibrate(dtype: DType, least_share: f64) {
    let mut backend = tensor_cores();
    backend.features.retain(|&feature| feature != Feature::Backward);
    measure(backend, &CHECKS, dtype, least_share);
}

fn measure(backend: Emulated, checks: &[&str], dtype: DType, least_share: f64) {
    let names = checks.iter().copied().fold(Suite::new(), Suite::filter).names();
    let names = names.into_iter().filter(|name| name.ends_with(&format!("/{dtype}")));
    let report = names.fold(Suite::new(), Suite::filter).run(&backend.shared());
    println!("{report}");
    assert!(report.is_success());
    assert!(report.tolerance_used() > least_share, "the tolerance has grown slack");
}

#[test]
fn f32_as_three_tf32_products() {
    calibrate(F32, 0.15);
}

#[test]
fn f16_with_subnormal_weights() {
    calibrate(F16, 0.7);
}

#[test]
fn bf16_with_rounded_weights() {
    calibrate(BF16, 0.7);
}

#[test]
fn fp8_with_13_bit_sums() {
    calibrate(F8E4M3, 0.7);
}

#[test]
fn gradients_with_rounded_weights_and_score_gradients() {
    for (dtype, least_share) in [(F32, 0.15), (F16, 0.7), (BF16, 0.7)] {
        measure(Emulated::new(Arithmetic::TensorCores), &GRADIENT_CHECKS, dtype, least_share);
    }
}

#[test]
fn samples_of_long_rows_pass() {
    for dtype in [F32, F16, BF16, F8E4M3] {
        let case = Case::random([1, 1, 1, 4, 16_384, 128], dtype, 1).unwrap();
        let outputs = case.run(&tensor_cores().shared()).unwrap();
        println!("{dtype}: {:?}", case.judge_sample(&outputs, 4).unwrap());
    }
}

#[test]
#[ignore = "takes minutes"]
fn tensor_cores_pass_the_whole_suite() {
    attn_conformance::assert_conforms(&tensor_cores().shared());
}
