//! Prints the steps, and one pass over a thread's chunks.

use super::Form;
use super::passes::Pass;
use super::ports::Route;
use super::ragged::IS_INSIDE;
use super::words::Line;
use crate::DType;
use crate::backend::fusion::{Level, Reduction, Step};
use crate::ir::{BinaryOp, Dialect, Type, UnaryOp};

pub(super) struct Printer<'a> {
    pub(super) form: &'a Form<'a>,
    pub(super) dialect: &'a dyn Dialect,
    pub(super) levels: Vec<Level>,
    /// The chunks that the pass being printed takes at once.
    pub(super) held: usize,
    pub(super) text: String,
}

/// Adds lines to a printer, as `format!` makes them.
macro_rules! emit {
    ($printer:expr, $($format:tt)*) => {{
        let lines = format!($($format)*);
        $printer.text.extend([&lines, "\n"]);
    }};
}
pub(super) use emit;

pub(super) fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::F32 => "f32",
        Type::I32 => "i32",
        Type::Bool => "bool",
    }
}

pub(super) fn unrolled(counter: &str, turns: usize) -> String {
    format!("for (var {counter} = 0u; {counter} < {turns}; {counter}++) {{ // unroll")
}

impl Printer<'_> {
    pub(super) fn step(&self, step: usize) -> Step {
        self.form.job.program.steps()[step]
    }

    /// The function that joins two results of a reduction.
    pub(super) fn joiner(&self, step: usize) -> &'static str {
        match self.step(step) {
            Step::Reduce(Reduction::Max, _) => "larger",
            _ => "op_add_f32",
        }
    }

    /// A gather's index in this launch's part of its table. It wraps if it comes before that.
    pub(super) fn table_index(&self, read: usize, index: usize) -> String {
        let [last, start] = [Line::DepthLast, Line::DepthStart].map(|l| self.form.word(l, read));
        format!("min(u32(max(v{index}, 0)), {last}) - {start}")
    }

    /// The offset of an access in this chunk, or in this row if it is the same all along it.
    /// `element` is what the last axis is at, or in a folded row the one axis that it follows.
    pub(super) fn offset(&self, number: usize, element: &str) -> String {
        let (form, mut offset) = (self.form, format!("at[{number}]"));
        let only = form.is_folded().then(|| usize::from(form.routes[number] == Route::Single));
        let strides = form.job.access(number).strides.iter().rev().take(form.job.column_axes);
        for (axis, &stride) in
            strides.enumerate().filter(|&(axis, _)| only.is_none_or(|own| own == axis))
        {
            let index =
                if axis == only.unwrap_or(0) { element.into() } else { format!("index{axis}") };
            offset += &match stride {
                0 => continue,
                1 => format!(" + {index}"),
                _ => format!(" + {index} * {}", self.form.word(Line::Axis(axis), number)),
            };
        }
        offset
    }

    /// The column of a chunk's element `e`. One before a ragged row's start wraps past its end.
    fn element(&self) -> &'static str {
        match self.form.gang_axis {
            Some(_) => "column",
            None if self.form.is_ragged => "min(column + e, columns - 1u)",
            None => "(column + e)",
        }
    }

    pub(super) fn identity(&self, step: usize) -> &'static str {
        match self.step(step) {
            Step::Reduce(Reduction::Max, _) => "from_f32(lowest, 0u)",
            _ => "from_f32(0u, 0u)",
        }
    }

    /// The access and the offset of a step that reads.
    pub(super) fn source(&self, step: usize, element: &str) -> Option<(usize, String)> {
        match self.step(step) {
            Step::Read(read, _) => Some((read, self.offset(read, element))),
            Step::Gather(read, index) => {
                let (offset, index) =
                    (self.offset(read, element), self.table_index(read, index.index()));
                let [size, stride] =
                    [Line::DepthSize, Line::DepthStride].map(|line| self.form.word(line, read));
                Some((read, format!("{offset} + min({index}, {size} - 1u) * {stride}")))
            }
            _ => None,
        }
    }

    /// The read of a step whose memory can be asked for before anything is computed.
    pub(super) fn early_read(&self, step: usize) -> Option<usize> {
        let is_late = self.step(step).inputs().any(|i| self.levels[i.index()] == Level::Point);
        let (read, _) = self.source(step, "").filter(|_| !is_late)?;
        self.form.job.dtype(read).map(|_| read)
    }

    fn decoded(&self, read: usize, word: &str, place: &str) -> String {
        match self.form.job.dtype(read) {
            Some(DType::I64) | None => format!("from_i32({word}, 0u)"),
            Some(dtype) => format!("from_{dtype}({word}, {place})"),
        }
    }

    /// The value of any step but a reduction, read from memory on the spot if need be.
    pub(super) fn value(&self, step: usize) -> String {
        let (form, program) = (self.form, &self.form.job.program);
        if let Some((read, offset)) = self.source(step, self.element()) {
            let is_position = form.job.dtype(read).is_none();
            let word = if is_position { offset } else { format!("read{read}({offset})") };
            return self.decoded(read, &word, "0u");
        }
        match self.step(step) {
            Step::Constant(value) => self.dialect.constant(value),
            Step::Parameter(_, ty) => {
                self.dialect.parameter(form.parameters().filter(|p| p.0 < step).count(), ty)
            }
            Step::Product => "product[e]".into(),
            Step::Unary(UnaryOp::Exp, a) if self.is_below_peak(a.index()) => {
                format!("decay(v{})", a.index())
            }
            other => {
                let inputs: Vec<_> = other.inputs().map(|i| format!("v{}", i.index())).collect();
                format!("{}({})", program.function(other).unwrap_or_default(), inputs.join(", "))
            }
        }
    }

    /// Whether a step takes a row's maximum from one of its terms, and so is never positive.
    fn is_below_peak(&self, step: usize) -> bool {
        matches!(self.step(step), Step::Binary(BinaryOp::Sub, term, peak)
            if self.step(peak.index()) == Step::Reduce(Reduction::Max, term))
    }

    /// The array that a step's memory arrives in. The two reads of a pair have the same.
    fn raw(&self, step: usize, read: usize) -> String {
        match self.form.routes[read] {
            Route::Paired { even, .. } => format!("pair{even}"),
            _ => format!("raw{step}"),
        }
    }

    pub(super) fn open_chunk(&mut self) {
        let (form, width) = (self.form, self.form.width);
        emit!(
            self,
            "{}\nvar chunk = start + c * team;\nif (chunk < end) {{",
            unrolled("c", self.held)
        );
        if form.is_ragged {
            return self.locate_ragged_chunk();
        }
        let mate = if form.gang_axis.is_some() { " + mate" } else { "" };
        let mut rest = format!("chunk * {width}u{mate}");
        for axis in 0..form.job.column_axes {
            let index = if axis == 0 { "column".into() } else { format!("index{axis}") };
            if axis + 1 == form.job.column_axes {
                emit!(self, "let {index} = {rest};");
            } else {
                emit!(self, "let above{axis} = {rest} / {};", form.size(axis));
                emit!(self, "let {index} = {rest} - above{axis} * {};", form.size(axis));
                rest = format!("above{axis}");
            }
        }
    }

    pub(super) fn fetch(&mut self, step: usize, read: usize) {
        let (raw, width) = (self.raw(step, read), self.form.width);
        let offset = |element| self.source(step, element).unwrap_or_default().1;
        let (chunk, element) = (offset("column"), offset(self.element()));
        match self.form.routes[read] {
            Route::Single if self.form.is_folded() => {
                for (word, index) in ["outer", "next_outer"].into_iter().enumerate() {
                    emit!(self, "{raw}[c][{word}] = read{read}({});", self.offset(read, index));
                }
            }
            Route::Single => emit!(self, "{raw}[c][0] = read{read}({chunk});"),
            Route::Vector if self.form.is_ragged => {
                self.fetch_aligned(step, read, 0, &format!("{raw}[c]"));
            }
            Route::Vector if self.form.gang_axis.is_some() => {
                emit!(self, "{raw}[c] = fetch{read}({chunk} - mate);");
            }
            Route::Vector => emit!(self, "{raw}[c] = fetch{read}({chunk});"),
            Route::Scattered => {
                emit!(self, "{}\n{raw}[c][e] = read{read}({element});\n}}", unrolled("e", width));
            }
            Route::Paired { even, .. } => {
                let offset = format!("at[{even}] + 2u * column");
                emit!(self, "{raw}[2u * c] = fetch{even}({offset});");
                emit!(self, "{raw}[2u * c + 1u] = fetch{even}({offset} + {width}u);");
            }
        }
    }

    fn fetched(&self, step: usize, read: usize) -> String {
        let (raw, width) = (self.raw(step, read), self.form.width);
        let (chunk, element) = match self.form.routes[read] {
            Route::Single if self.form.is_folded() => {
                let [before, after] =
                    [0, 1].map(|n| self.decoded(read, &format!("{raw}[c][{n}]"), "0u"));
                let ty = type_name(self.form.job.program.types()[step]);
                return format!("op_select_{ty}(e < cut, {before}, {after})");
            }
            Route::Single => return self.decoded(read, &format!("{raw}[c][0]"), "0u"),
            Route::Scattered => return self.decoded(read, &format!("{raw}[c][e]"), "0u"),
            Route::Vector => ("c".into(), "e".into()),
            Route::Paired { even, .. } => (
                format!("2u * c + 2u * e / {width}u"),
                format!("(2u * e + {}u) % {width}u", u8::from(read != even)),
            ),
        };
        let in_word = width / self.form.raw_words(read);
        let word = format!("{raw}[{chunk}][{element} / {in_word}u]");
        self.decoded(read, &word, &format!("{element} % {in_word}u"))
    }

    /// Declares the arrays that these steps' memory arrives in, and gives each one's step and read.
    pub(super) fn declare_loads(&mut self, steps: &[usize]) -> Vec<(usize, usize)> {
        let (form, mut loads) = (self.form, Vec::new());
        for &step in steps {
            let Some(read) = self.early_read(step) else { continue };
            let raw = self.raw(step, read);
            if loads.iter().all(|&(step, read)| self.raw(step, read) != raw) {
                let is_pair = matches!(form.routes[read], Route::Paired { .. });
                let (words, chunks) = (form.raw_words(read), self.held << u8::from(is_pair));
                emit!(self, "var {raw} = array<array<u32, {words}>, {chunks}>();");
                loads.push((step, read));
            }
        }
        loads
    }

    /// Computes, reduces and writes the chunks from `start` to `end`, a `team` apart. If the row
    /// `is_held`, it waits in the `raw` or the `kept` arrays for later passes.
    pub(super) fn pass(&mut self, index: usize, is_held: bool) {
        let form = self.form;
        let Pass { needed, fresh, reductions, writes, .. } = &form.passes[index];
        if reductions.is_empty() && writes.is_empty() {
            return;
        }
        let loads = self.declare_loads(if is_held { fresh } else { needed });
        self.open_chunk();
        loads.iter().for_each(|&(step, read)| self.fetch(step, read));
        // All loads are under way before the first is used, unless the registers hold the row.
        if self.held > 1 && (index == 0 || !is_held) {
            emit!(self, "}}\n}}");
            self.open_chunk();
        }
        loads.iter().for_each(|&(step, read)| self.realign(step, read));
        self.compute_chunk(index, is_held && !form.keeps_raw);
        emit!(self, "}}\n}}");
    }

    /// What a pass does with a chunk that has been fetched. It `keeps` values for later passes.
    pub(super) fn compute_chunk(&mut self, index: usize, keeps: bool) {
        let (form, job, width) = (self.form, self.form.job, self.form.width);
        let Pass { needed, fresh, recalled, reductions, writes, .. } = &form.passes[index];
        let (steps, recalled) = if keeps { (fresh, &recalled[..]) } else { (needed, &[][..]) };
        reductions.iter().for_each(|step| emit!(self, "var terms{step} = array<f32, {width}>();"));
        let results = job.program.results();
        let array = |write: usize| {
            let ty = type_name(job.program.types()[results[write].index()]);
            format!("array<{ty}, {width}>")
        };
        writes.iter().for_each(|&write| emit!(self, "var out{write} = {}();", array(write)));
        emit!(self, "{}", unrolled("e", width));
        recalled.iter().for_each(|step| emit!(self, "let v{step} = kept{step}[c][e];"));
        for &step in steps {
            let fetched = self.early_read(step).map(|read| self.fetched(step, read));
            emit!(self, "let v{step} = {};", fetched.unwrap_or_else(|| self.value(step)));
            if keeps && form.passes.iter().any(|pass| pass.recalled.contains(&step)) {
                emit!(self, "kept{step}[c][e] = v{step};");
            }
        }
        for &step in reductions {
            for input in self.step(step).inputs() {
                let term = self.masked(&format!("v{}", input.index()), self.identity(step));
                emit!(self, "terms{step}[e] = {term};");
            }
        }
        writes.iter().for_each(|&w| emit!(self, "out{w}[e] = v{};", results[w].index()));
        emit!(self, "}}");
        writes.iter().for_each(|&write| self.store(write, &array(write)));
        for &step in reductions {
            if form.gang_axis.is_some() {
                self.add_to_gang_sums(step);
                continue;
            }
            let part = match self.step(step) {
                Step::Reduce(Reduction::Max, _) => format!("largest(terms{step})"),
                _ => Vec::from_iter((0..width).map(|e| format!("terms{step}[{e}]"))).join(" + "),
            };
            emit!(self, "let before{step} = v{step};\nlet part{step} = {part};");
            emit!(self, "v{step} = {}(before{step}, part{step});", self.joiner(step));
        }
        if let Some(summary) = form.summary().filter(|_| index == 0) {
            self.summarise_chunk(summary);
        }
    }

    fn store(&mut self, write: usize, array: &str) {
        let (reads, width) = (self.form.job.reads.len(), self.form.width);
        let number = reads + write;
        let [chunk, element] = ["column", "(column + e)"].map(|column| self.offset(number, column));
        let mut each = format!("write{number}({element}, out{write}[e]);");
        if self.form.is_ragged {
            each = format!("if ({IS_INSIDE}) {{\n{each}\n}}");
        }
        let whole = format!("store{number}({chunk}, out{write});");
        match self.form.routes[number] {
            _ if self.form.is_staged => self.stage(write),
            Route::Vector if self.form.is_ragged => {
                let (all, row) = (self.all_inside(), self.offset(number, "0u"));
                let is_whole = match self.form.mends_aligned {
                    true => "!is_edge".into(),
                    false => format!("inside == {all} && ({row}) % {width}u == skew"),
                };
                emit!(self, "if ({is_whole}) {{\n{whole}");
                emit!(self, "}} else {{\nmend{number}({chunk}, out{write}, inside);\n}}");
            }
            Route::Vector => emit!(self, "{whole}"),
            Route::Paired { odd, .. } if odd == number => {}
            Route::Paired { odd, .. } => {
                let (other, half) = (odd - reads, width / 2);
                emit!(self, "{}\nvar both = {array}();", unrolled("side", 2));
                emit!(self, "{}", unrolled("e", half));
                emit!(self, "both[2u * e] = out{write}[{half}u * side + e];");
                emit!(self, "both[2u * e + 1u] = out{other}[{half}u * side + e];\n}}");
                emit!(
                    self,
                    "store{number}(at[{number}] + 2u * column + {width}u * side, both);\n}}"
                );
            }
            Route::Single | Route::Scattered => emit!(self, "{}\n{each}\n}}", unrolled("e", width)),
        }
    }
}
