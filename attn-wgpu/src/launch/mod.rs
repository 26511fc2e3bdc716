//! Binds one run's tensors to a job's dispatches.

mod blocks;
mod header;
mod job;
mod windows;

use std::num::NonZeroU64;
use std::sync::Arc;

use attn_api::backend::Problem;
use attn_api::{Error, Result, View};
use wgpu::BufferUsages;

use crate::commands::Command;
use crate::context::Context;
use crate::pipelines::Pipeline;
use crate::{NAME, source};
pub(crate) use blocks::{Block, record_words};
use header::HEADER_WORDS;
pub(crate) use header::{NONE, Places};
use job::Dispatch;
pub(crate) use job::{Fit, Job, Record, RecordWords, Step};
pub(crate) use windows::{Addressed, Role, Source, Window};

/// `Tensor` in `call.wgsl`. All zeros is an absent one.
type TensorWords = [u32; 12];

/// The sinks and the three scales, which come after the bound tensors in `Call`.
const PER_HEAD_TENSORS: usize = 4;

pub(crate) struct Launch {
    context: Arc<Context>,
    /// A step with no dispatch is never compiled.
    steps: Vec<Option<(Step, Pipeline)>>,
    dispatches: Vec<Dispatch>,
    table: wgpu::Buffer,
    places: Places,
    /// One `Call` for each dispatch.
    calls: wgpu::Buffer,
    call_bytes: usize,
    /// For bindings with no tensor: one for all that are read, and one each for the written.
    stand_ins: Vec<wgpu::Buffer>,
}

/// Where each tensor's first element lies in one run.
pub(crate) struct Located<'c> {
    context: &'c Context,
    found: Vec<(Source, wgpu::Buffer, i64)>,
}

impl Located<'_> {
    pub(crate) fn add<'v>(
        &mut self,
        source: Source,
        tensor: impl Into<Option<View<'v>>>,
    ) -> Result<()> {
        let Some(view) = tensor.into() else { return Ok(()) };
        let elsewhere = || Error::WrongDevice { tensor: "of this call", backend: NAME.into() };
        let buffer = self.context.buffer_of(&view).ok_or_else(elsewhere)?.clone();
        let layout = view.layout();
        let origin = (layout.offset() as i64).wrapping_mul(layout.dtype().size() as i64);
        self.found.push((source, buffer, origin));
        Ok(())
    }

    pub(crate) fn add_all<'v>(
        &mut self,
        source: fn(usize) -> Source,
        tensors: impl IntoIterator<Item = View<'v>>,
    ) -> Result<()> {
        tensors.into_iter().enumerate().try_for_each(|(n, view)| self.add(source(n), view))
    }

    /// `None` for a tensor that is absent or empty.
    fn of<'a>(&'a self, tensor: Option<&'a Addressed>) -> Option<Placed<'a>> {
        let tensor = tensor.filter(|tensor| tensor.whole().bytes() > 0)?;
        let (_, buffer, origin) =
            self.found.iter().find(|(source, ..)| *source == tensor.source)?;
        Some(Placed { tensor, buffer, origin: origin + tensor.offset })
    }
}

struct Placed<'a> {
    tensor: &'a Addressed,
    buffer: &'a wgpu::Buffer,
    origin: i64,
}

impl Launch {
    pub(crate) fn new(job: Job<'_>, places: Places) -> Result<Self> {
        let context = &job.backend.context;
        let table = context.storage(places.table_bytes(&job)?, bytemuck::cast_slice(&job.table))?;
        let mut is_used = vec![false; job.steps.len()];
        job.dispatches.iter().for_each(|dispatch| is_used[dispatch.step] = true);
        let compile = |(step, is_used): (Step, bool)| {
            let pipeline = is_used.then(|| context.pipeline(&step.variant)).transpose()?;
            Ok(pipeline.map(|pipeline| (step, pipeline)))
        };
        let steps: Vec<_> =
            job.steps.into_iter().zip(is_used).map(compile).collect::<Result<_>>()?;

        let bindings = || steps.iter().flatten().map(|(step, _)| step.variant.bindings());
        let tensors = bindings().map(<[_]>::len).max().unwrap_or(0)
            + places.copied.len().max(PER_HEAD_TENSORS + 1);
        let call_words = HEADER_WORDS + 12 * tensors + places.expression_words + 4;
        let alignment = context.capabilities.limits.min_uniform_buffer_offset_alignment as usize;
        let call_bytes = (4 * call_words).next_multiple_of(alignment);
        let written = bindings().map(|all| all.iter().filter(|binding| binding.is_written).count());
        let stand_ins =
            (0..=written.max().unwrap_or(0)).map(|_| context.buffer(16, BufferUsages::STORAGE));
        Ok(Self {
            context: context.clone(),
            calls: calls_buffer(context, call_bytes * job.dispatches.len())?,
            stand_ins: stand_ins.collect::<Result<_>>()?,
            dispatches: job.dispatches,
            steps,
            table,
            places,
            call_bytes,
        })
    }

    /// A list for [`run`](Self::run), with no tensors yet.
    pub(crate) fn locate(&self) -> Located<'_> {
        Located { context: &self.context, found: Vec::new() }
    }

    /// An operation beside attention has no `problem`.
    pub(crate) fn run(&self, located: &Located<'_>, problem: Option<&Problem>) -> Result<()> {
        if self.dispatches.is_empty() {
            return Ok(());
        }
        let context = &*self.context;
        self.steps.iter().flatten().try_for_each(|(step, _)| check_written_apart(step, located))?;
        let mut commands = Vec::new();
        let mut copied = self.copy_small(located, &mut commands);
        copied.resize(copied.len().max(PER_HEAD_TENSORS + 1), None);
        let expression_words = problem.map(|problem| self.places.expression_words(problem));
        // A recorded run keeps its scalars until its encoder is submitted, so it cannot share them.
        let calls = match context.is_capturing() {
            true => calls_buffer(context, self.call_bytes * self.dispatches.len())?,
            false => self.calls.clone(),
        };

        context.checked(|| {
            let mut words: Vec<u32> = Vec::new();
            for dispatch in &self.dispatches {
                let Some((step, pipeline)) = &self.steps[dispatch.step] else { continue };
                let start = words.len();
                let (windows, described) = self.bind(step, dispatch, located);
                let (named, loaded) = described.split_at(step.variant.bindings().len());
                words.extend(self.places.header(step, dispatch.records.start, problem));
                words.extend(named.iter().flatten());
                let mut loaded = loaded.iter();
                for (n, copy) in copied.iter().enumerate() {
                    let bound =
                        || (n >= PER_HEAD_TENSORS).then(|| loaded.next().copied()).flatten();
                    words.extend(copy.or_else(bound).unwrap_or_default());
                }
                words.extend(expression_words.iter().flatten());
                words.resize(start + self.call_bytes / 4, 0);

                let size = NonZeroU64::new(self.call_bytes as u64);
                let call = wgpu::BufferBinding { buffer: &calls, offset: 4 * start as u64, size };
                let buffers =
                    [call, self.table.as_entire_buffer_binding()].into_iter().chain(windows);
                let [y, z] = step.grid;
                commands.extend(dispatch.starts_submit.then_some(Command::Yield));
                commands.push(Command::Dispatch {
                    pipeline: pipeline.pipeline.clone(),
                    bindings: bind_group(&context.device, pipeline, buffers),
                    grid: [dispatch.workgroups(), y, z].map(|size| size as u32),
                });
            }
            context.queue.write_buffer(&calls, 0, bytemuck::cast_slice(&words));
        })?;
        context.enqueue(commands)
    }

    /// Adds the copies into the table, and describes each copied tensor as it lies there.
    fn copy_small(
        &self,
        located: &Located<'_>,
        commands: &mut Vec<Command>,
    ) -> Vec<Option<TensorWords>> {
        let describe = |copied: &Option<(Addressed, u64)>| {
            let (tensor, to_offset) = copied.as_ref()?;
            let Some(placed) = located.of(Some(tensor)) else {
                return Some(TensorWords::default());
            };
            let (from_offset, bytes) = placed.range(tensor.whole(), 4, 4);
            let (from, to, to_offset) = (placed.buffer.clone(), self.table.clone(), *to_offset);
            commands.push(Command::Copy { from, from_offset, to, to_offset, bytes });
            Some(placed.describe(from_offset as i64 - to_offset as i64))
        };
        self.places.copied.iter().map(describe).collect()
    }

    /// A dispatch's window of each bound tensor, and the tensor as it lies in that window.
    fn bind<'a>(
        &'a self,
        step: &'a Step,
        dispatch: &Dispatch,
        located: &'a Located<'_>,
    ) -> (Vec<wgpu::BufferBinding<'a>>, Vec<TensorWords>) {
        let alignment = self.context.capabilities.binding_alignment();
        let mut written = 0;
        let bind = |(index, &window): (usize, &Window)| {
            let Some(placed) =
                located.of(step.bound[index].as_ref()).filter(|_| window.bytes() > 0)
            else {
                written += usize::from(step.writes(index));
                let stand_in = &self.stand_ins[if step.writes(index) { written } else { 0 }];
                return (stand_in.as_entire_buffer_binding(), TensorWords::default());
            };
            let (offset, size) = placed.range(window, alignment, 16);
            let binding =
                wgpu::BufferBinding { buffer: placed.buffer, offset, size: NonZeroU64::new(size) };
            (binding, placed.describe(offset as i64))
        };
        dispatch.windows.iter().enumerate().map(bind).unzip()
    }
}

impl Step {
    fn writes(&self, index: usize) -> bool {
        self.variant.bindings().get(index).is_some_and(|binding| binding.is_written)
    }
}

/// wgpu refuses this too, but in a user's encoder only when that is finished, with a panic.
fn check_written_apart(step: &Step, located: &Located<'_>) -> Result<()> {
    let placed = |is_written: bool| {
        let indices = (0..step.bound.len()).filter(move |&index| step.writes(index) == is_written);
        indices.filter_map(|index| located.of(step.bound[index].as_ref()))
    };
    for written in placed(true) {
        if let Some(read) = placed(false).find(|read| read.buffer == written.buffer) {
            let input = read.tensor.name;
            let reason = format!(
                "it shares a buffer with `{input}`, and wgpu cannot read and write one at once"
            );
            return Err(Error::InvalidTensor { tensor: written.tensor.name, reason });
        }
    }
    Ok(())
}

fn bind_group<'a>(
    device: &wgpu::Device,
    pipeline: &Pipeline,
    buffers: impl Iterator<Item = wgpu::BufferBinding<'a>>,
) -> wgpu::BindGroup {
    let entry = |(binding, buffer)| wgpu::BindGroupEntry {
        binding,
        resource: wgpu::BindingResource::Buffer(buffer),
    };
    let entries: Vec<_> = (0..).zip(buffers).map(entry).collect();
    device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.layout,
        entries: &entries,
    })
}

fn calls_buffer(context: &Context, bytes: usize) -> Result<wgpu::Buffer> {
    context.buffer(bytes as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)
}

impl Placed<'_> {
    /// The offset and size of a window in the buffer, with its ends moved out to these multiples.
    fn range(&self, window: Window, start_multiple: u64, end_multiple: u64) -> (u64, u64) {
        let start = (self.origin + window.start) as u64 / start_multiple * start_multiple;
        let end = ((self.origin + window.end) as u64).next_multiple_of(end_multiple);
        (start, end.min(self.buffer.size()) - start)
    }

    /// For a binding whose first byte is byte `offset` of the buffer.
    fn describe(&self, offset: i64) -> TensorWords {
        let mut words = TensorWords::default();
        for axis in 0..4 {
            words[axis] = self.tensor.strides[axis] as u32;
            words[4 + axis] = (self.tensor.shape[axis] - 1).min(i32::MAX as usize) as u32;
        }
        [words[8], words[9]] =
            [(self.origin - offset) as u32, source::type_code(self.tensor.dtype)];
        words
    }
}
