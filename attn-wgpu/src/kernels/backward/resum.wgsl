// Sums a row again where its LSE is too large to hold the log of the sum. A thread takes a row.
// The parts of a split item run one after another, and each goes on from the one before.

@compute @workgroup_size(HELD)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let item = item_at(group.x);
    let folded = held_at(item, thread);
    let at = terms_index(item, folded);
    if thread >= item.held || terms[at].is_large == 0u {
        return;
    }
    let row = row_of(item, folded);
    let q_row = query_address(call.q, item, row.query);
    let k_start = keys_origin(call.k, item);
    var top = terms[at].top;
    var total = exp2(terms[at].excess);
    for (var tile = first_tile(item); tile.end != 0u; tile = next_tile(item, tile)) {
        for (var first = 0u; first < tile.end - tile.start; first += 4u) {
            let keys = first + vec4(0u, 1u, 2u, 3u);
            var dots = vec4(0.0);
            for (var feature = 0u; feature < features_of(call.q); feature++) {
                var features: vec4<f32>;
                for (var i = 0u; i < 4; i++) { // unroll
                    let key = key_address(call.k, k_start, streamed_at(tile, keys[i]));
                    features[i] = k_float(key + feature * call.k.strides.w);
                }
                dots = fma(vec4(q_float(q_row + feature * call.q.strides.w)), features, dots);
            }
            let scores = adjust(item, tile, array(row, row, row, row), keys, dots);
            let peak = max(top, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            total = total * weigh(vec4(top), vec4(peak)).x + dot(weigh(scores, vec4(peak)), vec4(1.0));
            top = peak;
        }
    }
    terms[at].top = top;
    terms[at].excess = select(log2(total), LOWEST, magnitude(total) == 0u);
}
