//! Prefetches the keys or values that are read next, a little at a time under the arithmetic.

use crate::simd::{CACHE_LINE, Simd};
use crate::tensor::Rows;

/// Fewer streams leave memory idle at each new page, and eight crowd the level-1 cache.
const STREAMS: usize = 4;

/// A cursor over rows that will be read soon. Their addresses are only ever prefetched.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead<'a> {
    /// From the first stream's row on.
    starts: &'a [*const u8],
    stream_rows: usize,
    rows_left: usize,
    row_bytes: usize,
    /// Bytes of the row that are done.
    offset: usize,
    /// Bytes asked for and not yet prefetched.
    owed: usize,
}

impl<'a> Ahead<'a> {
    /// Over listed rows, but for the last few that would leave the streams uneven.
    pub(super) fn new(rows: Rows<'a>) -> Self {
        let (starts, row_bytes) = (rows.starts(), rows.width() * rows.dtype().size());
        let stream_rows = starts.len() / STREAMS;
        Self { starts, stream_rows, rows_left: stream_rows, row_bytes, offset: 0, owed: 0 }
    }

    pub(super) fn is_done(&self) -> bool {
        self.rows_left == 0
    }

    /// Prefetches this many more bytes, on average, until the rows run out.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.owed += bytes;
        while self.owed >= STREAMS * CACHE_LINE && self.rows_left > 0 {
            self.owed -= STREAMS * CACHE_LINE;
            for stream in 0..STREAMS {
                // SAFETY: the last stream has `rows_left` rows from here on.
                let start = unsafe { self.starts.get_unchecked(stream * self.stream_rows) };
                simd.prefetch(start.wrapping_add(self.offset));
            }
            self.offset += CACHE_LINE;
            if self.offset >= self.row_bytes {
                // SAFETY: as above, so there is a first row.
                self.starts = unsafe { self.starts.get_unchecked(1..) };
                (self.offset, self.rows_left) = (0, self.rows_left - 1);
            }
        }
    }
}
