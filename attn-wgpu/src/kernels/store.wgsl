// Writes a tensor of any type and strides, whose name replaces `OUTPUT`.

@group(0) @binding(OUTPUT_BINDING) var<storage, read_write> OUTPUT_data: array<atomic<u32>>;

// One element of at most four bytes, from the lowest bits.
fn OUTPUT_put(at: u32, bits: u32) {
    let bytes = bytes_of(call.OUTPUT.dtype);
    if bytes >= 4u {
        atomicStore(&OUTPUT_data[at / 4u], bits);
    } else {
        // The rest of the word is another thread's, or not this tensor's at all.
        let own = ((1u << (8u * bytes)) - 1u) << (8u * (at & 3u));
        atomicAnd(&OUTPUT_data[at / 4u], ~own);
        atomicOr(&OUTPUT_data[at / 4u], (bits << (8u * (at & 3u))) & own);
    }
}

// The first `count` of four neighbouring features, from the address of the first.
fn OUTPUT_put_quad(at: u32, count: u32, bits: vec4<u32>) {
    let bytes = bytes_of(call.OUTPUT.dtype);
    if count >= 4u && call.OUTPUT.strides.w == bytes && at % 4u == 0u {
        let words = packed(bits, bytes);
        for (var i = 0u; i < bytes; i++) {
            atomicStore(&OUTPUT_data[at / 4u + i], pick(words, i));
        }
    } else {
        for (var i = 0u; i < min(count, 4u); i++) {
            OUTPUT_put(at + i * call.OUTPUT.strides.w, pick(bits, i));
        }
    }
}

// Features past the last are left out.
fn OUTPUT_store(row: u32, quad: u32, values: vec4<f32>) {
    let size = features_of(call.OUTPUT);
    let at = row + 4u * quad * call.OUTPUT.strides.w;
    OUTPUT_put_quad(at, size - min(size, 4u * quad), narrow(values, call.OUTPUT.dtype));
}
