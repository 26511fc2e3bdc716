use std::collections::BTreeMap;
use std::fmt;

use attn_api::{AttentionBackend, Choice};

/// Failures that are printed in full. The rest get a line each.
const FAILURES_IN_FULL: usize = 25;

/// One run that went wrong.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(super) check: String,
    /// The hints and the plan's choice.
    pub(super) path: String,
    pub(super) case: String,
    pub(super) message: String,
}

impl Failure {
    /// The check's name, which [`Suite::filter`](crate::Suite::filter) takes, or for a random
    /// problem such as `seed 1234`.
    pub fn check(&self) -> &str {
        &self.check
    }

    /// What was wrong, and where.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { check, path, case, message } = self;
        write!(f, "FAILED {check}: {path}\n  {case}\n  {}", message.replace('\n', "\n  "))
    }
}

/// The runs of one kernel family.
#[derive(Clone, Debug, Default)]
struct Tally {
    passed: usize,
    /// Those of `passed` whose keys were split.
    split: usize,
    failed: usize,
    unusable: usize,
    /// The largest share of a tolerance that a run used, and its check.
    closest: (f64, String),
}

impl Tally {
    fn absorb(&mut self, other: Self) {
        self.passed += other.passed;
        self.split += other.split;
        self.failed += other.failed;
        self.unusable += other.unusable;
        if other.closest.0 > self.closest.0 {
            self.closest = other.closest;
        }
    }
}

/// What the suite found on one backend. Printing it gives every failure and a summary.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    backend: String,
    device: String,
    /// Whether every family must have run. A filter may leave one nothing that it can take.
    needs_every_family: bool,
    families: BTreeMap<String, Tally>,
    failures: Vec<Failure>,
    /// Each with its reason.
    declined: Vec<(String, String)>,
    skipped: Vec<(String, String)>,
}

impl Report {
    pub(super) fn new(backend: &dyn AttentionBackend, families: &[&str], is_whole: bool) -> Self {
        Self {
            backend: backend.name().into(),
            device: backend.device(),
            needs_every_family: is_whole,
            families: families.iter().map(|&name| (name.into(), Tally::default())).collect(),
            failures: Vec::new(),
            declined: Vec::new(),
            skipped: Vec::new(),
        }
    }

    /// Whether something ran and nothing failed, and, with no filter, every kernel family ran.
    pub fn is_success(&self) -> bool {
        self.failures.is_empty() && self.passed() > 0 && self.idle_families().next().is_none()
    }

    /// The runs that passed. A check has one for each family and split count.
    pub fn passed(&self) -> usize {
        self.families.values().map(|tally| tally.passed).sum()
    }

    /// The runs that failed, by the names of their checks.
    pub fn failures(&self) -> &[Failure] {
        &self.failures
    }

    /// The checks that need something that the backend does not list.
    pub fn declined(&self) -> usize {
        self.declined.len()
    }

    /// The checks for which the device had too little memory.
    pub fn skipped(&self) -> usize {
        self.skipped.len()
    }

    /// The runs that were left out because a forced family or split count cannot take the problem.
    #[doc(hidden)]
    pub fn unusable(&self) -> usize {
        self.families.values().map(|tally| tally.unusable).sum()
    }

    /// The largest share of its tolerance that an element of a passing run used, from 0 to 1.
    pub fn tolerance_used(&self) -> f64 {
        self.families.values().map(|tally| tally.closest.0).fold(0.0, f64::max)
    }

    pub(super) fn pass(&mut self, check: &str, choice: &Choice, tolerance_used: f64) {
        let (split, closest) = ((choice.splits() > 1).into(), (tolerance_used, check.into()));
        self.tally(choice.family()).absorb(Tally { passed: 1, split, closest, ..Tally::default() });
    }

    pub(super) fn fail(&mut self, family: Option<&str>, failure: Failure) {
        if let Some(family) = family {
            self.tally(family).failed += 1;
        }
        self.failures.push(failure);
    }

    pub(super) fn leave_out(&mut self, family: &str) {
        self.tally(family).unusable += 1;
    }

    pub(super) fn decline(&mut self, check: &str, reason: String) {
        self.declined.push((check.into(), reason));
    }

    pub(super) fn skip(&mut self, check: &str, reason: String) {
        self.skipped.push((check.into(), reason));
    }

    pub(super) fn absorb(&mut self, other: Self) {
        other.families.into_iter().for_each(|(family, tally)| self.tally(&family).absorb(tally));
        self.failures.extend(other.failures);
        self.declined.extend(other.declined);
        self.skipped.extend(other.skipped);
    }

    /// In an order that does not depend on the threads.
    pub(super) fn sorted(mut self) -> Self {
        self.failures.sort_by(|a, b| a.check.cmp(&b.check));
        self.declined.sort();
        self.skipped.sort();
        self
    }

    fn tally(&mut self, family: &str) -> &mut Tally {
        self.families.entry(family.into()).or_default()
    }

    fn idle_families(&self) -> impl Iterator<Item = &String> {
        let idle = self.families.iter().filter(|(_, tally)| tally.passed + tally.failed == 0);
        idle.map(|(family, _)| family).filter(|_| self.needs_every_family)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // One failure of each check comes first, so that one fault does not crowd out the others.
        let mut in_full = 0;
        for failures in self.failures.chunk_by(|a, b| stem(&a.check) == stem(&b.check)) {
            let shown = usize::from(in_full < FAILURES_IN_FULL);
            in_full += shown;
            failures[..shown].iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
            failures[shown..]
                .iter()
                .try_for_each(|x| writeln!(f, "FAILED {}: {}", x.check, x.path))?;
        }
        let (passed, failed) = (self.passed(), self.failures.len());
        let (declined, skipped) = (self.declined(), self.skipped());
        write!(f, "{} on {}: {passed} passed, {failed} failed, ", self.backend, self.device)?;
        write!(f, "{declined} declined, {skipped} skipped")?;
        for (family, Tally { passed, split, failed, unusable, closest }) in &self.families {
            write!(f, "\n  {family}: {passed} passed ({split} split), {failed} failed, ")?;
            write!(f, "{unusable} not for this family")?;
            if closest.0 > 0.0 {
                write!(f, "; at most {:.2} of a tolerance, in {}", closest.0, closest.1)?;
            }
        }
        let mut reasons = BTreeMap::<_, usize>::new();
        self.declined.iter().for_each(|(_, reason)| *reasons.entry(reason).or_default() += 1);
        reasons.iter().try_for_each(|(why, count)| write!(f, "\n  declined {count} for {why}"))?;
        self.skipped.iter().try_for_each(|(check, why)| write!(f, "\n  skipped {check}: {why}"))?;
        if passed + failed == 0 {
            return write!(f, "\nFAILED: nothing ran");
        }
        self.idle_families().try_for_each(|family| write!(f, "\nFAILED: `{family}` ran nothing"))
    }
}

/// A check's name without its type.
fn stem(check: &str) -> &str {
    check.rsplit_once('/').map_or(check, |(stem, _)| stem)
}
