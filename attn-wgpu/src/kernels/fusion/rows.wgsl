// The frame of an elementwise or row kernel.

#if REDUCES
var<workgroup> cells: array<f32, THREADS>;

fn barrier() { workgroupBarrier(); }
#endif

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
