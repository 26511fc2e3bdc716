// Attention on cooperative matrices of `SIDE` by `SIDE` elements.
//
// A matrix has no element access, so scores go to workgroup memory and weights come back from it.
// That frees each phase to share out the work in its own way. In the products, subgroups form a
// grid: each has `ROW_BLOCKS` blocks of rows, and one of `COLUMN_GROUPS` shares of the keys and of
// the output's features. In the softmax, `ROW_LANES` threads take a row.

#if SIDE_IS_16
alias Left = coop_mat16x16<Element, A>;
alias Right = coop_mat16x16<Element, B>;
alias Sums = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<Element, A>;
alias Right = coop_mat8x8<Element, B>;
alias Sums = coop_mat8x8<f32, C>;
#endif

// Places in workgroup memory count quads. Two spare ones a row keep the banks apart.
const SIDE_QUADS = SIDE / 4u;
const K_STRIDE = HEAD_BLOCKS * SIDE_QUADS + 2u;
const V_STRIDE = CHUNKS * KEYS / 4u + 2u;
const TILE_STRIDE = KEYS / 4u + 2u;
const VALUES = KEYS * K_STRIDE;
const WEIGHTS = VALUES + KEYS * V_STRIDE;
// A spare quad of `tile_cells`, which holds the last step at which some row's maximum moved.
const MOVED = KEYS / 4u;

#if CELLS_ARE_SCALARS
const CELLS = 4u;
var<workgroup> operand_cells: array<Element, 4u * (WEIGHTS + ROWS * TILE_STRIDE)>;
var<workgroup> tile_cells: array<f32, 4u * ROWS * TILE_STRIDE>;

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
var<workgroup> operand_cells: array<vec4<Element>, WEIGHTS + ROWS * TILE_STRIDE>;
var<workgroup> tile_cells: array<vec4<f32>, ROWS * TILE_STRIDE>;

fn put_operand(at: u32, quad: vec4<Element>) { operand_cells[at] = quad; }
fn put_tile(at: u32, quad: vec4<f32>) { tile_cells[at] = quad; }
fn tile_quad(at: u32) -> vec4<f32> { return tile_cells[at]; }
#endif

fn put_piece(at: u32, piece: vec4<u32>) {
    for (var h = 0u; h < PIECE_QUADS; h++) { // unroll
#if COPIES_F16
        put_operand(at + h, bitcast<vec4<f16>>(select(piece.xy, piece.zw, h == 1u)));
#else
        put_operand(at + h, vec4<Element>(widen(piece, h)));
#endif
    }
}

// A thread's `i`-th piece of a tile with `pieces` in a row, as its row and its place there.
fn share_of(thread: u32, i: u32, pieces: u32) -> vec2<u32> {
    if THREADS % pieces == 0u {
        return vec2(thread / pieces + i * (THREADS / pieces), thread % pieces);
    }
    return vec2((thread + i * THREADS) / pieces, (thread + i * THREADS) % pieces);
}

const K_PIECES = HEAD_BLOCKS * SIDE / PIECE;
const V_PIECES = CHUNKS * KEYS / PIECE;
alias KeyPieces = array<vec4<u32>, K_FETCHES>;
alias ValuePieces = array<vec4<u32>, V_FETCHES>;

fn fetch_keys(pieces: ptr<function, KeyPieces>, start: u32, tile: Tile, thread: u32) {
    if tile.end != 0u {
        for (var i = 0u; i < K_FETCHES; i++) { // unroll
            let share = share_of(thread, i, K_PIECES);
            (*pieces)[i] = k_piece(start + key_in(tile, share.x) * call.k.strides.z, share.y, call.head_size);
        }
    }
}

fn fetch_values(pieces: ptr<function, ValuePieces>, start: u32, tile: Tile, thread: u32, slice: u32) {
    if tile.end != 0u {
        for (var i = 0u; i < V_FETCHES; i++) { // unroll
            let share = share_of(thread, i, V_PIECES);
            let row = start + key_in(tile, share.x) * call.v.strides.z;
            (*pieces)[i] = v_piece(row, slice * V_PIECES + share.y, call.value_size);
        }
    }
}

fn put_keys(pieces: KeyPieces, thread: u32) {
    for (var i = 0u; i < K_FETCHES; i++) { // unroll
        let share = share_of(thread, i, K_PIECES);
        if (i + 1u) * THREADS <= KEYS * K_PIECES || share.x < KEYS {
            put_piece(share.x * K_STRIDE + share.y * PIECE_QUADS, pieces[i]);
        }
    }
}

fn put_values(pieces: ValuePieces, thread: u32) {
    for (var i = 0u; i < V_FETCHES; i++) { // unroll
        let share = share_of(thread, i, V_PIECES);
        if (i + 1u) * THREADS <= KEYS * V_PIECES || share.x < KEYS {
            put_piece(VALUES + share.x * V_STRIDE + share.y * PIECE_QUADS, pieces[i]);
        }
    }
}

fn load_left(at: u32) -> Left {
    return coopLoadT<Left>(&operand_cells[CELLS * (WEIGHTS + at)], CELLS * TILE_STRIDE);
}

fn block_at(row: u32, column: u32) -> u32 {
    return row * SIDE * TILE_STRIDE + column * SIDE_QUADS;
}

alias Queries = array<array<Left, HEAD_BLOCKS>, ROW_BLOCKS>;
alias Outputs = array<array<Sums, CHUNKS * KEY_BLOCKS>, ROW_BLOCKS>;

fn store_scores(queries: ptr<function, Queries>, own_blocks: u32, first_block: u32) {
    for (var n = 0u; n < KEY_BLOCKS; n++) { // unroll
        var dots: array<Sums, ROW_BLOCKS>;
        for (var d = 0u; d < HEAD_BLOCKS; d++) { // unroll
            let at = (first_block + n) * SIDE * K_STRIDE + d * SIDE_QUADS;
            let keys = coopLoad<Right>(&operand_cells[CELLS * at], CELLS * K_STRIDE);
            for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
                dots[m] = coopMultiplyAdd((*queries)[m][d], keys, dots[m]);
            }
        }
        for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
            coopStoreT(dots[m], &tile_cells[CELLS * (own_blocks + block_at(m, n))], CELLS * TILE_STRIDE);
        }
    }
}

fn add_values(sums: ptr<function, Outputs>, own_rows: u32, first_block: u32) {
    for (var n = 0u; n < COLUMN_GROUPS * KEY_BLOCKS; n++) { // unroll
        var weights: array<Left, ROW_BLOCKS>;
        for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
            weights[m] = load_left(own_rows + block_at(m, n));
        }
        for (var j = 0u; j < CHUNKS * KEY_BLOCKS; j++) { // unroll
            let quad = j / KEY_BLOCKS * (KEYS / 4u) + (first_block + j % KEY_BLOCKS) * SIDE_QUADS;
            let at = VALUES + n * SIDE * V_STRIDE + quad;
            let values = coopLoadT<Right>(&operand_cells[CELLS * at], CELLS * V_STRIDE);
            for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
                (*sums)[m][j] = coopMultiplyAdd(weights[m], values, (*sums)[m][j]);
            }
        }
    }
}

// Rescaling the output takes it through workgroup memory, so a row keeps its old maximum until a
// weight would pass 2 to this power.
const HEADROOM = 8.0;
const PASS_ROWS = THREADS / ROW_LANES;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let item = item_at(group.x);
    let thread = subgroup * width + lane;
    // A driver that picks a narrower width makes spare subgroups, which sit out the products.
    let multiplies = WIDTH_IS_FIXED || subgroup < ROW_GROUPS * COLUMN_GROUPS;
    let first_block = subgroup % COLUMN_GROUPS * KEY_BLOCKS;
    let own_rows = block_at(subgroup / COLUMN_GROUPS * ROW_BLOCKS, 0u);
    let own_blocks = own_rows + first_block * SIDE_QUADS;
    let own_quads = thread / ROW_LANES * TILE_STRIDE + thread % ROW_LANES;
    let k_start = first_key_address(call.k, item);
    let v_start = first_key_address(call.v, item);

    var tile = first_tile(item, KEYS);
    var next = next_tile(item, tile, KEYS);
    var k_pieces: KeyPieces;
    var v_pieces: ValuePieces;
    fetch_keys(&k_pieces, k_start, tile, thread);

    // Queries become matrices by way of the weights' place, a tile's width at a time.
    var queries: Queries;
    for (var d = 0u; d < HEAD_BLOCKS; d++) { // unroll
        if d * SIDE % KEYS == 0u {
            workgroupBarrier();
            let pieces = min(KEYS, (HEAD_BLOCKS - d) * SIDE) / PIECE;
            for (var i = thread; i < ROWS * pieces; i += THREADS) {
                let row = row_address(call.q, item, i / pieces);
                let piece = q_piece(row, d * SIDE / PIECE + i % pieces, call.head_size);
                put_piece(WEIGHTS + i / pieces * TILE_STRIDE + i % pieces * PIECE_QUADS, piece);
            }
            workgroupBarrier();
        }
        if multiplies {
            for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
                queries[m][d] = load_left(own_rows + block_at(m, d % (KEYS / SIDE)));
            }
        }
    }

    var sums: Outputs;
    var rows: array<Row, PASSES>;
    var tops: array<f32, PASSES>;
    var totals: array<f32, PASSES>;
    for (var p = 0u; p < PASSES; p++) { // unroll
        rows[p] = row_of(item, thread / ROW_LANES + p * PASS_ROWS);
        tops[p] = LOWEST;
    }
    if thread == 0u {
        put_tile(MOVED, vec4(-1.0));
    }
    put_keys(k_pieces, thread);
    fetch_keys(&k_pieces, k_start, next, thread);
    workgroupBarrier();

    // The weighted values lag a step behind the scores, so both halves of a step have a product to
    // overlap with their other work. The first step adds zeros, and the last sees no key.
    var weights: array<array<vec4<Element>, LANE_QUADS>, PASSES>;
    for (var step = 0.0; ; step += 1.0) {
        for (var p = 0u; p < PASSES; p++) { // unroll
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                put_operand(WEIGHTS + own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES, weights[p][j]);
            }
        }
        put_values(v_pieces, thread);
        fetch_values(&v_pieces, v_start, tile, thread, group.y);
        if multiplies { store_scores(&queries, own_blocks, first_block); }
        workgroupBarrier();

        let after_next = next_tile(item, next, KEYS);
        put_keys(k_pieces, thread);
        fetch_keys(&k_pieces, k_start, after_next, thread);

        // Softmax. Each thread keeps its own share of a row's sum.
        var scores: array<array<vec4<f32>, LANE_QUADS>, PASSES>;
        for (var p = 0u; p < PASSES; p++) { // unroll
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                scores[p][j] = tile_quad(own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES);
            }
        }
        if needs_adjusting(item, tile) {
            for (var p = 0u; p < PASSES; p++) { // unroll
                let same_row = array(rows[p], rows[p], rows[p], rows[p]);
                for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                    let keys = 4u * (thread % ROW_LANES + j * ROW_LANES) + vec4(0u, 1u, 2u, 3u);
                    scores[p][j] = adjust(item, tile, same_row, keys, scores[p][j]);
                }
            }
        }
        if multiplies { add_values(&sums, own_rows, first_block); }
        var shrinks: array<f32, PASSES>;
        var has_moved = false;
        for (var p = 0u; p < PASSES; p++) { // unroll
            var peaks = scores[p][0];
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                peaks = max(peaks, scores[p][j]);
            }
            var peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
            for (var bit = 0u; bit < SHUFFLES; bit++) { // unroll
                peak = max(peak, subgroupShuffleXor(peak, 1u << bit));
            }
            let moves = (peak - tops[p]) * (call.unit * LOG2_E) > HEADROOM;
            has_moved |= moves & (magnitude(totals[p]) != 0u);
            shrinks[p] = select(1.0, weigh(vec4(tops[p]), vec4(peak)).x, moves);
            tops[p] = select(tops[p], peak, moves);
            var total = vec4(0.0);
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                let quad = weigh(scores[p][j], vec4(tops[p]));
                total = select(total + quad, quad, j == 0u);
                weights[p][j] = vec4<Element>(quad);
            }
            totals[p] = totals[p] * shrinks[p] + ((total.x + total.y) + (total.z + total.w));
        }
        if has_moved {
            put_tile(MOVED, vec4(step));
        }
        workgroupBarrier();
        if tile.end == 0u {
            break;
        }

        // Rescale, a tile's width at a time.
        if tile_quad(MOVED).x == step {
            for (var c = 0u; c < CHUNKS; c++) { // unroll
                if multiplies {
                    for (var i = 0u; i < ROW_BLOCKS * KEY_BLOCKS; i++) { // unroll
                        let at = own_blocks + block_at(i / KEY_BLOCKS, i % KEY_BLOCKS);
                        coopStoreT(sums[i / KEY_BLOCKS][c * KEY_BLOCKS + i % KEY_BLOCKS], &tile_cells[CELLS * at], CELLS * TILE_STRIDE);
                    }
                }
                workgroupBarrier();
                for (var p = 0u; p < PASSES; p++) { // unroll
                    for (var j = 0u; j < LANE_QUADS; j++) {
                        let at = own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES;
                        put_tile(at, tile_quad(at) * shrinks[p]);
                    }
                }
                workgroupBarrier();
                if multiplies {
                    for (var i = 0u; i < ROW_BLOCKS * KEY_BLOCKS; i++) { // unroll
                        let at = own_blocks + block_at(i / KEY_BLOCKS, i % KEY_BLOCKS);
                        sums[i / KEY_BLOCKS][c * KEY_BLOCKS + i % KEY_BLOCKS] = coopLoadT<Sums>(&tile_cells[CELLS * at], CELLS * TILE_STRIDE);
                    }
                }
                workgroupBarrier();
            }
        }
        tile = next;
        next = after_next;
    }

    var endings: array<Ending, PASSES>;
    for (var p = 0u; p < PASSES; p++) { // unroll
        for (var bit = 0u; bit < SHUFFLES; bit++) { // unroll
            totals[p] += subgroupShuffleXor(totals[p], 1u << bit);
        }
        let leads = group.y == 0u && thread % ROW_LANES == 0u;
        endings[p] = end_row(item, thread / ROW_LANES + p * PASS_ROWS, tops[p], totals[p], leads);
    }
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        workgroupBarrier();
        // A test for each chunk, since registers cannot be indexed.
        for (var c = 0u; c < CHUNKS; c++) { // unroll
            if multiplies && c == chunk {
                for (var i = 0u; i < ROW_BLOCKS * KEY_BLOCKS; i++) { // unroll
                    let at = own_blocks + block_at(i / KEY_BLOCKS, i % KEY_BLOCKS);
                    coopStoreT(sums[i / KEY_BLOCKS][c * KEY_BLOCKS + i % KEY_BLOCKS], &tile_cells[CELLS * at], CELLS * TILE_STRIDE);
                }
            }
        }
        workgroupBarrier();
        for (var p = 0u; p < PASSES; p++) { // unroll
            for (var j = 0u; j < LANE_QUADS; j++) {
                let quad = (group.y * CHUNKS + chunk) * (KEYS / 4u) + thread % ROW_LANES + j * ROW_LANES;
                write_quad(item, endings[p], quad, tile_quad(own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES));
            }
        }
    }
}
