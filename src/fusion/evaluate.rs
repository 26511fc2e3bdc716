//! What a graph means: each operation as it was written, in f64.

use attn_api::internal::check_room;
use attn_api::ir::{BinaryOp, Scalar, Type, UnaryOp};
use attn_api::{DType, bf16, f16};

use super::dim::Sizes;
use super::form::Form;
use super::graph::Written;
use super::node::{Fold, Id, Node, Op, dropout_factor, kind};
use super::{Dim, Graph, Result, Value};

/// A value and three lists of places, which may each have grown to twice their length.
const BYTES_PER_POINT: usize = 64;

impl Graph {
    /// Computes `outputs` slowly on the host, in f64 and with no fusion, to check results against.
    /// Each input is its row-major values and its shape. Only `to_dtype` rounds.
    pub fn evaluate(
        &self,
        inputs: &[(&[f64], &[usize])],
        outputs: &[Value<'_>],
    ) -> Result<Vec<Vec<f64>>> {
        let outputs = outputs.iter().map(|&value| self.own(value)).collect::<Result<Vec<_>>>()?;
        let graph = self.0.borrow();
        graph.check_symbols()?;
        graph.check_count(inputs.len())?;
        let mut given = Vec::new();
        for (index, (&(_, id), &(values, shape))) in graph.inputs.iter().zip(inputs).enumerate() {
            if shape.iter().try_fold(1, |len, size| size.checked_mul(len)) != Some(values.len()) {
                let reason = format!("{} values do not fill the shape {shape:?}", values.len());
                return Err(graph.refuse_input(index, reason));
            }
            given.push((graph.nodes[id].dtype, shape));
        }
        let sizes = graph.bind(&given)?;

        let mut last_readers: Vec<Option<Id>> = vec![None; graph.nodes.len()];
        outputs.iter().for_each(|&output| last_readers[output] = Some(Id::MAX));
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            if last_readers[id].is_some() {
                node.inputs.iter().for_each(|&input| _ = last_readers[input].get_or_insert(id));
            }
        }
        let mut evaluator =
            Evaluator { graph: &graph, sizes, values: vec![vec![]; graph.nodes.len()] };
        for (id, node) in
            graph.nodes.iter().enumerate().filter(|&(id, _)| last_readers[id].is_some())
        {
            let longest = node.inputs.iter().map(|&input| evaluator.values[input].len()).max();
            check_room(evaluator.sizes.of(node.len()).max(longest.unwrap_or(0)), BYTES_PER_POINT)?;
            evaluator.values[id] = match node.op {
                Op::Input(index) => inputs[index].0.to_vec(),
                _ => evaluator.compute(node),
            };
            for &input in node.inputs.iter().filter(|&&input| last_readers[input] == Some(id)) {
                evaluator.values[input] = Vec::new();
            }
        }
        let values = outputs.iter().map(|&output| &evaluator.values[output]);
        check_room(values.clone().map(Vec::len).sum(), size_of::<f64>())?;
        Ok(values.cloned().collect())
    }
}

struct Evaluator<'a> {
    graph: &'a Written,
    sizes: Sizes,
    values: Vec<Vec<f64>>,
}

impl Evaluator<'_> {
    /// What `form` gives at each point of `shape`, in row-major order.
    fn places(&self, form: &Form, shape: &[Dim]) -> Vec<usize> {
        let axes = shape.iter().zip(form.strides);
        axes.fold(vec![self.sizes.sum(&form.offset)], |places, (&size, stride)| {
            let (size, stride) = (self.sizes.of(size), self.sizes.of(stride));
            places.into_iter().flat_map(|at| (0..size).map(move |i| at + i * stride)).collect()
        })
    }

    /// For each point of `shape`, the place in a value of shape `own` that is broadcast to it.
    fn spread(&self, own: &[Dim], shape: &[Dim]) -> Vec<usize> {
        let order = (0..shape.len()).map(|axis| axis.checked_sub(shape.len() - own.len()));
        self.places(&Form::dense(own).reordered(order), shape)
    }

    fn compute(&self, node: &Node) -> Vec<f64> {
        let len = self.sizes.of(node.len());
        let input = |index: usize| {
            (&self.graph.nodes[node.inputs[index]], &self.values[node.inputs[index]][..])
        };
        match node.op {
            _ if len == 0 => Vec::new(),
            Op::Constant(index) => self.graph.constants[index].iter().map(|&x| x.into()).collect(),
            Op::Scalar(value) => vec![widen(value)],
            Op::Size(dim) => vec![self.sizes.of(dim) as f64],
            Op::Position => (0..len).map(|place| place as f64).collect(),
            Op::View(ref form) => {
                self.places(form, &node.shape).into_iter().map(|at| input(0).1[at]).collect()
            }
            Op::Reduce(fold, _) => {
                let (source, values) = input(0);
                let mut folded = vec![if fold == Fold::Max { f64::NEG_INFINITY } else { 0.0 }; len];
                for (at, &x) in self.spread(&node.shape, &source.shape).into_iter().zip(values) {
                    folded[at] = match fold {
                        Fold::Sum => folded[at] + x,
                        Fold::Mean => folded[at] + x / (values.len() / len) as f64,
                        Fold::Max => binary(BinaryOp::Max, folded[at], x),
                    };
                }
                folded
            }
            Op::Matmul => self.product(node, input(0), input(1)),
            Op::Gather => {
                let ((table, values), (_, ids)) = (input(0), input(1));
                let (last, width) = (self.sizes.of(table.shape[0]) - 1, len / ids.len());
                let row = |&id: &f64| &values[(id as usize).min(last) * width..][..width];
                ids.iter().flat_map(row).copied().collect()
            }
            Op::Cat(axis) => {
                let outer = self.sizes.of(Dim::product(&node.shape[..axis]));
                let part = |(at, piece): (usize, &Id)| {
                    let width = self.values[*piece].len() / outer;
                    &self.values[*piece][at * width..][..width]
                };
                let parts = (0..outer).flat_map(|at| node.inputs.iter().map(move |id| (at, id)));
                parts.flat_map(part).copied().collect()
            }
            _ => {
                let inputs = (0..node.inputs.len()).map(input);
                let inputs: Vec<_> = inputs
                    .map(|(x, values)| (self.spread(&x.shape, &node.shape), values))
                    .collect();
                let point = |at: usize| {
                    let get =
                        |i| inputs.get(i).map_or(0.0, |(to, x): &(Vec<usize>, &[f64])| x[to[at]]);
                    elementwise(node, input(0).0.dtype, [get(0), get(1), get(2)])
                };
                (0..len).map(point).collect()
            }
        }
    }

    fn product(&self, node: &Node, left: (&Node, &[f64]), right: (&Node, &[f64])) -> Vec<f64> {
        let (batches, matrix) = node.shape.split_at(node.shape.len() - 2);
        let depth = left.0.shape[left.0.shape.len() - 1];
        let [rows, columns, depth] = [matrix[0], matrix[1], depth].map(|dim| self.sizes.of(dim));
        let batch_of = |x: &Node| self.spread(&x.shape[..x.shape.len() - 2], batches);
        let mut values = Vec::new();
        for (a, b) in batch_of(left.0).into_iter().zip(batch_of(right.0)) {
            let (a, b) = (&left.1[a * rows * depth..], &right.1[b * depth * columns..]);
            values.extend((0..rows * columns).map(|at| {
                let (row, column) = (at / columns, at % columns);
                (0..depth).map(|k| a[row * depth + k] * b[k * columns + column]).sum::<f64>()
            }));
        }
        values
    }
}

pub(super) fn widen(value: Scalar) -> f64 {
    match value {
        Scalar::F32(value) => value.into(),
        other => other.to_bits().cast_signed().into(),
    }
}

pub(super) fn narrow(value: f64, ty: Type) -> Scalar {
    match ty {
        Type::F32 => Scalar::F32(value as f32),
        Type::I32 => Scalar::I32(value as i64 as i32),
        Type::Bool => Scalar::Bool(value != 0.0),
    }
}

/// An elementwise node at one point. `from` is the type of its first input.
pub(super) fn elementwise(node: &Node, from: DType, [a, b, c]: [f64; 3]) -> f64 {
    let ty = kind(from);
    match node.op {
        Op::Select if a != 0.0 => b,
        Op::Select => c,
        Op::Activate(activation) => activation.apply(a),
        Op::Dropout { rate, .. } if b != 0.0 => a * dropout_factor(rate),
        Op::Dropout { .. } => 0.0,
        Op::Cast if node.dtype == from => a,
        Op::Cast => match node.dtype {
            DType::F16 => f16::from_f32(a as f32).into(),
            DType::BF16 => bf16::from_f32(a as f32).into(),
            DType::I32 | DType::I64 if ty == Type::F32 => (a as i32).into(),
            DType::F32 => a,
            other => widen(narrow(a, kind(other))),
        },
        Op::Unary(op) if ty == Type::F32 => unary(op, a),
        Op::Binary(op) if ty == Type::F32 => binary(op, a, b),
        Op::Unary(op) => widen(op.apply(narrow(a, ty))),
        Op::Binary(op) => widen(op.apply(narrow(a, ty), narrow(b, ty))),
        _ => a,
    }
}

fn unary(op: UnaryOp, a: f64) -> f64 {
    match op {
        UnaryOp::Neg => -a,
        UnaryOp::Abs => a.abs(),
        UnaryOp::Exp => a.exp(),
        UnaryOp::Ln => a.ln(),
        UnaryOp::Tanh => a.tanh(),
        UnaryOp::Erf => libm::erf(a),
        UnaryOp::Sqrt => a.sqrt(),
        UnaryOp::Floor => a.floor(),
        other => unreachable!("no method applies {other:?} to floats"),
    }
}

fn binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Min | BinaryOp::Max if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::Lt => (a < b).into(),
        BinaryOp::Le => (a <= b).into(),
        BinaryOp::Eq => (a == b).into(),
        BinaryOp::Ne => (a != b).into(),
        other => unreachable!("no method applies {other:?} to floats"),
    }
}
