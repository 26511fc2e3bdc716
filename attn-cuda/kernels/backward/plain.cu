// The backward pass with no tensor cores and no shared memory, for any card and head size. A warp
// takes one query or key at a time, and a lane every 32nd feature of its gradients.

template <int SIZE> struct RowSum {
    float values[ceil_div(SIZE, 32)]{};

    DEVICE void add(float factor, const Input* row, i64 stride) {
        UNROLL for (int n = 0; n < ceil_div(SIZE, 32); ++n) {
            values[n] += factor * widen(row[min(32 * n + lane(), SIZE - 1) * stride]);
        }
    }

    DEVICE void add(const RowSum& other) {
        UNROLL for (int n = 0; n < ceil_div(SIZE, 32); ++n) values[n] += other.values[n];
    }

    DEVICE void write(Output* row, i64 stride, float factor) const {
        UNROLL for (int n = 0; n < ceil_div(SIZE, 32); ++n) {
            if (32 * n + lane() < SIZE) row[(32 * n + lane()) * stride] = narrow<Output>(values[n] * factor);
        }
    }
};

// The dot product of two rows, by a whole warp.
template <int SIZE> DEVICE float warp_dot(const Input* a, i64 a_stride, const Input* b, i64 b_stride) {
    float sum = 0.0f;
    for (int feature = lane(); feature < SIZE; feature += 32) {
        sum += widen(a[feature * a_stride]) * widen(b[feature * b_stride]);
    }
    return warp_sum(sum);
}

struct Sums {
    RowSum<HEAD_SIZE> head;
    RowSum<VALUE_SIZE> value;
};

DEVICE Sums sum_tile(const Params& p, const Expression& expression, const Gradients& g, const Item& item,
                     int held, int first, bool is_masked) {
    Sums sums;
#pragma unroll 1
    for (int streamed = first; streamed < first + KEYS; ++streamed) {
        const At at = place(p, item, held, streamed);
        if (!is_kept(p, expression, at, is_masked)) continue;
        const Input *q = query_row<Input>(p.q, item, at.row), *d_out = result_row<Input>(g.d_out, item, at.row);
        const Input *k = key_row(p.k, p, item, at.kv), *v = key_row(p.v, p, item, at.kv);
        const float dot = warp_dot<HEAD_SIZE>(q, p.q.stride[3], k, p.k.stride[3]);
        const float d_weight = warp_dot<VALUE_SIZE>(d_out, g.d_out.stride[3], v, p.v.stride[3]);
        const RowTerms terms = *query_row<RowTerms>(g.terms, item, at.row);
        const ScoreGradient factors = differentiate(p, expression, g, at, terms, dot, d_weight, true, lane() == 0);
        sums.head.add(factors.slope, HOLDS_KEYS ? q : k, HOLDS_KEYS ? p.q.stride[3] : p.k.stride[3]);
        if (GIVES_DV) sums.value.add(factors.weight, d_out, g.d_out.stride[3]);
    }
    return sums;
}

static_assert(ROWS == WARPS);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
backward(const Params p, const __grid_constant__ Expression expression, const Gradients g) {
    Item item = listed_item(p, blockIdx.x);
    const int held = item.row + threadIdx.x / 32;
    if (!is_stored(item, held)) return;

    Sums sums;
    for (;; item = listed_item(p, item.partial)) {
        TileCursor cursor(p, item);
        for (int step = 0; step < item.tiles; ++step) {
            // Summed by tile first, so that long rows lose less.
            const int first = cursor.next();
            const Sums tile = sum_tile(p, expression, g, item, held, first, cursor.is_masked());
            sums.head.add(tile.head);
            sums.value.add(tile.value);
        }
        if (item.partial == NO_PARTIAL) break;
    }
    sums.head.write(d_head_row(p, g, item, held), d_head_stride(g), p.scale);
    if (GIVES_DV) sums.value.write(key_row(g.dv, p, item, held), g.dv.stride[3], 1.0f);
}
