use std::sync::Arc;

use attn_api::{Error, Memory, Readback, Result};
use futures_channel::oneshot;
use wgpu::BufferUsages;

use crate::context::Context;
use crate::failure;

pub(crate) struct DeviceMemory {
    context: Arc<Context>,
    buffer: wgpu::Buffer,
    bytes: usize,
}

impl DeviceMemory {
    /// The buffer holds `bytes`, rounded up to whole words at least.
    pub(crate) fn new(context: &Arc<Context>, buffer: wgpu::Buffer, bytes: usize) -> Self {
        Self { context: context.clone(), buffer, bytes }
    }

    pub(crate) fn buffer_on(&self, context: &Context) -> Option<&wgpu::Buffer> {
        std::ptr::eq(&*self.context, context).then_some(&self.buffer)
    }
}

impl Memory for DeviceMemory {
    fn byte_len(&self) -> usize {
        self.bytes
    }

    fn alignment(&self) -> usize {
        16
    }

    fn read(&self) -> Readback<Vec<u8>> {
        read(&self.context, &self.buffer, self.bytes)
    }
}

/// Takes a copy on the device now, so that later work does not change what arrives. Outside a
/// browser, polling the result waits for the device.
pub(crate) fn read(
    context: &Arc<Context>,
    buffer: &wgpu::Buffer,
    bytes: usize,
) -> Readback<Vec<u8>> {
    let (context, staged) = (context.clone(), stage(context, buffer, bytes));
    Readback::new(async move {
        let staging = staged?;
        let (sender, mapped) = oneshot::channel();
        context.checked(|| {
            // The receiver is gone only if nobody wants the result.
            staging.map_async(wgpu::MapMode::Read, .., |result| drop(sender.send(result)));
        })?;
        context.settle().await?;
        if !matches!(mapped.await, Ok(Ok(()))) {
            return Err(failure("a result could not be read back, so the device is probably lost"));
        }
        let view = staging.get_mapped_range(..).map_err(failure)?;
        let mut copy = Vec::new();
        copy.try_reserve_exact(bytes)
            .map_err(|_| Error::OutOfMemory { bytes, is_on_device: false })?;
        copy.extend_from_slice(&view[..bytes]);
        Ok(copy)
    })
}

fn stage(context: &Context, buffer: &wgpu::Buffer, bytes: usize) -> Result<wgpu::Buffer> {
    let size = (bytes as u64).next_multiple_of(4);
    let staging = context.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
    context.submit(|encoder| encoder.copy_buffer_to_buffer(buffer, 0, &staging, 0, size))?;
    Ok(staging)
}
