//! The sizes past which a problem is refused.
//!
//! Positions are 32-bit inside kernels. These limits keep every sum of a position, an offset and a
//! window bound in range. Element offsets are 64-bit and have no limit of their own.

pub(crate) use crate::internal::check_limit as check;

/// Positions in one tensor or cache, and the size of a query offset.
pub const MAX_LENGTH: usize = 1 << 28;
/// Sequences in one batch.
pub const MAX_SEQUENCES: usize = 1 << 24;
/// Query heads.
pub const MAX_HEADS: usize = 1 << 20;
/// The head size of a row that is appended or merged. Attention has each backend's own limit.
pub const MAX_ROW_SIZE: usize = 1 << 16;
/// Layers of one cache.
pub const MAX_LAYERS: usize = 1 << 16;
/// Query rows over all sequences and heads.
pub const MAX_ROWS: usize = 1 << 30;
/// Splits of one row's keys.
pub const MAX_SPLITS: usize = 1024;
/// Operations traced for the whole mask, or for the whole score change, used or not. It also
/// bounds the number of masks, with each `and`, `or` and `not` as one more.
pub const MAX_OPERATIONS: usize = 512;
/// Tensors read by the mask and the score change together.
pub const MAX_EXPRESSION_TENSORS: usize = 16;
/// Entries in one table.
pub const MAX_TABLE_LENGTH: usize = 1 << 28;
