// A product of few rows, which is bound by reading its right factor. The tile is four rows by `QUADS`
// quads of columns, and `LANES` threads share out the terms of each quad, `TURNS` patches at a time.

const LANES = THREADS / QUADS;

// Each vector is a row.
alias Totals = mat4x4<f32>;

var<workgroup> shares: array<vec4<f32>, THREADS>;

// Leaves row `thread / QUADS` of quad `thread % QUADS` in the first vector.
fn accumulate(totals: ptr<function, Totals>, left: Factor, right: Factor, thread: u32, subgroup: u32) {
    // Neighbouring threads read neighbouring memory.
    let quad = select(thread / LANES, thread % QUADS, right.is_turned);
    let lane = select(thread % LANES, thread / QUADS, right.is_turned);
    var own = mat4x4<f32>();
    for (var first = 4u * lane; first < left.sizes.y; first += 4u * LANES * TURNS) {
        var lefts = array<Patch, TURNS>();
        var rights = array<Patch, TURNS>();
        for (var i = 0u; i < TURNS; i++) { // unroll
            rights[i] = right_patch(right, vec2(4u * quad, first + 4u * LANES * i));
            lefts[i] = left_patch(left, vec2(0u, first + 4u * LANES * i));
        }
        for (var i = 0u; i < TURNS; i++) { // unroll
            let rows = by_term(lefts[i], left.is_turned);
            let columns = by_term(rights[i], right.is_turned);
            for (var term = 0u; term < 4; term++) { // unroll
                for (var row = 0u; row < 4; row++) { // unroll
                    own[row] = fma(vec4(rows[term][row]), columns[term], own[row]);
                }
            }
        }
    }
    for (var row = 0u; row < 4; row++) { // unroll
        if row < left.sizes.x {
            workgroupBarrier();
            shares[lane * QUADS + quad] = own[row];
            workgroupBarrier();
            if thread < 8u * QUADS {
                shares[thread] = total_from(thread, 8u * QUADS, THREADS);
            }
            workgroupBarrier();
            if thread / QUADS == row {
                (*totals)[0] = total_from(thread % QUADS, QUADS, 8u * QUADS);
            }
        }
    }
}

fn total_from(first: u32, step: u32, end: u32) -> vec4<f32> {
    var total = vec4<f32>();
    for (var nth = 0u; nth < end; nth += step) {
        total += shares[first + nth];
    }
    return total;
}

fn spot(round: u32, i: u32, thread: u32) -> vec2<u32> {
    return select(vec2(NOWHERE), vec2(thread / QUADS, 4u * (thread % QUADS)), thread < 4u * QUADS);
}

fn drain(totals: ptr<function, Totals>, round: u32, thread: u32, subgroup: u32) -> array<Results, BATCH> {
    let quad = (*totals)[0];
    return array<Results, BATCH>(Results(quad.x, quad.y, quad.z, quad.w));
}
