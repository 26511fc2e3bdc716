// Attention for a few rows, where reading the keys and values is all the cost.
//
// They go from storage straight to registers. A team takes `TEAM_KEYS` keys of each tile, with
// the features spread over its members, and runs a softmax of its own for all the rows. The
// teams' results are joined at the end.

const SLICE_QUADS = TEAM * V_FETCHES * PIECE_QUADS;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, invocation: Invocation) {
    let item = item_at(group.x);
    let seat = seat_of(invocation);
    let k_start = k_origin(item);
    let v_start = v_origin(item);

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
                let row = q_address(q_origin(item), held_at(item, 4u * r + i));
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
                scores[r][n] = offer(SUM, seat, r * TEAM_KEYS + n, dots);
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
                let rows = four_rows(item, 4u * r + vec4(0u, 1u, 2u, 3u));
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
            let rows = four_rows(item, 4u * r + vec4(0u, 1u, 2u, 3u));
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
            }

            // Weighted values.
            for (var j = 0u; j < V_FETCHES * PIECE_QUADS; j++) { // unroll
                for (var f = 0u; f < 4; f++) { // unroll
                    sums[r][j][f] *= shrink;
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
        workgroupBarrier();
        if seat.member == 0u {
            stage[seat.team] = tops[r];
            stage[TEAMS + seat.team] = totals[r];
        }
        workgroupBarrier();
        var top = tops[r];
        var total = vec4(0.0);
        for (var team = 0u; team < TEAMS; team++) {
            top = max(top, stage[team]);
        }
        for (var team = 0u; team < TEAMS; team++) {
            total += stage[TEAMS + team] * weigh(stage[team], top);
        }
        let share = weigh(tops[r], top);

        for (var row = 4u * r; row < min(4u * r + 4u, item.held); row++) {
            let i = row % 4u;
            workgroupBarrier();
            for (var j = 0u; j < V_FETCHES * PIECE_QUADS; j++) { // unroll
                let quad = (seat.member + j / PIECE_QUADS * TEAM) * PIECE_QUADS + j % PIECE_QUADS;
                let rows = sums[r][j];
                stage[seat.team * SLICE_QUADS + quad] =
                    vec4(rows[0][i], rows[1][i], rows[2][i], rows[3][i]) * share[i];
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
