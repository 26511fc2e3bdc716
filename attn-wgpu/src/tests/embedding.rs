//! The backend inside someone else's wgpu program.

use attn_api::{
    Attention, AttentionBackend, DType, Error, Hints, Layout, Tensor, Tensors, View, ViewMut,
};
use attn_conformance::Case;
use wgpu::BufferUsages;
use wgpu::util::{BufferInitDescriptor, DeviceExt};

use super::{Outcome, open, shared};
use crate::WgpuBackend;
use crate::capabilities::check_same_adapter;
use crate::context::UPLOAD_BYTES;

fn own_buffer(backend: &WgpuBackend, values: &[f32], usage: BufferUsages) -> wgpu::Buffer {
    let contents = bytemuck::cast_slice(values);
    backend.wgpu_device().create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
}

/// One feature at each of `len` positions.
fn column(offset: usize, len: usize) -> attn_api::Result<Layout> {
    Layout::strided(DType::F32, &[1, 1, len, 1], &[0, 0, 1, 1], offset)
}

#[test]
fn one_plan_records_twice_into_the_user_s_encoder() -> Outcome {
    let Some(backend) = open() else { return Ok(()) };
    let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
    // A query of 1, keys of 0 and 1, and values of 0 and 4: the output is 4 * sigmoid(scale).
    let inputs = backend.wrap(own_buffer(&backend, &[1.0, 0.0, 1.0, 0.0, 4.0], usage))?;
    let [q, k, v] = [(0, 1), (1, 2), (3, 2)].map(|(at, len)| View::new(&*inputs, column(at, len)?));
    let (q, k, v) = (q?, k?, v?);
    let mut out = backend.wrap(own_buffer(&backend, &[9.0; 3], usage))?;
    let tensors = Tensors::new(q, k, v, ViewMut::new(&mut *out, column(2, 1)?)?);
    let mut plan = Attention::new().plan(&shared(&backend), tensors)?;

    let mut encoder = backend.wgpu_device().create_command_encoder(&Default::default());
    backend.record(&mut encoder, || {
        for (at, odds) in [(0, 3.0_f32), (2, 7.0)] {
            let tensors = Tensors::new(q, k, v, ViewMut::new(&mut *out, column(at, 1)?)?);
            plan.run(&Attention::new().scale(odds.ln()), tensors)?;
        }
        Ok(())
    })?;
    let read = || out.read().wait().map(|bytes| bytemuck::pod_read_unaligned::<[f32; 3]>(&bytes));
    assert_eq!(read()?, [9.0; 3]);
    backend.wgpu_queue().submit([encoder.finish()]);
    let found = read()?;
    assert!(found.iter().zip([3.0, 9.0, 3.5]).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
    Ok(())
}

#[test]
fn misused_buffers_are_errors() -> Outcome {
    let (Some(backend), Some(other)) = (open(), open()) else { return Ok(()) };
    let uniform = own_buffer(&backend, &[0.0], BufferUsages::UNIFORM);
    assert!(matches!(backend.wrap(uniform), Err(Error::InvalidTensor { .. })));

    let x = Tensor::zeros(&shared(&backend), DType::F32, &[1; 4])?;
    let run = |out: ViewMut<'_>| {
        Attention::new().run(&shared(&backend), Tensors::new(x.view(), x.view(), x.view(), out))
    };
    let mut elsewhere = Tensor::zeros(&shared(&other), DType::F32, &[1; 4])?;
    assert!(matches!(run(elsewhere.view_mut()), Err(Error::WrongDevice { tensor: "out", .. })));

    let mut alias = backend.wrap(backend.buffer(&x.view()).unwrap().clone())?;
    let mut encoder = backend.wgpu_device().create_command_encoder(&Default::default());
    let result = backend.record(&mut encoder, || run(ViewMut::new(&mut *alias, x.layout())?));
    assert!(matches!(result, Err(Error::InvalidTensor { tensor: "out", .. })), "{result:?}");
    backend.wgpu_queue().submit([encoder.finish()]);

    let foreign = other.buffer(&elsewhere.view());
    let destroyed = own_buffer(&backend, &[0.0], BufferUsages::STORAGE | BufferUsages::COPY_SRC);
    destroyed.destroy();
    for buffer in [foreign.unwrap().clone(), destroyed] {
        let result = run(ViewMut::new(&mut *backend.wrap(buffer)?, x.layout())?);
        assert!(matches!(result, Err(Error::Device { .. })), "{result:?}");
    }
    // None of that has harmed the device.
    Ok(run(Tensor::zeros(&shared(&backend), DType::F32, &[1; 4])?.view_mut())?)
}

#[test]
fn a_device_of_another_adapter_is_refused() {
    let Some(backend) = open() else { return };
    let own = backend.wgpu_device().adapter_info();
    let other =
        wgpu::AdapterInfo { subgroup_max_size: 2 * own.subgroup_max_size + 4, ..own.clone() };
    assert!(matches!(check_same_adapter(&other, &own), Err(Error::Device { .. })));
}

#[test]
fn an_upload_of_several_chunks_arrives_whole() -> Outcome {
    let Some(backend) = open() else { return Ok(()) };
    let mut bytes = Vec::from_iter(0..251_u8).repeat(UPLOAD_BYTES / 100);
    bytes.truncate(2 * UPLOAD_BYTES + 7);
    let is_whole = backend.upload(&bytes)?.read().wait()? == bytes;
    assert!(is_whole);
    Ok(())
}

#[test]
fn a_lost_device_is_an_error() -> Outcome {
    for is_ours in [true, false] {
        let Some(backend) = open() else { return Ok(()) };
        if is_ours {
            backend.context.watch_for_loss();
        }
        let case = Case::random([1; 6], DType::F32, 0)?;
        let mut resident = case.upload(&shared(&backend))?;
        let mut plan = resident.plan(&Hints::new())?;
        backend.wgpu_device().destroy();
        let result = resident.run(&mut plan).map_err(Into::into).and_then(|()| resident.outputs());
        for message in
            [result.unwrap_err(), case.run(&shared(&backend)).unwrap_err()].map(|e| e.to_string())
        {
            assert!(message.contains("lost") || message.contains("destroyed"), "{message}");
        }
    }
    Ok(())
}

#[test]
fn timing_runs_the_work_and_gives_a_time_for_each_repeat() -> Outcome {
    let Some(backend) = open() else { return Ok(()) };
    let case =
        Case::random([1, 2, 2, 40, 90, 64], DType::F32, 0)?.sinks(super::pattern(DType::F32, &[2]));
    let backend = backend.with_submit_budget(1);
    let mut resident = case.upload(&shared(&backend))?;
    let mut plan = resident.plan(&Hints::new())?;
    let times = backend.time(2, &mut || resident.run(&mut plan))?;
    assert!(times.len() == 2 && times.iter().all(|time| !time.is_zero()), "{times:?}");
    case.judge(&resident.outputs()?)?;
    Ok(())
}
