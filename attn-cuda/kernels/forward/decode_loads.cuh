// The `decode` family's teams, and the ring of key tiles that each one fills for itself.

// A team is the warps that read one tile: one for each 16 rows and each slice of the features.
constexpr int TEAM_WARPS = ROWS / 16 * VALUE_WARPS, TEAMS = WARPS / TEAM_WARPS;

// The steps of 16 features in one warp's slice.
constexpr int HEAD_STEPS = ceil_div(HEAD_SIZE, 16 * VALUE_WARPS);
constexpr int VALUE_STEPS = ceil_div(VALUE_SIZE, 16 * VALUE_WARPS);
constexpr int STEP_CHUNKS = sizeof(Stored);

// Rows are whole lines of 128 bytes, whose 16-byte chunks are swizzled against bank conflicts.
constexpr int HEAD_CHUNKS = VALUE_WARPS * HEAD_STEPS * STEP_CHUNKS;
constexpr int VALUE_CHUNKS = VALUE_WARPS * VALUE_STEPS * STEP_CHUNKS;
constexpr int HEAD_PITCH = round_up(16 * HEAD_CHUNKS, 128);
constexpr int VALUE_PITCH = VALUES_IN_KEYS ? HEAD_PITCH : round_up(16 * VALUE_CHUNKS, 128);

constexpr int VALUES_AT = VALUES_IN_KEYS ? 0 : KEYS * HEAD_PITCH;
constexpr int SCALES_AT = VALUES_AT + KEYS * VALUE_PITCH;
constexpr int STAGE_BYTES = SCALES_AT + (IS_QUANTISED ? 8 * KEYS : 0);
static_assert(KEYS <= 32 && (!IS_QUANTISED || KEYS == 32));

DEVICE u32 swizzled(u32 row, u32 chunk) { return 16 * (chunk ^ row % 8); }

// A barrier's number is a constant, so that the block takes only those that it uses.
template <int TEAM = 0> DEVICE void sync_team(int team) {
    if constexpr (TEAM_WARPS == 1) __syncwarp();
    else if constexpr (TEAMS == 1) __syncthreads();
    else if (TEAM == TEAMS - 1 || team == TEAM) asm volatile("bar.sync %0, %1;" :: "n"(1 + TEAM), "n"(32 * TEAM_WARPS) : "memory");
    else if constexpr (TEAM < TEAMS - 1) sync_team<TEAM + 1>(team);
}

// Once teams have used barriers of their own, racecheck reports hazards across a single barrier of the
// whole block, and none across these two.
DEVICE void join_teams() {
    __syncthreads();
    if (TEAMS > 1 && TEAM_WARPS > 1) asm volatile("barrier.sync 0;" ::: "memory");
}

// `copy_chunk`, with a hint for L2. With one, ptxas 13.0 writes an illegal instruction if it can move part
// of `target` to a uniform register. So callers hide how it was made, and cards that have not run this
// go without.
DEVICE void stream_chunk(const Params& p, u32 target, u64 source, bool is_read) {
#if __CUDA_ARCH__ == 900
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                 :: "r"(target), "l"(source), "r"(is_read ? 16 : 0), "l"(p.evicts_first ? first : normal) : "memory");
#else
    copy_chunk(__cvta_shared_to_generic(target), reinterpret_cast<const void*>(source), is_read);
#endif
}

// Walks one team's share of an item's tiles: every `TEAMS`-th.
struct TeamCursor {
    TileCursor tiles;
    int left;

    DEVICE TeamCursor(const Params& p, const Item& item, int team) : tiles(p, item), left(item.tiles) { skip(team); }

    DEVICE void skip(int count) {
        if (!HAS_MASK) tiles.tile -= count;
        for (int n = 0; HAS_MASK && n < min(count, left); ++n) tiles.next();
        left -= count;
    }

    struct Tile { int key; bool is_masked; };

    DEVICE Tile next() {
        const Tile tile{tiles.next(), tiles.is_masked()};
        --left;
        skip(TEAMS - 1);
        return tile;
    }
};

struct Loader {
    const Params& p;
    const Item& item;
    TeamCursor cursor;
    // This thread's index in its team.
    const int thread;
    const int kv_head = u32(item.head) / p.group;

    // How many keys of a tile exist, and where this lane's is. It is found a step before its copy.
    struct Found { int keys; KeyPlace place; };

    DEVICE Loader(const Params& p, const Item& item, int team)
        : p(p), item(item), cursor(p, item, team), thread(threadIdx.x % (32 * TEAM_WARPS)) {}

    DEVICE Found find_next() {
        if (cursor.left <= 0) return {};
        const int tile_key = cursor.next().key;
        return {item.kv_len - tile_key, locate(p, item, min(tile_key + lane() % KEYS, item.kv_len - 1))};
    }

    // Starts the copy of a tile, with zeros for padding and for keys that do not exist.
    DEVICE void copy(u32 stage, Found found) const {
        if (found.keys > 0) {
            copy_rows<HEAD_SIZE, HEAD_CHUNKS, HEAD_PITCH>(stage, p.k, found);
            if (!VALUES_IN_KEYS) copy_rows<VALUE_SIZE, VALUE_CHUNKS, VALUE_PITCH>(stage + VALUES_AT, p.v, found);
            UNROLL for (int n = 0; IS_QUANTISED && n < 2; ++n) {
                if (thread >= KEYS) continue;
                copy_word(stage + SCALES_AT + 4 * (n * KEYS + thread), found.place.in<float>(p.kv_scales[n], kv_head),
                          thread < found.keys);
            }
        }
        commit_copies();
    }

  private:
    // Eight threads copy one row, whose address comes from the lane that found it.
    template <int SIZE, int CHUNKS, int PITCH> DEVICE void copy_rows(u32 tile, const Tensor& tensor, Found found) const {
        constexpr int FULL_CHUNKS = SIZE * sizeof(Stored) / 16;
        const u64 own = u64(found.place.in<Stored>(tensor, kv_head));
        const u32 column = thread % 8;
        // The shuffle changes nothing, but see `stream_chunk`.
        const u32 first_target = __shfl_sync(ALL_LANES, tile + thread / 8 * PITCH + swizzled(thread / 8, column), lane());
        UNROLL for (int first_key = 0; first_key < KEYS; first_key += 4 * TEAM_WARPS) {
            const u32 key = first_key + thread / 8, target = (first_target ^ swizzled(first_key, 0)) + first_key * PITCH;
            const u64 source = __shfl_sync(ALL_LANES, own, key) + 16 * column;
            if (4 * TEAM_WARPS > KEYS && key >= KEYS) continue;
            UNROLL for (int first = 0; first < CHUNKS; first += 8) {
                if (first + 8 > CHUNKS && first + column >= CHUNKS) continue;
                const bool is_read = int(key) < found.keys && (first + 8 <= FULL_CHUNKS || first + column < FULL_CHUNKS);
                stream_chunk(p, target + 16 * first, source + 16 * first, is_read);
            }
        }
    }
};

// Brings the page tables into L2 while a block waits for its item, which says where its own table is.
DEVICE void prefetch_page_tables(const Params& p) {
    const u32 line = blockIdx.x * 32 + threadIdx.x;
    if (IS_PAGED && threadIdx.x < 32 && line < ceil_div(p.page_ids, 32)) {
        asm volatile("prefetch.global.L2 [%0];" :: "l"(p.pages + 32 * line));
    }
}
