use std::collections::{HashMap, HashSet};

use attn_api::backend::Problem;
use attn_api::expr::{Bool, Coords, Slot};
use attn_api::limits::{MAX_HEADS, MAX_SEQUENCES, MAX_SPLITS};
use attn_api::{Attention, Capacity, Coverage, Hints, Region, SparseMask, View};
use attn_sparse::schedule::{RowTile, Schedule, Splitting, Tiling};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::random_mask::RandomMask;
use crate::support::{Options, assert_refused, keeps, problem};

const WHOLE: Splitting = Splitting::Always(1);

pub fn random_problem(rng: &mut SmallRng) -> Problem {
    let [batch, kv_heads, group] = [(); 3].map(|()| rng.random_range(1..4_usize));
    let mut shape = [batch, kv_heads * group, kv_heads, 0, 0];
    let mut lengths =
        |most: usize| (0..batch).map(|_| rng.random_range(0..=most)).collect::<Vec<_>>();
    let (q_lens, kv_lens) = (lengths(24), lengths(30));
    let bounds = |lens: &[usize]| (0..=batch).map(|n| lens[..n].iter().sum()).collect::<Vec<_>>();
    let mut attention = Options::new();
    match rng.random_range(0..3) {
        0 => [shape[3], shape[4]] = [q_lens[0], kv_lens[0]],
        1 => {
            [shape[3], shape[4]] = [24, 30];
            attention = attention.q_lens(&q_lens).kv_lens(&kv_lens);
        }
        _ => {
            let (queries, keys) = (bounds(&q_lens), bounds(&kv_lens));
            [shape[0], shape[3], shape[4]] = [1, queries[batch], keys[batch]];
            attention = attention.ragged_queries(&queries).ragged_keys(&keys);
        }
    }
    if rng.random_bool(0.3) {
        attention = attention.q_offset(rng.random_range(-15..35));
    }
    if rng.random_bool(0.5) {
        attention = attention.window(rng.random_range(0..25), rng.random_range(0..4));
    }
    if rng.random_bool(0.7) {
        attention = attention.mask(RandomMask(rng.random()));
    }
    if rng.random_bool(0.3) {
        attention =
            attention.active_heads(&(0..shape[1]).map(|_| rng.random()).collect::<Vec<_>>());
    }
    problem(&attention, shape).unwrap()
}

/// The sequence, head and row of each row of a tile, where the head is active.
fn rows_of(problem: &Problem, tiling: Tiling, tile: RowTile) -> impl Iterator<Item = [usize; 3]> {
    let fold = tiling.folded_heads();
    let rows = tiling.folded_rows(&problem.sequence(tile.sequence()), tile.index());
    rows.map(move |row| [tile.sequence(), tile.head() + row % fold, row / fold])
        .filter(|&[_, head, _]| problem.is_active(head))
}

/// The keys that a kernel would give to each row, with their slots for partial results.
fn replay(
    problem: &Problem,
    schedule: &Schedule,
) -> HashMap<[usize; 3], Vec<(Option<usize>, usize)>> {
    let (tiling, mut seen) = (schedule.tiling(), HashMap::<_, Vec<_>>::new());
    for item in schedule.items() {
        let runs = &schedule.runs()[item.runs()];
        assert_eq!(item.tiles(), runs.iter().map(|run| run.tiles().len()).sum::<usize>());
        let sequence = problem.sequence(item.row_tile().sequence());
        for run in runs {
            assert!(!run.tiles().is_empty());
            assert!((run.tiles().end - 1) * tiling.keys() < sequence.kv_len());
            let keys = run.tiles().start * tiling.keys()..run.tiles().end * tiling.keys();
            for at @ [b, head, row] in rows_of(problem, tiling, item.row_tile()) {
                let visible = keys.clone().filter(|&key| {
                    let in_band = problem.band().keys(&sequence, row).contains(&key);
                    let is_kept = !run.is_masked() || keeps(problem, [b, head, row, key]);
                    row < sequence.q_len() && in_band && is_kept
                });
                seen.entry(at).or_default().extend(visible.map(|key| (item.partial(), key)));
            }
        }
    }
    seen
}

fn check(problem: &Problem, schedule: &Schedule) {
    let direct = schedule.items().iter().filter(|item| item.partial().is_none());
    let writers =
        direct.map(|item| item.row_tile()).chain(schedule.merges().iter().map(|m| m.row_tile()));
    let mut written: Vec<_> =
        writers.flat_map(|tile| rows_of(problem, schedule.tiling(), tile)).collect();
    written.sort_unstable();
    let every_row = problem.sequences().flat_map(|sequence| {
        let rows = move |head| (0..sequence.rows()).map(move |row| [sequence.index(), head, row]);
        (0..problem.q_heads()).filter(|&head| problem.is_active(head)).flat_map(rows)
    });
    assert_eq!(written, every_row.collect::<Vec<_>>());

    let mut parts: Vec<_> =
        schedule.items().iter().filter_map(|i| Some((i.partial()?, i.row_tile()))).collect();
    parts.sort_unstable_by_key(|&(slot, _)| slot);
    let merged =
        schedule.merges().iter().flat_map(|m| m.partials().map(|slot| (slot, m.row_tile())));
    assert_eq!(parts, merged.collect::<Vec<_>>());
    assert_eq!(parts.len(), schedule.partials());

    let (mut scores, mut keys_read, size) = (0, HashSet::new(), schedule.tiling().keys());
    for item in schedule.items() {
        let tile = item.row_tile();
        let (sequence, group) = (problem.sequence(tile.sequence()), problem.group_size());
        let tiles = schedule.runs()[item.runs()].iter().flat_map(|run| run.tiles());
        let keys = tiles.flat_map(|tile| tile * size..sequence.kv_len().min((tile + 1) * size));
        let rows = rows_of(problem, schedule.tiling(), tile).filter(|at| at[2] < sequence.q_len());
        scores += rows.count() * keys.clone().count();
        keys_read.extend(keys.map(|key| (tile.sequence(), tile.head() / group, key)));
        let heads = tile.head()..tile.head() + schedule.tiling().folded_heads();
        assert!(heads.into_iter().any(|head| problem.is_active(head)));
    }
    assert_eq!(schedule.scores(problem), scores as u64);
    assert_eq!(schedule.keys_read(problem), keys_read.len() as u64);

    let mut seen = replay(problem, schedule);
    for at @ [b, head, row] in written {
        let mut found = seen.remove(&at).unwrap_or_default();
        found.sort_by_key(|&(slot, _)| slot);
        let kept = (0..problem.sequence(b).kv_len()).filter(|&j| keeps(problem, [b, head, row, j]));
        assert!(found.iter().map(|&(_, key)| key).eq(kept), "row {at:?} of {problem:?}");
    }
}

#[test]
fn every_kept_score_is_in_exactly_one_item() {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut split = 0;
    for _ in 0..1200 {
        let problem = random_problem(&mut rng);
        let [rows, keys] = [(); 2].map(|()| rng.random_range(1..9_usize));
        let tiling = if rng.random() {
            Tiling::folded(rows, keys, &problem)
        } else {
            Tiling::new(rows, keys)
        };
        let (items, min_tiles) = (rng.random_range(0..300), rng.random_range(0..3));
        let splitting = match rng.random_range(0..5) {
            0 => WHOLE,
            1 => Splitting::Always(rng.random_range(0..9)),
            2 => Splitting::Balanced { items, min_tiles },
            3 => Splitting::PerSequence { items, min_tiles },
            _ => Splitting::Even { workers: items / 4, min_tiles },
        };
        let mut schedule = Schedule::new(&problem, tiling, splitting).unwrap();
        if rng.random() {
            schedule.balance(&problem, rng.random_range(0..4000), rng.random_range(1..9));
        }
        let capacity = Capacity::new(
            problem.sequences().len(),
            problem.longest_rows(),
            problem.longest_kv_len(),
        );
        let bounds = Schedule::sizes_within(&problem, tiling, splitting, capacity);
        assert!(
            schedule.items().len() <= bounds.items() && schedule.merges().len() <= bounds.merges()
        );
        assert!(
            schedule.partials() <= bounds.partials()
                && schedule.most_splits() <= bounds.most_splits()
        );
        split += usize::from(schedule.most_splits() > 1);
        check(&problem, &schedule);
    }
    assert!(split > 200);
}

#[test]
fn tiles_outside_the_band_are_left_out() {
    let tiles = |attention: Options| {
        let problem = problem(&attention, [1, 1, 1, 1024, 1024]).unwrap();
        Schedule::new(&problem, Tiling::new(128, 128), WHOLE).unwrap().tiles()
    };
    assert_eq!(tiles(Options::new()), 64);
    assert_eq!(tiles(Options::new().causal()), 36);
    assert_eq!([0, 128, 129].map(|left| tiles(Options::new().window(left, 0))), [8, 15, 21]);
    assert_eq!(tiles(Options::new().causal().q_offset(-1024)), 0);
}

#[test]
fn only_long_sequences_are_split() {
    let attention = Options::new().kv_lens(&[64, 6400, 64, 64]);
    let problem = problem(&attention, [4, 4, 1, 1, 6400]).unwrap();
    let schedule =
        |splitting| Schedule::new(&problem, Tiling::folded(16, 64, &problem), splitting).unwrap();
    let balanced = schedule(Splitting::Balanced { items: 21, min_tiles: 2 });
    assert_eq!((balanced.merges().len(), balanced.items().len()), (1, 23));
    assert!(balanced.items().iter().all(|item| item.tiles() <= 5));
    assert_eq!(schedule(Splitting::Balanced { items: 999, min_tiles: 10 }).most_splits(), 10);
    assert_eq!(Splitting::Always(usize::MAX).parts(1 << 20, 1 << 20), MAX_SPLITS);
}

#[test]
fn balanced_workers_finish_together() {
    let problem = problem(&Options::new().causal(), [1, 4, 4, 4096, 4096]).unwrap();
    let mut schedule = Schedule::new(&problem, Tiling::new(128, 128), WHOLE).unwrap();
    let finish = |schedule: &Schedule| {
        let mut workers = [0; 16];
        schedule.items().iter().for_each(|item| *workers.iter_mut().min().unwrap() += item.tiles());
        workers.into_iter().max().unwrap()
    };
    let (unordered, ideal) = (finish(&schedule), schedule.tiles() as usize / 16);
    schedule.balance(&problem, usize::MAX, 1);
    assert_eq!(finish(&schedule), ideal);
    assert!(unordered > ideal);

    schedule = Schedule::new(&problem, Tiling::new(128, 128), WHOLE).unwrap();
    schedule.balance(&problem, 2 * 4096 * 8 * 4, 1);
    assert!(schedule.items().iter().map(|item| item.row_tile().head() / 2).is_sorted());

    let short = crate::support::problem(&Options::new().causal(), [1, 4, 4, 1024, 1024]).unwrap();
    let [by_heads, with_workers] = [1, 16].map(|workers| {
        schedule = Schedule::new(&short, Tiling::new(128, 128), WHOLE).unwrap();
        schedule.balance(&short, 0, workers);
        finish(&schedule)
    });
    assert!(
        with_workers < by_heads && with_workers <= 4 * 36 / 16 + 1,
        "{with_workers} {by_heads}"
    );
}

#[test]
fn uneven_decode_batches_keep_every_worker_busy() {
    let mut rng = SmallRng::seed_from_u64(2);
    for case in 0..48 {
        let (workers, kv_heads) = ([132, 264, 528][case % 3], [1, 8][case / 3 % 2]);
        let lens: Vec<usize> = (0..64)
            .map(|index| match case / 6 % 4 {
                0 => rng.random_range(100..32768),
                1 => (100.0 * 327.0_f64.powf(rng.random())) as usize,
                2 => {
                    if index < 16 {
                        32768
                    } else {
                        100
                    }
                }
                _ => 6400,
            })
            .collect();
        let problem =
            problem(&Options::new().kv_lens(&lens), [64, 32, kv_heads, 1, 32768]).unwrap();
        let splitting = Splitting::Even { workers, min_tiles: 2 };
        let mut schedule =
            Schedule::new(&problem, Tiling::folded(32, 64, &problem), splitting).unwrap();
        schedule.balance(&problem, 0, workers);
        let mut busy = vec![0; workers];
        schedule
            .items()
            .iter()
            .for_each(|item| *busy.iter_mut().min().unwrap() += item.tiles() + 1);
        let ideal = (schedule.tiles() as usize + 64 * kv_heads) / workers;
        let longest = busy.into_iter().max().unwrap();
        assert!(longest <= ideal + ideal / 12 + 6, "case {case}: {longest} against {ideal}");
    }
}

#[test]
fn under_batch_invariance_a_sequence_is_split_as_if_alone() {
    let hints = Hints::new().with_batch_invariance();
    let parts_of_first = |lens: &[usize], hints: &Hints| {
        let problem = problem(&Options::new().kv_lens(lens), [lens.len(), 4, 2, 1, 9000]).unwrap();
        let splitting = Splitting::Even { workers: 16, min_tiles: 2 }.following(hints);
        let schedule =
            Schedule::new(&problem, Tiling::fitted(8, 64, &problem, hints), splitting).unwrap();
        let own = schedule.items().iter().filter(|item| item.row_tile().sequence() == 0);
        own.map(|item| item.tiles()).collect::<Vec<_>>()
    };
    let alone = parts_of_first(&[3000], &hints);
    assert_eq!((alone.len(), &alone), (16, &parts_of_first(&[3000, 9000, 9000, 5], &hints)));
    assert_ne!(alone, parts_of_first(&[3000, 9000, 9000, 5], &Hints::new()));
}

#[test]
fn heads_are_folded_unless_that_wastes_work() {
    let folds = |attention: Options, queries, hints: Hints| {
        let problem = problem(&attention, [1, 4, 2, queries, 64]).unwrap();
        Tiling::fitted(8, 8, &problem, &hints).folded_heads() == 2
    };
    assert!(folds(Options::new().active_heads(&[true, true, false, false]), 64, Hints::new()));
    for differing in
        [Options::new().active_heads(&[true, false, true, true]), Options::new().mask(Diagonal)]
    {
        assert!(folds(differing.clone(), 7, Hints::new()));
        assert!(!folds(differing.clone(), 8, Hints::new()));
        assert!(!folds(differing.clone(), 1, Hints::new().with_batch_invariance()));
        assert!(!folds(differing, 1, Hints::new().with_capacity(Capacity::new(1, 8, 64))));
    }
}

#[test]
fn a_batch_can_be_scheduled_in_two_halves() {
    let mut rng = SmallRng::seed_from_u64(3);
    for _ in 0..100 {
        let (problem, tiling) = (random_problem(&mut rng), Tiling::new(4, 4));
        let [even, odd] = [0, 1].map(|half| {
            Schedule::of_sequences(&problem, tiling, WHOLE, |one| one.index() % 2 == half).unwrap()
        });
        let mut both = replay(&problem, &even);
        assert!(both.keys().all(|at| at[0] % 2 == 0));
        both.extend(replay(&problem, &odd));
        assert_eq!(both, replay(&problem, &Schedule::new(&problem, tiling, WHOLE).unwrap()));
    }
}

/// Reads a `[B]` tensor, and knows that only its second entry is true.
struct SecondSequence(Slot<bool>);

impl SparseMask for SecondSequence {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        self.0.at([at.batch()])
    }

    fn classify(&self, region: &Region) -> Option<Coverage> {
        Some(if region.sequence().index() == 1 { Coverage::Full } else { Coverage::Empty })
    }
}

#[test]
fn a_shortcut_for_one_sequence_is_not_used_for_another() {
    let (slot, keep) = (Slot::new(), View::from_slice(&[false, true, false], &[3]).unwrap());
    let attention = Attention::new().mask(SecondSequence(slot)).bind(&slot, keep);
    let schedule =
        Schedule::new(&problem(&attention, [3, 1, 1, 4, 4]).unwrap(), Tiling::new(4, 4), WHOLE);
    assert!(schedule.unwrap().items().iter().map(|item| item.tiles()).eq([0, 1, 0]));
}

struct Diagonal;

impl SparseMask for Diagonal {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        at.kv().eq(at.head() + at.batch())
    }
}

#[test]
fn empty_sequences_cost_nothing_for_each_head() {
    let items = |attention: Options, shape| {
        let problem = problem(&attention.mask(Diagonal), shape).unwrap();
        Schedule::new(&problem, Tiling::new(8, 8), WHOLE).unwrap().items().len()
    };
    assert_eq!(items(Options::new(), [MAX_SEQUENCES, MAX_HEADS, 1, 0, 1]), 0);
    let mut bounds = vec![0; 1 << 19];
    bounds.push(1);
    let ragged = Options::new().ragged_queries(&bounds).ragged_keys(&bounds);
    assert_eq!(items(ragged, [1, 1 << 17, 1, 1, 1]), 1 << 17);
}

#[test]
fn a_tiling_folded_for_another_problem_is_refused() {
    let [four, two] =
        [1, 2].map(|kv_heads| problem(&Options::new(), [1, 4, kv_heads, 1, 1]).unwrap());
    assert_refused(Schedule::new(&two, Tiling::folded(8, 8, &four), WHOLE), "folds 4 heads");
}
