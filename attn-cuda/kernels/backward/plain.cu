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

template <bool HOLDS_KEYS>
DEVICE void backward(const Params& p, const Expression& expression, const Gradients& g, const Item& item, int first_key) {
    for (int held = threadIdx.x / 32; held < ROWS; held += WARPS) {
        if (HOLDS_KEYS ? first_key + held >= item.kv_len : !Row(p, item, held).is_stored(item)) return;
        RowSum<HEAD_SIZE> d_held;
        RowSum<VALUE_SIZE> d_value;

        TileCursor cursor(p, item);
        for (int step = 0; step < item.tiles; ++step) {
            // Summed by tile first, so that long rows lose less.
            RowSum<HEAD_SIZE> tile_held;
            RowSum<VALUE_SIZE> tile_value;
            const int first = cursor.next();
#pragma unroll 1
            for (int streamed = first; streamed < first + KEYS; ++streamed) {
                const Row row(p, item, HOLDS_KEYS ? streamed : held);
                const At at = row.at(p, item, HOLDS_KEYS ? first_key + held : streamed);
                if (!is_kept(p, expression, at, cursor.is_masked())) continue;
                const Input *q = row.in<Input>(p.q, item), *d_out = row.in<Input>(g.d_out, item);
                const Input *k = key_row(p.k, p, item, at.kv), *v = key_row(p.v, p, item, at.kv);
                const float dot = warp_dot<HEAD_SIZE>(q, p.q.stride[3], k, p.k.stride[3]);
                const float d_weight = warp_dot<VALUE_SIZE>(d_out, g.d_out.stride[3], v, p.v.stride[3]);
                const ScoreGradient factors = differentiate(p, expression, g, at, *row.in<RowTerms>(g.terms, item),
                                                            dot, d_weight, true, !HOLDS_KEYS && lane() == 0);
                tile_held.add(factors.slope, HOLDS_KEYS ? q : k, HOLDS_KEYS ? p.q.stride[3] : p.k.stride[3]);
                if (HOLDS_KEYS) tile_value.add(factors.weight, d_out, g.d_out.stride[3]);
            }
            d_held.add(tile_held);
            d_value.add(tile_value);
        }

        if (HOLDS_KEYS) {
            d_held.write(key_row(g.dk, p, item, first_key + held), g.dk.stride[3], p.scale);
            d_value.write(key_row(g.dv, p, item, first_key + held), g.dv.stride[3], 1.0f);
        } else {
            d_held.write(Row(p, item, held).in<Output>(g.dq, item), g.dq.stride[3], p.scale);
        }
    }
}

BACKWARD_KERNEL(backward_queries, false)
BACKWARD_KERNEL(backward_keys, true)
