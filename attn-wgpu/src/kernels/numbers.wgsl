// Number formats, handled as bits: a compiler may assume that no float is infinite or NaN, and
// the built-in narrowing may round toward zero.

const ABSENT = 0u;
const F32 = 1u;
const F16 = 2u;
const BF16 = 3u;
const F8E4M3 = 4u;
const BOOL = 5u;
const I32 = 6u;
const I64 = 7u;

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

fn widen_f8(bytes: vec4<u32>) -> vec4<f32> {
    let size = bytes & vec4(0x7fu);
    let normal = (size + 960u) << vec4(20u);
    let subnormal = bitcast<vec4<u32>>(vec4<f32>(size) * 0x1p-9f);
    let finite = select(normal, subnormal, size < vec4(8u));
    let bits = select(finite, vec4(0x7fc00000u), size == vec4(0x7fu));
    return bitcast<vec4<f32>>(bits | ((bytes & vec4(0x80u)) << vec4(24u)));
}

// The float at a byte address, out of the word that holds it.
fn float_in(word: u32, at: u32, dtype: u32) -> f32 {
    let bits = word >> (8u * (at & 3u));
    switch dtype {
        case F16: { return unpack2x16float(bits).x; }
        case BF16: { return bitcast<f32>(bits << 16u); }
        case F8E4M3: { return widen_f8(vec4(bits)).x; }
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

// The sink or scale of one head. These tensors are always in the table.
fn head_value(tensor: Tensor, sequence: u32, head: u32) -> f32 {
    let at = address(tensor, vec4(sequence, head, 0u, 0u));
    return float_in(table[at / 4u], at, tensor.dtype);
}
