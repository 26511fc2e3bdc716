//! What the forward kernels' times are made of, fitted to head tables on Hopper.

use attn_api::internal::TileCosts;

use super::{Family, Selection};

impl Selection {
    pub(crate) fn costs(&self, multiprocessors: usize) -> TileCosts {
        let has_mask = self.variant.has_mask();
        if self.variant.family == Family::Decode {
            // A few blocks can take all the memory's bandwidth, so there are no waves.
            return TileCosts {
                call: if has_mask { 9.5 } else { 8.2 },
                split: 1.1,
                merged_feature: 16.0,
                serial_feature: 5.7,
                key_feature: 0.63,
                masked_score: 1.3,
                row_feature: 3.8,
                item_feature: 34.0,
                ..TileCosts::FREE
            };
        }
        // A mask costs registers, and so gets a smaller tile.
        let (score, score_feature) = if has_mask { (0.607, 0.00066) } else { (0.356, 0.00136) };
        TileCosts {
            workers: multiprocessors,
            call: 4.0,
            clear: 5.5,
            split: 7.3,
            score,
            score_feature,
            masked_score: 0.87,
            ..TileCosts::FREE
        }
    }
}
