use smallvec::SmallVec;

use super::{BinaryOp, Coord, Op, Program, Scalar, Type, UnaryOp};
use crate::backend::{Problem, Sequence};
use crate::{DType, View};

/// The coordinates of one score.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    sequence: Sequence,
    head: usize,
    kv_head: usize,
    row: usize,
    key: usize,
}

impl Point {
    /// The score of query `row` and `key`, in one query head of one sequence.
    pub fn new(problem: &Problem, sequence: Sequence, head: usize, row: usize, key: usize) -> Self {
        Self { sequence, head, kv_head: head / problem.group_size(), row, key }
    }

    /// The value that an expression sees for a coordinate.
    pub fn get(&self, coord: Coord) -> i32 {
        match coord {
            Coord::Batch => self.sequence.index() as i32,
            Coord::Head => self.head as i32,
            Coord::KvHead => self.kv_head as i32,
            Coord::Q => (self.row as i32).wrapping_add(self.sequence.q_offset()),
            Coord::Row => self.row as i32,
            Coord::Kv => self.key as i32,
            Coord::QLen => self.sequence.q_len() as i32,
            Coord::KvLen => self.sequence.kv_len() as i32,
        }
    }
}

impl Program {
    /// Evaluates the program at one score, slowly. This is the specification of the language.
    ///
    /// # Panics
    ///
    /// If the program reads tensors and `tensors` are not its call's, in host memory.
    pub fn evaluate(&self, score: f32, at: &Point, tensors: &[View<'_>]) -> Scalar {
        let mut values = SmallVec::<[Scalar; 32]>::new();
        for node in &self.nodes {
            let value = |id: super::NodeId| values[id.index()];
            let clamped =
                |id, len: usize| (value(id).to_bits().cast_signed().max(0) as usize).min(len - 1);
            let result = match node.op {
                Op::Score => Scalar::F32(score),
                Op::Coord(coord) => Scalar::I32(at.get(coord)),
                Op::Constant(constant) => constant,
                Op::Parameter(index) => self.parameters[index],
                Op::Table { table, index } => {
                    let words = self.tables[table].words();
                    Scalar::from_bits(node.ty, words[clamped(index, words.len())])
                }
                Op::Load { tensor, index } => {
                    let shape = tensors[tensor].layout().padded_shape();
                    let index = std::array::from_fn(|axis| clamped(index[axis], shape[axis]));
                    load(&tensors[tensor], index, node.ty)
                }
                Op::Unary(op, a) => op.apply(value(a)),
                Op::Binary(op, a, b) => op.apply(value(a), value(b)),
                Op::Select { condition, then, otherwise } => {
                    value(if value(condition) == Scalar::Bool(true) { then } else { otherwise })
                }
            };
            values.push(result);
        }
        values[self.result().index()]
    }
}

fn load(tensor: &View<'_>, index: [usize; 4], ty: Type) -> Scalar {
    let (dtype, bytes) = (tensor.layout().dtype(), tensor.element_bytes(index));
    match (ty, dtype) {
        (Type::I32, DType::I64) => Scalar::I32(bytemuck::pod_read_unaligned::<i64>(bytes) as i32),
        (Type::I32, _) => Scalar::I32(dtype.decode(bytes) as i32),
        (Type::F32, _) => Scalar::F32(dtype.decode(bytes) as f32),
        (Type::Bool, _) => Scalar::Bool(dtype.decode(bytes) != 0.0),
    }
}

impl UnaryOp {
    /// The operation's meaning.
    ///
    /// # Panics
    ///
    /// On a type that the operation does not take. No program holds such a pair.
    pub fn apply(self, value: Scalar) -> Scalar {
        use Scalar::{Bool, F32, I32};
        match (self, value) {
            (Self::Neg, F32(a)) => F32(-a),
            (Self::Neg, I32(a)) => I32(a.wrapping_neg()),
            (Self::Abs, F32(a)) => F32(a.abs()),
            (Self::Abs, I32(a)) => I32(a.wrapping_abs()),
            (Self::Not, I32(a)) => I32(!a),
            (Self::Not, Bool(a)) => Bool(!a),
            (Self::Exp, F32(a)) => F32(a.exp()),
            (Self::Ln, F32(a)) => F32(a.ln()),
            (Self::Tanh, F32(a)) => F32(a.tanh()),
            (Self::Erf, F32(a)) => F32(libm::erff(a)),
            (Self::Sqrt, F32(a)) => F32(a.sqrt()),
            (Self::Floor, F32(a)) => F32(a.floor()),
            (Self::ToF32, I32(a)) => F32(a as f32),
            (Self::ToI32, F32(a)) => I32(a as i32),
            (Self::ToI32, Bool(a)) => I32(a.into()),
            _ => panic!("{self:?} does not take {value:?}"),
        }
    }
}

impl BinaryOp {
    /// The operation's meaning.
    ///
    /// # Panics
    ///
    /// On types that the operation does not take. No program holds such a pair.
    pub fn apply(self, left: Scalar, right: Scalar) -> Scalar {
        use Scalar::{Bool, F32, I32};
        match (self, left, right) {
            (Self::Add, F32(a), F32(b)) => F32(a + b),
            (Self::Sub, F32(a), F32(b)) => F32(a - b),
            (Self::Mul, F32(a), F32(b)) => F32(a * b),
            (Self::Div, F32(a), F32(b)) => F32(a / b),
            (Self::Min | Self::Max, F32(a), F32(b)) if a.is_nan() || b.is_nan() => F32(f32::NAN),
            (Self::Min, F32(a), F32(b)) => F32(a.min(b)),
            (Self::Max, F32(a), F32(b)) => F32(a.max(b)),
            (Self::Add, I32(a), I32(b)) => I32(a.wrapping_add(b)),
            (Self::Sub, I32(a), I32(b)) => I32(a.wrapping_sub(b)),
            (Self::Mul, I32(a), I32(b)) => I32(a.wrapping_mul(b)),
            (Self::Div, I32(a), I32(b)) => I32(floor_div_rem(a, b).0),
            (Self::Rem, I32(a), I32(b)) => I32(floor_div_rem(a, b).1),
            (Self::Min, I32(a), I32(b)) => I32(a.min(b)),
            (Self::Max, I32(a), I32(b)) => I32(a.max(b)),
            (Self::And, I32(a), I32(b)) => I32(a & b),
            (Self::Or, I32(a), I32(b)) => I32(a | b),
            (Self::Xor, I32(a), I32(b)) => I32(a ^ b),
            (Self::Shl, I32(a), I32(b)) => I32(a.wrapping_shl(b.cast_unsigned())),
            (Self::Shr, I32(a), I32(b)) => I32(a.wrapping_shr(b.cast_unsigned())),
            (Self::And, Bool(a), Bool(b)) => Bool(a & b),
            (Self::Or, Bool(a), Bool(b)) => Bool(a | b),
            (Self::Xor, Bool(a), Bool(b)) => Bool(a ^ b),
            (_, F32(a), F32(b)) => Bool(self.compare(a, b)),
            (_, I32(a), I32(b)) => Bool(self.compare(a, b)),
            _ => panic!("{self:?} does not take {left:?} and {right:?}"),
        }
    }

    fn compare<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Lt => a < b,
            Self::Le => a <= b,
            Self::Eq => a == b,
            Self::Ne => a != b,
            _ => panic!("{self:?} does not take floats"),
        }
    }
}

fn floor_div_rem(a: i32, b: i32) -> (i32, i32) {
    if b == 0 {
        return (0, 0);
    }
    let (quotient, remainder) = (a.wrapping_div(b), a.wrapping_rem(b));
    if remainder != 0 && (remainder < 0) != (b < 0) {
        (quotient - 1, remainder + b)
    } else {
        (quotient, remainder)
    }
}
