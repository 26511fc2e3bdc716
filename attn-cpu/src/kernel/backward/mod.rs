//! The backward pass.
//!
//! It walks the forward pass's tiles with rows in the lanes, and does five products on each panel:
//! the scores, the weights' gradients, and a term of each of `dq`, `dk` and `dv`. Sums are kept in
//! the workspace as f32, in an order that the [`plan`] fixes, so threads cannot change a bit.

mod keys;
mod lines;
mod plan;
mod rows;
mod tensors;
mod worker;
mod workspace;

use attn_api::backend::{BackwardCall, BackwardProblem};
use attn_api::{View, ViewMut};

use crate::simd::Simd;
use crate::tensor::{Input, Output};
use crate::threads;
pub(crate) use plan::BackwardPlan;
use worker::Worker;
use workspace::Workspace;

/// What every thread of one run shares.
struct Job<'a> {
    problem: &'a BackwardProblem,
    plan: &'a BackwardPlan,
    q: Input<'a>,
    k: Input<'a>,
    v: Input<'a>,
    out: Input<'a>,
    lse: Input<'a>,
    d_out: Input<'a>,
    d_lse: Option<Input<'a>>,
    sinks: Option<Input<'a>>,
    /// What the programs read.
    tensors: Vec<Input<'a>>,
    dq: Output<'a>,
    dk: Output<'a>,
    dv: Output<'a>,
    d_sinks: Option<Output<'a>>,
    d_tensors: Vec<Output<'a>>,
    workspace: Workspace<'a>,
}

impl<'a> Job<'a> {
    fn new(call: &'a mut BackwardCall<'_>, plan: &'a BackwardPlan) -> Self {
        let start = |mut view: ViewMut<'_>| {
            view.host_ptr().expect("a call's tensors are in its backend's memory")
        };
        let (d_inputs, d_sinks) = (call.d_inputs().map(start), call.d_sinks().map(start));
        let d_tensors: Vec<_> = call.d_tensors().into_iter().map(start).collect();
        let memory = call.workspace().map(start).expect("the plan asked for a workspace");

        let (call, problem) = (&*call, call.problem());
        // SAFETY: these are the call's outputs, which stay exclusively borrowed for `'a`.
        let output = |(start, operand)| unsafe { Output::new(start, operand) };
        let input = |(view, operand): (View<'a>, _)| Input::new(view, operand);
        let [dq, dk, dv] = [0, 1, 2].map(|n| output((d_inputs[n], &problem.d_inputs()[n])));
        let [q, k, v] = call.inputs();
        Self {
            problem,
            plan,
            q: Input::new(q, problem.q()),
            k: Input::new(k, problem.k()),
            v: Input::new(v, problem.v()),
            out: Input::new(call.out(), problem.out()),
            lse: Input::new(call.lse(), problem.lse().expect("a backward problem has an LSE")),
            d_out: Input::new(call.d_out(), problem.d_out()),
            d_lse: call.d_lse().zip(problem.d_lse()).map(input),
            sinks: call.sinks().zip(problem.sinks()).map(input),
            tensors: call.tensors().iter().copied().zip(problem.tensors()).map(input).collect(),
            dq,
            dk,
            dv,
            d_sinks: d_sinks.zip(problem.d_sinks()).map(output),
            d_tensors: d_tensors.into_iter().zip(problem.d_tensors()).map(output).collect(),
            // SAFETY: the call's workspace has the planned size, and is borrowed as its outputs are.
            workspace: unsafe { Workspace::new(memory, plan.floats) },
        }
    }

    /// Zeroes `dq` of the heads that are off, and `dk` and `dv` of those that none of them reads.
    ///
    /// # Safety
    ///
    /// No other thread may write these gradients.
    unsafe fn zero_inactive(&self) {
        let Some(active) = self.problem.active_heads() else { return };
        let group = self.problem.group_size();
        threads::share(active.len(), self.plan.threads, &|queue| {
            while let Some(head) = queue.take() {
                let is_dead = head % group == 0 && !self.problem.is_kv_active(head / group);
                let heads = [
                    (!active[head], &self.dq, head),
                    (is_dead, &self.dk, head / group),
                    (is_dead, &self.dv, head / group),
                ];
                for (_, gradient, head) in heads.into_iter().filter(|&(is_off, ..)| is_off) {
                    // SAFETY: each head of each gradient falls to one index of the queue.
                    unsafe { gradient.fill_head(head, 0.0) };
                }
            }
        });
    }

    /// Runs each task once, on some thread, and returns when all are done.
    fn share_plain<T: Sync>(&self, tasks: &[T], run: &(dyn Fn(&T) + Sync)) {
        threads::share(tasks.len(), self.plan.threads.min(tasks.len()), &|queue| {
            while let Some(index) = queue.take() {
                run(&tasks[index]);
            }
        });
    }

    /// The same, for tasks that need a worker with the programs of `loads`.
    fn share<S: Simd, T: Sync>(
        &self,
        simd: S,
        tasks: &[T],
        loads: &[tensors::Load],
        run: &(dyn Fn(&mut Worker<'_, S>, &T) + Sync),
    ) {
        threads::share(tasks.len(), self.plan.threads.min(tasks.len()), &|queue| {
            worker::with_worker(simd, self, loads, &mut |worker| {
                while let Some(index) = queue.take() {
                    run(worker, &tasks[index]);
                }
            });
        });
    }
}

pub(crate) fn run<S: Simd>(simd: S, plan: &BackwardPlan, mut call: BackwardCall<'_>) {
    let job = &Job::new(&mut call, plan);
    // SAFETY: steps run one after another, and the tasks of each have what they write to
    // themselves: a block of rows, a chunk of keys, or what the plan gives a task of a round.
    unsafe {
        job.share(simd, &plan.blocks, &[], &|worker, block| rows::prepare(worker, block));
        job.share_plain(&plan.chunks, &|chunk| keys::clear(job, chunk));
        for round in &plan.rounds {
            job.share(simd, round, &[], &|worker, task| worker.accumulate(task));
        }
        job.share(simd, &plan.blocks, &[], &|worker, block| rows::write(worker, block));
        job.share_plain(&plan.chunks, &|chunk| keys::write(simd, job, chunk));
        keys::zero_unused(job);
        job.zero_inactive();
        rows::write_sinks::<S>(job);
        plan.tensors.iter().for_each(|pass| pass.run(simd, job));
    }
}
