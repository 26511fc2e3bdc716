//! Keeps the true coordinates in the expressions of a problem that is part of a larger one.

use std::sync::Arc;

use super::Problem;
use super::sequences::Sequences;
use crate::ir::{BinaryOp, Coord, NodeId, Op, Program, Scalar, TableData, Type};
use crate::{Error, Result, limits};

/// A count for each sequence.
#[derive(Clone, Debug)]
pub(crate) enum Counts {
    Same(usize),
    Each(Arc<[usize]>),
}

impl Counts {
    pub(super) fn of(&self, sequence: usize) -> usize {
        match self {
            Self::Same(count) => *count,
            Self::Each(counts) => counts[sequence],
        }
    }

    fn record(&self, program: &mut Program) -> NodeId {
        match self {
            Self::Same(count) => {
                program.parameters.push(Scalar::I32(*count as i32));
                program.push(Op::Parameter(program.parameters.len() - 1), Type::I32)
            }
            Self::Each(counts) => {
                let sequence = program.coord(Coord::Batch);
                program.lookup(counts.iter().map(|&count| count as i32), sequence)
            }
        }
    }
}

impl Program {
    pub(super) fn coord(&mut self, coord: Coord) -> NodeId {
        self.push(Op::Coord(coord), Type::I32)
    }

    pub(super) fn sum(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.push(Op::Binary(BinaryOp::Add, a, b), Type::I32)
    }

    pub(super) fn lookup(&mut self, values: impl Iterator<Item = i32>, index: NodeId) -> NodeId {
        self.tables.push(TableData::new(Type::I32, values.map(i32::cast_unsigned).collect()));
        self.push(Op::Table { table: self.tables.len() - 1, index }, Type::I32)
    }

    /// Parameters, tables and tensors keep their numbers. Shortcuts are lost, since they would be
    /// asked about the wrong regions.
    fn rewritten(&self, replace: &impl Fn(&mut Self, Coord) -> NodeId) -> Result<Self> {
        let mut new = Self { nodes: Vec::new(), ..self.clone() };
        let mut ids: Vec<NodeId> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            ids.push(match node.op {
                Op::Coord(coord) => replace(&mut new, coord),
                op => new.push(op.map_inputs(|input| ids[input.index()]), node.ty),
            });
        }
        new.check_size()?;
        Ok(new.part(ids[self.result().index()]))
    }
}

impl Problem {
    /// The problem with each coordinate that its expressions read replaced.
    pub(super) fn rewritten(
        mut self,
        replace: impl Fn(&mut Program, Coord) -> NodeId,
    ) -> Result<Self> {
        // Its blocks count from the true coordinates. The mask program still reads them.
        self.block_mask = None;
        for program in [&mut self.score, &mut self.mask].into_iter().flatten() {
            *program = program.rewritten(&replace)?;
        }
        Ok(self)
    }

    /// The part of the problem with `len(sequence)` of each sequence's keys, from its `start`.
    /// `totals` are the present lengths, and may be left out where the part reaches their ends.
    pub(super) fn keys_from(
        mut self,
        starts: &Counts,
        totals: Option<&Counts>,
        len: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let is_empty = self.sequences.len() == 0;
        self.sequences = self.sequences.with_keys(matches!(starts, Counts::Same(_)), |whole| {
            if is_empty {
                return (0, 0);
            }
            (len(whole.index()), i64::from(whole.q_offset()) - starts.of(whole.index()) as i64)
        })?;
        match (&mut self.dropout, starts) {
            (Some(dropout), Counts::Same(start)) => dropout.skip_keys(*start),
            (Some(_), Counts::Each(_)) => {
                return Err(Error::option(
                    "dropout",
                    "it needs the keys of every sequence to start alike",
                ));
            }
            (None, _) => {}
        }
        self.rewritten(|program, coord| match (coord, totals) {
            (Coord::KvLen, Some(totals)) => totals.record(program),
            (Coord::Q | Coord::Kv | Coord::KvLen, _) => {
                let (own, start) = (program.coord(coord), starts.record(program));
                program.sum(own, start)
            }
            _ => program.coord(coord),
        })
    }
}

/// Where the keys at hand lie among all the keys of their sequences.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub(crate) starts: Counts,
    pub(crate) totals: Counts,
}

impl Shard {
    /// The sequences that `own` are shards of.
    pub(super) fn whole(&self, own: &Sequences, has_offsets: bool) -> Result<Sequences> {
        for counts in [&self.starts, &self.totals] {
            if let Counts::Each(counts) = counts
                && counts.len() != own.len()
            {
                let reason = format!("{} values for {} sequences", counts.len(), own.len());
                return Err(Error::option("key_shards", reason));
            }
        }
        let is_same = matches!(self.starts, Counts::Same(_));
        let distinct =
            if is_same && matches!(own, Sequences::Uniform { .. }) { 1 } else { usize::MAX };
        for index in (0..own.len()).take(distinct) {
            let (start, len, total) =
                (self.starts.of(index), own.get(index).kv_len(), self.totals.of(index));
            limits::check("the number of positions", total, limits::MAX_LENGTH)?;
            if start.saturating_add(len) > total {
                let reason =
                    format!("sequence {index} has {len} keys from {start}, but {total} in all");
                return Err(Error::option("key_shard", reason));
            }
        }
        own.with_keys(is_same, |own| {
            let total = self.totals.of(own.index()).min(limits::MAX_LENGTH);
            (
                total,
                if has_offsets { own.q_offset().into() } else { total as i64 - own.q_len() as i64 },
            )
        })
    }
}
