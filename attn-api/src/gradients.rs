use crate::expr::{Slot, SlotId};
use crate::{Attention, View, ViewMut};

/// The inputs and outputs of one backward call.
///
/// A gradient has the type and shape of its tensor, and any strides. Every element of an output
/// is written, never added to, with zeros for padding and for what no row sees.
#[derive(Debug)]
#[must_use]
pub struct Gradients<'a> {
    pub(crate) inputs: [View<'a>; 3],
    pub(crate) out: View<'a>,
    pub(crate) lse: View<'a>,
    pub(crate) d_out: View<'a>,
    pub(crate) d_lse: Option<View<'a>>,
    pub(crate) d_inputs: [ViewMut<'a>; 3],
    pub(crate) d_bound: Vec<(SlotId, ViewMut<'a>)>,
    pub(crate) workspace: Option<ViewMut<'a>>,
}

impl<'a> Gradients<'a> {
    /// Takes `[q, k, v]` with the `out` and `lse` that the forward pass made of them under the same
    /// options, the gradient that arrives at `out`, and the outputs `[dq, dk, dv]`.
    pub fn new(
        inputs: [View<'a>; 3],
        out: View<'a>,
        lse: View<'a>,
        d_out: View<'a>,
        d_inputs: [ViewMut<'a>; 3],
    ) -> Self {
        Self {
            inputs,
            out,
            lse,
            d_out,
            d_lse: None,
            d_inputs,
            d_bound: Vec::new(),
            workspace: None,
        }
    }

    /// Adds the gradient that arrives at the LSE, as f32 `[B, Hq, Lq]`.
    pub fn d_lse(mut self, d_lse: View<'a>) -> Self {
        self.d_lse = Some(d_lse);
        self
    }

    /// Also writes the gradient of the [bias](crate::Attention::bias), summed over the axes along
    /// which the bias broadcasts.
    pub fn d_bias(self, d_bias: ViewMut<'a>) -> Self {
        self.with(SlotId::Bias, d_bias)
    }

    /// Also writes the gradient of the [sinks](crate::Attention::sinks).
    pub fn d_sinks(self, d_sinks: ViewMut<'a>) -> Self {
        self.with(SlotId::Sinks, d_sinks)
    }

    /// Also writes the gradient of the tensor that is [bound](crate::Attention::bind) to `slot`.
    pub fn d_slot(self, slot: &Slot<f32>, gradient: ViewMut<'a>) -> Self {
        self.with(slot.id, gradient)
    }

    /// Also writes the gradient of the `index`-th of [`Attention::tensors`], whatever its role.
    /// Adapters, which do not know the slots, use it.
    ///
    /// # Panics
    ///
    /// If there is no such tensor.
    #[doc(hidden)]
    pub fn d_tensor<T>(self, options: &Attention<T>, index: usize, gradient: ViewMut<'a>) -> Self {
        self.with(options.tensors[index].0, gradient)
    }

    /// Lends the run its scratch memory, as [`Tensors::workspace`](crate::Tensors::workspace) does.
    pub fn workspace(mut self, workspace: ViewMut<'a>) -> Self {
        self.workspace = Some(workspace);
        self
    }

    fn with(mut self, id: SlotId, gradient: ViewMut<'a>) -> Self {
        self.d_bound.push((id, gradient));
        self
    }
}
