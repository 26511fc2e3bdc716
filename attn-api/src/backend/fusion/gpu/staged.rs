//! Rows that are too short for chunks. A few threads take each, point by point, and the block's
//! results are `staged` so that neighbouring threads write neighbouring words.

use super::form::UNROLLED_STEPS;
use super::points::{Printer, emit};
use super::words::Line;
use super::{Blocks, Form, Port, passes};

/// The longest row that is staged, and the points of it that a thread takes.
const STAGED_COLUMNS: usize = 64;
const STAGED_POINTS: usize = 8;

impl Form<'_> {
    /// This kernel of width 1 with its results staged, if the job suits that.
    pub(super) fn staged(&self, fixed_columns: Option<usize>, blocks: Blocks<'_>) -> Option<Self> {
        let (job, most) = (self.job, STAGED_COLUMNS);
        let held = STAGED_POINTS
            .min(blocks.most_held)
            .min(UNROLLED_STEPS / job.program.steps().len())
            .max(1);
        let columns = fixed_columns.unwrap_or(most);
        let mut form = Self { is_staged: true, ..self.short(held, most) };
        form.threads = blocks.threads[..1].into();
        let team = form.holding(columns.min(most));
        form.held = columns.div_ceil(team).min(held);
        let suits =
            columns <= most && team <= form.threads[0] && job.column_axes == 1 && !job.is_strided();
        form.sole_write().filter(|_| suits).map(|_| form)
    }

    /// The port of the one write that varies along the rows, if it is of floats.
    pub(super) fn sole_write(&self) -> Option<Port> {
        let (job, reads) = (self.job, self.job.reads.len());
        let varies = |port: &Port| {
            port.is_written && !passes::is_written_once_a_row(job, port.number - reads)
        };
        let mut writes = self.ports().filter(varies);
        writes.next().filter(|port| port.dtype.is_float() && writes.next().is_none())
    }

    /// The port whose results go through `staged`.
    pub(super) fn staged_port(&self) -> Option<Port> {
        self.sole_write().filter(|_| self.is_staged)
    }

    /// The length of `staged`, if it uses that and `barrier`.
    pub fn staged_floats(&self) -> Option<usize> {
        let swapped = self.gang_axis.map(|_| self.width * self.gang_pitch());
        swapped.or(self.is_staged.then(|| self.threads[0] * self.held))
    }

    /// Whether the staged results leave no gaps.
    pub(super) fn is_dense(&self, port: Port) -> bool {
        let axes = self.job.access(port.number).axes(&self.job.shape);
        let mut axes = axes.into_iter().rev().filter(|&(size, _)| size > 1);
        axes.try_fold(1, |span, (size, stride)| (stride == span).then(|| span * size)).is_some()
    }
}

impl Printer<'_> {
    pub(super) fn stage(&mut self, write: usize) {
        emit!(self, "staged[desk * chunks + column] = out{write}[0];");
    }

    pub(super) fn write_staged(&mut self, port: Port) {
        let (number, origin) = (port.number, self.form.word(Line::Origin, port.number));
        emit!(self, "barrier();\nlet done = min(rows, block * block_rows);");
        emit!(self, "let first = {origin} + done * chunks;");
        emit!(self, "let results = min(rows - done, block_rows) * chunks;");
        let threads = self.form.threads[0];
        if port.dtype.size() == 4 {
            emit!(self, "for (var i = thread; i < results; i += {threads}u) {{");
            return emit!(self, "write{number}(first + i, staged[i]);\n}}");
        }
        let turn = format!("i += {}u", 2 * threads);
        emit!(self, "for (var i = first % 2u + 2u * thread; i + 1u < results; {turn}) {{");
        emit!(self, "couple{number}(first + i, staged[i], staged[i + 1u]);\n}}");
        emit!(self, "if (thread < 2u && results > 0u && (first + thread * results) % 2u == 1u) {{");
        emit!(self, "let i = thread * (results - 1u);");
        emit!(self, "write{number}(first + i, staged[i]);\n}}");
    }
}
