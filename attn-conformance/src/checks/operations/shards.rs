//! Keys cut into shards, each with its offset, merge to the whole: the step that a ring repeats.

use std::ops::Range;
use std::sync::Arc;

use attn_api::DType::{self, BF16, F32};
use attn_api::{Attention, AttentionBackend, Feature, Gradients, Hints, Tensor};

use super::merge;
use crate::checks::Checks;
use crate::checks::build::{D, LONG, random};
use crate::checks::options::{alibi, sinks};
use crate::judge::Verdict;
use crate::reference::{GradientReference, Reference};
use crate::storage::Storage;
use crate::tolerance::Rounding;
use crate::{Accuracy, Case, Error, HostTensor, Outputs, Result};

/// The first rows see nothing of the last shard, and the last rows nothing of the first.
const SHARDS: [Range<usize>; 3] = [0..70, 70..333, 333..LONG];

pub(super) fn add(checks: &mut Checks) {
    use Feature::{Backward, Band, GroupedHeads, Lse, Merge, ScoreExpression, Sinks};
    let banded = |t| Result::<_>::Ok(random([1, 2, 1, 200, LONG, D], t)?.causal().window_left(250));
    let options = move |t| sinks(alibi(banded(t)?)?, F32);
    let needs = [Backward, Merge, Lse, Band, GroupedHeads, ScoreExpression, Sinks];

    let run = move |backend: &_, t| Ok(forward(backend, &banded(t)?)?.1);
    checks.scenario("shards/window", &needs[1..5], run);
    let run = move |backend: &_, t| Ok(forward(backend, &options(t)?)?.1);
    checks.scenario("shards/alibi_and_sinks", &needs[1..], run).only(&[F32]);
    let run = move |backend: &_, t| backward(backend, &banded(t)?);
    checks.scenario("backward/shards/window", &needs[..5], run).only(&[F32, BF16]);
    let run = move |backend: &_, t| backward(backend, &options(t)?);
    checks.scenario("backward/shards/alibi_and_sinks", &needs, run).only(&[F32]);
    checks
        .scenario("backward/shards/large_lse", &[Backward, Lse, ScoreExpression], large_lse)
        .only(&[F32]);
}

/// Each of 8 keys has a score of -300, and so an eighth of the weight, also in a shard of 4.
fn large_lse(backend: &Arc<dyn AttentionBackend>, dtype: DType) -> Result<Accuracy> {
    let filled = |value, shape: &[usize]| {
        Tensor::from_f32(backend, dtype, &vec![value; shape.iter().product()], shape)
    };
    let (row, keys) = ([1, 1, 1, D], [1, 1, 4, D]);
    let (q, k, ones) = (filled(0.0, &row)?, filled(1.0, &keys)?, filled(1.0, &row)?);
    let (bias, lse) = (filled(-300.0, &[1])?, filled(8_f32.ln() - 300.0, &row[..3])?);
    let mut results = [filled(0.0, &row)?, filled(0.0, &keys)?, filled(0.0, &keys)?];
    let (inputs, outputs) =
        ([q.view(), k.view(), k.view()], results.each_mut().map(Tensor::view_mut));
    let gradients = Gradients::new(inputs, ones.view(), lse.view(), ones.view(), outputs);
    Attention::new().bias(bias.view()).key_shard(0, 8).backward(backend, gradients)?;
    // An f32 LSE of this size is within 2^-16, and so is each weight's logarithm.
    match results[2].to_f32().wait()?.into_iter().find(|dv| !(0.1249..0.1251).contains(dv)) {
        Some(dv) => Err(Error::Mismatch(format!("dv is {dv}, not 0.125"))),
        None => Ok(Accuracy::default()),
    }
}

/// The case over some of its keys. The sinks go with the first shard alone.
fn shard(case: &Case, keys: &Range<usize>) -> Result<Case> {
    let cut = |tensor: &HostTensor| {
        let [batch, heads, _, size] = tensor.four_axes();
        tensor
            .gather([batch, heads, keys.len(), size], |[b, h, key]| Some([b, h, keys.start + key]))
    };
    let offset = case.position(0, 0, 0).q - keys.start as i64;
    let mut shard = Case { k: cut(&case.k)?, v: cut(&case.v)?, ..case.clone() };
    shard.options.sinks.take_if(|_| keys.start > 0);
    Ok(shard.q_offsets(&[offset]))
}

/// Merges the shards' results in turn, keeping the running one in f32.
fn forward(backend: &Arc<dyn AttentionBackend>, case: &Case) -> Result<(Outputs, Accuracy)> {
    let (mut whole, size) = (Reference::whole(case), case.v.shape()[3]);
    let mut merged: Option<Outputs> = None;
    for keys in &SHARDS {
        let shard = shard(case, keys)?;
        let (own, outputs) = (Reference::whole(&shard), shard.run(backend)?);
        own.judge(&outputs)?;
        // A shard passes on its share of the errors that its output and LSE may have.
        for (row, lse) in own.lse.iter().enumerate().filter(|(_, lse)| lse.value.is_finite()) {
            let share = (lse.value - whole.lse[row].value).exp();
            whole.lse[row].allowed += share * lse.allowed;
            for (sum, part) in
                whole.out[row * size..][..size].iter_mut().zip(&own.out[row * size..])
            {
                sum.allowed +=
                    share * (part.allowed + lse.allowed * (part.value - sum.value).abs());
            }
        }
        merged = Some(match merged {
            None => outputs,
            Some(earlier) => {
                let dtype: DType = if keys.end == LONG { case.out_dtype } else { F32 };
                let parts = [earlier, outputs];
                let both = merge::merge(backend, &parts, dtype, Storage::Packed, true)?;
                merge::judge(&parts, &both)?;
                both
            }
        });
    }
    let merged = merged.expect("there are shards");
    let accuracy = whole.judge(&merged)?;
    Ok((merged, accuracy))
}

/// From the merged output and LSE, each shard gives its own `dk` and `dv`, and a term of `dq`.
fn backward(backend: &Arc<dyn AttentionBackend>, case: &Case) -> Result<Accuracy> {
    let (merged, _) = forward(backend, case)?;
    let case = &case.clone().random_d_out(0)?;
    let whole = GradientReference::whole(case, &merged);
    let (mut verdict, mut wanted_dq) = (Verdict::default(), whole.of("dq").to_vec());
    let mut dq = vec![0.0; wanted_dq.len()];
    for keys in &SHARDS {
        let mut resident = shard(case, keys)?.upload(backend)?;
        resident.start_from(&merged)?;
        let mut plan = resident.plan_backward(&Hints::new())?;
        resident.run_backward(&mut plan)?;
        let outputs = resident.outputs()?;

        for (place, term) in outputs.require("dq")?.values().enumerate() {
            dq[place] += term;
            wanted_dq[place].1.allowed += Rounding::to(case.out_dtype).error(term.abs());
        }
        // The case has one sequence, and one key and value head.
        for name in ["dk", "dv"] {
            let own = whole.of(name)[keys.start * D..keys.end * D].iter();
            verdict.compare(name, outputs.require(name)?, own.map(|(_, want)| *want).enumerate());
        }
        if let Some(d_sinks) = outputs.get("d_sinks") {
            verdict.compare("d_sinks", d_sinks, whole.of("d_sinks").iter().copied());
        }
    }
    let dq = HostTensor::generate(F32, case.q.shape(), |place| dq[place] as f32)?;
    verdict.compare("dq", &dq, wanted_dq.into_iter());
    verdict.finish()
}
