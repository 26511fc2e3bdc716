//! Rotates and quantises new rows into a cache's slots.

use attn_api::backend::host::LEAST_SCALE;
use attn_api::backend::{AppendCall, Rotation};
use attn_api::{Append, DType, Pairing, Result};

use super::for_each_row;
use crate::backend::NAME;
use crate::tensor::{Input, Output};

pub(crate) fn append(mut call: AppendCall<'_>) -> Result<()> {
    call.check_host(NAME)?;
    let problem = call.problem();
    let (slots, page_size) = (problem.slots(), problem.page_size());
    for (write, views) in problem.writes().iter().zip(call.writes()) {
        let shape = write.source().shape();
        let source = Input::new(views.source, write.source());
        let target = Output::of(views.target, write.target());
        let computed = views.computed_scales.zip(write.scales());
        let computed = computed.map(|(view, operand)| Output::of(view, operand));
        let fixed = views.fixed_scales.zip(write.scales());
        let fixed = fixed.map(|(view, operand)| Input::new(view, operand));
        let rotation = problem.rotation().filter(|_| write.is_rotated());

        for_each_row(shape, |from @ [batch, head, position], [row, _]| {
            let token = batch * shape[2] + position;
            let to = match slots[token] {
                _ if !write.is_pooled() => from,
                Append::SKIP => return,
                slot => [slot as usize / page_size, head, slot as usize % page_size],
            };
            source.read_row(from, row);
            if let Some(rotation) = rotation {
                rotate(row, rotation, token);
            }
            let mut scale = fixed.map(|scales| scales.get::<f32>([to[0], head, to[2], 0]));
            if let Some(scales) = &computed {
                let own = *scale.insert(scale_for(row, write.target().dtype()));
                // SAFETY: tokens have distinct slots, and each row is visited once.
                unsafe { scales.write_floats(to, &[own]) };
                if own.is_nan() {
                    row.fill(0.0);
                    scale = None;
                }
            }
            if let Some(inverse) = scale.map(f32::recip) {
                row.iter_mut().for_each(|value| *value *= inverse);
            }
            // SAFETY: as above.
            unsafe { target.write_floats(to, row) };
        });
    }
    Ok(())
}

fn rotate(row: &mut [f32], rotation: &Rotation, token: usize) {
    let pairs = rotation.width() / 2;
    let (row, turns) =
        (&mut row[rotation.start()..], &rotation.cos_sin()[token * pairs..][..pairs]);
    let turn = |a: &mut f32, b: &mut f32, &[cos, sin]: &[f32; 2]| {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    };
    match rotation.pairing() {
        Pairing::Halves => {
            let (firsts, seconds) = row.split_at_mut(pairs);
            firsts.iter_mut().zip(seconds).zip(turns).for_each(|((a, b), by)| turn(a, b, by));
        }
        Pairing::Neighbours => {
            row.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], by)| turn(a, b, by));
        }
    }
}

/// The scale that gives the row's largest value the largest code, or NaN if one is not finite.
fn scale_for(row: &[f32], codes: DType) -> f32 {
    // Sizes order as their bits do, with NaN on top, and a maximum of integers vectorises.
    let peak = row.iter().map(|value| value.abs().to_bits().cast_signed()).fold(0, i32::max);
    let peak = f32::from_bits(peak.cast_unsigned());
    let limit = codes.largest_code().expect("only pools of codes have scales");
    if peak.is_finite() { (peak * limit.recip()).max(LEAST_SCALE) } else { f32::NAN }
}
