use crate::{DType, Error, Result};

const MAX_RANK: usize = 4;

/// Where a tensor's elements lie in its memory: type, shape, strides and offset.
///
/// Strides and the offset count elements. Strides may be negative, or 0 to repeat an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    rank: usize,
    // Aligned to the right, so that padding is broadcasting.
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    offset: usize,
    byte_len: usize,
}

impl Layout {
    /// A row-major layout with no gaps, of up to four axes.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        check_rank(shape)?;
        let mut strides = [0; MAX_RANK];
        let mut step = 1_isize;
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            let next = isize::try_from(size.max(1)).ok().and_then(|size| size.checked_mul(step));
            step = next.ok_or_else(|| too_large(shape))?;
        }
        Self::strided(dtype, shape, &strides[..shape.len()], 0)
    }

    /// A layout whose element at `index` lies at `offset + sum(index * strides)`.
    pub fn strided(
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
        offset: usize,
    ) -> Result<Self> {
        check_rank(shape)?;
        if strides.len() != shape.len() {
            return Err(Error::layout(format!("shape {shape:?} has strides {strides:?}")));
        }
        let rank = shape.len();
        let mut layout =
            Self { dtype, rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK], offset, byte_len: 0 };
        layout.shape[MAX_RANK - rank..].copy_from_slice(shape);
        layout.strides[MAX_RANK - rank..].copy_from_slice(strides);
        layout.byte_len = layout.measure()?;
        Ok(layout)
    }

    fn measure(&self) -> Result<usize> {
        let overflow = || too_large(self.shape());
        let mut count = 1_usize;
        for size in self.shape {
            count = count.checked_mul(size.max(1)).ok_or_else(overflow)?;
        }
        let first = isize::try_from(self.offset).map_err(|_| overflow())?;
        if self.is_empty() {
            return Ok(0);
        }
        let (mut lowest, mut highest) = (first, first);
        for (size, stride) in self.shape.into_iter().zip(self.strides) {
            let reach = isize::try_from(size - 1).ok().and_then(|last| last.checked_mul(stride));
            let end = if stride < 0 { &mut lowest } else { &mut highest };
            *end = reach.and_then(|reach| end.checked_add(reach)).ok_or_else(overflow)?;
        }
        if lowest < 0 {
            let strides = self.strides();
            let reason = format!("strides {strides:?} from offset {first} reach element {lowest}");
            return Err(Error::layout(reason));
        }
        let bytes = highest.checked_add(1).and_then(|n| n.checked_mul(self.dtype.size() as isize));
        Ok(bytes.ok_or_else(overflow)? as usize)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[MAX_RANK - self.rank..]
    }

    /// The step of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides[MAX_RANK - self.rank..]
    }

    /// The position of the element whose indices are all 0.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The bytes of memory needed to hold every element, offset and gaps included.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// Swaps two axes. `transpose(1, 2)` turns `[B, L, H, D]` storage into `[B, H, L, D]`.
    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        let (a, b) = (self.padded_axis(a)?, self.padded_axis(b)?);
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    /// Keeps `len` indices of one axis, from `start`.
    pub fn narrow(mut self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let padded = self.padded_axis(axis)?;
        let size = self.shape[padded];
        if start.checked_add(len).is_none_or(|end| end > size) {
            let reason = format!("{len} indices from {start} leave axis {axis}, of size {size}");
            return Err(Error::layout(reason));
        }
        self.shape[padded] = len;
        if !self.is_empty() {
            self.offset = self.offset.wrapping_add_signed(start as isize * self.strides[padded]);
        }
        self.byte_len = self.measure()?;
        Ok(self)
    }

    fn padded_axis(&self, axis: usize) -> Result<usize> {
        if axis >= self.rank {
            return Err(Error::layout(format!("shape {:?} has no axis {axis}", self.shape())));
        }
        Ok(axis + MAX_RANK - self.rank)
    }

    pub(crate) fn padded_shape(&self) -> [usize; MAX_RANK] {
        self.shape
    }

    pub(crate) fn padded_strides(&self) -> [isize; MAX_RANK] {
        self.strides
    }

    /// Four axes, with the last `places.len()` of these at `places` and size 1 elsewhere. Axes of
    /// size 1 get stride 0, so that equal tensors compare equal.
    pub(crate) fn spread(&self, places: &[usize]) -> Self {
        debug_assert!(self.rank <= places.len());
        let mut spread =
            Self { rank: MAX_RANK, shape: [1; MAX_RANK], strides: [0; MAX_RANK], ..*self };
        for (from, &place) in (MAX_RANK - places.len()..).zip(places) {
            spread.shape[place] = self.shape[from];
            if self.shape[from] > 1 && !self.is_empty() {
                spread.strides[place] = self.strides[from];
            }
        }
        spread
    }

    /// The byte position of an element, or `None` for an index outside the shape.
    pub(crate) fn locate(&self, index: [usize; MAX_RANK]) -> Option<usize> {
        if index.iter().zip(&self.shape).any(|(index, size)| index >= size) {
            return None;
        }
        let steps = index.iter().zip(&self.strides).map(|(&index, stride)| index as isize * stride);
        Some(self.offset.wrapping_add_signed(steps.sum()) * self.dtype.size())
    }

    /// False only if each axis steps past all that the finer ones span.
    pub(crate) fn may_overlap(&self) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut axes = [0, 1, 2, 3].map(|a| (self.strides[a].unsigned_abs(), self.shape[a]));
        axes.sort_unstable();
        let mut span = 0;
        axes.into_iter().filter(|&(_, size)| size > 1).any(|(stride, size)| {
            let overlaps = stride <= span;
            span += stride * (size - 1);
            overlaps
        })
    }
}

fn check_rank(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_RANK {
        return Err(Error::layout(format!("shape {shape:?} has more than {MAX_RANK} axes")));
    }
    Ok(())
}

fn too_large(shape: &[usize]) -> Error {
    Error::layout(format!("shape {shape:?} with its strides does not fit the address space"))
}
