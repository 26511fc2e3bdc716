// A workgroup computes `TILE_ROWS` by `TILE_COLUMNS` points of a product. Factors and results move
// in pieces of `PIECE` elements.
//
// The file that follows defines `Totals`, and `accumulate` to fill them. They then reach the
// epilogue in `ROUNDS`, in each of which `drain` gives a thread `BATCH` pieces that lie at `spot`.

// A `spot` that is past the end of every matrix.
const NOWHERE = 1u << 31u;

alias Origins = array<u32, ACCESSES>;
alias Piece = array<u32, RAW_WORDS>;
alias Results = array<f32, PIECE>;
alias Fetched = array<u32, FETCHED_WORDS>;

// What is left of a factor from the tile's corner. Its vectors hold a row or column, and then a term.
struct Factor {
    at: u32,
    strides: vec2<u32>,
    sizes: vec2<u32>,
    // Whether its pieces run across the terms.
    is_turned: bool,
}

// One matrix of the result. Its sizes are the rows and then the columns.
struct Place {
    origins: Origins,
    sizes: vec2<u32>,
    first_partial: u32,
    resumes: bool,
    finishes: bool,
}

fn factor_from(first: u32, at: u32, strides: vec2<u32>, sizes: vec2<u32>) -> Factor {
    return Factor(at + first * strides.x, strides, sizes - vec2(first, 0u), strides.y != 1u);
}

fn element_of(raw: Piece, e: u32) -> f32 {
    return FROM_ELEMENT(raw[e * RAW_WORDS / PIECE], e % (PIECE / RAW_WORDS));
}

fn fetch_for_epilogue(origins: Origins, row: u32, start: u32) -> Fetched {
    var at = origins;
    var fetched = Fetched();
EPILOGUE_FETCHES
    return fetched;
}

fn epilogue(origins: Origins, row: u32, start: u32, product: array<f32, WIDTH>, fetched: Fetched) {
    var at = origins;
EPILOGUE
}

// A thread would otherwise wait for memory once for each of its pieces.
fn fetch_ahead(place: Place, point: vec2<u32>) -> Fetched {
    if IS_WIDE && place.finishes && all(point < place.sizes) {
        return fetch_for_epilogue(place.origins, point.x, point.y / WIDTH);
    }
    return Fetched();
}

fn finish_chunk(place: Place, point: vec2<u32>, sums: array<f32, WIDTH>, fetched: Fetched) {
    let partial = place.first_partial + point.x * place.sizes.y + point.y;
    var product = sums;
    if place.resumes {
        for (var e = 0u; e < WIDTH; e++) { // unroll
            product[e] += partials[partial + e];
        }
    }
    if place.finishes {
        epilogue(place.origins, point.x, point.y / WIDTH, product, fetched);
    } else {
        for (var e = 0u; e < WIDTH; e++) { // unroll
            partials[partial + e] = product[e];
        }
    }
}

fn finish(place: Place, first: vec2<u32>, results: Results, fetched: Fetched) {
#if IS_WIDE
    if all(first < place.sizes) {
        finish_chunk(place, first, results, fetched);
    }
#else
    for (var point = first; point.y < first.y + PIECE && all(point < place.sizes); point.y++) {
        var sum = 0.0;
        for (var e = 0u; e < PIECE; e++) { // unroll
            sum = select(sum, results[e], point.y == first.y + e);
        }
        finish_chunk(place, point, array(sum), fetch_for_epilogue(place.origins, point.x, point.y));
    }
#endif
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
    let corner = vec2(TILE_ROWS, TILE_COLUMNS) * group.yx;
    let left = factor_from(corner.x, left_at, vec2(left_stride, left_depth_stride), vec2(height, depth));
    let right = factor_from(corner.y, right_at, vec2(right_stride, right_depth_stride), vec2(breadth, depth));
    var totals: Totals;
    accumulate(&totals, left, right, thread, subgroup);

    let place = Place(at, vec2(height, breadth), group.z * height * breadth, resumes != 0u, finishes != 0u);
    var next = array<Fetched, BATCH>();
    for (var i = 0u; i < BATCH; i++) { // unroll
        next[i] = fetch_ahead(place, corner + spot(0u, i, thread));
    }
    for (var round = 0u; round < ROUNDS; round++) {
        let results = drain(&totals, round, thread, subgroup);
        let fetched = next;
        if round + 1u < ROUNDS {
            for (var i = 0u; i < BATCH; i++) { // unroll
                next[i] = fetch_ahead(place, corner + spot(round + 1u, i, thread));
            }
        }
        for (var i = 0u; i < BATCH; i++) { // unroll
            finish(place, corner + spot(round, i, thread), results[i], fetched[i]);
        }
    }
}
