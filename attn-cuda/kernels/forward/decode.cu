// The forward pass for few rows and many keys, which is bound by memory. One block takes one item. Its
// teams take the key tiles in turn, each through its own ring and with its own softmax, so that no warp
// waits for the whole block and the copies never stop. Queries stay in registers.

struct Shared {
    char stages[TEAMS][STAGES][STAGE_BYTES];
#if VALUE_WARPS > 1
    float4 slices[WARPS][SCORES / 4][32];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES && TEAMS * ROWS * PARTIAL_PITCH * 4 <= SHARED_BYTES);

// A thread gets four neighbouring codes of a key, where the product expects two pairs of features. The
// order of the features is free, so its queries follow suit.
DEVICE void load_queries(u32 (&queries)[HEAD_STEPS][4], const Params& p, const Item& item, const Row (&rows)[2], int slice) {
    UNROLL for (int r = 0; r < 2; ++r) {
        const u32* pairs = reinterpret_cast<const u32*>(rows[r].in<Input>(p.q, item));
        UNROLL for (int n = 0; n < 2 * HEAD_STEPS; ++n) {
            const int step = n / 2, half = n % 2;
            const int pair = 8 * (slice * HEAD_STEPS + step) + (IS_QUANTISED ? 2 * (lane() % 4) + half : lane() % 4 + 4 * half);
            queries[step][2 * half + r] = rows[r].is_used(item) && 2 * pair < HEAD_SIZE ? __ldg(pairs + pair) : 0;
        }
    }
}

// s += Q K^T over one slice of the features.
DEVICE void score_tile(float (&s)[SCORES], const u32 (&queries)[HEAD_STEPS][4], u32 keys, int slice) {
    UNROLL for (int step = 0; step < HEAD_STEPS; ++step) {
        const u32 chunk = (slice * HEAD_STEPS + step) * STEP_CHUNKS;
        u32 k[4];
        if constexpr (IS_QUANTISED) {
            load_matrices(k, keys + lane() * HEAD_PITCH + swizzled(lane(), chunk));
            UNROLL for (int n = 0; n < 4; ++n) {
                mma(s + 4 * n, queries[step], widen_pair<Input, Stored, 0, 1>(k[n]), widen_pair<Input, Stored, 2, 3>(k[n]));
            }
        } else {
            UNROLL for (int pair = 0; pair < KEYS / 16; ++pair) {
                const u32 key = 16 * pair + lane() % 8 + lane() / 16 * 8;
                load_matrices(k, keys + key * HEAD_PITCH + swizzled(lane(), chunk + lane() / 8 % 2));
                mma(s + 8 * pair, queries[step], k[0], k[1]);
                mma(s + 8 * pair + 4, queries[step], k[2], k[3]);
            }
        }
    }
}

// Gives each of the warps that share 16 rows the sum of their slices' scores.
DEVICE void add_slices(float (&s)[SCORES], float4 (*slices)[SCORES / 4][32], int slice, int team) {
    UNROLL for (int i = 0; i < SCORES; i += 4) slices[slice][i / 4][lane()] = {s[i], s[i + 1], s[i + 2], s[i + 3]};
    sync_team(team);
    UNROLL for (int other = 0; other < VALUE_WARPS; ++other) {
        UNROLL for (int i = 0; i < SCORES; i += 4) {
            const float4 four = slices[other][i / 4][lane()];
            const float terms[4]{four.x, four.y, four.z, four.w};
            UNROLL for (int n = 0; n < 4; ++n) s[i + n] = other == 0 ? terms[n] : s[i + n] + terms[n];
        }
    }
}

// out += P V over one slice of the features.
DEVICE void weigh_tile(float (&out)[8 * VALUE_STEPS], const float (&s)[SCORES], u32 values, int slice) {
    Weights weights[KEYS / 16];
    UNROLL for (int n = 0; n < KEYS / 16; ++n) weights[n].set(s + 8 * n);
    UNROLL for (int step = 0; step < VALUE_STEPS; ++step) {
        const u32 chunk = (slice * VALUE_STEPS + step) * STEP_CHUNKS;
        u32 v[4];
        if constexpr (IS_QUANTISED) load_matrices_transposed(v, values + lane() * VALUE_PITCH + swizzled(lane(), chunk));
        UNROLL for (int n = 0; n < KEYS / 16; ++n) {
            if constexpr (IS_QUANTISED) {
                // A word holds two features of one key, and then of the next.
                const u32 a = v[2 * n], b = v[2 * n + 1];
                weights[n].multiply(out + 8 * step, widen_pair<Value, Stored, 0, 2>(a), widen_pair<Value, Stored, 0, 2>(b));
                weights[n].multiply(out + 8 * step + 4, widen_pair<Value, Stored, 1, 3>(a), widen_pair<Value, Stored, 1, 3>(b));
            } else {
                load_matrices_transposed(v, values + (16 * n + lane() % 16) * VALUE_PITCH + swizzled(lane(), chunk + lane() / 16));
                weights[n].multiply(out + 8 * step, v[0], v[1]);
                weights[n].multiply(out + 8 * step + 4, v[2], v[3]);
            }
        }
    }
}

DEVICE void clear_inactive_heads(const Params& p) {
#if HAS_HEADS
    clear_share(p, WARPS * blockIdx.x + threadIdx.x / 32, WARPS * gridDim.x);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
forward(const __grid_constant__ Params p, const __grid_constant__ Expression expression) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    prefetch_page_tables(p);
    const Item item = find_item(p, blockIdx.x);
    if (IS_UPDATABLE && item.rows == 0) return clear_inactive_heads(p);
    const int warp = uniform(threadIdx.x / 32), team = warp / TEAM_WARPS, slice = warp % VALUE_WARPS;
    const int first_row = warp % TEAM_WARPS / VALUE_WARPS * 16;

    // Look up all the first tiles' pages at once, and fill the ring.
    Loader loader(p, item, team);
    TeamCursor cursor = loader.cursor;
    Loader::Found found[STAGES + 1];
    UNROLL for (int n = 0; n <= STAGES; ++n) found[n] = loader.find_next();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) {
        loader.copy(shared_address(shared.stages[team][stage]), found[0]);
        UNROLL for (int n = 0; n < STAGES; ++n) found[n] = found[n + 1];
    }

    // This costs nothing while the first tiles are on their way, and a launch of its own would.
    clear_inactive_heads(p);

    Softmax softmax;
    softmax.start(p, expression, item, first_row);
    u32 queries[HEAD_STEPS][4];
    load_queries(queries, p, item, softmax.rows, slice);
    const bool has_rows = VALUE_WARPS > 1 || item.row + first_row < item.q_len * p.fold;
    float out[8 * VALUE_STEPS]{};

#pragma unroll 1
    for (int stage = 0; cursor.left > 0; stage = stage == STAGES - 1 ? 0 : stage + 1) {
        const TeamCursor::Tile tile = cursor.next();
        const char* keys = shared.stages[team][stage];
        const float* scales = reinterpret_cast<const float*>(keys + SCALES_AT);
        asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 1) : "memory");
        sync_team(team);
        if (has_rows) {
            float s[SCORES]{};
            score_tile(s, queries, shared_address(keys), slice);
#if VALUE_WARPS > 1
            add_slices(s, shared.slices + warp - slice, slice, team);
#endif
            scale_columns(s, scales);
            softmax.change_and_mask(s, p, expression, item, tile.key, tile.is_masked);
            softmax.track_peaks(s);
            softmax.rescale(out);
            softmax.exponentiate(s);
            softmax.drop_out(s, p, expression, item, tile.key);
            scale_columns(s, scales + KEYS);
            weigh_tile(out, s, shared_address(keys + VALUES_AT), slice);
        }
        sync_team(team);
        loader.copy(shared_address(keys), found[0]);
        found[0] = loader.find_next();
    }

    // The rings are empty, and make room for the teams' results.
    float* results = reinterpret_cast<float*>(memory);
    join_teams();
    share_rows(results + (team * ROWS + first_row) * PARTIAL_PITCH, item, softmax, out, 16 * slice * VALUE_STEPS);
    join_teams();
    merge_and_store(p, item, results);
}
