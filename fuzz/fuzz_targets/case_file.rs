//! Any bytes as a case file. One that loads and is small is run and checked, as `attn-kit check` does.

#![no_main]

use std::collections::HashMap;

use attn_conformance::Case;
use attn_kit::registry;
use attn_kit_fuzz::{Choices, RECIPE, file_of};
use safetensors::Dtype::{self, *};
use safetensors::tensor::TensorView;

const TYPES: [Dtype; 12] = [F32, F16, BF16, F64, BOOL, U8, I8, I32, I64, U64, F8_E4M3, F8_E5M2];
const TEXTS: [&str; 12] =
    ["1", "0", "True", "None", "1e-1", "-1", "nan", "inf", "1e300", "9223372036854775807", "3", ""];
const MOST_BYTES: usize = 1 << 14;
/// Bytes of `q` times bytes of `k`. Instrumented, a valid case of millions of scores passes for a hang.
const MOST_WORK: usize = 1 << 22;

fn is_small(bytes: &[u8]) -> bool {
    let Ok(file) = safetensors::SafeTensors::deserialize(bytes) else { return true };
    let len = |name| file.tensor(name).map_or(0, |tensor| tensor.data().len());
    len("q") * len("k") <= MOST_WORK
}

/// A whole safetensors file. Raw mutation seldom changes a shape and its offsets together.
fn described(choose: &mut Choices<'_>) -> Option<Vec<u8>> {
    let [batch, kv_heads, group, rows, keys, size, value_size] =
        [2, 2, 2, 9, 9, 8, 8].map(|most| choose.size(most));
    let (heads, float) = (kv_heads.wrapping_mul(group), choose.among(&TYPES[..3]));
    let (q, out) = ([batch, heads, rows, size], [batch, heads, rows, value_size]);
    let (k, v) = ([batch, kv_heads, keys, size], [batch, kv_heads, keys, value_size]);
    let scores = [batch, heads, rows, keys].map(|size| if choose.one_in(2) { 1 } else { size });
    let roles: [(&str, Dtype, &[usize]); 18] = [
        ("q", float, &q),
        ("k", float, &k),
        ("v", float, &v),
        ("bias", F32, &scores),
        ("mask", BOOL, &scores),
        ("kv_len", I64, &[batch]),
        ("q_offset", I64, &[batch]),
        ("alibi", F32, &[heads]),
        ("sinks", F32, &[heads]),
        ("active_heads", BOOL, &[heads]),
        ("d_out", float, &out),
        ("out", float, &out),
        ("lse", F32, &out[..3]),
        ("dq", float, &q),
        ("dk", float, &k),
        ("dv", float, &v),
        ("d_bias", F32, &scores),
        ("d_sinks", F32, &[heads]),
    ];
    let mut tensors = Vec::new();
    for (index, (name, dtype, shape)) in roles.into_iter().enumerate() {
        if index >= 3 && !choose.one_in(3) {
            continue;
        }
        let dtype = if choose.one_in(16) { choose.among(&TYPES) } else { dtype };
        let skipped = if choose.one_in(16) { choose.below(shape.len() + 1) } else { 0 };
        let shape: Vec<usize> = shape[skipped..].iter().map(|&size| choose.near(size)).collect();
        let width = dtype.bitsize() / 8;
        let len = shape.iter().try_fold(width, |len, &size| len.checked_mul(size));
        let value = choose.integer().to_le_bytes();
        let bytes = value[..width].iter().copied().cycle();
        let bytes: Vec<u8> = bytes.take(len.filter(|&len| len <= MOST_BYTES)?).collect();
        tensors.push((name, dtype, shape, bytes));
    }
    let mut metadata = HashMap::new();
    for name in ["scale", "softcap", "window_left", "window_right", "causal"] {
        if choose.one_in(4) {
            metadata.insert(name.into(), choose.among(&TEXTS).into());
        }
    }
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        Some((name, TensorView::new(*dtype, shape.clone(), bytes).ok()?))
    });
    let metadata = (!metadata.is_empty()).then_some(metadata);
    safetensors::serialize(views.collect::<Option<Vec<_>>>()?, metadata).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let described =
        bytes.strip_prefix(&[RECIPE]).and_then(|rest| described(&mut Choices::new(rest)));
    let bytes = described.as_deref().unwrap_or(bytes);
    let (file, cpu) = (file_of(bytes), registry::named("cpu").expect("it is built in"));
    let checked = Case::load(file.path()).and_then(|case| match is_small(bytes) {
        true => case.check_expected(&case.run(&cpu)?).map(drop),
        false => Ok(()),
    });
    assert!(checked.err().is_none_or(|error| !error.to_string().is_empty()));
});
