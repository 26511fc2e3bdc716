//! Runs of neighbouring tiles, and the lists that items make of them.

use std::ops::Range;

use attn_api::Result;
use attn_api::internal::try_push;

/// Neighbouring key tiles that a row tile sees, or in a [`KeySchedule`](super::KeySchedule) the
/// reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileRun {
    pub(super) start: u32,
    pub(super) end: u32,
    pub(super) is_masked: bool,
}

impl TileRun {
    #[doc(hidden)]
    pub fn new(tiles: Range<usize>, is_masked: bool) -> Self {
        Self { start: tiles.start as u32, end: tiles.end as u32, is_masked }
    }

    /// The tiles. There is at least one.
    pub fn tiles(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// Whether the mask program has to be evaluated. Where it does not, it keeps everything; the
    /// band and the sequence's length still apply.
    pub fn is_masked(&self) -> bool {
        self.is_masked
    }
}

/// The list that starts at `runs[first]`, and grows at the end.
#[derive(Debug)]
pub struct RunList<'a> {
    runs: &'a mut Vec<TileRun>,
    first: usize,
}

impl<'a> RunList<'a> {
    /// An empty list after all that `runs` has.
    pub fn after(runs: &'a mut Vec<TileRun>) -> Self {
        Self { first: runs.len(), runs }
    }

    /// Adds a run, as part of the last one if it goes on from there.
    pub fn append(&mut self, run: TileRun) -> Result<()> {
        match self.runs[self.first..].last_mut() {
            Some(last) if last.end == run.start && last.is_masked == run.is_masked => {
                last.end = run.end;
                Ok(())
            }
            _ => try_push(self.runs, run),
        }
    }

    /// Its place among the runs.
    pub fn place(&self) -> Range<usize> {
        self.first..self.runs.len()
    }
}

/// The sizes of `splits` nearly equal shares of `tiles`.
pub fn even_sizes(tiles: u32, splits: usize) -> impl ExactSizeIterator<Item = u32> + Clone {
    let edge = move |split: usize| (u64::from(tiles) * split as u64 / splits as u64) as u32;
    (0..splits).map(move |split| edge(split + 1) - edge(split))
}

/// Cuts the list that starts at `runs[first]` into new ones of these sizes, and gives their places.
pub fn cut_list(
    runs: &mut Vec<TileRun>,
    first: usize,
    sizes: impl Iterator<Item = u32>,
) -> Result<Vec<Range<usize>>> {
    let (mut next, mut rest) = (first, TileRun::new(0..0, false));
    let cut_one = |mut wanted: u32| {
        let start = runs.len();
        while wanted > 0 {
            if rest.start == rest.end {
                (rest, next) = (runs[next], next + 1);
            }
            let taken = wanted.min(rest.end - rest.start);
            try_push(runs, TileRun { end: rest.start + taken, ..rest })?;
            rest.start += taken;
            wanted -= taken;
        }
        Ok(start..runs.len())
    };
    sizes.map(cut_one).collect()
}
