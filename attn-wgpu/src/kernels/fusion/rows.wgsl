// The frame of an elementwise or row kernel.

var<workgroup> staged: array<f32, STAGED_FLOATS>;

fn barrier() { workgroupBarrier(); }

#if REDUCES
var<workgroup> cells: array<f32, THREADS>;

fn reciprocal(a: f32) -> f32 { return 1.0 / a; }

#if FOLLOWS_IEEE
fn decay(a: f32) -> f32 { return exp(a); }

// A sum of sizes is NaN only if a term is.
fn unless_nan(most: f32, size: f32) -> f32 { return select(most, size, bitcast<u32>(size) > 0x7f800000u); }
fn larger(a: f32, b: f32) -> f32 { return unless_nan(max(a, b), abs(a) + abs(b)); }

fn largest(values: array<f32, WIDTH>) -> f32 {
    var most = values[0];
    var size = abs(values[0]);
    for (var e = 0u; e < WIDTH; e++) { // unroll
        if (e > 0u) {
            most = max(most, values[e]);
            size += abs(values[e]);
        }
    }
    return unless_nan(most, size);
}
#else
fn decay(a: f32) -> f32 { return op_exp_f32(a); }
fn larger(a: f32, b: f32) -> f32 { return op_max_f32(a, b); }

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
