//! The checks that stand between a fused job and an unchecked kernel.

use std::collections::BTreeSet;

use attn_api::backend::fusion::{
    Access, Activation, Draft, Job, Program, Reduction, Step, part_of,
};
use attn_api::ir::{BinaryOp, Type};
use attn_api::{DType, Layout, Result, View};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn flat(len: usize) -> View<'static> {
    View::placeholder(Layout::new(DType::F32, &[len]).unwrap())
}

fn copying(writes: usize) -> Program {
    let mut program = Program::new();
    let value = program.push(Step::Read(0, Type::F32)).unwrap();
    (0..writes).for_each(|_| program.write(value).unwrap());
    program
}

fn elements(layout: Layout) -> BTreeSet<usize> {
    let axes = layout.shape().iter().zip(layout.strides());
    axes.fold([layout.offset()].into(), |all: BTreeSet<usize>, (&size, &stride)| {
        all.iter().flat_map(|at| (0..size).map(move |i| at + i * stride as usize)).collect()
    })
}

#[test]
fn a_part_never_reaches_a_gap() {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut layout = |sizes: usize, offsets: usize| {
        let shape = [0; 3].map(|_| rng.random_range(1..sizes));
        let strides = [0; 3].map(|_| rng.random_range(0..12) as isize);
        Layout::strided(DType::F32, &shape, &strides, rng.random_range(0..offsets)).unwrap()
    };
    let mut accepted = 0;
    for _ in 0..5000 {
        let (whole, part) = (layout(6, 3), layout(3, 9));
        if let Ok(view) = part_of(View::placeholder(whole), part) {
            assert!(elements(view.layout()).is_subset(&elements(whole)), "{part:?} {whole:?}");
            accepted += 1;
        }
    }
    assert!(accepted > 300, "{accepted}");
}

#[test]
fn accesses_stay_inside_and_writes_stay_apart() {
    let check = |read: usize, writes: &[(usize, [usize; 2])]| {
        Draft::new(copying(writes.len()), &[3, 4])
            .reads([Access::new(0, read, &[4, 1])])
            .writes(writes.iter().map(|(offset, strides)| Access::new(0, *offset, strides)))
            .check(&[flat(12)], &[flat(24)])
            .is_ok()
    };
    assert!(check(0, &[(0, [8, 1]), (4, [8, 1])]) && check(0, &[(0, [8, 2]), (1, [8, 2])]));
    assert!(!check(1, &[(0, [4, 1])]) && !check(0, &[(13, [4, 1])]));
    assert!(!check(0, &[(0, [8, 1]), (3, [8, 1])]) && !check(0, &[(0, [4, 1]); 2]));
    assert!(!check(0, &[(0, [1, 0])]) && !check(0, &[(0, [usize::MAX, 1])]));
}

#[test]
fn ill_typed_steps_are_refused() {
    let mut program = Program::new();
    let [float, integer] =
        [Type::F32, Type::I32].map(|ty| program.push(Step::Read(0, ty)).unwrap());
    assert!(program.push(Step::Binary(BinaryOp::Add, float, integer)).is_err());
    assert!(program.push(Step::Reduce(Reduction::Sum, integer)).is_err());
    assert!(Program::new().push(Step::Activate(Activation::Relu, float)).is_err());
}

fn biased_product(batch: usize, len: usize) -> Result<Job> {
    let mut program = Program::new();
    let (product, bias) = (program.push(Step::Product)?, program.push(Step::Read(0, Type::F32))?);
    let sum = program.push(Step::Binary(BinaryOp::Add, product, bias))?;
    let result = program.push(Step::Activate(Activation::Gelu, sum))?;
    program.write(result)?;
    let left = Access::new(0, 0, &[len * 8, 8, 0]).with_depth(8, 1);
    Draft::new(program, &[batch, len, 16])
        .varying([Some(1), Some(1), None])
        .factors(left, Access::new(1, 0, &[0, 0, 8]).with_depth(8, 1))
        .reads([Access::new(2, 0, &[0, 0, 1])])
        .writes([Access::new(0, 0, &[len * 16, 16, 1])])
        .check(&[flat(batch * len * 8), flat(128), flat(16)], &[flat(batch * len * 16)])
}

#[test]
fn batches_join_a_product_s_rows_and_sizes_leave_its_signature() {
    let [small, large] = [(1, 1), (3, 7)].map(|(batch, len)| biased_product(batch, len).unwrap());
    assert_eq!(large.shape(), [21, 16]);
    assert_eq!(small.signature(), large.signature());
    let linear = large.linear().unwrap();
    assert_eq!((linear.bias, linear.activation), (Some(0), Some(Activation::Gelu)));
}
