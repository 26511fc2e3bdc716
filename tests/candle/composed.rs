//! The composition of candle's operations against the fused kernel, which passes the suite.

use attn_kit::candle::{Attention, Forward};
use attn_kit::expr::{Slot, Table};
use attn_kit::masks::{Causal, Documents};
use attn_kit::{Error, SparseMask};
use candle_core::{DType, Device, Device::Cpu, Result, Tensor};

use crate::support::{assert_close, inputs, random, refusal};

const SIZES: [usize; 6] = [2, 4, 2, 7, 10, 8];

#[track_caller]
fn assert_same(attention: &Attention, [q, k, v]: &[Tensor; 3]) {
    let got = attention.composed().forward_with_lse(q, k, v).unwrap();
    let want = attention.forward_with_lse(q, k, v).unwrap();
    assert_eq!(got.0.dtype(), want.0.dtype());
    assert_close(&got.0, &want.0);
    assert_close(&got.1, &want.1);
}

#[test]
fn each_named_option() -> Result<()> {
    let qkv = inputs(SIZES, DType::F32, &Cpu)?;
    let new = Attention::new;
    let sinks = Tensor::new(&[0.5, -1.0, 3.0, f32::NEG_INFINITY], &Cpu)?;
    let hiding_bias = random(&[4, 7, 10], 4, &Cpu)?.relu()?.log()?;
    assert_same(&new(), &qkv);
    assert_same(&new().scale(-0.5), &qkv);
    assert_same(&new().causal().q_offset(-2), &qkv);
    assert_same(&new().window(2, 1).q_offsets(&[0, 5]), &qkv);
    assert_same(&new().softcap(1.5).alibi(&[0.5, 0.25, 0.125, 1.0]), &qkv);
    assert_same(&new().bias(hiding_bias).causal().q_offset(0), &qkv);
    assert_same(&new().bias(Tensor::new(f32::MIN, &Cpu)?), &qkv);
    assert_same(&new().mask_tensor(random(&[2, 1, 7, 10], 5, &Cpu)?.gt(1.2)?), &qkv);
    assert_same(
        &new().key_padding(random(&[2, 10], 6, &Cpu)?.gt(0.0)?.to_dtype(DType::I64)?),
        &qkv,
    );
    assert_same(&new().sinks(&sinks).causal().q_offset(-2), &qkv);
    assert_same(&new().sinks(&sinks).q_lens(&[3, 0]).kv_lens(&[0, 6]), &qkv);
    assert_same(&new().mask(Causal.and(Documents::from_lengths(&[4, 6]))), &qkv);
    Ok(())
}

#[test]
fn each_type_and_empty_shape() -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        assert_same(&Attention::new().causal(), &inputs(SIZES, dtype, &Cpu)?);
    }
    let factors = |shape: &[usize]| random(shape, 7, &Cpu)?.affine(0.1, 0.5);
    let scaled =
        Attention::new().input_scales(factors(&[2, 4])?, factors(&[2])?, factors(&[2, 1])?);
    assert_same(&scaled, &inputs(SIZES, DType::F8E4M3, &Cpu)?);
    for sizes in [[0, 2, 1, 3, 4, 8], [2, 2, 1, 0, 4, 8], [2, 2, 1, 3, 0, 8]] {
        assert_same(&Attention::new(), &inputs(sizes, DType::F32, &Cpu)?);
    }
    Ok(())
}

#[test]
fn ragged_batches() -> Result<()> {
    let packed = inputs([1, 4, 2, 7, 10, 8], DType::F32, &Cpu)?;
    let ragged = Attention::new().causal().ragged_queries(&[0, 0, 4, 7]);
    assert_same(&ragged.clone().ragged_keys(&[0, 3, 10, 10]), &packed);
    let [_, k, v] = inputs([3, 4, 2, 7, 10, 8], DType::F32, &Cpu)?;
    assert_same(&ragged.bias(random(&[3, 1, 4, 10], 4, &Cpu)?), &[packed[0].clone(), k, v]);
    Ok(())
}

#[test]
fn nan_shows_only_where_it_is_visible() -> Result<()> {
    let [q, k, v] = inputs(SIZES, DType::F32, &Cpu)?;
    let nan = Tensor::full(f32::NAN, (2, 2, 1, 8), &Cpu)?.contiguous()?;
    k.slice_set(&nan, 2, 8)?;
    k.slice_set(&nan, 2, 9)?;
    v.slice_set(&nan, 2, 9)?;
    let attention = Attention::new().causal().kv_lens(&[9, 9]);
    let out = attention.composed().forward(&q, &k, &v)?;
    assert_close(&out, &attention.forward(&q, &k, &v)?);
    let rows = out.sum((0, 1, 3))?.to_vec1::<f32>()?;
    assert!(rows[..6].iter().all(|row| row.is_finite()) && rows[6].is_nan());
    Ok(())
}

pub fn expressions(device: &Device) -> Result<()> {
    let qkv = inputs(SIZES, DType::F32, device)?;
    let (table, flags) = (Table::new([0.5_f32, -1.0, 2.0]), Table::new([true, false, true]));
    let floats = Attention::new().score(|s, at| {
        let bent = (s.abs() + 1.0).ln().sqrt() / (-s).exp().max(0.5) + s.tanh().min(0.25);
        let step = (at.kv().to_f32() * 0.375).floor() + table.at(at.kv() - at.q() + 1);
        bent.when(flags.at(at.kv_head()) ^ !at.row().lt(at.q_len() - 3), step)
    });
    assert_same(&floats, &qkv);
    let host_integers = Attention::new().score(|s, at| {
        let hash = ((at.q() - at.kv()) / 3 % 4) ^ (at.head() << 2) | (!at.batch() >> 1 & 8);
        s + table.at((hash.to_f32() * 0.3).to_i32()) + hash.to_f32() * 0.125
    });
    assert_same(&host_integers, &qkv);

    let ids = Slot::<i32>::new();
    let wrapping = Attention::new().score(|s, at| {
        let (a, b) = (ids.at([at.row()]), ids.at([at.kv() + 2]));
        let either = (a * b).gt(-a) | (a - b).abs().le(3) & (a + b).ne(0);
        s + either.to_i32().to_f32() + table.at(a.min(b))
    });
    let wide = [i64::from(i32::MAX), -3, 1 << 31, (1 << 32) + 1, 2, -(1 << 33) - 2, 70_000, 3, 0];
    assert_same(&wrapping.bind(&ids, Tensor::new(&wide, device)?), &qkv);
    Ok(())
}

#[test]
fn expressions_on_the_cpu() -> Result<()> {
    expressions(&Cpu)
}

#[test]
fn what_candle_lacks_is_refused_by_name() -> Result<()> {
    let [q, k, v] = inputs(SIZES, DType::F32, &Cpu)?;
    let ids = Slot::<i32>::new();
    let shifted = Attention::new().score(|s, at| s + (ids.at([at.kv()]) >> 1).to_f32());
    let cases = [
        ("`Shr`", shifted.bind(&ids, Tensor::arange(0_u32, 10, &Cpu)?)),
        ("`to_i32`", Attention::new().score(|s, _| s.to_i32().to_f32())),
    ];
    for (name, attention) in cases {
        let error = refusal(attention.composed().forward(&q, &k, &v));
        assert!(
            matches!(&error, Error::Unsupported { what, .. } if what.contains(name)),
            "{error}"
        );
    }
    let invalid = refusal(Attention::new().softcap(0.0).composed().forward(&q, &k, &v));
    assert!(matches!(invalid, Error::InvalidOption { option: "softcap", .. }));
    Ok(())
}
