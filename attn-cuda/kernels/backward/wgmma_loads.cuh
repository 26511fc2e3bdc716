// The shared memory of the backward pass on wgmma, and the three warps that fill it. "Heads" are rows
// of Q or K, and "values" rows of d_out or V.

constexpr int CONSUMERS = ROWS / 64;
constexpr int HELD_BOX_BYTES = 128 * 64, STREAMED_BOX_BYTES = 128 * KEYS;
// dV alone needs no values.
constexpr int HELD_BOXES = HEAD_BOXES + (GIVES_HEADS ? VALUE_BOXES : 0);

constexpr int ITEM_STAGES = 4;
constexpr int NO_MORE_ITEMS = -1;

struct Shared {
    char held[CONSUMERS][HELD_BOXES * HELD_BOX_BYTES];
    char heads[STAGES][HEAD_BOXES * STREAMED_BOX_BYTES];
    char values[STAGES][VALUE_BOXES * STREAMED_BOX_BYTES];
    // Of streamed queries, ordered so that a thread's four columns of each 16 are neighbours.
    float4 bases[STAGES][KEYS / 4], shifts[STAGES][KEYS / 4], deltas[STAGES][KEYS / 4];
    Item items[ITEM_STAGES];
    Ring<ITEM_STAGES> item_ring;
    Ring<1> held_rings[CONSUMERS];
    Ring<STAGES> head_ring, value_ring;
    Barrier last_heads, last_values;

    DEVICE void initialise() {
        item_ring.initialise(128 * CONSUMERS + 2 * 32);
        for (Ring<1>& ring : held_rings) ring.initialise(4);
        head_ring.initialise(4 * CONSUMERS);
        // Each thread reads the terms by itself.
        value_ring.initialise((HOLDS_KEYS ? 128 : 4) * CONSUMERS);
        last_heads.initialise(1);
        last_values.initialise(1);
        fence_async_proxy();
    }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct TensorMaps { TensorMap q, d_out, k, v; };

// Where an item's sequence starts in one of the four tensors.
struct Source {
    const TensorMap& map;
    int head, start, batch;
};

template <bool IS_KEYS, bool IS_VALUES>
DEVICE Source source_of(const Params& p, const TensorMaps& maps, const Item& item) {
    if (IS_KEYS) return {IS_VALUES ? maps.v : maps.k, int(u32(item.head) / p.group), item.kv_start, item.kv_batch};
    return {IS_VALUES ? maps.d_out : maps.q, IS_VALUES ? result_head(item) : item.head, item.q_start, item.q_batch};
}

// Starts a copy of the terms of a tile of queries, which holds the barrier's phase open.
DEVICE void copy_terms(Shared& shared, int stage, Barrier& full, const Gradients& g, const Item& item, int first) {
    const auto copy = [](float4* target, int column, const float* source, bool is_read) {
        const int place = column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :: "r"(shared_address(target) + 4 * place), "l"(source), "r"(is_read ? 4 : 0) : "memory");
    };
#pragma unroll 1
    for (int column = lane(); column < KEYS; column += 32) {
        const RowTerms* terms = query_row<RowTerms>(g.terms, item, first + column);
        copy(shared.bases[stage], column, &terms->base, first + column < item.q_len);
        copy(shared.shifts[stage], column, &terms->shift, first + column < item.q_len);
        if (GIVES_DK) copy(shared.deltas[stage], column, &terms->delta, first + column < item.q_len);
    }
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(shared_address(&full)) : "memory");
    __syncwarp();
}

// A warp that copies the streamed heads, or the streamed values.
template <bool IS_VALUES> struct Streamer {
    static constexpr int BOXES = IS_VALUES ? VALUE_BOXES : HEAD_BOXES;
    Turn<STAGES> turn;
    u32 last_parity = 0;

    DEVICE void copy(Shared& shared, const Params& p, const Gradients& g, const TensorMaps& maps, const Item& item) {
        Barrier& last = IS_VALUES ? shared.last_values : shared.last_heads;
        TileCursor cursor(p, item);
#pragma unroll 1
        for (int left = item.tiles; left > 0; --left, turn.advance()) {
            const int first = cursor.next(), rows = streamed_length(item) - first;
            Barrier& full = (IS_VALUES ? shared.value_ring : shared.head_ring).claim(turn);
            char* tile = IS_VALUES ? shared.values[turn.stage()] : shared.heads[turn.stage()];
            if (IS_VALUES && HOLDS_KEYS) copy_terms(shared, turn.stage(), full, g, item, first);

            // Where sequences end as the tensor does, the copy pads with zeros.
            const bool overruns = g.has_gaps && rows < KEYS;
            if (lane() == 0) {
                const Source from = source_of<!HOLDS_KEYS, IS_VALUES>(p, maps, item);
                copy_tile<BOXES, STREAMED_BOX_BYTES>(tile, from.map, overruns ? last : full, from.head,
                                                     from.start + first, from.batch);
            }
            __syncwarp();
            if (!overruns) continue;
            last.wait(last_parity);
            last_parity ^= 1;
            clear_rows_from<BOXES>(tile, rows);
            full.arrive_as_warp();
        }
    }
};

// This warp also takes the items, and announces them.
DEVICE void load_heads(Shared& shared, const Params& p, const Gradients& g, const TensorMaps& maps) {
    Turn<ITEM_STAGES> item_turn;
    Streamer<false> streamer;
    for (int index = blockIdx.x;; item_turn.advance()) {
        Item& item = shared.items[item_turn.stage()];
        Barrier& announced = shared.item_ring.claim(item_turn);
        __syncwarp();
        if (lane() == 0) {
            if (index == NO_MORE_ITEMS) item.tiles = NO_MORE_ITEMS;
            else item = listed_item(p, index);
            announced.arrive();
        }
        __syncwarp();
        if (index == NO_MORE_ITEMS) return;
        streamer.copy(shared, p, g, maps, item);

        index = item.partial;
        if (index != NO_PARTIAL) continue;
        // Each chain takes one ticket, so the counter is back at 0 for the next launch.
        if (lane() == 0) index = gridDim.x + atomicInc(p.counter, p.item_count - 1);
        index = uniform(index);
        if (u32(index) >= p.item_count) index = NO_MORE_ITEMS;
    }
}

template <class Visit> DEVICE void for_each_item(Shared& shared, Visit visit) {
    for (Turn<ITEM_STAGES> turn;; shared.item_ring.release_as_thread(turn)) {
        shared.item_ring.await(turn);
        const Item& item = shared.items[turn.stage()];
        if (item.tiles == NO_MORE_ITEMS) return;
        visit(item);
    }
}

DEVICE void load_values(Shared& shared, const Params& p, const Gradients& g, const TensorMaps& maps) {
    Streamer<true> streamer;
    for_each_item(shared, [&](const Item& item) { streamer.copy(shared, p, g, maps, item); });
}

// Each consumer has its own barriers, so that one can start an item while another ends the last.
// Whatever held rows past a sequence's end contain, it reaches only their own gradients.
DEVICE void load_held(Shared& shared, const Params& p, const TensorMaps& maps) {
    Turn<1> turn;
    bool starts_chain = true;
    for_each_item(shared, [&](const Item& item) {
#pragma unroll 1
        for (int consumer = 0; starts_chain && lane() == 0 && consumer < CONSUMERS; ++consumer) {
            Barrier& full = shared.held_rings[consumer].claim(turn);
            // A chain with no tiles may be an inactive head, whose rows are not to be read.
            if (item.tiles == 0 && item.partial == NO_PARTIAL) {
                full.arrive();
                continue;
            }
            full.expect(HELD_BOXES * HELD_BOX_BYTES);
            UNROLL for (int box = 0; box < HELD_BOXES; ++box) {
                const bool is_value = box >= HEAD_BOXES;
                const Source from = is_value ? source_of<HOLDS_KEYS, true>(p, maps, item)
                                             : source_of<HOLDS_KEYS, false>(p, maps, item);
                copy_box(shared.held[consumer] + box * HELD_BOX_BYTES, from.map, full,
                         (box - is_value * HEAD_BOXES) * BOX_FEATURES, from.head,
                         from.start + item.row + 64 * consumer, from.batch);
            }
        }
        __syncwarp();
        if (starts_chain) turn.advance();
        starts_chain = item.partial == NO_PARTIAL;
    });
}
