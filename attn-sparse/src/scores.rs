//! Ready-made score changes, for [`Attention::score`](attn_api::Attention::score).
//!
//! ```
//! use attn_api::{Attention, View};
//! use attn_sparse::scores;
//!
//! let attention = Attention::<View>::new()
//!     .score(scores::temperature(&[1.0, 0.7, 1.3])?)
//!     .score(scores::alibi(3)?);
//! # Ok::<(), attn_api::Error>(())
//! ```
//!
//! Their numbers and tables are data, so changing them never compiles a kernel.

use attn_api::Result;
use attn_api::expr::{Coords, F32, I32, Slot, Table};
use attn_api::limits::{MAX_HEADS, MAX_TABLE_LENGTH};

use crate::{check_limit, invalid};

/// A closure from a score and its coordinates to the new score.
pub trait ScoreChange: for<'t> Fn(F32<'t>, Coords<'t>) -> F32<'t> + Clone + Send + Sync {}

impl<F: for<'t> Fn(F32<'t>, Coords<'t>) -> F32<'t> + Clone + Send + Sync> ScoreChange for F {}

/// Gives a closure the signature that it would not infer.
fn change<F: for<'t> Fn(F32<'t>, Coords<'t>) -> F32<'t>>(closure: F) -> F {
    closure
}

fn reciprocal(option: &'static str, value: f32) -> Result<f32> {
    if !(value.is_finite() && value > 0.0) {
        return invalid(option, format!("{value} is not finite and above 0"));
    }
    Ok(value.recip().min(f32::MAX))
}

/// `cap * tanh(s / cap)`, for a finite `cap` above 0. Unlike
/// [`Attention::softcap`](attn_api::Attention::softcap), it can follow a bias or another change.
pub fn softcap(cap: f32) -> Result<impl ScoreChange> {
    let inverse = reciprocal("softcap", cap)?;
    Ok(change(move |score, _| (score * inverse).tanh() * cap))
}

/// Divides each query head's scores by its temperature, which is finite and above 0.
pub fn temperature(by_head: &[f32]) -> Result<impl ScoreChange + use<>> {
    let inverses = by_head.iter().map(|&value| reciprocal("temperature", value));
    let inverses = Table::new(inverses.collect::<Result<Vec<_>>>()?);
    Ok(change(move |score, at| score * inverses.for_head(at)))
}

/// Adds `-slope[h] * |p - j|`, with the [standard slopes](alibi_slopes).
pub fn alibi(heads: usize) -> Result<impl ScoreChange> {
    let slopes = Table::new(alibi_slopes(heads)?);
    Ok(change(move |score, at| score - slopes.for_head(at) * (at.q() - at.kv()).to_f32().abs()))
}

/// The slopes of ALiBi: `2^(-8h/n)` for `h` in `1..=n`, where `n` is the largest power of two up to
/// `heads`, and then every other slope of `2n` heads for the rest.
pub fn alibi_slopes(heads: usize) -> Result<Vec<f32>> {
    check_limit("the number of heads", heads, MAX_HEADS)?;
    let whole = heads.checked_ilog2().map_or(0, |bits| 1_usize << bits);
    let half_steps = (1..=whole).map(|head| 2 * head).chain((1..).step_by(2)).take(heads);
    Ok(half_steps.map(|steps| (-4.0 * steps as f64 / whole as f64).exp2() as f32).collect())
}

/// T5's buckets of relative position: one for each short distance, then logarithmically wider.
///
/// ```
/// use attn_api::{Attention, View};
/// use attn_sparse::scores::RelativeBuckets;
///
/// let weights = vec![0.0; 32 * 8]; // relative_attention_bias.weight, [buckets, heads]
/// let bias = RelativeBuckets::bidirectional(32, 128)?.bias(&weights)?;
/// let encoder = Attention::<View>::new().scale(1.0).score(bias);
/// # Ok::<(), attn_api::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RelativeBuckets {
    buckets: usize,
    max_distance: i32,
    /// By `j - p + max_distance`. A device's own logarithm could move a bucket's edge.
    by_distance: Table<i32>,
}

impl RelativeBuckets {
    /// An encoder's: half of the buckets are for keys after the query.
    pub fn bidirectional(buckets: usize, max_distance: usize) -> Result<Self> {
        Self::new(buckets, max_distance, true)
    }

    /// A decoder's: keys after the query share bucket 0. It hides nothing.
    pub fn unidirectional(buckets: usize, max_distance: usize) -> Result<Self> {
        Self::new(buckets, max_distance, false)
    }

    fn new(buckets: usize, max_distance: usize, is_bidirectional: bool) -> Result<Self> {
        check_limit("the greatest distance of relative buckets", max_distance, 1 << 24)?;
        let each_way = if is_bidirectional { buckets / 2 } else { buckets };
        let exact = each_way / 2;
        if exact == 0 || max_distance <= exact {
            let reason = format!(
                "{buckets} buckets give {exact} distances one each, which must be at least 1 and \
                 below the greatest distance, {max_distance}"
            );
            return invalid("RelativeBuckets", reason);
        }
        // Rounded to f32 at each step, as the reference is, since some distances lie exactly on an
        // edge. The logarithm goes through f64 so that every platform rounds it alike.
        let whole_range = (max_distance as f64 / exact as f64).ln() as f32;
        let one_way = |distance: usize| {
            if distance < exact {
                return distance;
            }
            let logarithm = f64::from(distance as f32 / exact as f32).ln() as f32;
            (exact + (logarithm / whole_range * (each_way - exact) as f32) as usize)
                .min(each_way - 1)
        };
        let before = (0..=max_distance).rev().map(one_way);
        let after =
            (1..=max_distance).map(|d| if is_bidirectional { each_way + one_way(d) } else { 0 });
        let by_distance = Table::new(before.chain(after).map(|bucket| bucket as i32));
        Ok(Self { buckets, max_distance: max_distance as i32, by_distance })
    }

    /// The bucket of a key at `j - p` from its query.
    pub fn bucket(&self, relative_position: i64) -> usize {
        let most = i64::from(self.max_distance);
        self.by_distance.values()[(relative_position.clamp(-most, most) + most) as usize] as usize
    }

    /// Adds `weights[bucket, head]`, from row-major host values. A score costs one table read.
    pub fn bias(&self, weights: &[f32]) -> Result<impl ScoreChange + use<>> {
        let (buckets, heads) = (self.buckets, weights.len() / self.buckets);
        if heads * buckets != weights.len() {
            let reason = format!("{} weights are not {buckets} for each head", weights.len());
            return invalid("RelativeBuckets", reason);
        }
        let (most, by_distance) = (self.max_distance, self.by_distance.values());
        let distances = by_distance.len();
        check_limit("the length of a table", heads.saturating_mul(distances), MAX_TABLE_LENGTH)?;
        let table = Table::new((0..heads).flat_map(|head| {
            by_distance.iter().map(move |&bucket| weights[bucket as usize * heads + head])
        }));
        Ok(change(move |score, at| {
            let centre = at.head_among(heads) * distances as i32 + most;
            score + table.at(centre + clamped_distance(at, most))
        }))
    }

    /// Adds `weights[bucket, head]`, from the `[buckets, heads]` tensor that is
    /// [bound](attn_api::Attention::bind) to `slot`. It may change from run to run of one plan,
    /// and [`Gradients::d_slot`](attn_api::Gradients::d_slot) trains it.
    pub fn bias_from(&self, slot: &Slot<f32>, heads: usize) -> impl ScoreChange + use<> {
        let (Self { buckets, max_distance, by_distance }, slot) = (self.clone(), *slot);
        change(move |score, at| {
            let bucket = by_distance.at(clamped_distance(at, max_distance) + max_distance);
            score + slot.at_in([buckets, heads], [bucket, at.head_among(heads)])
        })
    }
}

fn clamped_distance(at: Coords<'_>, most: i32) -> I32<'_> {
    (at.kv() - at.q()).clamp(-most, most)
}
