//! Prints a kernel around its passes: finding the row, and joining a team's results.

use super::Form;
use super::passes::is_written_once_a_row;
use super::points::{Printer, emit, type_name};
use super::words::{HEADER, Line};
use crate::backend::fusion::{Level, Reduction, Step};
use crate::ir::Dialect;

const SEAT: &str = "\
var row_block = block;
if (segments > 1u) {
row_block = block / segments;
}
let segment = block - row_block * segments;
let lane = (thread >> lane_shift) & (team - 1u);
let row = row_block * block_rows + ((thread >> row_shift) & (block_rows - 1u));
var is_mine = row < rows;
var rest = min(row, rows - 1u);";

/// Gives every thread of a team the same `VALUE`: by shuffles, and then eight cells at a time.
const JOIN: &str = "\
for (var hop = 1u << lane_shift; hop < min(team << lane_shift, wave); hop *= 2u) {
VALUE = JOINER(VALUE, shuffle(VALUE, hop));
}
for (var hop = max(1u << lane_shift, wave); hop < (team << lane_shift); hop *= 8u) {
barrier();
cells[thread] = VALUE;
barrier();
let reach = min(8u * hop, team << lane_shift);
let cell = thread & ~(reach - hop);
VALUE = cells[cell];
for (var other = hop; other < reach; other += hop) {
VALUE = JOINER(VALUE, cells[cell + other]);
}
}";

impl Form<'_> {
    /// The body of an elementwise or row kernel. The dialect prints constants and parameters.
    pub fn body(&self, dialect: &dyn Dialect) -> String {
        self.print(dialect, |printer| {
            printer.header();
            emit!(printer, "{SEAT}");
            printer.locate(self.job.column_axes);
            printer.skew();
            printer.row_steps(0);
            emit!(printer, "let end = min(chunks, (segment + 1u) * span) * u32(is_mine);");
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

    /// Finishes the chunk numbered `start` in one `row` of a product, whose sums are in `product`.
    /// It changes `at`.
    pub fn epilogue(&self, dialect: &dyn Dialect) -> String {
        self.print(dialect, |printer| {
            for number in 0..self.routes.len() - 2 {
                emit!(printer, "at[{number}] += row * {};", self.word(Line::Axis(1), number));
            }
            emit!(printer, "var is_mine = true;");
            printer.row_steps(0);
            emit!(printer, "let team = 1u;\nlet end = start + u32(is_mine);");
            printer.pass(0, true);
        })
    }

    /// The length of the array `at`.
    pub fn accesses(&self) -> usize {
        self.routes.len()
    }

    fn print(&self, dialect: &dyn Dialect, print: impl FnOnce(&mut Printer<'_>)) -> String {
        let levels = self.job.levels();
        let mut printer = Printer { form: self, dialect, levels, text: String::new() };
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

    /// How far a ragged row starts into its first chunk. Writes gain most from being aligned.
    fn skew(&mut self) {
        let (form, width) = (self.form, self.form.width);
        let leader = form
            .ports()
            .filter(|port| port.words.is_some())
            .max_by_key(|port| (port.is_written, port.words, std::cmp::Reverse(port.number)));
        if let Some(leader) = leader.filter(|_| form.is_ragged) {
            emit!(self, "let skew = at[{}] % {width}u;", leader.number);
            emit!(self, "let columns = {};", form.size(0));
            emit!(self, "let whole_end = columns - min(columns, {}u);", width - 1);
        }
    }

    /// The steps that hold for the whole row, and are known once `stage` passes have ended.
    fn row_steps(&mut self, stage: usize) {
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

    fn identity(&self, step: usize) -> &'static str {
        match self.step(step) {
            Step::Reduce(Reduction::Max, _) => "from_f32(lowest, 0u)",
            _ => "from_f32(0u, 0u)",
        }
    }

    fn start_reductions(&mut self, reductions: &[usize]) {
        reductions.iter().for_each(|&step| emit!(self, "var v{step} = {};", self.identity(step)));
    }

    fn join_reductions(&mut self, reductions: &[usize]) {
        for &step in reductions {
            let join = JOIN.replace("VALUE", &format!("v{step}"));
            emit!(self, "{}", join.replace("JOINER", self.joiner(step)));
        }
    }

    /// A reduction's result from the part of the row numbered `slot`.
    fn partial(&self, step: usize) -> String {
        let all = || self.form.passes.iter().flat_map(|pass| &pass.reductions);
        let nth = all().take_while(|&&other| other != step).count();
        format!("partials[(row * {}u + {nth}u) * slots + slot]", all().count())
    }

    /// Joins this thread's share of a row's partial results, each of which `read` gives.
    fn join_partials(&mut self, reductions: &[usize], read: fn(&str) -> String) {
        emit!(self, "for (var slot = lane; slot < slots; slot += team) {{");
        for &step in reductions {
            emit!(self, "v{step} = {}(v{step}, {});", self.joiner(step), read(&self.partial(step)));
        }
        emit!(self, "}}");
    }

    /// Joins the results of the blocks that hold one row.
    fn exchange(&mut self, reductions: &[usize]) {
        emit!(self, "if (slots > 1u) {{\nif (lane == 0u) {{\nlet slot = segment;");
        reductions.iter().for_each(|&step| emit!(self, "offer({}, v{step});", self.partial(step)));
        emit!(self, "}}");
        reductions.iter().for_each(|&step| emit!(self, "v{step} = {};", self.identity(step)));
        self.join_partials(reductions, |partial| format!("awaited({partial})"));
        self.join_reductions(reductions);
        emit!(self, "}}");
    }

    fn held_row(&mut self) {
        let form = self.form;
        for (step, &ty) in form.job.program.types().iter().enumerate() {
            if form.passes.iter().any(|pass| pass.recalled.contains(&step)) {
                let chunk = format!("array<{}, {}>", type_name(ty), form.width);
                emit!(self, "var kept{step} = array<{chunk}, {}>();", form.held);
            }
        }
        emit!(self, "let start = segment * span + lane;");
        for (index, pass) in form.passes.iter().enumerate() {
            self.start_reductions(&pass.reductions);
            self.pass(index, true);
            self.join_reductions(&pass.reductions);
            if form.waits && !pass.reductions.is_empty() {
                self.exchange(&pass.reductions);
            }
            self.row_steps(index + 1);
        }
        self.row_writes();
    }

    fn streamed_row(&mut self) {
        let form = self.form;
        for (index, pass) in form.passes.iter().enumerate() {
            self.start_reductions(&pass.reductions);
            emit!(self, "if (first_pass <= {index}u) {{");
            let turn = format!("start += team * {}u", form.held);
            emit!(self, "for (var start = segment * span + lane; start < end; {turn}) {{");
            self.pass(index, false);
            emit!(self, "}}");
            if pass.reductions.is_empty() {
                emit!(self, "}}");
                break;
            }
            emit!(self, "}} else if (is_mine) {{");
            self.join_partials(&pass.reductions, str::to_owned);
            emit!(self, "}}");
            self.join_reductions(&pass.reductions);
            emit!(self, "if (last_pass == {index}u) {{\nif (is_mine && lane == 0u) {{");
            emit!(self, "let slot = first_slot + segment;");
            pass.reductions
                .iter()
                .for_each(|&step| emit!(self, "{} = v{step};", self.partial(step)));
            emit!(self, "}}\nreturn;\n}}");
            self.row_steps(index + 1);
        }
        self.row_writes();
    }

    fn row_writes(&mut self) {
        let job = self.form.job;
        for (write, result) in job.program.results().iter().enumerate() {
            if is_written_once_a_row(job, write) {
                let number = job.reads.len() + write;
                emit!(self, "if (is_mine && lane + segment + first_slot == 0u) {{");
                emit!(self, "write{number}(at[{number}], v{});\n}}", result.index());
            }
        }
    }
}
