use std::fmt::Debug;
use std::ops::Range;

use attn_api::backend::Problem;
use attn_api::ir::{Point, Scalar};
use attn_api::{Attention, Coverage, DType, Layout, Region, Result, Tensors, View, ViewMut};
use rand::Rng;
use rand::rngs::SmallRng;

pub type Options = Attention<View<'static>>;

/// f32 placeholders for `[B, Hq, Hkv, Lq, Lk]`, with a head size of 4.
pub fn placeholders<'a>([batch, heads, kv_heads, rows, keys]: [usize; 5]) -> Tensors<'a> {
    let layout = |heads, len| Layout::new(DType::F32, &[batch, heads, len, 4]).unwrap();
    let (q, k) = (layout(heads, rows), View::placeholder(layout(kv_heads, keys)));
    Tensors::new(View::placeholder(q), k, k, ViewMut::placeholder(q).unwrap())
}

pub fn problem(attention: &Attention<View<'_>>, shape: [usize; 5]) -> Result<Problem> {
    Problem::new(attention, placeholders(shape))
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "`{message}` does not say `{words}`");
}

/// Whether a score is visible, by the scalar evaluator.
pub fn keeps(problem: &Problem, [sequence, head, row, key]: [usize; 4]) -> bool {
    let sequence = problem.sequence(sequence);
    let at = Point::new(problem, sequence, head, row, key);
    row < sequence.q_len()
        && problem.band().keys(&sequence, row).contains(&key)
        && problem.mask().is_none_or(|mask| mask.evaluate(0.0, &at, &[]) == Scalar::Bool(true))
}

pub fn true_coverage(problem: &Problem, region: &Region) -> Coverage {
    let mut seen = [false; 2];
    for head in region.heads() {
        for row in region.rows() {
            for key in region.keys() {
                seen[usize::from(keeps(problem, [region.sequence().index(), head, row, key]))] =
                    true;
            }
        }
    }
    match seen {
        [_, false] => Coverage::Empty,
        [false, true] => Coverage::Full,
        [true, true] => Coverage::Partial,
    }
}

/// A region of at most `most` heads, rows and keys.
pub fn random_region(rng: &mut SmallRng, problem: &Problem, most: [usize; 3]) -> Region {
    let sequence = problem.sequence(rng.random_range(0..problem.sequences().len()));
    let sizes = [problem.q_heads(), sequence.q_len(), sequence.kv_len()];
    let [heads, rows, keys]: [Range<usize>; 3] = std::array::from_fn(|axis| {
        let start = rng.random_range(0..sizes[axis]);
        start..sizes[axis].min(start + rng.random_range(1..=most[axis]))
    });
    Region::new(sequence, heads, rows, keys)
}
