//! Cuts a canonical graph into kernels.

mod claims;
mod growth;

use std::collections::HashMap;
use std::sync::Arc;

use attn_api::{AttentionBackend, Layout, View};

use super::attention::AttentionCall;
use super::cost::Savings;
use super::dim::Sizes;
use super::graph::Written;
use super::group::{Group, Limits, Template};
use super::naming::pattern_of;
use super::node::{Id, Nodes};
use super::pattern::Found;
use super::report::Refusal;
use super::{Rates, Result};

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
        let claims =
            if self.limits.operations > 1 { self.claim(found, refusals) } else { HashMap::new() };
        growth::grow(self, claims, refusals)
            .into_iter()
            .rev()
            .map(|unit| self.finish(unit))
            .collect()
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
        let points = match unit {
            Unit::Open(group) | Unit::Named(group, _) => group.written_points(),
            Unit::Attention(call) => self.nodes[call.members[0]].len(),
        };
        Savings::new(self.nodes, unit.members(), &tensors.concat(), points)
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
