//! Plans a selected kernel on a device: schedules it, and uploads what every run shares.

mod arguments;
mod enqueue;
mod tensor_maps;
mod work;

use std::sync::Arc;

use attn_api::backend::{Prepared, Problem};
use attn_api::{DType, Hints, Result};
use attn_sparse::schedule::{Splitting, Tiling};
use cudarc::driver::CudaStream;

use crate::CudaMemory;
use crate::device::{Device, Functions};
use crate::select::{Family, Selection, Shape};
use arguments::Params;
use work::{Items, ListEntry, Sharing, Work};

/// The fewest keys worth a split of their own.
const FEWEST_SPLIT_KEYS: usize = 128;

/// The blocks of one kernel, and the offset of their items in the upload if they are listed.
#[derive(Clone, Copy)]
struct Step {
    count: u32,
    items: Option<u64>,
}

/// A plan's launches.
struct Launches {
    stream: Arc<CudaStream>,
    functions: Arc<Functions>,
    family: Family,
    shape: Shape,
    tiling: Tiling,
    /// With every field that is the same in each run.
    params: Params,
    forward: Step,
    merges: Step,
    refinements: Step,
    transpositions: Step,
    longest_keys: usize,
    upload: Option<CudaMemory>,
    /// Offsets into the upload.
    lists: u64,
    counter: Option<u64>,
    tables: Vec<u64>,
    /// Offsets into the workspace, which starts with the partial results.
    refined_lists: u64,
    value_tiles: u64,
}

/// Lays out the parts of one buffer, each aligned to 16 bytes.
#[derive(Default)]
struct Upload(Vec<u8>);

impl Upload {
    fn add<T: bytemuck::Pod>(&mut self, part: &[T]) -> u64 {
        let offset = self.0.len();
        self.0.extend_from_slice(bytemuck::cast_slice(part));
        self.0.resize(self.0.len().next_multiple_of(16), 0);
        offset as u64
    }

    fn step(&mut self, items: &Items) -> Step {
        Step {
            count: items.count as u32,
            items: (!items.listed.is_empty()).then(|| self.add(&items.listed)),
        }
    }
}

pub(crate) fn prepare(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &Problem,
    hints: &Hints,
    selection: Selection,
) -> Result<Prepared> {
    let (variant, tiling) = (&selection.variant, selection.tiling);
    let functions = device.functions(variant, problem)?;
    let balanced = Splitting::Balanced {
        items: functions.resident_blocks,
        min_tiles: FEWEST_SPLIT_KEYS.max(4 * tiling.rows()).div_ceil(tiling.keys()),
    };
    let splitting = hints.splits().map_or(balanced, Splitting::Always);
    let work = Work::new(
        problem,
        variant,
        &Sharing { tiling, splitting, workers: functions.resident_blocks },
    )?;

    let sequences = || problem.sequences().take(if problem.is_uniform() { 1 } else { usize::MAX });
    let longest_query = sequences().map(|sequence| sequence.rows()).max().unwrap_or(0);
    let partial_rows = tiling.rows().min(longest_query * tiling.folded_heads());
    let partial_row_bytes = (problem.value_size().next_multiple_of(2) + 2) * size_of::<f32>();
    let refined_lists = work.partials * partial_rows * partial_row_bytes;
    let value_tiles =
        (refined_lists + work.refined_entries * size_of::<ListEntry>()).next_multiple_of(16);
    let workspace_bytes = value_tiles + work.value_tiles * tiling.keys() * problem.value_size();

    let mut upload = Upload::default();
    let deals_items =
        variant.family == Family::Wgmma && work.forward.count > functions.resident_blocks;
    let tables =
        problem.score().into_iter().chain(problem.mask()).flat_map(|program| program.tables());
    let launches = Launches {
        stream: stream.clone(),
        functions,
        family: variant.family,
        shape: variant.shape,
        tiling,
        params: shared_params(problem, tiling, &work, partial_rows),
        forward: upload.step(&work.forward),
        merges: upload.step(&work.merges),
        refinements: upload.step(&work.refinements),
        transpositions: upload.step(&work.transpositions),
        longest_keys: sequences().map(|sequence| sequence.kv_len()).max().unwrap_or(0),
        lists: upload.add(&work.lists),
        counter: deals_items.then(|| upload.add(&[0_u32])),
        tables: tables.map(|table| upload.add(table.words())).collect(),
        upload: (!upload.0.is_empty())
            .then(|| CudaMemory::copied(stream, &upload.0))
            .transpose()?,
        refined_lists: refined_lists as u64,
        value_tiles: value_tiles as u64,
    };
    let choice = selection.choice().with_splits(hints.splits().unwrap_or(work.most_parts));
    Ok(Prepared::new(problem, choice, launches).with_workspace(workspace_bytes))
}

fn shared_params(problem: &Problem, tiling: Tiling, work: &Work, partial_rows: usize) -> Params {
    Params {
        item_count: work.forward.count as u32,
        q_heads: problem.q_heads() as u32,
        group: problem.group_size() as u32,
        fold: tiling.folded_heads() as u32,
        fold_bits: tiling.folded_heads().ilog2(),
        lower: problem.band().lower(),
        upper: problem.band().upper(),
        sink_type: match problem.sinks().map(|sinks| sinks.dtype()) {
            Some(DType::F16) => 1,
            Some(DType::BF16) => 2,
            _ => 0,
        },
        partial_rows: partial_rows as u32,
        grid: work.grid,
        ..Params::default()
    }
}
