// Everything between a dot product and the softmax: scales, the score change, the band, the mask.

#if PIECE_HAS_4_WORDS
alias Packed = vec4<u32>;
fn words_of(piece: Packed) -> vec4<u32> { return piece; }
#endif
#if PIECE_HAS_2_WORDS
alias Packed = vec2<u32>;
fn words_of(piece: Packed) -> vec4<u32> { return vec4(piece, 0u, 0u); }
#endif
#if PIECE_HAS_1_WORD
alias Packed = u32;
fn words_of(piece: Packed) -> vec4<u32> { return vec4(piece, 0u, 0u, 0u); }
#endif

// Four features of a piece.
fn widen(piece: vec4<u32>, quad: u32) -> vec4<f32> {
    let pair = select(piece.xy, piece.zw, quad == 1u);
#if READS_F32
    return bitcast<vec4<f32>>(piece);
#endif
#if READS_F16
    return vec4(unpack2x16float(pair.x), unpack2x16float(pair.y));
#endif
#if READS_BF16
    return bitcast<vec4<f32>>((pair.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
#endif
#if READS_F8
    return widen_f8(vec4(select(piece.x, piece.y, quad == 1u)) >> vec4(0u, 8u, 16u, 24u));
#endif
}

struct At {
    batch: i32,
    head: i32,
    kvhead: i32,
    q: i32,
    row: i32,
    kv: i32,
    qlen: i32,
    kvlen: i32,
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
#if HAS_SCORE
    score: score_Row,
#endif
#if HAS_MASK
    mask: mask_Row,
#endif
}

fn row_of(item: Item, index: u32) -> Row {
    let query = query_of(item, index);
    let at = coordinates(item, query, 0u);
    var row: Row;
    row.first_key = at.q + call.lower;
    row.last_key = at.q + call.upper;
    row.scale = call.scale;
#if READS_F8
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
    return row;
}

fn four_rows(item: Item, first: u32, step: u32) -> array<Row, 4> {
    return array(
        row_of(item, first), row_of(item, first + step),
        row_of(item, first + 2u * step), row_of(item, first + 3u * step),
    );
}

// Where this is false, the dot products go to the softmax as they are.
fn needs_adjusting(item: Item, tile: Tile) -> bool {
    let is_open = tile.start >= item.open_start && tile.start + KEYS <= min(item.open_end, tile.end);
    return SCALES_FIRST || tile.is_masked || !is_open;
}

// Four scores, each with its row and its key in the tile. A hidden one becomes -inf.
fn adjust(item: Item, tile: Tile, rows: array<Row, 4>, keys: vec4<u32>, dots: vec4<f32>) -> vec4<f32> {
    var scores = dots;
    for (var i = 0u; i < 4; i++) { // unroll
#if SCALES_FIRST
        scores[i] *= rows[i].scale;
#endif
#if HAS_SCORE
        let at = coordinates(item, Query(), key_in(tile, keys[i]));
        scores[i] = score_at(scores[i], rows[i].score, score_key(at));
#endif
        let key = i32(tile.start + keys[i]);
        let is_kept = (key >= rows[i].first_key) & (key <= min(rows[i].last_key, i32(tile.end) - 1));
        scores[i] = select(call.hidden, scores[i], is_kept);
    }
#if HAS_MASK
    if tile.is_masked {
        for (var i = 0u; i < 4; i++) { // unroll
            let at = coordinates(item, Query(), key_in(tile, keys[i]));
            scores[i] = select(call.hidden, scores[i], mask_at(0.0, rows[i].mask, mask_key(at)));
        }
    }
#endif
    return scores;
}
