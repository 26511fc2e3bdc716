//! The kernels that take one class of a forward plan's sequences.

use std::ptr;

use attn_api::backend::{Call, Problem, Sequence};
use attn_api::{Capacity, Hints, Result};
use cudarc::driver::CudaFunction;

use super::arguments::{Grid, Params};
use super::block_mask::BlockMask;
use super::lists::Lists;
use super::queue::{MOST_BLOCKS_ON_Y, Queue, Step, Upload, argument};
use super::work::{Room, Sharing, Work};
use super::{splitting, tensor_maps};
use crate::codegen::FEW_PARTS;
use crate::device::Device;
use crate::select::{Family, Pass, Share};

/// Up to this many bytes, keys that leave L2 first save writing back what it holds. Past it, that hint
/// costs an H100 about 3% of its bandwidth.
const MOST_BYTES_EVICTED_FIRST: usize = 200 << 20;

/// Past this, one block would take longer over a row tile's parts than another launch does.
const MOST_BYTES_MERGED_IN_PLACE: usize = 96 << 10;
/// More blocks than this only cost time, most of all the idle ones of a plan that can be updated.
const MOST_MERGE_BLOCKS: usize = 8192;

/// Threads, as the kernels' launch bounds give them, and dynamic shared memory.
const MERGE_BLOCK: (usize, usize) = (256, 0);
const TRANSPOSE_BLOCK: (usize, usize) = (256, 0);

/// What stays the same when a plan is updated.
pub(super) struct Part {
    pub(super) share: Share,
    sharing: Sharing,
    /// What every update's work is padded to, under a capacity.
    room: Option<Room>,
    functions: Functions,
    is_invariant: bool,
    evicts_first: bool,
    partial_rows: usize,
    longest_keys: usize,
}

struct Functions {
    refine: Option<CudaFunction>,
    transpose: Option<CudaFunction>,
    main: CudaFunction,
    merge: CudaFunction,
    clear: Option<CudaFunction>,
}

/// A part's launches, and where their data lie.
#[derive(PartialEq, Eq)]
pub(super) struct Launches {
    grid: Grid,
    lists: Lists,
    transpose: Step,
    main: Step,
    merge: Option<Step>,
    has_few_parts: bool,
    /// Offsets into the upload.
    counter: Option<u64>,
    arrivals: Option<u64>,
    /// An offset into the workspace, which starts with the partial results and the refined lists.
    value_tiles: usize,
    pub(super) workspace_bytes: usize,
}

impl Part {
    pub(super) fn new(
        device: &Device,
        problem: &Problem,
        hints: &Hints,
        share: Share,
    ) -> Result<Self> {
        let (variant, tiling) = (&share.selection.variant, share.selection.tiling);
        let kernels = device.kernels(variant, Pass::Forward(problem))?;
        let optional = |is_there: bool, name| is_there.then(|| kernels.named(name)).transpose();
        let refiner = if problem.block_mask().is_some() { "refine_blocks" } else { "refine_lists" };
        let functions = Functions {
            refine: optional(variant.refines_lists(), refiner)?,
            transpose: optional(variant.transposes_values(), "transpose_values")?,
            main: kernels.named("forward")?,
            merge: kernels.named("merge_parts")?,
            clear: optional(problem.zeroed_heads().next().is_some(), "clear_heads")?,
        };

        let (workers, is_invariant) = (kernels.resident_blocks, hints.is_batch_invariant());
        let splitting = splitting::choose(problem, hints, &share, workers, device.multiprocessors);
        let sharing = Sharing { tiling, splitting, workers };

        let rows = share.class.most_rows(hints.capacity_for(problem).queries());
        let room = hints.capacity().map(|most| {
            let most = Capacity::new(most.sequences(), rows, most.keys());
            Room::new(problem, variant, &sharing, most)
        });
        let keys = match hints.capacity() {
            Some(most) => most.sequences().saturating_mul(most.keys()),
            None if problem.is_uniform() => problem.sequences().len() * problem.longest_kv_len(),
            None => problem.sequences().map(|sequence| sequence.kv_len()).sum(),
        };
        let read_heads = (0..problem.kv_heads()).filter(|&head| problem.is_kv_active(head));
        let key_bytes = read_heads.count() * problem.key_bytes();
        Ok(Self {
            evicts_first: keys.saturating_mul(key_bytes) <= MOST_BYTES_EVICTED_FIRST,
            sharing,
            room: room.transpose()?,
            functions,
            is_invariant,
            partial_rows: tiling.rows().min(rows * tiling.folded_heads()),
            longest_keys: hints.capacity_for(problem).keys(),
            share,
        })
    }

    fn family(&self) -> Family {
        self.share.selection.variant.family
    }

    /// Schedules its sequences, and gives the most parts that any row's keys are cut into too.
    pub(super) fn lay_out(
        &self,
        problem: &Problem,
        upload: &mut Upload,
    ) -> Result<(Launches, usize)> {
        let variant = &self.share.selection.variant;
        // The closed form splits keys at other places, and so gives other bits.
        let holds = |sequence: &Sequence| self.share.class.holds(sequence);
        let wanted = (self.is_invariant || !problem.is_uniform()).then_some(&holds as _);
        let mut work = Work::new(problem, variant, &self.sharing, wanted)?;
        let (items, most_splits) = (work.main.count, work.most_splits);
        if let Some(room) = &self.room {
            work.pad(room)?;
        }

        let slot_bytes = self.partial_rows * (problem.value_size().next_multiple_of(4) + 4) * 4;
        let mut value_tiles = work.partials * slot_bytes;
        let list_room = self.room.as_ref().map_or(0, |room| room.list_entries);
        let value_bytes = work.value_tiles * self.sharing.tiling.keys() * problem.value_size();

        // The two ways round differently, so the batch must not decide between them under invariance.
        let likely_parts = work.most_splits.min(self.sharing.workers.div_ceil(problem.kv_heads()));
        let merges_in_place = self.family() == Family::Decode
            && !self.is_invariant
            && work.partials > 0
            && likely_parts * slot_bytes <= MOST_BYTES_MERGED_IN_PLACE;
        let has_counter = self.family() == Family::Wgmma
            && (self.room.is_some() || work.main.count > self.sharing.workers);
        let launches = Launches {
            grid: work.grid,
            transpose: upload.step(&work.transpositions),
            main: upload.step(&work.main),
            merge: (!merges_in_place).then(|| upload.step(&work.merges)),
            has_few_parts: work.most_splits <= FEW_PARTS,
            counter: has_counter.then(|| upload.add(&[0, items as u32])),
            arrivals: merges_in_place.then(|| upload.add(&vec![0_u32; work.partials])),
            lists: Lists::new(&work, list_room, upload, &mut value_tiles),
            value_tiles,
            workspace_bytes: value_tiles + value_bytes,
        };
        Ok((launches, most_splits))
    }

    /// Whether the main kernel can zero the inactive heads, with warps that would be waiting.
    pub(super) fn clears_heads(&self, launches: &Launches) -> bool {
        matches!(self.family(), Family::Wgmma | Family::Decode) && launches.main.count > 0
    }

    pub(super) fn clear_heads(&self, queue: &Queue, params: &Params) -> Result<()> {
        const WARPS: u32 = 8;
        let Some(clear) = &self.functions.clear else { return Ok(()) };
        let blocks = [params.cleared_strips.div_ceil(WARPS), 1, 1];
        queue.launch(clear, blocks, (32 * WARPS as usize, 0), [argument(params)])
    }

    /// `params` holds what all the plan's parts share, with the workspace as its `partials`.
    pub(super) fn run(
        &self,
        queue: &Queue,
        call: &Call<'_>,
        launches: &Launches,
        params: Params,
        expression: &[u64],
    ) -> Result<()> {
        let (problem, tiling, workspace) = (call.problem(), self.sharing.tiling, params.partials);
        let uploaded = |offset: Option<u64>| offset.map_or(0, |offset| queue.uploaded(offset));
        let params = Params {
            lists: launches.lists.address(queue, self.functions.refine.is_some(), workspace),
            value_tiles: workspace + launches.value_tiles as u64,
            counter: uploaded(launches.counter),
            arrivals: uploaded(launches.arrivals),
            partial_rows: self.partial_rows as u32,
            grid: launches.grid,
            evicts_first: self.evicts_first.into(),
            ..params.with_tiling(tiling)
        };

        if let Some(refine) = &self.functions.refine {
            let mask = (expression, BlockMask::of(queue, call)?);
            launches.lists.refine(queue, refine, params, mask, workspace)?;
        }
        if let Some(transpose) = &self.functions.transpose {
            // One item for each sequence and key head.
            let (step, units) = (launches.transpose, launches.transpose.count);
            let grid = Grid { row_tiles: 1, units, last_units: 1, splits: 1, ..params.grid };
            let params = queue.with_items(Params { grid, fold: params.group, ..params }, step);
            let tiles = self.longest_keys.div_ceil(tiling.keys()).min(MOST_BLOCKS_ON_Y);
            queue.launch(
                transpose,
                [units, tiles as u32, 1],
                TRANSPOSE_BLOCK,
                [argument(&params)],
            )?;
        }
        if launches.main.count > 0 {
            let params = queue.with_items(params, launches.main);
            let (mut blocks, mut maps) = (launches.main.count, None);
            if self.family() == Family::Wgmma {
                // Its blocks stay, and take item after item.
                blocks = blocks.min(self.sharing.workers as u32);
                maps = Some(tensor_maps::encode(problem, &params, tiling)?);
            }
            let maps = maps.as_ref().map_or(ptr::null_mut(), argument);
            let block = self.share.selection.variant.shape.block();
            let arguments = [argument(&params), argument(expression), maps];
            queue.launch(&self.functions.main, [blocks, 1, 1], block, arguments)?;
        }
        if let Some(step) = launches.merge.filter(|step| step.count > 0) {
            let (rows, size) = (self.partial_rows, problem.value_size());
            let (wanted, strips) = match launches.has_few_parts {
                true => ((rows * size.div_ceil(4)).div_ceil(MERGE_BLOCK.0), 1),
                false => (rows, size.div_ceil(32)),
            };
            let most = MOST_MERGE_BLOCKS.div_ceil(step.count as usize * strips);
            let blocks = [step.count, wanted.min(most) as u32, strips as u32];
            let params = queue.with_items(params, step);
            queue.launch(&self.functions.merge, blocks, MERGE_BLOCK, [argument(&params)])?;
        }
        Ok(())
    }
}
