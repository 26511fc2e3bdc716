use std::sync::Arc;

use super::handles::sealed::Handle;
use super::trace::Recorder;
use super::{Bool, F32, I32, ValueKind};
use crate::SparseMask;
use crate::ir::{Coord, Op, Type};

/// Where a score is: the handles that a mask or score change starts from.
#[derive(Clone, Copy)]
pub struct Coords<'t>(pub(crate) Recorder<'t>);

impl<'t> Coords<'t> {
    fn coord(self, coord: Coord) -> I32<'t> {
        I32::record(self.0, Op::Coord(coord))
    }

    /// The sequence's index in the batch.
    pub fn batch(self) -> I32<'t> {
        self.coord(Coord::Batch)
    }

    /// The query head.
    pub fn head(self) -> I32<'t> {
        self.coord(Coord::Head)
    }

    /// The query head, for data that was made for `heads` of them: planning fails unless the
    /// problem has that many.
    pub fn head_among(self, heads: usize) -> I32<'t> {
        self.0.expect_heads(heads);
        self.head()
    }

    /// The key and value head.
    pub fn kv_head(self) -> I32<'t> {
        self.coord(Coord::KvHead)
    }

    /// The query's position among the keys: its [`row`](Self::row) plus the sequence's offset.
    pub fn q(self) -> I32<'t> {
        self.coord(Coord::Q)
    }

    /// The query's index in its sequence, from 0.
    pub fn row(self) -> I32<'t> {
        self.coord(Coord::Row)
    }

    /// The key's index in its sequence, from 0.
    pub fn kv(self) -> I32<'t> {
        self.coord(Coord::Kv)
    }

    /// The number of queries in the sequence.
    pub fn q_len(self) -> I32<'t> {
        self.coord(Coord::QLen)
    }

    /// The number of keys in the sequence.
    pub fn kv_len(self) -> I32<'t> {
        self.coord(Coord::KvLen)
    }

    /// A Rust number as a handle. It is a run-time parameter, as a bare number is.
    pub fn parameter<T: ValueKind>(self, value: T) -> T::Handle<'t> {
        Handle::wrap(self.0, self.0.parameter(value.into_scalar()))
    }

    /// A number compiled into the kernel. Dividing by one is faster than dividing by a parameter,
    /// but each new value compiles a new kernel.
    pub fn constant<T: ValueKind>(self, value: T) -> T::Handle<'t> {
        Handle::record(self.0, Op::Constant(value.into_scalar()))
    }

    pub(crate) fn score(self) -> F32<'t> {
        F32::wrap(self.0, self.0.push(Op::Score, Type::F32))
    }

    /// What another mask keeps here. Unlike a call of its [`keep`](SparseMask::keep), this lets
    /// its [`classify`](SparseMask::classify) shortcut reach the classifier.
    pub fn kept_by(self, mask: &Arc<dyn SparseMask>) -> Bool<'t> {
        if !self.0.admit_mask() {
            return self.constant(false);
        }
        let kept = mask.keep(self);
        self.0.attach_shortcut(kept.id(), mask);
        kept
    }
}
