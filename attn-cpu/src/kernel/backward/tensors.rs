//! The gradients of a bias and of slots, each in a pass of its own.
//!
//! Any score may add to any element, so the rounds cannot keep these sums apart. A pass cuts the
//! scores along the axes on which distinct scores reach distinct elements, and gives its tasks
//! their own copies of the sums for any other cut. A sum may have millions of terms, so it is f64.

use std::ops::Range;

use attn_api::Result;
use attn_api::backend::{BackwardProblem, LoadGradient};
use attn_api::ir::Program;
use attn_sparse::schedule::Tiling;
use bytemuck::cast_slice;

use super::plan::{TASKS, piece};
use super::worker::{Panels, Visit, Worker};
use super::workspace::Copies;
use super::{Job, lines};
use crate::interpret::Compiled;
use crate::simd::Simd;

/// The elements that all copies of a small gradient may hold together.
const COPIED_ELEMENTS: usize = 1 << 21;
/// Floats of the workspace for each sum.
const WORDS: usize = size_of::<f64>() / size_of::<f32>();

/// One read of the tensor by the score program.
pub(super) struct Load {
    /// Its place in [`BackwardProblem::loads`].
    place: usize,
    compiled: Vec<Compiled>,
}

impl Load {
    /// Lines for one load's results: four of indices, its slopes and its terms.
    pub(super) const RESULTS: usize = 6;

    pub(super) fn programs<'a>(
        &'a self,
        problem: &'a BackwardProblem,
    ) -> impl Iterator<Item = (&'a Compiled, &'a Program)> {
        self.compiled.iter().zip(programs(&problem.loads()[self.place]))
    }
}

/// The programs that have to be run: the slope's, and then the indices'.
fn programs(load: &LoadGradient) -> impl Iterator<Item = &Program> {
    load.slope().into_iter().chain(load.index().iter().filter(|_| !load.is_per_score()))
}

/// Some sequences, key and value heads, row tiles and key tiles. No other task adds to the elements
/// of this copy that they reach.
struct Task {
    pieces: [usize; 4],
    copy: usize,
}

pub(super) struct TensorPass {
    output: usize,
    shape: [usize; 4],
    loads: Vec<Load>,
    /// The pieces that each axis of the scores is cut into.
    cuts: [usize; 4],
    key_tiles: usize,
    tasks: Vec<Task>,
    /// In row-major order.
    sums: Copies,
}

impl TensorPass {
    /// Takes its memory from `end` on.
    pub(super) fn new(
        problem: &BackwardProblem,
        tiling: Tiling,
        output: usize,
        end: &mut usize,
    ) -> Result<Self> {
        let own = || problem.loads().iter().enumerate().filter(|(_, load)| load.output() == output);
        let loads = own().map(|(place, load)| {
            Ok(Load { place, compiled: programs(load).map(Compiled::new).collect::<Result<_>>()? })
        });
        let shape = problem.d_tensors()[output].shape();
        let len: usize = shape.iter().product();

        let (rows, keys) = (problem.longest_q_len(), problem.longest_kv_len());
        let sizes = [problem.sequences().len(), problem.q_heads(), rows, keys];
        let is_per_score = own().all(|(_, load)| load.is_per_score());
        let mut is_apart = [0, 1, 2, 3].map(|axis| is_per_score && shape[axis] >= sizes[axis]);
        // Two folded tiles may share a row, each with some of its heads.
        is_apart[2] &= is_apart[1] || tiling.rows().is_multiple_of(tiling.folded_heads());

        let row_tiles = (rows * tiling.folded_heads()).div_ceil(tiling.rows());
        let extents = [sizes[0], problem.kv_heads(), row_tiles, keys.div_ceil(tiling.keys())];
        let (mut cuts, mut tasks, mut copies) = ([1; 4], 1, 1);
        for axis in (0..4).filter(|&axis| is_apart[axis]) {
            cuts[axis] = extents[axis].min(TASKS / tasks).max(1);
            tasks *= cuts[axis];
        }
        for axis in (0..4).filter(|&axis| !is_apart[axis]) {
            let room = COPIED_ELEMENTS / len.max(1) / copies;
            cuts[axis] = extents[axis].min(TASKS / tasks).min(room).max(1);
            (tasks, copies) = (tasks * cuts[axis], copies * cuts[axis]);
        }
        let task = |number: usize| {
            let piece = |axis: usize| number / cuts[..axis].iter().product::<usize>() % cuts[axis];
            let pieces = [0, 1, 2, 3].map(piece);
            let copied = (0..4).filter(|&axis| !is_apart[axis]);
            Task { pieces, copy: copied.fold(0, |copy, axis| copy * cuts[axis] + pieces[axis]) }
        };
        Ok(Self {
            output,
            shape,
            loads: loads.collect::<Result<_>>()?,
            cuts,
            key_tiles: extents[3],
            tasks: (0..tasks).map(task).collect(),
            sums: Copies::take(end, len.saturating_mul(WORDS), copies),
        })
    }

    /// # Safety
    ///
    /// Nothing else may write the workspace or this pass's output.
    pub(super) unsafe fn run<S: Simd>(&self, simd: S, job: &Job<'_>) {
        if self.shape.contains(&0) {
            return;
        }
        let rows = self.shape[..3].iter().product();
        let count = TASKS.min(rows);
        let parts: Vec<_> = (0..count).map(|part| piece(rows, part, count)).collect();
        // SAFETY: the steps run one after another, and the tasks of each touch distinct elements.
        unsafe {
            job.workspace.write(self.sums.all()).fill(0.0_f64);
            if !self.loads.is_empty() {
                job.share(simd, &self.tasks, &self.loads, &|worker, task| self.add(worker, task));
            }
            job.share_plain(&parts, &|rows| self.write(job, rows.clone()));
        }
    }

    /// # Safety
    ///
    /// Only other tasks of this pass may run meanwhile.
    unsafe fn add<S: Simd>(&self, worker: &mut Worker<'_, S>, task: &Task) {
        let job = worker.job;
        let is_own = |axis: usize, index: usize| index % self.cuts[axis] == task.pieces[axis];
        let key_tiles = piece(self.key_tiles, task.pieces[3], self.cuts[3]);
        let sums = job.workspace.raw::<f64>(self.sums.copy(task.copy)).cast::<f64>();
        let heads = job.plan.heads.iter();
        for head in heads.filter(|head| is_own(0, head.sequence.index()) && is_own(1, head.index)) {
            let blocks = job.plan.blocks[head.blocks.clone()].iter();
            for block in blocks.filter(|block| is_own(2, block.item.row_tile().index())) {
                // SAFETY: this pass does not write statistics.
                let statistics = unsafe { job.workspace.read(block.statistics.all()) };
                worker.walk(block, key_tiles.clone(), statistics, &mut |panels, visit| {
                    panels.differentiate(visit);
                    self.scatter(job, head.sequence.index(), panels, visit, |index, term| {
                        let axes = index.into_iter().zip(self.shape);
                        let place = axes.fold(0, |place, (i, size)| place * size + i.min(size - 1));
                        // SAFETY: a clamped index is inside the copy, and only this task has it.
                        unsafe { *sums.add(place) += f64::from(term) };
                    });
                });
            }
        }
    }

    /// Gives `add` every term of a differentiated panel, with its index before any upper clamp.
    fn scatter<S: Simd>(
        &self,
        job: &Job<'_>,
        sequence: usize,
        panels: &mut Panels<'_, S>,
        Visit { panel, steps, .. }: &Visit<'_, S::Vector>,
        add: impl Fn([usize; 4], f32),
    ) {
        let (simd, len, first_key) =
            (panels.state.simd, steps.len(), panel.keys.start + steps.start);
        let mut results = panels.results.vectors.chunks_exact_mut(panels.results.stride);
        let [mut index @ .., slopes, terms] =
            std::array::from_fn::<_, { Load::RESULTS }, _>(|_| {
                &mut results.next().expect("the worker has these lines")[..len]
            });
        for (line, queries) in panel.queries.chunks(S::LANES).enumerate() {
            let (mut programs, products) =
                (panels.loads.iter_mut(), &panels.products.line(line)[..len]);
            let mut run_next = |results: &mut [S::Vector]| {
                results.copy_from_slice(products);
                programs.next().expect("the worker has it").run(queries, steps.start, results);
            };
            for load in self.loads.iter().map(|load| &job.problem.loads()[load.place]) {
                terms.copy_from_slice(&panels.gradients.line(line)[..len]);
                if load.slope().is_some() {
                    run_next(slopes);
                    lines::chain(simd, slopes, terms);
                }
                if !load.is_per_score() {
                    index.iter_mut().for_each(|axis| run_next(axis));
                }
                let terms: &[f32] = cast_slice(terms);
                let index = index.each_ref().map(|axis| cast_slice::<_, i32>(axis));
                for (lane, query) in queries.iter().enumerate() {
                    let places = (0..len).map(|step| (step, step * S::LANES + lane));
                    if load.is_per_score() {
                        let at = |step| [sequence, query.head, query.row, first_key + step];
                        places.for_each(|(step, place)| add(at(step), terms[place]));
                    } else {
                        let at = |place: usize| index.map(|axis| axis[place].max(0) as usize);
                        places.for_each(|(_, place)| add(at(place), terms[place]));
                    }
                }
            }
        }
    }

    /// Adds up the copies of some runs of the last axis, and writes them out.
    ///
    /// # Safety
    ///
    /// No other thread may write the sums, or these rows of the output.
    unsafe fn write(&self, job: &Job<'_>, rows: Range<usize>) {
        let [_, heads, positions, width] = self.shape;
        let mut values = vec![0.0; width];
        // SAFETY: the caller rules out writers.
        let sums: &[f64] = unsafe { job.workspace.read(self.sums.all()) };
        let len = sums.len() / self.sums.count;
        for row in rows {
            for (place, value) in (row * width..).zip(&mut values) {
                let copies = (0..self.sums.count).map(|copy| sums[copy * len + place]);
                *value = copies.sum::<f64>() as f32;
            }
            let at = [row / positions / heads, row / positions % heads, row % positions];
            // SAFETY: the caller has this row to itself.
            unsafe { job.d_tensors[self.output].write_floats(at, &values) };
        }
    }
}
