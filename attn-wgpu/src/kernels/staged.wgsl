// Brings tiles of the operand `INPUT` into workgroup memory, by way of registers. `NTH` is `FIRST`
// or `SECOND`. A row there has `NTH_BLOCKS` blocks of features.

const NTH_STRIDE = NTH_BLOCKS * SIDE_QUADS + 2u;
const NTH_PIECES = NTH_BLOCKS * SIDE / PIECE;
alias NTH_Fetched = array<vec4<u32>, NTH_FETCHES>;

fn nth_fetch(pieces: ptr<function, NTH_Fetched>, origin: vec2<u32>, tile: Tile, thread: u32, slice: u32) {
    if tile.end != 0u {
        for (var i = 0u; i < NTH_FETCHES; i++) { // unroll
            let share = share_of(thread, i, NTH_PIECES);
            (*pieces)[i] = INPUT_piece(INPUT_address(origin, streamed_at(tile, share.x)), slice * NTH_PIECES + share.y);
        }
    }
}

fn nth_put(at: u32, pieces: NTH_Fetched, thread: u32) {
    for (var i = 0u; i < NTH_FETCHES; i++) { // unroll
        let share = share_of(thread, i, NTH_PIECES);
        if (i + 1u) * THREADS <= STREAMED * NTH_PIECES || share.x < STREAMED {
            INPUT_put(at + share.x * NTH_STRIDE + share.y * PIECE_QUADS, pieces[i]);
        }
    }
}
