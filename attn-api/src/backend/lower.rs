//! Turns the named options into a scale, a band and two expressions, which is all that kernels see.

use std::ops::RangeInclusive;

use super::{Band, BlockMask, Problem};
use crate::expr::{Bool, F32, Handle, Slot, SlotId, Trace};
use crate::ir::Program;
use crate::{Attention, Error, Result};

/// Scales that a kernel can fold into its exponent with no overflow and no change of order.
const FOLDABLE_SCALES: RangeInclusive<f32> = 1.0 / (1_u64 << 40) as f32..=(1_u64 << 40) as f32;

pub(super) fn score<T>(
    attention: &Attention<T>,
    problem: &Problem,
) -> Result<(f32, Option<Program>)> {
    let options = &attention.options;
    check_score_options(attention, problem.q_heads())?;
    let scale = options.scale.unwrap_or_else(|| (problem.head_size() as f64).sqrt().recip() as f32);
    let folds_scale = FOLDABLE_SCALES.contains(&scale);
    let has_bias = attention.bound(SlotId::Bias).is_some();
    let has_named_change = has_bias || options.softcap.is_some() || options.alibi.is_some();
    if folds_scale && !has_named_change && options.scores.is_empty() {
        return Ok((scale, None));
    }

    let program = Trace::record(|at| {
        let mut score = if folds_scale { at.score() } else { at.score() * scale };
        if let Some(cap) = options.softcap {
            score = (score * cap.recip().min(f32::MAX)).tanh() * cap;
        }
        let bias = has_bias.then(|| Slot::<f32>::with_id(SlotId::Bias).for_score(at));
        if let Some(bias) = bias {
            score = score + bias;
        }
        if let Some(slopes) = &options.alibi {
            score = score - slopes.at(at.head()) * (at.q() - at.kv()).to_f32().abs();
        }
        for change in &options.scores {
            score = F32::wrap(at.0, at.0.inline(change, score.id()));
        }
        // Last, so that neither a NaN in the key nor a user's change can bring a hidden key back.
        let hidden = |bias| score.when(F32::ne(bias, at.constant(f32::NEG_INFINITY)), bias);
        bias.map_or(score, hidden).id()
    });
    program.check_size()?;
    Ok((if folds_scale { scale } else { 1.0 }, Some(program)))
}

fn check_score_options<T>(attention: &Attention<T>, heads: usize) -> Result<()> {
    let options = &attention.options;
    if let Some(scale) = options.scale.filter(|scale| !scale.is_finite()) {
        return Err(Error::option("scale", format!("{scale} is not finite")));
    }
    if let Some(cap) = options.softcap.filter(|cap| !(cap.is_finite() && *cap > 0.0)) {
        let reason =
            format!("{cap} is not finite and above 0; for no softcap, leave the option out");
        return Err(Error::option("softcap", reason));
    }
    let Some(slopes) = &options.alibi else { return Ok(()) };
    if slopes.len() != heads {
        return Err(Error::option("alibi", format!("{} slopes for {heads} heads", slopes.len())));
    }
    match slopes.values().iter().find(|slope| !slope.is_finite()) {
        Some(slope) => Err(Error::option("alibi", format!("a slope of {slope} is not finite"))),
        None => Ok(()),
    }
}

pub(super) fn mask<T>(
    attention: &Attention<T>,
    blocks: Option<BlockMask>,
) -> Result<(Band, Option<Program>)> {
    let options = &attention.options;
    let mut band = Band::OPEN;
    if options.causal {
        band.drop_upper(0);
    }
    if let Some(left) = options.window_left {
        band.raise_lower(-window_bound("window_left", left)?);
    }
    if let Some(right) = options.window_right {
        band.drop_upper(window_bound("window_right", right)?);
    }

    let slot = |id| attention.bound(id).map(|_| Slot::<bool>::with_id(id));
    let (dense, padding) = (slot(SlotId::Mask), slot(SlotId::KeyPadding));
    if options.masks.is_empty() && dense.is_none() && padding.is_none() && blocks.is_none() {
        return Ok((band, None));
    }
    let program = Trace::record(|at| {
        let parts = options.masks.iter().map(|mask| at.kept_by(mask));
        let parts = parts.chain(dense.map(|slot| slot.for_score(at)));
        let parts = parts.chain(padding.map(|slot| slot.for_key(at)));
        let parts = parts.chain(blocks.map(|blocks| blocks.keep(at)));
        parts.reduce(|a: Bool<'_>, b| a & b).expect("there is at least one mask").id()
    });
    program.check_size()?;
    let rest = band.absorb(program);
    rest.as_ref().map_or(Ok(()), Program::check_size)?;
    Ok((band, rest))
}

fn window_bound(option: &'static str, bound: i64) -> Result<i64> {
    if bound < 0 {
        let reason = format!("{bound} is below 0; for no bound on this side, leave the option out");
        return Err(Error::option(option, reason));
    }
    Ok(bound)
}
