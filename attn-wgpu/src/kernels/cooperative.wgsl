// Attention on cooperative matrices, which holds rows and streams keys.
//
// A matrix has no element access, so scores go to workgroup memory and weights come back from it.
// That frees each phase to share out the work in its own way. In the products, subgroups form a
// grid: each has `ROW_BLOCKS` blocks of rows, and one of `COLUMN_GROUPS` shares of the keys and of
// the output's features. In the softmax, `ROW_LANES` threads take a row.

const ROWS = HELD;
const KEYS = STREAMED;
const TILE_STRIDE = KEYS / 4u + 2u;
const TILE_QUADS = ROWS * TILE_STRIDE;
const VALUES = KEYS * FIRST_STRIDE;
const WEIGHTS = VALUES + KEYS * SECOND_STRIDE;
const OPERAND_QUADS = WEIGHTS + TILE_QUADS;
// A spare quad of `tile_cells`, which holds the last step at which some row's sums must shrink.
const MOVED = KEYS / 4u;

#if IS_QUANTISED
// The matrices hold codes, which are exact in f16, so the scales go on the scores and the weights.
var<workgroup> tile_scales: array<vec2<f32>, KEYS>;

fn fetch_scales(item: Item, tile: Tile, thread: u32) -> vec2<f32> {
    if tile.end != 0u && thread < KEYS {
        return scales_of(item, streamed_at(tile, thread));
    }
    return vec2(0.0);
}
#endif

alias Queries = array<array<Left, FIRST_BLOCKS>, ROW_BLOCKS>;
alias Outputs = array<array<Sums, CHUNKS * KEY_BLOCKS>, ROW_BLOCKS>;

fn store_scores(queries: ptr<function, Queries>, own_blocks: u32, first_block: u32) {
    for (var n = 0u; n < KEY_BLOCKS; n++) { // unroll
        var dots: array<Sums, ROW_BLOCKS>;
        for (var d = 0u; d < FIRST_BLOCKS; d++) { // unroll
            let at = (first_block + n) * SIDE * FIRST_STRIDE + d * SIDE_QUADS;
            let keys = coopLoad<Right>(&operand_cells[CELLS * at], CELLS * FIRST_STRIDE);
            for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
                dots[m] = coopMultiplyAdd((*queries)[m][d], keys, dots[m]);
            }
        }
        for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
            store_sums(own_blocks + block_at(m, n), dots[m]);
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
            let at = VALUES + n * SIDE * SECOND_STRIDE + quad;
            let values = coopLoadT<Right>(&operand_cells[CELLS * at], CELLS * SECOND_STRIDE);
            for (var m = 0u; m < ROW_BLOCKS; m++) { // unroll
                (*sums)[m][j] = coopMultiplyAdd(weights[m], values, (*sums)[m][j]);
            }
        }
    }
}

// Stores a tile's width of the output. A test for each chunk, since registers cannot be indexed.
fn store_chunk(sums: ptr<function, Outputs>, own_blocks: u32, chunk: u32) {
    for (var c = 0u; c < CHUNKS; c++) { // unroll
        if c == chunk {
            for (var i = 0u; i < ROW_BLOCKS * KEY_BLOCKS; i++) { // unroll
                let at = own_blocks + block_at(i / KEY_BLOCKS, i % KEY_BLOCKS);
                store_sums(at, (*sums)[i / KEY_BLOCKS][c * KEY_BLOCKS + i % KEY_BLOCKS]);
            }
        }
    }
}

// The largest value that a row's threads have.
fn row_peak(peaks: vec4<f32>) -> f32 {
    var peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    for (var bit = 0u; bit < SHUFFLES; bit++) { // unroll
        peak = max(peak, subgroupShuffleXor(peak, 1u << bit));
    }
    return peak;
}

// A thread's `j`-th four keys of a tile.
fn keys_of(thread: u32, j: u32) -> vec4<u32> {
    return 4u * (thread % ROW_LANES + j * ROW_LANES) + vec4(0u, 1u, 2u, 3u);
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
    let k_start = k_origin(item);
    let v_start = v_origin(item);

    var tile = first_tile(item);
    var next = next_tile(item, tile);
    var k_pieces: FIRST_Fetched;
    var v_pieces: SECOND_Fetched;
    first_fetch(&k_pieces, k_start, tile, thread, 0u);

    // Queries become matrices by way of the weights' place, a tile's width at a time.
    var queries: Queries;
    for (var d = 0u; d < FIRST_BLOCKS; d++) { // unroll
        if d * SIDE % KEYS == 0u {
            workgroupBarrier();
            let pieces = min(KEYS, (FIRST_BLOCKS - d) * SIDE) / PIECE;
            for (var i = thread; i < ROWS * pieces; i += THREADS) {
                let row = q_address(q_origin(item), held_at(item, i / pieces));
                let piece = q_piece(row, d * SIDE / PIECE + i % pieces);
                q_put(WEIGHTS + i / pieces * TILE_STRIDE + i % pieces * PIECE_QUADS, piece);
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
        rows[p] = row_of(item, held_at(item, thread / ROW_LANES + p * PASS_ROWS));
        tops[p] = LOWEST;
    }
#if IS_QUANTISED
    var scales = fetch_scales(item, tile, thread);
    // Scales have any size, so a row's weights and sums count in a unit that keeps them in f16's range.
    var units: array<f32, PASSES>;
#endif
    if thread == 0u {
        put_tile(MOVED, vec4(-1.0));
    }
    first_put(0u, k_pieces, thread);
    first_fetch(&k_pieces, k_start, next, thread, 0u);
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
        second_put(VALUES, v_pieces, thread);
        second_fetch(&v_pieces, v_start, tile, thread, group.y);
#if IS_QUANTISED
        if thread < KEYS {
            tile_scales[thread] = scales;
        }
        scales = fetch_scales(item, next, thread);
#endif
        if multiplies { store_scores(&queries, own_blocks, first_block); }
        workgroupBarrier();

        let after_next = next_tile(item, next);
        first_put(0u, k_pieces, thread);
        first_fetch(&k_pieces, k_start, after_next, thread, 0u);

        // Softmax. Each thread keeps its own share of a row's sum.
        var scores: array<array<vec4<f32>, LANE_QUADS>, PASSES>;
        for (var p = 0u; p < PASSES; p++) { // unroll
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                scores[p][j] = tile_quad(own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES);
            }
        }
#if IS_QUANTISED
        var value_scales: array<vec4<f32>, LANE_QUADS>;
        for (var j = 0u; j < LANE_QUADS; j++) { // unroll
            let keys = keys_of(thread, j);
            let both = transpose(mat4x2(tile_scales[keys.x], tile_scales[keys.y], tile_scales[keys.z], tile_scales[keys.w]));
            value_scales[j] = both[1];
            for (var p = 0u; p < PASSES; p++) { // unroll
                scores[p][j] *= both[0];
            }
        }
#endif
        if needs_adjusting(item, tile) {
            for (var p = 0u; p < PASSES; p++) { // unroll
                let same_row = array(rows[p], rows[p], rows[p], rows[p]);
                for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                    scores[p][j] = adjust(item, tile, same_row, keys_of(thread, j), scores[p][j]);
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
            let peak = row_peak(peaks);
            let moves = (peak - tops[p]) * (call.unit * LOG2_E) > HEADROOM;
            var must_shrink = moves & (magnitude(totals[p]) != 0u);
            shrinks[p] = select(1.0, weigh(vec4(tops[p]), vec4(peak)).x, moves);
            tops[p] = select(tops[p], peak, moves);
            var total = vec4(0.0);
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                scores[p][j] = weigh(scores[p][j], vec4(tops[p]));
                total = select(total + scores[p][j], scores[p][j], j == 0u);
#if HAS_DROPOUT
                scores[p][j] *= survivors(item, tile, array(rows[p], rows[p], rows[p], rows[p]), keys_of(thread, j));
#endif
            }
            totals[p] = totals[p] * shrinks[p] + ((total.x + total.y) + (total.z + total.w));
#if IS_QUANTISED
            peaks = vec4(0x1p-100f);
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                scores[p][j] *= value_scales[j];
                peaks = max(peaks, abs(scores[p][j]));
            }
            let largest = row_peak(peaks);
            let old_unit = units[p] * shrinks[p];
            let outgrows = largest > old_unit * exp2(HEADROOM);
            must_shrink = outgrows & (units[p] != 0.0);
            units[p] = select(old_unit, largest, outgrows);
            shrinks[p] = select(1.0, old_unit / largest, outgrows);
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                scores[p][j] *= 1.0 / units[p];
            }
#endif
            has_moved |= must_shrink;
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                weights[p][j] = vec4<Element>(scores[p][j]);
            }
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
                if multiplies { store_chunk(&sums, own_blocks, c); }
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
        if multiplies { store_chunk(&sums, own_blocks, chunk); }
        workgroupBarrier();
        for (var p = 0u; p < PASSES; p++) { // unroll
            for (var j = 0u; j < LANE_QUADS; j++) {
                let quad = (group.y * CHUNKS + chunk) * (KEYS / 4u) + thread % ROW_LANES + j * ROW_LANES;
                var values = tile_quad(own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES);
#if IS_QUANTISED
                values *= units[p];
#endif
                write_quad(item, endings[p], quad, values);
            }
        }
    }
}
