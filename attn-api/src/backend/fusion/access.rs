use smallvec::SmallVec;

use crate::{Error, Layout, Result, View, ViewMut};

/// Sizes, each with its stride.
pub(super) type Axes = SmallVec<[(usize, usize); 8]>;

/// Which element of a tensor belongs to each point of a job: the one that lies
/// `offset + sum(point * strides)` elements past the one whose indices are all 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub(super) tensor: Option<usize>,
    pub(super) offset: usize,
    pub(super) strides: SmallVec<[usize; 6]>,
    pub(super) depth: (usize, usize),
}

impl Access {
    /// An access to one of the job's inputs, or for a write to one of its outputs, with a stride
    /// for each axis of the job. A stride of 0 broadcasts.
    #[doc(hidden)]
    pub fn new(tensor: usize, offset: usize, strides: &[usize]) -> Self {
        Self { tensor: Some(tensor), offset, strides: strides.into(), depth: (1, 0) }
    }

    /// A read of no memory.
    #[doc(hidden)]
    pub fn position(offset: usize, strides: &[usize]) -> Self {
        Self { tensor: None, ..Self::new(0, offset, strides) }
    }

    /// Adds the axis that a gather indexes, or that a product sums over.
    #[must_use]
    #[doc(hidden)]
    pub fn with_depth(self, size: usize, stride: usize) -> Self {
        Self { depth: (size, stride), ..self }
    }

    /// The index of the input or output, or `None` for a read of no memory, which gives
    /// `offset + sum(point * strides)` itself, wrapped to an i32.
    pub fn tensor(&self) -> Option<usize> {
        self.tensor
    }

    /// The first point's element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The step of each axis of [`Job::shape`](super::Job::shape), in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The size and the stride of the axis that a gather indexes or a product sums over, or
    /// else `(1, 0)`.
    pub fn depth(&self) -> (usize, usize) {
        self.depth
    }

    pub(super) fn axes(&self, shape: &[usize]) -> Axes {
        shape.iter().copied().zip(self.strides.iter().copied()).chain([self.depth]).collect()
    }
}

/// Some of a view's elements under another shape. The offset of `part` counts from the view's
/// first element, and neither has a negative stride.
pub fn part_of<'a>(view: View<'a>, part: Layout) -> Result<View<'a>> {
    Ok(view.with_layout(place_part(view.layout(), part)?))
}

/// [`part_of`], for an output.
pub fn part_of_mut<'a>(view: ViewMut<'a>, part: Layout) -> Result<ViewMut<'a>> {
    let layout = place_part(view.layout(), part)?;
    view.with_layout(layout)
}

fn place_part(whole: Layout, part: Layout) -> Result<Layout> {
    if part.dtype() != whole.dtype() {
        return Err(Error::layout(format!(
            "a {} view has no {} part",
            whole.dtype(),
            part.dtype()
        )));
    }
    check_inside(whole, part.offset(), &axes_of(part)?)?;
    let offset = whole.offset() + if part.is_empty() { 0 } else { part.offset() };
    Layout::strided(part.dtype(), part.shape(), part.strides(), offset)
}

fn axes_of(layout: Layout) -> Result<Axes> {
    let axes = layout.shape().iter().zip(layout.strides()).filter(|&(&size, _)| size != 1);
    let axes = axes.map(|(&size, &stride)| Some((size, stride.try_into().ok()?)));
    axes.collect::<Option<_>>().ok_or_else(|| {
        Error::layout(format!("fusion takes no negative strides, but got {:?}", layout.strides()))
    })
}

/// Refuses unless every `offset + sum(index * stride)` is an element of `whole`, whose gaps may
/// belong to someone else.
pub(super) fn check_inside(whole: Layout, offset: usize, axes: &Axes) -> Result<()> {
    if axes.iter().any(|&(size, _)| size == 0) {
        return Ok(());
    }
    let own = runs(axes_of(whole)?);
    if !whole.is_empty() && is_inside(&own, offset, axes).is_some() {
        return Ok(());
    }
    Err(Error::layout(format!(
        "sizes and strides {axes:?} from offset {offset} leave a tensor of shape {:?} with strides \
         {:?}",
        whole.shape(),
        whole.strides(),
    )))
}

/// The same elements in as few axes as possible, coarsest first.
fn runs(mut axes: Axes) -> Axes {
    axes.retain(|&mut (size, stride)| size > 1 && stride > 0);
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    let mut runs = Axes::new();
    for (size, stride) in axes {
        match runs.last_mut() {
            Some((count, step)) if stride % *step == 0 && stride / *step <= *count => {
                *count += (size - 1) * (stride / *step);
            }
            _ => runs.push((size, stride)),
        }
    }
    runs.reverse();
    runs
}

/// Writes the offset and each stride as steps along `runs`, and adds up how far those can go.
fn is_inside(runs: &Axes, offset: usize, axes: &Axes) -> Option<()> {
    let mut reached: SmallVec<[usize; 8]> = runs.iter().map(|_| 0).collect();
    for &(size, mut rest) in axes.iter().chain(&[(2, offset)]).filter(|&&(size, _)| size > 1) {
        for (reached, &(count, step)) in reached.iter_mut().zip(runs) {
            *reached = (rest / step).checked_mul(size - 1)?.checked_add(*reached)?;
            rest %= step;
            (*reached < count).then_some(())?;
        }
        (rest == 0).then_some(())?;
    }
    Some(())
}

/// True only if each axis steps past all that the finer ones span.
pub(super) fn is_one_to_one(mut axes: Axes) -> bool {
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    let mut span = 0_usize;
    axes.into_iter().filter(|&(size, _)| size > 1).all(|(size, stride)| {
        let is_clear = stride > span;
        span = span.saturating_add(stride.saturating_mul(size - 1));
        is_clear
    })
}
