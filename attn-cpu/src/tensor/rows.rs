//! Blocks of rows: tiles of keys or values, where they are stored or after packing.

use std::marker::PhantomData;
use std::ops::Range;

use attn_api::DType;

use super::Row;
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
        starts.clear();
        self.append_to(starts);
        Self { starts, ..self }
    }

    #[inline(always)]
    fn append_to(&self, starts: &mut Vec<*const u8>) {
        let (mut next, stride) = (self.first.start, self.stride.expect("they are evenly spaced"));
        starts.extend((0..self.count).map(|_| {
            let start = next;
            next = next.wrapping_offset(stride);
            start
        }));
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

/// Rows of one tensor that may lie anywhere in it, as those of pages do.
#[derive(Default)]
pub(crate) struct RowList<'a> {
    first_block: Option<Rows<'a>>,
    starts: Vec<*const u8>,
}

impl<'a> RowList<'a> {
    /// Becomes these evenly spaced blocks, one after another.
    pub(crate) fn set(&mut self, blocks: impl Iterator<Item = Rows<'a>>) {
        self.starts.clear();
        self.first_block = None;
        for block in blocks {
            let form = |rows: &Rows<'_>| (rows.first.dtype, rows.first.len, rows.first.stride);
            assert!(form(self.first_block.get_or_insert(block)) == form(&block));
            block.append_to(&mut self.starts);
        }
    }

    pub(crate) fn rows(&self) -> Option<Rows<'_>> {
        let (block, count) = (self.first_block?, self.starts.len());
        let stride = block.stride.filter(|_| block.count == count);
        Some(Rows { first: block.first, count, stride, starts: &self.starts })
    }
}
