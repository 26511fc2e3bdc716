//! What the forward kernels' times are made of, fitted to head tables on Hopper through Vulkan.

use attn_api::internal::TileCosts;

use super::{FEW_ROWS, Planner};
use crate::shape::{Loop, Shape};

impl Planner<'_> {
    /// `parts` is the most that any item is cut into.
    pub(super) fn costs(&self, shape: &Shape, parts: usize) -> TileCosts {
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
        let cores = self.job.device().busy_workgroups() / 4;
        if shape.held <= FEW_ROWS {
            return TileCosts {
                // Split work is shared out evenly, and has no waves.
                workers: if parts > 1 { 1 } else { cores },
                call: 9.7,
                clear: 2.0,
                split: 8.0,
                // A narrow key costs as many scores as a wide one.
                key_feature: if self.problem.head_size() <= 64 { 1.05 } else { 0.773 },
                masked_score: 0.9,
                item_feature: 140.0,
                ..TileCosts::FREE
            };
        }
        TileCosts {
            workers: cores,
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
