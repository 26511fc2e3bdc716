// Work items and their tiles. An item holds some rows and streams tiles of keys past them, or the
// reverse in a kernel that `HOLDS_KEYS`. Rows are folded: a group's heads take turns.

// exp(score - top), subtracting first so that huge scores leave no residue.
fn weigh(score: vec4<f32>, top: vec4<f32>) -> vec4<f32> {
    return exp2((score - top) * (call.unit * LOG2_E));
}

struct Item {
    sequence: u32,
    head: u32,
    first_held: u32,
    held: u32,
    // The runs of a work item, or the slots of a merge.
    first: u32,
    end: u32,
    slot: u32,
    q_batch: u32,
    q_start: u32,
    q_len: u32,
    q_offset: i32,
    kv_batch: u32,
    // With pages, this is where the table lists the sequence's ids.
    kv_start: u32,
    kv_len: u32,
    // What the band leaves to all that is held.
    open_start: u32,
    open_end: u32,
}

fn item_at(index: u32) -> Item {
    let at = call.first_record + index * 16u;
    return Item(
        table[at], table[at + 1u], table[at + 2u], table[at + 3u],
        table[at + 4u], table[at + 5u], table[at + 6u], table[at + 7u],
        table[at + 8u], table[at + 9u], bitcast<i32>(table[at + 10u]), table[at + 11u],
        table[at + 12u], table[at + 13u], table[at + 14u], table[at + 15u],
    );
}

fn kv_head(item: Item) -> u32 {
    return item.head / call.group_size;
}

// A head's place in the output and the LSE, or `NONE` if it is inactive.
fn out_head(head: u32) -> u32 {
    if call.first_out_head == NONE {
        return head;
    }
    return table[call.first_out_head + head];
}

// Places past the item's end repeat its last, so nothing outside the item is ever read.
fn held_at(item: Item, index: u32) -> u32 {
    return item.first_held + min(index, item.held - 1u);
}

// A constant makes divisions cheap where rows are streamed, and 0 leaves the number to the call.
fn folded_heads() -> u32 {
    return select(FOLDED_HEADS, call.folded_heads, FOLDED_HEADS == 0u);
}

struct Query {
    head: u32,
    index: u32,
}

fn query_of(item: Item, row: u32) -> Query {
    return Query(item.head + row % folded_heads(), row / folded_heads());
}

fn query_address(tensor: Tensor, item: Item, query: Query) -> u32 {
    return address(tensor, vec4(item.q_batch, query.head, item.q_start + query.index, 0u));
}

// An origin is what the addresses of an item's rows, or of its keys, have in common.
fn rows_origin(tensor: Tensor, item: Item) -> vec2<u32> {
    return vec2(query_address(tensor, item, Query(item.head, 0u)), 0u);
}

// For a tensor with the output's heads, in an item whose heads are all active.
fn results_origin(tensor: Tensor, item: Item) -> vec2<u32> {
    return vec2(query_address(tensor, item, Query(out_head(item.head), 0u)), 0u);
}

fn row_address(tensor: Tensor, origin: vec2<u32>, row: u32) -> u32 {
    return origin.x + row % folded_heads() * tensor.strides.y + row / folded_heads() * tensor.strides.z;
}

fn keys_origin(tensor: Tensor, item: Item) -> vec2<u32> {
    let first_key = select(item.kv_start, 0u, IS_PAGED);
    return vec2(address(tensor, vec4(item.kv_batch, kv_head(item), first_key, 0u)), item.kv_start);
}

fn key_address(tensor: Tensor, origin: vec2<u32>, key: u32) -> u32 {
#if IS_PAGED
    let size = select(PAGE_SIZE, call.page_size, PAGE_SIZE == 0u);
    return origin.x + table[origin.y + key / size] * tensor.strides.x + key % size * tensor.strides.z;
#else
    return origin.x + key * tensor.strides.z;
#endif
}

// Tiles are visited from the last to the first. Under a causal mask and a bias that falls with
// distance, a row's maximum then comes early. `end` is 0 once there are no more.
struct Tile {
    start: u32,
    end: u32,
    is_masked: bool,
    run: u32,
    run_start: u32,
}

fn tile_before_run(item: Item, run: u32) -> Tile {
    if run == item.first {
        return Tile(0u, 0u, false, run, 0u);
    }
    let at = call.first_run + 2u * (run - 1u);
    let start = table[at];
    let end = min(table[at + 1u] >> 1u, select(item.kv_len, item.q_len * folded_heads(), HOLDS_KEYS));
    let last = start + (end - start - 1u) / STREAMED * STREAMED;
    return Tile(last, end, (table[at + 1u] & 1u) != 0u, run - 1u, start);
}

fn listed_tile_before(item: Item, tile: Tile) -> Tile {
    if tile.start > tile.run_start {
#if HAS_BLOCK_MASK
        // `kept_tile` may have marked the last tile alone.
        let is_masked = (table[call.first_run + 2u * tile.run + 1u] & 1u) != 0u;
#else
        let is_masked = tile.is_masked;
#endif
        return Tile(tile.start - STREAMED, tile.start, is_masked, tile.run, tile.run_start);
    }
    return tile_before_run(item, tile.run);
}

#if HAS_BLOCK_MASK
#else
fn kept_tile(item: Item, listed: Tile) -> Tile {
    return listed;
}
#endif

fn first_tile(item: Item) -> Tile {
    return kept_tile(item, tile_before_run(item, item.end));
}

fn next_tile(item: Item, tile: Tile) -> Tile {
    return kept_tile(item, listed_tile_before(item, tile));
}

// Places past the tile's end repeat its last, since unused slots may hold NaN.
fn streamed_at(tile: Tile, index: u32) -> u32 {
    return min(tile.start + index, tile.end - 1u);
}

fn held_address(tensor: Tensor, item: Item, index: u32) -> u32 {
#if HOLDS_KEYS
    return key_address(tensor, keys_origin(tensor, item), held_at(item, index));
#else
    return row_address(tensor, rows_origin(tensor, item), held_at(item, index));
#endif
}
