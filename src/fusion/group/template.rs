//! A job whose sizes are still open.

use attn_api::backend::fusion::{Access, Draft, Kind, Program};
use attn_api::ir::Scalar;

use crate::fusion::dim::{Dim, Sizes};
use crate::fusion::form::Form;
use crate::fusion::node::Id;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::fusion) enum Parameter {
    Number(Scalar),
    Size(Dim),
    Reciprocal(Dim),
}

impl Parameter {
    pub(in crate::fusion) fn at(self, sizes: &Sizes) -> Scalar {
        match self {
            Self::Number(value) => value,
            Self::Size(dim) => Scalar::I32(sizes.of(dim) as i32),
            Self::Reciprocal(dim) => Scalar::F32((sizes.of(dim) as f32).recip()),
        }
    }
}

/// Row-major places in a value, or with no value the places themselves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::fusion) struct Reach {
    pub(in crate::fusion) node: Option<Id>,
    pub(in crate::fusion) form: Form,
    /// The size and stride of one more axis.
    pub(in crate::fusion) depth: (Dim, Dim),
}

impl Reach {
    pub(in crate::fusion) fn new(node: Option<Id>, form: Form) -> Self {
        Self { node, form, depth: (Dim::ONE, Dim::ZERO) }
    }
}

#[derive(Clone, Debug)]
pub(in crate::fusion) struct Template {
    pub(in crate::fusion) program: Program,
    pub(in crate::fusion) parameters: Vec<Parameter>,
    pub(in crate::fusion) kind: Kind,
    pub(in crate::fusion) axes: Vec<Dim>,
    pub(in crate::fusion) column_axes: usize,
    pub(in crate::fusion) reads: Vec<Reach>,
    pub(in crate::fusion) factors: Vec<Reach>,
    pub(in crate::fusion) writes: Vec<Reach>,
    pub(in crate::fusion) inputs: Vec<Id>,
    pub(in crate::fusion) outputs: Vec<Id>,
}

impl Template {
    /// The job at these sizes. `locate` moves a read to where its elements really are.
    pub(in crate::fusion) fn draft(
        &self,
        sizes: &Sizes,
        locate: impl Fn(&Reach, &[Dim]) -> Reach,
    ) -> Draft {
        let access = |reach: &Reach, tensors: &[Id]| {
            let offset = sizes.sum(&reach.form.offset);
            let strides = sizes.all(&reach.form.strides[..self.axes.len()]);
            match tensors.iter().position(|&tensor| Some(tensor) == reach.node) {
                Some(tensor) => Access::new(tensor, offset, &strides)
                    .with_depth(sizes.of(reach.depth.0), sizes.of(reach.depth.1)),
                None => Access::position(offset, &strides),
            }
        };
        let read = |reach| access(&locate(reach, &self.axes), &self.inputs);
        let draft = Draft::new(self.program.clone(), &sizes.all(&self.axes))
            .varying(self.axes.iter().map(|size| size.fixed().is_none().then_some(size.factor())))
            .parameters(self.parameters.iter().map(|parameter| parameter.at(sizes)))
            .reads(self.reads.iter().map(read))
            .writes(self.writes.iter().map(|write| access(write, &self.outputs)));
        match self.kind {
            Kind::Rows => draft.rows(self.column_axes),
            Kind::Product => draft.factors(read(&self.factors[0]), read(&self.factors[1])),
            _ => draft,
        }
    }
}
