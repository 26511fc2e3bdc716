// The forward pass on mma.sync, for sm_80 and later. One block takes one item, and copies key
// tiles `STAGES - 1` ahead of the one it works on. Where the values are too wide for one warp's
// registers, `VALUE_WARPS` warps share the same rows.

constexpr int THREADS = 32 * WARPS;
constexpr int Q_BYTES = ROWS * HEAD_PITCH, K_BYTES = KEYS * HEAD_PITCH;
constexpr int STAGE_BYTES = K_BYTES + KEYS * VALUE_PITCH;
static_assert(Q_BYTES + STAGES * STAGE_BYTES == SHARED_BYTES);

// Eight threads copy one row.
constexpr int ROWS_AT_ONCE = THREADS / 8;

// Copies this thread's part of a row, with zeros for the padding and for a row that does not exist.
template <int SIZE, int PITCH>
DEVICE void copy_row(char* target, const Input* source, i64 stride, bool exists) {
    constexpr int CHUNKS = PITCH / 16 - 1;
    if constexpr (IS_VECTORISED && !IS_FP8) {
        UNROLL for (int first = 0; first < CHUNKS; first += 8) {
            const int chunk = first + threadIdx.x % 8;
            if (first + 8 > CHUNKS && chunk >= CHUNKS) continue;
            const bool is_read = exists && ((first + 8) * CHUNK <= SIZE || chunk * CHUNK < SIZE);
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                         :: "r"(shared_address(target) + 16 * chunk), "l"(source + chunk * CHUNK),
                            "r"(is_read ? 16 : 0) : "memory");
        }
    } else {
#pragma unroll 4
        for (int feature = threadIdx.x % 8; feature < CHUNKS * CHUNK; feature += 8) {
            const Input element = exists && feature < SIZE ? source[feature * stride] : Input{};
            if constexpr (IS_FP8) reinterpret_cast<Weight*>(target)[feature] = narrow<Weight>(widen(element));
            else reinterpret_cast<Input*>(target)[feature] = element;
        }
    }
}

template <int SIZE, int PITCH>
DEVICE void copy_tile(char* target, const Input* source, const Tensor& tensor, int tile_key, int kv_len) {
    const int key = threadIdx.x / 8;
    source += (tile_key + key) * tensor.stride[2];
    constexpr int UNROLLED_ROWS = IS_VECTORISED ? KEYS : 1;
#pragma unroll UNROLLED_ROWS
    for (int first = 0; first < KEYS; first += ROWS_AT_ONCE) {
        if (KEYS % ROWS_AT_ONCE != 0 && first + key >= KEYS) continue;
        const bool exists = first < kv_len - tile_key - key;
        copy_row<SIZE, PITCH>(target + (first + key) * PITCH, source, tensor.stride[3], exists);
        source += ROWS_AT_ONCE * tensor.stride[2];
    }
}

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
            copy_tile<HEAD_SIZE, HEAD_PITCH>(stage, k, p.k, tile_key, item.kv_len);
            copy_tile<VALUE_SIZE, VALUE_PITCH>(stage + K_BYTES, v, p.v, tile_key, item.kv_len);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) copy_step(step);

    Softmax softmax[FRAGMENTS];
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) softmax[f].start(p, expression, item, first_row + 16 * f);
    const KeyRange seen = keys_seen(p, item, first_row, 16 * FRAGMENTS);
    float out[FRAGMENTS][OUTPUTS]{};

    for (int step = 0; step < item.tiles; ++step) {
        // Wait for this tile. The barrier also frees the last one's stage for the next copy.
        if (STAGES == 1) {
            __syncthreads();
            copy_step(step);
        }
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES > 1 ? STAGES - 2 : 0) : "memory");
        __syncthreads();
        if (STAGES > 1) copy_step(step + STAGES - 1);

        const int tile_key = cursor.next();
        if (tile_key >= seen.end || tile_key + KEYS <= seen.start) continue;
        const char* stage = stages + step % STAGES * STAGE_BYTES;

        float s[FRAGMENTS][SCORES]{};
        multiply_keys(s, shared_address(queries) + first_row * HEAD_PITCH, shared_address(stage));
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            softmax[f].change_and_mask(s[f], p, expression, item, tile_key, cursor.is_masked());
            softmax[f].track_peaks(s[f]);
            softmax[f].rescale(out[f]);
        }
        // With no branch between them, these are scheduled among the products that follow.
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) softmax[f].exponentiate(s[f]);
        multiply_values(out, s, reinterpret_cast<const Weight*>(stage + K_BYTES) + first_feature);
    }

    // An item with no tiles still has its queries in flight.
    asm volatile("cp.async.wait_all;" ::: "memory");
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        store_rows(p, item, softmax[f], out[f], first_row + 16 * f, first_feature);
    }
}
