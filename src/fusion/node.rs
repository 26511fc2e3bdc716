//! The operations that graphs are made of, before and after canonicalising.

use std::ops::Index;

use attn_api::DType;
use attn_api::backend::fusion::Activation;
use attn_api::ir::{BinaryOp, Scalar, Type, UnaryOp};

use super::dim::Dim;
use super::form::Form;

/// A node's place in its graph. A node reads only earlier ones.
pub(super) type Id = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Fold {
    Sum,
    Mean,
    Max,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    Input(usize),
    Constant(usize),
    Scalar(Scalar),
    /// The size itself, as an integer.
    Size(Dim),
    /// Each element's row-major place.
    Position,
    /// Elements of the input, by their row-major places.
    View(Box<Form>),
    /// The input, laid out anew.
    Copy,
    Cast,
    Unary(UnaryOp),
    Binary(BinaryOp),
    Select,
    Activate(Activation),
    /// Of a value and its survivors. The rate is an f32's bits.
    Dropout {
        rate: u32,
        seed: u64,
    },
    /// Along the axes whose bits are set, which stay with size 1.
    Reduce(Fold, u8),
    Matmul,
    /// Rows of a table, by their indices.
    Gather,
    Cat(usize),
    /// A `Cat` of a few pieces that have size 1 along its axis.
    Stack(usize),
}

impl Op {
    /// Whether each element comes from the matching ones of the inputs, which broadcast.
    pub(super) fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(self, Copy | Cast | Unary(_) | Binary(_) | Select | Activate(_) | Dropout { .. })
    }

    pub(super) fn commutes(&self) -> bool {
        use BinaryOp::*;
        matches!(self, Self::Binary(Add | Mul | Min | Max | And | Or | Xor | Eq | Ne))
    }

    /// Whether a kernel makes the value up, and so needs no memory for it.
    pub(super) fn is_virtual(&self) -> bool {
        matches!(self, Self::Scalar(_) | Self::Size(_) | Self::Position)
    }

    /// Whether it takes a kernel to get the value.
    pub(super) fn is_computed(&self) -> bool {
        !self.is_virtual() && !matches!(self, Self::Input(_) | Self::Constant(_) | Self::View(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub(super) op: Op,
    pub(super) inputs: Vec<Id>,
    pub(super) dtype: DType,
    pub(super) shape: Vec<Dim>,
}

impl Node {
    pub(super) fn new(op: Op, inputs: &[Id], dtype: DType, shape: &[Dim]) -> Self {
        Self { op, inputs: inputs.into(), dtype, shape: shape.into() }
    }

    pub(super) fn len(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The type in memory. Kernels write no single bytes, so computed truth values take a word.
    pub(super) fn stored_type(&self) -> DType {
        if self.op.is_computed() && !self.dtype.is_float() { DType::I32 } else { self.dtype }
    }

    pub(super) fn bytes(&self) -> Dim {
        if self.op.is_virtual() { Dim::ZERO } else { self.len() * self.stored_type().size() }
    }
}

/// What a kernel computes a type's values as.
pub(super) fn kind(dtype: DType) -> Type {
    match dtype {
        DType::Bool => Type::Bool,
        float if float.is_float() => Type::F32,
        _ => Type::I32,
    }
}

/// What dropout multiplies its survivors by.
pub(super) fn dropout_factor(rate: u32) -> f64 {
    (1.0 - f64::from(f32::from_bits(rate))).recip()
}

/// Nodes in order, each with the one that its author wrote.
#[derive(Clone, Debug, Default)]
pub(super) struct Nodes {
    pub(super) list: Vec<Node>,
    pub(super) origins: Vec<Id>,
}

impl Index<Id> for Nodes {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.list[id]
    }
}

impl Nodes {
    /// The value itself, or the one that it is a view of. Canonical views are of no other views.
    pub(super) fn source(&self, id: Id) -> Id {
        if matches!(self[id].op, Op::View(_)) { self[id].inputs[0] } else { id }
    }

    /// Where the value's elements lie in its [source](Self::source).
    pub(super) fn layout(&self, id: Id) -> Form {
        match &self[id].op {
            Op::View(form) => **form,
            _ => Form::dense(&self[id].shape),
        }
    }

    /// [`layout`](Self::layout), for the value broadcast to `rank` axes.
    pub(super) fn broadcast_layout(&self, id: Id, rank: usize) -> Form {
        let missing = rank - self[id].shape.len();
        self.layout(id).reordered((0..rank).map(|axis| axis.checked_sub(missing)))
    }

    pub(super) fn float(&self, id: Id) -> Option<f32> {
        match self[self.source(id)].op {
            Op::Scalar(Scalar::F32(value)) => Some(value),
            _ => None,
        }
    }

    /// How often each value that is no view is read by what the outputs need, or is an output.
    pub(super) fn count_readers(&self, outputs: &[Id]) -> Vec<usize> {
        let mut readers = vec![0; self.list.len()];
        outputs.iter().for_each(|&output| readers[self.source(output)] += 1);
        for (id, node) in self.list.iter().enumerate().rev() {
            if readers[id] > 0 {
                node.inputs.iter().for_each(|&input| readers[self.source(input)] += 1);
            }
        }
        readers
    }

    /// A member, other than `result`, that something outside `members` reads too.
    pub(super) fn leak(&self, members: &[Id], result: Id, readers: &[usize]) -> Option<Id> {
        let reads = members.iter().flat_map(|&member| &self[member].inputs);
        let reads: Vec<Id> = reads.map(|&input| self.source(input)).collect();
        let inside = |member: Id| reads.iter().filter(|&&read| read == member).count();
        members.iter().copied().find(|&member| member != result && inside(member) < readers[member])
    }
}
