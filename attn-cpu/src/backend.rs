use attn_api::backend::{
    AppendProblem, BackwardCall, BackwardProblem, Call, CopyProblem, MergeProblem, Prepared,
    PreparedOperation, Problem,
};
use attn_api::{AttentionBackend, Choice, Error, Feature, Features, Hints, Result};

use crate::kernel::backward::{self, BackwardPlan};
use crate::plan::Plan;
use crate::simd::{self, Simd};
use crate::{kernel, operations, threads};

pub(crate) const NAME: &str = "cpu";
const MAX_HEAD_SIZE: usize = 576;

// In the unit tests' binary, this alone would have every kernel compiled again.
#[cfg(not(test))]
attn_api::register_backend!(NAME, 0, || Ok(std::sync::Arc::new(CpuBackend::new())));

/// Attention on the host's processor. It is registered as `cpu`.
///
/// Its kernel families are `avx512`, `avx2` and `neon` where the host has them, and `portable`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CpuBackend;

impl CpuBackend {
    /// The backend. It holds no threads or memory of its own.
    pub fn new() -> Self {
        Self
    }

    fn pick_family(&self, problem: &Problem, hints: &Hints) -> Result<(Box<dyn Family>, Choice)> {
        // The planning methods are public, so these checks may not be left to the usual caller.
        hints.validate()?;
        self.features().check(NAME, problem)?;
        let asked = hints.family();
        let (name, family) = host_families()
            .find(|&(name, _)| asked.is_none_or(|asked| asked == name))
            .ok_or_else(|| {
                let (asked, known) = (asked.unwrap_or_default(), self.families().join(", "));
                unusable_hint(format!("this host has no family `{asked}`, only {known}"))
            })?;
        let reason = if asked.is_some() { "asked for" } else { "the widest vectors of this host" };
        Ok((family, Choice::new(name, reason)))
    }
}

/// The kernel, compiled for one instruction set.
trait Family: Send {
    fn forward(&self, plan: &Plan, call: Call<'_>);
    fn backward(&self, plan: &BackwardPlan, call: BackwardCall<'_>);
}

impl<S: Simd> Family for S {
    fn forward(&self, plan: &Plan, call: Call<'_>) {
        kernel::run(*self, plan, call);
    }

    fn backward(&self, plan: &BackwardPlan, call: BackwardCall<'_>) {
        backward::run(*self, plan, call);
    }
}

/// The families that this host can run, fastest first.
fn host_families() -> impl Iterator<Item = (&'static str, Box<dyn Family>)> {
    fn entry(name: &str, simd: Option<impl Simd>) -> Option<(&str, Box<dyn Family>)> {
        Some((name, Box::new(simd?)))
    }
    let all = [
        #[cfg(target_arch = "x86_64")]
        entry("avx512", simd::Avx512::detect()),
        #[cfg(target_arch = "x86_64")]
        entry("avx2", simd::Avx2::detect()),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        entry("neon", simd::Neon::detect()),
        entry("portable", Some(simd::Portable::<4, 16>)),
        #[cfg(feature = "_portable16")]
        entry("portable16", Some(simd::Portable::<16, 32>)),
    ];
    all.into_iter().flatten()
}

pub(crate) fn unsupported(what: String) -> Error {
    Error::Unsupported { backend: NAME.into(), what }
}

pub(crate) fn unusable_hint(reason: String) -> Error {
    Error::UnusableHint { backend: NAME.into(), reason }
}

impl AttentionBackend for CpuBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn device(&self) -> String {
        let (family, threads) = (self.families()[0], threads::available());
        let plural = if threads == 1 { "" } else { "s" };
        format!("{} with {family} kernels, {threads} thread{plural}", std::env::consts::ARCH)
    }

    fn features(&self) -> Features {
        let list = [
            Feature::F32,
            Feature::F16,
            Feature::BF16,
            Feature::F8E4M3,
            Feature::GroupedHeads,
            Feature::SequenceLengths,
            Feature::Ragged,
            Feature::Band,
            Feature::MaskExpression,
            Feature::ScoreExpression,
            Feature::Sinks,
            Feature::Lse,
            Feature::Dropout,
            Feature::Backward,
            Feature::Paged,
            Feature::QuantisedKeys,
            Feature::InactiveHeads,
            Feature::Append,
            Feature::CopyPages,
            Feature::Merge,
            Feature::BlockSelection,
        ];
        Features::new(list, MAX_HEAD_SIZE)
    }

    fn select_blocks(&self, call: attn_api::backend::selection::SelectionCall<'_>) -> Result<()> {
        crate::select::select_blocks(call)
    }

    #[cfg(feature = "_fusion")]
    fn fusion(&self) -> Option<&dyn attn_api::backend::fusion::FusionBackend> {
        Some(self)
    }

    fn families(&self) -> Vec<&'static str> {
        host_families().map(|(name, _)| name).collect()
    }

    fn plan(&self, problem: &Problem, hints: &Hints) -> Result<Prepared> {
        let (family, choice) = self.pick_family(problem, hints)?;
        let plan = Plan::new(problem, hints)?;
        let tiling = plan.schedule.tiling();
        let choice = choice.with_tile(tiling.rows(), tiling.keys()).with_costs(plan.costs(problem));
        let choice = choice.following(hints, plan.schedule.most_splits());
        let bytes = plan.workspace_bytes;
        let run = move |call: Call<'_>| {
            call.check_host(NAME)?;
            family.forward(&plan, call);
            Ok(())
        };
        Ok(Prepared::new(problem, choice, run).with_workspace(bytes))
    }

    fn plan_backward(&self, problem: &BackwardProblem, hints: &Hints) -> Result<Prepared> {
        let (family, choice) = self.pick_family(problem, hints)?;
        let plan = BackwardPlan::new(problem, hints)?;
        let choice = choice
            .with_tile(plan.tiling().rows(), plan.tiling().keys())
            .following(hints, plan.most_splits());
        let bytes = plan.workspace_bytes();
        let run = move |call: BackwardCall<'_>| {
            call.check_host(NAME)?;
            family.backward(&plan, call);
            Ok(())
        };
        Ok(Prepared::backward(problem, choice.with_determinism(), run).with_workspace(bytes))
    }

    fn plan_append(&self, problem: &AppendProblem) -> Result<PreparedOperation<AppendProblem>> {
        Ok(PreparedOperation::new(problem, operations::append))
    }

    fn plan_copy(&self, problem: &CopyProblem) -> Result<PreparedOperation<CopyProblem>> {
        Ok(PreparedOperation::new(problem, operations::copy_pages))
    }

    fn plan_merge(&self, problem: &MergeProblem) -> Result<PreparedOperation<MergeProblem>> {
        Ok(PreparedOperation::new(problem, operations::merge))
    }
}
