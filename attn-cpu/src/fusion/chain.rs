//! Turns a run of steps on floats into links for the [accumulator](super::accumulator).

use std::ops::Range;

use attn_api::DType;
use attn_api::backend::fusion::{Activation, Program, Reduction, Step};
use attn_api::ir::{BinaryOp, NodeId, Type, UnaryOp};

use super::accumulator::Code;

/// An unoptimised build takes a frame of the stack for each link.
pub(super) const MAX_LINKS: usize = 48;

/// One operation, before a tile gives its operand an address.
#[derive(Clone, Copy, Debug)]
pub(super) enum Link {
    /// With a step's value as the operand.
    With(Code, usize),
    Map(Code),
    /// Keeps the accumulator as a step's value: for the tile in a register, or else for the strip.
    Keep {
        step: usize,
        register: Option<usize>,
    },
    /// Adds the accumulator to a reduction. The register has a vector for each row.
    Fold {
        step: usize,
        register: usize,
    },
    /// Makes one of the job's writes, by way of the register if no code can make it in place. With
    /// `evens`, that step's values and the accumulator's alternate.
    Write {
        write: usize,
        evens: Option<usize>,
        register: usize,
    },
}

impl Link {
    /// The step that it reads from memory.
    pub(super) fn operand(self) -> Option<usize> {
        match self {
            Self::With(_, step) => Some(step),
            Self::Write { evens, .. } => evens,
            _ => None,
        }
    }

    /// Its time, roughly, in additions.
    fn cost(self) -> usize {
        match self {
            Self::Map(
                Code::Exp | Code::Decay | Code::Silu | Code::GeluTanh | Code::Gelu | Code::Call(_),
            ) => 8,
            Self::Keep { register: Some(_), .. } => 2,
            _ => 1,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Chain {
    /// Its place among the schedule's chains.
    pub(super) index: usize,
    pub(super) links: Vec<Link>,
    /// When it runs, as a part of the time of all a tile's chains.
    pub(super) time: Range<f32>,
    /// The step that is in the accumulator after the links.
    held: Option<usize>,
}

/// A step's code with its first input in the accumulator, and if there is one, with its second.
pub(super) fn codes(program: &Program, step: usize) -> Option<(Code, Option<Code>)> {
    (program.types()[step] == Type::F32).then_some(())?;
    Some(match program.steps()[step] {
        Step::Binary(BinaryOp::Mul, a, b) if a == b => (Code::Square, None),
        Step::Binary(BinaryOp::Add, ..) => (Code::Add, Some(Code::Add)),
        Step::Binary(BinaryOp::Sub, ..) => (Code::Sub, Some(Code::SubFrom)),
        Step::Binary(BinaryOp::Mul, ..) => (Code::Mul, Some(Code::Mul)),
        Step::Binary(BinaryOp::Div, ..) => (Code::Div, Some(Code::DivInto)),
        // Their order decides between zeros of either sign.
        Step::Binary(BinaryOp::Min, ..) => (Code::Min, None),
        Step::Binary(BinaryOp::Max, ..) => (Code::Max, None),
        Step::Unary(UnaryOp::ToF32, _) => return None,
        Step::Unary(UnaryOp::Abs, _) => (Code::Abs, None),
        Step::Unary(UnaryOp::Exp, a) if is_below_peak(program, a) => (Code::Decay, None),
        Step::Unary(UnaryOp::Exp, _) => (Code::Exp, None),
        Step::Unary(op, _) => (Code::Call(op), None),
        Step::Round(DType::F16, _) => (Code::RoundF16, None),
        Step::Round(DType::BF16, _) => (Code::RoundBf16, None),
        Step::Activate(Activation::Relu, _) => (Code::Relu, None),
        Step::Activate(Activation::Silu, _) => (Code::Silu, None),
        Step::Activate(Activation::GeluTanh, _) => (Code::GeluTanh, None),
        Step::Activate(Activation::Gelu, _) => (Code::Gelu, None),
        _ => return None,
    })
}

/// Whether a value is `x - max(x)`, as in a softmax.
fn is_below_peak(program: &Program, value: NodeId) -> bool {
    let step = |id: NodeId| program.steps()[id.index()];
    matches!(step(value), Step::Binary(BinaryOp::Sub, x, peak) if step(peak) == Step::Reduce(Reduction::Max, x))
}

impl Chain {
    pub(super) fn is_full(&self) -> bool {
        self.links.len() >= MAX_LINKS
    }

    pub(super) fn cost(&self) -> usize {
        self.links.iter().map(|link| link.cost()).sum()
    }

    /// Adds a link that finds this step in the accumulator.
    pub(super) fn push(&mut self, input: usize, link: Link) {
        if self.held.replace(input) != Some(input) {
            self.links.push(Link::With(Code::Load, input));
        }
        self.links.push(link);
    }

    /// Adds a step that has [`codes`], and keeps its value.
    pub(super) fn compute(&mut self, program: &Program, step: usize) {
        let (code, reversed) = codes(program, step).expect("the step is chained");
        let inputs: Vec<_> = program.steps()[step].inputs().map(|input| input.index()).collect();
        match (&inputs[..], reversed) {
            (&[a, b], Some(code)) if self.held == Some(b) => self.push(b, Link::With(code, a)),
            (&[a, b], _) if code != Code::Square => self.push(a, Link::With(code, b)),
            _ => self.push(inputs[0], Link::Map(code)),
        }
        self.links.push(Link::Keep { step, register: None });
        self.held = Some(step);
    }
}
