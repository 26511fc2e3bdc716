use attn_api::backend::Problem;
use attn_api::expr::{Coords, F32, Slot, Table};
use attn_api::ir::Scalar::{self, Bool, I32};
use attn_api::ir::{BinaryOp, Point, Program, UnaryOp, Varies};
use attn_api::limits::MAX_OPERATIONS;
use attn_api::{Attention, DType, SparseMask, View};

use crate::support::{Options, absent, assert_refused, mask, placeholders, problem};

const SHAPE: [usize; 5] = [2, 4, 2, 3, 5];

/// What `score` becomes in sequence 1, head 3, row 2 and key 1.
fn changed(attention: &Attention<View<'_>>, score: f32) -> f32 {
    let (problem, tensors) = Problem::with_tensors(attention, placeholders(SHAPE)).unwrap();
    let at = Point::new(&problem, problem.sequence(1), 3, 2, 1);
    f32::from_bits(problem.score().unwrap().evaluate(score, &at, &tensors).to_bits())
}

fn value(expression: impl for<'t> FnOnce(Coords<'t>) -> F32<'t>) -> f32 {
    changed(&Options::new().score(|_, at| expression(at)), 0.0)
}

fn traced(change: impl for<'t> FnOnce(F32<'t>, Coords<'t>) -> F32<'t>) -> Program {
    problem(&Options::new().score(change), SHAPE).unwrap().score().unwrap().clone()
}

#[test]
fn coordinates_have_their_documented_values() {
    let digits = value(|at| {
        let all = [
            at.batch(),
            at.head(),
            at.kv_head(),
            at.q(),
            at.row(),
            at.kv(),
            at.q_len(),
            at.kv_len(),
        ];
        all.into_iter().reduce(|sum, digit| sum * 10 + digit).unwrap().to_f32()
    });
    assert_eq!(digits, 13_142_135.0);
}

#[test]
fn integer_operations_are_total() {
    use BinaryOp::*;
    let cases = [
        (Div, -7, 2, -4),
        (Div, 7, -2, -4),
        (Div, -6, 2, -3),
        (Div, 7, 0, 0),
        (Div, i32::MIN, -1, i32::MIN),
        (Rem, -7, 2, 1),
        (Rem, 7, -2, -1),
        (Rem, 7, 0, 0),
        (Rem, i32::MIN, -1, 0),
        (Add, i32::MAX, 1, i32::MIN),
        (Mul, 1 << 16, 1 << 16, 0),
        (Shl, 1, 33, 2),
        (Shr, -8, -31, -4),
    ];
    for (op, a, b, expected) in cases {
        assert_eq!(op.apply(I32(a), I32(b)), I32(expected), "{a} {op:?} {b}");
    }
    assert_eq!(UnaryOp::Abs.apply(I32(i32::MIN)), I32(i32::MIN));
    let to_i32 = |value| UnaryOp::ToI32.apply(Scalar::F32(value));
    assert_eq!([f32::NAN, -1.9, 1e20].map(to_i32), [0, -1, i32::MAX].map(I32));
    assert_eq!(Ne.apply(Scalar::F32(f32::NAN), Scalar::F32(f32::NAN)), Bool(true));
}

#[test]
fn operands_keep_their_order() {
    assert_eq!(value(|at| (10 - at.head()).to_f32() / 2.0), 3.5);
    assert_eq!(value(|at| (1 << at.head()).clamp(0, 5).to_f32()), 5.0);
    assert_eq!(value(|at| at.parameter(1.0).when(at.head().gt(2) & at.kv().ge(1), 2.0)), 1.0);
    assert_eq!(value(|at| at.parameter(1.0).when(at.head().lt(3) | !at.kv().le(1), 2.0)), 2.0);
    assert!(value(|at| at.parameter(f32::NAN).max(1.0).min(2.0)).is_nan());
}

#[test]
fn reads_are_clamped_and_empty_sources_give_zero() {
    let table = Table::new([5.0_f32, 6.0, 7.0]);
    assert_eq!([-9, 1, i32::MAX].map(|n| value(|at| table.at(at.parameter(n)))), [5.0, 6.0, 7.0]);
    assert_eq!(value(|at| Table::<f32>::new([]).at(at.kv())), 0.0);

    let slot = Slot::<i32>::new();
    let reading = Options::new().score(|_, at| slot.at([at.head(), -at.kv()]).to_f32());
    let wide = [1_i64, 2, (1 << 32) + 3, 4];
    assert_eq!(
        changed(&reading.clone().bind(&slot, View::from_slice(&wide, &[2, 2]).unwrap()), 0.0),
        3.0
    );
    assert_eq!(changed(&reading.bind(&slot, absent(DType::I32, &[0, 2])), 1.0), 0.0);
}

#[test]
fn one_slot_can_be_read_for_keys_and_by_index() {
    let (slot, values) = (Slot::<f32>::new(), [0., 1., 2., 3., 4., 5., 6., 7., 8., 9.0_f32]);
    let both =
        Options::new().score(|_, at| slot.for_key(at) * 10.0 + slot.at([at.kv(), at.head()]));
    assert_eq!(changed(&both.bind(&slot, View::from_slice(&values, &[2, 5]).unwrap()), 0.0), 68.0);
}

#[test]
fn score_options_apply_in_the_documented_order() {
    let with_bias = |bias: &[f32], score| {
        let attention = Options::new()
            .score(|s, _| s * 2.0)
            .alibi(&[0.0, 0.0, 0.0, 0.25])
            .bias(View::from_slice(bias, &[]).unwrap())
            .score(|s, _| s.max(-100.0) + 1.0)
            .softcap(4.0)
            .scale(-2.0);
        changed(&attention, score)
    };
    assert_eq!(with_bias(&[8.0], 1.0), (4.0 * (-0.5_f32).tanh() + 8.0 - 0.75) * 2.0 + 1.0);
    assert_eq!(with_bias(&[f32::NEG_INFINITY], f32::NAN), f32::NEG_INFINITY);
}

#[test]
fn unused_work_is_pruned_and_repeated_work_is_shared() {
    let (unused, used) = (Table::new([1.0_f32]), Table::new([2.0_f32]));
    let program = traced(|s, at| {
        let _ = unused.at(at.q() + 7).exp();
        (s + used.at(at.kv())) * (s + used.at(at.kv())) * 3.0
    });
    assert_eq!(program.nodes().len(), 7);
    assert_eq!(program.parameters(), [Scalar::F32(3.0)]);
    assert_eq!(program.tables().len(), 1);
    assert_eq!(program.tables()[0].words(), [2.0_f32.to_bits()]);
}

#[test]
fn numbers_and_tables_never_change_the_nodes() {
    let nodes = |a: f32, b: f32, first: &[f32], second: &[f32]| {
        let [first, second] = [first, second].map(|values| Table::new(values.iter().copied()));
        traced(|s, at| s * a + b + first.at(at.kv()) + second.at(at.kv())).nodes().to_vec()
    };
    let usual = nodes(2.0, 3.0, &[1.0, 2.0], &[3.0]);
    assert_eq!(nodes(1.0, 0.0, &[1.0], &[1.0]), usual);
    assert_eq!(nodes(f32::NAN, f32::NAN, &[], &[]), usual);
    assert_ne!(
        traced(|s, at| s * at.constant(2.0)).nodes(),
        traced(|s, at| s * at.constant(3.0)).nodes()
    );
}

#[test]
fn key_padding_varies_only_by_key() {
    let problem =
        problem(&Options::new().key_padding(absent(DType::Bool, &[2, 5])), SHAPE).unwrap();
    assert_eq!(problem.mask().unwrap().variation().last(), Some(&Varies::ByKey));
    assert_eq!(problem.tensors()[0].shape(), [2, 1, 1, 5]);
}

#[test]
fn expressions_are_accepted_up_to_the_limit() {
    let chain = |attention: Options, steps| attention.score(|s, _| (0..steps).fold(s, |s, _| -s));
    let check = |steps| problem(&chain(Options::new(), steps), SHAPE);
    assert_eq!(check(MAX_OPERATIONS - 1).unwrap().score().unwrap().nodes().len(), MAX_OPERATIONS);
    assert_refused(
        check(MAX_OPERATIONS),
        "operations in an expression is 513, past the limit of 512",
    );
    assert_refused(check(200_000), "past the limit of 512");
    assert_refused(problem(&chain(chain(Options::new(), 300), 300), SHAPE), "past the limit");

    let long = mask(|at| (0..70_000).fold(at.kv().le(at.q()), |all, n| all & at.kv().ne(n)));
    assert_refused(problem(&Options::new().mask(long), SHAPE), "past the limit of 512");
}

#[test]
fn masks_that_double_at_each_step_are_refused_quickly() {
    let first = mask(|at| at.kv().ne(at.q())).not();
    let doubled = (0..100).fold(first, |part, _| part.clone().or(part));
    assert_refused(problem(&Options::new().mask(doubled), SHAPE), "masks and their combinations");
}
