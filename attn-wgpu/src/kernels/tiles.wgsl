// The layout of products that are tiled in registers.
//
// A team owns `4 * HELD_QUADS` held positions. Each member has their scores for `MEMBER_COLUMNS`
// streamed ones, and their sums for `MEMBER_QUADS` quads of features. Operands pass through `stage`
// in chunks, so the memory needed does not grow with the head size, and each chunk is fetched into
// registers while the one before is multiplied.

// For scores: `CHUNK_QUADS` quads of features, each with all held and then all streamed positions.
const FEATURE_STRIDE = HELD + STREAMED + 2u;
// For sums: the features of `CHUNK_LENGTH` streamed positions, and then their weights.
const CHUNK_LENGTH = TEAM * CHUNK_COLUMNS;
const SLICE_QUADS = TEAM * MEMBER_QUADS;
const WEIGHTS = CHUNK_LENGTH * SLICE_QUADS;
const WEIGHT_STRIDE = HELD / 4u + 2u;

// The positions whose chunk the workgroup fetches at once.
const FETCH_STEP = THREADS / CHUNK_QUADS;

alias Scores = array<array<vec4<f32>, MEMBER_COLUMNS>, HELD_QUADS>;
alias Outputs = array<array<vec4<f32>, MEMBER_QUADS>, 4u * HELD_QUADS>;

// A team's held positions of one quad.
fn held_quad(seat: Seat, quad: u32) -> vec4<u32> {
    return seat.team + (4u * quad + vec4(0u, 1u, 2u, 3u)) * TEAMS;
}

// A test for each position, since registers cannot be indexed.
fn sums_at(sums: ptr<function, Outputs>, position: u32) -> array<vec4<f32>, MEMBER_QUADS> {
    var quads: array<vec4<f32>, MEMBER_QUADS>;
    for (var i = 0u; i < 4 * HELD_QUADS; i++) { // unroll
        if i == position {
            quads = (*sums)[i];
        }
    }
    return quads;
}
