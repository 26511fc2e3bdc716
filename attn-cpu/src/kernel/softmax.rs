//! Hiding scores, and the online softmax, a line at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use attn_api::backend::Problem;

use super::{Lanes, Query};
use crate::simd::{self, Simd, vectorized};

/// The running maximum of a row that has seen nothing. It is finite, so that a hidden score less
/// the maximum is `-inf` and never NaN.
pub(super) const NO_MAXIMUM: f32 = f32::MIN;

/// The factor that turns the kernel's scores into the problem's. Without a score program the scale
/// is applied only after the maximum is taken off, where it costs nothing.
pub(super) fn score_unit(problem: &Problem) -> f32 {
    if problem.score().is_some() { 1.0 } else { problem.scale() }
}

/// `exp(unit * x)` for `x <= 0`, to 3 parts in 10^7 beyond the rounding of `unit * x`. It is exactly 1 at 0, keeps NaN, and is 0
/// below about 2^-125, so that no weight is a slow subnormal.
#[derive(Clone, Copy)]
pub(super) struct Exponential {
    to_base_2: f32,
    least: f32,
}

impl Exponential {
    /// Adding it leaves the nearest whole number, plus 126, in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 126.0;
    /// A minimax fit of `2^f` on `[-1/2, 1/2]`, highest power first.
    #[expect(clippy::approx_constant, reason = "the fit is near ln 2, but is not ln 2")]
    const POLYNOMIAL: [f32; 6] =
        [0.0013264699, 0.0096715335, 0.05550734, 0.24022242, 0.693147, 1.0];

    pub(super) fn new(unit: f32) -> Self {
        let to_base_2 = unit * LOG2_E;
        Self { to_base_2, least: -126.0 / to_base_2 }
    }

    /// Of each `score - maximum`. The steps of several are interleaved, since one alone is a chain
    /// too long for a processor to overlap with the next.
    #[inline(always)]
    pub(super) fn of<S: Simd, const N: usize>(
        self,
        simd: S,
        scores: [S::Vector; N],
        maximum: S::Vector,
    ) -> [S::Vector; N] {
        let (factor, rounder) = (simd.splat(self.to_base_2), simd.splat(Self::ROUNDER));
        let (mut rounded, mut fractions) = (scores, scores);
        for i in 0..N {
            let x = simd.max(simd.splat(self.least), simd.sub(scores[i], maximum));
            rounded[i] = simd.mul_add(x, factor, rounder);
            fractions[i] = simd.mul_add(x, factor, simd.sub(rounder, rounded[i]));
        }
        // The exponent field holds one too few, and is 0 at `least`; the polynomial is doubled.
        let mut powers = [simd.splat(2.0 * Self::POLYNOMIAL[0]); N];
        for coefficient in &Self::POLYNOMIAL[1..] {
            for i in 0..N {
                powers[i] =
                    simd.pin(simd.mul_add(powers[i], fractions[i], simd.splat(2.0 * coefficient)));
            }
        }
        for i in 0..N {
            powers[i] = simd.mul(powers[i], simd.shift_into_exponent(rounded[i]));
        }
        powers
    }
}

/// Turns a line's scores into weights, and updates its maximum and sum. Gives the factor for what
/// was accumulated before.
///
/// With keys in the lanes, every lane holds the row's maximum, and a part of its sum.
pub(super) fn update<S: Simd>(
    simd: S,
    lanes: Lanes,
    exponential: Exponential,
    scores: &mut [S::Vector],
    [maximum, sum]: [&mut S::Vector; 2],
    rescale: &mut S::Vector,
) {
    vectorized!(simd, {
        let (fours, rest) = scores.as_chunks_mut::<4>();
        let mut most = [*maximum; 4];
        for four in &*fours {
            for i in 0..4 {
                most[i] = simd.max(most[i], four[i]);
            }
        }
        let mut most = simd.max(simd.max(most[0], most[1]), simd.max(most[2], most[3]));
        for &score in &*rest {
            most = simd.max(most, score);
        }
        // A NaN may have replaced a larger score, but then the row's sum is NaN in any case.
        if lanes == Lanes::Keys {
            for _ in 0..S::LANES.ilog2() {
                let [low, high] = simd.interleave(most, most);
                most = simd.max(low, high);
            }
        }

        let mut added = simd.zero();
        for four in fours {
            *four = exponential.of(simd, *four, most);
            added =
                simd.add(added, simd.add(simd.add(four[0], four[1]), simd.add(four[2], four[3])));
        }
        for score in rest {
            [*score] = exponential.of(simd, [*score], most);
            added = simd.add(added, *score);
        }
        [*rescale] = exponential.of(simd, [*maximum], most);
        *sum = simd.mul_add(*sum, *rescale, added);
        *maximum = most;
    });
}

/// Hides the scores that are outside their row's band or past the tile. `scores` are the `steps`
/// of the line of `queries`, in a tile of `keys`.
pub(super) fn hide_outside_band<S: Simd>(
    simd: S,
    lanes: Lanes,
    queries: &[Query],
    keys: &Range<usize>,
    steps: &Range<usize>,
    scores: &mut [S::Vector],
) {
    let in_tile = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
    let last = queries.len() - 1;
    // Both ends of the band grow with the row, so every row sees the steps between these.
    let open = lanes.steps_touching::<S>(in_tile(queries[last].keys.start));
    let open = open.clamp(steps.start, steps.end);
    let close = lanes.steps_within::<S>(in_tile(queries[0].keys.end)).clamp(open, steps.end);
    if (open..close) == *steps {
        return;
    }
    vectorized!(simd, {
        // Each lane's bounds, as the first key of a step.
        let bound = |lane: usize, key: usize| {
            in_tile(key) as f32 - if lanes == Lanes::Keys { lane as f32 } else { 0.0 }
        };
        let start = simd::from_fn(|lane| bound(lane, queries[lane.min(last)].keys.start));
        let end = simd::from_fn(|lane| bound(lane, queries[lane.min(last)].keys.end));
        let hidden = simd.splat(f32::NEG_INFINITY);
        for edge in [steps.start..open, close..steps.end] {
            for step in edge {
                let key = simd.splat((step * lanes.keys_per_step::<S>()) as i32 as f32);
                let score = &mut scores[step - steps.start];
                *score = simd.if_less(key, start, hidden, simd.if_less(key, end, *score, hidden));
            }
        }
    });
}

/// Hides the scores whose lane of `kept` is 0.
pub(super) fn hide_masked<S: Simd>(simd: S, kept: &[S::Vector], scores: &mut [S::Vector]) {
    vectorized!(simd, {
        let scores: &mut [u32] = bytemuck::cast_slice_mut(scores);
        for (score, &kept) in scores.iter_mut().zip(bytemuck::cast_slice::<_, u32>(kept)) {
            *score = *score & kept | f32::NEG_INFINITY.to_bits() & !kept;
        }
    });
}

/// Multiplies by `factor` where the lane of `kept` is set, and by 0 elsewhere.
pub(super) fn drop_out<S: Simd>(simd: S, kept: &[S::Vector], factor: f32, line: &mut [S::Vector]) {
    vectorized!(simd, {
        let line: &mut [f32] = bytemuck::cast_slice_mut(line);
        for (value, &kept) in line.iter_mut().zip(bytemuck::cast_slice::<_, u32>(kept)) {
            *value *= f32::from_bits(factor.to_bits() & kept);
        }
    });
}

/// Multiplies a line, which starts at `first_step` of a tile, by each of that tile's keys' factors.
pub(super) fn scale_by_key<S: Simd>(
    simd: S,
    lanes: Lanes,
    factors: &[S::Vector],
    first_step: usize,
    line: &mut [S::Vector],
) {
    vectorized!(simd, {
        let floats: &[f32] = bytemuck::cast_slice(factors);
        for (step, value) in (first_step..).zip(line) {
            let factor =
                if lanes == Lanes::Keys { factors[step] } else { simd.splat(floats[step]) };
            *value = simd.mul(*value, factor);
        }
    });
}

/// The steps from the first that keeps anything to the last, if there are any.
pub(super) fn kept_steps<S: Simd>(simd: S, kept: &[S::Vector]) -> Option<Range<usize>> {
    vectorized!(simd, {
        let keeps = |step: &S::Vector| {
            simd::lanes(step).iter().fold(0, |any, lane| any | lane.to_bits()) != 0
        };
        let words: &[u32] = bytemuck::cast_slice(kept);
        if !keeps(&kept[0]) && words.iter().fold(0, |any, word| any | word) == 0 {
            return None;
        }
        Some(kept.iter().position(keeps)?..kept.iter().rposition(keeps)? + 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    fn weight(unit: f32, score: f32, maximum: f32) -> f32 {
        Exponential::new(unit).of(Portable::<1, 16>, [[score]], [maximum])[0][0]
    }

    #[test]
    fn weights_are_accurate_and_exact_at_both_ends() {
        for step in 0..=10_000 {
            let x = step as f32 * -1e-4;
            let error = f64::from(weight(1.0, x, 0.0)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3e-7, "{error} at {x}");
        }
        for unit in [2.0_f32.powi(-40), 0.125, 1.0, 2.0_f32.powi(40)] {
            assert_eq!(weight(unit, 1e30, 1e30), 1.0);
            assert_eq!(weight(unit, f32::NEG_INFINITY, NO_MAXIMUM), 0.0);
            assert_eq!(weight(unit, NO_MAXIMUM, f32::MAX), 0.0);
            assert!(weight(unit, f32::NAN, 0.0).is_nan());
        }
        assert!((8000..9000).all(|n| !weight(1.0, n as f32 * -0.01, 0.0).is_subnormal()));
    }
}
