//! Strided host tensors, read and written a row at a time.
//!
//! Every index is checked against the shape here, once for a row or a block of rows.

mod output;
mod rows;

use std::marker::PhantomData;
use std::ops::Range;

use attn_api::backend::Operand;
use attn_api::{DType, View};

use crate::element::{Element, with_element};
use crate::simd::{CACHE_LINE, Simd};
pub(crate) use output::Output;
pub(crate) use rows::{RowList, Rows, Run};

/// A tensor that a call reads.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    start: *const u8,
    dtype: DType,
    shape: [usize; 4],
    /// In bytes.
    strides: [isize; 4],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it is a shared borrow of plain numbers, as the `View` that it comes from is.
unsafe impl Sync for Input<'_> {}

impl<'a> Input<'a> {
    /// `operand` is the call's description of `view`.
    pub(crate) fn new(view: View<'a>, operand: &Operand) -> Self {
        let start = view.host_ptr().expect("a call holds only tensors that its backend reaches");
        Self::at(start, operand)
    }

    fn at(start: *const u8, operand: &Operand) -> Self {
        let dtype = operand.dtype();
        let strides = operand.strides().map(|stride| stride * dtype.size() as isize);
        Self { start, dtype, shape: operand.shape(), strides, borrow: PhantomData }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    /// The address of an element, with each index clamped into its axis.
    #[inline(always)]
    fn address(&self, index: [usize; 4]) -> *const u8 {
        let step =
            |axis: usize| index[axis].min(self.shape[axis] - 1) as isize * self.strides[axis];
        self.start.wrapping_offset(step(0) + step(1) + step(2) + step(3))
    }

    /// One element, with each index clamped into its axis.
    #[inline(always)]
    pub(crate) fn get<T: bytemuck::Pod>(&self, index: [usize; 4]) -> T {
        assert!(size_of::<T>() == self.dtype.size() && self.shape.iter().all(|&size| size > 0));
        // SAFETY: a clamped index is an element, and views are aligned for their type.
        unsafe { self.address(index).cast::<T>().read() }
    }

    /// [`get`](Self::get), from any float type.
    pub(crate) fn float(&self, index: [usize; 4]) -> f32 {
        with_element!(self.dtype, T => self.get::<T>(index).widen())
    }

    /// At most `len` elements along `axis`, and at least one, from a clamped index.
    #[inline(always)]
    pub(crate) fn along(&self, axis: usize, index: [usize; 4], len: usize) -> Row<'a> {
        assert!(self.shape.iter().all(|&size| size > 0));
        let len = len.min(self.shape[axis].saturating_sub(index[axis])).max(1);
        let (start, stride) = (self.address(index), self.strides[axis]);
        Row { start, dtype: self.dtype, len, stride, borrow: PhantomData }
    }

    /// Some positions of one head. There is at least one.
    #[inline(always)]
    pub(crate) fn rows(&self, batch: usize, head: usize, positions: Range<usize>) -> Rows<'a> {
        assert!(batch < self.shape[0] && head < self.shape[1]);
        assert!(positions.start < positions.end && positions.end <= self.shape[2]);
        let first = self.along(3, [batch, head, positions.start, 0], self.shape[3]);
        Rows::even(first, positions.len(), self.strides[2])
    }

    /// The features of one position.
    #[inline(always)]
    fn row(&self, [batch, head, position]: [usize; 3]) -> Row<'a> {
        assert!(batch < self.shape[0] && head < self.shape[1] && position < self.shape[2]);
        self.along(3, [batch, head, position, 0], self.shape[3])
    }

    /// Widens the features of one position into the start of `out`, with no family's vectors.
    pub(crate) fn read_row(&self, at: [usize; 3], out: &mut [f32]) {
        with_element!(self.dtype, T => self.row(at).widen_each::<T>(out));
    }
}

/// Evenly spaced elements.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    start: *const u8,
    dtype: DType,
    len: usize,
    /// In bytes.
    stride: isize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Row<'a> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Prefetches the elements, if they are neighbours.
    #[inline(always)]
    pub(crate) fn prefetch<S: Simd>(&self, simd: S) {
        if self.stride == self.dtype.size() as isize {
            for line in 0..=self.len * self.dtype.size() / CACHE_LINE {
                simd.prefetch(self.start.wrapping_add(line * CACHE_LINE));
            }
        }
    }

    /// The elements, if they are neighbours.
    #[inline(always)]
    fn as_slice<T: bytemuck::Pod>(&self) -> Option<&'a [T]> {
        assert!(size_of::<T>() == self.dtype.size());
        (self.stride == size_of::<T>() as isize).then(|| {
            // SAFETY: the `len` elements are aligned, borrowed for `'a`, and have no gaps.
            unsafe { std::slice::from_raw_parts(self.start.cast(), self.len) }
        })
    }

    /// Converts each element into the start of `out`.
    #[inline(always)]
    pub(crate) fn map<T: bytemuck::Pod, U>(&self, out: &mut [U], convert: impl Fn(T) -> U) {
        let out = &mut out[..self.len];
        if let Some(values) = self.as_slice() {
            for (out, &value) in out.iter_mut().zip(values) {
                *out = convert(value);
            }
        } else {
            for (index, out) in out.iter_mut().enumerate() {
                let address = self.start.wrapping_offset(index as isize * self.stride);
                // SAFETY: `index` is below `len`, and `as_slice` checked the size of `T`.
                *out = convert(unsafe { address.cast::<T>().read() });
            }
        }
    }

    /// Widens floats into the start of `out`. All families share its one copy for each type.
    #[inline(never)]
    fn widen_each<T: Element>(self, out: &mut [f32]) {
        self.map(out, T::widen);
    }

    /// Widens floats into the start of `out`, and fills the last vector's other lanes with 0.
    #[inline(always)]
    pub(crate) fn widen<S: Simd, T: Element>(&self, simd: S, out: &mut [S::Vector]) {
        let out = &mut out[..self.len.div_ceil(S::LANES)];
        let mut rest = *self;
        let mut whole = 0;
        if let Some(values) = self.as_slice::<T>() {
            for (out, values) in out.iter_mut().zip(values.chunks_exact(S::LANES)) {
                *out = T::load(simd, values);
            }
            whole = self.len / S::LANES;
            rest.start = values[whole * S::LANES..].as_ptr().cast();
            rest.len %= S::LANES;
        }
        if let [.., last] = &mut out[whole..] {
            *last = simd.zero();
            rest.widen_each::<T>(bytemuck::cast_slice_mut(&mut out[whole..]));
        }
    }
}
