// Attention as two register-tiled products.
//
// A team owns `4 * ROW_QUADS` rows. Each member holds their scores for `MEMBER_KEYS` keys, and
// their outputs for `MEMBER_QUADS` quads of features. Operands pass through `stage` in chunks, so
// the memory needed does not grow with the head size, and each chunk is fetched into registers
// while the one before is multiplied.

// First product: `CHUNK_QUADS` quads of features, each with all rows and then all keys.
const FEATURE_STRIDE = ROWS + KEYS + 2u;
// Second product: `CHUNK_KEYS` keys' values, and then their weights.
const CHUNK_KEYS = TEAM * CHUNK_COLUMNS;
const SLICE_QUADS = TEAM * MEMBER_QUADS;
const WEIGHTS = CHUNK_KEYS * SLICE_QUADS;
const WEIGHT_STRIDE = ROWS / 4u + 2u;

// The rows or keys whose chunk the workgroup fetches at once.
const FETCH_STEP = THREADS / CHUNK_QUADS;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, invocation: Invocation) {
    let item = item_at(group.x);
    let seat = seat_of(invocation);
    let first_quad = group.y * SLICE_QUADS;
    let k_start = first_key_address(call.k, item);
    let v_start = first_key_address(call.v, item);
    let fetch_row = seat.thread / CHUNK_QUADS;
    let fetch_quad = seat.thread % CHUNK_QUADS;
    let chunks = (call.head_size + 4u * CHUNK_QUADS - 1u) / (4u * CHUNK_QUADS);

    var q_rows: array<u32, Q_FETCHES>;
    for (var i = 0u; i < Q_FETCHES; i++) { // unroll
        q_rows[i] = row_address(call.q, item, fetch_row + i * FETCH_STEP);
    }
    var tops: array<vec4<f32>, ROW_QUADS>;
    var totals: array<vec4<f32>, ROW_QUADS>;
    var sums: array<array<vec4<f32>, MEMBER_QUADS>, 4u * ROW_QUADS>;
    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
        tops[r] = vec4(LOWEST);
    }

    for (var tile = first_tile(item, KEYS); tile.end != 0u; tile = next_tile(item, tile, KEYS)) {
        // Scores. Turn `chunk` multiplies the chunk before, so the first only fetches.
        // Chromium on SwiftShader zeroes an array with no initialiser only once, even in a loop.
        var scores = array<array<vec4<f32>, MEMBER_KEYS>, ROW_QUADS>();
        for (var chunk = 0u; chunk <= chunks; chunk++) {
            var q_pieces: array<vec4<u32>, Q_FETCHES>;
            var k_pieces: array<vec4<u32>, K_FETCHES>;
            let piece = min(chunk, chunks - 1u) * CHUNK_QUADS + fetch_quad;
            for (var i = 0u; i < Q_FETCHES; i++) { // unroll
                q_pieces[i] = q_piece(q_rows[i], piece, call.head_size);
            }
            for (var i = 0u; i < K_FETCHES; i++) { // unroll
                let key = key_in(tile, fetch_row + i * FETCH_STEP);
                k_pieces[i] = k_piece(k_start + key * call.k.strides.z, piece, call.head_size);
            }
            if chunk > 0u {
                for (var quad = 0u; quad < CHUNK_QUADS; quad++) {
                    let rows = quad * FEATURE_STRIDE + seat.team;
                    var queries: array<mat4x4<f32>, ROW_QUADS>;
                    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
                        let at = rows + 4u * r * TEAMS;
                        queries[r] = transpose(mat4x4(
                            stage[at], stage[at + TEAMS], stage[at + 2u * TEAMS], stage[at + 3u * TEAMS],
                        ));
                    }
                    for (var n = 0u; n < MEMBER_KEYS; n++) { // unroll
                        let key = stage[quad * FEATURE_STRIDE + ROWS + seat.member + n * TEAM];
                        for (var f = 0u; f < 4; f++) { // unroll
                            for (var r = 0u; r < ROW_QUADS; r++) { // unroll
                                scores[r][n] = fma(queries[r][f], vec4(key[f]), scores[r][n]);
                            }
                        }
                    }
                }
            }
            if chunk == chunks {
                break;
            }
            workgroupBarrier();
            let cell = fetch_quad * FEATURE_STRIDE + fetch_row;
            for (var i = 0u; i < Q_FETCHES; i++) { // unroll
                if ROWS % FETCH_STEP == 0u || fetch_row + i * FETCH_STEP < ROWS {
                    stage[cell + i * FETCH_STEP] = widen(q_pieces[i], 0u);
                }
            }
            for (var i = 0u; i < K_FETCHES; i++) { // unroll
                stage[cell + ROWS + i * FETCH_STEP] = widen(k_pieces[i], 0u);
            }
            workgroupBarrier();
        }

        // Softmax. Each member keeps its own share of a row's sum.
        if needs_adjusting(item, tile) {
            for (var r = 0u; r < ROW_QUADS; r++) { // unroll
                let rows = four_rows(item, seat.team + 4u * r * TEAMS, TEAMS);
                for (var n = 0u; n < MEMBER_KEYS; n++) { // unroll
                    scores[r][n] = adjust(item, tile, rows, vec4(seat.member + n * TEAM), scores[r][n]);
                }
            }
        }
        var peaks = tops;
        team_barrier();
        for (var r = 0u; r < ROW_QUADS; r++) { // unroll
            for (var n = 0u; n < MEMBER_KEYS; n++) { // unroll
                peaks[r] = max(peaks[r], scores[r][n]);
            }
            peaks[r] = offer(MAXIMUM, seat, r, peaks[r]);
        }
        team_barrier();
        for (var r = 0u; r < ROW_QUADS; r++) { // unroll
            let top = collect(MAXIMUM, seat, r, peaks[r]);
            let shrink = weigh(tops[r], top);
            tops[r] = top;
            totals[r] *= shrink;
            for (var n = 0u; n < MEMBER_KEYS; n++) { // unroll
                scores[r][n] = weigh(scores[r][n], top);
                totals[r] += scores[r][n];
            }
            for (var i = 0u; i < 4; i++) { // unroll
                for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
                    sums[4u * r + i][j] *= shrink[i];
                }
            }
        }

        // Weighted values, in the same rhythm.
        let key_chunks = (tile.end - tile.start + CHUNK_KEYS - 1u) / CHUNK_KEYS;
        for (var chunk = 0u; chunk <= key_chunks; chunk++) {
            var v_pieces: array<vec4<u32>, V_FETCHES>;
            for (var i = 0u; i < V_FETCHES; i++) { // unroll
                let cell = seat.thread + i * THREADS;
                let row = v_start + key_in(tile, chunk * CHUNK_KEYS + cell / SLICE_QUADS) * call.v.strides.z;
                v_pieces[i] = v_piece(row, first_quad + cell % SLICE_QUADS, call.value_size);
            }
            if chunk > 0u {
                for (var key = 0u; key < CHUNK_KEYS; key++) {
                    var values: array<vec4<f32>, MEMBER_QUADS>;
                    for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
                        values[j] = stage[key * SLICE_QUADS + seat.member + j * TEAM];
                    }
                    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
                        let weights = stage[WEIGHTS + key * WEIGHT_STRIDE + seat.team + r * TEAMS];
                        for (var i = 0u; i < 4; i++) { // unroll
                            for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
                                sums[4u * r + i][j] = fma(vec4(weights[i]), values[j], sums[4u * r + i][j]);
                            }
                        }
                    }
                }
            }
            if chunk == key_chunks {
                break;
            }
            workgroupBarrier();
            for (var i = 0u; i < V_FETCHES; i++) { // unroll
                stage[seat.thread + i * THREADS] = widen(v_pieces[i], 0u);
            }
            // A test for each column, since registers cannot be indexed.
            for (var n = 0u; n < MEMBER_KEYS; n++) { // unroll
                if n / CHUNK_COLUMNS == chunk {
                    let key = n % CHUNK_COLUMNS * TEAM + seat.member;
                    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
                        stage[WEIGHTS + key * WEIGHT_STRIDE + seat.team + r * TEAMS] = scores[r][n];
                    }
                }
            }
            workgroupBarrier();
        }
    }

    team_barrier();
    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
        totals[r] = offer(SUM, seat, r, totals[r]);
    }
    team_barrier();
    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
        totals[r] = collect(SUM, seat, r, totals[r]);
    }
    // A real loop, so that the long code for ending a row exists once.
    for (var row = 0u; row < 4u * ROW_QUADS; row++) {
        var top = 0.0;
        var total = 0.0;
        var quads: array<vec4<f32>, MEMBER_QUADS>;
        for (var i = 0u; i < 4 * ROW_QUADS; i++) { // unroll
            if i == row {
                top = tops[i / 4u][i % 4u];
                total = totals[i / 4u][i % 4u];
                quads = sums[i];
            }
        }
        let ending = end_row(item, seat.team + row * TEAMS, top, total, first_quad + seat.member == 0u);
        for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
            write_quad(item, ending, first_quad + seat.member + j * TEAM, quads[j]);
        }
    }
}
