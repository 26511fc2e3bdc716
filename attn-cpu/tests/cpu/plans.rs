use std::sync::Arc;

use attn_api::backend::{Prepared, Problem};
use attn_api::{
    Attention, AttentionBackend, DType, Error, Features, Hints, Layout, Memory, Readback, Result,
    Tensors, View, ViewMut, registry,
};
use attn_conformance::Case;

use crate::{cpu, families};

fn placeholders(rows: usize, keys: usize, size: usize) -> Tensors<'static> {
    let [q, kv] = [rows, keys].map(|len| Layout::new(DType::F32, &[1, 1, len, size]).unwrap());
    let kv = View::placeholder(kv);
    Tensors::new(View::placeholder(q), kv, kv, ViewMut::placeholder(q).unwrap())
}

#[test]
fn it_is_registered_and_picks_its_first_family() {
    let backend = registry::named("cpu").unwrap();
    let plan = Attention::new().plan(&backend, placeholders(4, 4, 8)).unwrap();
    assert_eq!(plan.choice().family(), backend.families()[0]);
    assert!(backend.families().ends_with(&["portable", "portable16"]));
}

#[test]
fn a_direct_call_cannot_plan_past_the_largest_head() {
    let problem = Problem::new(&Attention::new(), placeholders(4, 4, 577)).unwrap();
    let error = cpu().plan(&problem, &Hints::new()).err().unwrap();
    assert!(matches!(&error, Error::Unsupported { what, .. } if what.contains("577")), "{error}");
}

#[test]
fn a_direct_call_cannot_plan_with_invalid_hints() {
    let problem = Problem::new(&Attention::new(), placeholders(4, 4, 8)).unwrap();
    for hints in [Hints::new().with_tile(4, 0), Hints::new().with_splits(0)] {
        assert!(matches!(cpu().plan(&problem, &hints), Err(Error::InvalidOption { .. })));
    }
}

/// A backend that wraps this one, and claims to reach any memory.
struct Overreaching;

impl AttentionBackend for Overreaching {
    fn name(&self) -> &str {
        "overreaching"
    }

    fn device(&self) -> String {
        cpu().device()
    }

    fn features(&self) -> Features {
        cpu().features()
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared> {
        cpu().plan(problem, hints)
    }

    fn reaches(&self, _: &View<'_>) -> bool {
        true
    }
}

struct Elsewhere;

impl Memory for Elsewhere {
    fn byte_len(&self) -> usize {
        64
    }

    fn alignment(&self) -> usize {
        64
    }

    fn read(&self) -> Readback<Vec<u8>> {
        Readback::ready(Ok(vec![0; 64]))
    }
}

#[test]
fn device_memory_that_a_wrapper_lets_through_is_refused() {
    let (shape, mut out) = ([1, 1, 2, 2], [7.0_f32; 4]);
    let here = View::from_slice(&[0.0_f32; 4], &shape).unwrap();
    let there = View::new(&Elsewhere, here.layout()).unwrap();
    let tensors = Tensors::new(here, here, there, ViewMut::from_slice(&mut out, &shape).unwrap());
    let wrapper: Arc<dyn AttentionBackend> = Arc::new(Overreaching);
    let error = Attention::new().run(&wrapper, tensors).unwrap_err();
    assert!(matches!(error, Error::WrongDevice { tensor: "v", .. }), "{error}");
    assert_eq!(out, [7.0; 4]);
}

#[test]
fn hints_are_followed_or_refused() {
    let plan = |hints| Attention::new().plan_with(&cpu(), placeholders(100, 100, 8), &hints);
    let followed = plan(Hints::new().with_tile(5, 11).with_splits(3)).unwrap();
    assert_eq!((followed.choice().tile(), followed.choice().splits()), (Some((5, 11)), 3));
    assert_eq!(followed.workspace_bytes(), 3 * 100 * (8 + 2) * size_of::<f32>());

    let refused = [
        (Hints::new().with_family("wgmma"), "wgmma"),
        (Hints::new().with_tile(8, 1025), "1025"),
        (Hints::new().with_tile(usize::MAX, 8), "1024"),
    ];
    for (hints, cause) in refused {
        let error = plan(hints).unwrap_err();
        assert!(matches!(error, Error::UnusableHint { .. }) && error.to_string().contains(cause));
    }
}

#[test]
fn forced_splits_size_the_tile_and_have_a_limit() {
    let tile = |keys, splits| {
        let hints = Hints::new().with_splits(splits);
        let plan = Attention::new().plan_with(&cpu(), placeholders(1, keys, 8), &hints);
        plan.ok().map(|plan| plan.choice().tile().unwrap().1)
    };
    assert_eq!([tile(100, 4), tile(4096, 4)], [Some(25), Some(128)]);
    assert_eq!([tile(4096, 1024), tile(4096, 1025)], [Some(4), None]);
}

#[test]
fn one_long_sequence_is_cut_for_many_threads() {
    let splits = |rows, keys| {
        Attention::new().plan(&cpu(), placeholders(rows, keys, 64)).unwrap().choice().splits()
    };
    assert_eq!([splits(1, 1 << 16), splits(100, 1 << 17)], [64, 128]);
    // Enough row tiles need no splits, and neither does a short sequence.
    assert_eq!([splits(1 << 15, 1 << 15), splits(1, 500)], [1, 1]);
}

/// Multiplying a hidden NaN by a weight of 0 would give NaN, so this shows what is skipped.
#[test]
fn keys_that_a_dense_mask_hides_from_a_whole_panel_are_not_multiplied() {
    let (keys, size, kept) = (512, 16, 144..176);
    let feature = |key| [if kept.contains(&key) { 3.0 } else { f32::NAN }; 16];
    let values: Vec<f32> = (0..keys).flat_map(feature).collect();
    let values = View::from_slice(&values, &[1, 1, keys, size]).unwrap();
    for (rows, family) in families().into_iter().flat_map(|family| [(1, family), (60, family)]) {
        let keep: Vec<bool> = (0..rows * keys).map(|n| kept.contains(&(n % keys))).collect();
        let attention =
            Attention::new().mask_tensor(View::from_slice(&keep, &[rows, keys]).unwrap());
        let (zeros, mut out) = (vec![0.0_f32; rows * size], vec![0.0_f32; rows * size]);
        let shape = [1, 1, rows, size];
        let hints = Hints::new().with_family(family);
        let mut plan = attention.plan_with(&cpu(), placeholders(rows, keys, size), &hints).unwrap();
        let q = View::from_slice(&zeros, &shape).unwrap();
        let tensors =
            Tensors::new(q, values, values, ViewMut::from_slice(&mut out, &shape).unwrap());
        plan.run(&attention, tensors).unwrap();
        assert!(out.iter().all(|&value| value == 3.0), "{family}, {rows} rows");
    }
}

#[test]
fn pages_of_any_size_give_the_bits_of_unpaged_keys() {
    for rows in [1, 40] {
        let case = Case::random([2, 6, 3, rows, 1100, 32], DType::F32, 0).unwrap();
        let case = case.kv_lens(&[1100, 77]).window(700, 0);
        let out = |case: Case| case.run(&cpu()).unwrap().out().to_f32();
        let unpaged = out(case.clone());
        for size in [1, 7, 16, 300] {
            assert!(out(case.clone().paged(size)) == unpaged, "{rows} rows, pages of {size}");
        }
    }
}
