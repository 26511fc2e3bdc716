// What the backward pass needs to know of each row, worked out once ahead of the main kernels.

struct Terms {
    // A weight is 2 to the power of `(score - top) * call.unit * LOG2_E - excess`.
    top: f32,
    excess: f32,
    // What the softmax takes from each weight's gradient.
    delta: f32,
    // 1 where the LSE is so large that the row has to be summed again.
    is_large: u32,
}

// It is writable everywhere, since the workspace's other parts are written meanwhile.
@group(0) @binding(terms_BINDING) var<storage, read_write> terms: array<Terms>;

fn terms_index(item: Item, row: u32) -> u32 {
    return row_address(call.terms, rows_origin(call.terms, item), row) / 16u;
}

fn weigh_again(score: vec4<f32>, top: vec4<f32>, excess: vec4<f32>) -> vec4<f32> {
    let exponent = (score - top) * (call.unit * LOG2_E) - excess;
    // Rounding must not lift a huge score's weight above 1.
    return exp2(select(exponent, vec4(0.0), exponent > vec4(0.0)));
}

// A sink's logit, in the scores' unit.
fn sink_score(head: u32) -> f32 {
    return min(head_value(call.sinks, 0u, head) * call.per_unit, -LOWEST);
}
