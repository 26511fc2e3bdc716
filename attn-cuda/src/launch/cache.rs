//! Append, page copy and merge. The structures mirror `cache.cu`.

use std::sync::Arc;

use attn_api::backend::{
    AppendCall, AppendProblem, CopyCall, CopyProblem, MergeCall, MergeProblem, Operand,
    OperationKernel, PreparedOperation, Update,
};
use attn_api::internal::check_room;
use attn_api::{DType, Pairing, Result, View};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaFunction, CudaStream};

use super::arguments::{Tensor, type_code};
use super::queue::{MOST_BLOCKS_ON_Y, Queue, Upload, argument};
use super::work::check_indices;
use crate::codegen;
use crate::device::Device;

/// A warp takes one row.
const BLOCK_WARPS: usize = 8;
/// The features that a lane takes at a time. The last batch reaches past a row's end.
const HELD: usize = 4;
const BLOCK: (usize, usize) = (32 * BLOCK_WARPS, 0);

/// A tensor with its type. A null address stands for an absent one.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Rows {
    tensor: Tensor,
    dtype: u32,
    padding: u32,
}

impl Rows {
    fn new(queue: &Queue, view: View<'_>, operand: &Operand) -> Result<Self> {
        Self::optional(queue, Some(view), Some(operand))
    }

    fn optional(queue: &Queue, view: Option<View<'_>>, operand: Option<&Operand>) -> Result<Self> {
        let dtype = type_code(operand.map_or(DType::F32, Operand::dtype));
        Ok(Self { tensor: queue.optional(view, operand)?, dtype, padding: 0 })
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Write {
    source: Rows,
    target: Rows,
    scales: Rows,
    heads: u32,
    features: u32,
    is_pooled: u32,
    is_rotated: u32,
    computes_scales: u32,
    padding: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct AppendParams {
    writes: [Write; 3],
    slots: u64,
    cos_sin: u64,
    tokens: u32,
    positions: u32,
    all_heads: u32,
    page_size: u32,
    rotary_start: u32,
    pairs: u32,
    pairs_neighbours: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CopyParams {
    pool: Rows,
    copies: u64,
    heads: u32,
    features: u32,
    width: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MergeParams {
    outs: [Rows; 2],
    lses: [Rows; 2],
    out: Rows,
    lse: Rows,
    rows: u32,
    heads: u32,
    positions: u32,
    features: u32,
}

fn function(device: &Device, name: &str) -> Result<CudaFunction> {
    device.module("cache", codegen::CACHE_SOURCE)?.named(name)
}

fn blocks_for(rows: usize) -> [u32; 3] {
    [rows.div_ceil(BLOCK_WARPS) as u32, 1, 1]
}

struct Append {
    queue: Queue,
    function: CudaFunction,
    /// Offsets into the upload: of the slots, and of the angles.
    places: [u64; 2],
    all_heads: usize,
}

fn append_upload(problem: &AppendProblem) -> Result<(Upload, [u64; 2])> {
    let mut upload = Upload::default();
    let cos_sin = problem.rotation().map_or(&[][..], |rotation| rotation.cos_sin());
    // The upload doubles as it grows, and an update copies it.
    check_room(size_of_val(problem.slots()) + size_of_val(cos_sin), 3)?;
    let places = [upload.add(problem.slots()), upload.add(cos_sin)];
    Ok((upload, places))
}

pub(crate) fn prepare_append(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &AppendProblem,
) -> Result<PreparedOperation<AppendProblem>> {
    let sources = || problem.writes().iter().map(|write| write.source().shape());
    let all_heads: usize = sources().map(|shape| shape[1]).sum();
    let widest = sources().map(|shape| shape[3]).max().unwrap_or(0);
    check_indices(
        "the number of rows or features to append",
        [problem.tokens().saturating_mul(all_heads), widest + 32 * HELD],
    )?;
    let (upload, places) = append_upload(problem)?;
    let (queue, function) = (upload.into_queue(stream)?, function(device, "append")?);
    Ok(PreparedOperation::new(problem, Append { queue, function, places, all_heads }))
}

impl OperationKernel<AppendProblem> for Append {
    fn run(&mut self, mut call: AppendCall<'_>) -> Result<()> {
        let (queue, problem) = (&self.queue, call.problem().clone());
        queue.begin(None)?;
        let rotation = problem.rotation();
        let mut params = AppendParams {
            slots: queue.uploaded(self.places[0]),
            cos_sin: queue.uploaded(self.places[1]),
            tokens: problem.tokens() as u32,
            positions: problem.writes()[0].source().shape()[2] as u32,
            all_heads: self.all_heads as u32,
            page_size: problem.page_size() as u32,
            rotary_start: rotation.map_or(0, |rotation| rotation.start() as u32),
            pairs: rotation.map_or(0, |rotation| rotation.width() as u32 / 2),
            pairs_neighbours: rotation.is_some_and(|r| r.pairing() == Pairing::Neighbours).into(),
            ..AppendParams::default()
        };
        for (n, (write, views)) in problem.writes().iter().zip(call.writes()).enumerate() {
            let computed = views.computed_scales.as_ref().map(|scales| scales.as_view());
            params.writes[n] = Write {
                source: Rows::new(queue, views.source, write.source())?,
                target: Rows::new(queue, views.target.as_view(), write.target())?,
                scales: Rows::optional(queue, computed.or(views.fixed_scales), write.scales())?,
                heads: write.source().shape()[1] as u32,
                features: write.source().shape()[3] as u32,
                is_pooled: write.is_pooled().into(),
                is_rotated: write.is_rotated().into(),
                computes_scales: write.computes_scales().into(),
                padding: 0,
            };
        }
        let blocks = blocks_for(problem.tokens() * self.all_heads);
        queue.launch(&self.function, blocks, BLOCK, [argument(&params)])
    }

    fn update(&mut self, problem: &AppendProblem) -> Result<Update> {
        self.queue.rewrite(&append_upload(problem)?.0).map(|()| Update::Done)
    }
}

pub(crate) fn prepare_copy(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &CopyProblem,
) -> Result<PreparedOperation<CopyProblem>> {
    let [_, heads, _, features] = problem.pool().shape();
    check_indices(
        "the number of pages, heads or features to copy",
        [problem.copies().len(), heads, features],
    )?;
    let copies =
        Vec::from_iter(problem.copies().iter().map(|c| [c.source(), c.target(), c.slots()]));
    let mut upload = Upload::default();
    let place = upload.add(&copies);
    let (queue, function) = (upload.into_queue(stream)?, function(device, "copy_pages")?);
    let blocks = [copies.len(), heads.min(MOST_BLOCKS_ON_Y), 1].map(|n| n as u32);
    let run = move |mut call: CopyCall<'_>| {
        queue.begin(None)?;
        let pool = *call.problem().pool();
        let params = CopyParams {
            pool: Rows::new(&queue, call.pool().as_view(), &pool)?,
            copies: queue.uploaded(place),
            heads: heads as u32,
            features: features as u32,
            width: pool.dtype().size() as u32,
            padding: 0,
        };
        queue.launch(&function, blocks, BLOCK, [argument(&params)])
    };
    Ok(PreparedOperation::new(problem, run))
}

pub(crate) fn prepare_merge(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &MergeProblem,
) -> Result<PreparedOperation<MergeProblem>> {
    let [batch, heads, positions, features] = problem.out().shape();
    let rows = batch.saturating_mul(heads).saturating_mul(positions);
    check_indices("the number of rows or features to merge", [rows, features + 32 * HELD])?;
    let (queue, function) = (Upload::default().into_queue(stream)?, function(device, "merge")?);
    let run = move |mut call: MergeCall<'_>| {
        queue.begin(None)?;
        let (problem, parts) = (call.problem().clone(), call.parts());
        let part =
            |n: usize, role: usize| Rows::new(&queue, parts[n][role], &problem.parts()[n][role]);
        let params = MergeParams {
            outs: [part(0, 0)?, part(1, 0)?],
            lses: [part(0, 1)?, part(1, 1)?],
            out: Rows::new(&queue, call.out().as_view(), problem.out())?,
            lse: Rows::optional(
                &queue,
                call.lse().as_ref().map(|lse| lse.as_view()),
                problem.lse(),
            )?,
            rows: rows as u32,
            heads: heads as u32,
            positions: positions as u32,
            features: features as u32,
        };
        queue.launch(&function, blocks_for(rows), BLOCK, [argument(&params)])
    };
    Ok(PreparedOperation::new(problem, run))
}

#[cfg(test)]
mod tests {
    use attn_api::Error;

    use crate::codegen::CACHE_SOURCE;
    use crate::compiler::Compiled;

    #[test]
    fn the_source_compiles_cleanly_for_the_oldest_card() {
        match Compiled::new(CACHE_SOURCE, 75).and_then(|compiled| compiled.log()) {
            Err(error @ Error::Unavailable { .. })
                if std::env::var_os("ATTN_REQUIRE_NVRTC").is_none() =>
            {
                eprintln!("SKIPPED: {error}");
            }
            log => assert!(!log.unwrap().contains("warning")),
        }
    }
}
