//! A mode for each head of each layer.

use std::fmt;
use std::str::FromStr;

use attn_api::{Attention, Error, Result, SparseMask};

use super::{HeadMode, Workload};
use crate::masks::{KeyRange, Per, SlidingWindow};
use crate::random::SplitMix;
use crate::{check_limit, invalid};

/// Heads over all layers.
const MOST_HEADS: usize = 1 << 24;

/// A [`HeadMode`] for each query head of each layer.
///
/// As text it has a line for each layer, with the modes between spaces or commas.
///
/// ```
/// use attn_api::{Attention, View};
/// use attn_sparse::heads::{HeadMode, HeadTable, Workload};
///
/// let table = HeadTable::full(2, 3)?.with(1, 0, HeadMode::Off)?;
/// assert_eq!(table, "full full full \n off full full".parse()?);
/// assert_eq!(table.cost(Workload::Causal(4096)), 5.0 / 6.0);
/// let second_layer = table.apply(1, Attention::<View>::new().causal())?;
/// # Ok::<(), attn_api::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HeadTable {
    heads: usize,
    modes: Vec<HeadMode>,
}

/// The number of heads in a model of this shape.
pub(super) fn count_heads(layers: usize, heads: usize) -> Result<usize> {
    if layers == 0 || heads == 0 {
        return invalid("head table", format!("{layers} layers of {heads} heads hold no head"));
    }
    let count = layers.saturating_mul(heads);
    check_limit("the number of heads over all layers", count, MOST_HEADS).map(|()| count)
}

pub(super) fn check_index(what: &'static str, index: usize, count: usize) -> Result<()> {
    if index >= count {
        return invalid(
            what,
            format!("{index} is not among the model's {count}, which count from 0"),
        );
    }
    Ok(())
}

impl HeadTable {
    /// Every head is full.
    pub fn full(layers: usize, heads: usize) -> Result<Self> {
        Self::from_fn(layers, heads, |_, _| HeadMode::Full)
    }

    /// The mode of each layer and head.
    pub fn from_fn(
        layers: usize,
        heads: usize,
        mut mode: impl FnMut(usize, usize) -> HeadMode,
    ) -> Result<Self> {
        let modes = (0..count_heads(layers, heads)?).map(|n| mode(n / heads, n % heads));
        Ok(Self { heads, modes: modes.collect() })
    }

    /// One row for each layer, all of one length.
    pub fn from_rows(rows: &[impl AsRef<[HeadMode]>]) -> Result<Self> {
        let heads = rows.first().map_or(0, |row| row.as_ref().len());
        if let Some(layer) = rows.iter().position(|row| row.as_ref().len() != heads) {
            let own = rows[layer].as_ref().len();
            return invalid(
                "head table",
                format!("layer {layer} has {own} heads, but layer 0 has {heads}"),
            );
        }
        Self::from_fn(rows.len(), heads, |layer, head| rows[layer].as_ref()[head])
    }

    /// The listed layers and heads are full, and the others have the mode `rest`.
    pub fn keeping(
        layers: usize,
        heads: usize,
        kept: impl IntoIterator<Item = (usize, usize)>,
        rest: HeadMode,
    ) -> Result<Self> {
        let table = Self::from_fn(layers, heads, |_, _| rest)?;
        kept.into_iter()
            .try_fold(table, |table, (layer, head)| table.with(layer, head, HeadMode::Full))
    }

    /// Changes one head.
    pub fn with(mut self, layer: usize, head: usize, mode: HeadMode) -> Result<Self> {
        check_index("layer", layer, self.layers())?;
        check_index("head", head, self.heads)?;
        self.modes[layer * self.heads + head] = mode;
        Ok(self)
    }

    /// The same modes, and so the same cost, dealt to the heads at random: the baseline that a
    /// calibration has to beat. A seed gives the same table on every platform and in every release.
    #[must_use]
    pub fn shuffled(mut self, seed: u64) -> Self {
        let mut random = SplitMix(seed);
        for last in (1..self.modes.len()).rev() {
            self.modes.swap(last, random.below(last + 1));
        }
        self
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.modes.len() / self.heads
    }

    /// The query heads of one layer.
    pub fn heads(&self) -> usize {
        self.heads
    }

    /// Each layer's modes.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[HeadMode]> {
        self.modes.chunks(self.heads)
    }

    /// One layer's modes.
    pub fn row(&self, layer: usize) -> Result<&[HeadMode]> {
        check_index("layer", layer, self.layers())?;
        Ok(&self.modes[layer * self.heads..][..self.heads])
    }

    /// Its share of the scores of a table of full heads, from 0 to 1.
    pub fn cost(&self, workload: Workload) -> f64 {
        self.modes.iter().map(|mode| mode.cost(workload)).sum::<f64>() / self.modes.len() as f64
    }

    /// Each head sees what it sees in either table.
    pub fn union(&self, other: &Self) -> Result<Self> {
        self.zip(other, HeadMode::union)
    }

    /// Each head has the widest mode that sees only what it sees in both tables.
    pub fn intersection(&self, other: &Self) -> Result<Self> {
        self.zip(other, HeadMode::intersection)
    }

    /// The heads that are active in `other` are off.
    pub fn difference(&self, other: &Self) -> Result<Self> {
        self.intersection(&other.complement())
    }

    /// The heads that were off are full, and the others are off.
    #[must_use]
    pub fn complement(&self) -> Self {
        let flip = |mode: &HeadMode| if mode.is_active() { HeadMode::Off } else { HeadMode::Full };
        Self { heads: self.heads, modes: self.modes.iter().map(flip).collect() }
    }

    /// Whether no head sees more than it does in `other`.
    pub fn is_subset(&self, other: &Self) -> Result<bool> {
        Ok(self.union(other)? == *other)
    }

    fn zip(&self, other: &Self, join: fn(HeadMode, HeadMode) -> HeadMode) -> Result<Self> {
        let [own, theirs] = [self, other].map(|table| [table.layers(), table.heads]);
        if own != theirs {
            return invalid(
                "head table",
                format!("one has {own:?} layers and heads, and the other {theirs:?}"),
            );
        }
        let modes = self.modes.iter().zip(&other.modes).map(|(&a, &b)| join(a, b));
        Ok(Self { heads: self.heads, modes: modes.collect() })
    }

    /// Adds a layer's row to the options, for any length and for both passes. It replaces their
    /// [`active_heads`](Attention::active_heads), and planning fails for another number of heads.
    pub fn apply<T>(&self, layer: usize, attention: Attention<T>) -> Result<Attention<T>> {
        let row = self.row(layer)?;
        let active: Vec<bool> = row.iter().map(|mode| mode.is_active()).collect();
        let attention = attention.active_heads(&active);
        let mut modes = row.iter().filter(|mode| mode.is_active());
        let lead = modes.next().copied().unwrap_or(HeadMode::Full);
        Ok(match modes.all(|&mode| mode == lead) {
            true if lead == HeadMode::Full => attention,
            // A mask that does not read the head lets a group's heads share their tiles.
            true => attention.mask(mode_mask(lead)),
            false => {
                let [first, window] =
                    [0, 1].map(|n| Per::head(row.iter().map(|&mode| reach(mode)[n])));
                attention.mask(window_mask(first, window))
            }
        })
    }
}

/// A head that is off must not widen the tiles that it shares in decode.
fn reach(mode: HeadMode) -> [usize; 2] {
    mode.reach().unwrap_or([0; 2])
}

/// One active mode for every head.
pub(super) fn mode_mask(mode: HeadMode) -> impl SparseMask {
    let [first, window] = reach(mode);
    window_mask(first.into(), window.into())
}

fn window_mask(first: Per<usize>, window: Per<usize>) -> impl SparseMask {
    KeyRange::new(0, first).or(SlidingWindow::new(window.clone(), window))
}

impl fmt::Display for HeadTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows().try_for_each(|row| {
            writeln!(f, "{}", row.iter().map(HeadMode::to_string).collect::<Vec<_>>().join(" "))
        })
    }
}

impl FromStr for HeadTable {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lines =
            text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
        let rows = lines.enumerate().map(|(layer, line)| {
            let words = line.split(|c: char| c == ',' || c.is_whitespace());
            let modes = words.filter(|word| !word.is_empty()).map(str::parse);
            modes
                .collect::<Result<Vec<HeadMode>>>()
                .or_else(|error| invalid("head table", format!("layer {layer} has an {error}")))
        });
        Self::from_rows(&rows.collect::<Result<Vec<_>>>()?)
    }
}
