// Joins the partial results of rows whose keys were split.

constexpr int QUADS = PARTIAL_MASS / 4;
constexpr int MERGE_WARPS = 8;

// Four features of a row, as weighted sums.
struct Quad {
    Mass mass;
    float4 sums;

    DEVICE float4 times(float factor) const {
        return {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    }
};

// Other blocks' results are read from L2, since L1 does not see their writes.
template <class T, bool IS_GLOBAL> DEVICE T read_partial(const float* address) {
    if constexpr (IS_GLOBAL) return __ldcg(reinterpret_cast<const T*>(address));
    else return *reinterpret_cast<const T*>(address);
}

// Merges four features of `count` partial rows, which lie `pitch` floats apart, `BATCH` reads at a time.
template <int BATCH, bool IS_GLOBAL> DEVICE Quad merge_quad(const float* first, i64 pitch, int count, int feature) {
    Quad merged{{-INF, 0.0f}, {0.0f, 0.0f, 0.0f, 0.0f}};
#pragma unroll 1
    for (int start = 0; start < count; start += BATCH) {
        Quad parts[BATCH];
        float top = merged.mass.peak;
        UNROLL for (int n = 0; n < BATCH; ++n) {
            const float* row = first + min(start + n, count - 1) * pitch;
            const float2 mass = read_partial<float2, IS_GLOBAL>(row + PARTIAL_MASS);
            parts[n] = {{mass.x, start + n < count ? mass.y : 0.0f}, read_partial<float4, IS_GLOBAL>(row + feature)};
            top = fmaxf(top, mass.x);
        }
        merged = {{top, merged.mass.under(top)}, merged.times(Mass{merged.mass.peak, 1.0f}.under(top))};
        UNROLL for (int n = 0; n < BATCH; ++n) {
            const Quad part = parts[n];
            const float weight = part.mass.sum * fast_exp2(part.mass.peak == top ? 0.0f : (part.mass.peak - top) * LOG2_E);
            // With no branch, the parts' exponentials overlap.
            const auto add = [&](float& sum, float term) { sum = fmaf(weight, part.mass.sum == 0.0f ? 0.0f : term, sum); };
            add(merged.sums.x, part.sums.x);
            add(merged.sums.y, part.sums.y);
            add(merged.sums.z, part.sums.z);
            add(merged.sums.w, part.sums.w);
            merged.mass.sum += weight;
        }
    }
    return merged;
}

// The row tile's threads, of all its blocks, each take four features of a row at a time.
DEVICE void merge_quads(const Params& p, const Item& item, int parts, int rows) {
    const int block = blockIdx.y * gridDim.z + blockIdx.z, threads = gridDim.y * gridDim.z * blockDim.x;
    for (int n = block * blockDim.x + threadIdx.x; n < rows * QUADS; n += threads) {
        const int tile_row = n / QUADS, first = n % QUADS * 4;
        const Row row(p, item, tile_row);
        if (!row.is_stored(item)) continue;
        const Quad quad = merge_quad<4, true>(partial_row(p, item.partial, tile_row), p.partial_rows * PARTIAL_PITCH, parts, first);
        const float4 merged = quad.times(normaliser(quad.mass.sum) * finish_row(p, item, row, quad.mass, first == 0));
        const float values[4] = {merged.x, merged.y, merged.z, merged.w};
        Output* out = row.in_output<Output>(p.out, item);
        UNROLL for (int i = 0; i < 4; ++i) {
            if (first + i < VALUE_SIZE) out[(first + i) * p.out.stride[3]] = narrow<Output>(row.is_used(item) ? values[i] : 0.0f);
        }
    }
}

// The block merges 32 features of one row; its warps share the parts.
DEVICE void merge_row(const Params& p, const Item& item, int parts, int tile_row, int strip) {
    __shared__ float sums[MERGE_WARPS][33];
    const int warp = threadIdx.x / 32, feature = 32 * strip + lane();
    const Row row(p, item, tile_row);
    if (!row.is_stored(item)) return;

    float top = -INF;
    for (int part = lane(); part < parts; part += 32) {
        top = fmaxf(top, partial_mass(partial_row(p, item.partial + part, tile_row)).peak);
    }
    top = warp_max(top);

    float value = 0.0f, total = 0.0f;
#pragma unroll 4
    for (int part = warp; part < parts; part += MERGE_WARPS) {
        float* partial = partial_row(p, item.partial + part, tile_row);
        const float weight = partial_mass(partial).under(top);
        const float output = partial[min(feature, VALUE_SIZE - 1)];
        if (partial_mass(partial).sum != 0.0f) value = fmaf(weight, output, value);
        total += weight;
    }
    sums[warp][lane()] = value;
    if (lane() == 0) sums[warp][32] = total;
    __syncthreads();
    if (warp > 0 || feature >= VALUE_SIZE) return;

    for (int other = 1; other < MERGE_WARPS; ++other) {
        value += sums[other][lane()];
        total += sums[other][32];
    }
    value *= normaliser(total) * finish_row(p, item, row, {top, total}, feature == 0);
    Output* out = row.in_output<Output>(p.out, item) + feature * p.out.stride[3];
    *out = narrow<Output>(row.is_used(item) ? value : 0.0f);
}

// In a listed item, `partial` is the first slot and `tiles` the number of parts. The two ways round
// differently, so the item alone decides between them, and never the grid or the rest of the batch.
extern "C" __global__ void __launch_bounds__(32 * MERGE_WARPS, 3) merge_parts(const Params p) {
    const Item item = p.items ? p.items[blockIdx.x] : uniform_item(p, blockIdx.x * p.splits);
    const int parts = p.items ? item.tiles : p.splits;
    const int rows = min(int(p.partial_rows), int(item.rows * p.fold - item.row));
    if (parts <= FEW_PARTS) return merge_quads(p, item, parts, rows);
    for (int tile_row = blockIdx.y; tile_row < rows; tile_row += gridDim.y) {
        for (int strip = blockIdx.z; 32 * strip < VALUE_SIZE; strip += gridDim.z) {
            merge_row(p, item, parts, tile_row, strip);
            __syncthreads();
        }
    }
}
