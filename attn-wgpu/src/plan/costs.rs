//! What the forward kernels' times are made of, fitted to head tables on Hopper through Vulkan.

use attn_api::internal::TileCosts;
use attn_api::ir::Coord;

use super::Planner;
use crate::shape::{Loop, Shape};

/// Tiles of up to this many rows wait for their keys, and not for their products.
const FEW_ROWS: usize = 16;

impl Planner<'_> {
    pub(super) fn costs(&self, shape: &Shape) -> TileCosts {
        let has_mask = self.problem.mask().is_some();
        if shape.main_loop == Loop::Decode {
            // A mask slows every tile, masked or not, and most with narrow heads that differ.
            let by_head = self.problem.mask_varies_with(Coord::Head);
            let (serial_feature, key_feature) = match has_mask {
                true if by_head && self.problem.head_size() <= 64 => (76.0, 1.09),
                true => (76.0, 0.81),
                false => (12.0, 0.675),
            };
            return TileCosts {
                call: if by_head { 26.3 } else { 24.2 },
                serial_feature,
                key_feature,
                item_feature: 20.0,
                ..TileCosts::FREE
            };
        }
        if shape.held <= FEW_ROWS {
            return TileCosts {
                call: 17.8,
                split: 2.1,
                key_feature: 0.89,
                masked_score: 0.88,
                item_feature: 190.0,
                ..TileCosts::FREE
            };
        }
        TileCosts {
            workers: self.job.device().busy_workgroups() / 4,
            call: 15.7,
            clear: 12.7,
            split: 6.4,
            score: 1.0,
            score_feature: if has_mask { 0.00558 } else { 0.00528 },
            masked_score: 1.63,
            row_feature: 1.11,
            item_feature: 107.0,
            ..TileCosts::FREE
        }
    }
}
