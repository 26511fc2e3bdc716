//! The roundings of correct kernels, at the worst that their hardware is known for.

use attn_api::{DType, F8E4M3, bf16, f16};

/// How a kernel family computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// f32 throughout, summed in order and rounded to nearest.
    Scalar,
    /// Weights rounded to the inputs' type, and both products on truncating tensor cores.
    TensorCores,
    /// The same, keeping an old maximum until a weight would pass 2^8.
    LazyTensorCores,
}

impl Arithmetic {
    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::TensorCores => "tensor_cores",
            Self::LazyTensorCores => "lazy_tensor_cores",
        }
    }

    /// How far, in log2, a score may pass the maximum in use.
    pub fn slack(self, dtype: DType) -> f32 {
        // fp8 weights have spent that range on their factor of 256.
        if self == Self::LazyTensorCores && dtype != DType::F8E4M3 { 8.0 } else { 0.0 }
    }

    pub fn round_weight(self, weight: f32, dtype: DType) -> f32 {
        match dtype {
            _ if self == Self::Scalar => weight,
            DType::F16 => f16::from_f32(weight).to_f32(),
            DType::BF16 => bf16::from_f32(weight).to_f32(),
            DType::F8E4M3 => F8E4M3::from_f32(weight * 256.0).to_f32() / 256.0,
            _ => weight,
        }
    }

    /// `sum + a . b`.
    pub fn dot(self, sum: f32, a: &[f32], b: &[f32], dtype: DType) -> f32 {
        let in_steps = |terms: usize, step: fn(f32, &[f32], &[f32]) -> f32| {
            a.chunks(terms).zip(b.chunks(terms)).fold(sum, |sum, (a, b)| step(sum, a, b))
        };
        match dtype {
            _ if self == Self::Scalar => a.iter().zip(b).fold(sum, |sum, (a, b)| sum + a * b),
            DType::F32 => in_steps(8, three_tf32_steps),
            DType::F8E4M3 => in_steps(32, |sum, a, b| truncating_step(sum, a, b, 13, 13)),
            _ => in_steps(16, |sum, a, b| truncating_step(sum, a, b, 24, 23)),
        }
    }
}

/// One tensor-core step: exact products, each cut to `term_bits` below the leading bit of the
/// largest, and a sum cut to `sum_bits` of mantissa. Both cuts are toward zero.
fn truncating_step(sum: f32, a: &[f32], b: &[f32], term_bits: u64, sum_bits: u32) -> f32 {
    let terms = a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).chain([sum.into()]);
    let exponent = terms.clone().map(|term| term.abs().to_bits()).max().unwrap_or(0) >> 52;
    if exponent == 0 || exponent == 0x7ff {
        return terms.sum::<f64>() as f32;
    }
    let unit = f64::from_bits((exponent - term_bits) << 52);
    let per_unit = unit.recip();
    let total = terms.map(|term| (term * per_unit) as i64).sum::<i64>() as f64 * unit;
    f64::from_bits(total.to_bits() & !0 << (52 - sum_bits)) as f32
}

fn three_tf32_steps(sum: f32, a: &[f32], b: &[f32]) -> f32 {
    let split = |values: &[f32]| {
        let (mut high, mut low) = ([0.0; 8], [0.0; 8]);
        for (index, &value) in values.iter().enumerate() {
            high[index] = to_tf32(value);
            low[index] = to_tf32(value - high[index]);
        }
        (high, low)
    };
    let ((a_high, a_low), (b_high, b_low)) = (split(a), split(b));
    let products = [(a_low, b_high), (a_high, b_low), (a_high, b_high)];
    products.iter().fold(sum, |sum, (a, b)| truncating_step(sum, a, b, 24, 23))
}

/// Drops all but 10 bits of the mantissa.
pub fn to_tf32(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & !0 << 13)
}

/// Moves a function's exact result by up to `ulps`, in a direction that depends on its bits.
pub fn off_by(ulps: u32, exact: f32) -> f32 {
    if !exact.is_normal() || exact == 1.0 {
        return exact;
    }
    let shift = (exact.to_bits().wrapping_mul(0x9e37_79b9) >> 16) % (2 * ulps + 1);
    f32::from_bits(exact.to_bits() + shift - ulps)
}
