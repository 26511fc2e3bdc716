// Fetches a patch of the factor `NAME`, which is port `PORT`. What lies outside it is zeros.

fn NAME_patch(factor: Factor, first: vec2<u32>) -> Patch {
    var raw = Patch();
    for (var j = 0u; j < 4; j++) { // unroll
#if IS_WIDE
        let point = first + select(vec2(j, 0u), vec2(0u, j), is_turned(factor));
        if all(point < factor.sizes) {
            raw[j] = fetchPORT(factor.at + dot(point, factor.strides));
        }
#else
        for (var e = 0u; e < 4; e++) { // unroll
            let point = first + vec2(j, e);
            if all(point < factor.sizes) {
                raw[j][e] = readPORT(factor.at + dot(point, factor.strides));
            }
        }
#endif
    }
    return raw;
}
