use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::Result;
use crate::backend::{Problem, Sequence};
use crate::expr::{Bool, Coords};
use crate::limits::{self, MAX_OPERATIONS};

/// Says which keys each query sees.
///
/// [`keep`](Self::keep) is traced once into an expression. Tiles that it hides are never loaded,
/// and tiles that it keeps whole run no mask code.
///
/// ```
/// use attn_api::SparseMask;
/// use attn_api::expr::{Bool, Coords};
///
/// struct EveryNth(i32);
///
/// impl SparseMask for EveryNth {
///     fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
///         (at.kv() % self.0).eq(0)
///     }
/// }
/// ```
pub trait SparseMask: Send + Sync + 'static {
    /// Whether the query at `at` sees the key at `at`.
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t>;

    /// A shortcut that says what [`keep`](Self::keep) gives over a whole region, and must agree
    /// with it. With `None`, the expression is evaluated over intervals.
    fn classify(&self, region: &Region) -> Option<Coverage> {
        let _ = region;
        None
    }

    /// Refuses a problem that this mask was not built for, such as one of other lengths.
    fn check(&self, problem: &Problem) -> Result<()> {
        let _ = problem;
        Ok(())
    }

    /// Keeps what both masks keep.
    fn and(self, other: impl SparseMask) -> CombinedMask
    where
        Self: Sized,
    {
        CombinedMask::new(
            self.combined_depth().max(other.combined_depth()),
            Combination::And(Arc::new(self), Arc::new(other)),
        )
    }

    /// Keeps what either mask keeps.
    fn or(self, other: impl SparseMask) -> CombinedMask
    where
        Self: Sized,
    {
        CombinedMask::new(
            self.combined_depth().max(other.combined_depth()),
            Combination::Or(Arc::new(self), Arc::new(other)),
        )
    }

    /// Keeps what this mask hides.
    fn not(self) -> CombinedMask
    where
        Self: Sized,
    {
        CombinedMask::new(self.combined_depth(), Combination::Not(Arc::new(self)))
    }

    /// How deeply `and`, `or` and `not` are nested in this mask.
    #[doc(hidden)]
    fn combined_depth(&self) -> usize {
        0
    }
}

macro_rules! mask_behind {
    ($pointer:ident) => {
        impl<M: SparseMask + ?Sized> SparseMask for $pointer<M> {
            fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
                (**self).keep(at)
            }

            fn classify(&self, region: &Region) -> Option<Coverage> {
                (**self).classify(region)
            }

            fn check(&self, problem: &Problem) -> Result<()> {
                (**self).check(problem)
            }

            fn combined_depth(&self) -> usize {
                (**self).combined_depth()
            }
        }
    };
}

mask_behind!(Arc);
mask_behind!(Box);

/// The result of [`SparseMask::and`], [`or`](SparseMask::or) or [`not`](SparseMask::not).
#[derive(Clone, Debug)]
pub struct CombinedMask {
    /// `None` past the limit, where a chain is refused anyway and would be too deep to drop.
    parts: Option<Combination>,
    depth: usize,
}

impl CombinedMask {
    fn new(inner_depth: usize, parts: Combination) -> Self {
        Self { parts: (inner_depth < MAX_OPERATIONS).then_some(parts), depth: inner_depth + 1 }
    }
}

#[derive(Clone, Debug)]
enum Combination {
    And(Arc<dyn SparseMask>, Arc<dyn SparseMask>),
    Or(Arc<dyn SparseMask>, Arc<dyn SparseMask>),
    Not(Arc<dyn SparseMask>),
}

impl SparseMask for CombinedMask {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let Some(parts) = &self.parts else { return at.constant(false) };
        match parts {
            Combination::And(a, b) => at.kept_by(a) & at.kept_by(b),
            Combination::Or(a, b) => at.kept_by(a) | at.kept_by(b),
            Combination::Not(a) => !at.kept_by(a),
        }
    }

    fn check(&self, problem: &Problem) -> Result<()> {
        let Some(parts) = &self.parts else {
            return limits::check(
                "the number of operations in an expression",
                self.depth,
                MAX_OPERATIONS,
            );
        };
        match parts {
            Combination::And(a, b) | Combination::Or(a, b) => {
                a.check(problem).and_then(|()| b.check(problem))
            }
            Combination::Not(a) => a.check(problem),
        }
    }

    fn combined_depth(&self) -> usize {
        self.depth
    }
}

/// How much of a region a mask keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Nothing.
    Empty,
    /// Perhaps some. This is always a safe answer.
    Partial,
    /// Everything.
    Full,
}

/// A box of scores in one sequence. None of its ranges is empty.
#[derive(Clone, Debug)]
pub struct Region {
    sequence: Sequence,
    heads: Range<usize>,
    rows: Range<usize>,
    keys: Range<usize>,
}

impl Region {
    /// The scores of these query heads, rows and keys.
    #[doc(hidden)]
    pub fn new(
        sequence: Sequence,
        heads: Range<usize>,
        rows: Range<usize>,
        keys: Range<usize>,
    ) -> Self {
        Self { sequence, heads, rows, keys }
    }

    /// The sequence, whose index is [`Coords::batch`].
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// The values of [`Coords::head`].
    pub fn heads(&self) -> Range<usize> {
        self.heads.clone()
    }

    /// The values of [`Coords::row`].
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// The values of [`Coords::q`].
    pub fn positions(&self) -> Range<i64> {
        let offset = i64::from(self.sequence.q_offset());
        self.rows.start as i64 + offset..self.rows.end as i64 + offset
    }

    /// The values of [`Coords::kv`].
    pub fn keys(&self) -> Range<usize> {
        self.keys.clone()
    }

    /// The values of `j - p`.
    pub fn distances(&self) -> RangeInclusive<i64> {
        let positions = self.positions();
        self.keys.start as i64 - (positions.end - 1)..=self.keys.end as i64 - 1 - positions.start
    }
}
