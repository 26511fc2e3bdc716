// Only the device can see what a mask's tensors hold. This kernel runs ahead of the main one, and
// rewrites each tile list without its empty tiles, and with its full ones marked as needing no mask.

constexpr int REFINE_WARPS = 32;
constexpr int SOME_KEPT = 1, SOME_HIDDEN = 2;

// One warp looks at one tile, until it has seen both kinds of score.
DEVICE int survey_tile(const Params& p, const Expression& expression, Item item, int tile) {
    constexpr int TILE_ROWS = HOLDS_KEYS ? KEYS : ROWS, TILE_KEYS = HOLDS_KEYS ? ROWS : KEYS;
    constexpr int ROWS_AT_ONCE = 8, KEYS_A_LANE = ceil_div(TILE_KEYS, 32);
    const int first_key = HOLDS_KEYS ? item.row : tile * KEYS;
    if (HOLDS_KEYS) item.row = tile * KEYS;
    const int last_key = min(first_key + TILE_KEYS, item.kv_len) - 1;
    const int last_row = min(TILE_ROWS, item.q_len * p.fold - item.row) - 1;
    Expression::mask_Key keys[KEYS_A_LANE];
    UNROLL for (int k = 0; k < KEYS_A_LANE; ++k) {
        const int key = min(first_key + 32 * k + lane(), last_key);
        keys[k] = expression.mask_key(Row(p, item, 0).at(p, item, key));
    }
    int seen = 0;
    for (int first = 0; first <= last_row && seen != (SOME_KEPT | SOME_HIDDEN); first += ROWS_AT_ONCE) {
        bool any = false, all = true;
        UNROLL for (int r = 0; r < ROWS_AT_ONCE; ++r) {
            const auto row = expression.mask_row(Row(p, item, min(first + r, last_row)).at(p, item));
            UNROLL for (int k = 0; k < KEYS_A_LANE; ++k) {
                const bool kept = expression.mask_at(0.0f, row, keys[k]);
                any |= kept;
                all &= kept;
            }
        }
        if (__any_sync(ALL_LANES, any)) seen |= SOME_KEPT;
        if (!__all_sync(ALL_LANES, all)) seen |= SOME_HIDDEN;
    }
    return seen;
}

// One block rewrites one list. Its item's `partial` is where the new list starts in `refined`, and its
// `first_tile` the runs that there is room for.
extern "C" __global__ void __launch_bounds__(32 * REFINE_WARPS)
refine_lists(const Params p, const __grid_constant__ Expression expression, int2* refined) {
    __shared__ int surveys[REFINE_WARPS];
    const Item item = p.items[blockIdx.x];
    if (IS_UPDATABLE && item.rows == 0) return;
    const int warp = threadIdx.x / 32;
    int2* list = refined + item.partial;
    int2 header{0, 0}, open{0, -1};
    const auto append = [&](int start, int end, bool is_masked) {
        const bool continues = open.y == start && (open.x & 1) == is_masked;
        if (!continues && header.y == item.first_tile) {
            // The last run takes all the rest, gaps included, under the mask.
            start = open.y;
            open.x |= 1;
        } else if (!continues) {
            open.x = 2 * start + is_masked;
            ++header.y;
        }
        open.y = end;
        header.x += end - start;
        list[header.y] = open;
    };

    for (int index = 1; index <= p.lists[item.list].y; ++index) {
        const int2 run = p.lists[item.list + index];
        if (!(run.x & 1)) {
            if (threadIdx.x == 0) append(run.x >> 1, run.y, false);
            continue;
        }
        for (int first = run.x >> 1; first < run.y; first += REFINE_WARPS) {
            const int seen = first + warp < run.y ? survey_tile(p, expression, item, first + warp) : 0;
            if (lane() == 0) surveys[warp] = seen;
            __syncthreads();
            for (int n = 0; threadIdx.x == 0 && n < REFINE_WARPS; ++n) {
                if (surveys[n] & SOME_KEPT) append(first + n, first + n + 1, surveys[n] & SOME_HIDDEN);
            }
            __syncthreads();
        }
    }
    if (threadIdx.x == 0) list[0] = header;
}
