//! A tiled attention backend in scalar code, which rounds as real kernels do and can be told to
//! make their mistakes.

mod arithmetic;
mod backward;
mod fault;
mod kernel;
mod operations;
mod programs;

use std::sync::Arc;

use attn_api::backend::{
    AppendProblem, BackwardCall, BackwardProblem, CopyCall, CopyProblem, MergeCall, MergeProblem,
    Prepared, PreparedOperation, Problem, host,
};
use attn_api::{AttentionBackend, Choice, Error, Feature, Features, Hints, Result};

pub use arithmetic::Arithmetic;
pub use fault::{FAULTS, Fault};
use kernel::Kernel;

#[derive(Clone)]
pub struct Emulated {
    /// The first is the backend's own choice.
    pub families: Vec<Arithmetic>,
    pub fault: Option<Fault>,
    pub features: Vec<Feature>,
    /// A family that it lists and always refuses.
    pub idle_family: Option<&'static str>,
    /// Whether it appends, copies and merges by attn-api's own scalar kernels.
    pub borrows_operations: bool,
}

impl Emulated {
    pub fn new(family: Arithmetic) -> Self {
        use Feature::*;
        let types = [F32, F16, BF16, F8E4M3];
        let shapes = [GroupedHeads, SequenceLengths, Ragged];
        let options = [Band, MaskExpression, ScoreExpression, Sinks, Lse, Dropout, Backward];
        let serving = [Paged, QuantisedKeys, InactiveHeads, Append, CopyPages, Merge];
        let features = [&types[..], &shapes, &options, &serving].concat();
        Self {
            families: vec![family],
            fault: None,
            features,
            idle_family: None,
            borrows_operations: false,
        }
    }

    fn kernel(&self, problem: &Problem, hints: &Hints) -> Kernel {
        let asked = self.families.iter().find(|family| hints.family() == Some(family.name()));
        let is_spread =
            self.fault == Some(Fault::SplitsSmallBatches) && problem.sequences().len() == 1;
        Kernel {
            arithmetic: *asked.unwrap_or(&self.families[0]),
            fault: self.fault,
            splits: hints.splits().unwrap_or(if is_spread { 2 } else { 1 }),
            planned_keys: problem.longest_kv_len(),
            planned_scale: problem.scale(),
            runs: 0,
        }
    }

    pub fn shared(self) -> Arc<dyn AttentionBackend> {
        Arc::new(self)
    }
}

/// A correct backend in f32 arithmetic.
pub fn correct() -> Arc<dyn AttentionBackend> {
    Emulated::new(Arithmetic::Scalar).shared()
}

pub fn with_fault(fault: Fault) -> Arc<dyn AttentionBackend> {
    Emulated { fault: Some(fault), ..Emulated::new(Arithmetic::Scalar) }.shared()
}

impl AttentionBackend for Emulated {
    fn name(&self) -> &str {
        "emulated"
    }

    fn device(&self) -> String {
        "the host".into()
    }

    fn features(&self) -> Features {
        Features::new(self.features.iter().copied(), 576)
    }

    fn families(&self) -> Vec<&'static str> {
        self.families.iter().map(|family| family.name()).chain(self.idle_family).collect()
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared> {
        let has = |fault| self.fault == Some(fault);
        if has(Fault::DeclinesSinks) && problem.sinks().is_some() {
            return Err(Error::Unsupported { backend: self.name().into(), what: "sinks".into() });
        }
        assert!(!has(Fault::PanicsWhenEmpty) || problem.sequences().len() > 0, "no sequences");
        let kernel = self.kernel(problem, hints);
        let shared_memory = if has(Fault::NeedsMuchSharedMemory) { 64 << 10 } else { 0 };
        let choice = Choice::new(kernel.arithmetic.name(), "emulated")
            .with_splits(kernel.splits)
            .with_shared_memory(shared_memory)
            .with_batch_invariance();
        Ok(Prepared::new(problem, choice, kernel).with_workspace(16))
    }

    fn plan_append(&self, problem: &AppendProblem) -> Result<PreparedOperation<AppendProblem>> {
        if self.borrows_operations {
            return Ok(PreparedOperation::new(problem, host::append));
        }
        let appender = operations::Appender { fault: self.fault, problem: problem.clone() };
        Ok(PreparedOperation::new(problem, appender))
    }

    fn plan_copy(&self, problem: &CopyProblem) -> Result<PreparedOperation<CopyProblem>> {
        let Self { fault, borrows_operations, .. } = *self;
        Ok(PreparedOperation::new(problem, move |call: CopyCall<'_>| match borrows_operations {
            true => host::copy_pages(call),
            false => operations::copy_pages(fault, call),
        }))
    }

    fn plan_merge(&self, problem: &MergeProblem) -> Result<PreparedOperation<MergeProblem>> {
        let Self { fault, borrows_operations, .. } = *self;
        Ok(PreparedOperation::new(problem, move |call: MergeCall<'_>| match borrows_operations {
            true => host::merge(call),
            false => operations::merge(fault, call),
        }))
    }

    fn plan_backward(&self, problem: &BackwardProblem, hints: &Hints) -> Result<Prepared> {
        let mut kernel = self.kernel(problem, hints);
        let choice = Choice::new(kernel.arithmetic.name(), "emulated");
        let is_ordered = hints.is_deterministic() && self.fault != Some(Fault::IgnoresDeterminism);
        let run = move |call: BackwardCall<'_>| {
            kernel.run_backward(call, is_ordered);
            Ok(())
        };
        let choice = if hints.is_deterministic() { choice.with_determinism() } else { choice };
        Ok(Prepared::backward(problem, choice, run).with_workspace(16))
    }
}
