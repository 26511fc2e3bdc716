//! Which ways of copying a problem's tensors allow.

use attn_api::backend::{Operand, Problem};

use super::Pass;

/// Whether every row of every main tensor is a whole number of aligned 16-byte vectors.
pub(super) fn is_vectorised(pass: Pass<'_>) -> bool {
    let problem = pass.problem();
    let gradients =
        pass.backward().into_iter().flat_map(|b| b.d_inputs().iter().chain([b.d_out()]));
    [problem.q(), problem.k(), problem.v(), problem.out()]
        .into_iter()
        .chain(gradients)
        .all(has_vector_rows)
}

fn has_vector_rows(operand: &Operand) -> bool {
    let vector = 16 / operand.dtype().size();
    let [outer @ .., feature_stride] = operand.strides();
    feature_stride == 1
        && operand.alignment() == 16
        && operand.shape()[3].is_multiple_of(vector)
        && outer.iter().all(|stride| stride.unsigned_abs().is_multiple_of(vector))
}

/// What stops Hopper's copy engine and wgmma's registers from taking the problem.
pub(super) fn check_bulk_copies(problem: &Problem) -> Result<(), String> {
    let vector = 16 / problem.dtype().size();
    for size in [problem.head_size(), problem.value_size()] {
        if size > 256 || !size.is_multiple_of(vector) {
            return Err(format!(
                "takes head sizes that are multiples of {vector} up to 256, not {size}"
            ));
        }
    }
    let inputs = [problem.q(), problem.k(), problem.v()];
    if let Some(empty) = inputs.iter().find(|operand| operand.shape().contains(&0)) {
        return Err(format!("cannot map `{}`, which is empty", empty.name()));
    }
    if let Some(odd) =
        inputs.iter().chain([&problem.out()]).find(|operand| !has_vector_rows(operand))
    {
        return Err(format!(
            "needs each row of `{}` contiguous and aligned to 16 bytes",
            odd.name()
        ));
    }
    let is_mappable = |operand: &Operand| {
        let mut axes = operand.shape().into_iter().zip(operand.strides());
        axes.all(|(size, stride)| size == 1 || (1..1_i64 << 39).contains(&(stride as i64)))
    };
    match inputs.iter().find(|operand| !is_mappable(operand)) {
        Some(odd) => Err(format!("needs the strides of `{}` above 0 and below 2^39", odd.name())),
        None => Ok(()),
    }
}
