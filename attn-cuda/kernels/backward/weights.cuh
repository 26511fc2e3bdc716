// The backward pass at one score.
//
// It runs as two kernels of one shape, so that no block adds to another's rows. One holds a tile of
// queries, streams the keys, and gives dQ. The other holds a tile of keys, streams the folded rows
// of their group, and gives dK and dV. Its item's `row` is the first key, and its tiles are of rows.

struct ScoreGradient {
    // The factors of d_out in dV, and of the query in dK and the key in dQ, before the scale.
    float weight, slope;
};

// From the dot products of the query with the key, and of d_out with the value. One kernel
// `adds_terms` to the gradients of the tensors that the score reads.
DEVICE ScoreGradient differentiate(const Params& p, const Expression& expression, const Gradients& g, At at,
                                   RowTerms terms, float dot, float d_weight, bool is_kept, bool adds_terms) {
    const float scaled = dot * p.scale, score = EVALUATE(score, scaled, at);
    // Rounding must not lift a huge score's weight above 1.
    const float exponent = (score - terms.lse) - terms.excess;
    float weight = fast_exp2((exponent > 0.0f ? 0.0f : exponent) * LOG2_E);
    if (!is_kept || (HAS_SCORE && (score == -INF || terms.lse == INF))) weight = 0.0f;

    const float kept = !HAS_DROPOUT ? 1.0f : EVALUATE(dropout, 0.0f, at) ? p.dropout_factor : 0.0f;
    const float d_score = weight * (kept * d_weight - terms.delta);
    if (adds_terms && weight != 0.0f) {
        expression.for_each_load(scaled, at, [&](i64 element, float slope) { add_term(g, element, d_score * slope); });
    }
    return {weight * kept, HAS_SCORE && weight == 0.0f ? 0.0f : d_score * EVALUATE(slope, scaled, at)};
}

DEVICE Output* key_row(const Tensor& tensor, const Params& p, const Item& item, int key) {
    return tensor.at<Output>(item.kv_batch, u32(item.head) / p.group, item.kv_start + key);
}

#define BACKWARD_KERNEL(name, HOLDS_KEYS) \
    extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) \
    name(const Params p, const __grid_constant__ Expression expression, const Gradients g) { \
        Item item = p.items[blockIdx.x]; \
        const int first_key = HOLDS_KEYS ? item.row : 0; \
        item.row -= first_key; \
        backward<HOLDS_KEYS>(p, expression, g, item, first_key); \
    }
