// What the statements of `attn_api::backend::fusion::gpu` need, apart from their tensors.

struct Call {
    words: array<vec4<u32>, CALL_QUADS>,
    // WGSL has no way to spell -inf.
    hidden: f32,
}

@group(0) @binding(0) var<uniform> call: Call;

fn call_word(index: u32) -> u32 { return call.words[index / 4u][index % 4u]; }

// One axis of a grid is too short to count every workgroup.
fn block_of(group: vec3<u32>, grid: vec3<u32>) -> u32 { return group.y * grid.x + group.x; }

fn from_f32(word: u32, place: u32) -> f32 { return bitcast<f32>(word); }
fn from_f16(word: u32, place: u32) -> f32 { return select(unpack2x16float(word).x, unpack2x16float(word).y, place == 1u); }
fn from_bf16(word: u32, place: u32) -> f32 { return bitcast<f32>(select(word << 16u, word & 0xffff0000u, place == 1u)); }
fn from_i32(word: u32, place: u32) -> i32 { return bitcast<i32>(word); }
fn from_bool(word: u32, place: u32) -> bool { return byte_in(word, place) != 0u; }

fn to_f32(value: f32) -> u32 { return bitcast<u32>(value); }
fn to_f16(value: f32) -> u32 { return pair_f16(value, 0.0); }
fn to_bf16(value: f32) -> u32 { return round_to_bf16(vec4(value)).x; }
fn to_i32(value: i32) -> u32 { return bitcast<u32>(value); }

fn pair_bf16(low: f32, high: f32) -> u32 { return to_bf16(low) | (to_bf16(high) << 16u); }

fn chunk_bf16(values: array<f32, 8>) -> array<u32, 4> {
    let low = vec4(values[0], values[2], values[4], values[6]);
    let high = vec4(values[1], values[3], values[5], values[7]);
#if FOLLOWS_IEEE
    var words = (nudged(low) >> vec4(16u)) | (nudged(high) & vec4(0xffff0000u));
    // A sum of sizes finds a NaN for all eight, and adding floats is cheaper than testing bits.
    let sizes = abs(low) + abs(high);
    if (bitcast<u32>(sizes.x + sizes.y + sizes.z + sizes.w) > 0x7f800000u) {
        words = round_to_bf16(low) | (round_to_bf16(high) << vec4(16u));
    }
#else
    let words = round_to_bf16(low) | (round_to_bf16(high) << vec4(16u));
#endif
    return array(words.x, words.y, words.z, words.w);
}

// Bits whose upper half is the nearest bf16, unless the value is NaN.
fn nudged(values: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    return bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u));
}

fn pair_f16(low: f32, high: f32) -> u32 {
#if FOLLOWS_IEEE
    return pack2x16float(vec2(low, high));
#else
    let halves = round_to_f16(vec4(low, high, 0.0, 0.0));
    return halves.x | (halves.y << 16u);
#endif
}

// On bits, since a compiler may drop a narrowing that is widened again.
fn op_round_f16(a: f32) -> f32 { return from_f16(round_to_f16(vec4(a)).x, 0u); }
fn op_round_bf16(a: f32) -> f32 { return from_bf16(to_bf16(a), 0u); }

// On bits, so that a NaN stays one: negative numbers run from -0 to -inf.
fn op_relu_f32(a: f32) -> f32 { return select(a, 0.0, bitcast<u32>(a) - 0x80000001u < 0x7f800000u); }

// The polynomial is the base-2 logarithm of the normal distribution's tail.
fn op_gelu_f32(a: f32) -> f32 {
    let t = min(abs(a), 6.0);
    let high = -0.052965418 + t * (0.0077544465 + t * (-0.0006586248 + t * 1.9178313e-05));
    return op_relu_f32(a) - t * exp2(-0.9999997 + t * (-1.1511221 + t * (-0.45906025 + t * high)));
}

// The power is at most 1, so nothing overflows.
fn logistic(a: f32) -> f32 {
    let power = exp2(-LOG2_E * abs(a));
    return select(1.0, power, a < 0.0) / (1.0 + power);
}

fn op_silu_f32(a: f32) -> f32 { return a * logistic(a); }
fn op_gelutanh_f32(a: f32) -> f32 { return a * logistic(a * (1.5957691216 + 0.0713548163 * a * a)); }
