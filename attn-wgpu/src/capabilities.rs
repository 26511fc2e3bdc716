//! What a device can do, and whether its driver can be trusted.

use std::ops::RangeInclusive;
use std::sync::Arc;

use attn_api::Result;
use wgpu::{AdapterInfo, CooperativeScalarType, DeviceType, Features};

use crate::commands::Command;
use crate::context::Context;
use crate::{failure, memory, unavailable};

/// The optional features that kernels or timing use.
pub(crate) const WANTED: Features = Features::SUBGROUP
    .union(Features::SUBGROUP_BARRIER)
    .union(Features::SHADER_F16)
    .union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX)
    .union(Features::TIMESTAMP_QUERY);

/// Square cooperative matrices with f32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrices {
    pub(crate) side: usize,
    /// Whether the operands are f16 and not f32.
    pub(crate) is_half: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    pub(crate) description: String,
    pub(crate) kind: DeviceType,
    pub(crate) is_metal: bool,
    /// Whether `pack2x16float` is known to round to nearest and `exp`, `abs` and `+` to keep a
    /// NaN. WGSL promises none of that.
    pub(crate) follows_ieee: bool,
    /// Whether a kernel may write one range through two bindings. WebGPU and Metal forbid that.
    pub(crate) may_alias: bool,
    pub(crate) limits: wgpu::Limits,
    /// The widths that the driver may pick from, for each kernel anew.
    pub(crate) subgroup_widths: Option<RangeInclusive<usize>>,
    pub(crate) has_subgroup_barriers: bool,
    /// The fastest first.
    pub(crate) matrices: Vec<Matrices>,
}

impl Capabilities {
    pub(crate) async fn of(adapter: &wgpu::Adapter, device: &wgpu::Device) -> Result<Self> {
        let (info, features, limits) = (adapter.get_info(), device.features(), device.limits());
        // Older browsers' devices do not name their adapter, and no browser has matrices.
        if !cfg!(target_arch = "wasm32") {
            check_same_adapter(&info, &device.adapter_info())?;
        }
        if limits.max_storage_buffers_per_shader_stage < 7 {
            let count = limits.max_storage_buffers_per_shader_stage;
            let reason = format!("a kernel needs 7 storage buffers, and the device allows {count}");
            return Err(unavailable(reason));
        }

        let mut matrices = Vec::new();
        if features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP) {
            let listed = adapter.cooperative_matrix_properties();
            let half =
                (features.contains(Features::SHADER_F16)).then_some(CooperativeScalarType::F16);
            for operands in half.into_iter().chain([CooperativeScalarType::F32]) {
                let is_listed = |side: &u32| {
                    listed.iter().any(|entry| {
                        [entry.m_size, entry.n_size, entry.k_size] == [*side; 3]
                            && (entry.ab_type, entry.cr_type)
                                == (operands, CooperativeScalarType::F32)
                    })
                };
                let is_half = operands == CooperativeScalarType::F16;
                let side = [16, 8].into_iter().find(is_listed);
                matrices.extend(side.map(|side| Matrices { side: side as usize, is_half }));
            }
        }

        let is_metal = info.backend == wgpu::Backend::Metal;
        // wgpu reports a loose range for Metal, but every GPU with SIMD-group matrices has 32.
        let widths = match is_metal && !matrices.is_empty() {
            true => 32..=32,
            false => info.subgroup_min_size as usize..=info.subgroup_max_size as usize,
        };
        let has_subgroups = features.contains(Features::SUBGROUP)
            && (!cfg!(target_arch = "wasm32") || browser_numbers_subgroups(device).await);
        let name = if info.name.is_empty() { "unnamed adapter" } else { &info.name };
        let details = format!("{:?} {} {}", info.backend, info.driver, info.driver_info);
        Ok(Self {
            description: format!("{name} ({})", details.trim()),
            kind: info.device_type,
            is_metal,
            follows_ieee: info.backend == wgpu::Backend::Vulkan && info.driver == "NVIDIA",
            may_alias: info.backend == wgpu::Backend::Vulkan,
            limits,
            subgroup_widths: has_subgroups.then_some(widths),
            has_subgroup_barriers: features.contains(Features::SUBGROUP_BARRIER),
            matrices,
        })
    }

    pub(crate) fn is_software(&self) -> bool {
        self.kind == DeviceType::Cpu
    }

    /// About half a second on the weakest device of each kind; watchdogs allow two or more.
    pub(crate) fn submit_flops(&self) -> u64 {
        if self.kind == DeviceType::DiscreteGpu { 1 << 39 } else { 1 << 35 }
    }

    /// Enough workgroups to keep the largest device of each kind busy. wgpu does not count cores.
    pub(crate) fn busy_workgroups(&self) -> usize {
        match self.kind {
            DeviceType::DiscreteGpu => 512,
            DeviceType::Cpu => 8,
            _ => 128,
        }
    }

    /// The most bytes in one buffer, in whole quads.
    pub(crate) fn buffer_bytes(&self) -> u64 {
        self.limits.max_buffer_size / 16 * 16
    }

    /// The most bytes of a tensor that a dispatch can bind, with room to align both ends.
    pub(crate) fn window_bytes(&self) -> u64 {
        self.binding_bytes().saturating_sub(self.binding_alignment() + 16)
    }

    pub(crate) fn binding_alignment(&self) -> u64 {
        self.limits.min_storage_buffer_offset_alignment.max(16).into()
    }

    /// The most bytes in one binding. Kernels count them in 32 bits.
    pub(crate) fn binding_bytes(&self) -> u64 {
        self.limits.max_storage_buffer_binding_size.min(1 << 31)
    }
}

/// Kernels are built for the adapter's subgroup widths and matrices, and are wrong on others.
pub(crate) fn check_same_adapter(given: &AdapterInfo, own: &AdapterInfo) -> Result<()> {
    if given == own {
        return Ok(());
    }
    let [given, own] = [given, own].map(|info| format!("{} ({:?})", info.name, info.backend));
    Err(failure(format!("the device was made by {own}, and not by the adapter given, {given}")))
}

/// Browsers gained `subgroup_id` later than subgroups themselves.
async fn browser_numbers_subgroups(device: &wgpu::Device) -> bool {
    let source =
        "enable subgroups; @compute @workgroup_size(1) fn main(@builtin(subgroup_id) id: u32) {}";
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let verdict = {
        let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
        drop(device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }));
        scope.pop()
    };
    verdict.await.is_none()
}

/// Refuses a driver that silently ends a kernel's loops early, as Mesa 22's lavapipe does after
/// 65,535 iterations.
pub(crate) async fn check_long_loops(context: &Arc<Context>) -> Result<()> {
    const STEPS: u32 = 70_000;
    let buffer = context.storage(4, &STEPS.to_le_bytes())?;
    let device = &context.device;
    let command = context.checked(|| {
        let module = device.create_shader_module(wgpu::include_wgsl!("kernels/count.wgsl"));
        let pipeline = crate::pipelines::link(device, &module, None);
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }],
        });
        Command::Dispatch { pipeline, bindings, grid: [1; 3] }
    })?;
    context.enqueue(vec![command])?;

    let step = |state: u32, _| state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
    if memory::read(context, &buffer, 4).await? != (0..STEPS).fold(0, step).to_le_bytes() {
        return Err(unavailable(format!(
            "the driver of {} cuts a loop of {STEPS} steps short, which would give wrong results; \
             install a newer one",
            context.capabilities.description
        )));
    }
    Ok(())
}
