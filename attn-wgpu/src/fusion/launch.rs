//! Binds one run's tensors to a fused job's dispatches.

use std::num::NonZeroU64;
use std::sync::Arc;

use attn_api::backend::fusion::gpu::Launches;
use attn_api::backend::fusion::{FusedCall, FusedKernel};
use attn_api::{Error, Result, View};
use wgpu::{BufferBinding, BufferUsages};

use super::Kernel;
use super::bindings::{self, Bindings};
use crate::NAME;
use crate::commands::Command;
use crate::context::{Context, saturate};
use crate::pipelines::Pipeline;

pub(super) struct Launch {
    context: Arc<Context>,
    pipeline: Pipeline,
    bindings: Bindings,
    launches: Launches,
    grids: Vec<[u32; 3]>,
    origin_words: Vec<usize>,
    partials: Option<wgpu::Buffer>,
    /// One `Call` of `common.wgsl` for each piece, each of `call_words`.
    calls: wgpu::Buffer,
    call_words: usize,
    /// What `calls` holds. Most runs find there what they need.
    written: Vec<u32>,
    /// Whether an encoder that is not ours may still read `calls`.
    is_recorded: bool,
    pieces_in_submit: usize,
    /// What runs in place of a ragged kernel where a buffer ends inside one of its chunks.
    pub(super) spare: Option<Box<Launch>>,
}

/// A tensor's buffer, and the byte of its first element.
type Located = (wgpu::Buffer, u64);

fn calls_buffer(context: &Context, words: usize) -> Result<wgpu::Buffer> {
    context.buffer(4 * words as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)
}

impl Launch {
    pub(super) fn new(
        context: &Arc<Context>,
        kernel: &Kernel<'_>,
        pipeline: Pipeline,
        launches: Launches,
        points_in_submit: u64,
    ) -> Result<Self> {
        let points = launches.pieces[0].shape.iter().product::<usize>() as u64;
        let (form, limits) = (&kernel.form, &context.capabilities.limits);
        let grids = launches.pieces.iter().map(|piece| match kernel.tiling {
            Some(tiling) => tiling.grid(&piece.shape),
            None => {
                let lines =
                    piece.blocks.div_ceil(limits.max_compute_workgroups_per_dimension as usize);
                [piece.blocks.div_ceil(lines), lines, 1]
            }
        });
        let call_words = (form.words() + 4)
            .next_multiple_of(limits.min_uniform_buffer_offset_alignment as usize / 4);
        let partials = || context.buffer(4 * launches.scratch_floats as u64, BufferUsages::STORAGE);
        Ok(Self {
            context: context.clone(),
            pipeline,
            bindings: kernel.bindings.clone(),
            grids: grids.map(|grid| grid.map(|size| size as u32)).collect(),
            origin_words: (0..form.accesses()).map(|port| form.origin_word(port)).collect(),
            partials: kernel.bindings.has_partials.then(partials).transpose()?,
            calls: calls_buffer(context, call_words * launches.pieces.len())?,
            call_words,
            written: Vec::new(),
            is_recorded: false,
            pieces_in_submit: saturate(points_in_submit / points).max(1),
            spare: None,
            launches,
        })
    }

    /// The inputs and the outputs.
    fn locate(&self, mut call: FusedCall<'_, '_>) -> Result<[Vec<Located>; 2]> {
        let locate = |view: &View<'_>| {
            let elsewhere = || Error::WrongDevice { tensor: "of this call", backend: NAME.into() };
            let (buffer, layout) =
                (self.context.buffer_of(view).ok_or_else(elsewhere)?, view.layout());
            Ok((buffer.clone(), layout.offset() as u64 * layout.dtype().size() as u64))
        };
        let inputs: Vec<_> = call.inputs().iter().map(locate).collect::<Result<_>>()?;
        let outputs: Vec<_> =
            call.outputs().map(|v| locate(&v.as_view())).collect::<Result<_>>()?;
        // wgpu refuses this too, but in a user's encoder only when that is finished, with a panic.
        if outputs.iter().any(|output| inputs.iter().any(|input| input.0 == output.0)) {
            let reason =
                "it shares a buffer with an input, and wgpu cannot read and write one at once";
            return Err(Error::InvalidTensor { tensor: "output", reason: reason.into() });
        }
        Ok([inputs, outputs])
    }

    fn cuts_a_chunk(&self, tensors: &[Vec<Located>; 2]) -> bool {
        self.bindings.tensors.iter().any(|binding| {
            let (buffer, origin) =
                &tensors[usize::from(binding.0[0].is_written)][binding.0[0].tensor];
            let is_cut =
                |piece| (origin + binding.window(piece).end).next_multiple_of(16) > buffer.size();
            binding.0.iter().any(|port| port.is_ragged) && self.launches.pieces.iter().any(is_cut)
        })
    }

    /// Each piece's windows, and the calls that say where its ports start in them.
    fn bind<'a>(&self, tensors: &'a [Vec<Located>; 2]) -> (Vec<Vec<BufferBinding<'a>>>, Vec<u32>) {
        let alignment = bindings::alignment(&self.context.capabilities);
        let (mut windows, mut words) = (Vec::new(), Vec::new());
        for piece in &self.launches.pieces {
            let call = words.len();
            words.extend(piece.words.iter().copied().chain([f32::NEG_INFINITY.to_bits()]));
            words.resize(call + self.call_words, 0);
            let bind = self.bindings.tensors.iter().map(|binding| {
                let (first, window) = (binding.0[0], binding.window(piece));
                let (buffer, origin) = &tensors[usize::from(first.is_written)][first.tensor];
                let offset = (origin + window.start) / alignment * alignment;
                let end = (origin + window.end).next_multiple_of(16).min(buffer.size());
                for port in &binding.0 {
                    let bytes = port.dtype.size() as u64;
                    let start = origin + piece.windows[port.number].start as u64 * bytes;
                    words[call + self.origin_words[port.number]] =
                        ((start - offset) / bytes) as u32;
                }
                BufferBinding { buffer, offset, size: NonZeroU64::new(end - offset) }
            });
            windows.push(bind.collect());
        }
        (windows, words)
    }

    fn dispatch(&self, piece: usize, windows: Vec<BufferBinding<'_>>) -> Command {
        let bytes = 4 * self.call_words as u64;
        let (offset, size) = (piece as u64 * bytes, NonZeroU64::new(bytes));
        let call = BufferBinding { buffer: &self.calls, offset, size };
        let partials = self.partials.as_ref().map(wgpu::Buffer::as_entire_buffer_binding);
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        };
        let entries: Vec<_> =
            (0..).zip([call].into_iter().chain(windows).chain(partials)).map(entry).collect();
        let (pipeline, layout) = (self.pipeline.pipeline.clone(), &self.pipeline.layout);
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        let bindings = self.context.device.create_bind_group(&descriptor);
        Command::Dispatch { pipeline, bindings, grid: self.grids[piece] }
    }

    fn enqueue(&mut self, tensors: &[Vec<Located>; 2]) -> Result<()> {
        let (context, (windows, words)) = (self.context.clone(), self.bind(tensors));
        if words != self.written {
            if self.is_recorded {
                (self.calls, self.is_recorded) = (calls_buffer(&context, words.len())?, false);
            }
            self.written.clear();
            let bytes = bytemuck::cast_slice(&words);
            context.checked(|| context.queue.write_buffer(&self.calls, 0, bytes))?;
            self.written = words;
        }
        self.is_recorded |= context.is_capturing();

        let commands = context.checked(|| {
            let mut commands = Vec::new();
            for (piece, windows) in windows.into_iter().enumerate() {
                let is_full = piece > 0 && piece % self.pieces_in_submit == 0;
                commands.extend(is_full.then_some(Command::Yield));
                commands.push(self.dispatch(piece, windows));
            }
            commands
        })?;
        context.enqueue(commands)
    }
}

impl FusedKernel for Launch {
    fn run(&mut self, call: FusedCall<'_, '_>) -> Result<()> {
        let tensors = self.locate(call)?;
        let needs_spare = self.cuts_a_chunk(&tensors);
        match &mut self.spare {
            Some(spare) if needs_spare => spare.enqueue(&tensors),
            _ => self.enqueue(&tensors),
        }
    }
}
