// What the statements of `attn_api::backend::fusion::gpu` need. They are printed in the part of WGSL that
// these definitions make C++.

// Every kernel names the whole header, and a step may go unused.
#pragma nv_diag_suppress 177, 550

using f32 = float;
using i32 = int;

template <class T, int N> struct array {
    T items[N];

    DEVICE T& operator[](u32 index) { return items[index]; }
    DEVICE const T& operator[](u32 index) const { return items[index]; }
};

DEVICE float op_relu_f32(float a) { return a < 0.0f ? 0.0f : a; }

// The polynomial is the base-2 logarithm of the normal distribution's tail.
DEVICE float op_gelu_f32(float a) {
    const float t = fminf(fabsf(a), 6.0f);
    const float high = -0.052965418f + t * (0.0077544465f + t * (-0.0006586248f + t * 1.9178313e-05f));
    const float tail = fast_exp2(-0.9999997f + t * (-1.1511221f + t * (-0.45906025f + t * high)));
    return op_relu_f32(a) - t * tail;
}

DEVICE float logistic(float a) { return fast_reciprocal(1.0f + fast_exp2(-LOG2_E * a)); }
DEVICE float op_silu_f32(float a) { return a * logistic(a); }
DEVICE float op_gelutanh_f32(float a) { return a * logistic(a * (1.5957691216f + 0.0713548163f * a * a)); }

DEVICE f32 from_f32(u32 word, u32) { return __uint_as_float(word); }
DEVICE f32 from_f16(u32 word, u32 place) { return widen(f16{(unsigned short)(word >> 16 * place)}); }
DEVICE f32 from_bf16(u32 word, u32 place) { return __uint_as_float(place ? word & 0xffff0000 : word << 16); }
DEVICE i32 from_i32(u32 word, u32) { return word; }
DEVICE bool from_bool(u32 word, u32 place) { return (word >> 8 * place & 0xff) != 0; }

template <class T> DEVICE u32 rounded_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    return pack<T>(low, high);
#else
    return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
#endif
}

DEVICE float op_round_f16(float a) { return widen(narrow<f16>(a)); }
DEVICE float op_round_bf16(float a) { return __uint_as_float(rounded_pair<bf16>(0.0f, a)); }

DEVICE u32 word_of(f32 value) { return __float_as_uint(value); }
DEVICE u32 word_of(i32 value) { return value; }

// The low word of an i64 is the first.
template <class T> DEVICE u32 read(const T* element) {
    if constexpr (sizeof(T) == 1) {
        return __ldg(reinterpret_cast<const unsigned char*>(element));
    } else if constexpr (sizeof(T) == 2) {
        return __ldg(reinterpret_cast<const unsigned short*>(element));
    } else {
        return __ldg(reinterpret_cast<const u32*>(element));
    }
}

template <int WORDS> DEVICE array<u32, WORDS> fetch(const void* chunk) {
    if constexpr (WORDS == 1) {
        return {__ldg(static_cast<const u32*>(chunk))};
    } else if constexpr (WORDS == 2) {
        const uint2 pair = __ldg(static_cast<const uint2*>(chunk));
        return {pair.x, pair.y};
    } else {
        array<u32, WORDS> words;
        UNROLL for (int i = 0; i < WORDS; i += 4) {
            const uint4 quad = __ldg(static_cast<const uint4*>(chunk) + i / 4);
            words[i] = quad.x, words[i + 1] = quad.y, words[i + 2] = quad.z, words[i + 3] = quad.w;
        }
        return words;
    }
}

// The last aligned chunk of a window may end past its allocation. Only so many half words are `there`.
DEVICE array<u32, 4> fringe(const void* chunk, u32 there) {
    if (there >= 8) return fetch<4>(chunk);
    array<u32, 4> words{};
    UNROLL for (u32 e = 0; e < 7; e++) {
        if (e < there) words[e / 2] |= read(static_cast<const f16*>(chunk) + e) << 16 * (e % 2);
    }
    return words;
}

DEVICE array<u32, 4> realigned(array<u32, 4> low, array<u32, 4> high, u32 halves) {
    u32 words[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    UNROLL for (int i = 0; i < 6; i++) words[i] = halves & 4 ? words[i + 2] : words[i];
    UNROLL for (int i = 0; i < 5; i++) words[i] = halves & 2 ? words[i + 1] : words[i];
    UNROLL for (int i = 0; i < 4; i++) low[i] = __funnelshift_r(words[i], words[i + 1], 16 * halves);
    return low;
}

template <class T, class Value> DEVICE void write(T* element, Value value) {
    if constexpr (sizeof(T) == 2) {
        element->bits = rounded_pair<T>(value, 0.0f);
    } else {
        *element = value;
    }
}

template <class T, class Value, int N> DEVICE void store(T* chunk, const array<Value, N>& values) {
    constexpr int WORDS = N * sizeof(T) / 4;
    u32 words[WORDS];
    UNROLL for (int i = 0; i < WORDS; i++) {
        if constexpr (sizeof(T) == 2) {
            words[i] = rounded_pair<T>(values[2 * i], values[2 * i + 1]);
        } else {
            words[i] = word_of(values[i]);
        }
    }
    if constexpr (WORDS == 1) {
        *reinterpret_cast<u32*>(chunk) = words[0];
    } else if constexpr (WORDS == 2) {
        *reinterpret_cast<uint2*>(chunk) = {words[0], words[1]};
    } else {
        UNROLL for (int i = 0; i < WORDS; i += 4) {
            reinterpret_cast<uint4*>(chunk)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
        }
    }
}

// `at` wraps where the chunk starts before the window.
template <class T, class Value, int N>
DEVICE void mend(T* window, u32 at, const array<Value, N>& values, u32 inside) {
    T* const chunk = window + (at + N) - N;
    UNROLL for (int e = 0; e < N; e++) {
        if (inside >> e & 1) write(chunk + e, values[e]);
    }
}

DEVICE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return op_max_f32(a, b);
#endif
}

template <int N> DEVICE float largest(const array<f32, N>& values) {
    float most = values[0];
    UNROLL for (int e = 1; e < N; e++) most = larger(most, values[e]);
    return most;
}

DEVICE float decay(float a) { return fast_exp2(LOG2_E * a); }
DEVICE float reciprocal(float a) { return fast_reciprocal(a); }
DEVICE u32 countOneBits(u32 bits) { return __popc(bits); }

constexpr u32 wave = 32;

DEVICE float shuffle(float value, u32 hop) { return __shfl_xor_sync(ALL_LANES, value, hop); }
DEVICE void barrier() { __syncthreads(); }

// A partial result is its own flag. Its bits are inverted, so that a cleared word would be a NaN,
// and no NaN is offered as that one.
DEVICE void offer(float& partial, float value) {
    reinterpret_cast<volatile u32&>(partial) = ~min(__float_as_uint(value), 0xfffffffeu);
}

DEVICE float awaited(float& partial) {
    u32 word;
    do word = reinterpret_cast<volatile u32&>(partial);
    while (word == 0);
    return __uint_as_float(~word);
}

#define call_word(index) parameters[index]
// Loops of unknown length are short or already wide, so copies of them would only cost time.
#define ROLLED _Pragma("unroll 1")
#define let const auto
#define var auto
