//! Masks and score changes as candle operations.
//!
//! Each node is a tensor that broadcasts to one sequence's `[Hq, Lq, Lk]`: f32, i64 for an integer,
//! or u8 for a truth value. Operations that candle lacks, and all that they read, run on the host.

use attn_api::backend::{Problem, Sequence};
use attn_api::ir::{BinaryOp, Coord, Node, NodeId, Op, Point, Program, Scalar, Type, UnaryOp};
use candle_core::{DType, Device, Result, Tensor};

use super::unsupported;

/// One sequence's scaled scores, and what else an expression can read.
pub(super) struct Scores<'a> {
    pub(super) problem: &'a Problem,
    pub(super) sequence: Sequence,
    pub(super) tensors: &'a [Tensor],
    pub(super) scaled: Tensor,
}

pub(super) struct Expression {
    program: Program,
    on_host: Vec<bool>,
    /// The last node that reads each one, after which its memory is given back.
    last_reader: Vec<usize>,
}

impl Expression {
    pub(super) fn new(program: &Program) -> attn_api::Result<Self> {
        let nodes = program.nodes();
        // For each node that the host must compute, the operation that makes it so.
        let mut forced: Vec<Option<String>> = vec![None; nodes.len()];
        let mut last_reader = vec![0; nodes.len()];
        for (index, node) in nodes.iter().enumerate().rev() {
            forced[index] = forced[index].take().or(missing_from_candle(node, nodes)?);
            if let (Some(op), Op::Score | Op::Load { .. }) = (&forced[index], node.op()) {
                return Err(unsupported(format!("{op} of a score or of a tensor's values")));
            }
            for input in node.op().inputs().map(NodeId::index) {
                last_reader[input] = last_reader[input].max(index);
                forced[input] = forced[input].take().or(forced[index].clone());
            }
        }
        let is_leaf = |node: &Node| node.op() != Op::Score && node.op().inputs().next().is_none();
        let on_host = nodes.iter().zip(forced).map(|(node, op)| is_leaf(node) || op.is_some());
        Ok(Self { program: program.clone(), on_host: on_host.collect(), last_reader })
    }

    pub(super) fn evaluate(&self, at: &Scores<'_>) -> Result<Tensor> {
        let nodes = self.program.nodes();
        let mut grids: Vec<Option<Grid>> = nodes.iter().map(|_| None).collect();
        let mut tensors: Vec<Option<Tensor>> = vec![None; nodes.len()];
        let tensor = |grids: &[Option<Grid>], tensors: &[Option<Tensor>], index: usize| match (
            &grids[index],
            &tensors[index],
        ) {
            (Some(grid), _) => grid.upload(at.scaled.device()),
            (_, tensor) => Ok(tensor.clone().expect("kept until its last reader")),
        };
        for (index, node) in nodes.iter().enumerate() {
            let inputs: Vec<usize> = node.op().inputs().map(NodeId::index).collect();
            if self.on_host[index] {
                let inputs: Vec<&Grid> = inputs.iter().flat_map(|&input| &grids[input]).collect();
                grids[index] = Some(self.host_node(node, &inputs, at));
            } else {
                let inputs = inputs.iter().map(|&input| tensor(&grids, &tensors, input));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                tensors[index] = Some(self.device_node(node, &inputs, at)?);
            }
            for input in inputs.into_iter().filter(|&input| self.last_reader[input] == index) {
                (grids[input], tensors[input]) = (None, None);
            }
        }
        tensor(&grids, &tensors, nodes.len() - 1)
    }

    fn host_node(&self, node: &Node, inputs: &[&Grid], at: &Scores<'_>) -> Grid {
        let shape = match node.op() {
            Op::Coord(Coord::Head | Coord::KvHead) => [at.problem.q_heads(), 1, 1],
            Op::Coord(Coord::Q | Coord::Row) => [1, at.sequence.q_len(), 1],
            Op::Coord(Coord::Kv) => [1, 1, at.sequence.kv_len()],
            _ => [0, 1, 2].map(|axis| inputs.iter().map(|g| g.shape[axis]).max().unwrap_or(1)),
        };
        Grid::from_fn(node.ty(), shape, |index @ [head, row, key]| {
            let input = |which: usize| inputs[which].get(index);
            match node.op() {
                Op::Coord(coord) => {
                    Scalar::I32(Point::new(at.problem, at.sequence, head, row, key).get(coord))
                }
                Op::Constant(value) => value,
                Op::Parameter(parameter) => self.program.parameters()[parameter],
                Op::Table { table, .. } => {
                    let words = self.program.tables()[table].words();
                    let entry = input(0).to_bits().cast_signed().max(0) as usize;
                    Scalar::from_bits(node.ty(), words[entry.min(words.len() - 1)])
                }
                Op::Unary(op, _) => op.apply(input(0)),
                Op::Binary(op, ..) => op.apply(input(0), input(1)),
                Op::Select { .. } => input(if input(0) == Scalar::Bool(true) { 1 } else { 2 }),
                op => unreachable!("{op:?} was refused"),
            }
        })
    }

    fn device_node(&self, node: &Node, inputs: &[Tensor], at: &Scores<'_>) -> Result<Tensor> {
        match node.op() {
            Op::Score => Ok(at.scaled.clone()),
            Op::Table { table, .. } => {
                let words = self.program.tables()[table].words();
                gather(&upload(node.ty(), words, at.scaled.device())?, inputs)
            }
            Op::Load { tensor, .. } => {
                let tensor = &at.tensors[tensor];
                let values = match node.ty() {
                    Type::F32 => tensor.to_dtype(DType::F32)?,
                    Type::I32 => wrap(tensor.to_dtype(DType::I64)?)?,
                    Type::Bool => tensor.ne(0_u8)?,
                };
                gather(&values, inputs)
            }
            Op::Unary(op, _) => unary(op, &inputs[0]),
            Op::Binary(op, ..) => binary(op, &inputs[0], &inputs[1]),
            Op::Select { .. } => select(&inputs[0], &inputs[1], &inputs[2]),
            op => unreachable!("{op:?} runs on the host"),
        }
    }
}

/// The operation's name, if only the host can compute it.
fn missing_from_candle(node: &Node, nodes: &[Node]) -> attn_api::Result<Option<String>> {
    use {BinaryOp::*, UnaryOp::*};
    let is_integer = node.ty() == Type::I32;
    Ok(match node.op() {
        Op::Unary(Not, _) if is_integer => Some("the integer operation `Not`".into()),
        Op::Unary(ToI32, input) if nodes[input.index()].ty() == Type::F32 => {
            Some("`to_i32`".into())
        }
        Op::Binary(op @ (Div | Rem | And | Or | Xor | Shl | Shr), ..) if is_integer => {
            Some(format!("the integer operation `{op:?}`"))
        }
        Op::Unary(Neg | Abs | Not | Exp | Ln | Tanh | Erf | Sqrt | Floor | ToF32 | ToI32, _)
        | Op::Binary(Add | Sub | Mul | Div | Min | Max | And | Or | Xor | Lt | Le | Eq | Ne, ..)
        | Op::Coord(Coord::Batch | Coord::Head | Coord::KvHead | Coord::Q | Coord::Row)
        | Op::Coord(Coord::Kv | Coord::QLen | Coord::KvLen)
        | Op::Score
        | Op::Constant(_)
        | Op::Parameter(_)
        | Op::Table { .. }
        | Op::Load { .. }
        | Op::Select { .. } => None,
        op => return Err(unsupported(format!("the operation {op:?}"))),
    })
}

fn unary(op: UnaryOp, a: &Tensor) -> Result<Tensor> {
    let negated = || a.zeros_like()? - a;
    match op {
        UnaryOp::Neg if a.dtype().is_int() => wrap(negated()?),
        UnaryOp::Abs if a.dtype().is_int() => wrap(a.maximum(&negated()?)?),
        UnaryOp::Neg => a.neg(),
        UnaryOp::Abs => a.abs(),
        UnaryOp::Not => a.eq(0_u8),
        UnaryOp::Exp => a.exp(),
        UnaryOp::Ln => a.log(),
        UnaryOp::Tanh => a.tanh(),
        UnaryOp::Erf => a.erf(),
        UnaryOp::Sqrt => a.sqrt(),
        UnaryOp::Floor => a.floor(),
        UnaryOp::ToF32 => a.to_dtype(DType::F32),
        UnaryOp::ToI32 => a.to_dtype(DType::I64),
        _ => unreachable!("{op:?} was refused"),
    }
}

fn binary(op: BinaryOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let wrapped = |result: Tensor| if a.dtype().is_int() { wrap(result) } else { Ok(result) };
    // `a` where it wins or is NaN. A NaN in `b` fails the comparison, and so is picked too.
    let pick = |a_wins: Tensor| select(&a_wins.broadcast_maximum(&a.ne(a)?)?, a, b);
    match op {
        BinaryOp::Add => wrapped(a.broadcast_add(b)?),
        BinaryOp::Sub => wrapped(a.broadcast_sub(b)?),
        BinaryOp::Mul => wrapped(a.broadcast_mul(b)?),
        BinaryOp::Div => a.broadcast_div(b),
        BinaryOp::Min => pick(a.broadcast_le(b)?),
        BinaryOp::Max => pick(a.broadcast_ge(b)?),
        BinaryOp::And => a.broadcast_minimum(b),
        BinaryOp::Or => a.broadcast_maximum(b),
        BinaryOp::Lt => a.broadcast_lt(b),
        BinaryOp::Le => a.broadcast_le(b),
        BinaryOp::Eq => a.broadcast_eq(b),
        BinaryOp::Ne | BinaryOp::Xor => a.broadcast_ne(b),
        _ => unreachable!("{op:?} runs on the host"),
    }
}

/// `where_cond`, with broadcasting.
pub(super) fn select(condition: &Tensor, then: &Tensor, otherwise: &Tensor) -> Result<Tensor> {
    let shape = condition.shape().broadcast_shape_binary_op(then.shape(), "select")?;
    let shape = shape.broadcast_shape_binary_op(otherwise.shape(), "select")?;
    let spread = |tensor: &Tensor| tensor.broadcast_as(&shape);
    spread(condition)?.where_cond(&spread(then)?, &spread(otherwise)?)
}

/// Wraps i64 values into the range of an i32.
fn wrap(values: Tensor) -> Result<Tensor> {
    let period = Tensor::new(1_i64 << 32, values.device())?;
    let rest = (&values - values.broadcast_div(&period)?.broadcast_mul(&period)?)?;
    let above = rest.gt(i64::from(i32::MAX))?.to_dtype(DType::I64)?;
    let below = rest.lt(i64::from(i32::MIN))?.to_dtype(DType::I64)?;
    rest + (below - above)?.broadcast_mul(&period)?
}

/// The elements of `values` at one clamped index for each axis.
fn gather(values: &Tensor, indices: &[Tensor]) -> Result<Tensor> {
    let mut position = Tensor::new(0_i64, values.device())?;
    for (index, &size) in indices.iter().zip(values.dims()).filter(|&(_, &size)| size > 1) {
        let step = Tensor::new(size as i64, values.device())?;
        let index = index.clamp(0_i64, size as i64 - 1)?;
        position = position.broadcast_mul(&step)?.broadcast_add(&index)?;
    }
    let values = values.contiguous()?.flatten_all()?;
    values.index_select(&position.flatten_all()?, 0)?.reshape(position.shape())
}

fn upload(ty: Type, words: &[u32], device: &Device) -> Result<Tensor> {
    let words = words.iter().copied();
    match ty {
        Type::F32 => Tensor::from_iter(words.map(f32::from_bits), device),
        Type::I32 => Tensor::from_iter(words.map(|word| i64::from(word.cast_signed())), device),
        Type::Bool => Tensor::from_iter(words.map(|word| u8::from(word != 0)), device),
    }
}

/// A node's values on the host. An axis that they do not change along has size 1.
struct Grid {
    ty: Type,
    shape: [usize; 3],
    words: Vec<u32>,
}

impl Grid {
    fn from_fn(ty: Type, shape: [usize; 3], value: impl Fn([usize; 3]) -> Scalar) -> Self {
        let [heads, rows, keys] = shape;
        let mut words = Vec::with_capacity(heads * rows * keys);
        for row in 0..heads * rows {
            words.extend((0..keys).map(|key| value([row / rows, row % rows, key]).to_bits()));
        }
        Self { ty, shape, words }
    }

    fn get(&self, index: [usize; 3]) -> Scalar {
        let axes = self.shape.into_iter().zip(index);
        let position = axes.fold(0, |position, (size, at)| position * size + at.min(size - 1));
        Scalar::from_bits(self.ty, self.words[position])
    }

    fn upload(&self, device: &Device) -> Result<Tensor> {
        upload(self.ty, &self.words, device)?.reshape(&self.shape)
    }
}
