//! What only a GPU can show. Each test says that it was skipped where there is none, unless
//! `ATTN_REQUIRE` names `cuda`.

use std::io::Write;
use std::sync::Arc;

use attn_api::{Attention, AttentionBackend, DType, Error, Hints, Tensor, Tensors, View};
use attn_conformance::{Case, HostTensor, Suite};
use attn_cuda::CudaBackend;

fn open() -> Option<Arc<dyn AttentionBackend>> {
    match CudaBackend::new(0) {
        Ok(backend) => Some(Arc::new(backend)),
        Err(error) => {
            let required = std::env::var("ATTN_REQUIRE").unwrap_or_default();
            assert!(
                matches!(error, Error::Unavailable { .. }) && !required.contains("cuda"),
                "{error}"
            );
            // Written directly, since the harness hides what a passing test prints.
            writeln!(std::io::stderr().lock(), "SKIPPED: {error}").unwrap();
            None
        }
    }
}

/// The part of the suite that is quick enough for compute-sanitizer.
#[test]
fn the_small_suite_passes() {
    let Some(backend) = open() else { return };
    let report = Suite::new().small().run(&backend);
    println!("{report}");
    assert!(report.is_success());
}

#[test]
fn every_tile_that_a_hint_can_reach_is_right() {
    let Some(backend) = open() else { return };
    let case = Case::random([2, 4, 2, 700, 1500, 128], DType::BF16, 1).unwrap().window(900, 20);
    let mut resident = case.upload(&backend).unwrap();
    let mut ran = 0;
    for tile in [(192, 128), (192, 80), (128, 160), (128, 96), (128, 16), (64, 128), (32, 64)] {
        let mut plan = match resident.plan(&Hints::new().with_tile(tile.0, tile.1)) {
            Err(Error::UnusableHint { .. }) => continue,
            plan => plan.unwrap(),
        };
        resident.run(&mut plan).unwrap();
        let judged = case.judge_sample(&resident.outputs().unwrap(), 256);
        judged.unwrap_or_else(|error| panic!("{}: {error}", plan.choice()));
        ran += 1;
    }
    assert!(ran > 0 || backend.families() == ["plain"]);
}

/// Long rows take tiles of their own, and are where truncated sums would show.
#[test]
fn long_rows_keep_their_last_keys() {
    let Some(backend) = open() else { return };
    const KEYS: usize = 1 << 16;
    for (dtype, out_type) in
        [(DType::F8E4M3, DType::F16), (DType::F16, DType::F16), (DType::F32, DType::F32)]
    {
        let filled = |value: f32, rows: usize| {
            Tensor::from_f32(&*backend, dtype, &vec![value; rows * 128], &[1, 1, rows, 128])
                .unwrap()
        };
        let (q, kv) = (filled(0.0, 256), filled(1.125, KEYS));
        let mut out = Tensor::zeros(&*backend, out_type, &[1, 1, 256, 128]).unwrap();
        let attention = Attention::new();
        let tensors = Tensors::new(q.view(), kv.view(), kv.view(), out.view_mut());
        let mut plan =
            attention.plan_with(&backend, tensors, &Hints::new().with_splits(1)).unwrap();
        plan.run(&attention, Tensors::new(q.view(), kv.view(), kv.view(), out.view_mut())).unwrap();
        let allowed = if dtype == DType::F32 { 1e-6 } else { 4e-3 };
        for value in out.to_f32().wait().unwrap() {
            assert!((value - 1.125).abs() <= allowed, "{dtype}: {value}");
        }
    }
}

#[test]
fn an_fp8_scale_of_zero_weighs_keys_alike() {
    let Some(backend) = open() else { return };
    let case = Case::random([1, 2, 2, 200, 300, 64], DType::F8E4M3, 2).unwrap().causal();
    let scales = |values: [f32; 2]| HostTensor::from_f32(DType::F32, &[2], &values).unwrap();
    let case = case.input_scales([scales([0.0, 0.5]), scales([1.0; 2]), scales([1.0; 2])]);
    let mut resident = case.upload(&backend).unwrap();
    for family in backend.families().into_iter().filter(|&family| family != "tf32") {
        let mut plan = resident.plan(&Hints::new().with_family(family)).unwrap();
        resident.run(&mut plan).unwrap();
        case.judge(&resident.outputs().unwrap())
            .unwrap_or_else(|error| panic!("{family}: {error}"));
    }
}

#[test]
fn memory_of_the_host_or_of_another_stream_is_refused() {
    let (Some(backend), Some(other)) = (open(), open()) else { return };
    let shape = [1, 1, 1, 8];
    let zeros = |backend: &Arc<dyn AttentionBackend>| {
        Tensor::zeros(&**backend, DType::F32, &shape).unwrap()
    };
    let (ours, theirs, mut out) = (zeros(&backend), zeros(&other), zeros(&backend));
    for k in [theirs.view(), View::from_slice(&[0.0_f32; 8], &shape).unwrap()] {
        let result = Attention::new()
            .run(&backend, Tensors::new(ours.view(), k, ours.view(), out.view_mut()));
        assert!(matches!(result, Err(Error::WrongDevice { tensor: "k", .. })), "{result:?}");
    }
}

#[test]
fn exhausted_memory_is_an_error_that_the_backend_survives() {
    let Some(backend) = open() else { return };
    assert_eq!(backend.allocate(1 << 40).err(), Some(Error::OutOfMemory { bytes: 1 << 40 }));
    assert_eq!(backend.upload(&[7; 3]).unwrap().read().wait(), Ok(vec![7; 3]));
}

#[test]
fn a_missing_device_is_named() {
    let error = CudaBackend::new(usize::MAX).unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
}

#[test]
fn gradients_are_right_past_the_runs_that_a_refined_list_holds() {
    let Some(backend) = open() else { return };
    const KEYS: usize = 600 * 256;
    let keep = Vec::from_iter((0..KEYS).map(|key| f32::from(key % 256 == 5)));
    let keep = HostTensor::from_f32(DType::Bool, &[KEYS], &keep).unwrap();
    let case = Case::random([1, 1, 1, 3, KEYS, 8], DType::F16, 3).unwrap().mask_tensor(keep);
    let case = case.random_d_out(4).unwrap();
    case.judge(&case.run(&backend).unwrap()).unwrap();
}
