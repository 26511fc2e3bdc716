use std::hash::{Hash, Hasher};

/// The type of a node's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// A single-precision float.
    F32,
    /// A wrapping 32-bit integer.
    I32,
    /// A truth value.
    Bool,
}

/// One value. Scalars are equal when their types and bits are.
#[derive(Clone, Copy, Debug)]
pub enum Scalar {
    /// A float.
    F32(f32),
    /// An integer.
    I32(i32),
    /// A truth value.
    Bool(bool),
}

impl Scalar {
    pub(crate) fn zero(ty: Type) -> Self {
        Self::from_bits(ty, 0)
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    pub fn from_bits(ty: Type, bits: u32) -> Self {
        match ty {
            Type::F32 => Self::F32(f32::from_bits(bits)),
            Type::I32 => Self::I32(bits.cast_signed()),
            Type::Bool => Self::Bool(bits != 0),
        }
    }

    /// The value as a word; true is 1.
    pub fn to_bits(self) -> u32 {
        match self {
            Self::F32(value) => value.to_bits(),
            Self::I32(value) => value.cast_unsigned(),
            Self::Bool(value) => value.into(),
        }
    }

    /// The nearest float; true is 1.
    pub fn to_f32(self) -> f32 {
        match self {
            Self::F32(value) => value,
            Self::I32(value) => value as f32,
            Self::Bool(value) => u8::from(value).into(),
        }
    }

    /// Whether it is the truth value true, as a mask's result is for a kept key.
    pub fn is_true(self) -> bool {
        self == Self::Bool(true)
    }

    /// The value's type.
    pub fn ty(self) -> Type {
        match self {
            Self::F32(_) => Type::F32,
            Self::I32(_) => Type::I32,
            Self::Bool(_) => Type::Bool,
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        (self.ty(), self.to_bits()) == (other.ty(), other.to_bits())
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.ty(), self.to_bits()).hash(state);
    }
}

/// A node's place in its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub(crate) u16);

impl NodeId {
    /// The index into [`Program::nodes`](super::Program::nodes).
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A coordinate, with the meaning of its method on [`Coords`](crate::expr::Coords).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Coord {
    /// The sequence.
    Batch,
    /// The query head.
    Head,
    /// The key and value head.
    KvHead,
    /// The query's position.
    Q,
    /// The query's index.
    Row,
    /// The key's index.
    Kv,
    /// The sequence's number of queries.
    QLen,
    /// The sequence's number of keys.
    KvLen,
}

/// An operation on one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UnaryOp {
    /// Negates a number.
    Neg,
    /// A number's absolute value.
    Abs,
    /// Inverts a truth value, or an integer's bits.
    Not,
    /// e to a float's power.
    Exp,
    /// A float's natural logarithm.
    Ln,
    /// A float's hyperbolic tangent.
    Tanh,
    /// A float's error function.
    Erf,
    /// A float's square root.
    Sqrt,
    /// Rounds a float down.
    Floor,
    /// An integer's nearest float.
    ToF32,
    /// A float rounded toward zero, saturating, with 0 for NaN; or a truth value as 0 or 1.
    ToI32,
}

/// An operation on two values of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BinaryOp {
    /// The sum.
    Add,
    /// The difference.
    Sub,
    /// The product.
    Mul,
    /// The quotient. Integers round down, and give 0 for a zero divisor.
    Div,
    /// The integer remainder, with the divisor's sign, or 0 for a zero divisor.
    Rem,
    /// The smaller number, or a NaN from either side.
    Min,
    /// The larger number, or a NaN from either side.
    Max,
    /// And, of truth values or of bits.
    And,
    /// Or, of truth values or of bits.
    Or,
    /// Exclusive or, of truth values or of bits.
    Xor,
    /// Shifts left by the low five bits of the count.
    Shl,
    /// Shifts right by the low five bits of the count, keeping the sign.
    Shr,
    /// Less than.
    Lt,
    /// Less than or equal.
    Le,
    /// Equal.
    Eq,
    /// Not equal, which a NaN is to everything.
    Ne,
}

/// What a node computes. A backend refuses an operation that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The scaled score.
    Score,
    /// A coordinate.
    Coord(Coord),
    /// A value that is part of the program's structure.
    Constant(Scalar),
    /// An entry of [`Program::parameters`](super::Program::parameters).
    Parameter(usize),
    /// A clamped read of a table, which is never empty.
    Table {
        /// The index into [`Program::tables`](super::Program::tables).
        table: usize,
        /// The entry to read.
        index: NodeId,
    },
    /// A read of a tensor, which is never empty, with each index clamped into its axis.
    Load {
        /// The index into [`Call::tensors`](crate::backend::Call::tensors).
        tensor: usize,
        /// One index for each axis.
        index: [NodeId; 4],
    },
    /// An operation on one value.
    Unary(UnaryOp, NodeId),
    /// An operation on two values.
    Binary(BinaryOp, NodeId, NodeId),
    /// One of two values of the same type.
    Select {
        /// Which one.
        condition: NodeId,
        /// The value where the condition holds.
        then: NodeId,
        /// The value elsewhere.
        otherwise: NodeId,
    },
}

impl Op {
    /// The nodes that this one reads, in order.
    pub fn inputs(self) -> impl Iterator<Item = NodeId> {
        let mut inputs = smallvec::SmallVec::<[NodeId; 4]>::new();
        self.map_inputs(|input| {
            inputs.push(input);
            input
        });
        inputs.into_iter()
    }

    pub(crate) fn map_inputs(self, mut map: impl FnMut(NodeId) -> NodeId) -> Self {
        match self {
            Self::Score | Self::Coord(_) | Self::Constant(_) | Self::Parameter(_) => self,
            Self::Table { table, index } => Self::Table { table, index: map(index) },
            Self::Load { tensor, index } => Self::Load { tensor, index: index.map(map) },
            Self::Unary(op, a) => Self::Unary(op, map(a)),
            Self::Binary(op, a, b) => Self::Binary(op, map(a), map(b)),
            Self::Select { condition, then, otherwise } => {
                let [condition, then, otherwise] = [condition, then, otherwise].map(map);
                Self::Select { condition, then, otherwise }
            }
        }
    }
}

/// One step of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub(crate) op: Op,
    pub(crate) ty: Type,
}

impl Node {
    /// What it computes.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The type of its value.
    pub fn ty(&self) -> Type {
        self.ty
    }
}
