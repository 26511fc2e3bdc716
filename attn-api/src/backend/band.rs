use std::ops::Range;

use super::Sequence;
use crate::ir::{BinaryOp, Coord, Node, NodeId, Op, Program, Scalar, Type, UnaryOp};
use crate::limits::MAX_LENGTH;

/// The keys with `lower <= j - p <= upper`: every causal and window mask, in closed form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Band {
    lower: i32,
    upper: i32,
}

impl Band {
    /// Further than any key is from any query, yet safe to add to a position in 32 bits.
    const FAR: i32 = 4 * MAX_LENGTH as i32;

    pub(crate) const OPEN: Self = Self { lower: -Self::FAR, upper: Self::FAR };

    /// The least `j - p` kept. An open side is ±2^30, which no distance reaches.
    pub fn lower(&self) -> i32 {
        self.lower
    }

    /// The greatest `j - p` kept.
    pub fn upper(&self) -> i32 {
        self.upper
    }

    /// Whether there is no bound on either side.
    pub fn is_open(&self) -> bool {
        *self == Self::OPEN
    }

    /// The keys that one query row sees. Both ends grow with the row.
    pub fn keys(&self, sequence: &Sequence, row: usize) -> Range<usize> {
        let position = row as i64 + i64::from(sequence.q_offset());
        let clamp = |key: i64| key.clamp(0, sequence.kv_len() as i64) as usize;
        let start = clamp(position + i64::from(self.lower));
        start..clamp(position + i64::from(self.upper) + 1).max(start)
    }

    pub(crate) fn raise_lower(&mut self, lower: i64) {
        self.lower = lower.clamp(self.lower.into(), Self::FAR.into()) as i32;
    }

    pub(crate) fn drop_upper(&mut self, upper: i64) {
        self.upper = upper.clamp((-Self::FAR).into(), self.upper.into()) as i32;
    }

    /// Takes over the parts of a mask that only bound `j - p`, so that a user's own causal or
    /// window expression runs as the built-in one does. Gives back the rest, if there is any.
    pub(crate) fn absorb(&mut self, mut mask: Program) -> Option<Program> {
        let forms = linear_forms(&mask);
        let mut rests = vec![None; mask.nodes.len()];
        let result = mask.result();
        let rest = self.absorb_conjunct(&mut mask, result, &forms, &mut rests)?;
        Some(mask.pruned(rest))
    }

    /// `rests` remembers each answer, since shared conjuncts would take exponential time.
    fn absorb_conjunct(
        &mut self,
        mask: &mut Program,
        id: NodeId,
        forms: &[Option<Linear>],
        rests: &mut [Option<Option<NodeId>>],
    ) -> Option<NodeId> {
        if let Some(rest) = rests[id.index()] {
            return rest;
        }
        let rest = match mask.nodes[id.index()].op {
            Op::Binary(BinaryOp::And, a, b) => {
                match [a, b].map(|part| self.absorb_conjunct(mask, part, forms, rests)) {
                    [Some(left), Some(right)] if (left, right) == (a, b) => Some(id),
                    [Some(a), Some(b)] => {
                        // Free of the size limit, since the node that it replaces is pruned later.
                        mask.nodes
                            .push(Node { op: Op::Binary(BinaryOp::And, a, b), ty: Type::Bool });
                        Some(mask.result())
                    }
                    [a, b] => a.or(b),
                }
            }
            Op::Binary(op @ (BinaryOp::Lt | BinaryOp::Le), a, b) => {
                let slack = i64::from(op == BinaryOp::Lt);
                self.absorb_comparison(mask, a, b, slack, forms).is_none().then_some(id)
            }
            _ => Some(id),
        };
        // A conjunct's shortcut stays true of the whole mask, so it moves to what is left of it.
        for (node, _) in mask.shortcuts.iter_mut().filter(|(node, _)| *node == id) {
            *node = rest.unwrap_or(id);
        }
        rests[id.index()] = Some(rest);
        rest
    }

    /// Absorbs `a + slack <= b`, or gives `None`.
    fn absorb_comparison(
        &mut self,
        mask: &Program,
        a: NodeId,
        b: NodeId,
        slack: i64,
        forms: &[Option<Linear>],
    ) -> Option<()> {
        let right = forms[b.index()]?;
        let lefts = match mask.nodes[a.index()].op {
            Op::Unary(UnaryOp::Abs, inner) if (right.q, right.kv) == (0, 0) => {
                let inner = forms[inner.index()]?;
                [inner, Linear::default().plus(inner, -1)]
            }
            _ => [forms[a.index()]?; 2],
        };
        for left in lefts {
            let excess = left.plus(right, -1);
            match (excess.kv, excess.q) {
                (1, -1) => self.drop_upper(-excess.constant - slack),
                (-1, 1) => self.raise_lower(excess.constant + slack),
                _ => return None,
            }
        }
        Some(())
    }
}

/// `q * p + kv * j + constant`.
#[derive(Clone, Copy, Default)]
struct Linear {
    q: i64,
    kv: i64,
    constant: i64,
}

impl Linear {
    fn plus(self, other: Self, sign: i64) -> Self {
        Self {
            q: self.q + sign * other.q,
            kv: self.kv + sign * other.kv,
            constant: self.constant + sign * other.constant,
        }
    }

    fn cannot_wrap(&self) -> bool {
        let room = if (self.q, self.kv) == (0, 0) { i32::MAX } else { Band::FAR };
        self.q.abs() <= 1 && self.kv.abs() <= 1 && self.constant.abs() <= room.into()
    }
}

fn linear_forms(program: &Program) -> Vec<Option<Linear>> {
    let zero = Linear::default();
    let number = |value| match value {
        Scalar::I32(value) => Some(Linear { constant: value.into(), ..zero }),
        _ => None,
    };
    let mut forms: Vec<Option<Linear>> = Vec::with_capacity(program.nodes.len());
    for node in &program.nodes {
        let sum =
            |a: NodeId, b: NodeId, sign| Some(forms[a.index()]?.plus(forms[b.index()]?, sign));
        let form = match node.op {
            Op::Coord(Coord::Q) => Some(Linear { q: 1, ..zero }),
            Op::Coord(Coord::Kv) => Some(Linear { kv: 1, ..zero }),
            Op::Constant(value) => number(value),
            Op::Parameter(index) => number(program.parameters[index]),
            Op::Unary(UnaryOp::Neg, a) => forms[a.index()].map(|form| zero.plus(form, -1)),
            Op::Binary(BinaryOp::Add, a, b) => sum(a, b, 1),
            Op::Binary(BinaryOp::Sub, a, b) => sum(a, b, -1),
            _ => None,
        };
        forms.push(form.filter(Linear::cannot_wrap));
    }
    forms
}
