//! Masks that are arithmetic on positions. Each works out its bounds from the row alone, so that a
//! score costs only comparisons.

use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords};
use attn_api::{Coverage, Region, Result, SparseMask};

use super::per::{Numbers, Per};
use super::{coverage, joined};

/// Keeps the keys at or before the query's position.
#[derive(Clone, Copy, Debug)]
pub struct Causal;

impl SparseMask for Causal {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().le(at.q())
    }
}

/// Keeps the keys near the query's position.
#[derive(Clone, Debug)]
pub struct SlidingWindow {
    left: Numbers,
    right: Numbers,
}

impl SlidingWindow {
    /// Keeps `p - left <= j <= p + right`.
    pub fn new(left: impl Into<Per<usize>>, right: impl Into<Per<usize>>) -> Self {
        Self { left: Numbers::new(left), right: Numbers::new(right) }
    }

    /// Keeps the query's own position and the `left` before it.
    pub fn causal(left: impl Into<Per<usize>>) -> Self {
        Self::new(left, 0)
    }
}

impl SparseMask for SlidingWindow {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().ge(at.q() - self.left.at(at)) & at.kv().le(at.q() + self.right.at(at))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.left.check("SlidingWindow", problem)?;
        self.right.check("SlidingWindow", problem)
    }
}

/// Keeps the keys of the query's own chunk, in both directions. Add [`Causal`] for a decoder.
#[derive(Clone, Debug)]
pub struct Chunked(Numbers);

impl Chunked {
    /// Chunks of `size` positions, from position 0.
    pub fn new(size: impl Into<Per<usize>>) -> Self {
        Self(Numbers::new(size))
    }
}

impl SparseMask for Chunked {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let size = self.0.at(at);
        let start = at.q() / size * size;
        at.kv().ge(start) & at.kv().lt(start + size)
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.0.check_positive("Chunked", problem)
    }
}

/// Causal, except that every query sees the whole prefix.
#[derive(Clone, Debug)]
pub struct PrefixLm(Numbers);

impl PrefixLm {
    /// Keeps key `j` where `j < prefix` or `j <= p`.
    pub fn new(prefix: impl Into<Per<usize>>) -> Self {
        Self(Numbers::new(prefix))
    }
}

impl SparseMask for PrefixLm {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().le(at.q().max(self.0.at(at) - 1))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.0.check("PrefixLm", problem)
    }
}

/// The first tokens and a causal window, as in StreamingLLM.
#[derive(Clone, Debug)]
pub struct Streaming {
    first: Numbers,
    left: Numbers,
}

impl Streaming {
    /// Among the keys with `j <= p`, keeps `j < first` and `p - left <= j`.
    pub fn new(first: impl Into<Per<usize>>, left: impl Into<Per<usize>>) -> Self {
        Self { first: Numbers::new(first), left: Numbers::new(left) }
    }
}

impl SparseMask for Streaming {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let (p, j) = (at.q(), at.kv());
        j.le(p) & (j.lt(self.first.at(at)) | j.ge(p - self.left.at(at)))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.first.check("Streaming", problem)?;
        self.left.check("Streaming", problem)
    }
}

/// Keeps every `step`-th key, counted from the query's position. Add a [`SlidingWindow`] for a
/// dilated window.
#[derive(Clone, Debug)]
pub struct Dilated(Numbers);

impl Dilated {
    /// Keeps the keys whose distance `p - j` is a multiple of `step`.
    pub fn new(step: impl Into<Per<usize>>) -> Self {
        Self(Numbers::new(step))
    }
}

impl SparseMask for Dilated {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let step = self.0.at(at);
        (at.q() % step).eq(at.kv() % step)
    }

    fn classify(&self, region: &Region) -> Option<Coverage> {
        let (least, greatest) = region.distances().into_inner();
        joined(self.0.over(region).map(|step| {
            let last_multiple = greatest - greatest.rem_euclid(step.max(1) as i64);
            coverage(last_multiple >= least, step == 1 || least == greatest)
        }))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.0.check_positive("Dilated", problem)
    }
}

/// Keeps the same run of keys for every query: key padding on either side, known on the host.
#[derive(Clone, Debug)]
pub struct KeyRange {
    start: Numbers,
    end: Numbers,
}

impl KeyRange {
    /// Keeps `start <= j < end`. The end may lie past the last key. As with a Rust range, an
    /// end that is not after the start keeps nothing.
    pub fn new(start: impl Into<Per<usize>>, end: impl Into<Per<usize>>) -> Self {
        Self { start: Numbers::new(start), end: Numbers::new(end) }
    }
}

impl SparseMask for KeyRange {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().ge(self.start.at(at)) & at.kv().lt(self.end.at(at))
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        self.start.check("KeyRange", problem)?;
        self.end.check("KeyRange", problem)
    }
}
