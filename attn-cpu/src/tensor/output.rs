//! Tensors that the threads of a call write, each its own rows.

use attn_api::backend::Operand;
use attn_api::{DType, ViewMut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Input, Row};
use crate::element::{round_to_bf16, round_to_fp8, round_to_i8};
use crate::simd::{Simd, vectorized};

pub(crate) struct Output<'a>(Input<'a>);

impl<'a> Output<'a> {
    /// # Safety
    ///
    /// `start` and `operand` must describe elements that do not overlap, and that nothing else
    /// touches while the result lives.
    pub(crate) unsafe fn new(start: *mut u8, operand: &Operand) -> Self {
        Self(Input::at(start, operand))
    }

    /// `operand` is the call's description of `view`.
    pub(crate) fn of(mut view: ViewMut<'a>, operand: &Operand) -> Self {
        let start = view.host_ptr().expect("a call holds only tensors that its backend reaches");
        // SAFETY: the view has its elements to itself for `'a`.
        unsafe { Self::new(start, operand) }
    }

    /// Rounds the first values of `row` into the f32, f16 or bf16 features of one position.
    ///
    /// # Safety
    ///
    /// No other thread may write this position.
    pub(crate) unsafe fn write<S: Simd>(&self, simd: S, at: [usize; 3], row: &[S::Vector]) {
        let to = self.0.row(at);
        let values: &[f32] = &bytemuck::cast_slice(row)[..to.len];
        // SAFETY: the caller has this row to itself, and each arm has the row's type.
        vectorized!(simd, unsafe {
            match to.dtype {
                DType::F32 if to.stride == 4 => store(to, values, |value| value),
                DType::BF16 if to.stride == 2 => store::<bf16>(to, values, round_to_bf16),
                DType::F16 if to.stride == 2 && to.len.is_multiple_of(S::LANES) => {
                    let out = std::slice::from_raw_parts_mut(to.start.cast_mut().cast(), to.len);
                    for (out, &vector) in out.chunks_exact_mut(S::LANES).zip(row) {
                        simd.round_to_f16(vector, out);
                    }
                }
                _ => self.write_floats(at, values),
            }
        });
    }

    /// [`write`](Self::write) with no family's vectors, and into fp8 and int8 too, which saturate.
    ///
    /// # Safety
    ///
    /// No other thread may write this position.
    pub(crate) unsafe fn write_floats(&self, at: [usize; 3], values: &[f32]) {
        let to = self.0.row(at);
        let values = &values[..to.len];
        // SAFETY: the caller has this row to itself, and each arm has the row's type.
        unsafe {
            match to.dtype {
                DType::F32 => store(to, values, |value| value),
                DType::BF16 => store(to, values, round_to_bf16),
                DType::F16 if to.stride == 2 => {
                    std::slice::from_raw_parts_mut(to.start.cast_mut().cast::<f16>(), to.len)
                        .convert_from_f32_slice(values);
                }
                DType::F16 => store(to, values, f16::from_f32),
                DType::F8E4M3 => store(to, values, round_to_fp8),
                DType::I8 => store(to, values, round_to_i8),
                other => unreachable!("the plan let {other} through as an output type"),
            }
        }
    }

    /// Gives every element of one head this value.
    ///
    /// # Safety
    ///
    /// No other thread may write this head.
    pub(crate) unsafe fn fill_head(&self, head: usize, value: f32) {
        let [batches, _, positions, features] = self.0.shape;
        let row = vec![value; features];
        for batch in 0..batches {
            for position in 0..positions {
                // SAFETY: the caller has the head to itself.
                unsafe { self.write_floats([batch, head, position], &row) };
            }
        }
    }

    /// Copies the features of one position over those of another, bit for bit.
    ///
    /// # Safety
    ///
    /// No other thread may touch either position.
    pub(crate) unsafe fn copy_row(&self, from: [usize; 3], to: [usize; 3]) {
        let (from, to, size) = (self.0.row(from), self.0.row(to), self.0.dtype.size());
        let (count, bytes) =
            if to.stride == size as isize { (1, to.len * size) } else { (to.len, size) };
        for offset in (0..count).map(|index| index as isize * to.stride) {
            // SAFETY: these are elements of the two rows, which the caller has to itself.
            unsafe {
                to.start.cast_mut().offset(offset).copy_from(from.start.offset(offset), bytes)
            };
        }
    }
}

/// # Safety
///
/// `to` must be at least `values.len()` writable elements of `T` that no other thread touches.
#[inline(always)]
unsafe fn store<T>(to: Row<'_>, values: &[f32], round: impl Fn(f32) -> T) {
    let start = to.start.cast_mut().cast::<T>();
    if to.stride == size_of::<T>() as isize {
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: this is element `index` of the row.
            unsafe { start.add(index).write(round(value)) }
        }
    } else {
        for (index, &value) in values.iter().enumerate() {
            // SAFETY: as above.
            unsafe { start.byte_offset(index as isize * to.stride).write(round(value)) }
        }
    }
}
