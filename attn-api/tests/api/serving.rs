//! Bad input to paged and quantised attention, inactive heads, shards and updates.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use attn_api::DType::{BF16, F8E4M3, F32, I8};
use attn_api::backend::{
    AppendProblem, BackwardProblem, Call, CopyProblem, Kernel, MergeProblem, Prepared,
    PreparedOperation, Problem, Update, host,
};
use attn_api::{
    AttentionBackend, Capacity, Choice, DType, Error, Feature, Features, Gradients, Hints,
    PageTables, Result, Tensors, View,
};

use crate::support::{Options, Spy, absent, absent_mut, assert_refused, placeholders, problem};

/// Has the host's operations, and attention that computes nothing. Its kernels update in place,
/// unless the longest sequence has 13 keys.
#[derive(Default)]
pub struct Serving {
    plans: AtomicUsize,
}

pub fn serving() -> Arc<dyn AttentionBackend> {
    Arc::new(Serving::default())
}

struct Idle;

impl Kernel for Idle {
    fn run(&mut self, _: Call<'_>) -> Result<()> {
        Ok(())
    }

    fn update(&mut self, problem: &Problem) -> Result<Update> {
        if problem.longest_kv_len() == 13 {
            Err(Error::OutOfMemory { bytes: 13, is_on_device: false })
        } else {
            Ok(Update::Done)
        }
    }
}

impl AttentionBackend for Serving {
    fn name(&self) -> &str {
        "serving"
    }

    fn device(&self) -> String {
        "the host".into()
    }

    fn features(&self) -> Features {
        use Feature::*;
        let batches = [SequenceLengths, Ragged, Paged, QuantisedKeys];
        Features::new(
            batches.into_iter().chain([F32, Band, Lse, Dropout, Append, CopyPages, Merge]),
            8,
        )
    }

    fn plan(&self, problem: &Problem, _: &Hints) -> Result<Prepared> {
        self.plans.fetch_add(1, Ordering::Relaxed);
        Ok(Prepared::new(problem, Choice::new("idle", "no other"), Idle))
    }

    fn plan_append(&self, problem: &AppendProblem) -> Result<PreparedOperation<AppendProblem>> {
        Ok(PreparedOperation::new(problem, host::append))
    }

    fn plan_copy(&self, problem: &CopyProblem) -> Result<PreparedOperation<CopyProblem>> {
        Ok(PreparedOperation::new(problem, host::copy_pages))
    }

    fn plan_merge(&self, problem: &MergeProblem) -> Result<PreparedOperation<MergeProblem>> {
        Ok(PreparedOperation::new(problem, host::merge))
    }
}

/// `[2, 1, rows, 4]` queries over a pool of 6 pages of 4.
fn pooled(rows: usize, [q_type, kv_type]: [DType; 2]) -> Tensors<'static> {
    let (q, pool) = ([2, 1, rows, 4], absent(kv_type, &[6, 1, 4, 4]));
    let out_type = if q_type == F8E4M3 { BF16 } else { q_type };
    Tensors::new(absent(q_type, &q), pool, pool, absent_mut(out_type, &q))
}

fn paged(tables: [&[u32]; 2], lens: [usize; 2]) -> Options {
    Options::new().paged(&PageTables::new(4, tables, &lens).unwrap())
}

#[test]
fn page_tables_keep_only_live_ids() {
    let attention = paged([&[5, 2, u32::MAX], &[99]], [5, 0]);
    let problem = Problem::new(&attention, pooled(1, [F32; 2])).unwrap();
    assert_eq!(problem.pages().unwrap().ids(), [5, 2]);
    assert_eq!([3, 4].map(|key| problem.key_place(&problem.sequence(0), key)), [(5, 3), (2, 0)]);
    assert_eq!((problem.longest_kv_len(), problem.sequence(0).q_offset()), (5, 4));
}

#[test]
fn bad_pages_are_refused() {
    assert_refused(PageTables::new(0, [[0]], &[0]), "at least one slot");
    assert_refused(PageTables::new(4, [[0, 1]], &[9]), "length 9, but its table has 2 pages");
    assert_refused(PageTables::new(4, [[0]], &[1, 1]), "1 tables for 2 lengths");
    assert_refused(PageTables::new(4, [[0], [1]], &[1]), "more tables");
    assert_refused(PageTables::new(usize::MAX, [[0]], &[usize::MAX]), "limit");

    let good = || paged([&[0], &[1, 2]], [3, 5]);
    let other = |size, lens: &[usize]| {
        Options::new().paged(&PageTables::new(size, lens.iter().map(|_| [0]), lens).unwrap())
    };
    let cases = [
        (paged([&[0], &[1, 6]], [3, 5]), "sequence 1 has page 6, but the pool has 6"),
        (other(8, &[1, 1]), "pages of 8, but k has pages of 4"),
        (other(4, &[1]), "1 tables, but q holds 2"),
        (good().kv_lens(&[3, 5]), "invalid kv_lens"),
        (good().ragged_keys(&[0, 1, 2]), "invalid ragged_keys"),
        (good().bias(absent(F32, &[4])), "does not broadcast"),
    ];
    for (attention, words) in cases {
        assert_refused(Problem::new(&attention, pooled(1, [F32; 2])), words);
    }
    assert_refused(Problem::new(&good(), pooled(1, [F8E4M3; 2])), "use `kv_scales`");
    let (_, plain) = Spy::with_workspace(0);
    assert_refused(good().plan(&plain, pooled(1, [F32; 2])), "paged keys");
}

#[test]
fn quantised_keys_need_scales_that_fit() {
    let scaled = |dtype, shape: &[usize]| {
        paged([&[0], &[1]], [1, 1]).kv_scales(absent(F32, &[6, 1, 4, 1]), absent(dtype, shape))
    };
    assert!(Problem::new(&scaled(F32, &[1, 1, 1]), pooled(1, [BF16, I8])).is_ok());
    let cases = [
        (paged([&[0], &[1]], [1, 1]), I8, "come with `kv_scales`"),
        (scaled(F32, &[1]), F32, "for fp8 or int8 keys"),
        (scaled(BF16, &[1]), F8E4M3, "`v_scales`: it is bf16"),
        (scaled(F32, &[6, 1, 4, 4]), I8, "does not broadcast to [6, 1, 4, 1]"),
        (scaled(F32, &[1]).key_padding(absent(I8, &[1])), I8, "only keys and values"),
    ];
    for (attention, dtype, words) in cases {
        assert_refused(Problem::new(&attention, pooled(1, [F32, dtype])), words);
    }
    assert_refused(Problem::new(&Options::new(), pooled(1, [I8; 2])), "not a float type");
}

#[test]
fn paged_and_quantised_keys_have_no_gradients() {
    let backward = |attention: Options, dtype| {
        let (q, k) = ([2, 1, 1, 4], [2, 1, 4, 4]);
        let (inputs, out) =
            ([absent(F32, &q), absent(dtype, &k), absent(dtype, &k)], absent(F32, &q));
        let results = [absent_mut(F32, &q), absent_mut(dtype, &k), absent_mut(dtype, &k)];
        BackwardProblem::new(
            &attention,
            Gradients::new(inputs, out, absent(F32, &q[..3]), out, results),
        )
    };
    assert_refused(backward(paged([&[0], &[1]], [1, 1]), F32), "paged keys have no backward");
    let scaled = Options::new().kv_scales(absent(F32, &[1]), absent(F32, &[1]));
    assert_refused(backward(scaled, I8), "quantised keys have no backward");
}

#[test]
fn values_must_really_lie_in_the_keys() {
    let (memory, other) = ([0.0_f32; 12], [0.0_f32; 12]);
    let [k, elsewhere] = [&memory, &other].map(|all| View::from_slice(all, &[1, 1, 3, 4]).unwrap());
    let with = |v: Result<View<'_>>| {
        let tensors =
            Tensors::new(absent(F32, &[1, 1, 1, 4]), k, v?, absent_mut(F32, &[1, 1, 1, 2]));
        Problem::new(&Options::new().values_in_keys(), tensors)
    };
    assert!(with(k.narrow(3, 0, 2)).unwrap().values_in_keys());
    for v in [
        k.narrow(3, 2, 2),
        elsewhere.narrow(3, 0, 2),
        View::from_slice(&memory[..6], &[1, 1, 3, 2]),
    ] {
        assert_refused(with(v), "not the first features");
    }
}

#[test]
fn active_heads_shape_the_output() {
    let some = || Options::new().active_heads(&[false, false, false, true]);
    let full = problem(&some(), [1, 4, 2, 1, 1]).unwrap();
    assert!(full.zeroed_heads().eq(0..3) && !full.is_kv_active(0) && full.is_kv_active(1));
    assert_eq!([2, 3].map(|head| full.out_head(head)), [None, Some(3)]);

    let (q, k) = (absent(F32, &[1, 4, 1, 4]), absent(F32, &[1, 2, 1, 4]));
    let tensors = Tensors::new(q, k, k, absent_mut(F32, &[1, 1, 1, 4]));
    let compact = Problem::new(&some().compact_output(), tensors).unwrap();
    assert_eq!((compact.out_head(3), compact.zeroed_heads().count()), (Some(0), 0));

    assert_refused(problem(&some().compact_output(), [1, 4, 2, 1, 1]), "must be [1, 1, 1, 4]");
    assert_refused(problem(&some(), [1, 2, 2, 1, 1]), "4 values for 2 heads");
    let all = problem(&Options::new().active_heads(&[true; 4]), [1, 4, 4, 1, 1]).unwrap();
    assert!(all.needs().eq([Feature::F32]));
}

#[test]
fn a_shard_must_lie_inside_its_whole() {
    let new = Options::new;
    let cases = [
        (new().key_shard(7, 10), "4 keys from 7, but 10 in all"),
        (new().key_shard(usize::MAX, 10), "but 10 in all"),
        (new().key_shard(0, usize::MAX), "limit"),
        (new().key_shards(&[0], &[4, 4]), "1 values for 2 sequences"),
        (new().key_shards(&[0, 1], &[4, 5]).dropout(0.5, 1), "start alike"),
        (new().key_shard(6, 10).bias(absent(F32, &[4])), "does not broadcast"),
    ];
    for (attention, words) in cases {
        assert_refused(problem(&attention, [2, 1, 1, 1, 4]), words);
    }
    assert_eq!(
        problem(&new().key_shard(6, 10), [2, 1, 1, 1, 4]).unwrap().sequence(1).q_offset(),
        3
    );
}

#[test]
fn an_update_stays_within_the_capacity_or_changes_nothing() {
    let (counted, tensors) = (Arc::new(Serving::default()), || pooled(1, [F32; 2]));
    let (backend, table): (Arc<dyn AttentionBackend>, &[u32]) = (counted.clone(), &[0, 1, 2, 3, 4]);
    let with_lens = |lens| paged([table; 2], lens);
    let hints = Hints::new().with_capacity(Capacity::new(2, 1, 16));
    let mut plan = with_lens([1, 2]).plan_with(&backend, tensors(), &hints).unwrap();
    plan.update(&with_lens([16, 3]), tensors()).unwrap();

    assert_refused(plan.update(&with_lens([17, 3]), tensors()), "17, past the limit of 16");
    assert_refused(plan.update(&with_lens([13, 3]), tensors()), "out of memory");
    assert_refused(plan.update(&with_lens([4, 3]).causal(), tensors()), "causal or window");
    assert_refused(plan.update(&with_lens([4, 3]), pooled(2, [F32; 2])), "the shape of `q`");
    assert_refused(plan.run(&paged([&[1, 0, 2, 3], table], [16, 3]), tensors()), "the page tables");
    assert_eq!((plan.problem().longest_kv_len(), counted.plans.load(Ordering::Relaxed)), (16, 1));

    let mut fixed = with_lens([1, 2]).plan(&backend, tensors()).unwrap();
    assert_refused(fixed.update(&with_lens([1, 2]), tensors()), "only a plan made with one");
    assert_refused(
        with_lens([1, 2]).plan_with(&backend, pooled(2, [F32; 2]), &hints),
        "longest query",
    );
    let uniform = Options::new().plan_with(&backend, placeholders([2, 1, 1, 1, 4]), &hints);
    assert_refused(uniform, "nothing could be updated");
}

#[test]
fn a_backend_with_no_graphs_plans_again() {
    let (spy, backend) = Spy::with_workspace(0);
    let (hints, shape) = (Hints::new().with_capacity(Capacity::new(1, 1, 8)), [1, 1, 1, 1, 8]);
    let mut plan =
        Options::new().kv_lens(&[2]).plan_with(&backend, placeholders(shape), &hints).unwrap();
    plan.update(&Options::new().kv_lens(&[7]), placeholders(shape)).unwrap();
    assert_eq!((plan.problem().longest_kv_len(), spy.plans()), (7, 2));
    let invariant = Hints::new().with_batch_invariance();
    assert_refused(
        Options::new().plan_with(&backend, placeholders(shape), &invariant),
        "batch invariance",
    );
}

#[test]
fn shared_prefixes_are_found_or_refused() {
    let (backend, hints) = (serving(), Hints::new().with_shared_prefixes());
    let plan = |attention: Options, hints: &Hints| {
        attention.plan_with(&backend, pooled(1, [F32; 2]), hints)
    };
    let shared = |tables, lens| plan(paged(tables, lens), &hints).unwrap().choice().shared_keys();
    assert_eq!(shared([&[3, 1, 0], &[3, 1, 2]], [9, 12]), 8);
    assert_eq!(shared([&[3, 1], &[3, 1]], [7, 8]), 4);
    assert_eq!(shared([&[3, 1], &[2, 1]], [8, 8]), 0);

    let good = || paged([&[3, 1], &[3, 2]], [8, 8]);
    let updatable = hints.clone().with_capacity(Capacity::new(2, 1, 8));
    assert_refused(plan(good().q_lens(&[1, 0]), &updatable), "none may be padding");
    assert_refused(
        plan(good().dropout(0.5, 0), &Hints::new().with_batch_invariance()),
        "not batch invariant",
    );
    assert_refused(plan(good().dropout(0.5, 0), &hints), "neither dropout");
    assert_refused(plan(good(), &hints.clone().with_batch_invariance()), "nor batch invariance");
    assert_refused(
        Options::new().plan_with(&backend, placeholders([2, 1, 1, 1, 4]), &hints),
        "paged keys",
    );
    let (q, pool) = ([2, 2, 3, 4], absent(F32, &[6, 2, 4, 4]));
    let by_head = Tensors::new(absent(F32, &q), pool, pool, absent_mut(F32, &q));
    assert_refused(good().plan_with(&backend, by_head, &hints), "in one run");
}

/// Plans something other than what it is asked for.
struct Stale(Problem);

impl AttentionBackend for Stale {
    fn name(&self) -> &str {
        "stale"
    }

    fn device(&self) -> String {
        "the host".into()
    }

    fn features(&self) -> Features {
        serving().features()
    }

    fn plan(&self, _: &Problem, hints: &Hints) -> Result<Prepared> {
        serving().plan(&self.0, hints)
    }
}

#[test]
fn a_kernel_made_for_another_problem_is_refused_at_once() {
    let stale: Arc<dyn AttentionBackend> =
        Arc::new(Stale(problem(&Options::new(), [1, 1, 1, 999, 4]).unwrap()));
    for hints in [Hints::new(), Hints::new().with_shared_prefixes()] {
        let plan = paged([&[3, 1], &[3, 2]], [8, 8]).plan_with(&stale, pooled(1, [F32; 2]), &hints);
        assert!(matches!(plan, Err(Error::PlanMismatch { .. })), "{plan:?}");
    }
}

#[test]
fn shared_prefixes_update_in_place() {
    let counted = Arc::new(Serving::default());
    let (backend, tensors): (Arc<dyn AttentionBackend>, _) =
        (counted.clone(), || pooled(1, [F32; 2]));
    let hints = Hints::new().with_shared_prefixes().with_capacity(Capacity::new(2, 1, 20));
    let mut plan =
        paged([&[0], &[1]], [1, 2]).causal().plan_with(&backend, tensors(), &hints).unwrap();
    let forked = |len| paged([&[3, 1, 0, 4, 5], &[3, 2]], [len, 8]).causal();
    plan.update(&forked(9), tensors()).unwrap();
    // The keys after the prefix are the 13 that this backend fails on.
    assert_refused(plan.update(&forked(17), tensors()), "out of memory");
    assert_eq!((plan.problem().longest_kv_len(), counted.plans.load(Ordering::Relaxed)), (9, 2));
}
