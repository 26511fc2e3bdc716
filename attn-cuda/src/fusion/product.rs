//! Turns a product into calls of cuBLASLt.

use std::ops::Range;

use attn_api::backend::fusion::gpu::tiles;
use attn_api::backend::fusion::{
    Access, Activation, FusedCall, FusedKernel, Job, Linear, PreparedJob,
};
use attn_api::{DType, Result};

use super::blas::{Epilogue, Matrix, Routine, Shape};
use super::unsupported;
use crate::CudaBackend;
use crate::launch::queue::{Queue, Upload};

/// The most matrices in one call, and the longest side. Some of the library's kernels put batches
/// on a short axis of the grid, and count the rest in 32 bits.
const MOST_BATCHES: usize = 1 << 15;
const LONGEST_SIDE: usize = 1 << 21;

/// The job's epilogue, if the library has one that means the same.
pub(super) fn epilogue(job: &Job) -> Option<(Linear, Epilogue)> {
    let (linear, inputs) = (job.linear()?, job.input_types());
    let (factor, result) = (inputs[job.factors()?[0].tensor()?], job.output_types()[0]);
    let &[.., height, breadth] = job.shape() else { return None };
    let is_row_major = |access: &Access| matches!(*access.strides(), [.., row, 1] if row >= breadth || height == 1);
    let is_like_result = |access: &Access| access.tensor().is_some_and(|t| inputs[t] == result);
    let [bias, addend] = [linear.bias, linear.addend].map(|read| Some(&job.reads()[read?]));
    let is_bare = bias.is_none() && addend.is_none() && linear.activation.is_none();
    // A scale of 0 would let the library skip the factors, and their NaNs.
    let fits = linear.scale != 0.0
        && (result == factor || (result == DType::F32 && is_bare))
        && (is_bare || is_row_major(&job.writes()[0]))
        && bias.is_none_or(is_like_result)
        && addend.is_none_or(|addend| is_like_result(addend) && is_row_major(addend));
    let epilogue = match (linear.activation, bias.is_some()) {
        (None, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
        (None, true) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
        (Some(Activation::Relu), false) => Epilogue::CUBLASLT_EPILOGUE_RELU,
        (Some(Activation::Relu), true) => Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS,
        (Some(Activation::GeluTanh), false) => Epilogue::CUBLASLT_EPILOGUE_GELU,
        (Some(Activation::GeluTanh), true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
        _ => return None,
    };
    fits.then_some((linear, epilogue))
}

/// An access with what is known of its tensor. Its last stride is the depth's.
#[derive(Clone)]
struct Operand {
    is_output: bool,
    tensor: usize,
    dtype: DType,
    alignment: usize,
    offset: usize,
    strides: Vec<usize>,
}

impl Operand {
    fn new(job: &Job, access: &Access, is_output: bool) -> Self {
        let tensor = access.tensor().expect("`epilogue` takes no positions");
        let (dtype, alignment) = match is_output {
            true => (job.output_types()[tensor], job.output_alignment(tensor)),
            false => (job.input_types()[tensor], job.input_alignment(tensor)),
        };
        let strides = [access.strides(), &[access.depth().1]].concat();
        Self { is_output, tensor, dtype, alignment, offset: access.offset(), strides }
    }

    /// The bytes from the tensor's first element to a box's.
    fn start(&self, ranges: &[Range<usize>]) -> usize {
        let steps = ranges.iter().zip(&self.strides).map(|(range, stride)| range.start * stride);
        (self.offset + steps.sum::<usize>()) * self.dtype.size()
    }

    fn aligned(&self, bytes: usize) -> usize {
        1 << (self.alignment | bytes).trailing_zeros()
    }

    /// The box's matrices, if they are column-major with these axes for their rows and columns.
    fn matrix(
        &self,
        ranges: &[Range<usize>],
        [down, along]: [usize; 2],
        batch: Option<usize>,
    ) -> Option<Matrix> {
        let (rows, columns) = (ranges[down].len(), ranges[along].len());
        let column_stride = if columns == 1 { rows } else { self.strides[along] };
        let batch_stride = batch.map_or(0, |axis| self.strides[axis]);
        ((rows == 1 || self.strides[down] == 1) && column_stride >= rows).then_some(Matrix {
            dtype: self.dtype,
            rows,
            columns,
            column_stride,
            batch_stride,
            is_transposed: false,
            alignment: self.aligned(self.start(ranges) | (batch_stride * self.dtype.size())),
        })
    }
}

/// One call: its routine, and the tensors and byte offsets of A, B, C, D and the bias.
struct Step {
    routine: usize,
    matrices: [(Operand, usize); 4],
    bias: Option<(Operand, usize)>,
}

struct Product {
    queue: Queue,
    routines: Vec<Routine>,
    steps: Vec<Step>,
    factors: [f32; 2],
}

/// The calls that cover the job, if each can take `sides` of its rows and columns.
fn calls(job: &Job, sides: [usize; 2]) -> Option<(Vec<Shape>, Vec<Step>)> {
    let ((linear, epilogue), factors) = (epilogue(job)?, job.factors()?);
    let [left, right] = factors.each_ref().map(|factor| Operand::new(job, factor, false));
    let [bias, addend] = [linear.bias, linear.addend]
        .map(|read| Some(Operand::new(job, &job.reads()[read?], false)));
    let result = Operand::new(job, &job.writes()[0], true);
    let addend = addend.unwrap_or_else(|| result.clone());

    let whole = [job.shape(), &[factors[0].depth().0]].concat();
    let [m, n, k] = [3, 2, 1].map(|back| whole.len() - back);
    let mut tile = vec![1; whole.len()];
    (tile[m], tile[n], tile[k]) = (sides[0], sides[1], whole[k]);
    // A call takes one axis as its batch, and the bias may not move along that.
    let is_free =
        |&axis: &usize| tile[axis] == 1 && whole[axis] > 1 && (axis < n || bias.is_none());
    let batch = (0..k).filter(is_free).max_by_key(|&axis| whole[axis]);
    batch.iter().for_each(|&axis| tile[axis] = MOST_BATCHES);

    let (mut shapes, mut steps) = (Vec::new(), Vec::new());
    for ranges in tiles(&whole, &tile) {
        let mut one = ranges.clone();
        batch.iter().for_each(|&axis| one[axis].end = one[axis].start + 1);
        let matrix = |operand: &Operand, axes| operand.matrix(&one, axes, batch);
        let factor = |operand, [down, along]: [usize; 2]| {
            let transposed =
                || Some(Matrix { is_transposed: true, ..matrix(operand, [along, down])? });
            matrix(operand, [down, along]).or_else(transposed)
        };
        // A row-major result is the transpose of a column-major one, so its factors swap.
        let ([down, along], [a, b]) = match matrix(&result, [n, m]) {
            Some(_) => ([n, m], [&right, &left]),
            None => ([m, n], [&left, &right]),
        };
        let shape = Shape {
            matrices: [
                factor(a, [down, k])?,
                factor(b, [k, along])?,
                matrix(&addend, [down, along])?,
                matrix(&result, [down, along])?,
            ],
            batches: batch.map_or(1, |axis| ranges[axis].len()),
            epilogue,
            bias_alignment: bias.as_ref().map(|bias| bias.aligned(bias.start(&ranges))),
        };
        let routine = shapes.iter().position(|known| *known == shape).unwrap_or_else(|| {
            shapes.push(shape);
            shapes.len() - 1
        });
        let placed = |operand: &Operand| (operand.clone(), operand.start(&ranges));
        let (matrices, bias) = ([a, b, &addend, &result].map(placed), bias.as_ref().map(placed));
        steps.push(Step { routine, matrices, bias });
    }
    Some((shapes, steps))
}

pub(super) fn prepare(backend: &CudaBackend, job: &Job) -> Result<PreparedJob> {
    let (linear, _) = epilogue(job).ok_or_else(|| unsupported("this epilogue of a product"))?;
    // Rows or columns that overlap, as broadcast ones do, become a batch.
    let sides = [[LONGEST_SIDE; 2], [1, LONGEST_SIDE], [LONGEST_SIDE, 1]];
    let (shapes, steps) = (sides.into_iter().find_map(|sides| calls(job, sides)))
        .ok_or_else(|| unsupported("a product of matrices with these strides"))?;
    let blas = backend.blas.get(&backend.stream)?;
    let product = Product {
        queue: Upload::default().into_queue(&backend.stream)?,
        routines: shapes.iter().map(|shape| Routine::new(&blas, shape)).collect::<Result<_>>()?,
        steps,
        factors: [linear.scale, if linear.addend.is_some() { 1.0 } else { 0.0 }],
    };
    Ok(PreparedJob::new(job, "cublasLtMatmul".into(), product))
}

impl FusedKernel for Product {
    fn run(&mut self, call: FusedCall<'_, '_>) -> Result<()> {
        let tensors = super::addresses(&self.queue, call)?;
        let address = |(operand, start): &(Operand, usize)| {
            tensors[usize::from(operand.is_output)][operand.tensor] + *start as u64
        };
        for step in &self.steps {
            let (matrices, bias) =
                (step.matrices.each_ref().map(address), step.bias.as_ref().map(address));
            // SAFETY: the shape describes part of the job's accesses, which attn-api has checked
            // against these tensors, and the queue has found them to be this stream's.
            unsafe { self.routines[step.routine].run(self.factors, matrices, bias) }?;
        }
        Ok(())
    }
}
