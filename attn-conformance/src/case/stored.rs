//! Converts the tensors of a file, in whichever type they were saved, to the types that run.

use attn_api::{DType, F8E4M3};
use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::HostTensor;

/// A value, or in words why the file cannot give it.
pub(super) type Parsed<T> = Result<T, String>;

/// The types that files and kernels share.
pub(super) const FLOATS: [(Dtype, DType); 3] =
    [(Dtype::F32, DType::F32), (Dtype::F16, DType::F16), (Dtype::BF16, DType::BF16)];

/// One tensor of a file.
pub(super) struct Stored<'a> {
    pub(super) name: &'static str,
    pub(super) view: TensorView<'a>,
}

impl Stored<'_> {
    /// Queries, keys or values, which are never converted: their type is part of the problem.
    pub(super) fn input(&self) -> Parsed<HostTensor> {
        let copy = self.copy(self.view.shape());
        copy.unwrap_or_else(|| Err(self.wrong_type("F32, F16 or BF16; convert it before saving")))
    }

    /// Floats of any type. Those that kernels lack become f32, and finite ones stay finite.
    pub(super) fn floats(&self, shape: &[usize]) -> Parsed<HostTensor> {
        if !self.is_float() {
            let advice = if self.name == "bias" {
                "; convert numbers, and save booleans as `mask`"
            } else {
                ""
            };
            return Err(self.wrong_type(&format!("a float type{advice}")));
        }
        self.copy(shape).unwrap_or_else(|| {
            let narrow = |x: f64| match x as f32 {
                near if x.is_finite() => near.clamp(f32::MIN, f32::MAX),
                near => near,
            };
            self.converted(DType::F32, shape, narrow)
        })
    }

    /// [`floats`](Self::floats) that were saved in the shape that the inputs give them.
    pub(super) fn shaped(&self, shape: &[usize]) -> Parsed<HostTensor> {
        let (name, found) = (self.name, self.view.shape());
        // `keepdim=True` leaves a last axis of size 1 on the LSE.
        if found != shape && found.strip_suffix(&[1]) != Some(shape) {
            return Err(format!("`{name}` has shape {found:?}, but the inputs give {shape:?}"));
        }
        self.floats(shape)
    }

    /// Booleans, or integers of any width, where anything but 0 is true.
    pub(super) fn truths(&self) -> Parsed<HostTensor> {
        if self.is_float() {
            return Err(self.wrong_type("boolean or integer; save an additive mask as `bias`"));
        }
        // As truth values, the 0 and -10000 of an additive mask would mean the opposite.
        let (decode, size) = self.decoder()?;
        if let Some(number) = self.view.data().chunks_exact(size).map(decode).find(|&x| x < 0.0) {
            return Err(format!(
                "`{}` holds {number}; save an additive mask as `bias`, in a float type",
                self.name
            ));
        }
        self.converted(DType::Bool, self.view.shape(), |x| u8::from(x != 0.0).into())
    }

    /// One number for each head, in any shape that holds nothing else, such as `[Hq, 1, 1]`.
    pub(super) fn per_head(&self, heads: usize) -> Parsed<HostTensor> {
        self.check_list(heads, "query head")?;
        self.copy(&[heads]).unwrap_or_else(|| self.converted(DType::F32, &[heads], |x| x as f32))
    }

    /// A truth value for each head. Other numbers are refused, since they may be heads' indices.
    pub(super) fn head_flags(&self, heads: usize) -> Parsed<Vec<bool>> {
        self.check_list(heads, "query head")?;
        let flag = |number: f64| match number {
            0.0 | 1.0 => Ok(number == 1.0),
            _ => Err(format!("`{}` holds {number}, not true, false, 1 or 0", self.name)),
        };
        self.numbers()?.into_iter().map(flag).collect()
    }

    /// One whole number for each sequence, or one for them all.
    pub(super) fn per_sequence(&self, batch: usize) -> Parsed<Vec<i64>> {
        if self.view.dtype() == Dtype::BOOL {
            return Err(self.wrong_type("an integer type"));
        }
        let numbers = self.numbers()?;
        if numbers.len() != 1 {
            self.check_list(batch, "sequence")?;
        }
        numbers.into_iter().map(|number| whole(self.name, number)).collect()
    }

    fn check_list(&self, len: usize, what: &str) -> Parsed<()> {
        let (name, shape) = (self.name, self.view.shape());
        let long_axes = shape.iter().filter(|&&size| size != 1);
        if long_axes.eq([len].iter().filter(|&&size| size != 1)) {
            return Ok(());
        }
        Err(format!("`{name}` has shape {shape:?}, but must be [{len}]: one value for each {what}"))
    }

    fn copy(&self, shape: &[usize]) -> Option<Parsed<HostTensor>> {
        let &(_, dtype) = FLOATS.iter().find(|(stored, _)| *stored == self.view.dtype())?;
        let copy = HostTensor::filled(dtype, shape, |to| to.copy_from_slice(self.view.data()));
        Some(copy.map_err(|error| format!("`{}`: {error}", self.name)))
    }

    fn converted(&self, dtype: DType, shape: &[usize], to: fn(f64) -> f32) -> Parsed<HostTensor> {
        let (decode, size) = self.decoder()?;
        let element = |index: usize| to(decode(&self.view.data()[index * size..][..size]));
        HostTensor::generate(dtype, shape, element).map_err(|e| format!("`{}`: {e}", self.name))
    }

    fn numbers(&self) -> Parsed<Vec<f64>> {
        let (decode, size) = self.decoder()?;
        Ok(self.view.data().chunks_exact(size).map(decode).collect())
    }

    /// How to read one element, and its size in bytes.
    fn decoder(&self) -> Parsed<(Decoder, usize)> {
        let decode: Decoder = match self.view.dtype() {
            Dtype::BOOL | Dtype::U8 => |bytes| bytes[0].into(),
            Dtype::I8 => |bytes| read::<i8>(bytes).into(),
            Dtype::I16 => |bytes| read::<i16>(bytes).into(),
            Dtype::U16 => |bytes| read::<u16>(bytes).into(),
            Dtype::I32 => |bytes| read::<i32>(bytes).into(),
            Dtype::U32 => |bytes| read::<u32>(bytes).into(),
            Dtype::I64 => |bytes| read::<i64>(bytes) as f64,
            Dtype::U64 => |bytes| read::<u64>(bytes) as f64,
            Dtype::F8_E4M3 => |bytes| read::<F8E4M3>(bytes).to_f32().into(),
            Dtype::F8_E5M2 => |bytes| f16::from_bits(u16::from(bytes[0]) << 8).into(),
            Dtype::F16 => |bytes| read::<f16>(bytes).into(),
            Dtype::BF16 => |bytes| read::<bf16>(bytes).into(),
            Dtype::F32 => |bytes| read::<f32>(bytes).into(),
            Dtype::F64 => read::<f64>,
            _ => return Err(self.wrong_type("a plain float, integer or boolean type")),
        };
        Ok((decode, self.view.dtype().bitsize() / 8))
    }

    fn is_float(&self) -> bool {
        use Dtype::{BF16, F8_E4M3, F8_E5M2, F16, F32, F64};
        matches!(self.view.dtype(), F8_E4M3 | F8_E5M2 | F16 | BF16 | F32 | F64)
    }

    fn wrong_type(&self, wanted: &str) -> String {
        format!("`{}` is {:?}, but must be {wanted}", self.name, self.view.dtype())
    }
}

type Decoder = fn(&[u8]) -> f64;

/// An integer, however it was spelled.
pub(super) fn whole(name: &str, number: f64) -> Parsed<i64> {
    if number.fract() != 0.0 {
        return Err(format!("`{name}` holds {number}, which is not a whole number"));
    }
    Ok(number as i64)
}
