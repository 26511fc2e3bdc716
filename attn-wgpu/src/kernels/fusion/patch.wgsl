// Four rows (or columns) of a factor by four terms. A patch can be transposed in registers, so one
// kernel takes either order of either factor.

alias Patch = array<Piece, 4>;

// Each vector holds one term.
fn by_term(raw: Patch, is_turned: bool) -> mat4x4<f32> {
    var values = mat4x4<f32>();
    for (var j = 0u; j < 4; j++) { // unroll
        for (var e = 0u; e < 4; e++) { // unroll
            values[j][e] = element_of(raw[j], e);
        }
    }
    if is_turned {
        return values;
    }
    return transpose(values);
}
