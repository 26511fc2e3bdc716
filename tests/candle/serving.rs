//! The cache, page tables, shards, merging and shared prefixes. Each check also runs on CUDA.

use attn_kit::approximate::Selection;
use attn_kit::candle::{Attention, Forward, KvCache, merge};
use attn_kit::expr::{Bool, Coords};
use attn_kit::{CacheConfig, Error, Hints, PageTables, Pairing, Rope, SparseMask};
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::rotary_emb::rope;

use crate::support::{assert_close, inputs, keep, random, reference, refusal};

/// Makes a test of each check.
#[macro_export]
macro_rules! for_each_serving_check {
    ($test:ident) => {
        $test!(a_cache_gives_what_the_whole_text_does);
        $test!(a_cache_keeps_the_page_that_matters);
        $test!(a_latent_cache_moves_between_threads);
        $test!(an_engine_passes_its_own_pages);
        $test!(inactive_heads_leave_a_compact_output);
        $test!(shards_merge_to_the_whole_in_both_passes);
        $test!(empty_parts_merge_with_no_nan);
        $test!(shared_prefixes_keep_every_option);
    };
}

macro_rules! cpu_test {
    ($check:ident) => {
        #[test]
        fn $check() -> candle_core::Result<()> {
            super::$check(&candle_core::Device::Cpu)
        }
    };
}

mod on_the_cpu {
    for_each_serving_check!(cpu_test);
}

fn causal_reference(qkv: [&Tensor; 3]) -> Result<Tensor> {
    Ok(reference(qkv, |[_, _, row, key]| keep(key <= row))?.0)
}

pub fn a_cache_gives_what_the_whole_text_does(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([1, 4, 2, 21, 21, 64], DType::F32, device)?;
    let angles = (0..21 * 32).map(|n| f64::from(n / 32) * 1e4_f64.powf(-f64::from(n % 32) / 32.0));
    let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((21, 32))?;
    let [cos, sin] =
        [angles.cos()?, angles.sin()?].map(|x| x.to_dtype(DType::F32)?.to_device(device));
    let (cos, sin) = (cos?, sin?);
    let want = causal_reference([&rope(&q, &cos, &sin)?, &rope(&k, &cos, &sin)?, &v])?;

    let config = CacheConfig::new(1, 2, 64, attn_kit::DType::F32, 9).page_size(4);
    let mut cache = KvCache::new(device, &config.rope(Rope::new(Pairing::Halves, 64, 1e4)))?;
    let grow = |cache: &mut KvCache, batch: &[_]| -> Result<()> {
        let cut = |tensor: &Tensor| {
            let own = |&(id, tokens): &(_, usize)| tensor.narrow(2, cache.len(id).unwrap(), tokens);
            Tensor::cat(&batch.iter().map(own).collect::<Result<Vec<_>>>()?, 2)
        };
        let (q, k, v, want) = (cut(&q)?, cut(&k)?, cut(&v)?, cut(&want)?);
        let mut step = cache.step(batch)?;
        let q = step.append(0, &q, &k, Some(&v))?;
        assert_close(&step.attend(0, &Attention::new().causal(), &q)?, &want);
        step.commit()
    };
    let first = cache.add();
    grow(&mut cache, &[(first, 10)])?;
    let second = cache.fork(first)?;
    cache.truncate(second, 7)?;
    grow(&mut cache, &[(first, 1), (second, 9)])?;
    let too_much = refusal(grow(&mut cache, &[(first, 10), (second, 5)]));
    assert!(matches!(too_much, Error::CacheFull { needed: 5, free: 3, .. }), "{too_much}");
    cache.free(first)?;
    grow(&mut cache, &[(second, 5)])
}

/// Each round reuses the pages of the last, with the heavy key elsewhere.
pub fn a_cache_keeps_the_page_that_matters(device: &Device) -> Result<()> {
    let config = CacheConfig::new(1, 1, 8, attn_kit::DType::F32, 6).page_size(4);
    let mut cache = KvCache::new(device, &config)?;
    let (causal, q) = (Attention::new().causal(), Tensor::ones((1, 1, 22, 8), DType::F32, device)?);
    let v = random(&[1, 1, 22, 8], 0, device)?;
    assert!(
        refusal(cache.set_selection(Selection::top_pages(3, 64)))
            .to_string()
            .contains("pages of 4")
    );
    cache.set_selection(Selection::top_pages(3, 4).nearby(0))?;
    enum Prompt {
        Exact,
        Unread,
        OneQuery,
    }
    for (needle, prompt) in [
        (5, Prompt::Exact),
        (13, Prompt::Exact),
        (9, Prompt::Unread),
        (17, Prompt::Unread),
        (5, Prompt::OneQuery),
        (13, Prompt::OneQuery),
    ] {
        let k = (0..22 * 8).map(|n| if n / 8 == needle { 0.5_f32 } else { 0.0 });
        let k = Tensor::from_iter(k, device)?.reshape((1, 1, 22, 8))?;
        let sequence = cache.add();
        for (start, len) in [(0, 21), (21, 1)] {
            let new = |tensor: &Tensor| tensor.narrow(2, start, len);
            let mut step = cache.step(&[(sequence, len)])?;
            step.append(0, &new(&q)?, &new(&k)?, Some(&new(&v)?))?;
            if len == 1 {
                let is_kept = |key: usize| [0, needle / 4, 5].contains(&(key / 4));
                let want = reference([&new(&q)?, &k, &v], |[.., key]| keep(is_kept(key)))?.0;
                assert_close(&step.attend_approximately(0, &causal, &new(&q)?)?, &want);
            } else if matches!(prompt, Prompt::Exact) {
                step.attend(0, &causal, &new(&q)?)?;
            } else if matches!(prompt, Prompt::OneQuery) {
                step.attend_approximately(0, &causal.clone().q_lens(&[1]), &new(&q)?)?;
            }
            step.commit()?;
        }
        cache.free(sequence)?;
    }

    cache.set_selection(None)?;
    let sequence = cache.add();
    let mut step = cache.step(&[(sequence, 22)])?;
    step.append(0, &q, &v, Some(&v))?;
    assert!(refusal(step.attend_approximately(0, &causal, &q)).to_string().contains("has none"));
    let ragged = causal.ragged_queries(&[0, 7, 22]);
    assert!(refusal(step.attend(0, &ragged, &q)).to_string().contains("not the step's"));
    Ok(())
}

pub fn a_latent_cache_moves_between_threads(device: &Device) -> Result<()> {
    let [q, k, _] = inputs([1, 4, 1, 9, 9, 96], DType::F32, device)?;
    let want = causal_reference([&q, &k, &k.narrow(3, 0, 64)?])?;
    assert_close(
        &Attention::new().causal().values_in_keys().forward(&q, &k, &k.narrow(3, 0, 64)?)?,
        &want,
    );

    let mut cache =
        KvCache::new(device, &CacheConfig::new(1, 1, 96, attn_kit::DType::F32, 1).latent(64))?;
    let (id, k) = (cache.add(), Var::from_tensor(&k)?);
    let mut grow = |start, tokens| -> Result<()> {
        let mut step = cache.step(&[(id, tokens)])?;
        let q = q.narrow(2, start, tokens)?;
        step.append(0, &q, &k.narrow(2, start, tokens)?, None)?;
        let out = step.attend(0, &Attention::new().causal(), &q)?;
        assert_close(&out, &want.narrow(2, start, tokens)?);
        assert!(out.sum_all()?.backward().is_err(), "the gradient of k was dropped");
        step.commit()
    };
    grow(0, 5)?;
    std::thread::scope(|scope| scope.spawn(|| grow(5, 4)).join().unwrap())
}

pub fn an_engine_passes_its_own_pages(device: &Device) -> Result<()> {
    let q = random(&[1, 2, 1, 64], 1, device)?;
    let codes = (random(&[4, 1, 3, 64], 2, &Device::Cpu)? * 60.0)?.round()?;
    let scales = (random(&[4, 1, 3, 1], 3, &Device::Cpu)? / 120.0)?;
    let real = codes.broadcast_mul(&scales)?;
    let keys = Tensor::cat(&[real.get(3)?, real.get(1)?], 1)?.narrow(1, 0, 5)?.unsqueeze(0)?;
    let (want, _) = reference([&q, &keys, &keys], |_| 0.0)?;

    let bits = codes.flatten_all()?.to_vec1::<f32>()?.into_iter().map(|code| code as i8 as u8);
    let (pool, scales) =
        (Tensor::from_iter(bits, device)?.reshape(codes.shape())?, scales.to_device(device)?);
    let with = |table: [u32; 2]| {
        let tables = PageTables::new(3, [table], &[5]).unwrap();
        Attention::new().paged(&tables).kv_scales(&scales, &scales).forward(&q, &pool, &pool)
    };
    assert_close(&with([3, 1])?, &want);
    assert!(refusal(with([3, 4])).to_string().contains("page 4"));
    Ok(())
}

pub fn inactive_heads_leave_a_compact_output(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([2, 4, 2, 5, 5, 64], DType::F32, device)?;
    let attention =
        Attention::new().causal().active_heads(&[false, true, true, false]).compact_output();
    assert_close(
        &attention.forward(&q, &k, &v)?,
        &causal_reference([&q, &k, &v])?.narrow(1, 1, 2)?,
    );
    Ok(())
}

/// Hides scores by every coordinate, so that any wrong one shows.
struct Scattered;

impl SparseMask for Scattered {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let sum = at.kv() + at.q() * 2 + at.row() * 3 + at.batch() * 5 + at.head();
        ((sum + at.kv_len() * 4 + at.q_len() * 6) % 7).ne(0)
    }
}

fn every_option(bias: &Tensor, sinks: Option<&Tensor>) -> Attention {
    let attention =
        Attention::new().causal().softcap(9.0).alibi(&[0.1, 0.02]).bias(bias).mask(Scattered);
    let attention =
        attention.score(|s, at| s + ((at.kv() + at.q() * at.kv_len()) % 3).to_f32() * 0.5);
    sinks.into_iter().fold(attention, Attention::sinks)
}

pub fn shards_merge_to_the_whole_in_both_passes(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([2, 2, 1, 12, 20, 64], DType::F32, device)?;
    let others = [random(&[2, 2, 12, 20], 4, device)?, random(&[2], 5, device)?];
    let variables =
        [q, k, v].iter().chain(&others).map(Var::from_tensor).collect::<Result<Vec<_>>>()?;
    let [q, k, v, bias, sinks] = [0, 1, 2, 3, 4].map(|n| variables[n].as_tensor());
    let (d_out, d_lse) = (random(q.dims(), 6, device)?, random(&q.dims()[..3], 7, device)?);
    let results = |(out, lse): (Tensor, Tensor)| -> Result<Vec<Tensor>> {
        let gradients = ((&out * &d_out)?.sum_all()? + (&lse * &d_lse)?.sum_all()?)?.backward()?;
        let gradients = variables.iter().map(|variable| gradients.get(variable).unwrap().clone());
        Ok([out, lse].into_iter().chain(gradients).collect())
    };
    for rate in [0.0, 0.25] {
        let shard = |start, len| {
            let attention = every_option(bias, (start == 0).then_some(sinks)).dropout(rate, 3);
            let attention = match rate == 0.0 {
                true => attention.key_shards(&[start; 2], &[20; 2]),
                false => attention.key_shard(start, 20),
            };
            attention.forward_with_lse(q, &k.narrow(2, start, len)?, &v.narrow(2, start, len)?)
        };
        // The first rows see nothing of the last two shards.
        let (a, b, c) = (shard(15, 5)?, shard(11, 4)?, shard(0, 11)?);
        let ab = merge((&a.0, &a.1), (&b.0, &b.1))?;
        let whole = every_option(bias, Some(sinks)).dropout(rate, 3).forward_with_lse(q, k, v)?;
        let got = results(merge((&ab.0, &ab.1), (&c.0, &c.1))?)?;
        got.iter().zip(&results(whole)?).for_each(|(got, want)| assert_close(got, want));
    }
    Ok(())
}

pub fn empty_parts_merge_with_no_nan(device: &Device) -> Result<()> {
    let (none, nan) = (f32::NEG_INFINITY, f32::NAN);
    let rows = |values: [f32; 4], shape: &[usize]| Tensor::new(&values, device)?.reshape(shape);
    let part = |out, lse| -> Result<_> { Ok((rows(out, &[1, 1, 4, 1])?, rows(lse, &[1, 1, 4])?)) };
    let a = part([1.0, nan, nan, 1.0], [3_f32.ln(), none, none, nan])?;
    let b = part([5.0, 7.0, nan, 1.0], [0.0, 2.0, none, none])?;
    let want = part([2.0, 7.0, 0.0, nan], [4_f32.ln(), 2.0, none, nan])?;
    // With a tracked input, it is made of candle's operations.
    for out in [a.0.clone(), Var::from_tensor(&a.0)?.into_inner()] {
        let got = merge((&out, &a.1), (&b.0, &b.1))?;
        assert_close(&got.0, &want.0);
        assert_close(&got.1, &want.1);
        let error = refusal(merge((&out, &a.1), (&b.0, &b.0)));
        assert!(matches!(error, Error::InvalidTensor { tensor: "second lse", .. }), "{error}");
    }
    Ok(())
}

pub fn shared_prefixes_keep_every_option(device: &Device) -> Result<()> {
    // Two families and a stranger. One member is all prefix, and its queries lie inside it.
    let tables: [&[u32]; 6] = [&[9, 2, 5, 0], &[9, 2, 5], &[9, 2, 5, 1, 3], &[4], &[7, 6], &[7, 8]];
    let tables = PageTables::new(4, tables, &[14, 12, 19, 3, 8, 5]).unwrap();
    let (k, v) = (random(&[10, 1, 4, 64], 1, device)?, random(&[10, 1, 4, 64], 2, device)?);
    let (bias, sinks) = (random(&[6, 2, 3, 19], 3, device)?, random(&[2], 4, device)?);
    let ragged = (random(&[1, 2, 11, 64], 5, device)?, [0, 1, 4, 6, 7, 10, 11]);
    let padded = random(&[6, 3, 2, 64], 6, device)?.transpose(1, 2)?;
    let everything = every_option(&bias, Some(&sinks));
    let cases = [
        (Attention::new().causal(), random(&[6, 2, 1, 64], 7, device)?),
        (everything.clone().window_left(9).ragged_queries(&ragged.1), ragged.0),
        (everything.q_lens(&[3, 1, 0, 2, 3, 2]), padded),
    ];
    for (attention, q) in cases {
        // A second scale takes the first one's plan.
        for attention in [0.1, 0.2].map(|scale| attention.clone().paged(&tables).scale(scale)) {
            let shared =
                attention.hinted(&Hints::new().with_shared_prefixes()).forward(&q, &k, &v)?;
            assert_close(&shared, &attention.forward(&q, &k, &v)?);
        }
    }
    Ok(())
}
