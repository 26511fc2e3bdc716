//! Moves runs of elements between tensors and registers of 32-bit words.

use attn_api::backend::fusion::{Access, FusedCall};
use attn_api::{DType, bf16, f16};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::element::{Element, round_to_bf16};
use crate::interpret::operations::{map, truth};
use crate::simd::{CACHE_LINE, Simd, vectorized};

/// An output this large would only push everything else out of the cache.
const STREAMED_BYTES: usize = 32 << 20;

/// An element of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) address: *mut u8,
    pub(super) dtype: DType,
}

impl Place {
    #[inline(always)]
    pub(super) fn plus(self, elements: usize) -> Self {
        Self {
            address: self.address.wrapping_add(elements.wrapping_mul(self.dtype.size())),
            ..self
        }
    }
}

/// The first element of each tensor of a call.
pub(super) struct Tensors {
    inputs: Vec<Place>,
    outputs: Vec<Place>,
    /// Whether writes go round the cache.
    pub(super) streams: bool,
}

// SAFETY: these are only addresses. Threads read the inputs, and write different points' elements.
unsafe impl Sync for Tensors {}

impl Tensors {
    /// `None` unless all are in host memory.
    pub(super) fn of(call: &mut FusedCall<'_, '_>) -> Option<Self> {
        let inputs = call.inputs().iter().map(|view| {
            Some(Place { address: view.host_ptr()?.cast_mut(), dtype: view.layout().dtype() })
        });
        let inputs = inputs.collect::<Option<_>>()?;
        let streams = call
            .outputs()
            .any(|view| view.layout().len() * view.layout().dtype().size() >= STREAMED_BYTES);
        let outputs = call.outputs().map(|mut view| {
            Some(Place { address: view.host_ptr()?, dtype: view.layout().dtype() })
        });
        let streams = streams && cfg!(target_arch = "x86_64");
        Some(Self { inputs, outputs: outputs.collect::<Option<_>>()?, streams })
    }

    /// The first element of a read's input. A position has none.
    #[inline(always)]
    pub(super) fn input(&self, read: &Access) -> Option<Place> {
        read.tensor().map(|input| self.inputs[input])
    }

    #[inline(always)]
    pub(super) fn output(&self, write: &Access) -> Place {
        self.outputs[write.tensor().expect("every write has an output")]
    }
}

/// `start + sum(index * strides)`, for the index of this row-major place in `shape`.
#[inline(always)]
pub(super) fn locate(start: usize, mut place: usize, shape: &[usize], strides: &[usize]) -> usize {
    let mut offset = start;
    for axis in (1..shape.len()).rev() {
        offset = offset.wrapping_add((place % shape[axis]).wrapping_mul(strides[axis]));
        place /= shape[axis];
    }
    offset.wrapping_add(place.wrapping_mul(strides.first().copied().unwrap_or(0)))
}

/// Widens `rows` runs of `width` elements into `out`, with no gaps. `strides` are of the runs and
/// of the elements.
///
/// # Safety
///
/// All those elements must be readable.
pub(super) unsafe fn load<S: Simd>(
    simd: S,
    from: Place,
    strides: [usize; 2],
    width: usize,
    out: &mut [u32],
) {
    let width = if strides[0] == width.wrapping_mul(strides[1]) { out.len() } else { width };
    vectorized!(simd, {
        for (row, out) in out.chunks_exact_mut(width).enumerate() {
            let (at, step) = (from.plus(row.wrapping_mul(strides[0])).address, strides[1]);
            // SAFETY: each arm reads `width` elements of the tensor's own type.
            unsafe {
                match from.dtype {
                    DType::F32 | DType::I32 => load_floats::<S, f32>(simd, at.cast(), step, out),
                    DType::F16 => load_floats::<S, f16>(simd, at.cast(), step, out),
                    DType::BF16 => load_floats::<S, bf16>(simd, at.cast(), step, out),
                    DType::I64 => gather(at.cast(), step, out, |value: i64| value as u32),
                    _ => gather(at, step, out, |value: u8| truth(value != 0)),
                }
            }
        }
    });
}

/// # Safety
///
/// `out.len()` elements, `step` apart, must be readable.
#[inline(always)]
unsafe fn load_floats<S: Simd, T: Element>(simd: S, from: *const T, step: usize, out: &mut [u32]) {
    let widen = |value: T| value.widen().to_bits();
    // SAFETY: each arm reads only those elements, and a vector is `LANES` words.
    unsafe {
        match step {
            0 => out.fill(widen(*from)),
            1 => {
                let whole = out.len() / S::LANES * S::LANES;
                for at in (0..whole).step_by(S::LANES) {
                    let vector = T::load(simd, std::slice::from_raw_parts(from.add(at), S::LANES));
                    // Pinned, or the loop would become a call of `memcpy`, which is slow to start.
                    out.as_mut_ptr().add(at).cast::<S::Vector>().write_unaligned(simd.pin(vector));
                }
                gather(from.add(whole), step, &mut out[whole..], widen);
            }
            2 => gather(from, 2, out, widen),
            _ => gather(from, step, out, widen),
        }
    }
}

/// # Safety
///
/// As for [`load_floats`].
#[inline(always)]
unsafe fn gather<T: Copy>(from: *const T, step: usize, out: &mut [u32], widen: impl Fn(T) -> u32) {
    for (index, out) in out.iter_mut().enumerate() {
        // SAFETY: it is one of the caller's elements.
        *out = widen(unsafe { *from.add(index * step) });
    }
}

/// Rounds floats to f16 or bf16.
#[inline(always)]
fn narrow<S: Simd>(simd: S, dtype: DType, words: &[u32], out: &mut [u16]) {
    let whole = if dtype == DType::F16 { words.len() / S::LANES * S::LANES } else { 0 };
    for at in (0..whole).step_by(S::LANES) {
        let vector = f32::load(simd, cast_slice(&words[at..]));
        simd.round_to_f16(vector, cast_slice_mut(&mut out[at..]));
    }
    let rest = out[whole..].iter_mut().zip(&words[whole..]);
    if dtype == DType::F16 {
        rest.for_each(|(out, &word)| *out = f16::from_f32(f32::from_bits(word)).to_bits());
    } else {
        for (out, &word) in rest {
            *out = round_to_bf16(f32::from_bits(word)).to_bits();
        }
    }
}

/// Rounds floats to f16 or bf16, and widens them again.
#[inline(always)]
pub(super) fn round<S: Simd>(
    simd: S,
    dtype: DType,
    words: &[u32],
    staging: &mut [u32],
    out: &mut [u32],
) {
    if dtype == DType::BF16 {
        return map(out, words, |value: f32| round_to_bf16(value).widen());
    }
    let halves = &mut cast_slice_mut(staging)[..words.len()];
    narrow(simd, dtype, words, halves);
    // SAFETY: there are as many halves as words.
    unsafe { load_floats::<S, f16>(simd, halves.as_ptr().cast(), 1, &mut out[..words.len()]) };
}

/// The inverse of [`load`]. `staging` has as many words as `words`. With `streams`, writes go
/// round the cache.
///
/// # Safety
///
/// All those elements must be writable, and no other thread may touch them.
pub(super) unsafe fn store<S: Simd>(
    simd: S,
    to: Place,
    strides: [usize; 2],
    width: usize,
    (words, staging): (&[u32], &mut [u32]),
    streams: bool,
) {
    vectorized!(simd, {
        let size = to.dtype.size();
        let mut bytes: &[u8] = cast_slice(words);
        if size == 2 {
            let halves = &mut cast_slice_mut(staging)[..words.len()];
            narrow(simd, to.dtype, words, halves);
            bytes = cast_slice(halves);
        }
        for (row, run) in bytes.chunks_exact(width * size).enumerate() {
            let (at, step) = (to.plus(row.wrapping_mul(strides[0])).address, strides[1]);
            // SAFETY: each arm writes `width` elements of the tensor's own size.
            unsafe {
                match (step, size) {
                    (1, _) => copy(simd, run, at, streams),
                    (_, 2) => scatter::<u16>(cast_slice(run), at.cast(), step),
                    _ => scatter::<u32>(cast_slice(run), at.cast(), step),
                }
            }
        }
    });
}

/// # Safety
///
/// `values.len()` elements, `step` apart, must be writable.
#[inline(always)]
unsafe fn scatter<T: Copy>(values: &[T], to: *mut T, step: usize) {
    for (index, &value) in values.iter().enumerate() {
        // SAFETY: it is one of the caller's elements.
        unsafe { to.add(index * step).write(value) };
    }
}

/// A line that is written partly through the cache and partly round it is slow.
#[inline(always)]
pub(super) fn is_worth_streaming(to: *mut u8, bytes: usize) -> bool {
    (to.addr() | bytes).is_multiple_of(CACHE_LINE) || bytes > 16 * CACHE_LINE
}

/// # Safety
///
/// `bytes.len()` bytes must be writable, and a thread that `streams` must [`fence`] afterwards.
#[inline(always)]
unsafe fn copy<S: Simd>(simd: S, bytes: &[u8], to: *mut u8, streams: bool) {
    let (from, len, vector) = (bytes.as_ptr(), bytes.len(), size_of::<S::Vector>());
    let streams = streams && is_worth_streaming(to, len);
    // SAFETY: every copy is of bytes below `len`, and the streamed ones start on a cache line.
    unsafe {
        let mut done = 0;
        #[cfg(target_arch = "x86_64")]
        if streams {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
            let head = to.align_offset(CACHE_LINE);
            let lines = (len - head) / CACHE_LINE * CACHE_LINE;
            if head > 0 {
                to.copy_from_nonoverlapping(from, head);
            }
            done = head + lines;
            for line in 0..lines / CACHE_LINE {
                for part in 0..CACHE_LINE / 16 {
                    let at = head + line * CACHE_LINE + part * 16;
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
        }
        while !streams && done + vector <= len {
            let loaded = simd.pin(from.add(done).cast::<S::Vector>().read_unaligned());
            to.add(done).cast::<S::Vector>().write_unaligned(loaded);
            done += vector;
        }
        if done < len {
            to.add(done).copy_from_nonoverlapping(from.add(done), len - done);
        }
    }
}

/// Makes streamed writes visible to other threads.
pub(super) fn fence() {
    // SAFETY: every x86-64 processor has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
