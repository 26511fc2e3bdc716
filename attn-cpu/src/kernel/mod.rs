//! The forward pass, whose parts the [`backward`] pass shares.
//!
//! A work item is a tile of rows and its key tiles. Scores are held in *lines*: runs of vectors, one
//! for each *step* along the keys. A few lines make a *panel*, which goes through the products and
//! the softmax while it is in the level-1 cache. [`Lanes`] says what a vector's lanes are; only the
//! products differ between its two kinds.

mod ahead;
pub(crate) mod backward;
mod cache;
mod dots;
mod forward;
mod outer;
mod results;
mod softmax;
mod state;

use std::ops::Range;

use attn_api::View;
use attn_api::backend::{Call, Operand, Problem};
use bytemuck::Pod;

use crate::plan::Plan;
use crate::simd::Simd;
use crate::tensor::Input;
use crate::threads;
use results::Results;
pub(crate) use results::partial_len;

/// A tile with no more rows than this puts keys in its lanes.
pub(crate) const FEW_ROWS: usize = 12;

/// What the lanes of a vector of scores are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lanes {
    /// A line is `LANES` rows and a step is one key, so the softmax never looks across lanes.
    Rows,
    /// A line is one row and a step is `LANES` keys, so a few rows waste no lanes.
    Keys,
}

impl Lanes {
    #[inline(always)]
    pub(crate) fn rows_per_line<S: Simd>(self) -> usize {
        if self == Self::Rows { S::LANES } else { 1 }
    }

    #[inline(always)]
    pub(crate) fn keys_per_step<S: Simd>(self) -> usize {
        if self == Self::Keys { S::LANES } else { 1 }
    }

    /// The steps that hold any of the first `keys` keys.
    #[inline(always)]
    pub(crate) fn steps_touching<S: Simd>(self, keys: usize) -> usize {
        if self == Self::Keys { keys.div_ceil(S::LANES) } else { keys }
    }

    /// The steps that the first `keys` keys fill.
    #[inline(always)]
    fn steps_within<S: Simd>(self, keys: usize) -> usize {
        if self == Self::Keys { keys / S::LANES } else { keys }
    }
}

/// One row of a tile.
#[derive(Clone)]
pub(crate) struct Query {
    pub(crate) head: usize,
    /// The head's index in the output, which may be compact.
    out_head: usize,
    /// Its index in its sequence.
    pub(crate) row: usize,
    /// The keys that the band leaves it.
    keys: Range<usize>,
}

/// Lines of vectors, `stride` apart.
struct Lines<'a, V> {
    vectors: &'a mut [V],
    stride: usize,
}

impl<V> Lines<'_, V> {
    #[inline(always)]
    fn line(&mut self, line: usize) -> &mut [V] {
        &mut self.vectors[line * self.stride..][..self.stride]
    }

    /// Where each of the first `N` lines starts, after checking that it has `len` values of `T`.
    #[inline(always)]
    fn starts<T: Pod, const N: usize>(&self, len: usize) -> [*const T; N]
    where
        V: Pod,
    {
        let last: &[T] = bytemuck::cast_slice(&self.vectors[(N - 1) * self.stride..]);
        assert!(len <= last.len());
        let mut starts = [std::ptr::null(); N];
        for (line, start) in starts.iter_mut().enumerate() {
            *start = self.vectors.as_ptr().wrapping_add(line * self.stride).cast();
        }
        starts
    }

    /// The part from this line and this step on.
    #[inline(always)]
    fn from(&mut self, line: usize, step: usize) -> Lines<'_, V> {
        Lines { vectors: &mut self.vectors[line * self.stride + step..], stride: self.stride }
    }
}

/// What every thread of one run shares.
struct Job<'a> {
    problem: &'a Problem,
    plan: &'a Plan,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    input_scales: Option<[Input<'a>; 3]>,
    kv_scales: Option<[Input<'a>; 2]>,
    /// What the programs read.
    tensors: Vec<Input<'a>>,
    results: Results<'a>,
}

impl<'a> Job<'a> {
    fn new(call: &'a mut Call<'_>, plan: &'a Plan) -> Self {
        let results = Results::new(call, plan);
        let (call, problem) = (results.call(), results.call().problem());
        let tensors = call.tensors().iter().zip(problem.tensors());
        Self {
            problem,
            plan,
            q: Input::new(call.q(), problem.q()),
            k: Input::new(call.k(), problem.k()),
            v: Input::new(call.v(), problem.v()),
            input_scales: call.input_scales().zip(problem.input_scales()).map(inputs),
            kv_scales: call.kv_scales().zip(problem.kv_scales()).map(inputs),
            tensors: tensors.map(|(&view, operand)| Input::new(view, operand)).collect(),
            results,
        }
    }
}

fn inputs<'a, const N: usize>((views, operands): ([View<'a>; N], &[Operand; N])) -> [Input<'a>; N] {
    std::array::from_fn(|index| Input::new(views[index], &operands[index]))
}

pub(crate) fn run<S: Simd>(simd: S, plan: &Plan, mut call: Call<'_>) {
    let job = Job::new(&mut call, plan);
    threads::share(plan.queue_len(), plan.threads, &|queue| forward::work(simd, &job, queue));
}
