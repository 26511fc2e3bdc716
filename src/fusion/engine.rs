use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use attn_api::{AttentionBackend, DType};

use super::canonical::{Canonical, fragile_quotients};
use super::cost::measured_rates;
use super::fuser::Context;
use super::graph::TENSOR_AXES;
use super::group::Limits;
use super::pattern::Outcome;
use super::run::Schedule;
use super::{Compiled, Error, Graph, Pattern, Rates, Result, Totals, Value};

/// Compiles graphs for one backend, and keeps totals of what they save. Clones share the totals.
#[derive(Clone)]
#[must_use]
pub struct Engine {
    pub(super) backend: Arc<dyn AttentionBackend>,
    limits: Limits,
    pub(super) max_memory: usize,
    rates: Option<Rates>,
    patterns: Vec<Pattern>,
    totals: Arc<Mutex<Totals>>,
    /// The candle device that the engine was made for.
    #[cfg(feature = "candle")]
    pub(crate) device: Option<crate::candle::FusionDevice>,
}

impl Engine {
    /// An engine for a backend that offers fusion, as `cpu`, `cuda` and `wgpu` do.
    pub fn new(backend: Arc<dyn AttentionBackend>) -> Result<Self> {
        let fusion = backend.fusion().ok_or_else(|| attn_api::Error::Unsupported {
            backend: backend.name().into(),
            what: "fusion".into(),
        })?;
        let limits = Limits { operations: 128, tensors: fusion.max_tensors() };
        let (patterns, totals) = Default::default();
        Ok(Self {
            backend,
            limits,
            max_memory: usize::MAX,
            rates: None,
            patterns,
            totals,
            #[cfg(feature = "candle")]
            device: None,
        })
    }

    /// The most operations in one generated kernel: 128 unless set. Below 2, nothing is fused.
    pub fn max_operations(mut self, operations: usize) -> Self {
        self.limits.operations = operations;
        self
    }

    /// Gives each operation a kernel of its own, to compare with.
    pub fn unfused(self) -> Self {
        self.max_operations(1)
    }

    /// The most bytes that a graph may hold for intermediate values and for copies of inputs whose
    /// strides no kernel can follow. A call that needs more is refused before they are allocated.
    /// A backend's own scratch memory does not count.
    pub fn max_memory(mut self, bytes: usize) -> Self {
        self.max_memory = bytes;
        self
    }

    /// The rates for the cost model. Without them, the device is measured once in a process.
    pub fn rates(mut self, rates: Rates) -> Self {
        self.rates = Some(rates);
        self
    }

    /// Also looks for this pattern.
    pub fn pattern(mut self, pattern: Pattern) -> Self {
        self.patterns.push(pattern);
        self
    }

    /// The backend, on which a call's tensors must be.
    pub fn backend(&self) -> &Arc<dyn AttentionBackend> {
        &self.backend
    }

    /// The totals over all graphs and calls so far.
    pub fn totals(&self) -> Totals {
        self.tally().clone()
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Finds the kernels that compute `outputs`, which are floats or i32s with up to four axes.
    /// They are generated at the first call, and serve every batch size and length.
    pub fn compile(&self, graph: &Graph, outputs: &[Value<'_>]) -> Result<Compiled> {
        let wanted = outputs.iter().map(|&output| graph.own(output)).collect::<Result<Vec<_>>>()?;
        let written = graph.0.borrow().clone();
        if wanted.is_empty() {
            return Err(Error::graph("it has no outputs"));
        }
        for &id in &wanted {
            let node = &written.nodes[id];
            if matches!(node.dtype, DType::Bool | DType::I64) || node.shape.len() > TENSOR_AXES {
                let shape = written.shape(&node.shape);
                let reason = format!(
                    "an output has floats or i32s and up to four axes, but it is {}{shape}",
                    node.dtype
                );
                return Err(Error::Node { node: written.label(id), reason });
            }
        }
        written.check_symbols()?;
        written.check_fit(&written.typical)?;

        let mut canonical = Canonical::default();
        let (mut ids, mut found, mut replaced, mut refusals) = (vec![], vec![], vec![], vec![]);
        let mut searched = HashSet::new();
        let is_fragile = fragile_quotients(&written.nodes);
        for (origin, node) in written.nodes.iter().enumerate() {
            canonical.origin = origin;
            let mut id = if is_fragile[origin] {
                canonical.import_fragile(node, &ids)
            } else {
                canonical.import(node, &ids)
            };
            let is_new = !self.patterns.is_empty() && searched.insert(id);
            for pattern in &self.patterns {
                match pattern.apply(&mut canonical, &written, self.backend.name(), id)? {
                    Some(Outcome::Replaced(name, new)) => {
                        replaced.extend(is_new.then_some((name, origin)));
                        id = new;
                    }
                    Some(Outcome::Found(matched)) if is_new => found.push(matched),
                    Some(Outcome::Refused(refusal)) if is_new => refusals.push(refusal),
                    _ => {}
                }
            }
            ids.push(id);
        }
        let outputs = canonical.bind_outputs(wanted.iter().map(|&id| (id, ids[id])));

        let rates = self.rates.map_or_else(|| measured_rates(&self.backend), Ok)?;
        let (nodes, backend, limits) = (canonical.nodes, &self.backend, self.limits);
        let readers = nodes.count_readers(&outputs);
        let context = Context {
            written: &written,
            nodes: &nodes,
            outputs: &outputs,
            readers,
            backend,
            rates,
            limits,
        };
        let kernels = context.cut(found, &mut refusals)?;
        let names: Vec<_> = kernels
            .iter()
            .map(|k| &k.pattern)
            .chain(replaced.iter().map(|r| &r.0))
            .cloned()
            .collect();
        let schedule =
            Schedule { written, nodes, wanted, outputs, kernels, replaced, refusals, rates };
        let compiled = Compiled::new(self.clone(), schedule)?;
        let mut totals = self.tally();
        names.iter().for_each(|name| totals.of(name).matches += 1);
        Ok(compiled)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({})", self.backend.name())
    }
}
