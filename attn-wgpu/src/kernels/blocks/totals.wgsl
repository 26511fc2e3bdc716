// Turns the counters of `tensor_sums.wgsl` into a block of the gradient.

@group(0) @binding(counters_BINDING) var<storage, read_write> counters: array<u32>;

fn total_at(index: vec4<u32>) -> f32 {
    let at = address(call.counters, index) / 4u;
    let low = counters[at + 1u];
    let high = counters[at + 2u];
    let is_negative = high >= 0x80000000u;
    let words = select(vec2(low, high), vec2(0u - low, ~high + u32(low == 0u)), is_negative);
    let size = times_power_of_two(f32(words.y) * 0x1p32f + f32(words.x), i32(counters[at] >> 23u) - 156);
    return select(select(size, -size, is_negative), from_bits(0x7fc00000u), counters[at] >= 0x7f800000u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let block = block_at(group.x);
    for (var quad = thread; quad < block.quads; quad += THREADS) {
        let index = quad_index(block, quad);
        var totals: vec4<f32>;
        for (var i = 0u; i < 4; i++) { // unroll
            totals[i] = total_at(block.start + vec4(index.xyz, min(index.w + i, block.sizes.w - 1u)));
        }
        let at = address(call.written, block.start + index);
        written_put_quad(at, block.sizes.w - index.w, narrow(totals, call.written.dtype));
    }
}
