//! One spelling for each elementwise formula. No rule moves its own node by more than a rounding.

use attn_api::backend::fusion::Activation;
use attn_api::ir::{BinaryOp, UnaryOp};

use super::{Canonical, activations};
use crate::fusion::evaluate::{elementwise, narrow, widen};
use crate::fusion::node::{Fold, Id, Node, Op, kind};

enum Rewrite {
    /// A value that is already there, broadcast.
    Same(Id),
    /// Another operation, with the same type and shape.
    Other(Op, Vec<Id>),
}

use Rewrite::{Other, Same};

impl Canonical {
    pub(super) fn elementwise(&mut self, mut node: Node) -> Id {
        for input in &mut node.inputs {
            *input = self.unbroadcast(*input);
        }
        loop {
            self.order_inputs(&mut node);
            match self.rewrite(&node) {
                Some(Same(id)) if self.nodes[id].shape == node.shape => return id,
                Some(Same(id)) => return self.broadcast(id, &node.shape),
                Some(Other(op, inputs)) => (node.op, node.inputs) = (op, inputs),
                None => return self.intern(node),
            }
        }
    }

    /// Older values go first, and numbers last.
    fn order_inputs(&self, node: &mut Node) {
        if node.op.commutes() {
            node.inputs.sort_by_key(|&id| (matches!(self.nodes[id].op, Op::Scalar(_)), id));
        }
    }

    fn rewrite(&mut self, node: &Node) -> Option<Rewrite> {
        let first = &self.nodes[node.inputs[0]];
        match (&node.op, &first.op) {
            _ if node.inputs.iter().all(|&id| matches!(self.nodes[id].op, Op::Scalar(_))) => {
                Some(Same(self.folded(node)))
            }
            (Op::Cast, _) if first.dtype == node.dtype => Some(Same(node.inputs[0])),
            (Op::Unary(UnaryOp::Not), Op::Unary(UnaryOp::Not)) => Some(Same(first.inputs[0])),
            (Op::Select, Op::Unary(UnaryOp::Not)) => {
                Some(Other(Op::Select, vec![first.inputs[0], node.inputs[2], node.inputs[1]]))
            }
            _ if !node.dtype.is_float() => None,
            (Op::Unary(UnaryOp::Neg), _) => {
                Some(self.with_number(BinaryOp::Mul, node.inputs[0], -1.0))
            }
            (&Op::Binary(op), _) => self.arithmetic(op, node).or_else(|| {
                let (activation, input) = activations::recognise(&self.nodes, node)?;
                Some(Other(Op::Activate(activation), vec![input]))
            }),
            _ => None,
        }
    }

    fn folded(&mut self, node: &Node) -> Id {
        let value = |index: usize| match node.inputs.get(index).map(|&id| &self.nodes[id].op) {
            Some(&Op::Scalar(value)) => widen(value),
            _ => 0.0,
        };
        let from = self.nodes[node.inputs[0]].dtype;
        let result = narrow(elementwise(node, from, [0, 1, 2].map(value)), kind(node.dtype));
        self.intern(Node::new(Op::Scalar(result), &[], node.dtype, &[]))
    }

    fn with_number(&mut self, op: BinaryOp, value: Id, number: f32) -> Rewrite {
        Other(Op::Binary(op), vec![value, self.float(number, self.nodes[value].dtype)])
    }

    fn arithmetic(&mut self, op: BinaryOp, node: &Node) -> Option<Rewrite> {
        use BinaryOp::{Add, Div, Max, Mul, Sub};
        let (a, b) = (node.inputs[0], node.inputs[1]);
        // `x` and `k`, if a value is `x * k`.
        let scaled = |id: Id| {
            let Node { op: Op::Binary(Mul), inputs, .. } = &self.nodes[id] else { return None };
            Some((inputs[0], self.nodes.float(inputs[1])?))
        };
        let negated = |id| scaled(id).filter(|&(_, factor)| factor == -1.0).map(|(x, _)| x);
        let inverted = |id: Id| {
            let Node { op: Op::Binary(Div), inputs, .. } = &self.nodes[id] else { return None };
            (self.nodes.float(inputs[0]) == Some(1.0)).then_some(inputs[1])
        };
        let either = |find: &dyn Fn(Id) -> Option<Id>| {
            find(b).map(|inner| vec![a, inner]).or_else(|| Some(vec![b, find(a)?]))
        };
        match (op, self.nodes.float(b)) {
            (Mul, Some(1.0)) | (Add, Some(0.0)) => Some(Same(a)),
            (Max, Some(0.0)) => Some(Other(Op::Activate(Activation::Relu), vec![a])),
            (Sub, Some(number)) => Some(self.with_number(Add, a, -number)),
            (Div, Some(number)) if number.recip().is_normal() => {
                Some(self.with_number(Mul, a, number.recip()))
            }
            (Mul, Some(number)) => match scaled(a) {
                Some((x, inner)) if (inner * number).is_normal() => {
                    Some(self.with_number(Mul, x, inner * number))
                }
                _ => self.mean(a, number).map(Same),
            },
            (Div, None) => self.normalised_first(node),
            (Mul, None) => Some(Other(Op::Binary(Div), either(&inverted)?)),
            (Add, None) => Some(Other(Op::Binary(Sub), either(&negated)?)),
            (Sub, None) => Some(Other(Op::Binary(Add), vec![a, negated(b)?])),
            _ => None,
        }
    }

    /// `(e / sum(e)) @ v`, if the node is `(e @ v) / sum(e)` for an exponential `e`. That is how
    /// attention is found.
    fn normalised_first(&mut self, node: &Node) -> Option<Rewrite> {
        let (product, total) = (&self.nodes[node.inputs[0]], node.inputs[1]);
        let (Op::Matmul, &[powers, values]) = (&product.op, &product.inputs[..]) else {
            return None;
        };
        let (source, shape) = (self.nodes.source(total), self.nodes[powers].shape.clone());
        let is_softmax = self.nodes[powers].op == Op::Unary(UnaryOp::Exp)
            && self.nodes[source].op == Op::Reduce(Fold::Sum, 1 << (shape.len() - 1))
            && self.nodes[source].inputs == [powers]
            && (&product.shape, shape.len()) == (&node.shape, node.shape.len())
            && self.nodes.broadcast_layout(total, shape.len()) == self.nodes.layout(source)
            && shape[..shape.len() - 1] == node.shape[..shape.len() - 1];
        is_softmax.then(|| {
            let weights =
                Node::new(Op::Binary(BinaryOp::Div), &[powers, source], node.dtype, &shape);
            Other(Op::Matmul, vec![self.elementwise(weights), values])
        })
    }

    /// The mean that `sum * factor` is, if it is one.
    fn mean(&mut self, sum: Id, factor: f32) -> Option<Id> {
        let node = &self.nodes[self.nodes.source(sum)];
        let Op::Reduce(Fold::Sum, axes) = node.op else { return None };
        let count = self.nodes[node.inputs[0]].len().checked_div(node.len())?.fixed()?;
        (factor == (count as f32).recip()).then_some(())?;
        let mean = self.intern(Node { op: Op::Reduce(Fold::Mean, axes), ..node.clone() });
        Some(self.view(mean, &self.nodes.layout(sum), &self.nodes[sum].shape.clone()))
    }
}
