// The end of every row: its sink, its LSE, and the partial results of split rows.

constexpr float LN_2 = 0.6931471805599453f;

// 1 / sum, but 0 for a row with no weight. A NaN stays.
DEVICE float normaliser(float sum) { return sum == 0.0f ? 0.0f : fast_reciprocal(sum); }

// A row's partial result: its normalised output, padded to 16 bytes, and then its mass.
// The output of a part with no weight may hold anything.
constexpr int PARTIAL_MASS = round_up(VALUE_SIZE, 4), PARTIAL_PITCH = PARTIAL_MASS + 4;

DEVICE float* partial_row(const Params& p, int slot, int tile_row) {
    return p.partials + (i64(slot) * p.partial_rows + tile_row) * PARTIAL_PITCH;
}

DEVICE Mass& partial_mass(float* row) { return *reinterpret_cast<Mass*>(row + PARTIAL_MASS); }

// Counts the sink, writes the LSE if this thread `is_writer`, and gives the factor for the row's
// normalised output.
DEVICE float finish_row(const Params& p, const Item& item, Row row, Mass mass, bool is_writer) {
    float factor = 1.0f;
    if (p.sinks.data) {
        const Mass sink{sink_logit(p, row.head), 1.0f};
        const float top = fmaxf(mass.peak, sink.peak), keys = mass.under(top);
        mass = {top, keys + sink.under(top)};
        factor = keys * normaliser(mass.sum);
    }
    if (p.lse.data && is_writer && row.is_stored(item)) {
        const float lse = fmaf(__log2f(mass.sum), LN_2, mass.peak);
        *row.in_output<float>(p.lse, item) = row.is_used(item) ? lse : -INF;
    }
    if (IS_FP8 && p.v_scale.data) {
        factor *= *p.v_scale.at<float>(item.sequence, u32(item.head) / p.group, 0);
    }
    return HAS_DROPOUT ? factor * p.dropout_factor : factor;
}

constexpr int MERGE_WARPS = 8;

// The block merges 32 features of one row; its warps share the parts.
DEVICE void merge_row(const Params& p, const Item& item, int parts, int tile_row) {
    __shared__ float sums[MERGE_WARPS][33];
    const int warp = threadIdx.x / 32, feature = 32 * blockIdx.z + lane();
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

// In a listed item, `partial` is the first slot and `tiles` the number of parts.
extern "C" __global__ void __launch_bounds__(32 * MERGE_WARPS) merge_parts(const Params p) {
    const Item item = p.items ? p.items[blockIdx.x] : uniform_item(p, blockIdx.x * p.splits);
    for (int tile_row = blockIdx.y; tile_row < min(p.partial_rows, item.rows * p.fold - item.row); tile_row += gridDim.y) {
        merge_row(p, item, p.items ? item.tiles : p.splits, tile_row);
        __syncthreads();
    }
}
