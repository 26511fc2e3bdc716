//! What the forward kernels' times are made of, fitted to head tables on Hopper.

use attn_api::internal::TileCosts;

use super::{Family, Selection};

impl Selection {
    pub(crate) fn costs(&self, multiprocessors: usize) -> TileCosts {
        let has_mask = self.variant.has_mask();
        if self.variant.family == Family::Decode {
            // A few blocks can take all the memory's bandwidth, so there are no waves.
            return TileCosts {
                call: if has_mask { 6.93 } else { 8.39 },
                clear: 0.751,
                split: 3.1,
                merged_feature: 14.0,
                serial_feature: if has_mask { 22.5 } else { 8.54 },
                key_feature: 0.627,
                masked_score: 0.189,
                row_feature: 7.34,
                item_feature: 38.2,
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
