//! Cuts a canonical graph into kernels.
//!
//! Nodes are visited from the last to the first, so each one's readers already have their kernels.
//! A node may join only the first of those to run. The others run later and can read it from
//! memory, so no cycle can form.

use std::collections::HashMap;
use std::sync::Arc;

use attn_api::backend::fusion::Rates;
use attn_api::{AttentionBackend, Layout, View};

use super::Result;
use super::attention::{self, AttentionCall};
use super::cost::{Savings, flops};
use super::dim::{Dim, Sizes};
use super::explain::Refusal;
use super::form::Form;
use super::graph::Written;
use super::group::{Group, Limits, Role, Template};
use super::naming::pattern_of;
use super::node::{Id, Nodes, Op};
use super::pattern::Found;

pub(super) enum Work {
    Job(Box<Template>),
    Attention(Box<AttentionCall>),
}

/// One launch.
pub(super) struct Kernel {
    pub(super) work: Work,
    pub(super) pattern: Arc<str>,
    /// In order.
    pub(super) members: Vec<Id>,
    pub(super) inputs: Vec<Id>,
    pub(super) outputs: Vec<Id>,
    pub(super) savings: Savings,
}

/// What stays the same while a graph is cut.
pub(super) struct Context<'a> {
    pub(super) written: &'a Written,
    pub(super) nodes: &'a Nodes,
    pub(super) outputs: &'a [Id],
    pub(super) readers: Vec<usize>,
    pub(super) backend: &'a Arc<dyn AttentionBackend>,
    pub(super) rates: Rates,
    pub(super) limits: Limits,
}

enum Unit {
    /// A group that more nodes may join.
    Open(Group),
    /// A user's pattern.
    Named(Group, Arc<str>),
    Attention(Box<AttentionCall>),
}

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

impl Context<'_> {
    pub(super) fn label(&self, id: Id) -> String {
        self.written.label(self.nodes.origins[id])
    }

    pub(super) fn refusal(&self, pattern: &str, id: Id, reason: String) -> Refusal {
        Refusal::new(pattern, self.label(id), reason)
    }

    /// The kernels, in the order that they run.
    pub(super) fn cut(
        &self,
        found: Vec<Found>,
        refusals: &mut Vec<Refusal>,
    ) -> Result<Vec<Kernel>> {
        let nodes = self.nodes;
        let mut claims =
            if self.limits.operations > 1 { self.claim(found, refusals) } else { HashMap::new() };
        let mut is_per_row: Vec<bool> = Vec::with_capacity(nodes.list.len());
        for node in &nodes.list {
            let follows = |&input: &Id| is_per_row[input] && nodes[input].len() == node.len();
            let keeps = node.op.is_elementwise() || matches!(node.op, Op::View(_));
            is_per_row.push(
                matches!(node.op, Op::Reduce(..)) || keeps && node.inputs.iter().any(follows),
            );
        }
        let demands = vec![Demand::default(); nodes.list.len()];
        let mut fuser = Fuser { context: self, units: Vec::new(), demands, is_per_row, refusals };
        self.outputs.iter().for_each(|&output| fuser.demands[output].is_shared = true);
        for id in (0..nodes.list.len()).rev().filter(|&id| nodes[id].op.is_computed()) {
            let demand = fuser.demands[id];
            if demand.first.is_some() || demand.is_shared {
                fuser.place(id, claims.remove(&id));
            }
        }
        fuser.units.into_iter().rev().map(|unit| self.finish(unit)).collect()
    }

    /// Matches of whole patterns, by their results. Where they overlap, the one that saves the
    /// most time wins.
    fn claim(&self, found: Vec<Found>, refusals: &mut Vec<Refusal>) -> HashMap<Id, Unit> {
        let nodes = self.nodes;
        let mut candidates = Vec::new();
        for id in
            (0..nodes.list.len()).filter(|&id| self.readers[id] > 0 && nodes[id].op == Op::Matmul)
        {
            match attention::recognise(self, id) {
                Some(Ok(call)) => candidates.push(Unit::Attention(Box::new(call))),
                Some(Err(reason)) => refusals.push(self.refusal("attention", id, reason)),
                None => {}
            }
        }
        attention::absorb_transposes(self, candidates.iter_mut().filter_map(Unit::attention));
        for found in found.into_iter().filter(|found| self.readers[found.members[0]] > 0) {
            match self.whole(&found.members) {
                Ok(group) => candidates.push(Unit::Named(group, found.name)),
                Err(reason) => refusals.push(self.refusal(&found.name, found.members[0], reason)),
            }
        }
        let gain = |unit: &Unit| self.savings(unit).seconds(&self.written.typical, &self.rates);
        let mut ranked: Vec<_> = candidates.into_iter().map(|unit| (gain(&unit), unit)).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));

        let (mut claims, mut owners) = (HashMap::new(), HashMap::new());
        for (_, unit) in ranked {
            let (root, name) = (unit.members()[0], self.name(&unit));
            if let Some(rival) = unit.members().iter().find_map(|member| owners.get(member)) {
                let reason = format!("it overlaps a match of {rival}, which saves more");
                refusals.push(self.refusal(&name, root, reason));
                continue;
            }
            owners.extend(unit.members().iter().map(|&member| (member, name.clone())));
            claims.insert(root, unit);
        }
        claims
    }

    /// One group of exactly these nodes, which come last first.
    fn whole(&self, members: &[Id]) -> Result<Group, String> {
        let nodes = self.nodes;
        if let Some(leak) = nodes.leak(members, members[0], &self.readers) {
            return Err(format!("its inner value {} is needed elsewhere", self.label(leak)));
        }
        if let Some(&cat) = members.iter().find(|&&id| matches!(nodes[id].op, Op::Cat(_))) {
            return Err(format!("the pieces of {} take a kernel each", self.label(cat)));
        }
        let mut group = Group::of(nodes, members[0]);
        for &member in &members[1..] {
            let refuse =
                |why: &dyn std::fmt::Display| format!("{} cannot join: {why}", self.label(member));
            if group.entries.iter().any(|e| e.node == member && matches!(e.role, Role::Deep(..))) {
                return Err(refuse(&"a product or a lookup needs it in memory"));
            }
            let joined = group.join(nodes, member).and_then(|()| group.check(nodes, self.limits));
            joined.map_err(|obstacle| refuse(&obstacle))?;
        }
        self.check_device(&group).map(|()| group)
    }

    fn check_device(&self, group: &Group) -> Result<(), String> {
        let Some(fusion) = self.backend.fusion().filter(|_| group.has_product()) else {
            return Ok(());
        };
        // An axis of size 1 would vanish, and hide a broadcast that other sizes have.
        let sizes = &Sizes(self.written.typical.0.map(|size| size.max(2)));
        let flat = |ids: &[Id]| -> attn_api::Result<Vec<_>> {
            let layout = |id: Id| {
                Layout::new(self.nodes[id].stored_type(), &[sizes.of(self.nodes[id].len())])
            };
            ids.iter().map(|&id| layout(id).map(View::placeholder)).collect()
        };
        let job = group.template(self.nodes).and_then(|template| {
            template
                .draft(sizes, |reach, _| *reach)
                .check(&flat(&template.inputs)?, &flat(&template.outputs)?)
        });
        match job {
            Ok(job) if fusion.fuses_epilogue(&job) => Ok(()),
            Ok(_) => Err(format!("backend `{}` has no such epilogue", self.backend.name())),
            Err(error) => Err(error.to_string()),
        }
    }

    fn name(&self, unit: &Unit) -> Arc<str> {
        match unit {
            Unit::Open(group) => pattern_of(self.nodes, group).into(),
            Unit::Named(_, name) => name.clone(),
            Unit::Attention(_) => "attention".into(),
        }
    }

    fn savings(&self, unit: &Unit) -> Savings {
        let tensors = match unit {
            Unit::Open(group) | Unit::Named(group, _) => {
                [group.inputs(self.nodes), group.outputs()]
            }
            Unit::Attention(call) => [call.inputs(), vec![call.members[0]]],
        };
        Savings::new(self.nodes, unit.members(), &tensors.concat())
    }

    fn finish(&self, unit: Unit) -> Result<Kernel> {
        let (pattern, savings) = (self.name(&unit), self.savings(&unit));
        let members = unit.members().iter().rev().copied().collect();
        let (inputs, outputs, work) = match unit {
            Unit::Open(group) | Unit::Named(group, _) => {
                let template = group.template(self.nodes)?;
                (template.inputs.clone(), template.outputs.clone(), Work::Job(Box::new(template)))
            }
            Unit::Attention(call) => (call.inputs(), vec![call.members[0]], Work::Attention(call)),
        };
        Ok(Kernel { work, pattern, members, inputs, outputs, savings })
    }
}

impl Unit {
    /// Last first.
    fn members(&self) -> &[Id] {
        match self {
            Self::Open(group) | Self::Named(group, _) => &group.members,
            Self::Attention(call) => &call.members,
        }
    }

    fn attention(&mut self) -> Option<&mut AttentionCall> {
        if let Self::Attention(call) = self { Some(call) } else { None }
    }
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
