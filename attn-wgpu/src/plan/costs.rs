//! What the forward kernels' times are made of, fitted to head tables on Hopper through Vulkan.

use attn_api::internal::TileCosts;

use super::{FEW_ROWS, Planner};
use crate::shape::{Loop, Shape};

impl Planner<'_> {
    pub(super) fn costs(&self, shape: &Shape) -> TileCosts {
        let has_mask = self.problem.mask().is_some();
        if shape.main_loop == Loop::Decode {
            return TileCosts {
                call: 16.5,
                split: 7.0,
                key_feature: if has_mask { 0.72 } else { 0.7 },
                masked_score: 0.3,
                item_feature: 30.0,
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
