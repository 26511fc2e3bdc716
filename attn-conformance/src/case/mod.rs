//! One attention problem, with its data, in host memory.

mod file;
mod header;
mod pitfalls;
mod random;
mod save;
mod serving;
mod stored;
mod training;

use std::fmt;
use std::sync::Arc;

use attn_api::backend::Problem;
use attn_api::expr::{Coords, F32, Slot};
use attn_api::{Attention, DType, Layout, SparseMask, Tensors, View, ViewMut};

pub use file::case_files;
pub use random::Shape;
pub(crate) use random::normal;
pub(crate) use serving::{Paging, largest_code};
pub(crate) use training::{Trained, no_d_out};

use crate::reference::Dropout;
use crate::storage::Storage;
use crate::{HostTensor, Result};

/// Where a score is, in plain numbers. Each field means what its method on [`Coords`] does.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Position {
    /// The sequence's index in the batch.
    pub batch: i64,
    /// The query head.
    pub head: i64,
    /// The key and value head.
    pub kv_head: i64,
    /// The query's position among the keys: its row plus the sequence's offset.
    pub q: i64,
    /// The query's index in its sequence.
    pub row: i64,
    /// The key's index in its sequence.
    pub kv: i64,
    /// The number of queries in the sequence.
    pub q_len: i64,
    /// The number of keys in the sequence.
    pub kv_len: i64,
}

type Predicate = Arc<dyn Fn(Position) -> bool + Send + Sync>;
type Place = Arc<dyn Fn(Position) -> usize + Send + Sync>;

/// A score change in plain Rust.
#[derive(Clone)]
pub(crate) struct ScoreChange {
    /// Of the score, and the entry that it reads.
    pub(crate) apply: Arc<dyn Fn(f64, f64, Position) -> f64 + Send + Sync>,
    /// Which of the case's tables it reads, and at which row-major place.
    pub(crate) reads: Option<(usize, Place)>,
}

impl ScoreChange {
    pub(crate) fn new(plain: impl Fn(f64, Position) -> f64 + Send + Sync + 'static) -> Self {
        Self { apply: Arc::new(move |score, _, at| plain(score, at)), reads: None }
    }
}

/// One problem in host memory: tensors, options, and perhaps expected values. Cloning it is cheap.
///
/// The options mean what they do on [`Attention`], and are checked when the case is run.
#[derive(Clone)]
#[must_use]
pub struct Case {
    pub(crate) q: HostTensor,
    pub(crate) k: HostTensor,
    pub(crate) v: HostTensor,
    pub(crate) out_dtype: DType,
    pub(crate) wants_lse: bool,
    pub(crate) options: Options,
    /// The masks, score changes and slots, as backends get them.
    pub(crate) traced: Attention<HostTensor>,
    /// The same masks, as the reference gets them.
    pub(crate) predicates: Vec<Predicate>,
    /// The same score changes, as the reference gets them.
    pub(crate) score_changes: Vec<ScoreChange>,
    /// The trainable tensors that the score changes read.
    pub(crate) tables: Vec<(Slot<f32>, HostTensor)>,
    /// Whether the backward pass leaves out the bias, the sinks and the tables.
    pub(crate) has_frozen_options: bool,
    /// By role. Tensors that are not listed are packed.
    pub(crate) storage: Vec<(&'static str, Storage)>,
    /// Whether a row's scores are all either equal or far apart, so that rounding them is harmless.
    pub(crate) has_separate_scores: bool,
    /// How a file shaped the sinks, and so wants their gradient.
    pub(crate) saved_sinks_shape: Option<Vec<usize>>,
    pub(crate) expected: Vec<(&'static str, HostTensor)>,
}

/// The named options, kept as plain data for the reference.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) scale: Option<f32>,
    pub(crate) softcap: Option<f32>,
    pub(crate) alibi: Option<Vec<f32>>,
    pub(crate) causal: bool,
    pub(crate) window_left: Option<i64>,
    pub(crate) window_right: Option<i64>,
    pub(crate) q_lens: Option<Vec<usize>>,
    pub(crate) kv_lens: Option<Vec<usize>>,
    /// One for the whole batch, or one for each sequence.
    pub(crate) q_offsets: Option<Vec<i64>>,
    pub(crate) q_bounds: Option<Vec<usize>>,
    pub(crate) kv_bounds: Option<Vec<usize>>,
    pub(crate) bias: Option<HostTensor>,
    pub(crate) mask: Option<HostTensor>,
    pub(crate) key_padding: Option<HostTensor>,
    pub(crate) sinks: Option<HostTensor>,
    pub(crate) input_scales: Option<[HostTensor; 3]>,
    pub(crate) kv_scales: Option<[HostTensor; 2]>,
    pub(crate) paging: Option<Paging>,
    pub(crate) has_values_in_keys: bool,
    pub(crate) active_heads: Option<Vec<bool>>,
    pub(crate) is_compact: bool,
    pub(crate) dropout: Option<Dropout>,
    pub(crate) d_out: Option<HostTensor>,
    pub(crate) d_lse: Option<HostTensor>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $field:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.options.$field = Some($value.to_owned());
            self
        }
    )*};
}

impl Case {
    /// Plain attention on `q` `[B, Hq, Lq, D]`, `k` `[B, Hkv, Lk, D]` and `v` `[B, Hkv, Lk, Dv]`.
    /// fp8 inputs give bf16.
    pub fn new(q: HostTensor, k: HostTensor, v: HostTensor) -> Self {
        Self {
            out_dtype: if q.dtype() == DType::F8E4M3 { DType::BF16 } else { q.dtype() },
            q,
            k,
            v,
            wants_lse: true,
            options: Options::default(),
            traced: Attention::new(),
            predicates: Vec::new(),
            score_changes: Vec::new(),
            tables: Vec::new(),
            has_frozen_options: false,
            storage: Vec::new(),
            has_separate_scores: false,
            saved_sinks_shape: None,
            expected: Vec::new(),
        }
    }

    setters! {
        /// See [`Attention::scale`].
        scale(scale: f32) => scale;
        /// See [`Attention::softcap`].
        softcap(cap: f32) => softcap;
        /// See [`Attention::alibi`].
        alibi(slopes: &[f32]) => alibi;
        /// See [`Attention::window_left`].
        window_left(left: i64) => window_left;
        /// See [`Attention::window_right`].
        window_right(right: i64) => window_right;
        /// See [`Attention::q_lens`].
        q_lens(lens: &[usize]) => q_lens;
        /// See [`Attention::kv_lens`].
        kv_lens(lens: &[usize]) => kv_lens;
        /// See [`Attention::q_offsets`]. A single offset serves the whole batch.
        q_offsets(offsets: &[i64]) => q_offsets;
        /// See [`Attention::ragged_queries`].
        ragged_queries(bounds: &[usize]) => q_bounds;
        /// See [`Attention::ragged_keys`].
        ragged_keys(bounds: &[usize]) => kv_bounds;
        /// See [`Attention::bias`].
        bias(bias: HostTensor) => bias;
        /// See [`Attention::mask_tensor`].
        mask_tensor(keep: HostTensor) => mask;
        /// See [`Attention::key_padding`].
        key_padding(keep: HostTensor) => key_padding;
        /// See [`Attention::sinks`].
        sinks(logits: HostTensor) => sinks;
        /// See [`Attention::input_scales`]. They are in the order `q`, `k`, `v`.
        #[doc(hidden)]
        input_scales(scales: [HostTensor; 3]) => input_scales;
        /// See [`Attention::active_heads`].
        active_heads(active: &[bool]) => active_heads;
        /// Adds a backward pass, with this gradient arriving at the output. It gives the gradients
        /// of `q`, `k` and `v`, and of the bias and the sinks if there are any.
        d_out(gradient: HostTensor) => d_out;
        /// The f32 `[B, Hq, Lq]` gradient that arrives at the LSE, beside [`d_out`](Self::d_out).
        d_lse(gradient: HostTensor) => d_lse;
    }

    /// See [`Attention::causal`].
    pub fn causal(mut self) -> Self {
        self.options.causal = true;
        self
    }

    /// See [`Attention::window`].
    pub fn window(self, left: i64, right: i64) -> Self {
        self.window_left(left).window_right(right)
    }

    /// Adds a mask. Backends get `mask`, and the reference gets `keeps`, which says the same in
    /// plain Rust.
    pub fn mask(
        mut self,
        mask: impl SparseMask,
        keeps: impl Fn(Position) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.traced = self.traced.mask(mask);
        self.predicates.push(Arc::new(keeps));
        self
    }

    /// Adds a score change. Backends get `traced`, and the reference gets `plain`, which says the
    /// same in plain Rust and is continuous in the score. The reference differentiates `plain`
    /// numerically, so it must compute in f64.
    pub fn score(
        mut self,
        traced: impl for<'t> FnOnce(F32<'t>, Coords<'t>) -> F32<'t>,
        plain: impl Fn(f64, Position) -> f64 + Send + Sync + 'static,
    ) -> Self {
        self.traced = self.traced.score(traced);
        self.score_changes.push(ScoreChange::new(plain));
        self
    }

    /// Stores `q`, `k`, `v`, the output and their gradients as `[B, L, H, D]`, as a model's
    /// projections do.
    #[doc(hidden)]
    pub fn position_major(self) -> Self {
        self.stored(&["q", "k", "v", "out", "d_out", "dq", "dk", "dv"], Storage::Swapped(1, 2))
    }

    /// Asks for the output alone.
    #[doc(hidden)]
    pub fn without_lse(mut self) -> Self {
        self.wants_lse = false;
        self
    }

    pub(crate) fn stored(mut self, roles: &[&'static str], storage: Storage) -> Self {
        self.storage.extend(roles.iter().map(|&role| (role, storage)));
        self
    }

    pub(crate) fn storage_of(&self, role: &str) -> Storage {
        let listed = self.storage.iter().rfind(|(name, _)| *name == role);
        listed.map_or(Storage::Packed, |&(_, storage)| storage)
    }

    pub(crate) fn out_shape(&self) -> [usize; 4] {
        let [batch, heads, rows, _] = self.q.four_axes();
        [batch, self.out_head(heads), rows, self.v.four_axes()[3]]
    }

    /// The options, over keys that are not yet in pages.
    pub(crate) fn attention(&self) -> Attention<HostTensor> {
        let (options, mut attention) = (&self.options, self.traced.clone());
        macro_rules! pass_on {
            ($($field:expr => $setter:ident),* $(,)?) => {$(
                if let Some(value) = $field {
                    attention = attention.$setter(value);
                }
            )*};
        }
        pass_on! {
            options.scale => scale,
            options.softcap => softcap,
            options.window_left => window_left,
            options.window_right => window_right,
            &options.alibi => alibi,
            &options.q_lens => q_lens,
            &options.kv_lens => kv_lens,
            &options.q_bounds => ragged_queries,
            &options.kv_bounds => ragged_keys,
            &options.bias => bias,
            &options.mask => mask_tensor,
            &options.key_padding => key_padding,
            &options.sinks => sinks,
            &options.active_heads => active_heads,
        }
        if let Some([k, v]) = &options.kv_scales {
            attention = attention.kv_scales(k, v);
        }
        if options.is_compact {
            attention = attention.compact_output();
        }
        if let Some([q, k, v]) = &options.input_scales {
            attention = attention.input_scales(q, k, v);
        }
        if let Some(Dropout { rate, seed }) = options.dropout {
            attention = attention.dropout(rate, seed);
        }
        attention = match options.q_offsets.as_deref() {
            None => attention,
            Some(&[offset]) => attention.q_offset(offset),
            Some(offsets) => attention.q_offsets(offsets),
        };
        if options.causal { attention.causal() } else { attention }
    }

    /// Has attn-api check and lower the case.
    pub(crate) fn problem(&self) -> Result<Problem> {
        Ok(self.lower(&self.attention())?.0)
    }

    /// The problem, and the tensors that its programs read.
    pub(crate) fn lower<'a>(
        &'a self,
        attention: &'a Attention<HostTensor>,
    ) -> Result<(Problem, Vec<View<'a>>)> {
        self.check_arriving_gradients()?;
        let attention = attention.try_map(|_, tensor| Result::<_>::Ok(tensor.view()))?;
        let out = ViewMut::placeholder(Layout::new(self.out_dtype, &self.out_shape())?)?;
        let tensors = Tensors::new(self.q.view(), self.k.view(), self.v.view(), out);
        Ok(Problem::with_tensors(&attention, tensors)?)
    }
}

impl fmt::Debug for Case {
    /// One line with the tensors and the options in use.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "q {:?}, k {:?}, v {:?}", self.q, self.k, self.v)?;
        macro_rules! show {
            ($($field:ident),*) => {$(
                if let Some(value) = &self.options.$field {
                    write!(f, ", {} {:.100}", stringify!($field), format!("{value:?}"))?;
                }
            )*};
        }
        show!(scale, softcap, alibi, window_left, window_right, q_lens, kv_lens, q_offsets);
        show!(q_bounds, kv_bounds, bias, mask, key_padding, sinks, input_scales);
        show!(kv_scales, paging, active_heads, dropout, d_out, d_lse);
        let flags = [
            (self.options.causal, "causal"),
            (self.options.has_values_in_keys, "values in keys"),
            (self.options.is_compact, "a compact output"),
            (!self.predicates.is_empty(), "a mask expression"),
            (!self.score_changes.is_empty(), "a score expression"),
        ];
        flags.iter().filter(|flag| flag.0).try_for_each(|(_, name)| write!(f, ", {name}"))?;
        self.storage.iter().try_for_each(|(role, storage)| write!(f, ", {role} {storage:?}"))
    }
}
