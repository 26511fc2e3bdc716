//! The kernels that take one class of a forward plan's sequences.

use std::ptr;

use attn_api::backend::{Call, Problem, Sequence};
use attn_api::{Capacity, Hints, Result};
use cudarc::driver::CudaFunction;

use super::arguments::{Grid, Params};
use super::block_mask::{self, BlockMask};
use super::queue::{MOST_BLOCKS_ON_Y, Queue, Step, Upload, argument};
use super::work::{ListEntry, REFINE_BLOCK, Room, Sharing, Work};
use super::{splitting, tensor_maps};
use crate::device::Device;
use crate::select::{Class, Family, Pass, longest_query};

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
    pub(super) class: Class,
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
    refine: Step,
    transpose: Step,
    main: Step,
    merge: Option<Step>,
    /// Offsets into the upload.
    lists: u64,
    counter: Option<u64>,
    arrivals: Option<u64>,
    /// Offsets into the workspace, which starts with the partial results.
    refined_lists: usize,
    value_tiles: usize,
    pub(super) workspace_bytes: usize,
}

impl Part {
    pub(super) fn new(
        device: &Device,
        problem: &Problem,
        hints: &Hints,
        class: Class,
    ) -> Result<Self> {
        let (variant, tiling) = (&class.selection.variant, class.selection.tiling);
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
        let splitting = splitting::choose(problem, hints, &class, workers, device.multiprocessors);
        let sharing = Sharing { tiling, splitting, workers };

        let rows = class.most_rows(longest_query(problem, hints));
        let room = hints.capacity().map(|most| {
            let most = Capacity::new(most.sequences(), rows, most.keys());
            Room::new(problem, variant, &sharing, most)
        });
        let keys = match hints.capacity() {
            Some(most) => most.sequences().saturating_mul(most.keys()),
            None if problem.is_uniform() => problem.sequences().len() * problem.longest_keys(),
            None => problem.sequences().map(|sequence| sequence.kv_len()).sum(),
        };
        let values = if problem.values_in_keys() { 0 } else { problem.value_size() };
        let key_bytes =
            problem.kv_heads() * (problem.head_size() + values) * problem.k().dtype().size();
        Ok(Self {
            evicts_first: keys.saturating_mul(key_bytes) <= MOST_BYTES_EVICTED_FIRST,
            sharing,
            room: room.transpose()?,
            functions,
            is_invariant,
            partial_rows: tiling.rows().min(rows * tiling.folded_heads()),
            longest_keys: hints.capacity().map_or(problem.longest_keys(), |most| most.keys()),
            class,
        })
    }

    fn family(&self) -> Family {
        self.class.selection.variant.family
    }

    /// Schedules its sequences, and gives the most parts that any row's keys are cut into too.
    pub(super) fn lay_out(
        &self,
        problem: &Problem,
        upload: &mut Upload,
    ) -> Result<(Launches, usize)> {
        let variant = &self.class.selection.variant;
        // The closed form splits keys at other places, and so gives other bits.
        let holds = |sequence: &Sequence| self.class.holds(sequence);
        let wanted = (self.is_invariant || !problem.is_uniform()).then_some(&holds as _);
        let mut work = Work::new(problem, variant, &self.sharing, wanted)?;
        let (items, most_parts) = (work.main.count, work.most_parts);
        if let Some(room) = &self.room {
            work.pad(room)?;
        }

        let slot_bytes = self.partial_rows * (problem.value_size().next_multiple_of(4) + 4) * 4;
        let refined_lists = work.partials * slot_bytes;
        let value_tiles =
            (refined_lists + work.refined_entries * size_of::<ListEntry>()).next_multiple_of(16);
        let value_bytes = work.value_tiles * self.sharing.tiling.keys() * problem.value_size();

        // The two ways round differently, so the batch must not decide between them under invariance.
        let likely_parts = work.most_parts.min(self.sharing.workers.div_ceil(problem.kv_heads()));
        let merges_in_place = self.family() == Family::Decode
            && !self.is_invariant
            && work.partials > 0
            && likely_parts * slot_bytes <= MOST_BYTES_MERGED_IN_PLACE;
        let has_counter = self.family() == Family::Wgmma
            && (self.room.is_some() || work.main.count > self.sharing.workers);
        let launches = Launches {
            grid: work.grid,
            refine: upload.step(&work.refinements),
            transpose: upload.step(&work.transpositions),
            main: upload.step(&work.main),
            merge: (!merges_in_place).then(|| upload.step(&work.merges)),
            counter: has_counter.then(|| upload.add(&[0, items as u32])),
            arrivals: merges_in_place.then(|| upload.add(&vec![0_u32; work.partials])),
            lists: upload
                .add_in_room(&work.lists, self.room.as_ref().map_or(0, |room| room.list_entries)),
            refined_lists,
            value_tiles,
            workspace_bytes: value_tiles + value_bytes,
        };
        Ok((launches, most_parts))
    }

    /// Whether spare warps of the main kernel zero the inactive heads.
    pub(super) fn clears_heads(&self, launches: &Launches) -> bool {
        self.family() == Family::Wgmma && launches.main.count > 0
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
        let mut params = Params {
            lists: queue.uploaded(launches.lists),
            value_tiles: workspace + launches.value_tiles as u64,
            counter: uploaded(launches.counter),
            arrivals: uploaded(launches.arrivals),
            partial_rows: self.partial_rows as u32,
            grid: launches.grid,
            evicts_first: self.evicts_first.into(),
            ..params.with_tiling(tiling)
        };

        if let Some(refine) = &self.functions.refine {
            let listed = queue.with_items(params, launches.refine);
            params.lists = workspace + launches.refined_lists as u64;
            let blocks = BlockMask::of(queue, call)?;
            let (mask, block) = match &blocks {
                Some(blocks) => (argument(blocks), block_mask::REFINE_BLOCK),
                None => (argument(expression), REFINE_BLOCK),
            };
            let arguments = [argument(&listed), mask, argument(&params.lists)];
            queue.launch(refine, [launches.refine.count, 1, 1], block, arguments)?;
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
            let block = self.class.selection.variant.shape.block();
            let arguments = [argument(&params), argument(expression), maps];
            queue.launch(&self.functions.main, [blocks, 1, 1], block, arguments)?;
        }
        if let Some(step) = launches.merge.filter(|step| step.count > 0) {
            let strips = problem.value_size().div_ceil(32);
            let rows = MOST_MERGE_BLOCKS.div_ceil(step.count as usize * strips);
            let blocks = [step.count, rows.min(self.partial_rows) as u32, strips as u32];
            let params = queue.with_items(params, step);
            queue.launch(&self.functions.merge, blocks, MERGE_BLOCK, [argument(&params)])?;
        }
        Ok(())
    }
}
