//! Decides when each node of a program is computed, and which register holds it.

use attn_api::Result;
use attn_api::ir::{BinaryOp, Coord, NodeId, Op, Program, UnaryOp, Varies};

use crate::backend::unsupported;
use crate::simd::Simd;

/// How one node is computed.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) varies: Varies,
    pub(super) register: usize,
    /// Its one vector is repeated along the keys, for a reader that varies with them.
    pub(super) is_spread: bool,
    /// For a load that walks one axis with the key and is otherwise fixed in a row: that axis.
    pub(super) key_axis: Option<usize>,
}

/// The part of an interpreter that depends only on the program's nodes.
pub(crate) struct Compiled {
    pub(super) steps: Vec<Step>,
    pub(super) registers: usize,
}

impl Compiled {
    pub(crate) fn new(program: &Program) -> Result<Self> {
        let (nodes, varies) = (program.nodes(), program.variation());
        if let Some(node) = nodes.iter().find(|node| !is_known(node.op())) {
            return Err(unsupported(format!("the operation {:?}", node.op())));
        }
        let is_long = |index: usize| matches!(varies[index], Varies::ByKey | Varies::ByScore);
        let key_axis = |op| {
            let Op::Load { index, .. } = op else { return None };
            let mut long = (0..4).filter(|&axis| is_long(index[axis].index()));
            let axis = long.next().filter(|_| long.next().is_none())?;
            (nodes[index[axis].index()].op() == Op::Coord(Coord::Kv)).then_some(axis)
        };

        let mut steps: Vec<Step> = Vec::with_capacity(nodes.len());
        let mut last_readers = vec![usize::MAX; nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            let key_axis = key_axis(node.op());
            for input in node.op().inputs().map(NodeId::index) {
                last_readers[input] = index;
                steps[input].is_spread |= is_long(index) && key_axis.is_none() && !is_long(input);
            }
            // A fixed value is read at any step, and the result at every step.
            let is_spread =
                varies[index] == Varies::Never || index + 1 == nodes.len() && !is_long(index);
            steps.push(Step { varies: varies[index], register: 0, is_spread, key_axis });
        }

        // Values that last for one line share registers, so that they stay in the level-1 cache.
        let is_brief = |index: usize| matches!(varies[index], Varies::ByRow | Varies::ByScore);
        let (mut registers, mut free) = (0, Vec::new());
        for (index, node) in nodes.iter().enumerate() {
            let reused = if is_brief(index) { free.pop() } else { None };
            steps[index].register = reused.unwrap_or(registers);
            registers += usize::from(reused.is_none());
            for input in node.op().inputs().map(NodeId::index) {
                if is_brief(input) && last_readers[input] == index {
                    last_readers[input] = usize::MAX;
                    free.push(steps[input].register);
                }
            }
        }
        Ok(Self { steps, registers })
    }

    /// The vectors of memory that an interpreter needs for tiles of `keys` keys: the registers and
    /// one more for staging, each with room for a whole last square of a transposition.
    pub(crate) fn vectors<S: Simd>(&self, keys: usize) -> usize {
        (self.registers + 1) * (keys + S::LANES)
    }
}

fn is_known(op: Op) -> bool {
    use {BinaryOp::*, Coord::*, UnaryOp::*};
    matches!(
        op,
        Op::Score
            | Op::Coord(Batch | Head | KvHead | Q | Row | Kv | QLen | KvLen)
            | Op::Constant(_)
            | Op::Parameter(_)
            | Op::Table { .. }
            | Op::Load { .. }
            | Op::Unary(Neg | Abs | Not | Exp | Ln | Tanh | Erf | Sqrt | Floor | ToF32 | ToI32, _)
            | Op::Binary(Add | Sub | Mul | Div | Rem | Min | Max, ..)
            | Op::Binary(And | Or | Xor | Shl | Shr | Lt | Le | Eq | Ne, ..)
            | Op::Select { .. }
    )
}
