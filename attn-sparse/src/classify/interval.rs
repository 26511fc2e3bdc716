//! Interval arithmetic for the expression language.

use attn_api::Coverage;
use attn_api::ir::{BinaryOp, Scalar, Type, UnaryOp};

/// Devices round functions differently, so their bounds are widened by this share.
const FUNCTION_SLACK: f32 = 1e-5;

/// Inclusive bounds on every value that a node takes in a region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Interval {
    /// Integers, or truth values as 0 and 1.
    Ints(i64, i64),
    /// Finite floats.
    Floats(f32, f32),
    /// Any float, NaN included.
    AnyFloat,
}

use Interval::{AnyFloat, Floats, Ints};

impl From<Scalar> for Interval {
    fn from(value: Scalar) -> Self {
        match value {
            Scalar::F32(value) => Self::floats(value, value),
            Scalar::I32(value) => Ints(value.into(), value.into()),
            Scalar::Bool(value) => Self::truth(value, value),
        }
    }
}

impl From<Coverage> for Interval {
    fn from(coverage: Coverage) -> Self {
        Self::truth(coverage == Coverage::Full, coverage != Coverage::Empty)
    }
}

impl Interval {
    pub(super) fn anything(ty: Type) -> Self {
        match ty {
            Type::F32 => AnyFloat,
            Type::I32 => Ints(i32::MIN.into(), i32::MAX.into()),
            Type::Bool => Ints(0, 1),
        }
    }

    /// Bounds that leave 32 bits have wrapped, and say nothing.
    pub(super) fn ints(low: i64, high: i64) -> Self {
        let fits = low >= i32::MIN.into() && high <= i32::MAX.into();
        if fits { Ints(low, high) } else { Self::anything(Type::I32) }
    }

    pub(super) fn floats(low: f32, high: f32) -> Self {
        if low.is_finite() && high.is_finite() { Floats(low, high) } else { AnyFloat }
    }

    fn truth(always: bool, ever: bool) -> Self {
        Ints(always.into(), ever.into())
    }

    fn roughly(low: f32, high: f32) -> Self {
        let slack = |value: f32| value.abs() * FUNCTION_SLACK + f32::MIN_POSITIVE;
        Self::floats(low - slack(low), high + slack(high))
    }

    pub(super) fn coverage(&self) -> Coverage {
        match self {
            Ints(0, 0) => Coverage::Empty,
            Ints(1, 1) => Coverage::Full,
            _ => Coverage::Partial,
        }
    }

    pub(super) fn union(self, other: Self) -> Self {
        match (self, other) {
            (Ints(a, b), Ints(c, d)) => Ints(a.min(c), b.max(d)),
            (Floats(a, b), Floats(c, d)) => Floats(a.min(c), b.max(d)),
            _ => AnyFloat,
        }
    }

    pub(super) fn unary(self, op: UnaryOp, ty: Type) -> Self {
        match (op, self) {
            (UnaryOp::Not, Ints(a, b)) if ty == Type::Bool => Ints(1 - b, 1 - a),
            (UnaryOp::Not, Ints(a, b)) => Ints(!b, !a),
            (UnaryOp::Neg, Ints(a, b)) => Self::ints(-b, -a),
            (UnaryOp::Abs, Ints(a, b)) => Self::ints(a.max(-b).max(0), b.max(-a)),
            (UnaryOp::ToF32, Ints(a, b)) => Floats(a as f32, b as f32),
            (UnaryOp::ToI32, Ints(..)) => self,
            (UnaryOp::ToI32, Floats(a, b)) => Ints((a as i32).into(), (b as i32).into()),
            (UnaryOp::Neg, Floats(a, b)) => Floats(-b, -a),
            (UnaryOp::Abs, Floats(a, b)) => Floats(a.max(-b).max(0.0), b.max(-a)),
            (UnaryOp::Floor, Floats(a, b)) => Floats(a.floor(), b.floor()),
            (UnaryOp::Exp, Floats(a, b)) => Self::roughly(a.exp(), b.exp()),
            (UnaryOp::Ln, Floats(a, b)) => Self::roughly(a.ln(), b.ln()),
            (UnaryOp::Tanh, Floats(a, b)) => Self::roughly(a.tanh(), b.tanh()),
            (UnaryOp::Erf, Floats(..)) => Floats(-1.001, 1.001),
            (UnaryOp::Sqrt, Floats(a, b)) => Self::roughly(a.sqrt(), b.sqrt()),
            _ => Self::anything(ty),
        }
    }

    pub(super) fn binary(self, op: BinaryOp, other: Self, ty: Type) -> Self {
        let bounds = match (self, other) {
            (Ints(a, b), Ints(c, d)) if ty == Type::Bool => {
                compare(op, [a, b], [c, d]).or_else(|| logic(op, [a, b], [c, d]))
            }
            (Ints(a, b), Ints(c, d)) if a == b && c == d => {
                Some(op.apply(Scalar::I32(a as i32), Scalar::I32(c as i32)).into())
            }
            (Ints(a, b), Ints(c, d)) => arithmetic(op, [a, b], [c, d]),
            (Floats(a, b), Floats(c, d)) if ty == Type::Bool => compare(op, [a, b], [c, d]),
            (Floats(a, b), Floats(c, d)) => float_arithmetic(op, [a, b], [c, d]),
            _ => None,
        };
        bounds.unwrap_or(Self::anything(ty))
    }
}

fn compare<T: PartialOrd>(op: BinaryOp, [a, b]: [T; 2], [c, d]: [T; 2]) -> Option<Interval> {
    let (always_equal, ever_equal) = (a == d && b == c, a <= d && c <= b);
    match op {
        BinaryOp::Lt => Some(Interval::truth(b < c, a < d)),
        BinaryOp::Le => Some(Interval::truth(b <= c, a <= d)),
        BinaryOp::Eq => Some(Interval::truth(always_equal, ever_equal)),
        BinaryOp::Ne => Some(Interval::truth(!ever_equal, !always_equal)),
        _ => None,
    }
}

fn logic(op: BinaryOp, [a, b]: [i64; 2], [c, d]: [i64; 2]) -> Option<Interval> {
    match op {
        BinaryOp::And => Some(Ints(a & c, b & d)),
        BinaryOp::Or => Some(Ints(a | c, b | d)),
        BinaryOp::Xor => compare(BinaryOp::Ne, [a, b], [c, d]),
        _ => None,
    }
}

/// The least and greatest of an operation that is monotonic in each input.
fn corners<T: PartialOrd + Copy>([a, b]: [T; 2], [c, d]: [T; 2], op: impl Fn(T, T) -> T) -> [T; 2] {
    [op(a, d), op(b, c), op(b, d)].into_iter().fold([op(a, c); 2], |[low, high], value| {
        [if value < low { value } else { low }, if value > high { value } else { high }]
    })
}

fn floor_div(a: i64, b: i64) -> i64 {
    if b > 0 { a.div_euclid(b) } else { (-a).div_euclid(-b) }
}

fn arithmetic(op: BinaryOp, left @ [a, b]: [i64; 2], right @ [c, d]: [i64; 2]) -> Option<Interval> {
    let is_shift = c >= 0 && d < 32;
    // Sets every bit below the highest one.
    let fill = |value: i64| (value as u64 + 1).next_power_of_two() as i64 - 1;
    let [low, high] = match op {
        BinaryOp::Add => [a + c, b + d],
        BinaryOp::Sub => [a - d, b - c],
        BinaryOp::Mul => corners(left, right, |x, y| x * y),
        BinaryOp::Min => [a.min(c), b.min(d)],
        BinaryOp::Max => [a.max(c), b.max(d)],
        BinaryOp::Div if c > 0 || d < 0 => corners(left, right, floor_div),
        BinaryOp::Rem if c == d && c != 0 && floor_div(a, c) == floor_div(b, c) => {
            left.map(|x| x - floor_div(x, c) * c)
        }
        BinaryOp::Rem => [(c + 1).min(0), (d - 1).max(0)],
        BinaryOp::Shl if is_shift => corners(left, right, |x, count| x << count),
        BinaryOp::Shr if is_shift => corners(left, right, |x, count| x >> count),
        // Masking with the low bits is a remainder.
        BinaryOp::And if c == d && c >= 0 && c == fill(c) => {
            return arithmetic(BinaryOp::Rem, left, [c + 1; 2]);
        }
        BinaryOp::And if a >= 0 && c >= 0 => [0, b.min(d)],
        BinaryOp::And if a >= 0 || c >= 0 => [0, if a >= 0 { b } else { d }],
        BinaryOp::Or | BinaryOp::Xor if a >= 0 && c >= 0 => [0, fill(b.max(d))],
        _ => return None,
    };
    Some(Interval::ints(low, high))
}

fn float_arithmetic(op: BinaryOp, left: [f32; 2], right @ [c, d]: [f32; 2]) -> Option<Interval> {
    let [low, high] = match op {
        BinaryOp::Add => corners(left, right, |x, y| x + y),
        BinaryOp::Sub => corners(left, right, |x, y| x - y),
        BinaryOp::Mul => corners(left, right, |x, y| x * y),
        BinaryOp::Min => corners(left, right, f32::min),
        BinaryOp::Max => corners(left, right, f32::max),
        BinaryOp::Div if c > 0.0 || d < 0.0 => {
            let [low, high] = corners(left, right, |x, y| x / y);
            return Some(Interval::roughly(low, high));
        }
        _ => return None,
    };
    Some(Interval::floats(low, high))
}
