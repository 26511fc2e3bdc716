//! The kernels around the main loops. Most learn their tensors' types and strides from the call,
//! so one of each serves every problem.

use attn_api::backend::Problem;

use super::main_loops::Reading;
use super::{Variant, kernel};

/// The quads of a row that one workgroup merges.
pub(crate) const MERGE_QUADS: usize = 16;
/// The rows whose terms one workgroup works out.
pub(crate) const TERMS_ROWS: usize = 32;
/// The heads of a token that one workgroup appends.
pub(crate) const APPEND_HEADS: usize = 8;

impl Variant {
    /// For a kernel whose records are work items, and which reads no pages.
    fn over_items(holds_keys: bool) -> Self {
        Self::new()
            .sizes(&[("HELD", TERMS_ROWS), ("STREAMED", TERMS_ROWS), ("FOLDED_HEADS", 0)])
            .flags(&[("HOLDS_KEYS", holds_keys), ("IS_PAGED", false), ("HAS_BLOCK_MASK", false)])
            .with(kernel!("items"))
    }

    fn over_blocks(main: &'static str) -> Self {
        Self::new().with(kernel!("blocks/block")).with(main)
    }

    pub(super) fn with_terms(self) -> Self {
        self.bind("terms", true).with(kernel!("backward/terms"))
    }

    pub(crate) fn merge_splits(problem: &Problem) -> Self {
        let variant = Self::over_items(false).sizes(&[("MERGE_QUADS", MERGE_QUADS)]);
        variant.with_output(problem.out(), true).with(kernel!("merge"))
    }

    pub(crate) fn row_terms() -> Self {
        let variant = Self::over_items(false).loading(&["out", "d_out", "lse", "d_lse"]);
        variant.with_terms().with(kernel!("backward/rows"))
    }

    pub(crate) fn resum(reading: Reading<'_>) -> Self {
        let variant = Self::over_items(false).with_scores(reading).loading(&["q", "k"]);
        variant.with_terms().with(kernel!("backward/resum"))
    }

    pub(crate) fn sink_gradients() -> Self {
        Self::over_items(false).with_terms().storing("written").with(kernel!("backward/sinks"))
    }

    pub(crate) fn add_parts(holds_keys: bool) -> Self {
        let variant = Self::over_items(holds_keys).bind("partials", true).storing("written");
        variant.with(kernel!("backward/add_parts"))
    }

    pub(crate) fn fill() -> Self {
        Self::over_blocks(kernel!("blocks/fill")).storing("written")
    }

    pub(crate) fn totals() -> Self {
        Self::over_blocks(kernel!("blocks/totals")).bind("counters", true).storing("written")
    }

    pub(crate) fn copy() -> Self {
        Self::over_blocks(kernel!("blocks/copy")).loading(&["source"]).storing("written")
    }

    pub(crate) fn merge_results() -> Self {
        let variant = Self::over_blocks(kernel!("blocks/merge"));
        variant.loading(&["a_out", "a_lse", "b_out", "b_lse"]).storing("out").storing("lse")
    }

    pub(crate) fn append() -> Self {
        let variant = Self::new().sizes(&[("TEAMS", APPEND_HEADS)]).with(kernel!("append"));
        variant.loading(&["source", "fixed_scales"]).storing("written").storing("scales")
    }
}
