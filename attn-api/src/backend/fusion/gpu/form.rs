//! What is fixed when a kernel is compiled. No size that a batch or a length changes is part of it.

use super::passes::{self, Pass};
use super::ports::Route;
use super::summary::Summary;
use crate::backend::fusion::{Job, Kind, Level};

/// Registers that a thread gives to a row, to the loads of a job with no reductions, and to those
/// of a row that is too long to hold.
const ROW_REGISTERS: usize = 32;
const LOAD_REGISTERS: usize = 16;
const STREAM_REGISTERS: usize = 24;
/// Steps that a thread's unrolled code may hold, so that long programs compile quickly.
pub(super) const UNROLLED_STEPS: usize = 1024;
/// Rows of up to so many chunks have a kernel of their own, with few registers and so many threads.
const SHORT_CHUNKS: usize = 4;
/// The chunks that a thread of a lean kernel holds: enough for a ragged row just past a power of two.
const LEAN_HELD: usize = 5;

/// What a device's blocks of threads can do.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    /// The sizes that one may have: powers of two in rising order, the usual one first.
    pub threads: &'a [usize],
    /// The most chunks in one thread's registers.
    pub most_held: usize,
    /// Whether an aligned row may wait in registers as it was read, to be widened in each pass.
    pub may_keep_raw: bool,
    /// Whether the busy blocks of a [`Room`](super::Room) can be made to run at once, and so wait
    /// for each other.
    pub can_wait: bool,
    /// Whether `mend` takes only aligned chunks. It is then given whole ones too.
    pub mends_aligned: bool,
}

/// One kernel of a job.
#[derive(Clone, Debug)]
pub struct Form<'a> {
    pub(super) job: &'a Job,
    pub(super) passes: Vec<Pass>,
    pub(super) routes: Vec<Route>,
    pub(super) width: usize,
    /// Whether rows may start and end inside a chunk. Chunks then follow the alignment of one
    /// tensor, and the others' are shifted into line.
    pub(super) is_ragged: bool,
    /// The chunks that a thread has in registers at once.
    pub(super) held: usize,
    /// Whether a held row stays as it was read, so that each pass computes all that it needs.
    pub(super) keeps_raw: bool,
    /// Whether results are written by the whole block together.
    pub(super) is_staged: bool,
    /// The most chunks in a row that it takes.
    pub(super) most_chunks: usize,
    /// Whether it is ragged, and all that it writes must be aligned.
    pub(super) mends_aligned: bool,
    /// The axis of the rows that vectors lie along, if they do not lie along the columns.
    pub(super) gang_axis: Option<usize>,
    /// Whether it has the code for rows that fit in registers, and for those that do not.
    pub(super) holds: bool,
    pub(super) streams: bool,
    /// Whether a row may lie in the registers of several blocks.
    pub(super) waits: bool,
    pub(super) threads: Vec<usize>,
}

impl<'a> Form<'a> {
    /// The kernels that between them take the job at every batch size and length, fastest first.
    pub fn all(job: &'a Job, blocks: Blocks<'_>) -> Vec<Self> {
        let new = |width, pairs| Self::new(job, width, pairs, false, blocks);
        if job.kind == Kind::Product {
            return vec![new(8, false), new(4, false), new(1, false)];
        }
        let widest = new(8, true);
        let sizes = widest.ports().filter(|port| port.words.is_some() && port.dtype.size() > 1);
        let width = sizes.map(|port| 16 / port.dtype.size()).max().unwrap_or(1);
        let steady = match job.steady_vector_width().min(width) {
            1 if widest.may_be_ragged(width, blocks) => Self::new(job, width, false, true, blocks),
            width => new(width, false),
        };
        let wide = new(width, true);
        let fixed = job.fixed_columns().filter(|_| job.kind == Kind::Rows);
        let differs =
            steady.is_ragged || (wide.width, &wide.routes) != (steady.width, &steady.routes);
        let has_wide = differs && fixed.is_none_or(|columns| columns % width == 0);
        let has_short = wide.reduces() && fixed.is_none() && !job.is_strided();
        let short = has_short.then(|| wide.short(1, SHORT_CHUNKS));
        let is_narrow = 4 * job.steady_vector_width() <= width;
        let staged = is_narrow.then(|| new(1, false).staged(fixed, blocks)).flatten();
        let ganged = job.is_strided().then(|| new(1, false).ganged(blocks)).flatten();
        let last = (steady.mends_aligned || steady.is_folded()).then(|| steady.finest());
        let has_lean = steady.mends_aligned && width == 8 && job.column_axes == 1;
        let lean = has_lean.then(|| steady.lean()).flatten();
        let all = [ganged, short, has_wide.then_some(wide), staged, lean, Some(steady), last];
        all.into_iter().flatten().collect()
    }

    /// This ragged kernel with fewer registers, for rows that the usual block holds with ease.
    fn lean(&self) -> Option<Self> {
        (self.holds && self.streams && self.held > LEAN_HELD).then(|| Self {
            held: LEAN_HELD,
            most_chunks: LEAN_HELD * self.threads[0],
            threads: self.threads[..1].into(),
            ..self.clone()
        })
    }

    /// The same kernel for rows of at most `most_chunks`, with no code for longer ones.
    pub(super) fn short(&self, held: usize, most_chunks: usize) -> Self {
        Self {
            passes: passes::of(self.job, false),
            held,
            most_chunks,
            keeps_raw: false,
            holds: true,
            streams: false,
            waits: false,
            threads: self.threads[..1].into(),
            ..self.clone()
        }
    }

    /// A kernel for jobs that must be cut finer than this one's chunks or rows.
    pub fn finest(&self) -> Self {
        let blocks = Blocks {
            threads: &self.threads[..1],
            most_held: 2 * self.held,
            may_keep_raw: true,
            can_wait: false,
            mends_aligned: false,
        };
        let mut form = Self::new(self.job, 1, false, false, blocks);
        form.streams = form.reduces();
        form
    }

    fn new(job: &'a Job, width: usize, pairs: bool, is_ragged: bool, blocks: Blocks<'_>) -> Self {
        let mut form = Self {
            job,
            passes: passes::of(job, false),
            routes: job.routes(width, pairs, is_ragged),
            width,
            is_ragged,
            held: 1,
            keeps_raw: false,
            is_staged: false,
            most_chunks: usize::MAX,
            mends_aligned: is_ragged && blocks.mends_aligned,
            gang_axis: None,
            holds: true,
            streams: false,
            waits: false,
            threads: blocks.threads[..1].into(),
        };
        if job.kind != Kind::Product {
            form.fill_registers(blocks);
        }
        if form.reduces() {
            form.fit_rows(blocks);
        }
        if form.streams && width > 2 {
            form.passes = passes::of(job, true);
        }
        form
    }

    fn fill_registers(&mut self, blocks: Blocks<'_>) {
        let early = &self.passes[..(self.passes.len() - 1).max(1)];
        let loaded: usize =
            early.iter().flat_map(|pass| &pass.fresh).map(|&s| self.step_words(s)).sum();
        let kept = self.width * passes::most_kept(&self.passes);
        self.keeps_raw = loaded < kept && (blocks.may_keep_raw || self.is_ragged);
        let registers = if self.keeps_raw { loaded } else { loaded.max(kept) };
        let (budget, most) = match self.reduces() {
            true => (ROW_REGISTERS, 16.min(2 * ROW_REGISTERS / self.width)),
            // Only a ragged thread's later chunks are spared the work at the edges.
            false => {
                (LOAD_REGISTERS << u8::from(self.is_ragged), 8.min(ROW_REGISTERS / self.width))
            }
        };
        let varying = self.job.levels().into_iter().filter(|&level| level == Level::Point).count();
        let unrolled = UNROLLED_STEPS / (self.width * varying.max(1));
        let chunks = (budget / registers.max(1)).min(most).min(unrolled).min(blocks.most_held);
        self.held = 1 << chunks.max(1).ilog2();
    }

    /// Leaves out the block sizes and the code that rows of a fixed length have no use for.
    fn fit_rows(&mut self, Blocks { threads, can_wait, .. }: Blocks<'_>) {
        (self.threads, self.streams, self.waits) =
            (threads.into(), true, can_wait && self.rereads());
        let Some(columns) = self.job.fixed_columns() else { return };
        let chunks = self.chunks(columns);
        let team = self.holding(chunks);
        let Some(&threads) = threads.iter().find(|&&threads| threads >= team) else {
            self.holds = self.waits;
            return;
        };
        self.streams = self.job.is_strided();
        (self.threads, self.waits) = (vec![threads], false);
        if !self.streams {
            self.held = chunks.div_ceil(team);
        }
    }

    pub(super) fn summary(&self) -> Option<Summary> {
        self.passes.get(1)?.summary
    }

    /// The partial results that a part of a row leaves: its reductions, and a summary's count.
    pub(super) fn partials(&self) -> usize {
        let reductions: usize = self.passes.iter().map(|pass| pass.reductions.len()).sum();
        reductions + usize::from(self.summary().is_some_and(|summary| summary.is_of_squares))
    }

    /// The chunks that a thread fetches together in a pass over a row that is not held.
    pub(super) fn streamed(&self, pass: usize) -> usize {
        let words: usize = self.passes[pass].needed.iter().map(|&step| self.step_words(step)).sum();
        1 << (STREAM_REGISTERS / words.max(1)).clamp(1, self.held).ilog2()
    }

    /// Whether a pass goes backwards, so as to start with what the one before left in the cache.
    pub(super) fn goes_back(&self, pass: usize) -> bool {
        self.passes[..pass].iter().filter(|pass| pass.summary.is_none()).count() % 2 == 1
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
}
