// Attention for a few rows, where reading the keys and values is all the cost.
//
// They go from storage straight to registers. A team takes `TEAM_KEYS` keys of each tile, with
// the features spread over its members, and runs a softmax of its own for all the rows. The
// teams' results are joined at the end.

const SLICE_QUADS = TEAM * V_FETCHES * PIECE_QUADS;

// Where shuffles reach a whole team, each member runs the softmax and the mask of just one row in
// four, so a mask takes a quarter of the registers. Component `i` of its vectors is then row
// `i ^ own_row`: its own comes first, and the compiler drops the softmax of the other three.
fn own_row(seat: Seat) -> u32 {
    return select(seat.member % 4u, 0u, TEAM_USES_STAGE);
}

fn offer_dots(seat: Seat, slot: u32, dots: vec4<f32>) -> vec4<f32> {
#if TEAM_USES_STAGE
    return offer(SUM, seat, slot, dots);
#else
    var sum = (dots.x + subgroupShuffleXor(dots.y, 1u))
        + (subgroupShuffleXor(dots.z, 2u) + subgroupShuffleXor(dots.w, 3u));
    for (var bit = 0u; bit < SHUFFLES; bit++) { // unroll
        if bit >= 2u {
            sum += subgroupShuffleXor(sum, 1u << bit);
        }
    }
    return vec4(sum);
#endif
}

// Each row's value, from the member that owns the row.
fn from_owners(own: vec4<f32>) -> vec4<f32> {
#if TEAM_USES_STAGE
    return own;
#else
    return vec4(own.x, subgroupShuffleXor(own.x, 1u), subgroupShuffleXor(own.x, 2u), subgroupShuffleXor(own.x, 3u));
#endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, invocation: Invocation) {
    let item = item_at(group.x);
    let seat = seat_of(invocation);
    let k_start = k_origin(item);
    let v_start = v_origin(item);
    let order = vec4(0u, 1u, 2u, 3u) ^ vec4(own_row(seat));

    // Each matrix is four rows by four features.
    var queries: array<array<mat4x4<f32>, K_FETCHES * PIECE_QUADS>, ROW_QUADS>;
    var sums: array<array<mat4x4<f32>, V_FETCHES * PIECE_QUADS>, ROW_QUADS>;
    var tops: array<vec4<f32>, ROW_QUADS>;
    var totals: array<vec4<f32>, ROW_QUADS>;
    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
        tops[r] = vec4(LOWEST);
        for (var p = 0u; p < K_FETCHES; p++) { // unroll
            var pieces: array<vec4<u32>, 4>;
            for (var i = 0u; i < 4; i++) { // unroll
                let row = q_address(q_origin(item), held_at(item, 4u * r + order[i]));
                pieces[i] = q_piece(row, seat.member + p * TEAM);
            }
            for (var h = 0u; h < PIECE_QUADS; h++) { // unroll
                queries[r][p * PIECE_QUADS + h] = transpose(mat4x4(
                    q_quad(pieces[0], h), q_quad(pieces[1], h), q_quad(pieces[2], h), q_quad(pieces[3], h),
                ));
            }
        }
    }

    for (var tile = first_tile(item); tile.end != 0u; tile = next_tile(item, tile)) {
        // All loads first, so that they are in flight together.
        var k_pieces: array<array<vec4<u32>, K_FETCHES>, TEAM_KEYS>;
        var v_pieces: array<array<vec4<u32>, V_FETCHES>, TEAM_KEYS>;
#if IS_QUANTISED
        var scales: array<vec2<f32>, TEAM_KEYS>;
#endif
        for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
            let key = streamed_at(tile, seat.team + n * TEAMS);
#if IS_QUANTISED
            scales[n] = scales_of(item, key);
#endif
            for (var p = 0u; p < K_FETCHES; p++) { // unroll
                k_pieces[n][p] = k_piece(k_address(k_start, key), seat.member + p * TEAM);
            }
            for (var p = 0u; p < V_FETCHES; p++) { // unroll
                v_pieces[n][p] = v_piece(v_address(v_start, key), seat.member + p * TEAM);
            }
        }

        // Scores.
        var scores: array<array<vec4<f32>, TEAM_KEYS>, ROW_QUADS>;
        team_barrier();
        for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
            for (var r = 0u; r < ROW_QUADS; r++) { // unroll
                var dots = vec4(0.0);
                for (var j = 0u; j < K_FETCHES * PIECE_QUADS; j++) { // unroll
                    let key = k_quad(k_pieces[n][j / PIECE_QUADS], j % PIECE_QUADS);
                    for (var f = 0u; f < 4; f++) { // unroll
                        dots = fma(queries[r][j][f], vec4(key[f]), dots);
                    }
                }
                scores[r][n] = offer_dots(seat, r * TEAM_KEYS + n, dots);
            }
        }
        team_barrier();

        for (var r = 0u; r < ROW_QUADS; r++) { // unroll
            // Softmax.
            for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
                scores[r][n] = collect(SUM, seat, r * TEAM_KEYS + n, scores[r][n]);
#if IS_QUANTISED
                scores[r][n] *= scales[n].x;
#endif
            }
            if needs_adjusting(item, tile) {
                let rows = four_rows(item, 4u * r + order);
                for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
                    scores[r][n] = adjust(item, tile, rows, vec4(seat.team + n * TEAMS), scores[r][n]);
                }
            }
            var top = tops[r];
            for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
                top = max(top, scores[r][n]);
            }
            let shrink = weigh(tops[r], top);
            tops[r] = top;
            totals[r] *= shrink;
#if HAS_DROPOUT
            let rows = four_rows(item, 4u * r + order);
#endif
            for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
                scores[r][n] = weigh(scores[r][n], top);
                totals[r] += scores[r][n];
#if HAS_DROPOUT
                scores[r][n] *= survivors(item, tile, rows, vec4(seat.team + n * TEAMS));
#endif
#if IS_QUANTISED
                scores[r][n] *= scales[n].y;
#endif
                scores[r][n] = from_owners(scores[r][n]);
            }

            // Weighted values.
            let shrinks = from_owners(shrink);
            for (var j = 0u; j < V_FETCHES * PIECE_QUADS; j++) { // unroll
                for (var f = 0u; f < 4; f++) { // unroll
                    sums[r][j][f] *= shrinks;
                }
                for (var n = 0u; n < TEAM_KEYS; n++) { // unroll
                    let value = v_quad(v_pieces[n][j / PIECE_QUADS], j % PIECE_QUADS);
                    for (var f = 0u; f < 4; f++) { // unroll
                        sums[r][j][f] = fma(scores[r][n], vec4(value[f]), sums[r][j][f]);
                    }
                }
            }
        }
    }

    // Join the teams, a row at a time.
    for (var r = 0u; r < ROW_QUADS; r++) { // unroll
        let team_tops = from_owners(tops[r]);
        let team_totals = from_owners(totals[r]);
        workgroupBarrier();
        if seat.member == 0u {
            stage[seat.team] = team_tops;
            stage[TEAMS + seat.team] = team_totals;
        }
        workgroupBarrier();
        var top = vec4(LOWEST);
        var total = vec4(0.0);
        for (var team = 0u; team < TEAMS; team++) {
            top = max(top, stage[team]);
        }
        for (var team = 0u; team < TEAMS; team++) {
            total += stage[TEAMS + team] * weigh(stage[team], top);
        }
        let share = weigh(stage[seat.team], top);

        for (var row = 4u * r; row < min(4u * r + 4u, item.held); row++) {
            let i = row % 4u;
            let place = i ^ own_row(seat);
            workgroupBarrier();
            for (var j = 0u; j < V_FETCHES * PIECE_QUADS; j++) { // unroll
                let quad = (seat.member + j / PIECE_QUADS * TEAM) * PIECE_QUADS + j % PIECE_QUADS;
                let rows = sums[r][j];
                stage[seat.team * SLICE_QUADS + quad] =
                    vec4(rows[0][place], rows[1][place], rows[2][place], rows[3][place]) * share[i];
            }
            workgroupBarrier();
            let ending = end_row(item, row, top[i], total[i], seat.thread == 0u);
            for (var quad = seat.thread; quad < SLICE_QUADS; quad += THREADS) {
                var sum = vec4(0.0);
                for (var team = 0u; team < TEAMS; team++) {
                    sum += stage[team * SLICE_QUADS + quad];
                }
                write_quad(item, ending, quad, sum);
            }
        }
    }
}
