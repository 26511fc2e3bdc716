//! The reference's gradients are the finite differences of its own forward pass.

use attn_api::DType::F32;
use attn_api::expr::Slot;

use super::{GradientReference, Reference};
use crate::case::Trained;
use crate::checks::build::noise;
use crate::{Case, HostTensor, Outputs, Result, Shape};

/// `sum(dO * O) + sum(dLSE * LSE)`, whose gradients the backward pass gives.
fn loss(case: &Case) -> f64 {
    let (reference, options) = (Reference::whole(case), &case.options);
    let rows = reference.rows.iter().zip(reference.out.chunks(case.v.shape()[3]));
    let row_loss = |((&[b, h, i], out), lse): ((&[usize; 3], &[super::Wanted]), &super::Wanted)| {
        let d_out = |feature| options.d_out.as_ref().unwrap().at(&[b, h, i, feature]);
        let d_lse = options.d_lse.as_ref().filter(|_| lse.value.is_finite());
        let by_out: f64 = out.iter().enumerate().map(|(f, out)| d_out(f) * out.value).sum();
        by_out + d_lse.map_or(0.0, |d_lse| d_lse.at(&[b, h, i]) * lse.value)
    };
    rows.zip(&reference.lse).map(row_loss).sum()
}

/// The loss with one element moved by about `step`, and that element's new value.
fn moved(case: &Case, which: Trained, place: usize, step: f32) -> (f64, f64) {
    let mut case = case.clone();
    let tensor = match which {
        Trained::Q => &mut case.q,
        Trained::K => &mut case.k,
        Trained::V => &mut case.v,
        Trained::Bias => case.options.bias.as_mut().unwrap(),
        Trained::Sinks => case.options.sinks.as_mut().unwrap(),
        Trained::Table(table) => &mut case.tables[table].1,
    };
    let mut values = tensor.to_f32();
    values[place] += step;
    *tensor = HostTensor::from_f32(F32, &values, tensor.shape()).unwrap();
    (loss(&case), values[place].into())
}

fn assert_matches_differences(case: Case) -> Result<()> {
    let shape = case.out_shape();
    let case = case.random_d_out(1)?.d_lse(noise(F32, &shape[..3], 1.0)?);
    // The forward pass's results widen the bounds, and must not move the values.
    let (out, lse) = (noise(F32, &shape, 1.0)?, Some(noise(F32, &shape[..3], 1.0)?));
    let reference = GradientReference::whole(&case, &Outputs::forward(out, lse));
    for (which, tensor) in case.trained() {
        let wanted = reference.of(which.name());
        assert_eq!(wanted.len(), tensor.len());
        assert!(wanted.iter().any(|(_, want)| want.value.abs() > 1e-3), "{which:?} is all 0");
        for &(place, want) in wanted {
            let [above, below] = [1e-5, -1e-5].map(|step| moved(&case, which, place, step));
            let slope = (above.0 - below.0) / (above.1 - below.1);
            assert!((slope - want.value).abs() < 2e-6, "{which:?}[{place}]: {slope}, {want:?}");
        }
    }
    Ok(())
}

fn small() -> Result<Case> {
    Case::random(Shape::new([2, 4, 2, 5, 7, 3]).with_value_size(2), F32, 3)
}

#[test]
fn plain_attention() -> Result<()> {
    assert_matches_differences(small()?)
}

#[test]
fn every_named_option_with_dropout() -> Result<()> {
    let case = small()?.scale(-0.8).softcap(1.5).alibi(&[0.1, 0.2, 0.0, 0.4]).window(3, 1);
    let case = case.bias(noise(F32, &[4, 1, 7], 1.0)?).sinks(noise(F32, &[4], 1.0)?);
    let case = case.q_lens(&[5, 3]).kv_lens(&[6, 7]).q_offsets(&[-3, 2]);
    assert_matches_differences(case.dropout(0.3, 9))
}

#[test]
fn ragged_batches_with_empty_sequences() -> Result<()> {
    let case = Case::random([1, 2, 1, 70, 9, 2], F32, 0)?.ragged_queries(&[0, 0, 67, 70]);
    assert_matches_differences(case.ragged_keys(&[0, 2, 9, 9]).bias(noise(F32, &[], 1.0)?))
}

#[test]
fn score_changes_that_read_tables() -> Result<()> {
    let (gains, shifts) = (Slot::new(), Slot::new());
    let case = small()?.bias(noise(F32, &[5, 7], 1.0)?).causal();
    let case = case.table(&gains, noise(F32, &[4], 1.0)?).table(&shifts, noise(F32, &[3], 1.0)?);
    // The reference never reads the traced forms.
    let case = case
        .score_reading(|s, _| s, 0, |at| at.head as usize, |s, gain| s * gain.exp())
        .score(|s, _| s, |s, at| s.max(-0.5) + (s * at.kv as f64).sin() * 0.1)
        .score_reading(|s, _| s, 1, |at| at.kv as usize % 3, |s, shift| (s + shift).tanh())
        .score_reading(|s, _| s, 1, |at| at.row as usize % 3, |s, shift| s * shift);
    assert_matches_differences(case)
}
