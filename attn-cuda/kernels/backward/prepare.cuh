// Works out each row's `RowTerms`, once, ahead of the main kernels.

constexpr int PREPARE_THREADS = 256, LANES_A_ROW = 8;

// The dot product of a row's output and its gradient. The whole warp calls this.
DEVICE float output_dot(const Params& p, const Gradients& g, const Item& item, int row) {
    constexpr int WIDTH = IS_VECTORISED ? 16 / sizeof(Input) : 1;
    struct alignas(WIDTH * sizeof(Input)) Chunk { Input elements[WIDTH]; };
    const Input *out = result_row<Input>(p.out, item, row), *d_out = result_row<Input>(g.d_out, item, row);
    float sum = 0.0f;
#pragma unroll 4
    for (int first = 0; first < VALUE_SIZE; first += WIDTH * LANES_A_ROW) {
        const int feature = first + WIDTH * (lane() % LANES_A_ROW);
        if (row >= item.q_len || feature >= VALUE_SIZE) continue;
        const Chunk a = *reinterpret_cast<const Chunk*>(out + feature * p.out.stride[3]);
        const Chunk b = *reinterpret_cast<const Chunk*>(d_out + feature * g.d_out.stride[3]);
        UNROLL for (int n = 0; n < WIDTH; ++n) sum += widen(a.elements[n]) * widen(b.elements[n]);
    }
    UNROLL for (int step = 1; step < LANES_A_ROW; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    return sum;
}

// The log of the sum that a large LSE has lost, from the row's scores. Each lane takes its own keys.
DEVICE float excess_over(float lse, const Params& p, const Expression& expression, const Item& item, int row) {
    const Input* q = query_row<Input>(p.q, item, row);
    Mass mass{-INF, 0.0f};
    const auto add = [&](float score) {
        const Mass term{score - lse, 1.0f};
        const float top = fmaxf(mass.peak, term.peak);
        if (term.peak != -INF) mass = {top, mass.under(top) + term.under(top)};
    };
    if (p.sinks.data && lane() == 0) add(sink_logit(p, item.head));

    TileCursor cursor(p, item);
    for (int step = 0; step < item.tiles; ++step) {
        const int tile_key = cursor.next();
#pragma unroll 1
        for (int key = tile_key + lane(); key < tile_key + KEYS; key += 32) {
            const At at = place(p, item, row, key);
            if (!is_kept(p, expression, at, cursor.is_masked())) continue;
            const Input* k = key_row(p.k, p, item, key);
            float dot = 0.0f;
#pragma unroll 4
            for (int feature = 0; feature < HEAD_SIZE; ++feature) {
                dot += widen(q[feature * p.q.stride[3]]) * widen(k[feature * p.k.stride[3]]);
            }
            add(EVALUATE(score, dot * p.scale, at));
        }
    }
    const float top = warp_max(mass.peak), sum = warp_sum(mass.under(top));
    return sum == 0.0f ? 0.0f : top + logf(sum);
}

// One block takes the rows of one item.
extern "C" __global__ void __launch_bounds__(PREPARE_THREADS)
prepare_rows(const Params p, const __grid_constant__ Expression expression, const Gradients g) {
    const Item item = listed_item(p, blockIdx.x);
    for (int first = 0; first < ROWS; first += PREPARE_THREADS / LANES_A_ROW) {
        const int tile_row = first + threadIdx.x / LANES_A_ROW;
        const int row = tile_row < ROWS ? item.row + tile_row : item.rows;
        const float lse = row < item.q_len ? *result_row<float>(p.lse, item, row) : -INF;
        const float dot = output_dot(p, g, item, row);

        const bool is_large = lse != -INF && fabsf(lse) >= LARGE_LSE;
        const bool is_leader = lane() % LANES_A_ROW == 0;
        float excess = 0.0f;
        for (u32 large = __ballot_sync(ALL_LANES, is_large && is_leader); large; large &= large - 1) {
            const int leader = __ffs(large) - 1;
            const float found = excess_over(__shfl_sync(ALL_LANES, lse, leader), p, expression, item,
                                            __shfl_sync(ALL_LANES, row, leader));
            if (lane() == leader) excess = found, atomicOr(g.has_large_lse, 1);
        }
        if (!is_leader || row >= item.rows) continue;

        RowTerms terms{0.0f, -INF, 0.0f, 0.0f};
        if (lse != -INF) {
            // wgmma's 16-bit weights can afford the rounding that saves them a subtraction.
            const bool has_base = !IS_WGMMA || is_large;
            terms.base = has_base ? lse : 0.0f;
            terms.shift = -LOG2_E * (has_base ? excess : lse);
            terms.delta = dot - (g.d_lse.data ? *result_row<float>(g.d_lse, item, row) : 0.0f);
            if (p.sinks.data) terms.d_sink = -expf(sink_logit(p, item.head) - lse - excess) * terms.delta;
        }
        *query_row<RowTerms>(g.terms, item, row) = terms;
    }
}
