//! Cases made in code, and the check for users' masks.

use attn_api::expr::{Bool, Coords};
use attn_api::{Coverage, DType, Region, SparseMask};
use attn_conformance::{Case, Error, HostTensor, check_mask};
use attn_sparse::masks::{BlockList, Causal, big_bird};

use crate::emulated::{self, Fault};

#[test]
fn a_seed_decides_the_inputs_and_storage_does_not_matter() {
    let out = |seed, is_position_major| {
        let case = Case::random([2, 4, 2, 5, 9, 8], DType::F16, seed).unwrap();
        let case = if is_position_major { case.position_major() } else { case };
        case.run(&emulated::correct()).unwrap().out().to_f32()
    };
    assert_eq!(out(1, false), out(1, true));
    assert_ne!(out(1, false), out(2, false));
}

#[test]
fn a_sample_passes_a_right_ragged_batch_and_fails_a_wrong_one() {
    let case = Case::random([1, 4, 2, 300, 300, 16], DType::BF16, 0).unwrap().causal();
    let case = case.ragged_queries(&[0, 0, 120, 300]).ragged_keys(&[0, 10, 130, 300]);
    let right = case.run(&emulated::correct()).unwrap();
    assert!(case.judge_sample(&right, 32).unwrap().max_error() > 0.0);
    let wrong = case.run(&emulated::with_fault(Fault::SharesOneOffset)).unwrap();
    assert!(matches!(case.judge_sample(&wrong, 32), Err(Error::Mismatch { .. })));
}

#[test]
fn a_sample_of_long_fp8_rows_does_not_pass_zeros() {
    let case = Case::random([1, 1, 1, 2, 16_384, 16], DType::F8E4M3, 0).unwrap().without_lse();
    let zeros = case.clone().kv_lens(&[0]).run(&emulated::correct()).unwrap();
    assert!(case.judge_sample(&zeros, 2).unwrap_err().to_string().contains("root mean square"));
}

#[test]
fn a_sample_judges_the_gradients_of_rows_and_keys() {
    let tensor_cores = emulated::Emulated::new(emulated::Arithmetic::TensorCores).shared();
    for dtype in [DType::F32, DType::BF16] {
        let case = Case::random([1, 4, 2, 300, 300, 16], dtype, 0).unwrap().causal();
        let case = case.ragged_queries(&[0, 0, 120, 300]).ragged_keys(&[0, 10, 130, 300]);
        let case = case.softcap(2.0).dropout(0.1, 5).random_d_out(0).unwrap();
        case.judge_sample(&case.run(&tensor_cores).unwrap(), 32).unwrap();
        for (fault, name) in [(Fault::OverwritesGroups, "`dv`"), (Fault::IgnoresTheSlope, "`dq`")] {
            let wrong = case.run(&emulated::with_fault(fault)).unwrap();
            assert!(case.judge_sample(&wrong, 32).unwrap_err().to_string().contains(name));
        }
    }
    // Its `dq` and `dk` are 0 but for rounding.
    let one_key =
        Case::random([1, 1, 1, 50, 1, 16], DType::F32, 0).unwrap().random_d_out(0).unwrap();
    one_key.judge_sample(&one_key.run(&tensor_cores).unwrap(), 8).unwrap();
}

#[test]
fn bad_cases_are_errors() {
    assert!(Case::random([1, 1, 1, 1 << 40, 1, 64], DType::F32, 0).is_err());
    assert!(Case::random([usize::MAX; 6], DType::F32, 0).is_err());
    assert!(HostTensor::from_f32(DType::F32, &[1.0], &[3]).is_err());

    let good = Case::random([1, 2, 2, 3, 3, 4], DType::F32, 0).unwrap();
    let outputs = good.run(&emulated::correct()).unwrap();
    let no_groups = Case::random([1, 3, 2, 3, 3, 4], DType::F32, 0).unwrap();
    for bad in [good.clone().kv_lens(&[4]), good.clone().alibi(&[]), no_groups] {
        assert!(matches!(bad.run(&emulated::correct()), Err(Error::Api(_))));
        assert!(matches!(bad.judge(&outputs), Err(Error::Api(_))));
    }
    let longer = Case::random([1, 2, 2, 4, 3, 4], DType::F32, 0).unwrap();
    assert!(matches!(longer.judge(&outputs), Err(Error::Mismatch { .. })));
    let trained = good.clone().random_d_out(0).unwrap();
    assert!(trained.judge(&outputs).unwrap_err().to_string().contains("no `dq`"));
    let lse = outputs.lse().unwrap().clone();
    for bad in [good.clone().d_lse(lse.clone()), good.clone().d_out(lse)] {
        assert!(bad.run(&emulated::correct()).unwrap_err().to_string().contains("`d_out`"));
        assert!(bad.judge(&trained.run(&emulated::correct()).unwrap()).is_err());
    }
    assert!(matches!(good.check_expected(&outputs), Err(Error::NothingExpected)));
}

/// Causal, with a shortcut that is right only for a `slack` of 0.
struct Shortcut {
    slack: i64,
}

impl SparseMask for Shortcut {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().le(at.q())
    }

    fn classify(&self, region: &Region) -> Option<Coverage> {
        let (keys, positions) = (region.keys(), region.positions());
        let is_full = keys.end as i64 <= positions.start + 1 + self.slack;
        let is_empty = keys.start as i64 >= positions.end + self.slack;
        is_full.then_some(Coverage::Full).or(is_empty.then_some(Coverage::Empty))
    }
}

#[test]
fn a_shortcut_that_is_off_by_one_is_caught() {
    let check = |slack| check_mask(Shortcut { slack }, [1, 1, 200, 300]);
    check(0).unwrap();
    assert!(check(1).unwrap_err().to_string().contains("full, but"));
    assert!(check(-1).unwrap_err().to_string().contains("empty, but"));
}

#[test]
fn a_predicate_that_differs_from_its_mask_is_caught() {
    let case = Case::random([1, 1, 1, 20, 20, 1], DType::F32, 0).unwrap();
    let error = case.mask(Causal, |at| at.kv < at.q).check_masks().unwrap_err();
    assert!(error.to_string().contains("the predicate hides"));
}

#[test]
fn seeded_block_masks_pass_their_check() {
    for seed in 0..5 {
        check_mask(BlockList::random([150, 200], [16, 24], 0.3, seed), [1, 2, 150, 200]).unwrap();
        check_mask(big_bird(200, 8, 1, 1, 3, seed), [1, 1, 200, 200]).unwrap();
    }
    check_mask(Causal, [0, 1, 0, 5]).unwrap();
    assert!(matches!(check_mask(Causal, [1, 1, 1 << 20, 1 << 20]), Err(Error::Api(_))));
}
