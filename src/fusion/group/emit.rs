//! Turns a group into a program.

use attn_api::backend::fusion::{Kind, MAX_READS, Program, Reduction, Step};
use attn_api::ir::{BinaryOp, NodeId, Scalar, Type, UnaryOp};
use attn_api::{DType, Result};

use super::{Entry, Group, Parameter, Reach, Role, Template};
use crate::fusion::dim::Dim;
use crate::fusion::form::Form;
use crate::fusion::node::{Fold, Node, Nodes, Op, dropout_factor, kind};

impl Group {
    /// The job. Where a stack runs along one axis, each point computes all its pieces: so RoPE
    /// reads each pair once and needs no choice.
    pub(in crate::fusion) fn template(&self, nodes: &Nodes) -> Result<Template> {
        let mut unrolled = self.stacking_axis().into_iter().flat_map(|a| self.emit(nodes, Some(a)));
        let fitting = unrolled.find(|template| template.reads.len() <= MAX_READS);
        fitting.map_or_else(|| self.emit(nodes, None), Ok)
    }

    fn stacking_axis(&self) -> Option<usize> {
        let selector = self.entries.iter().find(|entry| entry.role == Role::Selector)?;
        let mut walked = (0..self.axes.len()).filter(|&axis| selector.form.has(axis));
        let axis = walked.next().filter(|_| walked.next().is_none())?;
        (!self.columns[axis] && !self.has_product()).then_some(axis)
    }

    fn emit(&self, nodes: &Nodes, unrolled: Option<usize>) -> Result<Template> {
        let order = self.axis_order(unrolled);
        let mut emitter = Emitter::new(self, nodes, &order);
        let copies = unrolled.map_or(1, |axis| self.axes[axis].factor());
        for copy in 0..copies {
            emitter.fixed = unrolled.map(|axis| (axis, copy));
            let values = emitter.compute(self.writes.iter().map(|write| write.entry))?;
            for (write, mut value) in self.writes.iter().zip(values) {
                if nodes[write.node].dtype == DType::Bool {
                    value = emitter.push(Step::Unary(UnaryOp::ToI32, value))?;
                }
                emitter.template.program.write(value)?;
                let form = emitter.place(&write.form)?;
                emitter.template.writes.push(Reach::new(Some(write.node), form));
            }
        }
        let mut template = emitter.finish();
        template.outputs = self.outputs();
        if order.last() == Some(&None) {
            // An axis that stands in for none still has the stride that libraries look for.
            for reach in template.writes.iter_mut().chain(template.factors.get_mut(1)) {
                reach.form.strides[order.len() - 1] = Dim::ONE;
            }
        }
        Ok(template)
    }

    /// The program of the first entry, and its step, over the box as it is.
    pub(in crate::fusion) fn expression(&self, nodes: &Nodes) -> Result<(Template, NodeId)> {
        let order: Vec<_> = (0..self.axes.len()).map(Some).collect();
        let mut emitter = Emitter::new(self, nodes, &order);
        let result = emitter.compute([0].into_iter())?[0];
        Ok((emitter.finish(), result))
    }

    /// The job's axes: columns go last. `None` is one of size 1.
    fn axis_order(&self, unrolled: Option<usize>) -> Vec<Option<usize>> {
        let mut order: Vec<_> = (0..self.axes.len()).filter(|&a| Some(a) != unrolled).collect();
        order.sort_by_key(|&axis| self.columns[axis]);
        let mut order: Vec<_> = order.into_iter().map(Some).collect();
        if let Some([row, column]) = self.matrix {
            // Single rows of a batch that share the right matrix are one matrix together.
            let product = self.entries.iter().find(|entry| {
                entry
                    .operands()
                    .filter(|&at| matches!(self.entries[at].role, Role::Deep(..)))
                    .count()
                    == 2
            });
            let right =
                product.and_then(|entry| entry.operands().last()).map(|at| self.entries[at]);
            let is_shared =
                |&axis: &usize| Some(axis) != column && right.is_some_and(|r| !r.form.has(axis));
            let row = row.or_else(|| (0..self.axes.len()).rfind(is_shared));
            order.retain(|axis| ![row, column].contains(axis));
            order.extend([row, column]);
        }
        if order.is_empty() { vec![None] } else { order }
    }
}

struct Emitter<'a> {
    group: &'a Group,
    nodes: &'a Nodes,
    order: &'a [Option<usize>],
    /// The unrolled axis, and the index along it.
    fixed: Option<(usize, usize)>,
    template: Template,
}

impl<'a> Emitter<'a> {
    fn new(group: &'a Group, nodes: &'a Nodes, order: &'a [Option<usize>]) -> Self {
        let kind = match (group.has_product(), group.has_rows()) {
            (true, _) => Kind::Product,
            (_, true) => Kind::Rows,
            _ => Kind::Elementwise,
        };
        let template = Template {
            program: Program::new(),
            parameters: Vec::new(),
            kind,
            axes: order.iter().map(|axis| axis.map_or(Dim::ONE, |axis| group.axes[axis])).collect(),
            column_axes: group.columns.iter().filter(|&&is_column| is_column).count(),
            reads: Vec::new(),
            factors: Vec::new(),
            writes: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        Self { group, nodes, order, fixed: None, template }
    }

    fn finish(mut self) -> Template {
        let Template { factors, reads, inputs, .. } = &mut self.template;
        for node in factors.iter().chain(&*reads).filter_map(|reach| reach.node) {
            index_in(inputs, node);
        }
        self.template
    }

    /// A form of the group, over the job's axes.
    fn place(&self, form: &Form) -> Result<Form> {
        let form = self.fixed.map_or(Some(*form), |(axis, index)| form.at(axis, index));
        let reason = "an offset has too many unlike terms".to_owned();
        Ok(form
            .ok_or(attn_api::Error::InvalidLayout { reason })?
            .reordered(self.order.iter().copied()))
    }

    /// The piece that a stack takes, if all points take the same one.
    fn chosen(&self, entry: &Entry) -> Option<usize> {
        let selector = &self.group.entries[entry.operands().next()?];
        (selector.role == Role::Selector).then_some(())?;
        let form = self.place(&selector.form).ok().filter(|f| f.strides == Form::ZERO.strides)?;
        let piece: Option<usize> = form.offset.iter().map(|term| term.fixed()).sum();
        entry.operands().nth(1 + piece?)
    }

    fn compute(&mut self, results: impl Iterator<Item = usize> + Clone) -> Result<Vec<NodeId>> {
        let entries = &self.group.entries;
        let mut order: Vec<usize> = (0..entries.len()).collect();
        order.sort_by_key(|&index| (entries[index].role != Role::Selector, entries[index].node));
        let mut is_needed = vec![false; entries.len()];
        results.clone().for_each(|result| is_needed[result] = true);
        for &index in order.iter().rev() {
            match self.chosen(&entries[index]) {
                _ if !is_needed[index] => {}
                Some(piece) => is_needed[piece] = true,
                None => entries[index].operands().for_each(|operand| is_needed[operand] = true),
            }
        }
        let mut values = vec![None; entries.len()];
        for index in order.into_iter().filter(|&index| is_needed[index]) {
            let entry = &entries[index];
            values[index] = match (entry.role, self.chosen(entry)) {
                (Role::Deep(..), _) => None,
                (Role::Selector, _) => Some(self.read(None, entry, Type::I32)?),
                (Role::Open, _) => Some(self.leaf(entry)?),
                (_, Some(piece)) => values[piece],
                _ => {
                    let operands: Vec<_> = entry.operands().filter_map(|at| values[at]).collect();
                    Some(self.member(entry, &operands)?)
                }
            };
        }
        Ok(results.filter_map(|result| values[result]).collect())
    }

    fn push(&mut self, step: Step) -> Result<NodeId> {
        self.template.program.push(step)
    }

    fn parameter(&mut self, parameter: Parameter, ty: Type) -> Result<NodeId> {
        let index = index_in(&mut self.template.parameters, parameter);
        self.push(Step::Parameter(index, ty))
    }

    fn read(&mut self, node: Option<usize>, entry: &Entry, ty: Type) -> Result<NodeId> {
        let reach = Reach::new(node, self.place(&entry.form)?);
        let read = index_in(&mut self.template.reads, reach);
        self.push(Step::Read(read, ty))
    }

    fn deep(&self, entry: &Entry, operand: usize) -> Result<Reach> {
        let entry = &self.group.entries[entry.operands().nth(operand).unwrap_or_default()];
        let Role::Deep(size, stride) = entry.role else { unreachable!("it joined as deep") };
        Ok(Reach { node: Some(entry.node), form: self.place(&entry.form)?, depth: (size, stride) })
    }

    fn leaf(&mut self, entry: &Entry) -> Result<NodeId> {
        let node = &self.nodes[entry.node];
        match node.op {
            Op::Scalar(value) => self.parameter(Parameter::Number(value), value.ty()),
            Op::Size(dim) => self.parameter(Parameter::Size(dim), Type::I32),
            Op::Position => self.read(None, entry, Type::I32),
            _ => {
                let value = self.read(Some(entry.node), entry, kind(node.stored_type()))?;
                self.convert(value, kind(node.dtype))
            }
        }
    }

    fn member(&mut self, entry: &Entry, operands: &[NodeId]) -> Result<NodeId> {
        let node: &Node = &self.nodes[entry.node];
        let step = match (&node.op, operands) {
            (Op::Copy, &[a]) => return Ok(a),
            (Op::Cast, &[a]) => match (node.dtype, self.convert(a, kind(node.dtype))?) {
                (DType::F16 | DType::BF16, value) => Step::Round(node.dtype, value),
                (_, value) => return Ok(value),
            },
            (&Op::Unary(op), &[a]) => Step::Unary(op, a),
            (&Op::Binary(op), &[a, b]) => Step::Binary(op, a, b),
            (Op::Select, &[a, b, c]) => Step::Select(a, b, c),
            (&Op::Activate(activation), &[a]) => Step::Activate(activation, a),
            (&Op::Dropout { rate, .. }, &[a, keep]) => {
                let factor = Parameter::Number(Scalar::F32(dropout_factor(rate) as f32));
                let factor = self.parameter(factor, Type::F32)?;
                let kept = self.push(Step::Binary(BinaryOp::Mul, a, factor))?;
                Step::Select(keep, kept, self.push(Step::Constant(Scalar::F32(0.0)))?)
            }
            (Op::Reduce(Fold::Max, _), &[a]) => Step::Reduce(Reduction::Max, a),
            (Op::Reduce(Fold::Sum, _), &[a]) => Step::Reduce(Reduction::Sum, a),
            (Op::Reduce(Fold::Mean, _), &[a]) => {
                let count = self.nodes[node.inputs[0]].len().checked_div(node.len());
                let share = Parameter::Reciprocal(count.expect("it only drops axes"));
                let sum = self.push(Step::Reduce(Reduction::Sum, a))?;
                Step::Binary(BinaryOp::Mul, sum, self.parameter(share, Type::F32)?)
            }
            (Op::Matmul, _) => {
                self.template.factors = vec![self.deep(entry, 0)?, self.deep(entry, 1)?];
                Step::Product
            }
            (Op::Gather, &[ids]) => {
                let table = self.deep(entry, 0)?;
                Step::Gather(index_in(&mut self.template.reads, table), ids)
            }
            (Op::Stack(_), &[selector, first, ref rest @ ..]) => {
                return rest.iter().zip(1..).try_fold(first, |earlier, (&piece, index)| {
                    let index = self.push(Step::Constant(Scalar::I32(index)))?;
                    let is_taken = self.push(Step::Binary(BinaryOp::Eq, selector, index))?;
                    self.push(Step::Select(is_taken, piece, earlier))
                });
            }
            (op, _) => unreachable!("{op:?} joins no group"),
        };
        self.push(step)
    }

    fn convert(&mut self, value: NodeId, to: Type) -> Result<NodeId> {
        let step = match (self.template.program.types()[value.index()], to) {
            (from, to) if from == to => return Ok(value),
            (from, Type::Bool) => {
                let zero = self.push(Step::Constant(Scalar::from_bits(from, 0)))?;
                Step::Binary(BinaryOp::Ne, value, zero)
            }
            (_, Type::I32) => Step::Unary(UnaryOp::ToI32, value),
            (Type::I32, _) => Step::Unary(UnaryOp::ToF32, value),
            _ => Step::Unary(UnaryOp::ToF32, self.push(Step::Unary(UnaryOp::ToI32, value))?),
        };
        self.push(step)
    }
}

fn index_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
