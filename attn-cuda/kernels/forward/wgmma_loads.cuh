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

struct TensorMaps { TensorMap q, k, v; };

// One thread takes items, announces them, and copies their queries and keys.
DEVICE void load_items(Shared& shared, const Params& p, const TensorMaps& maps) {
    Turn<ITEM_STAGES> item_turn;
    Turn<Q_STAGES> q_turn;
    Turn<STAGES> k_turn;
    // Each item takes one ticket, so the counter is back at 0 for the next launch.
    const auto take_ticket = [&] {
        return p.counter ? gridDim.x + atomicInc(p.counter, p.item_count - 1) : p.item_count;
    };

    for (u32 index = blockIdx.x; index < p.item_count; item_turn.advance()) {
        const Item item = find_item(p, index);
        Barrier& announced = shared.item_ring.claim(item_turn);
        shared.items[item_turn.stage()] = item;
        announced.arrive();
        if (item.tiles == 0) index = take_ticket();

        const int kv_head = u32(item.head) / p.group, position = item.q_start + query_of(p, item.row);
        TileCursor cursor(p, item);
#pragma unroll 1
        for (int step = 0; step < item.tiles; ++step) {
            // Late enough to balance the blocks, and early enough to hide the round trip.
            if (step == max(item.tiles - 2, 0)) index = take_ticket();
            copy_tile<HEAD_BOXES, KV_BOX_BYTES>(shared.k[k_turn.stage()], maps.k, shared.k_ring.claim(k_turn),
                                                kv_head, item.kv_start + cursor.next(), item.kv_batch);
            k_turn.advance();
            if (step > 0) continue;
            copy_tile<HEAD_BOXES, Q_BOX_BYTES>(shared.q[q_turn.stage()], maps.q, shared.q_ring.claim(q_turn),
                                               item.head, position, item.q_batch);
            q_turn.advance();
        }
    }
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
            Barrier& full = shared.v_ring.claim(v_turn);
            char* tile = shared.v[v_turn.stage()];
            // In a batch with no list, sequences end where the tensor does, and the copy pads with zeros.
            const bool overruns = !IS_FP8 && p.items && tile_key + KEYS > item.kv_len;
            if (lane() == 0 && IS_FP8) {
                full.expect(V_BYTES);
                copy_bytes(tile, p.value_tiles + i64(item.value_tile + tile_key / KEYS) * V_BYTES, full, V_BYTES);
            } else if (lane() == 0) {
                copy_tile<VALUE_BOXES, KV_BOX_BYTES>(tile, maps.v, overruns ? shared.last_values : full,
                                                     kv_head, item.kv_start + tile_key, item.kv_batch);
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
