//! A schedule at one set of sizes and strides.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use attn_api::backend::fusion::{Access, Draft, FusedPlan, Program, Step, part_of, part_of_mut};
use attn_api::{Attention, AttentionBackend, DType, Layout, Tensor, Tensors, View, ViewMut};

use super::Compiled;
use super::buffers::Home;
use crate::fusion::Result;
use crate::fusion::dim::{Dim, Sizes};
use crate::fusion::form::Form;
use crate::fusion::fuser::{Kernel, Work};
use crate::fusion::group::Reach;
use crate::fusion::node::{Id, Op, kind};

/// A value's memory, and the part of it that a launch is given, if not the whole.
type Operand = (Home, Option<Layout>);

enum Action {
    Job(FusedPlan),
    Attention(Box<attn_api::Plan>, Attention<usize>),
}

struct Launch {
    kernel: usize,
    action: Action,
    inputs: Vec<Operand>,
    outputs: Vec<(usize, Layout)>,
}

/// Copies an input whose strides a kernel cannot follow.
struct Packing {
    input: usize,
    plan: FusedPlan,
    packed: Layout,
}

pub(super) struct Plan {
    pub(super) sizes: Sizes,
    packings: Vec<Packing>,
    launches: Vec<Launch>,
}

pub(super) fn is_row_major(layout: Layout) -> bool {
    let mut step = 1;
    let mut axes = layout.shape().iter().zip(layout.strides()).rev();
    layout.is_empty()
        || axes.all(|(&size, &stride)| {
            let fits = size == 1 || stride == step;
            step *= size as isize;
            fits
        })
}

struct Planner<'a> {
    compiled: &'a Compiled,
    sizes: Sizes,
    given: Vec<View<'a>>,
    stored: Vec<View<'a>>,
    /// The inputs that some kernel cannot read in place.
    misfits: RefCell<BTreeSet<usize>>,
}

impl Plan {
    pub(super) fn new(
        compiled: &Compiled,
        sizes: Sizes,
        inputs: &[View<'_>],
        outputs: &[View<'_>],
    ) -> Result<Self> {
        let backend = &compiled.engine.backend;
        let buffers = compiled
            .buffers
            .iter()
            .map(|buffer| Ok(View::placeholder(Layout::new(buffer.dtype, &[buffer.len(&sizes)])?)));
        let mut planner = Planner {
            compiled,
            sizes,
            given: inputs
                .iter()
                .copied()
                .chain(compiled.constants.iter().map(Tensor::view))
                .collect(),
            stored: outputs.iter().copied().map(Ok).chain(buffers).collect::<Result<_>>()?,
            misfits: RefCell::default(),
        };
        let mut packings = Vec::new();
        loop {
            let kernels = compiled.schedule.kernels.iter().enumerate();
            let launches: Vec<_> =
                kernels.map(|(index, kernel)| planner.launch(index, kernel)).collect();
            let misfits = planner.misfits.take();
            if misfits.is_empty() {
                let launches =
                    launches.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
                return Ok(Self { sizes, packings, launches });
            }
            for input in misfits {
                // Kernels write no other types.
                let dtype = inputs[input].layout().dtype();
                if !dtype.is_float() && dtype != DType::I32 {
                    let reason = "no kernel can follow its strides; make it contiguous";
                    return Err(compiled.refuse(input, reason.into()));
                }
                let packing = Packing::new(backend, input, inputs[input])?;
                planner.given[input] = View::placeholder(packing.packed);
                packings.push(packing);
            }
        }
    }

    /// The kernels that run, each with its source or, for attention, the backend's choice.
    pub(super) fn sources(&self) -> impl Iterator<Item = (usize, Result<&Arc<str>, String>)> {
        self.launches.iter().map(|launch| match &launch.action {
            Action::Job(plan) => (launch.kernel, Ok(plan.source())),
            Action::Attention(plan, _) => {
                let (band, problem) = (plan.problem().band(), plan.problem());
                let mut text = format!(
                    "{}\n{} query heads over {}",
                    plan.choice(),
                    problem.q_heads(),
                    problem.kv_heads()
                );
                if !band.is_open() {
                    text += &format!("\nband: {} <= key - row <= {}", band.lower(), band.upper());
                }
                for (name, program) in [("score", problem.score()), ("mask", problem.mask())] {
                    text.extend(program.map(|program| format!("\n{name}: {program:?}")));
                }
                (launch.kernel, Err(text))
            }
        })
    }

    pub(super) fn kernels(&self) -> impl Iterator<Item = usize> {
        self.launches.iter().map(|launch| launch.kernel)
    }

    /// The inputs that are copied first, each with its copy's layout.
    pub(super) fn copies(&self) -> impl Iterator<Item = (usize, Layout)> {
        self.packings.iter().map(|packing| (packing.input, packing.packed))
    }

    /// `given` has the inputs and the constants, and `stored` the outputs and the buffers. `copies`
    /// has a place for each input, with memory for those in [`copies`](Self::copies).
    pub(super) fn run(
        &mut self,
        given: Vec<View<'_>>,
        stored: Vec<ViewMut<'_>>,
        copies: &mut [Option<Tensor>],
    ) -> Result<()> {
        let (mut given, reserved) = (given, "each copy has memory");
        for Packing { input, plan, packed } in &mut self.packings {
            let copy = copies[*input].as_mut().expect(reserved).view_mut();
            plan.run(&[given[*input]], &mut [part_of_mut(copy, *packed)?])?;
        }
        for (input, packed) in self.copies() {
            given[input] = part_of(copies[input].as_ref().expect(reserved).view(), packed)?;
        }
        let mut stored: Vec<Option<ViewMut<'_>>> = stored.into_iter().map(Some).collect();
        let lent = "no kernel reads what it writes";
        for Launch { action, inputs, outputs, .. } in &mut self.launches {
            let mut taken: Vec<_> =
                outputs.iter().map(|&(at, _)| stored[at].take().expect(lent)).collect();
            let parts = taken.iter_mut().zip(&*outputs);
            let parts = parts.map(|(whole, &(_, part))| part_of_mut(whole.reborrow(), part));
            let mut written = parts.collect::<attn_api::Result<Vec<_>>>()?;
            let read = inputs.iter().map(|&(home, part)| {
                let whole = match home {
                    Home::Given(at) => given[at],
                    Home::Stored(at) => stored[at].as_ref().expect(lent).as_view(),
                };
                part.map_or(Ok(whole), |part| part_of(whole, part))
            });
            let read = read.collect::<attn_api::Result<Vec<_>>>()?;
            match action {
                Action::Job(plan) => plan.run(&read, &mut written)?,
                Action::Attention(plan, options) => {
                    let options =
                        options.try_map(|_, &part| Ok::<_, attn_api::Error>(read[part]))?;
                    plan.run(&options, Tensors::new(read[0], read[1], read[2], written.remove(0)))?;
                }
            }
            for (whole, &(at, _)) in taken.into_iter().zip(&*outputs) {
                stored[at] = Some(whole);
            }
        }
        Ok(())
    }
}

impl Planner<'_> {
    fn whole(&self, id: Id) -> View<'_> {
        match self.compiled.homes[&id] {
            Home::Given(at) => self.given[at],
            Home::Stored(at) => self.stored[at],
        }
    }

    fn place(&self, id: Id) -> usize {
        let Home::Stored(at) = self.compiled.homes[&id] else { unreachable!("it is computed") };
        at
    }

    /// The input that a value is, if it is one with gaps or in another order.
    fn strided_input(&self, id: Id) -> Option<usize> {
        let Op::Input(input) = self.compiled.schedule.nodes[id].op else { return None };
        (!is_row_major(self.given[input].layout())).then_some(input)
    }

    fn flat(&self, id: Id) -> Result<Layout> {
        let node = &self.compiled.schedule.nodes[id];
        Ok(Layout::new(node.stored_type(), &[self.sizes.of(node.len())])?)
    }

    /// A read of a row-major value, moved to where the strides of an input put its elements.
    fn locate(&self, reach: &Reach, axes: &[Dim]) -> Reach {
        let Some(input) = reach.node.and_then(|id| self.strided_input(id)) else { return *reach };
        let fixed = |dim: Dim| Dim::from(self.sizes.of(dim));
        let mut form = Form { strides: reach.form.strides.map(fixed), ..Form::ZERO };
        form.strides[axes.len()] = fixed(reach.depth.1);
        let axes: Vec<Dim> = axes.iter().copied().chain([reach.depth.0]).map(fixed).collect();

        let layout = self.given[input].layout();
        let shape: Vec<Dim> = layout.shape().iter().map(|&size| size.into()).collect();
        let mut actual = Form::ZERO;
        for ((own, &stride), &size) in actual.strides.iter_mut().zip(layout.strides()).zip(&shape) {
            *own = if size == Dim::ONE { Dim::ZERO } else { stride.unsigned_abs().into() };
        }
        let form = form.shifted(self.sizes.sum(&reach.form.offset).into());
        let form = form.filter(|_| !axes.contains(&Dim::ZERO));
        let Some(mut form) = form.and_then(|form| form.within(&axes, &shape, &actual)) else {
            self.misfits.borrow_mut().insert(input);
            return *reach;
        };
        let stride = std::mem::replace(&mut form.strides[axes.len() - 1], Dim::ZERO);
        Reach { form, depth: (reach.depth.0, stride), ..*reach }
    }

    /// `None` if the kernel has nothing to write.
    fn launch(&self, index: usize, kernel: &Kernel) -> Result<Option<Launch>> {
        let nodes = &self.compiled.schedule.nodes;
        if kernel.outputs.iter().all(|&id| self.sizes.of(nodes[id].len()) == 0) {
            return Ok(None);
        }
        let launch = self.prepare(index, kernel);
        if launch.is_err() {
            // The backend may take row-major inputs where it refused these.
            let floats = kernel.inputs.iter().filter(|&&id| nodes[id].dtype.is_float());
            self.misfits.borrow_mut().extend(floats.filter_map(|&id| self.strided_input(id)));
        }
        launch.map(Some)
    }

    fn prepare(&self, index: usize, kernel: &Kernel) -> Result<Launch> {
        let Compiled { engine, schedule, homes, .. } = self.compiled;
        let view = |id: Id, part: Option<Layout>| {
            part.map_or(Ok(self.whole(id)), |part| part_of(self.whole(id), part))
        };
        let (mut inputs, mut outputs, mut read, mut written) = (vec![], vec![], vec![], vec![]);
        let action = match &kernel.work {
            Work::Job(template) => {
                for &id in &template.inputs {
                    let part =
                        self.strided_input(id).is_none().then(|| self.flat(id)).transpose()?;
                    inputs.push((homes[&id], part));
                    read.push(view(id, part)?);
                }
                for &id in &template.outputs {
                    outputs.push((self.place(id), self.flat(id)?));
                    written.push(view(id, Some(self.flat(id)?))?);
                }
                let draft = template.draft(&self.sizes, |reach, axes| self.locate(reach, axes));
                Action::Job(FusedPlan::new(&engine.backend, &draft.check(&read, &written)?)?)
            }
            Work::Attention(call) => {
                for mut part in call.parts.iter().copied() {
                    part.form =
                        self.locate(&Reach::new(Some(part.node), part.form), &part.shape).form;
                    let layout = part.layout(&schedule.nodes, &self.sizes)?;
                    inputs.push((homes[&part.node], Some(layout)));
                    read.push(view(part.node, Some(layout))?);
                }
                let layout = call.out.layout(&schedule.nodes, &self.sizes)?;
                outputs.push((self.place(call.out.node), layout));
                let options = call.options(&self.sizes, &read, layout)?;
                let out = ViewMut::placeholder(promising(view(call.out.node, Some(layout))?)?)?;
                let lowered = options.try_map(|_, &part| Ok::<_, attn_api::Error>(read[part]))?;
                let plan =
                    lowered.plan(&engine.backend, Tensors::new(read[0], read[1], read[2], out))?;
                Action::Attention(Box::new(plan), options)
            }
        };
        Ok(Launch { kernel: index, action, inputs, outputs })
    }
}

/// The layout of a placeholder that has the view's alignment, and no more.
pub(super) fn promising(view: View<'_>) -> attn_api::Result<Layout> {
    let layout = view.layout();
    let offset = view.alignment() % 16 / layout.dtype().size();
    Layout::strided(layout.dtype(), layout.shape(), layout.strides(), offset)
}

impl Packing {
    fn new(backend: &Arc<dyn AttentionBackend>, input: usize, view: View<'_>) -> Result<Self> {
        let layout = view.layout();
        let packed = Layout::new(layout.dtype(), layout.shape())?;
        let mut program = Program::new();
        let value = program.push(Step::Read(0, kind(layout.dtype())))?;
        program.write(value)?;
        let whole = |layout: Layout| {
            Access::new(
                0,
                0,
                &layout.strides().iter().map(|s| s.unsigned_abs()).collect::<Vec<_>>(),
            )
        };
        let draft = Draft::new(program, layout.shape()).reads([whole(layout)]);
        let draft = draft.varying(layout.shape().iter().map(|_| Some(1)));
        let job = draft.writes([whole(packed)]).check(&[view], &[View::placeholder(packed)])?;
        Ok(Self { input, plan: FusedPlan::new(backend, &job)?, packed })
    }
}
