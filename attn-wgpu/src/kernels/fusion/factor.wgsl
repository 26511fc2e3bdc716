// Fetches the piece at a point of the factor `NAME`, which is port `PORT`. It runs along the terms
// unless the factor is turned, and what lies outside the factor is zeros.

fn NAME_piece(factor: Factor, first: vec2<u32>) -> Piece {
    var raw = Piece();
#if IS_WIDE
    if all(first < factor.sizes) {
        raw = fetchPORT(factor.at + dot(first, factor.strides));
    }
#else
    for (var e = 0u; e < PIECE; e++) { // unroll
        let point = first + select(vec2(0u, e), vec2(e, 0u), factor.is_turned);
        if all(point < factor.sizes) {
            raw[e] = readPORT(factor.at + dot(point, factor.strides));
        }
    }
#endif
    return raw;
}

fn NAME_patch(factor: Factor, first: vec2<u32>) -> array<Piece, 4> {
    let step = select(vec2(1u, 0u), vec2(0u, 1u), factor.is_turned);
    var raw = array<Piece, 4>();
    for (var j = 0u; j < 4; j++) { // unroll
        raw[j] = NAME_piece(factor, first + j * step);
    }
    return raw;
}
