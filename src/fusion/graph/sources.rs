//! Values that no call supplies.

use attn_api::DType;
use attn_api::ir::{Scalar, Type};

use super::{Graph, Value};
use crate::fusion::node::{Node, Op, kind};
use crate::fusion::{Dim, Result};

impl Graph {
    /// Row-major f32 values that compiling copies to the device. A matrix that has one value in a
    /// band and another outside it, as a causal mask does, takes no memory and lets attention skip
    /// tiles.
    pub fn constant(&self, values: &[f32], shape: &[usize]) -> Result<Value<'_>> {
        let dims = Vec::from_iter(shape.iter().map(|&size| Dim::from(size)));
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
}
