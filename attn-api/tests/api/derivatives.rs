use attn_api::backend::BackwardProblem;
use attn_api::expr::{Coords, F32, Slot};
use attn_api::ir::{Point, Program};
use attn_api::{DType, View};

use crate::backward::gradients;
use crate::support::{Options, absent, absent_mut};

type Change = for<'t> fn(F32<'t>, Coords<'t>) -> F32<'t>;

/// The bits of a program's value at sequence 1, head 0, row 2 and key 3.
fn bits(program: &Program, problem: &BackwardProblem, score: f32, tensors: &[View<'_>]) -> u32 {
    program.evaluate(score, &Point::new(problem, problem.sequence(1), 0, 2, 3), tensors).to_bits()
}

#[test]
fn slopes_match_finite_differences() {
    let changes: [Change; 13] = [
        |s, _| -s * s + 3.0 - s,
        |s, _| (s * 0.5).tanh() * 2.0 + (s * 0.7).erf(),
        |s, _| s.exp() / (s * s + 1.0),
        |s, _| 1.0 / s + (s * 2.0).exp(),
        |s, _| (s.abs() + 1.0).ln(),
        |s, _| s.max(0.0).sqrt(),
        |s, _| s.ln().when(s.gt(0.0), s * 3.0),
        |s, _| s.clamp(-1.0, 1.0),
        |s, _| (s * s).min(s + 0.5),
        |s, _| s.floor() * s + s.to_i32().to_f32(),
        |s, at| s * at.kv().to_f32(),
        |_, at| at.kv().to_f32(),
        |s, _| (0..100).fold(s, |s, _| (s * s + 1.0).sqrt()),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let problem = BackwardProblem::new(&Options::new().score(change), gradients()).unwrap();
        let value = |program: Option<&Program>, score| {
            f32::from_bits(bits(program.unwrap(), &problem, score, &[]))
        };
        assert_eq!(problem.slope().unwrap().parameters(), problem.score().unwrap().parameters());
        for x in [-1.7, -0.6, 0.4, 1.3] {
            let expected =
                (value(problem.score(), x + 0.005) - value(problem.score(), x - 0.005)) / 0.01;
            let slope = value(problem.slope(), x);
            let allowed = 2e-3 * expected.abs().max(1.0);
            assert!((slope - expected).abs() < allowed, "{number} at {x}: {slope}, not {expected}");
        }
    }
}

#[test]
fn a_bias_and_alibi_need_no_slope() {
    let attention = Options::new().alibi(&[0.5]).bias(absent(DType::F16, &[3, 5]));
    let wanted = || gradients().d_bias(absent_mut(DType::F16, &[3, 5]));
    let problem = BackwardProblem::new(&attention, wanted()).unwrap();
    let [load] = problem.loads() else { panic!("{problem:?}") };
    assert!(problem.slope().is_none() && load.slope().is_none() && load.is_per_score());

    let capped = BackwardProblem::new(&attention.softcap(2.0), wanted()).unwrap();
    assert!(capped.slope().is_some() && capped.loads()[0].slope().is_none());
}

#[test]
fn each_load_has_its_own_slope_and_indices_into_one_output() {
    let slot = Slot::<f32>::new();
    let values: Vec<f32> = (0..10).map(|n| n as f32).collect();
    let table = View::from_slice(&values, &[2, 5]).unwrap();
    let attention = Options::new()
        .score(|s, at| s * slot.for_key(at) * slot.at([at.head(), at.row() + 2]))
        .bind(&slot, View::placeholder(table.layout()));
    let wanted = gradients().d_slot(&slot, absent_mut(DType::F32, &[2, 5]));
    let problem = BackwardProblem::new(&attention, wanted).unwrap();
    let tensors = [[2, 1, 1, 5], [1, 1, 2, 5]].map(|s| View::from_slice(&values, &s).unwrap());
    let found = problem.loads().iter().map(|load| {
        let value = |program| bits(program, &problem, 0.5, &tensors);
        let [.., row, column] = load.index().each_ref().map(value);
        (
            load.output(),
            load.is_per_score(),
            [row, column],
            f32::from_bits(value(load.slope().unwrap())),
        )
    });
    assert_eq!(found.collect::<Vec<_>>(), [(0, false, [1, 3], 2.0), (0, false, [0, 4], 4.0)]);
}
