use attn_api::backend::Problem;
use attn_api::ir::{self, Coord, Scalar, Type};
use attn_api::{Attention, DType, Layout, Tensors, View, ViewMut};

use super::Value;
use crate::fusion::node::{Node, Op};
use crate::fusion::{Dim, Result};

impl Value<'_> {
    /// Zeroes each element with probability `rate`, and multiplies the rest by `1 / (1 - rate)`.
    ///
    /// The pattern is [attention's](attn_api::backend::Dropout), with the last three axes as head,
    /// row and key and the others as the batch, so that fusing does not change it.
    pub fn dropout(self, rate: f32, seed: u64) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(self.graph.refuse("dropout", format!("{self:?} is not of floats")));
        }
        let layout = Layout::new(DType::F32, &[1; 4])?;
        let any = View::placeholder(layout);
        let tensors = Tensors::new(any, any, any, ViewMut::placeholder(layout)?);
        let problem = Problem::new(&Attention::<View<'_>>::new().dropout(rate, seed), tensors)
            .map_err(|error| self.graph.refuse("dropout", error.to_string()))?;
        let Some(dropout) = problem.dropout() else { return Ok(self) };

        let number =
            |value: Scalar| self.graph.scalar(value.to_bits().cast_signed().into(), DType::I32);
        let mut values: Vec<Self> = Vec::new();
        for node in dropout.keep().nodes() {
            values.push(match node.op() {
                ir::Op::Coord(coord) => self.coordinate(coord)?,
                ir::Op::Constant(value) => number(value)?,
                ir::Op::Parameter(index) => number(dropout.keep().parameters()[index])?,
                ir::Op::Binary(op, a, b) => {
                    let inputs = [values[a.index()], values[b.index()]];
                    self.apply("dropout", Op::Binary(op), &inputs, &[Type::I32])?
                }
                other => unreachable!("the generator has no {other:?}"),
            });
        }
        let (op, keep) = (Op::Dropout { rate: rate.to_bits(), seed }, values[values.len() - 1]);
        self.graph.add("dropout", Node::new(op, &[self.id, keep.id], self.dtype(), &self.dims()))
    }

    fn coordinate(self, coord: Coord) -> Result<Self> {
        let places = match coord {
            Coord::Kv => 0..1,
            Coord::Row => 1..2,
            Coord::Head => 2..3,
            _ => 3..usize::MAX,
        };
        let mut shape = self.dims();
        for (from_end, size) in shape.iter_mut().rev().enumerate() {
            *size = if places.contains(&from_end) { *size } else { Dim::ONE };
        }
        self.graph.add("dropout", Node::new(Op::Position, &[], DType::I32, &shape))
    }
}
