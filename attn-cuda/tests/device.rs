//! What only a GPU can show. Each test says that it was skipped where there is none, unless
//! `ATTN_REQUIRE` names `cuda`.

use std::io::Write;
use std::sync::Arc;

use attn_api::backend::fusion::Activation;
use attn_api::{
    Append, AppendTensors, Attention, AttentionBackend, Capacity, DType, Error, Hints, PageTables,
    Pairing, Pool, Rope, Tensor, Tensors, View,
};
use attn_conformance::{Case, FusedCase, HostTensor, Suite};
use attn_cuda::CudaBackend;
use attn_sparse::masks;

fn open() -> Option<Arc<dyn AttentionBackend>> {
    open_cuda().map(|backend| backend as _)
}

fn open_cuda() -> Option<Arc<CudaBackend>> {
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

/// The part of the suite that is quick enough for compute-sanitizer. `ATTN_CUDA_FAMILY` picks one family.
#[test]
fn the_small_suite_passes() {
    let Some(backend) = open() else { return };
    let family = std::env::var("ATTN_CUDA_FAMILY");
    let report = family.iter().fold(Suite::new().small(), Suite::family).run(&backend);
    println!("{report}");
    assert!(report.is_success() && report.passed() > 0);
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

/// Few parts and many are merged by different code, and a ragged batch has both in one launch.
#[test]
fn any_number_of_parts_is_merged() {
    let Some(backend) = open() else { return };
    for (dtype, rows, size) in [(DType::BF16, 150, 128), (DType::F16, 3, 64), (DType::F32, 5, 35)] {
        let level = Case::random([2, 4, 2, rows, 9000, size], dtype, 1).unwrap();
        for case in [level.clone(), level.kv_lens(&[9000, 700])] {
            let mut resident = case.upload(&backend).unwrap();
            for parts in [2, 5, 32, 33, 50] {
                let mut plan = resident.plan(&Hints::new().with_splits(parts)).unwrap();
                assert_eq!(plan.choice().splits(), parts);
                resident.run(&mut plan).unwrap();
                let judged = case.judge_sample(&resident.outputs().unwrap(), 64);
                judged.unwrap_or_else(|error| panic!("{}: {error}", plan.choice()));
            }
        }
    }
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
            Tensor::from_f32(&backend, dtype, &vec![value; rows * 128], &[1, 1, rows, 128]).unwrap()
        };
        let (q, kv) = (filled(0.0, 256), filled(1.125, KEYS));
        let mut out = Tensor::zeros(&backend, out_type, &[1, 1, 256, 128]).unwrap();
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
    let scales = |values: [f32; 2]| HostTensor::from_f32(DType::F32, &values, &[2]).unwrap();
    let case = case.input_scales([scales([0.0, 0.5]), scales([1.0; 2]), scales([1.0; 2])]);
    let mut resident = case.upload(&backend).unwrap();
    for family in
        backend.families().into_iter().filter(|&family| !["tf32", "decode"].contains(&family))
    {
        let mut plan = resident.plan(&Hints::new().with_family(family)).unwrap();
        resident.run(&mut plan).unwrap();
        case.judge(&resident.outputs().unwrap())
            .unwrap_or_else(|error| panic!("{family}: {error}"));
    }
}

/// Bytes of bf16 values that differ with the seed, between -2 and 2.
fn noise(len: usize, seed: usize) -> Vec<u8> {
    let value = |n: usize| 2.0 * ((n * n + 7919 * seed * (n + 1)) as f64).sin() as f32;
    (0..len).flat_map(|n| ((value(n).to_bits() >> 16) as u16).to_le_bytes()).collect()
}

/// The tensors of one layer's step: an append, and then attention.
struct Layer {
    /// The new tokens' Q, K and V.
    inputs: [Tensor; 3],
    pools: [Tensor; 2],
    rotated: Tensor,
    out: Tensor,
}

impl Layer {
    const PAGES: usize = 400;
    const PAGE_SIZE: usize = 16;

    fn new(cuda: &Arc<CudaBackend>, tokens: usize) -> Self {
        let random = |shape: [usize; 4], seed| {
            let mut tensor = Tensor::zeros(&(cuda.clone() as _), DType::BF16, &shape).unwrap();
            cuda.write(tensor.view_mut(), &noise(shape.iter().product(), seed)).unwrap();
            tensor
        };
        let rows = |heads| random([1, heads, tokens, 64], 0);
        let pools = [1, 2].map(|seed| random([Self::PAGES, 2, Self::PAGE_SIZE, 64], seed));
        Self { inputs: [8, 2, 2].map(rows), pools, rotated: rows(8), out: rows(8) }
    }

    fn append(&mut self) -> AppendTensors<'_> {
        let ([q, k, v], [keys, values]) = (&self.inputs, &mut self.pools);
        AppendTensors::new(k.view(), Pool::new(keys.view_mut()))
            .values(v.view(), Pool::new(values.view_mut()))
            .queries(q.view(), self.rotated.view_mut())
    }

    fn attend(&mut self) -> Tensors<'_> {
        let [k, v] = self.pools.each_ref().map(Tensor::view);
        Tensors::new(self.rotated.view(), k, v, self.out.view_mut())
    }

    /// Sequences with these numbers of new tokens and of keys, on pages that differ with the seed.
    fn step(sequences: &[(usize, usize)], seed: usize) -> (Append, Attention<View<'static>>) {
        let mut pages = (0..).map(|n| ((37 * n + 11 * seed) % Self::PAGES) as u32);
        let (mut tables, mut lens, mut bounds) = (vec![], vec![], vec![0]);
        let (mut slots, mut positions) = (vec![], vec![]);
        for &(new, len) in sequences {
            let table = Vec::from_iter(pages.by_ref().take(len.div_ceil(Self::PAGE_SIZE)));
            let slot = |n| {
                table[n / Self::PAGE_SIZE] * Self::PAGE_SIZE as u32 + (n % Self::PAGE_SIZE) as u32
            };
            slots.extend((len - new..len).map(slot));
            positions.extend(len - new..len);
            bounds.push(slots.len());
            tables.push(table);
            lens.push(len);
        }
        let tables = PageTables::new(Self::PAGE_SIZE, tables, &lens).unwrap();
        let append = Append::new(&slots).rope(&Rope::new(Pairing::Halves, 64, 1e4), &positions);
        (append, Attention::new().causal().ragged_queries(&bounds).paged(&tables))
    }
}

#[test]
fn a_graph_follows_its_plans_as_lengths_and_pages_change() {
    let Some(cuda) = open_cuda() else { return };
    let backend: Arc<dyn AttentionBackend> = cuda.clone();
    let decode: [&[_]; 4] = [
        &[(1, 1), (1, 16), (1, 40)],
        &[(1, 2), (1, 17), (1, 3000)],
        &[(1, 2000), (1, 1999), (1, 2001)],
        &[(1, 5), (1, 1), (1, 700)],
    ];
    let mixed: [&[_]; 4] = [
        &[(1, 9), (99, 99)],
        &[(100, 3000)],
        &[(1, 2500), (9, 1500), (88, 300), (2, 2000)],
        &[(50, 50), (50, 51)],
    ];
    let runs = [(decode, 3, 1, false), (mixed, 100, 100, false), (mixed, 100, 100, true)];
    for (steps, tokens, queries, is_masked) in runs {
        let step = |n: usize| {
            let (append, attention) = Layer::step(steps[n], n);
            let stripes = masks::from_expr(|at| (at.kv() / 200 % 3).ne(1));
            (append, if is_masked { attention.mask(stripes) } else { attention })
        };
        let [mut replayed, mut eager] = [(); 2].map(|()| Layer::new(&cuda, tokens));
        let (append, attention) = step(0);
        let hints = Hints::new().with_capacity(Capacity::new(4, queries, 3000));
        let mut append_plan = append.plan(&backend, replayed.append()).unwrap();
        let mut plan = attention.plan_with(&backend, replayed.attend(), &hints).unwrap();
        let before = replayed.out.to_f32().wait().unwrap();
        let captured = cuda.capture(|| {
            append_plan.run(replayed.append())?;
            plan.run(&attention, replayed.attend())
        });
        let mut graph = captured.unwrap();
        assert_eq!(replayed.out.to_f32().wait().unwrap(), before, "a capture runs nothing");

        for (n, sequences) in steps.iter().enumerate() {
            for layer in [&mut replayed, &mut eager] {
                for (seed, input) in layer.inputs.iter_mut().enumerate() {
                    let bytes = noise(input.layout().len(), 3 + 3 * n + seed);
                    cuda.write(input.view_mut(), &bytes).unwrap();
                }
            }
            let (append, attention) = step(n);
            append_plan.update(&append).unwrap();
            plan.update(&attention, replayed.attend()).unwrap();
            graph.replay().unwrap();
            append.run(&backend, eager.append()).unwrap();
            attention.run(&backend, eager.attend()).unwrap();

            let [got, want] = [&replayed, &eager].map(|layer| layer.out.to_f32().wait().unwrap());
            for (got, want) in got.into_iter().zip(want) {
                // The two may split the keys at other places, and so round their weights apart.
                assert!((got - want).abs() <= 0.02, "{sequences:?}: {got} for {want}");
            }
        }
        drop(plan);
        assert!(graph.replay().unwrap_err().to_string().contains("has been dropped"));
    }
}

#[test]
fn a_capture_that_fails_leaves_the_backend_working() {
    let Some(cuda) = open_cuda() else { return };
    let backend: Arc<dyn AttentionBackend> = cuda.clone();
    let (mut layer, (_, attention)) = (Layer::new(&cuda, 1), Layer::step(&[(1, 20)], 0));
    let before = layer.out.to_f32().wait().unwrap();
    let nested = cuda.capture(|| cuda.capture(|| Ok(())).map(drop));
    assert!(nested.unwrap_err().to_string().contains("inside a capture"));
    let unplanned = cuda.capture(|| attention.run(&backend, layer.attend()));
    assert!(unplanned.unwrap_err().to_string().contains("has been dropped"));
    let short = cuda.write(layer.out.view_mut(), &[0; 2]);
    assert!(matches!(short, Err(Error::InvalidTensor { .. })), "{short:?}");

    attention.run(&backend, layer.attend()).unwrap();
    assert_ne!(layer.out.to_f32().wait().unwrap(), before);
}

#[test]
fn memory_of_the_host_or_of_another_stream_is_refused() {
    let (Some(backend), Some(other)) = (open(), open()) else { return };
    let shape = [1, 1, 1, 8];
    let zeros =
        |backend: &Arc<dyn AttentionBackend>| Tensor::zeros(backend, DType::F32, &shape).unwrap();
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
    assert_eq!(
        backend.allocate(1 << 40).err(),
        Some(Error::OutOfMemory { bytes: 1 << 40, is_on_device: true })
    );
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
    let keep = HostTensor::from_f32(DType::Bool, &keep, &[KEYS]).unwrap();
    let case = Case::random([1, 1, 1, 3, KEYS, 8], DType::F16, 3).unwrap().mask_tensor(keep);
    let case = case.random_d_out(4).unwrap();
    case.judge(&case.run(&backend).unwrap()).unwrap();
}

#[test]
fn fused_jobs_are_right() {
    let Some(backend) = open() else { return };
    let mut cases = FusedCase::sample();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        cases.push(FusedCase::product(dtype, [2, 136, 200, 72], [true, false], 2, None));
        // At such sizes the library rounds before it adds a bias, as an unfused graph does.
        let addends = if dtype == DType::F32 { 2 } else { 0 };
        cases.push(FusedCase::product(dtype, [3, 33, 17, 5], [false, true], addends, None));
        // Whichever activations the library is trusted with must mean what the program says.
        for activation in [Activation::Relu, Activation::GeluTanh] {
            let case = FusedCase::product(dtype, [1, 64, 96, 48], [true; 2], 1, Some(activation));
            if backend.fusion().unwrap().fuses_epilogue(&case.job().unwrap()) {
                cases.push(case.with_nans());
            }
        }
    }
    for case in cases {
        case.check(&backend).unwrap_or_else(|error| panic!("{error}"));
    }
}
