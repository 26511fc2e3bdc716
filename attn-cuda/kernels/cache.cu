// The operations around attention: append, page copy and merge. They move little beside it, so they
// learn types and sizes at run time, and one compile serves every problem.

// The structures below mirror `cache.rs`.
enum Type : int { F32, F16, BF16, FP8, INT8 };

struct Rows {
    char* data;
    i64 stride[4];
    Type type;
    int padding;

    DEVICE i64 row(int a, int b, int c) const { return a * stride[0] + b * stride[1] + c * stride[2]; }
    DEVICE float& single(i64 row) const { return reinterpret_cast<float*>(data)[row]; }
};

constexpr int BLOCK_WARPS = 8;

// A warp takes a row, and a lane every 32nd feature, this many at a time.
constexpr int HELD = 4;
using Held = float[HELD];

DEVICE int held_feature(int first, int n) { return first + 32 * n + lane(); }

template <class T> DEVICE void read_as(Held& values, const Rows& rows, i64 row, const int (&features)[HELD]) {
    UNROLL for (int n = 0; n < HELD; ++n) {
        values[n] = widen(reinterpret_cast<const T*>(rows.data)[row + features[n] * rows.stride[3]]);
    }
}

DEVICE void read(Held& values, const Rows& rows, i64 row, const int (&features)[HELD]) {
    if (rows.type == F32) read_as<float>(values, rows, row, features);
    else if (rows.type == F16) read_as<f16>(values, rows, row, features);
    else read_as<bf16>(values, rows, row, features);
}

// By hand, since cards before sm_89 lack the instruction. Below 2^-6 the codes count steps of 2^-9.
DEVICE unsigned char to_fp8(float value) {
    if (value != value) return 0x7f;
    const float size = fminf(fabsf(value), 448.0f);
    const u32 bits = __float_as_uint(size), rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const u32 code = size < 0x1p-6f ? __float2int_rn(size * 512.0f) : rounded - (120 << 3);
    return code | (__float_as_uint(value) >> 24 & 0x80);
}

DEVICE void write(const Rows& rows, i64 row, int first, int size, const Held& values) {
    UNROLL for (int n = 0; n < HELD; ++n) {
        if (held_feature(first, n) >= size) continue;
        const i64 at = row + held_feature(first, n) * rows.stride[3];
        if (rows.type == F32) reinterpret_cast<float*>(rows.data)[at] = values[n];
        else if (rows.type == F16) reinterpret_cast<f16*>(rows.data)[at] = narrow<f16>(values[n]);
        else if (rows.type == BF16) reinterpret_cast<bf16*>(rows.data)[at] = narrow<bf16>(values[n]);
        else if (rows.type == FP8) rows.data[at] = to_fp8(values[n]);
        else rows.data[at] = max(-127, min(__float2int_rn(values[n]), 127));
    }
}

struct Write {
    Rows source, target, scales;
    int heads, features, is_pooled, is_rotated, computes_scales, padding;
};

struct Append {
    Write writes[3];
    const u32* slots;
    const float2* cos_sin;
    u32 tokens, positions, all_heads, page_size;
    int rotary_start, pairs, pairs_neighbours, padding;
};

constexpr u32 NO_SLOT = 0xffffffff;

// Reads part of a row, rotated. Lanes past the end repeat the last feature.
DEVICE void read_rotated(Held& values, const Append& a, const Write& w, i64 row, u32 token, int first) {
    int features[HELD], partners[HELD];
    float2 turns[HELD];
    UNROLL for (int n = 0; n < HELD; ++n) {
        partners[n] = features[n] = min(held_feature(first, n), w.features - 1);
        const int place = features[n] - a.rotary_start;
        if (!w.is_rotated || place < 0 || place >= 2 * a.pairs) continue;
        const bool is_second = a.pairs_neighbours ? place & 1 : place >= a.pairs;
        const int pair = a.pairs_neighbours ? place / 2 : place - is_second * a.pairs;
        partners[n] += (is_second ? -1 : 1) * (a.pairs_neighbours ? 1 : a.pairs);
        turns[n] = __ldg(a.cos_sin + i64(token) * a.pairs + pair);
    }
    read(values, w.source, row, features);
    if (!w.is_rotated) return;
    Held others;
    read(others, w.source, row, partners);
    UNROLL for (int n = 0; n < HELD; ++n) {
        if (partners[n] == features[n]) continue;
        const float along = __fmul_rn(values[n], turns[n].x), across = __fmul_rn(others[n], turns[n].y);
        values[n] = partners[n] < features[n] ? __fadd_rn(along, across) : __fsub_rn(along, across);
    }
}

// NaN for a row that is not finite.
DEVICE float compute_scale(const Append& a, const Write& w, i64 row, u32 token) {
    float largest = 0.0f;
    bool is_finite = true;
    for (int first = 0; first < w.features; first += 32 * HELD) {
        Held values;
        read_rotated(values, a, w, row, token, first);
        UNROLL for (int n = 0; n < HELD; ++n) {
            largest = fmaxf(largest, fabsf(values[n]));
            is_finite &= fabsf(values[n]) < INF;
        }
    }
    const float scale = __fmul_rn(warp_max(largest), w.target.type == FP8 ? 1.0f / 448.0f : 1.0f / 127.0f);
    return __all_sync(ALL_LANES, is_finite) ? fmaxf(scale, 0x1p-60f) : __int_as_float(0x7fc00000);
}

// One warp takes one head of one token, of K, V or Q.
extern "C" __global__ void __launch_bounds__(32 * BLOCK_WARPS) append(const __grid_constant__ Append a) {
    const u32 index = blockIdx.x * BLOCK_WARPS + threadIdx.x / 32, token = index / a.all_heads;
    if (token >= a.tokens) return;
    int head = index - token * a.all_heads, which = 0;
    while (head >= a.writes[which].heads) head -= a.writes[which++].heads;
    const Write& w = a.writes[which];

    const u32 batch = token / a.positions, position = token - batch * a.positions, slot = __ldg(a.slots + token);
    if (w.is_pooled && slot == NO_SLOT) return;
    const u32 outer = w.is_pooled ? slot / a.page_size : batch;
    const u32 inner = w.is_pooled ? slot - outer * a.page_size : position;
    const i64 source = w.source.row(batch, head, position), target = w.target.row(outer, head, inner);

    float scale = 1.0f;
    if (w.scales.data) {
        float& stored = w.scales.single(w.scales.row(outer, head, inner));
        scale = w.computes_scales ? compute_scale(a, w, source, token) : stored;
        if (w.computes_scales && lane() == 0) stored = scale;
    }
    const float inverse = __frcp_rn(scale);
    for (int first = 0; first < w.features; first += 32 * HELD) {
        Held values;
        read_rotated(values, a, w, source, token, first);
        UNROLL for (int n = 0; w.scales.data && n < HELD; ++n) {
            values[n] = w.computes_scales && scale != scale ? 0.0f : __fmul_rn(values[n], inverse);
        }
        write(w.target, target, first, w.features, values);
    }
}

// The pool's elements are `width` bytes, whatever its type.
struct Copies {
    Rows pool;
    const uint3* from_to_rows;
    u32 heads, features, width, padding;
};

template <class T> DEVICE void copy_head(const Copies& c, uint3 copy, int head) {
    T* pool = reinterpret_cast<T*>(c.pool.data);
    for (u32 row = threadIdx.x / 32; row < copy.z; row += BLOCK_WARPS) {
        const i64 from = c.pool.row(copy.x, head, row), to = c.pool.row(copy.y, head, row);
        for (u32 n = lane(); n < c.features; n += 32) pool[to + n * c.pool.stride[3]] = pool[from + n * c.pool.stride[3]];
    }
}

extern "C" __global__ void __launch_bounds__(32 * BLOCK_WARPS) copy_pages(const __grid_constant__ Copies c) {
    const uint3 copy = c.from_to_rows[blockIdx.x];
    for (u32 head = blockIdx.y; head < c.heads; head += gridDim.y) {
        if (c.width == 1) copy_head<char>(c, copy, head);
        else if (c.width == 2) copy_head<short>(c, copy, head);
        else if (c.width == 4) copy_head<u32>(c, copy, head);
        else copy_head<u64>(c, copy, head);
    }
}

struct Merge {
    Rows outs[2], lses[2], out, lse;
    u32 rows, heads, positions;
    int features;
};

// One warp takes one row.
extern "C" __global__ void __launch_bounds__(32 * BLOCK_WARPS) merge(const __grid_constant__ Merge m) {
    const u32 index = blockIdx.x * BLOCK_WARPS + threadIdx.x / 32;
    if (index >= m.rows) return;
    const u32 position = index % m.positions, head = index / m.positions % m.heads, batch = index / m.positions / m.heads;
    const auto row = [&](const Rows& rows) { return rows.row(batch, head, position); };

    const float lses[2]{m.lses[0].single(row(m.lses[0])), m.lses[1].single(row(m.lses[1]))};
    const float top = fmaxf(lses[0], lses[1]);
    const auto weigh = [&](float lse) { return lse == -INF ? 0.0f : expf(lse - top); };
    const float weights[2]{weigh(lses[0]), weigh(lses[1])}, total = weights[0] + weights[1];
    if (m.lse.data && lane() == 0) m.lse.single(row(m.lse)) = top + logf(total);

    for (int first = 0; first < m.features; first += 32 * HELD) {
        int features[HELD];
        UNROLL for (int n = 0; n < HELD; ++n) features[n] = min(held_feature(first, n), m.features - 1);
        Held parts[2], merged;
        UNROLL for (int part = 0; part < 2; ++part) read(parts[part], m.outs[part], row(m.outs[part]), features);
        UNROLL for (int n = 0; n < HELD; ++n) {
            const auto term = [&](int part) { return lses[part] == -INF ? 0.0f : weights[part] * parts[part][n]; };
            merged[n] = total == 0.0f ? 0.0f : (term(0) + term(1)) / total;
        }
        write(m.out, row(m.out), first, m.features, merged);
    }
}
