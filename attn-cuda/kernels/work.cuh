// What a launch is given, and how a block finds its work in that.

// These three structures mirror `arguments.rs`, which describes the fields.
struct Tensor {
    void* data;
    i64 stride[4];

    template <class T> DEVICE T* at(int batch, int head, int position) const {
        return static_cast<T*>(data) + batch * stride[0] + head * stride[1] + position * stride[2];
    }
};

struct alignas(16) Item {
    int sequence, head, row, partial;
    int first_tile, tiles, list;
    union {
        int value_tile;
        struct { short part, parts; } split;
    };
    int q_batch, q_start, rows, q_len;
    int kv_batch, kv_start, kv_len, q_offset;
};

struct Params {
    Tensor q, k, v, out, lse, sinks, q_scale, k_scale, v_scale;
    const Item* items;
    const int2* lists;
    float* partials;
    char* value_tiles;
    u32* counter;
    int item_count, q_heads, group, fold;
    int lower, upper, sink_type, partial_rows;
    int q_len, kv_len, q_offset, row_tiles;
    int units, last_units, splits, fold_bits;
    float scale, dropout_factor;
    int zero[2];
    Tensor kv_scales[2];
    const u32* pages;
    const int* out_heads;
    u32* arrivals;
    u32 page_size, page_multiplier, page_shift, page_ids;
    int box_keys, q_positions;
    u32 cleared_strips, evicts_first;
};

constexpr bool IS_FP8 = SAME<Input, f8e4m3>;
constexpr int NO_PARTIAL = -1;

struct KeyRange { int start, end; };

// The query of a folded row. wgmma folds only powers of two, and has no time for a division.
DEVICE int query_of(const Params& p, u32 row) { return IS_WGMMA ? row >> p.fold_bits : row / p.fold; }

// The keys that the band leaves to any of the folded rows `first..first + count` of an item.
DEVICE KeyRange keys_seen(const Params& p, const Item& item, int first, int count) {
    const int first_query = query_of(p, item.row + first);
    const int last_query = min(query_of(p, item.row + first + count - 1) + 1, item.q_len) - 1;
    const int start = max(first_query + item.q_offset + p.lower, 0);
    const int end = min(last_query + item.q_offset + p.upper + 1, item.kv_len);
    return first_query <= last_query && start < end ? KeyRange{start, end} : KeyRange{0, 0};
}

// A uniform batch under a band needs no list: its items follow from their index. A unit is one
// sequence's folded heads. Units run one after another, so that their keys stay in L2, and from the
// last row tile to the first, so that a causal mask's longest items start first. The last units run
// together, so that the launch ends on short items only.
DEVICE Item uniform_item(const Params& p, u32 index) {
    const u32 whole = index / p.splits, part = index - whole * p.splits;
    const u32 first_unit = min(whole / p.row_tiles, p.units - p.last_units);
    const u32 members = first_unit == p.units - p.last_units ? p.last_units : 1;
    const u32 place = whole - first_unit * p.row_tiles, unit = first_unit + place % members;

    Item item;
    item.sequence = item.q_batch = item.kv_batch = unit * p.fold / p.q_heads;
    item.head = unit * p.fold - item.sequence * p.q_heads;
    item.row = (p.row_tiles - 1 - place / members) * ROWS;
    item.q_start = item.kv_start = item.list = 0;
    item.rows = item.q_len = p.q_len;
    item.kv_len = p.kv_len;
    item.q_offset = p.q_offset;
    item.value_tile = IS_FP8 ? unit * p.fold / p.group * ceil_div(p.kv_len, KEYS) : 0;
    item.partial = p.splits > 1 ? int(index) : NO_PARTIAL;

    const KeyRange keys = keys_seen(p, item, 0, ROWS);
    const u32 first = keys.start / KEYS, tiles = ceil_div(keys.end, KEYS) - first;
    const u32 share = tiles / p.splits, extra = tiles - share * p.splits;
    item.first_tile = first + part * share + min(part, extra);
    item.tiles = share + (part < extra);
    return item;
}

DEVICE Item listed_item(const Params& p, u32 index) {
    Item item = p.items[index];
    if (HAS_MASK) item.tiles = p.lists[item.list].x;
    return item;
}

DEVICE Item find_item(const Params& p, u32 index) {
    return !HAS_MASK && !p.items ? uniform_item(p, index) : listed_item(p, index);
}

// Walks an item's key tiles from the last to the first, so that the diagonal comes first.
// A list is a header (tiles, runs), and then its runs (2 * start + is_masked, end).
struct TileCursor {
    int tile, run_head;
    const int2* run;

    DEVICE TileCursor(const Params& p, const Item& item) {
        if (HAS_MASK) {
            run = p.lists + item.list + p.lists[item.list].y;
            tile = run_head = 0;
        } else {
            tile = item.first_tile + item.tiles;
        }
    }

    // Steps to the next tile, which must exist, and gives its first key.
    DEVICE int next() {
        if (HAS_MASK && tile == run_head >> 1) {
            const int2 entry = __ldg(run--);
            run_head = entry.x;
            tile = entry.y;
        }
        return --tile * KEYS;
    }

    DEVICE bool is_masked() const { return HAS_MASK && (run_head & 1); }
};

// One folded row of an item.
struct Row {
    int query, head;
#if HAS_HEADS
    // Below 0 for an inactive head, whose rows count as padding that is never stored.
    int mapped_head;

    DEVICE int out_head() const { return mapped_head; }
#else
    DEVICE int out_head() const { return head; }
#endif

    DEVICE Row() {}

    DEVICE Row(const Params& p, const Item& item, int tile_row) {
        query = query_of(p, item.row + tile_row);
        head = item.head + item.row + tile_row - query * p.fold;
#if HAS_HEADS
        mapped_head = __ldg(p.out_heads + head);
#endif
    }

    DEVICE bool is_active() const { return !HAS_HEADS || out_head() >= 0; }
    DEVICE bool is_stored(const Item& item) const { return query < item.rows && is_active(); }
    DEVICE bool is_used(const Item& item) const { return query < item.q_len && is_active(); }

    template <class T> DEVICE T* in(const Tensor& tensor, const Item& item) const {
        return tensor.at<T>(item.q_batch, head, item.q_start + query);
    }

    // `in`, for the output and the LSE, which may be compact.
    template <class T> DEVICE T* in_output(const Tensor& tensor, const Item& item) const {
        return tensor.at<T>(item.q_batch, out_head(), item.q_start + query);
    }

    DEVICE At at(const Params& p, const Item& item, int key = 0) const {
        const int kv_head = u32(item.head) / p.group;
        return {item.sequence, head, kv_head, query + item.q_offset, query, key, item.q_len, item.kv_len};
    }

    // What turns this row's dot products into scores.
    DEVICE float scale(const Params& p, const Item& item) const {
        if (!IS_FP8 || !p.q_scale.data) return p.scale;
        return p.scale * *p.q_scale.at<float>(item.sequence, head, 0)
             * *p.k_scale.at<float>(item.sequence, u32(item.head) / p.group, 0);
    }
};

// The first key of an item's sequence and head, in K or V.
DEVICE const Input* first_key(const Tensor& tensor, const Params& p, const Item& item) {
    return tensor.at<Input>(item.kv_batch, u32(item.head) / p.group, item.kv_start);
}

// Where a key lies in K, V and their scales.
struct KeyPlace {
    int batch, position;

    template <class T> DEVICE const T* in(const Tensor& tensor, int kv_head) const {
        return tensor.at<T>(batch, kv_head, position);
    }
};

// The key must exist. A paged item's `kv_start` is where its table starts.
DEVICE KeyPlace locate(const Params& p, const Item& item, u32 key) {
    if (!IS_PAGED) return {item.kv_batch, int(item.kv_start + key)};
    const u32 page = __umulhi(2 * key, p.page_multiplier) >> p.page_shift;
    return {int(__ldg(p.pages + item.kv_start + page)), int(key - page * p.page_size)};
}

// A row's softmax denominator is `sum * exp(peak)`. The two stay apart, since in f32 a large peak
// would swallow the logarithm of the sum.
struct alignas(8) Mass {
    float peak, sum;

    // The denominator over `exp(top)`, for a top that is not below the peak.
    DEVICE float under(float top) const {
        return sum * (peak == top ? 1.0f : fast_exp2((peak - top) * LOG2_E));
    }
};

DEVICE float sink_logit(const Params& p, int head) {
    if (p.sink_type == 0) return *p.sinks.at<float>(0, head, 0);
    if (p.sink_type == 1) return widen(*p.sinks.at<f16>(0, head, 0));
    return widen(*p.sinks.at<bf16>(0, head, 0));
}
