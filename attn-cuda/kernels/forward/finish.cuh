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
