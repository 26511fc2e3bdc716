// The backward pass at one score.

struct ScoreGradient {
    // The factors of d_out in dV, and of the query in dK and the key in dQ, before the scale.
    float weight, slope;
};

// `IS_ORDINARY` promises a row with no base, which spares two instructions.
template <bool IS_ORDINARY> DEVICE float weight_of(float score, RowTerms terms) {
    if (IS_ORDINARY) return fast_exp2(fmaf(score, LOG2_E, terms.shift));
    // Rounding must not lift a huge score's weight above 1.
    const float exponent = fmaf(score - terms.base, LOG2_E, terms.shift);
    return fast_exp2(exponent > 0.0f ? 0.0f : exponent);
}

// From the dot products of the query with the key, and of d_out with the value. In the kernel that
// gives dQ, one thread `adds_terms` to the gradients of the tensors that the score reads.
template <bool IS_ORDINARY = false>
DEVICE ScoreGradient differentiate(const Params& p, const Expression& expression, const Gradients& g, At at,
                                   RowTerms terms, float dot, float d_weight, bool is_kept, bool adds_terms) {
    const float scaled = dot * p.scale;
    float weight = weight_of<IS_ORDINARY>(EVALUATE(score, scaled, at), terms);
    if (!is_kept) weight = 0.0f;

    const float kept = !HAS_DROPOUT ? 1.0f : EVALUATE(dropout, 0.0f, at) ? p.dropout_factor : 0.0f;
    const float d_score = weight * (kept * d_weight - terms.delta);
#if GIVES_DQ
    if (adds_terms && weight != 0.0f) {
        const auto add = [&](i64 element, float slope) { add_term(g, element, d_score * slope); };
        expression.for_each_load(scaled, at, add);
    }
#endif
    return {weight * kept, HAS_SCORE && weight == 0.0f ? 0.0f : d_score * EVALUATE(slope, scaled, at)};
}
