//! Binds one call's tensors to a plan's dispatches.

use std::num::NonZeroU64;
use std::sync::Arc;

use attn_api::backend::{Call, Kernel, Problem};
use attn_api::{Error, Result, View};
use wgpu::BufferUsages;

use super::dispatches::{self, Dispatch};
use super::windows::{Addressed, Window};
use super::{Fitted, OUT, PARTIALS};
use crate::NAME;
use crate::commands::Command;
use crate::context::{Context, saturate};
use crate::pipelines::Pipeline;
use crate::shape::Shape;
use crate::source::{self, MERGE_QUADS, Variant};

/// `Tensor` in `problem.wgsl`. All zeros is an absent one.
type TensorWords = [u32; 12];

pub(super) struct Launch {
    context: Arc<Context>,
    attention: Pipeline,
    merge: Option<Pipeline>,
    /// Workgroups for each record, along the second and third axes of the grid.
    attention_grid: [u32; 2],
    merge_grid: [u32; 2],
    dispatches: Vec<Dispatch>,
    bound: Vec<Option<Addressed>>,
    is_bound: Vec<bool>,
    table: wgpu::Buffer,
    folded_heads: usize,
    first_run: usize,
    /// The start and the last index of each table of the expressions.
    table_places: Vec<[u32; 2]>,
    /// The sinks, the three scales and the expressions' tensors: those that each run copies into
    /// the table, with the byte at which they go.
    copied: Vec<Option<(Addressed, u64)>>,
    /// One `Call` of `problem.wgsl` for each dispatch.
    calls: wgpu::Buffer,
    call_bytes: usize,
    /// For bindings with no tensor. A written one cannot share its buffer.
    stand_ins: [wgpu::Buffer; 4],
}

/// Where a tensor's first element lies in this run.
#[derive(Clone)]
struct Located {
    buffer: wgpu::Buffer,
    origin: i64,
    type_code: u32,
}

impl Launch {
    pub(super) fn new(
        context: &Arc<Context>,
        problem: &Problem,
        shape: &Shape,
        fitted: Fitted,
        is_bound: Vec<bool>,
    ) -> Result<Self> {
        let Fitted { schedule, tensors: bound, records, dispatches } = fitted;
        let (mut words, first_run) = dispatches::table(problem, &schedule, &records)?;
        let tables = || source::programs(problem).flat_map(|(_, program)| program.tables());
        let mut end = words.len() as u64;
        let table_places = tables().map(|table| {
            let (start, len) = (end, table.words().len() as u64);
            end += len;
            [start as u32, len as u32 - 1]
        });
        let table_places: Vec<_> = table_places.collect();

        let scales = [0, 1, 2].map(|index| problem.input_scales().map(|all| &all[index]));
        let unbound =
            problem.tensors().iter().zip(&is_bound).map(|(t, bound)| (!bound).then_some(t));
        let mut bytes = 4 * end;
        let copied = [problem.sinks()].into_iter().chain(scales).chain(unbound).map(|tensor| {
            let (tensor, start) = (Addressed::lookup(tensor?), bytes);
            // A copy moves whole words, so each end may gain one.
            bytes = bytes.saturating_add(tensor.whole().bytes().next_multiple_of(4) + 4);
            Some((tensor, start))
        });
        let copied: Vec<_> = copied.collect();
        let limit = context.capabilities.binding_bytes() / 16 * 16;
        if bytes > limit {
            let what = "the size of a plan's work items, tables and unbound tensors";
            return Err(Error::LimitExceeded {
                what,
                value: saturate(bytes),
                limit: saturate(limit),
            });
        }
        tables().for_each(|table| words.extend_from_slice(table.words()));

        let splits = !schedule.merges().is_empty();
        let merged_rows = bound[PARTIALS].as_ref().map_or(0, |slots| slots.shape[1]);
        let value_size = problem.value_size();
        let parameters =
            source::programs(problem).map(|(_, p)| p.parameters().len()).sum::<usize>();
        let call_words =
            12 * (11 + is_bound.len().max(1)) + parameters + 2 * table_places.len() + 4;
        let alignment = context.capabilities.limits.min_uniform_buffer_offset_alignment as usize;
        let call_bytes = (4 * call_words).next_multiple_of(alignment);
        let stand_in = || context.buffer(16, BufferUsages::STORAGE);
        Ok(Self {
            context: context.clone(),
            attention: context.pipeline(&Variant::attention(problem, shape, &is_bound)?)?,
            merge: splits.then(|| context.pipeline(&Variant::merge(problem))).transpose()?,
            attention_grid: [value_size.div_ceil(shape.slice) as u32, 1],
            merge_grid: [value_size.div_ceil(4 * MERGE_QUADS) as u32, merged_rows as u32],
            table: context.storage(bytes, bytemuck::cast_slice(&words))?,
            folded_heads: schedule.tiling().folded_heads(),
            calls: calls_buffer(context, call_bytes * dispatches.len())?,
            stand_ins: [stand_in()?, stand_in()?, stand_in()?, stand_in()?],
            dispatches,
            bound,
            is_bound,
            first_run,
            table_places,
            copied,
            call_bytes,
        })
    }

    fn locate(&self, tensor: Option<View<'_>>) -> Result<Option<Located>> {
        let Some(view) = tensor else { return Ok(None) };
        let elsewhere = || Error::WrongDevice { tensor: "of this call", backend: NAME.into() };
        let layout = view.layout();
        Ok(Some(Located {
            buffer: self.context.buffer_of(&view).ok_or_else(elsewhere)?.clone(),
            origin: (layout.offset() as i64).wrapping_mul(layout.dtype().size() as i64),
            type_code: source::type_code(layout.dtype())?,
        }))
    }

    /// The tensors of `self.bound`, in its order.
    fn locate_bound(&self, call: &mut Call<'_>) -> Result<Vec<Option<Located>>> {
        let inputs = [call.q(), call.k(), call.v()].map(|view| self.locate(Some(view)));
        let mut located = Vec::from(inputs);
        located.push(self.locate(Some(call.out().as_view())));
        located.push(self.locate(call.lse().as_ref().map(|lse| lse.as_view())));
        located.push(self.locate(call.workspace().as_ref().map(|scratch| scratch.as_view())));
        let bound = call.tensors().iter().zip(&self.is_bound).filter(|(_, is_bound)| **is_bound);
        located.extend(bound.map(|(view, _)| self.locate(Some(*view))));
        located.into_iter().collect()
    }

    /// wgpu refuses this too, but in a user's encoder only when that is finished, with a panic.
    fn check_written_apart(&self, located: &[Option<Located>]) -> Result<()> {
        let used = |index: usize| {
            let tensor = self.bound[index].as_ref().filter(|tensor| tensor.whole().bytes() > 0)?;
            Some((tensor.name, &located[index].as_ref()?.buffer))
        };
        for (tensor, written) in (OUT..=PARTIALS).filter_map(used) {
            let mut inputs = (0..OUT).chain(PARTIALS + 1..self.bound.len()).filter_map(used);
            if let Some((input, _)) = inputs.find(|&(_, read)| read == written) {
                let reason = format!(
                    "it shares a buffer with `{input}`, and wgpu cannot read and write one at once"
                );
                return Err(Error::InvalidTensor { tensor, reason });
            }
        }
        Ok(())
    }

    /// Adds the copies into the table, and describes the tensors of `self.copied` as they lie there.
    fn copy_small(&self, call: &Call<'_>, commands: &mut Vec<Command>) -> Result<Vec<TensorWords>> {
        let scales = [0, 1, 2].map(|index| call.input_scales().map(|all| all[index]));
        let views = [call.sinks()]
            .into_iter()
            .chain(scales)
            .chain(call.tensors().iter().copied().map(Some));
        let describe = |(copied, view): (&Option<(Addressed, u64)>, _)| {
            let (Some((tensor, to_offset)), Some(located)) = (copied, self.locate(view)?) else {
                return Ok(TensorWords::default());
            };
            let (from_offset, bytes) = located.range(tensor.whole(), 4, 4);
            let (from, to, to_offset) = (located.buffer.clone(), self.table.clone(), *to_offset);
            commands.push(Command::Copy { from, from_offset, to, to_offset, bytes });
            Ok(located.describe(tensor, from_offset as i64 - to_offset as i64))
        };
        self.copied.iter().zip(views).map(describe).collect()
    }

    /// The scalars at the head of `Call` in `problem.wgsl`.
    fn header(&self, problem: &Problem, dispatch: &Dispatch) -> [u32; 12] {
        let unit = if source::scales_first(problem) { 1.0 } else { problem.scale() };
        [
            dispatch.records.start as u32,
            self.folded_heads as u32,
            problem.group_size() as u32,
            self.first_run as u32,
            problem.head_size() as u32,
            problem.value_size() as u32,
            problem.band().lower().cast_unsigned(),
            problem.band().upper().cast_unsigned(),
            problem.scale().to_bits(),
            unit.to_bits(),
            f32::NEG_INFINITY.to_bits(),
            0,
        ]
    }

    fn expression_words(&self, problem: &Problem) -> Vec<u32> {
        let (mut words, mut places) = (Vec::new(), self.table_places.iter());
        for (_, program) in source::programs(problem) {
            words.extend(program.parameters().iter().map(|value| value.to_bits()));
            words.extend(places.by_ref().take(program.tables().len()).flatten());
        }
        words
    }

    /// A dispatch's window of each bound tensor, and the tensor as it lies in that window.
    fn bind<'a>(
        &'a self,
        dispatch: &Dispatch,
        located: &'a [Option<Located>],
    ) -> (Vec<wgpu::BufferBinding<'a>>, Vec<TensorWords>) {
        let alignment = self.context.capabilities.limits.min_storage_buffer_offset_alignment;
        let bind =
            |index: usize| match (&self.bound[index], &located[index], dispatch.windows[index]) {
                (Some(tensor), Some(located), window) if window.bytes() > 0 => {
                    let (offset, size) = located.range(window, u64::from(alignment).max(16), 16);
                    let binding = wgpu::BufferBinding {
                        buffer: &located.buffer,
                        offset,
                        size: NonZeroU64::new(size),
                    };
                    (binding, located.describe(tensor, offset as i64))
                }
                _ => {
                    let written =
                        (0..3).find(|n| source::WRITTEN_BINDINGS.start as usize + n == index + 2);
                    (
                        self.stand_ins[written.unwrap_or(3)].as_entire_buffer_binding(),
                        TensorWords::default(),
                    )
                }
            };
        (0..self.bound.len()).map(bind).unzip()
    }

    fn command(&self, dispatch: &Dispatch, bindings: Vec<wgpu::BufferBinding<'_>>) -> Command {
        let (kernel, [y, z], count) = match &self.merge {
            Some(merge) if dispatch.merges => (merge, self.merge_grid, source::FIXED_BINDINGS),
            _ => (&self.attention, self.attention_grid, u32::MAX),
        };
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        };
        let entries: Vec<_> = (0..count).zip(bindings).map(entry).collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &kernel.layout, entries: &entries };
        Command::Dispatch {
            pipeline: kernel.pipeline.clone(),
            bindings: self.context.device.create_bind_group(&descriptor),
            grid: [dispatch.records.len() as u32, y, z],
        }
    }
}

impl Kernel for Launch {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        if self.dispatches.is_empty() {
            return Ok(());
        }
        let context = &*self.context;
        let mut commands = Vec::new();
        let located = self.locate_bound(&mut call)?;
        self.check_written_apart(&located)?;
        let copied = self.copy_small(&call, &mut commands)?;
        let (per_head, loaded) = copied.split_at(4);
        let expression_words = self.expression_words(call.problem());
        // A recorded run keeps its scalars until its encoder is submitted, so it cannot share them.
        let calls = match context.is_capturing() {
            true => calls_buffer(context, self.call_bytes * self.dispatches.len())?,
            false => self.calls.clone(),
        };

        context.checked(|| {
            let mut words: Vec<u32> = Vec::new();
            for dispatch in &self.dispatches {
                let start = words.len();
                let (windows, described) = self.bind(dispatch, &located);
                let (fixed, mut bound) =
                    (&described[..=PARTIALS], described[PARTIALS + 1..].iter());
                words.extend(self.header(call.problem(), dispatch));
                words.extend(fixed.iter().chain(per_head).flatten());
                for (copy, &is_bound) in loaded.iter().zip(&self.is_bound) {
                    words.extend(is_bound.then(|| bound.next()).flatten().unwrap_or(copy));
                }
                if loaded.is_empty() {
                    words.extend(TensorWords::default());
                }
                words.extend(&expression_words);
                words.resize(start + self.call_bytes / 4, 0);

                let size = NonZeroU64::new(self.call_bytes as u64);
                let own_call =
                    wgpu::BufferBinding { buffer: &calls, offset: 4 * start as u64, size };
                let bindings = [own_call, self.table.as_entire_buffer_binding()];
                commands.extend(dispatch.starts_submit.then_some(Command::Yield));
                commands
                    .push(self.command(dispatch, bindings.into_iter().chain(windows).collect()));
            }
            context.queue.write_buffer(&calls, 0, bytemuck::cast_slice(&words));
        })?;
        context.enqueue(commands)
    }
}

fn calls_buffer(context: &Context, bytes: usize) -> Result<wgpu::Buffer> {
    context.buffer(bytes as u64, BufferUsages::UNIFORM | BufferUsages::COPY_DST)
}

impl Located {
    /// The offset and size of a window in the buffer, with its ends moved out to these multiples.
    fn range(&self, window: Window, start_multiple: u64, end_multiple: u64) -> (u64, u64) {
        let start = (self.origin + window.start) as u64 / start_multiple * start_multiple;
        let end = ((self.origin + window.end) as u64).next_multiple_of(end_multiple);
        (start, end.min(self.buffer.size()) - start)
    }

    /// For a binding whose first byte is byte `offset` of the buffer.
    fn describe(&self, tensor: &Addressed, offset: i64) -> TensorWords {
        let mut words = TensorWords::default();
        for axis in 0..4 {
            words[axis] = tensor.strides[axis] as u32;
            words[4 + axis] = (tensor.shape[axis] - 1).min(i32::MAX as usize) as u32;
        }
        [words[8], words[9]] = [(self.origin - offset) as u32, self.type_code];
        words
    }
}
