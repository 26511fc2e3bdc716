use std::any::Any;
use std::fmt;
use std::marker::PhantomData;

use crate::memory::HostMemory;
use crate::{Element, Error, Layout, Memory, Result, WritableElement};

/// The widest alignment that a plan promises or a kernel may rely on, in bytes.
const FULL_ALIGNMENT: usize = 16;

#[derive(Clone, Copy)]
enum Place<'a> {
    // A pointer, not a slice: the gaps between elements may be borrowed by someone else.
    Host(*const u8),
    Device(&'a dyn Memory),
    Nowhere,
}

/// A borrowed, strided tensor in host or device memory.
#[derive(Clone, Copy)]
pub struct View<'a> {
    place: Place<'a>,
    layout: Layout,
}

// SAFETY: a view is a shared borrow of plain numbers, or of `Memory`, which is `Sync`.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// Views a whole slice as a row-major tensor.
    pub fn from_slice<T: Element>(values: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), whole_slice::<T>(values.len(), shape)?)
    }

    /// Views a slice through any layout of its element type.
    pub fn strided<T: Element>(values: &'a [T], layout: Layout) -> Result<Self> {
        check_element::<T>(layout)?;
        Self::from_bytes(bytemuck::cast_slice(values), layout)
    }

    /// Views host bytes, which must be aligned for the layout's type.
    pub fn from_bytes(bytes: &'a [u8], layout: Layout) -> Result<Self> {
        Self::checked(Place::Host(bytes.as_ptr()), bytes.len(), layout)
    }

    /// Views memory that a backend allocated or wrapped.
    pub fn new(memory: &'a dyn Memory, layout: Layout) -> Result<Self> {
        match (memory as &dyn Any).downcast_ref::<HostMemory>() {
            Some(host) => Self::from_bytes(host.bytes(), layout),
            None => Self::checked(Place::Device(memory), memory.byte_len(), layout),
        }
    }

    /// Views host memory whose gaps cannot be borrowed.
    ///
    /// # Safety
    ///
    /// Counted from `start`, every element of `layout` must lie in one allocation, be initialised,
    /// and stay unchanged for `'a`.
    pub unsafe fn from_raw(start: *const u8, layout: Layout) -> Result<Self> {
        Self::checked(Place::Host(start), layout.byte_len(), layout)
    }

    /// A tensor that does not exist yet: it can be planned for, but not run on. It promises memory
    /// that starts on a multiple of 16 bytes.
    pub fn placeholder(layout: Layout) -> Self {
        Self { place: Place::Nowhere, layout }
    }

    fn checked(place: Place<'a>, byte_len: usize, layout: Layout) -> Result<Self> {
        if layout.byte_len() > byte_len {
            return Err(Error::layout(format!(
                "shape {:?} with strides {:?} and offset {} needs {} bytes, but has {byte_len}",
                layout.shape(),
                layout.strides(),
                layout.offset(),
                layout.byte_len(),
            )));
        }
        let view = Self { place, layout };
        if view.alignment() < layout.dtype().size() {
            return Err(Error::layout(format!("the memory is not aligned for {}", layout.dtype())));
        }
        Ok(view)
    }

    /// The type, shape, strides and offset.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// See [`Layout::transpose`].
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.transpose(a, b)?, ..self })
    }

    /// See [`Layout::narrow`].
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.narrow(axis, start, len)?, ..self })
    }

    /// The address of the element whose indices are all 0, if the tensor is in host memory.
    pub fn host_ptr(&self) -> Option<*const u8> {
        let Place::Host(start) = self.place else { return None };
        Some(start.wrapping_add(self.byte_offset()))
    }

    /// The memory, if the tensor is on a device. The layout's offset counts from its start.
    pub fn device_memory(&self) -> Option<&'a dyn Memory> {
        let Place::Device(memory) = self.place else { return None };
        Some(memory)
    }

    /// Reads one element of a host tensor, slowly. Missing leading axes have index 0.
    ///
    /// # Panics
    ///
    /// If the tensor is not in host memory, or the index is outside its shape.
    pub fn get(&self, index: [usize; 4]) -> f32 {
        self.layout.dtype().decode(self.element_bytes(index)) as f32
    }

    pub(crate) fn element_bytes(&self, index: [usize; 4]) -> &'a [u8] {
        // SAFETY: `element_ptr` returns an element of the layout, which the constructor was given
        // a shared borrow of for `'a`.
        unsafe { std::slice::from_raw_parts(self.element_ptr(index), self.layout.dtype().size()) }
    }

    fn element_ptr(&self, index: [usize; 4]) -> *const u8 {
        match (self.place, self.layout.locate(index)) {
            (Place::Host(start), Some(position)) => start.wrapping_add(position),
            _ => panic!("{self:?} has no element {index:?} in host memory"),
        }
    }

    fn byte_offset(&self) -> usize {
        self.layout.offset().wrapping_mul(self.layout.dtype().size())
    }

    /// A power of two, at most 16, that divides the first element's address.
    pub fn alignment(&self) -> usize {
        let address_bits = match self.place {
            _ if self.layout.is_empty() => 0,
            Place::Host(start) => start.addr().wrapping_add(self.byte_offset()),
            Place::Device(memory) => memory.alignment() | self.byte_offset(),
            Place::Nowhere => self.byte_offset(),
        };
        1 << (address_bits | FULL_ALIGNMENT).trailing_zeros()
    }

    /// Every element of `layout` must be one of this view's.
    pub(crate) fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Whether both have their first element in one place.
    pub(crate) fn starts_with(&self, other: &View<'_>) -> bool {
        let same_offset = self.byte_offset() == other.byte_offset();
        match (self.place, other.place) {
            (Place::Host(_), Place::Host(_)) => self.host_ptr() == other.host_ptr(),
            (Place::Device(a), Place::Device(b)) => std::ptr::addr_eq(a, b) && same_offset,
            (Place::Nowhere, Place::Nowhere) => same_offset,
            _ => false,
        }
    }

    pub(crate) fn is_placeholder(&self) -> bool {
        matches!(self.place, Place::Nowhere)
    }

    pub(crate) fn spread(self, places: &[usize]) -> Self {
        Self { layout: self.layout.spread(places), ..self }
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.place {
            Place::Host(_) => "host",
            Place::Device(_) => "device",
            Place::Nowhere => "placeholder",
        };
        write!(f, "{place} {}{:?}", self.layout.dtype(), self.layout.shape())
    }
}

/// An exclusively borrowed [`View`], for results. No two of its elements share memory.
#[derive(Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
    exclusive: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    /// See [`View::from_slice`].
    pub fn from_slice<T: WritableElement>(values: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Self::strided(values, whole_slice::<T>(values.len(), shape)?)
    }

    /// See [`View::strided`].
    pub fn strided<T: WritableElement>(values: &'a mut [T], layout: Layout) -> Result<Self> {
        check_element::<T>(layout)?;
        Self::from_bytes(bytemuck::cast_slice_mut(values), layout)
    }

    /// See [`View::from_bytes`].
    pub fn from_bytes(bytes: &'a mut [u8], layout: Layout) -> Result<Self> {
        Self::disjoint(View::checked(Place::Host(bytes.as_mut_ptr()), bytes.len(), layout)?)
    }

    /// See [`View::new`].
    pub fn new(memory: &'a mut dyn Memory, layout: Layout) -> Result<Self> {
        if !(memory as &dyn Any).is::<HostMemory>() {
            return Self::disjoint(View::new(memory, layout)?);
        }
        let host = (memory as &mut dyn Any).downcast_mut().map(HostMemory::bytes_mut);
        Self::from_bytes(host.unwrap_or_default(), layout)
    }

    /// Views host memory whose gaps cannot be borrowed.
    ///
    /// # Safety
    ///
    /// Counted from `start`, every element of `layout` must lie in one allocation and be writable,
    /// and nothing else may read or write it for `'a`. Elements may be uninitialised only if they
    /// are written before they are read.
    pub unsafe fn from_raw(start: *mut u8, layout: Layout) -> Result<Self> {
        Self::disjoint(View::checked(Place::Host(start), layout.byte_len(), layout)?)
    }

    /// See [`View::placeholder`].
    pub fn placeholder(layout: Layout) -> Result<Self> {
        Self::disjoint(View::placeholder(layout))
    }

    fn disjoint(view: View<'a>) -> Result<Self> {
        if view.layout.may_overlap() {
            let (shape, strides) = (view.layout.shape(), view.layout.strides());
            let reason = format!("an output of shape {shape:?} overlaps with strides {strides:?}");
            return Err(Error::layout(reason));
        }
        Ok(Self { view, exclusive: PhantomData })
    }

    /// The same tensor, for reading.
    pub fn as_view(&self) -> View<'_> {
        self.view
    }

    /// The same tensor, borrowed for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { view: self.view, exclusive: PhantomData }
    }

    /// The type, shape, strides and offset.
    pub fn layout(&self) -> Layout {
        self.view.layout
    }

    /// See [`Layout::transpose`].
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        Ok(Self { view: self.view.transpose(a, b)?, ..self })
    }

    /// See [`Layout::narrow`].
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        Ok(Self { view: self.view.narrow(axis, start, len)?, ..self })
    }

    /// The address of the element whose indices are all 0, if the tensor is in host memory.
    pub fn host_ptr(&mut self) -> Option<*mut u8> {
        self.view.host_ptr().map(<*const u8>::cast_mut)
    }

    /// Rounds `value` to the element type and writes it to a host tensor, slowly.
    ///
    /// # Panics
    ///
    /// If the tensor is not in host memory, or the index is outside its shape.
    pub fn set(&mut self, index: [usize; 4], value: f32) {
        let dtype = self.view.layout.dtype();
        let mut bytes = [0; 8];
        dtype.encode(value, &mut bytes[..dtype.size()]);
        let element = self.view.element_ptr(index).cast_mut();
        // SAFETY: every constructor takes exclusive, writable access to the layout's elements.
        unsafe { element.copy_from_nonoverlapping(bytes.as_ptr(), dtype.size()) }
    }

    /// See [`View::with_layout`].
    pub(crate) fn with_layout(self, layout: Layout) -> Result<Self> {
        Self::disjoint(self.view.with_layout(layout))
    }

    /// Copies one element of a host tensor over another, bit for bit.
    pub(crate) fn copy_within(&mut self, from: [usize; 4], to: [usize; 4]) {
        let (from, to) = (self.view.element_ptr(from), self.view.element_ptr(to).cast_mut());
        // SAFETY: both are elements of the layout, to which this view has exclusive access.
        unsafe { to.copy_from(from, self.view.layout.dtype().size()) }
    }

    pub(crate) fn spread(self, places: &[usize]) -> Self {
        Self { view: self.view.spread(places), ..self }
    }
}

fn whole_slice<T: Element>(len: usize, shape: &[usize]) -> Result<Layout> {
    let layout = Layout::new(T::DTYPE, shape)?;
    if layout.len() != len {
        let reason = format!("shape {shape:?} has {} elements, but {len} were given", layout.len());
        return Err(Error::layout(reason));
    }
    Ok(layout)
}

fn check_element<T: Element>(layout: Layout) -> Result<()> {
    if layout.dtype() != T::DTYPE {
        let reason = format!("the layout is of {}, but the slice of {}", layout.dtype(), T::DTYPE);
        return Err(Error::layout(reason));
    }
    Ok(())
}
