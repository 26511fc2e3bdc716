//! Operations that move elements. Most cost nothing, since kernels read through them.

use attn_api::DType;
use attn_api::backend::fusion::MAX_AXES;
use attn_api::ir::Type;

use super::{Operand, Value, Window, broadcast};
use crate::fusion::form::Form;
use crate::fusion::node::{Node, Op, kind};
use crate::fusion::{Dim, Error, Result, Shape};

impl<'g> Value<'g> {
    /// The same elements in row-major order, under another shape.
    pub fn reshape(self, shape: impl Shape) -> Result<Self> {
        self.reshaped("reshape", &shape.into_dims())
    }

    /// Merges the axes from `first` on.
    pub fn flatten_from(self, first: isize) -> Result<Self> {
        let mut shape = self.dims();
        let merged = shape.split_off(self.axis("flatten_from", first, self.rank())?);
        shape.push(Dim::product(&merged));
        self.reshaped("flatten_from", &shape)
    }

    /// Adds an axis of size 1.
    pub fn unsqueeze(self, axis: isize) -> Result<Self> {
        let mut shape = self.dims();
        shape.insert(self.axis("unsqueeze", axis, self.rank() + 1)?, Dim::ONE);
        self.reshaped("unsqueeze", &shape)
    }

    /// Removes an axis of size 1.
    pub fn squeeze(self, axis: isize) -> Result<Self> {
        let mut shape = self.dims();
        if shape.remove(self.axis("squeeze", axis, self.rank())?) != Dim::ONE {
            return Err(self.graph.refuse("squeeze", format!("axis {axis} of {self:?} is not 1")));
        }
        self.reshaped("squeeze", &shape)
    }

    /// Swaps two axes.
    pub fn transpose(self, a: isize, b: isize) -> Result<Self> {
        let axis = |axis| self.axis("transpose", axis, self.rank());
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(axis(a)?, axis(b)?);
        self.permuted("transpose", &order)
    }

    /// Swaps the last two axes.
    pub fn t(self) -> Result<Self> {
        self.transpose(-2, -1)
    }

    /// The value whose axis `i` is this one's axis `order[i]`.
    pub fn permute(self, order: impl AsRef<[usize]>) -> Result<Self> {
        let (order, rank) = (order.as_ref(), self.rank());
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            return Err(self.graph.refuse("permute", format!("{order:?} is no order of {self:?}")));
        }
        self.permuted("permute", order)
    }

    /// The value itself: the engine chooses layouts.
    pub fn contiguous(self) -> Result<Self> {
        Ok(self)
    }

    /// Keeps `len` indices of an axis, from `start`. Variable sizes are checked at each call.
    pub fn narrow(self, axis: isize, start: impl Into<Dim>, len: impl Into<Dim>) -> Result<Self> {
        let (axis, start, len) =
            (self.axis("narrow", axis, self.rank())?, start.into(), len.into());
        let mut shape = self.dims();
        let size = std::mem::replace(&mut shape[axis], len);
        self.graph.check_sizes("narrow", &[start.max(Dim::ONE)])?;
        if let [Some(start), Some(len), Some(size)] = [start, len, size].map(Dim::fixed)
            && start.saturating_add(len) > size
        {
            let reason = format!("{len} indices from {start} leave axis {axis} of {self:?}");
            return Err(self.graph.refuse("narrow", reason));
        }
        let dense = Form::dense(&self.dims());
        let form = dense.shifted(start * dense.strides[axis]).expect("it has no other offset");
        let value = self.view("narrow", form, &shape)?;
        self.graph.0.borrow_mut().windows.push(Window { node: value.id, ends: [start, len], size });
        Ok(value)
    }

    /// Cuts an axis into `count` equal parts.
    pub fn chunk(self, count: usize, axis: isize) -> Result<Vec<Self>> {
        let len = self.dim(axis)?.checked_div(count).ok_or_else(|| {
            self.graph.refuse("chunk", format!("{count} does not divide axis {axis} of {self:?}"))
        })?;
        self.graph.check_more_nodes(count)?;
        (0..count).map(|part| self.narrow(axis, len * part, len)).collect()
    }

    /// Repeats the value along axes of size 1, and along new leading ones.
    pub fn broadcast_as(self, shape: impl Shape) -> Result<Self> {
        let (shape, own) = (shape.into_dims(), self.dims());
        if broadcast(&own, &shape).as_ref() != Some(&shape) {
            let shape = self.graph.0.borrow().shape(&shape);
            return Err(self
                .graph
                .refuse("broadcast_as", format!("{self:?} cannot become {shape}")));
        }
        let order = (0..shape.len()).map(|axis| axis.checked_sub(shape.len() - own.len()));
        self.view("broadcast_as", Form::dense(&own).reordered(order), &shape)
    }

    /// [`broadcast_as`](Self::broadcast_as), by its other name.
    pub fn expand(self, shape: impl Shape) -> Result<Self> {
        self.broadcast_as(shape)
    }

    /// Joins values along an axis. Their sizes there are fixed, or multiples of one variable size.
    pub fn cat(pieces: &[Self], axis: isize) -> Result<Self> {
        let first = *pieces.first().ok_or_else(|| Error::graph("`cat` was given no values"))?;
        let axis = first.axis("cat", axis, first.rank())?;
        let mut shape = first.dims();
        shape[axis] = Dim::ZERO;
        for piece in pieces {
            first.graph.own(*piece)?;
            let refuse = |why| first.graph.refuse("cat", format!("{first:?} and {piece:?} {why}"));
            let dims = piece.dims();
            let is_like = |other: usize| other == axis || dims[other] == shape[other];
            if (piece.dtype(), dims.len()) != (first.dtype(), shape.len())
                || !(0..dims.len()).all(is_like)
            {
                return Err(refuse("differ in type or along another axis"));
            }
            let sum = shape[axis].checked_add(dims[axis]);
            shape[axis] = sum.ok_or_else(|| refuse("would need a sum of unlike sizes"))?;
        }
        let inputs = pieces.iter().map(|piece| piece.id).collect();
        first.graph.add("cat", Node { op: Op::Cat(axis), inputs, dtype: first.dtype(), shape })
    }

    /// Joins values of one shape along a new axis.
    pub fn stack(pieces: &[Self], axis: isize) -> Result<Self> {
        let pieces = pieces.iter().map(|piece| piece.unsqueeze(axis));
        Self::cat(&pieces.collect::<Result<Vec<_>>>()?, axis)
    }

    /// The rows of this float table at integer `ids` of any shape, each clamped into the table.
    pub fn embedding(self, ids: impl Into<Operand<'g>>) -> Result<Self> {
        let ids = self.resolve(ids.into(), DType::I32)?;
        if !self.dtype().is_float() || self.rank() == 0 || kind(ids.dtype()) != Type::I32 {
            let reason = format!("{self:?} must be rows of floats, and {ids:?} integers");
            return Err(self.graph.refuse("embedding", reason));
        }
        let shape = [&ids.dims(), &self.dims()[1..]].concat();
        self.graph.add("embedding", Node::new(Op::Gather, &[self.id, ids.id], self.dtype(), &shape))
    }

    /// [`embedding`](Self::embedding) along any axis, for `ids` with one axis.
    pub fn index_select(self, ids: impl Into<Operand<'g>>, axis: isize) -> Result<Self> {
        let ids = self.resolve(ids.into(), DType::I32)?;
        if ids.rank() != 1 {
            return Err(self.graph.refuse("index_select", format!("{ids:?} must have one axis")));
        }
        self.transpose(0, axis)?.embedding(ids)?.transpose(0, axis)
    }

    pub(super) fn reshaped(self, method: &'static str, shape: &[Dim]) -> Result<Self> {
        if Dim::product(shape) != Dim::product(&self.dims()) {
            let shape = self.graph.0.borrow().shape(shape);
            return Err(self.graph.refuse(method, format!("{self:?} does not fill {shape}")));
        }
        self.view(method, Form::dense(&shape[..shape.len().min(MAX_AXES)]), shape)
    }

    fn permuted(self, method: &'static str, order: &[usize]) -> Result<Self> {
        let own = self.dims();
        let shape: Vec<Dim> = order.iter().map(|&axis| own[axis]).collect();
        self.view(method, Form::dense(&own).reordered(order.iter().copied().map(Some)), &shape)
    }

    fn view(self, method: &'static str, form: Form, shape: &[Dim]) -> Result<Self> {
        let walked =
            shape.iter().enumerate().map(|(axis, &size)| (size != Dim::ONE).then_some(axis));
        let op = Op::View(Box::new(form.reordered(walked)));
        self.graph.add(method, Node::new(op, &[self.id], self.dtype(), shape))
    }
}
