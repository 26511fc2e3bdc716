//! Times work by the device's own clock, with its cache flushed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use attn_api::Result;
use wgpu::BufferUsages;

use crate::commands::{self, Command};
use crate::context::Context;
use crate::memory;

/// More than any GPU's last-level cache.
const FLUSH_BYTES: u64 = 256 << 20;

pub(crate) fn time(
    context: &Arc<Context>,
    repeats: usize,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
    let bytes = FLUSH_BYTES.min(context.capabilities.limits.max_buffer_size / 16 * 16);
    let scratch = context.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_DST)?;
    if !context.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
        return (0..repeats).map(|_| time_on_host(context, &scratch, work)).collect();
    }
    let batch = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
    let mut times = Vec::new();
    while times.len() < repeats {
        let count = batch.min(repeats - times.len()) as u32;
        times.extend(time_on_device(context, &scratch, count, work)?);
    }
    Ok(times)
}

fn time_on_host(
    context: &Context,
    scratch: &wgpu::Buffer,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<Duration> {
    context.submit(|encoder| encoder.clear_buffer(scratch, 0, None))?;
    pollster::block_on(context.settle())?;
    let start = Instant::now();
    work()?;
    pollster::block_on(context.settle())?;
    Ok(start.elapsed())
}

fn time_on_device(
    context: &Arc<Context>,
    scratch: &wgpu::Buffer,
    repeats: u32,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
    let (ty, count) = (wgpu::QueryType::Timestamp, 2 * repeats);
    let descriptor = wgpu::QuerySetDescriptor { label: None, ty, count };
    let queries = context.checked(|| context.device.create_query_set(&descriptor))?;

    for repeat in 0..repeats {
        let ((), commands) = context.capture(&mut *work)?;
        let submits: Vec<_> = commands.split(|command| matches!(command, Command::Yield)).collect();
        context.checked(|| {
            let encode = |(index, commands): (usize, &&[Command])| {
                let mut encoder = context.device.create_command_encoder(&Default::default());
                if index == 0 {
                    encoder.clear_buffer(scratch, 0, None);
                }
                let start = (index == 0).then_some(2 * repeat);
                let end = (index + 1 == submits.len()).then_some(2 * repeat + 1);
                let clock = wgpu::ComputePassTimestampWrites {
                    query_set: &queries,
                    beginning_of_pass_write_index: start,
                    end_of_pass_write_index: end,
                };
                commands::encode(commands, &mut encoder, start.or(end).map(|_| clock));
                encoder.finish()
            };
            // All encoded first, so that the device does not wait for the host while it is timed.
            for buffer in submits.iter().enumerate().map(encode).collect::<Vec<_>>() {
                context.queue.submit([buffer]);
            }
        })?;
    }

    let bytes = 8 * count as usize;
    let stamps =
        context.buffer(bytes as u64, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
    context.submit(|encoder| encoder.resolve_query_set(&queries, 0..count, &stamps, 0))?;
    let stamps = memory::read(context, &stamps, bytes).wait()?;
    let period = f64::from(context.queue.get_timestamp_period());
    let elapsed = |pair: &[u8]| {
        let [start, end]: [u64; 2] = bytemuck::pod_read_unaligned(pair);
        Duration::from_nanos((end.saturating_sub(start) as f64 * period) as u64)
    };
    Ok(stamps.chunks_exact(16).map(elapsed).collect())
}
