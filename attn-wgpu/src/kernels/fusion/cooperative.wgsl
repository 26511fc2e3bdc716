// A product's sums in the cooperative matrices of `matrices.wgsl`. Subgroups form `ROW_GROUPS` rows
// of two, and each has `ROW_BLOCKS` by `COLUMN_BLOCKS` matrices.

// The operands are the left factor's rows and then the right one's columns, with terms along each.
const WEIGHTS = 0u;
const TILE_STRIDE = DEPTH_QUADS + 2u;
const OPERAND_QUADS = 2u * TILE * TILE_STRIDE;
const TILE_QUADS = TILE * TILE_STRIDE;

alias Totals = array<array<Sums, COLUMN_BLOCKS>, ROW_BLOCKS>;

// A driver that picks a narrower width makes spare subgroups, which sit out the products.
const MULTIPLYING_SUBGROUPS = 2u * ROW_GROUPS;

fn stage_patch(quad: u32, term_quad: u32, values: mat4x4<f32>) {
    for (var j = 0u; j < 4; j++) { // unroll
        put_operand((4u * quad + j) * TILE_STRIDE + term_quad, vec4<Element>(values[j]));
    }
}

fn multiply(totals: ptr<function, Totals>, thread: u32, subgroup: u32) {
    for (var d = 0u; d < 2; d++) { // unroll
        var lefts: array<Left, ROW_BLOCKS>;
        for (var r = 0u; r < ROW_BLOCKS; r++) { // unroll
            lefts[r] = load_left(block_at(subgroup / 2u * ROW_BLOCKS + r, d));
        }
        for (var c = 0u; c < COLUMN_BLOCKS; c++) { // unroll
            let at = block_at(TILE / SIDE + 2u * c + subgroup % 2u, d);
            let right = coopLoad<Right>(&operand_cells[CELLS * at], CELLS * TILE_STRIDE);
            for (var r = 0u; r < ROW_BLOCKS; r++) { // unroll
                (*totals)[r][c] = coopMultiplyAdd(lefts[r], right, (*totals)[r][c]);
            }
        }
    }
}

// A matrix has no element access, so two columns of them at a time go through workgroup memory.
fn drain(totals: ptr<function, Totals>, thread: u32, subgroup: u32, place: Place) {
    for (var c = 0u; c < COLUMN_BLOCKS; c++) { // unroll
        workgroupBarrier();
        if subgroup < MULTIPLYING_SUBGROUPS {
            for (var r = 0u; r < ROW_BLOCKS; r++) { // unroll
                store_sums(block_at(subgroup / 2u * ROW_BLOCKS + r, subgroup % 2u), (*totals)[r][c]);
            }
        }
        workgroupBarrier();
        for (var nth = thread; nth < TILE * DEPTH_QUADS; nth += THREADS) {
            let row = nth / DEPTH_QUADS;
            let quad = nth % DEPTH_QUADS;
            finish(place, row, c * DEPTH_QUADS + quad, tile_quad(row * TILE_STRIDE + quad));
        }
    }
}
