//! Clamped reads of tables and tensors.

use std::ops::Range;

use attn_api::DType;
use attn_api::ir::Type;
use bytemuck::cast_slice_mut;

use super::operations::truth;
use crate::element::{Element, with_element};
use crate::kernel::Lanes;
use crate::simd::{Simd, vectorized};
use crate::tensor::Input;

/// The axis of a `[B, H, Lq, Lk]` tensor that follows the query.
const ROW_AXIS: usize = 2;

/// Evaluates `$body` with `$convert` as the function from an element of an integer or boolean
/// tensor to a word of type `$ty`.
macro_rules! with_integer {
    ($dtype:expr, $ty:expr, $convert:ident => $body:expr) => {
        with_integer!(@arms $dtype, $ty, $convert, $body;
            (DType::Bool, _) => |value: u8| truth(value != 0),
            (DType::I32, Type::Bool) => |value: u32| truth(value != 0),
            (DType::I32, _) => |value: u32| value,
            (DType::I64, Type::Bool) => |value: u64| truth(value != 0),
            (DType::I64, _) => |value: u64| value as u32)
    };
    (@arms $dtype:expr, $ty:expr, $convert:ident, $body:expr; $($case:pat => $function:expr),*) => {
        match ($dtype, $ty) {
            $($case => {
                let $convert = $function;
                $body
            })*
            (other, _) => unreachable!("the plan let {other} through as an integer type"),
        }
    };
}

#[inline(always)]
fn not_below_zero(index: u32) -> usize {
    index.cast_signed().max(0) as usize
}

#[inline(always)]
pub(super) fn table(words: &[u32], index: &[u32], out: &mut [u32]) {
    let Some(last) = words.len().checked_sub(1) else { return };
    for (out, &index) in out.iter_mut().zip(index) {
        *out = words[not_below_zero(index).min(last)];
    }
}

/// Reads a tensor at any indices, an element at a time.
pub(super) fn gather(tensor: &Input<'_>, ty: Type, index: [&[u32]; 4], out: &mut [u32]) {
    fn each<T: bytemuck::Pod>(
        tensor: Input<'_>,
        index: [&[u32]; 4],
        out: &mut [u32],
        convert: impl Fn(T) -> u32,
    ) {
        for (place, out) in out.iter_mut().enumerate() {
            *out = convert(tensor.get(index.map(|axis| not_below_zero(axis[place]))));
        }
    }
    if ty == Type::F32 {
        with_element!(tensor.dtype(), T => each(*tensor, index, out, |x: T| x.widen().to_bits()));
    } else {
        with_integer!(tensor.dtype(), ty, convert => each(*tensor, index, out, convert));
    }
}

/// A read that follows the key along one axis, as that of a bias or a dense mask does.
pub(super) struct Walk<'a> {
    pub(super) tensor: &'a Input<'a>,
    pub(super) ty: Type,
    /// The first vector of each gives the other axes' indices, a row in each lane.
    pub(super) index: [&'a [u32]; 4],
    pub(super) axis: usize,
    pub(super) keys: Range<usize>,
}

impl Walk<'_> {
    /// Reads whole rows, and transposes them if a line is several.
    pub(super) fn read<S: Simd>(
        &self,
        simd: S,
        lanes: Lanes,
        staging: &mut [S::Vector],
        out: &mut [S::Vector],
    ) {
        let vectors = self.keys.len().div_ceil(S::LANES);
        vectorized!(simd, {
            let rows = if lanes == Lanes::Rows { &mut *staging } else { &mut *out };
            for (lane, row) in rows.chunks_mut(vectors).take(lanes.rows_per_line::<S>()).enumerate()
            {
                self.read_row(simd, lanes, lane, row);
            }
            if lanes == Lanes::Rows {
                simd.transpose_rows(staging, vectors, out);
            }
        });
    }

    #[inline(always)]
    fn read_row<S: Simd>(&self, simd: S, lanes: Lanes, lane: usize, out: &mut [S::Vector]) {
        let mut index = self.index.map(|axis| not_below_zero(axis[lane]));
        index[self.axis] = self.keys.start;
        let row = self.tensor.along(self.axis, index, self.keys.len());
        if lanes == Lanes::Rows {
            // A tile has more rows than a hardware prefetcher follows. In a bias or a mask, these
            // come about a panel later.
            index[ROW_AXIS] += 2 * S::LANES;
            self.tensor.along(self.axis, index, self.keys.len()).prefetch(simd);
        }
        if self.ty == Type::F32 {
            with_element!(self.tensor.dtype(), T => row.widen::<S, T>(simd, out));
        } else {
            let out: &mut [u32] = cast_slice_mut(out);
            with_integer!(self.tensor.dtype(), self.ty, convert => row.map(out, convert));
        }
        // Keys past the axis are clamped to its end.
        let (read, past) = cast_slice_mut::<_, u32>(out).split_at_mut(row.len());
        past.fill(read[row.len() - 1]);
    }
}
