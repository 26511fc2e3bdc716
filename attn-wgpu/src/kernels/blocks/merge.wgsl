// Joins a block of two partial results, each an output and its LSE.

fn is_hidden(lse: f32) -> bool {
    return bitcast<u32>(lse) == bitcast<u32>(call.hidden);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let block = block_at(group.x);
    for (var n = thread; n < block.quads; n += THREADS) {
        let index = block.start + quad_index(block, n);
        let row = vec4(index.xyz, 0u);
        let quad = index.w / 4u;
        let a = a_lse_float(address(call.a_lse, row));
        let b = b_lse_float(address(call.b_lse, row));
        let is_empty = is_hidden(a) && is_hidden(b);
        let top = select(max(a, b), from_bits(0x7fc00000u), is_nan(a) || is_nan(b));
        let weights = exp2((vec2(a, b) - top) * LOG2_E);
        let total = weights.x + weights.y;

        // A part with no weight may hold NaN.
        let sums = select(a_out_load(address(call.a_out, row), quad) * weights.x, vec4(0.0), is_hidden(a))
            + select(b_out_load(address(call.b_out, row), quad) * weights.y, vec4(0.0), is_hidden(b));
        // A lone part keeps its bits, whatever the error of a division or a logarithm.
        let is_lone = is_empty || bitcast<u32>(total) == 0x3f800000u;
        out_store(address(call.out, row), quad, select(sums / total, sums, is_lone));
        if quad == 0u && call.lse.dtype != ABSENT {
            let lse = select(top + log(total), top, is_lone || is_nan(top));
            lse_put(address(call.lse, row), bitcast<u32>(lse));
        }
    }
}
