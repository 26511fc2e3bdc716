//! The backward pass's plan, and the kernels of one run.

mod keys;

use std::sync::Arc;

use attn_api::backend::{BackwardCall, BackwardKernel, BackwardProblem, Operand, Prepared};
use attn_api::{Hints, Result};
use attn_sparse::schedule::{Splitting, Tiling};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaFunction, CudaStream};

use super::arguments::{Params, Tensor, type_code};
use super::queue::{Queue, Step, Upload, argument};
use super::work::{Sharing, Work, check_counts};
use crate::device::Device;
use crate::select::{Pass, Selection, Shape};

/// Threads, as the kernels' launch bounds give them, and dynamic shared memory.
const SMALL_BLOCK: (usize, usize) = (256, 0);
const MOST_SUM_BLOCKS: usize = 1 << 16;
const ROW_TERMS_BYTES: usize = 16;

/// `Summing` in `sums.cuh`.
const AS_FLOATS: u32 = 0;
const FIND_LARGEST: u32 = 1;
const AS_INTEGERS: u32 = 2;

/// Mirrors `rows.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Gradients {
    d_out: Tensor,
    d_lse: Tensor,
    d_inputs: [Tensor; 3],
    terms: Tensor,
    /// For each element of the tensors' gradients: its sum, and the size of its largest term.
    sums: u64,
    largest: u64,
    summing: u32,
    padding: u32,
}

/// A gradient that is written from sums. Mirrors `sums.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Summed {
    target: Tensor,
    shape: [u64; 4],
    first_element: u64,
    type_code: u32,
    padding: u32,
}

impl Summed {
    fn new(address: u64, operand: &Operand, shape: [usize; 4], first_element: usize) -> Self {
        Self {
            target: Tensor::new(address, operand),
            shape: shape.map(|size| size as u64),
            first_element: first_element as u64,
            type_code: type_code(operand.dtype()),
            padding: 0,
        }
    }
}

struct Backward {
    queue: Queue,
    shape: Shape,
    tiling: Tiling,
    /// `prepare_rows`, `backward_queries`, `backward_keys`, `write_sums` and `sum_sinks`.
    functions: [CudaFunction; 5],
    queries: Step,
    keys: Step,
    lists: u64,
    /// Where each tensor's gradient starts among the sums, and then where the last one ends.
    sum_starts: Vec<usize>,
    is_deterministic: bool,
    /// The workspace starts with the rows' terms. The sums and their largest terms follow.
    terms_bytes: usize,
    sums_bytes: usize,
}

pub(crate) fn prepare(
    device: &Device,
    stream: &Arc<CudaStream>,
    problem: &BackwardProblem,
    hints: &Hints,
    selection: &Selection,
) -> Result<Prepared> {
    let (variant, tiling) = (&selection.variant, selection.tiling);
    let kernels = device.kernels(variant, Pass::Backward(problem))?;
    let sharing =
        Sharing { tiling, splitting: Splitting::Always(1), workers: kernels.resident_blocks };
    let mut work = Work::listed(problem, variant, &sharing)?;
    let keys = keys::list(
        problem,
        Tiling::folded(tiling.keys(), tiling.rows(), problem),
        &mut work.lists,
    )?;
    check_counts([work.main.count, keys.count, work.lists.len()])?;

    let mut sum_starts = vec![0];
    let mut sums = 0_usize;
    for gradient in problem.d_tensors() {
        sums = sums.saturating_add(gradient.shape().iter().product());
        sum_starts.push(sums);
    }
    let is_deterministic = hints.is_deterministic() || problem.loads().is_empty();
    let sums_bytes = sums.saturating_mul(if is_deterministic { 12 } else { 8 });
    let terms_bytes = problem.q().shape()[..3].iter().product::<usize>() * ROW_TERMS_BYTES;

    let [a, b, c, d, e] =
        ["prepare_rows", "backward_queries", "backward_keys", "write_sums", "sum_sinks"]
            .map(|name| kernels.named(name));
    let mut upload = Upload::default();
    let backward = Backward {
        shape: variant.shape,
        tiling,
        functions: [a?, b?, c?, d?, e?],
        queries: upload.step(&work.main),
        keys: upload.step(&keys),
        lists: upload.add(&work.lists),
        sum_starts,
        is_deterministic,
        terms_bytes,
        sums_bytes,
        queue: upload.finish(stream, problem)?,
    };
    let choice =
        if is_deterministic { selection.choice().with_determinism() } else { selection.choice() };
    Ok(Prepared::backward(problem, choice, backward)
        .with_workspace(terms_bytes.saturating_add(sums_bytes)))
}

/// A row-major tensor of this shape.
fn packed(address: u64, [_, b, c, d]: [usize; 4]) -> Tensor {
    Tensor { address, strides: [b * c * d, c * d, d, 1].map(|stride| stride as i64) }
}

impl BackwardKernel for Backward {
    fn run(&mut self, mut call: BackwardCall<'_>) -> Result<()> {
        let queue = &self.queue;
        let workspace = queue.begin(call.workspace())?;
        let (params, mut gradients) = (self.params(&call)?, self.gradients(&mut call, workspace)?);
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
        let expression = queue.expression(problem, call.tensors(), sums)?;

        let [prepare_rows, queries, keys, write_sums, sum_sinks] = &self.functions;
        let launch = |function, step: Step, slices: usize, block, gradients: &Gradients| {
            let params = queue.with_items(params, step);
            let arguments = [argument(&params), argument(&*expression), argument(gradients)];
            queue.launch(function, [step.count, slices as u32, 1], block, arguments)
        };
        launch(prepare_rows, self.queries, 1, SMALL_BLOCK, &gradients)?;
        if self.sums_bytes > 0 {
            queue.clear(gradients.sums, self.sums_bytes)?;
        }
        if self.is_deterministic && !problem.loads().is_empty() {
            launch(
                queries,
                self.queries,
                1,
                self.shape.block(),
                &Gradients { summing: FIND_LARGEST, ..gradients },
            )?;
            gradients.summing = AS_INTEGERS;
        }
        launch(queries, self.queries, self.shape.slices, self.shape.block(), &gradients)?;
        launch(keys, self.keys, self.shape.slices, self.shape.block(), &gradients)?;

        for ((operand, start), address) in summed().zip(d_tensors) {
            let blocks = operand
                .shape()
                .iter()
                .product::<usize>()
                .div_ceil(SMALL_BLOCK.0)
                .min(MOST_SUM_BLOCKS);
            let summed = Summed::new(address, operand, operand.shape(), start);
            queue.launch(
                write_sums,
                [blocks as u32, 1, 1],
                SMALL_BLOCK,
                [argument(&gradients), argument(&summed)],
            )?;
        }
        problem.d_sinks().map_or(Ok(()), |operand| {
            let summed = Summed::new(d_sinks, operand, problem.q().shape(), 0);
            queue.launch(
                sum_sinks,
                [params.q_heads, 1, 1],
                SMALL_BLOCK,
                [argument(&gradients), argument(&summed)],
            )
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
            lists: queue.uploaded(self.lists),
            ..Params::new(problem, self.tiling)
        })
    }

    fn gradients(&self, call: &mut BackwardCall<'_>, workspace: u64) -> Result<Gradients> {
        let (queue, operands) = (&self.queue, *call.problem().d_inputs());
        let views = call.d_inputs();
        let [dq, dk, dv] = [0, 1, 2].map(|n| queue.tensor(views[n].as_view(), &operands[n]));
        let problem = call.problem();
        let [batch, heads, rows, _] = problem.q().shape();
        let sums = workspace + self.terms_bytes as u64;
        Ok(Gradients {
            d_out: queue.tensor(call.d_out(), problem.d_out())?,
            d_lse: queue.optional(call.d_lse(), problem.d_lse())?,
            d_inputs: [dq?, dk?, dv?],
            terms: packed(workspace, [batch, heads, rows, 1]),
            sums,
            largest: sums + 8 * self.sum_starts[self.sum_starts.len() - 1] as u64,
            summing: AS_FLOATS,
            padding: 0,
        })
    }
}
