//! What a job in bf16 may leave out.

use attn_api::DType;
use attn_api::backend::fusion::{Job, Level, Step};
use attn_api::ir::Scalar;

use super::route::Route;
use crate::fusion::accumulator::SHORT_VECTORS;
use crate::fusion::chain::codes;
use crate::simd::Simd;

/// Whether each NaN that the job can meet has a low half of 0, as a bf16's has. On x86-64 and ARM,
/// arithmetic gives an operand's NaN or the default one.
pub(super) fn has_short_nans(job: &Job) -> bool {
    let is_nan = |value: &Scalar| matches!(value, Scalar::F32(value) if value.is_nan());
    cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
        && job.input_types().iter().all(|&dtype| dtype == DType::BF16 || !dtype.is_float())
        && !job.parameters().iter().any(is_nan)
        && !job.program().steps().iter().any(|step| matches!(step, Step::Constant(x) if is_nan(x)))
}

/// Whether the points may be [dealt](crate::fusion::strip::Strip::load_dealt) in registers too.
/// Only chains may see them then, all on bf16 in place, and in strips that have no tail.
pub(super) fn all_deal<'r, 'a: 'r, S: Simd>(
    job: &Job,
    levels: &[Level],
    mut routes: impl Iterator<Item = &'r Route<'a>>,
) -> bool {
    let is_chained = |(index, step): (usize, &Step)| {
        levels[index] < Level::Point
            || matches!(step, Step::Read(..))
            || codes(job.program(), index).is_some()
    };
    let is_in_place = |route: &Route<'_>| {
        let is_bf16 = route.tensor.is_some_and(|place| place.dtype == DType::BF16);
        !route.jumps() && (route.strides[1] == 0 || route.strides[1] == 1 && is_bf16)
    };
    S::WIDENS_CHEAPLY
        && job.columns().is_multiple_of(SHORT_VECTORS * S::LANES)
        && job.program().steps().iter().enumerate().all(is_chained)
        && routes.all(is_in_place)
}
