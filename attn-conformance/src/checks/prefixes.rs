//! Sequences whose shared first pages are read once for all of them.

use std::sync::Arc;

use attn_api::DType::F32;
use attn_api::{AttentionBackend, Feature, Hints};

use super::Checks;
use super::build::{D, random};
use super::options::{alibi, bias, sinks, softcap};
use super::paging::sharing;
use crate::case::Paging;
use crate::{Accuracy, Case, Error, Result};

const PAGING: Paging = Paging { page_size: 16, shared_keys: 170 };

pub(super) fn add(checks: &mut Checks) {
    use Feature::{
        Band, GroupedHeads, Lse, MaskExpression, Merge, Paged, Ragged, ScoreExpression, Sinks,
    };
    let needs =
        [Paged, Merge, Ragged, Lse, Band, GroupedHeads, MaskExpression, ScoreExpression, Sinks];
    let batch = |rows| {
        Result::<_>::Ok(
            random([4, 4, 2, rows, 300, D], F32)?.kv_lens(&[300, 200, 170, 240]).causal(),
        )
    };
    let decode = move |backend: &_, _| run(backend, batch(1)?);
    checks.scenario("prefix/decode", &needs[..6], decode).only(&[F32]);
    // The window and the causal bound both cut into the prefix, and some rows are padding.
    let options = move |backend: &_, _| {
        let case = batch(20)?.q_lens(&[1, 20, 17, 0]).window_left(150).position_major();
        run(backend, sinks(bias(alibi(softcap(case)?)?, F32)?, F32)?.with_garbage()?)
    };
    checks.scenario("prefix/options", &needs, options).only(&[F32]);
}

fn run(backend: &Arc<dyn AttentionBackend>, case: Case) -> Result<Accuracy> {
    let case = sharing(case, PAGING)?;
    let mut resident = case.upload(backend)?;
    let mut plan = resident.plan(&Hints::new().with_shared_prefixes())?;
    let (found, wanted) =
        (plan.choice().shared_keys(), PAGING.shared_keys / PAGING.page_size * PAGING.page_size);
    if found != wanted {
        return Err(Error::Mismatch(format!("{found} keys are shared, not {wanted}")));
    }
    resident.run(&mut plan)?;
    case.judge(&resident.outputs()?)
}
