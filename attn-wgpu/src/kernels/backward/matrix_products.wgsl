// The cooperative products of the streamed operand that is the `nth`: its dot products with the
// held operand `PARTNER`, and its weighted sums. A workgroup has `NTH_PAIRS` pairs of their blocks.

#if HAS_PARTNER
alias NTH_Held = array<array<Held, NTH_BLOCKS>, HELD_BLOCKS>;

fn nth_hold(held: ptr<function, NTH_Held>, item: Item, seat: Seat) {
    const PIECES = 2u * SIDE / PIECE;
    let origin = PARTNER_origin(item);
    for (var d = 0u; d < NTH_BLOCKS; d++) { // unroll
        if d % 2u == 0u {
            team_barrier();
            for (var i = seat.member; i < HELD_BLOCKS * SIDE * PIECES; i += WIDTH) {
                let row = PARTNER_address(origin, held_at(item, seat.team * HELD_BLOCKS * SIDE + i / PIECES));
                let piece = PARTNER_piece(row, d * SIDE / PIECE + i % PIECES);
                PARTNER_put(WEIGHTS + carried_row(seat, i / PIECES) + i % PIECES * PIECE_QUADS, piece);
            }
            team_barrier();
        }
        if seat.multiplies {
            for (var m = 0u; m < HELD_BLOCKS; m++) { // unroll
                let at = seat.blocks + carried(m) + d % 2u * SIDE_QUADS;
#if HOLDS_KEYS
                (*held)[m][d] = coopLoad<Right>(&operand_cells[CELLS * (WEIGHTS + at)], CELLS * TILE_STRIDE);
#else
                (*held)[m][d] = load_left(at);
#endif
            }
        }
    }
}

fn nth_dots(held: ptr<function, NTH_Held>, buffer: u32, blocks: u32) {
    for (var n = 0u; n < STREAMED_BLOCKS; n++) { // unroll
        var dots: array<Sums, HELD_BLOCKS>;
        for (var d = 0u; d < NTH_BLOCKS; d++) { // unroll
            let at = buffer + n * SIDE * NTH_STRIDE + d * SIDE_QUADS;
#if HOLDS_KEYS
            let streamed = coopLoadT<Left>(&operand_cells[CELLS * at], CELLS * NTH_STRIDE);
#else
            let streamed = coopLoad<Right>(&operand_cells[CELLS * at], CELLS * NTH_STRIDE);
#endif
            for (var m = 0u; m < HELD_BLOCKS; m++) { // unroll
#if HOLDS_KEYS
                dots[m] = coopMultiplyAdd(streamed, (*held)[m][d], dots[m]);
#else
                dots[m] = coopMultiplyAdd((*held)[m][d], streamed, dots[m]);
#endif
            }
        }
        for (var m = 0u; m < HELD_BLOCKS; m++) { // unroll
            store_sums(blocks + crossing(m, n), dots[m]);
        }
    }
}
#endif

#if IS_SUMMED
alias NTH_Sums = array<array<Sums, 2u * NTH_PAIRS>, HELD_BLOCKS>;

fn nth_add(sums: ptr<function, NTH_Sums>, buffer: u32, blocks: u32, slice: u32) {
    for (var n = 0u; n < STREAMED_BLOCKS; n++) { // unroll
        var weights: array<Left, HELD_BLOCKS>;
        for (var m = 0u; m < HELD_BLOCKS; m++) { // unroll
#if HOLDS_KEYS
            weights[m] = coopLoad<Left>(&operand_cells[CELLS * (WEIGHTS + blocks + crossing(m, n))], CELLS * TILE_STRIDE);
#else
            weights[m] = load_left(blocks + crossing(m, n));
#endif
        }
        for (var j = 0u; j < 2 * NTH_PAIRS; j++) { // unroll
            // Blocks past the last are never written, so any will do for them.
            let block = select(min(slice * 2u * NTH_PAIRS + j, NTH_BLOCKS - 1u), j, 2u * NTH_PAIRS == NTH_BLOCKS);
            let at = buffer + n * SIDE * NTH_STRIDE + block * SIDE_QUADS;
            let streamed = coopLoadT<Right>(&operand_cells[CELLS * at], CELLS * NTH_STRIDE);
            for (var m = 0u; m < HELD_BLOCKS; m++) { // unroll
                (*sums)[m][j] = coopMultiplyAdd(weights[m], streamed, (*sums)[m][j]);
            }
        }
    }
}

// A real loop, so that the long code for writing exists once.
fn nth_finish(sums: ptr<function, NTH_Sums>, item: Item, seat: Seat, slice: u32) {
    const QUADS = 2u * SIDE_QUADS;
    for (var pair = 0u; pair < NTH_PAIRS; pair++) {
        team_barrier();
        // A test for each block, since registers cannot be indexed.
        for (var j = 0u; j < 2 * NTH_PAIRS; j++) { // unroll
            if seat.multiplies && j / 2u == pair {
                for (var m = 0u; m < HELD_BLOCKS; m++) { // unroll
                    store_sums(seat.blocks + carried(m) + j % 2u * SIDE_QUADS, (*sums)[m][j]);
                }
            }
        }
        team_barrier();
        for (var i = seat.member; i < HELD_BLOCKS * SIDE * QUADS; i += WIDTH) {
            let quad = (slice * NTH_PAIRS + pair) * QUADS + i % QUADS;
            let values = tile_quad(carried_row(seat, i / QUADS) + i % QUADS);
            d_nth_write(item, seat.team * HELD_BLOCKS * SIDE + i / QUADS, quad, values);
        }
    }
}
#endif
