// The frame of an elementwise or row kernel.

var<workgroup> staged: array<f32, STAGED_FLOATS>;

fn barrier() { workgroupBarrier(); }

#if REDUCES
var<workgroup> cells: array<f32, THREADS>;

#if FOLLOWS_IEEE
fn decay(a: f32) -> f32 { return exp(a); }
#else
fn decay(a: f32) -> f32 { return op_exp_f32(a); }
#endif

fn reciprocal(a: f32) -> f32 { return 1.0 / a; }

fn largest(values: array<f32, WIDTH>) -> f32 {
    var most = values[0];
    var size = 0u;
    for (var e = 0u; e < WIDTH; e++) { // unroll
        most = max(most, values[e]);
        size = max(size, magnitude(values[e]));
    }
    return select(most, not_a_number(), size > 0x7f800000u);
}
#endif

fn realigned(low: array<u32, 4>, high: array<u32, 4>, halves: u32) -> array<u32, 4> {
    var words = array(low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]);
    for (var i = 0u; i < 6; i++) { // unroll
        words[i] = select(words[i], words[i + 2u], (halves & 4u) != 0u);
    }
    for (var i = 0u; i < 5; i++) { // unroll
        words[i] = select(words[i], words[i + 1u], (halves & 2u) != 0u);
    }
    for (var i = 0u; i < 4; i++) { // unroll
        words[i] = select(words[i], (words[i] >> 16u) | (words[i + 1u] << 16u), (halves & 1u) != 0u);
    }
    return array(words[0], words[1], words[2], words[3]);
}

// A chunk whose elements are `fresh` where their bits are set in `inside`.
fn mended(old: array<u32, 4>, fresh: vec4<u32>, inside: u32) -> vec4<u32> {
    let low = (vec4(inside) >> (vec4(0u, 1u, 2u, 3u) * (WIDTH / 4u))) & vec4(1u);
    let high = (vec4(inside) >> (vec4(0u, 1u, 2u, 3u) * (WIDTH / 4u) + WIDTH / 8u)) & vec4(1u);
    let mask = low * 0xffffu + high * 0xffff0000u;
    return (vec4(old[0], old[1], old[2], old[3]) & ~mask) | (fresh & mask);
}

#if USES_SUBGROUPS
fn shuffle(value: f32, hop: u32) -> f32 { return subgroupShuffleXor(value, hop); }
#else
// Never reached: a wave of one thread has nobody to shuffle with.
fn shuffle(value: f32, hop: u32) -> f32 { return value; }
#endif

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
#if USES_SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) wave: u32,
    @builtin(subgroup_invocation_id) member: u32,
) {
    let thread = subgroup * wave + member;
#else
    @builtin(local_invocation_index) thread: u32,
) {
    let wave = 1u;
#endif
    let block = block_of(group, grid);
STATEMENTS
}
