// A product's sums in cooperative matrices of `SIDE` by `SIDE`. Each of `ROW_GROUPS` by
// `COLUMN_GROUPS` subgroups has `ROW_BLOCKS` by `COLUMN_BLOCKS` of them.
//
// Factors are staged as they lie in memory, a turn ahead of the sums, and a turned one is
// transposed as its matrices are loaded. Places in workgroup memory count cells of 16 bytes, and a
// spare cell in each line keeps the banks apart.

#if IS_HALF
alias Element = f16;
#else
alias Element = f32;
#endif

alias Totals = array<array<Sums, COLUMN_BLOCKS>, ROW_BLOCKS>;

// A driver that picks a narrower width makes spare subgroups, which sit out the products.
const SUBGROUPS = ROW_GROUPS * COLUMN_GROUPS;
const DEPTH = DEPTH_BLOCKS * SIDE;
const LEFT_CELLS = TILE_ROWS * (DEPTH / PIECE + 1u);
const OPERAND_CELLS = LEFT_CELLS + TILE_COLUMNS * (DEPTH / PIECE + 1u);
const DRAIN_PITCH = DRAINED * SIDE / 4u + 1u;
const DRAIN_CELLS = SUBGROUPS * SIDE * DRAIN_PITCH;
const DRAIN_PIECES = DRAINED * SIDE / PIECE;

#if CELLS_ARE_SCALARS
var<workgroup> operands: array<Element, PIECE * OPERAND_CELLS>;
var<workgroup> sums: array<f32, 4u * DRAIN_CELLS>;

fn put_piece(at: u32, raw: Piece) {
    for (var e = 0u; e < PIECE; e++) { // unroll
        operands[PIECE * at + e] = Element(element_of(raw, e));
    }
}

const UNITS = PIECE;
fn put_sums(at: u32, matrix: Sums) { coopStoreT(matrix, &sums[4u * at], 4u * DRAIN_PITCH); }
fn sums_at(at: u32) -> vec4<f32> { return vec4(sums[4u * at], sums[4u * at + 1u], sums[4u * at + 2u], sums[4u * at + 3u]); }
#else
var<workgroup> operands: array<vec4<Element>, UNITS * OPERAND_CELLS>;
var<workgroup> sums: array<vec4<f32>, DRAIN_CELLS>;

fn put_piece(at: u32, raw: Piece) {
#if IS_HALF
#if IS_WIDE
    let words = vec4(raw[0], raw[1], raw[2], raw[3]);
#else
    let words = (vec4(raw[0], raw[2], raw[4], raw[6]) & vec4(0xffffu)) | (vec4(raw[1], raw[3], raw[5], raw[7]) << vec4(16u));
#endif
    operands[2u * at] = bitcast<vec4<f16>>(words.xy);
    operands[2u * at + 1u] = bitcast<vec4<f16>>(words.zw);
#else
    operands[at] = vec4(element_of(raw, 0u), element_of(raw, 1u), element_of(raw, 2u), element_of(raw, 3u));
#endif
}

const UNITS = PIECE / 4u;
fn put_sums(at: u32, matrix: Sums) { coopStoreT(matrix, &sums[at], DRAIN_PITCH); }
fn sums_at(at: u32) -> vec4<f32> { return sums[at]; }
#endif

// A thread's pieces of a factor in one turn. Each is a step from the one before.
struct Share {
    point: vec2<u32>,
    step: vec2<u32>,
    cell: u32,
    cell_step: u32,
}

fn share_of(factor: Factor, side: u32, thread: u32) -> Share {
    let pieces = select(DEPTH, side, factor.is_turned) / PIECE;
    let point = vec2(thread / pieces, thread % pieces * PIECE);
    let step = vec2(THREADS / pieces, 0u);
    let cell = point.x * (pieces + 1u) + thread % pieces;
    return Share(select(point, point.yx, factor.is_turned), select(step, step.yx, factor.is_turned), cell, step.x * (pieces + 1u));
}

// Wide subgroups may make more threads than there are pieces.
fn has_piece(side: u32, thread: u32) -> bool {
    return THREADS <= side * DEPTH / PIECE || thread < side * DEPTH / PIECE;
}

fn load_lefts(first: u32, d: u32, is_turned: bool) -> array<Left, ROW_BLOCKS> {
    var lefts: array<Left, ROW_BLOCKS>;
    if is_turned {
        const PITCH = TILE_ROWS / PIECE + 1u;
        for (var r = 0u; r < ROW_BLOCKS; r++) { // unroll
            lefts[r] = coopLoad<Left>(&operands[UNITS * (d * SIDE * PITCH + (first + r) * (SIDE / PIECE))], UNITS * PITCH);
        }
    } else {
        const PITCH = DEPTH / PIECE + 1u;
        for (var r = 0u; r < ROW_BLOCKS; r++) { // unroll
            lefts[r] = coopLoadT<Left>(&operands[UNITS * ((first + r) * SIDE * PITCH + d * (SIDE / PIECE))], UNITS * PITCH);
        }
    }
    return lefts;
}

fn load_rights(first: u32, d: u32, is_turned: bool) -> array<Right, COLUMN_BLOCKS> {
    var rights: array<Right, COLUMN_BLOCKS>;
    if is_turned {
        const PITCH = TILE_COLUMNS / PIECE + 1u;
        for (var c = 0u; c < COLUMN_BLOCKS; c++) { // unroll
            rights[c] = coopLoadT<Right>(&operands[UNITS * (LEFT_CELLS + d * SIDE * PITCH + (first + c) * (SIDE / PIECE))], UNITS * PITCH);
        }
    } else {
        const PITCH = DEPTH / PIECE + 1u;
        for (var c = 0u; c < COLUMN_BLOCKS; c++) { // unroll
            rights[c] = coopLoad<Right>(&operands[UNITS * (LEFT_CELLS + (first + c) * SIDE * PITCH + d * (SIDE / PIECE))], UNITS * PITCH);
        }
    }
    return rights;
}

fn accumulate(totals: ptr<function, Totals>, left: Factor, right: Factor, thread: u32, subgroup: u32) {
    let left_share = share_of(left, TILE_ROWS, thread);
    let right_share = share_of(right, TILE_COLUMNS, thread);
    let turns = (left.sizes.y + DEPTH - 1u) / DEPTH;
    for (var turn = 0u; ; turn++) {
        var left_raw = array<Piece, LEFT_FETCHES>();
        var right_raw = array<Piece, RIGHT_FETCHES>();
        for (var i = 0u; i < LEFT_FETCHES; i++) { // unroll
            left_raw[i] = left_piece(left, left_share.point + i * left_share.step + vec2(0u, turn * DEPTH));
        }
        for (var i = 0u; i < RIGHT_FETCHES; i++) { // unroll
            right_raw[i] = right_piece(right, right_share.point + i * right_share.step + vec2(0u, turn * DEPTH));
        }
        if turn > 0u && subgroup < SUBGROUPS {
            for (var d = 0u; d < DEPTH_BLOCKS; d++) { // unroll
                let lefts = load_lefts(subgroup / COLUMN_GROUPS * ROW_BLOCKS, d, left.is_turned);
                let rights = load_rights(subgroup % COLUMN_GROUPS * COLUMN_BLOCKS, d, right.is_turned);
                for (var r = 0u; r < ROW_BLOCKS; r++) { // unroll
                    for (var c = 0u; c < COLUMN_BLOCKS; c++) { // unroll
                        (*totals)[r][c] = coopMultiplyAdd(lefts[r], rights[c], (*totals)[r][c]);
                    }
                }
            }
        }
        if turn == turns {
            break;
        }
        workgroupBarrier();
        if has_piece(TILE_ROWS, thread) {
            for (var i = 0u; i < LEFT_FETCHES; i++) { // unroll
                put_piece(left_share.cell + i * left_share.cell_step, left_raw[i]);
            }
        }
        if has_piece(TILE_COLUMNS, thread) {
            for (var i = 0u; i < RIGHT_FETCHES; i++) { // unroll
                put_piece(LEFT_CELLS + right_share.cell + i * right_share.cell_step, right_raw[i]);
            }
        }
        workgroupBarrier();
    }
}

// The first of the `DRAINED` matrices that each subgroup gives up in a round.
fn drained_block(round: u32) -> vec2<u32> {
    return vec2(round * DRAINED / COLUMN_BLOCKS, round * DRAINED % COLUMN_BLOCKS);
}

fn spot(round: u32, i: u32, thread: u32) -> vec2<u32> {
    let line = (thread + i * THREADS) / DRAIN_PIECES;
    let owner = vec2(line / SIDE / COLUMN_GROUPS, line / SIDE % COLUMN_GROUPS);
    let block = owner * vec2(ROW_BLOCKS, COLUMN_BLOCKS) + drained_block(round);
    let point = SIDE * block + vec2(line % SIDE, thread % DRAIN_PIECES * PIECE);
    return select(vec2(NOWHERE), point, line < SUBGROUPS * SIDE);
}

// A matrix has no element access, so the sums go through workgroup memory.
fn drain(totals: ptr<function, Totals>, round: u32, thread: u32, subgroup: u32) -> array<Results, BATCH> {
    workgroupBarrier();
    for (var nth = 0u; nth < ROUNDS; nth++) { // unroll
        if round == nth && subgroup < SUBGROUPS {
            for (var c = 0u; c < DRAINED; c++) { // unroll
                let matrix = (*totals)[nth * DRAINED / COLUMN_BLOCKS][nth * DRAINED % COLUMN_BLOCKS + c];
                put_sums(subgroup * SIDE * DRAIN_PITCH + c * (SIDE / 4u), matrix);
            }
        }
    }
    workgroupBarrier();
    var results = array<Results, BATCH>();
    for (var i = 0u; i < BATCH; i++) { // unroll
        let line = min((thread + i * THREADS) / DRAIN_PIECES, SUBGROUPS * SIDE - 1u);
        let at = line * DRAIN_PITCH + thread % DRAIN_PIECES * (PIECE / 4u);
        let quads = array(sums_at(at), sums_at(at + PIECE / 4u - 1u));
        for (var e = 0u; e < PIECE; e++) { // unroll
            results[i][e] = quads[e / 4u][e % 4u];
        }
    }
    return results;
}
