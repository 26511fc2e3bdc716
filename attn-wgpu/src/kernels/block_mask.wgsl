// Steps over the tiles that a block mask drops, and marks those that it cuts as masked.

fn kept_tile(item: Item, listed: Tile) -> Tile {
    let first_row = query_of(item, item.first_held).index / BLOCK_ROWS;
    let last_row = min(query_of(item, item.first_held + item.held - 1u).index, item.q_len - 1u) / BLOCK_ROWS;
    let last_head = (item.head + call.folded_heads - 1u) / BLOCK_HEADS;
    var tile = listed;
    while tile.end != 0u {
        var keeps_any = false;
        var keeps_all = true;
        for (var head = item.head / BLOCK_HEADS; head <= last_head; head++) {
            for (var row = first_row; row <= last_row; row++) {
                for (var key = tile.start / BLOCK_KEYS; key * BLOCK_KEYS < tile.end; key++) {
                    let is_kept = tensor_INDEX_bool(vec4<i32>(vec4(item.sequence, head, row, key)));
                    keeps_any |= is_kept;
                    keeps_all &= is_kept;
                }
            }
        }
        if keeps_any {
            tile.is_masked |= !keeps_all;
            break;
        }
        // The earlier tiles of the same block are dropped with it.
        tile.start -= min(tile.start - tile.run_start, tile.start % BLOCK_KEYS) / STREAMED * STREAMED;
        tile = listed_tile_before(item, tile);
    }
    return tile;
}
