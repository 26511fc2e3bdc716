use attn_api::ir::{Point, Scalar, Varies};

use crate::support::{Options, assert_refused, problem};

const SIDE: usize = 128;

/// The pattern of one head, row by row.
fn pattern(rate: f32, seed: u64, [batch, head]: [usize; 2]) -> Vec<bool> {
    let problem = problem(&Options::new().dropout(rate, seed), [2, 2, 1, SIDE, SIDE]).unwrap();
    let keep = problem.dropout().unwrap().keep();
    let at = |n| Point::new(&problem, problem.sequence(batch), head, n / SIDE, n % SIDE);
    (0..SIDE * SIDE).map(|n| keep.evaluate(0.0, &at(n), &[]) == Scalar::Bool(true)).collect()
}

#[track_caller]
fn assert_rate(events: impl Iterator<Item = bool>, chance: f64) {
    let (count, hits) = events.fold((0.0, 0.0), |(n, k), hit| (n + 1.0, k + f64::from(hit)));
    let deviations = (hits - count * chance) / (count * chance * (1.0 - chance)).sqrt();
    assert!(deviations.abs() < 4.5, "{hits} of {count} is {deviations} deviations off");
}

#[test]
fn the_generator_is_the_documented_one() {
    fn mix(mut x: u32) -> u32 {
        x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
        x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
        x ^ x >> 16
    }
    let chain = |words: &[u32]| words[1..].iter().fold(words[0], |x, &y| mix(x.wrapping_add(y)));
    let key = |n: u32| chain(&[0xfedc_ba98, n.wrapping_mul(0x9e37_79b9), 0x7654_3210]);
    for (n, kept) in pattern(0.25, 0xfedc_ba98_7654_3210, [1, 0]).into_iter().enumerate() {
        let [i, j] = [n / SIDE, n % SIDE].map(|n| n as u32);
        let (a, w) = (chain(&[key(1), 1, 0, i]), chain(&[key(2), 1, 0]));
        let x = chain(&[key(3), j]).wrapping_mul(a | 1).wrapping_add(a ^ w).cast_signed();
        let y = (x ^ x >> 16).wrapping_mul(0x9e37_79b9_u32.cast_signed());
        assert_eq!(kept, y >= -(1 << 30));
    }
}

#[test]
fn weights_are_dropped_at_the_rate_and_independently() {
    for rate in [0.01, 0.1, 0.5, 0.9] {
        assert_rate(pattern(rate, 0, [0, 0]).into_iter(), 1.0 - f64::from(rate));
    }
    let base = pattern(0.5, 0, [0, 0]);
    for (seed, at) in [(1, [0, 0]), (1 << 32, [0, 0]), (0, [1, 0]), (0, [0, 1])] {
        assert_rate(base.iter().zip(pattern(0.5, seed, at)).map(|(a, b)| a ^ b), 0.5);
    }
    for lag in [1, 2, 16, 64, SIDE, SIDE + 1, 2 * SIDE, 64 * SIDE] {
        assert_rate(base.iter().zip(&base[lag..]).map(|(a, b)| a ^ b), 0.5);
    }
    // A hash that only combines a row's word with a key's shows in the corners of rectangles.
    let corners = base.windows(SIDE + 2).map(|w| w[0] ^ w[1] ^ w[SIDE] ^ w[SIDE + 1]);
    assert_rate(corners, 0.5);
}

#[test]
fn rates_are_checked_and_never_change_the_program() {
    let lowered = |rate, seed| problem(&Options::new().dropout(rate, seed), [1, 1, 1, 2, 2]);
    for rate in [-0.1, 1.0, f32::NAN] {
        assert_refused(lowered(rate, 0), "at least 0 and below 1");
    }
    assert!(lowered(0.0, 1).unwrap().dropout().is_none());
    let [a, b] = [lowered(0.75, 1).unwrap(), lowered(0.1, 2).unwrap()];
    let [a, b] = [a.dropout().unwrap(), b.dropout().unwrap()];
    assert_eq!((a.keep().nodes(), a.factor()), (b.keep().nodes(), 4.0));
    let by_score = a.keep().variation().into_iter().filter(|&varies| varies == Varies::ByScore);
    assert_eq!(by_score.count(), 6);
}
