// Element types and their conversions. NVRTC has no headers, so all of it is inline PTX.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using i8 = signed char;

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct f8e4m3 { unsigned char bits; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

#define INF __int_as_float(0x7f800000)
[[maybe_unused]] constexpr float LOG2_E = 1.4426950408889634f;
constexpr u32 ALL_LANES = 0xffffffff;

constexpr __device__ int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr __device__ int round_up(int a, int b) { return ceil_div(a, b) * b; }

DEVICE int lane() { return threadIdx.x & 31; }

// Tells the compiler that a value is the same across the warp, so that it can use uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

DEVICE float widen(float value) { return value; }
DEVICE float widen(i8 value) { return value; }
DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// In an f16's place, the bits read 2^8 too small, subnormals included.
DEVICE float widen(f8e4m3 value) {
    const u32 size = value.bits & 0x7f;
    const unsigned short bits = size == 0x7f ? 0x7fff : (value.bits & 0x80) << 8 | size << 7;
    return widen(f16{bits}) * 256.0f;
}

template <class T> DEVICE T narrow(float value) {
    if constexpr (SAME<T, f16>) {
        f16 half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
        return half;
    } else if constexpr (SAME<T, bf16>) {
        // By hand, since cards before sm_80 lack the instruction.
        const u32 bits = __float_as_uint(value);
        return {(unsigned short)(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
        return value;
    }
}

// Two 16-bit floats in one word, `low` first in memory.
template <class T> DEVICE u32 pack(float low, float high) {
    u32 pair;
    if constexpr (SAME<T, f16>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four 8 x 16-byte matrices, whose rows are at the addresses of lanes 0-7, 8-15, 16-23 and 24-31.
DEVICE void load_matrices(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address));
}

DEVICE float warp_max(float value) {
    for (int step = 16; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

DEVICE float warp_sum(float value) {
    for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}
