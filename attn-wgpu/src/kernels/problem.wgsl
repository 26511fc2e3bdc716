// What every kernel is told: the call, its work items, and the key tiles of each item.

// Addresses count bytes from the start of a binding, and wrap. So strides may be negative, and the
// origin may lie outside the part of the tensor that is bound.
struct Tensor {
    strides: vec4<u32>,
    last: vec4<i32>,
    origin: u32,
    dtype: u32,
}

struct Call {
    first_item: u32,
    folded_heads: u32,
    group_size: u32,
    first_run: u32,
    head_size: u32,
    value_size: u32,
    lower: i32,
    upper: i32,
    scale: f32,
    // What the softmax still has to multiply its inputs by.
    unit: f32,
    // WGSL has no way to spell -inf.
    hidden: f32,
    // Added to a bound, it keeps a loop from being unrolled.
    zero: u32,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    partials: Tensor,
    sinks: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    tensors: array<Tensor, EXPRESSION_TENSORS>,
    // The expressions' parameters, and where their tables lie.
    words: array<vec4<u32>, EXPRESSION_QUADS>,
}

@group(0) @binding(0) var<uniform> call: Call;
// Items, runs, expression tables, and the tensors that have no binding of their own.
@group(0) @binding(1) var<storage, read> table: array<u32>;

const NONE = 0xffffffffu;
const LOG2_E = 1.4426950408889634f;
// Where a row's maximum starts. It is finite, so that subtracting it from -inf gives no NaN.
const LOWEST = -0x1.fffffep+127f;

fn address(tensor: Tensor, index: vec4<u32>) -> u32 {
    let steps = tensor.strides * index;
    return tensor.origin + steps.x + steps.y + steps.z + steps.w;
}

// exp(score - top), subtracting first so that huge scores leave no residue.
fn weigh(score: vec4<f32>, top: vec4<f32>) -> vec4<f32> {
    return exp2((score - top) * (call.unit * LOG2_E));
}

struct Item {
    sequence: u32,
    head: u32,
    first_row: u32,
    rows: u32,
    // The runs of a work item, or the slots of a merge.
    first: u32,
    end: u32,
    slot: u32,
    q_batch: u32,
    q_start: u32,
    q_len: u32,
    q_offset: i32,
    kv_batch: u32,
    kv_start: u32,
    kv_len: u32,
    // The keys that the band leaves to every row.
    open_start: u32,
    open_end: u32,
}

fn item_at(index: u32) -> Item {
    let at = (call.first_item + index) * 16u;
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

struct Query {
    head: u32,
    index: u32,
}

// Rows past the item's end repeat its last, so nothing outside the item is ever read.
fn query_of(item: Item, row: u32) -> Query {
    let folded = item.first_row + min(row, item.rows - 1u);
    return Query(item.head + folded % call.folded_heads, folded / call.folded_heads);
}

fn row_address(tensor: Tensor, item: Item, row: u32) -> u32 {
    let query = query_of(item, row);
    return address(tensor, vec4(item.q_batch, query.head, item.q_start + query.index, 0u));
}

fn first_key_address(tensor: Tensor, item: Item) -> u32 {
    return address(tensor, vec4(item.kv_batch, kv_head(item), item.kv_start, 0u));
}

// Tiles are visited from the last key to the first. Under a causal mask and a bias that falls with
// distance, a row's maximum then comes early. `end` is 0 once there are no more.
struct Tile {
    start: u32,
    end: u32,
    is_masked: bool,
    run: u32,
    run_start: u32,
}

fn tile_before_run(item: Item, run: u32, keys: u32) -> Tile {
    if run == item.first {
        return Tile(0u, 0u, false, run, 0u);
    }
    let at = call.first_run + 2u * (run - 1u);
    let start = table[at];
    let end = min(table[at + 1u] >> 1u, item.kv_len);
    let last = start + (end - start - 1u) / keys * keys;
    return Tile(last, end, (table[at + 1u] & 1u) != 0u, run - 1u, start);
}

fn first_tile(item: Item, keys: u32) -> Tile {
    return kept_tile(item, tile_before_run(item, item.end, keys), keys);
}

fn next_tile(item: Item, tile: Tile, keys: u32) -> Tile {
    return kept_tile(item, listed_tile_before(item, tile, keys), keys);
}

fn listed_tile_before(item: Item, tile: Tile, keys: u32) -> Tile {
    if tile.start > tile.run_start {
#if HAS_BLOCK_MASK
        // `kept_tile` may have marked the last tile alone.
        let is_masked = (table[call.first_run + 2u * tile.run + 1u] & 1u) != 0u;
#else
        let is_masked = tile.is_masked;
#endif
        return Tile(tile.start - keys, tile.start, is_masked, tile.run, tile.run_start);
    }
    return tile_before_run(item, tile.run, keys);
}

#if HAS_BLOCK_MASK
#else
fn kept_tile(item: Item, listed: Tile, keys: u32) -> Tile {
    return listed;
}
#endif

// Keys past the tile's end repeat its last, since unused slots may hold NaN.
fn key_in(tile: Tile, key: u32) -> u32 {
    return min(tile.start + key, tile.end - 1u);
}
