// Writes each row's terms. `LANES` threads take a row.

const LANES = 4u;

var<workgroup> shares: array<f32, HELD * LANES>;

@compute @workgroup_size(HELD * LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let item = item_at(group.x);
    let row = held_at(item, thread / LANES);
    let query = query_of(item, row);
    let place = Query(out_head(query.head), query.index);
    let out_row = query_address(call.out, item, place);
    let d_out_row = query_address(call.d_out, item, place);
    var sums = vec4(0.0);
    for (var quad = thread % LANES; 4u * quad < call.value_size; quad += LANES) {
        sums = fma(out_load(out_row, quad), d_out_load(d_out_row, quad), sums);
    }
    shares[thread] = (sums.x + sums.y) + (sums.z + sums.w);
    workgroupBarrier();
    if thread % LANES != 0u || thread / LANES >= item.held {
        return;
    }

    let lse = lse_float(query_address(call.lse, item, place));
    var found = Terms(0.0, -LOWEST, 0.0, 0u);
    if query.index < item.q_len && bitcast<u32>(lse) != bitcast<u32>(call.hidden) {
        let delta = (shares[thread] + shares[thread + 1u]) + (shares[thread + 2u] + shares[thread + 3u]);
        found = Terms(lse * call.per_unit, 0.0, delta, 0u);
        if call.d_lse.dtype != ABSENT {
            found.delta -= d_lse_float(query_address(call.d_lse, item, place));
        }
        // The new sum starts with the sink, or with nothing.
        if magnitude(lse) >= call.own.x && magnitude(lse) < 0x7f800000u {
            found = Terms(LOWEST, LOWEST, found.delta, 1u);
            if call.sinks.dtype != ABSENT && sink_score(query.head) >= LOWEST {
                found = Terms(sink_score(query.head), 0.0, found.delta, 1u);
            }
        }
    }
    terms[terms_index(item, row)] = found;
}
