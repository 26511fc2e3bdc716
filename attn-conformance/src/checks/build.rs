//! Short ways to write the checks' cases.

use attn_api::DType;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::case::normal;
use crate::host_tensor::unravel;
use crate::{Case, HostTensor, Result, Shape};

/// The head size that most checks share.
pub(super) const D: usize = 64;
/// Three tiles of the largest size in use, 192 rows by 176 keys, the last of them partial.
pub(super) const LONG: usize = 397;

/// One sequence and one head.
pub(super) fn single(rows: usize, keys: usize) -> [usize; 6] {
    [1, 1, 1, rows, keys, D]
}

/// A tensor of up to four axes, from its four-axis indices.
pub(super) fn tensor(
    dtype: DType,
    shape: &[usize],
    mut value: impl FnMut([usize; 4]) -> f32,
) -> Result<HostTensor> {
    let mut sizes = [1; 4];
    sizes[4 - shape.len()..].copy_from_slice(shape);
    HostTensor::generate(dtype, shape, |place| value(unravel(place, sizes)))
}

pub(super) fn truths(shape: &[usize], keeps: impl Fn([usize; 4]) -> bool) -> Result<HostTensor> {
    tensor(DType::Bool, shape, |index| u8::from(keeps(index)).into())
}

pub(super) fn floats(values: &[f32]) -> Result<HostTensor> {
    HostTensor::from_f32(DType::F32, values, &[values.len()])
}

/// Seeded by its shape, as [`random`] is.
pub(crate) fn noise(dtype: DType, shape: &[usize], spread: f32) -> Result<HostTensor> {
    normal(dtype, shape, spread, &mut rng_for(shape))
}

/// A mask that keeps this share of its scores.
pub(super) fn coin_flips(dtype: DType, shape: &[usize], kept: f64) -> Result<HostTensor> {
    let mut rng = rng_for(shape);
    HostTensor::generate(dtype, shape, |_| u8::from(rng.random_bool(kept)).into())
}

/// Standard normal inputs, seeded by their shape.
pub(super) fn random(shape: impl Into<Shape>, dtype: DType) -> Result<Case> {
    let shape = shape.into();
    Case::random(shape, dtype, rng_for(shape.tensors().as_flattened()).random())
}

pub(super) fn rng_for(numbers: &[usize]) -> SmallRng {
    let seed =
        numbers.iter().fold(0_u64, |seed, &n| seed.wrapping_mul(1009).wrapping_add(n as u64));
    SmallRng::seed_from_u64(seed)
}

/// A function of `[batch, head, position, feature]`.
pub(super) type Values<'a> = &'a dyn Fn([usize; 4]) -> f32;

/// Inputs with these values, rounded. An fp8 tensor is scaled by a power of two to fit its range.
pub(super) fn given(
    shape: impl Into<Shape>,
    dtype: DType,
    values: [Values<'_>; 3],
) -> Result<Case> {
    let shapes = shape.into().tensors();
    let [q, k, v] = [0, 1, 2].map(|input| {
        let exact = tensor(DType::F32, &shapes[input], values[input])?;
        let largest = exact.values().fold(448.0, |most, value| value.abs().max(most));
        let scale =
            if dtype == DType::F8E4M3 { (largest / 448.0).log2().ceil().exp2() } else { 1.0 };
        let rounded = |place| (exact.value(place) / scale) as f32;
        let scales = HostTensor::generate(DType::F32, &[shapes[input][1]], |_| scale as f32)?;
        Result::<_>::Ok((HostTensor::generate(dtype, &shapes[input], rounded)?, scales))
    });
    let ((q, q_scale), (k, k_scale), (v, v_scale)) = (q?, k?, v?);
    let case = Case::new(q, k, v);
    Ok(if dtype == DType::F8E4M3 { case.input_scales([q_scale, k_scale, v_scale]) } else { case })
}

/// `Q = 0`, so that each output is the mean of the values that its row sees.
pub(super) fn averaging(
    shape: impl Into<Shape>,
    dtype: DType,
    value: impl Fn([usize; 4]) -> f32,
) -> Result<Case> {
    given(shape, dtype, [&|_| 0.0, &|_| 1.0, &value])
}

/// [`averaging`] with `V[j] = j`.
pub(super) fn ramp(shape: impl Into<Shape>, dtype: DType) -> Result<Case> {
    averaging(shape, dtype, |[_, _, key, _]| key as f32)
}

/// A copy of `original` with NaN at the chosen indices.
pub(super) fn with_nans(
    original: &HostTensor,
    is_nan: impl Fn([usize; 4]) -> bool,
) -> Result<HostTensor> {
    let value = |index| if is_nan(index) { f32::NAN } else { original.at(&index) as f32 };
    tensor(original.dtype(), original.shape(), value)
}

/// The running sums of `lens`, from 0.
pub(super) fn bounds(lens: &[usize]) -> Vec<usize> {
    (0..=lens.len()).map(|end| lens[..end].iter().sum()).collect()
}

impl Case {
    /// Puts NaN in every query, key, value and `d_out` row that no sequence or active head uses.
    pub(crate) fn with_garbage(mut self) -> Result<Self> {
        let unused = |tensor: &HostTensor, span: fn(&Self, usize) -> crate::reference::Span| {
            let [batch, _, positions, _] = tensor.four_axes();
            let mut is_unused = vec![true; batch * positions];
            for span in (0..self.sequences()).map(|sequence| span(&self, sequence)) {
                is_unused[span.batch * positions + span.start..][..span.len].fill(false);
            }
            with_nans(tensor, |[batch, _, position, _]| is_unused[batch * positions + position])
        };
        let d_out = self.options.d_out.as_ref();
        let d_out = d_out.map(|d_out| self.spoil_results(&unused(d_out, Self::queries)?));
        let d_out = d_out.transpose()?;
        (self.q, self.k, self.v) = (
            self.spoil_heads(&unused(&self.q, Self::queries)?)?,
            self.spoil_heads(&unused(&self.k, Self::keys)?)?,
            self.spoil_heads(&unused(&self.v, Self::keys)?)?,
        );
        self.options.d_out = d_out;
        Ok(self)
    }

    /// Puts NaN in each head of an input, or of an LSE, that no active query head reads.
    fn spoil_heads(&self, tensor: &HostTensor) -> Result<HostTensor> {
        let Some(active) = &self.options.active_heads else { return Ok(tensor.clone()) };
        let groups = active.chunks(active.len() / tensor.shape()[1]);
        let is_off: Vec<bool> = groups.map(|group| !group.contains(&true)).collect();
        with_nans(tensor, |index| is_off[index[5 - tensor.shape().len()]])
    }

    /// The same for an output, an LSE or their gradients, which have no such heads if compact.
    pub(crate) fn spoil_results(&self, tensor: &HostTensor) -> Result<HostTensor> {
        if self.options.is_compact { Ok(tensor.clone()) } else { self.spoil_heads(tensor) }
    }

    /// Declares that each row's scores are equal or far apart, so no error of theirs is allowed for.
    pub(super) fn with_separate_scores(mut self) -> Self {
        self.has_separate_scores = true;
        self
    }
}
