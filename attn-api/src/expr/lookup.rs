use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use super::handles::sealed::Handle;
use super::{Coords, I32, ValueKind};
use crate::ir::{TableData, Type};

/// A list of host values that an expression can index. Cloning it is cheap.
///
/// A plan copies it to the device. Its contents and length never cause a recompile.
#[derive(Clone, Debug)]
pub struct Table<T> {
    data: TableData,
    len: usize,
    kind: PhantomData<T>,
}

impl<T: ValueKind> Table<T> {
    /// Collects the values. If they are past the limit or the memory, planning says so.
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let words = values.into_iter().map(|value| value.into_scalar().to_bits());
        let (data, len) = TableData::collect(T::TYPE, words);
        Self { data, len, kind: PhantomData }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values. Reading an empty table gives zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The value at `index`, clamped into the table.
    pub fn at<'t>(&self, index: I32<'t>) -> T::Handle<'t> {
        let recorder = index.recorder();
        Handle::wrap(recorder, recorder.table(&self.data, index.id()))
    }

    /// The query head's value. Planning fails unless there is exactly one for each head.
    pub fn for_head<'t>(&self, at: Coords<'t>) -> T::Handle<'t> {
        self.at(at.head_among(self.len))
    }
}

impl Table<f32> {
    /// The values, on the host.
    pub fn values(&self) -> &[f32] {
        bytemuck::cast_slice(&self.data.words()[..self.len])
    }
}

impl Table<i32> {
    /// The values, on the host.
    pub fn values(&self) -> &[i32] {
        bytemuck::cast_slice(&self.data.words()[..self.len])
    }
}

/// Stands for a tensor on the backend's device, which
/// [`Attention::bind`](crate::Attention::bind) supplies.
///
/// A `Slot<f32>` reads any float tensor. A `Slot<i32>` reads i32, and i64 by wrapping. A
/// `Slot<bool>` reads those and booleans, with anything but 0 as true.
///
/// A u8 tensor counts as booleans, which a `Slot<i32>` refuses. Convert numbers to a wider type,
/// or read booleans with a `Slot<bool>` and [`to_i32`](super::Bool::to_i32).
#[derive(Clone, Copy, Debug)]
pub struct Slot<T> {
    pub(crate) id: SlotId,
    kind: PhantomData<T>,
}

/// The role of a tensor that an [`Attention`](crate::Attention) carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlotId {
    Bias,
    Mask,
    BlockMask,
    KeyPadding,
    Sinks,
    QScale,
    KScale,
    VScale,
    KeyScales,
    ValueScales,
    User(u64),
}

impl SlotId {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Bias => "bias",
            Self::Mask => "mask",
            Self::BlockMask => "block_mask",
            Self::KeyPadding => "key_padding",
            Self::Sinks => "sinks",
            Self::QScale => "q_scale",
            Self::KScale => "k_scale",
            Self::VScale => "v_scale",
            Self::KeyScales => "k_scales",
            Self::ValueScales => "v_scales",
            Self::User(_) => "bound to a slot",
        }
    }
}

/// One way in which an expression reads a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotUse {
    pub(crate) id: SlotId,
    pub(crate) ty: Type,
    pub(crate) fit: Fit,
}

/// The shapes of the tensors that may be bound to a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    /// Any with at most this many axes.
    Rank(usize),
    /// Only the first `rank` sizes of `shape`.
    Exact { rank: usize, shape: [usize; 4] },
    /// Those that broadcast to `[B, Hq, Lq, Lk]`.
    Scores,
    /// Those that broadcast to `[B, Lk]`.
    Keys,
}

impl<T: ValueKind> Slot<T> {
    /// A slot unlike any other.
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::with_id(SlotId::User(NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub(crate) fn with_id(id: SlotId) -> Self {
        Self { id, kind: PhantomData }
    }

    /// The element at one to four indices, each clamped into its axis. A tensor with fewer axes
    /// broadcasts from the right, and an empty one gives zero.
    pub fn at<'t, const N: usize>(&self, index: [I32<'t>; N]) -> T::Handle<'t> {
        self.load(index, Fit::Rank(N))
    }

    /// As [`at`](Self::at), but planning fails unless the tensor has exactly this shape.
    pub fn at_in<'t, const N: usize>(
        &self,
        shape: [usize; N],
        index: [I32<'t>; N],
    ) -> T::Handle<'t> {
        let shape = std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1));
        self.load(index, Fit::Exact { rank: N, shape })
    }

    /// This score's element. Planning fails unless the tensor broadcasts to `[B, Hq, Lq, Lk]`.
    pub fn for_score<'t>(&self, at: Coords<'t>) -> T::Handle<'t> {
        self.load([at.batch(), at.head(), at.row(), at.kv()], Fit::Scores)
    }

    /// This key's element. Planning fails unless the tensor broadcasts to `[B, Lk]`.
    pub fn for_key<'t>(&self, at: Coords<'t>) -> T::Handle<'t> {
        // No index names the head or the row, so kernels read it once for each key.
        let zero = at.constant(0);
        self.load([at.batch(), zero, zero, at.kv()], Fit::Keys)
    }

    fn load<'t, const N: usize>(&self, index: [I32<'t>; N], fit: Fit) -> T::Handle<'t> {
        const { assert!(N >= 1 && N <= 4, "a tensor takes one to four indices") };
        let recorder = index[0].recorder();
        // Missing axes have size 1, so any index will do for them.
        let index = std::array::from_fn(|axis| index[(axis + N).saturating_sub(4)].id());
        let slot = SlotUse { id: self.id, ty: T::TYPE, fit };
        Handle::wrap(recorder, recorder.load(slot, index))
    }
}

impl<T: ValueKind> Default for Slot<T> {
    fn default() -> Self {
        Self::new()
    }
}
