use std::alloc;
use std::any::Any;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};

use crate::internal::try_with_capacity;
use crate::{Error, Result};

/// A block of memory on some device.
///
/// A backend downcasts it to its own private type, through [`Any`], and checks it against its own
/// context.
pub trait Memory: Any + Send + Sync {
    /// The size in bytes.
    fn byte_len(&self) -> usize;

    /// A power of two that divides the address of the first byte.
    fn alignment(&self) -> usize;

    /// Copies every byte to the host, after the work already enqueued on its device.
    fn read(&self) -> Readback<Vec<u8>>;
}

/// A result on its way from a device. Await it, or call [`wait`](Self::wait) outside a browser.
#[must_use = "nothing is read until this is awaited or waited for"]
pub struct Readback<T>(Pin<Box<dyn Future<Output = Result<T>> + Send>>);

impl<T: Send + 'static> Readback<T> {
    /// Wraps a future. It must make progress with no executor but its waker.
    pub fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    /// A result that has already arrived.
    pub fn ready(result: Result<T>) -> Self {
        Self::new(std::future::ready(result))
    }

    /// Blocks until the result arrives.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn wait(self) -> Result<T> {
        pollster::block_on(self)
    }
}

impl<T> Future for Readback<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(context)
    }
}

/// Zeroed host memory that starts on a cache line.
pub(crate) struct HostMemory {
    allocation: NonNull<u8>,
    layout: alloc::Layout,
}

// SAFETY: the allocation is owned, and is reached only through `&self` and `&mut self`.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    const ALIGNMENT: usize = 64;

    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        let exhausted = || Error::OutOfMemory { bytes, is_on_device: false };
        // Aligned by hand: asking the allocator would make it touch every page to zero it.
        let layout = alloc::Layout::array::<u8>(bytes.saturating_add(Self::ALIGNMENT));
        let layout = layout.map_err(|_| exhausted())?;
        // SAFETY: the layout has at least `ALIGNMENT` bytes.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        Ok(Self { allocation: allocation.ok_or_else(exhausted)?, layout })
    }

    fn start(&self) -> *mut u8 {
        self.allocation.as_ptr().map_addr(|address| address.next_multiple_of(Self::ALIGNMENT))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: aligning skips under `ALIGNMENT` of the spare bytes, and all are initialised.
        unsafe { std::slice::from_raw_parts(self.start(), self.byte_len()) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.byte_len()) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` made this allocation with this layout.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}

impl Memory for HostMemory {
    fn byte_len(&self) -> usize {
        self.layout.size() - Self::ALIGNMENT
    }

    fn alignment(&self) -> usize {
        Self::ALIGNMENT
    }

    fn read(&self) -> Readback<Vec<u8>> {
        Readback::ready(try_with_capacity(self.byte_len()).map(|mut copy| {
            copy.extend_from_slice(self.bytes());
            copy
        }))
    }
}
