// Steps a generator as often as the buffer says, which no compiler can do ahead of time.

@group(0) @binding(0) var<storage, read_write> word: u32;

@compute @workgroup_size(1)
fn main() {
    var state = 0u;
    for (var left = word; left > 0u; left--) {
        state = state * 1664525u + 1013904223u;
    }
    word = state;
}
