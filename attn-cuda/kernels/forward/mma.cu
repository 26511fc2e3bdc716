// The forward pass on mma.sync, for sm_80 and later. One block takes one item, and copies key
// tiles `STAGES - 1` ahead of the one it works on. Where the values are too wide for one warp's
// registers, `VALUE_WARPS` warps share the same rows.

constexpr int WARP_FEATURES = round_up(ceil_div(VALUE_SIZE, VALUE_WARPS), 16);
constexpr int HEAD_PITCH = pitch_of(HEAD_SIZE), VALUE_PITCH = pitch_of(VALUE_WARPS * WARP_FEATURES);
constexpr int FRAGMENTS = ROWS * VALUE_WARPS / WARPS / 16;
constexpr int OUTPUTS = WARP_FEATURES / 2;

constexpr int Q_BYTES = ROWS * HEAD_PITCH, K_BYTES = KEYS * HEAD_PITCH;
constexpr int SCALES_AT = K_BYTES + KEYS * VALUE_PITCH, STAGE_BYTES = SCALES_AT + (IS_QUANTISED ? 8 * KEYS : 0);
static_assert(Q_BYTES + STAGES * STAGE_BYTES == SHARED_BYTES);

// Copies a tile of paged or quantised keys and values, each of whose rows is found by itself.
DEVICE void copy_cached_tile(char* stage, const Params& p, const Item& item, int tile_key) {
    constexpr int PASSES = ceil_div(KEYS, ROWS_AT_ONCE), UNROLLED_PASSES = IS_VECTORISED ? PASSES : 1;
    const int kv_head = u32(item.head) / p.group;
#pragma unroll UNROLLED_PASSES
    for (int pass = 0; pass < PASSES; ++pass) {
        const int key = pass * ROWS_AT_ONCE + threadIdx.x / 8, which = threadIdx.x % 8;
        if (KEYS % ROWS_AT_ONCE != 0 && key >= KEYS) continue;
        const bool exists = tile_key + key < item.kv_len;
        const KeyPlace place = locate(p, item, exists ? tile_key + key : tile_key);
        copy_row<HEAD_SIZE, HEAD_PITCH>(stage + key * HEAD_PITCH, place.in<Stored>(p.k, kv_head), p.k.stride[3], exists);
        copy_row<VALUE_SIZE, VALUE_PITCH, Value>(stage + K_BYTES + key * VALUE_PITCH, place.in<Stored>(p.v, kv_head),
                                                 p.v.stride[3], exists);
        if (IS_QUANTISED && which < 2) {
            const float* scale = which ? place.in<float>(p.kv_scales[1], kv_head) : place.in<float>(p.kv_scales[0], kv_head);
            copy_word(shared_address(stage + SCALES_AT) + 4 * (which * KEYS + key), scale, exists);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
forward(const Params p, const __grid_constant__ Expression expression) {
    extern __shared__ uint4 shared[];
    char *queries = reinterpret_cast<char*>(shared), *stages = queries + Q_BYTES;
    const Item item = find_item(p, blockIdx.x);
    if (IS_UPDATABLE && item.rows == 0) return;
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
            if constexpr (IS_PAGED || IS_QUANTISED) {
                copy_cached_tile(stage, p, item, tile_key);
            } else {
                copy_tile<KEYS, HEAD_SIZE, HEAD_PITCH>(stage, k, p.k, tile_key, item.kv_len);
                copy_tile<KEYS, VALUE_SIZE, VALUE_PITCH>(stage + K_BYTES, v, p.v, tile_key, item.kv_len);
            }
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
        const float* scales = reinterpret_cast<const float*>(stage + SCALES_AT);

        float s[FRAGMENTS][SCORES]{};
        multiply_keys<HEAD_SIZE, HEAD_PITCH>(s, shared_address(queries) + first_row * HEAD_PITCH,
                                             shared_address(stage));
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            scale_columns(s[f], scales);
            softmax[f].change_and_mask(s[f], p, expression, item, tile_key, cursor.is_masked());
            softmax[f].track_peaks(s[f]);
            softmax[f].rescale(out[f]);
        }
        // With no branch between them, these are scheduled among the products that follow.
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            softmax[f].exponentiate(s[f]);
            softmax[f].drop_out(s[f], p, expression, item, tile_key);
            scale_columns(s[f], scales + KEYS);
        }
        multiply_values<VALUE_PITCH>(out, s, reinterpret_cast<const Value*>(stage + K_BYTES) + first_feature);
    }

    await_all_copies();
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        store_rows(p, item, softmax[f], out[f], first_row + 16 * f, first_feature);
    }
}
