//! The two products for a few rows, with features in the lanes.
//!
//! They read keys and values where they are stored, in their own type. Memory is the limit, so each
//! product prefetches what the next one reads.
//!
//! There is a copy of each for every type and tile, so they are written for the compiler's sake
//! too: nothing is unrolled by hand, and what need not be copied is a function of its own.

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
            3 if const { S::REGISTERS < 32 && <$T>::WIDENS_IN_STEPS } => {
                $function::<S, $T, 3, 2>($($argument),*)
            }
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

/// Adds `factors[row] * vector` down one column of a register tile.
#[inline(always)]
fn add_products<S: Simd, const R: usize, const W: usize>(
    simd: S,
    tile: &mut [[S::Vector; W]; R],
    column: usize,
    factors: [S::Vector; R],
    vector: S::Vector,
) {
    for row in 0..R {
        tile[row][column] = simd.pin(simd.mul_add(factors[row], vector, tile[row][column]));
    }
}

fn tiled_scores<S: Simd, T: Element, const R: usize, const W: usize>(
    simd: S,
    queries: Lines<'_, S::Vector>,
    keys: Rows<'_>,
    scores: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    let vectors = keys.width() / S::LANES;
    let (queries, step) = (queries.starts::<S::Vector, R>(vectors), ahead.step(vectors));
    let (groups, last) = in_groups::<W>(keys.starts());
    let count = keys.count().div_ceil(W);
    let stride = scores.stride * S::LANES;
    let scores: &mut [f32] = bytemuck::cast_slice_mut(scores.vectors);
    let scores = scores[..(R - 1) * stride + count * W].as_mut_ptr();
    vectorized!(simd, {
        for group in 0..count {
            let keys = *groups.get(group).unwrap_or(&last);
            let (mut tile, mut sweep) = ([[simd.zero(); W]; R], ahead.sweep::<W>(step, keys[0]));
            for index in 0..vectors {
                sweep.turn::<S, T>(simd, index);
                let mut factors = [simd.zero(); R];
                for row in 0..R {
                    // SAFETY: each query has `vectors` vectors.
                    factors[row] = unsafe { *queries[row].add(index) };
                }
                for (w, &key) in keys.iter().enumerate() {
                    // SAFETY: this is one of the keys, each of which is `vectors` vectors of `T`.
                    let key = unsafe { load::<S, T>(simd, key, index) };
                    add_products(simd, &mut tile, w, factors, key);
                }
            }
            let (mut padded, mut sums) = ([[simd.zero(); 4]; PANEL], [[0.0; 4]; PANEL]);
            padded.as_flattened_mut()[..R * W].copy_from_slice(tile.as_flattened());
            for four in 0..const { (R * W).div_ceil(4) } {
                sums[four] = simd.sum_each(padded[four]);
            }
            for (row, &sums) in sums.as_flattened().as_chunks::<W>().0[..R].iter().enumerate() {
                // SAFETY: the scores were cut to end with the last group of the last row.
                unsafe { *scores.add(row * stride + group * W).cast() = sums };
            }
        }
    });
}

/// The whole groups, and the rest filled up with repeats of the last row.
fn in_groups<const W: usize>(starts: &[*const u8]) -> (&[[*const u8; W]], [*const u8; W]) {
    let (groups, rest) = starts.as_chunks();
    let mut last = [starts[starts.len() - 1]; W];
    last.iter_mut().zip(rest).for_each(|(to, &from)| *to = from);
    (groups, last)
}

fn tiled_accumulate<S: Simd, T: Element, const R: usize, const W: usize>(
    simd: S,
    rescale: &[S::Vector],
    weights: Lines<'_, S::Vector>,
    values: Rows<'_>,
    mut out: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    let (starts, vectors) = (values.starts(), values.width() / S::LANES);
    let (weights, step) = (weights.starts::<f32, R>(starts.len()), ahead.step(vectors));
    vectorized!(simd, {
        // Strips of `W` vectors of each value.
        let mut first = 0;
        while first + W <= vectors {
            let (mut tile, mut key) = ([[simd.zero(); W]; R], 0);
            while key < starts.len() {
                let mut sweep = ahead.sweep::<W>(step, starts[key]);
                let end = starts.len().min(key + vectors);
                while key < end {
                    sweep.turn::<S, T>(simd, key);
                    // SAFETY: each row has this value's weight, and the strip is inside its width.
                    unsafe { add::<S, T, R, W>(simd, &mut tile, weights, key, starts[key], first) };
                    key += 1;
                }
            }
            add_strip(simd, rescale, { tile }.as_flattened(), W, out.from(0, first));
            first += W;
        }
        while first < vectors {
            let mut tile = [[simd.zero(); 1]; R];
            for (key, &value) in starts.iter().enumerate() {
                // SAFETY: as above.
                unsafe { add::<S, T, R, 1>(simd, &mut tile, weights, key, value, first) };
            }
            add_strip(simd, rescale, { tile }.as_flattened(), 1, out.from(0, first));
            first += 1;
        }
    });
}

/// Adds `W` vectors of a value, from its vector `first`, to a register tile.
///
/// # Safety
///
/// The value must have those vectors of `T`, and each row of weights an element `key`.
#[inline(always)]
unsafe fn add<S: Simd, T: Element, const R: usize, const W: usize>(
    simd: S,
    tile: &mut [[S::Vector; W]; R],
    weights: [*const f32; R],
    key: usize,
    value: *const u8,
    first: usize,
) {
    let mut factors = [simd.zero(); R];
    for row in 0..R {
        // SAFETY: the caller vouches for this weight.
        factors[row] = simd.splat(unsafe { *weights[row].add(key) });
    }
    for w in 0..W {
        // SAFETY: and for this vector.
        add_products(simd, tile, w, factors, unsafe { load::<S, T>(simd, value, first + w) });
    }
}

/// Rescales `width` vectors of each row of `out`, and adds a register tile to them.
fn add_strip<S: Simd>(
    simd: S,
    rescale: &[S::Vector],
    tile: &[S::Vector],
    width: usize,
    out: Lines<'_, S::Vector>,
) {
    vectorized!(simd, {
        for (row, &factor) in rescale.iter().enumerate() {
            let out = &mut out.vectors[row * out.stride..][..width];
            for (out, &sum) in out.iter_mut().zip(&tile[row * width..]) {
                *out = simd.mul_add(*out, factor, sum);
            }
        }
    });
}
