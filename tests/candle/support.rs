use attn_kit::Error;
use attn_kit::candle::cause;
use candle_core::{DType, Device, Result, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Seeded f32 values between -2 and 2.
pub fn random(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-2.0..2.0_f32));
    Tensor::from_iter(values, device)?.reshape(shape)
}

/// Inputs of sizes `[B, Hq, Hkv, Lq, Lk, D]`.
pub fn inputs(sizes: [usize; 6], dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
    let [batch, heads, kv_heads, rows, keys, size] = sizes;
    let tensor = |heads, len, seed| {
        random(&[batch, heads, len, size], seed, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
    };
    Ok([tensor(heads, rows, 1)?, tensor(kv_heads, keys, 2)?, tensor(kv_heads, keys, 3)?])
}

/// Softmax attention in f64, from its definition. `bias` gets the batch entry, head, row and key.
pub fn reference(
    [q, k, v]: [&Tensor; 3],
    bias: impl Fn([usize; 4]) -> f64,
) -> Result<(Tensor, Tensor)> {
    let ((batch, heads, rows, size), (_, kv_heads, keys, _)) = (q.dims4()?, k.dims4()?);
    let kv_head = (0..heads).map(|head| (head / (heads / kv_heads)) as u32);
    let kv_head = Tensor::from_iter(kv_head, &Device::Cpu)?;
    let repeated = |tensor| widen(tensor)?.index_select(&kv_head, 1);
    let biases = (0..batch * heads * rows * keys).map(|place| {
        let row = place / keys;
        bias([row / rows / heads, row / rows % heads, row % rows, place % keys])
    });
    let biases = Tensor::from_iter(biases, &Device::Cpu)?.reshape((batch, heads, rows, keys))?;
    let scores = (widen(q)?.matmul(&repeated(k)?.t()?)? / (size as f64).sqrt())?;
    let weights = (scores + biases)?.exp()?;
    let sums = weights.sum_keepdim(3)?;
    Ok((weights.matmul(&repeated(v)?)?.broadcast_div(&sums)?, sums.log()?.squeeze(3)?))
}

/// The bias that keeps a key or hides it.
pub fn keep(is_kept: bool) -> f64 {
    if is_kept { 0.0 } else { f64::NEG_INFINITY }
}

fn widen(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.contiguous()
}

/// Allows the rounding of the weights and of the result, for values up to 2 in size.
#[track_caller]
pub fn assert_close(got: &Tensor, want: &Tensor) {
    let tolerance = match got.dtype() {
        DType::BF16 => 4.0 / 256.0,
        DType::F16 => 4.0 / 2048.0,
        _ => 2e-5,
    };
    assert_eq!(got.dims(), want.dims());
    let values = |tensor| widen(tensor).and_then(|t| t.flatten_all()?.to_vec1::<f64>()).unwrap();
    for (place, (got, want)) in values(got).into_iter().zip(values(want)).enumerate() {
        let is_same = got == want || got.is_nan() && want.is_nan();
        assert!(is_same || (got - want).abs() <= tolerance, "[{place}] is {got}, not {want}");
    }
}

#[track_caller]
pub fn refusal<T: std::fmt::Debug>(result: Result<T>) -> Error {
    let error = result.unwrap_err();
    let typed = cause(&error).unwrap_or_else(|| panic!("not attn-kit's error: {error}"));
    assert!(error.to_string().contains(&typed.to_string()));
    typed.clone()
}
