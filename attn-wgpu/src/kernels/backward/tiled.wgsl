// The backward pass as register-tiled products.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, invocation: Invocation) {
    let item = item_at(group.x);
    let seat = seat_of(invocation);
    let first_held = first_held_addresses(item, seat);
#if HOLDS_SECOND
    let second_held = second_held_addresses(item, seat);
#endif
    let first_start = FIRST_INPUT_origin(item);
    let second_start = SECOND_INPUT_origin(item);
    var first_sums: Outputs;
    var second_sums: Outputs;

    for (var tile = first_tile(item); tile.end != 0u; tile = next_tile(item, tile)) {
        var firsts = Scores();
        var seconds = Scores();
        first_dots(&firsts, first_held, first_start, tile, seat);
#if HOLDS_SECOND
        second_dots(&seconds, second_held, second_start, tile, seat);
#endif

        let is_adjusted = needs_adjusting(item, tile);
        for (var r = 0u; r < HELD_QUADS; r++) { // unroll
            let held = held_quad(seat, r);
#if HOLDS_KEYS
            let keys = held;
#else
            let rows = array(
                row_at(item, tile, held.x), row_at(item, tile, held.y),
                row_at(item, tile, held.z), row_at(item, tile, held.w),
            );
            let row_terms = transpose(mat4x3(
                terms_at(item, tile, held.x), terms_at(item, tile, held.y),
                terms_at(item, tile, held.z), terms_at(item, tile, held.w),
            ));
#endif
            for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
#if HOLDS_KEYS
                let row = row_at(item, tile, seat.member + n * TEAM);
                let rows = array(row, row, row, row);
                let own = terms_at(item, tile, seat.member + n * TEAM);
                let row_terms = mat3x4(own.xxxx, own.yyyy, own.zzzz);
#else
                let keys = vec4(seat.member + n * TEAM);
#endif
                var scores = firsts[r][n];
                if is_adjusted {
                    scores = adjust(item, key_tile(item, tile), rows, keys, scores);
                }
                let slopes = differentiate(item, key_tile(item, tile), rows, keys, row_terms, firsts[r][n], scores, seconds[r][n]);
                firsts[r][n] = slopes.first;
                seconds[r][n] = slopes.second;
            }
        }

#if GIVES_FIRST
        first_add(&first_sums, &firsts, first_start, tile, seat, group.y);
#endif
#if GIVES_SECOND
        second_add(&second_sums, &seconds, second_start, tile, seat, group.y);
#endif
    }

#if GIVES_TENSOR
    finish_terms();
#else
    // A real loop, so that the long code for writing exists once.
    for (var turn = 0u; turn < 4u * HELD_QUADS * MEMBER_QUADS; turn++) {
        let position = turn / MEMBER_QUADS;
        let quad = group.y * SLICE_QUADS + seat.member + turn % MEMBER_QUADS * TEAM;
#if GIVES_FIRST
        d_first_write(item, seat.team + position * TEAMS, quad, quad_at(&first_sums, position, turn % MEMBER_QUADS));
#endif
#if GIVES_SECOND
        d_second_write(item, seat.team + position * TEAMS, quad, quad_at(&second_sums, position, turn % MEMBER_QUADS));
#endif
    }
#endif
}

fn quad_at(sums: ptr<function, Outputs>, position: u32, quad: u32) -> vec4<f32> {
    let quads = sums_at(sums, position);
    var found = quads[0];
    for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
        found = select(found, quads[j], j == quad);
    }
    return found;
}
