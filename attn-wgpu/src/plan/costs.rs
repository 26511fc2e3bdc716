//! What the forward kernels' times are made of, fitted to head tables on Hopper through Vulkan.

use attn_api::internal::TileCosts;

use super::Planner;
use crate::shape::{Loop, Shape};

impl Planner<'_> {
    pub(super) fn costs(&self, shape: &Shape) -> TileCosts {
        if shape.main_loop == Loop::Decode {
            return TileCosts {
                call: 20.0,
                clear: 4.0,
                split: 3.0,
                key_feature: 0.7,
                masked_score: 14.0,
                ..TileCosts::FREE
            };
        }
        let score_feature = if self.problem.mask().is_some() { 0.0105 } else { 0.01 };
        TileCosts { call: 33.0, score_feature, row_feature: 3.0, ..TileCosts::FREE }
    }
}
