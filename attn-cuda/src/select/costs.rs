//! What the forward kernels' times are made of, fitted to head tables on Hopper.

use attn_api::internal::TileCosts;

use super::{Family, Selection};

impl Selection {
    pub(crate) fn costs(&self, multiprocessors: usize) -> TileCosts {
        let has_mask = self.variant.has_mask();
        if self.variant.family == Family::Decode {
            // A few blocks can take all the memory's bandwidth, so there are no waves.
            return TileCosts {
                call: if has_mask { 9.1 } else { 8.3 },
                split: 1.3,
                merged_feature: 14.0,
                serial_feature: if has_mask { 11.7 } else { 4.3 },
                key_feature: 0.653,
                masked_score: 0.6,
                item_feature: 49.0,
                ..TileCosts::FREE
            };
        }
        // A mask costs registers, and so gets a smaller tile.
        let (score, score_feature, row_feature) =
            if has_mask { (0.29, 0.00193, 0.205) } else { (0.098, 0.00251, 0.0) };
        TileCosts {
            workers: multiprocessors,
            call: 4.0,
            clear: 6.1,
            split: 4.9,
            score,
            score_feature,
            masked_score: 0.45,
            row_feature,
            item_feature: 53.0,
            ..TileCosts::FREE
        }
    }
}
