use std::ops;

use super::trace::Recorder;
use crate::ir::{BinaryOp, NodeId, Op, Scalar, Type, UnaryOp};
use sealed::Handle;

pub(crate) mod sealed {
    use super::{NodeId, Op, Recorder, Scalar, Type};

    pub trait Handle<'t>: Copy {
        const TYPE: Type;
        fn wrap(recorder: Recorder<'t>, id: NodeId) -> Self;
        fn recorder(self) -> Recorder<'t>;
        fn id(self) -> NodeId;
        fn record(recorder: Recorder<'t>, op: Op) -> Self {
            Self::wrap(recorder, recorder.push(op, Self::TYPE))
        }
    }

    pub trait IntoNode<'t> {
        fn into_node(self, recorder: Recorder<'t>) -> NodeId;
    }

    pub trait IntoScalar {
        const TYPE: Type;
        fn into_scalar(self) -> Scalar;
    }
}

/// A handle of type `H`, or a Rust number of the matching type.
pub trait Value<'t, H>: sealed::IntoNode<'t> {}

/// The Rust types that have a handle: `f32`, `i32` and `bool`.
pub trait ValueKind: sealed::IntoScalar + Copy {
    /// [`F32`], [`I32`] or [`Bool`].
    type Handle<'t>: Handle<'t>;
}

macro_rules! handle {
    ($(#[$doc:meta])* $handle:ident($rust:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[must_use]
        pub struct $handle<'t>(Recorder<'t>, NodeId);

        impl<'t> Handle<'t> for $handle<'t> {
            const TYPE: Type = Type::$handle;
            fn wrap(recorder: Recorder<'t>, id: NodeId) -> Self {
                Self(recorder, id)
            }
            fn recorder(self) -> Recorder<'t> {
                self.0
            }
            fn id(self) -> NodeId {
                self.1
            }
        }

        impl<'t> Value<'t, $handle<'t>> for $handle<'t> {}
        impl<'t> sealed::IntoNode<'t> for $handle<'t> {
            fn into_node(self, _: Recorder<'t>) -> NodeId {
                self.1
            }
        }

        impl<'t> Value<'t, $handle<'t>> for $rust {}
        impl<'t> sealed::IntoNode<'t> for $rust {
            fn into_node(self, recorder: Recorder<'t>) -> NodeId {
                recorder.parameter(Scalar::$handle(self))
            }
        }

        impl ValueKind for $rust {
            type Handle<'t> = $handle<'t>;
        }
        impl sealed::IntoScalar for $rust {
            const TYPE: Type = Type::$handle;
            fn into_scalar(self) -> Scalar {
                Scalar::$handle(self)
            }
        }

        impl<'t> $handle<'t> {
            /// `self` where `condition` holds, and `otherwise` elsewhere.
            pub fn when(self, condition: Bool<'t>, otherwise: impl Value<'t, Self>) -> Self {
                let (condition, otherwise) = (condition.1, otherwise.into_node(self.0));
                Self::record(self.0, Op::Select { condition, then: self.1, otherwise })
            }
        }
    };
}

handle! {
    /// A single-precision float in an expression.
    F32(f32)
}
handle! {
    /// A wrapping 32-bit integer in an expression. `/` and `%` round down, `>>` keeps the sign,
    /// and a shift uses the low five bits of its count.
    I32(i32)
}
handle! {
    /// A truth value in an expression. Combine with `&`, `|`, `^` and `!`; choose with `when`.
    Bool(bool)
}

macro_rules! operators {
    ($handle:ident($rust:ty): $($operator:ident $method:ident $op:ident),*) => {$(
        impl<'t, R: Value<'t, Self>> ops::$operator<R> for $handle<'t> {
            type Output = Self;
            fn $method(self, right: R) -> Self {
                Self::record(self.0, Op::Binary(BinaryOp::$op, self.1, right.into_node(self.0)))
            }
        }

        impl<'t> ops::$operator<$handle<'t>> for $rust {
            type Output = $handle<'t>;
            fn $method(self, right: $handle<'t>) -> $handle<'t> {
                let left = right.0.parameter(Scalar::$handle(self));
                $handle::record(right.0, Op::Binary(BinaryOp::$op, left, right.1))
            }
        }
    )*};
}

operators!(F32(f32): Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
operators!(I32(i32): Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(I32(i32): BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);
operators!(Bool(bool): BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

macro_rules! prefix_operator {
    ($operator:ident $method:ident: $($handle:ident),*) => {$(
        impl ops::$operator for $handle<'_> {
            type Output = Self;
            fn $method(self) -> Self {
                Self::record(self.0, Op::Unary(UnaryOp::$operator, self.1))
            }
        }
    )*};
}

prefix_operator!(Neg neg: F32, I32);
prefix_operator!(Not not: I32, Bool);

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident: $op:ident -> $result:ident;)*) => {$(
        $(#[$doc])*
        pub fn $method(self) -> $result<'t> {
            $result::record(self.0, Op::Unary(UnaryOp::$op, self.1))
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $method:ident: $op:ident $order:expr => $result:ident;)*) => {$(
        $(#[$doc])*
        pub fn $method(self, other: impl Value<'t, Self>) -> $result<'t> {
            let inputs = [self.1, other.into_node(self.0)];
            let [left, right] = $order.map(|input: usize| inputs[input]);
            $result::record(self.0, Op::Binary(BinaryOp::$op, left, right))
        }
    )*};
}

macro_rules! number_methods {
    ($($handle:ident),*) => {$(
        impl<'t> $handle<'t> {
            unary_methods! {
                /// The absolute value.
                abs: Abs -> $handle;
            }
            binary_methods! {
                /// The smaller value. A NaN on either side is the result.
                min: Min [0, 1] => $handle;
                /// The larger value. A NaN on either side is the result.
                max: Max [0, 1] => $handle;
                /// `self < other`.
                lt: Lt [0, 1] => Bool;
                /// `self <= other`.
                le: Le [0, 1] => Bool;
                /// `self > other`.
                gt: Lt [1, 0] => Bool;
                /// `self >= other`.
                ge: Le [1, 0] => Bool;
                /// `self == other`.
                eq: Eq [0, 1] => Bool;
                /// `self != other`.
                ne: Ne [0, 1] => Bool;
            }

            /// `self.max(low).min(high)`.
            pub fn clamp(self, low: impl Value<'t, Self>, high: impl Value<'t, Self>) -> Self {
                self.max(low).min(high)
            }
        }
    )*};
}

number_methods!(F32, I32);

impl<'t> F32<'t> {
    unary_methods! {
        /// e to this power.
        exp: Exp -> F32;
        /// The natural logarithm.
        ln: Ln -> F32;
        /// The hyperbolic tangent.
        tanh: Tanh -> F32;
        /// The error function.
        erf: Erf -> F32;
        /// The square root.
        sqrt: Sqrt -> F32;
        /// The largest whole number that is not above this one.
        floor: Floor -> F32;
        /// Rounds toward zero and saturates; NaN gives 0.
        to_i32: ToI32 -> I32;
    }
}

impl<'t> I32<'t> {
    unary_methods! {
        /// The nearest float.
        to_f32: ToF32 -> F32;
    }
}

impl<'t> Bool<'t> {
    unary_methods! {
        /// 1 for true and 0 for false.
        to_i32: ToI32 -> I32;
    }
}
