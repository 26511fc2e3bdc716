//! Calls of a compiled graph.

mod buffers;
mod plan;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use attn_api::{DType, Layout, Tensor, View, ViewMut};

use super::dim::Sizes;
use super::fuser::Kernel;
use super::graph::Written;
use super::node::{Id, Nodes};
use super::report::Refusal;
use super::{Engine, Error, Rates, Result};
use buffers::{Buffer, Home};
use plan::{Plan, is_row_major, promising};

const CACHED_PLANS: usize = 16;

/// All that compiling decided.
pub(super) struct Schedule {
    pub(super) written: Written,
    pub(super) nodes: Nodes,
    /// The outputs as they were written, and the canonical values whose memory they are.
    pub(super) wanted: Vec<Id>,
    pub(super) outputs: Vec<Id>,
    pub(super) kernels: Vec<Kernel>,
    /// Each pattern that replaced a written node.
    pub(super) replaced: Vec<(Arc<str>, Id)>,
    pub(super) refusals: Vec<Refusal>,
    pub(super) rates: Rates,
}

/// A graph cut into kernels, with the buffers and the plans of its latest calls.
pub struct Compiled {
    pub(crate) engine: Engine,
    pub(super) schedule: Schedule,
    constants: Vec<Tensor>,
    homes: HashMap<Id, Home>,
    pub(super) buffers: Vec<Buffer>,
    /// For each buffer, and then for a copy of each input. All plans share it.
    memory: Vec<Option<Tensor>>,
    /// Newest first, by the layouts and alignments of the inputs and outputs.
    plans: VecDeque<(Vec<Layout>, Plan)>,
}

impl Compiled {
    pub(super) fn new(engine: Engine, schedule: Schedule) -> Result<Self> {
        let constants = schedule.written.constants.iter();
        let constants =
            constants.map(|values| Tensor::from_slice(&engine.backend, values, &[values.len()]));
        let constants = constants.collect::<attn_api::Result<_>>()?;
        let (homes, buffers) = buffers::assign(&schedule);
        let memory = (0..buffers.len() + schedule.written.inputs.len()).map(|_| None).collect();
        Ok(Self { engine, schedule, constants, homes, buffers, memory, plans: VecDeque::new() })
    }

    /// The names of the inputs, in the order that a call takes them.
    pub fn input_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.schedule.written.inputs.iter().map(|(name, _)| name.as_str())
    }

    /// The typical value of each [variable size](super::Graph::dim), in the order declared.
    pub fn typical_sizes(&self) -> Vec<usize> {
        let written = &self.schedule.written;
        written.typical.0[..written.symbols.len()].into()
    }

    /// The types and shapes of the inputs, for a value of each variable size.
    pub fn input_layouts(&self, sizes: &[usize]) -> Result<Vec<Layout>> {
        let (written, mut all) = (&self.schedule.written, Sizes::default());
        let (wanted, given) = (written.symbols.len(), sizes.len());
        if given != wanted {
            return Err(Error::graph(format!(
                "it has {wanted} variable sizes, but was given {given}"
            )));
        }
        all.0[..wanted].copy_from_slice(sizes);
        self.row_major(written.inputs.iter().map(|&(_, id)| id), &all)
    }

    /// The types and shapes of the outputs, for inputs like these, which may be placeholders.
    pub fn output_layouts(&self, inputs: &[View<'_>]) -> Result<Vec<Layout>> {
        self.row_major(self.schedule.wanted.iter().copied(), &self.bind(inputs)?)
    }

    /// [`run`](Self::run), into new tensors.
    pub fn call(&mut self, inputs: &[View<'_>]) -> Result<Vec<Tensor>> {
        let layouts = self.output_layouts(inputs)?.into_iter();
        let outputs = layouts
            .map(|layout| Tensor::zeros(&self.engine.backend, layout.dtype(), layout.shape()));
        let mut outputs = outputs.collect::<attn_api::Result<Vec<_>>>()?;
        self.run(inputs, &mut outputs.iter_mut().map(Tensor::view_mut).collect::<Vec<_>>())?;
        Ok(outputs)
    }

    /// Runs the graph, or on a GPU enqueues it. Inputs may have any strides but negative ones, and
    /// outputs are row-major. A call with the sizes of a recent one allocates nothing on the device.
    pub fn run(&mut self, inputs: &[View<'_>], outputs: &mut [ViewMut<'_>]) -> Result<()> {
        let views: Vec<View<'_>> =
            inputs.iter().copied().chain(outputs.iter().map(ViewMut::as_view)).collect();
        self.check_count(inputs.len())?;
        if let Some(index) = views.iter().position(|view| !self.engine.backend.reaches(view)) {
            let reason =
                format!("it is not in the memory of backend `{}`", self.engine.backend.name());
            return Err(self.refuse(index, reason));
        }
        self.prepare(&views)?;
        self.reserve()?;
        let plan = &mut self.plans[0].1;
        let (buffers, copies) = self.memory.split_at_mut(self.buffers.len());
        let given = inputs.iter().copied().chain(self.constants.iter().map(Tensor::view));
        let buffers = buffers.iter_mut().flatten().map(Tensor::view_mut);
        plan.run(
            given.collect(),
            outputs.iter_mut().map(ViewMut::reborrow).chain(buffers).collect(),
            copies,
        )?;

        let mut totals = self.engine.tally();
        for kernel in plan.kernels().map(|index| &self.schedule.kernels[index]) {
            let totals = totals.of(&kernel.pattern);
            totals.launches += 1;
            totals.launches_saved += kernel.savings.launches as u64;
            totals.bytes_saved =
                totals.bytes_saved.saturating_add(kernel.savings.bytes(&plan.sizes) as u64);
        }
        Ok(())
    }

    /// Each kernel's source, from a plan for the typical sizes.
    pub(super) fn sources(&self) -> Result<HashMap<usize, String>> {
        let Schedule { written, wanted, .. } = &self.schedule;
        let ids = written.inputs.iter().map(|&(_, id)| id).chain(wanted.iter().copied());
        let views: Vec<_> =
            self.row_major(ids, &written.typical)?.into_iter().map(View::placeholder).collect();
        let (inputs, outputs) = views.split_at(written.inputs.len());
        let plan = Plan::new(self, written.typical, inputs, outputs)?;
        let text =
            |source: Result<&Arc<str>, String>| source.map_or_else(|text| text, |s| s.to_string());
        Ok(plan.sources().map(|(kernel, source)| (kernel, text(source))).collect())
    }

    pub(crate) fn check_count(&self, inputs: usize) -> Result<()> {
        self.schedule.written.check_count(inputs)
    }

    fn bind(&self, inputs: &[View<'_>]) -> Result<Sizes> {
        let layouts: Vec<Layout> = inputs.iter().map(View::layout).collect();
        let given: Vec<(DType, &[usize])> =
            layouts.iter().map(|x| (x.dtype(), x.shape())).collect();
        self.schedule.written.bind(&given)
    }

    fn row_major(&self, ids: impl Iterator<Item = Id>, sizes: &Sizes) -> Result<Vec<Layout>> {
        let nodes = ids.map(|id| &self.schedule.written.nodes[id]);
        nodes.map(|node| Ok(Layout::new(node.dtype, &sizes.all(&node.shape))?)).collect()
    }

    /// An error for a tensor, counting through the inputs and then the outputs.
    pub(crate) fn refuse(&self, index: usize, reason: String) -> Error {
        match index.checked_sub(self.schedule.written.inputs.len()) {
            Some(output) => Error::Tensor { tensor: format!("output {output}"), reason },
            None => self.schedule.written.refuse_input(index, reason),
        }
    }

    fn check_memory(&self, bytes: usize) -> Result<()> {
        let limit = self.engine.max_memory;
        if bytes > limit {
            let what = "the memory of a graph's intermediate values and copied inputs";
            return Err(attn_api::Error::LimitExceeded { what, value: bytes, limit }.into());
        }
        Ok(())
    }

    /// Gives the first plan its memory. What other plans needed stays, unless that passes the limit.
    fn reserve(&mut self) -> Result<()> {
        let plan = &self.plans[0].1;
        let mut needs: Vec<_> = self
            .buffers
            .iter()
            .map(|buffer| Some((buffer.dtype, buffer.len(&plan.sizes))))
            .collect();
        needs.resize(self.memory.len(), None);
        for (input, copy) in plan.copies() {
            needs[self.buffers.len() + input] = Some((copy.dtype(), copy.len()));
        }
        let held = |memory: &Tensor| memory.layout().len() * memory.layout().dtype().size();
        let needed =
            |need: Option<(DType, usize)>| need.map_or(0, |(dtype, len)| len * dtype.size());
        let grown = self
            .memory
            .iter()
            .zip(&needs)
            .map(|(memory, &need)| memory.as_ref().map_or(0, held).max(needed(need)));
        let is_tight = grown.fold(0, usize::saturating_add) > self.engine.max_memory;
        for (memory, &need) in self.memory.iter_mut().zip(&needs) {
            memory.take_if(|memory| {
                held(memory) < needed(need) || is_tight && held(memory) > needed(need)
            });
        }
        for (memory, need) in self.memory.iter_mut().zip(needs) {
            if let (None, Some((dtype, len))) = (&memory, need) {
                *memory = Some(Tensor::zeros(&self.engine.backend, dtype, &[len])?);
            }
        }
        Ok(())
    }

    /// Puts the plan for these inputs and outputs first.
    fn prepare(&mut self, views: &[View<'_>]) -> Result<()> {
        let goes_back = |view: &View<'_>| {
            let layout = view.layout();
            layout
                .shape()
                .iter()
                .zip(layout.strides())
                .any(|(&size, &stride)| size > 1 && stride < 0)
        };
        if let Some(index) = views.iter().position(goes_back) {
            return Err(self.refuse(index, "it has a negative stride".into()));
        }
        let key =
            views.iter().map(|&view| promising(view)).collect::<attn_api::Result<Vec<_>>>()?;
        if let Some(found) = self.plans.iter().position(|(known, _)| *known == key) {
            self.plans.make_contiguous()[..=found].rotate_right(1);
            return Ok(());
        }

        let (inputs, outputs) = views.split_at(self.schedule.written.inputs.len());
        let sizes = self.bind(inputs)?;
        let expected = self.row_major(self.schedule.wanted.iter().copied(), &sizes)?;
        if outputs.len() != expected.len() {
            let (wanted, given) = (expected.len(), outputs.len());
            return Err(Error::graph(format!("it has {wanted} outputs, but was given {given}")));
        }
        for (index, (output, expected)) in outputs.iter().zip(expected).enumerate() {
            let (layout, dtype, shape) = (output.layout(), expected.dtype(), expected.shape());
            if (layout.dtype(), layout.shape()) != (dtype, shape) || !is_row_major(layout) {
                let reason = format!(
                    "it is {output:?} with strides {:?}, but must be a row-major {dtype}{shape:?}",
                    layout.strides()
                );
                return Err(self.refuse(inputs.len() + index, reason));
            }
        }
        let bytes = self
            .buffers
            .iter()
            .fold(0_usize, |sum, buffer| sum.saturating_add(buffer.bytes(&sizes)));
        self.check_memory(bytes)?;
        let plan = Plan::new(self, sizes, inputs, outputs)?;
        let copies = plan.copies().map(|(_, copy)| copy.len().saturating_mul(copy.dtype().size()));
        self.check_memory(copies.fold(bytes, usize::saturating_add))?;

        let mut totals = self.engine.tally();
        totals.plans += 1;
        totals.sources.extend(plan.sources().filter_map(|(_, source)| source.ok().cloned()));
        self.plans.push_front((key, plan));
        self.plans.truncate(CACHED_PLANS);
        Ok(())
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Compiled({}: {} kernels)",
            self.engine.backend.name(),
            self.schedule.kernels.len()
        )
    }
}
