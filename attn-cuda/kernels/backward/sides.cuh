// What the kernels of the backward pass share.
//
// The pass is several kernels of one shape, so that no block adds to another's rows. One holds `ROWS`
// queries, streams the keys in tiles of `KEYS`, and gives dQ. The others hold keys and stream the
// queries. An item's `row` is the first position that it holds.
//
// Heads are never folded. Held keys meet their group's heads one after another, in a chain of items
// that `partial` links.

// Whether the kernel gives the gradient of the queries or keys that it holds.
#define GIVES_HEADS (GIVES_DQ || GIVES_DK)

struct alignas(16) RowTerms {
    // A weight is `exp2((score - base) * LOG2_E + shift)`. A row with no weight has a shift of -inf.
    float base, shift;
    // What the softmax takes from each weight's gradient, and the row's share of the sink's.
    float delta, d_sink;
};

// This mirrors `backward/arguments.rs`.
struct Gradients {
    Tensor d_out, d_lse, dq, dk, dv, terms;
    void* sums;
    u32* largest;
    // Set if any row's LSE is large.
    int* has_large_lse;
    int summing;
    // Whether any sequence ends before its tensor does.
    int has_gaps;
};

DEVICE int held_length(const Item& item) { return HOLDS_KEYS ? item.kv_len : item.q_len; }
DEVICE int streamed_length(const Item& item) { return HOLDS_KEYS ? item.q_len : item.kv_len; }

// The score between two positions of an item's sequence.
DEVICE At place(const Params& p, const Item& item, int held, int streamed) {
    const int row = HOLDS_KEYS ? streamed : held, key = HOLDS_KEYS ? held : streamed;
    const int kv_head = u32(item.head) / p.group;
    return {item.sequence, item.head, kv_head, row + item.q_offset, row, key, item.q_len, item.kv_len};
}

// Whether the sequence, the band and, where it `is_masked`, the mask keep a score.
DEVICE bool is_kept(const Params& p, const Expression& expression, At at, bool is_masked) {
    const bool is_inside = (at.row < at.q_len) & (at.kv < at.kv_len)
                         & (at.kv - at.q >= p.lower) & (at.kv - at.q <= p.upper);
    return is_masked ? is_inside & EVALUATE(mask, 0.0f, at) : is_inside;
}

template <class T> DEVICE T* query_row(const Tensor& tensor, const Item& item, int row) {
    return tensor.at<T>(item.q_batch, item.head, item.q_start + row);
}

// An output, an LSE or a gradient of those may have the active heads only.
DEVICE int result_head(const Item& item) { return item.value_tile; }

template <class T> DEVICE const T* result_row(const Tensor& tensor, const Item& item, int row) {
    return tensor.at<T>(item.q_batch, result_head(item), item.q_start + row);
}

DEVICE Input* key_row(const Tensor& tensor, const Params& p, const Item& item, int key) {
    return tensor.at<Input>(item.kv_batch, u32(item.head) / p.group, item.kv_start + key);
}

// The row of dQ or dK for a held position, whether it has one, and that tensor's feature stride.
DEVICE Output* d_head_row(const Params& p, const Gradients& g, const Item& item, int held) {
    return HOLDS_KEYS ? key_row(g.dk, p, item, held) : query_row<Output>(g.dq, item, held);
}

DEVICE bool is_stored(const Item& item, int held) { return held < (HOLDS_KEYS ? item.kv_len : item.rows); }
DEVICE i64 d_head_stride(const Gradients& g) { return (HOLDS_KEYS ? g.dk : g.dq).stride[3]; }
