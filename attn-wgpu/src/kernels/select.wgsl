// Chooses blocks of scores by their contents. attn-api's `selection` module defines the three steps
// and their table. Each `#if` is a kernel of its own.

// Mirrors `approximate.rs`. Addresses count bytes from the start of a binding, and wrap.
struct Strided {
    strides: vec4<u32>,
    origin: u32,
    dtype: u32,
}

struct Call {
    heads: u32,
    group: u32,
    row_heads: u32,
    pitch: u32,
    planes: u32,
    width: u32,
    panels: u32,
    panel_count: u32,
    rows: u32,
    row_count: u32,
    flags: u32,
    counts_blocks: u32,
    goal: f32,
    scale: f32,
    // Of the tensor that is summarised.
    tensor: Strided,
    scales: Strided,
    pools: u32,
    pool_count: u32,
    side_flags: u32,
    side_heads: u32,
    side_planes: u32,
    features: u32,
}

@group(0) @binding(0) var<uniform> call: Call;
@group(0) @binding(1) var<storage, read> table: array<u32>;

const LARGEST = 0x1.fffffep+127f;

#if SUMMARISES
@group(0) @binding(2) var<storage, read> tensor: array<u32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read_write> summaries: array<f32>;

fn byte_at(strided: Strided, index: vec4<u32>) -> u32 {
    let steps = strided.strides * index;
    return strided.origin + steps.x + steps.y + steps.z + steps.w;
}

// From the low bits.
fn element(bits: u32) -> f32 {
    switch call.tensor.dtype {
        case IS_F16: { return unpack2x16float(bits).x; }
        case IS_BF16: { return bitcast<f32>(bits << 16u); }
        // In an f16's place, the bits read 2^8 too small.
        case IS_F8: {
            let size = select((bits & 0x7fu) << 7u, 0x7fffu, (bits & 0x7fu) == 0x7fu);
            return unpack2x16float(((bits & 0x80u) << 8u) | size).x * 256.0;
        }
        case IS_I8: { return f32(bitcast<i32>(bits << 24u) >> 24u); }
        default: { return bitcast<f32>(bits); }
    }
}

// One workgroup takes one pool and head, with a thread for each feature.
fn run(index: u32, thread: u32) {
    let head = index % call.side_heads;
    if index / call.side_heads >= call.pool_count || table[call.side_flags + head] == 0u {
        return;
    }
    let pool = call.pools + POOL * (index / call.side_heads);
    let summary = (table[pool] * call.side_heads + head) * call.side_planes * call.pitch;
    for (var feature = thread; feature < call.pitch; feature += THREADS) {
        var sum = 0.0;
        var low = LARGEST;
        var high = -LARGEST;
        for (var span = table[pool + 1u]; span < table[pool + 2u]; span += SPAN) {
            let start = table[span + 1u];
            let end = start + table[span + 2u];
            let first = byte_at(call.tensor, vec4(table[span], head, 0u, min(feature, call.features - 1u)));
            let first_scale = byte_at(call.scales, vec4(table[span + 3u], head, 0u, 0u));
            for (var row = start; row < end; row += 8u) {
                // All loads first, so that they are in flight together.
                var bits: array<u32, 8>;
                for (var n = 0u; n < 8; n++) { // unroll
                    let at = first + min(row + n, end - 1u) * call.tensor.strides.z;
                    bits[n] = tensor[at / 4u] >> (8u * (at & 3u));
                }
                for (var n = 0u; n < 8; n++) { // unroll
                    var value = element(bits[n]);
                    if call.scales.dtype != 0u {
                        value *= scales[(first_scale + min(row + n, end - 1u) * call.scales.strides.z) / 4u];
                    }
                    sum += select(0.0, value, row + n < end);
                    low = min(low, value);
                    high = max(high, value);
                }
            }
        }
        let is_padding = feature >= call.features;
        if call.side_planes == 1u {
            summaries[summary + feature] = select(sum / f32(table[pool + 3u]), 0.0, is_padding);
        } else {
            summaries[summary + feature] = select(low, 0.0, is_padding);
            summaries[summary + call.pitch + feature] = select(high, 0.0, is_padding);
        }
    }
}
#endif

#if WEIGHS
@group(0) @binding(2) var<storage, read> queries: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> keys: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> logits: array<f32>;

// One workgroup takes one panel, with a thread for each key block.
fn run(index: u32, thread: u32) {
    if index >= call.panel_count {
        return;
    }
    let panel = call.panels + PANEL * index;
    let kv_head = table[panel];
    let members = table[panel + 2u];
    let quads = call.pitch / 4u;
    // A negative scale makes the least product the highest score.
    let last_plane = (call.planes - 1u) * quads;
    let low_plane = select(0u, last_plane, call.scale < 0.0);
    var rows: array<u32, PANEL_MEMBERS>;
    for (var n = 0u; n < PANEL_MEMBERS; n++) { // unroll
        let member = table[panel + 1u] + min(n, members - 1u);
        rows[n] = member / call.group * call.heads + kv_head * call.group + member % call.group;
    }
    for (var block = table[panel + 3u] + thread; block < table[panel + 4u]; block += THREADS) {
        let slot = table[table[panel + 5u] + block];
        let key = (slot * (call.heads / call.group) + kv_head) * call.planes * quads;
        var sums = array<f32, PANEL_MEMBERS>();
        for (var first = 0u; first < quads; first += 4u) {
            var lows: array<vec4<f32>, 4>;
            var highs: array<vec4<f32>, 4>;
            for (var i = 0u; i < 4; i++) { // unroll
                lows[i] = keys[key + low_plane + min(first + i, quads - 1u)];
                highs[i] = keys[key + last_plane - low_plane + min(first + i, quads - 1u)];
            }
            for (var i = 0u; i < 4; i++) { // unroll
                for (var n = 0u; n < PANEL_MEMBERS; n++) { // unroll
                    let query = queries[rows[n] * quads + min(first + i, quads - 1u)];
                    let bound = dot(query, select(lows[i], highs[i], query > vec4(0.0)));
                    sums[n] += select(0.0, bound, first + i < quads);
                }
            }
        }
        for (var n = 0u; n < PANEL_MEMBERS; n++) { // unroll
            if n < members {
                logits[rows[n] * call.width + block] = sums[n] * call.scale;
            }
        }
    }
}
#endif

#if PICKS
@group(0) @binding(2) var<storage, read_write> logits: array<f32>;
@group(0) @binding(3) var<storage, read_write> keep: array<u32>;

// In place of a weight.
const HIDDEN = -1.0;
const FORCED = -2.0;

var<workgroup> parts: array<vec4<f32>, THREADS / 4u>;
var<workgroup> offers: array<f32, THREADS>;
var<workgroup> is_exact: u32;

// The maximum and the sum. Every thread gets the same bits, so they all take the same decisions.
fn reduce(thread: u32, value: f32) -> vec2<f32> {
    offers[thread] = value;
    workgroupBarrier();
    if thread < THREADS / 4u {
        let at = 4u * thread;
        parts[thread] = vec4(offers[at], offers[at + 1u], offers[at + 2u], offers[at + 3u]);
    }
    workgroupBarrier();
    var top = vec4(-LARGEST);
    var sum = vec4(0.0);
    for (var n = 0u; n < THREADS / 4u; n++) {
        top = max(top, parts[n]);
        sum += parts[n];
    }
    return vec2(max(max(top.x, top.y), max(top.z, top.w)), (sum.x + sum.y) + (sum.z + sum.w));
}

struct Row {
    weights: u32,
    first: u32,
    end: u32,
    bits: u32,
}

fn is_candidate(row: Row, block: u32) -> bool {
    let bit = block - row.first;
    return ((table[row.bits + bit / 32u] >> (bit % 32u)) & 1u) != 0u;
}

// Before it is normalised, the weight of a block whose logit is `gap` below the highest.
fn weight_at(gap: f32) -> f32 {
    return exp(-gap) + 1e-25 / (1.0 + gap);
}

fn measure(weight: f32) -> f32 {
    return select(weight, 1.0, call.counts_blocks != 0u);
}

// `bar` is the bits of the lightest weight that passes, and the earliest block that may have it.
fn passes(weight: f32, block: u32, bar: vec2<u32>) -> bool {
    let bits = bitcast<u32>(weight);
    return weight >= 0.0 && (bits > bar.x || (bits == bar.x && block >= bar.y));
}

fn passed(row: Row, thread: u32, bar: vec2<u32>) -> f32 {
    var sum = 0.0;
    for (var block = row.first + thread; block < row.end; block += THREADS) {
        let weight = logits[row.weights + block];
        sum += select(0.0, measure(weight), passes(weight, block, bar));
    }
    return reduce(thread, sum).y;
}

// One workgroup takes one row. It bisects for the lightest block that is needed, and sorts nothing.
fn run(index: u32, thread: u32) {
    if index >= call.row_count {
        return;
    }
    let at = call.rows + ROW * index;
    let head = table[at + 1u];
    let row = Row((table[at] * call.heads + head) * call.width, table[at + 2u], table[at + 3u], table[at + 4u]);

    var heads = 0.0;
    for (var n = 0u; n < call.row_heads; n++) {
        if table[call.flags + head + n] != 0u {
            let own = row.weights + n * call.width;
            var top = -LARGEST;
            for (var block = row.first + thread; block < row.end; block += THREADS) {
                top = select(top, max(top, logits[own + block]), is_candidate(row, block));
            }
            top = reduce(thread, top).x;
            var sum = 0.0;
            for (var block = row.first + thread; block < row.end; block += THREADS) {
                sum += select(0.0, weight_at(top - logits[own + block]), is_candidate(row, block));
            }
            sum = reduce(thread, sum).y;
            for (var block = row.first + thread; block < row.end; block += THREADS) {
                let earlier = select(0.0, logits[row.weights + block], heads > 0.0);
                logits[row.weights + block] = earlier + weight_at(top - logits[own + block]) / sum;
            }
            heads += 1.0;
        }
    }

    var kept = 0.0;
    for (var block = row.first + thread; block < row.end; block += THREADS) {
        let weight = logits[row.weights + block];
        if !is_candidate(row, block) {
            logits[row.weights + block] = HIDDEN;
        } else if (bitcast<u32>(weight) & 0x7fffffffu) >= 0x7f800000u {
            // Not finite, so nothing may suffice.
            logits[row.weights + block] = FORCED;
            kept = -1e30;
        } else if block == row.first || (block >= table[at + 5u] && block < table[at + 6u]) {
            logits[row.weights + block] = FORCED;
            kept += measure(weight);
        }
    }
    let needed = call.goal * select(heads, 1.0, call.counts_blocks != 0u) - reduce(thread, kept).y;

    var bar = vec2(0u);
    let block_bits = firstLeadingBit(row.end | 1u) + 1u;
    for (var left = 31u + block_bits; left > 0u; left--) {
        let bit = left - 1u;
        let step = select(vec2(0u, 1u << (bit % 32u)), vec2(1u << ((bit - block_bits) % 32u), 0u), bit >= block_bits);
        let found = passed(row, thread, bar | step);
        bar = select(bar, bar | step, found >= needed);
        // Once just enough blocks pass, the lower bits change nothing.
        if call.counts_blocks != 0u {
            if thread == 0u {
                is_exact = u32(found == needed);
            }
            if workgroupUniformLoad(&is_exact) != 0u {
                break;
            }
        }
    }

    storageBarrier();
    for (var word = thread; word < call.width / 4u; word += THREADS) {
        var bytes = 0u;
        for (var block = max(4u * word, row.first); block < min(4u * word + 4u, row.end); block++) {
            let weight = logits[row.weights + block];
            bytes |= u32(weight == FORCED || passes(weight, block, bar)) << (8u * (block % 4u));
        }
        keep[index * (call.width / 4u) + word] = bytes;
    }
}
#endif

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    run(group.y * grid.x + group.x, thread);
}
