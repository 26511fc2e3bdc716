use std::array::from_fn;

use super::Simd;

/// Plain arrays, which the compiler vectorises as far as the target's baseline allows.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize, const REGISTERS: usize>;

impl<const N: usize, const REGISTERS: usize> Simd for Portable<N, REGISTERS> {
    type Vector = [f32; N];

    const REGISTERS: usize = REGISTERS;
    const HAS_FMA: bool = false;
    const WIDENS_CHEAPLY: bool = false;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline(always)]
    fn add(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn max(self, a: [f32; N], b: [f32; N]) -> [f32; N] {
        self.if_less(b, a, a, b)
    }

    #[inline(always)]
    fn if_less(self, a: [f32; N], b: [f32; N], then: [f32; N], otherwise: [f32; N]) -> [f32; N] {
        from_fn(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    fn shift_into_exponent(self, a: [f32; N]) -> [f32; N] {
        from_fn(|i| f32::from_bits(a[i].to_bits() << 23))
    }

    #[inline(always)]
    fn interleave(self, a: [f32; N], b: [f32; N]) -> [[f32; N]; 2] {
        from_fn(|half| from_fn(|i| [&a, &b][i % 2][(half * N + i) / 2]))
    }

    #[inline(always)]
    fn sum_each(self, vectors: [[f32; N]; 4]) -> [f32; 4] {
        from_fn(|i| vectors[i].iter().sum())
    }
}
