//! What a selection keeps from one call to the next.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::lists::{KeySlots, Lists, keep_shape};
use super::{SelectionCall, Side, Sizes};
use crate::backend::block_mask::check_block_size;
use crate::backend::validate::expect;
use crate::backend::{Call, Problem};
use crate::{
    Attention, AttentionBackend, DType, Error, Feature, Layout, Result, Tensor, Tensors, View,
    ViewMut, limits,
};

/// How blocks are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rule {
    /// The rows and keys of a block.
    pub block: [usize; 2],
    /// Keys within this distance of a query are always kept.
    pub nearby: usize,
    /// Whether the query heads of a group choose together.
    pub is_by_group: bool,
    pub(super) uses_bounds: bool,
    pub(super) counts_blocks: bool,
    pub(super) target: f32,
}

impl Rule {
    /// Blocks up to a share of the weight that the means of the queries and keys estimate.
    pub fn by_share(share: f32, block: [usize; 2]) -> Result<Self> {
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::option("share", format!("{share} is not from 0 to 1")));
        }
        // Rounding must not end the list early when everything is wanted.
        let target = if share == 1.0 { 2.0 } else { share };
        let (is_by_group, uses_bounds, counts_blocks) = (false, false, false);
        Ok(Self { block, nearby: 0, is_by_group, uses_bounds, counts_blocks, target })
    }

    /// For each query and group of heads, the pages whose keys' bounds allow the highest scores.
    pub fn by_count(pages: usize, page_size: usize) -> Result<Self> {
        if pages == 0 {
            return Err(Error::option("pages", "at least 1 must be kept"));
        }
        let (block, target) = ([1, page_size], pages as f32);
        let (is_by_group, uses_bounds, counts_blocks) = (true, true, true);
        Ok(Self { block, nearby: 0, is_by_group, uses_bounds, counts_blocks, target })
    }
}

/// The key blocks that a problem's masks leave to each block of rows.
#[derive(Clone, Debug, Default)]
pub struct Candidates {
    /// Each row's sequence, first query head and row block, and its part of `runs`.
    pub rows: Vec<([usize; 3], Range<usize>)>,
    /// Ranges of key blocks, rising within each row's part.
    pub runs: Vec<Range<usize>>,
}

/// What the kept key bounds were computed for. Under anything else they are dropped.
#[derive(PartialEq)]
struct Cache {
    head_size: usize,
    active: Vec<bool>,
    /// `None` for a pool of pages.
    sequences: Option<usize>,
}

/// A table that is on the device, and the problem that it serves again, if any.
struct Uploaded {
    lists: Lists,
    table: Tensor,
    serves: Option<Problem>,
}

/// Runs selections under one [`Rule`]. Most programs want attn-kit's `approximate` module, which
/// finds the candidates and owns the mask.
pub struct Selector {
    backend: Arc<dyn AttentionBackend>,
    rule: Rule,
    /// The queries' summaries, the keys' summaries and the logits.
    buffers: [Tensor; 3],
    cache: Option<Cache>,
    /// The keys that each slot's bounds cover.
    known: Vec<u32>,
    last: Option<Uploaded>,
}

type Finder<'f> = &'f dyn Fn(&Problem) -> Result<Candidates>;

impl Selector {
    /// A selector that knows no keys yet.
    pub fn new(backend: &Arc<dyn AttentionBackend>, rule: Rule) -> Result<Self> {
        check_block_size(rule.block)?;
        if !backend.features().has(Feature::BlockSelection) {
            return Err(Error::lacking(backend.name(), Feature::BlockSelection));
        }
        let rule = Rule { nearby: rule.nearby.min(2 * limits::MAX_LENGTH), ..rule };
        let [a, b, c] = [(); 3].map(|()| Tensor::zeros(backend, DType::F32, &[4]));
        let (backend, buffers) = (backend.clone(), [a?, b?, c?]);
        Ok(Self { backend, rule, buffers, cache: None, known: Vec::new(), last: None })
    }

    /// The shape of the booleans that [`select`](Self::select) writes for a call.
    pub fn keep_shape(
        &self,
        attention: &Attention<View<'_>>,
        [q, k]: [View<'_>; 2],
    ) -> Result<[usize; 4]> {
        keep_shape(&self.check(attention, q, k)?.problem, &self.rule)
    }

    /// Enqueues a selection into all of `keep`, and counts the candidates. `candidates` is called
    /// only for a problem unlike the last.
    ///
    /// # Panics
    ///
    /// If a candidate lies outside the problem.
    pub fn select(
        &mut self,
        attention: &Attention<View<'_>>,
        [q, k]: [View<'_>; 2],
        candidates: impl Fn(&Problem) -> Result<Candidates>,
        keep: ViewMut<'_>,
    ) -> Result<u64> {
        let call = self.check(attention, q, k)?;
        self.check_keep(&keep.as_view(), keep_shape(&call.problem, &self.rule)?)?;
        // A problem leaves an unusual scale, such as a negative one, to its score program.
        let scale = attention.options.scale.unwrap_or(call.problem.scale());
        self.run(&call, Some((&candidates, scale)), keep)
    }

    /// Brings the key bounds up to date with a call that chooses nothing, such as a prefill. A rule
    /// that keeps no bounds needs nothing done.
    pub fn observe(
        &mut self,
        attention: &Attention<View<'_>>,
        [q, k]: [View<'_>; 2],
    ) -> Result<()> {
        let call = self.check(attention, q, k)?;
        if self.rule.uses_bounds {
            let mut unused = Tensor::zeros(&self.backend, DType::Bool, &[16])?;
            self.run(&call, None, unused.view_mut())?;
        }
        Ok(())
    }

    /// Drops the key bounds, so that the next call computes them all.
    pub fn forget(&mut self) {
        (self.known, self.last) = (Vec::new(), None);
    }

    fn check<'a>(
        &self,
        attention: &Attention<View<'a>>,
        q: View<'a>,
        k: View<'a>,
    ) -> Result<Call<'a>> {
        if attention.options.block_size.is_some() {
            let reason = "a selection is a block mask, and the options already have one";
            return Err(Error::option("block_mask", reason));
        }
        if attention.options.shard.is_some() {
            let reason =
                "a selection needs all of a sequence's keys, to weigh them against each other";
            return Err(Error::option("key_shard", reason));
        }
        let mut attention = attention.clone();
        attention.options.is_compact = false;
        let layout = q.layout();
        let dtype = if layout.dtype() == DType::F8E4M3 { DType::BF16 } else { layout.dtype() };
        let out = ViewMut::placeholder(Layout::new(dtype, layout.shape())?)?;
        let call = Call::new(&attention, Tensors::new(q, k, k, out))?;
        for (tensor, view) in call.views().filter(|(name, _)| *name != "out") {
            if view.is_placeholder() || !self.backend.reaches(&view) {
                return Err(Error::WrongDevice { tensor, backend: self.backend.name().into() });
            }
        }
        call.problem.pages().map(|pages| self.check_page_size(pages.page_size())).transpose()?;
        Ok(call)
    }

    /// Refuses keys in pages that are not the ones whose bounds it keeps.
    pub fn check_page_size(&self, stored: usize) -> Result<()> {
        let size = self.rule.block[1];
        if self.rule.uses_bounds && stored != size {
            let reason = format!("it is {size}, but the keys are in pages of {stored}");
            return Err(Error::option("page size", reason));
        }
        Ok(())
    }

    fn run(
        &mut self,
        call: &Call<'_>,
        choice: Option<(Finder<'_>, f32)>,
        mut keep: ViewMut<'_>,
    ) -> Result<u64> {
        let (candidates, scale) = choice.unzip();
        let problem = &call.problem;
        let serves = |last: &Uploaded| {
            let planned = last.serves.as_ref().filter(|_| candidates.is_some());
            planned.is_some_and(|planned| problem.difference(planned).is_none())
        };
        // Until the work is enqueued nothing is on record, so a failure only costs a recount.
        let mut known = std::mem::take(&mut self.known);
        let uploaded = match self.last.take().filter(serves) {
            Some(last) => last,
            None => self.upload(problem, candidates, &mut known)?,
        };
        let Uploaded { lists, table, .. } = &uploaded;
        let scales = |side: usize| {
            let of_inputs = call.input_scales().zip(problem.input_scales());
            let of_cache = call.kv_scales().zip(problem.kv_scales()).filter(|_| side == 1);
            let of_cache = of_cache.map(|(views, operands)| (views[0], operands[0]));
            of_inputs.map(|(views, operands)| (views[side], operands[side])).or(of_cache)
        };
        let rows = [(call.q(), *problem.q()), (call.k(), *problem.k())];
        let [queries, keys, logits] = self.buffers.each_mut().map(Tensor::view_mut);
        self.backend.select_blocks(SelectionCall {
            sizes: Sizes { scale: scale.unwrap_or(1.0), ..lists.sizes },
            sides: [0, 1].map(|side| Side {
                rows: rows[side],
                scales: scales(side),
                pools: lists.pools[side],
                active: [lists.sizes.active, lists.kv_active][side],
                planes: [1, lists.sizes.planes][side],
            }),
            words: &lists.words,
            table: table.view(),
            buffers: [queries, keys, logits, keep.reborrow()],
        })?;
        let candidates = lists.candidates;
        (self.known, self.last) = (known, Some(uploaded));
        Ok(candidates)
    }

    fn check_keep(&self, keep: &View<'_>, shape: [usize; 4]) -> Result<()> {
        expect("keep", &keep.layout(), &[DType::Bool], &shape)?;
        let is_aligned = keep.host_ptr().is_some() || keep.alignment() >= 4;
        if keep.layout() != Layout::new(DType::Bool, &shape)? || !is_aligned {
            return Err(Error::tensor(
                "keep",
                "it must be row-major, and on a device aligned to 4 bytes",
            ));
        }
        if keep.is_placeholder() || !self.backend.reaches(keep) {
            return Err(Error::WrongDevice { tensor: "keep", backend: self.backend.name().into() });
        }
        Ok(())
    }

    /// Lists the work, and makes room for it. `known` becomes what it will be afterwards.
    fn upload(
        &mut self,
        problem: &Problem,
        candidates: Option<Finder<'_>>,
        known: &mut Vec<u32>,
    ) -> Result<Uploaded> {
        let cache = Some(Cache {
            head_size: problem.head_size(),
            active: (0..problem.kv_heads()).map(|head| problem.is_kv_active(head)).collect(),
            sequences: problem.pages().is_none().then(|| problem.sequences().len()),
        });
        if std::mem::replace(&mut self.cache, cache) != self.cache {
            known.clear();
        }
        let mut keys = KeySlots::new(problem, &self.rule, known);
        if self.rule.uses_bounds && keys.count > known.len() {
            // Doubling makes the recount that follows cost a constant for each key.
            let pool = problem.pages().map(|_| problem.k().shape()[0]);
            *known = vec![0; pool.unwrap_or(2 * keys.count)];
            keys = KeySlots::new(problem, &self.rule, known);
        }
        let found = candidates.map(|find| find(problem)).transpose()?;
        let lists = Lists::new(problem, &self.rule, &keys, found.as_ref())?;
        for (buffer, floats) in
            self.buffers.iter_mut().zip(lists.floats(keys.count.max(known.len()))?)
        {
            if buffer.layout().len() < floats {
                *buffer = Tensor::zeros(&self.backend, DType::F32, &[floats])?;
            }
        }
        for (&slot, (_, keys)) in keys.stale.iter().filter(|_| self.rule.uses_bounds) {
            known[slot] = keys.len() as u32;
        }
        let words: &[i32] = bytemuck::cast_slice(&lists.words);
        let table = Tensor::from_slice(&self.backend, words, &[words.len()])?;
        let serves = (keys.is_up_to_date && found.is_some()).then(|| problem.clone());
        Ok(Uploaded { lists, table, serves })
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Selector({}: {:?})", self.backend.name(), self.rule)
    }
}
