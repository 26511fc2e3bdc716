// Joins the parts of a split row. A workgroup takes `MERGE_QUADS` quads of one row, and deals the
// parts out to `LANES` threads for each.

const LANES = 8u;

struct Part {
    top: f32,
    total: f32,
    sums: vec4<f32>,
}

var<workgroup> parts: array<Part, MERGE_QUADS * LANES>;

fn join(a: Part, b: Part) -> Part {
    let top = max(a.top, b.top);
    let shares = weigh(vec4(a.top, b.top, top, top), vec4(top));
    return Part(top, a.total * shares.x + b.total * shares.y, a.sums * shares.x + b.sums * shares.y);
}

@compute @workgroup_size(MERGE_QUADS * LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let item = item_at(group.x);
    let row = group.z;
    if row >= item.held {
        return;
    }
    let quad = group.y * MERGE_QUADS + thread % MERGE_QUADS;
    let column = 1u + min(quad, (call.value_size - 1u) / 4u);

    var joined = Part(LOWEST, 0.0, vec4(0.0));
    for (var slot = item.first + thread / MERGE_QUADS; slot < item.end; slot += 4u * LANES) {
        // All loads first, so that they are in flight together.
        var loaded: array<Part, 4>;
        for (var n = 0u; n < 4; n++) { // unroll
            let at = partial_row(min(slot + n * LANES, item.end - 1u), row);
            loaded[n] = Part(partials[at].x, partials[at].y, partials[at + column]);
        }
        for (var n = 0u; n < 4; n++) { // unroll
            if slot + n * LANES < item.end {
                joined = join(joined, loaded[n]);
            }
        }
    }
    parts[thread] = joined;
    workgroupBarrier();

    if thread < MERGE_QUADS {
        for (var lane = 1u; lane < LANES; lane++) {
            joined = join(joined, parts[thread + lane * MERGE_QUADS]);
        }
        write_quad(item, end_row(item, row, joined.top, joined.total, quad == 0u), quad, joined.sums);
    }
}
