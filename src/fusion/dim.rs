//! Sizes that may follow a batch size or a length.

use std::ops::Mul;

pub(super) const MAX_SYMBOLS: usize = 8;
/// The top bit of each power's byte, which is clear in every size that has not overflowed.
const SPARE_BITS: u64 = 0x8080_8080_8080_8080;

/// The size of an axis: a number, times any of a graph's [variable sizes](super::Graph::dim).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dim {
    /// A byte for each symbol.
    powers: u64,
    factor: usize,
}

impl Dim {
    pub(super) const ZERO: Self = Self { powers: 0, factor: 0 };
    pub(super) const ONE: Self = Self { powers: 0, factor: 1 };
    const OVERFLOWED: Self = Self { powers: 0, factor: usize::MAX };

    pub(super) fn symbol(index: usize) -> Self {
        Self { powers: 1 << (8 * index), factor: 1 }
    }

    /// The size, if it is the same in every call.
    pub fn fixed(self) -> Option<usize> {
        (self.powers == 0).then_some(self.factor)
    }

    /// The quotient, if it is whole in every call.
    pub fn checked_div(self, divisor: impl Into<Self>) -> Option<Self> {
        let divisor = divisor.into();
        let has_powers = ((self.powers | SPARE_BITS) - divisor.powers) & SPARE_BITS == SPARE_BITS;
        (has_powers && self.factor.checked_rem(divisor.factor)? == 0).then(|| Self {
            powers: self.powers - divisor.powers,
            factor: self.factor / divisor.factor,
        })
    }

    /// The sum, if the two differ only in their numbers.
    pub(super) fn checked_add(self, other: Self) -> Option<Self> {
        if self.is_zero() || other.is_zero() {
            return Some(self.max(other));
        }
        let factor = self.factor.checked_add(other.factor)?;
        (self.powers == other.powers).then_some(Self { factor, ..self })
    }

    pub(super) fn is_zero(self) -> bool {
        self.factor == 0
    }

    pub(super) fn factor(self) -> usize {
        self.factor
    }

    pub(super) fn product(dims: &[Self]) -> Self {
        dims.iter().fold(Self::ONE, |product, &dim| product * dim)
    }

    /// Each symbol, as often as it is a factor.
    pub(super) fn symbols(self) -> impl Iterator<Item = usize> {
        let powers = self.powers.to_le_bytes().into_iter().enumerate();
        powers.flat_map(|(symbol, power)| std::iter::repeat_n(symbol, power.into()))
    }
}

impl From<usize> for Dim {
    fn from(factor: usize) -> Self {
        Self { powers: 0, factor }
    }
}

impl<T: Into<Dim>> Mul<T> for Dim {
    type Output = Self;

    /// A product too large to hold is refused by whichever operation it is given to.
    fn mul(self, other: T) -> Self {
        let other = other.into();
        let powers = self.powers + other.powers;
        match self.factor.checked_mul(other.factor) {
            Some(0) => Self::ZERO,
            Some(factor) if powers & SPARE_BITS == 0 => Self { powers, factor },
            _ => Self::OVERFLOWED,
        }
    }
}

/// A value for each symbol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Sizes(pub(super) [usize; MAX_SYMBOLS]);

impl Sizes {
    /// It saturates.
    pub(super) fn of(&self, dim: Dim) -> usize {
        let times = |size: usize, symbol: usize| size.saturating_mul(self.0[symbol]);
        dim.fixed().unwrap_or_else(|| dim.symbols().fold(dim.factor, times))
    }

    pub(super) fn all(&self, dims: &[Dim]) -> Vec<usize> {
        dims.iter().map(|&dim| self.of(dim)).collect()
    }

    pub(super) fn sum(&self, dims: &[Dim]) -> usize {
        dims.iter().fold(0, |sum, &dim| sum.saturating_add(self.of(dim)))
    }
}

/// A shape: an array or slice of numbers or of [`Dim`]s, or a tuple that mixes them.
pub trait Shape: sealed::IntoDims {}

impl<T: sealed::IntoDims> Shape for T {}

mod sealed {
    pub trait IntoDims {
        fn into_dims(self) -> Vec<super::Dim>;
    }
}

impl<T: Into<Dim> + Copy> sealed::IntoDims for &[T] {
    fn into_dims(self) -> Vec<Dim> {
        self.iter().map(|&size| size.into()).collect()
    }
}

impl<T: Into<Dim>, const N: usize> sealed::IntoDims for [T; N] {
    fn into_dims(self) -> Vec<Dim> {
        self.map(Into::into).into()
    }
}

impl sealed::IntoDims for Vec<Dim> {
    fn into_dims(self) -> Vec<Dim> {
        self
    }
}

macro_rules! tuple_shapes {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Into<Dim>),*> sealed::IntoDims for ($($name,)*) {
            fn into_dims(self) -> Vec<Dim> {
                vec![$(self.$index.into()),*]
            }
        }
    )*};
}

tuple_shapes! {
    () (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
