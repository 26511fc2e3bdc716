// Copies a block bit for bit. The record's third quad is the block's first index in the source.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let block = block_at(group.x);
    let source_start = record_quad(group.x, 2u);
    let words = (bytes_of(call.written.dtype) + 3u) / 4u;
    for (var quad = thread; quad < block.quads; quad += THREADS) {
        let index = quad_index(block, quad);
        for (var n = 0u; n < min(4u, block.sizes.w - index.w) * words; n++) {
            let element = index + vec4(0u, 0u, 0u, n / words);
            let at = address(call.source, source_start + element) + 4u * (n % words);
            let bits = source_data[at / 4u] >> (8u * (at & 3u));
            written_put(address(call.written, block.start + element) + 4u * (n % words), bits);
        }
    }
}
