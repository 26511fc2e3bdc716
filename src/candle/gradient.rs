//! Keeps results in candle's graph, so that asking for a gradient fails instead of giving none.

use std::sync::{Mutex, PoisonError};

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, DType, Layout, MetalStorage, Result, Shape, Storage,
    Tensor, bail,
};

/// A tensor that depends on every input that tracks gradients, if any does.
pub(super) struct Tracked(Option<Tensor>);

impl Tracked {
    pub(super) fn among<'a>(
        inputs: impl Iterator<Item = (&'static str, &'a Tensor)>,
    ) -> Result<Self> {
        let mut tracked = inputs.map(|(_, tensor)| tensor).filter(|tensor| tensor.track_op());
        let Some(first) = tracked.next() else { return Ok(Self(None)) };
        // One input would not do: candle prunes branches, such as a rounded one, that another
        // input's variables may not share.
        let link = |linked: Tensor, input: &Tensor| {
            let stub = Tensor::zeros((), DType::F32, input.device())?;
            linked.apply_op2(input, Handover::copy_of(&stub)?)
        };
        Ok(Self(Some(tracked.try_fold(first.clone(), link)?)))
    }

    /// Makes a result from its memory, with no copy.
    pub(super) fn tensor(&self, storage: Storage, shape: &[usize]) -> Result<Tensor> {
        match &self.0 {
            None => Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false)),
            Some(link) => link.apply_op2(link, Handover::new(storage, shape.into())),
        }
    }

    /// Makes a result from a tensor that was computed outside the graph.
    pub(super) fn adopt(&self, result: Tensor) -> Result<Tensor> {
        match &self.0 {
            None => Ok(result),
            Some(link) => link.apply_op2(link, Handover::copy_of(&result.force_contiguous()?)?),
        }
    }
}

/// An operation that gives a result computed beforehand. It keeps the default `bwd`, which fails.
struct Handover {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl Handover {
    fn new(storage: Storage, shape: Shape) -> Self {
        Self { storage: Mutex::new(Some(storage)), shape }
    }

    /// `tensor` is contiguous from the start of its storage.
    fn copy_of(tensor: &Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self::new(storage.try_clone(layout)?, tensor.shape().clone()))
    }
}

macro_rules! hand_over {
    ($method:ident, $device:ident($storage:ty)) => {
        fn $method(
            &self,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            match self.storage.lock().unwrap_or_else(PoisonError::into_inner).take() {
                Some(Storage::$device(storage)) => Ok((storage, self.shape.clone())),
                _ => bail!("attn-kit's result is not on the device of its inputs"),
            }
        }
    };
}

impl CustomOp2 for Handover {
    fn name(&self) -> &'static str {
        "attn-kit attention"
    }

    hand_over!(cpu_fwd, Cpu(CpuStorage));
    hand_over!(cuda_fwd, Cuda(CudaStorage));
    hand_over!(metal_fwd, Metal(MetalStorage));
}
