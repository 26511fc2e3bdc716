//! What the forward kernel's time is made of, fitted to head tables in f32 with AVX2.

use attn_api::TileCosts;

use crate::kernel::FEW_ROWS;
use crate::plan::Plan;

impl Plan {
    pub(crate) fn costs(&self) -> TileCosts {
        let masked_score = if self.rows <= FEW_ROWS { 180.0 } else { 550.0 };
        TileCosts {
            // A panel trims its own keys.
            grain: Some((24, 8)),
            call: 10.0,
            score_feature: 10.0,
            masked_score,
            row_feature: 640.0,
            ..TileCosts::FREE
        }
    }
}
