use std::sync::Arc;
use std::time::Duration;

use attn_api::Result;
use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUevent_flags;

use crate::errors::DriverResult;

/// Several times any GPU's L2 cache. Zeroing it also lets the host get ahead with its launches.
const FLUSH_BYTES: usize = 256 << 20;

/// Times each call between two device events, with the cache flushed before it.
pub(crate) fn time(
    stream: &Arc<CudaStream>,
    repeats: usize,
    work: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
    let mut flush = stream.alloc_zeros::<u8>(FLUSH_BYTES).while_allocating(FLUSH_BYTES)?;
    let mark = || stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).while_doing("timing");
    let mut spans = Vec::new();
    for _ in 0..repeats {
        stream.memset_zeros(&mut flush).while_doing("flushing the cache")?;
        let start = mark()?;
        work()?;
        spans.push((start, mark()?));
    }
    let elapsed = spans.iter().map(|(start, end)| start.elapsed_ms(end).while_doing("timing"));
    elapsed.map(|ms| Ok(Duration::from_secs_f32(ms?.max(0.0) / 1e3))).collect()
}
