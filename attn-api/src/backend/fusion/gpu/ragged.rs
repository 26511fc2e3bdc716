//! Rows that start and end inside a chunk.
//!
//! Chunks are aligned in one tensor, where the row starts `skew` elements into its first. Another
//! tensor's are put together from the two aligned ones that they overlap. Only a row's first chunk
//! and its last two can reach outside it, and those are dealt first, so that the code for a thread's
//! other chunks has no masks and no bounds.

use super::points::{Printer, emit};
use super::ports::Route;
use super::{Blocks, Form, Port};

pub(super) const IS_INSIDE: &str = "(inside & (1u << e)) != 0u";
/// The smallest team whose threads' first chunks take in the three at a row's edges.
pub(super) const LEAST_TEAM: usize = 4;

impl Form<'_> {
    /// A thread cannot keep up with memory if it moves two bytes at a time, nor hold a long row in
    /// single words. Results wider than the chunks are better written by neighbouring threads.
    pub(super) fn may_be_ragged(&self, width: usize, blocks: Blocks<'_>) -> bool {
        let job = self.job;
        let mut writes = self.ports().filter(|port| port.is_written && port.words.is_some());
        let are_apart = job.writes.len() == job.outputs.len() && !job.is_strided();
        (width == 8 || (width == 4 && self.reduces()))
            && (job.column_axes == 1 || self.may_fold(width))
            && writes.all(|port| width * port.dtype.size() == 16)
            && (are_apart || !blocks.mends_aligned)
    }

    /// Whether each access moves along both axes of the columns, or at most along the outer one.
    fn may_fold(&self, width: usize) -> bool {
        let job = self.job;
        let suits = |(number, route): (usize, Route)| {
            let is_plain = job.dtype(number).is_some() && job.indices(number).count() == 0;
            let outer_stride = job.access(number).strides[job.shape.len() - 2];
            is_plain && (route == Route::Single || (route == Route::Vector && outer_stride > 0))
        };
        job.column_axes == 2 && job.routes(width, false, true).into_iter().enumerate().all(suits)
    }

    /// Whether chunks run on from one index of the columns' outer axis into the next, as they do
    /// through a GroupNorm's channels.
    pub(super) fn is_folded(&self) -> bool {
        self.is_ragged && self.job.column_axes == 2
    }

    /// Whether there are no gaps between those indices, and a chunk meets only two of them.
    pub(super) fn can_fold(&self) -> bool {
        let (job, rank) = (self.job, self.job.shape.len());
        let is_dense =
            |port: Port| job.access(port.number).strides[rank - 2] == job.shape[rank - 1];
        job.shape[rank - 1] >= self.width
            && self.ports().filter(|port| port.is_ragged).all(is_dense)
    }

    /// Whether chunks that are aligned in one output are so in all.
    pub(super) fn writes_in_line(&self) -> bool {
        let (job, width) = (self.job, self.width);
        let writes: Vec<_> = self.ports().filter(|p| p.is_written && p.is_ragged).collect();
        let skews = |port: &Port| {
            let access = job.access(port.number);
            access.strides.iter().copied().chain([access.offset]).map(|step| step % width)
        };
        let is_in_line = |port: &Port| {
            job.output_alignment(port.tensor) == 16 && skews(port).eq(skews(&writes[0]))
        };
        writes.len() == 1 || writes.iter().all(is_in_line)
    }
}

impl Printer<'_> {
    /// Writes gain most from being aligned.
    pub(super) fn skew(&mut self) {
        let (form, width) = (self.form, self.form.width);
        let ragged = form.ports().filter(|port| port.is_ragged);
        let leader = ragged.min_by_key(|port| (!port.is_written, port.number));
        let skew = leader.map_or("0u".into(), |port| format!("at[{}] % {width}u", port.number));
        let sizes = Vec::from_iter((0..form.job.column_axes).map(|axis| form.size(axis)));
        emit!(self, "let skew = {skew};\nlet columns = {};", sizes.join(" * "));
        emit!(self, "let own_chunks = (skew + columns - 1u) / {width}u + 1u;");
    }

    /// Finds the chunk's `column`, and in a folded row the `outer` index of its elements before
    /// the `cut` and the `next_outer` of the others.
    pub(super) fn locate_ragged_chunk(&mut self) {
        let (form, width) = (self.form, self.form.width);
        self.turn_edges_first();
        emit!(self, "let column = chunk * {width}u - skew;");
        self.mark_inside();
        if form.is_folded() {
            let (inner, outer) = (form.size(0), form.size(1));
            emit!(self, "let outer = (max(chunk * {width}u, skew) - skew) / {inner};");
            emit!(self, "let cut = (outer + 1u) * {inner} - column;");
            emit!(self, "let next_outer = min(outer + 1u, {outer} - 1u);");
        }
    }

    fn turn_edges_first(&mut self) {
        // A strided job's teams may be of any size.
        let is_edge = if self.form.job.is_strided() { "true" } else { "c == 0u" };
        emit!(self, "let is_edge = {is_edge};");
        emit!(self, "if (is_edge && chunk < 2u) {{\nchunk += max(own_chunks, 2u);\n}}");
        emit!(self, "chunk -= 2u;");
    }

    pub(super) fn all_inside(&self) -> String {
        format!("{:#x}u", (1 << self.form.width) - 1)
    }

    /// Sets a bit of `inside` for each element that is in the row.
    fn mark_inside(&mut self) {
        let (all, width) = (self.all_inside(), self.form.width);
        emit!(self, "var inside = {all};\nif (is_edge) {{");
        emit!(self, "let head = skew - min(skew, chunk * {width}u);");
        emit!(self, "let tail = {width}u - min(columns - column, {width}u);");
        emit!(self, "inside = ({all} << head) & ({all} >> tail);\n}}");
    }

    /// A float of element `e`, or `otherwise` where that is not in the row.
    pub(super) fn masked(&self, value: &str, otherwise: &str) -> String {
        match self.form.is_ragged {
            true => format!("op_select_f32({IS_INSIDE}, {value}, {otherwise})"),
            false => value.into(),
        }
    }

    /// Fetches the `nth` aligned chunk that this one overlaps. One outside the row is never used,
    /// so the row's last stands in for it.
    pub(super) fn fetch_aligned(&mut self, step: usize, read: usize, nth: usize, target: &str) {
        let (row, width) = (self.source(step, "0u").unwrap_or_default().1, self.form.width);
        let (low, ahead) = (format!("{}u", width - 1), nth * width);
        let along = format!("min(lead + column + {ahead}u, lead + columns - 1u)");
        emit!(self, "if (is_edge) {{\nlet lead = ({row}) & {low};");
        emit!(self, "{target} = fringe{read}({row} - lead + ({along} & ~{low}));\n}} else {{");
        emit!(
            self,
            "{target} = fetch{read}((({row} - skew) & ~{low}) + chunk * {width}u + {ahead}u);\n}}"
        );
    }

    /// Shifts a chunk into line. That waits for its fetch, so it comes after all of those.
    pub(super) fn realign(&mut self, step: usize, read: usize) {
        if self.form.is_ragged && self.form.routes[read] == Route::Vector {
            let (row, width) = (self.source(step, "0u").unwrap_or_default().1, self.form.width);
            let halves = format!("({row} - skew) % {width}u * {}u", 8 / width);
            emit!(self, "if ({halves} != 0u) {{\nvar next = array<u32, 4>();");
            self.fetch_aligned(step, read, 1, "next");
            emit!(self, "raw{step}[c] = realigned(raw{step}[c], next, {halves});\n}}");
        }
    }
}
