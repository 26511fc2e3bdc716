use std::fmt;

use crate::backend::Problem;
use crate::costs::TileCosts;
use crate::{Error, Result, limits};

/// Optional demands on how a problem is run. They never change its meaning.
///
/// A hint that cannot be followed is an [`Error::UnusableHint`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Hints {
    family: Option<String>,
    tile: Option<(usize, usize)>,
    splits: Option<usize>,
    shared_memory: Option<usize>,
    is_deterministic: bool,
    is_batch_invariant: bool,
    capacity: Option<Capacity>,
    pub(crate) shares_prefixes: bool,
    pub(crate) borrows_workspace: bool,
}

/// The largest batch that a plan can be [updated](crate::Plan::update) to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    sequences: usize,
    queries: usize,
    keys: usize,
}

impl Capacity {
    /// At most `sequences`, each with at most `queries` rows, padding included, and `keys` keys.
    pub fn new(sequences: usize, queries: usize, keys: usize) -> Self {
        Self { sequences, queries, keys }
    }

    /// The most sequences.
    pub fn sequences(&self) -> usize {
        self.sequences
    }

    /// The most query rows of one sequence.
    pub fn queries(&self) -> usize {
        self.queries
    }

    /// The most keys of one sequence.
    pub fn keys(&self) -> usize {
        self.keys
    }

    pub(crate) fn admit(&self, problem: &Problem) -> Result<()> {
        limits::check("the capacity for sequences", self.sequences, limits::MAX_SEQUENCES)?;
        limits::check(
            "the capacity for positions",
            self.queries.max(self.keys),
            limits::MAX_LENGTH,
        )?;
        if problem.is_uniform() {
            let reason = "nothing could be updated; give page tables, lengths or ragged bounds";
            return Err(Error::option("capacity", reason));
        }
        let sequences = problem.sequences().len();
        limits::check("for this capacity, the number of sequences", sequences, self.sequences)?;
        limits::check(
            "for this capacity, the longest query",
            problem.longest_rows(),
            self.queries,
        )?;
        limits::check("for this capacity, the most keys", problem.longest_kv_len(), self.keys)
    }
}

impl Hints {
    /// Leaves every choice to the backend.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses one of the backend's [kernel families](crate::AttentionBackend::families).
    pub fn with_family(mut self, family: impl Into<String>) -> Self {
        self.family = Some(family.into());
        self
    }

    /// Uses tiles of this many query rows and keys.
    pub fn with_tile(mut self, rows: usize, keys: usize) -> Self {
        self.tile = Some((rows, keys));
        self
    }

    /// Cuts every row's keys into this many parts, which run apart and are merged.
    pub fn with_splits(mut self, splits: usize) -> Self {
        self.splits = Some(splits);
        self
    }

    /// Uses at most this many bytes of a GPU's shared memory for one block of threads.
    pub fn with_shared_memory(mut self, bytes: usize) -> Self {
        self.shared_memory = Some(bytes);
        self
    }

    /// Allocates no workspace in the plan: each run brings its own, by
    /// [`Tensors::workspace`](crate::Tensors::workspace).
    pub fn with_borrowed_workspace(mut self) -> Self {
        self.borrows_workspace = true;
        self
    }

    /// Makes a backward plan give the same bits on every run, which may cost time. A forward plan
    /// always does.
    pub fn with_determinism(mut self) -> Self {
        self.is_deterministic = true;
        self
    }

    /// Makes a sequence's bits depend on its own data, lengths and offset alone: not on the other
    /// sequences, its place among them, its padding or its page ids. It may cost time, and is for
    /// the forward pass with no dropout.
    ///
    /// A backend then picks kernels, tiles and splits by nothing that the batch as a whole decides.
    pub fn with_batch_invariance(mut self) -> Self {
        self.is_batch_invariant = true;
        self
    }

    /// Reads the first pages that neighbouring sequences have in common once for all of them, which
    /// pays for long prefixes. [`Choice::shared_keys`] says how many keys were found.
    ///
    /// The keys are paged, and the queries ragged, one for each sequence, or stored as
    /// `[B, L, H, D]`. Two results are [merged](crate::merge), each rounded to the output's type
    /// and kept in the plan, so precision falls where all of a row's scores are in the thousands.
    /// It goes with neither dropout nor batch invariance.
    pub fn with_shared_prefixes(mut self) -> Self {
        self.shares_prefixes = true;
        self
    }

    /// Sizes a forward plan so that it can be [updated](crate::Plan::update).
    pub fn with_capacity(mut self, capacity: Capacity) -> Self {
        self.capacity = Some(capacity);
        self
    }

    /// Whether batch invariance is asked for.
    pub fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant
    }

    /// The largest batch that the plan must be able to take.
    pub fn capacity(&self) -> Option<Capacity> {
        self.capacity
    }

    /// That capacity, or else the least one that holds `problem`.
    #[doc(hidden)]
    pub fn capacity_for(&self, problem: &Problem) -> Capacity {
        let (queries, keys) = (problem.longest_rows(), problem.longest_kv_len());
        self.capacity.unwrap_or(Capacity::new(problem.sequences().len(), queries, keys))
    }

    /// Whether the same bits on every run are asked for.
    pub fn is_deterministic(&self) -> bool {
        self.is_deterministic
    }

    /// The kernel family asked for.
    pub fn family(&self) -> Option<&str> {
        self.family.as_deref()
    }

    /// The tile asked for, as rows and keys.
    pub fn tile(&self) -> Option<(usize, usize)> {
        self.tile
    }

    /// The number of splits asked for.
    pub fn splits(&self) -> Option<usize> {
        self.splits
    }

    /// The bound on shared memory, in bytes.
    pub fn shared_memory(&self) -> Option<usize> {
        self.shared_memory
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        if self.splits == Some(0) {
            return Err(Error::option("splits", "it is 0; 1 means no splitting"));
        }
        if self.tile.is_some_and(|(rows, keys)| rows == 0 || keys == 0) {
            return Err(Error::option("tile", "it needs at least one row and one key"));
        }
        limits::check("the number of splits", self.splits.unwrap_or(1), limits::MAX_SPLITS)
    }

    /// The first hint that `choice` does not follow.
    pub(crate) fn ignored_by(&self, choice: &Choice) -> Option<String> {
        let asked = if let Some(family) = self.family().filter(|&name| name != choice.family) {
            format!("family `{family}`")
        } else if let Some((rows, keys)) = self.tile.filter(|&tile| Some(tile) != choice.tile) {
            format!("a tile of {rows} x {keys}")
        } else if let Some(splits) = self.splits.filter(|&splits| splits != choice.splits) {
            format!("{splits} splits")
        } else if self.is_deterministic && !choice.is_deterministic {
            "determinism".into()
        } else if self.is_batch_invariant && !choice.is_batch_invariant {
            "batch invariance".into()
        } else {
            let bytes = self.shared_memory.filter(|&bytes| bytes < choice.shared_memory)?;
            format!("{bytes} bytes of shared memory at most, not {}", choice.shared_memory)
        };
        Some(format!("they ask for {asked}, but it offers {choice}"))
    }
}

/// The kernel that a plan picked, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    family: &'static str,
    reason: String,
    tile: Option<(usize, usize)>,
    costs: TileCosts,
    splits: usize,
    shared_memory: usize,
    is_deterministic: bool,
    is_batch_invariant: bool,
    shared_keys: usize,
}

impl Choice {
    /// An untiled, unsplit kernel of this family.
    pub fn new(family: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self {
            family,
            reason,
            tile: None,
            costs: TileCosts::default(),
            splits: 1,
            shared_memory: 0,
            is_deterministic: false,
            is_batch_invariant: false,
            shared_keys: 0,
        }
    }

    /// Records the tile's query rows and keys.
    pub fn with_tile(mut self, rows: usize, keys: usize) -> Self {
        self.tile = Some((rows, keys));
        self
    }

    /// Records what the kernel spends beside its products.
    #[doc(hidden)]
    pub fn with_costs(mut self, costs: TileCosts) -> Self {
        self.costs = costs;
        self
    }

    /// What the kernel spends beside its products.
    #[doc(hidden)]
    pub fn costs(&self) -> TileCosts {
        self.costs
    }

    /// Records the most parts that a row's keys may be cut into. A kernel that follows
    /// [`Hints::splits`] gives that number, even where rows are too short to have so many parts.
    pub fn with_splits(mut self, splits: usize) -> Self {
        self.splits = splits;
        self
    }

    /// Records a schedule whose splitting followed `hints`, and cut some row's keys into `splits`.
    /// The kernel must be batch invariant if they ask for that.
    #[doc(hidden)]
    pub fn following(self, hints: &Hints, splits: usize) -> Self {
        let splits = hints.splits.unwrap_or(splits);
        Self { splits, is_batch_invariant: hints.is_batch_invariant, ..self }
    }

    /// Records the bytes of shared memory for one block of threads.
    pub fn with_shared_memory(mut self, bytes: usize) -> Self {
        self.shared_memory = bytes;
        self
    }

    /// Records that a backward kernel gives the same bits on every run.
    pub fn with_determinism(mut self) -> Self {
        self.is_deterministic = true;
        self
    }

    /// Records that the kernel is [batch invariant](Hints::with_batch_invariance).
    pub fn with_batch_invariance(mut self) -> Self {
        self.is_batch_invariant = true;
        self
    }

    /// Whether a sequence's bits are promised not to depend on the rest of the batch.
    pub fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant
    }

    /// Records that this kernel takes the shared prefixes, and `rest` the other keys.
    pub(crate) fn with_shared_keys(mut self, keys: usize, rest: &Self) -> Self {
        self.reason =
            format!("{}; for up to {keys} shared keys, and {rest} for the others", self.reason);
        self.shared_memory = self.shared_memory.max(rest.shared_memory);
        Self { shared_keys: keys, ..self }
    }

    /// The longest [prefix](Hints::with_shared_prefixes) that is read once for several sequences.
    pub fn shared_keys(&self) -> usize {
        self.shared_keys
    }

    /// Whether equal runs of the plan give equal bits.
    pub fn is_deterministic(&self) -> bool {
        self.is_deterministic
    }

    /// The kernel family.
    pub fn family(&self) -> &'static str {
        self.family
    }

    /// Why this family, in words for a person.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The tile's query rows and keys.
    pub fn tile(&self) -> Option<(usize, usize)> {
        self.tile
    }

    /// The most parts that a row's keys may be cut into. Under a hint it is the hinted number.
    pub fn splits(&self) -> usize {
        self.splits
    }

    /// Bytes of shared memory for one block of threads; 0 off a GPU.
    pub fn shared_memory(&self) -> usize {
        self.shared_memory
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.family)?;
        if let Some((rows, keys)) = self.tile {
            write!(f, ", {rows} x {keys} tiles")?;
        }
        if self.splits > 1 {
            write!(f, ", {} splits", self.splits)?;
        }
        write!(f, " ({})", self.reason)
    }
}
