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
pub(crate) struct Pipelines(Mutex<HashMap<Variant, Arc<Mutex<Option<Pipeline>>>>>);

impl Context {
    pub(crate) fn pipeline(&self, variant: &Variant) -> Result<Pipeline> {
        let entry = lock(&self.pipelines.0).entry(variant.clone()).or_default().clone();
        let mut entry = lock(&entry);
        match &*entry {
            Some(pipeline) => Ok(pipeline.clone()),
            None => {
                let source = variant.source()?;
                let pipeline = self.checked(|| compile(&self.device, variant, source))?;
                Ok(entry.insert(pipeline).clone())
            }
        }
    }
}

fn compile(device: &wgpu::Device, variant: &Variant, source: String) -> Pipeline {
    let storage = |is_written: bool| wgpu::BufferBindingType::Storage { read_only: !is_written };
    let types = [wgpu::BufferBindingType::Uniform, storage(false)]
        .into_iter()
        .chain(variant.bindings().iter().map(|binding| storage(binding.is_written)))
        .chain(std::iter::repeat_n(storage(false), variant.bound_loads()));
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
    // indices that expressions compute are clamped.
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
