// `refine_lists` for a block mask: one lookup a tile, and a warp takes 32 tiles at once. A listed
// tile is marked as masked only where some other mask needs it.

// Mirrors `block_mask.rs`.
struct BlockMask {
    Tensor keep;
    int rows, keys, heads_per_entry, unused;
};

DEVICE int survey_blocks(const Params& p, const BlockMask& blocks, const Item& item, int tile) {
    const int first_row = query_of(p, item.row);
    const int last_row = min(query_of(p, item.row + ROWS - 1), item.q_len - 1);
    const int last_key = min(tile * KEYS + KEYS, item.kv_len) - 1;
    const int last_head = (item.head + p.fold - 1) / blocks.heads_per_entry;
    int seen = 0;
    for (int head = item.head / blocks.heads_per_entry; head <= last_head; ++head) {
        for (int row = first_row / blocks.rows; row <= last_row / blocks.rows; ++row) {
            const unsigned char* kept = blocks.keep.at<unsigned char>(item.sequence, head, row);
            for (int key = tile * KEYS / blocks.keys; key <= last_key / blocks.keys; ++key) {
                seen |= kept[key * blocks.keep.stride[3]] ? SOME_KEPT : SOME_HIDDEN;
            }
        }
    }
    return seen;
}

extern "C" __global__ void __launch_bounds__(32)
refine_blocks(const Params p, const BlockMask blocks, int2* refined) {
    const Item item = p.items[blockIdx.x];
    if (IS_UPDATABLE && item.rows == 0) return;
    int2* list = refined + item.partial;
    const int runs = p.lists[item.list].y;
    int2 header{0, 0};
    for (int index = 1; index <= runs; ++index) {
        const int2 run = p.lists[item.list + index];
        for (int first = run.x >> 1; first < run.y; first += 32) {
            const int tile = first + lane();
            const int seen = tile < run.y ? survey_blocks(p, blocks, item, tile) : 0;
            const bool is_kept = seen & SOME_KEPT, is_masked = (run.x & 1) || (seen & SOME_HIDDEN);
            const u32 kept = __ballot_sync(ALL_LANES, is_kept);
            const u32 masked = __ballot_sync(ALL_LANES, is_kept && is_masked);
            const u32 plain = kept & ~masked;
            const u32 starts = (masked & ~(masked << 1)) | (plain & ~(plain << 1));
            if (starts >> lane() & 1) {
                // A run ends at the first later lane that is not of its kind.
                const int length = __ffsll(~(u64(is_masked ? masked : plain) >> lane())) - 1;
                const int place = header.y + 1 + __popc(starts & ((1u << lane()) - 1));
                list[place] = int2{2 * tile + is_masked, tile + length};
            }
            header.x += __popc(kept);
            header.y += __popc(starts);
        }
    }
    if (lane() == 0) list[0] = header;
}
