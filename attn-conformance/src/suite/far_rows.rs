//! Runs a case whose rows lie 2^30 elements apart, so that a 32-bit index goes astray.
//!
//! Only the touched pages cost anything on the host. No call writes to part of a device's memory,
//! so the backend moves the rows there itself: a row that sees a single key copies its value. That
//! tests the output's index too.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use attn_api::{
    Attention, AttentionBackend, Choice, DType, Feature, Hints, Layout, Memory, Tensors, View,
    ViewMut,
};

use crate::storage::{Placed, Storage};
use crate::{Case, HostTensor, Outputs, Result};

const STRIDE: usize = 1 << 30;

/// Room for the rows of a case with one head. Its `q`, `k` and `v` share each row.
pub(super) struct FarRows {
    memory: Box<dyn Memory>,
    /// Held so that one thread at a time has this much memory.
    _turn: MutexGuard<'static, ()>,
}

impl FarRows {
    pub(super) fn allocate(backend: &Arc<dyn AttentionBackend>, case: &Case) -> Result<Self> {
        if case.q.dtype() == DType::F8E4M3 && !backend.features().has(Feature::F16) {
            let (backend, what) = (backend.name().into(), "f16, which places the rows".into());
            return Err(attn_api::Error::Unsupported { backend, what }.into());
        }
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let bytes = far_layout(case, 2)?.byte_len();
        Ok(Self { memory: backend.allocate(bytes)?, _turn: turn })
    }

    pub(super) fn run(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        case: &Case,
        hints: &Hints,
        choice: &mut Option<Choice>,
    ) -> Result<Outputs> {
        for (slot, tensor) in [&case.q, &case.k, &case.v].into_iter().enumerate() {
            self.write(backend, hints, tensor, far_layout(case, slot)?)?;
        }
        let [q, k, v] = [0, 1, 2]
            .map(|slot| Result::<_>::Ok(View::new(&*self.memory, far_layout(case, slot)?)?));
        let (q, k, v) = (q?, k?, v?);
        let place = |_, tensor: &_| Placed::input(&**backend, tensor, Storage::Packed);
        let attention = case.attention().try_map(place)?;
        let attention = attention.try_map(|_, tensor| tensor.view())?;
        let mut out =
            Placed::output(&**backend, case.out_dtype, &case.out_shape(), Storage::Packed)?;
        let mut plan =
            attention.plan_with(backend, Tensors::new(q, k, v, out.view_mut()?), hints)?;
        *choice = Some(plan.choice().clone());
        let bytes = [plan.workspace_bytes()];
        let mut workspace = Placed::output(&**backend, DType::Bool, &bytes, Storage::Packed)?;
        let tensors = Tensors::new(q, k, v, out.view_mut()?).workspace(workspace.view_mut()?);
        plan.run(&attention, tensors)?;
        Ok(Outputs::forward(out.read("out")?, None))
    }

    fn write(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        hints: &Hints,
        tensor: &HostTensor,
        to: Layout,
    ) -> Result<()> {
        // No kernel writes fp8, so its bytes go in pairs, as f16.
        let is_paired = tensor.dtype() == DType::F8E4M3;
        let (dtype, per_element) = if is_paired { (DType::F16, 2) } else { (tensor.dtype(), 1) };
        let [_, _, rows, features] = tensor.four_axes();
        let shape = [1, 1, rows, features / per_element];
        let strides = [0, 0, (STRIDE / per_element) as isize, 1];
        let to = Layout::strided(dtype, &shape, &strides, to.offset() / per_element)?;

        let values = HostTensor::filled(dtype, &shape, |to| to.copy_from_slice(tensor.bytes()))?;
        let zeros = HostTensor::filled(dtype, &shape, |_| {})?;
        let place = |tensor| Placed::input(&**backend, tensor, Storage::Packed);
        let (values, zeros) = (place(&values)?, place(&zeros)?);
        let (values, zeros) = (values.view()?, zeros.view()?);
        let mut out = ViewMut::new(&mut *self.memory, to)?;
        let copy = Attention::new().window(0, 0);
        let hints = hints.family().map_or_else(Hints::new, |name| Hints::new().with_family(name));
        let mut plan =
            copy.plan_with(backend, Tensors::new(zeros, zeros, values, out.reborrow()), &hints)?;
        Ok(plan.run(&copy, Tensors::new(zeros, zeros, values, out))?)
    }
}

fn far_layout(case: &Case, slot: usize) -> Result<Layout> {
    let (shape, strides) = (case.q.four_axes(), [0, 0, STRIDE as isize, 1]);
    Ok(Layout::strided(case.q.dtype(), &shape, &strides, slot * shape[3])?)
}
