//! The backward pass's tiles: the queries or keys that a block holds, and the others that it streams.

use super::{Family, Request, Shape};

/// A row's `RowTerms` and `Row`.
const ROW_BOOKKEEPING_BYTES: usize = 24;

/// The features of each gradient that one warp has registers for.
const SLICE: usize = 128;

/// The hinted tile, or else the first of the family's that fits.
pub(super) fn choose(family: Family, request: &Request<'_>) -> Option<Shape> {
    let width = request.problem.head_size().max(request.problem.value_size());
    let tiles: &[_] = match family {
        Family::Plain => &[(4, 32)],
        Family::Mma if width <= 64 && request.is_plain() => {
            &[(64, 64), (64, 32), (32, 16), (16, 16)]
        }
        Family::Mma => &[(64, 32), (64, 16), (32, 16), (16, 16)],
        _ => &[(64, 16), (32, 16), (16, 16)],
    };
    let is_wanted =
        |tile: &&(usize, usize)| request.hints.tile().is_none_or(|hinted| hinted == **tile);
    tiles.iter().filter(is_wanted).find_map(|&(held, streamed)| match family {
        Family::Plain => Some(Shape::simple(held, streamed, held)),
        _ => mma(request, held, streamed, width.div_ceil(SLICE)),
    })
}

fn mma(request: &Request<'_>, held: usize, streamed: usize, slices: usize) -> Option<Shape> {
    let problem = request.problem;
    let pitch = |features: usize| {
        slices * features.div_ceil(slices).next_multiple_of(16) * problem.dtype().size() + 16
    };
    let row_bytes =
        pitch(problem.head_size()) + pitch(problem.value_size()) + ROW_BOOKKEEPING_BYTES;
    let fewest_stages = if held == 16 { 1 } else { 2 };
    let mut shapes = (fewest_stages..=2).rev().map(|stages| {
        let shared_bytes = (held + stages * streamed) * row_bytes;
        Shape { slices, stages, shared_bytes, ..Shape::simple(held, streamed, held / 16) }
    });
    shapes.find(|shape| shape.shared_bytes <= request.shared_bytes)
}
