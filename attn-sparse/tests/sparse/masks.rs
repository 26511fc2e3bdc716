use std::sync::Arc;

use attn_api::expr::Slot;
use attn_api::ir::{Op, Varies};
use attn_api::{Attention, Coverage, SparseMask, View};
use attn_sparse::Pattern;
use attn_sparse::internal::Classifier;
use attn_sparse::masks::*;
use attn_sparse::schedule::{Schedule, Splitting, Tiling};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{
    Options, assert_refused, keeps, placeholders, problem, random_region, true_coverage,
};

const LEN: usize = 60;

type Mask = Arc<dyn SparseMask>;

fn erased(mask: impl SparseMask) -> Mask {
    Arc::new(mask)
}

#[derive(Clone, Copy, PartialEq)]
enum Classes {
    Exact,
    Sound,
}
use Classes::{Exact, Sound};

/// Checks a mask for 2 sequences, 3 heads and `LEN` keys against `expected(sequence, head, p, j)`,
/// and its classification, which need only be exact within one head, against brute force.
#[track_caller]
fn check_rows(
    queries: usize,
    mask: impl SparseMask,
    classes: Classes,
    expected: impl Fn(usize, usize, usize, usize) -> bool,
) {
    let problem = problem(&Options::new().mask(mask), [2, 3, 1, queries, LEN]).unwrap();
    for n in 0..6 * queries * LEN {
        let at @ [b, h, row, j] = [n % 2, n / 2 % 3, n / 6 / LEN, n / 6 % LEN];
        assert_eq!(keeps(&problem, at), expected(b, h, row + LEN - queries, j), "at {at:?}");
    }
    let (mut rng, mut classifier) = (SmallRng::seed_from_u64(1), Classifier::new(&problem));
    for most in [[1, 3, 4], [1, 9, 9], [3, 4, 4], [1, 6, LEN]].repeat(200) {
        let region = random_region(&mut rng, &problem, most);
        let (found, truth) = (classifier.classify(&region), true_coverage(&problem, &region));
        let may_not_know = classes == Sound || region.heads().len() > 1;
        assert!(
            found == truth || found == Coverage::Partial && may_not_know,
            "{found:?} for {region:?}"
        );
    }
}

#[track_caller]
fn check(
    mask: impl SparseMask + Clone,
    classes: Classes,
    expected: impl Fn(usize, usize, usize, usize) -> bool,
) {
    check_rows(LEN, mask.clone(), classes, &expected);
    check_rows(7, mask, classes, &expected);
}

#[test]
fn windows_keep_what_they_say() {
    check(Causal, Exact, |_, _, p, j| j <= p);
    check(Causal.not(), Exact, |_, _, p, j| j > p);
    check(SlidingWindow::new(5, 2), Exact, |_, _, p, j| p <= j + 5 && j <= p + 2);
    check(SlidingWindow::new(usize::MAX, Per::head([0, 4, usize::MAX])), Exact, |_, h, p, j| {
        j <= p + [0, 4, 99][h]
    });
    check(SlidingWindow::new(Per::sequence_and_head(3, 0..6), 9), Exact, |b, h, p, j| {
        p <= j + 3 * b + h && j <= p + 9
    });
    check(Chunked::new(Per::head([1, 7, usize::MAX])), Exact, |_, h, p, j| {
        p / [1, 7, 99][h] == j / [1, 7, 99][h]
    });
    check(PrefixLm::new(Per::sequence([0, 20])), Exact, |b, _, p, j| j <= p || j < 20 * b);
    check(Streaming::new(4, Per::head([0, 9, 99])), Sound, |_, h, p, j| {
        j <= p && (j < 4 || p - j <= [0, 9, 99][h])
    });
    check(Dilated::new(Per::head([1, 3, 17])), Exact, |_, h, p, j| {
        p.abs_diff(j) % [1, 3, 17][h] == 0
    });
    check(KeyRange::new(Per::sequence([0, 11]), 50), Exact, |b, _, _, j| (11 * b..50).contains(&j));
    check(from_expr(|at| (at.kv() / 8).eq(at.head())), Exact, |_, h, _, j| j / 8 == h);
    let by_head = select(Per::head([true, false, true]), Causal, Dilated::new(9));
    check(by_head, Exact, |_, h, p, j| if h == 1 { p % 9 == j % 9 } else { j <= p });
}

#[test]
fn positions_before_the_first_key_belong_to_no_chunk() {
    let kept = |mask: Mask| Pattern::of(mask, [1, 1, 8, 4]).unwrap().kept();
    assert_eq!(kept(erased(Chunked::new(usize::MAX))), 16);
    assert_eq!(kept(erased(Dilated::new(3))), 11);
    assert_eq!(kept(erased(GlobalTokens::new(&[0]))), 11);
}

#[test]
fn documents_and_global_tokens_keep_what_they_say() {
    let lengths = [vec![0, 13, 1, 0, 0, 30, 16, 0], vec![59, 1]];
    let document = |list: usize, position: usize| {
        (1..).find(|&count| lengths[list][..count].iter().sum::<usize>() > position)
    };
    check(Documents::from_lengths(&lengths[0]), Exact, |_, _, p, j| {
        document(0, p) == document(0, j)
    });
    let each = Causal.and(Documents::each(Per::sequence(&lengths)));
    check(each, Sound, |b, _, p, j| j <= p && document(b, p) == document(b, j));

    let globals = [vec![59, 0, 7, 8, 7], vec![], vec![30]];
    let is_global = |list: usize, p, j| globals[list].contains(&p) || globals[list].contains(&j);
    check(GlobalTokens::each(Per::head(&globals)), Exact, |_, h, p, j| is_global(h, p, j));
    check(longformer(3, &globals[0]), Sound, |_, _, p, j| p.abs_diff(j) <= 3 || is_global(0, p, j));
}

#[test]
fn tree_nodes_see_their_ancestors_and_the_prefix() {
    let mut rng = SmallRng::seed_from_u64(2);
    for nodes in [1, 9, 25, LEN] {
        let parent = |node| rng.random_range(0..=node as u32).checked_sub(1).map(|n| n as usize);
        let parents: Vec<_> = (0..nodes).map(parent).collect();
        let prefix = LEN - nodes;
        let sees = |p: usize, j: usize| {
            let mut line = std::iter::successors(Some(p - prefix), |&node| parents[node]);
            j < prefix || line.any(|node| node + prefix == j)
        };
        check_rows(nodes, Tree::new(&parents), Sound, |_, _, p, j| sees(p, j));
        let mixed = Tree::each(Per::sequence([&[][..], &parents]));
        check_rows(nodes, mixed, Sound, |b, _, p, j| if b == 0 { j <= p } else { sees(p, j) });
    }
}

/// Whether `key` is among the `window` cells nearest to `query`, of which the earlier wins a tie.
fn is_near(size: usize, window: usize, query: usize, key: usize) -> bool {
    let rank = |cell: usize| (cell.abs_diff(query), cell);
    (0..size).filter(|&cell| rank(cell) < rank(key)).count() < window
}

#[test]
fn neighbourhoods_keep_the_nearest_cells() {
    check(Neighbourhood::new([LEN], [8]), Exact, |_, _, p, j| is_near(LEN, 8, p, j));
    let image = Neighbourhood::new([6, 10], [Per::from(3), Per::head([1, 4, 99])]);
    check(image, Exact, |_, h, p, j| {
        is_near(6, 3, p / 10, j / 10) && is_near(10, [1, 4, 99][h], p % 10, j % 10)
    });
    check(Neighbourhood::new([3, 4, 5], [2, 3, 3]), Exact, |_, _, p, j| {
        is_near(3, 2, p / 20, j / 20)
            && is_near(4, 3, p / 5 % 4, j / 5 % 4)
            && is_near(5, 3, p % 5, j % 5)
    });
}

#[test]
fn block_lists_and_closures_keep_what_they_say() {
    for (queries, block) in [(LEN, [1, 1]), (LEN, [7, 11]), (9, [4, 1]), (9, [usize::MAX, 32])] {
        let is_kept = |h: usize, row: usize, key: usize| (row + h + key / 3) % 4 < 2;
        let list = |h, row| {
            (0..LEN.div_ceil(block[1])).rev().filter(|&key| is_kept(h, row, key)).collect()
        };
        let rows =
            |h| (0..queries.div_ceil(block[0])).map(|row| list(h, row)).collect::<Vec<Vec<_>>>();
        let expected =
            |h, p: usize, j: usize| is_kept(h, (p + queries - LEN) / block[0], j / block[1]);
        let shared = BlockList::new([queries, LEN], block, &rows(0));
        check_rows(queries, shared, Exact, |_, _, p, j| expected(0, p, j));
        let by_head = BlockList::each([queries, LEN], block, Per::head((0..3).map(rows)));
        check_rows(queries, by_head, Exact, |_, h, p, j| expected(h, p, j));
    }
    let rule = |b: usize, h: usize, row: usize, j: usize| (row * j / 40 + b).is_multiple_of(h + 2);
    check_rows(LEN, from_fn([LEN; 2], |row, j| rule(0, 0, row, j)), Exact, |_, _, p, j| {
        rule(0, 0, p, j)
    });
    check_rows(LEN, from_fn_each([2, 3, LEN, LEN], rule), Exact, rule);
}

#[test]
fn aligned_blocks_give_no_masked_tiles() {
    let mask = BlockList::random([16384; 2], [128; 2], 0.1, Per::head([1, 2]));
    let problem = problem(&Options::new().mask(mask), [1, 2, 2, 16384, 16384]).unwrap();
    for (tiling, tiles) in [(Tiling::new(128, 128), 13), (Tiling::new(64, 32), 52)] {
        let schedule = Schedule::new(&problem, tiling, Splitting::Always(1)).unwrap();
        assert!(schedule.runs().iter().all(|run| !run.is_masked()));
        assert!(schedule.items().iter().all(|item| item.tiles() == tiles));
    }
}

#[test]
fn a_seed_always_gives_the_same_blocks() {
    let draw =
        |mask| Pattern::of(mask, [1, 1, 8, 8]).unwrap().draw(0, 0, [8, 8]).unwrap().to_string();
    let random = |density, seed: u64| draw(BlockList::random([8, 8], [4, 1], density, seed));
    assert_eq!(random(0.4, 1), "█·█····█\n".repeat(4) + &"·█····██\n".repeat(4));
    assert_ne!(random(0.4, 1), random(0.4, 2));
    assert!(!random(0.0, 1).contains('█') && !random(1.0, 1).contains('·'));
}

#[test]
fn big_bird_has_global_near_and_random_blocks() {
    let problem =
        problem(&Options::new().mask(big_bird(78, 4, 2, 1, 3, 7)), [1, 1, 1, 78, 78]).unwrap();
    for row in 0..20_usize {
        let is_fixed = |&block: &usize| row < 2 || block < 2 || block.abs_diff(row) <= 1;
        let is_kept = |&block: &usize| keeps(&problem, [0, 0, 4 * row, 4 * block]);
        assert!((0..20).filter(is_fixed).all(|block| is_kept(&block)));
        let random = (0..20).filter(|block| is_kept(block) && !is_fixed(block)).count();
        assert_eq!(random, if row < 2 { 0 } else { 3 });
    }
    let everything = big_bird(9, 2, 0, 0, usize::MAX, 0);
    assert_eq!(Pattern::of(everything, [1, 1, 9, 9]).unwrap().density(), 1.0);
}

#[test]
fn tensors_combine_with_other_masks() {
    let (dense, padding) = (Slot::new(), Slot::new());
    let attention = Attention::new()
        .mask(Causal.or(Dense::new(&dense)).and(KeyPadding::new(&padding).not()))
        .bind(&dense, View::from_slice(&[0, 0, 7, 0, 0, 0, 0, 0, 0], &[3, 3]).unwrap())
        .bind(
            &padding,
            View::from_slice(&[false, false, false, true, false, false], &[2, 3]).unwrap(),
        );
    let pattern = Pattern::new(&attention, placeholders([2, 1, 1, 3, 3])).unwrap();
    let draw = |sequence| pattern.draw(sequence, 0, [3, 3]).unwrap().to_string();
    assert_eq!([draw(0), draw(1)], ["█·█\n██·\n███\n", "··█\n·█·\n·██\n"]);
    assert_refused(problem(&attention, [2, 1, 1, 3, 4]), "does not broadcast");
}

/// Every mask, for `count` sequences and heads of `len` tokens, with its sizes made from `size`.
fn library(count: usize, len: usize, size: usize) -> Vec<Mask> {
    let (positive, each) = (size.max(1), || Per::head(vec![size; count]));
    let (first, lengths) = (size.min(len), [len; 2]);
    let chain: Vec<_> = (0..len).map(|node| node.checked_sub(positive)).collect();
    let globals: Vec<_> = (0..first).collect();
    vec![
        erased(SlidingWindow::new(size, size)),
        erased(SlidingWindow::causal(each())),
        erased(SlidingWindow::causal(size).not()),
        erased(Chunked::new(positive)),
        erased(PrefixLm::new(Per::sequence_and_head(count, vec![size; count * count]))),
        erased(Streaming::new(size, each())),
        erased(Dilated::new(positive)),
        erased(KeyRange::new(Per::sequence(vec![size; count]), size)),
        erased(Causal.and(Documents::from_lengths(&[first, len - first]))),
        erased(Documents::each(Per::sequence(vec![vec![1; len]; count]))),
        erased(Neighbourhood::new([1, len, 1], [positive; 3])),
        erased(select(Per::head(vec![size > 1; count]), Causal, PrefixLm::new(size))),
        // From here on, masks may read a table by key.
        erased(longformer(size, &globals)),
        erased(Tree::new(&chain)),
        // And from here on, by score.
        erased(BlockList::random(lengths, [positive; 2], 0.5, size as u64)),
        erased(big_bird(len, positive, size, size, size, 0)),
        erased(from_fn(lengths, |row, key| row + key < size)),
        erased(from_fn_each([count, count, len, len], |_, _, row, _| row < size)),
    ]
}

#[test]
fn sizes_lengths_and_tables_never_change_the_nodes() {
    let nodes = |count, len, size| {
        let lowered = library(count, len, size).into_iter().map(|mask| {
            let problem = problem(&Options::new().mask(mask), [count, count, 1, len, len]).unwrap();
            problem.mask().map(|program| program.nodes().to_vec())
        });
        lowered.collect::<Vec<_>>()
    };
    let usual = nodes(2, 40, 3);
    assert_eq!(usual[0], None, "a plain window runs as the built-in one");
    for (count, len) in [(1, 0), (1, 1), (3, 70)] {
        for size in [0, 1, 32, 1 << 30, usize::MAX] {
            assert_eq!(nodes(count, len, size), usual, "{count} x {len}, size {size}");
        }
    }
}

#[test]
fn divisions_and_table_reads_are_hoisted() {
    for (index, mask) in library(2, 40, 3).into_iter().enumerate().skip(1) {
        use attn_api::ir::BinaryOp::{Div, Mul, Rem};
        let problem = problem(&Options::new().mask(mask), [2, 2, 1, 40, 40]).unwrap();
        let program = problem.mask().unwrap();
        for (node, varies) in program.nodes().iter().zip(program.variation()) {
            let is_allowed = match (node.op(), varies) {
                (Op::Binary(Mul | Div | Rem, ..), Varies::ByScore) => false,
                (Op::Table { .. }, Varies::ByKey) => index >= 12,
                (Op::Table { .. }, Varies::ByScore) => index >= 14,
                _ => true,
            };
            assert!(is_allowed, "mask {index} has {node:?} {varies:?}");
        }
    }
}

#[test]
fn masks_built_for_another_problem_are_refused() {
    let three = || Per::head([1; 3]);
    let cases = [
        (erased(SlidingWindow::new(1, three())), "SlidingWindow: 3 values for 4 heads"),
        (erased(PrefixLm::new(Per::sequence([]))), "PrefixLm: 0 values for 2 sequences"),
        (
            erased(Streaming::new(Per::sequence_and_head(2, 0..8), 1)),
            "2 sequences of 4 heads, in rows of 2",
        ),
        (erased(KeyRange::new(three(), 1)), "KeyRange: 3 values"),
        (erased(select(Per::head([true]), Causal, Causal)), "select: 1 values"),
        (erased(Chunked::new(0)), "Chunked: a size is 0"),
        (erased(Causal.or(Dilated::new(0).not())), "Dilated: a size is 0"),
        (
            erased(Documents::from_lengths(&[3, 4])),
            "there are 8 keys, but the mask was built for 7",
        ),
        (erased(Documents::each(Per::sequence([[8], [9]]))), "Documents: in sequence 1"),
        (erased(Documents::from_lengths(&[usize::MAX, 9])), "past the limit"),
        (erased(GlobalTokens::new(&[8])), "token 8 is global, but there are 8 keys"),
        (erased(GlobalTokens::new(&[usize::MAX])), "past the limit"),
        (erased(Tree::new(&[None; 5])), "the 5 nodes must be the queries"),
        (erased(Tree::new(&[None, Some(1)])), "node 1 must come after its parent, 1"),
        (erased(Tree::new(&[Some(usize::MAX)])), "node 0 must come after"),
        (erased(Neighbourhood::new([3, 3], [1, 1])), "built for 9"),
        (erased(Neighbourhood::new([2, 4], [1, 0])), "Neighbourhood: a size is 0"),
        (erased(Neighbourhood::new([usize::MAX, 2], [1, 1])), "cells in a grid"),
        (erased(BlockList::new([6, 8], [4, 4], &[[0]])), "1 lists for 2 rows"),
        (erased(BlockList::new([6, 8], [4, 4], &[[0], [2]])), "row 1 lists block 2 of 2"),
        (erased(BlockList::new([6, 8], [0, 4], &[[0]])), "holds no scores"),
        (erased(BlockList::random([6, 8], [2, 2], f64::NAN, 0)), "a density of NaN"),
        (
            erased(big_bird(8, 2, 1, 1, 1, 0)),
            "the lengths are [6, 8], but the mask was built for [8, 8]",
        ),
        (erased(from_fn([1 << 20; 2], |_, _| unreachable!())), "words in a mask's table"),
        (
            erased(from_fn_each([usize::MAX, 2, 0, 0], |_, _, _, _| unreachable!())),
            "past the limit",
        ),
        (erased(from_fn_each([1, 4, 6, 8], |_, _, _, _| true)), "4 values for 2 sequences"),
    ];
    for (mask, words) in cases {
        assert_refused(problem(&Options::new().mask(mask), [2, 4, 1, 6, 8]), words);
    }
    let shifted = Options::new().mask(Documents::from_lengths(&[8])).q_offset(3);
    assert_refused(problem(&shifted, [2, 4, 1, 6, 8]), "the queries are at 3..9");
    let shorter = Options::new().mask(Documents::from_lengths(&[8])).kv_lens(&[8, 7]);
    assert_refused(problem(&shorter, [2, 4, 1, 6, 8]), "in sequence 1, there are 7 keys");
}
