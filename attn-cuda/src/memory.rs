use std::any::Any;
use std::fmt;
use std::sync::Arc;

use attn_api::{Memory, Readback, Result, View};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result};

use crate::errors::DriverResult;
use crate::graph;

/// Device memory that one [`CudaBackend`](crate::CudaBackend) allocated or wrapped.
pub struct CudaMemory {
    stream: Arc<CudaStream>,
    pointer: u64,
    bytes: usize,
    region: Arc<Region>,
}

/// Lives as long as its memory may be used, which is how a graph knows.
pub(crate) struct Region {
    /// Frees the memory, after the work enqueued on the stream.
    _allocation: Option<CudaSlice<u8>>,
}

impl CudaMemory {
    pub(crate) fn borrowed(stream: &Arc<CudaStream>, pointer: u64, bytes: usize) -> Self {
        Self {
            stream: stream.clone(),
            pointer,
            bytes,
            region: Arc::new(Region { _allocation: None }),
        }
    }

    pub(crate) fn zeroed(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        let allocation = stream.alloc_zeros(bytes.max(1)).while_allocating(bytes)?;
        Ok(Self::owning(stream, allocation, bytes))
    }

    /// For data of which only the written parts are ever used.
    pub(crate) fn unset(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // SAFETY: any bits are valid bytes.
        let allocation = unsafe { stream.alloc(bytes.max(1)) }.while_allocating(bytes)?;
        Ok(Self::owning(stream, allocation, bytes))
    }

    pub(crate) fn copied(stream: &Arc<CudaStream>, bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Self::zeroed(stream, 0);
        }
        let allocation = stream.clone_htod(bytes).while_allocating(bytes.len())?;
        Ok(Self::owning(stream, allocation, bytes.len()))
    }

    fn owning(stream: &Arc<CudaStream>, allocation: CudaSlice<u8>, bytes: usize) -> Self {
        let pointer = allocation.device_ptr(stream).0;
        let region = Arc::new(Region { _allocation: Some(allocation) });
        Self { stream: stream.clone(), pointer, bytes, region }
    }

    pub(crate) fn pointer(&self) -> u64 {
        self.pointer
    }

    /// Tells a graph that is being captured that it needs this memory.
    pub(crate) fn note_use(&self) {
        graph::note_use(&self.stream, &self.region);
    }

    /// A view's memory, if that is ordered by this stream, and the offset of its first element.
    pub(crate) fn behind<'a>(
        view: &View<'a>,
        stream: &Arc<CudaStream>,
    ) -> Option<(&'a Self, usize)> {
        let memory = (view.device_memory()? as &dyn Any).downcast_ref::<Self>()?;
        let layout = view.layout();
        let offset = layout.offset().wrapping_mul(layout.dtype().size());
        Arc::ptr_eq(&memory.stream, stream).then_some((memory, offset))
    }

    /// The address of a view's first element, for a launch on this stream.
    pub(crate) fn address_of(view: &View<'_>, stream: &Arc<CudaStream>) -> Option<u64> {
        let (memory, offset) = Self::behind(view, stream)?;
        memory.note_use();
        Some(memory.pointer.wrapping_add(offset as u64))
    }

    /// Enqueues a copy from the host.
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        assert!(offset + bytes.len() <= self.bytes, "a write must lie inside its memory");
        let (target, stream) = (self.pointer + offset as u64, self.stream.cu_stream());
        // Only pageable memory has been read when the call returns, and the caller's may be pinned.
        let pageable = bytes.to_vec();
        let copied = self.stream.context().bind_to_thread().and_then(|()| {
            // SAFETY: the target lies inside this memory, and the source is pageable.
            unsafe { result::memcpy_htod_async(target, &pageable, stream) }
        });
        copied.while_doing("writing to the device")
    }

    fn download(&self) -> Result<Vec<u8>> {
        let mut copy = attn_api::internal::try_with_capacity(self.bytes)?;
        let room = &mut copy.spare_capacity_mut()[..self.bytes];
        let copied = self.stream.context().bind_to_thread().and_then(|()| {
            // SAFETY: both sides hold `self.bytes`, and a copy to pageable memory has finished
            // when the call returns.
            unsafe { result::memcpy_dtoh_async(room, self.pointer, self.stream.cu_stream()) }?;
            self.stream.synchronize()
        });
        copied.while_doing("reading a result")?;
        // SAFETY: the copy has written this many bytes.
        unsafe { copy.set_len(self.bytes) };
        Ok(copy)
    }
}

impl Memory for CudaMemory {
    fn byte_len(&self) -> usize {
        self.bytes
    }

    fn alignment(&self) -> usize {
        1 << (self.pointer | 256).trailing_zeros()
    }

    fn read(&self) -> Readback<Vec<u8>> {
        Readback::ready(self.download())
    }
}

impl fmt::Debug for CudaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaMemory({} bytes at {:#x})", self.bytes, self.pointer)
    }
}
