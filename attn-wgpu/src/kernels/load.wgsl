// Reads a float tensor of any type and strides, whose name replaces `INPUT`.

@group(0) @binding(INPUT_BINDING) var<storage, read> INPUT_data: array<u32>;

fn INPUT_float(at: u32) -> f32 {
    return float_in(INPUT_data[at / 4u], at, call.INPUT.dtype);
}

// Features past the last are zeros.
fn INPUT_load(row: u32, quad: u32) -> vec4<f32> {
    var values = vec4(0.0);
    for (var i = 0u; i < 4; i++) { // unroll
        let feature = min(4u * quad + i, features_of(call.INPUT) - 1u);
        values[i] = select(0.0, INPUT_float(row + feature * call.INPUT.strides.w), feature == 4u * quad + i);
    }
    return values;
}
