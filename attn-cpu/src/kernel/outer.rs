//! The two products with rows in the lanes.
//!
//! Both are one micro-kernel of outer products: an element of a key or a value, broadcast, times
//! vectors of queries or weights. So keys and values are never transposed. Each product prefetches
//! a byte of the next tile for each element that it reads, so four panels cover a tile of f32.

use attn_api::DType;

use super::Lines;
use super::ahead::Ahead;
use crate::simd::{Simd, vectorized};
use crate::tensor::Rows;

/// Lines in a panel.
pub(super) const PANEL: usize = 3;
/// The most keys, or features, in a register tile. Lines leave room for a whole last tile.
pub(super) const BLOCK: usize = 8;

/// Calls `$function::<_, M, N>` for a register tile of `M` columns by `N = $lines` lines.
macro_rules! with_register_tile {
    ($lines:expr, $function:ident($($argument:expr),*)) => {
        match $lines {
            1 => $function::<S, BLOCK, 1>($($argument),*),
            2 if const { S::REGISTERS >= 32 } => $function::<S, BLOCK, 2>($($argument),*),
            2 => $function::<S, 4, 2>($($argument),*),
            _ if const { S::REGISTERS >= 32 } => $function::<S, BLOCK, PANEL>($($argument),*),
            _ => $function::<S, 4, PANEL>($($argument),*),
        }
    };
}

/// `scores[line][key] = sum(keys[key][feature] * queries[line][feature])`, for f32 keys.
pub(super) fn scores<S: Simd>(
    simd: S,
    lines: usize,
    queries: Lines<'_, S::Vector>,
    keys: Rows<'_>,
    features: usize,
    scores: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    with_register_tile!(lines, tiled_scores(simd, queries, keys, features, scores, ahead));
}

/// `out[line][feature] = out[line][feature] * rescale[line] + sum(values[key][feature] *
/// weights[line][key])`, for f32 values.
pub(super) fn accumulate<S: Simd>(
    simd: S,
    rescale: &[S::Vector],
    weights: Lines<'_, S::Vector>,
    values: Rows<'_>,
    out: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    with_register_tile!(
        rescale.len(),
        tiled_accumulate(simd, rescale, weights, values, out, ahead)
    );
}

fn tiled_scores<S: Simd, const M: usize, const N: usize>(
    simd: S,
    queries: Lines<'_, S::Vector>,
    keys: Rows<'_>,
    features: usize,
    scores: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    assert!(keys.dtype() == DType::F32 && keys.is_vectors::<S>() && features <= keys.width());
    let (start, stride) = (keys.start(0), keys.stride().expect("the keys are evenly spaced"));
    vectorized!(simd, {
        let queries = first_lines::<_, N>(&queries, features);
        let last = keys.count() - 1;
        for first in (0..=last).step_by(M) {
            ahead.advance(simd, M * keys.width());
            let key = |m: usize| start.wrapping_offset((first + m).min(last) as isize * stride);
            let columns = std::array::from_fn(|m| key(m).cast());
            // SAFETY: each column is a row of at least `features` neighbouring floats.
            let tile = unsafe { multiply::<S, M, N>(simd, columns, 1, queries) };
            for (line, sums) in tile.iter().enumerate() {
                let out = &mut scores.vectors[line * scores.stride + first..][..M];
                for (out, &sum) in out.iter_mut().zip(sums) {
                    *out = sum;
                }
            }
        }
    });
}

fn tiled_accumulate<S: Simd, const M: usize, const N: usize>(
    simd: S,
    rescale: &[S::Vector],
    weights: Lines<'_, S::Vector>,
    values: Rows<'_>,
    out: Lines<'_, S::Vector>,
    ahead: &mut Ahead<'_>,
) {
    assert!(values.dtype() == DType::F32 && values.is_vectors::<S>());
    vectorized!(simd, {
        let weights = first_lines::<_, N>(&weights, values.count());
        let start = values.start(0).cast::<f32>();
        let stride =
            values.stride().expect("the values are evenly spaced") / size_of::<f32>() as isize;
        let last = values.width() - 1;
        for first in (0..=last).step_by(M) {
            ahead.advance(simd, M * values.count());
            let feature = |m| if M <= S::LANES { first + m } else { last.min(first + m) };
            let columns = std::array::from_fn(|m| start.wrapping_add(feature(m)));
            // SAFETY: each column is one feature of `count` rows. It is inside the width, which is
            // a multiple of `LANES`, and so of any `M` that is not clamped.
            let tile = unsafe { multiply::<S, M, N>(simd, columns, stride, weights) };
            for (line, sums) in tile.iter().enumerate() {
                let (factor, out) = (rescale[line], &mut out.vectors[line * out.stride + first..]);
                for (out, &sum) in out[..M].iter_mut().zip(sums) {
                    *out = simd.mul_add(*out, factor, sum);
                }
            }
        }
    });
}

#[inline(always)]
fn first_lines<'a, V, const N: usize>(lines: &'a Lines<'_, V>, len: usize) -> [&'a [V]; N] {
    std::array::from_fn(|line| &lines.vectors[line * lines.stride..][..len])
}

/// `tile[n][m] = sum(columns[m][k * stride] * lines[n][k])`, over the length of the lines.
///
/// # Safety
///
/// The lines must have one length, and each column that many readable floats, `stride` apart.
#[inline(always)]
unsafe fn multiply<S: Simd, const M: usize, const N: usize>(
    simd: S,
    columns: [*const f32; M],
    stride: isize,
    lines: [&[S::Vector]; N],
) -> [[S::Vector; M]; N] {
    let mut tile = [[simd.zero(); M]; N];
    // Unrolled, it spends less on addresses, and is short enough for its end to be predicted.
    let len = lines[0].len();
    // SAFETY: each `k` is below the length that the caller vouches for.
    unsafe {
        for k in (0..len / 4).map(|four| 4 * four) {
            add_outer_product(simd, &mut tile, columns, stride, lines, k);
            add_outer_product(simd, &mut tile, columns, stride, lines, k + 1);
            add_outer_product(simd, &mut tile, columns, stride, lines, k + 2);
            add_outer_product(simd, &mut tile, columns, stride, lines, k + 3);
        }
        for k in len - len % 4..len {
            add_outer_product(simd, &mut tile, columns, stride, lines, k);
        }
    }
    tile
}

/// # Safety
///
/// As for [`multiply`], with `k` below the length.
#[inline(always)]
unsafe fn add_outer_product<S: Simd, const M: usize, const N: usize>(
    simd: S,
    tile: &mut [[S::Vector; M]; N],
    columns: [*const f32; M],
    stride: isize,
    lines: [&[S::Vector]; N],
    k: usize,
) {
    let mut vectors = [simd.zero(); N];
    for n in 0..N {
        // SAFETY: the caller vouches for element `k` of each line.
        vectors[n] = unsafe { *lines[n].get_unchecked(k) };
    }
    for m in 0..M {
        // SAFETY: and of each column.
        let element = simd.splat(unsafe { *columns[m].offset(k as isize * stride) });
        for n in 0..N {
            tile[n][m] = simd.pin(simd.mul_add(element, vectors[n], tile[n][m]));
        }
    }
}
