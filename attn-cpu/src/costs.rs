//! What the forward kernel's time is made of, fitted to head tables in f32 with AVX2.

use attn_api::internal::TileCosts;

use crate::kernel::FEW_ROWS;
use crate::plan::Plan;

impl Plan {
    pub(crate) fn costs(&self) -> TileCosts {
        // A panel of rows trims its own keys.
        if self.rows <= FEW_ROWS {
            return TileCosts {
                grain: Some((4, 8)),
                call: 26.0,
                key_feature: 111.0,
                score: 700.0,
                score_feature: 8.5,
                masked_score: 1530.0,
                row_feature: 1340.0,
                item_feature: 7700.0,
                ..TileCosts::FREE
            };
        }
        TileCosts {
            grain: Some((24, 8)),
            call: 15.0,
            key_feature: 111.0,
            score: 400.0,
            score_feature: 8.6,
            masked_score: 450.0,
            row_feature: 750.0,
            item_feature: 7700.0,
            zeroed_element: 100.0,
            ..TileCosts::FREE
        }
    }
}
