// Attention as two register-tiled products, which holds rows and streams keys.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, invocation: Invocation) {
    let item = item_at(group.x);
    let seat = seat_of(invocation);
    let q_rows = first_held_addresses(item, seat);
    let k_start = k_origin(item);
    let v_start = v_origin(item);

    var tops: array<vec4<f32>, HELD_QUADS>;
    var totals: array<vec4<f32>, HELD_QUADS>;
    var sums: Outputs;
    for (var r = 0u; r < HELD_QUADS; r++) { // unroll
        tops[r] = vec4(LOWEST);
    }

    for (var tile = first_tile(item); tile.end != 0u; tile = next_tile(item, tile)) {
        // Chromium on SwiftShader zeroes an array with no initialiser only once, even in a loop.
        var scores = Scores();
        first_dots(&scores, q_rows, k_start, tile, seat);
#if IS_QUANTISED
        var value_scales: array<f32, MEMBER_COLUMNS>;
        for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
            let scales = scales_of(item, streamed_at(tile, seat.member + n * TEAM));
            value_scales[n] = scales.y;
            for (var r = 0u; r < HELD_QUADS; r++) { // unroll
                scores[r][n] *= scales.x;
            }
        }
#endif

        // Softmax. Each member keeps its own share of a row's sum.
        if needs_adjusting(item, tile) {
            for (var r = 0u; r < HELD_QUADS; r++) { // unroll
                let rows = four_rows(item, held_quad(seat, r));
                for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
                    scores[r][n] = adjust(item, tile, rows, vec4(seat.member + n * TEAM), scores[r][n]);
                }
            }
        }
        var peaks = tops;
        team_barrier();
        for (var r = 0u; r < HELD_QUADS; r++) { // unroll
            for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
                peaks[r] = max(peaks[r], scores[r][n]);
            }
            peaks[r] = offer(MAXIMUM, seat, r, peaks[r]);
        }
        team_barrier();
        for (var r = 0u; r < HELD_QUADS; r++) { // unroll
            let top = collect(MAXIMUM, seat, r, peaks[r]);
            let shrink = weigh(tops[r], top);
            tops[r] = top;
            totals[r] *= shrink;
#if HAS_DROPOUT
            let rows = four_rows(item, held_quad(seat, r));
#endif
            for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
                scores[r][n] = weigh(scores[r][n], top);
                totals[r] += scores[r][n];
#if HAS_DROPOUT
                scores[r][n] *= survivors(item, tile, rows, vec4(seat.member + n * TEAM));
#endif
#if IS_QUANTISED
                scores[r][n] *= value_scales[n];
#endif
            }
            for (var i = 0u; i < 4; i++) { // unroll
                for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
                    sums[4u * r + i][j] *= shrink[i];
                }
            }
        }

        second_add(&sums, &scores, v_start, tile, seat, group.y);
    }

    team_barrier();
    for (var r = 0u; r < HELD_QUADS; r++) { // unroll
        totals[r] = offer(SUM, seat, r, totals[r]);
    }
    team_barrier();
    for (var r = 0u; r < HELD_QUADS; r++) { // unroll
        totals[r] = collect(SUM, seat, r, totals[r]);
    }
    // A real loop, so that the long code for ending a row exists once.
    for (var row = 0u; row < 4u * HELD_QUADS; row++) {
        var top = 0.0;
        var total = 0.0;
        for (var i = 0u; i < 4 * HELD_QUADS; i++) { // unroll
            if i == row {
                top = tops[i / 4u][i % 4u];
                total = totals[i / 4u][i % 4u];
            }
        }
        let quads = sums_at(&sums, row);
        let first_quad = group.y * SLICE_QUADS + seat.member;
        let ending = end_row(item, seat.team + row * TEAMS, top, total, first_quad == 0u);
        for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
            write_quad(item, ending, first_quad + j * TEAM, quads[j]);
        }
    }
}
