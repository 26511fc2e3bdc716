//! Bad input to appends, copies, merges and the cache. The conformance suite has their results.

use attn_api::DType::{BF16, Bool, F32, I8};
use attn_api::{
    Append, AppendTensors, Attention, CacheConfig, Error, KvCache, Layout, MergePlan, MergeTensors,
    PageCopy, Pairing, Pool, Result, Rope, Step, Tensor, View, ViewMut, copy_pages, merge,
};

use crate::serving::serving;
use crate::support::{FarMemory, Spy, absent, absent_mut, assert_refused};

const NEW: [usize; 4] = [1, 2, 3, 4];
const POOL: [usize; 4] = [2, 2, 4, 4];

fn keys(pool: Pool<'static>) -> AppendTensors<'static> {
    AppendTensors::new(absent(F32, &NEW), pool)
}

fn plain() -> AppendTensors<'static> {
    keys(Pool::new(absent_mut(BF16, &POOL)))
}

#[test]
fn bad_slots_and_rotations_are_refused() {
    let turned = |rope: Rope| Append::new(&[0, 1, 2]).rope(&rope, &[0, 1, 2]);
    let rope = |width, base| Rope::new(Pairing::Halves, width, base);
    let cases = [
        (Append::new(&[0, 1]), "2 values for 3 tokens"),
        (Append::new(&[0, 8, 1]), "slot 8 is past the pool's 8"),
        (Append::new(&[5, 0, 5]), "slot 5 is written twice"),
        (Append::new(&[0, 1, 2]).rope(&rope(4, 1e4), &[0]), "invalid positions"),
        (turned(rope(3, 1e4)), "not even"),
        (turned(rope(usize::MAX - 1, 1e4)), "a row has 4"),
        (turned(rope(2, 1e4).starting_at(3)), "2 features from 3"),
        (turned(rope(2, 0.0)), "base of 0"),
        (turned(Rope::with_frequencies(Pairing::Neighbours, &[f64::NAN])), "not finite"),
    ];
    for (append, words) in cases {
        assert_refused(append.plan(&serving(), plain()), words);
    }
    assert!(Append::new(&[Append::SKIP, 7, Append::SKIP]).plan(&serving(), plain()).is_ok());
}

#[test]
fn bad_append_tensors_are_refused() {
    let (append, scales) = (Append::new(&[0, 1, 2]), || absent_mut(F32, &[2, 2, 4, 1]));
    let pool = |shape: [usize; 4]| Pool::new(absent_mut(F32, &shape));
    let cases = [
        (keys(Pool::new(absent_mut(I8, &POOL))), "has no scales"),
        (keys(Pool::quantised(absent_mut(F32, &POOL), scales())), "must be f8e4m3 or i8"),
        (keys(Pool::quantised(absent_mut(I8, &POOL), absent_mut(F32, &[2, 2, 4]))), "`k_scales`"),
        (
            keys(Pool::with_fixed_scales(absent_mut(I8, &POOL), absent(F32, &[2]))),
            "does not broadcast",
        ),
        (AppendTensors::new(absent(F32, &[0, 1, 1, 1 << 20]), pool([0, 1, 1, 1 << 20])), "limit"),
        (keys(pool([1 << 27, 2, 4, 4])), "limit"),
        (keys(pool([2, 1, 4, 4])), "`k_pool`"),
        (AppendTensors::new(absent(I8, &NEW), pool(POOL)), "`k`: it is i8"),
        (plain().values(absent(F32, &[1, 2, 2, 4]), pool(POOL)), "`v`"),
        (plain().values(absent(F32, &NEW), pool([1, 2, 8, 4])), "`v_pool`"),
        (plain().queries(absent(F32, &[1, 4, 3, 2]), absent_mut(F32, &[1, 4, 3, 2])), "`q`"),
        (plain().queries(absent(F32, &NEW), absent_mut(F32, &[1, 4, 3, 4])), "`rotated q`"),
    ];
    for (tensors, words) in cases {
        assert_refused(append.plan(&serving(), tensors), words);
    }
    let far = FarMemory { bytes: 96, alignment: 16 };
    let k = View::new(&far, Layout::new(F32, &NEW).unwrap()).unwrap();
    assert_refused(append.plan(&serving(), AppendTensors::new(k, pool(POOL))), "not in the memory");
    assert_refused(append.plan(&Spy::with_workspace(0).1, plain()), "appending to a pool");
}

#[test]
fn an_append_plan_takes_new_slots_and_nothing_else() -> Result<()> {
    let backend = serving();
    let k = Tensor::from_slice(&backend, &[7.0_f32, 9.0], &[1, 1, 2, 1])?;
    let mut pool = Tensor::zeros(&backend, F32, &[2, 1, 2, 1])?;
    let mut plan = Append::new(&[0, 1])
        .plan(&backend, AppendTensors::new(k.view(), Pool::new(pool.view_mut())))?;
    plan.update(&Append::new(&[3, Append::SKIP]))?;
    assert_refused(plan.update(&Append::new(&[0, 4])), "past the pool");
    assert_refused(plan.run(plain()), "the shape of `k`");
    plan.run(AppendTensors::new(k.view(), Pool::new(pool.view_mut())))?;
    assert_eq!(pool.to_f32().wait()?, [0.0, 0.0, 0.0, 7.0]);

    let mut plan = Append::new(&[0, 1, 2]).plan(&backend, plain())?;
    let turned = Append::new(&[0, 1, 2]).rope(&Rope::new(Pairing::Halves, 2, 1e4), &[0; 3]);
    assert_refused(plan.update(&turned), "which features it rotates");
    assert_refused(plan.run(plain()), "placeholder");
    assert_refused(
        plan.run(plain().queries(absent(F32, &NEW), absent_mut(F32, &NEW))),
        "which tensors",
    );
    Ok(())
}

#[test]
fn bad_copies_are_refused() {
    let cases: [(&[[u32; 3]], _); 4] = [
        (&[[0, 3, 1]], "page 3, but the pool has 3"),
        (&[[0, 1, 5]], "5 slots, but a page has 4"),
        (&[[0, 2, 1], [1, 2, 1]], "written twice"),
        (&[[0, 1, 1], [1, 2, 1]], "both read and written"),
    ];
    for (copies, words) in cases {
        let copies: Vec<_> =
            copies.iter().map(|&[from, to, rows]| PageCopy::new(from, to, rows)).collect();
        assert_refused(copy_pages(&serving(), &copies, absent_mut(I8, &[3, 1, 4, 2])), words);
    }
    assert_refused(copy_pages(&serving(), &[], absent_mut(I8, &[3, 4, 2])), "`pool`");
}

#[test]
fn bad_merges_are_refused() {
    let part = [absent(BF16, &NEW), absent(F32, &NEW[..3])];
    let with = |second, dtype| MergeTensors::new([part, second], absent_mut(dtype, &NEW));
    let cases = [
        (with([absent(F32, &POOL), part[1]], F32), "`second out`"),
        (with([part[0], absent(BF16, &NEW[..3])], F32), "`second lse`"),
        (MergeTensors::new([part; 2], absent_mut(F32, &[0, 1, 1, 1 << 20])), "limit"),
        (with(part, I8), "`out`"),
        (with(part, F32).lse(absent_mut(F32, &NEW)), "`lse`"),
    ];
    for (tensors, words) in cases {
        assert_refused(MergePlan::new(&serving(), tensors), words);
    }
    assert_refused(merge(&Spy::with_workspace(0).1, with(part, F32)), "merging partial results");
}

#[test]
fn bad_caches_are_refused() {
    let good = || CacheConfig::new(2, 1, 4, F32, 3);
    let cases = [
        (CacheConfig::new(0, 1, 4, F32, 3), "no layers"),
        (good().page_size(0), "no slots"),
        (good().page_size(usize::MAX), "limit"),
        (CacheConfig::new(usize::MAX, 1, 4, F32, 3), "limit"),
        (CacheConfig::new(2, 1, 4, Bool, 3), "float type or i8"),
        (CacheConfig::new(2, 1, 4, BF16, 3), "does not support bf16"),
        (good().value_size(9), "a head size of 9"),
        (good().latent(5), "cannot hold values of 5"),
        (good().rope(Rope::new(Pairing::Halves, 6, 1e4)), "a row has 4"),
    ];
    for (config, words) in cases {
        assert_refused(KvCache::new(&serving(), &config), words);
    }
    assert_refused(KvCache::new(&Spy::with_workspace(0).1, &good()), "paged keys");
}

fn append(step: &mut Step<'_>, layer: usize, shape: [usize; 4]) -> Result<()> {
    let rows = vec![0.0_f32; shape.iter().product()];
    let rows = View::from_slice(&rows, &shape)?;
    step.append(layer, rows, Some(rows), None)
}

#[test]
fn a_misused_cache_stays_as_it_was() -> Result<()> {
    let config = CacheConfig::new(2, 1, 4, F32, 3).page_size(2);
    let mut cache = KvCache::new(&serving(), &config)?;
    let [a, b, freed] = [(); 3].map(|()| cache.add());
    let foreign = KvCache::new(&serving(), &config)?.add();
    cache.free(freed)?;
    for id in [freed, foreign] {
        assert_refused(cache.free(id), "was freed, or belongs to another");
        assert_refused(cache.fork(id), "was freed");
        assert_refused(cache.step(&[(a, 1), (id, 1)]), "was freed");
    }
    assert_refused(cache.truncate(a, 1), "has 0 tokens, not 1");
    assert_refused(cache.step(&[(a, 1), (a, 1)]), "twice");
    assert!(matches!(
        cache.step(&[(a, 3), (b, 3)]),
        Err(Error::CacheFull { needed: 4, free: 3, .. })
    ));
    assert_refused(cache.step(&[(a, usize::MAX), (b, usize::MAX)]), "full");
    assert_refused(cache.step(&[(a, 1)])?.with_positions(&[5]), "no RoPE");

    let mut step = cache.step(&[(a, 3), (b, 1)])?;
    assert_refused(append(&mut step, 2, [1, 1, 4, 4]), "no layer 2");
    assert_refused(append(&mut step, 0, [2, 1, 2, 4]), "2 x 2 tokens, but the step has 4 in 2");
    assert_refused(append(&mut step, 0, [1, 2, 4, 4]), "2 heads of 4, but the cache has 1 of 4");
    let (q, mut out) = (View::from_slice(&[0.0_f32; 16], &[1, 1, 4, 4])?, [0.0_f32; 16]);
    assert_refused(step.append(0, q, None, None), "`v`: it is missing");
    append(&mut step, 0, [1, 1, 4, 4])?;
    let out = ViewMut::from_slice(&mut out, &[1, 1, 4, 4])?;
    assert_refused(step.attend(1, &Attention::new(), q, out, None), "appended to layer 1");
    let result = || absent_mut(F32, &[1, 1, 4, 4]);
    let paged = Attention::new().paged(step.tables());
    assert_refused(step.attend(0, &paged, q, result(), None), "leave them out");
    let narrow = absent(BF16, &[1, 1, 4, 4]);
    assert_refused(step.attend(0, &Attention::new(), narrow, result(), None), "the cache is f32");
    assert_refused(step.commit(), "appended to layer 1");
    assert_eq!((cache.len(a)?, cache.len(b)?, cache.free_pages()), (0, 0, 3));
    Ok(())
}
