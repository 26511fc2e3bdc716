use attn_api::Coverage::{Empty, Full, Partial};
use attn_api::expr::{Bool, Coords, Table};
use attn_api::{Coverage, Region, SparseMask};
use attn_sparse::internal::Classifier;
use attn_sparse::masks::Causal;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::random_mask::RandomMask;
use crate::support::{Options, problem, random_region, true_coverage};

#[test]
fn random_expressions_agree_with_brute_force() {
    let mut rng = SmallRng::seed_from_u64(1);
    let (mut uniform, mut decided) = (0, 0);
    for seed in 0..6000 {
        let attention = Options::new().q_offset(rng.random_range(-20..20)).mask(RandomMask(seed));
        let attention = if seed % 5 == 0 { attention.window(9, 3) } else { attention };
        let problem = problem(&attention, [2, 4, 2, 30, 45]).unwrap();
        let mut classifier = Classifier::new(&problem);
        for _ in 0..10 {
            let region = random_region(&mut rng, &problem, [2, 5, 9]);
            let (found, truth) = (classifier.classify(&region), true_coverage(&problem, &region));
            assert!(found == truth || found == Partial, "seed {seed}: {found:?} for {region:?}");
            uniform += usize::from(truth != Partial);
            decided += usize::from(found != Partial);
        }
    }
    assert!(decided * 10 > uniform * 7, "only {decided} of {uniform} regions were decided");
}

struct Above(Table<f32>, f32);

impl SparseMask for Above {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0.at(at.kv() - 3).gt(self.1)
    }
}

#[test]
fn table_reads_are_bounded_exactly() {
    let mut rng = SmallRng::seed_from_u64(2);
    for len in [0, 1, 31, 32, 33, 64, 96, 127, 128, 129, 256, 1000, 1024] {
        for _ in 0..20 {
            let outlier = rng.random_range(0..=len);
            let table = Table::new((0..len).map(|n| if n == outlier { -0.5 } else { -2.0 }));
            let attention = Options::new().mask(Above(table, -1.0));
            let problem = problem(&attention, [1, 1, 1, 1, len + 9]).unwrap();
            let mut classifier = Classifier::new(&problem);
            for _ in 0..20 {
                let region = random_region(&mut rng, &problem, [1, 1, len + 9]);
                assert_eq!(classifier.classify(&region), true_coverage(&problem, &region));
            }
        }
    }
}

/// Keeps the causal keys whose block of four is odd, in a form that intervals cannot follow.
struct OddBlocks;

impl SparseMask for OddBlocks {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().le(at.q()) & odd_block(at)
    }

    fn classify(&self, region: &Region) -> Option<Coverage> {
        let kept = |p: i64| region.keys().map(move |j| j as i64 <= p && j & 4 != 0);
        let all = || region.positions().flat_map(kept);
        Some(if all().all(|kept| kept) {
            Full
        } else if all().any(|kept| kept) {
            Partial
        } else {
            Empty
        })
    }
}

fn odd_block(at: Coords<'_>) -> Bool<'_> {
    (at.kv() & at.constant(4)).ne(at.constant(0))
}

/// Shares its nodes with [`OddBlocks`], but not its band.
struct EvenBlocksOrFirstRows;

impl SparseMask for EvenBlocksOrFirstRows {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        !odd_block(at) | at.row().lt(9)
    }
}

#[test]
fn shortcuts_stay_right_when_the_band_is_taken_out_of_their_masks() {
    let mut rng = SmallRng::seed_from_u64(3);
    let cases = [
        (Options::new().mask(OddBlocks), true),
        (Options::new().mask(Causal.and(OddBlocks)).window_left(30), true),
        (Options::new().mask(OddBlocks.not()), true),
        (Options::new().mask(OddBlocks.and(EvenBlocksOrFirstRows)), false),
        (Options::new().mask(EvenBlocksOrFirstRows).mask(OddBlocks), false),
    ];
    for (attention, is_exact) in cases {
        let problem = problem(&attention, [1, 1, 1, 20, 24]).unwrap();
        let mut classifier = Classifier::new(&problem);
        for _ in 0..1000 {
            let region = random_region(&mut rng, &problem, [1, 4, 5]);
            let (found, truth) = (classifier.classify(&region), true_coverage(&problem, &region));
            assert!(found == truth || found == Partial && !is_exact, "{found:?} for {region:?}");
        }
    }
}

#[test]
fn a_region_with_no_scores_is_empty() {
    let attention = Options::new().mask(Above(Table::new([1.0; 9]), 0.0));
    let problem = problem(&attention, [1, 1, 1, 9, 9]).unwrap();
    let region = Region::new(problem.sequence(0), 0..1, 0..9, 5..5);
    assert_eq!(Classifier::new(&problem).classify(&region), Empty);
}
