//! Matches of attention and of users' patterns, which take their nodes before any group grows.

use std::collections::HashMap;

use super::{Context, Unit};
use crate::fusion::group::{Group, Role};
use crate::fusion::node::{Id, Op};
use crate::fusion::pattern::Found;
use crate::fusion::{Refusal, attention};

impl Context<'_> {
    /// Matches of whole patterns, by their results. Where they overlap, the one that saves the
    /// most time wins.
    pub(super) fn claim(
        &self,
        found: Vec<Found>,
        refusals: &mut Vec<Refusal>,
    ) -> HashMap<Id, Unit> {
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
}
