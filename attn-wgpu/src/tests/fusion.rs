//! Fused jobs at the sizes and limits that random graphs do not reach.

use std::sync::Arc;

use attn_api::DType::{BF16, F16, F32};
use attn_api::backend::fusion::{Activation, FusedPlan};
use attn_conformance::FusedCase;

use super::{open, open_as, open_with, shared};
use crate::WgpuBackend;

fn check_all(backend: &WgpuBackend, cases: impl IntoIterator<Item = FusedCase>) {
    for case in cases {
        case.check(&shared(backend)).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn the_sample_passes() {
    let Some(backend) = open() else { return };
    check_all(&backend, FusedCase::sample());
}

/// As in a browser and on Metal.
#[test]
fn odd_rows_are_written_in_words_where_an_output_has_one_binding() {
    let Some(backend) = open_as(|device| device.may_alias = false) else { return };
    let halves = [FusedCase::chain(F16, [11, 101]), FusedCase::norm(F16, [40, 3], true, true)];
    let norms = [BF16, F32].map(|dtype| FusedCase::group_norm(dtype, [1, 5, 3, 49]));
    check_all(&backend, halves.into_iter().chain(norms));
}

#[test]
fn products_take_either_order_of_either_factor() {
    let Some(backend) = open() else { return };
    let product = |shape, order| FusedCase::product(F16, shape, order, 2, Some(Activation::Gelu));
    let cases = [product([2, 40, 72, 24], [false, true]), product([3, 33, 17, 5], [true, false])];
    check_all(&backend, cases);
}

#[test]
fn the_large_register_tile_and_the_thin_one_are_right() {
    let Some(backend) = open_as(|device| {
        (device.kind, device.matrices) = (wgpu::DeviceType::IntegratedGpu, Vec::new());
    }) else {
        return;
    };
    let product = |shape| FusedCase::product(BF16, shape, [true, false], 0, None);
    check_all(&backend, [product([2, 136, 140, 24]), product([2, 5, 36, 600])]);
}

/// The device has no features, and WebGPU's default limits but for two that are smaller still.
#[test]
fn jobs_may_outgrow_a_binding_and_a_grid() {
    let Some(mut backend) = open_with(|device| {
        *device = Default::default();
        device.required_limits.max_storage_buffer_binding_size = 16 << 10;
        device.required_limits.max_compute_workgroups_per_dimension = 8;
    }) else {
        return;
    };
    check_all(
        &backend,
        [FusedCase::softmax(F16, [300, 101]), FusedCase::softmax(F16, [2, 20_001])],
    );
    Arc::get_mut(&mut backend.context).expect("no plan is left").capabilities.may_alias = false;
    check_all(
        &backend,
        [
            FusedCase::rope(F32, [2, 40, 3, 32], false),
            FusedCase::gate(F32, [100, 96], true),
            FusedCase::softmax(F32, [300, 40]),
            FusedCase::softmax(F32, [2, 20_000]),
            FusedCase::softmax(F16, [300, 101]),
            FusedCase::softmax(F16, [2, 20_001]),
            FusedCase::group_norm(F16, [1, 2, 8, 1201]),
            FusedCase::pool(F32, [2, 300, 40]),
            FusedCase::pool(F16, [1, 3, 9000]),
            FusedCase::embedding(F32, [50, 64], 900),
            FusedCase::product(F32, [1, 40, 100, 300], [true, false], 1, None),
            FusedCase::product(F32, [20, 4, 4, 4], [true, false], 1, None),
        ],
    );
}

#[test]
fn a_table_that_each_point_may_read_anywhere_must_fit_a_binding() {
    let Some(backend) = open_as(|device| device.limits.max_storage_buffer_binding_size = 4096)
    else {
        return;
    };
    let job = FusedCase::medley(F32, [2, 8], 0).job().unwrap();
    let refusal = FusedPlan::new(&shared(&backend), &job).unwrap_err();
    assert!(matches!(refusal, attn_api::Error::LimitExceeded { .. }), "{refusal}");
}
