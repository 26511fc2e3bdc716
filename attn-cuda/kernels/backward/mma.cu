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
    Row rows[N];

    DEVICE void copy_queries(const Params& p, const Gradients& g, const Item& item, int first) {
#pragma unroll 2
        for (int n = threadIdx.x / 8; n < N; n += ROWS_AT_ONCE) {
            const Row row(p, item, first + n);
            const bool exists = row.is_used(item);
            copy_row<HEAD_SIZE, HEAD_PITCH>(heads[n], row.in<Input>(p.q, item), p.q.stride[3], exists);
            copy_row<VALUE_SIZE, VALUE_PITCH>(values[n], row.in<Input>(g.d_out, item), g.d_out.stride[3], exists);
            if (threadIdx.x % 8 > 0) continue;
            copy_chunk(terms + n, row.in<RowTerms>(g.terms, item), exists);
            rows[n] = row;
        }
    }

    DEVICE void copy_keys(const Params& p, const Item& item, int first) {
        copy_tile<N, HEAD_SIZE, HEAD_PITCH>(heads[0], first_key(p.k, p, item), p.k, first, item.kv_len);
        copy_tile<N, VALUE_SIZE, VALUE_PITCH>(values[0], first_key(p.v, p, item), p.v, first, item.kv_len);
    }
};

struct Shared {
    Tile<ROWS> held;
    Tile<KEYS> streamed[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Writes row `r` of a fragment to this block's slice of the features.
template <int SIZE, int N>
DEVICE void write_slice(Output* target, i64 stride, const float (&sums)[N], int r, float factor) {
    UNROLL for (int i = 2 * r; i < N; i += 4) {
        const int feature = 2 * N * blockIdx.y + 2 * (lane() % 4) + column_of(i);
        if constexpr (IS_VECTORISED && sizeof(Output) == 2) {
            if (feature < SIZE) *reinterpret_cast<u32*>(target + feature) = pack<Output>(sums[i] * factor, sums[i + 1] * factor);
        } else {
            if (feature < SIZE) target[feature * stride] = narrow<Output>(sums[i] * factor);
            if (feature + 1 < SIZE) target[(feature + 1) * stride] = narrow<Output>(sums[i + 1] * factor);
        }
    }
}

template <bool HOLDS_KEYS>
DEVICE void backward(const Params& p, const Expression& expression, const Gradients& g, const Item& item, int first_key) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp_row = 16 * uniform(threadIdx.x / 32);

    // Start the copies of the held rows and the first tiles.
    if (HOLDS_KEYS) shared.held.copy_keys(p, item, first_key);
    else shared.held.copy_queries(p, g, item, 0);
    TileCursor copied(p, item), cursor = copied;
    const auto copy_step = [&](int step) {
        if (step < item.tiles && HOLDS_KEYS) shared.streamed[step % STAGES].copy_queries(p, g, item, copied.next());
        else if (step < item.tiles) shared.streamed[step % STAGES].copy_keys(p, item, copied.next());
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) copy_step(step);

    float d_held[1][HEAD_SLICE / 2]{}, d_value[1][VALUE_SLICE / 2]{};
    for (int step = 0; step < item.tiles; ++step) {
        await_step(step, copy_step);
        const Tile<KEYS>& tile = shared.streamed[step % STAGES];
        const int first = cursor.next();

        // A score by its place in the warp's part of the tile, and by its index in the fragment.
        const auto at_place = [&](int held, int streamed) {
            return HOLDS_KEYS ? tile.rows[streamed].at(p, item, first_key + held)
                              : shared.held.rows[held].at(p, item, first + streamed);
        };
        const auto held_of = [&](int i) { return warp_row + lane() / 4 + 8 * row_of(i); };
        const auto streamed_of = [&](int i) { return 2 * (lane() % 4) + column_of(i); };

        // The band keeps everything if it keeps the corners.
        u32 hidden = 0;
        const At corner = at_place(warp_row + lane() % 2 * 15, lane() / 2 % 2 * (KEYS - 1));
        if (cursor.is_masked() || !__all_sync(ALL_LANES, is_kept(p, expression, corner, false))) {
            UNROLL for (int i = 0; i < SCORES; ++i) {
                hidden |= u32(!is_kept(p, expression, at_place(held_of(i), streamed_of(i)), cursor.is_masked())) << i;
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
                differentiate(p, expression, g, at_place(held_of(i), streamed_of(i)), terms, slopes[0][i],
                              weights[0][i], !(hidden >> i & 1), !HOLDS_KEYS && blockIdx.y == 0);
            slopes[0][i] = factors.slope;
            weights[0][i] = factors.weight;
        }
        multiply_values<HEAD_PITCH>(d_held, slopes, reinterpret_cast<const Weight*>(tile.heads) + HEAD_SLICE * blockIdx.y);
        if (!HOLDS_KEYS) continue;
        multiply_values<VALUE_PITCH>(d_value, weights, reinterpret_cast<const Weight*>(tile.values) + VALUE_SLICE * blockIdx.y);
    }

    await_all_copies();
    UNROLL for (int r = 0; r < 2; ++r) {
        const int held = warp_row + lane() / 4 + 8 * r;
        const Row row(p, item, held);
        if (HOLDS_KEYS && first_key + held < item.kv_len) {
            write_slice<HEAD_SIZE>(key_row(g.dk, p, item, first_key + held), g.dk.stride[3], d_held[0], r, p.scale);
            write_slice<VALUE_SIZE>(key_row(g.dv, p, item, first_key + held), g.dv.stride[3], d_value[0], r, 1.0f);
        } else if (!HOLDS_KEYS && row.is_stored(item)) {
            write_slice<HEAD_SIZE>(row.in<Output>(g.dq, item), g.dq.stride[3], d_held[0], r, p.scale);
        }
    }
}

BACKWARD_KERNEL(backward_queries, false)
BACKWARD_KERNEL(backward_keys, true)
