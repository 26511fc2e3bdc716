// The two products of the `mma` and `tf32` families, from shared memory into registers.

constexpr bool IS_TF32 = SAME<Weight, float>;

// A step of the inner dimension is 32 bytes. Rows are padded to an odd number of 16-byte chunks,
// so that the eight rows of a matrix fall in different banks.
constexpr int CHUNK = 16 / sizeof(Weight);

constexpr __device__ int pitch_of(int features) { return round_up(features, 2 * CHUNK) * sizeof(Weight) + 16; }

DEVICE void load_matrices_transposed(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address));
}

#define MMA(shape_and_types) \
    asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T = Weight> DEVICE void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (IS_TF32) MMA("m16n8k8.row.col.f32.tf32.tf32");
    else if constexpr (SAME<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16");
    else MMA("m16n8k16.row.col.f32.bf16.bf16");
}

// Tensor cores read 11 bits of an f32. Three products of high and low parts give about 22.
constexpr u32 TF32_BITS = 0xffffe000;

DEVICE u32 remainder_after(u32 whole, u32 high) {
    return __float_as_uint(__uint_as_float(whole) - __uint_as_float(high));
}

// Rounded, so that the dropped product of the two low parts has no bias.
struct SplitOperand {
    u32 high[4], low[4];

    DEVICE void set(const u32 (&words)[4]) {
        UNROLL for (int i = 0; i < 4; ++i) {
            high[i] = (words[i] + 0x1000) & TF32_BITS;
            low[i] = remainder_after(words[i], high[i]);
        }
    }

    // Tensor cores truncate as they add, so the small products get sums of their own.
    DEVICE void multiply(float* large, float* small, u32 b0, u32 b1) const {
        mma(small, low, b0, b1);
        mma(large, high, b0, b1);
        mma(small, high, remainder_after(b0, b0 & TF32_BITS), remainder_after(b1, b1 & TF32_BITS));
    }
};

// s += Q K^T over `SIZE` features, from the shared addresses of the warp's first query and of the
// first key. The warp holds `FRAGMENTS` times 16 rows.
template <int SIZE, int PITCH, int FRAGMENTS>
DEVICE void multiply_keys(float (&s)[FRAGMENTS][SCORES], u32 queries, u32 keys) {
    constexpr int STEPS = ceil_div(SIZE, 2 * CHUNK);
    queries += lane() % 16 * PITCH + lane() / 16 * 16;
    keys += (lane() % 8 + lane() / 16 * 8) * PITCH + lane() / 8 % 2 * 16;
    float small[FRAGMENTS][SCORES]{};
    constexpr int UNROLLED_STEPS = STEPS <= 16 ? STEPS : 4;
#pragma unroll UNROLLED_STEPS
    for (int step = 0; step < STEPS; ++step) {
        u32 q[FRAGMENTS][4];
        SplitOperand split[FRAGMENTS];
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            load_matrices(q[f], queries + 16 * f * PITCH + 32 * step);
            split[f].set(q[f]);
        }
        UNROLL for (int pair = 0; pair < KEYS / 16; ++pair) {
            u32 k[4];
            load_matrices(k, keys + 16 * pair * PITCH + 32 * step);
            UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
                UNROLL for (int half = 0; half < 2; ++half) {
                    const int i = 8 * pair + 4 * half;
                    if (IS_TF32) split[f].multiply(s[f] + i, small[f] + i, k[2 * half], k[2 * half + 1]);
                    else mma(s[f] + i, q[f], k[2 * half], k[2 * half + 1]);
                }
            }
        }
    }
    UNROLL for (int i = 0; IS_TF32 && i < FRAGMENTS * SCORES; ++i) {
        s[i / SCORES][i % SCORES] += small[i / SCORES][i % SCORES];
    }
}

// The weights of 16 keys, which packed in pairs are already the left operand. With a quantised value's
// scale in them they need the range of bf16, and then a second part to be as exact as f16.
struct Weights {
    static constexpr bool HAS_LOW = !SAME<Value, Weight>;
    u32 high[4], low[4];

    DEVICE void set(const float* s) {
        UNROLL for (int n = 0; n < 4; ++n) {
            const float a = s[2 * n], b = s[2 * n + 1];
            high[n] = pack<Value>(a, b);
            if (HAS_LOW) low[n] = pack<bf16>(a - __uint_as_float(high[n] << 16), b - __uint_as_float(high[n] & 0xffff0000));
        }
    }

    DEVICE void multiply(float* sums, u32 b0, u32 b1) const {
        mma<Value>(sums, high, b0, b1);
        if (HAS_LOW) mma<Value>(sums, low, b0, b1);
    }
};

// out += P V for 16-bit values.
template <int PITCH, int FRAGMENTS, int OUTPUTS, class Half>
DEVICE void multiply_values(float (&out)[FRAGMENTS][OUTPUTS], const float (&s)[FRAGMENTS][SCORES],
                            const Half* values) {
    const u32 address = shared_address(values) + lane() % 16 * PITCH + lane() / 16 * 16;
    UNROLL for (int step = 0; step < KEYS / 16; ++step) {
        Weights weights[FRAGMENTS];
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) weights[f].set(s[f] + 8 * step);
        UNROLL for (int pair = 0; pair < OUTPUTS / 8; ++pair) {
            u32 v[4];
            load_matrices_transposed(v, address + 16 * step * PITCH + 32 * pair);
            UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
                weights[f].multiply(out[f] + 8 * pair, v[0], v[1]);
                weights[f].multiply(out[f] + 8 * pair + 4, v[2], v[3]);
            }
        }
    }
}

// out += P V for f32 values. The inner dimension is reordered so that weights stay in their
// threads. Each tile is summed apart and added with rounding, or truncation would build up.
template <int PITCH, int FRAGMENTS, int OUTPUTS>
DEVICE void multiply_values(float (&out)[FRAGMENTS][OUTPUTS], const float (&s)[FRAGMENTS][SCORES],
                            const float* values) {
    constexpr int WORDS = PITCH / 4;
    const u32* words = reinterpret_cast<const u32*>(values) + 2 * (lane() % 4) * WORDS + lane() / 4;
    SplitOperand weights[FRAGMENTS][KEYS / 8];
    UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
        UNROLL for (int step = 0; step < KEYS / 8; ++step) {
            const auto bits = [&](int i) { return __float_as_uint(s[f][4 * step + i]); };
            weights[f][step].set({bits(0), bits(2), bits(1), bits(3)});
        }
    }
    UNROLL for (int pair = 0; pair < OUTPUTS / 8; ++pair) {
        float large[FRAGMENTS][8]{}, small[FRAGMENTS][8]{};
        UNROLL for (int n = 0; n < KEYS / 4; ++n) {
            const int step = n / 2, half = n % 2;
            const u32* v = words + 8 * step * WORDS + 16 * pair + 8 * half;
            UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
                weights[f][step].multiply(large[f] + 4 * half, small[f] + 4 * half, v[0], v[WORDS]);
            }
        }
        UNROLL for (int n = 0; n < 8 * FRAGMENTS; ++n) {
            out[n / 8][8 * pair + n % 8] += large[n / 8][n % 8] + small[n / 8][n % 8];
        }
    }
}
