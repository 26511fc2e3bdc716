// Rotates some heads of one token, and writes them to their place, quantised if the target is.
//
// The record has the first row's index in the source and the number of heads, and then its index in
// the target and the token's number. `call.own` has the first feature that turns, how many do, the
// distance between a pair's two, and whether the scales are computed. `LANES` threads take a head.

const LANES = 16u;

var<workgroup> peaks: array<u32, TEAMS * LANES>;

fn rotated(row: u32, quad: u32, token: u32) -> vec4<f32> {
    var values = source_load(row, quad);
    let width = call.own.y;
    let distance = max(call.own.z, 1u);
    for (var i = 0u; i < 4; i++) { // unroll
        let place = 4u * quad + i - call.own.x;
        if place < width {
            let is_second = place / distance % 2u == 1u;
            let partner = call.own.x + select(place + distance, place - distance, is_second);
            let pair = place / (2u * distance) * distance + place % distance;
            let at = call.first_run + token * width + 2u * pair;
            let turned = source_float(row + partner * call.source.strides.w) * from_bits(table[at + 1u]);
            values[i] = values[i] * from_bits(table[at]) + select(-turned, turned, is_second);
        }
    }
    return values;
}

// By long division, since a driver's may be off by more than the last bit.
fn rounded_inverse(value: f32) -> f32 {
    let exponent = magnitude(value) >> 23u;
    if exponent == 0u || exponent > 252u {
        return 1.0 / value;
    }
    let divisor = (magnitude(value) & 0x7fffffu) | 0x800000u;
    var rest = 0x800000u;
    var digits = 0u;
    for (var step = 0u; step < 25u; step++) {
        digits = 2u * digits + u32(rest >= divisor);
        rest = 2u * select(rest, rest - divisor, rest >= divisor);
    }
    let size = ((252u - exponent) << 23u) + digits + u32(rest >= divisor);
    return from_bits(size | (bitcast<u32>(value) & 0x80000000u));
}

fn codes_of(values: vec4<f32>, limit: f32) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    let are_nan = (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u);
    let sizes = min(bits & vec4(0x7fffffffu), vec4(bitcast<u32>(limit)));
    if call.written.dtype == I8 {
        let whole = vec4<u32>(round(bitcast<vec4<f32>>(sizes)));
        return select(select(whole, 0u - whole, bits >= vec4(0x80000000u)) & vec4(0xffu), vec4(0u), are_nan);
    }
    let normal = (sizes - 0x3bf80001u + ((sizes >> vec4(20u)) & vec4(1u))) >> vec4(20u);
    let subnormal = vec4<u32>(round(bitcast<vec4<f32>>(sizes) * 512.0));
    let codes = select(normal, subnormal, sizes < vec4(0x3c800000u)) | ((bits >> vec4(24u)) & vec4(0x80u));
    return select(codes, vec4(0x7fu), are_nan);
}

@compute @workgroup_size(TEAMS * LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let source = record_quad(group.x, 0u);
    let place = record_quad(group.x, 1u);
    let head = vec4(0u, min(thread / LANES, source.w - 1u), 0u, 0u);
    let row = address(call.source, vec4(source.xyz, 0u) + head);
    let index = vec4(place.xyz, 0u) + head;
    let size = features_of(call.source);
    let is_quantised = bytes_of(call.written.dtype) == 1u;
    let computes_scale = call.own.w != 0u;

    // Magnitudes compare as their bits do, with NaN above infinity.
    var peak = 0u;
    for (var quad = thread % LANES; computes_scale && 4u * quad < size; quad += LANES) {
        let sizes = bitcast<vec4<u32>>(rotated(row, quad, place.w)) & vec4(0x7fffffffu);
        peak = max(peak, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    }
    peaks[thread] = peak;
    workgroupBarrier();
    if thread / LANES >= source.w {
        return;
    }
    for (var lane = 0u; lane < LANES; lane++) {
        peak = max(peak, peaks[thread / LANES * LANES + lane]);
    }

    let is_finite = peak < 0x7f800000u;
    let limit = select(448.0f, 127.0f, call.written.dtype == I8);
    var scale = 1.0;
    if computes_scale {
        scale = max(from_bits(peak) * select(1.0f / 448.0f, 1.0f / 127.0f, call.written.dtype == I8), 0x1p-60f);
        if thread % LANES == 0u {
            scales_put(address(call.scales, index), select(0x7fc00000u, bitcast<u32>(scale), is_finite));
        }
    } else if is_quantised {
        scale = fixed_scales_float(address(call.fixed_scales, index));
    }
    let inverse = rounded_inverse(scale);
    for (var quad = thread % LANES; 4u * quad < size; quad += LANES) {
        let values = rotated(row, quad, place.w);
        var bits = narrow(values, call.written.dtype);
        if is_quantised {
            bits = select(vec4(0u), codes_of(values * inverse, limit), is_finite);
        }
        written_put_quad(address(call.written, index + vec4(0u, 0u, 0u, 4u * quad)), size - 4u * quad, bits);
    }
}
