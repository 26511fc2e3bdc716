// The forward pass on Hopper. Blocks are persistent. One warpgroup loads, and each of the others
// takes 64 rows of every item, keeping the tensor cores busy with one product while it works on
// the result of another.

constexpr int HEAD_STEPS = ceil_div(HEAD_SIZE * sizeof(Input), 32);
constexpr int KEY_STEPS = KEYS * sizeof(Input) / 32;
constexpr int OUTPUTS = VALUE_SIZE / 2;

// fp8 products are summed with about 13 bits, which would lose the later keys of a long row. So the
// sums restart after this many tiles, and are added up in full precision outside the registers.
constexpr int STRETCH = 8;
static_assert(!(IS_FP8 && OVERLAPS));
constexpr int BANK_STRIDE = BANKS_IN_SHARED ? 128 * CONSUMERS : 1;

struct Consumer {
    Shared& shared;
    const Params& p;
    const Expression& expression;
    // Of this warpgroup, and of this warp, in the tile.
    const int group_row, warp_row;

    Turn<ITEM_STAGES> item_turn;
    Turn<Q_STAGES> q_turn;
    Turn<STAGES> k_turn, v_turn;
    Softmax softmax;
    int tile_key;
    u32 queries[Q_IN_REGISTERS ? HEAD_STEPS : 1][4];
    float scores[SCORES];
    u32 weights[KEY_STEPS][4];
    float out[OUTPUTS];
    // The sums of earlier stretches, and what they are still to be multiplied by.
    float4* const banked;
    float banked_factor[2];

    DEVICE Consumer(Shared& shared, const Params& p, const Expression& expression, int warp, float4* banked)
        : shared(shared), p(p), expression(expression), group_row(warp / 4 * 64), warp_row(warp * 16),
          banked(banked) {}

    // This warpgroup's part of an item: the tiles after the first `hidden`, which it cannot see.
    struct Share { int hidden, tiles; };

    DEVICE const Item& item_at(Turn<ITEM_STAGES> turn) const { return shared.items[turn.stage()]; }

    DEVICE Share await_item(Turn<ITEM_STAGES> turn) {
        shared.item_ring.await(turn);
        const Item& item = item_at(turn);
        const int end = ceil_div(keys_seen(p, item, group_row, 64).end, KEYS);
        const int past_end = HAS_MASK ? 0 : max(item.first_tile + item.tiles - end, 0);
        // Skipping a whole ring would wait for the values that the last item still holds.
        const bool sees_none = end == 0 || past_end >= item.tiles;
        const int hidden = uniform(sees_none ? max(item.tiles, 0) : min(past_end, STAGES - 1));
        return {hidden, uniform(item.tiles) - hidden};
    }

    DEVICE void skip_tiles(int count, Turn<STAGES>& values) {
#pragma unroll 1
        for (; count > 0; --count) {
            shared.k_ring.await(k_turn);
            shared.k_ring.release(k_turn);
            shared.v_ring.await(values);
            shared.v_ring.release(values);
        }
    }

    DEVICE void await_queries() {
        shared.q_ring.await(q_turn);
        if constexpr (Q_IN_REGISTERS) {
            const u32 row = shared_address(shared.q[q_turn.stage()]) + 128 * (warp_row + lane() % 16);
            UNROLL for (int step = 0; step < HEAD_STEPS; ++step) {
                const int swizzled_chunk = (2 * (step % 4) + lane() / 16) ^ lane() % 8;
                load_matrices(queries[step], row + step / 4 * Q_BOX_BYTES + 16 * swizzled_chunk);
            }
            pin(queries);
        }
    }

    // Starts scores = Q K^T. Four steps of 32 bytes cross one box.
    DEVICE void multiply_keys() {
        const u32 q = describe(shared.q[q_turn.stage()] + 128 * group_row, 16);
        const u32 k = describe(shared.k[k_turn.stage()], 16);
        begin_products();
        UNROLL for (int step = 0; step < HEAD_STEPS; ++step) {
            const auto at = [&](int box_bytes) { return (step / 4 * box_bytes + step % 4 * 32) >> 4; };
#if Q_IN_REGISTERS
            score_product(scores, queries[step], k + at(KV_BOX_BYTES), step > 0);
#else
            score_product(scores, q + at(Q_BOX_BYTES), k + at(KV_BOX_BYTES), step > 0);
#endif
        }
        commit_products();
    }

    // Starts out += P V for an item's `index`-th tile, or out = P V where the sums start.
    DEVICE void multiply_values(int index) {
        const u32 v = describe(shared.v[v_turn.stage()], IS_FP8 ? 16 : KV_BOX_BYTES);
        const bool continues = IS_FP8 ? index % STRETCH != 0 : index != 0;
        begin_products();
        UNROLL for (int step = 0; step < KEY_STEPS; ++step) {
            value_product(out, weights[step], v + (IS_FP8 ? 2 : 128) * step, step > 0 || continues);
        }
        commit_products();
    }

    template <int PENDING> DEVICE void await_scores() {
        await_products<PENDING>();
        pin(scores);
    }

    template <int PENDING> DEVICE void await_outputs() {
        await_products<PENDING>();
        pin(weights);
        pin(out);
    }

    DEVICE void release_keys(bool is_first, bool is_last) {
        shared.k_ring.release(k_turn);
        if (Q_IN_REGISTERS ? is_first : is_last) shared.q_ring.release(q_turn);
    }

    DEVICE void score_next_tile(TileCursor& cursor) {
        tile_key = cursor.next();
        softmax.change_and_mask(scores, p, expression, item_at(item_turn), tile_key, cursor.is_masked());
        softmax.track_peaks(scores);
    }

    DEVICE void weigh() {
        softmax.exponentiate(scores);
        softmax.drop_out(scores, p, expression, item_at(item_turn), tile_key);
    }

    // Banks the outputs of an item's first `tiles` tiles, if a stretch ends there.
    DEVICE void bank(int tiles) {
        UNROLL for (int r = 0; r < 2; ++r) banked_factor[r] *= softmax.moved ? softmax.correction[r] : 1.0f;
        if (tiles % STRETCH != 0) return;
        add_banked(tiles);
        UNROLL for (int i = 0; i < OUTPUTS; i += 4) banked[i / 4 * BANK_STRIDE] = {out[i], out[i + 1], out[i + 2], out[i + 3]};
        banked_factor[0] = banked_factor[1] = 1.0f;
    }

    DEVICE void add_banked(int tiles) {
        if (tiles <= STRETCH) return;
        UNROLL for (int i = 0; i < OUTPUTS; i += 4) {
            const float4 four = banked[i / 4 * BANK_STRIDE];
            const float earlier[4]{four.x, four.y, four.z, four.w};
            UNROLL for (int n = 0; n < 4; ++n) out[i + n] += earlier[n] * banked_factor[row_of(n)];
        }
    }

    // Packed in order, the weights are the left operand. `transpose_values` orders fp8 keys to match.
    DEVICE void pack_weights() {
        UNROLL for (int n = 0; n < 4 * KEY_STEPS; ++n) {
            u32& word = weights[n / 4][n % 4];
            if constexpr (IS_FP8) {
                const float* s = scores + n / 2 * 8 + n % 2 * 2;
                asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
                    "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
                    : "=r"(word) : "f"(s[0]), "f"(s[1]), "f"(s[4]), "f"(s[5]));
            } else {
                word = pack<Input>(scores[2 * n], scores[2 * n + 1]);
            }
        }
        pin(weights);
    }

    // From an item's first scores up to, but not including, its last product with the values.
    DEVICE void run_tiles(Share share) {
        TileCursor cursor(p, item_at(item_turn));
        if (!HAS_MASK) cursor.tile = uniform(cursor.tile) - share.hidden;
        release_keys(true, share.tiles == 1);
        score_next_tile(cursor);
        weigh();
        pack_weights();

#pragma unroll 1
        for (int step = 1; step < share.tiles; ++step) {
            const bool is_last = step == share.tiles - 1;
            if constexpr (OVERLAPS) {
                // This tile's softmax runs under the last tile's product with the values.
                if (step == 1) shared.k_ring.await(k_turn);
                multiply_keys();
                shared.v_ring.await(v_turn);
                multiply_values(step - 1);
                await_scores<1>();
                release_keys(false, is_last);
                score_next_tile(cursor);
                weigh();
                // No sum is negative. Reading them keeps the exponentials above the wait below.
                if (!is_last) shared.k_ring.await(k_turn, softmax.sum[0] + softmax.sum[1] < 0.0f);
                await_outputs<0>();
                shared.v_ring.release(v_turn);
                softmax.rescale(out);
            } else {
                // With no registers for that, the other warpgroups' products fill the gap.
                shared.v_ring.await(v_turn);
                multiply_values(step - 1);
                shared.k_ring.await(k_turn);
                await_outputs<0>();
                multiply_keys();
                shared.v_ring.release(v_turn);
                await_scores<0>();
                release_keys(false, is_last);
                score_next_tile(cursor);
                softmax.rescale(out);
                weigh();
            }
            pack_weights();
            if (IS_FP8) bank(step);
        }
    }

    // Each round ends one item and starts the next, whose first product runs while the output is
    // written. The products run even where there are no tiles, and their result is ignored: behind a
    // branch, the assembler would serialise them.
    DEVICE void run() {
        Turn<ITEM_STAGES> next_turn;
        Share share{0, NO_MORE_ITEMS};
        for (;; next_turn.advance()) {
            Turn<STAGES> next_values = v_turn;
            if (share.tiles > 0) {
                shared.v_ring.await(v_turn);
                next_values.advance();
            }
            multiply_values(share.tiles - 1);

            const Share next = await_item(next_turn);
            if (next.tiles > 0) {
                skip_tiles(next.hidden, next_values);
                await_queries();
                shared.k_ring.await(k_turn);
            }
            if (!OVERLAPS) await_outputs<0>();
            if (IS_FP8) add_banked(share.tiles);
            multiply_keys();

            if (OVERLAPS) await_outputs<1>();
            if (share.tiles > 0) shared.v_ring.release(v_turn);
            v_turn = next_values;
            if (share.tiles != NO_MORE_ITEMS) {
                store_rows(p, item_at(item_turn), softmax, out, warp_row);
                shared.item_ring.release_as_thread(item_turn);
            }
            await_scores<0>();

            share = next;
            if (share.tiles == NO_MORE_ITEMS) return;
            softmax.start(p, expression, item_at(item_turn), warp_row);
            if (share.tiles > 0) {
                run_tiles(share);
                continue;
            }
            // Left as they were, the weights would hold their registers through `store_rows`.
            UNROLL for (int n = 0; n < 4 * KEY_STEPS; ++n) weights[n / 4][n % 4] = 0;
            if (share.hidden > 0) {
                shared.q_ring.await(q_turn);
                shared.q_ring.release(q_turn);
                skip_tiles(share.hidden, v_turn);
            }
        }
    }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
forward(const __grid_constant__ Params p, const __grid_constant__ Expression expression,
        const __grid_constant__ TensorMaps maps) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) shared.initialise();
    __syncthreads();

    const int warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(CONSUMERS == 2 ? 24 : 32));
        if (IS_PAGED ? warp == 0 : threadIdx.x == 0) load_items(shared, p, maps);
        else if (warp == 1) load_values(shared, p, maps);
#if HAS_HEADS
        else if (warp >= 2) clear_share(p, 2 * blockIdx.x + warp - 2, 2 * gridDim.x);
#endif
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(CONSUMERS == 2 ? 240 : 160));
#if BANKS_IN_SHARED
        float4* banked = shared.banked[0] + (threadIdx.x - 128);
#else
        // The offset keeps the array out of the registers.
        float4 local[OUTPUTS / 4], *banked = local + p.zero[0];
#endif
        Consumer consumer(shared, p, expression, warp - 4, banked);
        consumer.run();
    }
}
