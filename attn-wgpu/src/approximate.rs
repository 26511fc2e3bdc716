//! Chooses blocks of scores by their contents, with the kernels of `select.wgsl`.

use std::num::NonZeroU64;
use std::sync::Mutex;

use attn_api::backend::Operand;
use attn_api::backend::selection::{self, SelectionCall, Side};
use attn_api::{DType, Error, Result, View};
use wgpu::{BufferBinding, BufferUsages, ComputePipeline};

use crate::commands::Command;
use crate::context::{Context, lock, saturate};
use crate::source::Settings;
use crate::{NAME, pipelines, unsupported};

const STEPS: [&str; 3] = ["SUMMARISES", "WEIGHS", "PICKS"];
const TYPES: [(&str, DType); 5] = [
    ("IS_F32", DType::F32),
    ("IS_F16", DType::F16),
    ("IS_BF16", DType::BF16),
    ("IS_F8", DType::F8E4M3),
    ("IS_I8", DType::I8),
];
/// In each of the steps. Picking waits at many barriers, where fewer threads are quicker.
const THREADS: [usize; 3] = [128, 128, 64];
/// The words of `Call` in `select.wgsl`, with its padding.
const CALL_WORDS: usize = 40;

/// The three kernels, once they have been needed.
#[derive(Default)]
pub(crate) struct Kernels(Mutex<Option<[ComputePipeline; 3]>>);

fn source(step: usize) -> String {
    let mut sizes = vec![
        ("THREADS", THREADS[step]),
        ("POOL", selection::POOL),
        ("SPAN", selection::SPAN),
        ("PANEL", selection::PANEL),
        ("ROW", selection::ROW),
        ("PANEL_MEMBERS", selection::PANEL_MEMBERS),
    ];
    sizes.extend(TYPES.iter().map(|(name, _)| *name).zip(1..));
    let flags = STEPS.map(|name| (name, name == STEPS[step])).into();
    let settings = Settings { sizes, flags, ..Settings::default() };
    settings.declarations() + &settings.expand(include_str!("kernels/select.wgsl"))
}

fn kernels(context: &Context) -> Result<[ComputePipeline; 3]> {
    let mut kernels = lock(&context.selection.0);
    if let Some(kernels) = &*kernels {
        return Ok(kernels.clone());
    }
    let compiled = context.checked(|| {
        [0, 1, 2].map(|step| {
            let source = wgpu::ShaderSource::Wgsl(source(step).into());
            let descriptor = wgpu::ShaderModuleDescriptor { label: Some("selection"), source };
            pipelines::link(&context.device, &context.device.create_shader_module(descriptor), None)
        })
    })?;
    Ok(kernels.insert(compiled).clone())
}

/// A binding that holds all of a tensor, and the byte in it of the tensor's first element.
fn bind<'a>(
    context: &Context,
    name: &'static str,
    view: &View<'a>,
) -> Result<(BufferBinding<'a>, u32)> {
    let elsewhere = || Error::WrongDevice { tensor: name, backend: NAME.into() };
    let (buffer, layout) = (context.buffer_of(view).ok_or_else(elsewhere)?, view.layout());
    let (size, axes) = (layout.dtype().size() as u64, layout.shape().iter().zip(layout.strides()));
    let backwards =
        axes.map(|(&len, &stride)| len.saturating_sub(1) * stride.min(0).unsigned_abs());
    let lowest = layout.offset().saturating_sub(backwards.sum()) as u64 * size;
    let alignment = u64::from(context.capabilities.limits.min_storage_buffer_offset_alignment);
    let offset = lowest / alignment * alignment;
    let bytes =
        (layout.byte_len() as u64).next_multiple_of(16).min(buffer.size()).saturating_sub(offset);
    let limit = context.capabilities.binding_bytes().min(u32::MAX.into());
    if bytes > limit {
        let what = "for a selection on wgpu, the bytes that one tensor spans";
        return Err(Error::LimitExceeded { what, value: saturate(bytes), limit: saturate(limit) });
    }
    let origin = (layout.offset() as u64 * size - offset) as u32;
    Ok((BufferBinding { buffer, offset, size: NonZeroU64::new(bytes) }, origin))
}

/// `Strided` in `select.wgsl`.
fn strided(tensor: &Operand, origin: u32) -> Result<[u32; 8]> {
    let dtype = tensor.dtype();
    let code = TYPES.iter().position(|&(_, known)| known == dtype);
    let code = code.ok_or_else(|| unsupported(format!("a selection over {dtype}")))? as u32 + 1;
    let [a, b, c, d] = tensor.strides().map(|stride| (stride * dtype.size() as isize) as u32);
    Ok([a, b, c, d, origin, code, 0, 0])
}

/// One kernel's workgroups, its words after the sizes, and its bindings after the table.
struct Step<'a> {
    kernel: usize,
    workgroups: usize,
    words: Vec<u32>,
    bindings: Vec<BufferBinding<'a>>,
}

fn summary<'a>(context: &Context, side: &Side<'a>, target: BufferBinding<'a>) -> Result<Step<'a>> {
    let ((view, tensor), [pools, count]) = (&side.rows, side.pools);
    let (rows, origin) = bind(context, tensor.name(), view)?;
    let mut words = Vec::from(strided(tensor, origin)?);
    let scales = match &side.scales {
        Some((view, scales)) => {
            let (binding, origin) = bind(context, scales.name(), view)?;
            words.extend(strided(scales, origin)?);
            binding
        }
        None => {
            words.extend([0; 8]);
            rows.clone()
        }
    };
    let [_, heads, _, features] = tensor.shape();
    words.extend([pools, count, side.active, heads, side.planes, features].map(|n| n as u32));
    Ok(Step { kernel: 0, workgroups: count * heads, words, bindings: vec![rows, scales, target] })
}

pub(crate) fn select_blocks(context: &Context, mut call: SelectionCall<'_>) -> Result<()> {
    let (kernels, sizes, sides, table) =
        (kernels(context)?, call.sizes(), call.sides(), call.table());
    let buffers = call.buffers();
    let views = buffers.each_ref().map(|buffer| buffer.as_view());
    let whole = |view| bind(context, "of a selection", view).map(|(binding, _)| binding);
    let [queries, keys, logits, keep] = views.each_ref().map(whole);
    let (table, summaries, logits, keep) = (whole(&table)?, [queries?, keys?], logits?, keep?);

    let mut steps = Vec::new();
    for (side, target) in sides.iter().zip(&summaries).filter(|(side, _)| side.pools[1] > 0) {
        steps.push(summary(context, side, target.clone())?);
    }
    let bindings = summaries.into_iter().chain([logits.clone()]).collect();
    steps.push(Step { kernel: 1, workgroups: sizes.panels[1], words: Vec::new(), bindings });
    let bindings = vec![logits, keep];
    steps.push(Step { kernel: 2, workgroups: sizes.rows[1], words: Vec::new(), bindings });
    steps.retain(|step| step.workgroups > 0);

    let limits = &context.capabilities.limits;
    let call_bytes =
        (4 * CALL_WORDS).next_multiple_of(limits.min_uniform_buffer_offset_alignment as usize);
    // A buffer of its own, since a recorded run keeps its scalars until its encoder is submitted.
    let calls = context.buffer(
        (call_bytes * steps.len()) as u64,
        BufferUsages::UNIFORM | BufferUsages::COPY_DST,
    )?;
    let commands = context.checked(|| {
        let mut words: Vec<u32> = Vec::new();
        let mut commands = Vec::new();
        for step in steps {
            let (offset, size) = (4 * words.len(), NonZeroU64::new(call_bytes as u64));
            words.extend(sizes.words().into_iter().chain(step.words));
            words.resize((offset + call_bytes) / 4, 0);
            let own_call = BufferBinding { buffer: &calls, offset: offset as u64, size };
            let bindings = [own_call, table.clone()].into_iter().chain(step.bindings);
            let entry = |(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(buffer),
            };
            let entries: Vec<_> = (0..).zip(bindings).map(entry).collect();
            let pipeline = kernels[step.kernel].clone();
            let layout = &pipeline.get_bind_group_layout(0);
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
            let across = step.workgroups.min(limits.max_compute_workgroups_per_dimension as usize);
            commands.push(Command::Dispatch {
                pipeline,
                bindings: context.device.create_bind_group(&descriptor),
                grid: [across as u32, step.workgroups.div_ceil(across) as u32, 1],
            });
        }
        context.queue.write_buffer(&calls, 0, bytemuck::cast_slice(&words));
        commands
    })?;
    context.enqueue(commands)
}
