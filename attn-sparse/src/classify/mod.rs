//! Decides how much of a region a mask keeps, without visiting its scores.

mod interval;
mod table_bounds;

use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{BinaryOp, Coord, Op, Program, Type};
use attn_api::{Coverage, Region};

use interval::Interval;
use table_bounds::TableBounds;

/// Classifies regions by evaluating a problem's mask over intervals.
///
/// `Empty` and `Full` are always right. `Partial` is the answer wherever intervals cannot tell, as
/// for a mask that reads a tensor.
pub struct Classifier<'p> {
    problem: &'p Problem,
    tables: Vec<TableBounds<'p>>,
    /// Each node's bounds in the last region.
    values: Vec<Interval>,
    /// The sequence, heads and rows of that region.
    queries: Option<(Sequence, Range<usize>, Range<usize>)>,
    /// Whether each node's bounds can change when only the keys do.
    follows_keys: Vec<bool>,
    /// Scratch for `may_sharpen`.
    sharpens: Vec<bool>,
    took_shortcut: bool,
}

impl<'p> Classifier<'p> {
    /// Takes time and memory in proportion to the mask's tables.
    pub fn new(problem: &'p Problem) -> Self {
        let tables = problem.mask().map_or(&[][..], Program::tables);
        let tables = tables.iter().map(TableBounds::new).collect();
        let mut follows_keys: Vec<bool> = Vec::new();
        for node in problem.mask().map_or(&[][..], Program::nodes) {
            // Any truth value may have a shortcut, which sees the whole region.
            let reads_keys = node.op() == Op::Coord(Coord::Kv) || node.ty() == Type::Bool;
            follows_keys.push(reads_keys || node.op().inputs().any(|id| follows_keys[id.index()]));
        }
        let values = vec![Interval::AnyFloat; follows_keys.len()];
        Self {
            problem,
            tables,
            values,
            queries: None,
            follows_keys,
            sharpens: Vec::new(),
            took_shortcut: false,
        }
    }

    /// What the band and the mask program keep together. A region with no scores is `Empty`.
    pub fn classify(&mut self, region: &Region) -> Coverage {
        if region.heads().is_empty() || region.rows().is_empty() || region.keys().is_empty() {
            return Coverage::Empty;
        }
        let (band, (least, greatest)) = (self.problem.band(), region.distances().into_inner());
        let (lower, upper) = (i64::from(band.lower()), i64::from(band.upper()));
        if least.max(lower) > greatest.min(upper) {
            return Coverage::Empty;
        }
        match self.classify_program(region) {
            Coverage::Full if least < lower || greatest > upper => Coverage::Partial,
            coverage => coverage,
        }
    }

    /// What the mask program keeps, with no regard to the band.
    pub(crate) fn classify_program(&mut self, region: &Region) -> Coverage {
        let Some(program) = self.problem.mask() else { return Coverage::Full };
        let queries = Some((*region.sequence(), region.heads(), region.rows()));
        let has_new_queries = self.queries != queries;
        self.queries = queries;
        for (index, node) in program.nodes().iter().enumerate() {
            if !has_new_queries && !self.follows_keys[index] {
                continue;
            }
            let mut value = self.bound(program, node.op(), node.ty(), region);
            if node.ty() == Type::Bool
                && value.coverage() == Coverage::Partial
                && let Some(coverage) = program.shortcut(index, region)
            {
                value = coverage.into();
                self.took_shortcut = true;
            }
            self.values[index] = value;
        }
        self.values.last().map_or(Coverage::Partial, Interval::coverage)
    }

    /// Whether some tile of the region just classified could get a better answer than the whole.
    /// None can where the doubt comes from the rows, a tensor, or a period that every tile spans.
    pub(crate) fn may_sharpen(&mut self, region: &Region, tile_keys: usize) -> bool {
        let Some(program) = self.problem.mask() else { return false };
        let wraps_in_every_tile = |dividend, divisor| match (dividend, divisor) {
            (Interval::Ints(low, high), Interval::Ints(least, most)) => {
                high - low + 1 >= region.keys().len() as i64 && most.max(-least) <= tile_keys as i64
            }
            _ => false,
        };
        self.sharpens.clear();
        for (index, node) in program.nodes().iter().enumerate() {
            let sharpens = match (node.op(), self.values[index]) {
                (_, Interval::Ints(low, high)) if low == high => false,
                (Op::Coord(coord), _) => coord == Coord::Kv,
                (Op::Binary(BinaryOp::Rem, a, b), _)
                    if wraps_in_every_tile(self.values[a.index()], self.values[b.index()]) =>
                {
                    self.sharpens[b.index()]
                }
                (op, _) => {
                    !matches!(op, Op::Load { .. })
                        && op.inputs().any(|id| self.sharpens[id.index()])
                        || node.ty() == Type::Bool && program.shortcut(index, region).is_some()
                }
            };
            self.sharpens.push(sharpens);
        }
        self.sharpens.last() == Some(&true)
    }

    /// Whether any answer so far came from a mask's own `classify`.
    pub(crate) fn took_shortcut(&self) -> bool {
        self.took_shortcut
    }

    fn bound(&self, program: &Program, op: Op, ty: Type, region: &Region) -> Interval {
        let value = |id: attn_api::ir::NodeId| self.values[id.index()];
        match op {
            Op::Coord(coord) => self.coordinate(coord, region),
            Op::Constant(constant) => constant.into(),
            Op::Parameter(index) => program.parameters()[index].into(),
            Op::Table { table, index } => self.tables[table].over(value(index)),
            Op::Unary(op, a) => value(a).unary(op, ty),
            Op::Binary(op, a, b) => value(a).binary(op, value(b), ty),
            Op::Select { condition, then, otherwise } => match value(condition).coverage() {
                Coverage::Full => value(then),
                Coverage::Empty => value(otherwise),
                Coverage::Partial => value(then).union(value(otherwise)),
            },
            _ => Interval::anything(ty),
        }
    }

    fn coordinate(&self, coord: Coord, region: &Region) -> Interval {
        let (sequence, heads) = (region.sequence(), region.heads());
        let span = |range: Range<usize>| Interval::ints(range.start as i64, range.end as i64 - 1);
        let only = |value: usize| span(value..value + 1);
        let group = self.problem.group_size();
        match coord {
            Coord::Batch => only(sequence.index()),
            Coord::Head => span(heads),
            Coord::KvHead => span(heads.start / group..heads.end.div_ceil(group)),
            Coord::Q => Interval::ints(region.positions().start, region.positions().end - 1),
            Coord::Row => span(region.rows()),
            Coord::Kv => span(region.keys()),
            Coord::QLen => only(sequence.q_len()),
            Coord::KvLen => only(sequence.kv_len()),
            _ => Interval::anything(Type::I32),
        }
    }
}
