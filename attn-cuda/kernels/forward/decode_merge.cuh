// The end of a `decode` item. Its teams merge in shared memory. If its keys were split, the block that
// finishes last then merges all the parts, in their own order, so the bits do not depend on which it is.

// Each batch of reads is a round trip to L2, with the whole GPU waiting.
constexpr int PARTS_AT_ONCE = 17;

DEVICE void store_quad(const Params& p, const Item& item, Row row, int feature, Quad quad) {
    const float4 value = quad.times(normaliser(quad.mass.sum) * finish_row(p, item, row, quad.mass, feature == 0));
    *reinterpret_cast<uint2*>(row.in_output<Output>(p.out, item) + feature) =
        row.is_used(item) ? uint2{pack<Output>(value.x, value.y), pack<Output>(value.z, value.w)} : uint2{0, 0};
}

// Leaves a warp's share of its team's result in `rows`, as partial rows.
template <int N>
DEVICE void share_rows(float* rows, const Item& item, const Softmax& softmax, const float (&out)[N], int first_feature) {
    UNROLL for (int r = 0; r < 2; ++r) {
        const float total = quad_sum(softmax.sum[r]), factor = normaliser(total);
        if (!softmax.rows[r].is_stored(item)) continue;
        float* row = rows + (lane() / 4 + 8 * r) * PARTIAL_PITCH;
        if (first_feature == 0 && lane() % 4 == 0) partial_mass(row) = softmax.mass(r, total);
        UNROLL for (int step = 0; step < N / 8; ++step) {
            UNROLL for (int n = 0; n < 2; ++n) {
                // The two blocks of a step of codes hold its even and its odd features.
                const int i = 8 * step + 2 * r + (IS_QUANTISED ? n : 4 * n), next = i + (IS_QUANTISED ? 4 : 1);
                const int feature = first_feature + 16 * step + (IS_QUANTISED ? 4 * (lane() % 4) + 2 * n : 2 * (lane() % 4) + 8 * n);
                if (feature < VALUE_SIZE) *reinterpret_cast<float2*>(row + feature) = {out[i] * factor, out[next] * factor};
            }
        }
    }
}

// Whether this block is the last of a row tile's parts to get here. The count is then back at 0.
DEVICE bool arrives_last(u32* arrivals, int parts) {
    __syncthreads();
    u32 earlier = 0;
    if (threadIdx.x == 0) {
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(arrivals), "r"(parts - 1) : "memory");
    }
    return __syncthreads_or(earlier == parts - 1);
}

// Shares the item's stored rows among the block's threads, four features at a time.
template <class Visit> DEVICE void for_each_quad(const Params& p, const Item& item, const Visit& visit) {
    const int quads = min(ROWS, item.rows * p.fold - item.row) * QUADS;
#pragma unroll 1
    for (int n = threadIdx.x; n < quads; n += THREADS) {
        const Row row(p, item, n / QUADS);
        if (row.is_stored(item)) visit(row, n / QUADS, n % QUADS * 4);
    }
}

// `teams` holds each team's partial rows.
DEVICE void merge_and_store(const Params& p, const Item& item, const float* teams) {
    for_each_quad(p, item, [&](Row row, int tile_row, int feature) {
        const Quad quad = merge_quad<TEAMS, false>(teams + tile_row * PARTIAL_PITCH, ROWS * PARTIAL_PITCH, TEAMS, feature);
        if (item.partial == NO_PARTIAL) return store_quad(p, item, row, feature, quad);
        float* partial = partial_row(p, item.partial, tile_row);
        *reinterpret_cast<float4*>(partial + feature) = quad.times(normaliser(quad.mass.sum));
        if (feature == 0) partial_mass(partial) = quad.mass;
    });

    // Without counts of arrivals, `merge_parts` follows.
    if (item.partial == NO_PARTIAL || !p.arrivals) return;
    const int parts = p.items ? item.split.parts : p.splits;
    const int first = item.partial - (p.items ? item.split.part : u32(item.partial) % p.splits);
    if (!arrives_last(p.arrivals + first, parts)) return;
    for_each_quad(p, item, [&](Row row, int tile_row, int feature) {
        const i64 pitch = p.partial_rows * PARTIAL_PITCH;
        store_quad(p, item, row, feature, merge_quad<PARTS_AT_ONCE, true>(partial_row(p, first, tile_row), pitch, parts, feature));
    });
}
