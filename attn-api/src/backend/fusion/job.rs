use super::{Access, Program, Step};
use crate::ir::Scalar;
use crate::{DType, Layout};

/// The three sorts of job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Each point stands alone.
    Elementwise,
    /// The program may [reduce](Step::Reduce) along rows.
    Rows,
    /// The program is the epilogue of a matrix product, whose rows and columns are the last two
    /// axes. Earlier axes are batches.
    Product,
}

/// How often a step's value changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// Never.
    Uniform,
    /// From row to row.
    Row,
    /// From point to point.
    Point,
}

/// What a plan fixes of a tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Promise {
    pub(super) layout: Layout,
    pub(super) alignment: usize,
}

/// A checked program with its sizes and accesses.
///
/// Every access stays inside its tensor, and no two points write one element. A backend is never
/// given a job with an axis or a depth of size 0.
#[derive(Clone, Debug)]
pub struct Job {
    pub(super) program: Program,
    pub(super) kind: Kind,
    pub(super) shape: Vec<usize>,
    /// For each axis, the product of its parts that are the same at every size.
    pub(super) steady: Vec<usize>,
    pub(super) column_axes: usize,
    pub(super) columns_vary: bool,
    pub(super) parameters: Vec<Scalar>,
    pub(super) reads: Vec<Access>,
    pub(super) writes: Vec<Access>,
    pub(super) factors: Option<[Access; 2]>,
    pub(super) inputs: Vec<Promise>,
    pub(super) outputs: Vec<Promise>,
}

/// All that a kernel may be compiled for, as a key for its cache. It is the same for every batch
/// size and length.
///
/// It holds the program, the kind, the number of column axes, each access's tensor and type and
/// whether its strides along the columns are 0, 1 or more, [`Job::fixed_columns`] of a row job, and
/// [`Job::steady_vector_width`]. It lacks the number of other axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    program: Program,
    kind: Kind,
    types: [Vec<DType>; 2],
    accesses: Vec<(Option<usize>, Vec<usize>)>,
    columns: Option<usize>,
    vector_width: usize,
}

impl Job {
    /// The program.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Its sort.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The size of each axis, after neighbours that every access walks as one are merged. At least
    /// one axis comes before the columns, and there are at most [`MAX_AXES`](super::MAX_AXES).
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How many of the last axes make up a row. It is 1 except in some row jobs: GroupNorm's row
    /// is channels by pixels, because its weights follow only the channel.
    pub fn column_axes(&self) -> usize {
        self.column_axes
    }

    /// The number of rows: the product of the axes before the columns.
    pub fn rows(&self) -> usize {
        self.shape[..self.first_column_axis()].iter().product()
    }

    /// The number of points in a row.
    pub fn columns(&self) -> usize {
        self.shape[self.first_column_axis()..].iter().product()
    }

    /// [`columns`](Self::columns), if no batch size or length changes it.
    pub fn fixed_columns(&self) -> Option<usize> {
        (!self.columns_vary).then(|| self.columns())
    }

    /// The values of the program's parameters.
    pub fn parameters(&self) -> &[Scalar] {
        &self.parameters
    }

    /// What the program reads. Several may be of one input.
    pub fn reads(&self) -> &[Access] {
        &self.reads
    }

    /// Where each of [`Program::results`] goes, rounded to nearest. Several may be of one output.
    pub fn writes(&self) -> &[Access] {
        &self.writes
    }

    /// A product's left and right matrices, of one float type. Their [depths](Access::depth) are
    /// equal, and are summed over in f32. The left has stride 0 along the last axis, and the right
    /// along the one before.
    pub fn factors(&self) -> Option<&[Access; 2]> {
        self.factors.as_ref()
    }

    /// The type of each input: any but fp8.
    pub fn input_types(&self) -> Vec<DType> {
        self.inputs.iter().map(|input| input.layout.dtype()).collect()
    }

    /// The type of each output: f32, f16, bf16 or i32.
    pub fn output_types(&self) -> Vec<DType> {
        self.outputs.iter().map(|output| output.layout.dtype()).collect()
    }

    /// A power of two, at most 16, that divides the address of an input's first element.
    pub fn input_alignment(&self, input: usize) -> usize {
        self.inputs[input].alignment
    }

    /// As [`input_alignment`](Self::input_alignment), for an output.
    pub fn output_alignment(&self, output: usize) -> usize {
        self.outputs[output].alignment
    }

    /// Whether an access has one element for a whole row. In a row job a write may be such, and is
    /// then made once for each row.
    pub fn is_per_row(&self, access: &Access) -> bool {
        access.strides[self.first_column_axis()..].iter().all(|&stride| stride == 0)
    }

    /// How often each step changes, so that a kernel can compute it no more often than that.
    pub fn levels(&self) -> Vec<Level> {
        let mut levels: Vec<Level> = Vec::with_capacity(self.program.steps().len());
        for &step in self.program.steps() {
            let inherited = step.inputs().map(|input| levels[input.index()]).max();
            let inherited = inherited.unwrap_or(Level::Uniform);
            levels.push(match step {
                Step::Read(read, _) | Step::Gather(read, _) => {
                    let is_per_row = self.is_per_row(&self.reads[read]);
                    inherited.max(if is_per_row { Level::Row } else { Level::Point })
                }
                Step::Product => Level::Point,
                Step::Reduce(..) => Level::Row,
                _ => inherited,
            });
        }
        levels
    }

    /// The most points, of 1, 2, 4 and 8, that a thread can take together. The width divides the
    /// last axis, and each read or write with stride 1 there finds such a group aligned to its
    /// size in bytes, or to 16.
    pub fn vector_width(&self) -> usize {
        self.width_dividing(self.shape[self.shape.len() - 1])
    }

    /// A [`vector_width`](Self::vector_width) that holds for other batch sizes and lengths too.
    pub fn steady_vector_width(&self) -> usize {
        self.width_dividing(self.steady[self.shape.len() - 1])
    }

    fn width_dividing(&self, len: usize) -> usize {
        let reads = self.reads.iter().filter_map(|read| Some((read, self.inputs[read.tensor?])));
        let writes =
            self.writes.iter().filter_map(|write| Some((write, self.outputs[write.tensor?])));
        let mut bits = len | 8;
        for (access, tensor) in reads.chain(writes) {
            if let [others @ .., 1] = &access.strides[..] {
                bits |= others.iter().fold(access.offset | access.depth.1, |all, one| all | one);
                if tensor.alignment < 16 {
                    bits |= tensor.alignment / tensor.layout.dtype().size();
                }
            }
        }
        1 << bits.trailing_zeros()
    }

    /// The job's structure.
    pub fn signature(&self) -> Signature {
        let accesses = self.reads.iter().chain(&self.writes).chain(self.factors.iter().flatten());
        let steps = |access: &Access| {
            access.strides[self.first_column_axis()..].iter().map(|&stride| stride.min(2)).collect()
        };
        Signature {
            program: self.program.clone(),
            kind: self.kind,
            types: [self.input_types(), self.output_types()],
            accesses: accesses.map(|access| (access.tensor, steps(access))).collect(),
            columns: self.fixed_columns().filter(|_| self.kind == Kind::Rows),
            vector_width: self.steady_vector_width(),
        }
    }

    pub(super) fn first_column_axis(&self) -> usize {
        self.shape.len() - self.column_axes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }
}
