//! The matrix product. A block of the right matrix is packed to stay in the level-2 cache, a few
//! rows of the left one pass over it from level 1, and their epilogue runs before they leave.

use attn_api::DType;
use attn_api::backend::fusion::{Access, Job};
use bytemuck::{cast_slice, cast_slice_mut};

use super::accumulator::Threaded;
use super::machine::{self, Machine, Source, Tile};
use super::memory::{Place, Tensors, load, locate};
use super::schedule::Schedule;
use crate::simd::{CACHE_LINE, Simd, vectorized};
use crate::{scratch, threads};

/// Rows in a register tile.
const ROWS: usize = 6;
/// The packed block: 288 KiB. Its width is a multiple of every panel's.
const BLOCK_COLUMNS: usize = 192;
const BLOCK_DEPTH: usize = 384;
/// Rows that share one packing of a block.
const BAND_ROWS: std::ops::RangeInclusive<usize> = 8 * ROWS..=171 * ROWS;
/// Multiplications that are worth waking another thread for.
const WORK_PER_THREAD: usize = 1 << 19;

/// `simd` multiplies, and `narrow` runs the epilogue.
pub(super) fn run<S: Simd>(
    simd: S,
    narrow: impl Threaded,
    job: &Job,
    schedule: &Schedule,
    tensors: &Tensors,
) {
    if S::REGISTERS >= 32 {
        run_panels::<S, 4>(simd, narrow, job, schedule, tensors);
    } else {
        run_panels::<S, 2>(simd, narrow, job, schedule, tensors);
    }
}

/// One of a batch's matrices.
#[derive(Clone, Copy)]
struct Matrix {
    first: Place,
    /// Along the rows of the left matrix, or the columns of the right.
    stride: usize,
    depth_stride: usize,
}

impl Matrix {
    fn at(self, line: usize, depth: usize) -> Self {
        Self { first: self.first.plus(line * self.stride + depth * self.depth_stride), ..self }
    }
}

/// A panel is `N` vectors wide.
fn run_panels<S: Simd, const N: usize>(
    simd: S,
    narrow: impl Threaded,
    job: &Job,
    schedule: &Schedule,
    tensors: &Tensors,
) {
    let (Some([left, right]), &[ref batches @ .., rows, columns]) = (job.factors(), job.shape())
    else {
        unreachable!("a product has factors and two axes")
    };
    let depth = left.depth().0;
    let block_depth = depth.div_ceil(depth.div_ceil(BLOCK_DEPTH));
    let (matrices, across) = (job.rows() / rows, columns.div_ceil(BLOCK_COLUMNS));
    let work = (job.rows().max(ROWS) * columns).saturating_mul(depth);
    let threads = work.div_ceil(WORK_PER_THREAD).min(threads::available());
    // Each sum has one order however the rows are shared out.
    let band = rows.div_ceil((4 * threads).div_ceil(matrices * across));
    let band = rows.div_ceil(rows.div_ceil(band.clamp(*BAND_ROWS.start(), *BAND_ROWS.end())));
    let band = band.next_multiple_of(ROWS);
    let down = rows.div_ceil(band);
    let sums = if depth > block_depth { band } else { ROWS } * BLOCK_COLUMNS;
    let staged = BLOCK_DEPTH * ROWS.max(S::LANES);

    let items = matrices * down * across;
    let threads = threads.min(items);
    let stretch = items.div_ceil(threads);
    threads::share(threads * stretch, threads, &|queue| {
        let lens = [machine::words(schedule), BLOCK_DEPTH * BLOCK_COLUMNS, sums, staged];
        scratch::with_buffers(lens, |[words, packed, sums, staging]| {
            let mut machine = Machine::new(narrow, job, schedule, tensors, words);
            let mut touched = Vec::new();
            // Items that run together lie far apart. Side by side, each core's prefetcher would
            // take the lines that the other is writing.
            let turns = std::iter::from_fn(|| queue.take());
            let own = turns.map(|turn| turn % threads * stretch + turn / threads);
            for item in own.filter(|&item| item < items) {
                let (batch, top, column) = (
                    item / across / down,
                    item / across % down * band,
                    item % across * BLOCK_COLUMNS,
                );
                let (bottom, width) = (rows.min(top + band), BLOCK_COLUMNS.min(columns - column));
                let pitch = width.next_multiple_of(N * S::LANES);
                let matrix = |factor: &Access, axis: usize| Matrix {
                    first: (tensors.input(factor).expect("a factor is in memory")).plus(locate(
                        factor.offset(),
                        batch,
                        batches,
                        &factor.strides()[..batches.len()],
                    )),
                    stride: factor.strides()[batches.len() + axis],
                    depth_stride: factor.depth().1,
                };
                let (left, right) = (matrix(left, 0), matrix(right, 1));
                touched.clear();
                touched.extend(walked_by_epilogue(job, tensors).map(|(access, first)| {
                    let (outer, own) = access.strides().split_at(batches.len());
                    (first.plus(locate(access.offset(), batch, batches, outer) + column), own[0])
                }));
                for start in (0..depth).step_by(block_depth) {
                    let len = block_depth.min(depth - start);
                    let touched = if start + len == depth { &touched[..] } else { &[] };
                    // SAFETY: every row, column and depth here is inside the job, whose factors
                    // were checked, and this item's tiles are no other's.
                    unsafe {
                        pack::<S, N>(simd, right.at(column, start), [width, len], staging, packed);
                        for row in (top..bottom).step_by(ROWS) {
                            let held = if depth > block_depth { (row - top) * pitch } else { 0 };
                            let (count, sums) =
                                (ROWS.min(bottom - row), &mut sums[held..][..ROWS * pitch]);
                            let lines = lines(simd, left.at(row, start), [count, len], staging);
                            multiply::<S, N>(
                                simd,
                                lines,
                                &packed[..len * pitch],
                                start > 0,
                                sums,
                                (touched, row),
                            );
                            if start + len == depth {
                                let tile = Tile {
                                    row: batch * rows + row,
                                    rows: count,
                                    column,
                                    columns: width,
                                };
                                machine.run(tile, Source::Product(sums.as_ptr().cast(), pitch));
                            }
                        }
                    }
                }
            }
        });
    });
}

/// The reads and writes with neighbouring elements along a row and other ones in each row, and
/// their tensors' first elements.
fn walked_by_epilogue<'a>(
    job: &'a Job,
    tensors: &'a Tensors,
) -> impl Iterator<Item = (&'a Access, Place)> {
    let reads = job.reads().iter().filter_map(|read| Some((read, tensors.input(read)?)));
    let writes = job.writes().iter().map(|write| (write, tensors.output(write)));
    reads
        .chain(writes)
        .filter(|(access, _)| matches!(access.strides(), [.., pitch, 1] if *pitch > 0))
}

/// Lays out `width` columns of `len` elements as panels, each a row of `N` vectors after another.
/// Columns past the last hold anything, and their sums are never used.
///
/// # Safety
///
/// Those elements must be readable.
unsafe fn pack<S: Simd, const N: usize>(
    simd: S,
    right: Matrix,
    [width, len]: [usize; 2],
    staging: &mut [u32],
    packed: &mut [u32],
) {
    let panel_width = N * S::LANES;
    if !width.is_multiple_of(panel_width) {
        // Stale words could be subnormal, which is slow.
        packed[width / panel_width * panel_width * len..][..panel_width * len].fill(0);
    }
    // SAFETY: each load is of the caller's columns and depths.
    vectorized!(simd, unsafe {
        if right.depth_stride != 1 {
            for (column, panel) in
                (0..width).step_by(panel_width).zip(packed.chunks_mut(panel_width * len))
            {
                let (count, strides) =
                    (panel_width.min(width - column), [right.depth_stride, right.stride]);
                if count == panel_width {
                    load(simd, right.at(column, 0).first, strides, count, panel);
                    continue;
                }
                for (depth, out) in panel.chunks_exact_mut(panel_width).enumerate() {
                    load(simd, right.at(column, depth).first, strides, count, &mut out[..count]);
                }
            }
            return;
        }
        let (vectors, pitch) = (len.div_ceil(S::LANES), len.next_multiple_of(S::LANES));
        for column in (0..width).step_by(S::LANES) {
            for (lane, out) in staging.chunks_exact_mut(pitch).take(S::LANES).enumerate() {
                load(
                    simd,
                    right.at((column + lane).min(width - 1), 0).first,
                    [0, 1],
                    len,
                    &mut out[..len],
                );
            }
            let from: &[S::Vector] = cast_slice(staging);
            let to: &mut [S::Vector] = cast_slice_mut(packed);
            let to = &mut to[column / panel_width * N * len + column / S::LANES % N..];
            for square in 0..len / S::LANES {
                simd.transpose(&from[square..], vectors, &mut to[square * S::LANES * N..], N);
            }
            for depth in len / S::LANES * S::LANES..len {
                to[depth * N] =
                    crate::simd::from_fn(|lane| f32::from_bits(staging[lane * pitch + depth]));
            }
        }
    });
}

/// Rows of the left matrix as neighbouring floats, and how far on the next rows are.
type Lines = ([*const f32; ROWS], usize);

/// `count` rows of `len` elements, in place if they can be. The last stands in for missing ones.
///
/// # Safety
///
/// Those elements must be readable.
unsafe fn lines<S: Simd>(
    simd: S,
    left: Matrix,
    [count, len]: [usize; 2],
    staging: &mut [u32],
) -> Lines {
    let (mut first, mut pitch) = (left.first.address.cast_const().cast::<f32>(), left.stride);
    let is_in_place = left.first.dtype == DType::F32 && left.depth_stride == 1;
    if !is_in_place {
        let strides = [left.stride, left.depth_stride];
        // SAFETY: the caller's promise.
        unsafe { load(simd, left.first, strides, len, &mut staging[..count * len]) };
        (first, pitch) = (staging.as_ptr().cast(), len);
    }
    let rows = std::array::from_fn(|row| first.wrapping_add(row.min(count - 1) * pitch));
    (rows, if is_in_place { ROWS * pitch } else { 0 })
}

/// Sets `sums`, which has [`ROWS`] rows, to the lines times the panels, or if `adds` adds that.
/// Meanwhile it prefetches the next lines, and the rows from `top` on that the epilogue will touch.
///
/// # Safety
///
/// Each line must have as many readable floats as a panel has rows.
unsafe fn multiply<S: Simd, const N: usize>(
    simd: S,
    (lines, ahead): Lines,
    packed: &[u32],
    adds: bool,
    sums: &mut [u32],
    (touched, top): (&[(Place, usize)], usize),
) {
    let packed = cast_slice::<_, S::Vector>(packed).as_chunks::<N>().0;
    let sums = cast_slice_mut::<_, S::Vector>(sums).as_chunks_mut::<N>().0;
    let panels = sums.len() / ROWS;
    let len = packed.len() / panels;
    let share = (len * size_of::<f32>()).div_ceil(CACHE_LINE * panels);
    vectorized!(simd, {
        for (index, panel) in packed.chunks_exact(len).enumerate() {
            for line in lines {
                let next = line.wrapping_add(ahead).cast::<u8>();
                for part in index * share..(index + 1) * share {
                    simd.prefetch(next.wrapping_add(part * CACHE_LINE));
                }
            }
            for &(first, pitch) in touched {
                for row in top..top + ROWS {
                    for column in (0..N * S::LANES).step_by(CACHE_LINE / size_of::<f32>()) {
                        simd.prefetch(
                            first.plus(row * pitch + index * N * S::LANES + column).address,
                        );
                    }
                }
            }
            let mut tile = [[simd.zero(); N]; ROWS];
            let (fours, rest) = panel.as_chunks::<4>();
            // SAFETY: each depth is below `len`, which the caller vouches for.
            unsafe {
                for (four, vectors) in fours.iter().enumerate() {
                    for (within, vectors) in vectors.iter().enumerate() {
                        accumulate(simd, &lines, 4 * four + within, vectors, &mut tile);
                    }
                }
                for (within, vectors) in rest.iter().enumerate() {
                    accumulate(simd, &lines, 4 * fours.len() + within, vectors, &mut tile);
                }
            }
            for (row, vectors) in tile.into_iter().enumerate() {
                for (sum, vector) in sums[row * panels + index].iter_mut().zip(vectors) {
                    *sum = if adds { simd.add(*sum, vector) } else { vector };
                }
            }
        }
    });
}

/// # Safety
///
/// Each line must be readable at `depth`.
#[inline(always)]
unsafe fn accumulate<S: Simd, const N: usize>(
    simd: S,
    lines: &[*const f32; ROWS],
    depth: usize,
    &vectors: &[S::Vector; N],
    tile: &mut [[S::Vector; N]; ROWS],
) {
    for row in 0..ROWS {
        // SAFETY: the caller's promise.
        let element = simd.splat(unsafe { *lines[row].add(depth) });
        for n in 0..N {
            tile[row][n] = simd.pin(simd.mul_add(element, vectors[n], tile[row][n]));
        }
    }
}
