//! Finds written-out attention: a product, an elementwise chain, a softmax, optional dropout and
//! another product.

mod options;
mod terms;

use std::collections::HashMap;

use attn_api::backend::Problem;
use attn_api::ir::{BinaryOp, UnaryOp};
use attn_api::{DType, Layout, Tensors, View, ViewMut};

use super::dim::{Dim, Sizes};
use super::form::{Form, Misfit};
use super::fuser::Context;
use super::group::{Group, Limits, Role};
use super::node::{Fold, Id, Nodes, Op};
use terms::Score;

/// Tensors that the chain may read, and operations in it.
const CHAIN_LIMITS: Limits = Limits { operations: 128, tensors: 12 };

/// A value's elements as a tensor with four axes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub(super) node: Id,
    pub(super) shape: [Dim; 4],
    pub(super) form: Form,
}

/// One call of an attention kernel.
#[derive(Debug)]
pub(super) struct AttentionCall {
    /// Last first. The first is the value that is written.
    pub(super) members: Vec<Id>,
    /// The queries, keys and values, and then what the chain reads.
    pub(super) parts: Vec<Part>,
    pub(super) out: Part,
    score: Score,
    dropout: Option<(f32, u64)>,
}

impl AttentionCall {
    pub(super) fn inputs(&self) -> Vec<Id> {
        let mut inputs: Vec<Id> = self.parts.iter().map(|part| part.node).collect();
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }
}

impl Part {
    pub(super) fn layout(&self, nodes: &Nodes, sizes: &Sizes) -> attn_api::Result<Layout> {
        let strides = [0, 1, 2, 3].map(|axis| sizes.of(self.form.strides[axis]) as isize);
        let (dtype, offset) = (nodes[self.node].stored_type(), sizes.sum(&self.form.offset));
        Layout::strided(dtype, &sizes.all(&self.shape), &strides, offset)
    }
}

/// `None` if the product's left side is no softmax. An error says why one is not fused.
pub(super) fn recognise(
    context: &Context<'_>,
    product: Id,
) -> Option<Result<AttentionCall, String>> {
    let nodes = context.nodes;
    let (mut members, mut dropout) = (vec![product], None);
    let mut weights = nodes[product].inputs[0];
    loop {
        match nodes[weights].op {
            Op::Cast if nodes[nodes[weights].inputs[0]].dtype.is_float() => {}
            Op::Dropout { rate, seed } if dropout.is_none() => {
                dropout = Some((f32::from_bits(rate), seed))
            }
            _ => break,
        }
        members.push(weights);
        weights = nodes[weights].inputs[0];
    }
    let (scores, axes) = softmax_input(nodes, nodes.source(weights), &mut members)?;
    let (shape, rank) = (&nodes[scores].shape, nodes[scores].shape.len());
    let fault = if nodes.source(weights) != weights || nodes[weights].shape != *shape {
        "the weights are reshaped after the softmax"
    } else if axes != 1 << (rank - 1) {
        "the softmax is not along the keys"
    } else if rank > 4 {
        "the scores have more than four axes"
    } else if nodes[product].shape[..nodes[product].shape.len() - 1] != shape[..rank - 1] {
        "the values have more batches or heads than the scores"
    } else {
        return Some(assemble(context, members, scores, dropout));
    };
    Some(Err(fault.into()))
}

/// `x` and the axes, if `id` is `e / sum(e)` for `e = exp(x)` or `exp(x - max(x))`.
fn softmax_input(nodes: &Nodes, id: Id, members: &mut Vec<Id>) -> Option<(Id, u8)> {
    let inputs = |id: Id, op: Op| (nodes[id].op == op).then_some(&nodes[id].inputs[..]);
    // What a reduction is of, and its axes, if it broadcasts back along those.
    let reduced = |id: Id, wanted: Fold| {
        let source = nodes.source(id);
        let (Op::Reduce(fold, axes), rank) = (&nodes[source].op, nodes[source].shape.len()) else {
            return None;
        };
        let is_aligned = nodes[id].shape.len() <= rank
            && nodes.broadcast_layout(id, rank) == nodes.layout(source);
        (*fold == wanted && is_aligned).then(|| (nodes[source].inputs[0], *axes))
    };
    let &[powers, total] = inputs(id, Op::Binary(BinaryOp::Div))? else { return None };
    let (_, axes) = reduced(total, Fold::Sum).filter(|&(summed, _)| summed == powers)?;
    let exponent = inputs(powers, Op::Unary(UnaryOp::Exp))?[0];
    members.extend([id, nodes.source(total), powers]);
    match inputs(exponent, Op::Binary(BinaryOp::Sub)) {
        Some(&[x, peak]) if reduced(peak, Fold::Max) == Some((x, axes)) => {
            members.extend([exponent, nodes.source(peak)]);
            Some((x, axes))
        }
        _ => Some((exponent, axes)),
    }
}

fn assemble(
    context: &Context<'_>,
    mut members: Vec<Id>,
    scores: Id,
    dropout: Option<(f32, u64)>,
) -> Result<AttentionCall, String> {
    let (nodes, product) = (context.nodes, members[0]);
    let shape = &nodes[scores].shape;
    let axes @ [batch, heads, rows, keys] = std::array::from_fn(|axis| {
        (axis + shape.len()).checked_sub(4).map_or(Dim::ONE, |a| shape[a])
    });
    let mut chain = chain_of(nodes, &axes, scores, &[]);
    let is_scores = |entry: &&super::group::Entry| {
        let node = &nodes[entry.node];
        (&node.op, &node.shape, entry.role, entry.form)
            == (&Op::Matmul, shape, Role::Open, Form::dense(&axes))
    };
    let dots = chain.entries.iter().filter(is_scores).map(|entry| entry.node).min();
    let dots =
        dots.ok_or("the softmax's input is no elementwise function of a product of its shape")?;

    let mut changes = changes_of(nodes, &chain, dots);
    // A score expression cannot round, so a side input's cast is left to an earlier kernel.
    let rounds = |&id: &Id| {
        nodes[id].op == Op::Cast
            && matches!(nodes[id].dtype, DType::F16 | DType::BF16)
            && !changes.contains(&id)
            && !is_choice(nodes, id)
    };
    let casts: Vec<Id> = chain.members.iter().copied().filter(rounds).collect();
    if !casts.is_empty() {
        chain = chain_of(nodes, &axes, scores, &casts);
        changes = changes_of(nodes, &chain, dots);
    }
    members.extend(changes.iter().rev());
    if let Some(leak) = nodes.leak(&members, product, &context.readers) {
        return Err(format!("its inner value {} is needed elsewhere", context.label(leak)));
    }

    let [q, k, v] = [nodes[dots].inputs[0], nodes[dots].inputs[1], nodes[product].inputs[1]];
    let last = |id: Id| nodes[id].shape[nodes[id].shape.len() - 1];
    if last(q).fixed().is_none() || last(v).fixed().is_none() {
        return Err("its head size is variable, so a call could pass the backend's limit".into());
    }
    let part = |id: Id, order: [usize; 4], [len, features]: [Dim; 2]| Part {
        node: nodes.source(id),
        shape: [batch, heads, len, features],
        form: nodes.broadcast_layout(id, 4).reordered(order.map(Some)),
    };
    let mut kv = [part(k, [0, 1, 3, 2], [keys, last(q)]), part(v, [0, 1, 2, 3], [keys, last(v)])];
    let shared = kv.map(|part| without_repeats(nodes, part));
    if shared[0].shape[1] == shared[1].shape[1] {
        kv = shared;
    }
    let mut parts = vec![part(q, [0, 1, 2, 3], [rows, last(q)]), kv[0], kv[1]];
    let (template, result) = chain.expression(nodes).map_err(|error| error.to_string())?;
    let score = Score::new(&template, result, dots, &mut parts)
        .ok_or("its chain rounds a side input to 16 bits")?;
    if let Some(part) = parts.iter().find(|part| members.contains(&part.node)) {
        return Err(format!(
            "its inner value {} is also read in another order",
            context.label(part.node)
        ));
    }
    let out = part(product, [0, 1, 2, 3], [rows, last(v)]);
    let call = AttentionCall { members, parts, out, score, dropout };
    check_device(context, &call).map(|()| call)
}

/// The elementwise operations that give the scores. A side input joins if it follows positions
/// alone, or if it would take as much memory as a head's scores.
fn chain_of(nodes: &Nodes, axes: &[Dim; 4], scores: Id, barred: &[Id]) -> Group {
    let mut chain = Group::over(nodes, axes, scores);
    let mut before = Id::MAX;
    let is_open = |entry: &&super::group::Entry| entry.role == Role::Open;
    while let Some(id) =
        chain.entries.iter().filter(is_open).map(|e| e.node).filter(|&id| id < before).max()
    {
        before = id;
        let spans = |form: &Form| (2..4).all(|axis| form.has(axis) || axes[axis] == Dim::ONE);
        let is_large = chain.entries.iter().any(|entry| entry.node == id && spans(&entry.form));
        if nodes[id].op.is_elementwise()
            && !barred.contains(&id)
            && (is_large || is_positional(nodes, id))
        {
            let mut longer = chain.clone();
            let joined = longer.join(nodes, id).and_then(|()| longer.check(nodes, CHAIN_LIMITS));
            if joined.is_ok() && longer.axes.len() == 4 {
                chain = longer;
            }
        }
    }
    chain
}

/// The product `dots`, and the chain's operations that depend on it, in order.
fn changes_of(nodes: &Nodes, chain: &Group, dots: Id) -> Vec<Id> {
    let mut changes = vec![dots];
    for &member in chain.members.iter().rev() {
        if nodes[member].inputs.iter().any(|&input| changes.contains(&nodes.source(input))) {
            changes.push(member);
        }
    }
    changes
}

/// Whether the value is one of two numbers, as a condition says.
fn is_choice(nodes: &Nodes, mut id: Id) -> bool {
    let is_number = |id: Id| matches!(nodes[nodes.source(id)].op, Op::Scalar(_));
    loop {
        let node = &nodes[nodes.source(id)];
        id = match (&node.op, &node.inputs[..]) {
            _ if node.dtype == DType::Bool => return true,
            (Op::Select, &[_, a, b]) => return is_number(a) && is_number(b),
            (Op::Copy | Op::Cast | Op::Unary(_), &[a]) => a,
            (Op::Binary(_), &[a, b]) if is_number(b) => a,
            (Op::Binary(_), &[a, b]) if is_number(a) => b,
            _ => return false,
        };
    }
}

/// Whether a few elementwise steps make the value from no memory.
fn is_positional(nodes: &Nodes, id: Id) -> bool {
    let mut open = vec![id];
    for _ in 0..32 {
        match open.pop().map(|id| &nodes[nodes.source(id)]) {
            Some(node) if node.op.is_elementwise() || node.op.is_virtual() => {
                open.extend(&node.inputs)
            }
            other => return other.is_none(),
        }
    }
    false
}

/// Keys or values with each run of equal heads as one, looking through the copy that repeats them.
fn without_repeats(nodes: &Nodes, mut part: Part) -> Part {
    let copy = &nodes[part.node];
    if copy.op == Op::Copy && nodes[nodes.source(copy.inputs[0])].op.is_virtual() {
        return part;
    }
    if copy.op == Op::Copy
        && let Err(Misfit::Split(1, run)) = part.form.coordinates(&part.shape, &copy.shape)
        && let Some(heads) = part.shape[1].checked_div(run)
    {
        let ([batch, _, len, features], mut form) = (part.shape, part.form);
        form.split(1, run);
        let axes = [batch, heads, run, len, features];
        let source = form.within(&axes, &copy.shape, &nodes.layout(copy.inputs[0]));
        if let Some(form) = source.filter(|form| !form.has(2)) {
            let (node, form) =
                (nodes.source(copy.inputs[0]), form.reordered([0, 1, 3, 4].map(Some)));
            return Part { node, shape: [batch, heads, len, features], form };
        }
    }
    if !part.form.has(1) {
        part.shape[1] = Dim::ONE;
    }
    part
}

fn check_device(context: &Context<'_>, call: &AttentionCall) -> Result<(), String> {
    let sizes = &context.written.typical;
    let problem = || {
        let views =
            call.parts.iter().map(|part| part.layout(context.nodes, sizes).map(View::placeholder));
        let views = views.collect::<attn_api::Result<Vec<_>>>()?;
        let out = call.out.layout(context.nodes, sizes)?;
        let attention = call.options(sizes, &views, out)?.try_map(|_, &part| Ok(views[part]))?;
        Problem::new(
            &attention,
            Tensors::new(views[0], views[1], views[2], ViewMut::placeholder(out)?),
        )
    };
    let backend = context.backend;
    let checked = problem().and_then(|problem| backend.features().check(backend.name(), &problem));
    checked.map_err(|error| error.to_string())
}

/// Where a result's only reader copies it into another order, as joining the heads does, the kernel
/// writes that order itself.
pub(super) fn absorb_transposes<'a>(
    context: &Context<'_>,
    calls: impl Iterator<Item = &'a mut AttentionCall>,
) {
    let nodes = context.nodes;
    let is_copy = |&id: &Id| nodes[id].op == Op::Copy && context.readers[id] > 0;
    let copies = (0..nodes.list.len()).filter(is_copy);
    let copies: HashMap<Id, Id> =
        copies.map(|id| (nodes.source(nodes[id].inputs[0]), id)).collect();
    for call in calls.filter(|call| context.readers[call.out.node] == 1) {
        let Some(&copy) = copies.get(&call.out.node) else { continue };
        let (shape, read) = (&nodes[copy].shape, nodes.layout(nodes[copy].inputs[0]));
        let order = [0, 1, 2, 3].map(|axis| {
            let own = (call.out.shape[axis], call.out.form.strides[axis]);
            (0..shape.len()).find(|&other| (shape[other], read.strides[other]) == own)
        });
        let is_found = |axis: usize| order[axis].is_some() || call.out.shape[axis] == Dim::ONE;
        if nodes[copy].len() == nodes[call.out.node].len() && (0..4).all(is_found) {
            call.out = Part { node: copy, form: Form::dense(shape).reordered(order), ..call.out };
            call.members.insert(0, copy);
        }
    }
}
