// Inactive heads have no items. Their outputs get zeros, and their LSEs -inf, from here.

constexpr int CLEARED_ROWS = 32;

// One of `warps` warps clears its share, 32 rows of one head at a time.
DEVICE void clear_share(const Params& p, u32 warp, u32 warps) {
    constexpr int WIDTH = IS_VECTORISED ? 16 / sizeof(Output) : 1, ROW_STORES = VALUE_SIZE / WIDTH;
    const u32 strips = ceil_div(p.q_positions, CLEARED_ROWS);
#pragma unroll 1
    for (u32 unit = warp; unit < p.cleared_strips; unit += warps) {
        const u32 whole = unit / strips, batch = whole / p.q_heads, head = whole - batch * p.q_heads;
        if (__ldg(p.out_heads + head) >= 0) continue;
        const int first = (unit - whole * strips) * CLEARED_ROWS, rows = min(CLEARED_ROWS, p.q_positions - first);
        if (p.lse.data && lane() < rows) *p.lse.at<float>(batch, head, first + lane()) = -INF;
        Output* strip = p.out.at<Output>(batch, head, first);
#pragma unroll 1
        for (u32 n = lane(); n < rows * ROW_STORES; n += 32) {
            Output* row = strip + n / ROW_STORES * p.out.stride[2];
            if constexpr (IS_VECTORISED) __stcs(reinterpret_cast<uint4*>(row) + n % ROW_STORES, uint4{0, 0, 0, 0});
            else row[n % ROW_STORES * p.out.stride[3]] = {};
        }
    }
}

extern "C" __global__ void __launch_bounds__(256) clear_heads(const __grid_constant__ Params p) {
    clear_share(p, 8 * blockIdx.x + threadIdx.x / 32, 8 * gridDim.x);
}
