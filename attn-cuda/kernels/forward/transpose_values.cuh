// 8-bit wgmma cannot transpose an operand. This kernel runs ahead of it, and rewrites each tile of
// values as the swizzled [feature][key] block that it reads, with zeros past the sequence's end.

// A block takes some of the tiles of one item's sequence and head.
extern "C" __global__ void __launch_bounds__(256) transpose_values(const Params p) {
    static_assert(KEYS == 128);
    constexpr int ROW_WORDS = VALUE_SIZE / 4;
    // Each 16 keys start one word later, so that the gather below has no bank conflicts.
    __shared__ u32 words[KEYS * ROW_WORDS + KEYS / 16];
    const Item item = p.items ? p.items[blockIdx.x] : uniform_item(p, blockIdx.x);
    const Input* values = first_key(p.v, p, item);

    for (int tile = blockIdx.y; tile * KEYS < item.kv_len; tile += gridDim.y) {
#pragma unroll 8
        for (int n = threadIdx.x; n < KEYS * ROW_WORDS; n += 256) {
            const int key = tile * KEYS + n / ROW_WORDS;
            const u32* row = reinterpret_cast<const u32*>(values + key * p.v.stride[2]);
            words[n + n / ROW_WORDS / 16] = key < item.kv_len ? row[n % ROW_WORDS] : 0;
        }
        __syncthreads();

        char* block = p.value_tiles + i64(item.value_tile + tile) * VALUE_SIZE * KEYS;
        for (int n = threadIdx.x; n < 8 * VALUE_SIZE; n += 256) {
            const int feature = n / 8, chunk = n % 8;
            const auto* column = reinterpret_cast<unsigned char*>(words + chunk * (16 * ROW_WORDS + 1)) + feature;
            // A thread's four weights are of keys 2t, 2t + 1, 2t + 8 and 2t + 9.
            u32 packed[4]{};
            UNROLL for (int slot = 0; slot < 16; ++slot) {
                const int key = slot / 4 * 2 + slot % 4 / 2 * 8 + slot % 2;
                packed[slot / 4] |= u32(column[key * VALUE_SIZE]) << 8 * (slot % 4);
            }
            reinterpret_cast<uint4*>(block)[8 * feature + (chunk ^ feature % 8)] =
                {packed[0], packed[1], packed[2], packed[3]};
        }
        __syncthreads();
    }
}
