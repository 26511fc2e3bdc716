// What the backward pass needs to know of each row, worked out once ahead of the main kernels.

struct alignas(16) RowTerms {
    // A weight is `exp((score - lse) - excess)`. `lse` is +inf for a row with no weight.
    float lse, excess;
    // What the softmax takes from each weight's gradient, and the row's share of the sink's.
    float delta, d_sink;
};

// This mirrors `backward/mod.rs`.
struct Gradients {
    Tensor d_out, d_lse, dq, dk, dv, terms;
    void* sums;
    u32* largest;
    int summing, padding;
};

constexpr int ROW_WARPS = 8;

// The dot product of two rows, by a whole warp.
template <int SIZE>
DEVICE float warp_dot(const Input* a, i64 a_stride, const Input* b, i64 b_stride) {
    float sum = 0.0f;
    for (int feature = lane(); feature < SIZE; feature += 32) {
        sum += widen(a[feature * a_stride]) * widen(b[feature * b_stride]);
    }
    return warp_sum(sum);
}

// Whether the sequence, the band and, where it `is_masked`, the mask keep a score.
DEVICE bool is_kept(const Params& p, const Expression& expression, At at, bool is_masked) {
    const bool is_inside = (at.row < at.qlen) & (at.kv < at.kvlen) & (at.kv - at.q >= p.lower) & (at.kv - at.q <= p.upper);
    return is_masked ? is_inside & EVALUATE(mask, 0.0f, at) : is_inside;
}

// The log of the sum that a large LSE has lost, from the row's scores. Each lane takes its own keys.
DEVICE float excess_over(float lse, const Params& p, const Expression& expression, const Item& item, Row row) {
    const Input *q = row.in<Input>(p.q, item), *k = first_key(p.k, p, item);
    Mass mass{-INF, 0.0f};
    const auto add = [&](float score) {
        const Mass term{score - lse, 1.0f};
        const float top = fmaxf(mass.peak, term.peak);
        if (term.peak != -INF) mass = {top, mass.under(top) + term.under(top)};
    };
    if (p.sinks.data && lane() == 0) add(sink_logit(p, row.head));

    TileCursor cursor(p, item);
    for (int step = 0; step < item.tiles; ++step) {
        const int tile_key = cursor.next();
        for (int key = tile_key + lane(); key < tile_key + KEYS; key += 32) {
            const At at = row.at(p, item, key);
            if (!is_kept(p, expression, at, cursor.is_masked())) continue;
            float dot = 0.0f;
            for (int feature = 0; feature < HEAD_SIZE; ++feature) {
                dot += widen(q[feature * p.q.stride[3]]) * widen(k[key * p.k.stride[2] + feature * p.k.stride[3]]);
            }
            add(EVALUATE(score, dot * p.scale, at));
        }
    }
    const float top = warp_max(mass.peak), sum = warp_sum(mass.under(top));
    return sum == 0.0f ? 0.0f : top + logf(sum);
}

// One block takes the rows of one item, a warp for each at a time.
extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS)
prepare_rows(const Params p, const __grid_constant__ Expression expression, const Gradients g) {
    const Item item = p.items[blockIdx.x];
    for (int tile_row = threadIdx.x / 32; tile_row < ROWS; tile_row += ROW_WARPS) {
        const Row row(p, item, tile_row);
        if (!row.is_stored(item)) return;
        RowTerms terms{INF, 0.0f, 0.0f, 0.0f};
        const float lse = row.is_used(item) ? *row.in<float>(p.lse, item) : -INF;
        if (lse != -INF) {
            terms.lse = lse;
            terms.delta = warp_dot<VALUE_SIZE>(row.in<Input>(g.d_out, item), g.d_out.stride[3],
                                               row.in<Input>(p.out, item), p.out.stride[3]);
            if (g.d_lse.data) terms.delta -= *row.in<float>(g.d_lse, item);
            if (fabsf(lse) >= LARGE_LSE) terms.excess = excess_over(lse, p, expression, item, row);
            if (p.sinks.data) terms.d_sink = -expf(sink_logit(p, row.head) - lse - terms.excess) * terms.delta;
        }
        if (lane() == 0) *row.in<RowTerms>(g.terms, item) = terms;
    }
}
