// Ends a row: a split item leaves its sums in the workspace, and any other writes the results.

#if WRITES_RESULTS
#if OUT_IS_ALIGNED
#if WRITES_F32
@group(0) @binding(out_BINDING) var<storage, read_write> out: array<vec4<f32>>;
#else
@group(0) @binding(out_BINDING) var<storage, read_write> out: array<vec2<u32>>;
#endif
#else
@group(0) @binding(out_BINDING) var<storage, read_write> out: array<atomic<u32>>;
#endif
@group(0) @binding(lse_BINDING) var<storage, read_write> lse: array<f32>;
#endif
// For each slot and row: the maximum and the sum in one quad, then the weighted values.
@group(0) @binding(partials_BINDING) var<storage, read_write> partials: array<vec4<f32>>;

fn partial_row(slot: u32, row: u32) -> u32 {
    return address(call.partials, vec4(slot, row, 0u, 0u)) / 16u;
}

struct Ending {
    exists: bool,
    is_empty: bool,
    factor: f32,
    at: u32,
}

// Of the threads that share a row, the one that `leads` writes what the row has only one of.
fn end_row(item: Item, row: u32, top: f32, total: f32, leads: bool) -> Ending {
    if WRITES_RESULTS && item.slot == NONE {
#if WRITES_RESULTS
        return end_result(item, row, top, total, leads);
#endif
    }
    let at = partial_row(item.slot, row);
    if row < item.held && leads {
        partials[at] = vec4(top, total, 0.0, 0.0);
    }
    return Ending(row < item.held, false, 1.0, at + 1u);
}

fn write_quad(item: Item, ending: Ending, quad: u32, sums: vec4<f32>) {
    if !ending.exists || 4u * quad >= call.value_size {
        return;
    }
    if WRITES_RESULTS && item.slot == NONE {
#if WRITES_RESULTS
        write_result(ending, quad, sums);
#endif
    } else {
        partials[ending.at + quad] = sums;
    }
}

#if WRITES_RESULTS
fn end_result(item: Item, row: u32, top: f32, total: f32, leads: bool) -> Ending {
    let query = query_of(item, held_at(item, row));
    let place = Query(out_head(query.head), query.index);
    let exists = row < item.held && place.head != NONE;
    let is_padding = query.index >= item.q_len;
    let is_empty = is_padding || magnitude(total) == 0u;
    var peak = top * call.unit;
    var share = 1.0;
    var sum = total;
    var empty_lse = call.hidden;
    if call.sinks.dtype != ABSENT && !is_padding {
        let sink = head_value(call.sinks, 0u, query.head);
        let gap = peak - sink;
        let lesser = exp2(-abs(gap) * LOG2_E);
        share = select(1.0, lesser, gap < 0.0);
        sum = total * share + select(lesser, 1.0, gap < 0.0);
        peak = max(peak, sink);
        empty_lse = sink;
    }
    if exists && leads && call.lse.dtype != ABSENT {
        let value = select(peak + log(sum), sum, is_nan(sum));
        lse[query_address(call.lse, item, place) / 4u] = select(value, empty_lse, is_empty);
    }
    if call.v_scale.dtype != ABSENT {
        share *= head_value(call.v_scale, item.sequence, kv_head(item));
    }
    return Ending(exists, is_empty, share * call.dropout_factor / sum, query_address(call.out, item, place));
}

fn write_result(ending: Ending, quad: u32, sums: vec4<f32>) {
    let values = select(sums * ending.factor, vec4(0.0), ending.is_empty);
#if WRITES_F32
    let bits = bitcast<vec4<u32>>(values);
#endif
#if WRITES_F16
    let bits = round_to_f16(values);
#endif
#if WRITES_BF16
    let bits = round_to_bf16(values);
#endif

#if OUT_IS_ALIGNED
#if WRITES_F32
    out[ending.at / 16u + quad] = values;
#else
    out[ending.at / 8u + quad] = bits.xz | (bits.yw << vec2(16u));
#endif
#else
    for (var i = 0u; i < min(4u, call.value_size - 4u * quad); i++) {
        let at = ending.at + (4u * quad + i) * call.out.strides.w;
#if WRITES_F32
        atomicStore(&out[at / 4u], bits[i]);
#else
        // The word's other half is another thread's, or not the output's at all.
        let shift = 8u * (at & 2u);
        atomicAnd(&out[at / 4u], ~(0xffffu << shift));
        atomicOr(&out[at / 4u], bits[i] << shift);
#endif
    }
#endif
}
#endif
