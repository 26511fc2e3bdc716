use std::num::NonZeroUsize;

use attn_api::DType::{Bool, F32};
use attn_api::expr::Table;
use attn_api::{Error, Hints, Layout, PlanCache, Result, Tensor, Tensors, View, ViewMut};

use crate::support::{FarMemory, Options, Spy, absent, assert_refused, mask, placeholders};

const SHAPE: [usize; 5] = [1, 1, 1, 4, 4];

/// Calls `run` with real tensors of `SHAPE`, and gives the two numbers that a [`Spy`] writes.
fn spied(
    keys: impl FnOnce(View<'_>) -> View<'_>,
    run: impl FnOnce(Tensors<'_>) -> Result<()>,
) -> Result<[f32; 2]> {
    let zeros = |rows| Tensor::zeros(&Spy::with_workspace(0).1, F32, &[1, 1, rows, 4]);
    let (input, mut out) = (zeros(4)?, zeros(4)?);
    let k = keys(input.view());
    let result = run(Tensors::new(input.view(), k, k, out.view_mut()));
    let written = out.to_f32().wait()?;
    assert!(result.is_ok() || written == [0.0; 16], "a refused call wrote its output");
    result.map(|()| [written[0], written[1]])
}

fn whole(keys: View<'_>) -> View<'_> {
    keys
}

fn every(step: i32) -> Options {
    Options::new().mask(mask(move |at| (at.kv() % step).eq(0)))
}

#[test]
fn a_plan_takes_new_scalars() {
    let (spy, backend) = Spy::with_workspace(0);
    let mut plan = Options::new().softcap(5.0).plan(&backend, placeholders(SHAPE)).unwrap();
    let changed = Options::new().softcap(9.0).scale(3.0);
    assert_eq!(spied(whole, |tensors| plan.run(&changed, tensors)), Ok([3.0, 0.0]));
    assert_eq!(spy.plans(), 1);
}

#[test]
fn a_run_that_differs_from_its_plan_says_how() {
    let (_, backend) = Spy::with_workspace(0);
    let new = Options::new;
    let tabled = |value: f32| new().score(|s, at| s + Table::new([value]).at(at.kv()));
    let cases = [
        (new(), new().causal(), "the causal or window bounds"),
        (new().kv_lens(&[2]), new().kv_lens(&[3]), "the lengths or offsets"),
        (new(), new().q_offset(1), "the lengths or offsets"),
        (new(), new().softcap(1.0), "the score change"),
        (new(), new().scale(0.0), "the score change"),
        (tabled(1.0), tabled(2.0), "the score change"),
        (new(), every(2), "the mask;"),
        (every(2), every(3), "the mask's parameters"),
        (new().bias(absent(F32, &[4])), new(), "which tensors it has"),
    ];
    for (planned, run, words) in cases {
        let mut plan = planned.plan(&backend, placeholders(SHAPE)).unwrap();
        assert_refused(spied(whole, |tensors| plan.run(&run, tensors)), words);
    }

    let mut plan = new().plan(&backend, placeholders(SHAPE)).unwrap();
    let shorter = spied(|k| k.narrow(2, 0, 3).unwrap(), |tensors| plan.run(&new(), tensors));
    assert_refused(shorter, "the shape of `k`");
    let swapped = spied(|k| k.transpose(2, 3).unwrap(), |tensors| plan.run(&new(), tensors));
    assert_refused(swapped, "the strides of `k`");
    assert_refused(plan.run(&new(), placeholders(SHAPE)), "a placeholder can be planned for");
}

#[test]
fn alignment_may_rise_but_not_fall() {
    let (_, backend) = Spy::with_workspace(0);
    let store = Tensor::zeros(&backend, F32, &[8]).unwrap();
    let biased = |start| Options::new().bias(store.view().narrow(0, start, 4).unwrap());
    let mut plan = biased(2).plan(&backend, placeholders(SHAPE)).unwrap();
    assert_eq!(plan.problem().tensors()[0].alignment(), 8);
    spied(whole, |tensors| plan.run(&biased(4), tensors)).unwrap();
    assert_refused(spied(whole, |tensors| plan.run(&biased(1), tensors)), "alignment of `bias`");
}

#[test]
fn a_backend_never_sees_what_it_does_not_list_or_reach() {
    let (spy, backend) = Spy::with_workspace(0);
    let sinks = Options::new().sinks(absent(F32, &[2]));
    let refusal = sinks.plan(&backend, placeholders([1, 2, 1, 4, 4]));
    assert_refused(refusal, "`spy` does not support grouped heads, sinks");

    let wide = Layout::new(F32, &[1, 1, 1, 9]).unwrap();
    let (input, out) = (View::placeholder(wide), ViewMut::placeholder(wide).unwrap());
    let refusal = Options::new().plan(&backend, Tensors::new(input, input, input, out));
    assert_refused(refusal, "a head size of 9 (its limit is 8)");

    let memory = FarMemory { bytes: 16, alignment: 16 };
    let far = Options::new().bias(View::new(&memory, Layout::new(F32, &[4]).unwrap()).unwrap());
    let wrong_device = Err(Error::WrongDevice { tensor: "bias", backend: "spy".into() });
    assert_eq!(spied(whole, |tensors| far.run(&backend, tensors)), wrong_device);
    assert_eq!(spy.plans(), 0);
    let mut plan =
        Options::new().bias(absent(F32, &[4])).plan(&backend, placeholders(SHAPE)).unwrap();
    assert_eq!(spied(whole, |tensors| plan.run(&far, tensors)), wrong_device);
}

#[test]
fn hints_are_followed_or_refused() {
    let (_, backend) = Spy::with_workspace(0);
    let plan = |hints: Hints| Options::new().plan_with(&backend, placeholders(SHAPE), &hints);
    let met = Hints::new().with_family("only").with_tile(4, 8).with_splits(1);
    let choice = plan(met.with_shared_memory(100)).unwrap().choice().to_string();
    assert_eq!(choice, "only, 4 x 8 tiles (no other)");
    assert_refused(plan(Hints::new().with_family("other")), "ask for family `other`");
    assert_refused(plan(Hints::new().with_tile(8, 4)), "ask for a tile of 8 x 4");
    assert_refused(plan(Hints::new().with_splits(2)), "ask for 2 splits");
    assert_refused(plan(Hints::new().with_shared_memory(99)), "99 bytes of shared memory");
    assert_refused(plan(Hints::new().with_splits(0)), "invalid splits");
    assert_refused(plan(Hints::new().with_splits(1025)), "past the limit of 1024");
    assert_refused(plan(Hints::new().with_tile(0, 8)), "invalid tile");
}

#[test]
fn a_workspace_is_owned_or_borrowed_and_never_too_small() {
    let (_, backend) = Spy::with_workspace(32);
    let plain = Options::new();
    assert_eq!(spied(whole, |tensors| plain.run(&backend, tensors)), Ok([0.5, 32.0]));

    let hints = Hints::new().with_borrowed_workspace();
    let mut plan = plain.plan_with(&backend, placeholders(SHAPE), &hints).unwrap();
    assert_refused(spied(whole, |tensors| plan.run(&plain, tensors)), "0 bytes, but needs 32");
    let mut lend = |start, len| {
        let mut store = Tensor::zeros(&backend, Bool, &[64]).unwrap();
        spied(whole, |tensors| {
            plan.run(&plain, tensors.workspace(store.view_mut().narrow(0, start, len)?))
        })
    };
    assert_eq!(lend(0, 48), Ok([0.5, 48.0]));
    assert_refused(lend(0, 31), "31 bytes, but needs 32");
    assert_refused(lend(8, 48), "aligned to 16 bytes");
}

#[test]
fn the_cache_keeps_the_most_recent_plans_of_each_backend() {
    let [(spy, backend), (other_spy, other)] = [0, 0].map(Spy::with_workspace);
    let mut cache = PlanCache::new(NonZeroUsize::new(2).unwrap());
    let mut run = |backend, attention: Options| spied(whole, |t| cache.run(backend, &attention, t));
    for (step, plans) in [(2, 1), (2, 1), (3, 2), (2, 2), (4, 3), (2, 3), (3, 4)] {
        let scale = plans as f32;
        assert_eq!(run(&backend, every(step).scale(scale)), Ok([scale, 0.0]));
        assert_eq!(spy.plans(), plans);
    }

    assert_refused(run(&backend, Options::new().ragged_keys(&[0, 4])), "does not support");
    run(&backend, every(2)).unwrap();
    assert_eq!(spy.plans(), 4, "a refused call evicted a plan");
    run(&other, every(2)).unwrap();
    assert_eq!(other_spy.plans(), 1);
}

#[test]
fn a_cache_for_layers_keeps_a_plan_for_each_mask_until_the_sizes_change() {
    let (spy, backend) = Spy::with_workspace(0);
    let mut cache = PlanCache::for_layers(NonZeroUsize::new(2).unwrap());
    let mut run =
        |attention: Options| spied(whole, |t| cache.run(&backend, &attention, t)).unwrap();
    for layer in (2..32).chain(2..32) {
        run(every(layer));
    }
    assert_eq!(spy.plans(), 30);
    for layer in [2, 3] {
        run(every(layer).kv_lens(&[3]));
    }
    run(every(31));
    assert_eq!(spy.plans(), 33, "plans for another length were kept");
    for layer in (100..400).chain([100]) {
        run(every(layer));
    }
    assert_eq!(spy.plans(), 334, "the cache has no bound");
}
