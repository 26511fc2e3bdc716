//! Every kind of shader, through naga alone, for the APIs that cannot be run here.

use std::collections::HashSet;

use attn_api::backend::{BackwardProblem, Problem};
use attn_api::{Attention, DType, Gradients, Layout, PageTables, Tensors, View, ViewMut};
use attn_conformance::FusedCase;
use naga::back::{hlsl, msl};
use naga::valid::{ValidationFlags, Validator};

use super::{Outcome, problem};
use crate::capabilities::{Capabilities, Matrices};
use crate::fusion::Kernel;
use crate::shape::{self, Demand, Gives, Loop, Shape};
use crate::source::{Reading, Variant};

fn device(
    widths: std::ops::RangeInclusive<usize>,
    matrices: &[(usize, bool)],
    is_metal: bool,
) -> Capabilities {
    Capabilities {
        description: String::new(),
        kind: wgpu::DeviceType::DiscreteGpu,
        is_metal,
        follows_ieee: false,
        may_alias: false,
        limits: wgpu::Limits { max_compute_workgroup_storage_size: 48 << 10, ..Default::default() },
        subgroup_widths: Some(widths),
        has_subgroup_barriers: true,
        matrices: matrices.iter().map(|&(side, is_half)| Matrices { side, is_half }).collect(),
    }
}

/// Each family's first choice.
fn shapes(device: &Capabilities, problem: &Problem, gives: Gives) -> Vec<Shape> {
    let (mut shapes, mut families) =
        (shape::candidates(device, Demand::of(problem, gives)), HashSet::new());
    shapes.retain(|shape| families.insert(shape.family));
    shapes
}

fn placeholder(dtype: DType, shape: &[usize]) -> attn_api::Result<View<'static>> {
    Layout::new(dtype, shape).map(View::placeholder)
}

fn output(like: View<'_>) -> attn_api::Result<ViewMut<'static>> {
    ViewMut::placeholder(like.layout())
}

/// Aligned tensors with no options, and an odd head size with every hook.
fn settings() -> attn_api::Result<[(Attention<View<'static>>, usize); 2]> {
    let (bias, mask) = (placeholder(DType::F16, &[3])?, placeholder(DType::I64, &[3])?);
    let hooked = Attention::new().softcap(5.0).alibi(&[0.5]).bias(bias).mask_tensor(mask);
    Ok([(Attention::new(), 128), (hooked.dropout(0.5, 1), 37)])
}

/// For prefill and decode: every type, and paged caches of both kinds of codes.
fn forward_problems() -> attn_api::Result<Vec<Problem>> {
    let mut problems = Vec::new();
    for queries in [1, 200] {
        let types =
            [[DType::F16, DType::BF16, DType::F8E4M3], [DType::F32, DType::F8E4M3, DType::I8]];
        for ((attention, size), [dtypes @ .., codes]) in settings()?.into_iter().zip(types) {
            for dtype in dtypes {
                problems.push(problem(&attention, dtype, queries, size)?);
            }
            let q = placeholder(DType::F16, &[1, 1, queries, size])?;
            let (k, scales) =
                (placeholder(codes, &[2, 1, 2, size])?, placeholder(DType::F32, &[2, 1, 2, 1])?);
            let cached =
                attention.paged(&PageTables::new(2, [[1, 0]], &[3])?).kv_scales(scales, scales);
            problems.push(Problem::new(&cached, Tensors::new(q, k, k, output(q)?))?);
        }
    }
    Ok(problems)
}

fn backward_problems() -> attn_api::Result<Vec<BackwardProblem>> {
    let mut problems = Vec::new();
    for ((attention, size), dtype) in settings()?.into_iter().zip([DType::F16, DType::F32]) {
        let (x, lse) =
            (placeholder(dtype, &[1, 1, 3, size])?, placeholder(DType::F32, &[1, 1, 3])?);
        let mut gradients = Gradients::new([x; 3], x, lse, x, [output(x)?, output(x)?, output(x)?]);
        if dtype == DType::F32 {
            gradients = gradients.d_bias(output(placeholder(DType::F16, &[3])?)?);
        }
        problems.push(BackwardProblem::new(&attention, gradients)?);
    }
    Ok(problems)
}

/// Every kind of kernel, each with its main loop if it has one.
fn variants(device: &Capabilities) -> attn_api::Result<Vec<(Option<Loop>, Variant)>> {
    let is_bound = &[true, false];
    let mut helpers = vec![Variant::row_terms(), Variant::sink_gradients(), Variant::totals()];
    helpers.extend([Variant::fill(), Variant::copy(), Variant::merge_results(), Variant::append()]);
    helpers.extend([true, false].map(Variant::add_parts));
    let mut variants = HashSet::new();
    for problem in &forward_problems()? {
        helpers.push(Variant::merge_splits(problem));
        for shape in shapes(device, problem, Gives::Output) {
            let writes_results = problem.k().dtype() != DType::I8;
            let variant = Variant::forward(Reading { problem, is_bound }, &shape, writes_results);
            variants.insert((Some(shape.main_loop), variant));
        }
    }
    for problem in &backward_problems()? {
        helpers.push(Variant::resum(Reading { problem, is_bound }));
        let loads = Vec::from_iter(problem.loads());
        let by_keys: &[_] =
            if loads.is_empty() { &[Gives::KeysAndValues] } else { &[Gives::Keys, Gives::Values] };
        for shape in
            [Gives::Queries].iter().chain(by_keys).flat_map(|&gives| shapes(device, problem, gives))
        {
            variants
                .insert((Some(shape.main_loop), Variant::backward(problem, is_bound, &shape, 1)));
        }
        for shape in shapes(device, problem, Gives::Tensor).iter().filter(|_| !loads.is_empty()) {
            let both = [true, false]
                .map(|shares| Variant::tensor_gradient(problem, is_bound, shape, &loads, shares));
            variants.extend(both.map(|variant| (Some(shape.main_loop), variant)));
        }
    }
    variants.extend(helpers.into_iter().map(|variant| (None, variant)));
    Ok(variants.into_iter().collect())
}

fn validated(variant: &Variant) -> (naga::Module, naga::valid::ModuleInfo) {
    validated_source(variant.source().unwrap())
}

fn validated_source(source: String) -> (naga::Module, naga::valid::ModuleInfo) {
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
    assert_eq!(variants.len(), 10);
    variants.iter().for_each(|(_, variant)| drop(validated(variant)));
    Ok(())
}

#[test]
fn fused_kernels_translate() -> Outcome {
    let product = FusedCase::product(DType::F16, [1, 8, 8, 8], [true; 2], 1, None);
    let rows = [
        FusedCase::medley(DType::BF16, [2, 8], 0),
        FusedCase::softmax(DType::F16, [2, 8]),
        FusedCase::pool(DType::BF16, [2, 8, 8]),
    ];
    let kernels_of = |device: Capabilities, case: &FusedCase| {
        let validated = |kernel: &Kernel<'_>| validated_source(kernel.template(&device).source());
        Ok::<_, attn_api::Error>(Vec::from_iter(
            Kernel::all(&device, &case.job()?).iter().map(validated),
        ))
    };
    let msl = msl::Options { lang_version: (2, 3), ..Default::default() };
    let hlsl = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
    for case in rows.iter().chain([&product]) {
        for (module, info) in kernels_of(device(32..=32, &[(8, true)], true), case)? {
            let (_, written) = msl::write_string(&module, &info, &msl, &Default::default())?;
            assert!(matches!(written.entry_point_names[..], [Ok(_)]));
        }
        for (module, info) in kernels_of(device(8..=32, &[], false), case)? {
            let (mut source, pipeline) = (String::new(), Default::default());
            let written =
                hlsl::Writer::new(&mut source, &hlsl, &pipeline).write(&module, &info, None)?;
            assert!(matches!(written.entry_point_names[..], [Ok(_)]));
        }
    }
    let (module, _) = &kernels_of(device(32..=32, &[(16, true)], false), &product)?[0];
    let is_matrix = |ty: &naga::Type| matches!(ty.inner, naga::TypeInner::CooperativeMatrix { .. });
    assert!(module.types.iter().any(|(_, ty)| is_matrix(ty)));
    Ok(())
}
