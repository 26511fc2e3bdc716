//! The ndarray adapter.

use attn_kit::ndarray::{Attention, Backward, Forward, view, view_mut};
use attn_kit::{Error, F8E4M3, Gradients, Result, bf16};
use ndarray::{Array, Array4, ArrayRef, ArrayRef2, ArrayRef4, Axis, Dimension, array, s};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn random(shape: [usize; 4], seed: u64) -> Array4<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    Array::from_shape_simple_fn(shape, || rng.random_range(-2.0..2.0))
}

/// Attention from its definition, with one bias for all heads.
fn reference([q, k, v]: [&ArrayRef4<f32>; 3], bias: &ArrayRef2<f32>) -> Array4<f32> {
    let (batch, heads, rows, size) = q.dim();
    Array::from_shape_fn([batch, heads, rows, v.dim().3], |(b, head, row, feature)| {
        let kv_head = head / (heads / k.dim().1);
        let products = k.slice(s![b, kv_head, .., ..]).dot(&q.slice(s![b, head, row, ..]));
        let weights = (products / (size as f32).sqrt() + bias.row(row)).mapv(f32::exp);
        weights.dot(&v.slice(s![b, kv_head, .., feature])) / weights.sum()
    })
}

#[track_caller]
fn assert_close<D: Dimension>(got: &ArrayRef<f32, D>, want: &ArrayRef<f32, D>) {
    assert_eq!(got.shape(), want.shape());
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5), "{got}\n{want}");
}

#[test]
fn causal_rows_average_their_values() -> Result<()> {
    let zeros = Array4::<f32>::zeros([1, 1, 3, 2]);
    let v = array![[[[2.0], [4.0], [9.0]]]];
    let (out, lse) = Attention::new().causal().forward_with_lse(&zeros, &zeros, &v)?;
    assert_close(&out, &array![[[[2.0], [3.0], [5.0]]]]);
    assert_close(&lse, &array![[[1.0, 2.0, 3.0]]].mapv(f32::ln));
    Ok(())
}

#[test]
fn reversed_stepped_and_broadcast_views() -> Result<()> {
    let (q, k, v) = (random([2, 9, 4, 16], 1), random([2, 2, 22, 8], 2), random([1, 1, 11, 5], 3));
    let q = q.slice(s![..;-1, .., .., ..;-2]).permuted_axes([0, 2, 1, 3]);
    let (k, v) = (k.slice(s![.., ..;-1, 1..;-2, ..]), v.broadcast([2, 2, 11, 5]).unwrap());
    let bias = random([1, 1, 11, 9], 4);
    let bias = bias.slice(s![0, 0, ..;-1, ..]).reversed_axes();
    let out = Attention::new().bias(view(&bias)?).forward(&q, &k, &v)?;
    assert_close(&out, &reference([&q, &k, &v], &bias));
    Ok(())
}

#[test]
fn gradients_are_the_slopes_of_the_definition() -> Result<()> {
    let inputs = [random([2, 2, 3, 4], 1), random([2, 1, 5, 4], 2), random([2, 1, 5, 2], 3)];
    let bias = random([1, 1, 3, 5], 4).into_shape_with_order([3, 5]).unwrap();
    let d_out = random([2, 2, 3, 2], 5);
    let attention = Attention::new().bias(view(&bias)?);
    let [q, k, v] = &inputs;
    let (out, lse) = attention.forward_with_lse(q, k, v)?;
    let gradients = attention.gradients([q, k, v], &out, &lse, &d_out)?;

    let mut again = inputs.clone();
    let mut d_bias = Array::zeros([5, 3]).reversed_axes();
    let [dq, dk, dv] = again.each_mut().map(|array| view_mut(array).unwrap());
    let qkv = [view(q)?, view(k)?, view(v)?];
    let call = Gradients::new(qkv, view(&out)?, view(&lse)?, view(&d_out)?, [dq, dk, dv]);
    attention.gradients_into(call.d_bias(view_mut(&mut d_bias)?))?;
    assert_eq!(again, gradients);

    // Each tensor moves along its own values.
    let loss = |moved: usize, step: f32| {
        let factor = |input| if input == moved { 1.0 + step } else { 1.0 };
        let [q, k, v] = [0, 1, 2].map(|input| &inputs[input] * factor(input));
        (reference([&q, &k, &v], &(&bias * factor(3))) * &d_out).sum()
    };
    let slopes = (0..3).map(|n| (&gradients[n] * &inputs[n]).sum()).chain([(d_bias * &bias).sum()]);
    for (moved, slope) in slopes.enumerate() {
        let want = (loss(moved, 0.01) - loss(moved, -0.01)) / 0.02;
        assert!(want.abs() > 0.02 && (slope - want).abs() < 2e-3, "{moved}: {slope}, not {want}");
    }
    assert!(attention.gradients([q, k, v], &out, &lse, q).is_err());
    Ok(())
}

#[test]
fn a_view_points_into_its_array() -> Result<()> {
    let array = random([2, 3, 4, 5], 0);
    let reversed = array.slice(s![..;-1, 1.., ..;-3, ..]);
    assert_eq!(view(&reversed)?.host_ptr(), Some(reversed.as_ptr().cast()));
    Ok(())
}

#[test]
fn an_output_may_interleave_with_an_input() -> Result<()> {
    let mut both = random([1, 2, 6, 8], 1);
    let (mut out, x) = both.multi_slice_mut((s![.., .., ..;-1, ..;2], s![.., .., .., 1..;2]));
    let before = x.to_owned();
    Attention::new().forward_into(&x, &x, &x, &mut out)?;
    assert_close(&out, &reference([&before; 3].map(|x| &**x), &Array::zeros([6, 6])));
    assert_eq!(x, before);
    Ok(())
}

#[test]
fn fp8_writes_into_bf16() -> Result<()> {
    let zeros = Array4::from_elem([1, 1, 2, 1], F8E4M3::from_f32(0.0));
    let v = array![[[[2.0], [6.0]]]].mapv(F8E4M3::from_f32);
    let mut out = Array4::from_elem([1, 1, 2, 1], bf16::NAN);
    Attention::new().forward_into(&zeros, &zeros, &v, &mut out)?;
    assert!(out.iter().all(|value| value.to_f32() == 4.0));
    Ok(())
}

#[test]
fn empty_arrays() -> Result<()> {
    let x = random([1, 2, 3, 4], 0);
    let mut none = x.slice(s![.., .., ..0, ..]);
    none.invert_axis(Axis(3));
    assert_eq!(Attention::new().forward(&none, &x, &x)?.dim(), (1, 2, 0, 4));
    assert_eq!(Attention::new().forward(&x, &none, &none)?, Array4::<f32>::zeros(x.dim()));
    Ok(())
}

#[test]
fn a_refusal_writes_nothing() {
    let (x, mut out) = (random([1, 2, 3, 4], 0), Array4::<f32>::ones([1, 2, 3, 5]));
    let error = Attention::new().forward_into(&x, &x, &x, &mut out).unwrap_err();
    assert!(matches!(error, Error::InvalidTensor { tensor: "out", .. }));
    assert!(out.iter().all(|&value| value == 1.0));

    let integers = x.mapv(|value| value as i32);
    let error = Attention::new().forward(&integers, &integers, &integers).unwrap_err();
    assert!(matches!(error, Error::InvalidTensor { tensor: "q", .. }));
}
