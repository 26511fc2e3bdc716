//! Grows groups from their results backward.
//!
//! Nodes are visited from the last to the first, so each one's readers already have their kernels.
//! A node may join only the first of those to run. The others run later and can read it from
//! memory, so no cycle can form.

use std::collections::HashMap;

use super::{Context, Unit};
use crate::fusion::cost::flops;
use crate::fusion::form::Form;
use crate::fusion::group::{Group, Role};
use crate::fusion::node::{Id, Op};
use crate::fusion::{Dim, Refusal};

/// Who reads a value. Units are numbered from the last to run.
#[derive(Clone, Copy, Default)]
struct Demand {
    first: Option<usize>,
    /// The first reader needs it in memory.
    is_pinned: bool,
    /// Another kernel, or the caller, reads it too.
    is_shared: bool,
    /// A kernel that could have computed it.
    wanted_by: Option<usize>,
}

struct Fuser<'a> {
    context: &'a Context<'a>,
    units: Vec<Unit>,
    demands: Vec<Demand>,
    /// Whether a value is a reduction, or is elementwise on one, and so is computed once a row.
    is_per_row: Vec<bool>,
    refusals: &'a mut Vec<Refusal>,
}

/// The units that compute the outputs, last first. `claims` are whole units, by their results.
pub(super) fn grow(
    context: &Context<'_>,
    mut claims: HashMap<Id, Unit>,
    refusals: &mut Vec<Refusal>,
) -> Vec<Unit> {
    let nodes = context.nodes;
    let mut is_per_row: Vec<bool> = Vec::with_capacity(nodes.list.len());
    for node in &nodes.list {
        let follows = |&input: &Id| is_per_row[input] && nodes[input].len() == node.len();
        let keeps = node.op.is_elementwise() || matches!(node.op, Op::View(_));
        is_per_row
            .push(matches!(node.op, Op::Reduce(..)) || keeps && node.inputs.iter().any(follows));
    }
    let demands = vec![Demand::default(); nodes.list.len()];
    let mut fuser = Fuser { context, units: Vec::new(), demands, is_per_row, refusals };
    context.outputs.iter().for_each(|&output| fuser.demands[output].is_shared = true);
    for id in (0..nodes.list.len()).rev().filter(|&id| nodes[id].op.is_computed()) {
        let demand = fuser.demands[id];
        if demand.first.is_some() || demand.is_shared {
            fuser.place(id, claims.remove(&id));
        }
    }
    fuser.units
}

impl Fuser<'_> {
    fn place(&mut self, id: Id, claim: Option<Unit>) {
        let (nodes, demand) = (self.context.nodes, self.demands[id]);
        if let Some(unit) = claim {
            return self.add(unit);
        }
        if let Op::Cat(axis) = nodes[id].op {
            let mut places = Form::dense(&nodes[id].shape);
            for &piece in &nodes[id].inputs {
                let mut group = Group::writing(nodes, piece, id, places);
                group.members.push(id);
                self.add(Unit::Open(group));
                let width = nodes[piece].shape[axis] * places.strides[axis];
                places = places.shifted(width).expect("pieces have like sizes");
            }
            return;
        }
        if let Some(wanting) = demand.wanted_by.filter(|_| self.context.limits.operations > 1) {
            let first = demand.first.unwrap_or(wanting);
            match self.joined(id, first, demand) {
                Ok(group) => {
                    self.units[first] = Unit::Open(group);
                    return self.register(first);
                }
                Err(reason) => {
                    let (unit, context) = (&self.units[wanting], self.context);
                    let reason = format!("{} stays out: {reason}", context.label(id));
                    self.refusals.push(context.refusal(
                        &context.name(unit),
                        unit.members()[0],
                        reason,
                    ));
                }
            }
        }
        self.add(Unit::Open(Group::of(nodes, id)));
    }

    /// The first reader's group with the node in it, or why that may not or should not be.
    fn joined(&self, id: Id, first: usize, demand: Demand) -> Result<Group, String> {
        let Context { nodes, limits, .. } = *self.context;
        let (Unit::Open(group), false) = (&self.units[first], demand.is_pinned) else {
            let reader = self.context.label(self.units[first].members()[0]);
            return Err(format!("the kernel of {reader} needs it first, which would make a cycle"));
        };
        let mut group = group.clone();
        let joined = group.join(nodes, id).and_then(|()| {
            if demand.is_shared { group.expose(nodes, id) } else { Ok(()) }?;
            group.check(nodes, limits)
        });
        joined.map_err(|obstacle| obstacle.to_string())?;
        self.context.check_device(&group)?;
        let gain = self.gain(&group, id, demand.is_shared);
        if gain < 0.0 {
            return Err(format!(
                "computing it wherever it is read would lose {:.1} µs",
                gain * -1e6
            ));
        }
        Ok(group)
    }

    /// A launch and a trip through memory saved, less the elements that are computed again.
    fn gain(&self, group: &Group, id: Id, is_written: bool) -> f64 {
        let Context { nodes, rates, written, .. } = *self.context;
        let count = |dim: Dim| written.typical.of(dim) as f64;
        let instances = group.entries.iter().filter(|e| e.node == id && e.role != Role::Selector);
        let computed = instances.map(|entry| {
            let walked = (0..group.axes.len()).filter(|&axis| entry.form.has(axis));
            if self.is_per_row[id] {
                return walked.map(|axis| count(group.axes[axis])).product();
            }
            // Kernels hoist what does not follow the last axis, but no further.
            let hoisted =
                usize::from(!group.axes.is_empty() && !entry.form.has(group.axes.len() - 1));
            count(Dim::product(&group.axes[..group.axes.len() - hoisted]))
        });
        let again = computed.sum::<f64>() - count(nodes[id].len());
        let bytes = count(nodes[id].bytes()) * if is_written { 1.0 } else { 2.0 };
        rates.launch_seconds() + bytes / rates.bytes_per_second()
            - again * flops(&nodes[id].op) / rates.flops_per_second()
    }

    fn add(&mut self, unit: Unit) {
        self.units.push(unit);
        self.register(self.units.len() - 1);
    }

    /// Notes what a unit reads.
    fn register(&mut self, unit: usize) {
        let nodes = self.context.nodes;
        let reads: Vec<(Id, bool)> = match &self.units[unit] {
            Unit::Open(group) => {
                let reads = group.entries.iter().filter(|entry| entry.is_read(nodes));
                reads.map(|entry| (entry.node, entry.role != Role::Open)).collect()
            }
            Unit::Named(group, _) => group.inputs(nodes).into_iter().map(|id| (id, true)).collect(),
            Unit::Attention(call) => call.inputs().into_iter().map(|id| (id, true)).collect(),
        };
        for (id, is_pinned) in reads {
            let demand = &mut self.demands[id];
            demand.is_shared |= demand.first.is_some_and(|first| first != unit);
            if demand.first < Some(unit) {
                (demand.first, demand.is_pinned) = (Some(unit), false);
            }
            demand.is_pinned |= is_pinned && demand.first == Some(unit);
            demand.wanted_by = demand.wanted_by.max((!is_pinned).then_some(unit));
        }
    }
}
