//! The mistakes that the emulated backend can make.

macro_rules! faults {
    ($($(#[$doc:meta])* $fault:ident => $check:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault {
            $($(#[$doc])* $fault,)*
        }

        /// Each fault, with the checks that are meant to catch it.
        pub const FAULTS: &[(Fault, &str)] = &[$((Fault::$fault, $check),)*];
    };
}

faults! {
    /// Divides by a sum of 0.
    EmptyRowIsNan => "empty_row/mask",
    /// Multiplies a score by log2(e) before it subtracts the maximum.
    ExponentOverflows => "extreme_bias/both",
    /// Merges splits by their f32 LSE alone.
    MergesByLse => "extreme_bias/splits",
    /// Subtracts a maximum of -inf from itself.
    EmptyTileIsNan => "empty_tile/first",
    /// Multiplies the values past `kv_len` by 0.
    ReadsUnusedValues => "garbage/3_of_128",
    /// Leaves the rows past `q_len` as they were.
    SkipsPaddingRows => "garbage/queries",
    /// Hides a key by adding -inf to its score.
    AddsTheMask => "hidden_nan/mask",
    /// Treats a NaN sum as an empty row.
    TurnsNanToZero => "visible_nan/query",
    /// Aligns the band to the top left.
    IgnoresTheOffset => "causal_alignment/default",
    /// Gives every sequence the first one's offset.
    SharesOneOffset => "sequence_offset/default",
    /// Keeps one key too many on the left.
    WidensTheWindow => "window_edge/left_2",
    /// The same, only in rows with thousands of keys.
    WidensLongWindows => "probe/count_keys/long_window",
    /// Loses the first key of each split but the first.
    DropsKeyAtSplit => "probe/needle/decode",
    /// Ignores the window when there is one query.
    DecodeLosesWindow => "decode/window",
    /// Wraps a row's element offset at 2^32.
    WrapsIndices => "index_32_bits",
    /// Computes 65,535 sequences and heads at most.
    HasSmallGrid => "grid_limit",
    /// Keeps its tile whatever shared memory there is.
    NeedsMuchSharedMemory => "shared_memory/48",
    /// Takes the features of `k` for neighbours in memory.
    AssumesUnitStride => "view/all/transposed",
    /// Leaves out the features after the last whole vector.
    DropsFeatureTail => "head_size/100_100",
    /// Gives every head the first one's mask.
    SharesOneMask => "per_head_mask/heads",
    /// Writes nothing for a sequence with no keys.
    SkipsEmptySequences => "ragged/empty_sequences",
    /// Pairs query head `h` with `h % Hkv`.
    InterleavesGroups => "group_size/7",
    /// Sums the weights in f16.
    SumsInHalf => "half_sums/4096",
    /// Rounds f32 inputs to tf32.
    NarrowsInputs => "sums/few_keys/f32",
    /// Takes `exp2(fma(s, c, -m * c))`, whose rounding residue grows with the scores.
    LeavesResidue => "large_scores/1e12",
    /// Takes tanh as `(e^2x - 1) / (e^2x + 1)`.
    TanhOverflows => "large_scores/softcap",
    /// Masks the last tile's padding before the score change, not after.
    ChangesPadding => "padding/softcap",
    /// Counts the sink in each split.
    RepeatsTheSink => "sink/last_key",
    /// Changes its last bits once in 200 runs.
    Races => "races/prefill/f32",
    /// Reduces a decoded row over half of its lanes.
    AssumesSubgroupWidth => "decode/subgroup_width",
    /// Writes the element after the output.
    WritesPastTheEnd => "head_size/3_3/decode",
    /// Takes the workspace for zeros.
    TrustsTheWorkspace => "decode/subgroup_width",
    /// Keeps the scale that it was planned with.
    KeepsPlannedScale => "plan_reuse/scale",
    /// Gives the LSE in log2.
    ReportsLog2 => "causal_alignment/default",
    /// Reads the first sequence's fp8 scales for all.
    SharesInputScales => "input_scales/by_sequence",
    /// Divides integers toward zero.
    TruncatesDivision => "expression/integer_edges",
    /// Skips a tile whose first and last key are hidden.
    TrustsTileEnds => "mask/",
    /// Refuses sinks, which it lists.
    DeclinesSinks => "sink/last_key",
    /// Panics on an empty batch.
    PanicsWhenEmpty => "empty/batch",
    /// Divides by the sum of the weights that dropout left.
    NormalisesAfterDropout => "dropout/forward/pattern",
    /// Draws the backward pass's dropout pattern for the first head in every head.
    RedrawsDropout => "dropout/backward/pattern",
    /// Drops the weights for `dv`, but not their gradients.
    KeepsDroppedGradients => "dropout/backward/identity",
    /// Takes the weights from an LSE that has swallowed the sum.
    TrustsLargeLse => "backward/extreme_bias/both",
    /// Subtracts an LSE of -inf from a score of -inf.
    EmptyRowGradientIsNan => "backward/empty_row/bias",
    /// Leaves the gradients of keys that no sequence uses as they were.
    SkipsUnusedKeys => "backward/garbage/keys",
    /// Loses one row's share of one key's gradients, among 1,500 rows.
    LosesOneScore => "backward/probe/many_rows",
    /// Keeps the last query head's `dk` and `dv`, not the group's sum.
    OverwritesGroups => "backward/group_size",
    /// Rounds the running `dv` to the inputs' type, or to f16.
    SumsGradientsInHalf => "backward/sums/4096_rows",
    /// Leaves out the score change's slope.
    IgnoresTheSlope => "backward/option/softcap",
    /// Multiplies a hidden key's slope by 0.
    MultipliesHiddenSlopes => "backward/expression/undefined_where_hidden",
    /// Leaves out the gradient that arrives at the LSE.
    IgnoresLseGradient => "backward/option/d_lse",
    /// Stores each term of a broadcast bias's gradient, where it should add them.
    OverwritesBiasGradient => "backward/bias/by_key",
    /// Gives a sink nothing from the rows that see no key.
    SkipsSinkOfEmptyRows => "backward/sink/empty_rows",
    /// Takes the workspace for a zeroed sum of `dq`.
    TrustsTheDqSum => "backward/probe/open",
    /// Sums in a changing order, and says that it does not.
    IgnoresDeterminism => "backward/deterministic/causal/f32",
    /// Multiplies the values in the rest of the last page by 0.
    ReadsUnusedSlots => "paged/garbage/13_in_pages_of_4",
    /// Takes a tile's keys from neighbouring pages of the pool.
    LooksUpOnePageATile => "paged/size_16/needle/decode",
    /// Finds a key's slot by a bit mask.
    AssumesPowerOfTwo => "paged/size_7/mixed",
    /// Reads every sequence through the first one's table.
    SharesOneTable => "paged/shared_pages/decode",
    /// Ignores the window over pages.
    PagingLosesWindow => "paged/decode/window",
    /// Gives a score change the key's slot for its index.
    ChangesScoresBySlot => "paged/option/bias",
    /// Gives every key of a page the first one's scales.
    ScalesByPage => "_cache/paged/decode",
    /// Reads int8's -128 as -127.
    ClampsCodes => "i8_cache/every_code",
    /// Rounds a weight times its value's scale to f16.
    UnderflowsScaledWeights => "_cache/small_scales",
    /// Applies the keys' scales to the values that lie in them.
    SharesLatentScales => "mla/quantised",
    /// Multiplies only the features that the keys share with the values.
    DropsRotaryFeatures => "mla/decode",
    /// Splits a sequence that is alone, and says that it is batch invariant.
    SplitsSmallBatches => "invariance/padded",
    /// Has room for no more keys than the first problem had.
    IgnoresTheCapacity => "update/decode",
    /// Leaves the output of inactive heads as it was.
    SkipsInactiveHeads => "inactive_heads/zeros/decode",
    /// Computes inactive heads, and multiplies them by 0.
    MultipliesInactiveHeads => "inactive_heads/zeros/paged",
    /// Gives an inactive head its sink as the LSE.
    KeepsInactiveSinks => "inactive_heads/zeros/options/decode",
    /// Numbers heads by their places in a compact output.
    RenumbersHeads => "inactive_heads/compact/options/decode",
    /// Adds the rows of inactive heads to `dk` and `dv`.
    SumsInactiveHeads => "backward/inactive_heads/zeros/few_rows",
    /// Reads a compact `d_out` at a head's own number.
    IgnoresCompactGradients => "backward/inactive_heads/compact/few_rows",
    /// Normalises the weights over its own keys, whatever LSE it is given.
    IgnoresTheGivenLse => "backward/shards/window",
    /// Writes a token that has no slot.
    WritesSkippedTokens => "append/plain",
    /// Appends to the slots that it was planned with.
    KeepsPlannedSlots => "append/narrowing",
    /// Rotates by the negated angle.
    RotatesBackwards => "append/rope/angle",
    /// Rounds the cosines and sines to bf16.
    NarrowsTheRotation => "append/rope/halves",
    /// Pairs halves, whatever the pairing.
    PairsHalves => "append/rope/neighbours",
    /// Rotates from feature 0, wherever the rotary features start.
    RotatesFirstFeatures => "append/rope/latent",
    /// Copies the queries without rotating them.
    LeavesQueries => "append/rope/partial_halves",
    /// Gives a row of zeros a scale of 0.
    DividesByZeroScale => "append/fp8/computed_scales",
    /// Rounds a code that lies halfway away from 0.
    RoundsTiesAway => "append/int8/fixed_scales",
    /// Copies every row of a page.
    CopiesWholePages => "copy_pages/rows",
    /// Multiplies the output of a part with no keys by 0.
    MultipliesEmptyParts => "merge/rows",
    /// Takes `exp` of each LSE with no maximum off it.
    MergeOverflows => "merge/odd_size",
    /// Weighs parts by `exp2` of their LSEs.
    MergesInBase2 => "shards/alibi_and_sinks",
}
