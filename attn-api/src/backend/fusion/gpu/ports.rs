//! How each access reaches memory, and whether a job's tensors allow that.

use super::Form;
use crate::DType;
use crate::backend::fusion::job::Promise;
use crate::backend::fusion::{Access, Job, Kind, Level, Step};

/// How a chunk's elements lie in a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// They are all one element.
    Single,
    Scattered,
    Vector,
    /// They alternate with those of another access. `even` is the one of the two that comes first.
    Paired {
        even: usize,
        odd: usize,
    },
}

/// An access to memory, as a backend defines its functions.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its place among the job's reads, writes and factors, in that order.
    pub number: usize,
    /// The index of its input or output.
    pub tensor: usize,
    /// The tensor's type.
    pub dtype: DType,
    /// Whether the tensor is an output.
    pub is_written: bool,
    /// The words of a chunk, if it moves as a whole: 1, 2, 4 or 8, aligned for that or to 16 bytes.
    /// Such a port needs `fetch` or `store`, and any other `read` or `write`.
    pub words: Option<usize>,
    /// Whether chunks hang over the ends of rows. An input then needs `fringe`, and an output `mend`.
    pub is_ragged: bool,
    /// Whether it needs `couple`.
    pub is_coupled: bool,
}

impl Job {
    pub(super) fn all_accesses(&self) -> impl Iterator<Item = &Access> {
        self.reads.iter().chain(&self.writes).chain(self.factors.iter().flatten())
    }

    pub(super) fn access(&self, number: usize) -> &Access {
        self.all_accesses().nth(number).expect("numbers come from counting the accesses")
    }

    fn is_write(&self, number: usize) -> bool {
        (self.reads.len()..self.reads.len() + self.writes.len()).contains(&number)
    }

    fn promise(&self, number: usize) -> Option<&Promise> {
        let tensors = if self.is_write(number) { &self.outputs } else { &self.inputs };
        Some(&tensors[self.access(number).tensor?])
    }

    pub(super) fn is_strided(&self) -> bool {
        self.all_accesses().any(|access| access.strides[access.strides.len() - 1] > 1)
    }

    pub(super) fn dtype(&self, number: usize) -> Option<DType> {
        Some(self.promise(number)?.layout.dtype())
    }

    /// The steps that give the indices of a read's gathers.
    pub(super) fn indices(&self, number: usize) -> impl Iterator<Item = usize> {
        self.program.steps().iter().filter_map(move |step| match step {
            Step::Gather(read, index) if *read == number => Some(index.index()),
            _ => None,
        })
    }

    /// The route that wide enough chunks could take.
    fn best_route(&self, number: usize, levels: &[Level]) -> Route {
        let (access, last) = (self.access(number), self.shape.len() - 1);
        let precedes = |even: usize, odd: usize| {
            let [a, b] = [even, odd].map(|number| self.access(number));
            (a.tensor, a.offset + 1, &a.strides) == (b.tensor, b.offset, &b.strides)
                && self.is_write(even) == self.is_write(odd)
                && a.offset % 2 == 0
                && [a.depth, b.depth] == [(1, 0); 2]
        };
        // A pair is written together, so neither of its results may wait for a reduction.
        let others = if self.kind == Kind::Elementwise { self.all_accesses().count() } else { 0 };
        let mut pairs = (0..others).flat_map(|other| [(number, other), (other, number)]);
        match access.strides[last] {
            _ if self.indices(number).any(|index| levels[index] == Level::Point) => {
                Route::Scattered
            }
            0 => Route::Single,
            _ if matches!(self.dtype(number), None | Some(DType::I64)) => Route::Scattered,
            1 => Route::Vector,
            2 => match pairs.find(|&(even, odd)| precedes(even, odd)) {
                Some((even, odd)) => Route::Paired { even, odd },
                None => Route::Scattered,
            },
            _ => Route::Scattered,
        }
    }

    /// Each access's route, in chunks of `width`.
    pub(super) fn routes(&self, width: usize, pairs: bool, is_ragged: bool) -> Vec<Route> {
        let levels = self.levels();
        let route = |number: usize| {
            let is_factor = number >= self.reads.len() + self.writes.len();
            let bytes = width * self.dtype(number).map_or(0, DType::size);
            match if is_factor { Route::Vector } else { self.best_route(number, &levels) } {
                Route::Vector | Route::Paired { .. } if width == 1 || bytes < 4 => Route::Scattered,
                Route::Vector if is_ragged && bytes != 16 => Route::Scattered,
                Route::Paired { .. } if !pairs => Route::Scattered,
                route => route,
            }
        };
        (0..self.all_accesses().count()).map(route).collect()
    }

    /// Whether chunks along the axis `unit` are aligned, where the depth is the last axis.
    pub(super) fn is_aligned(&self, number: usize, unit: usize, width: usize) -> bool {
        let (access, promise) = (self.access(number), self.promise(number));
        let fits = |(axis, &(size, stride)): (usize, &(usize, usize))| match axis == unit {
            true => size % width == 0,
            false => size == 1 || stride % width == 0,
        };
        promise.is_some_and(|p| p.alignment >= (width * p.layout.dtype().size()).min(16))
            && access.offset % width == 0
            && access.axes(&self.shape).iter().enumerate().all(fits)
    }
}

impl Form<'_> {
    /// Whether the job's sizes and alignments suit it. Those of the last of [`all`](Self::all) do.
    pub fn fits(&self) -> bool {
        if let Some(axis) = self.gang_axis {
            return self.can_gang(axis);
        }
        let (job, rank) = (self.job, self.job.shape.len());
        let first_factor = job.reads.len() + job.writes.len();
        let suits = |(number, route): (usize, &Route)| match *route {
            Route::Paired { even, .. } => job.is_aligned(even, rank - 1, self.width),
            Route::Vector if number >= first_factor => {
                let (factor, own) = (job.access(number), rank - 2 + number - first_factor);
                match factor.depth.1 {
                    1 => job.is_aligned(number, rank, self.width),
                    _ => factor.strides[own] == 1 && job.is_aligned(number, own, self.width),
                }
            }
            _ => true,
        };
        (self.is_ragged || job.vector_width() >= self.width)
            && self.routes.iter().enumerate().all(suits)
            && self.chunks(job.columns()) <= self.most_chunks
            && self.staged_port().is_none_or(|port| self.is_dense(port))
            && (!self.mends_aligned || self.writes_in_line())
            && (!self.is_folded() || self.can_fold())
    }

    /// The accesses that touch memory. A product's factors are the last two.
    pub fn ports(&self) -> impl Iterator<Item = Port> {
        self.job.all_accesses().enumerate().filter_map(|(number, access)| {
            let moves_whole = matches!(self.routes[number], Route::Vector | Route::Paired { .. });
            Some(Port {
                number,
                tensor: access.tensor?,
                dtype: self.job.dtype(number)?,
                is_written: self.job.is_write(number),
                words: moves_whole.then(|| self.raw_words(number)),
                is_ragged: self.is_ragged && moves_whole,
                is_coupled: (self.is_staged || self.gang_axis.is_some())
                    && self.job.is_write(number)
                    && self.job.dtype(number)?.size() == 2,
            })
        })
    }

    pub(super) fn step_words(&self, step: usize) -> usize {
        match self.job.program.steps()[step] {
            Step::Read(read, _) | Step::Gather(read, _) => self.raw_words(read),
            _ => 0,
        }
    }

    /// The registers that a chunk of an access takes before it is widened.
    pub(super) fn raw_words(&self, number: usize) -> usize {
        match (self.routes[number], self.job.dtype(number)) {
            (_, None) => 0,
            (Route::Single, _) => 1 + usize::from(self.is_folded()),
            (Route::Scattered, _) => self.width,
            (_, Some(dtype)) => self.width * dtype.size() / 4,
        }
    }
}
