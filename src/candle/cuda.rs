//! candle's CUDA tensors as views, for work enqueued on their device's stream.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use attn_api::{AttentionBackend, DType, Error, Layout, PlanCache, Result, View, ViewMut};
use attn_cuda::{CudaBackend, CudaMemory};
use candle_core::cuda::cudarc::driver::sys::CUresult;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop,
};
use candle_core::cuda::{CudaStorageSlice, DeviceId};
use candle_core::{CudaDevice, CudaStorage, Storage};

use super::layouts::Input;
use super::lender::Lender;
use crate::host::CACHED_PLANS;

/// Bounds what a thread keeps alive in a program that goes on making devices.
const CACHED_DEVICES: usize = 16;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

thread_local! {
    // For each thread, because candle's default stream is a different one on each.
    static QUEUES: Cell<VecDeque<Queue>> = const { Cell::new(VecDeque::new()) };
}

/// One candle device's lender, with the plans that launch on its stream.
struct Queue {
    device: DeviceId,
    plans: PlanCache,
    // Last, so that the stream is dropped after all that uses it.
    lender: Lender,
}

pub(super) fn with_queue<T>(
    device: &CudaDevice,
    run: impl FnOnce(&Lender, &mut PlanCache) -> Result<T>,
) -> Result<T> {
    let mut queues = QUEUES.take();
    let result =
        queue_of(device, &mut queues).and_then(|queue| run(&queue.lender, &mut queue.plans));
    QUEUES.set(queues);
    result
}

fn queue_of<'a>(device: &CudaDevice, queues: &'a mut VecDeque<Queue>) -> Result<&'a mut Queue> {
    if let Some(found) = queues.iter().position(|queue| queue.device == device.id()) {
        return Ok(&mut queues[found]);
    }
    let lender = Lender::Cuda(Stream::new(device)?);
    queues.truncate(CACHED_DEVICES - 1);
    queues.push_front(Queue {
        device: device.id(),
        plans: PlanCache::for_layers(CACHED_PLANS),
        lender,
    });
    Ok(&mut queues[0])
}

/// A candle device's stream, and a backend that works on it.
pub(super) struct Stream {
    backend: Arc<CudaBackend>,
    last_thread: Mutex<ThreadId>,
    // After the backend, so that they are dropped after it.
    device: CudaDevice,
    stream: Arc<CudaStream>,
}

impl Stream {
    pub(super) fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let (ordinal, handle) = (stream.context().ordinal(), stream.cu_stream());
        // SAFETY: candle's streams belong to the primary context, and this one is held until the
        // backend, its plans and its memory are gone. Those change threads only through `enter`.
        let backend = Arc::new(unsafe { CudaBackend::from_raw_stream(ordinal, handle.cast()) }?);
        Ok(Self {
            backend,
            last_thread: Mutex::new(thread::current().id()),
            device: device.clone(),
            stream,
        })
    }

    pub(super) fn backend(&self) -> Arc<dyn AttentionBackend> {
        self.backend.clone()
    }

    /// Another thread's default stream cannot be named, so this waits for the whole device.
    pub(super) fn enter(&self) -> Result<()> {
        let mut last = self.last_thread.lock().unwrap_or_else(PoisonError::into_inner);
        if *last != thread::current().id() && self.stream.cu_stream().addr() == PER_THREAD_STREAM {
            self.stream.context().synchronize().map_err(failure)?;
            *last = thread::current().id();
        }
        Ok(())
    }

    /// See [`Lender::fill`].
    pub(super) fn fill(
        &self,
        inputs: &[Input<'_>],
        layouts: &[Layout],
        run: impl for<'v> FnOnce(&[View<'v>], Vec<ViewMut<'v>>) -> Result<()>,
    ) -> Result<Vec<Storage>> {
        let (backend, stream) = (&self.backend, &self.stream);
        let slices = layouts.iter().map(|&layout| allocate(stream, layout));
        let mut slices = slices.collect::<Result<Vec<_>>>()?;
        {
            let lent: Vec<_> =
                inputs.iter().map(|input| Lent::input(backend, stream, input)).collect();
            let outputs = slices.iter_mut().zip(layouts);
            let mut outputs: Vec<_> = outputs
                .map(|(slice, &layout)| Lent::output(backend, stream, slice, layout))
                .collect();
            // Views of one allocation share one memory, so that values can be seen to lie in keys.
            let views = lent.iter().map(|own| {
                let first = lent.iter().find(|other| other.allocation == own.allocation);
                View::new(&first.unwrap_or(own).memory, own.layout)
            });
            let views = views.collect::<Result<Vec<_>>>()?;
            run(&views, outputs.iter_mut().map(Lent::view_mut).collect::<Result<_>>()?)?;
        }
        let storage = |slice| Storage::Cuda(CudaStorage { slice, device: self.device.clone() });
        Ok(slices.into_iter().map(storage).collect())
    }
}

fn failure(error: DriverError) -> Error {
    Error::Device { backend: "cuda".into(), reason: error.to_string() }
}

fn allocate(stream: &Arc<CudaStream>, layout: Layout) -> Result<CudaStorageSlice> {
    // SAFETY: the memory reaches a tensor only after a run that writes all of it.
    let slice = unsafe {
        match layout.dtype() {
            DType::F16 => stream.alloc(layout.len()).map(CudaStorageSlice::F16),
            DType::BF16 => stream.alloc(layout.len()).map(CudaStorageSlice::BF16),
            DType::Bool => stream.alloc(layout.len()).map(CudaStorageSlice::U8),
            _ => stream.alloc(layout.len()).map(CudaStorageSlice::F32),
        }
    };
    slice.map_err(|error| match error {
        DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
            Error::OutOfMemory { bytes: layout.byte_len(), is_on_device: true }
        }
        _ => failure(error),
    })
}

/// candle's memory, lent to the backend until after the launch.
struct Lent<'a> {
    memory: CudaMemory,
    /// The address and the size.
    allocation: (u64, usize),
    layout: Layout,
    /// Dropping it records the launch, so that other streams wait before they free or overwrite.
    _guard: SyncOnDrop<'a>,
}

/// A slice's address, size in bytes and guard.
type Borrowed<'a> = (u64, usize, SyncOnDrop<'a>);

impl<'a> Lent<'a> {
    fn input(backend: &CudaBackend, stream: &'a CudaStream, input: &'a Input<'_>) -> Self {
        fn borrow<'a, T>(slice: &'a CudaSlice<T>, stream: &'a CudaStream) -> Borrowed<'a> {
            let (pointer, guard) = slice.device_ptr(stream);
            (pointer, slice.num_bytes(), guard)
        }
        let Storage::Cuda(storage) = &*input.storage else {
            unreachable!("the device was checked")
        };
        let borrowed = match &storage.slice {
            CudaStorageSlice::F32(slice) => borrow(slice, stream),
            CudaStorageSlice::F16(slice) => borrow(slice, stream),
            CudaStorageSlice::BF16(slice) => borrow(slice, stream),
            CudaStorageSlice::F8E4M3(slice) => borrow(slice, stream),
            CudaStorageSlice::U8(slice) => borrow(slice, stream),
            CudaStorageSlice::U32(slice) => borrow(slice, stream),
            CudaStorageSlice::I32(slice) => borrow(slice, stream),
            CudaStorageSlice::I64(slice) => borrow(slice, stream),
            _ => unreachable!("the type was checked"),
        };
        Self::new(backend, borrowed, input.layout)
    }

    fn output(
        backend: &CudaBackend,
        stream: &'a CudaStream,
        slice: &'a mut CudaStorageSlice,
        layout: Layout,
    ) -> Self {
        let (pointer, guard) = match slice {
            CudaStorageSlice::U8(slice) => slice.device_ptr_mut(stream),
            CudaStorageSlice::F32(slice) => slice.device_ptr_mut(stream),
            CudaStorageSlice::F16(slice) => slice.device_ptr_mut(stream),
            CudaStorageSlice::BF16(slice) => slice.device_ptr_mut(stream),
            _ => unreachable!("`allocate` makes no other type"),
        };
        Self::new(backend, (pointer, layout.byte_len(), guard), layout)
    }

    fn new(backend: &CudaBackend, (pointer, bytes, guard): Borrowed<'a>, layout: Layout) -> Self {
        // SAFETY: this is a whole allocation on the backend's device, borrowed for as long as the
        // guard, and cudarc frees it only after the work enqueued until then.
        let memory = unsafe { backend.wrap(pointer, bytes) };
        Self { memory, allocation: (pointer, bytes), layout, _guard: guard }
    }

    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        ViewMut::new(&mut self.memory, self.layout)
    }
}
