// Writes a warp's outputs from its fragments.

// Trades words inside each quad, so that thread `t` ends with every thread's word `t`.
DEVICE void quad_transpose(u32 (&words)[4]) {
    UNROLL for (int step = 1; step <= 2; step *= 2) {
        const bool is_high = lane() & step;
        UNROLL for (int low = 0; low < 4; ++low) {
            if (low & step) continue;
            const u32 traded = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[low + step], step);
            words[low] = is_high ? traded : words[low];
            words[low + step] = is_high ? words[low + step] : traded;
        }
    }
}

// Writes row `r` of a warp's outputs, times `factor`, if it `is_written`. The whole warp calls this.
template <int N>
DEVICE void store_row(Output* target, i64 stride, const float (&out)[N], int r, float factor,
                      int first_feature, bool is_written) {
    if constexpr (IS_VECTORISED && sizeof(Output) == 2) {
        UNROLL for (int first = 0; first < N / 4; first += 4) {
            u32 words[4]{};
            UNROLL for (int n = 0; n < 4 && first + n < N / 4; ++n) {
                const int i = 4 * (first + n) + 2 * r;
                words[n] = pack<Output>(out[i] * factor, out[i + 1] * factor);
            }
            quad_transpose(words);
            const u32 block = first + lane() % 4, feature = first_feature + 8 * block;
            const bool is_inside = block < N / 4 && feature < VALUE_SIZE;
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
                         :: "l"(target + feature), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                            "r"(words[3]), "r"(int(is_written && is_inside)));
        }
    } else if (is_written) {
        UNROLL for (int i = 0; i < N; ++i) {
            const int feature = first_feature + 2 * (lane() % 4) + column_of(i);
            if (row_of(i) == r && feature < VALUE_SIZE) target[feature * stride] = narrow<Output>(out[i] * factor);
        }
    }
}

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
            Output* target = row.in<Output>(p.out, item);
            const i64 stride = IS_VECTORISED ? 1 : p.out.stride[3];
            const float share = finish_row(p, item, row, mass, is_writer);
            store_row(target, stride, out, r, factor * share, first_feature, has_weight);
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
