//! Prints the passes over a row, and how threads and blocks join their results between them.

use super::passes::is_written_once_a_row;
use super::points::{Printer, emit, type_name};
use super::summary::Summary;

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

/// Wraps the expression of a partial result in what reads it.
type Reader = fn(String) -> String;

const AWAITED: Reader = |partial| format!("awaited({partial})");
const STORED: Reader = |partial| partial;

impl Printer<'_> {
    pub(super) fn join(&mut self, value: &str, joiner: &str) {
        emit!(self, "{}", JOIN.replace("VALUE", value).replace("JOINER", joiner));
    }

    fn start_reductions(&mut self, pass: usize) {
        for &step in &self.form.passes[pass].reductions {
            emit!(self, "var v{step} = {};", self.identity(step));
        }
        if pass == 0 && self.form.summary().is_some() {
            emit!(self, "var moment = 0.0f;\nvar count = 0.0f;");
        }
    }

    fn join_reductions(&mut self, pass: usize) {
        if let Some(summary) = self.form.summary().filter(|_| pass == 0) {
            emit!(self, "let own_first = v{};", summary.first);
        }
        for &step in &self.form.passes[pass].reductions {
            self.join(&format!("v{step}"), self.joiner(step));
        }
    }

    /// A reduction's result from the part of the row numbered `slot`, or with none its count.
    fn partial(&self, step: Option<usize>) -> String {
        let all = self.form.passes.iter().flat_map(|pass| &pass.reductions);
        let nth = all.take_while(|&&other| Some(other) != step).count();
        format!("partials[(row * {}u + {nth}u) * slots + slot]", self.form.partials())
    }

    /// Where the team's results of a pass go, and their names.
    fn team_results(&mut self, pass: usize) -> Vec<(String, String)> {
        let reductions = self.form.passes[pass].reductions.iter();
        let mut results: Vec<_> =
            reductions.map(|&step| (self.partial(Some(step)), format!("v{step}"))).collect();
        if let Some(summary) = self.form.summary().filter(|_| pass == 0) {
            self.summarise_team(summary);
            results.push((self.partial(Some(summary.second)), "moment".into()));
            results.extend(summary.is_of_squares.then(|| (self.partial(None), "count".into())));
        }
        results
    }

    /// Joins this thread's share of a row's partial results.
    fn join_partials(&mut self, pass: usize, read: Reader) {
        emit!(self, "for (var slot = lane; slot < slots; slot += team) {{");
        for &step in &self.form.passes[pass].reductions {
            let partial = read(self.partial(Some(step)));
            emit!(self, "v{step} = {}(v{step}, {partial});", self.joiner(step));
        }
        emit!(self, "}}");
    }

    /// The second reduction from this thread's summary, or from those of the row's parts.
    fn unfold(&mut self, summary: Summary, has_parts: &str, read: Reader) {
        let Summary { first, second, .. } = summary;
        emit!(self, "if (!({has_parts})) {{");
        emit!(self, "v{second} = {};", summary.share(["own_first", "moment", "count"]));
        emit!(self, "}} else if (is_mine) {{");
        emit!(self, "for (var slot = lane; slot < slots; slot += team) {{");
        let parts = [("first", Some(first)), ("moment", Some(second)), ("count", None)];
        for (name, step) in parts.into_iter().take(2 + usize::from(summary.is_of_squares)) {
            emit!(self, "let part_{name} = {};", read(self.partial(step)));
        }
        emit!(self, "v{second} += {};", summary.share(["part_first", "part_moment", "part_count"]));
        emit!(self, "}}\n}}");
        self.join_reductions(1);
    }

    /// Joins the results of the blocks that hold one row.
    fn exchange(&mut self, pass: usize) {
        emit!(self, "if (slots > 1u) {{");
        let results = self.team_results(pass);
        emit!(self, "if (lane == 0u) {{\nlet slot = segment;");
        results.iter().for_each(|(partial, value)| emit!(self, "offer({partial}, {value});"));
        emit!(self, "}}");
        let reductions = &self.form.passes[pass].reductions;
        reductions.iter().for_each(|&step| emit!(self, "v{step} = {};", self.identity(step)));
        self.join_partials(pass, AWAITED);
        reductions.iter().for_each(|&step| self.join(&format!("v{step}"), self.joiner(step)));
        emit!(self, "}}");
    }

    pub(super) fn held_row(&mut self) {
        let form = self.form;
        for (step, &ty) in form.job.program.types().iter().enumerate() {
            if !form.keeps_raw && form.passes.iter().any(|pass| pass.recalled.contains(&step)) {
                let chunk = format!("array<{}, {}>", type_name(ty), form.width);
                emit!(self, "var kept{step} = array<{chunk}, {}>();", form.held);
            }
        }
        emit!(self, "let start = segment * span + lane;");
        for (index, pass) in form.passes.iter().enumerate() {
            self.start_reductions(index);
            if let Some(summary) = pass.summary {
                match form.waits {
                    true => self.unfold(summary, "slots > 1u", AWAITED),
                    false => self.unfold(summary, "false", STORED),
                }
            } else {
                self.pass(index, true);
                self.join_reductions(index);
                if form.waits && !pass.reductions.is_empty() {
                    self.exchange(index);
                }
            }
            self.row_steps(index + 1);
        }
        self.row_writes();
    }

    pub(super) fn streamed_row(&mut self) {
        let form = self.form;
        for (index, pass) in form.passes.iter().enumerate() {
            self.start_reductions(index);
            if let Some(summary) = pass.summary {
                self.unfold(summary, "first_pass > 0u", STORED);
                self.row_steps(index + 1);
                continue;
            }
            let turn = if form.goes_back(index) { "(turns - 1u - turn)" } else { "turn" };
            emit!(self, "if (first_pass <= {index}u) {{");
            self.held = form.streamed(index);
            if form.gang_axis.is_some() {
                self.start_gang_sums(pass);
            }
            emit!(self, "let stride = team * {}u;", self.held);
            emit!(self, "let turns = (span + stride - 1u) / stride;");
            emit!(self, "for (var turn = 0u; turn < turns; turn++) {{");
            emit!(self, "let start = segment * span + {turn} * stride + lane;");
            self.pass(index, false);
            emit!(self, "}}");
            if form.gang_axis.is_some() {
                self.swap_gang_sums(pass);
            }
            if pass.reductions.is_empty() {
                emit!(self, "}}");
                break;
            }
            emit!(self, "}} else if (is_mine) {{");
            self.join_partials(index, STORED);
            emit!(self, "}}");
            self.join_reductions(index);
            emit!(self, "if (last_pass == {index}u) {{");
            let results = self.team_results(index);
            emit!(self, "if (is_mine && lane == 0u) {{\nlet slot = first_slot + segment;");
            results.iter().for_each(|(partial, value)| emit!(self, "{partial} = {value};"));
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
                let value = format!("v{}", result.index());
                let mut statement = format!("write{number}(at[{number}], {value});");
                if self.form.gang_axis.is_some() && self.form.mates_couple(number) {
                    statement = self.coupled_with_mate(number, &value, &statement);
                }
                emit!(self, "if (is_mine && lane + segment + first_slot == 0u) {{");
                emit!(self, "{statement}\n}}");
            }
        }
    }
}
