//! The forward pass's plan, and the kernels of one run.

use std::ptr;
use std::sync::Arc;

use attn_api::backend::{Call, Kernel, Prepared, Problem};
use attn_api::{Hints, Result};
use attn_sparse::schedule::{Splitting, Tiling};
use cudarc::driver::{CudaFunction, CudaStream};

use super::arguments::{Grid, Params, Tensor};
use super::block_mask::{self, BlockMask};
use super::queue::{Queue, Step, Upload, argument};
use super::tensor_maps;
use super::work::{Items, ListEntry, REFINE_BLOCK, Sharing, Work};
use crate::device::Device;
use crate::select::{Family, Pass, Selection, Shape};

/// The fewest keys worth a split of their own.
const FEWEST_SPLIT_KEYS: usize = 128;
const MOST_BLOCKS_ON_Y: usize = 65_535;

/// Threads, as the kernels' launch bounds give them, and dynamic shared memory.
const MERGE_BLOCK: (usize, usize) = (256, 0);
const TRANSPOSE_BLOCK: (usize, usize) = (256, 0);

/// A kernel that has work in this plan.
type Stage = Option<(CudaFunction, Step)>;

struct Forward {
    queue: Queue,
    shape: Shape,
    tiling: Tiling,
    grid: Grid,
    refine: Stage,
    transpose: Stage,
    main: Stage,
    merge: Stage,
    /// How many blocks stay and take item after item, in the family that has them.
    persistent_blocks: Option<u32>,
    partial_rows: u32,
    longest_keys: usize,
    /// Offsets into the upload.
    lists: u64,
    counter: Option<u64>,
    /// Offsets into the workspace, which starts with the partial results.
    refined_lists: u64,
    value_tiles: u64,
}

pub(crate) fn prepare(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &Problem,
    hints: &Hints,
    selection: &Selection,
) -> Result<Prepared> {
    let (variant, tiling) = (&selection.variant, selection.tiling);
    let kernels = device.kernels(variant, Pass::Forward(problem))?;
    let workers = kernels.resident_blocks;
    let min_tiles = FEWEST_SPLIT_KEYS.max(4 * tiling.rows()).div_ceil(tiling.keys());
    let splitting = Splitting::Balanced { items: workers, min_tiles }.following(hints);
    let work = Work::new(problem, variant, &Sharing { tiling, splitting, workers })?;

    let partial_rows = tiling.rows().min(problem.longest_query() * tiling.folded_heads());
    let partial_row_bytes = (problem.value_size().next_multiple_of(2) + 2) * size_of::<f32>();
    let refined_lists = work.partials * partial_rows * partial_row_bytes;
    let value_tiles =
        (refined_lists + work.refined_entries * size_of::<ListEntry>()).next_multiple_of(16);
    let workspace_bytes = value_tiles + work.value_tiles * tiling.keys() * problem.value_size();

    let mut upload = Upload::default();
    let mut stage = |name, items: &Items| -> Result<Stage> {
        (items.count > 0).then(|| Ok((kernels.named(name)?, upload.step(items)))).transpose()
    };
    let is_persistent = variant.family == Family::Wgmma;
    let refiner = if problem.block_mask().is_some() { "refine_blocks" } else { "refine_lists" };
    let forward = Forward {
        shape: variant.shape,
        tiling,
        grid: work.grid,
        refine: stage(refiner, &work.refinements)?,
        transpose: stage("transpose_values", &work.transpositions)?,
        main: stage("forward", &work.main)?,
        merge: stage("merge_parts", &work.merges)?,
        persistent_blocks: is_persistent.then_some(workers.min(work.main.count) as u32),
        partial_rows: partial_rows as u32,
        longest_keys: problem.longest_keys(),
        lists: upload.add(&work.lists),
        counter: (is_persistent && work.main.count > workers).then(|| upload.add(&[0_u32])),
        refined_lists: refined_lists as u64,
        value_tiles: value_tiles as u64,
        queue: upload.finish(stream, problem)?,
    };
    let choice = selection.choice().with_splits(hints.splits().unwrap_or(work.most_parts));
    Ok(Prepared::new(problem, choice, forward).with_workspace(workspace_bytes))
}

impl Kernel for Forward {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let queue = &self.queue;
        let workspace = queue.begin(call.workspace())?;
        let mut params = self.params(&mut call, workspace)?;
        let problem = call.problem();
        let expression = queue.expression(problem, call.tensors(), std::iter::empty())?;

        if let Some((refine, step)) = &self.refine {
            let (listed, refined) =
                (queue.with_items(params, *step), workspace + self.refined_lists);
            let blocks = BlockMask::of(queue, &call)?;
            let (mask, block) = match &blocks {
                Some(blocks) => (argument(blocks), block_mask::REFINE_BLOCK),
                None => (argument(&*expression), REFINE_BLOCK),
            };
            let arguments = [argument(&listed), mask, argument(&refined)];
            queue.launch(refine, [step.count, 1, 1], block, arguments)?;
            params.lists = refined;
        }
        if let Some((transpose, step)) = &self.transpose {
            // One item for each sequence and key head.
            let grid =
                Grid { row_tiles: 1, units: step.count, last_units: 1, splits: 1, ..params.grid };
            let params = queue.with_items(Params { grid, fold: params.group, ..params }, *step);
            let tiles = self.longest_keys.div_ceil(self.tiling.keys()).min(MOST_BLOCKS_ON_Y);
            queue.launch(
                transpose,
                [step.count, tiles as u32, 1],
                TRANSPOSE_BLOCK,
                [argument(&params)],
            )?;
        }
        if let Some((main, step)) = &self.main {
            let maps =
                self.persistent_blocks.map(|_| tensor_maps::encode(problem, &params, self.tiling));
            let (maps, params) = (maps.transpose()?, queue.with_items(params, *step));
            let maps = maps.as_ref().map_or(ptr::null_mut(), argument);
            let blocks = [self.persistent_blocks.unwrap_or(step.count), 1, 1];
            queue.launch(
                main,
                blocks,
                self.shape.block(),
                [argument(&params), argument(&*expression), maps],
            )?;
        }
        if let Some((merge, step)) = &self.merge {
            let blocks = [step.count, self.partial_rows, problem.value_size().div_ceil(32) as u32];
            queue.launch(
                merge,
                blocks,
                MERGE_BLOCK,
                [argument(&queue.with_items(params, *step))],
            )?;
        }
        Ok(())
    }
}

impl Forward {
    fn params(&self, call: &mut Call<'_>, workspace: u64) -> Result<Params> {
        let queue = &self.queue;
        let out = queue.address("out", &call.out().as_view())?;
        let lse = call.lse().map_or(Ok(0), |lse| queue.address("lse", &lse.as_view()))?;
        let problem = call.problem();
        let scale = |n: usize| {
            queue.optional(
                call.input_scales().map(|views| views[n]),
                problem.input_scales().map(|all| &all[n]),
            )
        };
        Ok(Params {
            q: queue.tensor(call.q(), problem.q())?,
            k: queue.tensor(call.k(), problem.k())?,
            v: queue.tensor(call.v(), problem.v())?,
            out: Tensor::new(out, problem.out()),
            lse: problem.lse().map_or_else(Tensor::default, |operand| Tensor::new(lse, operand)),
            sinks: queue.optional(call.sinks(), problem.sinks())?,
            input_scales: [scale(0)?, scale(1)?, scale(2)?],
            lists: queue.uploaded(self.lists),
            partials: workspace,
            value_tiles: workspace + self.value_tiles,
            counter: self.counter.map_or(0, |offset| queue.uploaded(offset)),
            partial_rows: self.partial_rows,
            grid: self.grid,
            ..Params::new(problem, self.tiling)
        })
    }
}
