//! The graph as its author writes it.

mod arithmetic;
mod dropout;
mod layout;
mod sources;
mod written;

use std::cell::RefCell;
use std::fmt;

use attn_api::DType;
use attn_api::backend::fusion::MAX_AXES;
use attn_api::internal::{check_limit, try_push};

use super::dim::{Dim, MAX_SYMBOLS, Shape};
use super::node::{Id, Node, Op};
use super::{Error, Result};
pub use arithmetic::Operand;
use written::Window;
pub(super) use written::Written;

/// The axes that a tensor can have, and so an input or an output.
pub(super) const TENSOR_AXES: usize = 4;
const MAX_NODES: usize = 1 << 20;
/// Elements in one value. Its size in bytes then fits an address.
const MAX_ELEMENTS: usize = isize::MAX as usize / 8;

/// A computation in plain operations, for an [`Engine`](super::Engine) to compile.
#[derive(Debug, Default)]
pub struct Graph(pub(super) RefCell<Written>);

/// A tensor in a [`Graph`].
///
/// Methods are named as candle's are, but every one broadcasts as NumPy does, and an axis may be
/// negative to count from the end. Both sides of an operation have one type, which a Rust number
/// takes on. A value has at most six axes.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    graph: &'g Graph,
    pub(super) id: Id,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of nodes so far. Errors and reports name nodes by their place among them.
    pub fn node_count(&self) -> usize {
        self.0.borrow().nodes.len()
    }

    /// A size that each call sets through the shapes of its inputs, such as a batch size or a
    /// length. The cost model assumes the `typical` value. A graph may have eight.
    pub fn dim(&self, name: &str, typical: usize) -> Result<Dim> {
        let mut written = self.0.borrow_mut();
        let index = written.symbols.len();
        check_limit("the number of variable sizes", index + 1, MAX_SYMBOLS)?;
        if typical == 0 || written.symbols.iter().any(|known| known == name) {
            return Err(Error::graph(format!(
                "`{name}` needs a new name and a typical size above 0"
            )));
        }
        written.symbols.push(name.into());
        written.typical.0[index] = typical;
        Ok(Dim::symbol(index))
    }

    /// A tensor that each call supplies, in the order of these declarations. Weights are inputs
    /// too. It has up to four axes, and is f32, f16, bf16, i32, i64 or bool.
    pub fn input(&self, name: &str, dtype: DType, shape: impl Shape) -> Result<Value<'_>> {
        let shape = shape.into_dims();
        if shape.len() > TENSOR_AXES {
            return Err(self.refuse("input", format!("`{name}` has more than {TENSOR_AXES} axes")));
        }
        let index = self.0.borrow().inputs.len();
        let value = self.add("input", Node::new(Op::Input(index), &[], dtype, &shape))?;
        self.0.borrow_mut().inputs.push((name.into(), value.id));
        Ok(value)
    }

    /// A value like a node of another graph.
    pub(super) fn stand_in(&self, node: &Node) -> Result<Value<'_>> {
        self.add("input", Node::new(Op::Position, &[], node.dtype, &node.shape))
    }

    fn add(&self, method: &'static str, node: Node) -> Result<Value<'_>> {
        use DType::{BF16, Bool, F16, F32, I32, I64};
        if !matches!(node.dtype, F32 | F16 | BF16 | I32 | I64 | Bool) {
            return Err(self.refuse(method, format!("graphs do not take {}", node.dtype)));
        }
        self.check_sizes(method, &node.shape)?;
        self.check_more_nodes(1)?;
        let mut written = self.0.borrow_mut();
        try_push(&mut written.nodes, node)?;
        written.methods.push(method);
        Ok(Value { graph: self, id: written.nodes.len() - 1 })
    }

    fn check_more_nodes(&self, more: usize) -> Result<()> {
        Ok(check_limit("the number of nodes", self.node_count().saturating_add(more), MAX_NODES)?)
    }

    fn check_sizes(&self, method: &'static str, shape: &[Dim]) -> Result<()> {
        let (len, symbols) = (Dim::product(shape), self.0.borrow().symbols.len());
        let fault = if shape.len() > MAX_AXES {
            "has more than six axes"
        } else if len.is_zero() {
            "has an axis of size 0"
        } else if len.factor() > MAX_ELEMENTS {
            "does not fit the address space"
        } else if len.fixed().is_none() && len.symbols().any(|symbol| symbol >= symbols) {
            "has a size from another graph"
        } else {
            return Ok(());
        };
        Err(self.refuse(method, format!("the shape {} {fault}", self.0.borrow().shape(shape))))
    }

    /// An error that names the node which would have been made.
    fn refuse(&self, method: &str, reason: impl Into<String>) -> Error {
        let node = format!("#{} {method}", self.0.borrow().nodes.len());
        Error::Node { node, reason: reason.into() }
    }

    pub(super) fn own(&self, value: Value<'_>) -> Result<Id> {
        let is_own = std::ptr::eq(self, value.graph);
        is_own
            .then_some(value.id)
            .ok_or_else(|| Error::graph(format!("{value:?} is of another graph")))
    }
}

impl<'g> Value<'g> {
    /// The graph that it is in.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.graph.0.borrow().nodes[self.id].dtype
    }

    /// The size of each axis.
    pub fn dims(self) -> Vec<Dim> {
        self.graph.0.borrow().nodes[self.id].shape.clone()
    }

    /// The size of one axis.
    pub fn dim(self, axis: isize) -> Result<Dim> {
        Ok(self.dims()[self.axis("dim", axis, self.rank())?])
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.graph.0.borrow().nodes[self.id].shape.len()
    }

    fn axis(self, method: &str, axis: isize, count: usize) -> Result<usize> {
        let index = if axis < 0 { count.checked_add_signed(axis) } else { Some(axis as usize) };
        let refuse = || self.graph.refuse(method, format!("{self:?} has no axis {axis}"));
        index.filter(|&index| index < count).ok_or_else(refuse)
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let written = self.graph.0.borrow();
        let node = &written.nodes[self.id];
        write!(f, "{} ({}{})", written.label(self.id), node.dtype, written.shape(&node.shape))
    }
}

/// NumPy's rule.
fn broadcast(a: &[Dim], b: &[Dim]) -> Option<Vec<Dim>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == Dim::ONE {
            *size = other;
        } else if other != Dim::ONE && other != *size {
            return None;
        }
    }
    Some(shape)
}
