/// What a forward kernel's time is made of, on the hardware that it was measured on. With a plan's
/// list of tiles it gives an estimate.
///
/// A *feature* is one of a query's `D` or of a value's `Dv`. Waits, which a faster device of the
/// same kind has too, are kept apart from work, which it does sooner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TileCosts {
    /// The rows and keys of the smallest piece of a tile that the kernel can skip. With one it also
    /// skips the rows of inactive heads, and with none it computes whole tiles.
    pub grain: Option<(usize, usize)>,
    /// The items that run at once, where one worker cannot use what another leaves idle.
    pub workers: usize,

    /// Microseconds of waiting for any call.
    pub call: f32,
    /// More of them if inactive heads are zeroed.
    pub clear: f32,
    /// More of them if any row's keys are split.
    pub split: f32,
    /// Picoseconds of waiting for each row, feature and part of the longest merge.
    pub merged_feature: f32,
    /// The same for each key and feature of the longest part.
    pub serial_feature: f32,

    /// Picoseconds of the whole device's work for each feature of a key that is read.
    pub key_feature: f32,
    /// The same for each piece of rows that computes the key, however few rows it has.
    pub panel_feature: f32,
    /// The same for each score.
    pub score: f32,
    /// The same for each feature of a score.
    pub score_feature: f32,
    /// What evaluating the mask adds to a score.
    pub masked_score: f32,
    /// The same for each feature of an item's rows, to start and finish them.
    pub row_feature: f32,
    /// The same for each feature of an item, whatever its rows: the wait for its first keys.
    pub item_feature: f32,
    /// The same for each element that is zeroed.
    pub zeroed_element: f32,
}

// No cost is NaN.
impl Eq for TileCosts {}

impl TileCosts {
    /// What each kernel's costs are written as changes to.
    pub const FREE: Self = Self {
        grain: None,
        workers: 1,
        call: 0.0,
        clear: 0.0,
        split: 0.0,
        merged_feature: 0.0,
        serial_feature: 0.0,
        key_feature: 0.0,
        panel_feature: 0.0,
        score: 0.0,
        score_feature: 0.0,
        masked_score: 0.0,
        row_feature: 0.0,
        item_feature: 0.0,
        zeroed_element: 0.0,
    };
}

/// A kernel that computes whole tiles and nothing else.
impl Default for TileCosts {
    fn default() -> Self {
        Self { score_feature: 1.0, ..Self::FREE }
    }
}
