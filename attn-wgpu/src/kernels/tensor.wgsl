// Reads the expressions' tensor number `INDEX`, of type `DTYPE`, out of the array `SOURCE`.

fn tensor_INDEX_word(at: u32) -> u32 {
    return SOURCE[min(at / 4u, arrayLength(&SOURCE) - 1u)];
}

fn tensor_INDEX_f32(index: vec4<i32>) -> f32 {
    let at = clamped_address(call.tensors[INDEX], index);
    return float_in(tensor_INDEX_word(at), at, DTYPE);
}

fn tensor_INDEX_i32(index: vec4<i32>) -> i32 {
    let at = clamped_address(call.tensors[INDEX], index);
    let word = tensor_INDEX_word(at);
    return select(bitcast<i32>(word), i32(byte_in(word, at) != 0u), DTYPE == BOOL);
}

fn tensor_INDEX_bool(index: vec4<i32>) -> bool {
    let high_word = tensor_INDEX_word(clamped_address(call.tensors[INDEX], index) + 4u);
    return (tensor_INDEX_i32(index) != 0) | ((DTYPE == I64) & (high_word != 0u));
}
