//! Prefetches the keys or values that are read next, a little at a time under the arithmetic.

use crate::simd::{CACHE_LINE, PAGE, Simd};
use crate::tensor::Rows;

/// Fewer streams leave memory idle at each new page, and eight crowd the level-1 cache.
const STREAMS: usize = 4;

/// A cursor over rows that will be read soon. Their addresses are only ever prefetched.
///
/// A product moves it either by [`advance`](Self::advance) or by [`sweep`](Self::sweep).
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead<'a> {
    starts: &'a [*const u8],
    /// The rows of each stream, and how many of them are done.
    rows: usize,
    done: usize,
    row_bytes: usize,
    /// Bytes of the current rows that are done, and those asked for but not yet prefetched.
    offset: usize,
    owed: usize,
    /// The streams whose current row has been swept.
    swept: usize,
}

impl<'a> Ahead<'a> {
    /// Over listed rows, but for the last few that would leave the streams uneven.
    pub(super) fn new(rows: Rows<'a>) -> Self {
        let (starts, row_bytes) = (rows.starts(), rows.width() * rows.dtype().size());
        Self { starts, rows: starts.len() / STREAMS, row_bytes, ..Self::default() }
    }

    /// Has the rows' pages translated now and together. Each would stall a product otherwise.
    pub(super) fn wake_pages<S: Simd>(&self, simd: S) {
        let rows_in_page = PAGE.checked_div(self.row_bytes).unwrap_or(0).max(1);
        self.starts.iter().step_by(rows_in_page).for_each(|&start| simd.prefetch(start));
    }

    pub(super) fn is_done(&self) -> bool {
        self.done == self.rows
    }

    /// # Safety
    ///
    /// The cursor may not be [done](Self::is_done), and `stream` must be below [`STREAMS`].
    #[inline(always)]
    unsafe fn current(&self, stream: usize) -> *const u8 {
        // SAFETY: the list has `rows` rows for each stream, and `done` is below that.
        unsafe { *self.starts.get_unchecked(stream * self.rows + self.done) }
    }

    /// Prefetches this many more bytes, on average, until the rows run out.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.owed += bytes;
        while self.owed >= STREAMS * CACHE_LINE && !self.is_done() {
            self.owed -= STREAMS * CACHE_LINE;
            for stream in 0..STREAMS {
                // SAFETY: the loops' conditions are those that it needs.
                simd.prefetch(unsafe { self.current(stream) }.wrapping_add(self.offset));
            }
            self.offset += CACHE_LINE;
            if self.offset >= self.row_bytes {
                (self.offset, self.done) = (0, self.done + 1);
            }
        }
    }

    /// The bytes by which a sweep of this many turns moves along its rows.
    pub(super) fn step(&self, turns: usize) -> usize {
        self.row_bytes / turns
    }

    /// Hands the next `N` rows, each of another stream, to an inner loop. Once they have run out it
    /// gives `idle`, a row that is cached already, so that the loop needs no branch.
    #[inline(always)]
    pub(super) fn sweep<const N: usize>(&mut self, step: usize, idle: *const u8) -> Sweep<N> {
        const { assert!(STREAMS.is_multiple_of(N)) };
        if self.is_done() {
            return Sweep { starts: [idle; N], offset: 0, step: 0 };
        }
        let (mut starts, first) = ([idle; N], self.swept % STREAMS / N * N);
        for (stream, start) in (first..).zip(&mut starts) {
            // SAFETY: it is not done, and `first` is a multiple of `N` below `STREAMS`, as that is.
            *start = unsafe { self.current(stream) };
        }
        self.swept = (first + N) % STREAMS;
        self.done += usize::from(self.swept == 0);
        Sweep { starts, offset: 0, step }
    }
}

/// Rows that a loop prefetches evenly over its turns. Bursts would stall on memory, and a cursor in
/// the loop would slow it where the keys are cached.
pub(super) struct Sweep<const N: usize> {
    starts: [*const u8; N],
    offset: usize,
    step: usize,
}

impl<const N: usize> Sweep<N> {
    /// For a loop that reads a vector of `T` from each of `N` rows at each turn. Several turns
    /// share a cache line, so the rows take turns.
    #[inline(always)]
    pub(super) fn turn<S: Simd, T>(&mut self, simd: S, turn: usize) {
        let period = const {
            let sharing = CACHE_LINE / (S::LANES * size_of::<T>());
            if sharing < N { sharing } else { N }
        };
        for group in 0..N / period {
            simd.prefetch(self.starts[group * period + turn % period].wrapping_add(self.offset));
        }
        self.offset += self.step;
    }
}
