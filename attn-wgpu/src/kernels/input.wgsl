// Reads one of Q, K and V, whose name replaces `INPUT`. A piece is `PIECE` neighbouring features
// of one position, still packed, so that a load in flight holds few registers.

#if INPUT_IS_ALIGNED
@group(0) @binding(INPUT_BINDING) var<storage, read> INPUT_data: array<Packed>;
#else
@group(0) @binding(INPUT_BINDING) var<storage, read> INPUT_data: array<u32>;
#endif

// Features from `size` on are zeros.
fn INPUT_piece(row: u32, piece: u32, size: u32) -> vec4<u32> {
    var words = vec4(0u);
#if INPUT_IS_ALIGNED
    if PIECES_ARE_WHOLE || piece * PIECE < size {
        words = words_of(INPUT_data[row / (PIECE * ELEMENT_BYTES) + piece]);
    }
#else
    for (var i = 0u; i < PIECE; i++) { // unroll
        let feature = piece * PIECE + i;
        let at = row + min(feature, size - 1u) * call.INPUT.strides.w;
        let bits = extractBits(INPUT_data[at / 4u], 8u * (at & 3u), 8u * ELEMENT_BYTES);
        words[i * ELEMENT_BYTES / 4u] |= select(0u, bits, feature < size) << (i * ELEMENT_BYTES % 4u * 8u);
    }
#endif
    return words;
}
