// Adds up the shares of a split item's gradient, in order. A workgroup takes one held position.

const THREADS = 32u;

// It is writable, since the workspace's other parts are in the same buffer.
@group(0) @binding(partials_BINDING) var<storage, read_write> partials: array<vec4<f32>>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let item = item_at(group.x);
    if group.y >= item.held {
        return;
    }
    for (var quad = thread; 4u * quad < features_of(call.written); quad += THREADS) {
        var sums = vec4(0.0);
        for (var slot = item.first; slot < item.end; slot++) {
            sums += partials[address(call.partials, vec4(slot, group.y, 0u, 0u)) / 16u + quad];
        }
        written_store(held_address(call.written, item, group.y), quad, sums);
    }
}
