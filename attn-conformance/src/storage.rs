//! Lays tensors out in a backend's memory, with poison in every byte that is not an element.

use attn_api::{AttentionBackend, DType, Layout, Memory, View, ViewMut};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::host_tensor::{try_repeat, unravel};
use crate::{Error, HostTensor, Result};

/// A NaN in every float type, and true in a mask.
pub(crate) const POISON: u8 = 0xff;
/// Poisoned bytes before and after each tensor. It keeps every alignment that a device asks for.
const GUARD_BYTES: usize = 256;

/// Where a tensor's elements lie. Axes count as in `[batch, head, position, feature]`, and a tensor
/// with fewer has the last ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Storage {
    /// Row-major.
    #[default]
    Packed,
    /// Row-major once these two axes are swapped.
    Swapped(usize, usize),
    /// This many elements past an aligned address.
    Offset(usize),
    /// With this many unused elements after each row.
    Gaps(usize),
    /// Backwards along this axis.
    Reversed(usize),
    /// With stride 0 on this axis, along which the values must repeat.
    Repeated(usize),
    /// With a seeded order of axes, gaps and offset. Unless each row stays a run of aligned
    /// vectors, axes may also run backwards, and the first element is never aligned.
    Scattered { seed: u16, has_vector_rows: bool },
}

impl Storage {
    fn layout(self, dtype: DType, shape: &[usize]) -> Result<Layout> {
        let missing = 4 - shape.len();
        let mut sizes = [1; 4];
        sizes[missing..].iter_mut().zip(shape).for_each(|(size, &given)| *size = given.max(1));
        let (mut order, mut offset) = ([0, 1, 2, 3], GUARD_BYTES / dtype.size());
        match self {
            Self::Swapped(a, b) => order.swap(a, b),
            Self::Offset(elements) => offset += elements,
            Self::Gaps(elements) => sizes[3] += elements,
            Self::Repeated(axis) => sizes[axis] = 1,
            Self::Packed | Self::Reversed(_) => {}
            Self::Scattered { seed, has_vector_rows } => {
                let rng = &mut SmallRng::seed_from_u64(seed.into());
                let (strides, start) = scatter(rng, sizes, has_vector_rows);
                return Ok(Layout::strided(dtype, shape, &strides[missing..], offset + start)?);
            }
        }
        let stored = Layout::new(dtype, &order.map(|axis| sizes[axis]))?;
        let mut strides = order.map(|axis| stored.strides()[axis]);
        match self {
            Self::Repeated(axis) => strides[axis] = 0,
            Self::Reversed(axis) => {
                offset += (sizes[axis] - 1) * strides[axis] as usize;
                strides[axis] = -strides[axis];
            }
            _ => {}
        }
        Ok(Layout::strided(dtype, shape, &strides[missing..], offset)?)
    }
}

/// Strides, and the offset of the first element.
fn scatter(rng: &mut SmallRng, sizes: [usize; 4], has_vector_rows: bool) -> ([isize; 4], usize) {
    let mut order = [3, 2, 1, 0];
    let keeps_rows = has_vector_rows || rng.random();
    order[usize::from(keeps_rows)..].shuffle(rng);
    let unit = if has_vector_rows { 16 } else { 1 };
    let (mut strides, mut start, mut step) = ([0; 4], unit * rng.random_range(0..3), 1);
    for axis in order {
        strides[axis] = step as isize;
        if !has_vector_rows && rng.random_bool(0.2) {
            strides[axis] *= -1;
            start += step * (sizes[axis] - 1);
        }
        step = step * sizes[axis] + unit * rng.random_range(0..2);
    }
    (strides, start | usize::from(!has_vector_rows))
}

/// A tensor on a device, between guard bytes.
pub(crate) struct Placed {
    memory: Box<dyn Memory>,
    layout: Layout,
}

impl Placed {
    pub(crate) fn input(
        backend: &dyn AttentionBackend,
        tensor: &HostTensor,
        storage: Storage,
    ) -> Result<Self> {
        let layout = storage.layout(tensor.dtype(), tensor.shape())?;
        let mut bytes = poison_for(layout)?;
        for_each_run(layout, |packed, stored, len| {
            bytes[stored..][..len].copy_from_slice(&tensor.bytes()[packed..][..len]);
        });
        Ok(Self { memory: backend.upload(&bytes)?, layout })
    }

    /// A tensor of NaNs.
    pub(crate) fn output(
        backend: &dyn AttentionBackend,
        dtype: DType,
        shape: &[usize],
        storage: Storage,
    ) -> Result<Self> {
        let layout = storage.layout(dtype, shape)?;
        Ok(Self { memory: backend.upload(&poison_for(layout)?)?, layout })
    }

    pub(crate) fn view(&self) -> attn_api::Result<View<'_>> {
        View::new(&*self.memory, self.layout)
    }

    pub(crate) fn view_mut(&mut self) -> attn_api::Result<ViewMut<'_>> {
        ViewMut::new(&mut *self.memory, self.layout)
    }

    /// Reads the elements back, and fails if any other byte was written.
    pub(crate) fn read(&self, name: &str) -> Result<HostTensor> {
        let mut bytes = self.memory.read().wait()?;
        let tensor = HostTensor::filled(self.layout.dtype(), self.layout.shape(), |elements| {
            for_each_run(self.layout, |packed, stored, len| {
                elements[packed..][..len].copy_from_slice(&bytes[stored..][..len]);
                bytes[stored..][..len].fill(POISON);
            });
        })?;
        // A device may round its allocations up.
        bytes.truncate(stored_bytes(self.layout));
        let Some(first) = bytes.iter().position(|&byte| byte != POISON) else { return Ok(tensor) };
        let count = bytes.iter().filter(|&&byte| byte != POISON).count();
        let element = (first / tensor.dtype().size()) as isize - self.layout.offset() as isize;
        Err(Error::Mismatch(format!(
            "{count} guard bytes of `{name}` were written, the first {element} elements from its \
             start; it is {tensor:?} with strides {:?}",
            self.layout.strides()
        )))
    }
}

/// Whether an element of an output still holds the bytes that it started with.
pub(crate) fn is_unwritten(tensor: &HostTensor, place: usize) -> bool {
    let size = tensor.dtype().size();
    tensor.bytes()[place * size..][..size].iter().all(|&byte| byte == POISON)
}

fn stored_bytes(layout: Layout) -> usize {
    (layout.byte_len().max(GUARD_BYTES) + GUARD_BYTES).next_multiple_of(16)
}

fn poison_for(layout: Layout) -> Result<Vec<u8>> {
    try_repeat(POISON, stored_bytes(layout))
}

/// Visits each run of neighbouring elements with its row-major place, its stored place and its
/// length, all in bytes.
fn for_each_run(layout: Layout, mut visit: impl FnMut(usize, usize, usize)) {
    let (mut shape, mut strides) = ([1; 4], [0; 4]);
    let missing = 4 - layout.shape().len();
    shape[missing..].copy_from_slice(layout.shape());
    strides[missing..].copy_from_slice(layout.strides());
    let size = layout.dtype().size();
    let run = if strides[3] == 1 { shape[3].max(1) } else { 1 };
    for place in (0..layout.len()).step_by(run) {
        let steps = unravel(place, shape).into_iter().zip(strides);
        let step = steps.map(|(index, stride)| index as isize * stride).sum();
        visit(place * size, layout.offset().wrapping_add_signed(step) * size, run * size);
    }
}
