//! Traced expressions, for backends and tools.
//!
//! A [`Program`] is a flat list of nodes in which each reads only earlier ones, and the last is the
//! result. [`Program::evaluate`] specifies what it means, and [`Program::print`] writes it as
//! source in a [`Dialect`].

mod derivative;
mod evaluate;
mod node;
mod print;
mod program;

pub use evaluate::Point;
pub use node::{BinaryOp, Coord, Node, NodeId, Op, Scalar, Type, UnaryOp};
pub use print::Dialect;
pub(crate) use print::snake_case;
pub use program::{Program, TableData, Varies};
