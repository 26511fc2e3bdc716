// The forward pass with no tensor cores, for any card, type and layout. A lane holds one key's
// scores, and then every 32nd feature of the output.

constexpr int WARP_ROWS = ROWS / WARPS;
constexpr int LANE_FEATURES = ceil_div(VALUE_SIZE, 32);
constexpr int HEAD_PITCH = round_up(HEAD_SIZE, 32);
static_assert(KEYS == 32);

struct Shared {
    float queries[ROWS][HEAD_PITCH];
    // 32 features of each key at a time, with an odd pitch against bank conflicts.
    float keys[KEYS][33];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
forward(const Params p, const __grid_constant__ Expression expression) {
    extern __shared__ Shared shared[];
    const Item item = find_item(p, blockIdx.x);
    if (IS_UPDATABLE && item.rows == 0) return;
    const int warp = threadIdx.x / 32, first_row = warp * WARP_ROWS;
    const int kv_head = u32(item.head) / p.group;

    Row rows[WARP_ROWS];
    Mass masses[WARP_ROWS];
    float out[WARP_ROWS][LANE_FEATURES]{};
    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
        rows[r] = Row(p, item, first_row + r);
        masses[r] = {-INF, 0.0f};
        const Input* q = rows[r].in<Input>(p.q, item);
        for (int feature = lane(); feature < HEAD_PITCH; feature += 32) {
            const bool exists = rows[r].is_used(item) && feature < HEAD_SIZE;
            shared->queries[first_row + r][feature] = exists ? widen(q[feature * p.q.stride[3]]) : 0.0f;
        }
    }

    TileCursor cursor(p, item);
    for (int step = 0; step < item.tiles; ++step) {
        const int tile_key = cursor.next(), keys = min(KEYS, item.kv_len - tile_key);
        const KeyPlace own = locate(p, item, tile_key + min(lane(), keys - 1));
        const auto row_in = [&](const Tensor& tensor, int key) {
            return reinterpret_cast<const Stored*>(__shfl_sync(ALL_LANES, u64(own.in<Stored>(tensor, kv_head)), key));
        };
        const auto scale = [&](int which) { return IS_QUANTISED ? *own.in<float>(p.kv_scales[which], kv_head) : 1.0f; };

        // Dot products.
        float s[WARP_ROWS]{};
        for (int first = 0; first < HEAD_SIZE; first += 32) {
            __syncthreads();
            for (int key = warp; key < KEYS; key += WARPS) {
                const bool exists = key < keys && first + lane() < HEAD_SIZE;
                const Stored* k = row_in(p.k, key);
                shared->keys[key][lane()] = exists ? widen(k[(first + lane()) * p.k.stride[3]]) : 0.0f;
            }
            __syncthreads();
            UNROLL for (int feature = 0; feature < 32; ++feature) {
                UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
                    s[r] += shared->queries[first_row + r][first + feature] * shared->keys[lane()][feature];
                }
            }
        }

        // Weights.
        float corrections[WARP_ROWS];
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
            const At at = rows[r].at(p, item, tile_key + lane());
            float score = s[r] * scale(0) * rows[r].scale(p, item);
            score = EVALUATE(score, score, at);
            bool is_kept = lane() < keys && at.kv - at.q >= p.lower && at.kv - at.q <= p.upper;
            if (cursor.is_masked()) is_kept &= EVALUATE(mask, 0.0f, at);
            if (!is_kept) score = -INF;
            const float top = fmaxf(masses[r].peak, warp_max(score));
            s[r] = score == -INF ? 0.0f : fast_exp2((score - top) * LOG2_E);
            corrections[r] = Mass{masses[r].peak, 1.0f}.under(top);
            masses[r] = {top, masses[r].sum * corrections[r] + warp_sum(s[r])};
            s[r] = (EVALUATE(dropout, 0.0f, at) ? s[r] : 0.0f) * scale(1);
        }

        // Weighted values, summed by tile first so that long rows lose less.
        float sums[WARP_ROWS][LANE_FEATURES]{};
        for (int key = 0; key < keys; ++key) {
            const Stored* v = row_in(p.v, key);
            float weights[WARP_ROWS];
            UNROLL for (int r = 0; r < WARP_ROWS; ++r) weights[r] = __shfl_sync(ALL_LANES, s[r], key);
            UNROLL for (int n = 0; n < LANE_FEATURES; ++n) {
                const int feature = min(32 * n + lane(), VALUE_SIZE - 1);
                const float value = widen(v[feature * p.v.stride[3]]);
                UNROLL for (int r = 0; r < WARP_ROWS; ++r) sums[r][n] += weights[r] * value;
            }
        }
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
            UNROLL for (int n = 0; n < LANE_FEATURES; ++n) {
                out[r][n] = fmaf(out[r][n], corrections[r], sums[r][n]);
            }
        }
    }

    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
        if (!rows[r].is_stored(item)) continue;
        const bool is_split = item.partial != NO_PARTIAL;
        float* partial = partial_row(p, item.partial, first_row + r);
        float factor = normaliser(masses[r].sum);
        if (!is_split) factor *= finish_row(p, item, rows[r], masses[r], lane() == 0);
        else if (lane() == 0) partial_mass(partial) = masses[r];
        UNROLL for (int n = 0; n < LANE_FEATURES; ++n) {
            const int feature = 32 * n + lane();
            const float value = rows[r].is_used(item) ? out[r][n] * factor : 0.0f;
            if (feature >= VALUE_SIZE) continue;
            if (is_split) partial[feature] = value;
            else rows[r].in_output<Output>(p.out, item)[feature * p.out.stride[3]] = narrow<Output>(value);
        }
    }
}
