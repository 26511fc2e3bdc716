//! Where an operation finds its operand.

use attn_api::DType;

use crate::fusion::memory::Place;

/// How an operand's elements lie along a row. Each has its own handlers, so it is a plain number.
pub(super) type Sort = u8;

/// One strip of words, for all of a row's strips.
pub(super) const STRIP: Sort = 0;
/// Neighbouring words, f16s and bf16s.
pub(super) const WORDS: Sort = 1;
pub(super) const F16: Sort = 2;
pub(super) const BF16: Sort = 3;
/// Every other one of those.
pub(super) const ALTERNATE_WORDS: Sort = 4;
pub(super) const ALTERNATE_F16: Sort = 5;
pub(super) const ALTERNATE_BF16: Sort = 6;
/// One word for all of a row's points.
pub(super) const NUMBER: Sort = 7;

/// Neighbouring bf16s, [dealt](crate::fusion::strip::Strip::load_dealt) in the strip.
pub(super) const DEALT: Sort = 8;

/// The bytes from point to point.
pub(super) const fn step(sort: Sort) -> usize {
    [0, 4, 2, 2, 8, 4, 4, 0, 2][sort as usize]
}

/// Where a value is over a tile.
#[derive(Clone, Copy)]
pub(in crate::fusion) struct Operand {
    pub(in crate::fusion) first: *mut u8,
    /// The bytes from row to row.
    pub(in crate::fusion) pitch: usize,
    pub(in crate::fusion) sort: Sort,
    /// If writes go round the cache, the bytes that each row starts on a multiple of: 16 or 32.
    /// Otherwise 0.
    pub(in crate::fusion) stream: u8,
    /// For what rounds to bf16: whether all NaNs are known to be
    /// [short](crate::fusion::strip::Strip::with_short_nans).
    pub(in crate::fusion) has_short_nans: bool,
    /// The step whose value it is, for what reads.
    pub(in crate::fusion) value: u32,
}

impl Operand {
    pub(in crate::fusion) const NONE: Self = Self {
        first: std::ptr::null_mut(),
        pitch: 0,
        sort: STRIP,
        stream: 0,
        has_short_nans: false,
        value: 0,
    };

    /// The distances are in words, and `step` is at most 2.
    #[inline(always)]
    pub(in crate::fusion) fn words(first: *const u32, pitch: usize, step: usize) -> Self {
        Self::elements(Place { address: first.cast_mut().cast(), dtype: DType::F32 }, pitch, step)
    }

    /// Of a 16-bit float or any 32-bit type. The distances are in elements, and `step` is at most 2.
    #[inline(always)]
    pub(in crate::fusion) fn elements(first: Place, pitch: usize, step: usize) -> Self {
        let sorts = match first.dtype {
            DType::F16 => [STRIP, F16, ALTERNATE_F16],
            DType::BF16 => [STRIP, BF16, ALTERNATE_BF16],
            _ => [STRIP, WORDS, ALTERNATE_WORDS],
        };
        let pitch = pitch.wrapping_mul(first.dtype.size());
        Self { first: first.address, pitch, sort: sorts[step], ..Self::NONE }
    }

    /// One word for each row.
    pub(in crate::fusion) fn numbers(first: *const u32, pitch: usize) -> Self {
        Self { sort: NUMBER, ..Self::words(first, pitch, 0) }
    }

    /// Written round the cache, if the first `rows` start where they can be.
    #[inline(always)]
    pub(in crate::fusion) fn streamed(self, rows: usize) -> Self {
        let starts = self.first.addr() | if rows == 1 { 0 } else { self.pitch };
        let stream = [32, 16].into_iter().find(|&bytes| starts.is_multiple_of(bytes.into()));
        Self { stream: stream.unwrap_or(0), ..self }
    }

    /// Whether each strip is of neighbouring words.
    pub(super) fn is_whole_strips(&self) -> bool {
        matches!(self.sort, STRIP | WORDS)
    }
}
