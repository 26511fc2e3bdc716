// Sets a block to the float in `call.own.x`.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let block = block_at(group.x);
    let bits = narrow(vec4(from_bits(call.own.x)), call.written.dtype);
    for (var quad = thread; quad < block.quads; quad += THREADS) {
        let index = quad_index(block, quad);
        written_put_quad(address(call.written, block.start + index), block.sizes.w - index.w, bits);
    }
}
