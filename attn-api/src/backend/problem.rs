use std::sync::Arc;

use super::backward::Backward;
use super::heads::ActiveHeads;
use super::sequences::Sequences;
use super::{Band, Dropout, Feature, Sequence};
use crate::ir::{Coord, NodeId, Op, Program};
use crate::{DType, Layout, PageTables, Result, View, ViewMut};

/// What a plan knows of a tensor: everything but its address. It always has four axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    name: &'static str,
    dtype: DType,
    shape: [usize; 4],
    strides: [isize; 4],
    alignment: usize,
}

impl Operand {
    pub(crate) fn of(name: &'static str, view: &View<'_>) -> Self {
        let layout = view.layout();
        Self {
            name,
            dtype: layout.dtype(),
            shape: layout.padded_shape(),
            strides: layout.padded_strides(),
            alignment: view.alignment(),
        }
    }

    /// Its role, such as `k`, for messages.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The step of each axis, in elements. It is 0 on an axis of size 1, so that axis broadcasts.
    pub fn strides(&self) -> [isize; 4] {
        self.strides
    }

    /// A power of two, at most 16, that divides the first element's address in every run.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// The same rows as one batch entry, if the entries follow each other evenly in memory.
    pub(super) fn packed(&self) -> Option<Self> {
        let ([batch, heads, rows, features], [between, by_head, by_row, by_feature]) =
            (self.shape, self.strides);
        let step = if rows == 1 { between } else { by_row };
        let (shape, strides) = ([1, heads, batch * rows, features], [0, by_head, step, by_feature]);
        (batch <= 1 || step.checked_mul(rows as isize) == Some(between)).then_some(Self {
            shape,
            strides,
            ..*self
        })
    }

    /// The layout of its first axes, with the first element at `offset`.
    pub(super) fn layout(&self, axes: usize, offset: usize) -> Result<Layout> {
        Layout::strided(self.dtype, &self.shape[..axes], &self.strides[..axes], offset)
    }

    /// A placeholder for the first axes of this output, aligned just as it is.
    pub(super) fn stand_in(&self, axes: usize) -> Result<ViewMut<'static>> {
        let below = |axis: usize| {
            self.strides[axis].min(0).unsigned_abs() * self.shape[axis].saturating_sub(1)
        };
        let offset = (0..4).map(below).sum::<usize>().next_multiple_of(16)
            + self.alignment / self.dtype.size();
        ViewMut::placeholder(self.layout(axes, offset)?)
    }

    pub(super) fn difference(&self, planned: &Self) -> Option<&'static str> {
        first_true([
            (self.dtype != planned.dtype, "type"),
            (self.shape != planned.shape, "shape"),
            (self.strides != planned.strides, "strides"),
            (self.alignment < planned.alignment, "alignment"),
        ])
    }
}

/// A checked attention problem, in the few terms that a kernel needs.
///
/// For each sequence, query head and row, and each key `j` of [`Band::keys`]:
///
/// 1. `s = scale * dot(q, k[j])`, on inputs multiplied by their [scales](Self::input_scales);
/// 2. `s = score(s)`, if there is a [score program](Self::score);
/// 3. the key is hidden, whatever `s` is, where the [mask program](Self::mask) gives false.
///
/// The output is the softmax of the scores times the values, with the sink, if any, in the
/// denominator only. A row with no weight gives zeros, and its sink or `-inf` as the LSE.
/// [Dropout](Self::dropout) acts on the weights, between the softmax and the values.
#[derive(Clone, Debug)]
pub struct Problem {
    pub(super) q: Operand,
    pub(super) k: Operand,
    pub(super) v: Operand,
    pub(super) out: Operand,
    pub(super) lse: Option<Operand>,
    pub(super) sinks: Option<Operand>,
    pub(super) input_scales: Option<[Operand; 3]>,
    pub(super) kv_scales: Option<[Operand; 2]>,
    pub(super) tensors: Vec<Operand>,
    pub(super) sequences: Sequences,
    pub(super) pages: Option<PageTables>,
    pub(super) values_in_keys: bool,
    pub(super) is_shard: bool,
    pub(super) heads: Option<Arc<ActiveHeads>>,
    pub(super) scale: f32,
    pub(super) band: Band,
    pub(super) score: Option<Program>,
    pub(super) mask: Option<Program>,
    pub(super) block_mask: Option<super::BlockMask>,
    pub(super) dropout: Option<Dropout>,
    pub(super) backward: Option<Arc<Backward>>,
}

impl Problem {
    /// The queries.
    pub fn q(&self) -> &Operand {
        &self.q
    }

    /// The keys: of the queries' type, or fp8 or int8 with [scales](Self::kv_scales).
    pub fn k(&self) -> &Operand {
        &self.k
    }

    /// The values, of the keys' type.
    pub fn v(&self) -> &Operand {
        &self.v
    }

    /// The output: of the queries' type, or f16 or bf16 for fp8.
    pub fn out(&self) -> &Operand {
        &self.out
    }

    /// The f32 log-sum-exp output, indexed as the output is, with one feature.
    pub fn lse(&self) -> Option<&Operand> {
        self.lse.as_ref()
    }

    /// The sink logits, of any float type, as `[1, Hq, 1, 1]`.
    pub fn sinks(&self) -> Option<&Operand> {
        self.sinks.as_ref()
    }

    /// The f32 factors of fp8 queries, keys and values. Each broadcasts to
    /// `[sequences, that tensor's heads, 1, 1]`.
    pub fn input_scales(&self) -> Option<&[Operand; 3]> {
        self.input_scales.as_ref()
    }

    /// The f32 factors of quantised keys and values, indexed as they are, with one feature. An axis
    /// of size 1 broadcasts.
    pub fn kv_scales(&self) -> Option<&[Operand; 2]> {
        self.kv_scales.as_ref()
    }

    /// The page tables, if the keys and values are `[pages, Hkv, page size, _]`. Every id in them
    /// is inside the pool.
    pub fn pages(&self) -> Option<&PageTables> {
        self.pages.as_ref()
    }

    /// The indices of one of a sequence's keys on axes 0 and 2 of the keys, the values and their
    /// scales, paged or not.
    ///
    /// # Panics
    ///
    /// If the key is past the sequence's pages.
    #[inline]
    pub fn key_place(&self, sequence: &Sequence, key: usize) -> (usize, usize) {
        let Some(pages) = &self.pages else {
            return (sequence.kv_batch(), sequence.kv_start() + key);
        };
        let size = pages.page_size();
        (pages.table(sequence.index())[key / size] as usize, key % size)
    }

    /// Whether, in every run, the values are the first features of the keys' own memory.
    pub fn values_in_keys(&self) -> bool {
        self.values_in_keys
    }

    /// The tensors that the score and mask programs read.
    pub fn tensors(&self) -> &[Operand] {
        &self.tensors
    }

    /// The type of the queries, and of the keys and values unless they are quantised.
    pub fn dtype(&self) -> DType {
        self.q.dtype
    }

    /// `Hq`, at least 1.
    pub fn q_heads(&self) -> usize {
        self.q.shape[1]
    }

    /// `Hkv`, at least 1.
    pub fn kv_heads(&self) -> usize {
        self.k.shape[1]
    }

    /// The query heads that share one key and value head.
    pub fn group_size(&self) -> usize {
        self.q_heads() / self.kv_heads()
    }

    /// `D`, at least 1.
    pub fn head_size(&self) -> usize {
        self.q.shape[3]
    }

    /// `Dv`, at least 1.
    pub fn value_size(&self) -> usize {
        self.v.shape[3]
    }

    /// Every sequence, in order. There may be none.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Sequence> + Clone + '_ {
        (0..self.sequences.len()).map(|index| self.sequences.get(index))
    }

    /// One sequence.
    ///
    /// # Panics
    ///
    /// If the batch has no such sequence.
    pub fn sequence(&self, index: usize) -> Sequence {
        self.sequences.get(index)
    }

    /// The most [rows](Sequence::rows) that any sequence has.
    pub fn longest_rows(&self) -> usize {
        self.sequences.longest()[0]
    }

    /// The most keys that any sequence has in use.
    pub fn longest_kv_len(&self) -> usize {
        self.sequences.longest()[1]
    }

    /// The most queries that any sequence has in use.
    pub fn longest_q_len(&self) -> usize {
        let distinct = if self.is_uniform() { 1 } else { usize::MAX };
        self.sequences().take(distinct).map(|sequence| sequence.q_len()).max().unwrap_or(0)
    }

    /// The bytes of one head's key and value together.
    #[doc(hidden)]
    pub fn key_bytes(&self) -> usize {
        let own_values = if self.values_in_keys { 0 } else { self.value_size() };
        self.head_size().saturating_add(own_values).saturating_mul(self.k.dtype.size())
    }

    /// Whether each sequence fills its batch entry, and all have one offset.
    pub fn is_uniform(&self) -> bool {
        matches!(self.sequences, Sequences::Uniform { .. })
    }

    /// The factor on each dot product, between 2^-40 and 2^40. Any other scale, zero or negative
    /// included, is part of the score program, so a kernel may take a row's maximum first.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The causal and window bounds.
    pub fn band(&self) -> Band {
        self.band
    }

    /// The whole score change, giving an f32.
    pub fn score(&self) -> Option<&Program> {
        self.score.as_ref()
    }

    /// The whole mask apart from the band, giving a truth value.
    pub fn mask(&self) -> Option<&Program> {
        self.mask.as_ref()
    }

    /// Whether the mask reads a coordinate for anything but to index an axis that broadcasts.
    pub fn mask_varies_with(&self, coord: Coord) -> bool {
        let nodes = self.mask().map_or(&[][..], Program::nodes);
        let is_coord = |input: NodeId| nodes[input.index()].op == Op::Coord(coord);
        nodes.iter().any(|node| match node.op {
            Op::Load { tensor, index } => {
                let strides = self.tensors[tensor].strides;
                index.into_iter().zip(strides).any(|(input, stride)| stride != 0 && is_coord(input))
            }
            op => op.inputs().any(is_coord),
        })
    }

    /// The dropout, whose seed and rate may change from run to run.
    pub fn dropout(&self) -> Option<&Dropout> {
        self.dropout.as_ref()
    }

    /// The programs of the score change, the mask and dropout, where it has them, each with its name.
    #[doc(hidden)]
    pub fn programs(&self) -> impl Iterator<Item = (&'static str, &Program)> {
        let dropout = self.dropout().map(Dropout::keep);
        let named = [("score", self.score()), ("mask", self.mask()), ("dropout", dropout)];
        named.into_iter().filter_map(|(name, program)| Some((name, program?)))
    }

    /// The features that a backend must list to be given this problem.
    pub fn needs(&self) -> impl Iterator<Item = Feature> + use<> {
        let optional = [
            (self.group_size() > 1, Feature::GroupedHeads),
            (!self.is_uniform(), Feature::SequenceLengths),
            (self.sequences.ragged().contains(&true), Feature::Ragged),
            (!self.band.is_open(), Feature::Band),
            (self.mask.is_some(), Feature::MaskExpression),
            (self.score.is_some(), Feature::ScoreExpression),
            (self.sinks.is_some(), Feature::Sinks),
            (self.lse.is_some(), Feature::Lse),
            (self.dropout.is_some(), Feature::Dropout),
            (self.backward.is_some(), Feature::Backward),
            (self.pages.is_some(), Feature::Paged),
            (self.kv_scales.is_some(), Feature::QuantisedKeys),
            (self.heads.is_some(), Feature::InactiveHeads),
        ];
        let optional = optional.into_iter().filter_map(|(used, feature)| used.then_some(feature));
        Feature::for_inputs(self.dtype()).into_iter().chain(optional)
    }

    fn operands(&self) -> impl Iterator<Item = &Operand> {
        let optional = self.lse.iter().chain(&self.sinks).chain(self.input_scales.iter().flatten());
        let gradients = self.backward.iter().flat_map(|backward| backward.operands());
        let optional = optional.chain(self.kv_scales.iter().flatten());
        let optional = optional.chain(&self.tensors).chain(gradients);
        [&self.q, &self.k, &self.v, &self.out].into_iter().chain(optional)
    }

    /// The first thing that stops a kernel made for `planned` from running this problem, with the
    /// tensor that it concerns.
    pub(crate) fn difference(
        &self,
        planned: &Self,
    ) -> Option<(&'static str, Option<&'static str>)> {
        self.lasting_difference(planned).or_else(|| {
            let option = first_true([
                (self.sequences != planned.sequences, "the lengths or offsets"),
                (self.pages != planned.pages, "the page tables"),
            ]);
            option.map(|what| (what, None))
        })
    }

    /// The first [`difference`](Self::difference) that no update can make up for.
    pub(crate) fn lasting_difference(
        &self,
        planned: &Self,
    ) -> Option<(&'static str, Option<&'static str>)> {
        let storage = |problem: &Self| {
            (problem.sequences.ragged(), problem.pages.is_some(), problem.is_uniform())
        };
        fn structure(program: &Option<Program>) -> Option<impl PartialEq> {
            program.as_ref().map(|program| (program.nodes(), program.tables()))
        }
        fn parameters(program: &Option<Program>) -> Option<impl PartialEq> {
            program.as_ref().map(Program::parameters)
        }
        if self.backward.is_some() != planned.backward.is_some() {
            return Some(("its direction", None));
        }
        let routes = |problem: &Self| problem.backward.as_deref().map(Backward::routes);
        let roles = |problem| Self::operands(problem).map(Operand::name);
        if !roles(self).eq(roles(planned)) {
            return Some(("which tensors it has", None));
        }
        let tensor = self.operands().zip(planned.operands()).find_map(|(operand, planned)| {
            operand.difference(planned).map(|what| (what, Some(operand.name)))
        });
        tensor.or_else(|| {
            let option = first_true([
                (storage(self) != storage(planned), "how the lengths or offsets are given"),
                (self.values_in_keys != planned.values_in_keys, "whether the keys hold the values"),
                (self.is_shard != planned.is_shard, "whether the keys are a shard"),
                (self.heads != planned.heads, "the active heads"),
                (self.band != planned.band, "the causal or window bounds"),
                (structure(&self.score) != structure(&planned.score), "the score change"),
                (structure(&self.mask) != structure(&planned.mask), "the mask"),
                (parameters(&self.mask) != parameters(&planned.mask), "the mask's parameters"),
                (self.dropout.is_some() != planned.dropout.is_some(), "whether it has dropout"),
                (routes(self) != routes(planned), "which slots get gradients"),
            ]);
            option.map(|what| (what, None))
        })
    }
}

fn first_true<const N: usize>(cases: [(bool, &'static str); N]) -> Option<&'static str> {
    cases.into_iter().find_map(|(holds, name)| holds.then_some(name))
}
