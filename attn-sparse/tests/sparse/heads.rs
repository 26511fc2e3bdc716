//! Head tables and their solver, which need no backend.

use attn_api::backend::Problem;
use attn_api::{Attention, DType, Layout, Result, Tensors, View, ViewMut};
use attn_sparse::Pattern;
use attn_sparse::heads::{Calibration, HeadErrors, HeadMode, HeadTable, Measure, Solver, Workload};
use attn_sparse::schedule::{Schedule, Splitting, Tiling};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const MODES: [HeadMode; 4] =
    [HeadMode::Full, HeadMode::window(4, 300), HeadMode::window(0, 50), HeadMode::Off];

fn tensors([heads, kv_heads]: [usize; 2], rows: usize, keys: usize) -> Result<Tensors<'static>> {
    let q = Layout::new(DType::F32, &[1, heads, rows, 1])?;
    let k = View::placeholder(Layout::new(DType::F32, &[1, kv_heads, keys, 1])?);
    Ok(Tensors::new(View::placeholder(q), k, k, ViewMut::placeholder(q)?))
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_mode_s_cost_is_the_share_of_scores_that_its_mask_keeps() -> Result<()> {
    for (first, window) in [(0, 0), (4, 10), (30, 3), (39, 39), (100, 0), (2, usize::MAX)] {
        let table = HeadTable::from_rows(&[[HeadMode::window(first, window)]])?;
        let workloads = [
            (Workload::Causal(40), Attention::new().causal(), 40, 820.0),
            (Workload::Bidirectional(40), Attention::new(), 40, 1600.0),
            (Workload::Decode(40), Attention::new(), 1, 40.0),
        ];
        for (workload, attention, rows, all) in workloads {
            let kept =
                Pattern::new(&table.apply(0, attention)?, tensors([1, 1], rows, 40)?)?.kept();
            assert!(
                (table.cost(workload) - kept as f64 / all).abs() < 1e-12,
                "{table} {workload:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn windowed_heads_skip_tiles_in_decode() -> Result<()> {
    let table: HeadTable = "4+100 off full 4+100 off off".parse()?;
    let problem =
        Problem::new(&table.apply(0, Attention::new().causal())?, tensors([6, 3], 1, 6400)?)?;
    let schedule = Schedule::new(&problem, Tiling::folded(16, 64, &problem), Splitting::Always(1))?;
    assert_eq!(Vec::from_iter(schedule.items().iter().map(|item| item.tiles())), [3, 100]);
    assert_refused(
        Problem::new(&table.apply(0, Attention::new())?, tensors([3, 3], 1, 9)?),
        "heads",
    );
    Ok(())
}

#[test]
fn tables_are_built_and_combined() -> Result<()> {
    let (a, b): (HeadTable, HeadTable) =
        ("full off 4+8 \n 1+2 off full".parse()?, "2+2 off 2+9 \n off full full".parse()?);
    assert_eq!(a.union(&b)?.to_string(), "full off 4+9\n1+2 full full\n");
    assert_eq!(a.intersection(&b)?.to_string(), "2+2 off 2+8\noff off full\n");
    assert_eq!(a.difference(&b)?.to_string(), "off off off\n1+2 off off\n");
    assert_eq!(a.complement(), HeadTable::keeping(2, 3, [(0, 1), (1, 1)], HeadMode::Off)?);
    assert!(a.intersection(&b)?.is_subset(&a)? && !a.is_subset(&b)?);

    assert_eq!("\u{feff}Full, OFF, 4+8\r\n\r\n1+2\toff full\r\n".parse::<HeadTable>()?, a);

    let shuffled = a.clone().shuffled(1);
    assert_ne!(shuffled, a);
    assert!((shuffled.cost(Workload::Causal(99)) - a.cost(Workload::Causal(99))).abs() < 1e-12);
    assert_refused(a.union(&HeadTable::full(3, 2)?), "[2, 3] layers and heads");
    assert_refused(a.row(2), "2 is not among the model's 2");
    assert_refused(a.with(0, 3, HeadMode::Off), "invalid head");
    assert_refused(HeadTable::full(usize::MAX, 2), "past the limit");
    assert_refused("".parse::<HeadTable>(), "hold no head");
    Ok(())
}

#[test]
fn the_solver_meets_its_bounds_and_no_cheaper_table_is_better() -> Result<()> {
    let (mut rng, workload) = (SmallRng::seed_from_u64(3), Workload::Causal(1000));
    for _ in 0..10 {
        let values: [[f64; 4]; 3] = std::array::from_fn(|_| rng.random());
        let add = |errors: HeadErrors, n: usize| {
            errors.with(MODES[n + 1], |layer, head| values[n][2 * layer + head])
        };
        let errors = (0..3).try_fold(HeadErrors::new(2, 2)?, add)?;
        let every = (0..256).map(|n| {
            HeadTable::from_fn(2, 2, |layer, head| MODES[n >> (4 * layer + 2 * head) & 3])
        });
        let every = every.collect::<Result<Vec<_>>>()?;

        let (solver, share) = (Solver::new(&errors, workload), rng.random());
        let table = solver.within_budget(share)?;
        assert!(table.cost(workload) <= share && table.cost(workload) >= share - 0.25);
        for other in every.iter().filter(|other| other.cost(workload) <= table.cost(workload)) {
            assert!(errors.total(other)? >= errors.total(&table)? - 1e-12, "{other} beats {table}");
        }
        let bound = errors.total(&table)? + 1e-9;
        let bounded = solver.within_error(bound)?;
        assert!(errors.total(&bounded)? <= bound && bounded.cost(workload) <= table.cost(workload));
        assert!(
            solver.clone().by_group(2).within_budget(share)?.rows().all(|row| row[0] == row[1])
        );
        assert_eq!(solver.within_budget(1.0)?, HeadTable::full(2, 2)?);

        assert_refused(solver.within_budget(f64::NAN), "not a share");
        assert_refused(solver.by_group(0).within_budget(0.5), "does not divide");
        let active = errors.without(HeadMode::Off);
        assert_refused(Solver::new(&active, workload).within_budget(0.01), "the cheapest modes");
    }
    Ok(())
}

#[test]
fn a_calibration_gives_each_measure_as_defined() -> Result<()> {
    let (window, shape) = (HeadMode::window(1, 1), [1, 2, 2, 2]);
    let mut calibration = Calibration::new(1, 2, &[window])?;
    assert_refused(calibration.errors(Measure::OutputNorm), "layer 0 has no sample");

    let exact = [1.0, 0.0, 0.0, 3.0, 2.0, 0.0, 0.0, 0.0];
    calibration.record_outputs(0, shape, &exact, &[[1.0, 0.0, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0]])?;
    assert_refused(calibration.record_outputs(0, shape, &exact, &[[f32::NAN; 8]]), "gave NaN");
    assert_refused(calibration.record_gradient(0, [2, 1, 2, 2], &exact, &exact), "has 2 heads");
    assert_refused(calibration.record_gradient(0, [1, 2, 2, 0], &[], &[]), "has no features");
    assert_eq!(calibration.importance(Measure::OutputNorm)?, [[5.0, 2.0]]);
    assert_eq!(calibration.window_errors(window)?, [[0.1, 1.0]]);
    assert_refused(calibration.window_errors(HeadMode::Full), "`full` is not among");

    calibration.record_gradient(0, shape, &exact, &[2.0, 9.0, 9.0, -1.0, 0.5, 9.0, 9.0, 9.0])?;
    assert_eq!(calibration.importance(Measure::GateGradient)?, [[6.5, 0.5]]);
    calibration.ablate(|table| -> Result<f64> {
        Ok(table
            .row(0)?
            .iter()
            .position(|mode| !mode.is_active())
            .map_or(3.0, |head| [7.0, 2.0][head]))
    })?;
    assert_eq!(calibration.importance(Measure::Ablation)?, [[4.0, 0.0]]);
    assert_eq!(calibration.errors(Measure::Ablation)?.total(&"1+1 off".parse()?)?, 0.4);
    Ok(())
}
