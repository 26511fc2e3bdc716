// The operations of the expression language. Each is total, and agrees with the scalar evaluator.

struct At { int batch, head, kv_head, q, row, kv, q_len, kv_len; };

// One of the expression's programs at one score. The compiler merges the row's and key's terms.
#define EVALUATE(name, score, at) \
    expression.name##_at(score, expression.name##_row(at), expression.name##_key(at))

// The two structures below mirror `arguments.rs`.
struct Table {
    const u32* words;
    i64 last;

    DEVICE u32 read(int index) const { return __ldg(words + max(min(index, int(last)), 0)); }
};

struct Lookup {
    const void* data;
    i64 stride[4];
    int last[4];

    template <class T> DEVICE T read(int a, int b, int c, int d) const {
        return static_cast<const T*>(data)[offset(a, b, c, d)];
    }

    DEVICE i64 offset(int a, int b, int c, int d) const {
        return step(0, a) + step(1, b) + step(2, c) + step(3, d);
    }

    DEVICE i64 step(int axis, int index) const {
        return u32(max(min(index, last[axis]), 0)) * stride[axis];
    }
};

#define UNARY(name, Result, Input, value) DEVICE Result op_##name(Input a) { return value; }
#define BINARY(name, Result, Input, value) DEVICE Result op_##name(Input a, Input b) { return value; }
#define COMMON(suffix, T) \
    BINARY(lt_##suffix, bool, T, a < b) \
    BINARY(le_##suffix, bool, T, a <= b) \
    BINARY(eq_##suffix, bool, T, a == b) \
    BINARY(ne_##suffix, bool, T, a != b) \
    DEVICE T op_select_##suffix(bool condition, T a, T b) { return condition ? a : b; }

COMMON(f32, float)
COMMON(i32, int)
COMMON(bool, bool)

UNARY(not_bool, bool, bool, !a)
UNARY(to_i32_bool, int, bool, a)
BINARY(and_bool, bool, bool, a & b)
BINARY(or_bool, bool, bool, a | b)
BINARY(xor_bool, bool, bool, a != b)

// Signed overflow is undefined in C++, so wrapping goes through unsigned words.
UNARY(neg_i32, int, int, 0u - u32(a))
UNARY(abs_i32, int, int, a < 0 ? 0u - u32(a) : a)
UNARY(not_i32, int, int, ~a)
UNARY(to_f32_i32, float, int, __int2float_rn(a))
BINARY(add_i32, int, int, u32(a) + u32(b))
BINARY(sub_i32, int, int, u32(a) - u32(b))
BINARY(mul_i32, int, int, u32(a) * u32(b))
BINARY(min_i32, int, int, min(a, b))
BINARY(max_i32, int, int, max(a, b))
BINARY(and_i32, int, int, a & b)
BINARY(or_i32, int, int, a | b)
BINARY(xor_i32, int, int, a ^ b)
BINARY(shl_i32, int, int, u32(a) << (b & 31))
BINARY(shr_i32, int, int, a >> (b & 31))

DEVICE int op_div_i32(int a, int b) {
    const u32 size = op_abs_i32(a), divisor = max(u32(op_abs_i32(b)), 1u);
    const bool is_negative = (a ^ b) < 0;
    const u32 quotient = (size + (is_negative ? divisor - 1 : 0)) / divisor;
    return b == 0 ? 0 : is_negative ? 0u - quotient : quotient;
}

BINARY(rem_i32, int, int, b == 0 ? 0 : u32(a) - u32(op_div_i32(a, b)) * u32(b))

// The rounding intrinsics are never fused, so a mask's comparisons come out as they do on the host.
UNARY(neg_f32, float, float, -a)
UNARY(abs_f32, float, float, fabsf(a))
UNARY(exp_f32, float, float, expf(a))
UNARY(ln_f32, float, float, logf(a))
UNARY(erf_f32, float, float, erff(a))
UNARY(floor_f32, float, float, floorf(a))
UNARY(to_i32_f32, int, float, __float2int_rz(a))
BINARY(add_f32, float, float, __fadd_rn(a, b))
BINARY(sub_f32, float, float, __fsub_rn(a, b))
BINARY(mul_f32, float, float, __fmul_rn(a, b))
BINARY(min_f32, float, float, a < b || a != a ? a : b)
BINARY(max_f32, float, float, a > b || a != a ? a : b)

// The exactly rounded forms of these two call a subroutine, which would serialise wgmma.
DEVICE float op_div_f32(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float op_sqrt_f32(float a) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(a));
    return a;
}

// `tanh.approx` is good to 11 bits only, and a softcap multiplies that error. Near 0, where the
// exponential form cancels, an odd polynomial takes over.
DEVICE float op_tanh_f32(float a) {
    const float far = fmaf(-2.0f, fast_reciprocal(fast_exp2(a * (2 * LOG2_E)) + 1.0f), 1.0f);
    const float square = a * a;
    float series = fmaf(square, 0.0156124146f, -0.0522116755f);
    series = fmaf(square, series, 0.133131143f);
    series = fmaf(square, series, -0.333325974f);
    return square < 0.36f ? fmaf(a * square, series, a) : far;
}
