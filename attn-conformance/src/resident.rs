use std::sync::Arc;

use attn_api::backend::{BackwardProblem, Problem};
use attn_api::{
    Attention, AttentionBackend, DType, Feature, Gradients, Hints, Plan, Tensors, View,
};

use crate::case::{Trained, no_d_out};
use crate::storage::{Placed, Storage};
use crate::{Case, Error, HostTensor, Result};

/// The results of one run, in host memory.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) out: HostTensor,
    pub(crate) lse: Option<HostTensor>,
    pub(crate) gradients: Vec<(&'static str, HostTensor)>,
    pub(crate) saved_sinks_shape: Option<Vec<usize>>,
}

impl Outputs {
    pub(crate) fn forward(out: HostTensor, lse: Option<HostTensor>) -> Self {
        Self { out, lse, gradients: Vec::new(), saved_sinks_shape: None }
    }

    /// The output, `[B, Hq, Lq, Dv]`.
    pub fn out(&self) -> &HostTensor {
        &self.out
    }

    /// The log-sum-exp, f32 `[B, Hq, Lq]`, unless the case or the backend goes without it.
    pub fn lse(&self) -> Option<&HostTensor> {
        self.lse.as_ref()
    }

    /// The result of this name in a case file, such as `dq` or `d_bias`, if the run gave it.
    pub fn get(&self, name: &str) -> Option<&HostTensor> {
        self.named().find(|(found, _)| *found == name).map(|(_, tensor)| tensor)
    }

    /// Each result, with its name in a case file.
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &HostTensor)> {
        let gradients = self.gradients.iter().map(|(name, tensor)| (*name, tensor));
        let lse = self.lse.iter().map(|lse| ("lse", lse));
        [("out", &self.out)].into_iter().chain(lse).chain(gradients)
    }

    pub(crate) fn require(&self, name: &str) -> Result<&HostTensor> {
        self.get(name).ok_or_else(|| Error::Mismatch(format!("the run gave no `{name}`")))
    }
}

/// A case whose tensors are on a backend's device, ready to be planned and run many times.
pub struct Resident {
    backend: Arc<dyn AttentionBackend>,
    case: Case,
    attention: Attention<Placed>,
    inputs: Inputs,
    d_out: Option<Placed>,
    d_lse: Option<Placed>,
    results: Results,
}

struct Inputs {
    q: Placed,
    k: Placed,
    /// Absent if the values are the first `value_size` features of the keys.
    v: Option<Placed>,
    value_size: usize,
}

impl Inputs {
    fn views(&self) -> attn_api::Result<[View<'_>; 3]> {
        let k = self.k.view()?;
        let v = self.v.as_ref().map_or_else(|| k.narrow(3, 0, self.value_size), Placed::view)?;
        Ok([self.q.view()?, k, v])
    }
}

/// Everything that a run may write.
struct Results {
    out: Placed,
    lse: Option<Placed>,
    /// Empty with no backward pass. Otherwise those of `q`, `k` and `v` come first.
    gradients: Vec<(Trained, Placed)>,
    workspace: Option<Placed>,
}

impl Results {
    fn poisoned(backend: &dyn AttentionBackend, case: &Case) -> Result<Self> {
        let shape = case.out_shape();
        let has_lse = case.has_backward() || case.wants_lse && backend.features().has(Feature::Lse);
        let lse = || Placed::output(backend, DType::F32, &shape[..3], case.storage_of("lse"));
        Ok(Self {
            out: Placed::output(backend, case.out_dtype, &shape, case.storage_of("out"))?,
            lse: has_lse.then(lse).transpose()?,
            gradients: Self::poisoned_gradients(backend, case)?,
            workspace: None,
        })
    }

    fn poisoned_gradients(
        backend: &dyn AttentionBackend,
        case: &Case,
    ) -> Result<Vec<(Trained, Placed)>> {
        let place = |(which, tensor): (Trained, &HostTensor)| {
            let storage = case.storage_of(which.name());
            Ok((which, Placed::output(backend, tensor.dtype(), tensor.shape(), storage)?))
        };
        case.trained().into_iter().filter(|_| case.has_backward()).map(place).collect()
    }
}

impl Case {
    /// Runs the case once, with the backend's own choice of kernel: forward, and then backward if
    /// it has a [`d_out`](Self::d_out).
    pub fn run(&self, backend: &Arc<dyn AttentionBackend>) -> Result<Outputs> {
        self.run_with(backend, &Hints::new())
    }

    /// [`run`](Self::run), with both passes following `hints`.
    pub fn run_with(&self, backend: &Arc<dyn AttentionBackend>, hints: &Hints) -> Result<Outputs> {
        // With no keys, a few bytes can describe an output of any width.
        backend.features().check(backend.name(), &self.problem()?)?;
        let mut resident = self.upload(backend)?;
        let mut plan = resident.plan(hints)?;
        let backward = self.has_backward().then(|| resident.plan_backward(hints));
        let backward = backward.transpose()?;
        resident.run(&mut plan)?;
        backward.map(|mut plan| resident.run_backward(&mut plan)).transpose()?;
        resident.outputs()
    }

    /// Copies the tensors to the backend's device. The outputs start as NaN, between guard bytes.
    #[doc(hidden)]
    pub fn upload(&self, backend: &Arc<dyn AttentionBackend>) -> Result<Resident> {
        self.problem()?;
        let place = |role, tensor: &_| Placed::input(&**backend, tensor, self.storage_of(role));
        let (attention, [k, v]) = self.as_stored()?;
        Ok(Resident {
            attention: attention.try_map(place)?,
            inputs: Inputs {
                q: place("q", &self.q)?,
                k: place("k", &k)?,
                v: (!self.options.has_values_in_keys).then(|| place("v", &v)).transpose()?,
                value_size: v.shape()[3],
            },
            d_out: self.options.d_out.as_ref().map(|d_out| place("d_out", d_out)).transpose()?,
            d_lse: self.options.d_lse.as_ref().map(|d_lse| place("d_lse", d_lse)).transpose()?,
            results: Results::poisoned(&**backend, self)?,
            backend: backend.clone(),
            case: self.clone(),
        })
    }
}

impl Resident {
    /// Plans the forward pass, following `hints`.
    pub fn plan(&mut self, hints: &Hints) -> attn_api::Result<Plan> {
        let backend = self.backend.clone();
        let (attention, tensors) = self.call()?;
        attention.plan_with(&backend, tensors, hints)
    }

    /// Runs the forward pass, or on a GPU enqueues it. It fits [`AttentionBackend::time`].
    pub fn run(&mut self, plan: &mut Plan) -> attn_api::Result<()> {
        let (attention, tensors) = self.call()?;
        plan.run(&attention, tensors)
    }

    /// [Updates](Plan::update) a plan that another case made, to this one's sequences and pages.
    pub fn update(&mut self, plan: &mut Plan) -> attn_api::Result<()> {
        let (attention, tensors) = self.call()?;
        plan.update(&attention, tensors)
    }

    /// Plans the backward pass of a case that has a [`d_out`](Case::d_out), following `hints`.
    pub fn plan_backward(&mut self, hints: &Hints) -> attn_api::Result<Plan> {
        let backend = self.backend.clone();
        let (attention, gradients) = self.backward_call()?;
        attention.plan_backward_with(&backend, gradients, hints)
    }

    /// Runs or enqueues the backward pass alone, from what the last [`run`](Self::run) left.
    pub fn run_backward(&mut self, plan: &mut Plan) -> attn_api::Result<()> {
        let (attention, gradients) = self.backward_call()?;
        plan.run_backward(&attention, gradients)
    }

    /// Waits for the results and reads them. It fails if a byte beside them was written.
    pub fn outputs(&self) -> Result<Outputs> {
        let Results { out, lse, gradients, workspace } = &self.results;
        workspace.as_ref().map(|workspace| workspace.read("workspace")).transpose()?;
        let lse = lse.as_ref().map(|lse| lse.read("lse")).transpose()?;
        let read =
            |(which, placed): &(Trained, Placed)| Ok((which.name(), placed.read(which.name())?));
        let gradients = gradients.iter().map(read).collect::<Result<_>>()?;
        Ok(Outputs {
            out: out.read("out")?,
            lse,
            gradients,
            saved_sinks_shape: self.case.saved_sinks_shape.clone(),
        })
    }

    /// Fills the outputs with NaN again, and lends later runs a workspace of NaNs if `workspace`
    /// gives its size.
    pub(crate) fn poison(&mut self, workspace: Option<usize>) -> Result<()> {
        self.results = Results::poisoned(&*self.backend, &self.case)?;
        self.lend(workspace)
    }

    /// The same, keeping the forward pass's results.
    pub(crate) fn poison_gradients(&mut self, workspace: Option<usize>) -> Result<()> {
        self.results.gradients = Results::poisoned_gradients(&*self.backend, &self.case)?;
        self.lend(workspace)
    }

    /// Gives the backward pass this output and LSE, in place of the last run's.
    pub(crate) fn start_from(&mut self, forward: &Outputs) -> Result<()> {
        let place = |name| {
            Placed::input(&*self.backend, forward.require(name)?, self.case.storage_of(name))
        };
        (self.results.out, self.results.lse) = (place("out")?, Some(place("lse")?));
        Ok(())
    }

    /// Lends later runs a workspace of NaNs, if `workspace` gives its size.
    pub(crate) fn lend(&mut self, workspace: Option<usize>) -> Result<()> {
        let place = |bytes| Placed::output(&*self.backend, DType::Bool, &[bytes], Storage::Packed);
        self.results.workspace = workspace.map(place).transpose()?;
        Ok(())
    }

    /// What the backend's feature list lacks for this case.
    pub(crate) fn lacking(&mut self) -> Result<Option<String>> {
        let features = self.backend.features();
        let lacking = |problem: &Problem| match features.check("", problem) {
            Err(attn_api::Error::Unsupported { what, .. }) => Some(what),
            _ => None,
        };
        if self.case.has_backward() {
            let (attention, gradients) = self.backward_call()?;
            let problem = BackwardProblem::new(&attention, gradients)?;
            return Ok(lacking(&problem));
        }
        let (attention, tensors) = self.call()?;
        Ok(lacking(&Problem::new(&attention, tensors)?))
    }

    fn call(&mut self) -> attn_api::Result<(Attention<View<'_>>, Tensors<'_>)> {
        let ([q, k, v], Results { out, lse, workspace, .. }) =
            (self.inputs.views()?, &mut self.results);
        let mut tensors = Tensors::new(q, k, v, out.view_mut()?);
        if let Some(lse) = lse {
            tensors = tensors.lse(lse.view_mut()?);
        }
        if let Some(workspace) = workspace {
            tensors = tensors.workspace(workspace.view_mut()?);
        }
        Ok((self.attention.try_map(|_, tensor| tensor.view())?, tensors))
    }

    fn backward_call(&mut self) -> attn_api::Result<(Attention<View<'_>>, Gradients<'_>)> {
        let Results { out, lse, gradients, workspace } = &mut self.results;
        let (Some(d_out), Some(lse), [(_, dq), (_, dk), (_, dv), others @ ..]) =
            (&self.d_out, lse, &mut gradients[..])
        else {
            return Err(no_d_out());
        };
        let inputs = self.inputs.views()?;
        let results = [dq.view_mut()?, dk.view_mut()?, dv.view_mut()?];
        let mut call = Gradients::new(inputs, out.view()?, lse.view()?, d_out.view()?, results);
        for (which, placed) in others {
            call = match *which {
                Trained::Bias => call.d_bias(placed.view_mut()?),
                Trained::Sinks => call.d_sinks(placed.view_mut()?),
                Trained::Table(table) => {
                    call.d_slot(&self.case.tables[table].0, placed.view_mut()?)
                }
                Trained::Q | Trained::K | Trained::V => unreachable!("they come first"),
            };
        }
        if let Some(d_lse) = &self.d_lse {
            call = call.d_lse(d_lse.view()?);
        }
        if let Some(workspace) = workspace {
            call = call.workspace(workspace.view_mut()?);
        }
        Ok((self.attention.try_map(|_, tensor| tensor.view())?, call))
    }
}
