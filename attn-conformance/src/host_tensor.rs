use std::fmt;
use std::sync::Arc;

use attn_api::{DType, F8E4M3, Layout, View};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use crate::Result;
use crate::storage::POISON;

/// An immutable row-major tensor in host memory. Cloning it is cheap.
#[derive(Clone)]
pub struct HostTensor {
    layout: Layout,
    // Whole words, so that every element type is aligned.
    words: Arc<Vec<u64>>,
}

impl HostTensor {
    /// Rounds row-major `values` to `dtype`.
    pub fn from_f32(dtype: DType, values: &[f32], shape: &[usize]) -> Result<Self> {
        View::from_slice(values, shape)?;
        Self::generate(dtype, shape, |index| values[index])
    }

    /// Rounds `value(n)` into the `n`-th element, in order.
    pub(crate) fn generate(
        dtype: DType,
        shape: &[usize],
        value: impl FnMut(usize) -> f32,
    ) -> Result<Self> {
        fn fill<T: Pod>(
            to: &mut [u8],
            mut value: impl FnMut(usize) -> f32,
            round: impl Fn(f32) -> T,
        ) {
            let elements = cast_slice_mut(to).iter_mut().enumerate();
            elements.for_each(|(index, element)| *element = round(value(index)));
        }
        Self::filled(dtype, shape, |bytes| match dtype {
            DType::F32 => fill(bytes, value, |x| x),
            DType::F16 => fill(bytes, value, f16::from_f32),
            DType::BF16 => fill(bytes, value, bf16::from_f32),
            DType::F8E4M3 => fill(bytes, value, F8E4M3::from_f32),
            DType::I8 => fill(bytes, value, |x| x.round_ties_even() as i8),
            DType::I32 => fill(bytes, value, |x| x as i32),
            DType::I64 => fill(bytes, value, |x| x as i64),
            _ => fill(bytes, value, |x| u8::from(x != 0.0)),
        })
    }

    /// Lets `fill` write the bytes, which start as zeros.
    pub(crate) fn filled(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        let mut words = try_repeat(0_u64, layout.byte_len().div_ceil(8))?;
        fill(&mut cast_slice_mut(&mut words)[..layout.byte_len()]);
        Ok(Self { layout, words: Arc::new(words) })
    }

    /// A tensor whose row `[batch, head, position]` is the start of the row `source` gives for it,
    /// or NaN where it gives none. Axes of size 1 broadcast.
    pub(crate) fn gather(
        &self,
        shape: [usize; 4],
        source: impl Fn([usize; 3]) -> Option<[usize; 3]>,
    ) -> Result<Self> {
        let size = self.dtype().size();
        Self::filled(self.dtype(), &shape, |bytes| {
            for (row, to) in bytes.chunks_mut((shape[3] * size).max(1)).enumerate() {
                let [at @ .., _] = unravel(row * shape[3], shape);
                match source(at).map(|[a, b, c]| self.place(&[a, b, c, 0]) * size) {
                    Some(start) => to.copy_from_slice(&self.bytes()[start..][..to.len()]),
                    None => to.fill(POISON),
                }
            }
        })
    }

    /// The same elements, with a feature axis of size 1 if this is an LSE.
    pub(crate) fn with_features(&self) -> Self {
        let &[batch, heads, rows] = self.shape() else { return self.clone() };
        let layout = Layout::new(self.dtype(), &[batch, heads, rows, 1]);
        Self { layout: layout.expect("it has as many elements"), words: self.words.clone() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Borrows the tensor as an input.
    pub fn view(&self) -> View<'_> {
        View::from_bytes(self.bytes(), self.layout).expect("the words hold the layout")
    }

    /// The values in row-major order.
    pub fn to_f32(&self) -> Vec<f32> {
        self.values().map(|value| value as f32).collect()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.layout.byte_len()]
    }

    pub(crate) fn len(&self) -> usize {
        self.layout.len()
    }

    /// The shape with leading axes of size 1 added.
    pub(crate) fn four_axes(&self) -> [usize; 4] {
        let mut shape = [1; 4];
        shape[4 - self.shape().len()..].copy_from_slice(self.shape());
        shape
    }

    /// The `index`-th element in row-major order.
    #[inline]
    pub(crate) fn value(&self, index: usize) -> f64 {
        let words = self.words.as_slice();
        match self.dtype() {
            DType::F32 => cast_slice::<_, f32>(words)[index].into(),
            DType::F16 => cast_slice::<_, f16>(words)[index].to_f32().into(),
            DType::BF16 => cast_slice::<_, bf16>(words)[index].to_f32().into(),
            DType::F8E4M3 => cast_slice::<_, F8E4M3>(words)[index].to_f32().into(),
            DType::I8 => cast_slice::<_, i8>(words)[index].into(),
            DType::I32 => cast_slice::<_, i32>(words)[index].into(),
            DType::I64 => cast_slice::<_, i64>(words)[index] as f64,
            _ => cast_slice::<_, u8>(words)[index].into(),
        }
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = f64> + Clone {
        (0..self.len()).map(|index| self.value(index))
    }

    /// The row-major place of an index. Axes of size 1 broadcast.
    #[inline]
    pub(crate) fn place(&self, index: &[usize]) -> usize {
        let shape = self.shape();
        let axes = shape.iter().zip(&index[index.len() - shape.len()..]);
        axes.fold(0, |place, (&size, &at)| place * size + if size == 1 { 0 } else { at })
    }

    /// The element at an index with at least this tensor's axes, broadcasting from the right.
    #[inline]
    pub(crate) fn at(&self, index: &[usize]) -> f64 {
        self.value(self.place(index))
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}

/// What `value` becomes in a tensor of a float type or of int8.
pub(crate) fn rounded(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F8E4M3 => F8E4M3::from_f32(value).to_f32(),
        DType::I8 => (value.round_ties_even() as i8).into(),
        _ => value,
    }
}

/// `vec![value; len]`, with an error where that would abort.
pub(crate) fn try_repeat<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    values
        .try_reserve_exact(len)
        .map_err(|_| attn_api::Error::OutOfMemory { bytes, is_on_device: false })?;
    values.resize(len, value);
    Ok(values)
}

/// The index of the `place`-th element of a row-major tensor.
pub(crate) fn unravel(mut place: usize, shape: [usize; 4]) -> [usize; 4] {
    let mut index = [0; 4];
    for axis in (0..4).rev() {
        (index[axis], place) = (place % shape[axis], place / shape[axis]);
    }
    index
}
