use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Coords, SlotUse};
use crate::SparseMask;
use crate::ir::{NodeId, Op, Program, Scalar, TableData, Type};
use crate::limits::MAX_OPERATIONS;

/// A program being recorded.
pub(crate) struct Trace(RefCell<Program>);

/// A reference to the trace, invariant in `'t` so that handles of two traces never mix.
#[derive(Clone, Copy)]
pub struct Recorder<'t> {
    trace: &'t Trace,
    invariant: PhantomData<fn(&'t ()) -> &'t ()>,
}

impl Trace {
    /// Records `body`, and keeps what its result depends on.
    pub(crate) fn record(body: impl for<'t> FnOnce(Coords<'t>) -> NodeId) -> Program {
        let trace = Self(RefCell::new(Program::empty()));
        let result = body(Coords(Recorder { trace: &trace, invariant: PhantomData }));
        trace.0.into_inner().pruned(result)
    }
}

impl Recorder<'_> {
    fn edit<R>(self, edit: impl FnOnce(&mut Program) -> R) -> R {
        edit(&mut self.trace.0.borrow_mut())
    }

    pub(crate) fn push(self, op: Op, ty: Type) -> NodeId {
        self.edit(|program| program.push(op, ty))
    }

    /// Equal values stay apart, or the program's structure would depend on them.
    pub(crate) fn parameter(self, value: Scalar) -> NodeId {
        let index = self.edit(|program| append(&mut program.parameters, value));
        self.push(Op::Parameter(index), value.ty())
    }

    pub(crate) fn table(self, data: &TableData, index: NodeId) -> NodeId {
        let table = self.edit(|program| {
            let known = program.tables.iter().position(|table| table.is_same(data));
            known.unwrap_or_else(|| append(&mut program.tables, data.clone()))
        });
        self.push(Op::Table { table, index }, data.ty())
    }

    pub(crate) fn load(self, slot: SlotUse, index: [NodeId; 4]) -> NodeId {
        let tensor = self.edit(|program| {
            let known = program.slots.iter().position(|&known| known == slot);
            known.unwrap_or_else(|| append(&mut program.slots, slot))
        });
        self.push(Op::Load { tensor, index }, slot.ty)
    }

    pub(crate) fn expect_heads(self, heads: usize) {
        self.edit(|program| {
            if !program.head_counts.contains(&heads) {
                append(&mut program.head_counts, heads);
            }
        });
    }

    /// False past the limit. Masks that share their parts can take exponential time to trace
    /// while they add few operations, and a long chain of them would overflow the stack.
    pub(crate) fn admit_mask(self) -> bool {
        self.edit(|program| {
            program.masks += 1;
            program.masks <= MAX_OPERATIONS
        })
    }

    pub(crate) fn attach_shortcut(self, node: NodeId, mask: &Arc<dyn SparseMask>) {
        self.edit(|program| append(&mut program.shortcuts, (node, mask.clone())));
    }

    /// Replays a recorded score change on `score`.
    pub(crate) fn inline(self, other: &Program, score: NodeId) -> NodeId {
        let mut ids = Vec::with_capacity(other.nodes.len());
        for node in &other.nodes {
            let id = match node.op().map_inputs(|input| ids[input.index()]) {
                Op::Score => score,
                Op::Parameter(index) => self.parameter(other.parameters[index]),
                Op::Table { table, index } => self.table(&other.tables[table], index),
                Op::Load { tensor, index } => self.load(other.slots[tensor], index),
                op => self.push(op, node.ty()),
            };
            ids.push(id);
        }
        other.head_counts.iter().for_each(|&heads| self.expect_heads(heads));
        self.edit(|program| program.dropped += other.dropped);
        ids.last().copied().unwrap_or(score)
    }
}

/// Stops growing past the limit, where the program is refused anyway.
fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    if list.len() <= MAX_OPERATIONS {
        list.push(item);
    }
    list.len() - 1
}
