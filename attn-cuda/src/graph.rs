//! Records runs once, and enqueues them again with one call.
//!
//! Launches are captured on a stream of their own. The backend's stream stays as it is, so that other
//! threads, allocations and uploads cannot end up in a graph.

use std::cell::RefCell;
use std::fmt;
use std::sync::{Arc, Weak};

use attn_api::Result;
use cudarc::driver::sys::{self, CUstreamCaptureMode};
use cudarc::driver::{CudaStream, result};

use crate::errors::{DriverResult, failure};
use crate::memory::Region;

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

struct Recording {
    /// The stream whose launches are diverted, and the one that captures them.
    stream: Arc<CudaStream>,
    capturing: Arc<CudaStream>,
    regions: Vec<Weak<Region>>,
}

fn while_recording<T>(
    stream: &Arc<CudaStream>,
    act: impl FnOnce(&mut Recording) -> T,
) -> Option<T> {
    RECORDING.with_borrow_mut(|recording| {
        recording.as_mut().filter(|recording| Arc::ptr_eq(&recording.stream, stream)).map(act)
    })
}

/// Where this thread's launches for `stream` go.
pub(crate) fn destination(stream: &Arc<CudaStream>) -> sys::CUstream {
    while_recording(stream, |recording| recording.capturing.cu_stream())
        .unwrap_or(stream.cu_stream())
}

/// Notes that a launch for `stream` is about to be given an address in this region.
pub(crate) fn note_use(stream: &Arc<CudaStream>, region: &Arc<Region>) {
    while_recording(stream, |recording| recording.regions.push(Arc::downgrade(region)));
}

/// Runs that [`CudaBackend::capture`](crate::CudaBackend::capture) recorded.
pub struct CudaGraph {
    stream: Arc<CudaStream>,
    executable: sys::CUgraphExec,
    regions: Vec<Weak<Region>>,
}

// SAFETY: the driver lets any thread use a graph, one at a time, and every use takes `&mut self`.
unsafe impl Send for CudaGraph {}

/// A graph as the capture leaves it, before it can run.
struct Captured(sys::CUgraph);

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: this is the graph's only owner, and what was made from it does not need it.
        let _ = unsafe { result::graph::destroy(self.0) };
    }
}

/// Ends this thread's recording, even if the caller's closure panics.
struct Recorder;

impl Recorder {
    fn finish(&mut self) -> Result<(Captured, Vec<Weak<Region>>)> {
        let recording = RECORDING.take().ok_or_else(|| failure("no graph is being captured"))?;
        // SAFETY: the stream is alive, and is capturing.
        let graph = unsafe { result::stream::end_capture(recording.capturing.cu_stream()) };
        Ok((Captured(graph.while_doing("capturing a graph")?), recording.regions))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl CudaGraph {
    pub(crate) fn capture(
        stream: &Arc<CudaStream>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        refuse_while_recording()?;
        let capturing = stream.context().new_stream().while_doing("creating a stream")?;
        capturing
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .while_doing("starting to capture a graph")?;
        RECORDING.set(Some(Recording { stream: stream.clone(), capturing, regions: Vec::new() }));
        let mut recorder = Recorder;
        work()?;
        let (captured, mut regions) = recorder.finish()?;
        regions.sort_unstable_by_key(Weak::as_ptr);
        regions.dedup_by(|a, b| a.ptr_eq(b));

        let mut executable = std::ptr::null_mut();
        stream.context().bind_to_thread().while_doing("selecting the device")?;
        // SAFETY: the graph is alive, and `executable` is a live pointer.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, captured.0, 0) }
            .result()
            .while_doing("preparing a graph")?;
        let graph = Self { stream: stream.clone(), executable, regions };
        graph.hold_regions().map(|_| graph)
    }

    /// Enqueues the recorded runs on the backend's stream. They see what their tensors hold by then,
    /// and their plans as last updated.
    ///
    /// It is an error if one of those tensors, or a plan whose data they read, has been dropped.
    pub fn replay(&mut self) -> Result<()> {
        refuse_while_recording()?;
        let _held = self.hold_regions()?;
        self.stream.context().bind_to_thread().while_doing("selecting the device")?;
        // SAFETY: kernels stay loaded for good. All the memory that these ones touch is held until
        // they are enqueued, and is then freed in this stream's order.
        unsafe { result::graph::launch(self.executable, self.stream.cu_stream()) }
            .while_doing("replaying a graph")
    }

    fn hold_regions(&self) -> Result<Vec<Arc<Region>>> {
        let held: Option<_> = self.regions.iter().map(Weak::upgrade).collect();
        held.ok_or_else(|| failure("a tensor or a plan that the graph uses has been dropped"))
    }
}

fn refuse_while_recording() -> Result<()> {
    match RECORDING.with_borrow(Option::is_some) {
        true => Err(failure("a graph cannot be captured or replayed inside a capture")),
        false => Ok(()),
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and the driver waits for replays that are still running.
        let _ = unsafe { result::graph::exec_destroy(self.executable) };
    }
}

impl fmt::Debug for CudaGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaGraph(over {} buffers)", self.regions.len())
    }
}
