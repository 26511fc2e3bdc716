//! The most memory that was in use since it was last reset.

use anyhow::Result;
use candle_core::Device;
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Lowers the peak to what is in use now, and gives that.
pub fn reset_peak(device: &Device) -> Result<usize> {
    match device {
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(device) => pool::reset_peak(device),
        _ => {
            HEAP.reset_peak_usage();
            Ok(HEAP.current_usage())
        }
    }
}

/// In bytes: of the heap on the CPU, and of the pool that candle allocates from on CUDA.
pub fn peak(device: &Device) -> Result<usize> {
    match device {
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(device) => pool::peak(device),
        _ => Ok(HEAP.peak_usage()),
    }
}

pub fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

#[cfg(feature = "candle-cuda")]
mod pool {
    use anyhow::Result;
    use candle_core::CudaDevice;
    use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute, CUmemoryPool};

    const PEAK: CUmemPool_attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    const IN_USE: CUmemPool_attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;

    fn pool(device: &CudaDevice) -> Result<CUmemoryPool> {
        let (stream, mut pool) = (device.cuda_stream(), std::ptr::null_mut());
        stream.synchronize()?;
        // SAFETY: the device is open, and the call writes one handle.
        unsafe { sys::cuDeviceGetMemPool(&raw mut pool, stream.context().cu_device()) }.result()?;
        Ok(pool)
    }

    fn read(device: &CudaDevice, counter: CUmemPool_attribute) -> Result<usize> {
        let (pool, mut bytes) = (pool(device)?, 0_u64);
        // SAFETY: the pool is the device's own, and both counters are a u64.
        unsafe { sys::cuMemPoolGetAttribute(pool, counter, (&raw mut bytes).cast()) }.result()?;
        Ok(bytes.try_into()?)
    }

    pub fn reset_peak(device: &CudaDevice) -> Result<usize> {
        let (pool, mut zero) = (pool(device)?, 0_u64);
        // SAFETY: as in `read`.
        unsafe { sys::cuMemPoolSetAttribute(pool, PEAK, (&raw mut zero).cast()) }.result()?;
        read(device, IN_USE)
    }

    pub fn peak(device: &CudaDevice) -> Result<usize> {
        read(device, PEAK)
    }
}
