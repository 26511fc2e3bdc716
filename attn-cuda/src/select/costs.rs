//! What the forward kernels' times are made of, fitted to head tables on Hopper.

use attn_api::TileCosts;

use super::{Family, Selection};

impl Selection {
    pub(crate) fn costs(&self, multiprocessors: usize) -> TileCosts {
        let has_mask = self.variant.has_mask();
        if self.variant.family == Family::Decode {
            // A few blocks can take all the memory's bandwidth, so there are no waves.
            return TileCosts {
                call: if has_mask { 7.2 } else { 6.0 },
                clear: 3.3,
                split: 3.9,
                merged_feature: 48.0,
                key_feature: 0.51,
                masked_score: 0.92,
                row_feature: 11.0,
                ..TileCosts::FREE
            };
        }
        // A mask costs registers, and so gets a smaller tile.
        let (score, score_feature) = if has_mask { (0.459, 0.00083) } else { (0.252, 0.00137) };
        TileCosts {
            workers: multiprocessors,
            call: 9.6,
            clear: 5.7,
            merged_feature: 490.0,
            score,
            score_feature,
            masked_score: 0.52,
            row_feature: 0.35,
            ..TileCosts::FREE
        }
    }
}
