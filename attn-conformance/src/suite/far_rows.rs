//! Runs a case whose rows lie 2^30 elements apart, so that a 32-bit index goes astray.
//!
//! Only the touched pages cost anything on the host. No call writes to part of a device's memory,
//! so the backend moves the rows there itself: attention over a single key copies its value. That
//! tests the output's index too.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use attn_api::{
    Attention, AttentionBackend, Choice, DType, Hints, Layout, Memory, Tensors, View, ViewMut,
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
            self.write(backend, tensor, far_layout(case, slot)?)?;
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
        Ok(Outputs { out: out.read("out")?, lse: None })
    }

    /// Copies each row as a sequence of its own.
    fn write(
        &mut self,
        backend: &Arc<dyn AttentionBackend>,
        tensor: &HostTensor,
        to: Layout,
    ) -> Result<()> {
        let [_, _, rows, features] = tensor.four_axes();
        let (dtype, shape) = (tensor.dtype(), [rows, 1, 1, features]);
        let zeros = HostTensor::filled(dtype, &shape, |_| {})?;
        let zeros = Placed::input(&**backend, &zeros, Storage::Packed)?;
        let values = Placed::input(&**backend, tensor, Storage::Packed)?;
        let (values, to) = (values.view()?.transpose(0, 2)?, to.transpose(0, 2)?);
        let out = ViewMut::new(&mut *self.memory, to)?;
        let tensors = Tensors::new(zeros.view()?, zeros.view()?, values, out);
        Ok(Attention::new().run(backend, tensors)?)
    }
}

fn far_layout(case: &Case, slot: usize) -> Result<Layout> {
    let (shape, strides) = (case.q.four_axes(), [0, 0, STRIDE as isize, 1]);
    Ok(Layout::strided(case.q.dtype(), &shape, &strides, slot * shape[3])?)
}
