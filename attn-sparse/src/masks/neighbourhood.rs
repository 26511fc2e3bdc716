use std::ops::Range;

use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords, I32};
use attn_api::limits::MAX_LENGTH;
use attn_api::{Coverage, Region, Result, SparseMask};

use super::per::{Numbers, Per, length_fault};
use super::{coverage, joined};
use crate::check_limit;

/// Keeps a box of keys around the query, in a row-major grid of `N` axes: 2 for an image, 3 for a
/// video.
///
/// Near an edge the box moves inward instead of shrinking, so every query sees as many keys. An
/// even window has its extra key before the query, and one larger than its axis covers it.
#[derive(Clone, Debug)]
pub struct Neighbourhood<const N: usize> {
    grid: [usize; N],
    window: [Numbers; N],
}

impl<const N: usize> Neighbourhood<N> {
    /// A box of the sizes in `window`. The grid has as many cells as each sequence has keys.
    pub fn new(grid: [usize; N], window: [impl Into<Per<usize>>; N]) -> Self {
        const { assert!(N > 0, "a grid has at least one axis") };
        Self { grid, window: window.map(Numbers::new) }
    }

    /// The cells in the axes from `axis` on.
    fn cells(&self, axis: usize) -> usize {
        self.grid[axis..].iter().fold(1, |cells, size| size.saturating_mul(cells))
    }

    fn coordinate<'t>(&self, position: I32<'t>, axis: usize) -> I32<'t> {
        let inner = if axis == 0 { position } else { position % self.cells(axis) as i32 };
        if axis == N - 1 { inner } else { inner / self.cells(axis + 1) as i32 }
    }

    /// Cuts a run of positions into at most `2N - 1` boxes.
    fn boxes(&self, mut run: Range<usize>) -> impl Iterator<Item = [Range<usize>; N]> {
        std::iter::from_fn(move || {
            let fits = |step: usize| run.start.is_multiple_of(step) && step <= run.len();
            let axis = (0..N).find(|&axis| fits(self.cells(axis + 1)))?;
            let (start, step) = (run.start, self.cells(axis + 1));
            let count = run.len().min(self.cells(axis) - start % self.cells(axis)) / step;
            run.start += count * step;
            let coordinate = |position, axis| position / self.cells(axis + 1) % self.grid[axis];
            Some(std::array::from_fn(|a| coordinate(start, a)..coordinate(run.start - 1, a) + 1))
        })
    }

    fn classify_boxes(
        &self,
        window: [usize; N],
        queries: &[Range<usize>; N],
        keys: &[Range<usize>; N],
    ) -> Coverage {
        let (mut any, mut all) = (true, true);
        for axis in 0..N {
            let (size, queries, keys) = (self.grid[axis], &queries[axis], &keys[axis]);
            let window = window[axis].min(size);
            let start = |query: usize| query.saturating_sub(window / 2).min(size - window);
            let (first, last) = (start(queries.start), start(queries.end - 1));
            any &= first < keys.end && keys.start < last + window;
            all &= last <= keys.start && keys.end <= first + window;
        }
        coverage(any, all)
    }
}

impl<const N: usize> SparseMask for Neighbourhood<N> {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let along = |axis: usize| {
            let size = self.grid[axis] as i32;
            let window = self.window[axis].at(at).min(size);
            let start = (self.coordinate(at.q(), axis) - (window >> 1)).clamp(0, size - window);
            let key = self.coordinate(at.kv(), axis);
            key.ge(start) & key.lt(start + window)
        };
        (1..N).fold(along(0), |inside, axis| inside & along(axis))
    }

    // Intervals lose the inner axes wherever a tile wraps around the grid's edge.
    fn classify(&self, region: &Region) -> Option<Coverage> {
        let Range { start, end } = region.positions();
        let positions = usize::try_from(start).ok()?..usize::try_from(end).ok()?;
        if positions.end.max(region.keys().end) > self.cells(0) {
            return None;
        }
        let distinct_heads = self.window.iter().map(|sizes| sizes.over(region).count()).max()?;
        joined(region.heads().take(distinct_heads).filter_map(|head| {
            let size = |sizes: &Numbers| sizes.of(region.sequence(), head..head + 1).next();
            let window = self.window.each_ref().map(|sizes| size(sizes).unwrap_or(0));
            joined(self.boxes(positions.clone()).flat_map(|queries| {
                self.boxes(region.keys())
                    .map(move |keys| self.classify_boxes(window, &queries, &keys))
            }))
        }))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let cells = self.cells(0);
        check_limit("the number of cells in a grid", cells, MAX_LENGTH)?;
        self.window.iter().try_for_each(|sizes| sizes.check_positive("Neighbourhood", problem))?;
        Numbers::new(cells).check_each("Neighbourhood", problem, length_fault)
    }
}
