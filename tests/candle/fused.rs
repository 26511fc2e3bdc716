//! `forward` against the definition. Each public check also runs on CUDA.

use attn_kit::candle::{Attention, Forward};
use attn_kit::expr::{Slot, Table};
use attn_kit::masks::{Causal, Documents};
use attn_kit::{Error, SparseMask};
use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use crate::support::{assert_close, inputs, keep, random, reference, refusal};

/// Makes a test of each check that runs on any device.
#[macro_export]
macro_rules! for_each_check {
    ($test:ident) => {
        $test!(grouped_causal_in_each_type);
        $test!(a_growing_narrowed_cache);
        $test!(views_of_one_projection);
        $test!(key_padding_in_each_integer_type);
        $test!(a_broadcast_bias);
        $test!(a_mask_and_a_score_change);
        $test!(fp8_with_scales);
        $test!(a_shared_plan_reads_new_contents);
        $test!(empty_inputs);
    };
}

mod on_the_cpu {
    macro_rules! cpu_test {
        ($check:ident) => {
            #[test]
            fn $check() -> candle_core::Result<()> {
                super::$check(&candle_core::Device::Cpu)
            }
        };
    }
    for_each_check!(cpu_test);
}

pub fn grouped_causal_in_each_type(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let [q, k, v] = inputs([2, 6, 2, 37, 70, 64], dtype, device)?;
        let (out, lse) = Attention::new().causal().forward_with_lse(&q, &k, &v)?;
        let want = reference([&q, &k, &v], |[_, _, row, key]| keep(key <= row + 33))?;
        assert_eq!((out.dtype(), lse.dtype()), (dtype, DType::F32));
        assert!(out.is_contiguous() && out.device().same_device(device));
        assert_close(&out, &want.0);
        assert_close(&lse, &want.1);
    }
    Ok(())
}

pub fn a_growing_narrowed_cache(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([2, 4, 2, 20, 20, 64], DType::BF16, device)?;
    let (want, _) = reference([&q, &k, &v], |[_, _, row, key]| keep(key <= row))?;
    let poisoned = || Tensor::full(f32::NAN, (2, 2, 32, 64), device)?.to_dtype(DType::BF16);
    let (keys, values) = (poisoned()?.contiguous()?, poisoned()?.contiguous()?);
    // More steps than a thread keeps plans, in a cache that does not start at its first slot.
    for step in 0..20 {
        let cached = |cache: &Tensor, all: &Tensor| {
            cache.slice_set(&all.narrow(2, step, 1)?.contiguous()?, 2, 3 + step)?;
            cache.narrow(2, 3, step + 1)
        };
        let (k, v) = (cached(&keys, &k)?, cached(&values, &v)?);
        let out = Attention::new().causal().forward(&q.narrow(2, step, 1)?, &k, &v)?;
        assert_close(&out, &want.narrow(2, step, 1)?);
    }
    Ok(())
}

pub fn views_of_one_projection(device: &Device) -> Result<()> {
    let projection = random(&[2, 19, 8, 33], 0, device)?.narrow(3, 1, 32)?;
    let heads = |first, count| projection.narrow(2, first, count)?.transpose(1, 2);
    let (q, k, v) = (heads(0, 4)?, heads(4, 2)?, heads(6, 2)?.narrow(3, 2, 24)?);
    let (out, lse) = Attention::new().forward_with_lse(&q, &k, &v)?;
    let want = reference([&q, &k, &v], |_| 0.0)?;
    assert!(out.transpose(1, 2)?.is_contiguous());
    assert_close(&out, &want.0);
    assert_close(&lse, &want.1);
    Ok(())
}

pub fn key_padding_in_each_integer_type(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([2, 2, 2, 5, 4, 16], DType::F32, device)?;
    let kept = [[true, true, false, true], [false, true, false, false]];
    let (want, _) = reference([&q, &k, &v], |[batch, _, _, key]| keep(kept[batch][key]))?;
    // Each true value would be 0 if it were cut to a narrower type.
    let masks = [
        Tensor::new(&kept.map(|row| row.map(|kept| u8::from(kept) << 7)), device)?,
        Tensor::new(&kept.map(|row| row.map(|kept| u32::from(kept) << 31)), device)?,
        Tensor::new(&kept.map(|row| row.map(|kept| i64::from(kept) << 40)), device)?,
    ];
    for mask in masks {
        assert_close(&Attention::new().key_padding(&mask).forward(&q, &k, &v)?, &want);
    }
    Ok(())
}

pub fn a_broadcast_bias(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([2, 3, 3, 9, 11, 16], DType::F32, device)?;
    let stored = random(&[3, 11, 9], 4, device)?;
    let values = stored.to_vec3::<f32>()?;
    let bias = stored.t()?.broadcast_as((2, 3, 9, 11))?;
    let out = Attention::new().scale(0.25).bias(&bias).forward(&q, &k, &v)?;
    let (want, _) = reference([&q, &k, &v], |[_, head, row, key]| values[head][key][row].into())?;
    assert_close(&out, &want);
    Ok(())
}

pub fn a_mask_and_a_score_change(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([1, 2, 1, 40, 40, 16], DType::F32, device)?;
    let slopes = Table::new([0.5_f32, 0.125]);
    let out = Attention::new()
        .mask(Causal.and(Documents::from_lengths(&[15, 25])))
        .score(|s, at| s - (at.q() - at.kv()).to_f32() * slopes.at(at.head()))
        .forward(&q, &k, &v)?;
    let (want, _) = reference([&q, &k, &v], |[_, head, row, key]| {
        let is_kept = key <= row && (key < 15) == (row < 15);
        keep(is_kept) - (row as f64 - key as f64) * [0.5, 0.125][head]
    })?;
    assert_close(&out, &want);
    Ok(())
}

pub fn fp8_with_scales(device: &Device) -> Result<()> {
    let sizes = [1, 2, 2, 9, 30, 64];
    let [q, k, v] = inputs(sizes, DType::F8E4M3, device)?;
    let factors = [0.5_f32, 0.25, 0.125];
    let [q_scale, k_scale, v_scale] = factors.map(|factor| Tensor::new(factor, device));
    let out = Attention::new().input_scales(q_scale?, k_scale?, v_scale?).forward(&q, &k, &v)?;
    let stored = inputs(sizes, DType::F8E4M3, &Device::Cpu)?;
    let [q, k, v] = [0, 1, 2].map(|i| stored[i].to_dtype(DType::F32)? * f64::from(factors[i]));
    assert_eq!(out.dtype(), DType::BF16);
    assert_close(&out, &reference([&q?, &k?, &v?], |_| 0.0)?.0);
    Ok(())
}

pub fn a_shared_plan_reads_new_contents(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([1, 1, 1, 6, 6, 16], DType::F32, device)?;
    let groups = Slot::<i32>::new();
    for (ids, penalty) in [([7_u32, 7, 7, 9, 9, 9], 1.5_f32), ([1, 2, 1, 2, 1, 2], 3.0)] {
        let out = Attention::new()
            .score(|s, at| s.when(groups.at([at.q()]).eq(groups.at([at.kv()])), s - penalty))
            .bind(&groups, Tensor::new(&ids, device)?)
            .forward(&q, &k, &v)?;
        let (want, _) =
            reference(
                [&q, &k, &v],
                |[_, _, row, key]| {
                    if ids[row] == ids[key] { 0.0 } else { -f64::from(penalty) }
                },
            )?;
        assert_close(&out, &want);
    }
    Ok(())
}

pub fn empty_inputs(device: &Device) -> Result<()> {
    let [q, k, v] = inputs([1, 2, 1, 3, 4, 16], DType::F32, device)?;
    let none = |tensor: &Tensor| tensor.narrow(2, 0, 0);
    assert_eq!(Attention::new().forward(&none(&q)?, &k, &v)?.dims(), [1, 2, 0, 16]);
    let (out, lse) = Attention::new().forward_with_lse(&q, &none(&k)?, &none(&v)?)?;
    assert_close(&out, &q.zeros_like()?);
    assert_close(&lse, &Tensor::full(f32::NEG_INFINITY, (1, 2, 3), device)?);
    Ok(())
}

#[test]
fn refusals_are_typed_and_name_the_tensor() -> Result<()> {
    let [q, k, v] = inputs([1, 4, 2, 3, 5, 8], DType::F32, &Device::Cpu)?;
    let plain = Attention::new();
    let refused = [
        ("q", plain.forward(&q.get(0)?, &k, &v)),
        ("q", plain.forward(&q.to_dtype(DType::F64)?, &k, &v)),
        ("q", plain.forward(&q.to_dtype(DType::I64)?, &k, &v)),
        ("k", plain.forward(&q, &k.unsqueeze(0)?, &v)),
        ("k", plain.forward(&q, &k.to_dtype(DType::F16)?, &v)),
        ("v", plain.forward(&q, &k, &v.narrow(2, 0, 4)?)),
        ("bias", plain.clone().bias(&k).forward(&q, &k, &v)),
        ("key_padding", plain.key_padding(random(&[1, 5], 0, q.device())?).forward(&q, &k, &v)),
    ];
    for (name, result) in refused {
        let error = refusal(result);
        assert!(matches!(error, Error::InvalidTensor { tensor, .. } if tensor == name), "{error}");
    }
    Ok(())
}

#[test]
fn an_output_too_large_to_allocate_is_an_error() -> Result<()> {
    let one = Tensor::zeros((), DType::F32, &Device::Cpu)?;
    let k = one.broadcast_as((1, 1, 1, 512))?;
    let attend = |heads: usize| {
        Attention::new().forward(&one.broadcast_as((1, heads, 1 << 28, 512))?, &k, &k)
    };
    // 2 TiB, within the limit on rows, and then past that limit.
    assert!(matches!(refusal(attend(4)), Error::OutOfMemory { .. }));
    assert!(matches!(refusal(attend(1 << 20)), Error::LimitExceeded { .. }));
    Ok(())
}

#[test]
fn calls_may_nest_inside_a_thread_pool() -> Result<()> {
    let [q, k, v] = inputs([1, 4, 4, 128, 128, 32], DType::F32, &Device::Cpu)?;
    let want = Attention::new().causal().forward(&q, &k, &v)?.flatten_all()?.to_vec1::<f32>()?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build().unwrap();
    pool.install(|| {
        (0..64).into_par_iter().with_max_len(1).try_for_each(|_| -> Result<()> {
            let out = Attention::new().causal().forward(&q, &k, &v)?.flatten_all()?;
            assert!(out.to_vec1::<f32>()? == want);
            Ok(())
        })
    })
}
