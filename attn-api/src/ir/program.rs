use std::fmt;
use std::sync::Arc;

use super::{Coord, Node, NodeId, Op, Scalar, Type};
use crate::expr::SlotUse;
use crate::internal::{try_push, try_with_capacity};
use crate::limits::{self, MAX_OPERATIONS, MAX_TABLE_LENGTH};
use crate::{Coverage, Error, Region, Result, SparseMask};

/// The contents of a [`Table`](crate::expr::Table).
#[derive(Clone, Debug)]
pub struct TableData {
    ty: Type,
    words: Arc<Vec<u32>>,
    /// Why the entries could not be collected. A program that reads such a table is refused.
    refusal: Option<Arc<Error>>,
}

impl TableData {
    /// An empty table holds a zero, so that it is read as any other is.
    pub(crate) fn new(ty: Type, words: Vec<u32>) -> Self {
        Self { ty, words: Arc::new(if words.is_empty() { vec![0] } else { words }), refusal: None }
    }

    /// A table of any entries that a user may give, and their number.
    pub(crate) fn collect(ty: Type, mut entries: impl Iterator<Item = u32>) -> (Self, usize) {
        let check = |len| limits::check("the length of a table", len, MAX_TABLE_LENGTH);
        let mut collect = || -> Result<Vec<u32>> {
            check(entries.size_hint().0)?;
            let mut words = try_with_capacity(entries.size_hint().0)?;
            words.extend(entries.by_ref().take(words.capacity()));
            entries.try_for_each(|word| {
                check(words.len() + 1).and_then(|()| try_push(&mut words, word))
            })?;
            Ok(words)
        };
        let refused = |error| Self { refusal: Some(Arc::new(error)), ..Self::new(ty, Vec::new()) };
        match collect() {
            Ok(words) => {
                let len = words.len();
                (Self::new(ty, words), len)
            }
            Err(error) => (refused(error), 0),
        }
    }

    /// The type of the entries.
    pub fn ty(&self) -> Type {
        self.ty
    }

    /// The entries, as [`Scalar::to_bits`] gives them.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.words, &other.words)
    }
}

impl PartialEq for TableData {
    fn eq(&self, other: &Self) -> bool {
        self.is_same(other) || (self.ty == other.ty && self.words == other.words)
    }
}

/// What a node's value changes with, inside one sequence and one key and value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Varies {
    /// Nothing.
    Never,
    /// The query row or the query head.
    ByRow,
    /// The key.
    ByKey,
    /// Both, or the score.
    ByScore,
}

impl Varies {
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Never, either) | (either, Self::Never) => either,
            _ if self == other => self,
            _ => Self::ByScore,
        }
    }
}

/// A traced mask or score change. Its [`nodes`](Self::nodes) alone decide the kernel.
#[derive(Clone)]
pub struct Program {
    pub(crate) nodes: Vec<Node>,
    pub(crate) parameters: Vec<Scalar>,
    pub(crate) tables: Vec<TableData>,
    /// What `Op::Load` indexes, until a problem binds the program to its tensors.
    pub(crate) slots: Vec<SlotUse>,
    pub(crate) shortcuts: Vec<(NodeId, Arc<dyn SparseMask>)>,
    /// The lengths of the tables that must have one entry for each head.
    pub(crate) head_counts: Vec<usize>,
    /// Operations past the limit. A program that has any is refused, never run.
    pub(crate) dropped: usize,
    /// The masks traced, their combinations included.
    pub(crate) masks: usize,
}

impl Program {
    /// The start of a trace. It has no result yet, so it never leaves this crate.
    pub(crate) fn empty() -> Self {
        Self {
            nodes: Vec::new(),
            parameters: Vec::new(),
            tables: Vec::new(),
            slots: Vec::new(),
            shortcuts: Vec::new(),
            head_counts: Vec::new(),
            dropped: 0,
            masks: 0,
        }
    }

    /// The steps, in order. There is at least one, and the last is the result.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The values of the run-time parameters.
    pub fn parameters(&self) -> &[Scalar] {
        &self.parameters
    }

    /// The tables.
    pub fn tables(&self) -> &[TableData] {
        &self.tables
    }

    /// Whether any node reads this coordinate.
    pub fn reads(&self, coord: Coord) -> bool {
        self.nodes.iter().any(|node| node.op == Op::Coord(coord))
    }

    /// Whether any node reads a tensor, whose contents a plan cannot know.
    pub fn reads_tensors(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Load { .. }))
    }

    /// What each node varies with, so that a kernel can compute it no more often than that.
    pub fn variation(&self) -> Vec<Varies> {
        let mut all: Vec<Varies> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            all.push(match node.op {
                Op::Score => Varies::ByScore,
                Op::Coord(Coord::Head | Coord::Q | Coord::Row) => Varies::ByRow,
                Op::Coord(Coord::Kv) => Varies::ByKey,
                op => op.inputs().fold(Varies::Never, |sum, input| sum.join(all[input.index()])),
            });
        }
        all
    }

    /// What [`SparseMask::classify`] says of a region, if this node is some mask's result.
    #[doc(hidden)]
    pub fn shortcut(&self, node: usize, region: &Region) -> Option<Coverage> {
        let masks = self.shortcuts.iter().filter(|(id, _)| id.index() == node);
        let answers = masks.filter_map(|(_, mask)| mask.classify(region));
        answers.min_by_key(|&coverage| coverage == Coverage::Partial)
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        let operations = self.nodes.len() + self.dropped;
        limits::check("the number of operations in an expression", operations, MAX_OPERATIONS)?;
        limits::check("the number of masks and their combinations", self.masks, MAX_OPERATIONS)?;
        let refusal = self.tables.iter().find_map(|table| table.refusal.as_deref());
        refusal.map_or(Ok(()), |refusal| Err(refusal.clone()))
    }

    pub(crate) fn push(&mut self, op: Op, ty: Type) -> NodeId {
        let node = Node { op, ty };
        let known =
            if self.dropped > 0 { None } else { self.nodes.iter().position(|&n| n == node) };
        let index = known.unwrap_or_else(|| {
            if self.nodes.len() < MAX_OPERATIONS {
                self.nodes.push(node);
            } else {
                self.dropped += 1;
            }
            self.nodes.len() - 1
        });
        NodeId(index as u16)
    }

    /// Only what `result` depends on, with `result` last.
    pub(crate) fn pruned(self, result: NodeId) -> Self {
        if self.dropped > 0 {
            return self;
        }
        let live = self.live(result);
        let mut kept = Self { head_counts: self.head_counts, masks: self.masks, ..Self::empty() };
        let mut ids = vec![NodeId(0); self.nodes.len()];
        let (mut parameters, mut tables, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        for (index, node) in self.nodes.iter().enumerate().filter(|&(index, _)| live[index]) {
            let mut op = node.op.map_inputs(|input| ids[input.index()]);
            match &mut op {
                Op::Parameter(parameter) => renumber(parameter, &mut parameters),
                Op::Table { table, .. } => renumber(table, &mut tables),
                Op::Load { tensor, .. } => renumber(tensor, &mut slots),
                _ => {}
            }
            ids[index] = NodeId(kept.nodes.len() as u16);
            kept.nodes.push(Node { op, ty: node.ty });
        }
        kept.parameters = parameters.into_iter().map(|old| self.parameters[old]).collect();
        kept.tables = tables.into_iter().map(|old| self.tables[old].clone()).collect();
        kept.slots = slots.into_iter().map(|old| self.slots[old]).collect();
        let shortcuts = self.shortcuts.into_iter().filter(|(id, _)| live[id.index()]);
        kept.shortcuts = shortcuts.map(|(id, mask)| (ids[id.index()], mask)).collect();
        kept
    }

    /// As [`pruned`](Self::pruned), but parameters, tables and tensors keep their numbers.
    pub(crate) fn part(self, result: NodeId) -> Self {
        let live = self.live(result);
        let (mut ids, mut nodes) = (Vec::with_capacity(live.len()), Vec::new());
        for (node, is_live) in self.nodes.iter().zip(live) {
            ids.push(NodeId(nodes.len() as u16));
            if is_live {
                nodes.push(Node { op: node.op.map_inputs(|input| ids[input.index()]), ..*node });
            }
        }
        Self { nodes, shortcuts: Vec::new(), ..self }
    }

    /// Which nodes `result` depends on.
    fn live(&self, result: NodeId) -> Vec<bool> {
        let mut live = vec![false; self.nodes.len()];
        live[result.index()] = true;
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if live[index] {
                node.op.inputs().for_each(|input| live[input.index()] = true);
            }
        }
        live
    }

    pub(crate) fn result(&self) -> NodeId {
        NodeId(self.nodes.len() as u16 - 1)
    }
}

/// Replaces `index` by its place in `order`, the old indices by first use.
fn renumber(index: &mut usize, order: &mut Vec<usize>) {
    *index = order.iter().position(|old| old == index).unwrap_or_else(|| {
        order.push(*index);
        order.len() - 1
    });
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut program = f.debug_struct("Program");
        program.field("nodes", &self.nodes).field("parameters", &self.parameters);
        program.finish_non_exhaustive()
    }
}
