//! Linear index arithmetic, which is how fusion sees through reshapes, transposes and broadcasts.

use attn_api::backend::fusion::MAX_AXES;

use super::dim::Dim;

/// Room for a job's axes and its depth.
const SLOTS: usize = MAX_AXES + 1;

/// `offset + sum(point * strides)`, for the points of some box. Mostly it is the row-major place
/// of an element in a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    /// Unlike terms, sorted.
    pub(super) offset: [Dim; 3],
    pub(super) strides: [Dim; SLOTS],
}

/// Why a place in a value has no linear coordinates.
#[derive(Clone, Copy, Debug)]
pub(super) enum Misfit {
    /// It would, if this axis of the box were two, with an inner one of this size.
    Split(usize, Dim),
    Tangled,
}

impl Form {
    pub(super) const ZERO: Self = Self { offset: [Dim::ZERO; 3], strides: [Dim::ZERO; SLOTS] };

    /// Row-major order. As in every form of a view, an axis of size 1 has stride 0.
    pub(super) fn dense(shape: &[Dim]) -> Self {
        let (mut form, mut step) = (Self::ZERO, Dim::ONE);
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != Dim::ONE) {
            form.strides[axis] = step;
            step = step * size;
        }
        form
    }

    /// The form whose axis `i` is axis `order[i]` of this one, or a new one with stride 0.
    pub(super) fn reordered(&self, order: impl IntoIterator<Item = Option<usize>>) -> Self {
        let mut form = Self { offset: self.offset, ..Self::ZERO };
        for (stride, from) in form.strides.iter_mut().zip(order) {
            *stride = from.map_or(Dim::ZERO, |from| self.strides[from]);
        }
        form
    }

    pub(super) fn has(&self, axis: usize) -> bool {
        !self.strides[axis].is_zero()
    }

    pub(super) fn has_offset(&self) -> bool {
        self.offset != Self::ZERO.offset
    }

    pub(super) fn shifted(mut self, term: Dim) -> Option<Self> {
        if !term.is_zero() {
            let mut terms = self.offset.iter_mut().rev();
            terms.find_map(|own| own.checked_add(term).map(|sum| *own = sum))?;
            self.offset.sort_unstable();
        }
        Some(self)
    }

    /// `self + other * factor`.
    pub(super) fn plus(mut self, other: &Self, factor: Dim) -> Option<Self> {
        if factor.is_zero() {
            return Some(self);
        }
        for (own, &stride) in self.strides.iter_mut().zip(&other.strides) {
            if !stride.is_zero() {
                *own = own.checked_add(stride * factor)?;
            }
        }
        other.offset.iter().try_fold(self, |form, &term| form.shifted(term * factor))
    }

    /// The form at one index of an axis.
    pub(super) fn at(mut self, axis: usize, index: usize) -> Option<Self> {
        let stride = std::mem::replace(&mut self.strides[axis], Dim::ZERO);
        self.shifted(stride * index)
    }

    /// Follows the box when `axis` becomes two, with an inner one of size `inner`.
    pub(super) fn split(&mut self, axis: usize, inner: Dim) {
        self.strides.copy_within(axis..SLOTS - 1, axis + 1);
        self.strides[axis] = self.strides[axis] * inner;
    }

    /// Puts a form in the place of each of this one's axes.
    pub(super) fn through(&self, coordinates: &[Self]) -> Option<Self> {
        let start = Self { offset: self.offset, ..Self::ZERO };
        let mut terms = coordinates.iter().zip(self.strides);
        terms.try_fold(start, |form, (coordinate, stride)| form.plus(coordinate, stride))
    }

    /// The index along each axis of `shape` of this row-major place, over a box of `axes`.
    pub(super) fn coordinates(&self, axes: &[Dim], shape: &[Dim]) -> Result<Vec<Self>, Misfit> {
        let mut coordinates = vec![Self::ZERO; shape.len()];
        let Some(outermost) = shape.iter().position(|&size| size != Dim::ONE) else {
            return Ok(coordinates);
        };
        let mut rest = *self;
        for dim in (outermost + 1..shape.len()).rev().filter(|&dim| shape[dim] != Dim::ONE) {
            (rest, coordinates[dim]) = rest.div_rem(axes, shape[dim])?;
        }
        coordinates[outermost] = rest;
        Ok(coordinates)
    }

    fn div_rem(&self, axes: &[Dim], size: Dim) -> Result<(Self, Self), Misfit> {
        let (mut quotient, mut remainder) = (Self::ZERO, Self::ZERO);
        for (axis, &count) in axes.iter().enumerate().filter(|&(axis, _)| self.has(axis)) {
            let stride = self.strides[axis];
            let wraps = || (stride * count).checked_div(size).is_some_and(|n| n != Dim::ONE);
            match (stride.checked_div(size), size.checked_div(stride)) {
                (Some(whole), _) => quotient.strides[axis] = whole,
                (_, Some(inner)) if wraps() => return Err(Misfit::Split(axis, inner)),
                _ => remainder.strides[axis] = stride,
            }
        }
        for term in self.offset.into_iter().filter(|term| !term.is_zero()) {
            let (whole, part) = match (term.checked_div(size), term.fixed().zip(size.fixed())) {
                (Some(whole), _) => (whole, Dim::ZERO),
                (_, Some((term, size))) => ((term / size).into(), (term % size).into()),
                _ => return Err(Misfit::Tangled),
            };
            quotient = quotient.shifted(whole).ok_or(Misfit::Tangled)?;
            remainder = remainder.shifted(part).ok_or(Misfit::Tangled)?;
        }
        if remainder.stays_below(axes, size) {
            Ok((quotient, remainder))
        } else {
            Err(Misfit::Tangled)
        }
    }

    fn stays_below(&self, axes: &[Dim], size: Dim) -> bool {
        let mut terms = axes.iter().zip(self.strides).filter(|(_, stride)| !stride.is_zero());
        let start = self.offset.iter().map(|term| term.fixed());
        let steps = terms.clone().map(|(count, step)| Some((count.fixed()? - 1) * step.fixed()?));
        match (start.chain(steps).sum::<Option<usize>>(), size.fixed()) {
            (Some(highest), Some(size)) => highest < size,
            // No view repeats an element along two axes, so the coarsest one bounds the rest.
            _ => {
                !self.has_offset()
                    && terms.all(|(&count, stride)| size.checked_div(count * stride).is_some())
            }
        }
    }

    /// Where this row-major place in a value of `shape` lies, if `layout` places that value.
    pub(super) fn within(&self, axes: &[Dim], shape: &[Dim], layout: &Self) -> Option<Self> {
        if let Ok(coordinates) = self.coordinates(axes, shape) {
            return layout.through(&coordinates);
        }
        let (mut runs, mut merged) = (Vec::new(), layout.reordered([]));
        for (&size, stride) in shape.iter().zip(layout.strides).filter(|(s, _)| **s != Dim::ONE) {
            match runs.len().checked_sub(1) {
                Some(last) if merged.strides[last] == stride * size => {
                    runs[last] = size * runs[last]
                }
                _ => runs.push(size),
            }
            merged.strides[runs.len() - 1] = stride;
        }
        merged.through(&self.coordinates(axes, &runs).ok()?)
    }
}
