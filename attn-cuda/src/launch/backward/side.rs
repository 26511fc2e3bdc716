//! One of the backward pass's main kernels, with its items.

use std::ptr;

use attn_api::Result;
use attn_api::backend::BackwardProblem;
use cudarc::driver::CudaFunction;
use cudarc::driver::sys::CUtensorMap;

use super::arguments::Gradients;
use super::items;
use crate::codegen::Variant;
use crate::device::Kernels;
use crate::launch::arguments::Params;
use crate::launch::lists::Lists;
use crate::launch::queue::{Queue, Step, Upload, argument};
use crate::launch::tensor_maps::encode_one;
use crate::launch::work::check_counts;
use crate::select::{Family, Shape};

/// What all the kernels of one run are given.
pub(super) struct Run<'a> {
    pub(super) queue: &'a Queue,
    pub(super) problem: &'a BackwardProblem,
    pub(super) params: Params,
    pub(super) expression: &'a [u64],
    pub(super) gradients: Gradients,
    pub(super) workspace: u64,
}

pub(super) struct Side {
    function: CudaFunction,
    shape: Shape,
    holds_keys: bool,
    items: Step,
    /// How many blocks stay and take item after item, in the family that has them.
    persistent_blocks: Option<u32>,
    lists: Lists,
    /// An offset into the upload.
    counter: u64,
    refine: Option<CudaFunction>,
}

impl Side {
    /// Adds its share to the upload and the workspace.
    pub(super) fn new(
        problem: &BackwardProblem,
        variant: &Variant,
        kernels: &Kernels,
        upload: &mut Upload,
        workspace_bytes: &mut usize,
    ) -> Result<Self> {
        let (holds_keys, workers) = (variant.holds_keys(), kernels.resident_blocks);
        let work = match holds_keys {
            true => items::of_keys(problem, variant, workers)?,
            false => items::of_queries(problem, variant, workers)?,
        };
        check_counts([work.main.listed.len(), work.lists.len(), work.refined_entries])?;
        let refine = variant.refines_lists().then(|| kernels.named("refine_lists")).transpose()?;
        let is_persistent = variant.family == Family::Wgmma;
        Ok(Self {
            function: kernels.named("backward")?,
            shape: variant.shape,
            holds_keys,
            items: upload.step(&work.main),
            persistent_blocks: is_persistent.then_some(workers.min(work.main.count) as u32),
            lists: Lists::new(&work, 0, upload, workspace_bytes),
            counter: upload.add(&[0_u32]),
            refine,
        })
    }

    pub(super) fn has_items(&self) -> bool {
        self.items.count > 0
    }

    pub(super) fn refine(&self, run: &Run<'_>) -> Result<()> {
        let Some(refine) = &self.refine else { return Ok(()) };
        self.lists.refine(run.queue, refine, run.params, (run.expression, None), run.workspace)
    }

    /// Launches a kernel that has one block for each of this side's items.
    pub(super) fn launch_for_each_item(
        &self,
        function: &CudaFunction,
        block: (usize, usize),
        run: &Run<'_>,
    ) -> Result<()> {
        let params = self.params(run);
        let arguments = [argument(&params), argument(run.expression), argument(&run.gradients)];
        run.queue.launch(function, [self.items.count, 1, 1], block, arguments)
    }

    /// The sides need nothing from each other, so one that `follows_another` may start under it.
    pub(super) fn launch(&self, run: &Run<'_>, follows_another: bool) -> Result<()> {
        let params = self.params(run);
        let maps = self.persistent_blocks.map(|_| self.tensor_maps(run)).transpose()?;
        let maps = maps.as_ref().map_or(ptr::null_mut(), argument);
        let arguments =
            [argument(&params), argument(run.expression), argument(&run.gradients), maps];
        let blocks =
            [self.persistent_blocks.unwrap_or(self.items.count), self.shape.slices as u32, 1];
        let overlaps = follows_another && self.persistent_blocks.is_some();
        run.queue.launch_or_overlap(&self.function, blocks, self.shape.block(), arguments, overlaps)
    }

    fn params(&self, run: &Run<'_>) -> Params {
        let lists = self.lists.address(run.queue, self.refine.is_some(), run.workspace);
        let params = Params { lists, counter: run.queue.uploaded(self.counter), ..run.params };
        run.queue.with_items(params, self.items)
    }

    /// Q, d_out, K and V. Each warpgroup's held rows are a box.
    fn tensor_maps(&self, run: &Run<'_>) -> Result<[CUtensorMap; 4]> {
        let (problem, params, streamed) = (run.problem, &run.params, self.shape.keys);
        let (queries, keys) = if self.holds_keys { (streamed, 64) } else { (64, streamed) };
        Ok([
            encode_one(problem.q(), params.q.address, 1, queries)?,
            encode_one(problem.d_out(), run.gradients.d_out.address, 1, queries)?,
            encode_one(problem.k(), params.k.address, 1, keys)?,
            encode_one(problem.v(), params.v.address, 1, keys)?,
        ])
    }
}
