//! Lists the work of one run, and cuts it into dispatches that the device allows.

use std::ops::Range;

use attn_api::{Error, Result};

use super::windows::{Addressed, Role, Source, Window};
use crate::capabilities::Capabilities;
use crate::source::Variant;
use crate::{WgpuBackend, unsupported};

/// What the table tells a workgroup.
pub(crate) type RecordWords = [u32; 16];

/// A kernel with its tensors.
#[derive(Clone)]
pub(crate) struct Step {
    pub(super) variant: Variant,
    /// In the order of the variant's bindings.
    pub(crate) bound: Vec<Option<Addressed>>,
    /// Workgroups for each record, along the second and third axes of the grid.
    pub(crate) grid: [usize; 2],
    pub(crate) folded_heads: usize,
    /// `own` and `first_run` in `call.wgsl`.
    pub(crate) own: [u32; 4],
    pub(crate) first_run: usize,
}

impl Step {
    /// A binding that `tensors` does not name is absent.
    pub(crate) fn new(variant: Variant, tensors: &[(&str, Option<Addressed>)]) -> Self {
        let named = |name| tensors.iter().find(|(known, _)| *known == name)?.1.clone();
        let bound = variant.bindings().iter().map(|binding| named(binding.name)).collect();
        Self { variant, bound, grid: [1, 1], folded_heads: 1, own: [0; 4], first_run: 0 }
    }

    pub(crate) fn with_own(self, own: [u32; 4]) -> Self {
        Self { own, ..self }
    }

    pub(crate) fn with_grid(self, grid: [usize; 2]) -> Self {
        Self { grid, ..self }
    }
}

/// The work of a workgroup, or of those that differ only along the grid's later axes.
pub(crate) trait Record {
    /// Which of the steps that it is added with runs it, and in which batch. A batch starts when
    /// the one before has finished.
    fn turn(&self) -> (usize, usize);
    /// What it counts for in a submit.
    fn flops(&self) -> u64;
    fn words(&self) -> RecordWords;
    /// The part of each tensor that it touches.
    fn windows(&self) -> impl Fn(&Addressed) -> Window;
}

/// Neighbouring records that run as one grid.
pub(super) struct Dispatch {
    pub(super) step: usize,
    batch: usize,
    /// The words of the table that hold them.
    pub(super) records: Range<usize>,
    pub(super) starts_submit: bool,
    /// One for each bound tensor.
    pub(super) windows: Vec<Window>,
}

impl Dispatch {
    pub(super) fn workgroups(&self) -> usize {
        self.records.len() / RecordWords::default().len()
    }
}

/// Whether records were added, or else a tensor of which one record alone needs too much.
pub(crate) type Fit = std::result::Result<(), Box<Addressed>>;

pub(crate) struct Job<'a> {
    pub(super) backend: &'a WgpuBackend,
    pub(super) table: Vec<u32>,
    pub(super) steps: Vec<Step>,
    pub(super) dispatches: Vec<Dispatch>,
    /// The work in the last submit.
    submitted: u64,
}

impl<'a> Job<'a> {
    pub(crate) fn new(backend: &'a WgpuBackend) -> Self {
        let (table, steps, dispatches) = Default::default();
        Self { backend, table, steps, dispatches, submitted: 0 }
    }

    pub(crate) fn device(&self) -> &'a Capabilities {
        &self.backend.context.capabilities
    }

    pub(crate) fn is_large(&self, tensor: &Addressed) -> bool {
        tensor.whole().bytes() > self.device().window_bytes()
    }

    /// Adds words to the table, and gives the place of the first.
    pub(crate) fn list(&mut self, words: &[u32]) -> Result<usize> {
        let bytes = 4 * self.table.len().saturating_add(words.len());
        self.table
            .try_reserve(words.len())
            .map_err(|_| Error::OutOfMemory { bytes, is_on_device: false })?;
        self.table.extend_from_slice(words);
        Ok(self.table.len() - words.len())
    }

    /// Ends the submit unless it has room for `flops` more. A cut inside a kernel leaves the device
    /// part idle.
    pub(crate) fn make_room(&mut self, flops: u64) {
        if self.submitted > 0 && self.submitted.saturating_add(flops) > self.backend.submit_flops {
            self.submitted = self.submitted.max(self.backend.submit_flops);
        }
    }

    /// Adds `records` in order, and then the `runs` that they index. If they do not fit, it adds
    /// nothing.
    pub(crate) fn add(
        &mut self,
        steps: Vec<Step>,
        records: impl IntoIterator<Item: Record>,
        runs: &[u32],
    ) -> Result<Fit> {
        let before = (self.table.len(), self.dispatches.len(), self.submitted);
        let fit = self.cut(&steps, records)?;
        if fit.is_err() {
            self.table.truncate(before.0);
            self.dispatches.truncate(before.1);
            self.submitted = before.2;
            return Ok(fit);
        }
        let place = self.list(runs)?;
        let placed =
            |step: Step| if runs.is_empty() { step } else { Step { first_run: place, ..step } };
        self.steps.extend(steps.into_iter().map(placed));
        Ok(fit)
    }

    fn cut(&mut self, steps: &[Step], records: impl IntoIterator<Item: Record>) -> Result<Fit> {
        let device = self.device();
        let fits = |window: &Window| window.bytes() <= device.window_bytes();
        let most_workgroups = device.limits.max_compute_workgroups_per_dimension as usize;
        let whole =
            |tensor: &Option<Addressed>| tensor.as_ref().map_or(Window::EMPTY, Addressed::whole);
        let (mut large, mut windows) = (Vec::new(), Vec::new());
        for step in steps {
            let tensors = step.bound.iter().enumerate().filter_map(|(n, t)| Some((n, t.as_ref()?)));
            let overflows =
                |t: &Addressed| t.role == Role::Partials && t.end() > device.buffer_bytes();
            if let Some((_, tensor)) = tensors.clone().find(|(_, tensor)| overflows(tensor)) {
                return Ok(Err(Box::new(tensor.clone())));
            }
            large.push(Vec::from_iter(tensors.filter(|(_, tensor)| self.is_large(tensor))));
            windows.push(Vec::from_iter(step.bound.iter().map(whole)));
        }

        for record in records {
            let (own_step, batch) = record.turn();
            let (large, windows) = (&large[own_step], &mut windows[own_step]);
            if !large.is_empty() {
                let window_of = record.windows();
                for &(index, tensor) in large {
                    windows[index] = window_of(tensor);
                    if !fits(&windows[index]) {
                        return Ok(Err(Box::new(tensor.clone())));
                    }
                }
            }
            let (flops, total) = (record.flops(), self.submitted.saturating_add(record.flops()));
            let starts_submit =
                self.submitted > 0 && flops > 0 && total > self.backend.submit_flops;
            self.submitted = if starts_submit { flops } else { total };

            let (step, start) = (self.steps.len() + own_step, self.list(&record.words())?);
            let has_room = |last: &&mut Dispatch| {
                !starts_submit
                    && (last.step, last.batch) == (step, batch)
                    && last.workgroups() < most_workgroups
                    && large
                        .iter()
                        .all(|&(index, _)| fits(&last.windows[index].join(windows[index])))
            };
            if let Some(last) = self.dispatches.last_mut().filter(has_room) {
                last.records.end = self.table.len();
                for &(index, _) in large {
                    last.windows[index] = last.windows[index].join(windows[index]);
                }
            } else {
                let (records, windows) = (start..self.table.len(), windows.clone());
                self.dispatches.push(Dispatch { step, batch, records, starts_submit, windows });
            }
        }
        Ok(Ok(()))
    }

    pub(crate) fn workspace_bytes(&self) -> u64 {
        let tensors = self.steps.iter().flat_map(|step| step.bound.iter().flatten());
        tensors.filter(|t| t.source == Source::Workspace).map(Addressed::end).max().unwrap_or(0)
    }

    pub(crate) fn unbindable(&self, tensor: &Addressed) -> Error {
        let (name, limit) = (tensor.name, self.device().binding_bytes());
        unsupported(format!(
            "a tensor `{name}` whose every tile spans over the {limit} bytes of a binding"
        ))
    }
}
