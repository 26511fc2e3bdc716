//! Expressions as a device evaluates them, for both passes.

use attn_api::View;
use attn_api::backend::Problem;
use attn_api::ir::{BinaryOp, Op, Point, Program, Scalar, UnaryOp};

use super::arithmetic::off_by;
use super::{Arithmetic, Fault::*, Kernel};

impl Kernel {
    /// What dropout multiplies a weight by.
    pub fn dropout(&self, problem: &Problem, at: &Point) -> f32 {
        let Some(dropout) = problem.dropout() else { return 1.0 };
        if dropout.keep().evaluate(0.0, at, &[]) == Scalar::Bool(true) {
            dropout.factor()
        } else {
            0.0
        }
    }

    /// [`Program::evaluate`], with functions that are off by a few units in the last place.
    pub fn evaluate(
        &self,
        program: &Program,
        score: f32,
        at: &Point,
        tensors: &[View<'_>],
    ) -> Scalar {
        let is_exact = self.arithmetic == Arithmetic::Scalar
            && !self.has(TanhOverflows)
            && !self.has(TruncatesDivision);
        if is_exact || program.reads_tensors() {
            return program.evaluate(score, at, tensors);
        }
        let mut values: Vec<Scalar> = Vec::with_capacity(program.nodes().len());
        for node in program.nodes() {
            let value = |id: attn_api::ir::NodeId| values[id.index()];
            values.push(match node.op() {
                Op::Score => Scalar::F32(score),
                Op::Coord(coord) => Scalar::I32(at.get(coord)),
                Op::Constant(constant) => constant,
                Op::Parameter(index) => program.parameters()[index],
                Op::Table { table, index } => {
                    let words = program.tables()[table].words();
                    let index = value(index).to_bits().cast_signed().max(0) as usize;
                    Scalar::from_bits(node.ty(), words[index.min(words.len() - 1)])
                }
                Op::Unary(op, a) => self.unary(op, value(a)),
                Op::Binary(op, a, b) => match (op, value(a), value(b)) {
                    (BinaryOp::Div, Scalar::I32(a), Scalar::I32(b))
                        if self.has(TruncatesDivision) =>
                    {
                        Scalar::I32(a.checked_div(b).unwrap_or(0))
                    }
                    (_, a, b) => op.apply(a, b),
                },
                Op::Select { condition, then, otherwise } => {
                    value(if value(condition) == Scalar::Bool(true) { then } else { otherwise })
                }
                op => unreachable!("{op:?} reads a tensor"),
            });
        }
        values[values.len() - 1]
    }

    fn unary(&self, op: UnaryOp, input: Scalar) -> Scalar {
        match (op, input, op.apply(input)) {
            (UnaryOp::Tanh, Scalar::F32(x), _) if self.has(TanhOverflows) => {
                Scalar::F32((2.0 * x).exp_m1() / ((2.0 * x).exp() + 1.0))
            }
            (UnaryOp::Tanh | UnaryOp::Exp | UnaryOp::Ln | UnaryOp::Sqrt, _, Scalar::F32(exact)) => {
                Scalar::F32(off_by(4, exact))
            }
            (.., exact) => exact,
        }
    }
}
