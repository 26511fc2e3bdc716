//! Names a group after the formula in it.

use attn_api::backend::fusion::Activation;
use attn_api::ir::{BinaryOp, UnaryOp};

use super::group::Group;
use super::node::{Fold, Id, Node, Nodes, Op};

pub(super) fn pattern_of(nodes: &Nodes, group: &Group) -> &'static str {
    let members = || group.members.iter().map(|&id| &nodes[id]);
    let has = |op: Op| members().any(|node| node.op == op);
    let operands = |node: &Node| -> Vec<&Node> {
        node.inputs.iter().map(|&input| &nodes[nodes.source(input)]).collect()
    };
    let is_gate = |node: &Node| {
        let is_silu = |x: &&Node| x.op == Op::Activate(Activation::Silu);
        node.op == Op::Binary(BinaryOp::Mul)
            && operands(node).iter().any(is_silu)
            && node.inputs.iter().all(|&x| nodes[x].len() == node.len())
    };
    let scales = members().any(|node| {
        matches!(node.op, Op::Binary(BinaryOp::Mul | BinaryOp::Div))
            && node.inputs.iter().any(|&x| nodes[x].len() != node.len() && has_root(nodes, x))
    });
    let is_average = |node: &&Node| matches!(node.op, Op::Reduce(Fold::Sum | Fold::Mean, _));
    let averages: Vec<&Node> = members().filter(is_average).collect();
    let is_regrouped = |average: &&Node| {
        let (input, result) = (&nodes[average.inputs[0]], &nodes[group.members[0]]);
        input.shape != result.shape && input.len() == result.len()
    };
    match averages.len() {
        _ if members().any(is_gate) => "swiglu",
        _ if group.has_product() && group.members.len() > 1 => "linear",
        _ if group.has_product() => "matmul",
        2.. if scales && averages.iter().any(is_regrouped) => "group_norm",
        2.. if scales => "layer_norm",
        1 if scales => "rms_norm",
        1.. if has(Op::Unary(UnaryOp::Exp)) && has(Op::Binary(BinaryOp::Div)) => "softmax",
        _ if group.has_rows() => "reduction",
        _ if members().any(|node| matches!(node.op, Op::Stack(_))) && rotates(nodes, group) => {
            "rope"
        }
        _ if scales && (has(Op::Binary(BinaryOp::Sub)) || has(Op::Binary(BinaryOp::Add))) => {
            "batch_norm"
        }
        _ => "elementwise",
    }
}

/// Whether a value is a square root, or is a few steps from one.
fn has_root(nodes: &Nodes, value: Id) -> bool {
    let mut layer = vec![nodes.source(value)];
    for _ in 0..3 {
        layer.retain(|&id| nodes[id].op.is_elementwise());
        if layer.iter().any(|&id| nodes[id].op == Op::Unary(UnaryOp::Sqrt)) {
            return true;
        }
        layer = layer.iter().flat_map(|&id| &nodes[id].inputs).map(|&x| nodes.source(x)).collect();
    }
    false
}

/// Whether the group adds or subtracts two products of tensors.
fn rotates(nodes: &Nodes, group: &Group) -> bool {
    let is_product = |&id: &Id| {
        nodes[id].op == Op::Binary(BinaryOp::Mul) && nodes.float(nodes[id].inputs[1]).is_none()
    };
    group.members.iter().map(|&id| &nodes[id]).any(|node| {
        matches!(node.op, Op::Binary(BinaryOp::Add | BinaryOp::Sub))
            && node.inputs.iter().all(is_product)
    })
}
