// The `wgmma` family's shared memory, and the two warps that fill it.

constexpr int CONSUMERS = ROWS / 64;

constexpr int Q_BOX_BYTES = 128 * ROWS, KV_BOX_BYTES = 128 * KEYS;
constexpr int V_BYTES = IS_FP8 ? VALUE_SIZE * KEYS : VALUE_BOXES * KV_BOX_BYTES;

// A consumer reads the next item before it has written this one, and the loader is one more ahead.
constexpr int ITEM_STAGES = 4;
constexpr int NO_MORE_ITEMS = -1;

struct Shared {
    char q[Q_STAGES][HEAD_BOXES * Q_BOX_BYTES];
    char k[STAGES][HEAD_BOXES * KV_BOX_BYTES];
    char v[STAGES][V_BYTES];
#if BANKS_IN_SHARED
    float4 banked[VALUE_SIZE / 8][128 * CONSUMERS];
#endif
    Item items[ITEM_STAGES];
    Ring<ITEM_STAGES> item_ring;
    Ring<Q_STAGES> q_ring;
    Ring<STAGES> k_ring, v_ring;
    Barrier last_values;

    DEVICE void initialise() {
        item_ring.initialise(128 * CONSUMERS + 32);
        q_ring.initialise(4 * CONSUMERS);
        k_ring.initialise(4 * CONSUMERS);
        v_ring.initialise(4 * CONSUMERS);
        last_values.initialise(1);
        fence_async_proxy();
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// True in one lane, in a way that lets the compiler keep a copy's operands uniform.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

struct TensorMaps { TensorMap q, k, v; };

// A paged tile comes in pieces of `box_keys` keys, none of which crosses a page, and each lane finds
// one. Pieces past the sequence's end have no page, and repeat the first.
DEVICE KeyPlace find_piece(const Params& p, const Item& item, int tile_key) {
    const int key = IS_PAGED ? lane() * p.box_keys : 0;
    return locate(p, item, key < min(KEYS, item.kv_len - tile_key) ? tile_key + key : tile_key);
}

// Under pages, the whole warp calls this. Otherwise one thread does.
template <int BOXES>
DEVICE void copy_keys(char* target, const TensorMap& map, Barrier& barrier, const Params& p, int kv_head, KeyPlace piece) {
    if (!IS_PAGED) return copy_tile<BOXES, KV_BOX_BYTES>(target, map, barrier, kv_head, piece.position, piece.batch);
    // No lane may still be waiting for the buffer when its copies start, or it could miss a whole turn.
    __syncwarp();
    if (lane() == 0) barrier.expect(BOXES * KV_BOX_BYTES);
#pragma unroll 1
    for (int n = 0, key = 0; key < KEYS; ++n, key += p.box_keys) {
        const int page = __shfl_sync(ALL_LANES, piece.batch, n), slot = __shfl_sync(ALL_LANES, piece.position, n);
        if (!is_elected()) continue;
        UNROLL for (int box = 0; box < BOXES; ++box) {
            copy_box(target + box * KV_BOX_BYTES + 128 * key, map, barrier, box * BOX_FEATURES, kv_head, slot, page);
        }
    }
}

// One thread takes items, announces them, and copies their queries and keys. Under pages, the rest of
// its warp comes along to find them.
DEVICE void load_items(Shared& shared, const Params& p, const TensorMaps& maps) {
    const bool leads = !IS_PAGED || lane() == 0;
    Turn<ITEM_STAGES> item_turn;
    Turn<Q_STAGES> q_turn;
    Turn<STAGES> k_turn;
    // A plan that can be updated keeps its number of items behind the counter.
    const auto count = [&]() -> u32 { return IS_UPDATABLE ? __ldg(p.counter + 1) : p.item_count; };
    // Each item takes one ticket, so the counter is back at 0 for the next launch.
    const auto take_ticket = [&] { return p.counter && leads ? gridDim.x + atomicInc(p.counter, count() - 1) : count(); };

    for (u32 index = blockIdx.x;; item_turn.advance()) {
        if (IS_PAGED) index = uniform(index);
        if (index >= count()) break;
        const Item item = find_item(p, index);
        if (leads) {
            Barrier& announced = shared.item_ring.claim(item_turn);
            shared.items[item_turn.stage()] = item;
            announced.arrive();
        }
        if (item.tiles == 0) index = take_ticket();

        const int kv_head = u32(item.head) / p.group, position = item.q_start + query_of(p, item.row);
        TileCursor cursor(p, item);
#pragma unroll 1
        for (int step = 0; step < item.tiles; ++step) {
            // Late enough to balance the blocks, and early enough to hide the round trip.
            if (step == max(item.tiles - 2, 0)) index = take_ticket();
            const KeyPlace piece = find_piece(p, item, cursor.next());
            copy_keys<HEAD_BOXES>(shared.k[k_turn.stage()], maps.k, shared.k_ring.claim(k_turn), p, kv_head, piece);
            k_turn.advance();
            if (step > 0 || !leads) continue;
            copy_tile<HEAD_BOXES, Q_BOX_BYTES>(shared.q[q_turn.stage()], maps.q, shared.q_ring.claim(q_turn),
                                               item.head, position, item.q_batch);
            q_turn.advance();
        }
    }
    if (!leads) return;
    Barrier& announced = shared.item_ring.claim(item_turn);
    shared.items[item_turn.stage()] = {};
    shared.items[item_turn.stage()].tiles = NO_MORE_ITEMS;
    announced.arrive();
}

// One warp copies the values. It runs apart from the keys, so neither waits for the other's buffer.
DEVICE void load_values(Shared& shared, const Params& p, const TensorMaps& maps) {
    Turn<ITEM_STAGES> item_turn;
    Turn<STAGES> v_turn;
    u32 last_values_parity = 0;
    for (;; shared.item_ring.release_as_thread(item_turn)) {
        shared.item_ring.await(item_turn);
        const Item& item = shared.items[item_turn.stage()];
        if (item.tiles == NO_MORE_ITEMS) return;

        const int kv_head = u32(item.head) / p.group;
        TileCursor cursor(p, item);
#pragma unroll 1
        for (int step = 0; step < item.tiles; ++step, v_turn.advance()) {
            const int tile_key = cursor.next();
            const KeyPlace piece = find_piece(p, item, tile_key);
            Barrier& full = shared.v_ring.claim(v_turn);
            char* tile = shared.v[v_turn.stage()];
            // In a batch with no list, sequences end where the tensor does, and the copy pads with zeros.
            const bool overruns = !IS_FP8 && p.items && tile_key + KEYS > item.kv_len;
            if (lane() == 0 && IS_FP8) {
                full.expect(V_BYTES);
                copy_bytes(tile, p.value_tiles + i64(item.value_tile + tile_key / KEYS) * V_BYTES, full, V_BYTES);
            } else if (IS_PAGED || lane() == 0) {
                copy_keys<VALUE_BOXES>(tile, maps.v, overruns ? shared.last_values : full, p, kv_head, piece);
            }
            __syncwarp();
            if (overruns) {
                shared.last_values.wait(last_values_parity);
                last_values_parity ^= 1;
                clear_rows_from<VALUE_BOXES>(tile, item.kv_len - tile_key);
                full.arrive_as_warp();
            }
        }
    }
}
