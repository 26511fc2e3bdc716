// A product's sums in registers: each thread has `OWN` by `OWN` squares of four by four
// points. The tile is square, and takes `4 * DEPTH_QUADS` terms a turn.

const SIDE_QUADS = TILE_ROWS / 4u;
const PATCHES = SIDE_QUADS * DEPTH_QUADS;
const SIDE_THREADS = SIDE_QUADS / OWN;

alias Totals = array<array<mat4x4<f32>, OWN>, OWN>;

// For each term, the left factor's rows and then the right one's columns.
var<workgroup> stage: array<vec4<f32>, 8u * PATCHES>;

// Neighbouring threads stage different terms, which the twist sends to different banks.
fn cell_of(quad: u32, term_quad: u32) -> u32 {
    return 8u * SIDE_QUADS * term_quad + (quad ^ (8u / DEPTH_QUADS * term_quad));
}

// A thread's first square, in quads. Each 32 threads take four rows of eight.
fn seat(thread: u32) -> vec2<u32> {
    let across = SIDE_THREADS / 8u;
    return vec2(thread / 32u / across * 4u + thread / 8u % 4u, thread / 32u % across * 8u + thread % 8u);
}

fn multiply(totals: ptr<function, Totals>, thread: u32) {
    for (var term_quad = 0u; term_quad < DEPTH_QUADS; term_quad++) {
        let rows = cell_of(seat(thread).x, term_quad);
        let columns = cell_of(SIDE_QUADS + seat(thread).y, term_quad);
        for (var term = 0u; term < 4; term++) { // unroll
            for (var r = 0u; r < OWN; r++) { // unroll
                let left = stage[rows + 2u * SIDE_QUADS * term + r * SIDE_THREADS];
                for (var c = 0u; c < OWN; c++) { // unroll
                    let right = stage[columns + 2u * SIDE_QUADS * term + c * SIDE_THREADS];
                    for (var i = 0u; i < 4; i++) { // unroll
                        (*totals)[r][c][i] = fma(vec4(left[i]), right, (*totals)[r][c][i]);
                    }
                }
            }
        }
    }
}

fn accumulate(totals: ptr<function, Totals>, left: Factor, right: Factor, thread: u32, subgroup: u32) {
    let turns = (left.sizes.y + 4u * DEPTH_QUADS - 1u) / (4u * DEPTH_QUADS);
    for (var turn = 0u; ; turn++) {
        var raw = array<Patch, FETCHES>();
        for (var i = 0u; i < FETCHES; i++) { // unroll
            let nth = thread + i * THREADS;
            let first = 4u * vec2(nth % PATCHES / DEPTH_QUADS, turn * DEPTH_QUADS + nth % DEPTH_QUADS);
            if nth < PATCHES {
                raw[i] = left_patch(left, first);
            } else if nth < 2u * PATCHES {
                raw[i] = right_patch(right, first);
            }
        }
        if turn > 0u {
            multiply(totals, thread);
        }
        if turn == turns {
            break;
        }
        workgroupBarrier();
        for (var i = 0u; i < FETCHES; i++) { // unroll
            let nth = thread + i * THREADS;
            if nth < 2u * PATCHES {
                let terms = by_term(raw[i], select(right.is_turned, left.is_turned, nth < PATCHES));
                for (var term = 0u; term < 4; term++) { // unroll
                    stage[cell_of(nth / DEPTH_QUADS, nth % DEPTH_QUADS) + 2u * SIDE_QUADS * term] = terms[term];
                }
            }
        }
        workgroupBarrier();
    }
}

fn spot(round: u32, i: u32, thread: u32) -> vec2<u32> {
    let square = vec2(round / OWN * SIDE_THREADS, round % OWN * SIDE_THREADS);
    return 4u * (seat(thread) + square) + vec2(i, 0u);
}

fn drain(totals: ptr<function, Totals>, round: u32, thread: u32, subgroup: u32) -> array<Results, BATCH> {
    var square = mat4x4<f32>();
    for (var nth = 0u; nth < OWN * OWN; nth++) { // unroll
        if round == nth {
            square = (*totals)[nth / OWN][nth % OWN];
        }
    }
    var results = array<Results, BATCH>();
    for (var i = 0u; i < BATCH; i++) { // unroll
        results[i] = array(square[i].x, square[i].y, square[i].z, square[i].w);
    }
    return results;
}
