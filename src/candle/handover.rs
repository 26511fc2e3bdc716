//! Puts results that were computed beforehand into candle's graph, with no copy.

use std::sync::{Mutex, PoisonError};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Error, Layout, MetalStorage,
    Result, Shape, Storage, Tensor, bail,
};

const NAME: &str = "attn-kit attention";

/// Gives each operand's gradient, from the operands, the result and the result's gradient.
type Rule = dyn Fn(&[&Tensor], &Tensor, &Tensor) -> Result<[Option<Tensor>; 3]> + Send + Sync;

/// An operation on one to three tensors that ignores them, and gives the result that it holds.
pub(super) struct Handover {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    rule: Option<Box<Rule>>,
}

impl Handover {
    /// Until it has a [rule](Self::with_rule), a gradient through it is an error.
    pub(super) fn new(storage: Storage, shape: impl Into<Shape>) -> Self {
        Self { storage: Mutex::new(Some(storage)), shape: shape.into(), rule: None }
    }

    /// `tensor` is contiguous from the start of its storage.
    pub(super) fn copy_of(tensor: &Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self::new(storage.try_clone(layout)?, tensor.shape()))
    }

    /// A scalar whose only use is to depend on its operands, which are on `beside`'s device.
    pub(super) fn link(beside: &Tensor) -> Result<Self> {
        Self::copy_of(&Tensor::zeros((), DType::F32, beside.device())?)
    }

    pub(super) fn with_rule(
        self,
        rule: impl Fn(&[&Tensor], &Tensor, &Tensor) -> Result<[Option<Tensor>; 3]>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { rule: Some(Box::new(rule)), ..self }
    }

    fn pull_back(
        &self,
        operands: &[&Tensor],
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<[Option<Tensor>; 3]> {
        let rule = self.rule.as_ref().ok_or(Error::BackwardNotSupported { op: NAME })?;
        rule(operands, result, gradient)
    }
}

/// Makes results that depend on every tracked input, so that asking for a gradient through them
/// fails instead of giving none.
pub(super) fn without_gradients<'a, const N: usize>(
    inputs: impl Iterator<Item = &'a Tensor>,
    mut results: [Tensor; N],
) -> Result<[Tensor; N]> {
    let mut tracked = inputs.filter(|tensor| tensor.track_op());
    let Some(first) = tracked.next() else { return Ok(results) };
    // One input would not do: candle prunes branches, such as a rounded one, that another input's
    // variables may not share.
    let link = |linked: Tensor, input| linked.apply_op2(input, Handover::link(input)?);
    let link = tracked.try_fold(first.clone(), link)?;
    for result in &mut results {
        *result = link.apply_op1(Handover::copy_of(&result.force_contiguous()?)?)?;
    }
    Ok(results)
}

/// One device's method, with a storage and a layout for each `$operand`.
macro_rules! hand_over {
    ($method:ident, $device:ident($storage:ty), $($operand:ident)*) => {
        fn $method(&self, $($operand: &$storage, _: &Layout),*) -> Result<($storage, Shape)> {
            match self.storage.lock().unwrap_or_else(PoisonError::into_inner).take() {
                Some(Storage::$device(storage)) => Ok((storage, self.shape.clone())),
                _ => bail!("attn-kit's result is not on the device of its inputs"),
            }
        }
    };
    ($($operand:ident)*) => {
        fn name(&self) -> &'static str {
            NAME
        }

        hand_over!(cpu_fwd, Cpu(CpuStorage), $($operand)*);
        hand_over!(cuda_fwd, Cuda(CudaStorage), $($operand)*);
        hand_over!(metal_fwd, Metal(MetalStorage), $($operand)*);
    };
}

impl CustomOp1 for Handover {
    hand_over!(_a);

    fn bwd(&self, a: &Tensor, result: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.pull_back(&[a], result, gradient).map(|[a, ..]| a)
    }
}

impl CustomOp2 for Handover {
    hand_over!(_a _b);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.pull_back(&[a, b], result, gradient).map(|[a, b, _]| (a, b))
    }
}

impl CustomOp3 for Handover {
    hand_over!(_a _b _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        result: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.pull_back(&[a, b, c], result, gradient).map(Into::into)
    }
}
