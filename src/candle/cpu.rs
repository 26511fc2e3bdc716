//! candle's CPU tensors as views.

use attn_api::{DType, Layout, Result, View, ViewMut};
use candle_core::{CpuStorage, Storage, WithDType};

use super::layouts::Input;
use crate::host;

/// See [`Lender::fill`](super::lender::Lender::fill).
pub(super) fn fill(
    inputs: &[Input<'_>],
    layouts: &[Layout],
    run: impl for<'v> FnOnce(&[View<'v>], Vec<ViewMut<'v>>) -> Result<()>,
) -> Result<Vec<Storage>> {
    let inputs = inputs.iter().map(view).collect::<Result<Vec<_>>>()?;
    let mut filled: Vec<CpuStorage> = layouts.iter().map(|layout| empty(layout.dtype())).collect();
    let outputs = filled.iter_mut().zip(layouts).map(|(storage, &layout)| reserve(storage, layout));
    run(&inputs, outputs.collect::<Result<_>>()?)?;
    for (storage, layout) in filled.iter_mut().zip(layouts) {
        // SAFETY: a run that succeeds writes every element of its outputs, which are exactly the
        // first `len` of each vector.
        unsafe {
            match storage {
                CpuStorage::F16(values) => values.set_len(layout.len()),
                CpuStorage::BF16(values) => values.set_len(layout.len()),
                CpuStorage::U8(values) => values.set_len(layout.len()),
                CpuStorage::F32(values) => values.set_len(layout.len()),
                _ => unreachable!("`empty` makes no other type"),
            }
        }
    }
    Ok(filled.into_iter().map(Storage::Cpu).collect())
}

fn empty(dtype: DType) -> CpuStorage {
    match dtype {
        DType::F16 => CpuStorage::F16(Vec::new()),
        DType::BF16 => CpuStorage::BF16(Vec::new()),
        DType::Bool => CpuStorage::U8(Vec::new()),
        _ => CpuStorage::F32(Vec::new()),
    }
}

fn reserve(storage: &mut CpuStorage, layout: Layout) -> Result<ViewMut<'_>> {
    match storage {
        CpuStorage::F16(values) => host::reserve(values, layout),
        CpuStorage::BF16(values) => host::reserve(values, layout),
        CpuStorage::U8(values) => host::reserve(values, layout),
        CpuStorage::F32(values) => host::reserve(values, layout),
        _ => unreachable!("`empty` makes no other type"),
    }
}

fn view<'a>(input: &'a Input<'_>) -> Result<View<'a>> {
    View::from_bytes(storage_bytes(input), input.layout)
}

pub(super) fn storage_bytes<'a>(input: &'a Input<'_>) -> &'a [u8] {
    match &*input.storage {
        Storage::Cpu(CpuStorage::F32(values)) => bytes(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytes(values),
        Storage::Cpu(CpuStorage::BF16(values)) => bytes(values),
        Storage::Cpu(CpuStorage::F8E4M3(values)) => bytes(values),
        Storage::Cpu(CpuStorage::U8(values)) => bytes(values),
        Storage::Cpu(CpuStorage::U32(values)) => bytes(values),
        Storage::Cpu(CpuStorage::I32(values)) => bytes(values),
        Storage::Cpu(CpuStorage::I64(values)) => bytes(values),
        _ => unreachable!("the device and the type were checked"),
    }
}

fn bytes<T: WithDType>(values: &[T]) -> &[u8] {
    // SAFETY: the callers' types are plain numbers, with no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}
