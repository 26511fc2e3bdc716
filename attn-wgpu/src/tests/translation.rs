//! Every kind of shader, through naga alone, for the APIs that cannot be run here.

use std::collections::HashSet;

use attn_api::{Attention, DType, Layout, View};
use naga::back::{hlsl, msl};
use naga::valid::{ValidationFlags, Validator};

use super::{Outcome, problem};
use crate::capabilities::{Capabilities, Matrices};
use crate::shape::{self, Demand, Loop};
use crate::source::Variant;

fn device(
    widths: std::ops::RangeInclusive<usize>,
    matrices: &[(usize, bool)],
    is_metal: bool,
) -> Capabilities {
    Capabilities {
        description: String::new(),
        kind: wgpu::DeviceType::DiscreteGpu,
        is_metal,
        limits: wgpu::Limits { max_compute_workgroup_storage_size: 32 << 10, ..Default::default() },
        subgroup_widths: Some(widths),
        matrices: matrices.iter().map(|&(side, is_half)| Matrices { side, is_half }).collect(),
    }
}

/// The merge, and each family's first choice: in every type, for prefill and decode, with aligned
/// tensors and no options, and with an odd head size and every hook.
fn variants(device: &Capabilities) -> attn_api::Result<Vec<(Option<Loop>, Variant)>> {
    let [bias, mask] =
        [DType::F16, DType::I64].map(|dtype| Layout::new(dtype, &[3]).map(View::placeholder));
    let hooked = Attention::new().softcap(5.0).alibi(&[0.5]).bias(bias?).mask_tensor(mask?);
    let mut variants = HashSet::new();
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F8E4M3] {
        for queries in [1, 200] {
            for (attention, head_size) in [(&Attention::new(), 128), (&hooked, 37)] {
                let problem = problem(attention, dtype, queries, head_size)?;
                variants.insert((None, Variant::merge(&problem)));
                let mut shapes = shape::candidates(device, Demand::of(&problem));
                let mut families = HashSet::new();
                shapes.retain(|shape| families.insert(shape.family));
                for shape in shapes {
                    let variant = Variant::attention(&problem, &shape, &[true, false])?;
                    variants.insert((Some(shape.main_loop), variant));
                }
            }
        }
    }
    Ok(variants.into_iter().collect())
}

fn validated(variant: &Variant) -> (naga::Module, naga::valid::ModuleInfo) {
    let source = variant.source().unwrap();
    let module = naga::front::wgsl::parse_str(&source);
    let module = module.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    let info =
        Validator::new(ValidationFlags::all(), naga::valid::Capabilities::all()).validate(&module);
    (module, info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source))))
}

#[test]
fn every_family_translates_to_metal() -> Outcome {
    let variants = variants(&device(32..=32, &[(8, true), (8, false)], true))?;
    for is_half in [true, false] {
        assert!(variants.iter().any(|(main, _)| *main == Some(Loop::Cooperative { is_half })));
    }
    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    for (_, variant) in variants {
        let (module, info) = validated(&variant);
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
        assert!(matches!(written.entry_point_names[..], [Ok(_)]));
    }
    Ok(())
}

/// Direct3D 12 has no cooperative matrices in wgpu.
#[test]
fn subgroup_and_core_translate_to_hlsl() -> Outcome {
    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    for (_, variant) in variants(&device(8..=32, &[], false))? {
        let (module, info) = validated(&variant);
        let (mut source, pipeline) = (String::new(), Default::default());
        let written =
            hlsl::Writer::new(&mut source, &options, &pipeline).write(&module, &info, None)?;
        assert!(matches!(written.entry_point_names[..], [Ok(_)]));
    }
    Ok(())
}

/// The subgroup widths are AMD's.
#[test]
fn matrices_of_16_validate() -> Outcome {
    let mut variants = variants(&device(32..=64, &[(16, true)], false))?;
    variants.retain(|(main, _)| matches!(main, Some(Loop::Cooperative { .. })));
    assert_eq!(variants.len(), 8);
    variants.iter().for_each(|(_, variant)| drop(validated(variant)));
    Ok(())
}
