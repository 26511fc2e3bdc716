//! Seeded problems over all options together.
//!
//! A seed decides two things. Its [`Structure`], which is all that a GPU compiles a kernel for,
//! comes from the block of [`BLOCK`] seeds that it lies in. Lengths, strides, numbers and data come
//! from the seed itself.

mod expressions;
mod lengths;
mod structure;

use attn_api::{Capacity, DType, Feature, Features, Hints};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::case::{Paging, normal};
use crate::checks::sharing;
use crate::storage::Storage;
use crate::{Case, HostTensor, Result, Shape};
use lengths::Batch;
use structure::{Keys, Structure, Tile};

/// Neighbouring seeds that share their kernels.
pub(crate) const BLOCK: u64 = 50;

/// The tensors whose rows a kernel may load as whole vectors.
const MAIN_ROLES: [&str; 8] = ["q", "k", "v", "out", "d_out", "dq", "dk", "dv"];
const OTHER_ROLES: [&str; 12] = [
    "lse",
    "d_lse",
    "bias",
    "d_bias",
    "mask",
    "key_padding",
    "block_mask",
    "sinks",
    "d_sinks",
    "k_scales",
    "v_scales",
    "d_table_0",
];

/// A case, and how to run it.
pub(crate) struct Drawn {
    pub(crate) case: Case,
    /// Each pass takes the first hints that the backend can follow. The last ask for nothing.
    pub(crate) forward: Vec<Hints>,
    pub(crate) backward: Vec<Hints>,
    /// Whether the runs get a workspace of NaNs in place of their plans' own.
    pub(crate) lends_workspace: bool,
}

/// The problem of a seed, which uses only the listed features, and perhaps forces a family.
pub(crate) fn draw(seed: u64, features: &Features, families: &[&str]) -> Result<Drawn> {
    let structure = Structure::draw(seed / BLOCK, features);
    let rng = &mut SmallRng::seed_from_u64(seed);
    let has = |feature| features.has(feature);
    let batch = Batch::draw(rng, &structure, has(Feature::SequenceLengths), has(Feature::Ragged));

    let mut case = batch.describe(inputs(rng, &structure, &batch)?);
    case = expressions::add(case, rng, &structure, &batch)?;
    if has(Feature::Band) {
        case = add_band(case, rng, &batch);
    }
    case = add_named_options(case, rng, &structure, &batch)?;
    if structure.has_backward {
        case = case.random_d_out(rng.random())?;
        if structure.has_d_lse {
            let d_lse = normal(DType::F32, &case.out_shape()[..3], 4.0, rng)?;
            case = case.d_lse(d_lse);
        }
        case.has_frozen_options = structure.has_frozen_options;
    } else if rng.random_bool(0.15) {
        case = case.without_lse();
    }
    case = store(case, rng, &structure, &batch)?;

    let lends_workspace = rng.random_bool(0.7);
    let base = if lends_workspace { Hints::new().with_borrowed_workspace() } else { Hints::new() };
    let [forward, backward] = [false, true]
        .map(|is_backward| hints(rng, &structure, &case, &base, families, is_backward));
    Ok(Drawn { case, forward, backward, lends_workspace })
}

fn among<T: Copy>(rng: &mut SmallRng, options: &[T]) -> T {
    *options.choose(rng).expect("there is an option")
}

fn inputs(rng: &mut SmallRng, structure: &Structure, batch: &Batch) -> Result<Case> {
    let [q_batch, rows] = batch.queries.extent();
    let [kv_batch, keys] = batch.keys.extent();
    let sizes = |count, rows, keys| {
        Shape::new([count, batch.heads, batch.kv_heads, rows, keys, structure.head_size])
            .with_value_size(structure.value_size)
    };
    let mut case = Case::random(sizes(kv_batch, 0, keys), structure.dtype, rng.random())?;
    // From even weights, which count the keys, to peaked ones, which find each single key.
    let spread = among(rng, &[1.0, 1.0, 1.0, 0.0, 0.2, 3.0]);
    let spread = if structure.dtype == DType::F8E4M3 { 32.0 * spread } else { spread };
    case.q = normal(structure.dtype, &sizes(q_batch, rows, 0).tensors()[0], spread, rng)?;
    case.out_dtype = structure.out_dtype;
    Ok(case)
}

fn add_band(mut case: Case, rng: &mut SmallRng, batch: &Batch) -> Case {
    let bound = |rng: &mut SmallRng| match rng.random_range(0..10) {
        0 => among(rng, &[0, 1 << 31, i64::MAX]),
        _ => lengths::length(rng, batch.keys.longest() + 2) as i64,
    };
    case.options.causal = rng.random_bool(0.45);
    case.options.window_left = rng.random_bool(0.3).then(|| bound(rng));
    case.options.window_right = rng.random_bool(0.15).then(|| bound(rng));
    case
}

fn add_named_options(
    mut case: Case,
    rng: &mut SmallRng,
    structure: &Structure,
    batch: &Batch,
) -> Result<Case> {
    let Batch { sequences, heads, kv_heads, .. } = *batch;
    let (rows, keys) = (batch.queries.longest(), batch.keys.longest());
    let broadcast = |rng: &mut SmallRng| {
        let shape =
            [sequences, heads, rows, keys].map(|n| if rng.random_bool(0.35) { 1 } else { n });
        shape[among(rng, &[0, 0, 0, 0, 1, 2, 3])..].to_vec()
    };
    let flips = |rng: &mut SmallRng, dtype, shape: &[usize]| {
        let kept = among(rng, &[0.03, 0.5, 0.8, 0.97]);
        HostTensor::generate(dtype, shape, |_| u8::from(rng.random_bool(kept)).into())
    };

    let usual = (structure.head_size as f32).sqrt().recip();
    if structure.has_negative_scale {
        case = case.scale(usual * rng.random_range(-1.5..0.0));
    } else if rng.random_bool(0.3) {
        case = case.scale(usual * rng.random_range(0.1..2.5));
    }
    if structure.has_softcap {
        case = case.softcap(among(rng, &[0.5, 3.0, 30.0]));
    }
    if structure.has_alibi {
        case = case.alibi(&Vec::from_iter((0..heads).map(|_| rng.random_range(-0.01..0.2))));
    }
    if let Some(dtype) = structure.bias {
        let (shape, hidden) = (broadcast(rng), among(rng, &[f32::NEG_INFINITY, -1e4]));
        let (noise, holes) = (normal(dtype, &shape, 2.0, rng)?, among(rng, &[0.0, 0.0, 0.1, 0.9]));
        let value = |place| if rng.random_bool(holes) { hidden } else { noise.value(place) as f32 };
        case = case.bias(HostTensor::generate(dtype, &shape, value)?);
    }
    if let Some(dtype) = structure.mask {
        let shape = broadcast(rng);
        case = case.mask_tensor(flips(rng, dtype, &shape)?);
    }
    if let Some(dtype) = structure.key_padding {
        case = case.key_padding(flips(rng, dtype, &[sequences, keys])?);
    }
    if let Some((block, owner)) = structure.block_mask {
        let heads = [1, kv_heads, heads][owner];
        let shape =
            [among(rng, &[1, sequences]), heads, rows.div_ceil(block[0]), keys.div_ceil(block[1])];
        case = case.block_mask(flips(rng, DType::Bool, &shape)?, block);
    }
    if let Some(dtype) = structure.sinks {
        case = case.sinks(normal(dtype, &[heads], 3.0, rng)?);
    }
    if structure.has_dropout {
        case = case.dropout(among(rng, &[0.05, 0.3, 0.5, 0.9]), rng.random());
    }
    if structure.has_inactive_heads {
        let mut active = Vec::from_iter((0..heads).map(|_| rng.random_bool(0.6)));
        case.options.is_compact = rng.random_bool(0.4);
        active[rng.random_range(0..heads)] |= case.options.is_compact;
        case = case.active_heads(&active);
    }
    Ok(case)
}

/// Decides what the unused memory holds, and where the rest lies.
fn store(mut case: Case, rng: &mut SmallRng, structure: &Structure, batch: &Batch) -> Result<Case> {
    let page_size = match structure.keys {
        Keys::Paged(size) => Some(size),
        Keys::Dense | Keys::Ragged => None,
    };
    let has_unused = batch.queries.lens.is_some() || batch.keys.lens.is_some();
    // Only where the kernel stays the same: `k` is aligned, and some other tensor is not.
    let may_repeat = structure.has_vector_rows[1] && structure.has_vector_rows.contains(&false);
    let mut repeated = None;
    if let Some(page_size) = page_size.filter(|_| !batch.keys.is_ragged && rng.random_bool(0.25)) {
        let shared_keys = rng.random_range(0..=batch.keys.longest());
        case = sharing(case, Paging { page_size, shared_keys })?;
    } else if has_unused || structure.has_inactive_heads {
        case = case.with_garbage()?;
    } else if page_size.is_none() && may_repeat && rng.random_bool(0.2) {
        let axis = rng.random_range(0..3);
        case.k = case.k.gather(case.k.four_axes(), |mut index| {
            index[axis] = 0;
            Some(index)
        })?;
        repeated = Some(Storage::Repeated(axis));
    }
    if structure.has_values_in_keys {
        case = case.values_in_keys()?;
    }
    if let Some(dtype) = structure.codes {
        case = case.quantised(dtype)?;
    }
    if let (Some(page_size), None) = (page_size, case.options.paging) {
        case = case.paged(page_size);
    }

    let scattered = among(rng, &[0.0, 0.3, 0.3, 1.0]);
    for (role, has_vector_rows) in MAIN_ROLES.into_iter().zip(structure.has_vector_rows) {
        if !has_vector_rows || rng.random_bool(scattered) {
            case = case.stored(&[role], Storage::Scattered { seed: rng.random(), has_vector_rows });
        }
    }
    for role in OTHER_ROLES {
        if rng.random_bool(scattered) {
            let has_vector_rows = rng.random_bool(0.3);
            case = case.stored(&[role], Storage::Scattered { seed: rng.random(), has_vector_rows });
        }
    }
    Ok(repeated.into_iter().fold(case, |case, storage| case.stored(&["k"], storage)))
}

/// The hints for one pass, each with one demand fewer than the one before.
fn hints(
    rng: &mut SmallRng,
    structure: &Structure,
    case: &Case,
    base: &Hints,
    families: &[&str],
    is_backward: bool,
) -> Vec<Hints> {
    let mut all = vec![base.clone()];
    let mut demand = |add: &mut dyn FnMut(Hints) -> Hints| all.insert(0, add(all[0].clone()));
    if let Some(turn) = structure.family.filter(|_| !families.is_empty()) {
        demand(&mut |hints| hints.with_family(families[turn as usize % families.len()]));
    }
    if is_backward && structure.is_reproducible {
        demand(&mut Hints::with_determinism);
    } else if structure.is_reproducible && !structure.has_dropout {
        demand(&mut Hints::with_batch_invariance);
    }
    let is_listed = case.options.kv_lens.is_some() || case.options.paging.is_some();
    if structure.has_capacity && is_listed && !is_backward {
        let most = [case.sequences(), case.q.shape()[2], case.k.shape()[2]];
        let [sequences, queries, keys] = most.map(|size| size + rng.random_range(0..3));
        demand(&mut |hints| hints.with_capacity(Capacity::new(sequences, queries, keys)));
    }
    if rng.random_bool(0.4) {
        demand(&mut |hints| hints.with_splits(among(rng, &[1, 2, 2, 3, 4, 5, 7, 16])));
    }
    match structure.tile {
        Tile::Free => {}
        Tile::Fixed(rows, keys) => demand(&mut |hints| hints.with_tile(rows, keys)),
        Tile::Odd => {
            let [rows, keys] = [(); 2].map(|()| rng.random_range(1..70));
            // No GPU has a tile with an odd side, so none compiles for these.
            let [rows, keys] = if rng.random() { [rows | 1, keys] } else { [rows, keys | 1] };
            demand(&mut |hints| hints.with_tile(rows, keys));
        }
    }
    all
}
