//! Holds the tile classifier and the scheduler to brute force.

use std::ops::Range;
use std::sync::Arc;

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{Point, Scalar};
use attn_api::{Coverage, DType, Region, SparseMask, View};
use attn_sparse::internal::Classifier;
use attn_sparse::schedule::{Schedule, Splitting, Tiling};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::host_tensor::try_repeat;
use crate::{Case, Error, HostTensor, Position, Result};

/// The scores that a check may visit. It holds four bytes for each.
const MAX_SCORES: usize = 1 << 28;
const RANDOM_REGIONS: usize = 4000;

/// Checks a mask on `[sequences, heads, queries, keys]`: whatever its
/// [`classify`](SparseMask::classify), the interval classifier and the scheduler call empty or full
/// must be so at every score, as [`keep`](SparseMask::keep) gives it. The cost is quadratic.
///
/// For lengths, offsets, tensors or a predicate to compare with, see [`Case::check_masks`].
///
/// ```
/// attn_conformance::check_mask(attn_sparse::masks::Causal, [1, 2, 300, 500])?;
/// # Ok::<(), attn_conformance::Error>(())
/// ```
pub fn check_mask(mask: impl SparseMask, shape: [usize; 4]) -> Result<()> {
    check_size(shape)?;
    let [batch, heads, queries, keys] = shape;
    let zeros = |len| HostTensor::filled(DType::F32, &[batch, heads, len, 1], |_| {});
    let bare = Case::new(zeros(queries)?, zeros(keys)?, zeros(keys)?);
    let mask = Arc::new(mask);
    // No part of a negated mask becomes a band, so its program is `keep` as it was written.
    let negated = Case { traced: bare.traced.clone().mask(mask.clone().not()), ..bare.clone() };
    let negated = negated.problem()?;
    let case = bare.mask(mask.clone(), move |at| !lowered_keeps(&negated, &[], at));
    Census::take(&case)?.check(|region| mask.classify(region))
}

impl Case {
    /// Checks, with no backend, that the case's masks keep what their plain predicates do, and that
    /// classification and scheduling agree with both. The cost is quadratic.
    pub fn check_masks(&self) -> Result<()> {
        let mut case = self.clone();
        // A bias of -inf hides a key too, but no schedule knows of it.
        case.options.bias = None;
        (case.options.active_heads, case.options.is_compact) = (None, false);
        (case.options.d_out, case.options.d_lse) = (None, None);
        Census::take(&case)?.check(|_| None)
    }
}

fn check_size(shape: [usize; 4]) -> attn_api::Result<()> {
    let value = shape.iter().fold(1, |scores, &size| size.max(1).saturating_mul(scores));
    if value > MAX_SCORES {
        let what = "the number of scores in a mask's check";
        return Err(attn_api::Error::LimitExceeded { what, value, limit: MAX_SCORES });
    }
    Ok(())
}

/// What a backend is told to keep.
pub(crate) fn lowered_keeps(problem: &Problem, tensors: &[View<'_>], at: Position) -> bool {
    let band = problem.band().keys(&problem.sequence(at.batch as usize), at.row as usize);
    let keeps = |mask: &attn_api::ir::Program| mask.evaluate(0.0, &point(problem, at), tensors);
    band.contains(&(at.kv as usize))
        && problem.mask().is_none_or(|m| keeps(m) == Scalar::Bool(true))
}

pub(crate) fn point(problem: &Problem, at: Position) -> Point {
    let [sequence, head, row, key] = [at.batch, at.head, at.row, at.kv].map(|n| n as usize);
    Point::new(problem, problem.sequence(sequence), head, row, key)
}

/// The kept scores, counted one by one.
struct Census {
    problem: Problem,
    /// The most queries and keys in a sequence.
    longest: [usize; 2],
    /// For each row, the kept keys before each key.
    kept_before: Vec<u32>,
}

impl Census {
    fn take(case: &Case) -> Result<Self> {
        let attention = case.attention();
        let (problem, tensors) = case.lower(&attention)?;
        let longest = [Sequence::q_len, Sequence::kv_len]
            .map(|len| problem.sequences().map(|sequence| len(&sequence)).max().unwrap_or(0));
        let (sequences, heads) = (problem.sequences().len(), problem.q_heads());
        check_size([sequences, heads, longest[0], longest[1]])?;
        let mut kept_before = try_repeat(0, sequences * heads * longest[0] * (longest[1] + 1))?;

        for (index, counts) in kept_before.chunks_mut(longest[1] + 1).enumerate() {
            let (head, row) = (index / longest[0], index % longest[0]);
            let start = case.position(head / heads, head % heads, row);
            for kv in (0..start.kv_len).filter(|_| start.row < start.q_len) {
                let (at, key) = (Position { kv, ..start }, kv as usize);
                let is_kept = case.keeps(at);
                if is_kept != lowered_keeps(&problem, &tensors, at) {
                    let (plain, traced) =
                        if is_kept { ("keeps", "hides") } else { ("hides", "keeps") };
                    let reason = format!("the predicate {plain} {at:?}, but the mask {traced} it");
                    return Err(Error::Mismatch(reason));
                }
                counts[key + 1] = counts[key] + u32::from(is_kept);
            }
        }
        Ok(Self { problem, longest, kept_before })
    }

    fn row_index(&self, sequence: &Sequence, head: usize, row: usize) -> usize {
        (sequence.index() * self.problem.q_heads() + head) * self.longest[0] + row
    }

    fn kept(&self, row_index: usize, keys: &Range<usize>) -> usize {
        let counts = &self.kept_before[row_index * (self.longest[1] + 1)..];
        (counts[keys.end] - counts[keys.start]) as usize
    }

    fn check(&self, shortcut: impl Fn(&Region) -> Option<Coverage>) -> Result<()> {
        let mut classifier = Classifier::new(&self.problem);
        for region in self.random_regions() {
            self.check_claim("the mask's `classify`", shortcut(&region), &region)?;
            self.check_claim("the classifier", Some(classifier.classify(&region)), &region)?;
        }
        let tiles = [(7, 5), (16, 32), (64, 64), (128, 128), (192, 176)];
        for (parts, (rows, keys)) in (1..).zip(tiles) {
            for tiling in [Tiling::new(rows, keys), Tiling::folded(rows, keys, &self.problem)] {
                self.check_schedule(&Schedule::new(
                    &self.problem,
                    tiling,
                    Splitting::Always(parts),
                )?)?;
            }
        }
        Ok(())
    }

    fn random_regions(&self) -> impl Iterator<Item = Region> {
        let live = self.problem.sequences().filter(|s| s.q_len() > 0 && s.kv_len() > 0);
        let live: Vec<Sequence> = live.collect();
        let mut rng = SmallRng::seed_from_u64(0);
        // Small and large runs are equally likely, and half of them are aligned as tiles are.
        let mut run = move |len: usize| {
            let size = 1_usize << rng.random_range(0..=len.ilog2() + 1);
            let start = rng.random_range(0..len);
            match rng.random() {
                true => start / size * size..len.min(start / size * size + size),
                false => start..len.min(start + rng.random_range(1..=size)),
            }
        };
        live.into_iter().cycle().take(RANDOM_REGIONS).map(move |sequence| {
            let sizes = [self.problem.q_heads(), sequence.q_len(), sequence.kv_len()];
            let [heads, rows, keys] = sizes.map(&mut run);
            Region::new(sequence, heads, rows, keys)
        })
    }

    fn check_claim(&self, who: &str, claim: Option<Coverage>, region: &Region) -> Result<()> {
        let (sequence, heads, rows, keys) =
            (region.sequence(), region.heads(), region.rows(), region.keys());
        let all = heads.len() * rows.len() * keys.len();
        let (name, claimed) = match claim {
            Some(Coverage::Empty) => ("empty", 0),
            Some(Coverage::Full) => ("full", all),
            _ => return Ok(()),
        };
        let in_head = |head| rows.clone().map(move |row| self.row_index(sequence, head, row));
        let kept: usize = heads.clone().flat_map(in_head).map(|row| self.kept(row, &keys)).sum();
        if kept == claimed {
            return Ok(());
        }
        Err(Error::Mismatch(format!(
            "{who} calls heads {heads:?}, rows {rows:?} and keys {keys:?} of sequence {} {name}, \
             but {kept} of these {all} scores are kept",
            sequence.index()
        )))
    }

    /// Counts what a kernel that follows the schedule would keep.
    fn check_schedule(&self, schedule: &Schedule) -> Result<()> {
        let (problem, tiling) = (&self.problem, schedule.tiling());
        let fault = |what: String| Err(Error::Mismatch(format!("with {tiling:?}, {what}")));
        let mut reached = vec![0; self.kept_before.len() / (self.longest[1] + 1)];
        for item in schedule.items() {
            let (tile, fold) = (item.row_tile(), tiling.folded_heads());
            let sequence = problem.sequence(tile.sequence());
            let rows = tiling.folded_rows(&sequence, tile.index());
            let rows = rows.map(|folded| (tile.head() + folded % fold, folded / fold));
            for (head, row) in rows.filter(|&(_, row)| row < sequence.q_len()) {
                let (index, band) =
                    (self.row_index(&sequence, head, row), problem.band().keys(&sequence, row));
                for run in &schedule.runs()[item.runs()] {
                    let key = |tile: usize| (tile * tiling.keys()).clamp(band.start, band.end);
                    let keys = key(run.tiles().start)..key(run.tiles().end);
                    let kept = self.kept(index, &keys);
                    reached[index] += kept;
                    if !run.is_masked() && kept < keys.len() {
                        let at = format!("sequence {}, head {head}, row {row}", sequence.index());
                        return fault(format!(
                            "keys {keys:?} run unmasked in {at}, which hides some"
                        ));
                    }
                }
            }
        }
        for sequence in problem.sequences() {
            for head in 0..problem.q_heads() {
                for row in 0..sequence.q_len() {
                    let index = self.row_index(&sequence, head, row);
                    let (reached, kept) =
                        (reached[index], self.kept(index, &(0..sequence.kv_len())));
                    if reached != kept {
                        let at = format!("sequence {}, head {head}, row {row}", sequence.index());
                        return fault(format!(
                            "{at} keeps {kept} keys, but its tiles hold {reached}"
                        ));
                    }
                }
            }
        }
        Ok(())
    }
}
