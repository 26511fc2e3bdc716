//! The forward pass: a main loop for each class of sequences, and a merge for what it splits.

use attn_api::backend::{Call, Prepared, Problem, Sequence};
use attn_api::{Hints, Result};

use attn_sparse::internal::Class;

use super::records::Turns;
use super::{Pass, Planner, storage_bindings};
use crate::WgpuBackend;
use crate::launch::{Addressed, Launch, Role, Source};
use crate::shape::{self, Demand, Gives, Shape};
use crate::source::{MERGE_QUADS, Variant};

/// The table, Q, K, V, the output, the LSE and the partial results.
const BINDINGS: usize = 7;
/// The most rows of each class of short sequences that has a kernel of its own.
const CLASS_ROWS: [usize; 3] = [4, 8, 16];

pub(crate) fn forward(backend: &WgpuBackend, problem: &Problem, hints: &Hints) -> Result<Prepared> {
    // Where bindings are short, two scales take those of the results, which the merge then writes.
    let scales = if problem.kv_scales().is_some() { 2 } else { 0 };
    let writes_results =
        scales == 0 || BINDINGS + scales + problem.tensors().len() <= storage_bindings(backend);
    let mut planner =
        Planner::new(backend, problem, hints, BINDINGS + if writes_results { scales } else { 0 })?;

    // Whether its items fit would depend on the page ids, and so change from step to step.
    if hints.is_batch_invariant()
        && problem.pages().is_some()
        && let Some(pool) = planner.inputs()[1..].iter().find(|pool| planner.job.is_large(pool))
    {
        return Err(planner.over_a_binding("with batch invariance", pool));
    }

    for (_, result, nothing) in results(problem) {
        result
            .map(|tensor| planner.job.fill_heads(&tensor, problem.zeroed_heads(), nothing))
            .transpose()?;
    }
    let mut loops = Vec::new();
    let whole = Demand::of(problem, Gives::Output);
    let classes = classes(problem, hints);
    for &(ref class, held) in &classes {
        let shape = shape::choose(planner.job.device(), Demand { held, ..whole }, hints)?;

        let pass = planner.attend(&shape, writes_results, |sequence| class.holds(sequence))?;
        loops.push((shape, pass));
    }
    if classes.is_empty() {
        let shape = shape::choose(planner.job.device(), whole, hints)?;
        let pass = planner.attend(&shape, writes_results, |_| true)?;
        loops.push((shape, pass));
    }

    let choice = planner.choice(&loops);

    let (launch, workspace) = planner.finish()?;
    let kernel = move |call: Call<'_>| run(&launch, call);
    Ok(Prepared::new(problem, choice, kernel).with_workspace(workspace))
}

/// The classes that occur, longest first, each with the rows to shape its kernel for; or none, if one kernel is
/// to take all. A paged batch mixes prefill with decoding, and under batch invariance a sequence's
/// kernel must follow from its own length.
fn classes(problem: &Problem, hints: &Hints) -> Vec<(Class, usize)> {
    let is_mixed = problem.pages().is_some() && hints.tile().is_none();
    if !is_mixed && !hints.is_batch_invariant() {
        return Vec::new();
    }
    let with_rows = |class: Class| {
        let longest = class.members(problem).map(|sequence| sequence.q_len()).max()?;
        let queries = if hints.is_batch_invariant() { class.most_queries() } else { longest };
        Some((class, queries.saturating_mul(problem.group_size())))
    };
    Class::all(problem, &CLASS_ROWS, true).into_iter().rev().filter_map(with_rows).collect()
}

/// The output and the LSE, each with its binding's name and its value for an inactive head.
fn results(problem: &Problem) -> [(&'static str, Option<Addressed>, f32); 2] {
    let lse = problem.lse().map(|lse| Addressed::new(Source::Lse, lse, Role::FinalResults));
    let out = Addressed::new(Source::Out, problem.out(), Role::FinalResults);
    [("out", Some(out), 0.0), ("lse", lse, f32::NEG_INFINITY)]
}

impl Planner<'_> {
    fn attend(
        &mut self,
        shape: &Shape,
        writes_results: bool,
        wanted: impl Fn(&Sequence) -> bool,
    ) -> Result<Pass> {
        let problem = self.problem;
        let variant = Variant::forward(self.reading(), shape, writes_results);
        let scales = |n: usize| {
            problem.kv_scales().map(|all| Addressed::new(Source::KvScale(n), &all[n], Role::Keys))
        };
        self.fit(self.pass(shape), wanted, |planner, mut work| {
            if !writes_results {
                work.merge_all();
            }
            // As `output.wgsl` lays it out.
            let (rows, quads) = (work.most_merged(), 1 + problem.value_size().div_ceil(4));
            let partials =
                |slots| Addressed::workspace(Role::Partials, [slots, rows, 1, quads], 4, 16);
            let slots = planner.slots(&work, partials(1).end(), 0);

            let mut tensors = Vec::from(results(problem).map(|(name, tensor, _)| (name, tensor)));
            tensors.extend([
                ("partials", Some(partials(slots))),
                ("k_scales", scales(0)),
                ("v_scales", scales(1)),
            ]);
            let merge_grid = [problem.value_size().div_ceil(4 * MERGE_QUADS), rows];
            // A main loop that is not given the results need not wait for inactive heads to be filled.
            let are_all_split = work.items.iter().all(|item| item.slot.is_some());
            let own = &tensors[if are_all_split { results(problem).len() } else { 0 }..];
            let steps = vec![
                planner.step(variant.clone(), own).with_grid([shape.slices, 1]),
                planner.step(Variant::merge_splits(problem), &tensors).with_grid(merge_grid),
            ];
            let listing = planner.listing(&work, shape);
            let records =
                planner.records(&listing, &Turns { whole: 0, parts: 0, merges: 1..2 }, slots)?;
            planner.add(steps, &work, records)
        })
    }
}

fn run(launch: &Launch, mut call: Call<'_>) -> Result<()> {
    let mut located = launch.locate();
    located.add_all(Source::Input, [call.q(), call.k(), call.v()])?;
    located.add(Source::Out, call.out().as_view())?;
    located.add(Source::Lse, call.lse().as_ref().map(|lse| lse.as_view()))?;
    located.add(Source::Workspace, call.workspace().as_ref().map(|scratch| scratch.as_view()))?;
    located.add(Source::Sinks, call.sinks())?;
    located.add_all(Source::InputScale, call.input_scales().into_iter().flatten())?;
    located.add_all(Source::KvScale, call.kv_scales().into_iter().flatten())?;
    located.add_all(Source::Loaded, call.tensors().iter().copied())?;
    launch.run(&located, Some(call.problem()))
}
