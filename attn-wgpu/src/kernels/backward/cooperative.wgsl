// The backward pass on cooperative matrices.
//
// Each subgroup holds `HELD_BLOCKS` blocks of positions, and has a tile of its own in workgroup
// memory: its rows by its keys, for the first product and then for the second. So the subgroups
// share only the streamed operands, which have two buffers, and meet once a step.

const SUBGROUPS = THREADS / WIDTH;
const HALF_QUADS = KEY_BLOCKS * SIDE_QUADS;
const TILE_STRIDE = 2u * HALF_QUADS + 2u;
const OWN_QUADS = ROW_BLOCKS * SIDE * TILE_STRIDE;
const TILE_QUADS = SUBGROUPS * OWN_QUADS;
const SECONDS = STREAMED * FIRST_STRIDE;
const BUFFER_QUADS = SECONDS + STREAMED * SECOND_STRIDE;
const WEIGHTS = 2u * BUFFER_QUADS;
const OPERAND_QUADS = WEIGHTS + TILE_QUADS;
const PASS_ROWS = WIDTH / ROW_LANES;

#if HOLDS_KEYS
alias Held = Right;
#else
alias Held = Left;
#endif

// A thread is one of a team of `WIDTH`, which serves one subgroup's tile. The team is that subgroup
// unless the driver picks a narrower width, and then the spare subgroups sit out the products.
struct Seat {
    team: u32,
    member: u32,
    multiplies: bool,
    // The tile that its subgroup multiplies.
    blocks: u32,
}

fn team_barrier() {
#if TEAMS_WAIT_APART
    subgroupBarrier();
#else
    workgroupBarrier();
#endif
}

// Where a held block meets a streamed one, in the first half of a tile.
fn crossing(held: u32, streamed: u32) -> u32 {
    return select(block_at(held, streamed), block_at(streamed, held), HOLDS_KEYS);
}

// Outside the main loop, a tile carries two blocks of features of each held block.
fn carried(held: u32) -> u32 {
    return crossing(select(held, 2u * held, HOLDS_KEYS), 0u);
}

fn carried_row(seat: Seat, place: u32) -> u32 {
    return seat.team * OWN_QUADS + carried(place / SIDE) + place % SIDE * TILE_STRIDE;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let item = item_at(group.x);
    let thread = subgroup * width + lane;
    let seat = Seat(thread / WIDTH, thread % WIDTH, WIDTH_IS_FIXED || subgroup < SUBGROUPS, subgroup * OWN_QUADS);
    let first_own = seat.team * HELD_BLOCKS * SIDE;
    let first_row = select(first_own, 0u, HOLDS_KEYS) + seat.member / ROW_LANES;
    let first_keys = select(0u, first_own, HOLDS_KEYS) + 4u * (seat.member % ROW_LANES) + vec4(0u, 1u, 2u, 3u);
    let own_quads = seat.team * OWN_QUADS + seat.member / ROW_LANES * TILE_STRIDE + seat.member % ROW_LANES;
    let first_start = FIRST_INPUT_origin(item);
    let second_start = SECOND_INPUT_origin(item);

    var tile = first_tile(item);
    var next = next_tile(item, tile);
    var first_pieces: FIRST_Fetched;
    var second_pieces: SECOND_Fetched;
    first_fetch(&first_pieces, first_start, tile, thread, 0u);
    second_fetch(&second_pieces, second_start, tile, thread, 0u);
    var row_terms: array<vec3<f32>, PASSES>;
    if tile.end != 0u {
        for (var p = 0u; p < PASSES; p++) { // unroll
            row_terms[p] = terms_at(item, tile, first_row + p * PASS_ROWS);
        }
    }
    var first_held: FIRST_Held;
    first_hold(&first_held, item, seat);
#if HOLDS_SECOND
    var second_held: SECOND_Held;
    second_hold(&second_held, item, seat);
#endif
#if GIVES_FIRST
    var first_sums: FIRST_Sums;
#endif
#if GIVES_SECOND
    var second_sums: SECOND_Sums;
#endif
    first_put(0u, first_pieces, thread);
    second_put(SECONDS, second_pieces, thread);
    first_fetch(&first_pieces, first_start, next, thread, 0u);
    second_fetch(&second_pieces, second_start, next, thread, 0u);

    for (var buffer = 0u; tile.end != 0u; buffer = BUFFER_QUADS - buffer) {
        if HOLDS_KEYS && !PREFETCHES_TERMS {
            for (var p = 0u; p < PASSES; p++) { // unroll
                row_terms[p] = terms_at(item, tile, first_row + p * PASS_ROWS);
            }
        }
        workgroupBarrier();
        if seat.multiplies {
            first_dots(&first_held, buffer, seat.blocks);
#if HOLDS_SECOND
            second_dots(&second_held, buffer + SECONDS, seat.blocks + HALF_QUADS);
#endif
        }
        let after_next = next_tile(item, next);
        first_put(BUFFER_QUADS - buffer, first_pieces, thread);
        second_put(BUFFER_QUADS - buffer + SECONDS, second_pieces, thread);
        first_fetch(&first_pieces, first_start, after_next, thread, 0u);
        second_fetch(&second_pieces, second_start, after_next, thread, 0u);
        team_barrier();

        var dots: array<array<vec4<f32>, LANE_QUADS>, PASSES>;
        var d_weights: array<array<vec4<f32>, LANE_QUADS>, PASSES>;
        for (var p = 0u; p < PASSES; p++) { // unroll
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                let at = own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES;
                dots[p][j] = tile_quad(at);
#if HOLDS_SECOND
                d_weights[p][j] = tile_quad(at + HALF_QUADS);
#endif
            }
        }
        var scores = dots;
        if needs_adjusting(item, tile) {
            for (var p = 0u; p < PASSES; p++) { // unroll
                let row = row_at(item, tile, first_row + p * PASS_ROWS);
                for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                    let keys = first_keys + 4u * j * ROW_LANES;
                    scores[p][j] = adjust(item, key_tile(item, tile), array(row, row, row, row), keys, dots[p][j]);
                }
            }
        }
        for (var p = 0u; p < PASSES; p++) { // unroll
            let row = row_at(item, tile, first_row + p * PASS_ROWS);
            let own = mat3x4(row_terms[p].xxxx, row_terms[p].yyyy, row_terms[p].zzzz);
            for (var j = 0u; j < LANE_QUADS; j++) { // unroll
                let slopes = differentiate(
                    item, key_tile(item, tile), array(row, row, row, row), first_keys + 4u * j * ROW_LANES, own,
                    dots[p][j], scores[p][j], d_weights[p][j],
                );
                let at = WEIGHTS + own_quads + p * PASS_ROWS * TILE_STRIDE + j * ROW_LANES;
#if GIVES_FIRST
                put_operand(at, vec4<Element>(slopes.first));
#endif
#if GIVES_SECOND
                put_operand(at + HALF_QUADS, vec4<Element>(slopes.second));
#endif
            }
        }
#if PREFETCHES_TERMS
        if next.end != 0u {
            for (var p = 0u; p < PASSES; p++) { // unroll
                row_terms[p] = terms_at(item, next, first_row + p * PASS_ROWS);
            }
        }
#endif
        team_barrier();

        if seat.multiplies {
#if GIVES_FIRST
            first_add(&first_sums, buffer, seat.blocks, group.y);
#endif
#if GIVES_SECOND
            second_add(&second_sums, buffer + SECONDS, seat.blocks + HALF_QUADS, group.y);
#endif
        }
        tile = next;
        next = after_next;
    }

#if GIVES_FIRST
    first_finish(&first_sums, item, seat, group.y);
#endif
#if GIVES_SECOND
    second_finish(&second_sums, item, seat, group.y);
#endif
#if GIVES_TENSOR
    finish_terms();
#endif
}
