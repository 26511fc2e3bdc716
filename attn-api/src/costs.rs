/// What a kernel spends beside its products, from which a list of tiles gives an estimate of time.
///
/// The defaults describe a kernel that computes whole tiles and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TileCosts {
    /// The rows and keys of the smallest piece of a tile that it can skip, if not the whole tile.
    pub grain: Option<(usize, usize)>,
    /// The time of a score, in percent of that in the backend's kernel for no mask program.
    pub score_percent: u32,
    /// What evaluating the mask adds for each score of a masked tile, in the same unit.
    pub mask_percent: u32,
    /// Starting and finishing a row takes as long as this many of its keys do.
    pub start_keys: u32,
    /// The microseconds that a call takes however little it does.
    pub call_micros: u32,
}

impl TileCosts {
    /// The four costs, in the order of the fields.
    pub fn new(score_percent: u32, mask_percent: u32, start_keys: u32, call_micros: u32) -> Self {
        Self { grain: None, score_percent, mask_percent, start_keys, call_micros }
    }

    /// Sets the [`grain`](Self::grain).
    #[must_use]
    pub fn with_grain(self, rows: usize, keys: usize) -> Self {
        Self { grain: Some((rows, keys)), ..self }
    }
}

impl Default for TileCosts {
    fn default() -> Self {
        Self::new(100, 0, 0, 0)
    }
}
