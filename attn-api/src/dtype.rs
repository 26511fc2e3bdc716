use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// [`F8E4M3`].
    F8E4M3,
    /// One byte; anything but 0 is true.
    Bool,
    /// Signed 8-bit integers, for quantised keys and values.
    I8,
    /// Signed 32-bit integers.
    I32,
    /// Signed 64-bit integers.
    I64,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::Bool | Self::I8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F8E4M3)
    }

    /// The largest code in use, if keys and values can be quantised to this type.
    #[doc(hidden)]
    pub const fn largest_code(self) -> Option<f32> {
        match self {
            Self::F8E4M3 => Some(F8E4M3::MAX),
            Self::I8 => Some(127.0),
            _ => None,
        }
    }

    /// Reads one element from exactly `self.size()` bytes. Only i64 can lose digits.
    pub(crate) fn decode(self, bytes: &[u8]) -> f64 {
        use bytemuck::pod_read_unaligned as read;
        match self {
            Self::F32 => read::<f32>(bytes).into(),
            Self::F16 => read::<f16>(bytes).into(),
            Self::BF16 => read::<bf16>(bytes).into(),
            Self::F8E4M3 => F8E4M3(bytes[0]).to_f32().into(),
            Self::Bool => u8::from(bytes[0] != 0).into(),
            Self::I8 => read::<i8>(bytes).into(),
            Self::I32 => read::<i32>(bytes).into(),
            Self::I64 => read::<i64>(bytes) as f64,
        }
    }

    /// Rounds `value` into exactly `self.size()` bytes.
    pub(crate) fn encode(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(&value.to_ne_bytes()),
            Self::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
            Self::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
            Self::F8E4M3 => bytes[0] = F8E4M3::from_f32(value).0,
            Self::Bool => bytes[0] = u8::from(value != 0.0),
            Self::I8 => bytes[0] = (value.round_ties_even() as i8).cast_unsigned(),
            Self::I32 => bytes.copy_from_slice(&(value as i32).to_ne_bytes()),
            Self::I64 => bytes.copy_from_slice(&(value as i64).to_ne_bytes()),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "f8e4m3",
            Self::Bool => "bool",
            Self::I8 => "i8",
            Self::I32 => "i32",
            Self::I64 => "i64",
        })
    }
}

/// An 8-bit float with 4 exponent and 3 mantissa bits, no infinity, and a largest value of 448.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct F8E4M3(u8);

impl F8E4M3 {
    const NAN: u8 = 0x7f;
    const MAX: f32 = 448.0;
    const SUBNORMAL_STEP: f32 = 1.0 / 512.0;
    /// The difference of the exponent biases, in place above three mantissa bits.
    const REBIAS: u32 = (127 - 7) << 3;

    /// The value with this bit pattern.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The bit pattern.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Rounds to the nearest value, ties to even, and saturates at ±448.
    pub fn from_f32(value: f32) -> Self {
        let size = value.abs().min(Self::MAX);
        let magnitude = if value.is_nan() {
            Self::NAN
        } else if size < 8.0 * Self::SUBNORMAL_STEP {
            (size / Self::SUBNORMAL_STEP).round_ties_even() as u8
        } else {
            let bits = size.to_bits();
            let rounded = (bits + 0x7_ffff + ((bits >> 20) & 1)) >> 20;
            (rounded - Self::REBIAS) as u8
        };
        Self(u8::from(value.is_sign_negative()) << 7 | magnitude)
    }

    /// The exact value.
    pub fn to_f32(self) -> f32 {
        let size = match self.0 & 0x7f {
            Self::NAN => f32::NAN,
            subnormal @ 0..8 => f32::from(subnormal) * Self::SUBNORMAL_STEP,
            normal => f32::from_bits((u32::from(normal) + Self::REBIAS) << 20),
        };
        if self.0 & 0x80 == 0 { size } else { -size }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold. `u8` counts as [`DType::Bool`].
pub trait Element: bytemuck::NoUninit + Send + Sync + sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

/// An [`Element`] that results can be written to, since any bits are a value of it: all but `bool`.
pub trait WritableElement: Element + bytemuck::Pod {}

impl<T: Element + bytemuck::Pod> WritableElement for T {}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, F8E4M3 => F8E4M3);
elements!(bool => Bool, u8 => Bool, i8 => I8, i32 => I32, i64 => I64);

#[cfg(test)]
mod tests {
    use super::F8E4M3;

    #[test]
    fn fp8_round_trips_every_bit_pattern() {
        for bits in 0..=u8::MAX {
            let value = F8E4M3::from_bits(bits).to_f32();
            assert_eq!(F8E4M3::from_f32(value).to_bits(), bits);
        }
    }

    #[test]
    fn fp8_rounds_ties_to_even_and_saturates() {
        let round = |value: f32| F8E4M3::from_f32(value).to_f32();
        assert_eq!([17.0, 19.0, 17.1].map(round), [16.0, 20.0, 18.0]);
        assert_eq!([1e9, f32::NEG_INFINITY].map(round), [448.0, -448.0]);
        assert_eq!([1.0 / 1024.0, 7.6 / 512.0].map(round), [0.0, 1.0 / 64.0]);
    }
}
