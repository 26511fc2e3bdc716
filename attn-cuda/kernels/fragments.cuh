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
