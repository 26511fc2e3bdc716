// Everything between a dot product and its weight: scales, the score change, the band, the mask
// and dropout.

#if IS_QUANTISED
@group(0) @binding(k_scales_BINDING) var<storage, read> k_scales: array<f32>;
@group(0) @binding(v_scales_BINDING) var<storage, read> v_scales: array<f32>;

// The factors of one key's codes, and of its value's.
fn scales_of(item: Item, key: u32) -> vec2<f32> {
    return vec2(
        k_scales[key_address(call.k_scales, keys_origin(call.k_scales, item), key) / 4u],
        v_scales[key_address(call.v_scales, keys_origin(call.v_scales, item), key) / 4u],
    );
}
#endif

struct At {
    batch: i32,
    head: i32,
    kv_head: i32,
    q: i32,
    row: i32,
    kv: i32,
    q_len: i32,
    kv_len: i32,
}

fn coordinates(item: Item, query: Query, key: u32) -> At {
    let row = i32(query.index);
    return At(
        i32(item.sequence), i32(query.head), i32(kv_head(item)), row + item.q_offset,
        row, i32(key), i32(item.q_len), i32(item.kv_len),
    );
}

// What does not change along a row.
struct Row {
    first_key: i32,
    last_key: i32,
    scale: f32,
    query: Query,
#if HAS_SCORE
    score: score_Row,
#endif
#if HAS_MASK
    mask: mask_Row,
#endif
#if HAS_DROPOUT
    dropout: dropout_Row,
#endif
}

fn row_of(item: Item, folded: u32) -> Row {
    let query = query_of(item, folded);
    let at = coordinates(item, query, 0u);
    var row: Row;
    row.first_key = at.q + call.lower;
    row.last_key = at.q + call.upper;
    row.scale = call.scale;
    row.query = query;
#if HAS_INPUT_SCALES
    if call.q_scale.dtype != ABSENT {
        row.scale *= head_value(call.q_scale, item.sequence, query.head)
            * head_value(call.k_scale, item.sequence, kv_head(item));
    }
#endif
#if HAS_SCORE
    row.score = score_row(at);
#endif
#if HAS_MASK
    row.mask = mask_row(at);
#endif
#if HAS_DROPOUT
    row.dropout = dropout_row(at);
#endif
    return row;
}

fn four_rows(item: Item, held: vec4<u32>) -> array<Row, 4> {
    return array(
        row_of(item, held_at(item, held.x)), row_of(item, held_at(item, held.y)),
        row_of(item, held_at(item, held.z)), row_of(item, held_at(item, held.w)),
    );
}

// Where this is false, the dot products go to the softmax as they are.
fn needs_adjusting(item: Item, tile: Tile) -> bool {
    let is_open = tile.start >= item.open_start && tile.start + STREAMED <= min(item.open_end, tile.end);
    return SCALES_FIRST || tile.is_masked || !is_open;
}

// Four scores, each with its row and its place in a tile of keys. A hidden one becomes -inf.
fn adjust(item: Item, tile: Tile, rows: array<Row, 4>, keys: vec4<u32>, dots: vec4<f32>) -> vec4<f32> {
    var scores = dots;
    for (var i = 0u; i < 4; i++) { // unroll
#if SCALES_FIRST
        scores[i] *= rows[i].scale;
#endif
#if HAS_SCORE
        let at = coordinates(item, Query(), streamed_at(tile, keys[i]));
        scores[i] = score_at(scores[i], rows[i].score, score_key(at));
#endif
        let key = i32(tile.start + keys[i]);
        let is_kept = (key >= rows[i].first_key) & (key <= min(rows[i].last_key, i32(tile.end) - 1));
        scores[i] = select(call.hidden, scores[i], is_kept);
    }
#if HAS_MASK
    if tile.is_masked {
        for (var i = 0u; i < 4; i++) { // unroll
            let at = coordinates(item, Query(), streamed_at(tile, keys[i]));
            scores[i] = select(call.hidden, scores[i], mask_at(0.0, rows[i].mask, mask_key(at)));
        }
    }
#endif
    return scores;
}

#if HAS_DROPOUT
// For four scores as in `adjust`, 1 where dropout keeps the weight and 0 elsewhere.
fn survivors(item: Item, tile: Tile, rows: array<Row, 4>, keys: vec4<u32>) -> vec4<f32> {
    var kept: vec4<f32>;
    for (var i = 0u; i < 4; i++) { // unroll
        let at = coordinates(item, Query(), tile.start + keys[i]);
        kept[i] = f32(dropout_at(0.0, rows[i].dropout, dropout_key(at)));
    }
    return kept;
}
#endif
