//! Rewrites a graph so that different spellings of one formula become the same nodes.

mod activations;
mod algebra;
mod quotients;

use std::collections::HashMap;

use attn_api::DType;

use super::dim::Dim;
use super::form::Form;
use super::node::{Fold, Id, Node, Nodes, Op};
use attn_api::backend::fusion::MAX_AXES;
pub(super) use quotients::fragile_quotients;

/// The most pieces that one kernel chooses among. Each piece of a longer `cat` has its own.
pub(super) const MAX_STACKED: usize = 4;

/// A graph in which equal nodes are one, and no view is of another.
#[derive(Default)]
pub(super) struct Canonical {
    pub(super) nodes: Nodes,
    known: HashMap<Node, Id>,
    /// The written node that new ones are credited to.
    pub(super) origin: Id,
}

impl Canonical {
    /// Adds a written node, given what the earlier ones became.
    pub(super) fn import(&mut self, written: &Node, ids: &[Id]) -> Id {
        let inputs = written.inputs.iter().map(|&input| ids[input]).collect();
        let node = Node { inputs, ..written.clone() };
        match node.op {
            Op::View(form) => self.view(node.inputs[0], &form, &node.shape),
            Op::Reduce(fold, axes) => self.reduce(fold, axes, node),
            Op::Cat(axis) => self.cat(axis, node),
            Op::Matmul => {
                let inputs = node.inputs.iter().map(|&factor| self.matrix(factor)).collect();
                self.intern(Node { inputs, ..node })
            }
            Op::Gather => {
                let inputs = vec![self.stored(node.inputs[0]), node.inputs[1]];
                self.intern(Node { inputs, ..node })
            }
            _ if node.op.is_elementwise() => self.elementwise(node),
            _ => self.intern(node),
        }
    }

    fn intern(&mut self, node: Node) -> Id {
        if let Some(&known) = self.known.get(&node) {
            return known;
        }
        self.known.insert(node.clone(), self.nodes.list.len());
        self.append(node)
    }

    fn append(&mut self, node: Node) -> Id {
        self.nodes.list.push(node);
        self.nodes.origins.push(self.origin);
        self.nodes.list.len() - 1
    }

    /// The computed values whose memory the outputs are, all different.
    pub(super) fn bind_outputs(&mut self, outputs: impl Iterator<Item = (Id, Id)>) -> Vec<Id> {
        let mut bound = Vec::new();
        let mut is_bound = vec![false; self.nodes.list.len()];
        for (origin, output) in outputs {
            let (source, node) = (self.nodes.source(output), &self.nodes[output]);
            let is_whole = self.nodes.layout(output) == Form::dense(&node.shape)
                && node.len() == self.nodes[source].len();
            let is_own = is_whole && self.nodes[source].op.is_computed() && !is_bound[source];
            is_bound[source] |= is_own;
            self.origin = origin;
            let copy = Node::new(Op::Copy, &[output], node.dtype, &node.shape);
            bound.push(if is_own { source } else { self.append(copy) });
        }
        bound
    }

    fn copy(&mut self, id: Id) -> Id {
        self.intern(Node::new(Op::Copy, &[id], self.nodes[id].dtype, &self.nodes[id].shape))
    }

    /// The value, or a copy if it would have no memory.
    fn stored(&mut self, id: Id) -> Id {
        if self.nodes[self.nodes.source(id)].op.is_virtual() { self.copy(id) } else { id }
    }

    /// The value, or a copy if a matrix library could not read it.
    fn matrix(&mut self, id: Id) -> Id {
        let (shape, layout) = (&self.nodes[id].shape, self.nodes.layout(id));
        let walked: Vec<_> =
            (shape.len() - 2..shape.len()).filter(|&a| shape[a] != Dim::ONE).collect();
        let has_unit = walked.len() < 2 || walked.iter().any(|&a| layout.strides[a] == Dim::ONE);
        if has_unit && walked.iter().all(|&a| layout.has(a)) {
            self.stored(id)
        } else {
            self.copy(id)
        }
    }

    /// The elements of `of` at the row-major places that `form` gives.
    fn view(&mut self, of: Id, form: &Form, shape: &[Dim]) -> Id {
        let (source, form) = match &self.nodes[of].op {
            Op::View(layout) => match form.within(shape, &self.nodes[of].shape, layout) {
                Some(composed) => (self.nodes.source(of), composed),
                None => (self.copy(of), *form),
            },
            _ => (of, *form),
        };
        if self.nodes[source].shape == shape && form == Form::dense(shape) {
            return source;
        }
        let dtype = self.nodes[source].dtype;
        self.intern(Node::new(Op::View(Box::new(form)), &[source], dtype, shape))
    }

    fn reshape(&mut self, id: Id, shape: &[Dim]) -> Id {
        self.view(id, &Form::dense(shape), shape)
    }

    fn broadcast(&mut self, id: Id, shape: &[Dim]) -> Id {
        self.view(self.nodes.source(id), &self.nodes.broadcast_layout(id, shape.len()), shape)
    }

    /// The smallest value that broadcasts to the same elements.
    fn unbroadcast(&mut self, id: Id) -> Id {
        let Op::View(form) = &self.nodes[id].op else { return id };
        let (shape, source) = (&self.nodes[id].shape, self.nodes.source(id));
        if self.nodes[source].shape.len() <= shape.len()
            && **form == self.nodes.broadcast_layout(source, shape.len())
            && (0..shape.len()).all(|axis| {
                let own = (axis + self.nodes[source].shape.len()).checked_sub(shape.len());
                !form.has(axis) || own.map(|own| self.nodes[source].shape[own]) == Some(shape[axis])
            })
        {
            return source;
        }
        let axes = (0..shape.len()).skip_while(|&axis| !form.has(axis));
        let least: Vec<_> =
            axes.clone().map(|a| if form.has(a) { shape[a] } else { Dim::ONE }).collect();
        self.view(source, &form.reordered(axes.map(Some)), &least)
    }

    fn reduce(&mut self, fold: Fold, axes: u8, node: Node) -> Id {
        let input = &self.nodes[node.inputs[0]];
        match input.op {
            _ if input.shape == node.shape => node.inputs[0],
            Op::Reduce(inner, others) if inner == fold => {
                let inputs = input.inputs.clone();
                self.intern(Node { op: Op::Reduce(fold, axes | others), inputs, ..node })
            }
            _ => self.intern(node),
        }
    }

    /// Equal pieces lie along a new axis, where a kernel can choose among them or repeat one.
    fn cat(&mut self, axis: usize, node: Node) -> Id {
        let (first, count) = (node.inputs[0], node.inputs.len());
        let mut shape = self.nodes[first].shape.clone();
        let is_repeat = node.inputs.iter().all(|&piece| piece == first);
        let are_equal = node.inputs.iter().all(|&piece| self.nodes[piece].shape == shape);
        if shape.len() == MAX_AXES || !(is_repeat || are_equal && count <= MAX_STACKED) {
            return self.intern(node);
        }
        shape.insert(axis, Dim::ONE);
        let inputs: Vec<Id> =
            node.inputs.iter().map(|&piece| self.reshape(piece, &shape)).collect();
        shape[axis] = count.into();
        let stacked = if is_repeat {
            self.broadcast(inputs[0], &shape)
        } else {
            self.intern(Node::new(Op::Stack(axis), &inputs, node.dtype, &shape))
        };
        self.reshape(stacked, &node.shape)
    }

    fn float(&mut self, value: f32, dtype: DType) -> Id {
        self.intern(Node::new(Op::Scalar(attn_api::ir::Scalar::F32(value)), &[], dtype, &[]))
    }
}
