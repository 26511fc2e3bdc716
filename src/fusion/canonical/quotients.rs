//! Keeps whole quotients whole where one rounding would change a result by a step.
//!
//! The algebra and the backends both divide through a reciprocal, which puts `41 / 41` below 1.

use attn_api::DType;
use attn_api::ir::{BinaryOp, UnaryOp};

use super::Canonical;
use crate::fusion::node::{Id, Node, Op};

/// For each written node, whether it is a quotient that reaches a `floor` or a cast to an integer
/// through plain arithmetic, or a quotient by a number that reaches a comparison.
pub(in crate::fusion) fn fragile_quotients(nodes: &[Node]) -> Vec<bool> {
    use BinaryOp::{Div, Eq, Le, Lt, Ne};
    let (mut is_cut, mut is_compared) = (vec![false; nodes.len()], vec![false; nodes.len()]);
    for (id, node) in nodes.iter().enumerate().rev() {
        let (cuts, compares) = match node.op {
            Op::Unary(UnaryOp::Floor) => (true, false),
            Op::Cast if !node.dtype.is_float() => (node.dtype != DType::Bool, false),
            Op::Binary(Lt | Le | Eq | Ne) => (false, true),
            Op::Unary(UnaryOp::Neg | UnaryOp::Abs) | Op::Binary(_) | Op::Select | Op::Cast => {
                (is_cut[id], is_compared[id])
            }
            Op::View(_) | Op::Copy | Op::Cat(_) => (is_cut[id], is_compared[id]),
            _ => continue,
        };
        for &input in &node.inputs {
            is_cut[input] |= cuts;
            is_compared[input] |= compares;
        }
    }
    let is_fragile = |(id, node): (Id, &Node)| {
        node.op == Op::Binary(Div)
            && node.dtype.is_float()
            && (is_cut[id] || is_compared[id] && matches!(nodes[node.inputs[1]].op, Op::Scalar(_)))
    };
    nodes.iter().enumerate().map(is_fragile).collect()
}

impl Canonical {
    /// [`import`](Self::import) for a quotient. It becomes the nearest whole number wherever that
    /// times the divisor is the dividend.
    pub(in crate::fusion) fn import_fragile(&mut self, written: &Node, ids: &[Id]) -> Id {
        let Node { dtype, ref shape, ref inputs, .. } = *written;
        let (quotient, half) = (self.import(written, ids), self.float(0.5, dtype));
        let mut add =
            |op, inputs: &[Id], dtype| self.elementwise(Node::new(op, inputs, dtype, shape));
        let raised = add(Op::Binary(BinaryOp::Add), &[quotient, half], dtype);
        let whole = add(Op::Unary(UnaryOp::Floor), &[raised], dtype);
        let product = add(Op::Binary(BinaryOp::Mul), &[whole, ids[inputs[1]]], dtype);
        let is_whole = add(Op::Binary(BinaryOp::Eq), &[product, ids[inputs[0]]], DType::Bool);
        add(Op::Select, &[is_whole, whole, quotient], dtype)
    }
}
