// Reads an operand of a product, whose name replaces `INPUT`. A piece is `PIECE` neighbouring
// features of one position, still packed, so that a load in flight holds few registers.

@group(0) @binding(INPUT_BINDING) var<storage, read> INPUT_data: array<PACKED>;

fn INPUT_origin(item: Item) -> vec2<u32> {
    return ORIGIN_OF(call.INPUT, item);
}

fn INPUT_address(origin: vec2<u32>, position: u32) -> u32 {
    return ADDRESS_OF(call.INPUT, origin, position);
}

// Features past the last are zeros.
fn INPUT_piece(row: u32, piece: u32) -> vec4<u32> {
    let size = features_of(call.INPUT);
    var words = vec4(0u);
#if IS_ALIGNED
    if PIECES_ARE_WHOLE || piece * PIECE < size {
        words = vec4(INPUT_data[row / (PIECE * BYTES) + piece]PADDING);
    }
#else
    for (var i = 0u; i < PIECE; i++) { // unroll
        let feature = piece * PIECE + i;
        let at = row + min(feature, size - 1u) * call.INPUT.strides.w;
        let bits = extractBits(INPUT_data[at / 4u], 8u * (at & 3u), 8u * BYTES);
        words[i * BYTES / 4u] |= select(0u, bits, feature < size) << (i * BYTES % 4u * 8u);
    }
#endif
    return words;
}

// Four features of a piece.
fn INPUT_quad(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    return WIDEN(piece, quad);
}

#if USES_MATRICES
fn INPUT_put(at: u32, piece: vec4<u32>) {
    for (var h = 0u; h < PIECE_QUADS; h++) { // unroll
#if COPIES_F16
        put_operand(at + h, bitcast<vec4<f16>>(select(piece.xy, piece.zw, h == 1u)));
#else
        put_operand(at + h, vec4<Element>(INPUT_quad(piece, h)));
#endif
    }
}
#endif
