//! Checks a job, and merges its axes.

use super::access::{check_inside, is_one_to_one};
use super::job::Promise;
use super::{Access, Job, Kind, Level, MAX_AXES, MAX_READS, MAX_TENSORS, Program, Step, invalid};
use crate::ir::{Scalar, Type};
use crate::{DType, Layout, Result, View, limits};

/// A [`Job`] that is not checked yet. It is elementwise unless it is given rows or factors.
#[derive(Clone, Debug)]
#[must_use]
pub struct Draft {
    job: Job,
    /// For each axis, a size that divides it always, if it varies.
    varying: Vec<Option<usize>>,
}

impl Draft {
    /// The program at every point of `shape`, whose last axis should be the one that most
    /// accesses walk with stride 1.
    pub fn new(program: Program, shape: &[usize]) -> Self {
        let job = Job {
            program,
            kind: Kind::Elementwise,
            shape: shape.into(),
            steady: Vec::new(),
            column_axes: 1,
            columns_vary: false,
            parameters: Vec::new(),
            reads: Vec::new(),
            writes: Vec::new(),
            factors: None,
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        Self { job, varying: vec![None; shape.len()] }
    }

    /// Makes it a row job, whose rows are the last `axes` axes.
    pub fn rows(mut self, axes: usize) -> Self {
        (self.job.kind, self.job.column_axes, self.job.factors) = (Kind::Rows, axes, None);
        self
    }

    /// Makes it a product. See [`Job::factors`].
    pub fn factors(mut self, left: Access, right: Access) -> Self {
        (self.job.kind, self.job.column_axes) = (Kind::Product, 1);
        self.job.factors = Some([left, right]);
        self
    }

    /// See [`Job::reads`].
    pub fn reads(mut self, reads: impl IntoIterator<Item = Access>) -> Self {
        self.job.reads = reads.into_iter().collect();
        self
    }

    /// See [`Job::writes`]. Those of one output have equal strides and evenly spaced offsets.
    pub fn writes(mut self, writes: impl IntoIterator<Item = Access>) -> Self {
        self.job.writes = writes.into_iter().collect();
        self
    }

    /// See [`Job::parameters`].
    pub fn parameters(mut self, parameters: impl IntoIterator<Item = Scalar>) -> Self {
        self.job.parameters = parameters.into_iter().collect();
        self
    }

    /// Says which axes follow a batch size or a length, each with a number that always divides it.
    pub fn varying(mut self, multiples: impl IntoIterator<Item = Option<usize>>) -> Self {
        self.varying = multiples.into_iter().collect();
        self
    }

    /// Checks the job against its tensors, which are not touched and may be placeholders.
    pub fn check(self, inputs: &[View<'_>], outputs: &[View<'_>]) -> Result<Job> {
        let Self { mut job, varying } = self;
        let tensors = inputs.len() + outputs.len();
        limits::check("the number of tensors in a fused job", tensors, MAX_TENSORS)?;
        limits::check("the number of reads in a fused job", job.reads.len(), MAX_READS)?;
        let promise =
            |view: &View<'_>| Promise { layout: view.layout(), alignment: view.alignment() };
        job.inputs = inputs.iter().map(promise).collect();
        job.outputs = outputs.iter().map(promise).collect();
        job.check_shape(&varying)?;
        job.check_steps()?;
        job.check_reads()?;
        job.check_writes()?;
        job.merge_axes(&varying);
        limits::check("the number of axes in a fused job", job.shape.len(), MAX_AXES)?;
        Ok(job)
    }
}

fn require(holds: bool, reason: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(invalid(reason)) }
}

fn layout_of(access: &Access, tensors: &[Promise]) -> Result<Layout> {
    let tensor = access.tensor.and_then(|tensor| tensors.get(tensor));
    Ok(tensor.ok_or_else(|| invalid(format!("{access:?} has no tensor")))?.layout)
}

impl Job {
    fn accesses(&mut self) -> impl Iterator<Item = &mut Access> {
        self.reads.iter_mut().chain(&mut self.writes).chain(self.factors.iter_mut().flatten())
    }

    fn check_shape(&mut self, varying: &[Option<usize>]) -> Result<()> {
        let rank = self.shape.len();
        let least = if self.kind == Kind::Product { 2 } else { self.column_axes };
        require((1..=rank).contains(&least), "it has too few axes")?;
        require(self.accesses().all(|a| a.strides.len() == rank), "an access lacks an axis")?;
        let divides = |(multiple, size): (&Option<usize>, &usize)| {
            multiple.is_none_or(|multiple| multiple > 0 && size.is_multiple_of(multiple))
        };
        let fits = varying.len() == rank && varying.iter().zip(&self.shape).all(divides);
        require(fits, "a varying axis is not the multiple that it is said to be")?;
        let points = self
            .shape
            .iter()
            .try_fold(1_isize, |points, &size| points.checked_mul(size.max(1).try_into().ok()?));
        require(points.is_some(), "its points cannot be counted in an address")
    }

    fn check_steps(&self) -> Result<()> {
        let read_type = |read: usize| {
            let Some(tensor) = self.reads.get(read)?.tensor else { return Some(Type::I32) };
            match self.inputs.get(tensor)?.layout.dtype() {
                DType::F32 | DType::F16 | DType::BF16 => Some(Type::F32),
                DType::I32 | DType::I64 => Some(Type::I32),
                DType::Bool => Some(Type::Bool),
                DType::F8E4M3 | DType::I8 => None,
            }
        };
        let misfit = self.program.steps().iter().find(|&&step| !match step {
            Step::Read(read, ty) => read_type(read) == Some(ty),
            Step::Gather(read, _) => read_type(read) == Some(Type::F32),
            Step::Parameter(index, ty) => self.parameters.get(index).is_some_and(|p| p.ty() == ty),
            Step::Product => self.kind == Kind::Product,
            Step::Reduce(..) => self.kind == Kind::Rows,
            _ => true,
        });
        misfit.map_or(Ok(()), |step| Err(invalid(format!("it has nothing that fits {step:?}"))))
    }

    fn check_reads(&self) -> Result<()> {
        require(!self.input_types().contains(&DType::F8E4M3), "an input is fp8")?;
        let of_memory = self.reads.iter().filter(|read| read.tensor.is_some());
        for read in of_memory.chain(self.factors.iter().flatten()) {
            require(read.depth.0 > 0 || self.is_empty(), "it sums or gathers over an empty axis")?;
            check_inside(layout_of(read, &self.inputs)?, read.offset, &read.axes(&self.shape))?;
        }
        let Some([left, right]) = &self.factors else { return Ok(()) };
        let [a, b] = [layout_of(left, &self.inputs)?, layout_of(right, &self.inputs)?];
        require(a.dtype().is_float() && a.dtype() == b.dtype(), "its factors' types differ")?;
        let last = self.shape.len() - 1;
        let are_matrices = left.strides[last] == 0 && right.strides[last - 1] == 0;
        require(are_matrices && left.depth.0 == right.depth.0, "its factors' shapes do not fit")
    }

    fn check_writes(&self) -> Result<()> {
        let (results, levels) = (self.program.results(), self.levels());
        let is_paired = !results.is_empty() && results.len() == self.writes.len();
        require(is_paired, "it needs one write for each of one or more results")?;
        for (write, result) in self.writes.iter().zip(results) {
            let layout = layout_of(write, &self.outputs)?;
            let fits = match self.program.types()[result.index()] {
                Type::F32 => matches!(layout.dtype(), DType::F32 | DType::F16 | DType::BF16),
                _ => layout.dtype() == DType::I32,
            };
            require(fits && write.depth == (1, 0), "a result does not fit its output")?;

            let mut shape = &self.shape[..];
            if self.kind == Kind::Rows && self.is_per_row(write) {
                require(levels[result.index()] < Level::Point, "a row's one result varies in it")?;
                require(self.columns() > 0 || self.rows() == 0, "it reduces an empty axis")?;
                shape = &shape[..self.first_column_axis()];
            }
            let mut axes = write.axes(shape);
            check_inside(layout, write.offset, &axes)?;

            // The writes of one output are one more axis of a single access.
            let peers: Vec<_> = self.writes.iter().filter(|w| w.tensor == write.tensor).collect();
            let gap = |pair: &[&Access]| pair[1].offset.checked_sub(pair[0].offset);
            let spacing = peers.windows(2).next().and_then(gap).unwrap_or(0);
            let is_even =
                |pair: &[&Access]| gap(pair) == Some(spacing) && pair[0].strides == pair[1].strides;
            axes.push((peers.len(), spacing));
            let are_apart = peers.windows(2).all(is_even) && is_one_to_one(axes);
            require(are_apart || self.is_empty(), "two points may write one element")?;
        }
        let is_written = |output| self.writes.iter().any(|write| write.tensor == Some(output));
        require((0..self.outputs.len()).all(is_written), "an output is never written")
    }

    /// An axis of size 1 stays where it varies or ends the rows or the columns, so that a batch or
    /// a length of 1 gives the structure that any other does.
    fn merge_axes(&mut self, varying: &[Option<usize>]) {
        let mut varies: Vec<bool> = varying.iter().map(Option::is_some).collect();
        self.steady = varying.iter().zip(&self.shape).map(|(m, &size)| m.unwrap_or(size)).collect();
        for inner in (1..self.shape.len()).rev() {
            let (outer, size, first) = (inner - 1, self.shape[inner], self.first_column_axis());
            if inner == first && self.kind != Kind::Elementwise {
                continue;
            }
            let is_idle = self.shape[outer] == 1 && !(varies[outer] && inner >= first);
            let is_one_run = |access: &mut Access| {
                access.strides[inner].checked_mul(size) == Some(access.strides[outer])
            };
            if !is_idle && !self.accesses().all(is_one_run) {
                continue;
            }
            self.column_axes -= usize::from(outer >= first);
            self.shape[inner] *= self.shape[outer];
            self.steady[inner] = self.steady[inner].saturating_mul(self.steady[outer]);
            varies[inner] |= varies[outer];
            self.accesses().for_each(|access| _ = access.strides.remove(outer));
            self.shape.remove(outer);
            self.steady.remove(outer);
            varies.remove(outer);
        }
        self.columns_vary = varies[self.first_column_axis()..].contains(&true);
        if self.first_column_axis() == 0 {
            self.shape.insert(0, 1);
            self.steady.insert(0, 1);
            self.accesses().for_each(|access| access.strides.insert(0, 0));
        }
    }
}
