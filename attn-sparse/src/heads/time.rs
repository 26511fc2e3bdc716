//! Estimates a plan's time from its list of tiles and its kernel's costs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Add;

use attn_api::Result;
use attn_api::backend::Problem;
use attn_api::internal::TileCosts;

use crate::schedule::Schedule;

/// The least share of the modelled work that a measured time is taken to show. A dense call that
/// is nearly all waiting says little about the device's speed.
const LEAST_WORK: f64 = 0.5;

/// Seconds, on the hardware that the costs were measured on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Time {
    waiting: f64,
    working: f64,
}

impl Time {
    /// `schedule` is unsplit, and the plan cuts its longest item into `splits` parts.
    pub(super) fn of(
        problem: &Problem,
        schedule: &Schedule,
        splits: usize,
        costs: &TileCosts,
    ) -> Result<Self> {
        let (tiling, items) = (schedule.tiling(), schedule.items());
        let features = (problem.head_size() + problem.value_size()) as f64;
        let tile_rows = tiling.rows().min(problem.longest_rows() * tiling.folded_heads());
        let [of_rows, of_scores, of_keys, panels] =
            computed_shares(problem, schedule, tile_rows, costs)?;
        let (rows, keys, workers) = (tile_rows as f64, tiling.keys() as f64, costs.workers as f64);

        let score = f64::from(costs.score) + f64::from(costs.score_feature) * features;
        let read = of_keys * f64::from(costs.key_feature) + panels * f64::from(costs.panel_feature);
        let tile = keys * (read * features + rows * of_scores * score);
        let mask = keys * rows * of_rows * f64::from(costs.masked_score);
        let start = rows * of_rows * f64::from(costs.row_feature) + f64::from(costs.item_feature);
        let longest = items.iter().map(|item| item.tiles()).max().unwrap_or(0).max(1);
        // An item gets a part for each whole share of the work that it holds.
        let share = (longest as f64 / splits as f64).min(schedule.tiles() as f64 / workers);
        let parts_of = |tiles: f64| (tiles / share + 1e-9).floor().min(splits as f64).max(1.0);
        let parts = items.iter().flat_map(|item| {
            let masked = schedule.runs()[item.runs()].iter().filter(|run| run.is_masked());
            let masked: usize = masked.map(|run| run.tiles().len()).sum();
            let count = parts_of(item.tiles() as f64);
            let each =
                start * features + (item.tiles() as f64 * tile + masked as f64 * mask) / count;
            std::iter::repeat_n(each, count as usize)
        });
        let [batch, _, positions, size] = problem.out().shape();
        let zeroed = problem.zeroed_heads().count() as f64 * (batch * positions * size) as f64;
        let working = in_waves(parts, costs.workers) + zeroed * f64::from(costs.zeroed_element);

        let only = |is_so: bool, cost: f32| if is_so { f64::from(cost) } else { 0.0 };
        let launches =
            f64::from(costs.call) + only(zeroed > 0.0, costs.clear) + only(splits > 1, costs.split);
        let merge = only(splits > 1, costs.merged_feature) * splits as f64 * rows;
        let lengths = items.iter().map(|item| item.tiles() as f64);
        let longest_part = lengths.map(|tiles| tiles / parts_of(tiles)).fold(0.0, f64::max);
        let serial = f64::from(costs.serial_feature) * longest_part * keys;
        let waiting = 1e-6 * launches + 1e-12 * (merge + serial) * features;
        Ok(Self { waiting, working: 1e-12 * working })
    }

    pub(super) fn total(self) -> f64 {
        self.waiting + self.working
    }

    /// Its share of the time of `dense`, on a device where that took `measured` seconds.
    pub(super) fn share_of(self, dense: Self, measured: f64) -> f64 {
        if dense.working <= 0.0 {
            return 1.0;
        }
        let slowness = ((measured - dense.waiting) / dense.working).max(LEAST_WORK);
        (self.waiting + slowness * self.working) / (dense.waiting + slowness * dense.working)
    }
}

impl Add for Time {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { waiting: self.waiting + other.waiting, working: self.working + other.working }
    }
}

/// The shares of the listed tiles' rows, scores and keys that the kernel does not skip, and the
/// panels of rows that compute the mean listed key.
fn computed_shares(
    problem: &Problem,
    schedule: &Schedule,
    tile_rows: usize,
    costs: &TileCosts,
) -> Result<[f64; 4]> {
    let tiling = schedule.tiling();
    let listed_keys = schedule.tiles() as f64 * tiling.keys() as f64;
    let listed = listed_keys * tile_rows as f64;
    let Some((rows, keys)) = costs.grain.filter(|_| listed > 0.0) else { return Ok([1.0; 4]) };
    // In decode, inactive heads leave their panels and the last panel may be short.
    let is_decode = problem.longest_rows() == 1;
    let piece = tiling.in_pieces(if is_decode { 1 } else { rows }, keys);
    let pieces = Schedule::of_pieces(problem, piece)?;
    let [panel_keys, scores] = if is_decode {
        pieces.panel_work(problem, tiling.folded_heads(), rows)
    } else {
        let scores = pieces.scores(problem);
        [scores / rows as u64, scores]
    };
    let of_keys = pieces.keys_read(problem) as f64 / schedule.keys_read(problem).max(1) as f64;
    let [of_rows, of_scores] = [schedule.scores(problem), scores].map(|own| own as f64 / listed);
    Ok([of_rows, of_scores, of_keys, panel_keys as f64 / listed_keys])
}

/// The sum of the parts' work and of the workers' idling, when each takes the longest that is left.
fn in_waves(parts: impl Iterator<Item = f64>, workers: usize) -> f64 {
    if workers <= 1 {
        return parts.sum();
    }
    let mut parts = Vec::from_iter(parts.map(|part| part as u64));
    parts.sort_unstable_by_key(|&part| Reverse(part));
    let mut ends = BinaryHeap::from(vec![Reverse(0_u64); workers]);
    for part in parts {
        let mut first_free = ends.peek_mut().expect("there are workers");
        first_free.0 = first_free.0.saturating_add(part);
    }
    ends.into_iter().map(|Reverse(end)| end).max().unwrap_or(0) as f64 * workers as f64
}

#[cfg(test)]
mod tests {
    use attn_api::{Attention, DType, Layout, Tensors, View, ViewMut};

    use super::*;
    use crate::schedule::{Splitting, Tiling};

    /// Of a decode step with two groups of two heads, 640 keys in tiles of 64, and 16 features.
    fn micros(row: &str, splits: usize, costs: TileCosts) -> Result<f64> {
        let q = Layout::new(DType::F32, &[1, 4, 1, 8])?;
        let k = View::placeholder(Layout::new(DType::F32, &[1, 2, 640, 8])?);
        let tensors = Tensors::new(View::placeholder(q), k, k, ViewMut::placeholder(q)?);
        let attention = row.parse::<crate::heads::HeadTable>()?.apply(0, Attention::new())?;
        let problem = Problem::new(&attention, tensors)?;
        let schedule =
            Schedule::new(&problem, Tiling::folded(16, 64, &problem), Splitting::Always(1))?;
        Ok((1e6 * Time::of(&problem, &schedule, splits, &costs)?.total()).round())
    }

    #[test]
    fn each_cost_is_paid_as_often_as_the_tiles_call_for() -> Result<()> {
        let (dense, half, mixed) =
            ("full full full full", "full full off off", "full off full 0+9");
        let (free, one) = (TileCosts::FREE, 1e6);
        let launches = TileCosts { call: 1.0, clear: 10.0, split: 100.0, ..free };
        let reads = TileCosts { key_feature: one / 16.0, ..free };
        let scores = TileCosts { score: one, ..free };
        let panels = TileCosts { panel_feature: one / 16.0, ..free };
        let cases = [
            (dense, 1, launches, 1),
            (half, 2, launches, 111),
            (dense, 5, TileCosts { merged_feature: one, ..free }, 5 * 2 * 16),
            (dense, 5, TileCosts { serial_feature: one, ..free }, 128 * 16),
            (mixed, 1, reads, 1280),
            (half, 1, reads, 640),
            // One long item leaves the other worker idle, until it is split.
            (half, 1, TileCosts { workers: 2, ..reads }, 1280),
            (half, 2, TileCosts { workers: 2, ..reads }, 640),
            (mixed, 1, scores, 4 * 640),
            (mixed, 1, TileCosts { grain: Some((8, 8)), ..scores }, 3 * 640),
            // Pieces of one row skip what their own head hides, but the keys are read for the other.
            ("full 0+9 off off", 1, TileCosts { grain: Some((1, 8)), ..scores }, 640 + 16),
            ("full 0+9 off off", 1, TileCosts { grain: Some((1, 8)), ..reads }, 640),
            ("0+9 0+9 off off", 1, TileCosts { grain: Some((1, 8)), ..reads }, 16),
            (mixed, 1, TileCosts { grain: Some((2, 8)), ..panels }, 2 * 640),
            (mixed, 1, TileCosts { grain: Some((1, 8)), ..panels }, 2 * 640 + 16),
            (dense, 3, TileCosts { item_feature: one, ..free }, 3 * 2 * 16),
            (dense, 1, TileCosts { masked_score: one, ..free }, 0),
            ("full 0+9 off off", 1, TileCosts { masked_score: one, ..free }, 2 * 640),
            (dense, 3, TileCosts { row_feature: one, ..free }, 3 * 4 * 16),
            (half, 1, TileCosts { zeroed_element: one, ..free }, 2 * 8),
        ];
        for (row, splits, costs, wanted) in cases {
            assert_eq!(micros(row, splits, costs)?, f64::from(wanted), "{row}, {costs:?}");
        }
        Ok(())
    }

    #[test]
    fn a_measured_time_scales_the_work_and_not_the_waits() {
        let [dense, sparse] = [8.0, 1.0].map(|working| Time { waiting: 2.0, working });
        assert_eq!(sparse.share_of(dense, 18.0), 4.0 / 18.0);
        assert_eq!(sparse.share_of(dense, 0.0), 2.5 / 6.0);
        assert_eq!(sparse.share_of(Time::default(), 1.0), 1.0);
    }
}
