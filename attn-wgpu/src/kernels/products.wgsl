// The register-tiled products of the streamed operand `INPUT`, which is the `nth`: its dot products
// with the held operand `PARTNER`, and its weighted sums.

#if HAS_PARTNER
fn nth_held_addresses(item: Item, seat: Seat) -> array<u32, HELD_FETCHES> {
    var addresses: array<u32, HELD_FETCHES>;
    for (var i = 0u; i < HELD_FETCHES; i++) { // unroll
        addresses[i] = PARTNER_address(PARTNER_origin(item), held_at(item, seat.thread / CHUNK_QUADS + i * FETCH_STEP));
    }
    return addresses;
}

// Turn `chunk` multiplies the chunk before, so the first only fetches.
fn nth_dots(scores: ptr<function, Scores>, held: array<u32, HELD_FETCHES>, origin: vec2<u32>, tile: Tile, seat: Seat) {
    let fetch_row = seat.thread / CHUNK_QUADS;
    let fetch_quad = seat.thread % CHUNK_QUADS;
    let chunks = (features_of(call.INPUT) + 4u * CHUNK_QUADS - 1u) / (4u * CHUNK_QUADS);
    var streamed: array<u32, STREAMED_FETCHES>;
    for (var i = 0u; i < STREAMED_FETCHES; i++) { // unroll
        streamed[i] = INPUT_address(origin, streamed_at(tile, fetch_row + i * FETCH_STEP));
    }
    for (var chunk = 0u; chunk <= chunks; chunk++) {
        var held_pieces: array<vec4<u32>, HELD_FETCHES>;
        var pieces: array<vec4<u32>, STREAMED_FETCHES>;
        let piece = min(chunk, chunks - 1u) * CHUNK_QUADS + fetch_quad;
        for (var i = 0u; i < HELD_FETCHES; i++) { // unroll
            held_pieces[i] = PARTNER_piece(held[i], piece);
        }
        for (var i = 0u; i < STREAMED_FETCHES; i++) { // unroll
            pieces[i] = INPUT_piece(streamed[i], piece);
        }
        if chunk > 0u {
            for (var quad = 0u; quad < CHUNK_QUADS; quad++) { // unroll
                let rows = quad * FEATURE_STRIDE + seat.team;
                var lefts: array<mat4x4<f32>, HELD_QUADS>;
                for (var r = 0u; r < HELD_QUADS; r++) { // unroll
                    let at = rows + 4u * r * TEAMS;
                    lefts[r] = transpose(mat4x4(
                        stage[at], stage[at + TEAMS], stage[at + 2u * TEAMS], stage[at + 3u * TEAMS],
                    ));
                }
                for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
                    let right = stage[quad * FEATURE_STRIDE + HELD + seat.member + n * TEAM];
                    for (var f = 0u; f < 4; f++) { // unroll
                        for (var r = 0u; r < HELD_QUADS; r++) { // unroll
                            (*scores)[r][n] = fma(lefts[r][f], vec4(right[f]), (*scores)[r][n]);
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
        for (var i = 0u; i < HELD_FETCHES; i++) { // unroll
            if HELD % FETCH_STEP == 0u || fetch_row + i * FETCH_STEP < HELD {
                stage[cell + i * FETCH_STEP] = PARTNER_quad(held_pieces[i], 0u);
            }
        }
        for (var i = 0u; i < STREAMED_FETCHES; i++) { // unroll
            stage[cell + HELD + i * FETCH_STEP] = INPUT_quad(pieces[i], 0u);
        }
        workgroupBarrier();
    }
}
#endif

#if IS_SUMMED
fn nth_add(sums: ptr<function, Outputs>, weights: ptr<function, Scores>, origin: vec2<u32>, tile: Tile, seat: Seat, slice: u32) {
    let chunks = (tile.end - tile.start + CHUNK_LENGTH - 1u) / CHUNK_LENGTH;
    for (var chunk = 0u; chunk <= chunks; chunk++) {
        var pieces: array<vec4<u32>, SLICE_FETCHES>;
        for (var i = 0u; i < SLICE_FETCHES; i++) { // unroll
            let cell = seat.thread + i * THREADS;
            let row = INPUT_address(origin, streamed_at(tile, chunk * CHUNK_LENGTH + cell / SLICE_QUADS));
            pieces[i] = INPUT_piece(row, slice * SLICE_QUADS + cell % SLICE_QUADS);
        }
        if chunk > 0u {
            for (var place = 0u; place < CHUNK_LENGTH; place++) {
                var values: array<vec4<f32>, MEMBER_QUADS>;
                for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
                    values[j] = stage[place * SLICE_QUADS + seat.member + j * TEAM];
                }
                for (var r = 0u; r < HELD_QUADS; r++) { // unroll
                    let factors = stage[WEIGHTS + place * WEIGHT_STRIDE + seat.team + r * TEAMS];
                    for (var i = 0u; i < 4; i++) { // unroll
                        for (var j = 0u; j < MEMBER_QUADS; j++) { // unroll
                            (*sums)[4u * r + i][j] = fma(vec4(factors[i]), values[j], (*sums)[4u * r + i][j]);
                        }
                    }
                }
            }
        }
        if chunk == chunks {
            break;
        }
        workgroupBarrier();
        for (var i = 0u; i < SLICE_FETCHES; i++) { // unroll
            stage[seat.thread + i * THREADS] = INPUT_quad(pieces[i], 0u);
        }
        // A test for each column, since registers cannot be indexed.
        for (var n = 0u; n < MEMBER_COLUMNS; n++) { // unroll
            if n / CHUNK_COLUMNS == chunk {
                let place = n % CHUNK_COLUMNS * TEAM + seat.member;
                for (var r = 0u; r < HELD_QUADS; r++) { // unroll
                    stage[WEIGHTS + place * WEIGHT_STRIDE + seat.team + r * TEAMS] = (*weights)[r][n];
                }
            }
        }
        workgroupBarrier();
    }
}
#endif
