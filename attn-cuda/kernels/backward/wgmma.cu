// The backward pass on Hopper. Blocks are persistent. One warpgroup loads, and each of two others
// holds 64 rows of every item. For each streamed tile, two products give the dot products and the
// weights' gradients. Those become the left operands, in registers, of the products that add to the sums.

constexpr int HEAD_STEPS = ceil_div(HEAD_SIZE, 16), VALUE_STEPS = ceil_div(VALUE_SIZE, 16);
constexpr int TILE_STEPS = KEYS / 16;
constexpr bool IS_PLAIN = !HAS_SCORE && !HAS_DROPOUT;

struct Span { int start, end; };

// The streamed positions from the first that the band leaves to one held position, to the last that
// it leaves to another.
DEVICE Span seen_by(const Params& p, const Item& item, int first, int last) {
    const int lower = HOLDS_KEYS ? -item.q_offset - p.upper : item.q_offset + p.lower;
    const int upper = HOLDS_KEYS ? -item.q_offset - p.lower : item.q_offset + p.upper;
    const int start = max(first + lower, 0), end = min(last + upper + 1, streamed_length(item));
    return first < held_length(item) && start < end ? Span{start, end} : Span{0, 0};
}

// Starts result = held * tile^T, over their features. Four steps of 32 bytes cross one box.
template <int STEPS> DEVICE void multiply_rows(float (&result)[SCORES], const char* held, const char* tile) {
    const u32 left = describe(held, 16), right = describe(tile, 16);
    begin_products();
    UNROLL for (int step = 0; step < STEPS; ++step) {
        const auto at = [&](int box_bytes) { return (step / 4 * box_bytes + step % 4 * 32) >> 4; };
        score_product(result, left + at(HELD_BOX_BYTES), right + at(STREAMED_BOX_BYTES), step > 0);
    }
    commit_products();
}

struct Consumer {
    Shared& shared;
    const Params& p;
    const Expression& expression;
    const Gradients& g;
    const int index;
    const bool has_large_lse;

    Turn<ITEM_STAGES> item_turn;
    Turn<1> held_turn;
    // The tile being weighed, and the oldest heads and values that are still in use.
    Turn<STAGES> turn, head_turn, value_turn;
    // The band and the sequence keep all of a tile that starts between these.
    int first_whole, last_whole;
    // Of the thread's two rows, where queries are held.
    RowTerms row_terms[2];

    float dots[SCORES], d_weights[SCORES];
    u32 weights[TILE_STEPS][4], slopes[TILE_STEPS][4];
    float d_heads[HEAD_SIZE / 2], d_values[VALUE_SIZE / 2];

    DEVICE Consumer(Shared& shared, const Params& p, const Expression& expression, const Gradients& g, int index)
        : shared(shared), p(p), expression(expression), g(g), index(index),
          has_large_lse(uniform(*g.has_large_lse)) {}

    DEVICE const Item& item() const { return shared.items[item_turn.stage()]; }
    DEVICE const char* held_boxes(int first) const { return shared.held[index] + first * HELD_BOX_BYTES; }
    DEVICE int held_row(int r) const { return item().row + threadIdx.x / 32 * 16 - 64 + lane() / 4 + 8 * r; }

    // The score that a fragment's value `i` is, in the tile from `first`.
    DEVICE At at(const Item& item, int first, int i) const {
        return place(p, item, held_row(row_of(i)), first + 2 * (lane() % 4) + column_of(i));
    }

    DEVICE RowTerms terms_of(int i) const {
        if (!HOLDS_KEYS) return row_terms[row_of(i)];
        const auto column = [&](const float4 (&all)[STAGES][KEYS / 4]) {
            const float4 four = all[turn.stage()][i / 8 * 4 + lane() % 4];
            return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
        };
        return {column(shared.bases), column(shared.shifts), column(shared.deltas)};
    }

    // Whether the band and the sequence keep value `i`. All but a comparison is shared by a row.
    DEVICE bool is_inside(const Item& item, int first, int i) const {
        const int held = held_row(row_of(i));
        const Span seen = seen_by(p, item, held, held);
        return u32(first + 2 * (lane() % 4) - seen.start + column_of(i)) < u32(seen.end - seen.start);
    }

    DEVICE void start_dots() {
        shared.head_ring.await(turn);
        multiply_rows<HEAD_STEPS>(dots, held_boxes(0), shared.heads[turn.stage()]);
    }

    DEVICE void release_values() {
        if (HOLDS_KEYS) shared.value_ring.release_as_thread(value_turn);
        else shared.value_ring.release(value_turn);
    }

    // Starts the sums' products with the last tile that was weighed.
    DEVICE void start_sums() {
        const u32 heads = describe(shared.heads[head_turn.stage()], STREAMED_BOX_BYTES);
        const u32 values = describe(shared.values[value_turn.stage()], STREAMED_BOX_BYTES);
        begin_products();
        UNROLL for (int step = 0; GIVES_HEADS && step < TILE_STEPS; ++step) {
            head_product(d_heads, slopes[step], heads + 128 * step, true);
        }
        UNROLL for (int step = 0; GIVES_DV && step < TILE_STEPS; ++step) {
            value_product(d_values, weights[step], values + 128 * step, true);
        }
        commit_products();
    }

    template <int PENDING> DEVICE void await_sums() {
        await_products<PENDING>();
        if constexpr (GIVES_HEADS) pin(slopes), pin(d_heads), shared.head_ring.release(head_turn);
        if constexpr (GIVES_DV) pin(weights), pin(d_values), release_values();
    }

    // With no score change, the weights need not wait for their gradients.
    DEVICE void exponentiate(int first, bool is_edge, bool is_masked) {
        if (is_edge) {
            const Item part = item();
            UNROLL for (int i = 0; i < SCORES; ++i) {
                if (!is_inside(part, first, i)) dots[i] = -INF;
            }
        }
        if (is_masked) {
            const Item part = item();
            UNROLL for (int i = 0; i < SCORES; ++i) {
                if (!EVALUATE(mask, 0.0f, at(part, first, i))) dots[i] = -INF;
            }
        }
        if (has_large_lse) {
            UNROLL for (int i = 0; i < SCORES; ++i) dots[i] = weight_of<false>(dots[i] * p.scale, terms_of(i));
        } else {
            const float scale = p.scale * LOG2_E;
            UNROLL for (int i = 0; i < SCORES; ++i) dots[i] = fast_exp2(fmaf(dots[i], scale, terms_of(i).shift));
        }
    }

    // Leaves the weights in `dots`, and the slopes in `d_weights`.
    template <bool IS_ORDINARY> DEVICE void differentiate_all(int first, bool is_masked) {
        const Item part = item();
        UNROLL for (int i = 0; i < SCORES; ++i) {
            const At here = at(part, first, i);
            const bool is_kept = IS_ORDINARY
                || is_inside(part, first, i) & (!is_masked | EVALUATE(mask, 0.0f, here));
            const ScoreGradient factors = differentiate<IS_ORDINARY>(p, expression, g, here, terms_of(i), dots[i],
                                                                     GIVES_HEADS ? d_weights[i] : 0.0f, is_kept, true);
            dots[i] = factors.weight;
            d_weights[i] = factors.slope;
        }
    }

    // From a tile's started dot products to its packed weights and slopes.
    DEVICE void weigh(TileCursor& cursor) {
        shared.value_ring.await(turn);
        if (GIVES_HEADS) multiply_rows<VALUE_STEPS>(d_weights, held_boxes(HEAD_BOXES), shared.values[turn.stage()]);
        const int first = cursor.next();
        const bool is_edge = first < first_whole || first > last_whole;
        const bool is_masked = HAS_MASK && uniform(cursor.is_masked());

        await_products<GIVES_HEADS && IS_PLAIN>();
        pin(dots);
        if (!GIVES_HEADS) shared.head_ring.release(head_turn);
        if constexpr (IS_PLAIN) {
            exponentiate(first, is_edge, is_masked);
            if constexpr (GIVES_HEADS) {
                await_products<0>();
                pin(d_weights);
                UNROLL for (int i = 0; i < SCORES; ++i) d_weights[i] = dots[i] * (d_weights[i] - terms_of(i).delta);
            }
        } else {
            if (GIVES_HEADS) pin(d_weights);
            if (is_edge || is_masked || has_large_lse) differentiate_all<false>(first, is_masked);
            else differentiate_all<true>(first, false);
        }
        if (!GIVES_DV) release_values();
        turn.advance();

        UNROLL for (int n = 0; n < 4 * TILE_STEPS; ++n) {
            if (GIVES_DV) weights[n / 4][n % 4] = pack<Input>(dots[2 * n], dots[2 * n + 1]);
            if (GIVES_HEADS) slopes[n / 4][n % 4] = pack<Input>(d_weights[2 * n], d_weights[2 * n + 1]);
        }
        if (GIVES_DV) pin(weights);
        if (GIVES_HEADS) pin(slopes);
    }

    DEVICE void skip_tiles(int count) {
#pragma unroll 1
        for (; count > 0; --count, turn.advance()) {
            shared.head_ring.await(turn);
            shared.head_ring.release(head_turn);
            shared.value_ring.await(turn);
            release_values();
        }
    }

    // An item's tiles in the order that they come: those that this warpgroup cannot see, those that it
    // can, and more that it cannot.
    struct Share { int before, tiles, after; };

    DEVICE Share find_share() {
        const Item& part = item();
        const int first = part.row + 64 * index, last = first + 63;
        const Span by_all = seen_by(p, part, last, first), by_any = seen_by(p, part, first, last);
        first_whole = uniform(by_all.start);
        last_whole = uniform(by_all.end - KEYS);

        const int tiles = uniform(part.tiles);
        if (HAS_MASK) return {0, tiles, 0};
        const int end = min(ceil_div(by_any.end, KEYS), part.first_tile + tiles);
        const int seen = uniform(max(end - max(by_any.start / KEYS, part.first_tile), 0));
        const int before = uniform(seen > 0 ? part.first_tile + tiles - end : 0);
        return {before, seen, tiles - before - seen};
    }

    DEVICE void release_held() { shared.held_rings[index].release(held_turn); }

    // Adds one item of a chain to the sums.
    DEVICE void add_tiles(bool ends_chain) {
        const Share share = find_share();
        skip_tiles(share.before);
        TileCursor cursor(p, item());
        if (!HAS_MASK) cursor.tile = uniform(cursor.tile) - share.before;

        if (share.tiles == 0) {
            if (ends_chain) release_held();
        } else if constexpr (IS_PLAIN) {
            // The next tile's dot products queue up behind this one's sums. That compiles `weigh` twice,
            // which is too slow with an expression in it.
            start_dots();
            weigh(cursor);
#pragma unroll 1
            for (int left = share.tiles - 1; left > 0; --left) {
                start_sums();
                start_dots();
                await_sums<1>();
                weigh(cursor);
            }
            if (ends_chain) release_held();
            start_sums();
            await_sums<0>();
        } else {
#pragma unroll 1
            for (int left = share.tiles; left > 0; --left) {
                start_dots();
                weigh(cursor);
                start_sums();
                if (ends_chain && left == 1) release_held();
                await_sums<0>();
            }
        }
        skip_tiles(share.after);
    }

    DEVICE void start_chain() {
        UNROLL for (int r = 0; !HOLDS_KEYS && r < 2; ++r) {
            row_terms[r] = {};
            if (held_row(r) < item().q_len) row_terms[r] = *query_row<RowTerms>(g.terms, item(), held_row(r));
        }
        UNROLL for (int i = 0; i < HEAD_SIZE / 2; ++i) d_heads[i] = 0.0f;
        UNROLL for (int i = 0; i < VALUE_SIZE / 2; ++i) d_values[i] = 0.0f;
        shared.held_rings[index].await(held_turn);
    }

    DEVICE void store() {
        const Item& part = item();
        if (!HOLDS_KEYS && uniform(part.row + ROWS > part.q_len)) {
            UNROLL for (int i = 0; i < HEAD_SIZE / 2; ++i) d_heads[i] = held_row(row_of(i)) < part.q_len ? d_heads[i] : 0.0f;
        }
        UNROLL for (int r = 0; r < 2; ++r) {
            const int held = held_row(r);
            const bool is_written = is_stored(part, held);
            if (GIVES_HEADS) store_row<HEAD_SIZE>(d_head_row(p, g, part, held), 1, d_heads, r, p.scale, 0, is_written);
            if (GIVES_DV) store_row<VALUE_SIZE>(key_row(g.dv, p, part, held), 1, d_values, r, 1.0f, 0, is_written);
        }
    }

    DEVICE void run() {
        for (;; shared.item_ring.release_as_thread(item_turn)) {
            shared.item_ring.await(item_turn);
            if (uniform(item().tiles) == NO_MORE_ITEMS) return;
            start_chain();
            for (;; shared.item_ring.await(item_turn)) {
                const bool ends_chain = !HOLDS_KEYS || uniform(item().partial) == NO_PARTIAL;
                add_tiles(ends_chain);
                if (ends_chain) break;
                shared.item_ring.release_as_thread(item_turn);
            }
            store();
        }
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
backward(const __grid_constant__ Params p, const __grid_constant__ Expression expression,
         const __grid_constant__ Gradients g, const __grid_constant__ TensorMaps maps) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) shared.initialise();
    __syncthreads();

    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        // The pass's next kernel needs nothing from this one, and takes each SM as this one leaves it.
        // It waits only before it ends, so that whatever follows it also follows this one.
        asm volatile("griddepcontrol.launch_dependents;");
        if (warp == 0) load_heads(shared, p, g, maps);
        else if (warp == 1) load_values(shared, p, g, maps);
        else if (warp == 2) load_held(shared, p, maps);
        else asm volatile("griddepcontrol.wait;" ::: "memory");
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        Consumer consumer(shared, p, expression, g, warp / 4 - 1);
        consumer.run();
    }
}
