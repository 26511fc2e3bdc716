//! The sums of one run, which its threads share.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::simd::CACHE_LINE;

/// Floats that start on a cache line.
pub(super) struct Workspace<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the memory is reached only by unsafe methods, whose callers keep the threads apart.
unsafe impl Sync for Workspace<'_> {}

impl Workspace<'_> {
    /// The bytes that hold `len` floats, wherever they start.
    pub(super) fn bytes(len: usize) -> usize {
        len.saturating_mul(size_of::<f32>()).saturating_add(CACHE_LINE)
    }

    /// # Safety
    ///
    /// `memory` must be [`bytes(len)`](Self::bytes) bytes that nothing else touches meanwhile.
    pub(super) unsafe fn new(memory: *mut u8, len: usize) -> Self {
        let start = memory.map_addr(|address| address.next_multiple_of(CACHE_LINE)).cast();
        Self { start, len, borrow: PhantomData }
    }

    /// The floats at `range`, as values of `T`.
    pub(super) fn raw<T: Pod>(&self, range: Range<usize>) -> *mut [T] {
        let start = self.start.wrapping_add(range.start).cast::<T>();
        assert!(range.start <= range.end && range.end <= self.len && start.is_aligned());
        std::ptr::slice_from_raw_parts_mut(start, range.len() * size_of::<f32>() / size_of::<T>())
    }

    /// # Safety
    ///
    /// Nothing may write the range while the result lives.
    pub(super) unsafe fn read<T: Pod>(&self, range: Range<usize>) -> &[T] {
        // SAFETY: `raw` checks bounds and alignment, and the caller rules out writers.
        unsafe { &*self.raw(range) }
    }

    /// # Safety
    ///
    /// Nothing else may touch the range while the result lives.
    #[expect(clippy::mut_from_ref, reason = "threads take disjoint parts")]
    pub(super) unsafe fn write<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: `raw` checks bounds and alignment, and the caller has the range to itself.
        unsafe { &mut *self.raw(range) }
    }
}

/// Equal parts of a workspace: copies of one sum, which tasks add to side by side.
#[derive(Clone, Copy)]
pub(super) struct Copies {
    start: usize,
    len: usize,
    pub(super) count: usize,
}

impl Copies {
    /// Takes `count` times `len` floats from `end` on. A size that saturates cannot be allocated.
    pub(super) fn take(end: &mut usize, len: usize, count: usize) -> Self {
        let start = *end;
        *end = start.saturating_add(len.saturating_mul(count));
        Self { start, len, count }
    }

    pub(super) fn all(&self) -> Range<usize> {
        self.start..self.start + self.len * self.count
    }

    pub(super) fn copy(&self, copy: usize) -> Range<usize> {
        self.part(copy, 0..self.len)
    }

    pub(super) fn part(&self, copy: usize, part: Range<usize>) -> Range<usize> {
        assert!(copy < self.count && part.end <= self.len);
        let start = self.start + copy * self.len;
        start + part.start..start + part.end
    }

    /// Adds one part of the other copies to the first's, in order, and scales the total.
    ///
    /// # Safety
    ///
    /// Nothing else may touch that part of any copy while the result lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads take disjoint parts")]
    pub(super) unsafe fn total<'w>(
        &self,
        workspace: &'w Workspace<'_>,
        part: Range<usize>,
        scale: f32,
    ) -> &'w mut [f32] {
        // SAFETY: the caller has this part of every copy to itself.
        let copy = |copy| unsafe { workspace.write::<f32>(self.part(copy, part.clone())) };
        let total = copy(0);
        for other in (1..self.count).map(copy) {
            total.iter_mut().zip(other).for_each(|(total, other)| *total += *other);
        }
        total.iter_mut().for_each(|total| *total *= scale);
        total
    }
}
