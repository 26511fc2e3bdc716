//! The arithmetic that only the backward pass does on lines of scores.

use super::rows::Statistics;
use crate::kernel::Lines;
use crate::kernel::softmax::Exponential;
use crate::simd::{CACHE_LINE, Simd, vectorized};

/// Keys in a register tile of [`add_to_keys`].
const KEYS: usize = 6;

/// Turns scores into weights, and the weights' gradients into the scores'.
pub(super) fn differentiate<S: Simd>(
    simd: S,
    unit: f32,
    statistics: &Statistics<S::Vector>,
    scores: &mut [S::Vector],
    gradients: &mut [S::Vector],
) {
    vectorized!(simd, {
        let (fours, rest) = scores.as_chunks_mut::<4>();
        let (four_gradients, other_gradients) = gradients.as_chunks_mut::<4>();
        for (scores, gradients) in fours.iter_mut().zip(four_gradients) {
            differentiate_some(simd, unit, *statistics, scores, gradients);
        }
        for (score, gradient) in rest.iter_mut().zip(other_gradients) {
            let [score, gradient] = [score, gradient].map(std::array::from_mut);
            differentiate_some(simd, unit, *statistics, score, gradient);
        }
    });
}

#[inline(always)]
fn differentiate_some<S: Simd, const N: usize>(
    simd: S,
    unit: f32,
    [minus_lse, maximum, factor, delta]: Statistics<S::Vector>,
    scores: &mut [S::Vector; N],
    gradients: &mut [S::Vector; N],
) {
    let mut shifted = *scores;
    for score in &mut shifted {
        *score = simd.mul_add(*score, simd.splat(unit), minus_lse);
    }
    let powers = Exponential::new(1.0).of(simd, shifted, maximum);
    for i in 0..N {
        scores[i] = simd.mul(powers[i], factor);
        gradients[i] = simd.mul(scores[i], simd.sub(gradients[i], delta));
    }
}

/// Takes the LSE off the scores, with the rounding that [`differentiate`] has.
pub(super) fn shift<S: Simd>(simd: S, unit: f32, minus_lse: &S::Vector, scores: &mut [S::Vector]) {
    vectorized!(simd, {
        for score in scores {
            *score = simd.mul_add(*score, simd.splat(unit), *minus_lse);
        }
    });
}

/// Multiplies gradients by slopes. A gradient of 0 stays 0, since a hidden key's slope may be NaN.
pub(super) fn chain<S: Simd>(simd: S, slopes: &[S::Vector], gradients: &mut [S::Vector]) {
    vectorized!(simd, {
        let gradients: &mut [f32] = bytemuck::cast_slice_mut(gradients);
        for (gradient, &slope) in gradients.iter_mut().zip(bytemuck::cast_slice::<_, f32>(slopes)) {
            *gradient = if *gradient == 0.0 { 0.0 } else { *gradient * slope };
        }
    });
}

/// `sums[key][feature] += sum(weights[row][key] * rows[row][feature])`, over the first `count` rows,
/// every key of `sums` and the first `vectors` vectors of features.
///
/// The weights have rows in their lanes and are broadcast one by one, so nothing is transposed.
pub(super) fn add_to_keys<S: Simd>(
    simd: S,
    [count, vectors]: [usize; 2],
    weights: &[&[S::Vector]],
    rows: Lines<'_, S::Vector>,
    sums: Lines<'_, S::Vector>,
) {
    let keys = sums.vectors.len() / sums.stride;
    assert!(vectors <= rows.stride.min(sums.stride) && count * rows.stride <= rows.vectors.len());
    assert!(weights[..count.div_ceil(S::LANES)].iter().all(|line| keys <= line.len()));
    vectorized!(simd, {
        // Built here, so that its fields stay in registers across each `pin`.
        let (rows, row_stride) = (&*rows.vectors, rows.stride);
        let product = Product::<S> { simd, count, vectors, weights, rows, row_stride };
        let mut sums = Lines { vectors: sums.vectors, stride: sums.stride };
        let mut key = 0;
        while key < keys {
            // SAFETY: the sizes were checked above, and each arm stays below `keys`.
            key += unsafe {
                match keys - key {
                    // Two keys alone have too few sums to fill the pipelines.
                    4 | 8 => product.add::<4>(key, &mut sums),
                    KEYS.. => product.add::<KEYS>(key, &mut sums),
                    2.. => product.add::<2>(key, &mut sums),
                    _ => product.add::<1>(key, &mut sums),
                }
            };
        }
    });
}

struct Product<'a, S: Simd> {
    simd: S,
    count: usize,
    vectors: usize,
    weights: &'a [&'a [S::Vector]],
    rows: &'a [S::Vector],
    row_stride: usize,
}

impl<S: Simd> Product<'_, S> {
    /// Adds to `M` keys from `key` on, and gives `M`.
    ///
    /// # Safety
    ///
    /// The sizes must be as [`add_to_keys`] checks them, with `key + M` keys or more.
    #[inline(always)]
    unsafe fn add<const M: usize>(&self, key: usize, sums: &mut Lines<'_, S::Vector>) -> usize {
        let mut vector = 0;
        while vector < self.vectors {
            // SAFETY: the caller vouches for the keys, and each arm stays below `vectors`.
            vector += unsafe {
                match self.vectors - vector {
                    4.. if const { S::REGISTERS >= 32 } => self.add_tile::<M, 4>(key, vector, sums),
                    2.. => self.add_tile::<M, 2>(key, vector, sums),
                    _ => self.add_tile::<M, 1>(key, vector, sums),
                }
            };
        }
        M
    }

    /// Adds to `N` vectors of each key, and gives `N`.
    ///
    /// # Safety
    ///
    /// As for [`add`](Self::add), with `vector + N` vectors or more.
    #[inline(always)]
    unsafe fn add_tile<const M: usize, const N: usize>(
        &self,
        key: usize,
        vector: usize,
        sums: &mut Lines<'_, S::Vector>,
    ) -> usize {
        let Self { simd, count, weights, rows, row_stride, .. } = *self;
        // The sums have left the level-1 cache since they were last added to.
        for m in 0..M {
            for n in (0..N).step_by(CACHE_LINE / size_of::<S::Vector>()) {
                let place = (key + m) * sums.stride + vector + n;
                simd.prefetch(sums.vectors.as_ptr().wrapping_add(place).cast());
            }
        }
        let mut tile = [[simd.zero(); N]; M];
        let starts = |row: usize| {
            // SAFETY: each of the `count` rows has a line.
            let line = unsafe { weights.get_unchecked(row / S::LANES) }.as_ptr().wrapping_add(key);
            let features = rows.as_ptr().wrapping_add(row * row_stride + vector);
            (line.cast::<f32>().wrapping_add(row % S::LANES), features)
        };
        // SAFETY: each is one of the `count` rows, and four that start on a multiple share a line.
        unsafe {
            // Only the main tiles run often enough to repay compiling an unrolled loop.
            let fours = if const { M >= 4 && N > 1 } { count / 4 } else { 0 };
            for four in 0..fours {
                let (weights, features) = starts(4 * four);
                add_row(simd, &mut tile, weights, features);
                add_row(simd, &mut tile, weights.add(1), features.add(row_stride));
                add_row(simd, &mut tile, weights.add(2), features.add(2 * row_stride));
                add_row(simd, &mut tile, weights.add(3), features.add(3 * row_stride));
            }
            for (weights, features) in (4 * fours..count).map(starts) {
                add_row(simd, &mut tile, weights, features);
            }
        }
        for (m, tile) in tile.iter().enumerate() {
            for (n, &term) in tile.iter().enumerate() {
                let place = (key + m) * sums.stride + vector + n;
                // SAFETY: `sums` has this key, and this vector is inside its stride.
                let sum = unsafe { sums.vectors.get_unchecked_mut(place) };
                *sum = simd.add(*sum, term);
            }
        }
        N
    }
}

/// Adds one row's features, times its weight for each key, to a register tile.
///
/// # Safety
///
/// `weights` must lead to `M` floats that are a vector apart, and `features` to `N` vectors.
#[inline(always)]
unsafe fn add_row<S: Simd, const M: usize, const N: usize>(
    simd: S,
    tile: &mut [[S::Vector; N]; M],
    weights: *const f32,
    features: *const S::Vector,
) {
    // SAFETY: the caller vouches for these vectors.
    let features: [S::Vector; N] = unsafe { *features.cast() };
    for (m, tile) in tile.iter_mut().enumerate() {
        // SAFETY: and for this weight.
        let weight = simd.splat(unsafe { *weights.add(m * S::LANES) });
        for n in 0..N {
            tile[n] = simd.pin(simd.mul_add(weight, features[n], tile[n]));
        }
    }
}
