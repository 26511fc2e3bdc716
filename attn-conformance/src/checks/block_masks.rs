//! Block masks, whose blocks may or may not line up with a backend's tiles.

use attn_api::DType;
use attn_sparse::masks::{Per, Streaming};

use super::build::{D, LONG, coin_flips, random, single, truths};
use super::{Checks, Procedure};
use crate::storage::Storage;
use crate::{Case, HostTensor, Position, Result};

impl Case {
    /// See [`Attention::block_mask`](attn_api::Attention::block_mask).
    pub fn block_mask(mut self, keep: HostTensor, block: [usize; 2]) -> Self {
        self.traced = self.traced.block_mask(keep.clone(), block);
        let is_by_query_head = keep.four_axes()[1] == self.q.four_axes()[1];
        self.predicates.push(std::sync::Arc::new(move |at: Position| {
            let head = if is_by_query_head { at.head } else { at.kv_head };
            let [batch, head, row, key] = [at.batch, head, at.row, at.kv].map(|n| n as usize);
            keep.at(&[batch, head, row / block[0], key / block[1]]) != 0.0
        }));
        self
    }
}

/// A random case that keeps about half of its blocks, chosen apart for `heads` heads.
fn halved(shape: [usize; 6], dtype: DType, heads: usize, block: [usize; 2]) -> Result<Case> {
    let [batch, _, _, rows, keys, _] = shape;
    let blocks = [batch, heads, rows.div_ceil(block[0]), keys.div_ceil(block[1])];
    Ok(random(shape, dtype)?.block_mask(coin_flips(DType::Bool, &blocks, 0.5)?, block))
}

pub(super) fn add(checks: &mut Checks) {
    let by_head = |t| Ok(halved([2, 4, 2, LONG, LONG, D], t, 4, [128, 128])?.causal());
    checks.add("blocks/by_head", by_head).in_turn(2).splits(&[2]);
    let by_group = |t| halved([1, 4, 2, 200, LONG, D], t, 2, [64, 64]);
    checks.add("blocks/by_group", by_group).in_turn(3);
    let odd = |t| {
        let case = halved([2, 3, 1, 210, LONG, D], t, 1, [50, 150])?;
        let case = case.stored(&["block_mask"], Storage::Swapped(2, 3));
        case.q_lens(&[210, 77]).kv_lens(&[LONG, 151]).with_garbage()
    };
    checks.add("blocks/odd_sizes", odd).in_turn(0).splits(&[3]).small();
    // More than 32 tiles, which CUDA looks up at once.
    let decode = |t| Ok(halved([2, 4, 2, 2, 5000, D], t, 2, [1, 64])?.causal());
    checks.add("blocks/decode", decode).in_turn(1).splits(&[1, 5]);
    let pages = |t| halved([1, 4, 1, 1, 1500, D], t, 4, [1, 16]);
    checks.add("blocks/decode_by_head", pages).in_turn(2).splits(&[1]);

    let with_others = |t| {
        let case = halved([1, 2, 1, LONG, LONG, D], t, 2, [128, 128])?.softcap(5.0);
        let keeps =
            |at: Position| at.kv <= at.q && (at.head == 0 || at.kv < 4 || at.q - at.kv <= 150);
        Ok(case.mask(Streaming::new(4, Per::head([LONG, 150])), keeps))
    };
    checks.add("blocks/with_other_options", with_others).in_turn(1);

    fn keeping(case: Case, parity: usize) -> Result<Case> {
        let keep = truths(&[1, 1, 2, 4], |[.., row, key]| row == 0 && key % 2 == parity)?;
        Ok(Case::new(case.q, case.k, case.v).block_mask(keep, [128, 128]))
    }
    let changed = |t| keeping(random(single(200, LONG), t)?, 0);
    let earlier = |case| keeping(case, 1).expect("the shape is valid");
    checks.add("blocks/new_contents", changed).in_turn(2).procedure(Procedure::AfterOther(earlier));

    let trained = |t| halved([1, 2, 1, 200, 200, D], t, 2, [64, 64])?.causal().random_d_out(1);
    checks.add("backward/blocks", trained).in_trained_turn(2);
}
