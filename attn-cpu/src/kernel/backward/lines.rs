//! The arithmetic that only the backward pass does on lines of scores.

use super::rows::Statistics;
use crate::kernel::Lines;
use crate::kernel::softmax::Exponential;
use crate::simd::{Simd, vectorized};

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

/// `sums[key][feature] += sum(weights[row][key] * rows[row][feature])`, over the `count` rows of a
/// panel, every key of `sums` and the first `vectors` vectors of features.
///
/// The weights have rows in their lanes and are broadcast one by one, so nothing is transposed.
pub(super) fn add_to_keys<S: Simd>(
    simd: S,
    [count, vectors]: [usize; 2],
    weights: Lines<'_, S::Vector>,
    rows: Lines<'_, S::Vector>,
    sums: Lines<'_, S::Vector>,
) {
    let keys = sums.vectors.len() / sums.stride;
    assert!(vectors <= rows.stride.min(sums.stride) && count * rows.stride <= rows.vectors.len());
    assert!(keys <= weights.stride);
    assert!(count.div_ceil(S::LANES) * weights.stride <= weights.vectors.len());
    let product = Product::<S> { simd, count, vectors, weights: &weights, rows: &rows };
    let mut sums = sums;
    vectorized!(simd, {
        let mut key = 0;
        while key < keys {
            // SAFETY: the sizes were checked above, and each arm stays below `keys`.
            key += unsafe {
                match keys - key {
                    KEYS.. => product.add::<KEYS>(key, &mut sums),
                    4.. => product.add::<4>(key, &mut sums),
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
    weights: &'a Lines<'a, S::Vector>,
    rows: &'a Lines<'a, S::Vector>,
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
        let (simd, weights, rows) = (self.simd, self.weights, self.rows);
        let mut tile = [[simd.zero(); N]; M];
        let mut row = rows.vectors.as_ptr().wrapping_add(vector);
        for line in 0..self.count.div_ceil(S::LANES) {
            let first = weights.vectors.as_ptr().wrapping_add(line * weights.stride + key);
            let lanes = S::LANES.min(self.count - line * S::LANES);
            unrolled!(for lane in 0..lanes, {} {
                // SAFETY: this is one of the `count` rows, which has these vectors.
                let features: [_; N] = std::array::from_fn(|n| unsafe { *row.add(n) });
                row = row.wrapping_add(rows.stride);
                for (m, tile) in tile.iter_mut().enumerate() {
                    // SAFETY: the line has this key, and `lane` is inside its vector.
                    let weight = simd.splat(unsafe { *first.add(m).cast::<f32>().add(lane) });
                    for n in 0..N {
                        tile[n] = simd.pin(simd.mul_add(weight, features[n], tile[n]));
                    }
                }
            });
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
