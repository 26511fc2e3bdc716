//! Attention on ndarray arrays, on the CPU, with any strides and no copy.
//!
//! ```
//! use attn_kit::ndarray::{Attention, Forward, view};
//! use ndarray::{Array4, array};
//!
//! let x = Array4::<f32>::ones((1, 4, 3, 16)); // [batch, head, position, feature]
//! let keep = array![[true, true, false]];
//! let y = Attention::new().key_padding(view(&keep)?).forward(&x, &x, &x)?;
//! assert_eq!(y.dim(), (1, 4, 3, 16));
//! # Ok::<(), attn_kit::Error>(())
//! ```

use ::ndarray::{Array, Array3, Array4, ArrayRef, ArrayRef3, ArrayRef4, Dimension};
use attn_api::internal::check_query_shape;
use attn_api::{
    DType, Element, Gradients, Layout, Result, Tensors, View, ViewMut, WritableElement,
};

use crate::host;

/// The options of a problem. Give it biases, masks and sinks through [`view`].
pub type Attention<'a> = attn_api::Attention<View<'a>>;

/// Runs an [`Attention`] on arrays. `q` is `[B, Hq, Lq, D]`, `k` is `[B, Hkv, Lk, D]`, `v` is
/// `[B, Hkv, Lk, Dv]`, and the output is `[B, Hq, Lq, Dv]`.
///
/// Each thread keeps its recent plans, so layers that repeat a problem plan it once.
pub trait Forward: sealed::Sealed {
    /// The output, in standard layout.
    fn forward<T: Element>(
        &self,
        q: &ArrayRef4<T>,
        k: &ArrayRef4<T>,
        v: &ArrayRef4<T>,
    ) -> Result<Array4<T>>;

    /// The output, and each row's natural log of the softmax denominator as `[B, Hq, Lq]`.
    fn forward_with_lse<T: Element>(
        &self,
        q: &ArrayRef4<T>,
        k: &ArrayRef4<T>,
        v: &ArrayRef4<T>,
    ) -> Result<(Array4<T>, Array3<f32>)>;

    /// Writes the output into an array of any layout. fp8 inputs need this form, because their
    /// output is f16 or bf16.
    fn forward_into<T: Element, U: WritableElement>(
        &self,
        q: &ArrayRef4<T>,
        k: &ArrayRef4<T>,
        v: &ArrayRef4<T>,
        out: &mut ArrayRef4<U>,
    ) -> Result<()>;
}

/// The backward pass of an [`Attention`], under the options of the forward one.
pub trait Backward: sealed::Sealed {
    /// `[dq, dk, dv]` in standard layout, from `[q, k, v]`, what [`Forward::forward_with_lse`] made
    /// of them, and the gradient that arrives at `out`.
    fn gradients<T: Element>(
        &self,
        inputs: [&ArrayRef4<T>; 3],
        out: &ArrayRef4<T>,
        lse: &ArrayRef3<f32>,
        d_out: &ArrayRef4<T>,
    ) -> Result<[Array4<T>; 3]>;

    /// Writes into arrays of any layout, lent by [`view`] and [`view_mut`]. This form also takes a
    /// gradient at the LSE, and gives those of the bias, the sinks and slots.
    fn gradients_into(&self, gradients: Gradients<'_>) -> Result<()>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Attention<'_> {}
}

impl Forward for Attention<'_> {
    fn forward<T: Element>(
        &self,
        q: &ArrayRef4<T>,
        k: &ArrayRef4<T>,
        v: &ArrayRef4<T>,
    ) -> Result<Array4<T>> {
        Ok(run_into_new(self, [q, k, v], None)?.0)
    }

    fn forward_with_lse<T: Element>(
        &self,
        q: &ArrayRef4<T>,
        k: &ArrayRef4<T>,
        v: &ArrayRef4<T>,
    ) -> Result<(Array4<T>, Array3<f32>)> {
        check_query_shape(q.dim().into())?;
        let (batch, heads, rows, _) = q.dim();
        let heads = self.output_heads(heads);
        let layout = Layout::new(DType::F32, &[batch, heads, rows])?;
        let (out, lse) = run_into_new(self, [q, k, v], Some(layout))?;
        Ok((out, Array::from_shape_vec([batch, heads, rows], lse).expect("one value a row")))
    }

    fn forward_into<T: Element, U: WritableElement>(
        &self,
        q: &ArrayRef4<T>,
        k: &ArrayRef4<T>,
        v: &ArrayRef4<T>,
        out: &mut ArrayRef4<U>,
    ) -> Result<()> {
        let tensors = Tensors::new(view(q)?, view(k)?, view(v)?, view_mut(out)?);
        host::with_plans(|plans| plans.run(&host::BACKEND, self, tensors))
    }
}

impl Backward for Attention<'_> {
    fn gradients<T: Element>(
        &self,
        inputs @ [q, k, v]: [&ArrayRef4<T>; 3],
        out: &ArrayRef4<T>,
        lse: &ArrayRef3<f32>,
        d_out: &ArrayRef4<T>,
    ) -> Result<[Array4<T>; 3]> {
        let mut filled = [(); 3].map(|()| Vec::<T>::new());
        let [dq, dk, dv] = &mut filled;
        let [dq, dk, dv] = [(dq, q), (dk, k), (dv, v)]
            .map(|(values, input)| host::reserve(values, Layout::new(T::DTYPE, input.shape())?));
        let (qkv, results) = ([view(q)?, view(k)?, view(v)?], [dq?, dk?, dv?]);
        self.gradients_into(Gradients::new(qkv, view(out)?, view(lse)?, view(d_out)?, results))?;
        Ok([0, 1, 2].map(|n| {
            let mut values = std::mem::take(&mut filled[n]);
            // SAFETY: a run that succeeds writes every element of its outputs.
            unsafe { values.set_len(inputs[n].len()) };
            Array::from_shape_vec(inputs[n].raw_dim(), values).expect("made for this shape")
        }))
    }

    fn gradients_into(&self, gradients: Gradients<'_>) -> Result<()> {
        host::with_plans(|plans| plans.run_backward(&host::BACKEND, self, gradients))
    }
}

/// Borrows an array of up to four axes, for an option or for any backend in host memory.
pub fn view<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<View<'_>> {
    let layout = layout(array)?;
    let start = array.as_ptr().wrapping_sub(layout.offset());
    // SAFETY: the layout holds exactly the array's elements, which stay borrowed.
    unsafe { View::from_raw(start.cast(), layout) }
}

/// Borrows an array of numbers as an output.
pub fn view_mut<T: WritableElement, D: Dimension>(
    array: &mut ArrayRef<T, D>,
) -> Result<ViewMut<'_>> {
    let layout = layout(array)?;
    let start = array.as_mut_ptr().wrapping_sub(layout.offset());
    // SAFETY: the layout holds exactly the array's elements, which are borrowed exclusively, and
    // any bits are a value of a `WritableElement`.
    unsafe { ViewMut::from_raw(start.cast(), layout) }
}

/// The array's layout, counted from its element with the lowest address.
fn layout<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Result<Layout> {
    let axes = array.shape().iter().zip(array.strides());
    let below_first = axes
        .filter(|&(_, &stride)| stride < 0 && !array.is_empty())
        .map(|(size, stride)| (size - 1) * stride.unsigned_abs());
    Layout::strided(T::DTYPE, array.shape(), array.strides(), below_first.sum())
}

fn run_into_new<T: Element>(
    attention: &Attention<'_>,
    [q, k, v]: [&ArrayRef4<T>; 3],
    lse: Option<Layout>,
) -> Result<(Array4<T>, Vec<f32>)> {
    let (batch, heads, rows, _) = q.dim();
    let shape = [batch, attention.output_heads(heads), rows, v.dim().3];
    let (layout, mut out, mut sums) = (Layout::new(T::DTYPE, &shape)?, Vec::new(), Vec::new());
    let mut tensors = Tensors::new(view(q)?, view(k)?, view(v)?, host::reserve(&mut out, layout)?);
    if let Some(layout) = lse {
        tensors = tensors.lse(host::reserve(&mut sums, layout)?);
    }
    host::with_plans(|plans| plans.run(&host::BACKEND, attention, tensors))?;
    // SAFETY: a run that succeeds writes every element of its outputs, and `reserve` checked that
    // those elements are exactly the first `len` of each vector.
    unsafe {
        out.set_len(layout.len());
        sums.set_len(lse.map_or(0, |layout| layout.len()));
    }
    Ok((Array::from_shape_vec(shape, out).expect("made for this shape"), sums))
}
