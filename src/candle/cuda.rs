//! The fused kernel on candle's CUDA tensors, enqueued on their device's stream.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;

use attn_api::{
    AttentionBackend, DType, Error, Hints, Layout, PlanCache, Result, Tensors, View, ViewMut,
};
use attn_cuda::{CudaBackend, CudaMemory};
use candle_core::cuda::cudarc::driver::sys::CUresult;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop,
};
use candle_core::cuda::{CudaStorageSlice, DeviceId};
use candle_core::{CudaDevice, CudaStorage, Storage, Tensor};

use super::gradient::Pass;
use super::layouts::{Input, Outputs};
use super::{Attention, Filled};
use crate::host::CACHED_PLANS;

/// Bounds what a thread keeps alive in a program that goes on making devices.
const CACHED_DEVICES: usize = 16;

thread_local! {
    // For each thread, because candle's default stream is a different one on each.
    static QUEUES: Cell<VecDeque<Queue>> = const { Cell::new(VecDeque::new()) };
}

pub(super) fn run(
    device: &CudaDevice,
    attention: &Attention,
    qkv: [&Tensor; 3],
    outputs: &Outputs,
) -> Result<Filled> {
    let (out, lse) = with_queue(device, |queue| queue.run(attention, qkv, outputs))?;
    Ok((storage(device, out), lse.map(|lse| storage(device, lse))))
}

pub(super) fn run_backward(
    device: &CudaDevice,
    pass: &Pass<'_>,
    layouts: &[Layout],
    hints: &Hints,
) -> Result<Vec<Storage>> {
    let slices = with_queue(device, |queue| queue.run_backward(pass, layouts, hints))?;
    Ok(slices.into_iter().map(|slice| storage(device, slice)).collect())
}

fn storage(device: &CudaDevice, slice: CudaStorageSlice) -> Storage {
    Storage::Cuda(CudaStorage { slice, device: device.clone() })
}

fn with_queue<T>(device: &CudaDevice, run: impl FnOnce(&mut Queue) -> Result<T>) -> Result<T> {
    let mut queues = QUEUES.take();
    let result = queue_of(device, &mut queues).and_then(run);
    QUEUES.set(queues);
    result
}

fn queue_of<'a>(device: &CudaDevice, queues: &'a mut VecDeque<Queue>) -> Result<&'a mut Queue> {
    if let Some(found) = queues.iter().position(|queue| queue.device == device.id()) {
        return Ok(&mut queues[found]);
    }
    let queue = Queue::new(device)?;
    queues.truncate(CACHED_DEVICES - 1);
    queues.push_front(queue);
    Ok(&mut queues[0])
}

/// One candle device's stream, with the backend and the plans that launch on it.
struct Queue {
    device: DeviceId,
    plans: PlanCache,
    backend: Arc<CudaBackend>,
    // Last, so that it is dropped after all that uses it.
    stream: Arc<CudaStream>,
}

impl Queue {
    fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let (ordinal, handle) = (stream.context().ordinal(), stream.cu_stream());
        // SAFETY: candle's streams belong to the primary context, and the queue holds this one
        // until the backend and its plans are gone.
        let backend = Arc::new(unsafe { CudaBackend::from_raw_stream(ordinal, handle.cast()) }?);
        Ok(Self { device: device.id(), plans: PlanCache::new(CACHED_PLANS), backend, stream })
    }

    fn run(
        &mut self,
        attention: &Attention,
        qkv: [&Tensor; 3],
        outputs: &Outputs,
    ) -> Result<(CudaStorageSlice, Option<CudaStorageSlice>)> {
        let (backend, stream) = (&self.backend, &self.stream);
        let mut out = allocate(stream, outputs.out)?;
        let mut lse = outputs.lse.map(|layout| allocate(stream, layout)).transpose()?;
        {
            let (qkv, others) = (Input::qkv(qkv)?, attention.try_map(Input::new)?);
            let [q, k, v] = qkv.each_ref().map(|input| Lent::input(backend, stream, input));
            let others =
                others.try_map(|_, input| Ok::<_, Error>(Lent::input(backend, stream, input)))?;
            let mut out = Lent::output(backend, stream, &mut out, outputs.out);
            let lse = lse.as_mut().zip(outputs.lse);
            let mut lse = lse.map(|(slice, layout)| Lent::output(backend, stream, slice, layout));

            let mut tensors = Tensors::new(q.view()?, k.view()?, v.view()?, out.view_mut()?);
            if let Some(lse) = &mut lse {
                tensors = tensors.lse(lse.view_mut()?);
            }
            let backend: Arc<dyn AttentionBackend> = backend.clone();
            self.plans.run(&backend, &others.try_map(|_, lent| lent.view())?, tensors)?;
        }
        Ok((out, lse))
    }

    fn run_backward(
        &mut self,
        pass: &Pass<'_>,
        layouts: &[Layout],
        hints: &Hints,
    ) -> Result<Vec<CudaStorageSlice>> {
        let (backend, stream) = (&self.backend, &self.stream);
        let slices = layouts.iter().map(|&layout| allocate(stream, layout));
        let mut slices = slices.collect::<Result<Vec<_>>>()?;
        {
            let (inputs, others) = (pass.inputs()?, pass.attention.try_map(Input::new)?);
            let inputs: Vec<_> = inputs.iter().map(|x| Lent::input(backend, stream, x)).collect();
            let others =
                others.try_map(|_, input| Ok::<_, Error>(Lent::input(backend, stream, input)))?;
            let outputs = slices.iter_mut().zip(layouts);
            let mut outputs: Vec<_> = outputs
                .map(|(slice, &layout)| Lent::output(backend, stream, slice, layout))
                .collect();

            let inputs = inputs.iter().map(Lent::view).collect::<Result<Vec<_>>>()?;
            let outputs = outputs.iter_mut().map(Lent::view_mut).collect::<Result<_>>()?;
            let attention = others.try_map(|_, lent| lent.view())?;
            let backend: Arc<dyn AttentionBackend> = backend.clone();
            self.plans.run_backward(&backend, &attention, pass.call(&inputs, outputs), hints)?;
        }
        Ok(slices)
    }
}

fn allocate(stream: &Arc<CudaStream>, layout: Layout) -> Result<CudaStorageSlice> {
    // SAFETY: the memory reaches a tensor only after a run that writes all of it.
    let slice = unsafe {
        match layout.dtype() {
            DType::F16 => stream.alloc(layout.len()).map(CudaStorageSlice::F16),
            DType::BF16 => stream.alloc(layout.len()).map(CudaStorageSlice::BF16),
            _ => stream.alloc(layout.len()).map(CudaStorageSlice::F32),
        }
    };
    slice.map_err(|error| match error {
        DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
            Error::OutOfMemory { bytes: layout.byte_len() }
        }
        _ => Error::Device { backend: "cuda".into(), reason: error.to_string() },
    })
}

/// candle's memory, lent to the backend until after the launch.
struct Lent<'a> {
    memory: CudaMemory,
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
        Self { memory: unsafe { backend.wrap(pointer, bytes) }, layout, _guard: guard }
    }

    fn view(&self) -> Result<View<'_>> {
        View::new(&self.memory, self.layout)
    }

    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        ViewMut::new(&mut self.memory, self.layout)
    }
}
