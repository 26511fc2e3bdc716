//! The two products for a few rows, with features in the lanes.
//!
//! They read keys and values where they are stored, in their own type. Memory is the limit, so each
//! product prefetches what the next one reads.

use std::array::from_fn;

use super::Lines;
use super::ahead::Ahead;
use crate::element::{Element, with_element};
use crate::simd::{Simd, vectorized};
use crate::tensor::Rows;

/// Lines in a panel.
pub(super) const PANEL: usize = 4;

/// Calls `$function::<_, T, R, W>` for a register tile of `R = $rows` rows by `W` keys or vectors.
macro_rules! with_register_tile {
    ($dtype:expr, $rows:expr, $function:ident($($argument:expr),*)) => {
        if S::WIDENS_CHEAPLY {
            with_element!($dtype, T => with_register_tile!(@of T, $rows, $function($($argument),*)))
        } else {
            assert!($dtype == attn_api::DType::F32);
            with_register_tile!(@of f32, $rows, $function($($argument),*))
        }
    };
    (@of $T:ty, $rows:expr, $function:ident($($argument:expr),*)) => {
        match $rows {
            1 => $function::<S, $T, 1, 4>($($argument),*),
            2 => $function::<S, $T, 2, 4>($($argument),*),
            3 => $function::<S, $T, 3, 4>($($argument),*),
            _ if const { S::REGISTERS >= 32 } => $function::<S, $T, PANEL, 4>($($argument),*),
            _ => $function::<S, $T, PANEL, 2>($($argument),*),
        }
    };
}

/// `scores[row][key] = dot(queries[row], keys[key])`, for listed keys of whole vectors.
pub(super) fn scores<S: Simd>(
    simd: S,
    rows: usize,
    queries: Lines<'_, S::Vector>,
    keys: Rows<'_>,
    scores: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    assert!(keys.is_vectors::<S>());
    with_register_tile!(keys.dtype(), rows, tiled_scores(simd, queries, keys, scores, ahead));
}

/// `out[row] = out[row] * rescale[row] + sum(weights[row][key] * values[key])`, for listed
/// values of whole vectors.
pub(super) fn accumulate<S: Simd>(
    simd: S,
    rescale: &[S::Vector],
    weights: Lines<'_, S::Vector>,
    values: Rows<'_>,
    out: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    assert!(values.is_vectors::<S>());
    let (dtype, rows) = (values.dtype(), rescale.len());
    with_register_tile!(dtype, rows, tiled_accumulate(simd, rescale, weights, values, out, ahead));
}

/// # Safety
///
/// `row` must be the address of at least `index + 1` vectors' worth of `T`.
#[inline(always)]
unsafe fn load<S: Simd, T: Element>(simd: S, row: *const u8, index: usize) -> S::Vector {
    // SAFETY: the caller vouches for these elements.
    T::load(simd, unsafe {
        std::slice::from_raw_parts(row.cast::<T>().add(index * S::LANES), S::LANES)
    })
}

/// The bytes that one [`load`] reads.
const fn bytes<S: Simd, T>() -> usize {
    S::LANES * size_of::<T>()
}

/// Adds `factors[row] * vector` down one column of a register tile.
#[inline(always)]
fn add_products<S: Simd, const R: usize, const W: usize>(
    simd: S,
    tile: &mut [[S::Vector; W]; R],
    column: usize,
    factors: [S::Vector; R],
    vector: S::Vector,
) {
    for (sums, factor) in tile.iter_mut().zip(factors) {
        sums[column] = simd.pin(simd.mul_add(factor, vector, sums[column]));
    }
}

fn tiled_scores<S: Simd, T: Element, const R: usize, const W: usize>(
    simd: S,
    queries: Lines<'_, S::Vector>,
    keys: Rows<'_>,
    scores: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    vectorized!(simd, {
        let vectors = keys.width() / S::LANES;
        let queries: [_; R] = from_fn(|row| &queries.vectors[row * queries.stride..][..vectors]);
        let (stride, last) = (scores.stride * S::LANES, keys.count() - 1);
        let scores: &mut [f32] = bytemuck::cast_slice_mut(scores.vectors);
        let starts = keys.starts();
        for first in (0..=last).step_by(W) {
            let rows: [_; W] = from_fn(|w| starts[(first + w).min(last)]);
            let mut tile = [[simd.zero(); W]; R];
            unrolled!(for index in 0..vectors, { ahead.advance(simd, 4 * W * bytes::<S, T>()) } {
                // SAFETY: each query was cut to `vectors` vectors.
                let factors = from_fn(|row| unsafe { *queries[row].get_unchecked(index) });
                for (w, &row) in rows.iter().enumerate() {
                    // SAFETY: this is one of the keys, each of which is `vectors` vectors of `T`.
                    let key = unsafe { load::<S, T>(simd, row, index) };
                    add_products(simd, &mut tile, w, factors, key);
                }
            });
            let mut sums = [[0.0; W]; R];
            let fours = sums.as_flattened_mut().as_chunks_mut().0;
            for (sums, &four) in fours.iter_mut().zip(tile.as_flattened().as_chunks().0) {
                *sums = simd.sum_each(four);
            }
            for (row, sums) in sums.iter().enumerate() {
                scores[row * stride + first..][..W].copy_from_slice(sums);
            }
        }
    });
}

fn tiled_accumulate<S: Simd, T: Element, const R: usize, const W: usize>(
    simd: S,
    rescale: &[S::Vector],
    weights: Lines<'_, S::Vector>,
    values: Rows<'_>,
    mut out: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    vectorized!(simd, {
        let floats: &[f32] = bytemuck::cast_slice(weights.vectors);
        let weights: [_; R] =
            from_fn(|row| &floats[row * weights.stride * S::LANES..][..values.count()]);
        let vectors = values.width() / S::LANES;
        let whole = vectors - vectors % W;
        for first in (0..whole).step_by(W) {
            strip::<S, T, R, W>(simd, rescale, weights, values, first, out.from(0, first), ahead);
        }
        for first in whole..vectors {
            strip::<S, T, R, 1>(simd, rescale, weights, values, first, out.from(0, first), ahead);
        }
    });
}

/// Accumulates `W` vectors of each value, from its vector `first`.
#[inline(always)]
fn strip<S: Simd, T: Element, const R: usize, const W: usize>(
    simd: S,
    rescale: &[S::Vector],
    weights: [&[f32]; R],
    values: Rows<'_>,
    first: usize,
    out: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    assert!((first + W) * S::LANES <= values.width());
    assert!(weights.iter().all(|row| row.len() == values.count()));
    let (mut tile, starts) = ([[simd.zero(); W]; R], values.starts());
    unrolled!(for key in 0..values.count(), { ahead.advance(simd, 4 * W * bytes::<S, T>()) } {
        let mut factors = [simd.zero(); R];
        for row in 0..R {
            // SAFETY: each row has a weight for each value.
            factors[row] = simd.splat(unsafe { *weights[row].get_unchecked(key) });
        }
        for w in 0..W {
            // SAFETY: this is one of the values, and the vector is inside its width.
            let value = unsafe { load::<S, T>(simd, *starts.get_unchecked(key), first + w) };
            add_products(simd, &mut tile, w, factors, value);
        }
    });
    for (row, sums) in tile.iter().enumerate() {
        for (out, &sum) in out.vectors[row * out.stride..][..W].iter_mut().zip(sums) {
            *out = simd.mul_add(*out, rescale[row], sum);
        }
    }
}
