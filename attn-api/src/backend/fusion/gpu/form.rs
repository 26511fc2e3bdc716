//! What is fixed when a kernel is compiled. No size that a batch or a length changes is part of it.

use super::passes::{self, Pass};
use super::teams;
use crate::DType;
use crate::backend::fusion::job::Promise;
use crate::backend::fusion::{Access, Job, Kind, Level, Step};

/// Registers that a thread gives to a row, and to the loads of a job with no reductions.
const ROW_REGISTERS: usize = 32;
const LOAD_REGISTERS: usize = 16;
/// Steps that a thread's unrolled code may hold, so that long programs compile quickly.
const UNROLLED_STEPS: usize = 1024;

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
    /// Such a port needs `fetch` or `store`.
    pub words: Option<usize>,
    /// Whether it needs `read` or `write`.
    pub moves_elements: bool,
}

/// What a device's blocks of threads can do.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    /// The sizes that one may have: powers of two in rising order, the usual one first.
    pub threads: &'a [usize],
    /// The most chunks in one thread's registers.
    pub most_held: usize,
    /// Whether the busy blocks of a [`Room`](super::Room) can be made to run at once, and so wait
    /// for each other.
    pub can_wait: bool,
    /// Whether reductions gain from chunks that hang over the ends of their rows.
    pub reduces_ragged: bool,
}

impl Port {
    /// The `words` of each function that it needs: `None` for an element's.
    pub fn functions(self) -> impl Iterator<Item = Option<usize>> {
        self.words.map(Some).into_iter().chain(self.moves_elements.then_some(None))
    }
}

/// One kernel of a job.
#[derive(Clone, Debug)]
pub struct Form<'a> {
    pub(super) job: &'a Job,
    pub(super) passes: Vec<Pass>,
    pub(super) routes: Vec<Route>,
    pub(super) width: usize,
    /// Whether rows may start and end inside a chunk. Chunks then follow the alignment of one
    /// tensor, and wherever another's is different or a row ends, elements move one by one.
    pub(super) is_ragged: bool,
    /// The chunks that a thread has in registers at once.
    pub(super) held: usize,
    /// Whether it has the code for rows that fit in registers, and for those that do not.
    pub(super) holds: bool,
    pub(super) streams: bool,
    /// Whether a row may lie in the registers of several blocks.
    pub(super) waits: bool,
    pub(super) threads: Vec<usize>,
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

    /// Whether chunks along the axis `unit` are aligned, where the depth is the last axis.
    fn is_aligned(&self, number: usize, unit: usize, width: usize) -> bool {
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

impl<'a> Form<'a> {
    /// The kernels that between them take the job at every batch size and length, fastest first.
    pub fn all(job: &'a Job, blocks: Blocks<'_>) -> Vec<Self> {
        let new = |width, pairs| Self::new(job, width, pairs, false, blocks);
        if job.kind == Kind::Product {
            return vec![new(4, false), new(1, false)];
        }
        let widest = new(8, true);
        let sizes = widest.ports().filter(|port| port.words.is_some() && port.dtype.size() > 1);
        let width = sizes.map(|port| 16 / port.dtype.size()).max().unwrap_or(1);
        let may_be_ragged = job.column_axes == 1 && (blocks.reduces_ragged || !widest.reduces());
        let steady = match job.steady_vector_width().min(width) {
            // A thread cannot keep up with memory if it moves two bytes at a time.
            1 if width == 8 && may_be_ragged => Self::new(job, width, false, true, blocks),
            width => new(width, false),
        };
        let wide = new(width, true);
        let fixed = job.fixed_columns().filter(|_| job.kind == Kind::Rows);
        let differs =
            steady.is_ragged || (wide.width, &wide.routes) != (steady.width, &steady.routes);
        match differs && fixed.is_none_or(|columns| columns % width == 0) {
            true => vec![wide, steady],
            false => vec![steady],
        }
    }

    /// A kernel for jobs that must be cut finer than this one's chunks or rows.
    pub fn finest(&self) -> Self {
        let blocks = Blocks {
            threads: &self.threads[..1],
            most_held: self.held,
            can_wait: false,
            reduces_ragged: false,
        };
        let mut form = Self::new(self.job, 1, false, false, blocks);
        form.streams = form.reduces();
        form
    }

    fn new(job: &'a Job, width: usize, pairs: bool, is_ragged: bool, blocks: Blocks<'_>) -> Self {
        let levels = job.levels();
        let route = |number: usize| {
            let is_factor = number >= job.reads.len() + job.writes.len();
            let fills_words = width > 1 && job.dtype(number).is_some_and(|t| width * t.size() >= 4);
            match if is_factor { Route::Vector } else { job.best_route(number, &levels) } {
                Route::Vector | Route::Paired { .. } if !fills_words => Route::Scattered,
                Route::Paired { .. } if !pairs => Route::Scattered,
                route => route,
            }
        };
        let mut form = Self {
            job,
            passes: passes::of(job),
            routes: (0..job.all_accesses().count()).map(route).collect(),
            width,
            is_ragged,
            held: 1,
            holds: true,
            streams: false,
            waits: false,
            threads: blocks.threads[..1].into(),
        };
        if job.kind != Kind::Product {
            form.held = form.affordable_chunks().min(blocks.most_held).max(1);
        }
        if form.reduces() {
            form.fit_rows(blocks);
        }
        form
    }

    fn affordable_chunks(&self) -> usize {
        let steps = self.job.program.steps();
        let loaded = self.passes[0].needed.iter().map(|&step| match steps[step] {
            Step::Read(read, _) | Step::Gather(read, _) => self.raw_words(read),
            _ => 0,
        });
        let registers = loaded.sum::<usize>().max(self.width * passes::most_kept(&self.passes));
        let (budget, most) = if self.reduces() { (ROW_REGISTERS, 16) } else { (LOAD_REGISTERS, 8) };
        let chunks = (budget / registers.max(1)).min(most).min(ROW_REGISTERS / self.width);
        1 << chunks.min(UNROLLED_STEPS / (self.width * steps.len())).max(1).ilog2()
    }

    /// Leaves out the block sizes and the code that rows of a fixed length have no use for.
    fn fit_rows(&mut self, Blocks { threads, can_wait, .. }: Blocks<'_>) {
        (self.threads, self.streams, self.waits) =
            (threads.into(), true, can_wait && self.rereads());
        let Some(columns) = self.job.fixed_columns() else { return };
        let chunks = self.chunks(columns);
        let team = teams::holding(chunks, self.held, self.width);
        let Some(&threads) = threads.iter().find(|&&threads| threads >= team) else {
            self.holds = self.waits;
            return;
        };
        let is_strided = |access: &Access| access.strides[access.strides.len() - 1] > 1;
        self.streams = self.job.all_accesses().any(is_strided);
        (self.threads, self.waits) = (vec![threads], false);
        if !self.streams {
            self.held = chunks.div_ceil(team);
        }
    }

    /// Whether the job's sizes and alignments suit it. Those of the last of [`all`](Self::all) do.
    pub fn fits(&self) -> bool {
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
    }

    /// The most chunks that a row touches.
    pub(super) fn chunks(&self, columns: usize) -> usize {
        (columns + if self.is_ragged { self.width - 1 } else { 0 }).div_ceil(self.width)
    }

    /// The points in a chunk.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The sizes of block that its launches may have, in rising order.
    pub fn threads(&self) -> &[usize] {
        &self.threads
    }

    /// Whether it uses `shuffle`, `barrier` and `cells`.
    pub fn reduces(&self) -> bool {
        self.passes.len() > 1
    }

    /// Whether a row that is not held is read more than once.
    pub(super) fn rereads(&self) -> bool {
        self.passes[1..].iter().any(|pass| !pass.needed.is_empty())
    }

    /// Whether it uses `offer` and `awaited`.
    pub fn waits(&self) -> bool {
        self.waits
    }

    /// Whether it uses `partials`.
    pub fn has_partials(&self) -> bool {
        self.streams || self.job.kind == Kind::Product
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
                moves_elements: self.is_ragged || !moves_whole,
            })
        })
    }

    /// The registers that a chunk of an access takes before it is widened.
    pub(super) fn raw_words(&self, number: usize) -> usize {
        match (self.routes[number], self.job.dtype(number)) {
            (_, None) => 0,
            (Route::Single, _) => 1,
            (Route::Scattered, _) => self.width,
            (_, Some(dtype)) => self.width * dtype.size() / 4,
        }
    }
}
