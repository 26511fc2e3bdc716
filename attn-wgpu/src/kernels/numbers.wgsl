// Number formats, handled as bits: a compiler may assume that no float is infinite or NaN, and
// the built-in narrowing may round toward zero.

const LOG2_E = 1.4426950408889634f;

const ABSENT = 0u;
const F32 = 1u;
const F16 = 2u;
const BF16 = 3u;
const F8E4M3 = 4u;
const BOOL = 5u;
const I32 = 6u;
const I64 = 7u;
const I8 = 8u;

fn bytes_of(dtype: u32) -> u32 {
    // One hexadecimal digit for each type.
    return (0x18411224u >> (4u * (dtype - 1u))) & 15u;
}

// A call is never a constant expression, in which an infinity would be an error.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn magnitude(value: f32) -> u32 {
    return bitcast<u32>(value) & 0x7fffffffu;
}

fn is_nan(value: f32) -> bool {
    return magnitude(value) > 0x7f800000u;
}

// These give four features of a piece.
fn widen_f32(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(piece);
}

fn widen_f16(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    let pair = select(piece.xy, piece.zw, quad == 1u);
    return vec4(unpack2x16float(pair.x), unpack2x16float(pair.y));
}

fn widen_bf16(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    let pair = select(piece.xy, piece.zw, quad == 1u);
    return bitcast<vec4<f32>>((pair.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

// Each code becomes an f16 that is 256 times too small, two at a time. Only NaN's size carries
// into the next bit, which completes the exponent of an f16 NaN.
fn widen_f8e4m3(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    let codes = vec2(select(piece.x, piece.y, quad == 1u)) << vec2(8u, 0u);
    let sizes = (codes >> vec2(1u)) & vec2(0x3f803f80u);
    let halves = (codes & vec2(0x80008000u)) | sizes | ((sizes + 0x00800080u) & vec2(0x40004000u));
    return vec4(unpack2x16float(halves.x), unpack2x16float(halves.y)).xzyw * 256.0;
}

// A code is put in the lowest digits of 2^23, which is cheaper than a conversion.
fn widen_i8(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    let codes = vec4(select(piece.x, piece.y, quad == 1u)) >> vec4(0u, 8u, 16u, 24u);
    return bitcast<vec4<f32>>((codes & vec4(0xffu)) ^ vec4(0x4b000080u)) - 8388736.0;
}

// The float at a byte address, out of the word that holds it.
fn float_in(word: u32, at: u32, dtype: u32) -> f32 {
    let bits = word >> (8u * (at & 3u));
    switch dtype {
        case F16: { return unpack2x16float(bits).x; }
        case BF16: { return bitcast<f32>(bits << 16u); }
        case F8E4M3: { return widen_f8e4m3(vec4(bits), 0u).x; }
        default: { return bitcast<f32>(word); }
    }
}

fn round_to_bf16(values: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    let rounded = (bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u);
    return select(rounded, vec4(0x7fc0u), (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u));
}

fn round_to_f16(values: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    let size = bits & vec4(0x7fffffffu);
    let normal = (size - 0x37fff001u + ((size >> vec4(13u)) & vec4(1u))) >> vec4(13u);
    // Adding a half leaves a subnormal's rounded digits in the lowest bits.
    let subnormal = bitcast<vec4<u32>>(abs(values) + 0.5) - 0x3f000000u;
    let finite = select(min(normal, vec4(0x7c00u)), subnormal, size < vec4(0x38800000u));
    let sign = (bits >> vec4(16u)) & vec4(0x8000u);
    return select(finite, vec4(0x7e00u), size > vec4(0x7f800000u)) | sign;
}

// To f32, f16 or bf16.
fn narrow(values: vec4<f32>, dtype: u32) -> vec4<u32> {
    switch dtype {
        case F16: { return round_to_f16(values); }
        case BF16: { return round_to_bf16(values); }
        default: { return bitcast<vec4<u32>>(values); }
    }
}

// Four elements of `bytes` each, as that many words.
fn packed(bits: vec4<u32>, bytes: u32) -> vec4<u32> {
    let pairs = bits.xz | (bits.yw << vec2(8u * bytes % 32u));
    let narrowed = vec4(select(pairs.x, pairs.x | (pairs.y << 16u), bytes == 1u), pairs.y, 0u, 0u);
    return select(narrowed, bits, bytes == 4u);
}

// An index would move the vector out of registers.
fn pick(words: vec4<u32>, index: u32) -> u32 {
    let pair = select(words.xy, words.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

// In two steps, since the power itself may be outside f32's range.
fn times_power_of_two(value: f32, exponent: i32) -> f32 {
    return ldexp(ldexp(value, exponent / 2), exponent - exponent / 2);
}
