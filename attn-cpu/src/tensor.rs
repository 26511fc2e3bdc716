//! Strided host tensors, read and written a row at a time.
//!
//! Every index is checked against the shape here, once for a row or a block of rows.

use std::marker::PhantomData;
use std::ops::Range;

use attn_api::backend::Operand;
use attn_api::{DType, View};
use half::{bf16, f16};

use crate::element::{Element, round_to_bf16, with_element};
use crate::simd::{CACHE_LINE, Simd, vectorized};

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
        Rows { first, count: positions.len(), stride: self.strides[2] }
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
            rest.map(bytemuck::cast_slice_mut(&mut out[whole..]), T::widen);
        }
    }
}

/// Evenly spaced rows: a tile of keys or values, where they are stored or after packing.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    first: Row<'a>,
    count: usize,
    /// In bytes.
    stride: isize,
}

impl<'a> Rows<'a> {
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

    /// Bytes from one row to the next.
    #[inline(always)]
    pub(crate) fn stride(&self) -> isize {
        self.stride
    }

    /// Where a row starts, or would if there were that many.
    #[inline(always)]
    pub(crate) fn address(&self, row: usize) -> *const u8 {
        self.first.start.wrapping_offset((row as isize).wrapping_mul(self.stride))
    }

    /// Whether each row is a whole number of vectors with no gaps.
    #[inline(always)]
    pub(crate) fn is_vectors<S: Simd>(&self) -> bool {
        self.first.stride == self.dtype().size() as isize && self.width().is_multiple_of(S::LANES)
    }

    #[inline(always)]
    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.count);
        let first = Row { start: self.address(rows.start), ..self.first };
        Self { first, count: rows.len(), ..*self }
    }

    /// Widens the rows into `out`, `stride` vectors apart, each padded with 0 to whole vectors.
    pub(crate) fn pack<S: Simd>(self, simd: S, out: &mut [S::Vector], stride: usize) -> Rows<'_> {
        let vectors = self.width().div_ceil(S::LANES);
        assert!(vectors <= stride && self.count * stride <= out.len());
        let rows = out.chunks_exact_mut(stride).take(self.count);
        with_element!(self.dtype(), T => vectorized!(simd, {
            for (index, out) in rows.enumerate() {
                Row { start: self.address(index), ..self.first }.widen::<S, T>(simd, out);
            }
        }));
        let first = Row {
            start: out.as_ptr().cast(),
            dtype: DType::F32,
            len: vectors * S::LANES,
            stride: size_of::<f32>() as isize,
            borrow: PhantomData,
        };
        Rows { first, count: self.count, stride: (stride * size_of::<S::Vector>()) as isize }
    }
}

/// A tensor that the threads of a call write, each its own rows.
pub(crate) struct Output<'a>(Input<'a>);

impl Output<'_> {
    /// # Safety
    ///
    /// `start` and `operand` must describe f32, f16 or bf16 elements that do not overlap, and that
    /// nothing else touches while the result lives.
    pub(crate) unsafe fn new(start: *mut u8, operand: &Operand) -> Self {
        Self(Input::at(start, operand))
    }

    /// Rounds the first values of `row` into the features of one position.
    ///
    /// # Safety
    ///
    /// No other thread may write this position.
    #[inline(always)]
    pub(crate) unsafe fn write<S: Simd>(&self, simd: S, at: [usize; 3], row: &[S::Vector]) {
        let to = self.0.rows(at[0], at[1], at[2]..at[2] + 1).first;
        let values: &[f32] = &bytemuck::cast_slice(row)[..to.len];
        // SAFETY: the caller has this row to itself, and each arm has the row's type.
        unsafe {
            match to.dtype {
                DType::F32 => store(to, values, |value| value),
                DType::BF16 => store::<bf16>(to, values, round_to_bf16),
                DType::F16 if to.stride == 2 && to.len.is_multiple_of(S::LANES) => {
                    let out = std::slice::from_raw_parts_mut(to.start.cast_mut().cast(), to.len);
                    for (out, &vector) in out.chunks_exact_mut(S::LANES).zip(row) {
                        simd.round_to_f16(vector, out);
                    }
                }
                DType::F16 => store(to, values, f16::from_f32),
                other => unreachable!("the plan let {other} through as an output type"),
            }
        }
    }
}

/// # Safety
///
/// `to` must be at least `values.len()` writable elements of `T` that no other thread touches.
#[inline(always)]
unsafe fn store<T>(to: Row<'_>, values: &[f32], round: impl Fn(f32) -> T) {
    let start = to.start.cast_mut().cast::<T>();
    if to.stride == size_of::<T>() as isize {
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: this is element `index` of the row.
            unsafe { start.add(index).write(round(value)) }
        }
    } else {
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: as above.
            unsafe { start.byte_offset(index as isize * to.stride).write(round(value)) }
        }
    }
}
