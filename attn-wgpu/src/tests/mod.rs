//! Tests that need an adapter say that they were skipped where there is none, unless
//! `ATTN_REQUIRE` names `wgpu`. Each opens its own device, since a software one compiles serially.

mod conformance;
mod embedding;
mod fusion;
mod limits;
mod translation;

use std::io::Write;
use std::sync::Arc;

use attn_api::backend::Problem;
use attn_api::{Attention, AttentionBackend, DType, Hints, Layout, Tensors, View, ViewMut};
use attn_conformance::{Case, HostTensor};

use crate::WgpuBackend;
use crate::capabilities::Capabilities;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The backend, on a device whose descriptor `change` has edited.
fn open_with(change: impl FnOnce(&mut wgpu::DeviceDescriptor<'_>)) -> Option<WgpuBackend> {
    let opened = pollster::block_on(async {
        let adapter = crate::backend::fastest_adapter().await?;
        let mut descriptor = WgpuBackend::device_descriptor(&adapter);
        change(&mut descriptor);
        let (device, queue) = adapter.request_device(&descriptor).await.map_err(crate::failure)?;
        WgpuBackend::from_device(&adapter, device, queue).await
    });
    let skip = |reason: &attn_api::Error| {
        assert!(
            matches!(reason, attn_api::Error::Unavailable { .. }) && !is_required(),
            "{reason}"
        );
        report_skip(reason);
    };
    opened.inspect_err(skip).ok()
}

fn is_required() -> bool {
    let required = std::env::var("ATTN_REQUIRE").unwrap_or_default();
    required.split(',').any(|name| name.trim() == crate::NAME)
}

/// Writes past the harness, which hides what a passing test prints.
fn report_skip(reason: impl std::fmt::Display) {
    let test = std::thread::current();
    let line = format!("skipped {}: {reason}\n", test.name().unwrap_or_default());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

fn open() -> Option<WgpuBackend> {
    open_with(|_| ())
}

/// The backend, believing something else of its device.
fn open_as(change: impl FnOnce(&mut Capabilities)) -> Option<WgpuBackend> {
    let mut backend = open()?;
    change(&mut Arc::get_mut(&mut backend.context).expect("it is not shared yet").capabilities);
    Some(backend)
}

fn shared(backend: &WgpuBackend) -> Arc<dyn AttentionBackend> {
    Arc::new(backend.clone())
}

/// Runs the case, holds it to the reference, and gives the choice of its last pass.
fn check(
    backend: &WgpuBackend,
    case: &Case,
    hints: &Hints,
) -> attn_conformance::Result<attn_api::Choice> {
    let mut resident = case.upload(&shared(backend))?;
    let mut plan = resident.plan(hints)?;
    resident.run(&mut plan)?;
    if case.has_backward() {
        plan = resident.plan_backward(hints)?;
        resident.run_backward(&mut plan)?;
    }
    case.judge(&resident.outputs()?)?;
    Ok(plan.choice().clone())
}

fn check_each_family(backend: &WgpuBackend, case: &Case) -> Outcome {
    for family in backend.families() {
        check(backend, case, &Hints::new().with_family(family))?;
    }
    Ok(())
}

/// One head of `queries` rows and three keys, with no tensors behind it.
fn problem(
    attention: &Attention<View<'_>>,
    dtype: DType,
    queries: usize,
    head_size: usize,
) -> attn_api::Result<Problem> {
    let layout = |dtype, positions| Layout::new(dtype, &[1, 1, positions, head_size]);
    let [q, k] = [layout(dtype, queries)?, layout(dtype, 3)?].map(View::placeholder);
    let out = layout(if dtype == DType::F8E4M3 { DType::BF16 } else { dtype }, queries)?;
    Problem::new(attention, Tensors::new(q, k, k, ViewMut::placeholder(out)?))
}

/// Values from -2 to 2 with no short period. As booleans, most are true.
fn pattern(dtype: DType, shape: &[usize]) -> HostTensor {
    let value = |index: usize| (index * 7919 % 1009 % 9) as f32 / 2.0 - 2.0;
    let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
    HostTensor::from_f32(dtype, &values, shape).unwrap()
}
