// Writes a warp's outputs from its fragments.

// Writes a warp's 16 rows: to the output, or to the item's slot if its keys were split. The outputs
// of padding, and of rows with no weight, may hold anything.
template <int N>
DEVICE void store_rows(const Params& p, const Item& item, const Softmax& softmax,
                       const float (&out)[N], int first_row, int first_feature = 0) {
    const bool is_writer = first_feature == 0 && lane() % 4 == 0;
    const int slot = uniform(item.partial);
    UNROLL for (int r = 0; r < 2; ++r) {
        const Row row = softmax.rows[r];
        const float total = quad_sum(softmax.sum[r]), factor = fast_reciprocal(total);
        const Mass mass = softmax.mass(r, total);
        const bool has_weight = row.is_used(item) && total != 0.0f;
        if (slot == NO_PARTIAL) {
            Output* target = row.in_output<Output>(p.out, item);
            const i64 stride = IS_VECTORISED ? 1 : p.out.stride[3];
            const float share = finish_row(p, item, row, mass, is_writer);
            store_row<VALUE_SIZE>(target, stride, out, r, factor * share, first_feature, has_weight);
            if (has_weight || !row.is_stored(item) || first_feature > 0) continue;
#pragma unroll 1
            for (int feature = lane() % 4; feature < VALUE_SIZE; feature += 4) target[feature * stride] = {};
        } else if (row.is_stored(item)) {
            float* partial = partial_row(p, slot, first_row + lane() / 4 + 8 * r);
            if (is_writer) partial_mass(partial) = mass;
            UNROLL for (int i = 2 * r; i < N; i += 4) {
                const int feature = first_feature + 2 * (lane() % 4) + column_of(i);
                if (feature < VALUE_SIZE) *reinterpret_cast<float2*>(partial + feature) = {out[i] * factor, out[i + 1] * factor};
            }
        }
    }
}
