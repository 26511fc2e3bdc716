//! Takes the second reduction of a softmax or a LayerNorm along with the first, which saves a pass.
//!
//! That sum is about a centre which only the first reduction gives. So each thread sums about a
//! pivot of its own, its largest term or its mean, and moves this `moment` once the centre is known.
//! A part of a row is summarised by its first reduction, its `moment` and its `count`.

use super::points::{Printer, emit, unrolled};
use crate::backend::fusion::{Job, Level, Reduction, Step};
use crate::ir::{BinaryOp, NodeId, UnaryOp};

/// The lowest finite float. As a pivot, it keeps a part with only hidden terms from being NaN.
const LEAST_PIVOT: &str = "from_f32(0xff7fffffu, 0u)";

#[derive(Clone, Copy, Debug)]
pub(super) struct Summary {
    /// The steps of the two reductions and of the centre.
    pub(super) first: usize,
    pub(super) second: usize,
    centre: usize,
    /// Whether the sum is of `(x - centre)^2`, and not of `exp(x - centre)`.
    pub(super) is_of_squares: bool,
}

impl Summary {
    /// The summary that gives the reduction `second`, if there is one.
    pub(super) fn of(job: &Job, second: usize) -> Option<Self> {
        let (steps, levels) = (job.program.steps(), job.levels());
        let step = |id: NodeId| steps[id.index()];
        let Step::Reduce(Reduction::Sum, term) = steps[second] else { return None };
        let (difference, reduction) = match step(term) {
            Step::Unary(UnaryOp::Exp, a) => (a, Reduction::Max),
            Step::Binary(BinaryOp::Mul, a, b) if a == b => (a, Reduction::Sum),
            _ => return None,
        };
        let Step::Binary(BinaryOp::Sub, x, centre) = step(difference) else { return None };
        let first = steps.iter().position(|&step| step == Step::Reduce(reduction, x))?;
        let (centre, is_of_squares) = (centre.index(), reduction == Reduction::Sum);
        let fits = job.program.stages()[x.index()] == 0
            && if is_of_squares { levels[centre] < Level::Point } else { centre == first };
        fits.then_some(Self { first, second, centre, is_of_squares })
    }

    fn pivot(self, first: &str, count: &str) -> String {
        match self.is_of_squares {
            true => format!("op_div_f32({first}, max({count}, 1.0f))"),
            false => format!("max({first}, {LEAST_PIVOT})"),
        }
    }

    /// A part's moment about another point.
    fn moved(self, [first, moment, count]: [&str; 3], point: &str) -> String {
        let gap = format!("({} - {point})", self.pivot(first, count));
        match self.is_of_squares {
            true => format!("({moment} + {gap} * {count} * {gap})"),
            false => format!("({moment} * op_exp_f32({gap}))"),
        }
    }

    /// A part's share of the second reduction.
    pub(super) fn share(self, part: [&str; 3]) -> String {
        self.moved(part, &format!("v{}", self.centre))
    }
}

impl Printer<'_> {
    /// Adds a chunk to this thread's summary. The first reduction goes from `before` to its new
    /// value by the chunk's `part`.
    pub(super) fn summarise_chunk(&mut self, summary: Summary) {
        let (first, width) = (summary.first, self.form.width);
        let (term, each) = (format!("terms{first}[e]"), unrolled("e", width));
        if !summary.is_of_squares {
            emit!(self, "let pivot = {};", summary.pivot(&format!("v{first}"), ""));
            emit!(
                self,
                "moment *= decay({} - pivot);",
                summary.pivot(&format!("before{first}"), "")
            );
            return emit!(self, "{each}\nmoment += decay({term} - pivot);\n}}");
        }
        match self.form.is_ragged {
            true => emit!(self, "let size = f32(countOneBits(inside));"),
            false => emit!(self, "let size = {width}.0f;"),
        }
        emit!(self, "let pivot = part{first} * reciprocal(size);");
        emit!(self, "{each}\nlet gap = {};", self.masked(&format!("{term} - pivot"), "0.0f"));
        emit!(self, "moment += gap * gap;\n}}");
        emit!(self, "let drift = pivot - before{first} * reciprocal(max(count, 1.0f));");
        emit!(self, "moment += drift * (count * size * reciprocal(count + size)) * drift;");
        emit!(self, "count += size;");
    }

    /// Makes the summary the team's, once the first reduction has been joined from `own_first`.
    pub(super) fn summarise_team(&mut self, summary: Summary) {
        emit!(self, "let own_count = count;");
        if summary.is_of_squares {
            self.join("count", "op_add_f32");
        }
        let pivot = summary.pivot(&format!("v{}", summary.first), "count");
        emit!(self, "moment = {};", summary.moved(["own_first", "moment", "own_count"], &pivot));
        self.join("moment", "op_add_f32");
    }
}
