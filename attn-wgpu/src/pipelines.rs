//! Compiles each kernel once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use attn_api::Result;

use crate::context::{Context, lock};
use crate::source::Variant;

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) pipeline: wgpu::ComputePipeline,
    pub(crate) layout: wgpu::BindGroupLayout,
}

/// Each kernel has a lock of its own, so that different ones compile side by side.
#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<Key, Arc<Entry>>>);

type Entry = Mutex<Option<Pipeline>>;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Variant(Box<Variant>),
    Generated(String),
}

impl Context {
    pub(crate) fn pipeline(&self, variant: &Variant) -> Result<Pipeline> {
        let written = std::iter::once(false)
            .chain(variant.bindings().iter().map(|binding| binding.is_written))
            .chain(std::iter::repeat_n(false, variant.bound_loads()));
        self.compiled(Key::Variant(variant.clone().into()), written, || variant.source())
    }

    /// A kernel that is no variant. `text` decides its source, and which bindings are `written`.
    pub(crate) fn generated_pipeline(
        &self,
        text: &str,
        written: impl Iterator<Item = bool>,
        source: impl FnOnce() -> String,
    ) -> Result<Pipeline> {
        self.compiled(Key::Generated(text.into()), written, || Ok(source()))
    }

    fn compiled(
        &self,
        key: Key,
        written: impl Iterator<Item = bool>,
        source: impl FnOnce() -> Result<String>,
    ) -> Result<Pipeline> {
        let entry = lock(&self.pipelines.0).entry(key).or_default().clone();
        let mut entry = lock(&entry);
        match &*entry {
            Some(pipeline) => Ok(pipeline.clone()),
            None => {
                let source = source()?;
                let pipeline = self.checked(|| compile(&self.device, written, source))?;
                Ok(entry.insert(pipeline).clone())
            }
        }
    }
}

/// Binding 0 is the call, and `written` tells of each storage binding after it.
fn compile(device: &wgpu::Device, written: impl Iterator<Item = bool>, source: String) -> Pipeline {
    let storage = |is_written: bool| wgpu::BufferBindingType::Storage { read_only: !is_written };
    let types = [wgpu::BufferBindingType::Uniform].into_iter().chain(written.map(storage));
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(types).map(entry).collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        bind_group_layouts: &[Some(&layout)],
        ..Default::default()
    });

    let source = wgpu::ShaderSource::Wgsl(source.into());
    let descriptor = wgpu::ShaderModuleDescriptor { label: Some("attention"), source };
    // SAFETY: the source is this crate's own. Its loops are bounded by the plan's tables, and it
    // divides only by sizes of at least 1. It reads and writes the rows and keys of its work items,
    // which attn-api has checked to lie inside the tensors and each dispatch binds in full; the
    // indices that expressions compute are clamped. A fused job's accesses are checked and bound
    // likewise.
    let module = unsafe {
        device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
    };
    Pipeline { pipeline: link(device, &module, Some(&pipeline_layout)), layout }
}

pub(crate) fn link(
    device: &wgpu::Device,
    module: &wgpu::ShaderModule,
    layout: Option<&wgpu::PipelineLayout>,
) -> wgpu::ComputePipeline {
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("attention"),
        layout,
        module,
        entry_point: Some("main"),
        // No kernel reads workgroup memory that it has not written.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
