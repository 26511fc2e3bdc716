use std::fmt;
use std::sync::Arc;

use crate::internal::try_with_capacity;
use crate::{
    AttentionBackend, DType, Element, Error, Layout, Memory, Readback, Result, View, ViewMut,
    WritableElement,
};

/// A row-major tensor that owns memory on a backend's device.
pub struct Tensor {
    memory: Box<dyn Memory>,
    layout: Layout,
}

impl Tensor {
    /// Allocates a tensor of zeros.
    pub fn zeros(
        backend: &Arc<dyn AttentionBackend>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        Self::owning(backend.allocate(layout.byte_len())?, layout)
    }

    /// Copies row-major values to the backend's device.
    pub fn from_slice<T: Element>(
        backend: &Arc<dyn AttentionBackend>,
        values: &[T],
        shape: &[usize],
    ) -> Result<Self> {
        let layout = View::from_slice(values, shape)?.layout();
        Self::owning(backend.upload(bytemuck::cast_slice(values))?, layout)
    }

    /// Rounds row-major values to `dtype`, and copies them to the backend's device.
    pub fn from_f32(
        backend: &Arc<dyn AttentionBackend>,
        dtype: DType,
        values: &[f32],
        shape: &[usize],
    ) -> Result<Self> {
        View::from_slice(values, shape)?;
        let layout = Layout::new(dtype, shape)?;
        let mut bytes = try_with_capacity(layout.byte_len())?;
        bytes.resize(layout.byte_len(), 0);
        for (element, &value) in bytes.chunks_exact_mut(dtype.size()).zip(values) {
            dtype.encode(value, element);
        }
        Self::owning(backend.upload(&bytes)?, layout)
    }

    fn owning(memory: Box<dyn Memory>, layout: Layout) -> Result<Self> {
        View::new(&*memory, layout)?;
        Ok(Self { memory, layout })
    }

    /// The type and shape.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Borrows the tensor as an input.
    pub fn view(&self) -> View<'_> {
        View::new(&*self.memory, self.layout).expect("checked when the tensor was made")
    }

    /// Borrows the tensor as an output.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(&mut *self.memory, self.layout).expect("checked when the tensor was made")
    }

    /// Copies the values to the host in row-major order. `T` must be the tensor's own type.
    pub fn to_vec<T: WritableElement>(&self) -> Readback<Vec<T>> {
        let dtype = self.layout.dtype();
        if dtype != T::DTYPE {
            let reason = format!("a tensor of {dtype} was read as {}", T::DTYPE);
            return Readback::ready(Err(Error::layout(reason)));
        }
        self.read_with(bytemuck::pod_read_unaligned)
    }

    /// Copies the values to the host in row-major order, converted to f32.
    pub fn to_f32(&self) -> Readback<Vec<f32>> {
        let dtype = self.layout.dtype();
        self.read_with(move |element| dtype.decode(element) as f32)
    }

    fn read_with<T: Send + 'static>(
        &self,
        decode: impl Fn(&[u8]) -> T + Send + 'static,
    ) -> Readback<Vec<T>> {
        let (bytes, layout) = (self.memory.read(), self.layout);
        Readback::new(async move {
            let bytes = bytes.await?;
            let mut values = try_with_capacity(layout.len())?;
            values.extend(bytes.chunks_exact(layout.dtype().size()).take(layout.len()).map(decode));
            Ok(values)
        })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
