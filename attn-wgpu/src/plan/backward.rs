//! The backward pass: each row's terms, and then a main loop for each gradient.

use attn_api::backend::{BackwardCall, BackwardProblem, LoadGradient, Prepared};
use attn_api::{Hints, Result};
use attn_sparse::schedule::Splitting;

use super::records::{Listing, Turns};
use super::{Pass, Planner, coordinate, storage_bindings, widest_load};
use crate::WgpuBackend;
use crate::launch::{Addressed, Block, Launch, Role, Source, Step, record_words};
use crate::shape::{self, Demand, Gives, Shape};
use crate::source::{TERMS_ROWS, Variant};

/// The table, Q, K, V, dO, the rows' terms and one gradient.
const BINDINGS: usize = 7;
/// For a kernel whose parts need no merge.
const UNMERGED: Turns = Turns { whole: 0, parts: 0, merges: 0..0 };

struct Backward<'a> {
    planner: Planner<'a>,
    problem: &'a BackwardProblem,
    /// `Terms` in `terms.wgsl`, which come first in the workspace.
    terms: Addressed,
    /// The space between two parts of the workspace. A browser lets no written bindings overlap.
    gap: u64,
}

pub(crate) fn backward(
    backend: &WgpuBackend,
    problem: &BackwardProblem,
    hints: &Hints,
) -> Result<Prepared> {
    let device = &backend.context.capabilities;
    let shape_for = |gives| shape::choose(device, Demand::of(problem, gives), hints);
    let fuses = BINDINGS + 1 + problem.tensors().len() <= storage_bindings(backend)
        && shape_for(Gives::KeysAndValues).is_ok_and(|shape| shape.fuses_well(problem));
    let planner = Planner::new(backend, problem, hints, BINDINGS + usize::from(fuses))?;
    let by_keys: &[_] = if fuses { &[Gives::KeysAndValues] } else { &[Gives::Keys, Gives::Values] };
    let shapes = [Gives::Queries].iter().chain(by_keys).copied().map(shape_for);
    let shapes = shapes.collect::<Result<Vec<_>>>()?;

    // Heads are outermost, so that one binding holds all that a sink's gradient sums.
    let [batches, heads, positions, _] = problem.q().shape();
    let mut terms = Addressed::workspace(Role::Queries, [heads, batches, positions, 1], 4, 16);
    terms.shape.swap(0, 1);
    terms.strides.swap(0, 1);
    let mut pass = Backward { planner, problem, terms, gap: device.binding_alignment() };
    pass.zero_unused()?;
    pass.row_terms(&shapes[0])?;
    pass.sink_gradients()?;
    let mut loops = Vec::new();
    for shape in shapes {
        let fitted = pass.input_gradients(&shape)?;
        loops.push((shape, fitted));
    }
    for output in 0..problem.d_tensors().len() {
        pass.tensor_gradient(output, &shape_for(Gives::Tensor)?)?;
    }

    let choice = pass.planner.choice(&loops).with_determinism();
    let (launch, workspace) = pass.planner.finish()?;
    let kernel = move |call: BackwardCall<'_>| run(&launch, call);
    Ok(Prepared::backward(problem, choice, kernel).with_workspace(workspace))
}

impl Backward<'_> {
    fn d_input(&self, n: usize) -> Addressed {
        let role = if n == 0 { Role::Queries } else { Role::Keys };
        Addressed::new(Source::DInput(n), &self.problem.d_inputs()[n], role)
    }

    /// What every kernel may bind, beside the inputs.
    fn shared(&self) -> Vec<(&'static str, Option<Addressed>)> {
        let problem = self.problem;
        let results = [
            ("out", Source::Out, Some(problem.out())),
            ("lse", Source::Lse, problem.lse()),
            ("d_out", Source::DOut, Some(problem.d_out())),
            ("d_lse", Source::DLse, problem.d_lse()),
        ];
        let results = results.map(|(name, source, tensor)| {
            (name, tensor.map(|tensor| Addressed::new(source, tensor, Role::Results)))
        });
        results.into_iter().chain([("terms", Some(self.terms.clone()))]).collect()
    }

    /// A folded tile would add an inactive head's rows to dK and dV.
    fn pass(&self, shape: &Shape) -> Pass {
        let pass = self.planner.pass(shape);
        Pass { folds: pass.folds && !self.problem.has_mixed_groups(), ..pass }
    }

    /// The gradients of inactive heads, and of the slots that hold no key.
    fn zero_unused(&mut self) -> Result<()> {
        let (problem, [dq, dk, dv]) = (self.problem, [0, 1, 2].map(|n| self.d_input(n)));
        let job = &mut self.planner.job;
        let d_sinks =
            problem.d_sinks().map(|all| Addressed::new(Source::DSinks, all, Role::WrittenBlock));
        for tensor in [dq].iter().chain(&d_sinks) {
            job.fill_heads(
                tensor,
                (0..problem.q_heads()).filter(|&head| !problem.is_active(head)),
                0.0,
            )?;
        }
        let unused = problem.unused_keys();
        for tensor in [dk, dv] {
            job.fill_heads(
                &tensor,
                (0..problem.kv_heads()).filter(|&head| !problem.is_kv_active(head)),
                0.0,
            )?;
            let [_, heads, _, features] = tensor.region();
            let regions = unused
                .iter()
                .cloned()
                .map(|(batch, slots)| [batch..batch + 1, heads.clone(), slots, features.clone()]);
            job.fill(&tensor, regions, 0.0)?;
        }
        Ok(())
    }

    fn row_terms(&mut self, of_queries: &Shape) -> Result<()> {
        let (problem, tensors) = (self.problem, self.shared());
        let steps = vec![
            self.planner.step(Variant::row_terms(), &tensors).with_own([
                problem.large_lse().to_bits(),
                0,
                0,
                0,
            ]),
            self.planner.step(Variant::resum(self.planner.reading()), &tensors),
        ];
        let (held, streamed, splitting) = (TERMS_ROWS, 4 * TERMS_ROWS, Splitting::Always(1));
        let pass = Pass { held, streamed, splitting, ..self.pass(of_queries) };
        let fitted = self.planner.fit(
            pass,
            |_| true,
            |planner, mut work| {
                work.merge_none();
                let position_flops = (4 * held * problem.head_size()) as u64;
                let listing = Listing { problem, work: &work, position_flops };
                let mut records = planner.records(&listing, &Turns { whole: 1, ..UNMERGED }, 0)?;
                // Each part goes on from the one before.
                records.iter_mut().for_each(|record| record.batch = record.part);
                records.sort_by_key(|record| record.batch);
                let first_parts = records.iter().take_while(|record| record.part == 0);
                let rows = Vec::from_iter(first_parts.map(|record| record.held_only(0)));
                planner.add(steps.clone(), &work, [rows, records].concat())
            },
        );
        fitted.map(drop)
    }

    fn sink_gradients(&mut self) -> Result<()> {
        let Some(d_sinks) = self.problem.d_sinks() else { return Ok(()) };
        let written = Addressed::new(Source::DSinks, d_sinks, Role::WrittenBlock);
        let tensors =
            [("terms", Some(self.terms.as_role(Role::ReadBlock))), ("written", Some(written))];
        let [batches, heads, positions, _] = self.terms.region();
        let records = heads.filter(|&head| self.problem.is_active(head)).map(|head| Block {
            written: [0..1, head..head + 1, 0..1, 0..1],
            read: [batches.clone(), head..head + 1, positions.clone(), 0..1],
            words: record_words(&[[head; 4]]),
        });
        let job = &mut self.planner.job;
        let fit = job.add(vec![Step::new(Variant::sink_gradients(), &tensors)], records, &[])?;
        fit.map_err(|tensor| job.unbindable(&tensor))
    }

    /// Whole items write their gradients. Split ones run the same kernel with slots bound in their
    /// place, and then each gradient's slots are added up.
    fn input_gradients(&mut self, shape: &Shape) -> Result<Pass> {
        let holds_keys = shape.gives.holds_keys();
        let outputs =
            [("d_first", self.d_input(usize::from(holds_keys))), ("d_second", self.d_input(2))];
        let outputs = outputs.into_iter().zip(shape.gives.sums());
        let outputs =
            Vec::from_iter(outputs.filter_map(|(output, is_given)| is_given.then_some(output)));
        let problem = self.problem;
        let (shared, gap, terms_end) = (self.shared(), self.gap, self.terms.end());

        self.planner.fit(
            self.pass(shape),
            |_| true,
            |planner, work| {
                let held = work.most_merged();
                let partials = |slots, gradient: &Addressed| {
                    Addressed::workspace(Role::Partials, [slots, held, 1, gradient.shape[3]], 1, 16)
                };
                let slot_bytes =
                    outputs.iter().map(|(_, gradient)| partials(1, gradient).end()).sum();
                let slots = planner.slots(&work, slot_bytes, terms_end + 2 * gap);

                let (mut whole, mut parts, mut merges) =
                    (shared.clone(), shared.clone(), Vec::new());
                let mut end = terms_end;
                for (name, gradient) in &outputs {
                    let own = (slots > 0).then(|| partials(slots, gradient).at(end + gap));
                    end = own.as_ref().map_or(end, Addressed::end);
                    whole.push((name, Some(gradient.clone())));
                    parts.push((name, own.clone()));
                    let tensors = [("partials", own), ("written", Some(gradient.clone()))];
                    merges.push(
                        Step::new(Variant::add_parts(holds_keys), &tensors).with_grid([held, 1]),
                    );
                }
                let variant =
                    Variant::backward(problem, &planner.is_bound, shape, work.folded_heads);
                let main = [whole, parts].map(|tensors| {
                    planner.step(variant.clone(), &tensors).with_grid([shape.slices, 1])
                });
                let listing = planner.listing(&work, shape);
                let turns = Turns { whole: 0, parts: 1, merges: 2..2 + merges.len() };
                let records = planner.records(&listing, &turns, slots)?;
                planner.add(main.into_iter().chain(merges).collect(), &work, records)
            },
        )
    }

    fn tensor_gradient(&mut self, output: usize, shape: &Shape) -> Result<()> {
        let problem = self.problem;
        let loads = Vec::from_iter(problem.loads().iter().filter(|load| load.output() == output));
        let axes = |load: &&LoadGradient| {
            load.index().each_ref().map(|index| coordinate(index.nodes().last()?.op()))
        };
        let role = Role::Loads(loads.iter().map(axes).collect());
        let gradient =
            Addressed::new(Source::DTensor(output), &problem.d_tensors()[output], role.clone());
        let needed = [
            problem.sequences().len(),
            problem.q_heads(),
            problem.longest_rows(),
            problem.longest_kv_len(),
        ];
        let has_own_elements = loads.len() <= 1
            && loads.iter().all(|load| load.is_per_score())
            && gradient.shape.iter().zip(needed).all(|(&size, needed)| size >= needed);
        if loads.is_empty() || has_own_elements {
            self.planner.job.fill(&gradient, vec![gradient.region()], 0.0)?;
            return if loads.is_empty() {
                Ok(())
            } else {
                self.add_terms(shape, &loads, &gradient, None)
            };
        }

        // As `tensor_sums.wgsl` lays them out.
        let start = self.terms.end() + self.gap;
        let mut counters = Addressed::workspace(role, gradient.shape, 3, 4).at(start);
        counters.name = gradient.name;
        let [batches, heads, rows, keys] = gradient.shape;
        let words =
            Addressed::workspace(Role::WrittenBlock, [batches, heads, rows, 3 * keys], 1, 4)
                .at(start);
        self.planner.job.fill(&words, vec![words.region()], 0.0)?;
        for round in 0..2 {
            self.add_terms(shape, &loads, &counters, Some(round))?;
        }
        let [counters, written] =
            [&counters, &gradient].map(|t| Some(t.as_role(Role::WrittenBlock)));
        let step = Step::new(Variant::totals(), &[("counters", counters), ("written", written)]);
        self.planner.job.add_blocks(&step, &[(gradient.region(), [0; 4])])
    }

    /// Where scores share elements, `target` holds counters, and there are two rounds.
    fn add_terms(
        &mut self,
        shape: &Shape,
        loads: &[&LoadGradient],
        target: &Addressed,
        round: Option<u32>,
    ) -> Result<()> {
        if widest_load(target) > self.planner.job.device().window_bytes() {
            return Err(self.planner.job.unbindable(target));
        }
        let is_bound = &self.planner.is_bound;
        let variant =
            Variant::tensor_gradient(self.problem, is_bound, shape, loads, round.is_some());
        let tensors = [self.shared(), vec![("d_first", Some(target.clone()))]].concat();
        let step = self.planner.step(variant, &tensors).with_own([round.unwrap_or(0), 0, 0, 0]);
        let fitted = self.planner.fit(
            self.pass(shape),
            |_| true,
            |planner, mut work| {
                work.merge_none();
                let listing = planner.listing(&work, shape);
                let records = planner.records(&listing, &UNMERGED, 0)?;
                planner.add(vec![step.clone()], &work, records)
            },
        );
        fitted.map(drop)
    }
}

fn run(launch: &Launch, mut call: BackwardCall<'_>) -> Result<()> {
    let mut located = launch.locate();
    located.add_all(Source::Input, call.inputs())?;
    located.add(Source::Out, call.out())?;
    located.add(Source::Lse, call.lse())?;
    located.add(Source::DOut, call.d_out())?;
    located.add(Source::DLse, call.d_lse())?;
    located.add(Source::Sinks, call.sinks())?;
    located.add_all(Source::Loaded, call.tensors().iter().copied())?;
    located.add_all(Source::DInput, call.d_inputs().iter().map(|gradient| gradient.as_view()))?;
    located.add_all(Source::DTensor, call.d_tensors().iter().map(|gradient| gradient.as_view()))?;
    located.add(Source::DSinks, call.d_sinks().as_ref().map(|gradient| gradient.as_view()))?;
    located.add(Source::Workspace, call.workspace().as_ref().map(|scratch| scratch.as_view()))?;
    launch.run(&located, Some(call.problem()))
}
