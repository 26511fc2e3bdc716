//! Which ways of copying a problem's tensors allow.

use attn_api::backend::Operand;

use super::Pass;

/// The tensors whose rows are heads or values.
fn main_tensors(pass: Pass<'_>) -> impl Iterator<Item = &Operand> {
    let problem = pass.problem();
    let gradients =
        pass.backward().into_iter().flat_map(|b| b.d_inputs().iter().chain([b.d_out()]));
    [problem.q(), problem.k(), problem.v(), problem.out()].into_iter().chain(gradients)
}

/// Whether every row of every main tensor is a whole number of aligned 16-byte vectors.
pub(super) fn is_vectorised(pass: Pass<'_>) -> bool {
    main_tensors(pass).all(has_vector_rows)
}

fn has_vector_rows(operand: &Operand) -> bool {
    let vector = 16 / operand.dtype().size();
    let [outer @ .., feature_stride] = operand.strides();
    feature_stride == 1
        && operand.alignment() == 16
        && operand.shape()[3].is_multiple_of(vector)
        && outer.iter().all(|stride| stride.unsigned_abs().is_multiple_of(vector))
}

pub(super) fn check_vector_rows(pass: Pass<'_>) -> Result<(), String> {
    match main_tensors(pass).find(|operand| !has_vector_rows(operand)) {
        Some(odd) => {
            Err(format!("needs each row of `{}` contiguous and aligned to 16 bytes", odd.name()))
        }
        None => Ok(()),
    }
}

/// What stops Hopper's copy engine and wgmma's registers from taking the problem.
pub(super) fn check_bulk_copies(pass: Pass<'_>) -> Result<(), String> {
    let problem = pass.problem();
    if problem.kv_scales().is_some() {
        return Err("cannot widen quantised keys".into());
    }
    // A copy must start where the swizzle does.
    if let Some(pages) = problem.pages().filter(|pages| !pages.page_size().is_multiple_of(8)) {
        return Err(format!("takes pages of a multiple of 8 keys, not {}", pages.page_size()));
    }
    let vector = 16 / problem.dtype().size();
    for size in [problem.head_size(), problem.value_size()] {
        if size > 256 || !size.is_multiple_of(vector) {
            return Err(format!(
                "takes head sizes that are multiples of {vector} up to 256, not {size}"
            ));
        }
    }
    let d_out = pass.backward().map(|problem| problem.d_out());
    let inputs = Vec::from_iter([problem.q(), problem.k(), problem.v()].into_iter().chain(d_out));
    if let Some(empty) = inputs.iter().find(|operand| operand.shape().contains(&0)) {
        return Err(format!("cannot map `{}`, which is empty", empty.name()));
    }
    check_vector_rows(pass)?;
    let is_mappable = |operand: &Operand| {
        let mut axes = operand.shape().into_iter().zip(operand.strides());
        axes.all(|(size, stride)| size == 1 || (1..1_i64 << 39).contains(&(stride as i64)))
    };
    match inputs.iter().find(|operand| !is_mappable(operand)) {
        Some(odd) => Err(format!("needs the strides of `{}` above 0 and below 2^39", odd.name())),
        None => Ok(()),
    }
}
