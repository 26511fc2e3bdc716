use std::collections::BTreeMap;

use attn_api::backend::Problem;
use attn_sparse::schedule::{KeySchedule, Schedule, Splitting, Tiling};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::scheduler::random_problem;
use crate::support::{Options, keeps, problem};

/// Whether each `[sequence, head, row tile, key tile]` that is listed is masked.
fn listed(schedule: &KeySchedule) -> BTreeMap<[usize; 4], bool> {
    let mut tiles = BTreeMap::new();
    for item in schedule.items() {
        let before = tiles.len();
        for (head, runs) in schedule.heads(item) {
            let runs = &schedule.runs()[runs];
            assert!(runs.is_sorted_by(|a, b| a.tiles().end <= b.tiles().start));
            for run in runs {
                assert!(!run.tiles().is_empty());
                for row_tile in run.tiles() {
                    let at = [item.sequence(), head, row_tile, item.index()];
                    assert_eq!(tiles.insert(at, run.is_masked()), None);
                }
            }
        }
        assert_eq!(item.tiles(), (tiles.len() - before) as u64);
    }
    tiles
}

fn check_against_every_score(
    problem: &Problem,
    tiling: Tiling,
    tiles: &BTreeMap<[usize; 4], bool>,
) {
    let fold = tiling.folded_heads();
    for sequence in problem.sequences() {
        let b = sequence.index();
        for head in (0..problem.q_heads()).filter(|&head| problem.is_active(head)) {
            for row in 0..sequence.q_len() {
                let row_tile = (row * fold + head % fold) / tiling.rows();
                for key in problem.band().keys(&sequence, row) {
                    let is_masked =
                        tiles.get(&[b, head - head % fold, row_tile, key / tiling.keys()]);
                    let wrong =
                        if keeps(problem, [b, head, row, key]) { None } else { Some(&false) };
                    assert_ne!(is_masked, wrong, "{:?} of {problem:?}", [b, head, row, key]);
                }
            }
        }
    }
}

#[test]
fn key_tiles_list_the_rows_that_see_them() {
    let mut rng = SmallRng::seed_from_u64(2);
    for _ in 0..800 {
        let problem = random_problem(&mut rng);
        let [rows, keys] = [(); 2].map(|()| rng.random_range(1..9_usize));
        let tilings = [Tiling::new(rows, keys), Tiling::folded(rows, keys, &problem)];
        let tiling = tilings[rng.random_range(0..2_usize)];
        let schedule = KeySchedule::new(&problem, tiling).unwrap();
        let tiles = listed(&schedule);
        check_against_every_score(&problem, tiling, &tiles);
        let forward = Schedule::new(&problem, tiling, Splitting::Always(1)).unwrap();
        assert_eq!(schedule.tiles(), forward.tiles());

        let every_key_tile = problem.sequences().flat_map(|sequence| {
            let tiles = sequence.kv_len().div_ceil(keys);
            (0..problem.kv_heads() * tiles).map(move |n| [sequence.index(), n / tiles, n % tiles])
        });
        let every_key_tile = every_key_tile.filter(|at| problem.is_kv_active(at[1]));
        let items = schedule.items().iter();
        assert!(
            items.map(|item| [item.sequence(), item.kv_head(), item.index()]).eq(every_key_tile)
        );
    }
}

#[test]
fn a_long_band_has_one_run_for_each_key_tile_shared_by_all_heads() {
    let causal = problem(&Options::new().causal(), [2, 4, 2, 1 << 22, 1 << 22]).unwrap();
    let schedule = KeySchedule::new(&causal, Tiling::new(64, 64)).unwrap();
    assert!(schedule.runs().iter().map(|run| run.tiles()).eq((0..1 << 16).map(|n| n..1 << 16)));
}
