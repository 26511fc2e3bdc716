// The accumulator layout that mma.sync and wgmma share. A warp holds 16 rows, and a thread's value
// `4 * block + 2 * r + e` is row `lane / 4 + 8 * r`, and column `8 * block + 2 * (lane % 4) + e`.

constexpr int SCORES = KEYS / 2;

DEVICE constexpr int row_of(int value) { return value >> 1 & 1; }
DEVICE constexpr int column_of(int value) { return value / 4 * 8 + value % 2; }

template <class T> DEVICE T quad_max(T value) {
    value = max(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return max(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE float quad_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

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

// Writes row `r` of a warp's fragment, times `factor`, if it `is_written`. The whole warp calls this.
template <int SIZE, int N>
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
            const bool is_inside = block < N / 4 && feature < SIZE;
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
                         :: "l"(target + feature), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                            "r"(words[3]), "r"(int(is_written && is_inside)));
        }
    } else if (is_written) {
        UNROLL for (int i = 0; i < N; ++i) {
            const int feature = first_feature + 2 * (lane() % 4) + column_of(i);
            if (row_of(i) == r && feature < SIZE) target[feature * stride] = narrow<Output>(out[i] * factor);
        }
    }
}

// Multiplies each key's scores or weights by its scale, if the keys are quantised.
DEVICE void scale_columns(float (&s)[SCORES], const float* scales) {
    UNROLL for (int i = 0; IS_QUANTISED && i < SCORES; i += 2) {
        const float2 pair = *reinterpret_cast<const float2*>(scales + column_of(i) + 2 * (lane() % 4));
        s[i] *= pair.x;
        s[i + 1] *= pair.y;
    }
}
