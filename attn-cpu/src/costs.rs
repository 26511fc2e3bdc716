//! What the forward kernel's time is made of, fitted to head tables in f32 with AVX2.

use attn_api::backend::Problem;
use attn_api::internal::TileCosts;

use crate::kernel::FEW_ROWS;
use crate::plan::Plan;

/// The rows of a panel, which trims its own keys: where a vector holds keys, and where it holds rows.
const KEY_PANEL: usize = 4;
const ROW_PANEL: usize = 24;

impl Plan {
    pub(crate) fn costs(&self, problem: &Problem) -> TileCosts {
        // Inactive heads leave a tile, whose other rows may then be few.
        let tiling = self.schedule.tiling();
        let folded = tiling.working_heads(problem).count() * tiling.folded_heads();
        let rows = (self.rows * problem.active_head_count()).div_ceil(folded.max(1));
        if rows <= FEW_ROWS {
            TileCosts {
                grain: Some((KEY_PANEL, 8)),
                call: 33.0,
                key_feature: 100.0,
                panel_feature: 34.5,
                score: 613.0,
                score_feature: 2.1,
                masked_score: 1890.0,
                row_feature: 415.0,
                item_feature: 11000.0,
                ..TileCosts::FREE
            }
        } else if rows <= 2 * ROW_PANEL {
            TileCosts {
                grain: Some((ROW_PANEL, 8)),
                call: 27.4,
                key_feature: 165.0,
                score_feature: 9.36,
                masked_score: 629.0,
                item_feature: 6320.0,
                ..TileCosts::FREE
            }
        } else {
            // The products hide the reading of keys.
            TileCosts {
                grain: Some((ROW_PANEL, 8)),
                call: if self.threads > 1 { 15.0 } else { 3.5 },
                score: 160.0,
                score_feature: 10.9,
                masked_score: 630.0,
                row_feature: 67.0,
                zeroed_element: 100.0,
                ..TileCosts::FREE
            }
        }
    }
}
