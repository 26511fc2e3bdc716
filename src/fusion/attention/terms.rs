//! Splits the chain between the two products into a scale, masks and a score change.

use attn_api::backend::fusion::{Activation, Step};
use attn_api::ir::{BinaryOp, NodeId, Scalar, Type, UnaryOp};
use attn_api::{DType, bf16, f16};

use super::Part;
use crate::fusion::dim::Dim;
use crate::fusion::form::Form;
use crate::fusion::group::{Parameter, Template};
use crate::fusion::node::Id;

/// A fill this low leaves a key no weight in f32, beside any key that is not filled. It admits
/// -1e9 as bf16 rounds it.
const NEGLIGIBLE: f32 = -9.98e8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Term {
    Score,
    Number(Parameter),
    /// A sum of the batch, head, row and key.
    Position(Form),
    /// A read of one of the call's parts, along the axes that are true.
    Load(usize, Type, [bool; 4]),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    Select(usize, usize, usize),
    Activate(Activation, usize),
}

impl Term {
    pub(super) fn inputs(self) -> Vec<usize> {
        match self {
            Self::Unary(_, a) | Self::Activate(_, a) => vec![a],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Select(a, b, c) => vec![a, b, c],
            _ => Vec::new(),
        }
    }
}

/// One way to read the chain: the conditions for keeping a key, and what is left of the score.
#[derive(Clone, Debug)]
pub(super) struct Reading {
    pub(super) keeps: Vec<usize>,
    /// The factor of [`Term::Score`].
    pub(super) scale: f32,
    pub(super) result: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Score {
    pub(super) terms: Vec<Term>,
    /// Only `-inf` hides a key.
    pub(super) exact: Reading,
    /// A [negligible](NEGLIGIBLE) fill hides a key too. That is right if each row keeps one.
    pub(super) eager: Option<Reading>,
}

impl Score {
    /// The chain's reads, other than that of `dots`, are added to `parts`. `None` if the chain
    /// rounds a side input, which no score expression can.
    pub(super) fn new(
        chain: &Template,
        result: NodeId,
        dots: Id,
        parts: &mut Vec<Part>,
    ) -> Option<Self> {
        let mut terms = Terms::default();
        let mut ids: Vec<usize> = Vec::new();
        let type_of = |id: NodeId| chain.program.types()[id.index()];
        for &step in chain.program.steps() {
            let of = |id: NodeId| ids[id.index()];
            let term = match step {
                Step::Read(read, ty) => match (chain.reads[read].node, chain.reads[read].form) {
                    (None, form) => Term::Position(form),
                    (Some(node), form) if node == dots && form == Form::dense(&chain.axes) => {
                        Term::Score
                    }
                    (Some(node), form) => {
                        let walked = [0, 1, 2, 3].map(|axis| form.has(axis));
                        let shape =
                            [0, 1, 2, 3].map(|a| if walked[a] { chain.axes[a] } else { Dim::ONE });
                        parts.push(Part { node, shape, form });
                        Term::Load(parts.len() - 1, ty, walked)
                    }
                },
                Step::Constant(value) => Term::Number(Parameter::Number(value)),
                Step::Parameter(index, _) => Term::Number(chain.parameters[index]),
                Step::Unary(UnaryOp::ToI32, a) if type_of(a) == Type::Bool => {
                    terms.choose(of(a), [1, 0].map(Scalar::I32))
                }
                Step::Unary(op, a) => Term::Unary(op, of(a)),
                Step::Binary(op, a, b) => Term::Binary(op, of(a), of(b)),
                Step::Select(a, b, c) => Term::Select(of(a), of(b), of(c)),
                Step::Activate(activation, a) => Term::Activate(activation, of(a)),
                Step::Round(dtype, a) => terms.rounded(dtype, of(a))?,
                other => unreachable!("{other:?} is not elementwise"),
            };
            let id = terms.simplified(term);
            // A step on integers may have simplified to a comparison of floats.
            if terms.list[id] == term
                && matches!(step, Step::Binary(_, a, _) if type_of(a) == Type::I32)
            {
                terms.exact_comparisons.push(id);
            }
            ids.push(id);
        }
        let result = ids[result.index()];
        let scale = terms.take_scale();
        let exact = terms.reading(result, scale, f32::NEG_INFINITY);
        let eager = terms.reading(result, scale, NEGLIGIBLE);
        // A tensor's values could make a kept key as negligible as a hidden one.
        let is_safe = eager.keeps.len() > exact.keeps.len() && parts.len() == 3;
        Some(Self { terms: terms.list, exact, eager: is_safe.then_some(eager) })
    }
}

#[derive(Default)]
struct Terms {
    list: Vec<Term>,
    /// Among others, the comparisons of integers, which no NaN keeps from being turned round.
    exact_comparisons: Vec<usize>,
}

impl Terms {
    fn add(&mut self, term: Term) -> usize {
        self.list.iter().position(|&known| known == term).unwrap_or_else(|| {
            self.list.push(term);
            self.list.len() - 1
        })
    }

    fn number(&self, id: usize) -> Option<Scalar> {
        let Term::Number(Parameter::Number(value)) = self.list[id] else { return None };
        Some(value)
    }

    fn float(&self, id: usize) -> Option<f32> {
        let Scalar::F32(value) = self.number(id)? else { return None };
        Some(value)
    }

    /// The condition and the two numbers that a value chooses between.
    fn choice(&self, id: usize) -> Option<(usize, [Scalar; 2])> {
        let Term::Select(condition, a, b) = self.list[id] else { return None };
        Some((condition, [self.number(a)?, self.number(b)?]))
    }

    fn choose(&mut self, condition: usize, both: [Scalar; 2]) -> Term {
        let [a, b] = both.map(|value| self.add(Term::Number(Parameter::Number(value))));
        Term::Select(condition, a, b)
    }

    /// Whether each term depends on the score.
    fn has_score(&self) -> Vec<bool> {
        let mut has_score: Vec<bool> = Vec::new();
        for term in &self.list {
            has_score.push(*term == Term::Score || term.inputs().iter().any(|&id| has_score[id]));
        }
        has_score
    }

    /// A cast to 16 bits of the scores, which the kernel keeps in f32, or of a choice of numbers.
    fn rounded(&mut self, dtype: DType, id: usize) -> Option<Term> {
        let round = |value| match (value, dtype) {
            (Scalar::F32(x), DType::F16) => Scalar::F32(f16::from_f32(x).into()),
            (Scalar::F32(x), _) => Scalar::F32(bf16::from_f32(x).into()),
            _ => value,
        };
        match self.choice(id) {
            Some((condition, both)) => Some(self.choose(condition, both.map(round))),
            None => self.has_score()[id].then_some(self.list[id]),
        }
    }

    /// Carries arithmetic on a choice of two numbers into them, so that `(1 - tril) * -1e9` and
    /// `log(tril)` show as the masks that they are.
    fn simplified(&mut self, term: Term) -> usize {
        let mapped = |id, map: &dyn Fn(Scalar) -> Scalar| {
            self.choice(id).map(|(c, both)| (c, both.map(map)))
        };
        let choice = match term {
            Term::Unary(op, a) => mapped(a, &|x| op.apply(x)),
            Term::Binary(op, a, b) => match (self.number(a), self.number(b)) {
                (Some(a), _) => mapped(b, &|b| op.apply(a, b)),
                (_, Some(b)) => mapped(a, &|a| op.apply(a, b)),
                _ => None,
            },
            _ => None,
        };
        match choice {
            Some((condition, [Scalar::Bool(true), Scalar::Bool(false)])) => condition,
            Some((condition, [Scalar::Bool(false), Scalar::Bool(true)])) => {
                self.add(Term::Unary(UnaryOp::Not, condition))
            }
            Some((condition, both)) => {
                let choice = self.choose(condition, both);
                self.add(choice)
            }
            None => self.add(term),
        }
    }

    /// If all that reads the score is one product with a number, that product becomes the score.
    fn take_scale(&mut self) -> f32 {
        let reads_score = |term: Term| term.inputs().iter().any(|&id| self.list[id] == Term::Score);
        let readers: Vec<usize> =
            (0..self.list.len()).filter(|&id| reads_score(self.list[id])).collect();
        if let [reader] = readers[..]
            && let Term::Binary(BinaryOp::Mul, _, factor) = self.list[reader]
            && let Some(scale) = self.float(factor).filter(|scale| scale.is_finite())
        {
            self.list[reader] = Term::Score;
            return scale;
        }
        1.0
    }

    /// Takes out each fill that only sums and positive factors come after, if those factors leave
    /// it at most `hidden`.
    fn reading(&mut self, mut result: usize, mut scale: f32, hidden: f32) -> Reading {
        let has_score = self.has_score();
        // `later` has the steps after `result`, last first, and `gain` is their factors' product.
        let (mut conditions, mut later, mut gain) = (Vec::new(), Vec::new(), 1.0);
        let as_mask = |id: usize, gain: f64| {
            let hides = |id: usize| {
                self.float(id).is_some_and(|fill| f64::from(fill) * gain <= f64::from(hidden))
            };
            match self.list[id] {
                Term::Select(condition, a, b) if !has_score[condition] && hides(a) != hides(b) => {
                    Some(((condition, hides(b)), if hides(b) { a } else { b }))
                }
                _ => None,
            }
        };
        loop {
            if let Some((condition, rest)) = as_mask(result, gain) {
                conditions.push(condition);
                result = rest;
            } else if let Term::Binary(BinaryOp::Add, a, b) = self.list[result]
                && has_score[a] != has_score[b]
            {
                let (mut addend, rest) = if has_score[a] { (b, a) } else { (a, b) };
                while let Some((condition, inner)) = as_mask(addend, gain) {
                    conditions.push(condition);
                    addend = inner;
                }
                later.extend((self.float(addend) != Some(0.0)).then_some((BinaryOp::Add, addend)));
                result = rest;
            } else if let Term::Binary(BinaryOp::Mul, rest, number) = self.list[result]
                && let Some(factor) = self.float(number).filter(|&x| x > 0.0 && x.is_finite())
            {
                later.push((BinaryOp::Mul, number));
                (result, gain) = (rest, gain * f64::from(factor));
            } else {
                break;
            }
        }
        // With the masks gone, a factor may be next to the score, where the kernel applies it.
        if self.list[result] == Term::Score
            && let Some(&(BinaryOp::Mul, number)) = later.last()
            && let Some(both) = self.float(number).map(|x| x * scale).filter(|x| x.is_normal())
        {
            scale = both;
            later.pop();
        }
        for (op, operand) in later.into_iter().rev() {
            result = self.add(Term::Binary(op, result, operand));
        }
        Reading { keeps: self.conjuncts(conditions), scale, result }
    }

    /// Conditions that all hold when each given one has its value. Bands are found in comparisons
    /// that are not negated.
    fn conjuncts(&mut self, mut open: Vec<(usize, bool)>) -> Vec<usize> {
        use BinaryOp::{And, Le, Lt, Or};
        let (mut conjuncts, mut seen) = (Vec::new(), Vec::new());
        while let Some((id, holds)) = open.pop() {
            if seen.contains(&(id, holds)) {
                continue;
            }
            seen.push((id, holds));
            match (self.list[id], holds) {
                (Term::Unary(UnaryOp::Not, a), _) => open.push((a, !holds)),
                (Term::Binary(And, a, b), true) | (Term::Binary(Or, a, b), false) => {
                    open.extend([(a, holds), (b, holds)]);
                }
                (_, true) => conjuncts.push(id),
                (Term::Binary(op @ (Lt | Le), a, b), _) if self.exact_comparisons.contains(&id) => {
                    conjuncts.push(self.add(Term::Binary(if op == Lt { Le } else { Lt }, b, a)));
                }
                _ => conjuncts.push(self.add(Term::Unary(UnaryOp::Not, id))),
            }
        }
        conjuncts
    }
}
