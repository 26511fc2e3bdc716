// The forward pass on mma.sync, for sm_80 and later. One block takes one item, and copies key
// tiles `STAGES - 1` ahead of the one it works on. Where the values are too wide for one warp's
// registers, `VALUE_WARPS` warps share the same rows.

constexpr int WARP_FEATURES = round_up(ceil_div(VALUE_SIZE, VALUE_WARPS), 16);
constexpr int HEAD_PITCH = pitch_of(HEAD_SIZE), VALUE_PITCH = pitch_of(VALUE_WARPS * WARP_FEATURES);
constexpr int FRAGMENTS = ROWS * VALUE_WARPS / WARPS / 16;
constexpr int OUTPUTS = WARP_FEATURES / 2;

constexpr int Q_BYTES = ROWS * HEAD_PITCH, K_BYTES = KEYS * HEAD_PITCH;
constexpr int STAGE_BYTES = K_BYTES + KEYS * VALUE_PITCH;
static_assert(Q_BYTES + STAGES * STAGE_BYTES == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
forward(const Params p, const __grid_constant__ Expression expression) {
    extern __shared__ uint4 shared[];
    char *queries = reinterpret_cast<char*>(shared), *stages = queries + Q_BYTES;
    const Item item = find_item(p, blockIdx.x);
    const int warp = uniform(threadIdx.x / 32);
    const int first_row = warp / VALUE_WARPS * 16 * FRAGMENTS;
    const int first_feature = warp % VALUE_WARPS * WARP_FEATURES;

    // Start the copies of the queries and the first tiles.
    for (int tile_row = threadIdx.x / 8; tile_row < ROWS; tile_row += ROWS_AT_ONCE) {
        const Row row(p, item, tile_row);
        copy_row<HEAD_SIZE, HEAD_PITCH>(queries + tile_row * HEAD_PITCH, row.in<Input>(p.q, item),
                                        p.q.stride[3], row.is_used(item));
    }
    const Input *k = first_key(p.k, p, item), *v = first_key(p.v, p, item);
    TileCursor copied(p, item), cursor = copied;
    const auto copy_step = [&](int step) {
        if (step < item.tiles) {
            char* stage = stages + step % STAGES * STAGE_BYTES;
            const int tile_key = copied.next();
            copy_tile<KEYS, HEAD_SIZE, HEAD_PITCH>(stage, k, p.k, tile_key, item.kv_len);
            copy_tile<KEYS, VALUE_SIZE, VALUE_PITCH>(stage + K_BYTES, v, p.v, tile_key, item.kv_len);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) copy_step(step);

    Softmax softmax[FRAGMENTS];
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) softmax[f].start(p, expression, item, first_row + 16 * f);
    const KeyRange seen = keys_seen(p, item, first_row, 16 * FRAGMENTS);
    float out[FRAGMENTS][OUTPUTS]{};

    for (int step = 0; step < item.tiles; ++step) {
        await_step(step, copy_step);
        const int tile_key = cursor.next();
        if (tile_key >= seen.end || tile_key + KEYS <= seen.start) continue;
        const char* stage = stages + step % STAGES * STAGE_BYTES;

        float s[FRAGMENTS][SCORES]{};
        multiply_keys<HEAD_SIZE, HEAD_PITCH>(s, shared_address(queries) + first_row * HEAD_PITCH,
                                             shared_address(stage));
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            softmax[f].change_and_mask(s[f], p, expression, item, tile_key, cursor.is_masked());
            softmax[f].track_peaks(s[f]);
            softmax[f].rescale(out[f]);
        }
        // With no branch between them, these are scheduled among the products that follow.
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            softmax[f].exponentiate(s[f]);
            softmax[f].drop_out(s[f], p, expression, item, tile_key);
        }
        multiply_values<VALUE_PITCH>(out, s, reinterpret_cast<const Weight*>(stage + K_BYTES) + first_feature);
    }

    await_all_copies();
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        store_rows(p, item, softmax[f], out[f], first_row + 16 * f, first_feature);
    }
}
