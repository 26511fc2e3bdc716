use attn_api::{DType, Layout, SparseMask, View};
use attn_sparse::Pattern;
use attn_sparse::masks::{Causal, Documents, from_expr};

use crate::random_mask::RandomMask;
use crate::support::{Options, assert_refused, keeps, placeholders, problem};

#[test]
fn counts_agree_with_brute_force() {
    let shape = [2, 2, 1, 19, 27];
    for seed in 0..300 {
        let mut attention = Options::new().mask(RandomMask(seed));
        let mut scores = 4 * 19 * 27;
        if seed % 2 == 0 {
            attention = attention.window(11, 2).q_offset(seed as i64 % 50 - 20);
        }
        if seed % 3 == 0 {
            attention = attention.q_lens(&[19, 4]).kv_lens(&[0, 20]);
            scores = 2 * 4 * 20;
        }
        let problem = problem(&attention, shape).unwrap();
        let all = (0..4 * 19 * 27).map(|n| [n % 2, n / 2 % 2, n / 4 % 19, n / 4 / 19]);
        let kept = all.filter(|&at| keeps(&problem, at)).count();
        let pattern = Pattern::new(&attention, placeholders(shape)).unwrap();
        assert_eq!(pattern.kept(), kept as u64, "seed {seed}");
        assert_eq!(pattern.density(), kept as f64 / f64::from(scores));
    }
}

#[test]
fn long_sequences_are_counted_without_visiting_each_score() {
    let lengths = [700_000, 3, 299_997];
    let pattern =
        Pattern::of(Causal.and(Documents::from_lengths(&lengths)), [8, 32, 1_000_000, 1_000_000]);
    let triangles: u64 = lengths.iter().map(|&len| len as u64 * (len as u64 + 1) / 2).sum();
    assert_eq!(pattern.unwrap().kept(), 8 * 32 * triangles);
}

#[test]
fn one_score_is_enough_to_shade_a_cell() {
    let point = from_expr(|at| at.q().eq(5) & at.kv().eq(900));
    let draw = |pattern: Pattern<'_>| pattern.draw(0, 0, [2, 3]).unwrap();
    let shape = [1, 1, 1000, 1000];
    assert_eq!(draw(Pattern::of(point.clone(), shape).unwrap()).to_string(), "··░\n···\n");
    let inverse = draw(Pattern::of(point.not(), shape).unwrap());
    assert_eq!(inverse.to_string(), "██▓\n███\n");
    assert!(inverse.to_svg().contains("d='M0 0h2v1h-2zM0 1h3v1h-3z'"));
}

#[test]
fn empty_and_impossible_pictures() {
    let empty = Pattern::of(Causal, [1, 1, 5, 0]).unwrap();
    assert_eq!((empty.density(), empty.draw(0, 0, [9, 9]).unwrap().size()), (0.0, [5, 0]));
    assert_eq!(Pattern::of(Causal, [0, 1, 5, 5]).unwrap().kept(), 0);
    assert_refused(empty.draw(0, 1, [9, 9]), "head 1 of sequence 0 is not among");
    let long = Pattern::of(Causal, [1, 1, 9999, 9999]).unwrap();
    assert_refused(long.draw(0, 0, [usize::MAX; 2]), "the side of a picture");

    let absent = View::placeholder(Layout::new(DType::Bool, &[3]).unwrap());
    let unreadable =
        Pattern::new(&Options::new().mask_tensor(absent), placeholders([1, 1, 1, 3, 3]));
    assert_refused(unreadable, "`mask`: it must be in host memory");
}
