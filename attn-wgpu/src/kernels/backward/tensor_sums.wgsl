// The gradient of a tensor that the score change reads.
//
// Where no two scores share an element, each writes its own. Otherwise floats added in any order
// could round differently, so the kernel runs twice. The first run finds each element's largest
// term, and the second adds integers scaled to that, in a low and a high word.

#if SHARES_ELEMENTS
@group(0) @binding(d_first_BINDING) var<storage, read_write> counters: array<atomic<u32>>;

// Neighbouring scores often share an element, so a thread adds up each stretch of them itself.
struct Pending {
    at: u32,
    sum: f32,
}

var<private> pending: array<Pending, 4u * LOADS>;

fn flush(term: Pending) {
    let at = term.at / 4u;
    if magnitude(term.sum) == 0u {
        return;
    }
    if call.own.x == 0u {
        atomicMax(&counters[at], magnitude(term.sum));
        return;
    }
    // The largest term comes to lie between 2^29 and 2^30.
    let exponent = 156 - i32(atomicLoad(&counters[at]) >> 23u);
    let scaled = i32(round(times_power_of_two(term.sum, exponent)));
    let low = bitcast<u32>(scaled);
    let carry = u32(atomicAdd(&counters[at + 1u], low) > ~low) - u32(scaled < 0);
    if carry != 0u {
        atomicAdd(&counters[at + 2u], carry);
    }
}

fn add_term(slot: u32, index: vec4<i32>, term: f32) {
    let at = clamped_address(call.d_first, index);
    if at != pending[slot].at {
        flush(pending[slot]);
        pending[slot] = Pending(at, 0.0);
    }
    pending[slot].sum += term;
}

fn finish_terms() {
    for (var slot = 0u; slot < 4 * LOADS; slot++) { // unroll
        flush(pending[slot]);
    }
}
#else
fn add_term(slot: u32, index: vec4<i32>, term: f32) {
    d_first_put(clamped_address(call.d_first, index), narrow(vec4(term), call.d_first.dtype).x);
}

fn finish_terms() {}
#endif
