//! Elementwise operations, reductions and products.

use attn_api::DType;
use attn_api::backend::fusion::Activation;
use attn_api::ir::{BinaryOp, Type, UnaryOp};

use super::{Value, broadcast};
use crate::fusion::node::{Fold, Node, Op, kind};
use crate::fusion::{Dim, Result};

const FLOATS: &[Type] = &[Type::F32];
const NUMBERS: &[Type] = &[Type::F32, Type::I32];
const TRUTHS: &[Type] = &[Type::Bool];

/// A [`Value`], a reference to one, or a Rust number.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'g>(Result<Value<'g>, f64>);

impl<'g> From<Value<'g>> for Operand<'g> {
    fn from(value: Value<'g>) -> Self {
        Self(Ok(value))
    }
}

impl<'g> From<&Value<'g>> for Operand<'g> {
    fn from(value: &Value<'g>) -> Self {
        Self(Ok(*value))
    }
}

impl From<f64> for Operand<'_> {
    fn from(number: f64) -> Self {
        Self(Err(number))
    }
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident: $kinds:ident => $op:expr;)*) => {$(
        $(#[$doc])*
        pub fn $method(self) -> Result<Self> {
            self.apply(stringify!($method), $op, &[self], $kinds)
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $method:ident: $kinds:ident => $op:ident $order:expr;)*) => {$(
        $(#[$doc])*
        pub fn $method(self, other: impl Into<Operand<'g>>) -> Result<Self> {
            let both = [self, self.resolve(other.into(), self.dtype())?];
            let ordered = $order.map(|side: usize| both[side]);
            self.apply(stringify!($method), Op::Binary(BinaryOp::$op), &ordered, $kinds)
        }
    )*};
}

macro_rules! reductions {
    ($($what:literal $method:ident $keeping:ident: $fold:ident;)*) => {$(
        #[doc = concat!("The ", $what, " along an axis, which stays with size 1.")]
        pub fn $keeping(self, axis: isize) -> Result<Self> {
            self.reduce(stringify!($keeping), Fold::$fold, axis)
        }

        #[doc = concat!("The ", $what, " along an axis, which goes.")]
        pub fn $method(self, axis: isize) -> Result<Self> {
            self.reduce(stringify!($method), Fold::$fold, axis)?.squeeze(axis)
        }
    )*};
}

#[expect(clippy::should_implement_trait, reason = "candle's names, beside the operators")]
impl<'g> Value<'g> {
    unary_methods! {
        /// The negative.
        neg: NUMBERS => Op::Unary(UnaryOp::Neg);
        /// The absolute value.
        abs: NUMBERS => Op::Unary(UnaryOp::Abs);
        /// The opposite truth value.
        not: TRUTHS => Op::Unary(UnaryOp::Not);
        /// e to this power.
        exp: FLOATS => Op::Unary(UnaryOp::Exp);
        /// The natural logarithm.
        log: FLOATS => Op::Unary(UnaryOp::Ln);
        /// The hyperbolic tangent.
        tanh: FLOATS => Op::Unary(UnaryOp::Tanh);
        /// The error function.
        erf: FLOATS => Op::Unary(UnaryOp::Erf);
        /// The square root.
        sqrt: FLOATS => Op::Unary(UnaryOp::Sqrt);
        /// The largest whole number that is not above this one.
        floor: FLOATS => Op::Unary(UnaryOp::Floor);
        /// `max(x, 0)`.
        relu: FLOATS => Op::Activate(Activation::Relu);
        /// GELU in its tanh approximation, as in candle.
        gelu: FLOATS => Op::Activate(Activation::GeluTanh);
        /// The exact GELU.
        gelu_erf: FLOATS => Op::Activate(Activation::Gelu);
        /// `x * sigmoid(x)`.
        silu: FLOATS => Op::Activate(Activation::Silu);
    }

    binary_methods! {
        /// The sum.
        add: NUMBERS => Add [0, 1];
        /// The difference.
        sub: NUMBERS => Sub [0, 1];
        /// The product.
        mul: NUMBERS => Mul [0, 1];
        /// The quotient. Integers round down, and give 0 for a zero divisor.
        div: NUMBERS => Div [0, 1];
        /// [`add`](Self::add), by candle's name.
        broadcast_add: NUMBERS => Add [0, 1];
        /// [`sub`](Self::sub), by candle's name.
        broadcast_sub: NUMBERS => Sub [0, 1];
        /// [`mul`](Self::mul), by candle's name.
        broadcast_mul: NUMBERS => Mul [0, 1];
        /// [`div`](Self::div), by candle's name.
        broadcast_div: NUMBERS => Div [0, 1];
        /// The smaller, or a NaN from either side.
        minimum: NUMBERS => Min [0, 1];
        /// The larger, or a NaN from either side.
        maximum: NUMBERS => Max [0, 1];
        /// `self < other`, as truth values.
        lt: NUMBERS => Lt [0, 1];
        /// `self <= other`.
        le: NUMBERS => Le [0, 1];
        /// `self > other`.
        gt: NUMBERS => Lt [1, 0];
        /// `self >= other`.
        ge: NUMBERS => Le [1, 0];
        /// `self == other`.
        eq: NUMBERS => Eq [0, 1];
        /// `self != other`.
        ne: NUMBERS => Ne [0, 1];
        /// Whether both hold.
        and: TRUTHS => And [0, 1];
        /// Whether either holds.
        or: TRUTHS => Or [0, 1];
    }

    reductions! {
        "sum" sum sum_keepdim: Sum;
        "mean" mean mean_keepdim: Mean;
        "largest element" max max_keepdim: Max;
    }

    /// The smallest element along an axis, which stays with size 1.
    pub fn min_keepdim(self, axis: isize) -> Result<Self> {
        self.neg()?.max_keepdim(axis)?.neg()
    }

    /// The smallest element along an axis, which goes.
    pub fn min(self, axis: isize) -> Result<Self> {
        self.min_keepdim(axis)?.squeeze(axis)
    }

    /// The square.
    pub fn sqr(self) -> Result<Self> {
        self.apply("sqr", Op::Binary(BinaryOp::Mul), &[self, self], NUMBERS)
    }

    /// `1 / x`.
    pub fn recip(self) -> Result<Self> {
        let one = self.graph.scalar(1.0, self.dtype())?;
        self.apply("recip", Op::Binary(BinaryOp::Div), &[one, self], FLOATS)
    }

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid(self) -> Result<Self> {
        self.neg()?.exp()?.add(1.0)?.recip()
    }

    /// `x * mul + add`.
    pub fn affine(self, mul: f64, add: f64) -> Result<Self> {
        self.mul(mul)?.add(add)
    }

    /// `min(max(x, low), high)`.
    pub fn clamp(self, low: impl Into<Operand<'g>>, high: impl Into<Operand<'g>>) -> Result<Self> {
        self.maximum(low)?.minimum(high)
    }

    /// A power. Only a whole exponent below 2^32 in size takes negative values.
    pub fn powf(self, exponent: f64) -> Result<Self> {
        let whole = exponent.abs() as u32;
        let power = match exponent.abs() {
            0.0 => self.graph.scalar(1.0, self.dtype())?.broadcast_as(self.dims())?,
            0.5 => self.sqrt()?,
            size if size == f64::from(whole) => {
                (0..whole.ilog2()).rev().try_fold(self, |x, bit| {
                    if whole >> bit & 1 == 1 { x.sqr()?.mul(self) } else { x.sqr() }
                })?
            }
            size => self.log()?.mul(size)?.exp()?,
        };
        if exponent < 0.0 { power.recip() } else { Ok(power) }
    }

    /// The value in another type. Floats become integers toward zero, and anything but 0 is true.
    /// Integers are computed in 32 bits.
    pub fn to_dtype(self, dtype: DType) -> Result<Self> {
        self.graph.add("to_dtype", Node::new(Op::Cast, &[self.id], dtype, &self.dims()))
    }

    /// `then` where this value is not 0, and `otherwise` elsewhere. Two numbers give f32.
    pub fn where_cond(
        self,
        then: impl Into<Operand<'g>>,
        otherwise: impl Into<Operand<'g>>,
    ) -> Result<Self> {
        let (then, otherwise) = (then.into(), otherwise.into());
        let dtype = then.0.or(otherwise.0).map_or(DType::F32, Self::dtype);
        let (then, otherwise) = (self.resolve(then, dtype)?, self.resolve(otherwise, dtype)?);
        let inputs = [self.to_dtype(DType::Bool)?, then, otherwise];
        self.apply("where_cond", Op::Select, &inputs, &[kind(dtype)])
    }

    /// `fill` where `mask` is not 0, and this value elsewhere.
    pub fn masked_fill(self, mask: impl Into<Operand<'g>>, fill: f64) -> Result<Self> {
        self.resolve(mask.into(), DType::Bool)?.where_cond(fill, self)
    }

    /// `exp(x - max(x)) / sum(exp(x - max(x)))` along an axis.
    pub fn softmax(self, axis: isize) -> Result<Self> {
        self.axis("softmax", axis, self.dims().len())?;
        let weights = self.sub(self.max_keepdim(axis)?)?.exp()?;
        weights.div(weights.sum_keepdim(axis)?)
    }

    /// The matrix product over the last two axes, summed in f32. Earlier axes broadcast.
    pub fn matmul(self, right: impl Into<Operand<'g>>) -> Result<Self> {
        let right = self.resolve(right.into(), self.dtype())?;
        let refuse = |why| self.graph.refuse("matmul", format!("{self:?} and {right:?} {why}"));
        let ([a @ .., rows, depth], [b @ .., other, columns]) = (&*self.dims(), &*right.dims())
        else {
            return Err(refuse("need two axes each"));
        };
        if !self.dtype().is_float() || self.dtype() != right.dtype() {
            return Err(refuse("are not of one float type"));
        }
        if depth != other {
            return Err(refuse("differ in the axis that is summed over"));
        }
        let mut shape = broadcast(a, b).ok_or_else(|| refuse("do not broadcast"))?;
        shape.extend([*rows, *columns]);
        self.graph.add("matmul", Node::new(Op::Matmul, &[self.id, right.id], self.dtype(), &shape))
    }

    /// [`matmul`](Self::matmul), by candle's name.
    pub fn broadcast_matmul(self, right: impl Into<Operand<'g>>) -> Result<Self> {
        self.matmul(right)
    }

    pub(super) fn resolve(self, operand: Operand<'g>, dtype: DType) -> Result<Self> {
        match operand.0 {
            Ok(value) => self.graph.own(value).map(|_| value),
            Err(number) => self.graph.scalar(number, dtype),
        }
    }

    fn reduce(self, method: &'static str, fold: Fold, axis: isize) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(self.graph.refuse(method, format!("{self:?} is not of floats")));
        }
        let (axis, mut shape) = (self.axis(method, axis, self.rank())?, self.dims());
        shape[axis] = Dim::ONE;
        let op = Op::Reduce(fold, 1 << axis);
        self.graph.add(method, Node::new(op, &[self.id], self.dtype(), &shape))
    }

    /// An elementwise operation whose inputs, but for a condition, have one type among `kinds`.
    pub(super) fn apply(
        self,
        method: &'static str,
        op: Op,
        inputs: &[Self],
        kinds: &[Type],
    ) -> Result<Self> {
        use BinaryOp::{Eq, Le, Lt, Ne};
        let refuse = |why: &str| {
            let inputs: Vec<_> = inputs.iter().map(|input| format!("{input:?}")).collect();
            self.graph.refuse(method, format!("{}: {why}", inputs.join(" and ")))
        };
        let computed = |x: &Self| if x.dtype() == DType::I64 { DType::I32 } else { x.dtype() };
        let data = &inputs[usize::from(op == Op::Select)..];
        let dtype = computed(&data[0]);
        if data.iter().any(|input| computed(input) != dtype) {
            return Err(refuse("the types differ; convert one with `to_dtype`"));
        }
        if !kinds.contains(&kind(dtype)) {
            return Err(refuse(&format!("it does not take {dtype}")));
        }
        let shape = inputs.iter().try_fold(Vec::new(), |all, x| broadcast(&all, &x.dims()));
        let shape = shape.ok_or_else(|| refuse("the shapes do not broadcast"))?;
        let dtype = if matches!(op, Op::Binary(Lt | Le | Eq | Ne)) { DType::Bool } else { dtype };
        let inputs = inputs.iter().map(|input| input.id).collect();
        self.graph.add(method, Node { op, inputs, dtype, shape })
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'g, R: Into<Operand<'g>>> std::ops::$operator<R> for Value<'g> {
            type Output = Result<Self>;
            fn $method(self, right: R) -> Result<Self> {
                Value::$method(self, right)
            }
        }

        impl<'g> std::ops::$operator<Value<'g>> for f64 {
            type Output = Result<Value<'g>>;
            fn $method(self, right: Value<'g>) -> Self::Output {
                Value::$method(right.graph.scalar(self, right.dtype())?, right)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
