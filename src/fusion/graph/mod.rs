//! The graph as its author writes it.

mod arithmetic;
mod dropout;
mod layout;

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use attn_api::DType;
use attn_api::backend::fusion::MAX_AXES;
use attn_api::ir::{Scalar, Type};

use super::dim::{Dim, MAX_SYMBOLS, Shape, Sizes};
use super::node::{Id, Node, Op, kind};
use super::{Error, Result};
pub use arithmetic::Operand;

/// The axes that a tensor can have, and so an input or an output.
pub(super) const TENSOR_AXES: usize = 4;
/// Elements in one value. Its size in bytes then fits an address.
const MAX_ELEMENTS: usize = isize::MAX as usize / 8;

/// A computation in plain operations, for an [`Engine`](super::Engine) to compile.
#[derive(Debug, Default)]
pub struct Graph(pub(super) RefCell<Written>);

/// A `narrow` that only a call's sizes can check.
#[derive(Clone, Debug)]
struct Window {
    node: Id,
    ends: [Dim; 2],
    size: Dim,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Written {
    pub(super) nodes: Vec<Node>,
    /// The method that made each node.
    methods: Vec<&'static str>,
    pub(super) inputs: Vec<(String, Id)>,
    pub(super) constants: Vec<Arc<[f32]>>,
    pub(super) symbols: Vec<String>,
    pub(super) typical: Sizes,
    windows: Vec<Window>,
}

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
        if index == MAX_SYMBOLS {
            return Err(Error::graph(format!(
                "`{name}` is past the limit of {index} variable sizes"
            )));
        }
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

    /// Row-major f32 values that compiling copies to the device. A matrix that has one value in a
    /// band and another outside it, as a causal mask does, takes no memory and lets attention skip
    /// tiles.
    pub fn constant(&self, values: &[f32], shape: &[usize]) -> Result<Value<'_>> {
        let dims = shape.into_dims();
        if Dim::product(&dims) != values.len().into() {
            let reason = format!("{} values do not fill the shape {shape:?}", values.len());
            return Err(self.refuse("constant", reason));
        }
        if let Some(band) = self.banded(values, shape) {
            return band?.reshape(dims);
        }
        let index = self.0.borrow().constants.len();
        let value = self.add("constant", Node::new(Op::Constant(index), &[], DType::F32, &dims))?;
        self.0.borrow_mut().constants.push(values.into());
        Ok(value)
    }

    fn banded(&self, values: &[f32], shape: &[usize]) -> Option<Result<Value<'_>>> {
        let &[.., rows @ 2..=0x7fff_ffff, columns @ 2..=0x7fff_ffff] = shape else { return None };
        (values.len() == rows * columns).then_some(())?;
        let inside = values[0];
        let outside = *values.iter().find(|value| value.to_bits() != inside.to_bits())?;
        let distance = |place: usize| (place % columns) as i64 - (place / columns) as i64;
        let kept = (0..values.len()).filter(|&place| values[place].to_bits() == inside.to_bits());
        let (low, high) = (kept.clone().map(distance).min()?, kept.map(distance).max()?);
        let expected =
            |place| if (low..=high).contains(&distance(place)) { inside } else { outside };
        let is_band = (0..values.len()).all(|at| values[at].to_bits() == expected(at).to_bits());
        is_band.then(|| {
            let distance = self.arange(columns)?.sub(self.arange(rows)?.unsqueeze(1)?)?;
            let is_kept = distance.ge(low as f64)?.and(distance.le(high as f64)?)?;
            is_kept.where_cond(f64::from(inside), f64::from(outside))
        })
    }

    /// A value with no axes.
    pub fn scalar(&self, value: f64, dtype: DType) -> Result<Value<'_>> {
        let scalar = match kind(dtype) {
            Type::F32 => Scalar::F32(value as f32),
            Type::Bool => Scalar::Bool(value != 0.0),
            Type::I32 if f64::from(value as i32) == value => Scalar::I32(value as i32),
            Type::I32 => return Err(self.refuse("scalar", format!("{value} is not an i32"))),
        };
        self.add("scalar", Node::new(Op::Scalar(scalar), &[], dtype, &[]))
    }

    /// A size as an i32 with no axes.
    pub fn size(&self, dim: Dim) -> Result<Value<'_>> {
        self.check_sizes("size", &[dim])?;
        self.add("size", Node::new(Op::Size(dim), &[], DType::I32, &[]))
    }

    /// The i32s from 0 to below `len`. They take no memory.
    pub fn arange(&self, len: impl Into<Dim>) -> Result<Value<'_>> {
        self.add("arange", Node::new(Op::Position, &[], DType::I32, &[len.into()]))
    }

    /// A square of ones on and below the diagonal, and zeros above.
    pub fn tril2(&self, len: impl Into<Dim>, dtype: DType) -> Result<Value<'_>> {
        let positions = self.arange(len)?;
        positions.le(positions.unsqueeze(1)?)?.to_dtype(dtype)
    }

    /// A square of ones on and above the diagonal, and zeros below.
    pub fn triu2(&self, len: impl Into<Dim>, dtype: DType) -> Result<Value<'_>> {
        self.tril2(len, dtype)?.t()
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
        let mut written = self.0.borrow_mut();
        written.nodes.push(node);
        written.methods.push(method);
        Ok(Value { graph: self, id: written.nodes.len() - 1 })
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

impl Written {
    pub(super) fn label(&self, id: Id) -> String {
        match self.nodes[id].op {
            Op::Input(index) => format!("#{id} `{}`", self.inputs[index].0),
            _ => format!("#{id} {}", self.methods[id]),
        }
    }

    pub(super) fn shape(&self, shape: &[Dim]) -> String {
        let size = |dim: &Dim| {
            let number = (dim.factor() != 1 || *dim == Dim::ONE).then(|| dim.factor().to_string());
            let name = |symbol| self.symbols.get(symbol).cloned().unwrap_or_else(|| "?".to_owned());
            number.into_iter().chain(dim.symbols().map(name)).collect::<Vec<_>>().join("*")
        };
        format!("[{}]", shape.iter().map(size).collect::<Vec<_>>().join(", "))
    }

    /// The sizes that inputs of these types and shapes set, checked against the whole graph.
    pub(super) fn bind(&self, given: &[(DType, &[usize])]) -> Result<Sizes> {
        self.check_count(given.len())?;
        let (mut sizes, mut is_set) = (Sizes::default(), [false; MAX_SYMBOLS]);
        for (&(_, id), (_, shape)) in self.inputs.iter().zip(given) {
            for (&dim, size) in self.nodes[id].shape.iter().zip(*shape) {
                if let Some(symbol) = lone_symbol(dim).filter(|&symbol| !is_set[symbol]) {
                    (sizes.0[symbol], is_set[symbol]) = (size / dim.factor(), true);
                }
            }
        }
        for (index, (&(_, id), &(dtype, shape))) in self.inputs.iter().zip(given).enumerate() {
            let node = &self.nodes[id];
            let expected = sizes.all(&node.shape);
            if (dtype, shape) != (node.dtype, &expected) {
                let declared = format!("{}{}", node.dtype, self.shape(&node.shape));
                let reason =
                    format!("it is {dtype}{shape:?}, but must be {declared}, here {expected:?}");
                return Err(self.refuse_input(index, reason));
            }
        }
        self.check_fit(&sizes).map(|()| sizes)
    }

    pub(super) fn check_count(&self, given: usize) -> Result<()> {
        match self.inputs.len() {
            wanted if wanted == given => Ok(()),
            wanted => Err(Error::graph(format!("it has {wanted} inputs, but was given {given}"))),
        }
    }

    pub(super) fn refuse_input(&self, index: usize, reason: String) -> Error {
        Error::Tensor { tensor: format!("input `{}`", self.inputs[index].0), reason }
    }

    pub(super) fn check_fit(&self, sizes: &Sizes) -> Result<()> {
        let refuse = |id, reason| Err(Error::Node { node: self.label(id), reason });
        for &Window { node, ends: [start, len], size } in &self.windows {
            let [start, len, size] = [start, len, size].map(|dim| sizes.of(dim));
            if start.saturating_add(len) > size {
                return refuse(node, format!("{len} indices from {start} leave an axis of {size}"));
            }
        }
        // Strides stay as large when another axis is empty.
        let padded = Sizes(sizes.0.map(|size| size.max(1)));
        for (id, node) in self.nodes.iter().enumerate() {
            let (count, limit) = match node.op {
                Op::Size(dim) => (dim, i32::MAX as usize),
                Op::Position => (node.len(), i32::MAX as usize),
                _ => (node.len(), MAX_ELEMENTS),
            };
            if padded.of(count) > limit {
                return refuse(id, format!("its size is past the limit of {limit}"));
            }
            if matches!(node.op, Op::Reduce(..) | Op::Matmul | Op::Gather)
                && sizes.of(node.len()) > 0
                && sizes.of(self.nodes[node.inputs[0]].len()) == 0
            {
                return refuse(id, "it needs elements from an empty axis".into());
            }
        }
        Ok(())
    }

    pub(super) fn check_symbols(&self) -> Result<()> {
        let dims = self.inputs.iter().flat_map(|&(_, id)| &self.nodes[id].shape);
        let set: Vec<usize> = dims.filter_map(|&dim| lone_symbol(dim)).collect();
        match (0..self.symbols.len()).find(|symbol| !set.contains(symbol)) {
            Some(unset) => Err(Error::graph(format!("no input sets `{}`", self.symbols[unset]))),
            None => Ok(()),
        }
    }
}

fn lone_symbol(dim: Dim) -> Option<usize> {
    let mut symbols = dim.symbols();
    symbols.next().filter(|_| symbols.next().is_none())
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
