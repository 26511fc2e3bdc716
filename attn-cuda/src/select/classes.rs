//! Picks a kernel for each class of a batch's sequences.

use attn_api::backend::{Problem, Sequence};
use attn_api::{Hints, Result};

use attn_sparse::internal::Class;

use super::{DECODE_ROWS, Pass, SHORT_ROWS, Selection, Target, select_for};

/// A launch costs more than a few sequences with this many keys lose in the wrong kernel.
const FEW_KEYS: usize = 128;

/// Some of a batch's sequences, and the kernel that takes them.
pub(crate) struct Share {
    pub(crate) class: Class,
    pub(crate) selection: Selection,
}

/// At least one share, with the shortest sequences first. Every sequence is in exactly one.
pub(crate) fn shares(problem: &Problem, hints: &Hints, target: Target) -> Result<Vec<Share>> {
    let (is_invariant, longest) =
        (hints.is_batch_invariant(), hints.capacity_for(problem).queries());
    let is_forced = hints.family().is_some() || hints.tile().is_some();
    let is_sorted = is_invariant || !(is_forced || problem.is_uniform());
    let limits: &[usize] = if is_sorted { &[DECODE_ROWS, SHORT_ROWS] } else { &[] };
    let mut shares: Vec<Share> = Vec::new();
    // Those that were not worth a launch join the next.
    let mut waiting: Option<Class> = None;
    for class in Class::all(problem, limits, is_invariant) {
        let class = waiting.take().map_or(class.clone(), |shorter| shorter.through(&class));
        let (end, is_last) = (class.most_queries(), class.most_queries() >= longest);
        let is_worth_a_launch = |member: Sequence| is_invariant || member.kv_len() > FEW_KEYS;
        if !is_last && hints.capacity().is_none() && !class.members(problem).any(is_worth_a_launch)
        {
            waiting = Some(class);
            continue;
        }
        let queries = if is_invariant { end } else { end.min(longest) };
        let selection = select_for(Pass::Forward(problem), hints, target, queries)?;
        // Neighbours with one kernel need only one launch.
        let same = |last: &mut Share| {
            last.selection.variant == selection.variant && last.selection.tiling == selection.tiling
        };
        let class = shares.pop_if(same).map_or(class.clone(), |last| last.class.through(&class));
        shares.push(Share { class, selection });
        if is_last {
            break;
        }
    }
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use attn_api::{Attention, Capacity, DType, Layout, Tensors, View, ViewMut};

    use super::*;

    /// The family and tile rows that each of these numbers of queries gets, in groups of four heads.
    fn kernels(queries: &[usize], keys: usize, hints: &Hints) -> Vec<(&'static str, usize)> {
        let bounds = Vec::from_iter((0..=queries.len()).map(|n| queries[..n].iter().sum()));
        let layout = |shape: [usize; 4]| Layout::new(DType::BF16, &shape).unwrap();
        let q = layout([1, 4, bounds[queries.len()], 128]);
        let kv = View::placeholder(layout([queries.len(), 1, keys, 128]));
        let tensors = Tensors::new(View::placeholder(q), kv, kv, ViewMut::placeholder(q).unwrap());
        let problem = Problem::new(&Attention::new().ragged_queries(&bounds), tensors).unwrap();
        let shares = shares(&problem, hints, Target::typical(90)).unwrap();
        Vec::from_iter(problem.sequences().map(|sequence| {
            let holders =
                Vec::from_iter(shares.iter().filter(|share| share.class.holds(&sequence)));
            assert_eq!(holders.len(), 1);
            let variant = &holders[0].selection.variant;
            (variant.family.name(), variant.shape.rows)
        }))
    }

    #[test]
    fn each_sequence_of_a_mixed_batch_gets_its_own_kernel() {
        let (decode, run, prefill) = (("decode", 16), ("decode", 64), ("wgmma", 192));
        let (queries, apart) = ([1, 4, 5, 16, 17], [decode, decode, run, run, prefill]);
        assert_eq!(kernels(&queries, 4096, &Hints::new()), apart);
        assert_eq!(kernels(&queries, FEW_KEYS, &Hints::new()), [prefill; 5]);
        for hints in [
            Hints::new().with_batch_invariance(),
            Hints::new().with_capacity(Capacity::new(5, 99, 4096)),
        ] {
            assert_eq!(kernels(&queries, FEW_KEYS, &hints), apart);
        }
    }
}
