//! The backward pass's kernels and their tiles: the queries or keys that a block holds, and the
//! others that it streams.

use attn_api::backend::Problem;

use super::{Family, Request, SWIZZLED_ROW_BYTES, Shape};

/// The gradients that one kernel of the backward pass gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Gives {
    Dq,
    DkAndDv,
    Dk,
    Dv,
}

impl Gives {
    pub(crate) fn dk(self) -> bool {
        matches!(self, Self::DkAndDv | Self::Dk)
    }

    pub(crate) fn dv(self) -> bool {
        matches!(self, Self::DkAndDv | Self::Dv)
    }
}

/// A family's kernels, in the order that they run.
pub(super) fn kernels(family: Family, problem: &Problem) -> &'static [Gives] {
    /// Beside more sums than this, a warpgroup has no registers for a tile.
    const MOST_FEATURES: usize = 320;
    match family == Family::Wgmma && problem.head_size() + problem.value_size() > MOST_FEATURES {
        true => &[Gives::Dq, Gives::Dk, Gives::Dv],
        false => &[Gives::Dq, Gives::DkAndDv],
    }
}

/// The hinted tile, or else the first of the family's that fits.
pub(super) fn choose(family: Family, gives: Gives, request: &Request<'_>) -> Option<Shape> {
    let problem = request.problem;
    let width = problem.head_size().max(problem.value_size());
    let tiles: &[_] = match family {
        Family::Wgmma => {
            &[(128, 128), (128, 96), (128, 80), (128, 64), (128, 48), (128, 32), (128, 16)]
        }
        Family::Decode => &[],
        Family::Plain => &[(4, 32)],
        Family::Mma if width <= 64 && request.is_plain() => {
            &[(64, 64), (64, 32), (32, 16), (16, 16)]
        }
        Family::Mma => &[(64, 32), (64, 16), (32, 16), (16, 16)],
        Family::Tf32 => &[(64, 16), (32, 16), (16, 16)],
    };
    let is_wanted =
        |tile: &&(usize, usize)| request.hints.tile().is_none_or(|hinted| hinted == **tile);
    tiles.iter().filter(is_wanted).find_map(|&(held, streamed)| match family {
        Family::Wgmma => wgmma(request, gives, held, streamed),
        Family::Decode => None,
        Family::Plain => Some(Shape::simple(held, streamed, held)),
        Family::Mma | Family::Tf32 => mma(request, held, streamed, width),
    })
}

fn wgmma(request: &Request<'_>, gives: Gives, held: usize, streamed: usize) -> Option<Shape> {
    /// The items and the barriers.
    const BOOKKEEPING_BYTES: usize = 1024;
    /// A streamed row's base, shift and delta.
    const TERMS_BYTES: usize = 12;
    let problem = request.problem;
    let (head, value) = (problem.head_size(), problem.value_size());
    let (summed, fragments) = match gives {
        Gives::Dq | Gives::Dk => (head, 2),
        Gives::DkAndDv => (head + value, 2),
        Gives::Dv => (value, 1),
    };
    let is_plain = problem.score().is_none() && problem.dropout().is_none();
    // Of the 240 that a thread has, less what the loop and any expression need.
    let most_registers = if is_plain { 208 } else { 176 };
    if (summed + fragments * streamed) / 2 > most_registers {
        return None;
    }

    let row_bytes = |features: usize| (2 * features).next_multiple_of(SWIZZLED_ROW_BYTES);
    let held_bytes =
        held * (row_bytes(head) + if gives == Gives::Dv { 0 } else { row_bytes(value) });
    let stage_bytes = streamed * (row_bytes(head) + row_bytes(value) + TERMS_BYTES);
    let mut shapes = (2..=4).rev().map(|stages| Shape {
        stages,
        shared_bytes: held_bytes + stages * stage_bytes + BOOKKEEPING_BYTES,
        ..Shape::simple(held, streamed, 4 + held / 16)
    });
    shapes.find(|shape| shape.shared_bytes <= request.shared_bytes)
}

fn mma(request: &Request<'_>, held: usize, streamed: usize, width: usize) -> Option<Shape> {
    /// The features of each gradient that one warp has registers for.
    const SLICE: usize = 128;
    /// A row's `RowTerms`.
    const TERMS_BYTES: usize = 16;
    let (problem, slices) = (request.problem, width.div_ceil(SLICE));
    let pitch = |features: usize| {
        slices * features.div_ceil(slices).next_multiple_of(16) * problem.dtype().size() + 16
    };
    let row_bytes = pitch(problem.head_size()) + pitch(problem.value_size()) + TERMS_BYTES;
    let fewest_stages = if held == 16 { 1 } else { 2 };
    let mut shapes = (fewest_stages..=2).rev().map(|stages| {
        let shared_bytes = (held + stages * streamed) * row_bytes;
        Shape { slices, stages, shared_bytes, ..Shape::simple(held, streamed, held / 16) }
    });
    shapes.find(|shape| shape.shared_bytes <= request.shared_bytes)
}
