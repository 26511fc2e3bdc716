// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! A program that calls the main entry points over views. Its queries and keys are zeros, so each
//! output is the mean of the values that its row sees.

use attn_kit::approximate::{Selection, Selector};
use attn_kit::expr::Slot;
use attn_kit::heads::HeadTable;
use attn_kit::masks::{Causal, Documents, SlidingWindow, from_expr};
use attn_kit::{
    Append, AppendTensors, Attention, CacheConfig, DType, Error, Gradients, Hints, KvCache,
    MergeTensors, PageTables, Pool, Result, SparseMask, Tensor, Tensors, View, ViewMut, merge,
    registry,
};

const SHAPE: [usize; 4] = [1, 1, 3, 1];
const ROWS: [usize; 3] = [1, 1, 3];

fn inputs() -> Result<[View<'static>; 2]> {
    Ok([View::from_slice(&[0.0_f32; 3], &SHAPE)?, View::from_slice(&[2.0_f32, 4.0, 9.0], &SHAPE)?])
}

#[track_caller]
fn assert_near(got: &[f32], want: &[f32]) {
    let is_near = got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-4);
    assert!(is_near && got.len() == want.len(), "{got:?} is not {want:?}");
}

fn means(attention: &Attention<View<'_>>) -> Result<[f32; 3]> {
    let ([zeros, values], mut out) = (inputs()?, [f32::NAN; 3]);
    let tensors = Tensors::new(zeros, zeros, values, ViewMut::from_slice(&mut out, &SHAPE)?);
    attention.run(&registry::named("cpu")?, tensors)?;
    Ok(out)
}

#[test]
fn options() -> Result<()> {
    let new = Attention::<View<'_>>::new;
    let bias = [2.0_f32.ln(), 0.0, f32::NEG_INFINITY];
    let bias = View::from_slice(&bias, &[3])?;
    let keep = View::from_slice(&[false, true, true], &[1, 3])?;
    let (slot, bounds) = (Slot::<f32>::new(), [0, 2, 3]);
    let all = [
        (new().scale(3.0).softcap(30.0), [5.0; 3]),
        (new().causal(), [2.0, 3.0, 5.0]),
        (new().causal().q_offset(-1), [0.0, 2.0, 3.0]),
        (new().window(0, 1), [3.0, 6.5, 9.0]),
        (new().q_lens(&[2]).kv_lens(&[2]), [3.0, 3.0, 0.0]),
        (new().ragged_queries(&bounds).ragged_keys(&bounds), [3.0, 3.0, 9.0]),
        (new().bias(bias), [8.0 / 3.0; 3]),
        (new().alibi(&[2.0_f32.ln()]), [25.0 / 7.0, 4.75, 46.0 / 7.0]),
        (new().mask_tensor(keep), [6.5; 3]),
        (new().key_padding(keep), [6.5; 3]),
        (new().sinks(View::from_slice(&[0.0_f32], &[1])?), [3.75; 3]),
        (new().active_heads(&[false]), [0.0; 3]),
        (new().mask(Causal.and(Documents::from_lengths(&[1, 2]))), [2.0, 4.0, 6.5]),
        (new().mask(SlidingWindow::causal(0).or(from_expr(|at| at.kv().eq(0)))), [2.0, 3.0, 5.5]),
        (new().score(|s, at| s + slot.at([at.kv()])).bind(&slot, bias), [8.0 / 3.0; 3]),
        ("0+1".parse::<HeadTable>()?.apply(0, new().causal())?, [2.0, 3.0, 6.5]),
    ];
    for (attention, want) in all {
        assert_near(&means(&attention)?, &want);
    }
    assert!(matches!(means(&new().softcap(0.0)), Err(Error::InvalidOption { .. })));
    Ok(())
}

#[test]
fn a_plan_on_device_tensors() -> Result<()> {
    let backend = registry::best()?;
    let zeros = Tensor::zeros(&backend, DType::F32, &SHAPE)?;
    let values = Tensor::from_slice(&backend, &[2.0_f32, 4.0, 9.0], &SHAPE)?;
    let mut out = Tensor::zeros(&backend, DType::F32, &SHAPE)?;
    let (zeros, values, causal) = (zeros.view(), values.view(), Attention::new().causal());

    let hints = Hints::new().with_batch_invariance();
    let mut plan =
        causal.plan_with(&backend, Tensors::new(zeros, zeros, values, out.view_mut()), &hints)?;
    plan.run(&causal, Tensors::new(zeros, zeros, values, out.view_mut()))?;
    assert_near(&out.to_f32().wait()?, &[2.0, 3.0, 5.0]);

    let other = plan.run(&Attention::new(), Tensors::new(zeros, zeros, values, out.view_mut()));
    assert!(matches!(other, Err(Error::PlanMismatch { .. })));
    Ok(())
}

#[test]
fn gradients() -> Result<()> {
    let (cpu, [zeros, values], causal) =
        (registry::named("cpu")?, inputs()?, Attention::new().causal());
    let [mut out, mut lse, mut dq, mut dk, mut dv] = [[f32::NAN; 3]; 5];
    let tensors = Tensors::new(zeros, zeros, values, ViewMut::from_slice(&mut out, &SHAPE)?);
    causal.run(&cpu, tensors.lse(ViewMut::from_slice(&mut lse, &ROWS)?))?;
    assert_near(&lse, &[1.0, 2.0, 3.0].map(f32::ln));

    let gradients = Gradients::new(
        [zeros, zeros, values],
        View::from_slice(&out, &SHAPE)?,
        View::from_slice(&lse, &ROWS)?,
        View::from_slice(&[6.0_f32; 3], &SHAPE)?,
        [
            ViewMut::from_slice(&mut dq, &SHAPE)?,
            ViewMut::from_slice(&mut dk, &SHAPE)?,
            ViewMut::from_slice(&mut dv, &SHAPE)?,
        ],
    );
    causal.backward(&cpu, gradients)?;
    assert_near(&[dq, dk, dv].concat(), &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 11.0, 5.0, 2.0]);
    Ok(())
}

#[test]
fn shards_merge() -> Result<()> {
    let (cpu, [zeros, values]) = (registry::named("cpu")?, inputs()?);
    let shard = |start, len| -> Result<[[f32; 3]; 2]> {
        let [mut out, mut lse] = [[f32::NAN; 3]; 2];
        let (k, v) = (zeros.narrow(2, start, len)?, values.narrow(2, start, len)?);
        let tensors = Tensors::new(zeros, k, v, ViewMut::from_slice(&mut out, &SHAPE)?);
        let tensors = tensors.lse(ViewMut::from_slice(&mut lse, &ROWS)?);
        Attention::new().causal().key_shard(start, 3).run(&cpu, tensors)?;
        Ok([out, lse])
    };
    let (a, b, mut out) = (shard(0, 1)?, shard(1, 2)?, [f32::NAN; 3]);
    let parts = [
        [View::from_slice(&a[0], &SHAPE)?, View::from_slice(&a[1], &ROWS)?],
        [View::from_slice(&b[0], &SHAPE)?, View::from_slice(&b[1], &ROWS)?],
    ];
    merge(&cpu, MergeTensors::new(parts, ViewMut::from_slice(&mut out, &SHAPE)?))?;
    assert_near(&out, &[2.0, 3.0, 5.0]);
    Ok(())
}

#[test]
fn a_cache() -> Result<()> {
    let (cpu, [zeros, values], mut out) = (registry::named("cpu")?, inputs()?, [f32::NAN; 3]);
    let mut cache = KvCache::new(&cpu, &CacheConfig::new(1, 1, 1, DType::F32, 3).page_size(2))?;
    let sequence = cache.add();
    let mut step = cache.step(&[(sequence, 3)])?;
    step.append(0, zeros, Some(values), None)?;
    step.attend(
        0,
        &Attention::new().causal(),
        zeros,
        ViewMut::from_slice(&mut out, &SHAPE)?,
        None,
    )?;
    step.commit()?;
    assert_near(&out, &[2.0, 3.0, 5.0]);

    let fork = cache.fork(sequence)?;
    assert!(matches!(cache.step(&[(fork, 4)]), Err(Error::CacheFull { .. })));
    cache.truncate(fork, 2)?;
    cache.free(sequence)?;
    assert_eq!(cache.free_pages(), 2);
    Ok(())
}

#[test]
fn pages_of_its_own() -> Result<()> {
    let (cpu, [zeros, values], mut out) = (registry::named("cpu")?, inputs()?, [f32::NAN; 3]);
    let pool = || Tensor::zeros(&cpu, DType::F32, &[4, 1, 2, 1]);
    let (mut k, mut v) = (pool()?, pool()?);
    let new =
        AppendTensors::new(zeros, Pool::new(k.view_mut())).values(values, Pool::new(v.view_mut()));
    Append::new(&[6, 7, 2]).run(&cpu, new)?;

    let tensors = Tensors::new(zeros, k.view(), v.view(), ViewMut::from_slice(&mut out, &SHAPE)?);
    Attention::new().causal().paged(&PageTables::new(2, [[3, 1]], &[3])?).run(&cpu, tensors)?;
    assert_near(&out, &[2.0, 3.0, 5.0]);
    Ok(())
}

#[test]
fn a_selection_of_all_the_mass_is_exact() -> Result<()> {
    let [zeros, _] = inputs()?;
    let mut selector = Selector::new(&registry::named("cpu")?, Selection::top_mass(1.0, 64))?;
    let sparse = selector.select(&Attention::new().causal(), zeros, zeros)?;
    assert_near(&means(&sparse)?, &[2.0, 3.0, 5.0]);
    Ok(())
}
