//! Blocks of rows: tiles of keys or values, where they are stored or after packing.

use std::marker::PhantomData;
use std::ops::Range;

use attn_api::DType;

use super::{Input, Row};
use crate::element::with_element;
use crate::simd::{Simd, vectorized};

/// At least one row, all alike. They are evenly spaced, or listed one by one, or both.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    first: Row<'a>,
    count: usize,
    /// In bytes, if they are evenly spaced.
    stride: Option<isize>,
    /// Where each starts, or nothing if they are not listed.
    starts: &'a [*const u8],
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub(super) fn even(first: Row<'a>, count: usize, stride: isize) -> Self {
        Self { first, count, stride: Some(stride), starts: &[] }
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub(crate) fn dtype(&self) -> DType {
        self.first.dtype
    }

    /// Elements in each row.
    #[inline(always)]
    pub(crate) fn width(&self) -> usize {
        self.first.len
    }

    /// Bytes from one row to the next, if they are evenly spaced.
    #[inline(always)]
    pub(crate) fn stride(&self) -> Option<isize> {
        self.stride
    }

    /// Where each row starts. They must be listed.
    #[inline(always)]
    pub(crate) fn starts(&self) -> &'a [*const u8] {
        &self.starts[..self.count]
    }

    #[inline(always)]
    pub(crate) fn start(&self, row: usize) -> *const u8 {
        match self.stride {
            Some(stride) => self.first.start.wrapping_offset(row as isize * stride),
            None => self.starts[row],
        }
    }

    /// Whether each row is a whole number of vectors with no gaps.
    #[inline(always)]
    pub(crate) fn is_vectors<S: Simd>(&self) -> bool {
        self.first.stride == self.dtype().size() as isize && self.width().is_multiple_of(S::LANES)
    }

    #[inline(always)]
    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.count);
        let first = Row { start: self.start(rows.start), ..self.first };
        let (count, starts) = (rows.len(), self.starts.get(rows).unwrap_or_default());
        Self { first, count, starts, ..*self }
    }

    pub(crate) fn first_features(self, len: usize) -> Self {
        assert!(len <= self.width());
        Self { first: Row { len, ..self.first }, ..self }
    }

    /// The same rows, listed in `starts`.
    pub(crate) fn listed(self, starts: &'a mut Vec<*const u8>) -> Self {
        make_room(starts, self.count);
        space_evenly(
            starts,
            self.count,
            self.first.start,
            self.stride.expect("they are evenly spaced"),
        );
        Self { starts: &starts[..self.count], ..self }
    }

    /// Widens the rows into `out`, `stride` vectors apart, each padded with 0 to whole vectors.
    pub(crate) fn pack<S: Simd>(self, simd: S, out: &mut [S::Vector], stride: usize) -> Rows<'_> {
        let vectors = self.width().div_ceil(S::LANES);
        assert!(vectors <= stride && self.count * stride <= out.len());
        let rows = out.chunks_exact_mut(stride).take(self.count);
        with_element!(self.dtype(), T => vectorized!(simd, {
            for (index, out) in rows.enumerate() {
                Row { start: self.start(index), ..self.first }.widen::<S, T>(simd, out);
            }
        }));
        let first = Row {
            start: out.as_ptr().cast(),
            dtype: DType::F32,
            len: vectors * S::LANES,
            stride: size_of::<f32>() as isize,
            borrow: PhantomData,
        };
        Rows::even(first, self.count, (stride * size_of::<S::Vector>()) as isize)
    }
}

/// Neighbouring positions under one index on the first axis, which is a page or a batch entry.
pub(crate) type Run = (usize, Range<usize>);

/// Rows of one tensor that may lie anywhere in it, as those of pages do.
#[derive(Default)]
pub(crate) struct RowList<'a> {
    first_run: Option<Rows<'a>>,
    count: usize,
    /// Only the first `count` are rows.
    starts: Vec<*const u8>,
}

impl<'a> RowList<'a> {
    /// Becomes these runs of one head, one after another.
    pub(crate) fn set(&mut self, tensor: &Input<'a>, head: usize, runs: &[Run]) {
        self.first_run = runs.first().map(|(page, slots)| tensor.rows(*page, head, slots.clone()));
        self.count = runs.iter().map(|(_, slots)| slots.len()).sum();
        make_room(&mut self.starts, self.count);
        let ([pages, _, slots, _], strides, mut done) = (tensor.shape, tensor.strides, 0);
        for (page, run) in runs {
            assert!(*page < pages && run.end <= slots);
            let steps = [*page, head, run.start].into_iter().zip(strides);
            let offset = steps.map(|(index, stride)| index as isize * stride).sum();
            space_evenly(
                &mut self.starts[done..],
                run.len(),
                tensor.start.wrapping_offset(offset),
                strides[2],
            );
            done += run.len();
        }
    }

    #[inline]
    pub(crate) fn rows(&self) -> Option<Rows<'_>> {
        let (run, count) = (self.first_run?, self.count);
        let stride = run.stride.filter(|_| run.count == count);
        Some(Rows { first: run.first, count, stride, starts: &self.starts[..count] })
    }
}

/// Addresses that [`space_evenly`] writes at a time.
const GROUP: usize = 8;

fn make_room(starts: &mut Vec<*const u8>, count: usize) {
    if starts.len() < count + GROUP {
        starts.resize(count + GROUP, std::ptr::null());
    }
}

/// Lists `count` rows, and overwrites the rest of the last [`GROUP`].
#[inline(always)]
fn space_evenly(starts: &mut [*const u8], count: usize, mut first: *const u8, stride: isize) {
    for group in &mut starts.as_chunks_mut::<GROUP>().0[..count.div_ceil(GROUP)] {
        for start in group {
            (*start, first) = (first, first.wrapping_offset(stride));
        }
    }
}
