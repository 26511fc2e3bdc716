use super::{Activation, Job, Step};
use crate::ir::{BinaryOp, NodeId, Scalar};

/// An epilogue that matrix libraries have: one write of
/// `activation(scale * product + bias + addend)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Linear {
    /// The product's factor.
    pub scale: f32,
    /// The read that follows only the column, with stride 1.
    pub bias: Option<usize>,
    /// Another read, with any strides.
    pub addend: Option<usize>,
    /// What is applied last.
    pub activation: Option<Activation>,
}

impl Job {
    /// A product's epilogue as a [`Linear`], if it is one. A bare product is.
    #[doc(hidden)]
    pub fn linear(&self) -> Option<Linear> {
        let step = |id: NodeId| self.program.steps()[id.index()];
        let &[mut value] = self.program.results() else { return None };
        let mut linear = Linear { scale: 1.0, bias: None, addend: None, activation: None };
        if let Step::Activate(activation, input) = step(value) {
            (linear.activation, value) = (Some(activation), input);
        }
        while let Step::Binary(BinaryOp::Add, a, b) = step(value) {
            let read;
            (read, value) = match (step(a), step(b)) {
                (Step::Read(read, _), _) => (read, b),
                (_, Step::Read(read, _)) => (read, a),
                _ => return None,
            };
            let (&last, others) = self.reads[read].strides.split_last()?;
            let is_bias = last == 1 && others.iter().all(|&stride| stride == 0);
            let place = if is_bias && linear.bias.is_none() {
                &mut linear.bias
            } else {
                &mut linear.addend
            };
            place.replace(read).is_none().then_some(())?;
        }
        if let Step::Binary(BinaryOp::Mul, a, b) = step(value) {
            let (factor, other) = if step(a) == Step::Product { (b, a) } else { (a, b) };
            let factor = match step(factor) {
                Step::Parameter(index, _) => self.parameters[index],
                Step::Constant(constant) => constant,
                _ => return None,
            };
            let Scalar::F32(scale) = factor else { return None };
            (linear.scale, value) = (scale, other);
        }
        (step(value) == Step::Product).then_some(linear)
    }
}
