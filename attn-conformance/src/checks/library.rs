//! attn-sparse's masks and score changes, each against its definition in plain Rust.

use attn_api::expr::Slot;
use attn_api::{DType, SparseMask};
use attn_sparse::masks::{
    BlockList, Causal, Chunked, Dense, Dilated, Documents, KeyPadding, KeyRange, Neighbourhood,
    Per, PrefixLm, SlidingWindow, Streaming, Tree, big_bird, from_fn, longformer, select,
};
use attn_sparse::scores::{self, RelativeBuckets};

use super::Checks;
use super::build::{D, noise, random, truths};
use crate::{Case, Position, Result};

type Build = fn(DType) -> Result<Case>;

/// Several of the largest key tiles, and a whole image or video.
const TOKENS: usize = 360;

pub(super) fn add(checks: &mut Checks) {
    let masks = [&by_arithmetic()[..], &by_table(), &by_block()].concat();
    for (turn, (name, build)) in masks.into_iter().enumerate() {
        let check = checks.add(format!("mask/{name}"), build).in_turn(turn).splits(&[2]);
        if ["documents", "blocks", "dense"].contains(&name) {
            check.small();
        }
    }
    for (turn, (name, build)) in score_changes().into_iter().enumerate() {
        checks.add(format!("score/{name}"), build).in_turn(turn + 1);
    }
}

fn square(dtype: DType) -> Result<Case> {
    random([1, 1, 1, TOKENS, TOKENS, D], dtype)
}

/// The last 100 tokens of two sequences, with two heads in one group.
fn chunk(dtype: DType) -> Result<Case> {
    random([2, 2, 1, 100, TOKENS, D], dtype)
}

/// The case of the mask check of this name.
pub(super) fn masked(name: &str, dtype: DType) -> Result<Case> {
    let masks = [&by_arithmetic()[..], &by_table(), &by_block()].concat();
    masks.iter().find(|(listed, _)| *listed == name).expect("a listed mask").1(dtype)
}

fn by_arithmetic() -> [(&'static str, Build); 7] {
    [
        ("causal_window", |t| {
            let mask = Causal.and(SlidingWindow::new(150, 9));
            Ok(square(t)?.mask(mask, |at| (0..=150).contains(&(at.q - at.kv))))
        }),
        ("window_by_head", |t| {
            let keeps = |at: Position| (0..=[3, 200][at.head as usize]).contains(&(at.q - at.kv));
            Ok(chunk(t)?.mask(SlidingWindow::causal(Per::head([3, 200])), keeps))
        }),
        ("chunked", |t| Ok(square(t)?.mask(Chunked::new(130), |at| at.q / 130 == at.kv / 130))),
        ("prefix_lm", |t| {
            let keeps = |at: Position| at.kv <= at.q || at.kv < [300, 0][at.batch as usize];
            Ok(chunk(t)?.mask(PrefixLm::new(Per::sequence([300, 0])), keeps))
        }),
        ("streaming", |t| {
            let keeps = |at: Position| at.kv <= at.q && (at.kv < 4 || at.q - at.kv <= 20);
            Ok(square(t)?.mask(Streaming::new(4, 20), keeps))
        }),
        ("dilated_or_not_range", |t| {
            let mask = Dilated::new(150).or(KeyRange::new(0, 340).not());
            Ok(square(t)?.mask(mask, |at| (at.q - at.kv) % 150 == 0 || at.kv >= 340))
        }),
        ("select", |t| {
            let mask = select(Per::head([true, false]), KeyRange::new(10, 140), Chunked::new(64));
            let keeps = |at: Position| match at.head {
                0 => (10..140).contains(&at.kv),
                _ => at.q / 64 == at.kv / 64,
            };
            Ok(chunk(t)?.mask(mask, keeps))
        }),
    ]
}

fn by_table() -> [(&'static str, Build); 5] {
    [
        ("documents", |t| {
            let document = |token: i64| [1, 70, 333].iter().filter(|&&end| end <= token).count();
            let keeps = move |at: Position| at.kv <= at.q && document(at.q) == document(at.kv);
            Ok(square(t)?.mask(Causal.and(Documents::from_lengths(&[1, 69, 0, 263, 27])), keeps))
        }),
        ("longformer", |t| {
            let is_global = |token| token == 0 || token == 257;
            let keeps = move |at: Position| {
                (at.q - at.kv).abs() <= 20 || is_global(at.q) || is_global(at.kv)
            };
            Ok(square(t)?.mask(longformer(20, &[257, 0]), keeps))
        }),
        ("tree", |t| {
            let parents: Vec<_> =
                (0..100_usize).map(|node| node.checked_sub(2).map(|n| n / 3)).collect();
            let mask = Tree::new(&parents);
            let keeps = move |at: Position| {
                let mut line = std::iter::successors(Some(at.row as usize), |&node| parents[node]);
                let first = at.kv_len - at.q_len;
                at.kv < first || line.any(|node| first + node as i64 == at.kv)
            };
            Ok(chunk(t)?.mask(mask, keeps))
        }),
        ("neighbourhood_2d", |t| {
            let mask = Neighbourhood::new([18, 20], [5, 4]);
            Ok(square(t)?.mask(mask, |at| are_neighbours(at, &[(20, 4), (18, 5)])))
        }),
        ("neighbourhood_3d", |t| {
            let mask = Neighbourhood::new([5, 8, 9], [3, 11, 3]);
            Ok(square(t)?.mask(mask, |at| are_neighbours(at, &[(9, 3), (8, 11), (5, 3)])))
        }),
    ]
}

/// For each axis's size and window, from the innermost: the key is among the cells nearest to the
/// query, where a tie goes to the earlier cell.
fn are_neighbours(at: Position, axes: &[(i64, usize)]) -> bool {
    let (mut query, mut key) = (at.q, at.kv);
    axes.iter().all(|&(size, window)| {
        let (centre, cell) = (query % size, key % size);
        (query, key) = (query / size, key / size);
        let order = |cell: i64| ((cell - centre).abs(), cell);
        (0..size).filter(|&other| order(other) < order(cell)).count() < window
    })
}

fn by_block() -> [(&'static str, Build); 4] {
    [
        ("blocks", |t| {
            const ROWS: [&[usize]; 3] = [&[2, 0], &[], &[1, 2]];
            let keeps =
                |at: Position| ROWS[at.row as usize / 128].contains(&(at.kv as usize / 128));
            Ok(square(t)?.mask(BlockList::new([TOKENS; 2], [128; 2], &ROWS), keeps))
        }),
        ("big_bird", |t| {
            let keeps = |at: Position| {
                let (row, key) = (at.row / 24, at.kv / 24);
                row < 1 || key < 1 || (row - key).abs() <= 2
            };
            Ok(square(t)?.mask(big_bird(TOKENS, 24, 1, 2, 0, 7), keeps))
        }),
        ("from_fn", |t| {
            let keeps = |row: usize, key: usize| key > 190 && (row * key) % 7 < 3;
            let mask = from_fn([100, TOKENS], keeps);
            Ok(chunk(t)?.mask(mask, move |at| keeps(at.row as usize, at.kv as usize)))
        }),
        ("dense", |t| {
            let (scores, keys) = (Slot::new(), Slot::new());
            let by_score = |row: usize, key: usize| key < 150 && (row + key).is_multiple_of(4);
            let by_key = |batch: usize, key: usize| key < 355 - 30 * batch;
            let case = chunk(t)?
                .bind(&scores, truths(&[100, TOKENS], |[.., row, key]| by_score(row, key))?)
                .bind(&keys, truths(&[2, TOKENS], |[.., batch, key]| by_key(batch, key))?);
            let keeps = move |at: Position| {
                let [batch, row, key] = [at.batch, at.row, at.kv].map(|n| n as usize);
                by_score(row, key) || !by_key(batch, key)
            };
            Ok(case.mask(Dense::new(&scores).or(KeyPadding::new(&keys).not()), keeps))
        }),
    ]
}

fn score_changes() -> [(&'static str, Build); 2] {
    [
        ("temperature_alibi_softcap", |t| {
            let slopes = [1.0 / 16.0, 1.0 / 256.0, 1.0 / 4.0];
            let penalty =
                move |at: Position| slopes[at.head as usize] * (at.q - at.kv).abs() as f64;
            let cooled = |s, at: Position| s / [0.5, 1.0, 4.0][at.head as usize];
            Ok(random([1, 3, 1, 70, 200, D], t)?
                .score(scores::temperature(&[0.5, 1.0, 4.0])?, cooled)
                .score(scores::alibi(3)?, move |s, at| s - penalty(at))
                .score(scores::softcap(6.0)?, |s, _| 6.0 * (s / 6.0).tanh()))
        }),
        ("relative_buckets", |t| {
            // Where each of T5's 16 buckets for one direction starts, up to a distance of 128.
            const STARTS: [i64; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
            let weights = noise(DType::F32, &[32, 2], 2.0)?;
            let change = RelativeBuckets::bidirectional(32, 128)?.bias(&weights.to_f32())?;
            let plain = move |s, at: Position| {
                let one_way = STARTS.partition_point(|&start| start <= (at.kv - at.q).abs()) - 1;
                s + weights.at(&[one_way + if at.kv > at.q { 16 } else { 0 }, at.head as usize])
            };
            Ok(random([1, 2, 1, 130, 200, D], t)?.score(change, plain))
        }),
    ]
}
