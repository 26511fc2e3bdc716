//! Symbolic differentiation. It runs forward, so that a branch which is not taken never turns its
//! infinite slope into a NaN.

use super::{BinaryOp, Node, NodeId, Op, Program, Scalar, Type, UnaryOp};

/// A node's derivative. The two trivial ones stay symbolic, so that they cost nothing.
#[derive(Clone, Copy, PartialEq)]
enum Slope {
    Zero,
    One,
    Of(NodeId),
}

impl Program {
    /// The derivative of a score change by the value of one of its nodes, or `None` if it is 1
    /// wherever the result is not `-inf`.
    pub(crate) fn derivative(&self, by: Option<NodeId>) -> Option<Self> {
        let mut builder = Builder { nodes: self.nodes.clone() };
        let mut slopes = Vec::with_capacity(self.nodes.len());
        for (index, node) in self.nodes.iter().enumerate() {
            let id = NodeId(index as u16);
            let is_flat = node.op.inputs().all(|input| slopes[input.index()] == Slope::Zero);
            let slope = if Some(id) == by {
                Slope::One
            } else if is_flat || node.ty != Type::F32 {
                Slope::Zero
            } else {
                builder.slope(id, &slopes)
            };
            slopes.push(slope);
        }
        let slope = slopes[self.visible_result().index()];
        (slope != Slope::One).then(|| {
            let result = builder.node(slope);
            Self { nodes: builder.nodes, ..self.clone() }.part(result)
        })
    }

    /// The result, looking through a last step that only passes on a bias of `-inf`.
    fn visible_result(&self) -> NodeId {
        let op = |id: NodeId| self.nodes[id.index()].op;
        let hidden = Op::Constant(Scalar::F32(f32::NEG_INFINITY));
        let Op::Select { condition, then, otherwise } = op(self.result()) else {
            return self.result();
        };
        match op(condition) {
            Op::Binary(BinaryOp::Ne, a, b) if a == otherwise && op(b) == hidden => then,
            _ => self.result(),
        }
    }
}

/// Adds nodes past the limit on traced operations, but only about ten for each of those.
struct Builder {
    nodes: Vec<Node>,
}

impl Builder {
    fn slope(&mut self, id: NodeId, slopes: &[Slope]) -> Slope {
        let of = |input: NodeId| slopes[input.index()];
        match self.nodes[id.index()].op {
            Op::Unary(op, a) => self.unary(op, id, a, of(a)),
            Op::Binary(op, a, b) => self.binary(op, id, [a, b], [of(a), of(b)]),
            Op::Select { condition, then, otherwise } => {
                self.choose(condition, of(then), of(otherwise))
            }
            _ => Slope::Zero,
        }
    }

    fn unary(&mut self, op: UnaryOp, result: NodeId, a: NodeId, da: Slope) -> Slope {
        match op {
            UnaryOp::Neg => self.negated(da),
            UnaryOp::Abs => {
                let zero = self.constant(0.0);
                let (is_above, is_below) =
                    (self.compare(BinaryOp::Lt, zero, a), self.compare(BinaryOp::Lt, a, zero));
                let negated = self.negated(da);
                let rest = self.choose(is_below, negated, Slope::Zero);
                self.choose(is_above, da, rest)
            }
            UnaryOp::Exp => self.steep(BinaryOp::Mul, da, result),
            UnaryOp::Ln => self.steep(BinaryOp::Div, da, a),
            UnaryOp::Tanh => {
                let (one, square) = (self.constant(1.0), self.float(BinaryOp::Mul, result, result));
                let factor = self.float(BinaryOp::Sub, one, square);
                self.times(da, factor)
            }
            UnaryOp::Erf => {
                let square = self.float(BinaryOp::Mul, a, a);
                let exponent = self.push(Op::Unary(UnaryOp::Neg, square), Type::F32);
                let bell = self.push(Op::Unary(UnaryOp::Exp, exponent), Type::F32);
                let peak = self.constant(std::f32::consts::FRAC_2_SQRT_PI);
                let factor = self.float(BinaryOp::Mul, bell, peak);
                self.times(da, factor)
            }
            UnaryOp::Sqrt => {
                let twice = self.float(BinaryOp::Add, result, result);
                self.steep(BinaryOp::Div, da, twice)
            }
            UnaryOp::Floor | UnaryOp::Not | UnaryOp::ToF32 | UnaryOp::ToI32 => Slope::Zero,
        }
    }

    fn binary(
        &mut self,
        op: BinaryOp,
        result: NodeId,
        [a, b]: [NodeId; 2],
        [da, db]: [Slope; 2],
    ) -> Slope {
        match op {
            BinaryOp::Add => self.sum(da, db),
            BinaryOp::Sub => self.difference(da, db),
            BinaryOp::Mul => {
                let (left, right) = (self.times(da, b), self.times(db, a));
                self.sum(left, right)
            }
            BinaryOp::Div => {
                let right = self.steep(BinaryOp::Mul, db, result);
                let numerator = self.difference(da, right);
                self.steep(BinaryOp::Div, numerator, b)
            }
            BinaryOp::Min | BinaryOp::Max => {
                let is_left = self.compare(BinaryOp::Eq, a, result);
                self.choose(is_left, da, db)
            }
            _ => unreachable!("{op:?} gives no float"),
        }
    }

    fn sum(&mut self, a: Slope, b: Slope) -> Slope {
        match (a, b) {
            (Slope::Zero, other) | (other, Slope::Zero) => other,
            _ => {
                let (a, b) = (self.node(a), self.node(b));
                Slope::Of(self.float(BinaryOp::Add, a, b))
            }
        }
    }

    fn difference(&mut self, a: Slope, b: Slope) -> Slope {
        let negated = self.negated(b);
        self.sum(a, negated)
    }

    fn negated(&mut self, slope: Slope) -> Slope {
        match slope {
            Slope::Zero => Slope::Zero,
            Slope::One => Slope::Of(self.constant(-1.0)),
            Slope::Of(id) => Slope::Of(self.push(Op::Unary(UnaryOp::Neg, id), Type::F32)),
        }
    }

    fn times(&mut self, slope: Slope, factor: NodeId) -> Slope {
        match slope {
            Slope::Zero => Slope::Zero,
            Slope::One => Slope::Of(factor),
            Slope::Of(id) => Slope::Of(self.float(BinaryOp::Mul, id, factor)),
        }
    }

    /// `slope op other`, for a factor that may be infinite. A slope of 0 stays 0, as that of
    /// `sqrt(max(s, 0))` must below 0.
    fn steep(&mut self, op: BinaryOp, slope: Slope, other: NodeId) -> Slope {
        if slope == Slope::Zero {
            return slope;
        }
        let (id, zero) = (self.node(slope), self.constant(0.0));
        let product = Slope::Of(self.float(op, id, other));
        if slope == Slope::One {
            return product;
        }
        let is_flat = self.compare(BinaryOp::Eq, id, zero);
        self.choose(is_flat, Slope::Zero, product)
    }

    fn choose(&mut self, condition: NodeId, then: Slope, otherwise: Slope) -> Slope {
        if then == otherwise {
            return then;
        }
        let (then, otherwise) = (self.node(then), self.node(otherwise));
        Slope::Of(self.push(Op::Select { condition, then, otherwise }, Type::F32))
    }

    fn node(&mut self, slope: Slope) -> NodeId {
        match slope {
            Slope::Zero => self.constant(0.0),
            Slope::One => self.constant(1.0),
            Slope::Of(id) => id,
        }
    }

    fn constant(&mut self, value: f32) -> NodeId {
        self.push(Op::Constant(Scalar::F32(value)), Type::F32)
    }

    fn float(&mut self, op: BinaryOp, a: NodeId, b: NodeId) -> NodeId {
        self.push(Op::Binary(op, a, b), Type::F32)
    }

    fn compare(&mut self, op: BinaryOp, a: NodeId, b: NodeId) -> NodeId {
        self.push(Op::Binary(op, a, b), Type::Bool)
    }

    fn push(&mut self, op: Op, ty: Type) -> NodeId {
        let node = Node { op, ty };
        let index = self.nodes.iter().position(|&known| known == node).unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        });
        NodeId(index as u16)
    }
}
