//! Prefetches the keys or values that are read next, a little at a time under the arithmetic.

use crate::simd::{CACHE_LINE, Simd};
use crate::tensor::Rows;

/// One core draws about a third more from memory by four streams than by one.
const STREAMS: usize = 4;

/// A cursor over rows that will be read soon. Its addresses are only ever prefetched.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    /// The first stream's row.
    row: *const u8,
    rows_left: usize,
    row_stride: isize,
    row_bytes: usize,
    stream_stride: isize,
    /// Bytes of the row that are done.
    offset: usize,
    /// Bytes asked for and not yet prefetched.
    owed: usize,
}

impl Ahead {
    pub(super) fn new(rows: Option<Rows<'_>>) -> Self {
        let rows_left = rows.map_or(0, |rows| rows.count().div_ceil(STREAMS));
        let row_stride = rows.map_or(0, |rows| rows.stride());
        Self {
            row: rows.map_or(std::ptr::null(), |rows| rows.address(0)),
            rows_left,
            row_stride,
            row_bytes: rows.map_or(0, |rows| rows.width() * rows.dtype().size()),
            stream_stride: row_stride.wrapping_mul(rows_left as isize),
            offset: 0,
            owed: 0,
        }
    }

    /// Prefetches this many more bytes, on average, until the rows run out.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.owed += bytes;
        while self.owed >= STREAMS * CACHE_LINE && self.rows_left > 0 {
            self.owed -= STREAMS * CACHE_LINE;
            let mut address = self.row.wrapping_add(self.offset);
            for _ in 0..STREAMS {
                simd.prefetch(address);
                address = address.wrapping_offset(self.stream_stride);
            }
            self.offset += CACHE_LINE;
            if self.offset >= self.row_bytes {
                self.row = self.row.wrapping_offset(self.row_stride);
                (self.offset, self.rows_left) = (0, self.rows_left - 1);
            }
        }
    }
}
