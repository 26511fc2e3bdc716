//! What an engine has matched, launched and saved.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

/// What an [`Engine`](super::Engine) has done so far.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    patterns: BTreeMap<Arc<str>, PatternTotals>,
    pub(super) sources: HashSet<Arc<str>>,
    pub(super) plans: usize,
}

/// What one pattern has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PatternTotals {
    pub(super) matches: usize,
    pub(super) launches: u64,
    pub(super) launches_saved: u64,
    pub(super) bytes_saved: u64,
}

impl PatternTotals {
    /// Its matches in the graphs compiled.
    pub fn matches(&self) -> usize {
        self.matches
    }

    /// The launches of their kernels.
    pub fn launches(&self) -> u64 {
        self.launches
    }

    /// The further launches that one kernel for each operation would have taken.
    pub fn launches_saved(&self) -> u64 {
        self.launches_saved
    }

    /// The further bytes that those would have read and written.
    pub fn bytes_saved(&self) -> u64 {
        self.bytes_saved
    }
}

impl Totals {
    /// Each pattern that has matched, by name.
    pub fn patterns(&self) -> impl Iterator<Item = (&str, PatternTotals)> {
        self.patterns.iter().map(|(name, totals)| (&**name, *totals))
    }

    /// The different kernels that plans have used, attention's aside.
    pub fn kernels(&self) -> usize {
        self.sources.len()
    }

    /// The plans made: one for each new set of sizes and strides that a graph met.
    pub fn plans(&self) -> usize {
        self.plans
    }

    pub(super) fn of(&mut self, pattern: &Arc<str>) -> &mut PatternTotals {
        self.patterns.entry(pattern.clone()).or_default()
    }
}
