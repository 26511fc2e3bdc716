//! How far a correct kernel may be from the exact result. docs/conformance.md derives each figure,
//! and tests/calibration.rs holds emulated kernels to them.

use attn_api::DType;

/// `2^-bits`.
pub(crate) const fn bits(bits: u32) -> f64 {
    1.0 / (1_u128 << bits) as f64
}

/// One rounding to f32, relative to the result.
pub(crate) const F32_ROUNDING: f64 = bits(24);
/// Folding the scale and `log2(e)` into one factor and applying it, relative to the score.
pub(crate) const EXPONENT: f64 = bits(22);
/// A softcap's tanh and the two products around it, relative to the result.
pub(crate) const SOFTCAP: f64 = bits(20);
/// A user's score change, relative to 1 plus the sizes of its input and result.
pub(crate) const SCORE_CHANGE: f64 = bits(19);
/// exp2 and the few products that make a weight again from its score and the LSE.
pub(crate) const RECOMPUTING: f64 = bits(20);
/// The `scale * sum |q k|` up to which [`Tolerance::for_files`] covers the rounding of scores.
/// Standard normal inputs give about `0.64 sqrt(D)`, which is 14 at the largest head size.
pub(crate) const ORDINARY_SCORE: f64 = 24.0;
/// From this size of LSE, a backward pass sums the row again.
pub(crate) const LARGE_LSE: f64 = attn_api::backend::LARGE_LSE as f64;

/// Rounding to a float type.
#[derive(Clone, Copy)]
pub(crate) struct Rounding {
    relative: f64,
    /// Half the spacing of the subnormals. Types with f32's range may flush far above theirs.
    absolute: f64,
}

impl Rounding {
    pub(crate) fn to(dtype: DType) -> Self {
        let (relative, absolute) = match dtype {
            DType::F16 => (bits(11), bits(25)),
            DType::BF16 => (bits(8), bits(100)),
            // Only weights are rounded to fp8, after a factor of 256.
            DType::F8E4M3 => (bits(4), bits(18)),
            _ => (F32_ROUNDING, bits(100)),
        };
        Self { relative, absolute }
    }

    /// The most that rounding changes a value of this size.
    pub(crate) fn error(self, size: f64) -> f64 {
        (self.relative * size).max(self.absolute)
    }

    /// Adds this rounding to the `error` that a value has before it.
    pub(crate) fn after(self, value: f64, error: f64) -> f64 {
        error + self.error(value.abs() + error)
    }
}

/// The error sources of one problem.
pub(crate) struct Tolerance {
    /// A dot product's error, relative to `sum |q k|`.
    pub(crate) dot: f64,
    /// Of the weights, before their product with the values.
    pub(crate) weight: Rounding,
    /// What each key adds to the error of the weighted sum, relative to its partial sums.
    per_key: f64,
    output: Rounding,
}

impl Tolerance {
    pub(crate) fn new(inputs: DType, output: DType, head_size: usize) -> Self {
        // Hopper sums fp8 products with about 13 mantissa bits.
        let (product, per_term) =
            if inputs == DType::F8E4M3 { (bits(12), bits(15)) } else { (bits(20), bits(25)) };
        Self {
            dot: product + per_term * head_size as f64,
            weight: Rounding::to(inputs),
            per_key: 2.0 * per_term,
            output: Rounding::to(output),
        }
    }

    /// The error of a weighted sum of `keys` values, relative to half of `sum p|v| + |y|`, which no
    /// partial sum exceeds. The first term covers exp2, split products, rescaling and the division.
    pub(crate) fn sum(&self, keys: usize) -> f64 {
        bits(19) + self.per_key * keys as f64
    }

    /// Adds the output's own rounding to the `error` of a value before it.
    pub(crate) fn output(&self, want: f64, error: f64) -> f64 {
        self.output.after(want, error)
    }

    /// The error of an LSE over `keys` exact scores.
    pub(crate) fn lse(want: f64, keys: usize) -> f64 {
        bits(18) * want.abs().max(1.0) + bits(25) * keys as f64
    }

    /// The `t` of `t * (|want| + rms(want))`, for expected values that carry their own rounding.
    pub(crate) fn for_files(dtype: DType) -> f64 {
        match dtype {
            DType::F32 => 2e-5,
            DType::F16 => 2e-3,
            _ => 1.6e-2,
        }
    }
}
