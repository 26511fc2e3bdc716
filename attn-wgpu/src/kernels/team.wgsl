// Reductions over a team of `TEAM` threads, which is all that the `subgroup` and `core` families
// differ in. `SHUFFLES` steps go by subgroup shuffles, and what remains through `stage`, so a
// subgroup may have any width, or none.

var<workgroup> stage: array<vec4<f32>, STAGE_QUADS>;

const TEAMS = THREADS / TEAM;
const TEAM_PARTS = TEAM >> SHUFFLES;

struct Invocation {
#if USES_SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#else
    @builtin(local_invocation_index) index: u32,
#endif
}

struct Seat {
    thread: u32,
    team: u32,
    member: u32,
}

fn seat_of(invocation: Invocation) -> Seat {
#if USES_SUBGROUPS
    let thread = invocation.subgroup * invocation.width + invocation.lane;
#else
    let thread = invocation.index;
#endif
#if PAIRS_TEAMS
    // Two teams alternate in twos. Each four neighbours then read two rows and two keys, which
    // workgroup memory serves at twice the rate of four different ones.
    let member = (thread & 1u) | (((thread >> 2u) << 1u) % TEAM);
    return Seat(thread, thread / (2u * TEAM) * 2u + ((thread >> 1u) & 1u), member);
#else
    return Seat(thread, thread / TEAM, thread % TEAM);
#endif
}

const SUM = false;
const MAXIMUM = true;

fn combine(kind: bool, a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    return select(a + b, max(a, b), kind == MAXIMUM);
}

fn team_cell(seat: Seat, slot: u32, part: u32) -> u32 {
    return (slot * TEAM_PARTS + part) * (TEAMS + 1u) + seat.team;
}

// A reduction is `team_barrier`, `offer` for each slot, `team_barrier`, and `collect` for each.
fn team_barrier() {
#if TEAM_USES_STAGE
    workgroupBarrier();
#endif
}

fn offer(kind: bool, seat: Seat, slot: u32, value: vec4<f32>) -> vec4<f32> {
    var joined = value;
    for (var bit = 0u; bit < SHUFFLES; bit++) { // unroll
        let distance = select(1u, 2u, PAIRS_TEAMS && bit > 0u) << bit;
        joined = combine(kind, joined, subgroupShuffleXor(joined, distance));
    }
#if TEAM_USES_STAGE
    if seat.member % (1u << SHUFFLES) == 0u {
        stage[team_cell(seat, slot, seat.member >> SHUFFLES)] = joined;
    }
#endif
    return joined;
}

fn collect(kind: bool, seat: Seat, slot: u32, offered: vec4<f32>) -> vec4<f32> {
#if TEAM_USES_STAGE
    var joined = stage[team_cell(seat, slot, 0u)];
    for (var part = 1u; part < TEAM_PARTS; part++) {
        joined = combine(kind, joined, stage[team_cell(seat, slot, part)]);
    }
    return joined;
#else
    return offered;
#endif
}
