//! Cuts a job into launches whose windows, counts and scratch memory a device has room for.

use std::ops::Range;

use super::Form;
use super::words::{Header, Line};
use crate::backend::fusion::{Kind, Level};
use crate::{Error, Result, limits};

const MOST_PIECES: usize = 1 << 16;
/// Offsets have 32 bits, and count from a little before the window.
const MOST_ELEMENTS: u64 = (1 << 32) - 1024;
const MOST_POINTS: u64 = 1 << 30;
const MOST_SCRATCH_BYTES: u64 = 64 << 20;

/// What one launch can take.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    window_bytes: u64,
    points: u64,
    pub(super) busy_blocks: usize,
}

impl Room {
    /// The most bytes that a port may span and the most points, and the blocks that fill the device.
    pub fn new(window_bytes: u64, points: u64, busy_blocks: usize) -> Self {
        Self { window_bytes, points: points.clamp(64, MOST_POINTS), busy_blocks }
    }

    fn scratch_floats(self) -> usize {
        (self.window_bytes.min(MOST_SCRATCH_BYTES) / 4) as usize
    }
}

/// A job's launches, to be made in order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launches {
    /// One for each launch.
    pub pieces: Vec<Piece>,
    /// The threads of a block. A product's are the backend's to choose.
    pub threads: usize,
    /// The length of `partials`.
    pub scratch_floats: usize,
    /// If blocks wait for each other: how many must run at once, each then taking every so-manyth
    /// of a piece's blocks. No partial result may have been offered when a piece starts.
    pub waiting_blocks: Option<usize>,
}

/// One launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// The part of the job's shape that it covers.
    pub shape: Vec<usize>,
    /// Its blocks. Unless they wait, more do no harm. A product's are the backend's to count.
    pub blocks: usize,
    /// For each port's number, the elements that it may touch, counted from the tensor's first.
    pub windows: Vec<Range<usize>>,
    /// What `call_word` gives.
    pub words: Vec<u32>,
}

/// The boxes of at most `tile` that cover `shape`, with the last axis running fastest.
pub fn tiles(shape: &[usize], tile: &[usize]) -> impl Iterator<Item = Vec<Range<usize>>> {
    (0..count(shape, tile)).map(move |mut rest| {
        let mut ranges = vec![0..0; shape.len()];
        for axis in (0..shape.len()).rev() {
            let count = shape[axis].div_ceil(tile[axis]);
            let start = rest % count * tile[axis];
            ranges[axis] = start..shape[axis].min(start + tile[axis]);
            rest /= count;
        }
        ranges
    })
}

fn count(shape: &[usize], tile: &[usize]) -> usize {
    shape.iter().zip(tile).map(|(size, &tile)| size.div_ceil(tile)).fold(1, usize::saturating_mul)
}

impl Form<'_> {
    /// Pieces are boxes in the job's axes and then each access's depth. Factors share the left's.
    fn whole(&self) -> Vec<usize> {
        let depths = self.job.all_accesses().enumerate().map(|(number, access)| {
            let is_own = self.depth_axis(number) == self.job.shape.len() + number;
            let is_used = number >= self.job.reads.len() || self.job.indices(number).count() > 0;
            if is_own && is_used { access.depth.0 } else { 1 }
        });
        self.job.shape.iter().copied().chain(depths).collect()
    }

    fn depth_axis(&self, number: usize) -> usize {
        self.job.shape.len() + number.min(self.job.reads.len() + self.job.writes.len())
    }

    /// Each axis of a box that an access moves along, with its stride.
    fn moves(&self, number: usize) -> impl Iterator<Item = (usize, usize)> {
        let access = self.job.access(number);
        access
            .strides
            .iter()
            .copied()
            .enumerate()
            .chain([(self.depth_axis(number), access.depth.1)])
    }

    /// Whether a gather's table can be cut: each row then belongs to the piece that has its index.
    pub(super) fn owning_index(&self, read: usize) -> Option<usize> {
        let mut indices = self.job.indices(read);
        let index = indices.next().filter(|_| indices.next().is_none())?;
        let is_early = self.job.program.stages()[index] == 0;
        (is_early && self.job.levels()[index] < Level::Point).then_some(index)
    }

    /// Half of an axis, or `None` if this kernel cannot have it cut.
    fn halved(&self, axis: usize, size: usize) -> Option<usize> {
        let (job, rank) = (self.job, self.job.shape.len());
        let is_column = (job.first_column_axis()..rank).contains(&axis);
        let is_table = (rank..rank + job.reads.len()).contains(&axis);
        if (self.is_staged && axis > 0)
            || (self.is_folded() && axis + 1 == rank)
            || (is_column && self.reduces() && !self.streams)
            || (is_table && self.owning_index(axis - rank).is_none())
        {
            return None;
        }
        let is_matrix = job.kind == Kind::Product && axis + 2 >= rank && !is_table;
        let has_vectors = axis + 1 == rank || is_matrix || self.gang_axis == Some(axis);
        let multiple = if has_vectors { self.width } else { 1 };
        Some(size.div_ceil(2).next_multiple_of(multiple)).filter(|&half| half < size)
    }

    /// The floats that a box needs, where no row of it is split among blocks.
    fn scratch_floats(&self, whole: &[usize], tile: &[usize]) -> usize {
        let (first, rank) = (self.job.first_column_axis(), self.job.shape.len());
        if self.job.kind == Kind::Product {
            let depth = self.depth_axis(self.routes.len());
            return if tile[depth] < whole[depth] { tile[..rank].iter().product() } else { 0 };
        }
        let parts = count(&whole[first..rank], &tile[first..rank]);
        tile[..first]
            .iter()
            .product::<usize>()
            .saturating_mul(parts)
            .saturating_mul(self.partials())
    }

    /// The largest box that there is room for.
    fn tile(&self, whole: &[usize], room: Room) -> Result<Vec<usize>> {
        let (first, rank) = (self.job.first_column_axis(), self.job.shape.len());
        let is_product = self.job.kind == Kind::Product;
        let mut tile = whole.to_vec();
        loop {
            let reach = |(axis, stride): (usize, usize)| (tile[axis] - 1) * stride;
            let overflow = self.ports().find_map(|port| {
                let elements = self.moves(port.number).map(reach).sum::<usize>() + 1;
                let most = (room.window_bytes / port.dtype.size() as u64).min(MOST_ELEMENTS);
                (elements as u64 > most).then_some((port.number, elements, most as usize))
            });
            let points: usize = tile[..rank].iter().product();
            let needs_scratch = is_product || tile[first..rank] != whole[first..rank];
            let floats = if needs_scratch { self.scratch_floats(whole, &tile) } else { 0 };

            // The axes that would help, each with how much.
            let by_size = |axes: Range<usize>| axes.map(|axis| (axis, tile[axis])).collect();
            let (axes, what, value, limit): (Vec<_>, _, _, _) = match overflow {
                Some((number, elements, most)) => {
                    let axes = self.moves(number).map(|step| (step.0, reach(step))).collect();
                    (axes, "the span of the elements that one launch must reach", elements, most)
                }
                None if points as u64 > room.points => {
                    let cuts_rows = !is_product && tile[..first].iter().any(|&size| size > 1);
                    let axes = by_size(0..if cuts_rows { first } else { rank });
                    (axes, "the number of points in one launch", points, room.points as usize)
                }
                None if floats > room.scratch_floats() => {
                    let axes = by_size(0..if is_product { rank } else { first });
                    (axes, "the number of partial results", floats, room.scratch_floats())
                }
                None => return Ok(tile),
            };
            let cuts = axes.into_iter().filter(|&(_, gain)| gain > 0);
            let cuts =
                cuts.filter_map(|(axis, gain)| Some((gain, axis, self.halved(axis, tile[axis])?)));
            let (_, axis, half) = cuts.max().ok_or(Error::LimitExceeded { what, value, limit })?;
            tile[axis] = half;
        }
    }

    /// The launches. An [`Error::LimitExceeded`] may yet be avoided by the
    /// [`finest`](Self::finest) form.
    pub fn launches(&self, room: Room) -> Result<Launches> {
        let (job, whole) = (self.job, self.whole());
        let (first, rank) = (job.first_column_axis(), job.shape.len());
        let tile = self.tile(&whole, room)?;
        limits::check("the number of launches of a fused job", count(&whole, &tile), MOST_PIECES)?;
        let floats = self.scratch_floats(&whole, &tile);
        let extent = |shape: &[usize]| {
            [shape[..first].iter().product(), self.chunks(shape[first..rank].iter().product())]
        };
        let are_whole = tile[first..rank] == whole[first..rank];
        let teams =
            self.teams(extent(&tile), room, room.scratch_floats() / floats.max(1), are_whole);
        let block_rows = teams.threads / teams.team;

        // The parts of a row are next to each other, so that each pass can finish before the next.
        let (mut outer_tile, mut parts) = (tile.clone(), 1);
        if self.reduces() {
            outer_tile[first..rank].copy_from_slice(&whole[first..rank]);
            parts = count(&whole[first..rank], &tile[first..rank]);
        }
        let (slots, last) = (parts * teams.segments, self.passes.len() - 1);
        let is_split = self.reduces() && slots > 1;
        let rounds: Vec<_> = if is_split && !teams.waits {
            (0..=last)
                .filter(|&pass| self.passes[pass].summary.is_none())
                .map(|pass| (pass, pass))
                .collect()
        } else {
            vec![(0, last)]
        };
        let common = Header {
            rank,
            team: teams.team,
            block_rows,
            lane_shift: if teams.is_across { block_rows.ilog2() as usize } else { 0 },
            row_shift: if teams.is_across { 0 } else { teams.team.ilog2() as usize },
            span: teams.span,
            slots,
            lowest: f32::NEG_INFINITY.to_bits() as usize,
            ..Header::default()
        };

        let mut pieces = Vec::new();
        for mut ranges in tiles(&whole, &outer_tile) {
            for &(first_pass, last_pass) in &rounds {
                // One block of each row is enough to write what the row comes to.
                let only_adds_up =
                    first_pass > 0 && first_pass == last && self.passes[last].writes.is_empty();
                let (parts, segments) = if only_adds_up { (1, 1) } else { (parts, teams.segments) };
                let columns = tiles(&whole[first..rank], &tile[first..rank]);
                for (part, columns) in columns.take(parts).enumerate() {
                    if self.reduces() {
                        ranges[first..rank].clone_from_slice(&columns);
                    }
                    let shape: Vec<_> = ranges[..rank].iter().map(Range::len).collect();
                    let [rows, chunks] = extent(&shape);
                    let depth = self.depth_axis(self.routes.len() - 1);
                    let blocks = rows.div_ceil(block_rows) * segments;
                    let header = Header {
                        rows,
                        mirror: if self.goes_back(first_pass) { blocks } else { 0 },
                        chunks,
                        segments,
                        first_pass,
                        last_pass,
                        first_slot: part * segments,
                        resumes: (ranges[depth].start > 0).into(),
                        finishes: (ranges[depth].end == whole[depth]).into(),
                        ..common
                    };
                    let (windows, words) = self.describe(&ranges, header);
                    pieces.push(Piece { shape, blocks, windows, words });
                }
            }
        }
        let scratch_floats = match job.kind {
            Kind::Product => floats,
            _ => usize::from(is_split) * floats * teams.segments,
        };
        let waiting_blocks = teams.waits.then(|| room.busy_blocks / slots * slots);
        Ok(Launches { pieces, threads: teams.threads, scratch_floats, waiting_blocks })
    }

    fn describe(&self, ranges: &[Range<usize>], header: Header) -> (Vec<Range<usize>>, Vec<u32>) {
        let job = self.job;
        let parameters = self.parameters().map(|(_, index)| job.parameters[index].to_bits());
        let mut words: Vec<_> = parameters.chain(header.words()).collect();
        words.resize(self.words(), 0);
        let mut set = |line, number, value: usize| words[self.place(line, number)] = value as u32;

        let mut order: Vec<_> = (0..job.shape.len()).collect();
        if let Some(axis) = self.crossing_axis().filter(|_| job.kind != Kind::Product) {
            order[axis..job.first_column_axis()].rotate_left(1);
        }
        for (line, &axis) in order.iter().rev().enumerate() {
            let strides = job.all_accesses().map(|access| access.strides[axis]);
            for (number, value) in strides.chain([ranges[axis].len()]).enumerate() {
                set(Line::Axis(line), number, value);
                set(Line::Outermost, number, value);
            }
        }
        let windows = job.all_accesses().enumerate().map(|(number, access)| {
            // Only a position can wrap, and it is meant to.
            let element = |index: fn(&Range<usize>) -> usize| {
                let moves = self.moves(number);
                let moves = moves.map(|(axis, stride)| index(&ranges[axis]).wrapping_mul(stride));
                moves.fold(access.offset, usize::wrapping_add)
            };
            let (start, last) = (element(|range| range.start), element(|range| range.end - 1));
            let depth = &ranges[self.depth_axis(number)];
            set(Line::Origin, number, if access.tensor.is_none() { start } else { 0 });
            set(Line::Span, number, last.wrapping_sub(start).wrapping_add(1));
            set(Line::DepthLast, number, access.depth.0.clamp(1, 1 << 31) - 1);
            set(Line::DepthStride, number, access.depth.1);
            set(Line::DepthStart, number, depth.start);
            set(Line::DepthSize, number, depth.len());
            start..last.wrapping_add(1)
        });
        (windows.collect(), words)
    }
}
