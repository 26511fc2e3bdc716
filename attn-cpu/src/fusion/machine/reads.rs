//! Brings a tile's inputs within reach, and asks for the next tile's.

use attn_api::DType;
use attn_api::backend::fusion::Level;
use attn_api::ir::NodeId;

use super::route::Route;
use super::{Machine, Tile, Values};
use crate::fusion::accumulator::Threaded;
use crate::fusion::memory::{self, Place, locate};
use crate::simd::PAGE;

/// More of an input would leave the level-2 cache before its turn.
const MOST_BYTES_AHEAD: usize = 256 << 10;
/// A row of f16 that this many rows share is widened once. bf16 is cheaper to widen again.
const SHARING_ROWS: usize = 3;
/// How far pages are woken at once, in a tensor that is walked straight through.
const WOKEN_BYTES: usize = 64 * PAGE;

impl<S: Threaded> Machine<'_, S> {
    /// Points the prefetches at the next tile.
    pub(super) fn look_ahead(&mut self, tile: Tile) {
        for write in self.writes.iter().filter(|_| self.streams) {
            if let Some((next, bytes)) = self.stretch(write, tile) {
                self.wake_pages(write, next, bytes);
            }
        }
        let mut seen = 0_u32;
        for read in &self.reads {
            let input = read.access.tensor().map_or(0, |input| 1 << input);
            if let Some((next, bytes)) = self.stretch(read, tile).filter(|_| seen & input == 0) {
                self.wake_pages(read, next, bytes);
                self.ahead.push((next, bytes.div_ceil(self.tile.rows * self.tile.columns) as u8));
                seen |= input;
            }
        }
    }

    /// Where the `next` tile begins in a tensor, if elsewhere than this one; and this one's bytes
    /// there, if it fills at least half of them.
    #[inline(always)]
    fn stretch(&self, route: &Route<'_>, next: Tile) -> Option<(*const u8, usize)> {
        let (Tile { rows, columns, .. }, [pitch, step]) = (self.tile, route.strides);
        let span = if columns < self.columns {
            columns.saturating_mul(step)
        } else {
            rows.saturating_mul(pitch)
        };
        let start = locate(route.access.offset(), next.row, self.row_shape, route.row_strides);
        let start = start.wrapping_add(next.column.wrapping_mul(step));
        (start != route.run_from(self.tile, 0).0).then_some(())?;
        let next = route.tensor?.plus(start);
        let bytes = span.saturating_mul(next.dtype.size());
        let is_dense = step > 0 && (1..=2 * rows * columns).contains(&span);
        (is_dense && bytes <= MOST_BYTES_AHEAD).then_some((next.address, bytes))
    }

    /// Has the pages' addresses translated now and together. Each would stall a chain otherwise.
    /// Part of the wait is the same however many they are.
    #[inline(always)]
    fn wake_pages(&self, route: &Route<'_>, first: *const u8, bytes: usize) {
        let (start, [from, to]) = (first.addr(), route.awake.get());
        if from <= start && start + bytes <= to {
            return;
        }
        let bytes = if (from..=to).contains(&start) { bytes.max(WOKEN_BYTES) } else { bytes };
        route.awake.set([start, start + bytes]);
        for page in 0..bytes.div_ceil(PAGE) {
            self.simd.prefetch(first.wrapping_add(page * PAGE));
        }
    }

    /// From the start of a tile's first row in a table to another row, at a clamped index.
    pub(super) fn looked_up(table: &Route<'_>, row: usize, id: u32) -> usize {
        let (count, stride) = table.access.depth();
        row * table.strides[0] + (id.cast_signed().max(0) as usize).min(count - 1) * stride
    }

    /// [`memory::load`] from an element of a read's input, or the positions themselves.
    ///
    /// # Safety
    ///
    /// The elements must be among those that the read reaches.
    pub(super) unsafe fn fetch(
        &self,
        read: &Route<'_>,
        start: usize,
        strides: [usize; 2],
        width: usize,
        out: &mut [u32],
    ) {
        if let Some(input) = read.tensor {
            // SAFETY: the caller's promise.
            return unsafe { memory::load(self.simd, input.plus(start), strides, width, out) };
        }
        for (row, out) in out.chunks_exact_mut(width).enumerate() {
            let first = start.wrapping_add(row.wrapping_mul(strides[0])) as u32;
            for (out, column) in out.iter_mut().zip(0_u32..) {
                *out = first.wrapping_add(column.wrapping_mul(strides[1] as u32));
            }
        }
    }

    /// # Safety
    ///
    /// `out` has a word for each point of the tile.
    #[inline(always)]
    pub(super) unsafe fn read(
        &self,
        read: &Route<'_>,
        may_have_gaps: bool,
        out: &mut [u32],
    ) -> Values {
        let (Tile { rows, columns, .. }, strides @ [pitch, step]) = (self.tile, read.strides);
        let (start, len) = read.run_from(self.tile, 0);
        // SAFETY: each run is of the tile's points, whose elements were checked to be in the input.
        unsafe {
            match read.tensor {
                _ if len < columns => {
                    for (first, start, len) in read.runs(self.tile) {
                        for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                            let start = start.wrapping_add(row.wrapping_mul(pitch));
                            self.fetch(read, start, strides, len, &mut out[first..][..len]);
                        }
                    }
                }
                Some(input @ Place { dtype: DType::F32 | DType::I32, .. })
                    if (step <= 1 || read.has_partner) && may_have_gaps
                        || step == 1 && (rows == 1 || pitch == len) =>
                {
                    let first = input.plus(start).address.cast_const().cast();
                    return match step {
                        0 => Values::Numbers(first, pitch),
                        1 => Values::Rows(first, pitch),
                        _ => Values::Elements(input.plus(start), pitch, step),
                    };
                }
                Some(input @ Place { dtype: dtype @ (DType::F16 | DType::BF16), .. })
                    if (step == 1 || read.has_partner)
                        && (S::WIDENS_CHEAPLY && may_have_gaps)
                        && !(dtype == DType::F16 && pitch == 0 && rows >= SHARING_ROWS) =>
                {
                    return Values::Elements(input.plus(start), pitch, step);
                }
                _ if step == 0 && may_have_gaps => {
                    self.fetch(read, start, [0, pitch], rows, &mut out[..rows]);
                    return Values::Numbers(out.as_ptr(), 1);
                }
                _ if pitch == 0 && may_have_gaps => {
                    self.fetch(read, start, strides, len, &mut out[..len]);
                    return Values::Rows(out.as_ptr(), 0);
                }
                _ => self.fetch(read, start, strides, len, out),
            }
        }
        Values::Rows(out.as_ptr(), columns)
    }

    /// # Safety
    ///
    /// As for [`read`](Self::read), and the indices must be there.
    pub(super) unsafe fn gather(&self, table: &Route<'_>, ids: NodeId, out: &mut [u32]) {
        let (Tile { rows, columns, .. }, step) = (self.tile, table.strides[1]);
        let is_by_row = self.schedule.levels[ids.index()] < Level::Point;
        // SAFETY: the indices are clamped into the depth, which was checked with the other axes.
        unsafe {
            for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                for (first, start, len) in table.runs(self.tile) {
                    let width = if is_by_row { len } else { 1 };
                    for at in (0..len).step_by(width) {
                        let id = match is_by_row {
                            true => self.by_row(ids.index(), rows)[row],
                            false => self.at_points(ids)[row * columns + first + at],
                        };
                        let start = start + Self::looked_up(table, row, id) + at * step;
                        self.fetch(table, start, [0, step], width, &mut out[first + at..][..width]);
                    }
                }
            }
        }
    }
}
