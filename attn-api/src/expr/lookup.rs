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
    kind: PhantomData<T>,
}

impl<T: ValueKind> Table<T> {
    /// Collects the values.
    pub fn new(values: impl IntoIterator<Item = T>) -> Self {
        let words = values.into_iter().map(|value| value.into_scalar().to_bits()).collect();
        Self { data: TableData::new(T::TYPE, words), kind: PhantomData }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.data.words().len()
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
        at.0.expect_heads(self.len());
        self.at(at.head())
    }
}

impl Table<f32> {
    pub(crate) fn values(&self) -> impl Iterator<Item = f32> {
        self.data.words().iter().map(|&bits| f32::from_bits(bits))
    }
}

/// Stands for a tensor on the backend's device, which
/// [`Attention::bind`](crate::Attention::bind) supplies.
///
/// A `Slot<f32>` reads any float tensor. A `Slot<i32>` reads integers and booleans, wrapping i64.
/// A `Slot<bool>` reads the same types, with anything but 0 as true.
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
    KeyPadding,
    Sinks,
    QScale,
    KScale,
    VScale,
    User(u64),
}

impl SlotId {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Bias => "bias",
            Self::Mask => "mask",
            Self::KeyPadding => "key_padding",
            Self::Sinks => "sinks",
            Self::QScale => "q_scale",
            Self::KScale => "k_scale",
            Self::VScale => "v_scale",
            Self::User(_) => "bound to a slot",
        }
    }

    /// Where the tensor's own axes go among `[batch, head, position, feature or key]`.
    pub(crate) fn places(self) -> &'static [usize] {
        match self {
            Self::KeyPadding => &[0, 3],
            Self::Sinks => &[1],
            Self::QScale | Self::KScale | Self::VScale => &[0, 1],
            Self::Bias | Self::Mask | Self::User(_) => &[0, 1, 2, 3],
        }
    }
}

/// How an expression reads a slot, which decides the tensors that fit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlotUse {
    pub(crate) id: SlotId,
    pub(crate) ty: Type,
    pub(crate) rank: usize,
    pub(crate) per_score: bool,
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
        self.load(index, false)
    }

    /// This score's element. Planning fails unless the tensor broadcasts to `[B, Hq, Lq, Lk]`.
    pub fn for_score<'t>(&self, at: Coords<'t>) -> T::Handle<'t> {
        self.load([at.batch(), at.head(), at.row(), at.kv()], true)
    }

    fn load<'t, const N: usize>(&self, index: [I32<'t>; N], per_score: bool) -> T::Handle<'t> {
        const { assert!(N >= 1 && N <= 4, "a tensor takes one to four indices") };
        let recorder = index[0].recorder();
        // Missing axes have size 1, so any index will do for them.
        let index = std::array::from_fn(|axis| index[(axis + N).saturating_sub(4)].id());
        let slot = SlotUse { id: self.id, ty: T::TYPE, rank: N, per_score };
        Handle::wrap(recorder, recorder.load(slot, index))
    }
}

impl<T: ValueKind> Default for Slot<T> {
    fn default() -> Self {
        Self::new()
    }
}
