//! Pooling: rows that lie side by side in memory, and only come to a few numbers each.
//!
//! The threads of `width` neighbouring rows are a gang. Each `mate` takes one column of every
//! chunk for all of those rows, which is a vector. When the pass ends, they swap their `sums`
//! through `staged`, and each goes on with its own row.

use super::form::UNROLLED_STEPS;
use super::passes::Pass;
use super::points::{Printer, emit, unrolled};
use super::ports::Route;
use super::words::Line;
use super::{Blocks, Form, passes};
use crate::DType;
use crate::backend::fusion::{Level, Step};

/// The most chunks that a thread fetches together.
const GANG_HELD: usize = 4;
/// Floats between the lines of `staged`, so that a gang's threads read different banks.
const PADDING: usize = 8;

impl Form<'_> {
    /// This kernel of width 1 with its threads in gangs, if the job suits that.
    pub(super) fn ganged(&self, blocks: Blocks<'_>) -> Option<Self> {
        let (job, axis, levels) = (self.job, self.crossing_axis()?, self.job.levels());
        let passes = passes::of(job, false);
        let [visit, last] = &passes[..] else { return None };
        if job.column_axes > 1 || !visit.writes.is_empty() || !last.writes.is_empty() {
            return None;
        }

        // A thread knows only its own row's values, so those that it uses must be the gang's too.
        let steps = job.program.steps();
        let mut differs: Vec<bool> = Vec::with_capacity(steps.len());
        for &step in steps {
            let moves = matches!(step, Step::Read(read, _) | Step::Gather(read, _)
                if job.reads[read].strides[axis] > 0);
            differs.push(moves || step.inputs().any(|input| differs[input.index()]));
        }
        let users = visit.needed.iter().chain(&visit.reductions);
        let mut used = users.flat_map(|&step| steps[step].inputs()).map(|input| input.index());
        if used.any(|step| differs[step] && levels[step] < Level::Point) {
            return None;
        }

        let (mut routes, mut width) = (vec![Route::Single; self.routes.len()], 1);
        for &step in visit.needed.iter().filter(|&&step| differs[step]) {
            match steps[step] {
                Step::Read(read, _) if job.reads[read].strides[axis] == 1 => {
                    let dtype = job.dtype(read).filter(|&dtype| dtype != DType::I64)?;
                    (routes[read], width) = (Route::Vector, width.max(8.min(16 / dtype.size())));
                }
                Step::Read(..) | Step::Gather(..) => return None,
                _ => {}
            }
        }
        (width > 1 && width <= blocks.threads[0]).then(|| Self {
            gang_axis: Some(axis),
            passes: passes.clone(),
            routes,
            width,
            held: GANG_HELD.min(blocks.most_held).min(UNROLLED_STEPS / width / steps.len()).max(1),
            keeps_raw: false,
            holds: false,
            streams: true,
            waits: false,
            threads: blocks.threads[..1].into(),
            ..self.clone()
        })
    }

    /// Whether each gang's rows are whole, aligned vectors.
    pub(super) fn can_gang(&self, axis: usize) -> bool {
        let mut vectors = self.ports().filter(|port| port.words.is_some());
        vectors.all(|port| self.job.is_aligned(port.number, axis, self.width))
    }

    /// Whether two mates' results may be the halves of a word, which are slow to write apart.
    pub(super) fn mates_couple(&self, number: usize) -> bool {
        self.ports().any(|port| port.number == number && port.is_coupled)
    }

    /// The floats in a line of `staged`, which has one for each row of a gang.
    pub(super) fn gang_pitch(&self) -> usize {
        self.threads[0] + PADDING
    }
}

impl Printer<'_> {
    /// Finds the thread's `desk`, its row in the block. Mates are `gangs` threads apart, so that
    /// neighbouring threads fetch neighbouring vectors.
    pub(super) fn join_gang(&mut self) {
        let width = self.form.width;
        emit!(self, "let gangs = block_rows / {width}u;");
        emit!(
            self,
            "let mate = (thread & (block_rows - 1u)) >> (lane_shift - {}u);",
            width.ilog2()
        );
        emit!(self, "let desk = (thread & (gangs - 1u)) * {width}u + mate;");
    }

    /// A row's last chunk may have no column for this thread.
    pub(super) fn count_gang_chunks(&mut self) {
        let (columns, width) = (self.form.size(0), self.form.width);
        emit!(self, "let own_chunks = ({columns} + {}u - mate) / {width}u;", width - 1);
    }

    pub(super) fn start_gang_sums(&mut self, pass: &Pass) {
        let width = self.form.width;
        for &step in &pass.reductions {
            emit!(self, "var sums{step} = array<f32, {width}>();");
            emit!(self, "{}\nsums{step}[e] = v{step};\n}}", unrolled("e", width));
        }
    }

    pub(super) fn add_to_gang_sums(&mut self, step: usize) {
        let (each, joiner) = (unrolled("e", self.form.width), self.joiner(step));
        emit!(self, "{each}\nsums{step}[e] = {joiner}(sums{step}[e], terms{step}[e]);\n}}");
    }

    /// Hands a result to the mate before. It gives what writes both of theirs where they make a
    /// word, and otherwise each `alone`.
    pub(super) fn coupled_with_mate(&mut self, number: usize, value: &str, alone: &str) -> String {
        emit!(self, "barrier();\nstaged[thread] = {value};\nbarrier();");
        let stride = self.form.word(Line::Axis(1), number);
        format!(
            "if ({stride} != 1u || (at[{number}] + mate) % 2u == 1u) {{\n{alone}\n\
             }} else if (mate % 2u == 0u) {{\n\
             couple{number}(at[{number}], {value}, staged[thread + gangs]);\n}}"
        )
    }

    pub(super) fn swap_gang_sums(&mut self, pass: &Pass) {
        let (each, pitch) = (unrolled("e", self.form.width), self.form.gang_pitch());
        for &step in &pass.reductions {
            emit!(self, "barrier();\n{each}\nstaged[e * {pitch}u + thread] = sums{step}[e];\n}}");
            let theirs = format!("staged[mate * {pitch}u + thread - mate * gangs + e * gangs]");
            let joiner = self.joiner(step);
            emit!(self, "barrier();\n{each}\nv{step} = {joiner}(v{step}, {theirs});\n}}");
        }
    }
}
