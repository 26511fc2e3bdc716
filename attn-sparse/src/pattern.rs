//! Counts the scores that a problem's masks keep.

use std::ops::Range;

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{Coord, Op, Point, Scalar};
use attn_api::{
    Attention, Coverage, DType, Error, Layout, Region, Result, SparseMask, Tensors, View, ViewMut,
};

use crate::{Classifier, Picture, check_limit, invalid};

/// Regions of at most this many scores cost less to evaluate than to classify further.
const SMALL_REGION: u64 = 16;

/// The scores that a problem's causal, window and mask options keep. A bias of `-inf` is not seen.
///
/// Counts are exact. Their time follows the length of the mask's outline, so it is quadratic for a
/// mask that is fine-grained everywhere or reads a tensor.
///
/// ```
/// use attn_sparse::Pattern;
/// use attn_sparse::masks::Causal;
///
/// let pattern = Pattern::of(Causal, [1, 1, 3, 3])?;
/// assert_eq!(pattern.density(), 6.0 / 9.0);
/// assert_eq!(pattern.draw(0, 0, [3, 3])?.to_string(), "█··\n██·\n███\n");
/// # Ok::<(), attn_api::Error>(())
/// ```
#[derive(Debug)]
pub struct Pattern<'a> {
    problem: Problem,
    tensors: Vec<View<'a>>,
}

impl<'a> Pattern<'a> {
    /// The pattern of one mask, for `[sequences, heads, queries, keys]`.
    pub fn of(mask: impl SparseMask, [batch, heads, queries, keys]: [usize; 4]) -> Result<Self> {
        let [q, k] = [queries, keys].map(|len| Layout::new(DType::F32, &[batch, heads, len, 1]));
        let (q, k) = (q?, View::placeholder(k?));
        let tensors = Tensors::new(View::placeholder(q), k, k, ViewMut::placeholder(q)?);
        Self::new(&Attention::new().mask(mask), tensors)
    }

    /// The pattern of a whole call. Tensors that a mask reads must be in host memory; all others
    /// may be anywhere, or placeholders.
    pub fn new(attention: &Attention<View<'a>>, tensors: Tensors<'a>) -> Result<Self> {
        let (problem, tensors) = Problem::with_tensors(attention, tensors)?;
        for node in problem.mask().map_or(&[][..], |mask| mask.nodes()) {
            if let Op::Load { tensor, .. } = node.op()
                && tensors[tensor].host_ptr().is_none()
            {
                let reason = "it must be in host memory to be counted or drawn".into();
                return Err(Error::InvalidTensor {
                    tensor: problem.tensors()[tensor].name(),
                    reason,
                });
            }
        }
        Ok(Self { problem, tensors })
    }

    /// The number of kept scores, over all sequences and heads.
    pub fn kept(&self) -> u64 {
        let problem = &self.problem;
        let reads = |coord| problem.mask().is_some_and(|mask| mask.reads(coord));
        let (sequences, heads) = (problem.sequences().len(), problem.q_heads());
        let alike_heads = if reads(Coord::Head) || reads(Coord::KvHead) { 1 } else { heads };
        let alike_sequences =
            if reads(Coord::Batch) || !problem.is_uniform() { 1 } else { sequences };

        let mut classifier = Classifier::new(problem);
        let mut kept = 0;
        for sequence in
            problem.sequences().step_by(alike_sequences.max(1)).filter(|s| s.q_len() > 0)
        {
            for head in (0..heads).step_by(alike_heads) {
                let (rows, keys) = (0..sequence.q_len(), 0..sequence.kv_len());
                kept += self.count(&mut classifier, sequence, head, rows, keys);
            }
        }
        kept * alike_heads as u64 * alike_sequences as u64
    }

    /// The kept share of the scores within each sequence's lengths, or 0 if there are none.
    pub fn density(&self) -> f64 {
        let scores = self.problem.sequences().map(|s| area(&(0..s.q_len()), &(0..s.kv_len())));
        self.kept() as f64 / (scores.sum::<u64>() * self.problem.q_heads() as u64).max(1) as f64
    }

    /// One head of one sequence, in at most `[rows, columns]` cells: fewer where the sequence is
    /// shorter, and no more than 4,096 on a side.
    pub fn draw(&self, sequence: usize, head: usize, cells: [usize; 2]) -> Result<Picture> {
        let (sequences, heads) = (self.problem.sequences().len(), self.problem.q_heads());
        if sequence >= sequences || head >= heads {
            let all = format!("{sequences} sequences of {heads} heads");
            return invalid(
                "picture",
                format!("head {head} of sequence {sequence} is not among {all}"),
            );
        }
        let sequence = self.problem.sequence(sequence);
        let (queries, keys) = (sequence.q_len(), sequence.kv_len());
        let (rows, columns) = (cells[0].min(queries), cells[1].min(keys));
        check_limit("the side of a picture", rows.max(columns), 4096)?;

        let mut classifier = Classifier::new(&self.problem);
        let mut shares = Vec::with_capacity(rows * columns);
        for rows in parts(queries, rows) {
            for keys in parts(keys, columns) {
                let all = area(&rows, &keys);
                let kept = self.count(&mut classifier, sequence, head, rows.clone(), keys);
                shares.push(kept as f64 / all as f64);
            }
        }
        Ok(Picture { size: [rows, columns], shares })
    }

    fn count(
        &self,
        classifier: &mut Classifier<'_>,
        sequence: Sequence,
        head: usize,
        rows: Range<usize>,
        keys: Range<usize>,
    ) -> u64 {
        let in_band = |row| {
            let band = self.problem.band().keys(&sequence, row);
            band.start.max(keys.start)..band.end.min(keys.end)
        };
        let keys = in_band(rows.start).start..in_band(rows.end - 1).end;
        if keys.is_empty() {
            return 0;
        }
        let region = Region::new(sequence, head..head + 1, rows.clone(), keys.clone());
        match (classifier.classify_program(&region), self.problem.mask()) {
            (Coverage::Empty, _) => 0,
            (Coverage::Full, _) | (_, None) => rows.map(|row| in_band(row).len() as u64).sum(),
            (_, Some(mask)) if area(&rows, &keys) <= SMALL_REGION => {
                let scores = rows.flat_map(|row| in_band(row).map(move |key| (row, key)));
                let points =
                    scores.map(|(row, key)| Point::new(&self.problem, sequence, head, row, key));
                let values = points.map(|at| mask.evaluate(0.0, &at, &self.tensors));
                values.filter(|&value| value == Scalar::Bool(true)).count() as u64
            }
            _ => {
                let halves = if rows.len() > keys.len() {
                    halves(rows).map(|rows| (rows, keys.clone()))
                } else {
                    halves(keys).map(|keys| (rows.clone(), keys))
                };
                let count = |(rows, keys)| self.count(classifier, sequence, head, rows, keys);
                halves.into_iter().map(count).sum()
            }
        }
    }
}

fn area(rows: &Range<usize>, keys: &Range<usize>) -> u64 {
    rows.len() as u64 * keys.len() as u64
}

/// Cuts at the roundest index inside, where a mask of blocks most likely has an edge.
fn halves(range: Range<usize>) -> [Range<usize>; 2] {
    let low_bits = (range.start ^ (range.end - 1)).ilog2();
    let cut = (range.end - 1) >> low_bits << low_bits;
    [range.start..cut, cut..range.end]
}

/// `0..len` in `count` nearly equal parts.
fn parts(len: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let edge = move |part: usize| (len as u64 * part as u64 / count as u64) as usize;
    (0..count).map(move |part| edge(part)..edge(part + 1))
}
