//! What an explanation holds.

use super::Rates;
use super::node::Id;

/// A compiled graph's kernels and near matches, at the typical sizes. It prints as a report.
#[derive(Clone, Debug)]
pub struct Explanation {
    pub(super) groups: Vec<GroupReport>,
    pub(super) replacements: Vec<(String, String)>,
    pub(super) refusals: Vec<Refusal>,
    pub(super) buffers: usize,
    pub(super) buffer_bytes: usize,
    pub(super) rates: Rates,
    /// Each group's inputs and outputs, as canonical nodes.
    pub(super) flow: Vec<[Vec<Id>; 2]>,
    pub(super) results: Vec<Id>,
}

impl Explanation {
    /// The kernels, in the order that they run.
    pub fn groups(&self) -> &[GroupReport] {
        &self.groups
    }

    /// The matches that a user's pattern replaced: its name, and the node.
    pub fn replacements(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.replacements.iter().map(|(name, node)| (&**name, &**node))
    }

    /// What was nearly fused.
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    /// The buffers that hold all intermediate values in turn.
    pub fn buffers(&self) -> usize {
        self.buffers
    }

    /// Their size together.
    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// What the cost model assumed.
    pub fn rates(&self) -> Rates {
        self.rates
    }
}

/// One kernel. Nodes are named by their number and the method that made them.
#[derive(Clone, Debug)]
pub struct GroupReport {
    pub(super) pattern: String,
    pub(super) nodes: Vec<String>,
    pub(super) inputs: Vec<String>,
    pub(super) outputs: Vec<String>,
    pub(super) bytes_saved: usize,
    pub(super) launches_saved: usize,
    pub(super) source: Option<String>,
}

impl GroupReport {
    /// A user's pattern, or `attention`, `matmul`, `linear`, `swiglu`, `softmax`, `layer_norm`,
    /// `rms_norm`, `group_norm`, `reduction`, `batch_norm`, `rope` or `elementwise`.
    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// Its operations.
    pub fn nodes(&self) -> &[String] {
        &self.nodes
    }

    /// The values that it reads, with their types and shapes.
    pub fn inputs(&self) -> &[String] {
        &self.inputs
    }

    /// The values that it writes.
    pub fn outputs(&self) -> &[String] {
        &self.outputs
    }

    /// The further bytes that one kernel for each operation would read and write.
    pub fn bytes_saved(&self) -> usize {
        self.bytes_saved
    }

    /// The further launches that those would take.
    pub fn launches_saved(&self) -> usize {
        self.launches_saved
    }

    /// Its source, from [`explain_with_source`](super::Compiled::explain_with_source).
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }
}

/// A near match that was not fused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub(super) pattern: String,
    pub(super) node: String,
    pub(super) reason: String,
}

impl Refusal {
    pub(super) fn new(pattern: &str, node: String, reason: String) -> Self {
        Self { pattern: pattern.into(), node, reason }
    }

    /// What it would have been.
    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// The node that it ends in.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The constraint that it breaks, or what it would cost.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
