//! Prints the steps, and one pass over a thread's chunks.

use super::Form;
use super::form::Route;
use super::passes::Pass;
use super::words::Line;
use crate::DType;
use crate::backend::fusion::{Level, Reduction, Step};
use crate::ir::{Dialect, Type};

pub(super) struct Printer<'a> {
    pub(super) form: &'a Form<'a>,
    pub(super) dialect: &'a dyn Dialect,
    pub(super) levels: Vec<Level>,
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
            Step::Reduce(Reduction::Max, _) => "op_max_f32",
            _ => "op_add_f32",
        }
    }

    /// A gather's index in this launch's part of its table. It wraps if it comes before that.
    pub(super) fn table_index(&self, read: usize, index: usize) -> String {
        let [last, start] = [Line::DepthLast, Line::DepthStart].map(|l| self.form.word(l, read));
        format!("min(u32(max(v{index}, 0)), {last}) - {start}")
    }

    /// The offset of an access in this chunk, or in this row if it is the same all along it.
    /// `element` is what the last axis is at.
    fn offset(&self, number: usize, element: &str) -> String {
        let (job, mut offset) = (self.form.job, format!("at[{number}]"));
        let strides = job.access(number).strides.iter().rev().take(job.column_axes);
        for (axis, &stride) in strides.enumerate() {
            let index = if axis == 0 { element.into() } else { format!("index{axis}") };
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
        if self.form.is_ragged { "min(column + e, columns - 1u)" } else { "(column + e)" }
    }

    /// A statement about element `e`, which is left out where that is not in the row.
    fn inside(&self, statement: String) -> String {
        match self.form.is_ragged {
            true => format!("if (column + e < columns) {{\n{statement}\n}}"),
            false => statement,
        }
    }

    /// Moves the chunk at `offset` as a `whole` if it can, and otherwise `each` element.
    fn whole_or_each(&mut self, offset: &str, whole: &str, each: &str) {
        let width = self.form.width;
        if !self.form.is_ragged {
            return emit!(self, "{whole}");
        }
        emit!(self, "if (column < whole_end && ({offset}) % {width}u == 0u) {{\n{whole}");
        emit!(self, "}} else {{\n{}\n{each}\n}}\n}}", unrolled("e", width));
    }

    /// The access and the offset of a step that reads.
    fn source(&self, step: usize, element: &str) -> Option<(usize, String)> {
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
    fn early_read(&self, step: usize) -> Option<usize> {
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
            other => {
                let inputs: Vec<_> = other.inputs().map(|i| format!("v{}", i.index())).collect();
                format!("{}({})", program.function(other).unwrap_or_default(), inputs.join(", "))
            }
        }
    }

    /// The array that a step's memory arrives in. The two reads of a pair have the same.
    fn raw(&self, step: usize, read: usize) -> String {
        match self.form.routes[read] {
            Route::Paired { even, .. } => format!("pair{even}"),
            _ => format!("raw{step}"),
        }
    }

    fn open_chunk(&mut self) {
        let (form, width) = (self.form, self.form.width);
        emit!(
            self,
            "{}\nlet chunk = start + c * team;\nif (chunk < end) {{",
            unrolled("c", form.held)
        );
        let mut rest = format!("chunk * {width}u{}", if form.is_ragged { " - skew" } else { "" });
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

    fn fetch(&mut self, step: usize, read: usize) {
        let (raw, width) = (self.raw(step, read), self.form.width);
        let offset = |element| self.source(step, element).unwrap_or_default().1;
        let (chunk, element) = (offset("column"), offset(self.element()));
        match self.form.routes[read] {
            Route::Single => emit!(self, "{raw}[c][0] = read{read}({chunk});"),
            Route::Vector => {
                let in_word = width / self.form.raw_words(read);
                let (bits, word) = (32 / in_word, format!("{raw}[c][e / {in_word}u]"));
                let own = format!("(read{read}({element}) & {:#x}u)", u32::MAX >> (32 - bits));
                let each = format!("{word} |= {own} << ({bits}u * (e % {in_word}u));");
                self.whole_or_each(&chunk, &format!("{raw}[c] = fetch{read}({chunk});"), &each);
            }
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

    /// Computes, reduces and writes the chunks from `start` to `end`, a `team` apart. If the row
    /// `is_held`, values wait in the `kept` arrays for later passes.
    pub(super) fn pass(&mut self, index: usize, is_held: bool) {
        let (form, job, width) = (self.form, self.form.job, self.form.width);
        let Pass { needed, fresh, recalled, reductions, writes } = &form.passes[index];
        if reductions.is_empty() && writes.is_empty() {
            return;
        }
        let (steps, recalled) = if is_held { (fresh, &recalled[..]) } else { (needed, &[][..]) };
        let mut loads: Vec<(usize, usize)> = Vec::new();
        for &step in steps {
            let Some(read) = self.early_read(step) else { continue };
            let raw = self.raw(step, read);
            if loads.iter().all(|&(step, read)| self.raw(step, read) != raw) {
                let is_pair = matches!(form.routes[read], Route::Paired { .. });
                let (words, chunks) = (form.raw_words(read), form.held << u8::from(is_pair));
                emit!(self, "var {raw} = array<array<u32, {words}>, {chunks}>();");
                loads.push((step, read));
            }
        }
        self.open_chunk();
        loads.iter().for_each(|&(step, read)| self.fetch(step, read));
        // All loads are under way before the first is used, unless the registers hold the row.
        if form.held > 1 && (index == 0 || !is_held) {
            emit!(self, "}}\n}}");
            self.open_chunk();
        }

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
            if is_held && form.passes.iter().any(|pass| pass.recalled.contains(&step)) {
                emit!(self, "kept{step}[c][e] = v{step};");
            }
        }
        for &step in reductions {
            for input in self.step(step).inputs() {
                let join = format!("v{step} = {}(v{step}, v{});", self.joiner(step), input.index());
                emit!(self, "{}", self.inside(join));
            }
        }
        writes.iter().for_each(|&w| emit!(self, "out{w}[e] = v{};", results[w].index()));
        emit!(self, "}}");
        writes.iter().for_each(|&write| self.store(write, &array(write)));
        emit!(self, "}}\n}}");
    }

    fn store(&mut self, write: usize, array: &str) {
        let (reads, width) = (self.form.job.reads.len(), self.form.width);
        let number = reads + write;
        let [chunk, element] = ["column", "(column + e)"].map(|column| self.offset(number, column));
        let each = self.inside(format!("write{number}({element}, out{write}[e]);"));
        match self.form.routes[number] {
            Route::Vector => {
                self.whole_or_each(&chunk, &format!("store{number}({chunk}, out{write});"), &each);
            }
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
