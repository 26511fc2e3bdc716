//! One device, with every call to it turned into a `Result`.

use std::any::Any;
use std::cell::RefCell;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{self, Poll, Waker};

use attn_api::{Error, Result, View};
use wgpu::{BufferUsages, ErrorFilter};

use crate::capabilities::Capabilities;
use crate::commands::{self, Command};
use crate::failure;
use crate::memory::DeviceMemory;
use crate::pipelines::Pipelines;

/// The most bytes that an upload stages at once.
pub(crate) const UPLOAD_BYTES: usize = 16 << 20;

/// The verdict of an error scope. It is there at once, except in a browser.
type Verdict = Pin<Box<dyn Future<Output = Option<Error>> + Send>>;

thread_local! {
    /// The captures open on this thread, innermost last, each with its context's address.
    static CAPTURES: RefCell<Vec<(usize, Vec<Command>)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Context {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) capabilities: Capabilities,
    pub(crate) pipelines: Pipelines,
    pub(crate) selection: crate::approximate::Kernels,
    loss: Arc<OnceLock<String>>,
    late_verdicts: Mutex<Vec<Verdict>>,
}

/// For state that no panic can leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Context {
    pub(crate) fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        capabilities: Capabilities,
    ) -> Self {
        Self {
            device,
            queue,
            capabilities,
            pipelines: Pipelines::default(),
            selection: Default::default(),
            loss: Arc::default(),
            late_verdicts: Mutex::default(),
        }
    }

    /// Takes the device's one callback for loss, so only for a device of our own.
    pub(crate) fn watch_for_loss(&self) {
        let loss = self.loss.clone();
        self.device.set_device_lost_callback(move |reason, message| {
            loss.get_or_init(|| format!("{reason:?} {message}"));
        });
    }

    /// Calls wgpu, and gives what it would otherwise panic with. A browser's errors arrive later,
    /// and fail a later call or the next read.
    pub(crate) fn checked<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        self.allocating(0, call)
    }

    /// [`checked`](Self::checked), for a call that needs `bytes` of memory.
    pub(crate) fn allocating<T>(&self, bytes: u64, call: impl FnOnce() -> T) -> Result<T> {
        let filters = [ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let value = call();
        let verdicts = scopes.into_iter().rev().map(|scope| -> Verdict {
            let verdict = scope.pop();
            Box::pin(async move { verdict.await.map(|error| translate(&error, bytes)) })
        });

        let mut late = lock(&self.late_verdicts);
        late.extend(verdicts);
        let mut first_error = None;
        late.retain_mut(|verdict| {
            match verdict.as_mut().poll(&mut task::Context::from_waker(Waker::noop())) {
                Poll::Ready(error) => first_error = first_error.take().or(error),
                Poll::Pending => return true,
            }
            false
        });
        self.check_loss()?;
        first_error.map_or(Ok(value), Err)
    }

    fn check_loss(&self) -> Result<()> {
        let lost =
            |reason: &String| Err(failure(format!("the device was lost: {}", reason.trim())));
        self.loss.get().map_or(Ok(()), lost)
    }

    /// Waits for the queue's work, where waiting is possible.
    fn wait(&self) -> Result<()> {
        let until = match cfg!(target_arch = "wasm32") {
            true => wgpu::PollType::Poll,
            false => wgpu::PollType::wait_indefinitely(),
        };
        // When the driver resets a device during the wait, wgpu has no error for it, only a panic.
        let wait = || self.device.poll(until);
        let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(wait));
        self.check_loss()?;
        waited.map_err(|_| failure("the device was lost while it worked"))?.map_err(failure)?;
        Ok(())
    }

    /// Waits for the queue's work, and for every verdict on it.
    pub(crate) async fn settle(&self) -> Result<()> {
        let waited = self.wait();
        let verdicts = std::mem::take(&mut *lock(&self.late_verdicts));
        for verdict in verdicts {
            verdict.await.map_or(Ok(()), Err)?;
        }
        self.check_loss().and(waited)
    }

    /// A zeroed buffer of at least `bytes`, in whole quads so that any binding can end with it.
    pub(crate) fn buffer(&self, bytes: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let limit = self.capabilities.buffer_bytes();
        if bytes > limit {
            let [value, limit] = [bytes, limit].map(saturate);
            return Err(Error::LimitExceeded { what: "the size of a wgpu buffer", value, limit });
        }
        let size = bytes.max(1).next_multiple_of(16);
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.allocating(size, || self.device.create_buffer(&descriptor))
    }

    /// A buffer for kernels, which starts with `contents`.
    pub(crate) fn storage(&self, bytes: u64, contents: &[u8]) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = self.buffer(bytes, usage)?;
        let written = contents.chunks(UPLOAD_BYTES).enumerate().try_for_each(|(index, chunk)| {
            // wgpu frees a chunk's staging memory once the device has finished its submit.
            if index > 0 {
                self.wait()?;
            }
            self.allocating(bytes, || self.write(&buffer, index * UPLOAD_BYTES, chunk))
        });
        // A user's device tells its own callback of a loss, and us only that a new buffer is invalid.
        written.map(|()| buffer).map_err(|error| match error {
            Error::Device { reason, .. } => failure(format!("the device may be lost: {reason}")),
            error => error,
        })
    }

    /// Submits a write of `contents`, padded to whole words.
    fn write(&self, buffer: &wgpu::Buffer, offset: usize, contents: &[u8]) {
        let (words, rest) = contents.split_at(contents.len() / 4 * 4);
        if !words.is_empty() {
            self.queue.write_buffer(buffer, offset as u64, words);
        }
        if !rest.is_empty() {
            let mut last = [0; 4];
            last[..rest.len()].copy_from_slice(rest);
            self.queue.write_buffer(buffer, (offset + words.len()) as u64, &last);
        }
        self.queue.submit([]);
    }

    pub(crate) fn buffer_of<'a>(&self, tensor: &View<'a>) -> Option<&'a wgpu::Buffer> {
        (tensor.device_memory()? as &dyn Any).downcast_ref::<DeviceMemory>()?.buffer_on(self)
    }

    pub(crate) fn submit(&self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            self.queue.submit([encoder.finish()]);
        })
    }

    /// Submits the commands, unless this thread is capturing them.
    pub(crate) fn enqueue(&self, mut commands: Vec<Command>) -> Result<()> {
        if self.with_capture(|captured| captured.append(&mut commands)).is_some() {
            return Ok(());
        }
        let mut submits = commands.split(|command| matches!(command, Command::Yield));
        submits.try_for_each(|commands| {
            self.submit(|encoder| commands::encode(commands, encoder, None))
        })
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.with_capture(|_| ()).is_some()
    }

    /// Calls `work`, and gives the commands that it would have submitted.
    pub(crate) fn capture<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Command>)> {
        struct Closer;
        impl Drop for Closer {
            fn drop(&mut self) {
                CAPTURES.with_borrow_mut(Vec::pop);
            }
        }
        CAPTURES.with_borrow_mut(|open| open.push((self.address(), Vec::new())));
        let _closer = Closer;
        Ok((work()?, self.with_capture(std::mem::take).unwrap_or_default()))
    }

    fn with_capture<T>(&self, visit: impl FnOnce(&mut Vec<Command>) -> T) -> Option<T> {
        CAPTURES.with_borrow_mut(|open| {
            let innermost = open.iter_mut().rfind(|(context, _)| *context == self.address());
            innermost.map(|(_, commands)| visit(commands))
        })
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

pub(crate) fn saturate(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}

fn translate(error: &wgpu::Error, bytes: u64) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } if bytes > 0 => {
            Error::OutOfMemory { bytes: saturate(bytes), is_on_device: true }
        }
        error => failure(error),
    }
}
