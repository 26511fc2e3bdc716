//! Copying pages inside a pool, for copy on write.

use std::sync::Arc;

use crate::backend::operation::{Operation, OperationPlan, Views};
use crate::backend::validate::{ALL_AXES, four_axes};
use crate::backend::{Operand, OperationCall, PreparedOperation};
use crate::internal::try_with_capacity;
use crate::{AttentionBackend, Error, Feature, Result, ViewMut};

/// Copies the first slots of one page, in every head, over those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    source: u32,
    target: u32,
    slots: u32,
}

impl PageCopy {
    /// Copies this many `slots` from page `source` to page `target`.
    pub const fn new(source: u32, target: u32, slots: u32) -> Self {
        Self { source, target, slots }
    }

    /// The page that is read.
    pub fn source(&self) -> u32 {
        self.source
    }

    /// The page that is written.
    pub fn target(&self) -> u32 {
        self.target
    }

    /// The number of slots.
    pub fn slots(&self) -> u32 {
        self.slots
    }
}

/// Makes the copies, bit for bit, in a `[pages, heads, page size, features]` tensor of any type. No
/// page may be written twice, or both read and written. On a GPU the work is enqueued.
pub fn copy_pages(
    backend: &Arc<dyn AttentionBackend>,
    copies: &[PageCopy],
    mut pool: ViewMut<'_>,
) -> Result<()> {
    CopyPlan::new(backend, copies, pool.reborrow())?.run(pool)
}

/// [`copy_pages`], prepared for any number of pools of one layout.
#[derive(Debug)]
pub struct CopyPlan(OperationPlan<CopyProblem>);

impl CopyPlan {
    /// Checks the copies. The pool is not touched, and may be a placeholder.
    pub fn new(
        backend: &Arc<dyn AttentionBackend>,
        copies: &[PageCopy],
        pool: ViewMut<'_>,
    ) -> Result<Self> {
        let (pool, views) = checked(pool)?;
        check_copies(copies, pool.shape())?;
        OperationPlan::new(backend, &CopyProblem { pool, copies: copies.into() }, &views).map(Self)
    }

    /// Makes the copies, or on a GPU enqueues them.
    pub fn run(&mut self, pool: ViewMut<'_>) -> Result<()> {
        self.0.run(checked(pool)?.1)
    }
}

fn checked(pool: ViewMut<'_>) -> Result<(Operand, Views<'_>)> {
    four_axes("pool", &pool.layout())?;
    let mut views = Views::default();
    Ok((views.write("pool", pool.spread(ALL_AXES)), views))
}

fn check_copies(copies: &[PageCopy], [pages, _, page_size, _]: [usize; 4]) -> Result<()> {
    let invalid = |reason: String| Err(Error::option("page copies", reason));
    let mut targets = try_with_capacity(copies.len())?;
    targets.extend(copies.iter().map(|copy| copy.target()));
    targets.sort_unstable();
    if let Some(pair) = targets.windows(2).find(|pair| pair[0] == pair[1]) {
        return invalid(format!("page {} is written twice", pair[0]));
    }
    for &PageCopy { source: from, target: to, slots: rows } in copies {
        if from.max(to) as usize >= pages {
            return invalid(format!(
                "they name page {}, but the pool has {pages} pages",
                from.max(to)
            ));
        }
        if rows as usize > page_size {
            return invalid(format!("one has {rows} slots, but a page has {page_size}"));
        }
        if targets.binary_search(&from).is_ok() {
            return invalid(format!("page {from} is both read and written"));
        }
    }
    Ok(())
}

/// Checked copies inside one pool.
#[derive(Clone, Debug)]
pub struct CopyProblem {
    pool: Operand,
    copies: Arc<[PageCopy]>,
}

impl CopyProblem {
    /// The pool, of any type.
    pub fn pool(&self) -> &Operand {
        &self.pool
    }

    /// The copies. They lie inside the pool, and may run in any order and all at once.
    pub fn copies(&self) -> &[PageCopy] {
        &self.copies
    }
}

impl Operation for CopyProblem {
    const FEATURE: Feature = Feature::CopyPages;

    fn operands(&self) -> impl Iterator<Item = &Operand> {
        [&self.pool].into_iter()
    }

    fn prepare(&self, backend: &dyn AttentionBackend) -> Result<PreparedOperation<Self>> {
        backend.plan_copy(self)
    }
}

/// One checked run of a [`CopyProblem`].
pub type CopyCall<'a> = OperationCall<'a, CopyProblem>;

impl CopyCall<'_> {
    /// The pool.
    pub fn pool(&mut self) -> ViewMut<'_> {
        self.views.outputs[0].1.reborrow()
    }
}
