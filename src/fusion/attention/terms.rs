//! Splits the chain between the two products into a scale, masks and a score change.

use attn_api::fusion::{Activation, Step};
use attn_api::ir::{BinaryOp, NodeId, Scalar, Type, UnaryOp};

use super::Part;
use crate::fusion::dim::Dim;
use crate::fusion::form::Form;
use crate::fusion::group::{Parameter, Template};
use crate::fusion::node::Id;

/// A fill this low leaves a key no weight in f32, beside any key that is not filled.
const NEGLIGIBLE: f32 = -1e9;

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
    pub(super) result: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Score {
    pub(super) terms: Vec<Term>,
    pub(super) scale: f32,
    /// Only `-inf` hides a key.
    pub(super) exact: Reading,
    /// A [negligible](NEGLIGIBLE) fill hides a key too. That is right if each row keeps one.
    pub(super) eager: Option<Reading>,
}

impl Score {
    /// The chain's reads, other than that of `dots`, are added to `parts`.
    pub(super) fn new(chain: &Template, result: NodeId, dots: Id, parts: &mut Vec<Part>) -> Self {
        let mut terms = Terms::default();
        let mut ids: Vec<usize> = Vec::new();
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
                Step::Unary(op, a) => Term::Unary(op, of(a)),
                Step::Binary(op, a, b) => Term::Binary(op, of(a), of(b)),
                Step::Select(a, b, c) => Term::Select(of(a), of(b), of(c)),
                Step::Activate(activation, a) => Term::Activate(activation, of(a)),
                // The kernel keeps its scores in f32.
                Step::Round(_, a) => terms.list[of(a)],
                other => unreachable!("{other:?} is not elementwise"),
            };
            let id = terms.simplified(term);
            if step.inputs().all(|input| chain.program.types()[input.index()] == Type::I32) {
                terms.exact_comparisons.push(id);
            }
            ids.push(id);
        }
        let result = ids[result.index()];
        let scale = terms.take_scale();
        let exact = terms.reading(result, f32::NEG_INFINITY);
        let eager = terms.reading(result, NEGLIGIBLE);
        // A tensor's values could make a kept key as negligible as a hidden one.
        let is_safe = eager.keeps.len() > exact.keeps.len() && parts.len() == 3;
        Self { terms: terms.list, scale, exact, eager: is_safe.then_some(eager) }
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

    /// Carries arithmetic on a choice of two numbers into them, so that `(1 - tril) * -1e9` and
    /// `log(tril)` show as the masks that they are.
    fn simplified(&mut self, term: Term) -> usize {
        let is_truth = |id: usize| {
            use BinaryOp::{Eq, Le, Lt, Ne};
            matches!(
                self.list[id],
                Term::Binary(Lt | Le | Eq | Ne, ..) | Term::Load(_, Type::Bool, _)
            )
        };
        let mapped = |id, map: &dyn Fn(Scalar) -> Scalar| {
            self.choice(id).map(|(c, both)| (c, both.map(map)))
        };
        let choice = match term {
            Term::Unary(UnaryOp::ToI32, a) if is_truth(a) => Some((a, [1, 0].map(Scalar::I32))),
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
                let [a, b] = both.map(|value| self.add(Term::Number(Parameter::Number(value))));
                self.add(Term::Select(condition, a, b))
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

    /// Takes out each fill of at most `hidden` that only sums come after.
    fn reading(&mut self, mut result: usize, hidden: f32) -> Reading {
        let mut has_score: Vec<bool> = Vec::new();
        for term in &self.list {
            has_score.push(*term == Term::Score || term.inputs().iter().any(|&id| has_score[id]));
        }
        let (mut conditions, mut addends) = (Vec::new(), Vec::new());
        let hides = |id: usize| self.float(id).is_some_and(|fill| fill <= hidden);
        let as_mask = |id: usize| match self.list[id] {
            Term::Select(condition, a, b) if !has_score[condition] && hides(a) != hides(b) => {
                Some(((condition, hides(b)), if hides(b) { a } else { b }))
            }
            _ => None,
        };
        loop {
            if let Some((condition, rest)) = as_mask(result) {
                conditions.push(condition);
                result = rest;
            } else if let Term::Binary(BinaryOp::Add, a, b) = self.list[result]
                && has_score[a] != has_score[b]
            {
                let (mut addend, rest) = if has_score[a] { (b, a) } else { (a, b) };
                while let Some((condition, inner)) = as_mask(addend) {
                    conditions.push(condition);
                    addend = inner;
                }
                addends.extend((self.float(addend) != Some(0.0)).then_some(addend));
                result = rest;
            } else {
                break;
            }
        }
        for addend in addends.into_iter().rev() {
            result = self.add(Term::Binary(BinaryOp::Add, result, addend));
        }
        Reading { keeps: self.conjuncts(conditions), result }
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
