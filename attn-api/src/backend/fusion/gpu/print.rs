//! Prints the start of a kernel, which finds its row, and the parts of a product's.

use super::Form;
use super::points::{Printer, emit};
use super::words::{HEADER, Line};
use crate::backend::fusion::{Level, Step};
use crate::ir::Dialect;

const SEAT: &str = "\
var place = block;
if (block < mirror) {
place = mirror - 1u - block;
}
var row_block = place;
if (segments > 1u) {
row_block = place / segments;
}
let segment = place - row_block * segments;
let lane = (thread >> lane_shift) & (team - 1u);
let row = row_block * block_rows + desk;
var is_mine = row < rows;
var rest = min(row, rows - 1u);";

impl Form<'_> {
    /// The body of an elementwise or row kernel. The dialect prints constants and parameters.
    pub fn body(&self, dialect: &dyn Dialect) -> String {
        self.print(dialect, |printer| {
            printer.header();
            match self.gang_axis {
                Some(_) => printer.join_gang(),
                None => emit!(printer, "let desk = (thread >> row_shift) & (block_rows - 1u);"),
            }
            emit!(printer, "{SEAT}");
            printer.locate(self.job.column_axes);
            if self.is_ragged {
                printer.skew();
            } else if self.gang_axis.is_some() {
                printer.count_gang_chunks();
            }
            printer.row_steps(0);
            let chunks =
                if self.is_ragged || self.gang_axis.is_some() { "own_chunks" } else { "chunks" };
            emit!(printer, "let end = min({chunks}, (segment + 1u) * span) * u32(is_mine);");
            if self.holds && self.streams {
                let is_whole = format!("last_pass - first_pass == {}u", self.passes.len() - 1);
                emit!(printer, "if ({is_whole} && span <= team * {}u) {{", self.held);
                printer.held_row();
                emit!(printer, "}} else {{");
                printer.streamed_row();
                emit!(printer, "}}");
            } else if self.holds {
                printer.held_row();
            } else {
                printer.streamed_row();
            }
            self.staged_port().into_iter().for_each(|port| printer.write_staged(port));
        })
    }

    /// The start of a product's kernel, given the number of its batch in `rest`. It defines:
    ///
    /// - `at`, an array with a word for each access, for the [`epilogue`](Self::epilogue);
    /// - `height`, `breadth` and `depth`, the sizes of this launch's matrices;
    /// - `left_at`, `left_stride` and `left_depth_stride`, and the same for `right`;
    /// - `resumes` and `finishes`. Unless the first is 0, the sums start from what the launch before
    ///   left in `partials`, and if the second is 0, they go there and not to the epilogue.
    pub fn product_start(&self, dialect: &dyn Dialect) -> String {
        self.print(dialect, |printer| {
            printer.header();
            printer.locate(2);
            let left = self.routes.len() - 2;
            emit!(printer, "let height = {};\nlet breadth = {};", self.size(1), self.size(0));
            emit!(printer, "let depth = {};", self.word(Line::DepthSize, left));
            for (name, number, axis) in [("left", left, 1), ("right", left + 1, 0)] {
                emit!(printer, "let {name}_at = at[{number}];");
                emit!(printer, "let {name}_stride = {};", self.word(Line::Axis(axis), number));
                emit!(
                    printer,
                    "let {name}_depth_stride = {};",
                    self.word(Line::DepthStride, number)
                );
            }
        })
    }

    /// Fetches what the [`epilogue`](Self::epilogue) will read for one chunk, into `fetched`.
    pub fn epilogue_fetches(&self, dialect: &dyn Dialect) -> String {
        self.print(dialect, |printer| {
            let loads = printer.open_epilogue();
            loads.iter().for_each(|&(step, read)| printer.fetch(step, read));
            for (nth, word) in self.fetched(&loads).enumerate() {
                emit!(printer, "fetched[{nth}] = {word};");
            }
            emit!(printer, "}}\n}}");
        })
    }

    /// Finishes the chunk numbered `start` in one `row` of a product, whose sums are in `product`.
    /// It changes `at`, as the fetches do.
    pub fn epilogue(&self, dialect: &dyn Dialect) -> String {
        self.print(dialect, |printer| {
            let loads = printer.open_epilogue();
            for (nth, word) in self.fetched(&loads).enumerate() {
                emit!(printer, "{word} = fetched[{nth}];");
            }
            printer.compute_chunk(0, false);
            emit!(printer, "}}\n}}");
        })
    }

    fn fetched(&self, loads: &[(usize, usize)]) -> impl Iterator<Item = String> {
        loads.iter().flat_map(|&(step, read)| {
            (0..self.raw_words(read)).map(move |word| format!("raw{step}[0][{word}]"))
        })
    }

    /// A length that is enough for the array `fetched`.
    pub fn fetched_words(&self) -> usize {
        let words = self.passes[0].needed.iter().map(|&step| self.step_words(step));
        words.sum::<usize>().max(1)
    }

    /// The length of the array `at`.
    pub fn accesses(&self) -> usize {
        self.routes.len()
    }

    fn print(&self, dialect: &dyn Dialect, print: impl FnOnce(&mut Printer<'_>)) -> String {
        let levels = self.job.levels();
        let mut printer =
            Printer { form: self, dialect, levels, held: self.held, text: String::new() };
        print(&mut printer);
        let (mut depth, mut indented) = (1, String::new());
        for line in printer.text.lines() {
            depth -= usize::from(line.starts_with('}'));
            indented.extend([&"    ".repeat(depth), line, "\n"]);
            depth += usize::from(line.trim_end_matches(" // unroll").ends_with('{'));
        }
        indented
    }
}

impl Printer<'_> {
    fn open_epilogue(&mut self) -> Vec<(usize, usize)> {
        let form = self.form;
        for number in 0..form.routes.len() - 2 {
            emit!(self, "at[{number}] += row * {};", form.word(Line::Axis(1), number));
        }
        emit!(self, "var is_mine = true;");
        self.row_steps(0);
        emit!(self, "let team = 1u;\nlet end = start + u32(is_mine);");
        let loads = self.declare_loads(&form.passes[0].needed);
        self.open_chunk();
        loads
    }

    fn header(&mut self) {
        for (name, place) in HEADER.iter().zip(self.form.parameters().count()..) {
            emit!(self, "let {name} = call_word({place}u);");
        }
    }

    /// Fills `at` from `rest`, which counts through all but the `inner` last axes.
    fn locate(&mut self, inner: usize) {
        let (form, accesses) = (self.form, self.form.routes.len());
        let origins: Vec<_> = (0..accesses).map(|number| form.word(Line::Origin, number)).collect();
        emit!(self, "var at = array<u32, {accesses}>();");
        origins.iter().enumerate().for_each(|(n, origin)| emit!(self, "at[{n}] = {origin};"));
        emit!(self, "for (var axis = {inner}u; axis + 1u < rank; axis++) {{");
        emit!(
            self,
            "let line = {}u + {}u * axis;",
            form.place(Line::Axis(0), 0),
            form.line_words()
        );
        emit!(self, "let size = call_word(line + {accesses}u);\nlet above = rest / size;");
        emit!(self, "let index = rest - above * size;\nrest = above;");
        (0..accesses).for_each(|n| emit!(self, "at[{n}] += index * call_word(line + {n}u);"));
        emit!(self, "}}");
        (0..accesses)
            .for_each(|n| emit!(self, "at[{n}] += rest * {};", form.word(Line::Outermost, n)));
    }

    /// The steps that hold for the whole row, and are known once `stage` passes have ended.
    pub(super) fn row_steps(&mut self, stage: usize) {
        let form = self.form;
        for (step, own) in form.job.program.stages().into_iter().enumerate() {
            let is_reduction = matches!(self.step(step), Step::Reduce(..));
            if own == stage && self.levels[step] < Level::Point && !is_reduction {
                emit!(self, "let v{step} = {};", self.value(step));
            }
        }
        for read in (0..form.job.reads.len()).filter(|_| stage == 0) {
            if let Some(index) = form.owning_index(read) {
                let (index, size) =
                    (self.table_index(read, index), form.word(Line::DepthSize, read));
                emit!(self, "is_mine = is_mine && {index} < {size};");
            }
        }
    }
}
