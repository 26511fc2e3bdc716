//! Runs that span several batches: a plan that is updated, and a sequence without its batch mates.

use std::sync::Arc;

use attn_api::{AttentionBackend, Capacity, Choice, Hints, Plan};

use crate::reference::Reference;
use crate::{Accuracy, Case, Error, Outputs, Resident, Result};

/// Plans for `other` under a capacity that just holds both cases, and then runs them in turn.
pub(super) fn update(
    backend: &Arc<dyn AttentionBackend>,
    (case, reference): (&Case, &Reference),
    other: &Case,
    hints: &Hints,
    choice: &mut Option<Choice>,
) -> Result<Accuracy> {
    let most = |size: fn(&Case, usize) -> usize| {
        let sizes = [case, other].map(|case| (0..case.sequences()).map(move |n| size(case, n)));
        sizes.into_iter().flatten().max().unwrap_or(0)
    };
    let capacity = Capacity::new(
        case.sequences().max(other.sequences()),
        most(|case, sequence| case.queries(sequence).capacity),
        most(|case, sequence| case.keys(sequence).len),
    );
    let mut residents = [other.upload(backend)?, case.upload(backend)?];
    let references = [&Reference::whole(other), reference];
    let mut plan = residents[0].plan(&hints.clone().with_capacity(capacity))?;
    *choice = Some(plan.choice().clone());

    let mut accuracy = Accuracy::default();
    for (updates, which) in [0, 1, 0].into_iter().enumerate() {
        if updates > 0 {
            residents[which].update(&mut plan)?;
        }
        let judged = references[which].judge(&run(&mut residents[which], &mut plan)?);
        let judged =
            judged.map_err(|why| Error::Mismatch(format!("after {updates} updates, {why}")));
        accuracy = accuracy.and(judged?);
    }
    Ok(accuracy)
}

/// Runs the batch, and then some of its sequences alone, each of which must keep its bits.
pub(super) fn compare_alone(
    backend: &Arc<dyn AttentionBackend>,
    (case, reference): (&Case, &Reference),
    sequences: &[usize],
    hints: &Hints,
    choice: &mut Option<Choice>,
) -> Result<Accuracy> {
    let mut resident = case.upload(backend)?;
    let mut plan = resident.plan(hints)?;
    *choice = Some(plan.choice().clone());
    let together = run(&mut resident, &mut plan)?;
    let accuracy = reference.judge(&together)?;

    for &sequence in sequences {
        let mut resident = case.alone(sequence)?.upload(backend)?;
        let mut plan = resident.plan(hints)?;
        let (alone, rows) = (run(&mut resident, &mut plan)?, case.queries(sequence));
        for ((name, alone), (_, together)) in alone.named().zip(together.named()) {
            let together = together.with_features();
            if rows.cut(&together)?.bytes() != alone.bytes() {
                return Err(Error::Mismatch(format!(
                    "sequence {sequence}, of {} rows and {} keys, has other bits in `{name}` when \
                     it runs alone, by {}",
                    rows.len,
                    case.keys(sequence).len,
                    plan.choice()
                )));
            }
        }
    }
    Ok(accuracy)
}

fn run(resident: &mut Resident, plan: &mut Plan) -> Result<Outputs> {
    resident.poison(Some(plan.workspace_bytes()))?;
    resident.run(plan)?;
    resident.outputs()
}

impl Case {
    /// One sequence as a dense batch with no padding. No option may differ by sequence.
    fn alone(&self, sequence: usize) -> Result<Self> {
        let (queries, keys) = (self.queries(sequence), self.keys(sequence));
        let (q, k, v) = (queries.cut(&self.q)?, keys.cut(&self.k)?, keys.cut(&self.v)?);
        let mut case = Self { q, k, v, ..self.clone() };
        let options = &mut case.options;
        (options.q_lens, options.q_bounds) = (None, None);
        (options.kv_lens, options.kv_bounds) = (None, None);
        for scales in options.kv_scales.iter_mut().flatten() {
            *scales = keys.cut(scales)?;
        }
        Ok(case)
    }
}
