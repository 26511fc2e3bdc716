// Cooperative matrices of `SIDE` by `SIDE` elements, and the workgroup memory that they pass through.
// Places there count quads. Two spare ones a row keep the banks apart.

const SIDE_QUADS = SIDE / 4u;

#if CELLS_ARE_SCALARS
const CELLS = 4u;
var<workgroup> operand_cells: array<Element, 4u * OPERAND_QUADS>;
var<workgroup> tile_cells: array<f32, 4u * TILE_QUADS>;

fn put_operand(at: u32, quad: vec4<Element>) {
    for (var i = 0u; i < 4; i++) { // unroll
        operand_cells[4u * at + i] = quad[i];
    }
}

fn put_tile(at: u32, quad: vec4<f32>) {
    for (var i = 0u; i < 4; i++) { // unroll
        tile_cells[4u * at + i] = quad[i];
    }
}

fn tile_quad(at: u32) -> vec4<f32> {
    let i = 4u * at;
    return vec4(tile_cells[i], tile_cells[i + 1u], tile_cells[i + 2u], tile_cells[i + 3u]);
}
#else
const CELLS = 1u;
var<workgroup> operand_cells: array<vec4<Element>, OPERAND_QUADS>;
var<workgroup> tile_cells: array<vec4<f32>, TILE_QUADS>;

fn put_operand(at: u32, quad: vec4<Element>) { operand_cells[at] = quad; }
fn put_tile(at: u32, quad: vec4<f32>) { tile_cells[at] = quad; }
fn tile_quad(at: u32) -> vec4<f32> { return tile_cells[at]; }
#endif

// A thread's `i`-th piece of a tile with `pieces` in a row, as its row and its place there.
fn share_of(thread: u32, i: u32, pieces: u32) -> vec2<u32> {
    if THREADS % pieces == 0u {
        return vec2(thread / pieces + i * (THREADS / pieces), thread % pieces);
    }
    return vec2((thread + i * THREADS) / pieces, (thread + i * THREADS) % pieces);
}

fn block_at(row: u32, column: u32) -> u32 {
    return row * SIDE * TILE_STRIDE + column * SIDE_QUADS;
}

fn load_left(at: u32) -> Left {
    return coopLoadT<Left>(&operand_cells[CELLS * (WEIGHTS + at)], CELLS * TILE_STRIDE);
}

fn store_sums(at: u32, sums: Sums) {
    coopStoreT(sums, &tile_cells[CELLS * at], CELLS * TILE_STRIDE);
}
