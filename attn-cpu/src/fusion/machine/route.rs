//! A read or a write, with what every tile asks of it worked out once.

use std::cell::Cell;

use attn_api::backend::fusion::{Access, Job};

use super::Tile;
use crate::fusion::memory::{Place, locate};

pub(super) struct Route<'a> {
    pub(super) access: &'a Access,
    /// The tensor's first element. A position has none.
    pub(super) tensor: Option<Place>,
    /// The distances from row to row and along the last axis.
    pub(super) strides: [usize; 2],
    /// Those of the axes before the columns.
    pub(super) row_strides: &'a [usize],
    /// The sizes and strides of the column axes, if it jumps at the end of the last.
    jumps: Option<[&'a [usize]; 2]>,
    /// Whether it takes every other element, and another read takes those between. A tensor's gaps
    /// may be someone else's.
    pub(super) has_partner: bool,
    /// The element at the start of the tile's first row.
    pub(super) start: usize,
    /// The addresses whose pages were last woken.
    pub(super) awake: Cell<[usize; 2]>,
}

impl<'a> Route<'a> {
    pub(super) fn new(job: &'a Job, access: &'a Access, tensor: Option<Place>) -> Self {
        let row_axes = job.shape().len() - job.column_axes();
        let (shape, (row_strides, strides)) =
            (&job.shape()[row_axes..], access.strides().split_at(row_axes));
        let jumps = (1..shape.len()).any(|a| strides[a - 1] != strides[a].wrapping_mul(shape[a]));
        let is_partner = |other: &Access| {
            (other.tensor(), other.strides()) == (access.tensor(), access.strides())
                && other.offset().abs_diff(access.offset()) == 1
        };
        Self {
            access,
            tensor,
            strides: [row_strides[row_axes - 1], strides[shape.len() - 1]],
            row_strides,
            jumps: jumps.then_some([shape, strides]),
            has_partner: strides[shape.len() - 1] == 2 && job.reads().iter().any(is_partner),
            start: 0,
            awake: Cell::default(),
        }
    }

    pub(super) fn jumps(&self) -> bool {
        self.jumps.is_some()
    }

    /// The element at a column of the tile's first row, and how many of the tile's columns follow
    /// it evenly, itself included.
    #[inline(always)]
    pub(super) fn run_from(&self, tile: Tile, first: usize) -> (usize, usize) {
        let (column, left) = (tile.column + first, tile.columns - first);
        match self.jumps {
            Some([shape @ &[.., last], strides]) => {
                (locate(self.start, column, shape, strides), left.min(last - column % last))
            }
            _ => (self.start.wrapping_add(column.wrapping_mul(self.strides[1])), left),
        }
    }

    /// All the tile's runs: each one's first column in the tile, its element, and its length.
    pub(super) fn runs(&self, tile: Tile) -> impl Iterator<Item = (usize, usize, usize)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let first = (done < tile.columns).then_some(done)?;
            let (start, len) = self.run_from(tile, first);
            done += len;
            Some((first, start, len))
        })
    }

    /// An element of a write's output.
    #[inline(always)]
    pub(super) fn written(&self, element: usize) -> Place {
        self.tensor.expect("every write has an output").plus(element)
    }
}
