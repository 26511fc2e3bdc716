//! The vector operations that the kernel is written in, with a file for each instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

use attn_api::F8E4M3;
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::element::Element;

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;
/// The bytes that one prefetch covers, at least.
pub(crate) const CACHE_LINE: usize = 64;
/// The bytes of the smallest page.
pub(crate) const PAGE: usize = 4096;

/// Runs a block as a function of its own, compiled for the instruction set of `simd`.
///
/// Whatever the block calls on vectors must be `#[inline(always)]`, or it is compiled without those
/// instructions and runs many times slower.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// An instruction set. Holding a value proves that the host has it.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// `LANES` floats. As a mask, each lane has all its bits set or none.
    type Vector: Pod;

    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();
    /// The vector registers, which bound the register tiles.
    const REGISTERS: usize;
    /// Whether `f32::mul_add` is one instruction inside [`vectorized!`], and not a library call.
    const HAS_FMA: bool;
    /// Whether narrow types widen in a few instructions, so that products can read them in place.
    const WIDENS_CHEAPLY: bool = true;

    /// See [`vectorized!`].
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, with one rounding where the hardware can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The larger. A NaN in `b` gives NaN; a NaN in `a` gives NaN or `b`.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `then` where `a < b`, and `otherwise` elsewhere.
    fn if_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        then: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    /// Shifts each lane's low bits into its exponent field.
    fn shift_into_exponent(self, a: Self::Vector) -> Self::Vector;
    /// `a0 b0 a1 b1 ...`, in two vectors.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// The sum of each vector's lanes.
    fn sum_each(self, vectors: [Self::Vector; 4]) -> [f32; 4];

    /// Gives `a`, computed before any load that follows. A register tile that fills every register
    /// would spill if the compiler moved a load up.
    #[inline(always)]
    fn pin(self, a: Self::Vector) -> Self::Vector {
        a
    }

    /// `value`, but NaN in the lanes where `a` or `b` is.
    #[cfg(feature = "_fusion")]
    #[inline(always)]
    fn or_nan(self, value: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let has_nan = |lane: usize| lanes(&a)[lane].is_nan() | lanes(&b)[lane].is_nan();
        from_fn(|lane| if has_nan(lane) { f32::NAN } else { lanes(&value)[lane] })
    }

    /// Whether [`or_nan`](Self::or_nan) has changed any lane of a vector of zeros.
    #[cfg(feature = "_fusion")]
    #[inline(always)]
    fn is_marked(self, marks: Self::Vector) -> bool {
        lanes(&marks).iter().fold(0, |all, lane| all | lane.to_bits()) != 0
    }

    /// Hints that the cache line at `address`, which need not be valid, will be read soon.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Widens the first `LANES` values.
    #[inline(always)]
    fn widen_f16(self, values: &[f16]) -> Self::Vector {
        self.widen_lanes(values)
    }

    /// Widens the first `LANES` values.
    #[inline(always)]
    fn widen_bf16(self, values: &[bf16]) -> Self::Vector {
        self.widen_lanes(values)
    }

    /// Widens the first `LANES` values.
    #[inline(always)]
    fn widen_fp8(self, values: &[F8E4M3]) -> Self::Vector {
        self.widen_lanes(values)
    }

    /// Widens the first `LANES` values.
    #[inline(always)]
    fn widen_i8(self, values: &[i8]) -> Self::Vector {
        self.widen_lanes(values)
    }

    /// Rounds into the first `LANES` values, to nearest and ties to even.
    #[inline(always)]
    fn round_to_f16(self, vector: Self::Vector, values: &mut [f16]) {
        for (value, &lane) in values.iter_mut().zip(lanes(&vector)) {
            *value = f16::from_f32(lane);
        }
    }

    /// [`widen_bf16`](Self::widen_bf16), for a caller with a register to spare.
    #[cfg(feature = "_fusion")]
    #[inline(always)]
    fn widen_bf16_by_shuffle(self, values: &[bf16]) -> Self::Vector {
        self.widen_bf16(values)
    }

    /// Rounds into one vector of halves: all of `a` and then `b`, or each in turn. A NaN's low
    /// half must be 0.
    #[cfg(feature = "_fusion")]
    #[inline(always)]
    fn pack_bf16(self, a: Self::Vector, b: Self::Vector, alternates: bool) -> Self::Vector {
        let mut halves = [[bf16::ZERO; MAX_LANES]; 2];
        for (halves, vector) in halves.iter_mut().zip([a, b]) {
            for (half, &lane) in halves.iter_mut().zip(lanes(&vector)) {
                *half = crate::element::round_number_to_bf16(lane);
            }
        }
        pack::<Self, _>(halves, alternates)
    }

    /// As [`pack_bf16`](Self::pack_bf16), with any NaN.
    #[cfg(feature = "_fusion")]
    #[inline(always)]
    fn pack_f16(self, a: Self::Vector, b: Self::Vector, alternates: bool) -> Self::Vector {
        let mut halves = [[f16::ZERO; MAX_LANES]; 2];
        self.round_to_f16(a, &mut halves[0]);
        self.round_to_f16(b, &mut halves[1]);
        pack::<Self, _>(halves, alternates)
    }

    #[inline(always)]
    fn widen_lanes<T: Element>(self, values: &[T]) -> Self::Vector {
        let mut vector = Self::Vector::zeroed();
        for (lane, value) in lanes_mut(&mut vector).iter_mut().zip(&values[..Self::LANES]) {
            *lane = value.widen();
        }
        vector
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// Turns `LANES` rows of `vectors` vectors into one vector for each column.
    #[inline(always)]
    fn transpose_rows(self, rows: &[Self::Vector], vectors: usize, columns: &mut [Self::Vector]) {
        for index in 0..vectors {
            self.transpose(&rows[index..], vectors, &mut columns[index * Self::LANES..], 1);
        }
    }

    /// Makes lane `j` of `to[i * to_stride]` lane `i` of `from[j * from_stride]`.
    #[inline(always)]
    fn transpose(
        self,
        from: &[Self::Vector],
        from_stride: usize,
        to: &mut [Self::Vector],
        to_stride: usize,
    ) {
        let mut square = [self.zero(); MAX_LANES];
        for row in 0..Self::LANES {
            square[row] = from[row * from_stride];
        }
        // Each perfect shuffle rotates the bits of (row, lane) by one place.
        for _ in 0..Self::LANES.ilog2() {
            let before = square;
            for row in 0..Self::LANES / 2 {
                [square[2 * row], square[2 * row + 1]] =
                    self.interleave(before[row], before[row + Self::LANES / 2]);
            }
        }
        for row in 0..Self::LANES {
            to[row * to_stride] = square[row];
        }
    }
}

/// The first `LANES` halves of each array as one vector: one array after the other, or each in turn.
#[cfg(feature = "_fusion")]
#[inline(always)]
fn pack<S: Simd, T: Pod>([a, b]: [[T; MAX_LANES]; 2], alternates: bool) -> S::Vector {
    let mut vector = S::Vector::zeroed();
    let halves = bytemuck::cast_slice_mut(lanes_mut(&mut vector));
    for lane in 0..S::LANES {
        let [first, second] =
            if alternates { [2 * lane, 2 * lane + 1] } else { [lane, S::LANES + lane] };
        (halves[first], halves[second]) = (a[lane], b[lane]);
    }
    vector
}

/// Makes the caller align its frame for vectors. Left alone, the compiler spills them to any multiple
/// of 16 bytes, and a spill that lies across two pages can double the time of a loop.
#[cfg(feature = "_fusion")]
#[inline(always)]
pub(crate) fn align_stack<S: Simd>() {
    std::hint::black_box(&mut std::mem::MaybeUninit::<S::Vector>::uninit());
}

/// `a * b + c` on scalars, for loops that the compiler vectorises.
#[inline(always)]
pub(crate) fn mul_add<S: Simd>(a: f32, b: f32, c: f32) -> f32 {
    if S::HAS_FMA { a.mul_add(b, c) } else { a * b + c }
}

#[inline(always)]
pub(crate) fn lanes<V: Pod>(vector: &V) -> &[f32] {
    bytemuck::cast_slice(std::slice::from_ref(vector))
}

#[inline(always)]
pub(crate) fn lanes_mut<V: Pod>(vector: &mut V) -> &mut [f32] {
    bytemuck::cast_slice_mut(std::slice::from_mut(vector))
}

/// The vector whose lane `i` is `lane(i)`.
#[inline(always)]
pub(crate) fn from_fn<V: Pod>(lane: impl Fn(usize) -> f32) -> V {
    let mut vector = V::zeroed();
    for (index, value) in lanes_mut(&mut vector).iter_mut().enumerate() {
        *value = lane(index);
    }
    vector
}

/// Defines trait methods as expressions over the intrinsics of the implementing instruction set.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the host has the instructions, and the only memory that
            // they touch is slices whose length is checked in place.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
use intrinsics;
