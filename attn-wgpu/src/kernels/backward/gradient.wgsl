// Writes a quad of the gradient `OUTPUT` for a held position, or of a split item's share of it.

fn OUTPUT_write(item: Item, place: u32, quad: u32, sums: vec4<f32>) {
    if place >= item.held {
        return;
    }
    let is_padding = !HOLDS_KEYS && query_of(item, item.first_held + place).index >= item.q_len;
    let part = address(call.OUTPUT, vec4(item.slot, place, 0u, 0u));
    let row = select(part, held_address(call.OUTPUT, item, place), item.slot == NONE);
    OUTPUT_store(row, quad, select(sums * FACTOR, vec4(0.0), is_padding));
}
