use std::sync::Arc;

use attn_api::{Attention, AttentionBackend, DType, Feature, Hints, Plan, Tensors, View};

use crate::storage::{Placed, Storage};
use crate::{Case, HostTensor, Result};

/// The results of one run, in host memory.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) out: HostTensor,
    pub(crate) lse: Option<HostTensor>,
}

impl Outputs {
    /// The output, `[B, Hq, Lq, Dv]`.
    pub fn out(&self) -> &HostTensor {
        &self.out
    }

    /// The log-sum-exp, f32 `[B, Hq, Lq]`, unless the case or the backend goes without it.
    pub fn lse(&self) -> Option<&HostTensor> {
        self.lse.as_ref()
    }

    /// Each result, with its name in a case file.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &HostTensor)> {
        [("out", &self.out)].into_iter().chain(self.lse.iter().map(|lse| ("lse", lse)))
    }
}

/// A case whose tensors are on a backend's device, ready to be planned and run many times.
pub struct Resident {
    backend: Arc<dyn AttentionBackend>,
    case: Case,
    attention: Attention<Placed>,
    inputs: [Placed; 3],
    results: Results,
}

/// Everything that a run may write.
struct Results {
    out: Placed,
    lse: Option<Placed>,
    workspace: Option<Placed>,
}

impl Results {
    fn poisoned(backend: &dyn AttentionBackend, case: &Case) -> Result<Self> {
        let shape = case.out_shape();
        let has_lse = case.wants_lse && backend.features().list().contains(&Feature::Lse);
        let lse = || Placed::output(backend, DType::F32, &shape[..3], case.storage_of("lse"));
        Ok(Self {
            out: Placed::output(backend, case.out_dtype, &shape, case.storage_of("out"))?,
            lse: has_lse.then(lse).transpose()?,
            workspace: None,
        })
    }
}

impl Case {
    /// Runs the case once, with the backend's own choice of kernel.
    pub fn run(&self, backend: &Arc<dyn AttentionBackend>) -> Result<Outputs> {
        let mut resident = self.upload(backend)?;
        let mut plan = resident.plan(&Hints::new())?;
        resident.run(&mut plan)?;
        resident.outputs()
    }

    /// Copies the tensors to the backend's device. The outputs start as NaN, between guard bytes.
    pub fn upload(&self, backend: &Arc<dyn AttentionBackend>) -> Result<Resident> {
        self.problem()?;
        let place = |role, tensor: &_| Placed::input(&**backend, tensor, self.storage_of(role));
        Ok(Resident {
            attention: self.attention().try_map(place)?,
            inputs: [place("q", &self.q)?, place("k", &self.k)?, place("v", &self.v)?],
            results: Results::poisoned(&**backend, self)?,
            backend: backend.clone(),
            case: self.clone(),
        })
    }
}

impl Resident {
    /// Plans the case, following `hints`.
    pub fn plan(&mut self, hints: &Hints) -> attn_api::Result<Plan> {
        let backend = self.backend.clone();
        let (attention, tensors) = self.call()?;
        attention.plan_with(&backend, tensors, hints)
    }

    /// Runs the case, or on a GPU enqueues it. It fits [`AttentionBackend::time`].
    pub fn run(&mut self, plan: &mut Plan) -> attn_api::Result<()> {
        let (attention, tensors) = self.call()?;
        plan.run(&attention, tensors)
    }

    /// Waits for the results and reads them. It fails if a byte beside them was written.
    pub fn outputs(&self) -> Result<Outputs> {
        let Results { out, lse, workspace } = &self.results;
        workspace.as_ref().map(|workspace| workspace.read("workspace")).transpose()?;
        let lse = lse.as_ref().map(|lse| lse.read("lse")).transpose()?;
        Ok(Outputs { out: out.read("out")?, lse })
    }

    /// Fills the outputs with NaN again, and lends later runs a workspace of NaNs if `workspace`
    /// gives its size.
    pub(crate) fn poison(&mut self, workspace: Option<usize>) -> Result<()> {
        let lend = |bytes| Placed::output(&*self.backend, DType::Bool, &[bytes], Storage::Packed);
        let workspace = workspace.map(lend).transpose()?;
        self.results = Results { workspace, ..Results::poisoned(&*self.backend, &self.case)? };
        Ok(())
    }

    /// What the backend's feature list lacks for this case.
    pub(crate) fn lacking(&mut self) -> Result<Option<String>> {
        let features = self.backend.features();
        let (attention, tensors) = self.call()?;
        Ok(features.lacking(&attn_api::backend::Problem::new(&attention, tensors)?))
    }

    fn call(&mut self) -> attn_api::Result<(Attention<View<'_>>, Tensors<'_>)> {
        let ([q, k, v], Results { out, lse, workspace }) = (&self.inputs, &mut self.results);
        let mut tensors = Tensors::new(q.view()?, k.view()?, v.view()?, out.view_mut()?);
        if let Some(lse) = lse {
            tensors = tensors.lse(lse.view_mut()?);
        }
        if let Some(workspace) = workspace {
            tensors = tensors.workspace(workspace.view_mut()?);
        }
        Ok((self.attention.try_map(|_, tensor| tensor.view())?, tensors))
    }
}
