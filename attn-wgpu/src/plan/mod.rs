//! Schedules the passes of a problem within the device's limits.

mod backward;
mod costs;
mod forward;
mod records;
mod work;

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{Coord, Op};
use attn_api::limits::MAX_SPLITS;
use attn_api::{Choice, Error, Hints, Result};
use attn_sparse::schedule::{KeySchedule, Schedule, Splitting, Tiling};

use crate::context::saturate;
use crate::launch::{Addressed, Fit, Job, Launch, Places, Record, Role, Source, Step};
use crate::shape::{Demand, Gives, Loop, Shape};
use crate::source::{self, Reading};
use crate::{WgpuBackend, unusable_hint};
pub(crate) use backward::backward;
pub(crate) use forward::forward;
use records::{ItemRecord, Listing, Turns};
use work::Work;

/// The cache that the keys and values of the heads running together should fit.
const CACHE_BYTES: usize = 16 << 20;
/// The fewest streamed positions that repay a part's start and its merge.
const MIN_PART_LENGTH: usize = 256;
/// The same in decode, where a part waits for each of its short tiles in turn.
const MIN_DECODE_PART_LENGTH: usize = 64;
/// Tiles of up to this many rows wait for their keys, and not for their products.
const FEW_ROWS: usize = 16;
/// Partial results past this many bytes are merged in batches, even where a buffer holds more.
const PARTIAL_BYTES: u64 = 256 << 20;

struct Planner<'a> {
    job: Job<'a>,
    problem: &'a Problem,
    hints: &'a Hints,
    /// Which of the expressions' tensors have a binding of their own, and those tensors.
    is_bound: Vec<bool>,
    loaded: Vec<Addressed>,
}

/// How the work of one kernel is cut up.
#[derive(Clone, Copy)]
struct Pass {
    holds_keys: bool,
    held: usize,
    streamed: usize,
    folds: bool,
    splitting: Splitting,
    /// The most pages of the pool that one part may span.
    pages: Option<usize>,
    most_splits: usize,
}

impl<'a> Planner<'a> {
    /// The kernels use up to `bindings` storage buffers themselves. The rest go to the largest of the
    /// expressions' tensors, and each run copies the others into the table, on the device.
    fn new(
        backend: &'a WgpuBackend,
        problem: &'a Problem,
        hints: &'a Hints,
        bindings: usize,
    ) -> Result<Self> {
        let mut job = Job::new(backend);
        job.list(problem.pages().map_or(&[], |tables| tables.ids()))?;
        let spare = storage_bindings(backend) - bindings;
        let mut loaded = Vec::from_iter((0..problem.tensors().len()).map(|n| loaded(problem, n)));
        let ranked = Vec::from_iter(loaded.iter().map(|tensor| tensor.whole().bytes()).zip(0..));
        let larger = |own: &(u64, usize)| ranked.iter().filter(|&other| other > own).count();
        let is_bound = Vec::from_iter(ranked.iter().map(|own| larger(own) < spare));
        loaded.retain(|tensor| matches!(tensor.source, Source::Loaded(n) if is_bound[n]));

        // No schedule helps these, and the last ones that would be tried have millions of items.
        let is_too_wide = |tensor: &&Addressed| widest_load(tensor) > job.device().window_bytes();
        match loaded.iter().find(is_too_wide) {
            Some(tensor) if !problem.q().shape().contains(&0) => Err(job.unbindable(tensor)),
            _ => Ok(Self { job, problem, hints, is_bound, loaded }),
        }
    }

    fn reading(&self) -> Reading<'_> {
        Reading { problem: self.problem, is_bound: &self.is_bound }
    }

    /// Q, K and V.
    fn inputs(&self) -> [Addressed; 3] {
        let problem = self.problem;
        let roles =
            [(problem.q(), Role::Queries), (problem.k(), Role::Keys), (problem.v(), Role::Keys)];
        std::array::from_fn(|n| Addressed::new(Source::Input(n), roles[n].0, roles[n].1.clone()))
    }

    /// Adds Q, K, V and the expressions' tensors to those that a step may bind.
    fn step(&self, variant: source::Variant, tensors: &[(&str, Option<Addressed>)]) -> Step {
        let inputs = ["q", "k", "v"].into_iter().zip(self.inputs().map(Some));
        let loads = variant.bound_loads();
        let mut step = Step::new(variant, &Vec::from_iter(inputs.chain(tensors.iter().cloned())));
        step.bound.extend(self.loaded[..loads].iter().cloned().map(Some));
        step
    }

    /// The fastest way to cut up a main loop's work.
    fn pass(&self, shape: &Shape) -> Pass {
        let Shape { held, streamed, .. } = *shape;
        let holds_keys = shape.gives.holds_keys();
        // A core holds only one or two workgroups that take this much of its memory.
        let crowding = if shape.shared_memory > 32 << 10 { 4 } else { 1 };
        let items = self.job.device().busy_workgroups() / crowding;
        // Under batch invariance even a full batch would be cut that finely.
        let is_fine = shape.main_loop == Loop::Decode && !self.hints.is_batch_invariant();
        let least = if is_fine { MIN_DECODE_PART_LENGTH } else { MIN_PART_LENGTH };
        let min_tiles = least.div_ceil(streamed);
        let has_few_rows = shape.main_loop == Loop::Decode
            || (shape.gives == Gives::Output
                && Demand::of(self.problem, shape.gives).held <= FEW_ROWS);
        // Equal parts would leave a part of the device idle, or add a wave, for most batch sizes.
        let splitting = match has_few_rows && self.may_sort() {
            true => Splitting::Even { workers: items, min_tiles },
            false => Splitting::Balanced { items, min_tiles },
        };
        let rows = if holds_keys { streamed } else { held };
        let folds = Tiling::fitted(rows, 1, self.problem, self.hints).folded_heads() > 1;
        let splitting = splitting.following(self.hints);
        Pass { holds_keys, held, streamed, folds, splitting, pages: None, most_splits: 1 }
    }

    /// Sorting by length would scatter neighbouring items over a large tensor's windows.
    fn may_sort(&self) -> bool {
        !self.inputs().iter().chain(&self.loaded).any(|tensor| self.job.is_large(tensor))
    }

    /// Calls `add` with the work of the `wanted` sequences, and gives the pass as it came to fit.
    /// While some item spans more of a tensor than a binding holds, it unfolds the heads, splits
    /// further, and at last leaves part of each tile unused.
    fn fit(
        &mut self,
        mut pass: Pass,
        wanted: impl Fn(&Sequence) -> bool,
        mut add: impl FnMut(&mut Self, Work) -> Result<Fit>,
    ) -> Result<Pass> {
        loop {
            let work = self.work(pass, &wanted)?;
            pass.most_splits = work.most_splits();
            let is_divisible = work.items.iter().any(|item| item.length > pass.streamed);
            match add(self, work)? {
                Ok(()) => return Ok(pass),
                Err(tensor) => pass = self.narrowed(pass, &tensor, is_divisible)?,
            }
        }
    }

    fn work(&self, pass: Pass, wanted: impl Fn(&Sequence) -> bool) -> Result<Work> {
        let problem = self.problem;
        let (rows, keys) =
            if pass.holds_keys { (pass.streamed, pass.held) } else { (pass.held, pass.streamed) };
        let tiling =
            if pass.folds { Tiling::folded(rows, keys, problem) } else { Tiling::new(rows, keys) };
        if pass.holds_keys {
            let mut schedule = KeySchedule::new(problem, tiling)?;
            if self.may_sort() {
                schedule.balance(self.job.device().busy_workgroups() / 2);
            }
            return Work::of_keys(problem, &schedule, pass.splitting);
        }
        let splitting = if pass.pages.is_some() { Splitting::Always(1) } else { pass.splitting };
        let mut schedule =
            Schedule::of_sequences(&problem.with_blocks_kept(), tiling, splitting, wanted)?;
        if self.may_sort() {
            schedule.balance(problem, CACHE_BYTES, 1);
        }
        let mut work = Work::of_rows(problem, &schedule)?;
        if let Some((tables, pages)) = problem.pages().zip(pass.pages) {
            work.split_by_pages(tables, pages, pass.splitting, pass.streamed)?;
        }
        Ok(work)
    }

    /// The next way to try, after one item has needed too much of `tensor`.
    fn narrowed(&self, pass: Pass, tensor: &Addressed, is_divisible: bool) -> Result<Pass> {
        if self.hints.is_batch_invariant() {
            return Err(self.over_a_binding("with batch invariance", tensor));
        }
        let is_loaded = matches!(tensor.role, Role::Loads(_));
        let is_streamed =
            tensor.role != Role::Partials && (tensor.role == Role::Keys) != pass.holds_keys;
        let is_paged = tensor.role == Role::Keys && self.problem.pages().is_some();
        if tensor.role != Role::Keys
            && pass.folds
            && !(pass.holds_keys && tensor.role == Role::Partials)
        {
            return Ok(Pass { folds: false, ..pass });
        }
        if !is_streamed && pass.held > 1 {
            return Ok(Pass { held: pass.held / 2, ..pass });
        }

        let parts = match pass.splitting {
            Splitting::Always(parts) => parts,
            _ => pass.most_splits,
        };
        let can_split = match is_paged {
            true => pass.pages != Some(1),
            false => is_divisible && parts < MAX_SPLITS && pass.pages.is_none(),
        };
        if (is_streamed || is_loaded) && can_split {
            if self.hints.splits().is_some() {
                return Err(self.over_a_binding(&format!("with {parts} splits"), tensor));
            } else if !is_paged {
                return Ok(Pass { splitting: Splitting::Always(2 * parts), ..pass });
            }
            let page_bytes = tensor.strides[0].unsigned_abs().max(1);
            let most = saturate(self.job.device().window_bytes() / page_bytes).max(1);
            let pages = Some(pass.pages.map_or(most, |pages| most.min(pages / 2)));
            return Ok(Pass { pages, ..pass });
        }
        if is_streamed && !is_paged && pass.streamed > 1 {
            Ok(Pass { streamed: pass.streamed / 2, ..pass })
        } else if is_loaded && pass.held > 1 {
            Ok(Pass { held: pass.held / 2, ..pass })
        } else {
            Err(self.job.unbindable(tensor))
        }
    }

    fn over_a_binding(&self, demand: &str, tensor: &Addressed) -> Error {
        let (name, limit) = (tensor.name, self.job.device().binding_bytes());
        unusable_hint(format!(
            "{demand}, a part of `{name}` is over the {limit} bytes of a binding"
        ))
    }

    /// The slots of one batch, if each takes `slot_bytes` of a workspace that has `taken` in use.
    fn slots(&self, work: &Work, slot_bytes: u64, taken: u64) -> usize {
        let device = self.job.device();
        let room = PARTIAL_BYTES
            .min(device.window_bytes())
            .min(device.buffer_bytes().saturating_sub(taken));
        // A merge needs all its parts at once.
        work.slots().min(saturate(room / slot_bytes.max(1)).max(work.most_splits()))
    }

    fn listing<'w>(&self, work: &'w Work, shape: &Shape) -> Listing<'w>
    where
        'a: 'w,
    {
        let problem = self.problem;
        // Streaming is bound by memory, which costs about as much as this many rows would.
        let held = if shape.main_loop == Loop::Decode { 32 } else { shape.held };
        let operations: usize = problem.programs().map(|(_, p)| p.nodes().len()).sum();
        let [first, second] = shape.gives.sums().map(usize::from);
        let (dots, sums) = match shape.gives {
            Gives::Output | Gives::Values => (problem.head_size(), problem.value_size()),
            _ => (
                problem.head_size() + problem.value_size(),
                first * problem.head_size() + second * problem.value_size(),
            ),
        };
        let speed = if shape.main_loop == (Loop::Cooperative { is_half: true }) { 4 } else { 1 };
        // An atomic addition takes about as long as this many multiplications.
        let atomics = if shape.gives == Gives::Tensor { 1024 } else { 0 };
        let score_flops = 2 * (shape.slices * (dots + operations) + sums) / speed + atomics;
        Listing { problem, work, position_flops: (held * score_flops.max(1)) as u64 }
    }

    fn records<'w>(
        &self,
        listing: &'w Listing<'w>,
        turns: &Turns,
        slots: usize,
    ) -> Result<Vec<ItemRecord<'w>>> {
        let [q, k, v] = self.inputs().map(|tensor| self.job.is_large(&tensor));
        listing.records(turns, slots, if listing.work.holds_keys { q } else { k || v })
    }

    fn add(
        &mut self,
        mut steps: Vec<Step>,
        work: &Work,
        records: Vec<ItemRecord<'_>>,
    ) -> Result<Fit> {
        steps.iter_mut().for_each(|step| step.folded_heads = work.folded_heads);
        self.job.make_room(records.iter().map(Record::flops).fold(0, u64::saturating_add));
        self.job.add(steps, records, &work.run_words())
    }

    /// The choice names the first of the main loops, which holds rows.
    fn choice(&self, loops: &[(Shape, Pass)]) -> Choice {
        let (shape, pass) = &loops[0];
        let parts = loops.iter().map(|(_, pass)| pass.most_splits).max().unwrap_or(1);
        Choice::new(shape.family, shape.reason())
            .with_costs(self.costs(shape, parts))
            .with_tile(pass.held, pass.streamed)
            .following(self.hints, parts)
            .with_shared_memory(
                loops.iter().map(|(shape, _)| shape.shared_memory).max().unwrap_or(0),
            )
    }

    /// The launch, and the bytes of workspace that it needs.
    fn finish(mut self) -> Result<(Launch, usize)> {
        let places = Places::new(&mut self.job, self.problem, &self.is_bound)?;
        let workspace = saturate(self.job.workspace_bytes());
        Ok((Launch::new(self.job, places)?, workspace))
    }
}

fn storage_bindings(backend: &WgpuBackend) -> usize {
    backend.context.capabilities.limits.max_storage_buffers_per_shader_stage as usize
}

/// The tensor at `index` among those that the expressions read.
fn loaded(problem: &Problem, index: usize) -> Addressed {
    let loads = problem.programs().flat_map(|(_, program)| {
        program.nodes().iter().filter_map(move |node| match node.op() {
            Op::Load { tensor, index: axes } if tensor == index => {
                Some(axes.map(|axis| coordinate(program.nodes()[axis.index()].op())))
            }
            _ => None,
        })
    });
    Addressed::new(Source::Loaded(index), &problem.tensors()[index], Role::Loads(loads.collect()))
}

fn coordinate(op: Op) -> Option<Coord> {
    match op {
        Op::Coord(coord) => Some(coord),
        _ => None,
    }
}

/// The most bytes that one load may reach for a single score, which no tiling can lessen.
fn widest_load(tensor: &Addressed) -> u64 {
    let Role::Loads(loads) = &tensor.role else { return 0 };
    let indices = |coord| match coord {
        Some(Coord::Batch | Coord::Head | Coord::KvHead | Coord::Row | Coord::Kv) => 0..1,
        _ => 0..usize::MAX,
    };
    loads.iter().map(|axes| tensor.span(axes.map(indices)).bytes()).max().unwrap_or(0)
}
