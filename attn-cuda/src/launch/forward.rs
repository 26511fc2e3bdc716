//! The forward pass's plan: a part for each class of sequences, and what they share.

use std::sync::Arc;

use attn_api::backend::{Call, Kernel, Prepared, Problem, Update};
use attn_api::{Choice, Hints, Result};
use cudarc::driver::CudaStream;

use super::arguments::{Params, Tensor};
use super::part::{Launches, Part};
use super::queue::{Queue, Upload};
use super::work::check_indices;
use crate::device::Device;
use crate::select;

/// The rows of one head that a warp zeroes at a time. See `clear.cuh`.
const CLEARED_ROWS: usize = 32;

struct Forward {
    queue: Queue,
    parts: Vec<Part>,
    layout: Layout,
    /// The page ids that the upload has room for.
    page_ids: usize,
}

/// All that a run passes by value, and so all that an update must leave as it is.
#[derive(PartialEq, Eq)]
struct Layout {
    launches: Vec<Launches>,
    /// Offsets into the upload.
    out_heads: u64,
    pages: u64,
}

pub(crate) fn prepare(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &Problem,
    hints: &Hints,
) -> Result<Prepared> {
    let shares = select::shares(problem, hints, device.target)?.into_iter();
    let parts = shares.map(|share| Part::new(device, problem, hints, share));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let page_ids = problem.pages().map_or(0, |pages| match hints.capacity() {
        Some(most) => most.sequences().saturating_mul(most.keys().div_ceil(pages.page_size())),
        None => pages.ids().len(),
    });
    check_indices("the number of page ids", [page_ids])?;

    let (upload, layout, most_splits) = lay_out(problem, &parts, page_ids)?;
    // The parts run one after another.
    let workspace_bytes = layout.launches.iter().map(|part| part.workspace_bytes).max();
    let costs = parts[parts.len() - 1].share.selection.costs(device.multiprocessors);
    let choice = choice(&parts).with_costs(costs).following(hints, most_splits);
    let forward = Forward { queue: upload.finish(stream, problem)?, parts, layout, page_ids };
    Ok(Prepared::new(problem, choice, forward).with_workspace(workspace_bytes.unwrap_or(0)))
}

/// Gives the most parts that any row's keys are cut into too.
fn lay_out(problem: &Problem, parts: &[Part], page_ids: usize) -> Result<(Upload, Layout, usize)> {
    let mut upload = Upload::default();
    let laid = parts.iter().map(|part| part.lay_out(problem, &mut upload));
    let (launches, splits): (_, Vec<usize>) = laid.collect::<Result<_>>()?;
    let out_heads = upload.out_heads(problem);
    let pages = upload.add_in_room(problem.pages().map_or(&[], |pages| pages.ids()), page_ids);
    Ok((upload, Layout { launches, out_heads, pages }, splits.into_iter().max().unwrap_or(1)))
}

/// That of the longest sequences, with the others' kernels in its reason.
fn choice(parts: &[Part]) -> Choice {
    let mut choices = parts.iter().rev().map(|part| part.share.selection.choice());
    let longest = choices.next().expect("there is always a class");
    choices.fold(longest, |longest, shorter| {
        let ((rows, keys), (short_rows, _)) =
            (longest.tile().unwrap_or_default(), shorter.tile().unwrap_or_default());
        let (reason, family) = (longest.reason(), shorter.family());
        let reason = format!("{reason}; shorter sequences take {family} with {short_rows} rows");
        let shared_bytes = longest.shared_memory().max(shorter.shared_memory());
        let choice = Choice::new(longest.family(), reason);
        choice.with_tile(rows, keys).with_shared_memory(shared_bytes)
    })
}

impl Kernel for Forward {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let queue = &self.queue;
        let workspace = queue.begin(call.workspace())?;
        let params = self.params(&mut call, workspace)?;
        let expression = queue.expression(call.problem(), call.tensors(), std::iter::empty())?;

        // Only the longest sequences' kernel is sure to have blocks enough for the whole output.
        let longest = self.parts.len() - 1;
        if !self.parts[longest].clears_heads(&self.layout.launches[longest]) {
            self.parts[longest].clear_heads(queue, &params)?;
        }
        let mut parts = self.parts.iter().zip(&self.layout.launches).enumerate();
        parts.try_for_each(|(index, (part, launches))| {
            let cleared_strips = if index == longest { params.cleared_strips } else { 0 };
            part.run(queue, &call, launches, Params { cleared_strips, ..params }, &expression)
        })
    }

    fn update(&mut self, problem: &Problem) -> Result<Update> {
        let (upload, layout, _) = lay_out(problem, &self.parts, self.page_ids)?;
        if layout != self.layout || !self.queue.fits(&upload) {
            return Ok(Update::PlanAgain);
        }
        self.queue.rewrite(&upload).map(|()| Update::Done)
    }
}

impl Forward {
    fn params(&self, call: &mut Call<'_>, workspace: u64) -> Result<Params> {
        let queue = &self.queue;
        let out = queue.address("out", &call.out().as_view())?;
        let lse = call.lse().map_or(Ok(0), |lse| queue.address("lse", &lse.as_view()))?;
        let problem = call.problem();
        let input_scale = |n: usize| {
            let operand = problem.input_scales().map(|all| &all[n]);
            queue.optional(call.input_scales().map(|views| views[n]), operand)
        };
        let kv_scale = |n: usize| {
            let operand = problem.kv_scales().map(|both| &both[n]);
            queue.optional(call.kv_scales().map(|views| views[n]), operand)
        };
        let [batch, heads, positions, _] = problem.q().shape();
        let strips = batch * heads * positions.div_ceil(CLEARED_ROWS);
        Ok(Params {
            q: queue.tensor(call.q(), problem.q())?,
            k: queue.tensor(call.k(), problem.k())?,
            v: queue.tensor(call.v(), problem.v())?,
            out: Tensor::new(out, problem.out()),
            lse: problem.lse().map_or_else(Tensor::default, |operand| Tensor::new(lse, operand)),
            sinks: queue.optional(call.sinks(), problem.sinks())?,
            input_scales: [input_scale(0)?, input_scale(1)?, input_scale(2)?],
            kv_scales: [kv_scale(0)?, kv_scale(1)?],
            partials: workspace,
            pages: queue.uploaded(self.layout.pages),
            page_ids: self.page_ids as u32,
            out_heads: queue.uploaded(self.layout.out_heads),
            q_positions: positions as u32,
            cleared_strips: problem.zeroed_heads().next().map_or(0, |_| strips as u32),
            ..Params::untiled(problem)
        })
    }
}
