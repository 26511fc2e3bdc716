//! The backward pass's plan, and the kernels of one run.

mod arguments;
mod items;
mod side;

use std::sync::Arc;

use attn_api::backend::{BackwardCall, BackwardKernel, BackwardProblem, Prepared};
use attn_api::{Hints, Result};
use attn_sparse::schedule::Tiling;
use cudarc::driver::{CudaFunction, CudaStream};

use super::arguments::Params;
use super::queue::{Queue, Upload, argument};
use crate::device::Device;
use crate::select::Selection;
use arguments::{AS_FLOATS, AS_INTEGERS, FIND_LARGEST, Gradients, Summed, packed};
use side::{Run, Side};

/// Threads, as the kernels' launch bounds give them, and dynamic shared memory.
const SMALL_BLOCK: (usize, usize) = (256, 0);
const MOST_SUM_BLOCKS: usize = 1 << 16;
const ROW_TERMS_BYTES: usize = 16;
/// Room for `has_large_lse`, keeping the alignment.
const FLAG_BYTES: usize = 16;

struct Backward {
    queue: Queue,
    /// The kernel that holds queries, and then those that hold keys.
    sides: Vec<Side>,
    prepare_rows: CudaFunction,
    write_sums: CudaFunction,
    sum_sinks: CudaFunction,
    /// Where each tensor's gradient starts among the sums, and then where the last one ends.
    sum_starts: Vec<usize>,
    is_deterministic: bool,
    /// The workspace has the rows' terms and the refined lists, and then what each run clears: the
    /// flag, the sums and their largest terms.
    cleared_start: usize,
    cleared_bytes: usize,
}

pub(crate) fn prepare(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &BackwardProblem,
    hints: &Hints,
    selections: &[Selection],
) -> Result<Prepared> {
    let mut upload = Upload::default();
    let mut cleared_start = problem.q().shape()[..3].iter().product::<usize>() * ROW_TERMS_BYTES;
    let kernels = device.backward_kernels(selections, problem)?;
    let sides = selections.iter().zip(&kernels).map(|(selection, kernels)| {
        Side::new(problem, &selection.variant, kernels, &mut upload, &mut cleared_start)
    });
    let sides = sides.collect::<Result<_>>()?;

    let mut sum_starts = vec![0];
    let mut sums = 0_usize;
    for gradient in problem.d_tensors() {
        sums = sums.saturating_add(gradient.shape().iter().product());
        sum_starts.push(sums);
    }
    let is_deterministic = hints.is_deterministic() || problem.loads().is_empty();
    let sum_bytes = if is_deterministic { 12 } else { 8 };
    let cleared_bytes = sums.saturating_mul(sum_bytes).saturating_add(FLAG_BYTES);

    let backward = Backward {
        sides,
        prepare_rows: kernels[0].named("prepare_rows")?,
        write_sums: kernels[0].named("write_sums")?,
        sum_sinks: kernels[0].named("sum_sinks")?,
        sum_starts,
        is_deterministic,
        cleared_start,
        cleared_bytes,
        queue: upload.finish(stream, problem)?,
    };
    let shared_bytes = selections.iter().map(|selection| selection.variant.shape.shared_bytes);
    let choice = selections[0].choice().with_shared_memory(shared_bytes.fold(0, usize::max));
    let choice = if is_deterministic { choice.with_determinism() } else { choice };
    Ok(Prepared::backward(problem, choice, backward)
        .with_workspace(cleared_start.saturating_add(cleared_bytes)))
}

impl BackwardKernel for Backward {
    fn run(&mut self, mut call: BackwardCall<'_>) -> Result<()> {
        let queue = &self.queue;
        let workspace = queue.begin(call.workspace())?;
        let (params, gradients) = (self.params(&call)?, self.gradients(&mut call, workspace)?);
        let d_sinks =
            call.d_sinks().map_or(Ok(0), |view| queue.address("d_sinks", &view.as_view()))?;
        let d_tensors = call
            .d_tensors()
            .into_iter()
            .map(|view| queue.address("d_bias or d_slot", &view.as_view()));
        let d_tensors = d_tensors.collect::<Result<Vec<_>>>()?;
        let problem = call.problem();
        let summed = || problem.d_tensors().iter().zip(self.sum_starts.iter().copied());
        let sums = summed()
            .map(|(operand, start)| (packed(start as u64, operand.shape()), operand.shape()));
        let expression = &queue.expression(problem, call.tensors(), sums)?;
        let mut run = Run { queue, problem, params, expression, gradients, workspace };

        queue.clear(gradients.has_large_lse, self.cleared_bytes)?;
        self.sides.iter().try_for_each(|side| side.refine(&run))?;
        let queries = &self.sides[0];
        queries.launch_for_each_item(&self.prepare_rows, SMALL_BLOCK, &run)?;
        if self.is_deterministic && !problem.loads().is_empty() {
            run.gradients.summing = FIND_LARGEST;
            queries.launch(&run, false)?;
            run.gradients.summing = AS_INTEGERS;
        }
        let mut follows_another = false;
        for side in self.sides.iter().filter(|side| side.has_items()) {
            side.launch(&run, follows_another)?;
            follows_another = true;
        }

        let add_up = |function, blocks: usize, summed: Summed| {
            let arguments = [argument(&run.gradients), argument(&summed)];
            queue.launch(function, [blocks as u32, 1, 1], SMALL_BLOCK, arguments)
        };
        for ((operand, start), address) in summed().zip(d_tensors) {
            let blocks = operand.shape().iter().product::<usize>().div_ceil(SMALL_BLOCK.0);
            let summed = Summed::new(address, operand, operand.shape(), start);
            add_up(&self.write_sums, blocks.min(MOST_SUM_BLOCKS), summed)?;
        }
        problem.d_sinks().map_or(Ok(()), |operand| {
            let summed = Summed::new(d_sinks, operand, problem.q().shape(), 0);
            add_up(&self.sum_sinks, problem.q_heads(), summed)
        })
    }
}

impl Backward {
    fn params(&self, call: &BackwardCall<'_>) -> Result<Params> {
        let (queue, problem, [q, k, v]) = (&self.queue, call.problem(), call.inputs());
        Ok(Params {
            q: queue.tensor(q, problem.q())?,
            k: queue.tensor(k, problem.k())?,
            v: queue.tensor(v, problem.v())?,
            out: queue.tensor(call.out(), problem.out())?,
            lse: queue.optional(Some(call.lse()), problem.lse())?,
            sinks: queue.optional(call.sinks(), problem.sinks())?,
            // Of a tiling, only the folding counts here.
            ..Params::untiled(problem).with_tiling(Tiling::new(1, 1))
        })
    }

    fn gradients(&self, call: &mut BackwardCall<'_>, workspace: u64) -> Result<Gradients> {
        let (queue, operands) = (&self.queue, *call.problem().d_inputs());
        let views = call.d_inputs();
        let [dq, dk, dv] = [0, 1, 2].map(|n| queue.tensor(views[n].as_view(), &operands[n]));
        let problem = call.problem();
        let [batch, heads, rows, _] = problem.q().shape();
        let has_large_lse = workspace + self.cleared_start as u64;
        let sums = has_large_lse + FLAG_BYTES as u64;
        Ok(Gradients {
            d_out: queue.tensor(call.d_out(), problem.d_out())?,
            d_lse: queue.optional(call.d_lse(), problem.d_lse())?,
            d_inputs: [dq?, dk?, dv?],
            terms: packed(workspace, [batch, heads, rows, 1]),
            sums,
            largest: sums + 8 * self.sum_starts[self.sum_starts.len() - 1] as u64,
            has_large_lse,
            summing: AS_FLOATS,
            has_gaps: (!problem.is_uniform()).into(),
        })
    }
}
