// Chooses blocks of scores by their contents. attn-api's `selection` module defines the three steps
// and their table. `Input`, `VECTOR` and `PLANES` are those of the tensor that is summarised.

// These two mirror `approximate.rs`.
struct Side {
    const Input* rows;
    i64 stride[4];
    const float* scales;
    i64 scale_stride[4];
    int pools, active, heads, features, pitch, lanes;
};

struct Sizes {
    int heads, group, row_heads, pitch, planes, width;
    int panels, panel_count, rows, row_count, active, counts_blocks;
    float target, scale;
    int unused[2];
};

constexpr int SUMMARY_THREADS = 256;

struct alignas(VECTOR * sizeof(Input)) Piece { Input values[VECTOR]; };

DEVICE float identity(int plane) { return PLANES == 1 ? 0.0f : plane == 0 ? INF : -INF; }

DEVICE float join(int plane, float a, float b) {
    return PLANES == 1 ? a + b : plane == 0 ? fminf(a, b) : fmaxf(a, b);
}

// One block takes one pool and head. `lanes` threads lie across a row, and the rest down the rows.
extern "C" __global__ void __launch_bounds__(SUMMARY_THREADS)
summarise(const Side side, const int* __restrict__ table, float* summaries) {
    __shared__ float parts[PLANES][SUMMARY_THREADS * VECTOR];
    const int head = blockIdx.x % side.heads;
    if (!table[side.active + head]) return;
    const int* pool = table + side.pools + POOL * (blockIdx.x / side.heads);
    float* summary = summaries + (i64(pool[0]) * side.heads + head) * PLANES * side.pitch;
    const int rows_at_once = SUMMARY_THREADS / side.lanes, across = side.lanes * VECTOR;

    for (int first = 0; first < side.pitch; first += across) {
        const int feature = first + threadIdx.x % side.lanes * VECTOR;
        float own[PLANES][VECTOR];
        UNROLL for (int plane = 0; plane < PLANES; ++plane) {
            UNROLL for (int n = 0; n < VECTOR; ++n) own[plane][n] = identity(plane);
        }
        for (int at = pool[1]; at < pool[2] && feature < side.features; at += SPAN) {
            const int start = table[at + 1], end = start + table[at + 2];
            const Input* rows = side.rows + table[at] * side.stride[0] + head * side.stride[1]
                              + feature * side.stride[3];
            const i64 scales = table[at + 3] * side.scale_stride[0] + head * side.scale_stride[1];
#pragma unroll 4
            for (int row = start + threadIdx.x / side.lanes; row < end; row += rows_at_once) {
                const Piece piece = *reinterpret_cast<const Piece*>(rows + row * side.stride[2]);
                const bool is_scaled = sizeof(Input) == 1 && side.scales;
                const float scale = is_scaled ? side.scales[scales + row * side.scale_stride[2]] : 1.0f;
                UNROLL for (int plane = 0; plane < PLANES; ++plane) {
                    UNROLL for (int n = 0; n < VECTOR; ++n) {
                        own[plane][n] = join(plane, own[plane][n], widen(piece.values[n]) * scale);
                    }
                }
            }
        }
        __syncthreads();
        UNROLL for (int plane = 0; plane < PLANES; ++plane) {
            UNROLL for (int n = 0; n < VECTOR; ++n) parts[plane][threadIdx.x * VECTOR + n] = own[plane][n];
        }
        __syncthreads();
        for (int column = threadIdx.x; column < min(across, side.pitch - first); column += SUMMARY_THREADS) {
            UNROLL for (int plane = 0; plane < PLANES; ++plane) {
                float all = identity(plane);
                for (int part = 0; part < rows_at_once; ++part) {
                    all = join(plane, all, parts[plane][part * across + column]);
                }
                if (PLANES == 1) all /= pool[3];
                summary[plane * side.pitch + first + column] = first + column < side.features ? all : 0.0f;
            }
        }
    }
}

// `WEIGH_LANES` threads share a key block, so that their loads fill whole sectors. `PLANES` is that
// of the keys.
extern "C" __global__ void __launch_bounds__(PANEL_BLOCKS * WEIGH_LANES)
weigh(const Sizes sizes, const int* __restrict__ table, const float4* __restrict__ queries,
      const float4* __restrict__ keys, float* logits) {
    const int* panel = table + sizes.panels + PANEL * blockIdx.x;
    const int kv_head = panel[0], members = panel[2], quads = sizes.pitch / 4;
    const int block = panel[3] + threadIdx.x / WEIGH_LANES;
    if (panel[3] + threadIdx.x / 32 * (32 / WEIGH_LANES) >= panel[4]) return;
    const int slot = table[panel[5] + min(block, panel[4] - 1)];
    const float4* key = keys + (i64(slot) * (sizes.heads / sizes.group) + kv_head) * PLANES * quads;

    int rows[PANEL_MEMBERS];
    float sums[PANEL_MEMBERS]{};
    UNROLL for (int n = 0; n < PANEL_MEMBERS; ++n) {
        const int member = panel[1] + min(n, members - 1);
        rows[n] = member / sizes.group * sizes.heads + kv_head * sizes.group + member % sizes.group;
    }
    // A negative scale makes the least product the highest score.
    const int last_plane = (PLANES - 1) * quads, low_plane = sizes.scale < 0 ? last_plane : 0;
#pragma unroll 2
    for (int quad = threadIdx.x % WEIGH_LANES; quad < quads; quad += WEIGH_LANES) {
        const float4 low = key[low_plane + quad], high = key[last_plane - low_plane + quad];
        UNROLL for (int n = 0; n < PANEL_MEMBERS; ++n) {
            const float4 q = queries[rows[n] * quads + quad];
            sums[n] += q.x * (q.x > 0 ? high.x : low.x);
            sums[n] += q.y * (q.y > 0 ? high.y : low.y);
            sums[n] += q.z * (q.z > 0 ? high.z : low.z);
            sums[n] += q.w * (q.w > 0 ? high.w : low.w);
        }
    }
    UNROLL for (int n = 0; n < PANEL_MEMBERS; ++n) {
        UNROLL for (int step = WEIGH_LANES / 2; step > 0; step /= 2) {
            sums[n] += __shfl_xor_sync(ALL_LANES, sums[n], step);
        }
        if (threadIdx.x % WEIGH_LANES == 0 && n < members && block < panel[4]) {
            logits[i64(rows[n]) * sizes.width + block] = sums[n] * sizes.scale;
        }
    }
}

// Every thread gets the same bits, so that they all take the same decisions.
template <bool IS_MAXIMUM> DEVICE float reduce(float value) {
    __shared__ float parts[32];
    value = IS_MAXIMUM ? warp_max(value) : warp_sum(value);
    if (blockDim.x == 32) return value;
    __syncthreads();
    if (lane() == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    value = lane() < blockDim.x / 32 ? parts[lane()] : IS_MAXIMUM ? -INF : 0.0f;
    return IS_MAXIMUM ? warp_max(value) : warp_sum(value);
}

// In place of a weight. Both are negative as integers too.
constexpr float HIDDEN = -1.0f, FORCED = -2.0f;

// Before it is normalised, the weight of a block whose logit is `gap` below the highest.
__device__ float weight_at(float gap) { return __expf(-gap) + 1e-25f / (1.0f + gap); }

// One block takes one row. It bisects for the lightest block that is needed, and sorts nothing.
extern "C" __global__ void __launch_bounds__(1024)
pick(const Sizes sizes, const int* __restrict__ table, float* logits, unsigned char* keep) {
    const int* row = table + sizes.rows + ROW * i64(blockIdx.x);
    const int head = row[1], first = row[2], end = row[3], bits = row[4];
    const int near_start = row[5], near_end = row[6];
    float* weights = logits + (i64(row[0]) * sizes.heads + head) * sizes.width;
    const auto is_candidate = [&](int b) { return table[bits + (b - first) / 32] >> (b - first) % 32 & 1; };
#define FOR_OWN_BLOCKS for (int b = first + threadIdx.x; b < end; b += blockDim.x)

    int heads = 0;
    for (int n = 0; n < sizes.row_heads; ++n) {
        if (!table[sizes.active + head + n]) continue;
        const float* own = weights + i64(n) * sizes.width;
        float top = -INF, sum = 0.0f;
        FOR_OWN_BLOCKS if (is_candidate(b)) top = fmaxf(top, own[b]);
        top = reduce<true>(top);
        FOR_OWN_BLOCKS if (is_candidate(b)) sum += weight_at(top - own[b]);
        sum = reduce<false>(sum);
        FOR_OWN_BLOCKS weights[b] = (heads ? weights[b] : 0.0f) + weight_at(top - own[b]) / sum;
        ++heads;
    }

    float kept = 0.0f;
    FOR_OWN_BLOCKS {
        const float weight = weights[b];
        if (!is_candidate(b)) {
            weights[b] = HIDDEN;
        } else if (!(weight < INF)) {
            weights[b] = FORCED;
            kept = -INF;
        } else if (b == first || (b >= near_start && b < near_end)) {
            weights[b] = FORCED;
            kept += sizes.counts_blocks ? 1.0f : weight;
        }
    }
    const float needed = sizes.target * (sizes.counts_blocks ? 1 : heads) - reduce<false>(kept);

    const auto passes = [](float weight, int b, int lightest, int earliest) {
        return __float_as_int(weight) - (b < earliest) >= lightest && weight >= 0.0f;
    };
    const auto suffices = [&](int lightest, int earliest) {
        float sum = 0.0f;
        FOR_OWN_BLOCKS {
            const float weight = weights[b];
            if (passes(weight, b, lightest, earliest)) sum += sizes.counts_blocks ? 1.0f : weight;
        }
        return reduce<false>(sum) >= needed;
    };
    int lightest = 0, earliest = 0;
    for (int bit = 1 << 30; bit > 0; bit /= 2) lightest |= suffices(lightest | bit, 0) ? bit : 0;
    for (int bit = 1 << (31 - __clz(end | 1)); bit > 0; bit /= 2) {
        earliest |= suffices(lightest, earliest | bit) ? bit : 0;
    }

    __syncthreads();
    for (int b = threadIdx.x; b < sizes.width; b += blockDim.x) {
        const float weight = b >= first && b < end ? weights[b] : HIDDEN;
        keep[i64(blockIdx.x) * sizes.width + b] = weight == FORCED || passes(weight, b, lightest, earliest);
    }
}
