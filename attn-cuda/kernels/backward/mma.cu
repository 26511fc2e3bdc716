// The backward pass on mma.sync. A block holds `ROWS` queries or keys, 16 for each warp, and streams
// the others in tiles of `KEYS`. Where the gradients are too wide for the registers, `SLICES` blocks
// share the same rows, each with its own features.

constexpr int HEAD_SLICE = round_up(ceil_div(HEAD_SIZE, SLICES), 16);
constexpr int VALUE_SLICE = round_up(ceil_div(VALUE_SIZE, SLICES), 16);
constexpr int HEAD_PITCH = pitch_of(SLICES * HEAD_SLICE), VALUE_PITCH = pitch_of(SLICES * VALUE_SLICE);

// Queries and their d_out, or keys and their values.
template <int N> struct Tile {
    char heads[N][HEAD_PITCH], values[N][VALUE_PITCH];
    RowTerms terms[N];

    DEVICE void copy_queries(const Params& p, const Gradients& g, const Item& item, int first) {
        copy_tile<N, HEAD_SIZE, HEAD_PITCH>(heads[0], query_row<Input>(p.q, item, 0), p.q, first, item.q_len);
        copy_tile<N, VALUE_SIZE, VALUE_PITCH>(values[0], result_row<Input>(g.d_out, item, 0), g.d_out, first,
                                              item.q_len);
        for (int n = threadIdx.x; n < N; n += THREADS) {
            copy_chunk(terms + n, query_row<RowTerms>(g.terms, item, first + n), first + n < item.q_len);
        }
    }

    DEVICE void copy_keys(const Params& p, const Item& item, int first) {
        copy_tile<N, HEAD_SIZE, HEAD_PITCH>(heads[0], key_row(p.k, p, item, 0), p.k, first, item.kv_len);
        copy_tile<N, VALUE_SIZE, VALUE_PITCH>(values[0], key_row(p.v, p, item, 0), p.v, first, item.kv_len);
    }
};

struct Shared {
    Tile<ROWS> held;
    Tile<KEYS> streamed[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Sums { float head[1][HEAD_SLICE / 2], value[1][VALUE_SLICE / 2]; };

DEVICE void add_tiles(Sums& sums, Shared& shared, const Params& p, const Expression& expression,
                      const Gradients& g, const Item& item, int warp_row) {
    TileCursor copied(p, item), cursor = copied;
    const auto copy_step = [&](int step) {
        Tile<KEYS>& tile = shared.streamed[step % STAGES];
        if (step < item.tiles && HOLDS_KEYS) tile.copy_queries(p, g, item, copied.next());
        else if (step < item.tiles) tile.copy_keys(p, item, copied.next());
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) copy_step(step);

    for (int step = 0; step < item.tiles; ++step) {
        await_step(step, copy_step);
        const Tile<KEYS>& tile = shared.streamed[step % STAGES];
        const int first = cursor.next();

        // A score by its place in the tile, and by its index in the fragment.
        const auto at = [&](int held, int streamed) { return place(p, item, item.row + held, first + streamed); };
        const auto held_of = [&](int i) { return warp_row + lane() / 4 + 8 * row_of(i); };
        const auto streamed_of = [&](int i) { return 2 * (lane() % 4) + column_of(i); };

        // The band keeps everything if it keeps the corners.
        u32 hidden = 0;
        const At corner = at(warp_row + lane() % 2 * 15, lane() / 2 % 2 * (KEYS - 1));
        if (cursor.is_masked() || !__all_sync(ALL_LANES, is_kept(p, expression, corner, false))) {
            UNROLL for (int i = 0; i < SCORES; ++i) {
                hidden |= u32(!is_kept(p, expression, at(held_of(i), streamed_of(i)), cursor.is_masked())) << i;
            }
            if (__all_sync(ALL_LANES, __popc(hidden) == SCORES)) continue;
        }

        // The dot products become the slopes, and the weights' gradients the weights.
        float slopes[1][SCORES]{}, weights[1][SCORES]{};
        multiply_keys<HEAD_SIZE, HEAD_PITCH>(slopes, shared_address(shared.held.heads[warp_row]),
                                             shared_address(tile.heads));
        multiply_keys<VALUE_SIZE, VALUE_PITCH>(weights, shared_address(shared.held.values[warp_row]),
                                               shared_address(tile.values));
        UNROLL for (int i = 0; i < SCORES; ++i) {
            const RowTerms terms = HOLDS_KEYS ? tile.terms[streamed_of(i)] : shared.held.terms[held_of(i)];
            const ScoreGradient factors =
                differentiate(p, expression, g, at(held_of(i), streamed_of(i)), terms, slopes[0][i],
                              weights[0][i], !(hidden >> i & 1), blockIdx.y == 0);
            slopes[0][i] = factors.slope;
            weights[0][i] = factors.weight;
        }
        const auto slice = [](const void* rows, int size) { return static_cast<const Weight*>(rows) + size * blockIdx.y; };
        multiply_values<HEAD_PITCH>(sums.head, slopes, slice(tile.heads, HEAD_SLICE));
        if (GIVES_DV) multiply_values<VALUE_PITCH>(sums.value, weights, slice(tile.values, VALUE_SLICE));
    }
    await_all_copies();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
backward(const Params p, const __grid_constant__ Expression expression, const Gradients g) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp_row = 16 * uniform(threadIdx.x / 32);

    Item item = listed_item(p, blockIdx.x);
    if (item.tiles > 0 || item.partial != NO_PARTIAL) {
        if (HOLDS_KEYS) shared.held.copy_keys(p, item, item.row);
        else shared.held.copy_queries(p, g, item, item.row);
    }
    Sums sums{};
    for (;; item = listed_item(p, item.partial)) {
        add_tiles(sums, shared, p, expression, g, item, warp_row);
        if (!HOLDS_KEYS || item.partial == NO_PARTIAL) break;
        __syncthreads();
    }

    UNROLL for (int r = 0; r < 2; ++r) {
        const int held = item.row + warp_row + lane() / 4 + 8 * r;
        store_row<HEAD_SIZE>(d_head_row(p, g, item, held), d_head_stride(g), sums.head[0], r, p.scale,
                             HEAD_SLICE * blockIdx.y, is_stored(item, held));
        if (!GIVES_DV) continue;
        store_row<VALUE_SIZE>(key_row(g.dv, p, item, held), g.dv.stride[3], sums.value[0], r, 1.0f,
                              VALUE_SLICE * blockIdx.y, is_stored(item, held));
    }
}
