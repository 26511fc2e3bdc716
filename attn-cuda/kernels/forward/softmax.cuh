// Online softmax over one fragment of 16 rows.

// fp8 weights are lifted by 2^8, to make use of the type's small range.
constexpr float LIFT = SAME<Weight, f8e4m3> ? 8.0f : 0.0f;

// How far, in powers of two, a score may pass a row's peak before the peak moves. Outputs are then
// seldom rescaled.
constexpr float SLACK = SAME<Weight, f8e4m3> ? 0.75f : 8.0f;

// Up to this peak, in powers of two, a weight is `exp2(fma(score, factor, -shift))`. Past it the
// rounding of the shift would show, or overflow, so the peak is subtracted first.
constexpr float LARGEST_SHIFT = 4096.0f;

// A scale that joins the exponent's factor must be above 0, and the host cannot see fp8's. So 0 counts
// as tiny. A negative one is not allowed, and gives NaN.
DEVICE float foldable(float scale) { return scale >= 0.0f ? fmaxf(scale, 0x1p-100f) : INF - INF; }

struct Softmax {
    Row rows[2];
    // The keys that the band leaves to all 16 rows.
    KeyRange open;
    Expression::score_Row score_terms[2];
    float scales[2];
    // Scores over `limit` take the slow path in `track_peaks`.
    float peak[2], limit[2], shift[2], sum[2];
    // What the outputs so far must be multiplied by, if `moved`.
    float correction[2];
    bool moved;

    DEVICE void start(const Params& p, const Expression& expression, const Item& item, int first_row) {
        UNROLL for (int r = 0; r < 2; ++r) {
            rows[r] = Row(p, item, first_row + lane() / 4 + 8 * r);
            score_terms[r] = expression.score_row(rows[r].at(p, item));
            scales[r] = rows[r].scale(p, item);
            if (IS_FP8 && !HAS_SCORE) scales[r] = foldable(scales[r]);
            peak[r] = -INF;
            // Padding may hold anything, and must not steer the warp: its weights are all 0.
            limit[r] = rows[r].is_used(item) ? -INF : INF;
            shift[r] = rows[r].is_used(item) ? 0.0f : INF;
            sum[r] = 0.0f;
        }
        open.start = __shfl_sync(ALL_LANES, rows[1].query, 31) + item.q_offset + p.lower;
        open.end = min(uniform(rows[0].query) + item.q_offset + p.upper + 1, item.kv_len);
    }

    // Turns a tile's dot products into scores. Those of a tile that `is_masked` pass the mask too.
    DEVICE void change_and_mask(float (&s)[SCORES], const Params& p, const Expression& expression,
                                const Item& item, int tile_key, bool is_masked) const {
        const int key = tile_key + 2 * (lane() % 4);
        if (HAS_SCORE) {
            At at = rows[0].at(p, item);
            UNROLL for (int i = 0; i < SCORES; ++i) {
                at.kv = key + column_of(i);
                const float score = s[i] * scales[row_of(i)];
                s[i] = expression.score_at(score, score_terms[row_of(i)], expression.score_key(at));
            }
        }
        if (is_masked) {
            At at = rows[0].at(p, item);
            const Expression::mask_Row terms[2]{expression.mask_row(at),
                                                expression.mask_row(rows[1].at(p, item))};
            UNROLL for (int i = 0; i < SCORES; ++i) {
                at.kv = key + column_of(i);
                if (!expression.mask_at(0.0f, terms[row_of(i)], expression.mask_key(at))) s[i] = -INF;
            }
        }
        if (tile_key + KEYS > open.end) {
            const int reach = item.q_offset + p.upper + 1;
            const int end[2]{min(rows[0].query + reach, item.kv_len) - key,
                             min(rows[1].query + reach, item.kv_len) - key};
            UNROLL for (int i = 0; i < SCORES; ++i) {
                if (column_of(i) >= end[row_of(i)]) s[i] = -INF;
            }
        }
        if (tile_key < open.start) {
            const int reach = item.q_offset + p.lower - key;
            const int start[2]{rows[0].query + reach, rows[1].query + reach};
            UNROLL for (int i = 0; i < SCORES; ++i) {
                if (column_of(i) < start[row_of(i)]) s[i] = -INF;
            }
        }
    }

    // Moves the peaks, if a tile's scores pass any by too much. Floats that are not negative
    // compare as their bits do, and sm_90 takes the largest of three integers in one instruction.
    DEVICE void track_peaks(float (&s)[SCORES]) {
        int bits[2]{largest_bits(s, 0), largest_bits(s, 1)};
        const auto may_pass = [&](int r) {
            return (limit[r] < INF) & ((bits[r] > __float_as_int(limit[r])) | (limit[r] < 0.0f));
        };
        moved = __any_sync(ALL_LANES, may_pass(0) | may_pass(1));
        if (!moved) return;

        float tops[2]{__int_as_float(quad_max(bits[0])), __int_as_float(quad_max(bits[1]))};
        if (__any_sync(ALL_LANES, !(tops[0] > 0.0f) | !(tops[1] > 0.0f))) {
            tops[0] = tops[1] = -INF;
            UNROLL for (int i = 0; i < SCORES; ++i) tops[row_of(i)] = fmaxf(tops[row_of(i)], s[i]);
            UNROLL for (int r = 0; r < 2; ++r) tops[r] = quad_max(tops[r]);
        }
        const float base[2]{move_peak(0, tops[0]), move_peak(1, tops[1])};
        if (__any_sync(ALL_LANES, (base[0] != 0.0f) | (base[1] != 0.0f))) {
            UNROLL for (int i = 0; i < SCORES; ++i) s[i] -= base[row_of(i)];
        }
    }

    // Turns scores into weights.
    DEVICE void exponentiate(float (&s)[SCORES]) {
        float sums[4];
        UNROLL for (int i = 0; i < SCORES; ++i) {
            s[i] = fast_exp2(fmaf(s[i], factor(row_of(i)), -shift[row_of(i)]));
            sums[i % 4] = i < 4 ? s[i] : sums[i % 4] + s[i];
        }
        sum[0] += sums[0] + sums[1];
        sum[1] += sums[2] + sums[3];
    }

    // Zeroes the weights that dropout takes. Its factor joins the output's.
    DEVICE void drop_out(float (&s)[SCORES], const Params& p, const Expression& expression,
                         const Item& item, int tile_key) const {
        UNROLL for (int i = 0; HAS_DROPOUT && i < SCORES; ++i) {
            const At at = rows[row_of(i)].at(p, item, tile_key + 2 * (lane() % 4) + column_of(i));
            if (!EVALUATE(dropout, 0.0f, at)) s[i] = 0.0f;
        }
    }

    template <int N> DEVICE void rescale(float (&out)[N]) const {
        if (moved) {
            UNROLL for (int i = 0; i < N; ++i) out[i] *= correction[row_of(i)];
        }
    }

    // A row's mass, from the sum of its four threads' `sum`s.
    DEVICE Mass mass(int r, float total) const {
        const float excess = is_direct(r, peak[r]) ? fmaf(peak[r], factor(r), -shift[r]) : LIFT;
        return {peak[r] * unit(r), total * fast_exp2(-excess)};
    }

  private:
    // Without a score change, scores stay unscaled and the scale joins the exponent's factor.
    DEVICE float unit(int r) const { return HAS_SCORE ? 1.0f : scales[r]; }
    DEVICE float factor(int r) const { return unit(r) * LOG2_E; }
    DEVICE bool is_direct(int r, float top) const { return fabsf(top * factor(r)) <= LARGEST_SHIFT; }

    DEVICE static int largest_bits(const float (&s)[SCORES], int r) {
        int most[2];
        UNROLL for (int block = 0; block < KEYS / 8; ++block) {
            const int a = __float_as_int(s[4 * block + 2 * r]), b = __float_as_int(s[4 * block + 2 * r + 1]);
            most[block % 2] = block < 2 ? max(a, b) : max(max(most[block % 2], a), b);
        }
        return max(most[0], most[1]);
    }

    // Gives what to subtract from the row's scores. It has no branch, so that two rows interleave.
    DEVICE float move_peak(int r, float top) {
        top = fmaxf(top, peak[r]);
        const bool is_live = (top > -INF) & (limit[r] < INF), direct = is_direct(r, top);
        const float base = direct ? 0.0f : top, old_base = is_direct(r, peak[r]) ? 0.0f : peak[r];
        const float next_shift = (direct ? __fmul_rn(top, factor(r)) : 0.0f) - LIFT;
        const float next_limit = direct ? fmaf(SLACK, fast_reciprocal(factor(r)), top) : -INF;
        const float drop = fmaf(old_base - base, factor(r), shift[r] - next_shift);
        correction[r] = fast_exp2(is_live ? drop : 0.0f);
        sum[r] *= correction[r];
        peak[r] = is_live ? top : peak[r];
        shift[r] = is_live ? next_shift : shift[r];
        limit[r] = is_live ? next_limit : limit[r];
        return is_live ? base : 0.0f;
    }
};
