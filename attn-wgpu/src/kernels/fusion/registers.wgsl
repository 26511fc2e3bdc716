// A product's sums in registers: each thread has `OWN` by `OWN` squares of four by four points.

const SIDE_THREADS = TILE_SIDE_QUADS / OWN;
// All threads count as subgroup 0.
const MULTIPLYING_SUBGROUPS = 1u;

alias Totals = array<array<mat4x4<f32>, OWN>, OWN>;

// For each term, the left factor's rows and then the right one's columns.
var<workgroup> stage: array<vec4<f32>, 8u * PATCHES>;

// Neighbouring threads stage different terms, which the twist sends to different banks.
fn cell_of(quad: u32, term_quad: u32) -> u32 {
    return 8u * TILE_SIDE_QUADS * term_quad + (quad ^ (8u / DEPTH_QUADS * term_quad));
}

fn stage_patch(quad: u32, term_quad: u32, values: mat4x4<f32>) {
    let by_term = transpose(values);
    for (var term = 0u; term < 4; term++) { // unroll
        stage[cell_of(quad, term_quad) + 2u * TILE_SIDE_QUADS * term] = by_term[term];
    }
}

fn multiply(totals: ptr<function, Totals>, thread: u32, subgroup: u32) {
    for (var term_quad = 0u; term_quad < DEPTH_QUADS; term_quad++) {
        let rows = cell_of(thread / SIDE_THREADS, term_quad);
        let columns = cell_of(TILE_SIDE_QUADS + thread % SIDE_THREADS, term_quad);
        for (var term = 0u; term < 4; term++) { // unroll
            for (var r = 0u; r < OWN; r++) { // unroll
                let left = stage[rows + 2u * TILE_SIDE_QUADS * term + r * SIDE_THREADS];
                for (var c = 0u; c < OWN; c++) { // unroll
                    let right = stage[columns + 2u * TILE_SIDE_QUADS * term + c * SIDE_THREADS];
                    for (var i = 0u; i < 4; i++) { // unroll
                        (*totals)[r][c][i] = fma(vec4(left[i]), right, (*totals)[r][c][i]);
                    }
                }
            }
        }
    }
}

fn drain(totals: ptr<function, Totals>, thread: u32, subgroup: u32, place: Place) {
    for (var r = 0u; r < OWN; r++) { // unroll
        for (var c = 0u; c < OWN; c++) { // unroll
            // The rows move up one at a time, so that the epilogue is compiled once for all four.
            var square = (*totals)[r][c];
            for (var i = 0u; i < 4u; i++) {
                let row = 4u * (thread / SIDE_THREADS + r * SIDE_THREADS) + i;
                finish(place, row, thread % SIDE_THREADS + c * SIDE_THREADS, square[0]);
                square = mat4x4(square[1], square[2], square[3], square[3]);
            }
        }
    }
}
