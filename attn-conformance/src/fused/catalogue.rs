//! The jobs. Each takes its sizes, none of which may be 0.

use attn_api::backend::fusion::{Access, Activation, Draft, Program, Reduction, Step};
use attn_api::ir::BinaryOp::{self, Add, Div, Mul, Sub};
use attn_api::ir::{NodeId, Scalar, Type, UnaryOp};
use attn_api::{DType, Layout};

use super::FusedCase;

/// A case in the making. Tensors grow to hold their accesses.
#[derive(Default)]
struct Sketch {
    shape: Vec<usize>,
    program: Program,
    parameters: Vec<Scalar>,
    reads: Vec<Access>,
    writes: Vec<Access>,
    /// The type and length of each input, and of each output.
    tensors: [Vec<(DType, usize)>; 2],
}

/// Where an access goes: its offset and strides.
type Walk<'a> = (usize, &'a [usize]);

impl Sketch {
    fn new(shape: &[usize]) -> Self {
        Self { shape: shape.into(), ..Self::default() }
    }

    fn push(&mut self, step: Step) -> NodeId {
        self.program.push(step).expect("the cases are well typed")
    }

    fn binary(&mut self, op: BinaryOp, a: NodeId, b: NodeId) -> NodeId {
        self.push(Step::Binary(op, a, b))
    }

    fn with(&mut self, op: BinaryOp, a: NodeId, parameter: f32) -> NodeId {
        self.parameters.push(Scalar::F32(parameter));
        let b = self.push(Step::Parameter(self.parameters.len() - 1, Type::F32));
        self.binary(op, a, b)
    }

    fn mean(&mut self, a: NodeId, count: usize) -> NodeId {
        let sum = self.push(Step::Reduce(Reduction::Sum, a));
        self.with(Div, sum, count as f32)
    }

    /// An access to a new tensor of this type, or with no type to the latest.
    fn access(
        &mut self,
        side: usize,
        dtype: Option<DType>,
        walk: Walk<'_>,
        depth: (usize, usize),
    ) -> Access {
        let tensors = &mut self.tensors[side];
        tensors.extend(dtype.map(|dtype| (dtype, 0)));
        let axes = self.shape.iter().copied().zip(walk.1.iter().copied()).chain([depth]);
        let last = walk.0 + axes.map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        let tensor = tensors.len() - 1;
        tensors[tensor].1 = tensors[tensor].1.max(last + 4);
        Access::new(tensor, walk.0, walk.1).with_depth(depth.0, depth.1)
    }

    fn read(&mut self, dtype: impl Into<Option<DType>>, walk: Walk<'_>) -> NodeId {
        let dtype = dtype.into();
        let access = self.access(0, dtype, walk, (1, 0));
        self.reads.push(access);
        let ty = match dtype {
            Some(DType::I32 | DType::I64) => Type::I32,
            Some(DType::Bool) => Type::Bool,
            _ => Type::F32,
        };
        self.push(Step::Read(self.reads.len() - 1, ty))
    }

    fn gather(
        &mut self,
        dtype: DType,
        strides: &[usize],
        depth: (usize, usize),
        index: NodeId,
    ) -> NodeId {
        let table = self.access(0, Some(dtype), (0, strides), depth);
        self.reads.push(table);
        self.push(Step::Gather(self.reads.len() - 1, index))
    }

    fn write(&mut self, dtype: impl Into<Option<DType>>, walk: Walk<'_>, value: NodeId) {
        let access = self.access(1, dtype.into(), walk, (1, 0));
        self.writes.push(access);
        self.program.write(value).expect("the cases are well typed");
    }

    /// `x` over its root mean square, after its mean is taken off if it `centres`.
    fn normalised(&mut self, mut x: NodeId, count: usize, centres: bool) -> NodeId {
        if centres {
            let mean = self.mean(x, count);
            x = self.binary(Sub, x, mean);
        }
        let square = self.binary(Mul, x, x);
        let variance = self.mean(square, count);
        let variance = self.with(Add, variance, 1e-5);
        let deviation = self.push(Step::Unary(UnaryOp::Sqrt, variance));
        self.binary(Div, x, deviation)
    }

    /// The last `fixed` axes follow no batch size or length.
    fn finish(
        self,
        name: &str,
        dtype: DType,
        fixed: usize,
        kind: impl FnOnce(Draft) -> Draft,
    ) -> FusedCase {
        let varying = (0..self.shape.len()).rev().map(|back| (back >= fixed).then_some(1));
        let draft = Draft::new(self.program, &self.shape).reads(self.reads).writes(self.writes);
        let flat = |&(dtype, len): &(DType, usize)| Layout::new(dtype, &[len]).expect("it is flat");
        FusedCase {
            name: format!("{name} {dtype} {:?}", self.shape),
            draft: kind(draft.parameters(self.parameters).varying(varying)),
            tensors: self.tensors.iter().flatten().map(flat).collect(),
            inputs: self.tensors[0].len(),
            has_nans: false,
        }
    }
}

impl FusedCase {
    /// A plain copy, or one that `transposes`.
    pub fn copy(dtype: DType, [rows, columns]: [usize; 2], transposes: bool) -> Self {
        let mut s = Sketch::new(&[rows, columns]);
        let x = s.read(dtype, (0, &if transposes { [1, rows] } else { [columns, 1] }));
        s.write(dtype, (0, &[columns, 1]), x);
        s.finish(if transposes { "transpose" } else { "copy" }, dtype, 0, |draft| draft)
    }

    /// `gelu(x + bias) * 0.5 + residual`.
    pub fn chain(dtype: DType, [rows, columns]: [usize; 2]) -> Self {
        let (mut s, whole) = (Sketch::new(&[rows, columns]), (0, &[columns, 1][..]));
        let [x, bias, residual] = [whole, (0, &[0, 1]), whole].map(|walk| s.read(dtype, walk));
        let x = s.binary(Add, x, bias);
        let x = s.push(Step::Activate(Activation::Gelu, x));
        let x = s.with(Mul, x, 0.5);
        let x = s.binary(Add, x, residual);
        s.write(dtype, whole, x);
        s.finish("chain", dtype, 0, |draft| draft)
    }

    /// SwiGLU's `silu(gate) * up`, of two tensors or of the halves of one that is `stacked`.
    pub fn gate(dtype: DType, [rows, columns]: [usize; 2], stacked: bool) -> Self {
        let (mut s, whole) = (Sketch::new(&[rows, columns]), [columns, 1]);
        let gate = s.read(dtype, (0, &whole));
        let up = if stacked {
            s.read(None, (rows * columns, &whole))
        } else {
            s.read(dtype, (0, &whole))
        };
        let gate = s.push(Step::Activate(Activation::Silu, gate));
        let x = s.binary(Mul, gate, up);
        s.write(dtype, (0, &whole), x);
        s.finish("gate", dtype, 1, |draft| draft)
    }

    /// Every type, positions and a gather for each point, into outputs with gaps.
    pub fn medley(dtype: DType, [rows, columns]: [usize; 2], offset: usize) -> Self {
        let (mut s, whole) = (Sketch::new(&[2, rows, columns]), (offset, &[0, columns, 1][..]));
        let [x, flag, long, int] =
            [DType::F32, DType::Bool, DType::I64, DType::I32].map(|t| s.read(t, whole));
        let found = s.gather(dtype, &[1, 0, 0], (700, 2), long);
        s.reads.push(Access::position(3, &[7, 5, 1]));
        let position = s.push(Step::Read(s.reads.len() - 1, Type::I32));
        let rounded = s.push(Step::Round(DType::BF16, x));
        let mut sum = s.push(Step::Select(flag, rounded, found));
        for step in [
            Step::Round(DType::F16, x),
            Step::Unary(UnaryOp::Tanh, x),
            Step::Activate(Activation::Relu, x),
            Step::Activate(Activation::GeluTanh, x),
        ] {
            let term = s.push(step);
            sum = s.binary(Add, sum, term);
        }
        let (count, line) = (s.binary(Add, int, position), columns + 8);
        s.write(dtype, (offset, &[rows * line, line, 1]), sum);
        s.write(DType::I32, (0, &[1, 2 * columns, 2]), count);
        s.finish("medley", dtype, 0, |draft| draft)
    }

    /// RoPE on `[batch, length, heads, 2 * half]`, turning neighbours or the two halves together.
    pub fn rope(dtype: DType, shape: [usize; 4], neighbours: bool) -> Self {
        let ([_, length, heads, half], mut s) = (shape, Sketch::new(&shape));
        let (step, second) = if neighbours { (2, 1) } else { (1, half) };
        let strides = [length * heads * 2 * half, heads * 2 * half, 2 * half, step];
        let (a, b) = (s.read(dtype, (0, &strides)), s.read(None, (second, &strides)));
        let [cos, sin] = [(); 2].map(|()| s.read(dtype, (0, &[0, half, 0, 1])));
        let [ac, bs, bc, as_] =
            [(a, cos), (b, sin), (b, cos), (a, sin)].map(|(x, y)| s.binary(Mul, x, y));
        let (first, other) = (s.binary(Sub, ac, bs), s.binary(Add, bc, as_));
        s.write(dtype, (0, &strides), first);
        s.write(None, (second, &strides), other);
        s.finish(if neighbours { "rope of neighbours" } else { "rope" }, dtype, 2, |draft| draft)
    }

    /// Softmax over a length.
    pub fn softmax(dtype: DType, [rows, columns]: [usize; 2]) -> Self {
        let (mut s, whole) = (Sketch::new(&[rows, columns]), (0, &[columns, 1][..]));
        let x = s.read(dtype, whole);
        let largest = s.push(Step::Reduce(Reduction::Max, x));
        let x = s.binary(Sub, x, largest);
        let x = s.push(Step::Unary(UnaryOp::Exp, x));
        let sum = s.push(Step::Reduce(Reduction::Sum, x));
        let x = s.binary(Div, x, sum);
        s.write(dtype, whole, x);
        s.finish("softmax", dtype, 0, |draft| draft.rows(1))
    }

    /// LayerNorm if it `centres`, and RMSNorm if not. A `residual` sum is an output too.
    pub fn norm(dtype: DType, [rows, columns]: [usize; 2], centres: bool, residual: bool) -> Self {
        let (mut s, whole) = (Sketch::new(&[rows, columns]), (0, &[columns, 1][..]));
        let mut x = s.read(dtype, whole);
        if residual {
            let other = s.read(dtype, whole);
            x = s.binary(Add, x, other);
            s.write(dtype, whole, x);
        }
        x = s.normalised(x, columns, centres);
        for op in [Mul].into_iter().chain(centres.then_some(Add)) {
            let weight = s.read(dtype, (0, &[0, 1]));
            x = s.binary(op, x, weight);
        }
        s.write(dtype, whole, x);
        let name = [["rms norm", "add, rms norm"], ["layer norm", "add, layer norm"]];
        s.finish(name[centres as usize][residual as usize], dtype, 1, |draft| draft.rows(1))
    }

    /// GroupNorm on `[batch, groups, channels of a group, pixels]`.
    pub fn group_norm(dtype: DType, shape: [usize; 4]) -> Self {
        let ([_, groups, channels, pixels], mut s) = (shape, Sketch::new(&shape));
        let whole = [groups * channels * pixels, channels * pixels, pixels, 1];
        let x = s.read(dtype, (0, &whole));
        let mut x = s.normalised(x, channels * pixels, true);
        for op in [Mul, Add] {
            let weight = s.read(dtype, (0, &[0, channels, 1, 0]));
            x = s.binary(op, x, weight);
        }
        s.write(dtype, (0, &whole), x);
        s.finish("group norm", dtype, 0, |draft| draft.rows(2))
    }

    /// The mean and the largest over the positions of `[batch, length, features]`.
    pub fn pool(dtype: DType, [batch, length, features]: [usize; 3]) -> Self {
        let mut s = Sketch::new(&[batch, features, length]);
        let x = s.read(dtype, (0, &[length * features, 1, features]));
        for value in [s.mean(x, length), s.push(Step::Reduce(Reduction::Max, x))] {
            s.write(dtype, (0, &[features, 1, 0]), value);
        }
        s.finish("pool", dtype, 0, |draft| draft.rows(1))
    }

    /// Rows of a table of `entries`, normalised.
    pub fn embedding(dtype: DType, [rows, columns]: [usize; 2], entries: usize) -> Self {
        let mut s = Sketch::new(&[rows, columns]);
        let index = s.read(DType::I64, (0, &[1, 0]));
        let x = s.gather(dtype, &[0, 1], (entries, columns), index);
        let x = s.normalised(x, columns, true);
        s.write(dtype, (0, &[columns, 1]), x);
        s.finish("embedding", dtype, 1, |draft| draft.rows(1))
    }

    /// A product of `[batches, m, n, k]`. Each factor is stored `along_depth` or across it. Its
    /// epilogue takes so many `addends` of a bias and a whole tensor, and then the activation.
    pub fn product(
        dtype: DType,
        [batches, m, n, k]: [usize; 4],
        along_depth: [bool; 2],
        addends: usize,
        activation: Option<Activation>,
    ) -> Self {
        let (mut s, whole) = (Sketch::new(&[batches, m, n]), (0, &[m * n, n, 1][..]));
        let steps = |is_along: bool, side: usize| if is_along { (k, 1) } else { (1, side) };
        let ((row, left), (column, right)) = (steps(along_depth[0], m), steps(along_depth[1], n));
        let left = s.access(0, Some(dtype), (0, &[m * k, row, 0]), (k, left));
        let right = s.access(0, Some(dtype), (0, &[n * k, 0, column]), (k, right));
        let x = s.push(Step::Product);
        let mut x = s.with(Mul, x, (k as f32).sqrt().recip());
        for walk in [(0, &[0, 0, 1][..]), whole].into_iter().take(addends) {
            let addend = s.read(dtype, walk);
            x = s.binary(Add, x, addend);
        }
        let x = activation.map_or(x, |activation| s.push(Step::Activate(activation, x)));
        s.write(dtype, whole, x);
        let name =
            format!("product of depth {k} {along_depth:?}, {addends} addends, {activation:?}");
        s.finish(&name, dtype, 0, |draft| draft.factors(left, right))
    }
}
