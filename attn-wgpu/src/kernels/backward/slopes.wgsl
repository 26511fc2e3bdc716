// The backward pass at four scores, and where its sums go.
//
// No workgroup adds to another's results. One kernel holds Q and dO, streams K and V, and gives dQ.
// Another does the reverse, and gives dK and dV. So each has a `first` pair of operands, whose dot
// products are the scores, and a `second`, whose dot products are the weights' gradients. What it
// `GIVES_FIRST` is a weighted sum of the first streamed operand, and likewise for the second.

// The folded row at some place among the held or streamed ones.
fn folded_row(item: Item, tile: Tile, place: u32) -> u32 {
    return select(held_at(item, place), streamed_at(tile, place), HOLDS_KEYS);
}

// Padding sees no key, and nor does a repeat of the last row.
fn row_at(item: Item, tile: Tile, place: u32) -> Row {
    var row = row_of(item, folded_row(item, tile, place));
    let exists = place < select(item.held, tile.end - tile.start, HOLDS_KEYS);
    row.last_key = select(-1, row.last_key, exists & (row.query.index < item.q_len));
    return row;
}

// `top`, `excess` and `delta`.
fn terms_at(item: Item, tile: Tile, place: u32) -> vec3<f32> {
    let found = terms[terms_index(item, folded_row(item, tile, place))];
    return vec3(found.top, found.excess, found.delta);
}

fn key_tile(item: Item, tile: Tile) -> Tile {
#if HOLDS_KEYS
    return Tile(item.first_held, item.first_held + item.held, tile.is_masked, 0u, 0u);
#else
    return tile;
#endif
}

struct Slopes {
    // Of the dot products, before the scale.
    first: vec4<f32>,
    // The weights after dropout.
    second: vec4<f32>,
}

// `scores` is what `adjust` makes of `dots`, and `row_terms` has a column for each of the terms.
fn differentiate(
    item: Item, tile: Tile, rows: array<Row, 4>, keys: vec4<u32>, row_terms: mat3x4<f32>,
    dots: vec4<f32>, scores: vec4<f32>, d_weights: vec4<f32>,
) -> Slopes {
    let weights = weigh_again(scores, row_terms[0], row_terms[1]);
#if HAS_DROPOUT
    let kept = survivors(item, tile, rows, keys) * call.dropout_factor;
    var slopes = Slopes(weights * (kept * d_weights - row_terms[2]), weights * kept);
#else
    var slopes = Slopes(weights * (d_weights - row_terms[2]), weights);
#endif
#if HAS_SCORE
    // Where there is no weight, a slope may be infinite or NaN.
    for (var i = 0u; i < 4; i++) { // unroll
        let at = coordinates(item, rows[i].query, streamed_at(tile, keys[i]));
        let score = dots[i] * rows[i].scale;
#if GIVES_TENSOR
        if magnitude(weights[i]) != 0u {
            add_loads(i, at, score, slopes.first[i]);
        }
#endif
#if HAS_SLOPE
        let slope = slope_at(score, slope_row(at), slope_key(at));
        slopes.first[i] = select(slopes.first[i] * slope, 0.0, magnitude(weights[i]) == 0u);
#endif
    }
#endif
    return slopes;
}
