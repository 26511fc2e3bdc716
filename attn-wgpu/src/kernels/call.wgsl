// What every kernel is told about its dispatch.

// Addresses count bytes from the start of a binding, and wrap. So strides may be negative, and the
// origin may lie outside the part of the tensor that is bound.
struct Tensor {
    strides: vec4<u32>,
    last: vec4<i32>,
    origin: u32,
    dtype: u32,
}

// This mirrors `launch/header.rs`.
struct Call {
    // The words of the table at which the dispatch's records start, and their runs or other lists.
    first_record: u32,
    first_run: u32,
    folded_heads: u32,
    // Added to a bound, it keeps a loop from being unrolled.
    zero: u32,
    // Settings that each kernel reads in its own way.
    own: vec4<u32>,
    // WGSL has no way to spell -inf.
    hidden: f32,
    group_size: u32,
    value_size: u32,
    page_size: u32,
    lower: i32,
    upper: i32,
    scale: f32,
    // What the softmax still has to multiply its inputs by, and the inverse.
    unit: f32,
    per_unit: f32,
    dropout_factor: f32,
    // Where the table lists each head's place in the output, or `NONE` if all are active.
    first_out_head: u32,
    BOUND_TENSORS
    sinks: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    tensors: array<Tensor, EXPRESSION_TENSORS>,
    // The expressions' parameters, and where their tables lie.
    words: array<vec4<u32>, EXPRESSION_QUADS>,
}

@group(0) @binding(0) var<uniform> call: Call;
// Page ids, records, runs, expression tables, and the tensors that have no binding of their own.
@group(0) @binding(1) var<storage, read> table: array<u32>;

const NONE = 0xffffffffu;
// Where a row's maximum starts. It is finite, so that subtracting it from -inf gives no NaN.
const LOWEST = -0x1.fffffep+127f;

fn address(tensor: Tensor, index: vec4<u32>) -> u32 {
    let steps = tensor.strides * index;
    return tensor.origin + steps.x + steps.y + steps.z + steps.w;
}

fn features_of(tensor: Tensor) -> u32 {
    return u32(tensor.last.w) + 1u;
}

// One of the four quads of a workgroup's record.
fn record_quad(record: u32, quad: u32) -> vec4<u32> {
    let at = call.first_record + 16u * record + 4u * quad;
    return vec4(table[at], table[at + 1u], table[at + 2u], table[at + 3u]);
}

fn call_word(index: u32) -> u32 { return call.words[index / 4u][index % 4u]; }

// `place` is the word that holds the table's start, and the next one holds its last index.
fn table_entry(place: u32, index: i32) -> u32 {
    return table[call_word(place) + min(u32(max(index, 0)), call_word(place + 1u))];
}

fn clamped_address(tensor: Tensor, index: vec4<i32>) -> u32 {
    return address(tensor, vec4<u32>(clamp(index, vec4(0), tensor.last)));
}

// The sink or scale of one head. These tensors are always in the table.
fn head_value(tensor: Tensor, sequence: u32, head: u32) -> f32 {
    let at = address(tensor, vec4(sequence, head, 0u, 0u));
    return float_in(table[at / 4u], at, tensor.dtype);
}
