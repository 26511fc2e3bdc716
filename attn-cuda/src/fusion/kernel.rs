//! Plans and launches an elementwise or row job.

use std::ffi::c_void;
use std::sync::Arc;

use attn_api::backend::fusion::gpu::{Form, Launches, Port, Room};
use attn_api::backend::fusion::{FusedCall, FusedKernel, Job, PreparedJob};
use attn_api::{Error, Result};
use cudarc::driver::{CudaFunction, CudaStream, result};

use super::source;
use crate::errors::{DriverResult, failure};
use crate::launch::queue::{Queue, Upload, argument};
use crate::{CudaBackend, CudaMemory, graph};

struct Kernel {
    queue: Queue,
    stream: Arc<CudaStream>,
    function: CudaFunction,
    launches: Launches,
    /// Each with the word that holds its origin.
    ports: Vec<(Port, usize)>,
    partials: Option<CudaMemory>,
}

pub(super) fn prepare(backend: &CudaBackend, job: &Job) -> Result<PreparedJob> {
    let room =
        Room::new(u64::MAX, u64::MAX, source::RESIDENT_BLOCKS * backend.device.multiprocessors);
    let mut forms = source::forms(job);
    let mut chosen = forms.iter().position(Form::fits).ok_or_else(|| failure("no kernel fits"))?;
    let launches = match forms[chosen].launches(room) {
        Err(Error::LimitExceeded { .. }) => {
            (forms, chosen) = (vec![forms[chosen].finest()], 0);
            forms[0].launches(room)?
        }
        launches => launches?,
    };
    let text = source::source_of(&forms);
    let scratch = |floats| CudaMemory::unset(&backend.stream, 4 * floats);
    let kernel = Kernel {
        queue: Upload::default().into_queue(&backend.stream)?,
        stream: backend.stream.clone(),
        function: backend.device.module("fused", &text)?.named(&source::kernel_name(chosen))?,
        ports: forms[chosen]
            .ports()
            .map(|port| (port, forms[chosen].origin_word(port.number)))
            .collect(),
        partials: Some(launches.scratch_floats).filter(|&n| n > 0).map(scratch).transpose()?,
        launches,
    };
    Ok(PreparedJob::new(job, text.into(), kernel))
}

impl FusedKernel for Kernel {
    fn run(&mut self, call: FusedCall<'_, '_>) -> Result<()> {
        let tensors = super::addresses(&self.queue, call)?;
        self.partials.iter().for_each(CudaMemory::note_use);
        let partials = self.partials.as_ref().map_or(0, CudaMemory::pointer);
        for piece in &self.launches.pieces {
            let mut windows = vec![0; piece.windows.len()];
            let mut words = piece.words.clone();
            for (port, origin_word) in &self.ports {
                let (bytes, tensors) =
                    (port.dtype.size() as u64, &tensors[usize::from(port.is_written)]);
                let start = tensors[port.tensor] + piece.windows[port.number].start as u64 * bytes;
                windows[port.number] = start / 16 * 16;
                words[*origin_word] = (start % 16 / bytes) as u32;
            }
            let (blocks, threads) = (piece.blocks as u32, self.launches.threads);
            let arguments =
                [argument(&*words), argument(&*windows), argument(&partials), argument(&blocks)];
            match self.launches.waiting_blocks {
                None => {
                    self.queue.launch(&self.function, [blocks, 1, 1], (threads, 0), arguments)?
                }
                Some(most) => {
                    self.queue.clear(partials, 4 * self.launches.scratch_floats)?;
                    self.launch_together(blocks.min(most as u32), arguments)?;
                }
            }
        }
        Ok(())
    }
}

impl Kernel {
    /// The driver runs all these blocks at once or refuses them, so none can wait for ever.
    fn launch_together(&self, blocks: u32, mut arguments: [*mut c_void; 4]) -> Result<()> {
        let (function, stream) = (self.function.cu_function(), graph::destination(&self.stream));
        let (grid, block) = ((blocks, 1, 1), (self.launches.threads as u32, 1, 1));
        // SAFETY: the arguments point at live values laid out as the kernel declares them. It
        // touches the job's accesses, which attn-api has checked, and the partial results.
        unsafe {
            result::launch_cooperative_kernel(function, grid, block, 0, stream, &mut arguments)
        }
        .while_doing("launching a kernel whose blocks wait for each other")
    }
}
