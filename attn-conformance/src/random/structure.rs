//! What a block of seeds shares: everything that may enter a kernel's key.

use attn_api::DType::{self, BF16, Bool, F8E4M3, F16, F32, I8, I32, I64};
use attn_api::{Feature, Features};
use rand::Rng;
use rand::rngs::SmallRng;

use super::among;

/// The rows that share a sequence's keys, by which GPUs pick a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rows {
    Decode,
    Short,
    Long,
}

#[derive(Clone, Copy)]
pub(super) enum Keys {
    Dense,
    Ragged,
    /// In pages of one of these sizes.
    Paged(&'static [usize]),
}

#[derive(Clone, Copy)]
pub(super) enum Tile {
    Free,
    Fixed(usize, usize),
    /// Another for each seed.
    Odd,
}

pub(super) struct Structure {
    pub(super) dtype: DType,
    pub(super) out_dtype: DType,
    pub(super) head_size: usize,
    pub(super) value_size: usize,
    pub(super) group: usize,
    pub(super) rows: Rows,
    pub(super) keys: Keys,
    /// The type of quantised keys and values.
    pub(super) codes: Option<DType>,
    pub(super) has_values_in_keys: bool,
    /// Whether the features of the main tensors lie side by side, at aligned addresses.
    pub(super) has_vector_rows: bool,

    pub(super) has_negative_scale: bool,
    pub(super) has_softcap: bool,
    pub(super) has_alibi: bool,
    pub(super) bias: Option<DType>,
    pub(super) mask: Option<DType>,
    pub(super) key_padding: Option<DType>,
    /// The block, and whether each query head has its own.
    pub(super) block_mask: Option<([usize; 2], bool)>,
    /// The seeds of the expressions' forms.
    pub(super) mask_form: Option<u64>,
    pub(super) score_form: Option<u64>,
    pub(super) sinks: Option<DType>,
    pub(super) has_dropout: bool,
    pub(super) has_inactive_heads: bool,

    pub(super) has_backward: bool,
    pub(super) has_d_lse: bool,
    pub(super) has_frozen_options: bool,

    /// Picks among the backend's families.
    pub(super) family: Option<usize>,
    pub(super) tile: Tile,
    /// Whether to ask for batch invariance and for determinism.
    pub(super) is_reproducible: bool,
    pub(super) has_capacity: bool,
}

impl Structure {
    pub(super) fn draw(rng: &mut SmallRng, features: &Features) -> Self {
        let has = |feature| features.list().contains(&feature);
        let mut dtypes = vec![F32, F32, F32, F16, F16, F16, BF16, BF16, BF16, F8E4M3];
        dtypes.retain(|&dtype| Feature::for_inputs(dtype).is_some_and(has));
        let dtype = if dtypes.is_empty() { F32 } else { among(rng, &dtypes) };

        let size = |rng: &mut SmallRng| match rng.random_range(0..20) {
            0..9 => among(rng, &[16, 32, 64, 64, 128]),
            9..13 => 8 * rng.random_range(1..=16),
            13..19 => rng.random_range(1..=70),
            _ => among(rng, &[129, 160, 192, 256, 257, 320, 512, 576]),
        };
        let head_size = size(rng).min(features.max_head_size());
        let value_size = if rng.random_bool(0.25) { size(rng) } else { head_size };
        let value_size = value_size.min(features.max_head_size());

        // Few options keep to the fastest kernels, and many meet each other.
        let share = among(rng, &[0.0, 0.1, 0.1, 0.2, 0.3, 0.6]);
        let [training, serving] = match rng.random_range(0..3) {
            _ if dtype == F8E4M3 => [0.0, 0.0],
            0 => [1.0, 0.0],
            1 => [0.0, 0.7],
            _ => [0.0, 0.0],
        };
        let (float, integer) = ([F32, F32, F16, BF16], [Bool, Bool, I32, I64]);
        let [bias, sinks] = [(); 2].map(|()| among(rng, &float));
        let [mask, key_padding] = [(); 2].map(|()| among(rng, &integer));
        let block = [among(rng, &[1, 7, 16, 64, 128]), among(rng, &[3, 16, 50, 64, 128])];
        let (block_mask, codes) = ((block, rng.random()), among(rng, &[I8, F8E4M3]));
        let pages: &[usize] = among(rng, &[&[8, 16, 16, 64, 256], &[1, 3, 7, 20, 300]]);
        let [mask_form, score_form]: [u64; 2] = rng.random();
        let group = among(rng, &[1, 1, 1, 1, 2, 2, 3, 4, 4, 5, 7, 8, 16]);
        let rows = among(rng, &[Rows::Decode, Rows::Short, Rows::Long, Rows::Long]);
        let out_dtype = if dtype == F8E4M3 { among(rng, &[F16, BF16]) } else { dtype };
        let fixed = Tile::Fixed(among(rng, &[16, 32, 64, 128]), among(rng, &[16, 32, 64, 128]));
        let tile = among(rng, &[Tile::Free, Tile::Free, Tile::Free, fixed, Tile::Odd]);
        let family = rng.random_range(0..840);
        let [has_vector_rows, has_d_lse, has_frozen_options, is_forced, is_reproducible] =
            [0.75, 0.3, 0.2, 0.5, 0.15].map(|share| rng.random_bool(share));
        let [has_capacity, has_values_in_keys] =
            [0.2, 0.25].map(|share| rng.random_bool(share * serving));

        let mut uses = |feature, share: f64| rng.random_bool(share) && has(feature);
        Self {
            dtype,
            out_dtype,
            head_size,
            value_size,
            group: if has(Feature::GroupedHeads) { group } else { 1 },
            rows,
            keys: match (uses(Feature::Paged, serving), uses(Feature::Ragged, 0.25)) {
                (true, _) => Keys::Paged(pages),
                (_, true) => Keys::Ragged,
                _ => Keys::Dense,
            },
            codes: uses(Feature::QuantisedKeys, serving / 2.0).then_some(codes),
            has_values_in_keys: has_values_in_keys && value_size <= head_size,
            has_vector_rows,
            has_negative_scale: uses(Feature::ScoreExpression, share / 5.0),
            has_softcap: uses(Feature::ScoreExpression, share),
            has_alibi: uses(Feature::ScoreExpression, share),
            bias: uses(Feature::ScoreExpression, share).then_some(bias),
            mask: uses(Feature::MaskExpression, share / 1.5).then_some(mask),
            key_padding: uses(Feature::MaskExpression, share / 2.0).then_some(key_padding),
            block_mask: uses(Feature::MaskExpression, share / 2.0).then_some(block_mask),
            mask_form: uses(Feature::MaskExpression, share * 1.3).then_some(mask_form),
            score_form: uses(Feature::ScoreExpression, share).then_some(score_form),
            sinks: uses(Feature::Sinks, share).then_some(sinks),
            has_dropout: uses(Feature::Dropout, share / 1.5),
            has_inactive_heads: uses(Feature::InactiveHeads, share / 1.5),
            has_backward: uses(Feature::Backward, training),
            has_d_lse,
            has_frozen_options,
            family: is_forced.then_some(family),
            tile,
            is_reproducible,
            has_capacity,
        }
    }
}
