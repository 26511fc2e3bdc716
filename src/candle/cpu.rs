//! The fused kernel on candle's CPU tensors.

use attn_api::{DType, Element, Result, View, bf16, f16};
use candle_core::{CpuStorage, Storage, Tensor, WithDType};

use super::layouts::{Input, Outputs};
use super::{Attention, Filled};
use crate::host;

pub(super) fn run(attention: &Attention, qkv: [&Tensor; 3], outputs: &Outputs) -> Result<Filled> {
    let [q, k, v] = Input::qkv(qkv)?;
    let locked = attention.try_map(Input::new)?;
    let attention = locked.try_map(|_, input| view(input))?;
    let qkv = [view(&q)?, view(&k)?, view(&v)?];
    match outputs.out.dtype() {
        DType::F16 => fill::<f16>(&attention, qkv, outputs),
        DType::BF16 => fill::<bf16>(&attention, qkv, outputs),
        _ => fill::<f32>(&attention, qkv, outputs),
    }
}

fn fill<T: Element + WithDType>(
    attention: &attn_api::Attention<View<'_>>,
    qkv: [View<'_>; 3],
    outputs: &Outputs,
) -> Result<Filled> {
    let (out, lse) = host::run_into_new::<T>(attention, qkv, outputs.out, outputs.lse)?;
    let lse = outputs.lse.map(|_| Storage::Cpu(CpuStorage::F32(lse)));
    Ok((Storage::Cpu(T::to_cpu_storage_owned(out)), lse))
}

fn view<'a>(input: &'a Input<'_>) -> Result<View<'a>> {
    let bytes = match &*input.storage {
        Storage::Cpu(CpuStorage::F32(values)) => bytes(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytes(values),
        Storage::Cpu(CpuStorage::BF16(values)) => bytes(values),
        Storage::Cpu(CpuStorage::F8E4M3(values)) => bytes(values),
        Storage::Cpu(CpuStorage::U8(values)) => bytes(values),
        Storage::Cpu(CpuStorage::U32(values)) => bytes(values),
        Storage::Cpu(CpuStorage::I32(values)) => bytes(values),
        Storage::Cpu(CpuStorage::I64(values)) => bytes(values),
        _ => unreachable!("the device and the type were checked"),
    };
    View::from_bytes(bytes, input.layout)
}

fn bytes<T: WithDType>(values: &[T]) -> &[u8] {
    // SAFETY: the callers' types are plain numbers, with no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
