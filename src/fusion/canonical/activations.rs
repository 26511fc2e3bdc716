//! Finds GELU and SiLU in any spelling, by their values.
//!
//! A candidate is a handful of sums, products and quotients around one `exp`, `tanh` or `erf`.
//! Such a function has no kinks to hide between the probes.

use attn_api::backend::fusion::Activation;
use attn_api::ir::{BinaryOp, UnaryOp};

use crate::fusion::evaluate::elementwise;
use crate::fusion::node::{Id, Node, Nodes, Op};

const MAX_OPERATIONS: usize = 12;
const PROBES: [f64; 12] = [0.9, -1.3, 0.01, -0.2, 0.5, 1.7, -2.1, 2.9, -3.7, 6.0, -40.0, 1e4];
/// Relative to the input. It admits constants written to seven digits.
const TOLERANCE: f64 = 3e-7;

/// The activation that `node` computes, and its input.
pub(super) fn recognise(nodes: &Nodes, node: &Node) -> Option<(Activation, Id)> {
    if !matches!(node.op, Op::Binary(BinaryOp::Mul | BinaryOp::Div | BinaryOp::Add)) {
        return None;
    }
    // Newest first, so that when one value is left, the steps so far are a function of it alone.
    let (mut open, mut steps, mut curves) = (Vec::new(), Vec::new(), 0);
    let mut last = node;
    while steps.len() < MAX_OPERATIONS && curves <= 1 {
        open.extend(last.inputs.iter().filter(|&&input| nodes.float(input).is_none()));
        open.sort_unstable();
        open.dedup();
        let next = open.pop()?;
        if open.is_empty() && curves == 1 {
            let function = |x| value(nodes, node, &steps, next, x);
            let is_like = |activation: &Activation| {
                let is_close =
                    |&x: &f64| (function(x) - activation.apply(x)).abs() <= TOLERANCE * x.abs();
                PROBES.iter().all(is_close)
            };
            let all = [Activation::Gelu, Activation::GeluTanh, Activation::Silu];
            if let Some(activation) = all.into_iter().find(is_like) {
                return Some((activation, next));
            }
        }
        last = &nodes[next];
        match last.op {
            Op::Unary(UnaryOp::Exp | UnaryOp::Tanh | UnaryOp::Erf) => curves += 1,
            Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div) => {}
            _ => return None,
        }
        steps.push(next);
    }
    None
}

/// `root`, where `input` is `x`. `steps` are the nodes between them, newest first.
fn value(nodes: &Nodes, root: &Node, steps: &[Id], input: Id, x: f64) -> f64 {
    let mut values = [0.0; MAX_OPERATIONS];
    let compute = |node: &Node, values: &[f64]| {
        let get = |id: Id| match steps.iter().position(|&step| step == id) {
            Some(step) => values[step],
            None if id == input => x,
            None => nodes.float(id).map_or(f64::NAN, f64::from),
        };
        let (first, last) = (node.inputs[0], node.inputs[node.inputs.len() - 1]);
        elementwise(node, node.dtype, [get(first), get(last), 0.0])
    };
    for (step, &id) in steps.iter().enumerate().rev() {
        values[step] = compute(&nodes[id], &values);
    }
    compute(root, &values)
}
