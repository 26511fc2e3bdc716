// The gradient of one head's sink. Its record's first word is the head, whose rows it adds up in a
// fixed order.

const THREADS = 128u;

var<workgroup> shares: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let head = record_quad(group.x, 0u).x;
    let positions = u32(call.terms.last.z) + 1u;
    let rows = select((u32(call.terms.last.x) + 1u) * positions, 0u, call.terms.dtype == ABSENT);
    var sum = 0.0;
    for (var n = thread; n < rows; n += THREADS) {
        let row = terms[address(call.terms, vec4(n / positions, head, n % positions, 0u)) / 16u];
        sum -= weigh_again(vec4(sink_score(head)), vec4(row.top), vec4(row.excess)).x * row.delta;
    }
    shares[thread] = sum;
    workgroupBarrier();
    if thread == 0u {
        for (var other = 1u; other < THREADS; other++) {
            sum += shares[other];
        }
        written_store(address(call.written, vec4(0u, head, 0u, 0u)), 0u, vec4(sum));
    }
}
