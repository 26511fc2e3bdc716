//! The parts of attn-sparse that run a backend.

use std::num::NonZeroUsize;

use attn_api::{Attention, PageTables, Result, Tensors, View, ViewMut};
use attn_sparse::approximate::{Selection, Selector};
use attn_sparse::heads::{Calibration, HeadMode, HeadTable, Meter, Savings, Work};

use crate::cpu;

#[test]
fn a_meter_counts_hits_and_work_and_keeps_its_bound() -> Result<()> {
    let (backend, shape) = (cpu(), [1, 2, 64, 8]);
    let (ones, mut out) = (vec![1.0_f32; 1024], vec![0.0_f32; 1024]);
    let x = View::from_slice(&ones, &shape)?;
    let table: HeadTable = "full full \n full off \n off full".parse()?;
    let mut meter = Meter::new(NonZeroUsize::new(2).unwrap());
    // The third pattern takes the place of layer 1's, which was used least recently.
    for layer in [0, 1, 0, 2, 0, 1] {
        let tensors = Tensors::new(x, x, x, ViewMut::from_slice(&mut out, &shape)?);
        meter.run(&backend, &table.apply(layer, Attention::new())?, tensors)?;
    }
    assert!((out[0] - 1.0).abs() < 1e-6 && out[512] == 0.0);
    let statistics = meter.take_statistics();
    assert_eq!((statistics.calls(), statistics.cache_hits()), (6, 2));
    assert_eq!(statistics.work().sparsity(), 0.25);
    assert_eq!(statistics.work().flops_skipped(), f64::from(3 * 64 * 64 * 4 * 8));
    assert_eq!(meter.statistics().calls(), 0);

    let [dense, half] = [0, 1].map(|layer| {
        let tensors = Tensors::new(x, x, x, ViewMut::from_slice(&mut out, &shape)?);
        Work::of(&table.apply(layer, Attention::new())?.plan(&backend, tensors)?)
    });
    let savings = Savings::new(dense?, half?);
    assert_eq!([savings.compute(), savings.traffic()], [0.5, 0.375]);
    // Half the work goes, and none of the fixed cost of a call.
    assert!(savings.time() > 0.1 && savings.time() < 0.5, "{}", savings.time());
    Ok(())
}

#[test]
fn observing_finds_the_head_that_looks_far_back() -> Result<()> {
    // With equal scores, head 0 averages equal values, and head 1 needs its second key.
    let (zeros, values) = ([0.0_f32; 8], [1.0_f32, 1.0, 1.0, 1.0, 0.0, 6.0, 0.0, 0.0]);
    let [zeros, values] =
        [&zeros, &values].map(|all| View::from_slice(all, &[1, 2, 4, 1]).unwrap());
    let mut calibration = Calibration::new(1, 2, &[HeadMode::window(1, 1)])?;
    let exact =
        calibration.observe(0, &cpu(), &Attention::new().causal(), [zeros, zeros, values])?;
    assert!((exact[7] - 1.5).abs() < 1e-6);
    let errors = &calibration.window_errors(HeadMode::window(1, 1))?[0];
    assert!(errors[0] < 1e-10 && (errors[1] - 2.25 / 15.25).abs() < 1e-6, "{errors:?}");
    Ok(())
}

#[test]
fn a_dropped_tile_is_never_scored() -> Result<()> {
    // A tile that is masked score by score would still multiply these values by their zero weights.
    let values = Vec::from_iter((0..256).map(|key| if key / 64 == 1 { f32::NAN } else { 1.0 }));
    let (zeros, mut out) = ([0.0_f32; 256], [0.0_f32]);
    let [k, v] = [&zeros[..], &values].map(|all| View::from_slice(all, &[1, 1, 256, 1]).unwrap());
    let keep = View::from_slice(&[true, false, true, true], &[1, 1, 1, 4])?;
    let tensors = Tensors::new(k.narrow(2, 0, 1)?, k, v, ViewMut::from_slice(&mut out, &[1; 4])?);
    Attention::new().block_mask(keep, [1, 64]).run(&cpu(), tensors)?;
    assert!((out[0] - 1.0).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_selection_that_cannot_be_made_names_its_cause() -> Result<()> {
    let (backend, zeros) = (cpu(), [0.0_f32; 8]);
    let x = View::from_slice(&zeros, &[1, 1, 8, 1])?;
    let keep = View::from_slice(&[true], &[1; 4])?;
    let paged = Attention::new().paged(&PageTables::new(8, [[0]], &[8])?);
    let refusals = [
        (Selection::top_mass(1.5, 64), Attention::new(), "1.5 is not from 0 to 1"),
        (Selection::top_mass(f32::NAN, 64), Attention::new(), "NaN is not"),
        (Selection::top_mass(0.5, 0), Attention::new(), "a side of 0"),
        (Selection::top_pages(0, 16), Attention::new(), "at least 1"),
        (Selection::top_pages(2, 16), paged, "pages of 8"),
        (
            Selection::top_mass(1.0, 4),
            Attention::new().key_shard(4, 12),
            "all of a sequence's keys",
        ),
        (
            Selection::top_mass(0.5, 4),
            Attention::new().block_mask(keep, [8, 8]),
            "already have one",
        ),
    ];
    for (selection, attention, cause) in refusals {
        let result = Selector::new(&backend, selection)
            .and_then(|mut s| s.select(&attention, x, x).map(drop));
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }

    let mut out = [0.0_f32; 8];
    let tensors = Tensors::new(x, x, x, ViewMut::from_slice(&mut out, &[1, 1, 8, 1])?);
    let message =
        Attention::new().block_mask(keep, [8, 4]).run(&backend, tensors).unwrap_err().to_string();
    assert!(message.contains("at least 1, at least 2"), "{message}");

    let mut selector = Selector::new(&backend, Selection::top_pages(1, 4))?;
    for (rows, keys) in [(0, 8), (8, 0), (0, 0)] {
        drop(selector.select(&Attention::new(), x.narrow(2, 0, rows)?, x.narrow(2, 0, keys)?)?);
        assert_eq!(selector.density().wait()?, 1.0);
    }
    Ok(())
}

#[test]
fn observing_a_prefill_replaces_the_bounds_of_reused_pages() -> Result<()> {
    let mut selector = Selector::new(&cpu(), Selection::top_pages(3, 2).nearby(0))?;
    let (ones, attention) = ([1.0_f32; 10], Attention::new().causal());
    for needle in [2, 7] {
        let keys: [f32; 10] = std::array::from_fn(|key| f32::from(key == needle));
        let [q, k] = [&ones, &keys].map(|all| View::from_slice(all, &[1, 1, 10, 1]).unwrap());
        selector.observe(&attention, q.narrow(2, 0, 9)?, k.narrow(2, 0, 9)?)?;
        drop(selector.select(&attention, q.narrow(2, 9, 1)?, k)?);
        let wanted: [f32; 8] =
            std::array::from_fn(|page| f32::from([0, needle / 2, 4].contains(&page)));
        assert_eq!(selector.mask().unwrap().to_f32().wait()?, wanted);
        assert_eq!(selector.density().wait()?, 0.6);
    }
    Ok(())
}

#[test]
fn bounds_follow_keys_that_are_written_at_the_queries_position() -> Result<()> {
    let mut selector = Selector::new(&cpu(), Selection::top_pages(3, 2).nearby(0))?;
    let (q, mut keys) = (View::from_slice(&[1.0_f32], &[1; 4])?, [0.0_f32; 16]);
    for position in 0..12 {
        keys[position] = f32::from(position == 4);
        let attention = Attention::new().causal().q_offset(position as i64);
        drop(selector.select(&attention, q, View::from_slice(&keys, &[1, 1, 16, 1])?)?);
    }
    assert_eq!(selector.mask().unwrap().to_f32().wait()?, [1.0, 0.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0]);
    Ok(())
}
