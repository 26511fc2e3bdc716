//! Replays a chain's terms in the expression language.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::sync::Arc;

use attn_api::backend::Problem;
use attn_api::backend::fusion::Activation;
use attn_api::expr::{Bool, Coords, F32, I32, Slot};
use attn_api::ir::{BinaryOp, Scalar, Type, UnaryOp};
use attn_api::{Attention, Layout, Result, SparseMask, Tensors, View, ViewMut};

use super::AttentionCall;
use super::terms::{Reading, Term};
use crate::fusion::dim::Sizes;

impl AttentionCall {
    /// The options at these sizes. Each tensor in them is an index into the parts' `views`.
    pub(in crate::fusion) fn options(
        &self,
        sizes: &Sizes,
        views: &[View<'_>],
        out: Layout,
    ) -> Result<Attention<usize>> {
        if let Some(eager) = &self.score.eager {
            let options = self.read_as(eager, sizes);
            let tensors = Tensors::new(views[0], views[1], views[2], ViewMut::placeholder(out)?);
            let problem = Problem::new(&options.try_map(|_, &part| Ok(views[part]))?, tensors)?;
            let keeps_a_key = problem.sequences().take(1).all(|sequence| {
                let rows = [0, sequence.q_len().saturating_sub(1)];
                rows.into_iter().all(|row| !problem.band().keys(&sequence, row).is_empty())
            });
            if keeps_a_key && problem.mask().is_none() {
                return Ok(options);
            }
        }
        Ok(self.read_as(&self.score.exact, sizes))
    }

    fn read_as(&self, reading: &Reading, sizes: &Sizes) -> Attention<usize> {
        let slots = self.parts.iter().map(|_| (Slot::new(), Slot::new(), Slot::new())).collect();
        let replay = Arc::new(Replay { terms: self.score.terms.clone(), sizes: *sizes, slots });
        // Positions in a graph count from the first row.
        let mut options = Attention::new().q_offset(0).scale(reading.scale);
        let roots = [&reading.keeps[..], &[reading.result]].concat();
        for (term, _) in
            replay.terms.iter().zip(replay.needed(&roots)).filter(|(_, is_needed)| *is_needed)
        {
            options = match *term {
                Term::Load(part, Type::F32, _) => options.bind(&replay.slots[part].0, part),
                Term::Load(part, Type::I32, _) => options.bind(&replay.slots[part].1, part),
                Term::Load(part, Type::Bool, _) => options.bind(&replay.slots[part].2, part),
                _ => options,
            };
        }
        if replay.terms[reading.result] != Term::Score {
            options =
                options.score(|score, at| match replay.value(reading.result, Some(score), at) {
                    Handle::Float(changed) => changed,
                    _ => unreachable!("a softmax takes floats"),
                });
        }
        for &keep in &reading.keeps {
            options = options.mask(Keep(replay.clone(), keep));
        }
        match self.dropout {
            Some((rate, seed)) => options.dropout(rate, seed),
            None => options,
        }
    }
}

struct Keep(Arc<Replay>, usize);

impl SparseMask for Keep {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let Handle::Truth(keep) = self.0.value(self.1, None, at) else {
            unreachable!("it is a condition")
        };
        keep
    }
}

#[derive(Clone, Copy)]
enum Handle<'t> {
    Float(F32<'t>),
    Integer(I32<'t>),
    Truth(Bool<'t>),
}

use Handle::{Float, Integer, Truth};

struct Replay {
    terms: Vec<Term>,
    sizes: Sizes,
    slots: Vec<(Slot<f32>, Slot<i32>, Slot<bool>)>,
}

impl Replay {
    fn needed(&self, roots: &[usize]) -> Vec<bool> {
        let mut needed = vec![false; self.terms.len()];
        roots.iter().for_each(|&root| needed[root] = true);
        for (id, term) in self.terms.iter().enumerate().rev() {
            if needed[id] {
                term.inputs().into_iter().for_each(|input| needed[input] = true);
            }
        }
        needed
    }

    fn value<'t>(&self, root: usize, score: Option<F32<'t>>, at: Coords<'t>) -> Handle<'t> {
        let mut values: Vec<Option<Handle<'t>>> = Vec::new();
        for (&term, is_needed) in self.terms.iter().zip(self.needed(&[root])) {
            let inputs: Vec<_> = term.inputs().into_iter().filter_map(|id| values[id]).collect();
            values.push(is_needed.then(|| self.compute(term, &inputs, score, at)));
        }
        values[root].expect("it is needed")
    }

    fn compute<'t>(
        &self,
        term: Term,
        inputs: &[Handle<'t>],
        score: Option<F32<'t>>,
        at: Coords<'t>,
    ) -> Handle<'t> {
        let coordinate =
            |axis: usize| [Coords::batch, Coords::head, Coords::q, Coords::kv][axis](at);
        match (term, inputs) {
            (Term::Score, _) => Float(score.expect("no mask reads the score")),
            (Term::Number(number), _) => match number.at(&self.sizes) {
                Scalar::F32(value) => Float(at.parameter(value)),
                Scalar::I32(value) => Integer(at.parameter(value)),
                Scalar::Bool(value) => Truth(at.parameter(value)),
            },
            (Term::Position(form), _) => {
                let terms =
                    (0..4).filter(|&axis| form.has(axis)).map(|axis| match form.strides[axis] {
                        stride if stride.fixed() == Some(1) => coordinate(axis),
                        stride => coordinate(axis) * self.sizes.of(stride) as i32,
                    });
                let offset =
                    form.has_offset().then(|| at.parameter(self.sizes.sum(&form.offset) as i32));
                Integer(terms.chain(offset).reduce(|a, b| a + b).unwrap_or_else(|| at.constant(0)))
            }
            (Term::Load(part, ty, walked), _) => {
                let index =
                    [0, 1, 2, 3].map(|a| if walked[a] { coordinate(a) } else { at.constant(0) });
                match ty {
                    Type::F32 => Float(self.slots[part].0.at(index)),
                    Type::I32 => Integer(self.slots[part].1.at(index)),
                    Type::Bool => Truth(self.slots[part].2.at(index)),
                }
            }
            (Term::Unary(op, _), &[a]) => unary(op, a),
            (Term::Binary(op, ..), &[a, b]) => binary(op, a, b),
            (Term::Activate(activation, _), &[Float(x)]) => Float(activate(activation, x)),
            (_, &[Truth(condition), Float(a), Float(b)]) => Float(a.when(condition, b)),
            (_, &[Truth(condition), Integer(a), Integer(b)]) => Integer(a.when(condition, b)),
            (_, &[Truth(condition), Truth(a), Truth(b)]) => Truth(a.when(condition, b)),
            _ => unreachable!("the program was well typed"),
        }
    }
}

fn activate(activation: Activation, x: F32<'_>) -> F32<'_> {
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::Gelu => x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0),
        Activation::GeluTanh => {
            x * 0.5 * (((x + x * x * x * 0.044715) * FRAC_2_PI.sqrt()).tanh() + 1.0)
        }
        Activation::Silu => x / ((-x).exp() + 1.0),
        other => unreachable!("no method makes {other:?}"),
    }
}

fn unary(op: UnaryOp, a: Handle<'_>) -> Handle<'_> {
    use UnaryOp::*;
    match (op, a) {
        (Neg, Float(a)) => Float(-a),
        (Abs, Float(a)) => Float(a.abs()),
        (Exp, Float(a)) => Float(a.exp()),
        (Ln, Float(a)) => Float(a.ln()),
        (Tanh, Float(a)) => Float(a.tanh()),
        (Erf, Float(a)) => Float(a.erf()),
        (Sqrt, Float(a)) => Float(a.sqrt()),
        (Floor, Float(a)) => Float(a.floor()),
        (ToI32, Float(a)) => Integer(a.to_i32()),
        (Neg, Integer(a)) => Integer(-a),
        (Abs, Integer(a)) => Integer(a.abs()),
        (ToF32, Integer(a)) => Float(a.to_f32()),
        (Not, Truth(a)) => Truth(!a),
        (ToI32, Truth(a)) => Integer(a.to_i32()),
        _ => unreachable!("no method makes this {op:?}"),
    }
}

fn binary<'t>(op: BinaryOp, a: Handle<'t>, b: Handle<'t>) -> Handle<'t> {
    use BinaryOp::*;
    macro_rules! on_numbers {
        ($same:ident, $a:ident, $b:ident) => {
            match op {
                Add => $same($a + $b),
                Sub => $same($a - $b),
                Mul => $same($a * $b),
                Div => $same($a / $b),
                Min => $same($a.min($b)),
                Max => $same($a.max($b)),
                Lt => Truth($a.lt($b)),
                Le => Truth($a.le($b)),
                Eq => Truth($a.eq($b)),
                Ne => Truth($a.ne($b)),
                _ => unreachable!("no method makes this {op:?}"),
            }
        };
    }
    match (op, a, b) {
        (And, Truth(a), Truth(b)) => Truth(a & b),
        (Or, Truth(a), Truth(b)) => Truth(a | b),
        (And, Integer(a), Integer(b)) => Integer(a & b),
        (Or, Integer(a), Integer(b)) => Integer(a | b),
        (Xor, Integer(a), Integer(b)) => Integer(a ^ b),
        (Shr, Integer(a), Integer(b)) => Integer(a >> b),
        (_, Integer(a), Integer(b)) => on_numbers!(Integer, a, b),
        (_, Float(a), Float(b)) => on_numbers!(Float, a, b),
        _ => unreachable!("no method makes this {op:?}"),
    }
}
