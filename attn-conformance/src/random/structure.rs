//! What a block of seeds shares: everything that may enter a kernel's key.

use attn_api::DType::{self, BF16, Bool, F8E4M3, F16, F32, I8, I32, I64};
use attn_api::{Feature, Features};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{MAIN_ROLES, among};

/// GPUs pick a kernel by the rows that share a sequence's keys, and change it between these.
const ROWS: [[usize; 2]; 5] = [[1, 4], [5, 8], [9, 16], [17, 32], [33, 64]];
const MANY_ROWS: [usize; 2] = [65, usize::MAX];

/// The fastest kernels take few kinds of problem, which chance alone would seldom give.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Aim {
    /// Many aligned rows of a narrow type.
    Prefill,
    /// Few aligned rows of a 16-bit type.
    Decode,
    Wide,
    Anything,
}

/// Blocks take these in turn. Their number shares no factor with any backend's number of families.
const AIMS: [Aim; 7] = {
    use Aim::*;
    [Prefill, Decode, Anything, Wide, Prefill, Decode, Anything]
};

#[derive(Clone, Copy)]
pub(super) enum Keys {
    Dense,
    Ragged,
    /// In pages of this size.
    Paged(usize),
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
    /// The fewest and the most query rows of a group of heads.
    pub(super) rows: [usize; 2],
    pub(super) keys: Keys,
    /// The type of quantised keys and values.
    pub(super) codes: Option<DType>,
    pub(super) has_values_in_keys: bool,
    /// For each main tensor, whether its rows are aligned runs of elements.
    pub(super) has_vector_rows: [bool; MAIN_ROLES.len()],

    pub(super) has_negative_scale: bool,
    pub(super) has_softcap: bool,
    pub(super) has_alibi: bool,
    pub(super) bias: Option<DType>,
    pub(super) mask: Option<DType>,
    pub(super) key_padding: Option<DType>,
    /// The block, and which has entries of its own: the batch, each group of heads or each head.
    pub(super) block_mask: Option<([usize; 2], usize)>,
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
    pub(super) family: Option<u64>,
    pub(super) tile: Tile,
    /// Whether to ask for batch invariance and for determinism.
    pub(super) is_reproducible: bool,
    pub(super) has_capacity: bool,
}

impl Structure {
    pub(super) fn draw(block: u64, features: &Features) -> Self {
        let (rng, aim) = (&mut SmallRng::seed_from_u64(!block), AIMS[block as usize % AIMS.len()]);
        // Every other block forces a family, each in turn.
        let family = (block % 2 == 1).then_some(block / 2);
        let has = |feature| features.has(feature);
        let listed = |mut dtypes: Vec<DType>| {
            dtypes.retain(|&dtype| Feature::for_inputs(dtype).is_some_and(has));
            Some(dtypes).filter(|dtypes| !dtypes.is_empty())
        };
        let dtypes = match aim {
            Aim::Prefill => listed(vec![F16, F16, F16, BF16, BF16, F8E4M3]),
            Aim::Decode => listed(vec![F16, BF16]),
            Aim::Wide => listed(vec![F32]),
            Aim::Anything => None,
        };
        let dtypes = dtypes.or_else(|| listed(vec![F32, F32, F16, F16, F16, BF16, BF16, F8E4M3]));
        let dtype = dtypes.map_or(F32, |dtypes| among(rng, &dtypes));

        let is_tidy = match aim {
            Aim::Prefill | Aim::Decode => true,
            Aim::Wide => rng.random(),
            Aim::Anything => rng.random_bool(0.25),
        };
        let has_vector_rows = MAIN_ROLES.map(|_| is_tidy || rng.random_bool(0.6));
        let size = |rng: &mut SmallRng| match rng.random_range(0..if is_tidy { 14 } else { 30 }) {
            0..9 => among(rng, &[16, 32, 64, 64, 128]),
            9..13 => 8 * rng.random_range(1..=16),
            13 => among(rng, &[160, 192, 256, 256, 320, 512, 576]),
            14 => among(rng, &[100, 129, 257]),
            _ => rng.random_range(1..=70),
        };
        let head_size = size(rng).min(features.max_head_size());
        let value_size = if rng.random_bool(0.25) { size(rng) } else { head_size };
        let value_size = value_size.min(features.max_head_size());

        // Few options keep to the fastest kernels, and many meet each other.
        let share = among(rng, &[0.0, 0.1, 0.1, 0.2, 0.3, 0.6]);
        let [training, serving] = match (aim, rng.random_range(0..6)) {
            _ if dtype == F8E4M3 => [0.0, 0.0],
            (Aim::Decode, 0..4) => [0.0, 0.7],
            (Aim::Decode, _) => [0.0, 0.0],
            (_, 0..3) => [1.0, 0.0],
            (_, 3 | 4) => [0.0, 0.7],
            _ => [0.0, 0.0],
        };
        let (float, integer) = ([F32, F32, F16, BF16], [Bool, Bool, I32, I64]);
        let [bias, sinks] = [(); 2].map(|()| among(rng, &float));
        let [mask, key_padding] = [(); 2].map(|()| among(rng, &integer));
        let tile_of_mask = [among(rng, &[1, 7, 16, 64, 128]), among(rng, &[3, 16, 50, 64, 128])];
        let (block_mask, codes) =
            ((tile_of_mask, rng.random_range(0..3)), among(rng, &[I8, F8E4M3]));
        let page_sizes = [8, 16, 16, 24, 64, 256, 1, 3, 7, 20, 300];
        let page_size = among(rng, &page_sizes[..if aim == Aim::Prefill { 6 } else { 11 }]);
        let [mask_form, score_form]: [u64; 2] = rng.random();
        let group = among(rng, &[1, 1, 1, 1, 2, 2, 3, 4, 4, 5, 7, 8, 16]);
        let has_many_rows = aim == Aim::Prefill || aim != Aim::Decode && rng.random_bool(0.6);
        let rows = if has_many_rows { MANY_ROWS } else { among(rng, &ROWS) };
        let out_dtype = if dtype == F8E4M3 { among(rng, &[F16, BF16]) } else { dtype };
        let fixed = Tile::Fixed(among(rng, &[16, 32, 64, 128]), among(rng, &[16, 32, 64, 128]));
        let tile = match rng.random_range(0..10) {
            0 => fixed,
            1..4 => Tile::Odd,
            _ => Tile::Free,
        };
        let [has_d_lse, has_frozen_options, is_reproducible] =
            [0.3, 0.2, 0.15].map(|share| rng.random_bool(share));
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
                (true, _) => Keys::Paged(page_size),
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
            family,
            tile,
            is_reproducible,
            has_capacity,
        }
    }
}
