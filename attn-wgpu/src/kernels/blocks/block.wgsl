// A workgroup takes a block of a tensor, which it walks by quads of features. Its record has the
// block's first index, its sizes, and two quads that each kernel reads in its own way.

const THREADS = 128u;

struct Block {
    start: vec4<u32>,
    sizes: vec4<u32>,
    row_quads: u32,
    quads: u32,
}

fn block_at(record: u32) -> Block {
    let sizes = record_quad(record, 1u);
    let row_quads = (sizes.w + 3u) / 4u;
    return Block(record_quad(record, 0u), sizes, row_quads, sizes.x * sizes.y * sizes.z * row_quads);
}

// The index of a quad's first feature, counted from the block's start.
fn quad_index(block: Block, quad: u32) -> vec4<u32> {
    let row = quad / block.row_quads;
    let head = row / block.sizes.z;
    return vec4(head / block.sizes.y, head % block.sizes.y, row % block.sizes.z, quad % block.row_quads * 4u);
}
