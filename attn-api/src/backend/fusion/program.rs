use smallvec::{SmallVec, smallvec};

use super::{MAX_STEPS, MAX_WRITES, invalid};
use crate::ir::{BinaryOp, NodeId, Scalar, Type, UnaryOp, snake_case};
use crate::{DType, Result, limits};

/// How a row's floats become one. A NaN in the row is the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum, in f32 and in any order that is the same on every run.
    Sum,
    /// The largest.
    Max,
}

/// A function that libraries and kernels do better whole than in parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`.
    Gelu,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    GeluTanh,
    /// `x / (1 + exp(-x))`.
    Silu,
}

impl Activation {
    /// The function's meaning. A kernel is within a few units in the last place of `x`.
    pub fn apply(self, x: f64) -> f64 {
        use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
        match self {
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu => x,
            Self::Gelu => x / 2.0 * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            Self::GeluTanh => {
                x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
            }
            Self::Silu => x / (1.0 + (-x).exp()),
        }
    }
}

/// One value of a [`Program`]. Types and arithmetic are those of the [`ir`](crate::ir).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// This point's element of one of [`Job::reads`](super::Job::reads). Floats widen to f32, and
    /// i64 wraps to i32.
    Read(usize, Type),
    /// A read of floats that also goes along its [`depth`](super::Access::depth), to an integer
    /// index that is clamped into that axis.
    Gather(usize, NodeId),
    /// This point's element of the product of [`Job::factors`](super::Job::factors), in f32.
    Product,
    /// A value that is part of the structure.
    Constant(Scalar),
    /// An entry of [`Job::parameters`](super::Job::parameters).
    Parameter(usize, Type),
    /// An operation on one value.
    Unary(UnaryOp, NodeId),
    /// An operation on two values.
    Binary(BinaryOp, NodeId, NodeId),
    /// The second value where the first holds, and the third elsewhere.
    Select(NodeId, NodeId, NodeId),
    /// An activation of a float.
    Activate(Activation, NodeId),
    /// A float rounded to f16 or bf16, ties to even, and widened again.
    Round(DType, NodeId),
    /// One float from all of this point's row.
    Reduce(Reduction, NodeId),
}

impl Step {
    /// The steps that this one reads, in order.
    pub fn inputs(self) -> impl Iterator<Item = NodeId> {
        let inputs: SmallVec<[NodeId; 3]> = match self {
            Self::Read(..) | Self::Product | Self::Constant(_) | Self::Parameter(..) => smallvec![],
            Self::Gather(_, a) | Self::Unary(_, a) | Self::Activate(_, a) => smallvec![a],
            Self::Round(_, a) | Self::Reduce(_, a) => smallvec![a],
            Self::Binary(_, a, b) => smallvec![a, b],
            Self::Select(a, b, c) => smallvec![a, b, c],
        };
        inputs.into_iter()
    }
}

/// Well-typed steps, of which each reads only earlier ones, and the values to write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    pub(super) steps: Vec<Step>,
    types: Vec<Type>,
    results: Vec<NodeId>,
}

impl Program {
    /// A program with no steps.
    #[doc(hidden)]
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a step, or finds an equal one.
    #[doc(hidden)]
    pub fn push(&mut self, step: Step) -> Result<NodeId> {
        if let Some(known) = self.steps.iter().position(|&known| known == step) {
            return Ok(NodeId(known as u16));
        }
        limits::check("the number of steps in a fused program", self.steps.len() + 1, MAX_STEPS)?;
        let ty = self.type_of(step);
        self.types.push(ty.ok_or_else(|| invalid(format!("{step:?} does not take its inputs")))?);
        self.steps.push(step);
        Ok(NodeId(self.steps.len() as u16 - 1))
    }

    /// Makes a float or an integer the value of the job's next write.
    #[doc(hidden)]
    pub fn write(&mut self, value: NodeId) -> Result<()> {
        limits::check("the number of writes in a fused job", self.results.len() + 1, MAX_WRITES)?;
        if !matches!(self.types.get(value.index()), Some(Type::F32 | Type::I32)) {
            return Err(invalid(format!("step {} is no float or integer", value.index())));
        }
        self.results.push(value);
        Ok(())
    }

    fn type_of(&self, step: Step) -> Option<Type> {
        use Type::{Bool, F32, I32};
        use {BinaryOp::*, UnaryOp::*};
        let inputs = step.inputs().map(|input| self.types.get(input.index()).copied());
        let inputs: SmallVec<[Type; 3]> = inputs.collect::<Option<_>>()?;
        Some(match (step, &inputs[..]) {
            (Step::Read(_, ty) | Step::Parameter(_, ty), _) => ty,
            (Step::Constant(value), _) => value.ty(),
            (Step::Product, _) | (Step::Gather(..) | Step::Unary(ToF32, _), [I32]) => F32,
            (Step::Activate(..) | Step::Reduce(..), [F32]) => F32,
            (Step::Round(DType::F16 | DType::BF16, _), [F32]) => F32,
            (Step::Unary(Exp | Ln | Tanh | Erf | Sqrt | Floor, _), [F32]) => F32,
            (Step::Unary(Neg | Abs, _), &[ty @ (F32 | I32)]) => ty,
            (Step::Unary(Not, _), &[ty @ (I32 | Bool)]) => ty,
            (Step::Unary(ToI32, _), [F32 | Bool]) => I32,
            (Step::Select(..), &[Bool, a, b]) if a == b => a,
            (Step::Binary(op, ..), &[a, b]) if a == b => match (op, a) {
                (Add | Sub | Mul | Div | Min | Max, F32 | I32) => a,
                (Rem | Shl | Shr, I32) | (And | Or | Xor, I32 | Bool) => a,
                (Lt | Le | Eq | Ne, F32 | I32) => Bool,
                _ => return None,
            },
            _ => return None,
        })
    }

    /// The steps, in order. [`NodeId::index`] counts them.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The type of each step.
    pub fn types(&self) -> &[Type] {
        &self.types
    }

    /// The value of each of [`Job::writes`](super::Job::writes).
    pub fn results(&self) -> &[NodeId] {
        &self.results
    }

    /// For each step, how many passes over a row must end before its value is known. Reductions
    /// of one stage can share a pass.
    pub fn stages(&self) -> Vec<usize> {
        let mut stages: Vec<usize> = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let latest = step.inputs().map(|input| stages[input.index()]).max().unwrap_or(0);
            stages.push(latest + usize::from(matches!(step, Step::Reduce(..))));
        }
        stages
    }

    /// The function that computes a step from its [`inputs`](Step::inputs), named as a
    /// [`Dialect`](crate::ir::Dialect)'s are: `op_add_f32`, `op_select_i32`, `op_gelutanh_f32`,
    /// `op_round_bf16`. Leaves, gathers and reductions have none.
    #[doc(hidden)]
    pub fn function(&self, step: Step) -> Option<String> {
        let (name, input) = match step {
            Step::Unary(op, a) => (snake_case(op), a),
            Step::Binary(op, a, _) => (snake_case(op), a),
            Step::Activate(activation, a) => (format!("{activation:?}"), a),
            Step::Select(_, a, _) => ("select".into(), a),
            Step::Round(dtype, _) => return Some(format!("op_round_{dtype}")),
            _ => return None,
        };
        Some(format!("op_{name}_{:?}", self.types.get(input.index())?).to_lowercase())
    }
}
