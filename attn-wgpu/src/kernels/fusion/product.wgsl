// A workgroup computes `TILE` by `TILE` points of a product, `4 * DEPTH_QUADS` terms at a time.
//
// Threads fetch the factors in patches of four rows (or columns) by four terms, one turn ahead of
// the sums. A patch can be transposed in registers, so one kernel takes either order of either
// factor. The file that follows defines `Totals`, `stage_patch`, `multiply`, `drain` and
// `MULTIPLYING_SUBGROUPS`.

const TILE_SIDE_QUADS = TILE / 4u;
const PATCHES = TILE_SIDE_QUADS * DEPTH_QUADS;

alias Origins = array<u32, ACCESSES>;
alias Patch = array<array<u32, RAW_WORDS>, 4>;

// Its vectors hold a row or column, and then a term.
struct Factor {
    at: u32,
    strides: vec2<u32>,
    sizes: vec2<u32>,
}

// The tile's place in one matrix of the result. Its vectors hold a row, and then a column.
struct Place {
    origins: Origins,
    corner: vec2<u32>,
    sizes: vec2<u32>,
    first_partial: u32,
    resumes: bool,
    finishes: bool,
}

// Whether a patch arrives with its rows or columns across each quad, and not its terms.
fn is_turned(factor: Factor) -> bool {
    return WIDTH == 4u && factor.strides.y != 1u;
}

fn widened(raw: Patch, turned: bool) -> mat4x4<f32> {
    var values = mat4x4<f32>();
    for (var j = 0u; j < 4; j++) { // unroll
        for (var e = 0u; e < 4; e++) { // unroll
            values[j][e] = FROM_ELEMENT(raw[j][e * RAW_WORDS / 4u], e % (4u / RAW_WORDS));
        }
    }
    if turned {
        return transpose(values);
    }
    return values;
}

fn epilogue(origins: Origins, row: u32, start: u32, product: array<f32, WIDTH>) {
    var at = origins;
EPILOGUE
}

fn finish(place: Place, tile_row: u32, tile_quad: u32, sums: vec4<f32>) {
    let row = place.corner.x + tile_row;
    for (var part = 0u; part < QUAD_CHUNKS; part++) { // unroll
        let column = place.corner.y + 4u * tile_quad + part;
        if all(vec2(row, column) < place.sizes) {
            let partial = place.first_partial + row * place.sizes.y + column;
            var product = array<f32, WIDTH>();
            for (var e = 0u; e < WIDTH; e++) { // unroll
                product[e] = sums[part + e];
            }
            if place.resumes {
                for (var e = 0u; e < WIDTH; e++) { // unroll
                    product[e] += partials[partial + e];
                }
            }
            if place.finishes {
                epilogue(place.origins, row, column / WIDTH, product);
            } else {
                for (var e = 0u; e < WIDTH; e++) { // unroll
                    partials[partial + e] = product[e];
                }
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
#if USES_SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) wave: u32,
    @builtin(subgroup_invocation_id) member: u32,
) {
    let thread = subgroup * wave + member;
#else
    @builtin(local_invocation_index) thread: u32,
) {
    let subgroup = 0u;
#endif
    var rest = group.z;
STATEMENTS
    let left = Factor(left_at, vec2(left_stride, left_depth_stride), vec2(height, depth));
    let right = Factor(right_at, vec2(right_stride, right_depth_stride), vec2(breadth, depth));
    let corner = TILE * group.yx;

    var totals: Totals;
    let turns = (depth + 4u * DEPTH_QUADS - 1u) / (4u * DEPTH_QUADS);
    for (var turn = 0u; turn <= turns; turn++) {
        var raw = array<Patch, FETCHES>();
        for (var i = 0u; i < FETCHES; i++) { // unroll
            let nth = thread + i * THREADS;
            let first = 4u * vec2(nth % PATCHES / DEPTH_QUADS, turn * DEPTH_QUADS + nth % DEPTH_QUADS);
            if nth < PATCHES {
                raw[i] = left_patch(left, first + vec2(corner.x, 0u));
            } else if nth < 2u * PATCHES {
                raw[i] = right_patch(right, first + vec2(corner.y, 0u));
            }
        }
        if turn > 0u && subgroup < MULTIPLYING_SUBGROUPS {
            multiply(&totals, thread, subgroup);
        }
        if turn == turns {
            break;
        }
        workgroupBarrier();
        for (var i = 0u; i < FETCHES; i++) { // unroll
            let nth = thread + i * THREADS;
            if nth < 2u * PATCHES {
                let turned = select(is_turned(right), is_turned(left), nth < PATCHES);
                stage_patch(nth / DEPTH_QUADS, nth % DEPTH_QUADS, widened(raw[i], turned));
            }
        }
        workgroupBarrier();
    }
    let sizes = vec2(height, breadth);
    drain(&totals, thread, subgroup, Place(at, corner, sizes, group.z * height * breadth, resumes != 0u, finishes != 0u));
}
