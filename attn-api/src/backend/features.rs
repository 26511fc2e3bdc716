use std::fmt;

use super::Problem;
use crate::{DType, Error, Result};

/// Something that a problem may need and a backend may lack.
///
/// Every backend takes any strides, `Lq` apart from `Lk`, `Dv` apart from `D`, and one query offset
/// for the whole batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// f32 queries, keys and values.
    F32,
    /// f16 queries, keys and values.
    F16,
    /// bf16 queries, keys and values.
    BF16,
    /// fp8 queries, keys and values, with their scales.
    F8E4M3,
    /// Fewer key and value heads than query heads.
    GroupedHeads,
    /// Lengths or offsets given for each sequence.
    SequenceLengths,
    /// Sequences packed along the position axis.
    Ragged,
    /// Causal and window masks: [`Problem::band`].
    Band,
    /// Any other mask: [`Problem::mask`].
    MaskExpression,
    /// Softcap, bias, ALiBi and users' score changes: [`Problem::score`].
    ScoreExpression,
    /// Attention sinks.
    Sinks,
    /// The log-sum-exp output.
    Lse,
    /// Dropout: [`Problem::dropout`].
    Dropout,
    /// The backward pass, with every optional gradient, and every other listed feature but fp8,
    /// pages and quantised keys.
    Backward,
    /// Keys and values in pages: [`Problem::pages`].
    Paged,
    /// fp8 and int8 keys and values under wider queries: [`Problem::kv_scales`].
    QuantisedKeys,
    /// Heads that are switched off, with a full or a compact output: [`Problem::active_heads`].
    InactiveHeads,
    /// [`Append`](crate::Append), to pools of every type and with RoPE.
    Append,
    /// [`copy_pages`](crate::copy_pages).
    CopyPages,
    /// [`merge`](crate::merge).
    Merge,
    /// Choosing blocks by their contents, for approximate attention. Only attn-kit's own backends
    /// can offer it.
    BlockSelection,
}

impl Feature {
    /// The feature that inputs of this type need, if they can be inputs at all.
    #[doc(hidden)]
    pub fn for_inputs(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::F8E4M3 => Some(Self::F8E4M3),
            DType::Bool | DType::I8 | DType::I32 | DType::I64 => None,
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "f8e4m3",
            Self::GroupedHeads => "grouped heads",
            Self::SequenceLengths => "per-sequence lengths",
            Self::Ragged => "ragged batches",
            Self::Band => "causal and window masks",
            Self::MaskExpression => "mask expressions",
            Self::ScoreExpression => "score expressions",
            Self::Sinks => "sinks",
            Self::Lse => "LSE",
            Self::Dropout => "dropout",
            Self::Backward => "the backward pass",
            Self::Paged => "paged keys",
            Self::QuantisedKeys => "quantised keys",
            Self::InactiveHeads => "inactive heads",
            Self::Append => "appending to a pool",
            Self::CopyPages => "copying pages",
            Self::BlockSelection => "block selection",
            Self::Merge => "merging partial results",
        })
    }
}

/// What a backend supports.
///
/// There is no value for "everything": a backend names each feature, so that it refuses one added
/// after it was written instead of ignoring it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Features {
    list: Vec<Feature>,
    max_head_size: usize,
}

impl Features {
    /// These features, with `D` and `Dv` from 1 to `max_head_size`.
    pub fn new(list: impl IntoIterator<Item = Feature>, max_head_size: usize) -> Self {
        Self { list: list.into_iter().collect(), max_head_size }
    }

    /// The features.
    pub fn list(&self) -> &[Feature] {
        &self.list
    }

    /// The largest `D` and `Dv`.
    pub fn max_head_size(&self) -> usize {
        self.max_head_size
    }

    /// Whether the list has this feature.
    pub fn has(&self, feature: Feature) -> bool {
        self.list.contains(&feature)
    }

    /// Refuses, in the name of `backend`, a problem that needs more than this.
    pub fn check(&self, backend: &str, problem: &Problem) -> Result<()> {
        self.check_needs(backend, problem.head_size().max(problem.value_size()), problem.needs())
    }

    pub(crate) fn check_needs(
        &self,
        backend: &str,
        head_size: usize,
        needs: impl IntoIterator<Item = Feature>,
    ) -> Result<()> {
        let refuse = |what| Err(Error::Unsupported { backend: backend.into(), what });
        let limit = self.max_head_size;
        if head_size > limit {
            return refuse(format!("a head size of {head_size} (its limit is {limit})"));
        }
        let lacking = needs.into_iter().filter(|&feature| !self.has(feature));
        let names = Vec::from_iter(lacking.map(|feature| feature.to_string()));
        if names.is_empty() { Ok(()) } else { refuse(names.join(", ")) }
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.list.iter().try_for_each(|feature| write!(f, "{feature}, "))?;
        write!(f, "head sizes up to {}", self.max_head_size)
    }
}
