//! Heads that are switched off.

use std::sync::Arc;

use super::Problem;
use crate::attention::Options;
use crate::{Error, Result};

/// The query heads of a problem in which at least one is off.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ActiveHeads {
    active: Arc<[bool]>,
    /// The active heads before each head, and at last all of them.
    before: Vec<usize>,
    is_compact: bool,
}

impl ActiveHeads {
    pub(super) fn new(options: &Options, heads: usize) -> Result<Option<Arc<Self>>> {
        let Some(active) = options.active_heads.clone() else { return Ok(None) };
        if active.len() != heads {
            let reason = format!("{} values for {heads} heads", active.len());
            return Err(Error::option("active_heads", reason));
        }
        let mut before = vec![0];
        before.extend(active.iter().scan(0, |count, &is_active| {
            *count += usize::from(is_active);
            Some(*count)
        }));
        let is_compact = options.is_compact;
        Ok((before[heads] < heads).then(|| Arc::new(Self { active, before, is_compact })))
    }

    /// The size of the output's head axis.
    pub(super) fn out_heads(&self) -> usize {
        if self.is_compact { self.before[self.active.len()] } else { self.active.len() }
    }
}

/// The methods that take a head panic if some head is off and the problem has no such head.
impl Problem {
    /// Whether each query head is active, or `None` if all are. The inputs of an inactive head may
    /// hold anything, as may the keys and values of a group with no active head.
    pub fn active_heads(&self) -> Option<&[bool]> {
        self.heads.as_ref().map(|heads| &*heads.active)
    }

    /// Whether a query head is active.
    #[inline]
    pub fn is_active(&self, head: usize) -> bool {
        self.heads.as_ref().is_none_or(|heads| heads.active[head])
    }

    /// Whether any query head of this key and value head's group is active.
    pub fn is_kv_active(&self, kv_head: usize) -> bool {
        self.heads.as_ref().is_none_or(|heads| {
            let group = self.group_size();
            heads.before[kv_head * group] < heads.before[(kv_head + 1) * group]
        })
    }

    /// Whether some group has both active and inactive heads.
    #[doc(hidden)]
    pub fn has_mixed_groups(&self) -> bool {
        let mut groups = self.active_heads().unwrap_or_default().chunks(self.group_size());
        groups.any(|group| group.contains(&true) && group.contains(&false))
    }

    /// The number of active query heads.
    pub fn active_head_count(&self) -> usize {
        self.heads.as_ref().map_or(self.q_heads(), |heads| heads.before[self.q_heads()])
    }

    /// Whether some heads are left out of the output, the LSE and the gradients that arrive there.
    pub fn is_compact(&self) -> bool {
        self.heads.as_ref().is_some_and(|heads| heads.is_compact)
    }

    /// A query head's index in the output and the LSE, or `None` if it is inactive.
    #[inline]
    pub fn out_head(&self, head: usize) -> Option<usize> {
        let Some(heads) = &self.heads else { return Some(head) };
        heads.active[head].then(|| if heads.is_compact { heads.before[head] } else { head })
    }

    /// The heads of the output that a forward kernel fills with zeros, and of the LSE with `-inf`.
    /// No schedule has work items for that.
    pub fn zeroed_heads(&self) -> impl Iterator<Item = usize> {
        let active = self.active_heads().filter(|_| !self.is_compact()).unwrap_or_default();
        (0..active.len()).filter(move |&head| !active[head])
    }
}
