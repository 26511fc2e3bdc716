//! Decides when each step of a program is computed, and which register holds it.

use std::fmt::Write;
use std::sync::Arc;

use attn_api::Result;
use attn_api::backend::fusion::{Activation, Job, Kind, Level, Reduction, Step};
use attn_api::ir::NodeId;

use super::arithmetic::{Arithmetic, pair_up};
use super::machine::{MAX_ROWS, REGISTER_WORDS};
use crate::backend::unsupported;

#[derive(Clone, Copy, Debug)]
pub(super) enum Instruction {
    /// Computes a step at each point of the tile.
    Compute { step: usize, register: usize },
    /// Repeats each row's value of a step along the row.
    Spread { step: usize, register: usize },
    /// Adds the tile to a reduction.
    Fold { step: usize },
    /// Makes one of the job's writes.
    Store { write: usize },
}

/// One walk along a tile's rows.
#[derive(Debug, Default)]
pub(super) struct Pass {
    /// The steps with one value a row that are computed first.
    pub(super) row_steps: Vec<usize>,
    pub(super) instructions: Vec<Instruction>,
}

/// How each step is computed.
pub(super) struct Steps {
    pub(super) levels: Vec<Level>,
    pub(super) arithmetic: Vec<Option<Arithmetic>>,
    /// Whether only arithmetic reads it, so that its rows may stay apart in a tensor.
    pub(super) may_have_gaps: Vec<bool>,
}

impl Steps {
    fn new(job: &Job) -> Self {
        let (program, levels) = (job.program(), job.levels());
        let (arithmetic, mut may_have_gaps) = (pair_up(job, &levels), vec![true; levels.len()]);
        let others = program.steps().iter().zip(&arithmetic).filter(|(_, own)| own.is_none());
        for read in others.flat_map(|(step, _)| step.inputs()).chain(program.results().to_vec()) {
            may_have_gaps[read.index()] = false;
        }
        Self { levels, arithmetic, may_have_gaps }
    }
}

/// The part of a kernel that depends only on the job's signature.
pub(super) struct Schedule {
    pub(super) steps: Steps,
    /// For tiles that fit a register: values last from pass to pass.
    pub(super) held: Vec<Pass>,
    /// For longer rows: each pass computes what it needs again, piece by piece.
    pub(super) streamed: Vec<Pass>,
    pub(super) registers: usize,
    pub(super) listing: Arc<str>,
}

impl Schedule {
    pub(super) fn new(job: &Job) -> Result<Self> {
        let steps = job.program().steps();
        if let Some(step) = steps.iter().find(|&&step| !is_known(step)) {
            return Err(unsupported(format!("the step {step:?}")));
        }
        let steps = Steps::new(job);
        let (mut held, mut streamed) = (passes(job, &steps, true), passes(job, &steps, false));
        let registers = streamed.chunks_mut(1).chain([&mut held[..]]);
        let registers = registers.map(|passes| allocate(job, &steps, passes)).max().unwrap_or(0);
        let listing = list(job, &steps, &held).into();
        Ok(Self { steps, held, streamed, registers, listing })
    }

    /// A machine's memory: the registers, two more for staging, and each step's values by row.
    pub(super) fn words(&self) -> usize {
        (self.registers + 2) * REGISTER_WORDS + self.steps.levels.len() * MAX_ROWS
    }
}

fn is_known(step: Step) -> bool {
    use Activation::{Gelu, GeluTanh, Relu, Silu};
    use Step::*;
    matches!(
        step,
        Read(..)
            | Gather(..)
            | Product
            | Constant(_)
            | Parameter(..)
            | Unary(..)
            | Binary(..)
            | Select(..)
            | Round(..)
            | Activate(Relu | Gelu | GeluTanh | Silu, _)
            | Reduce(Reduction::Sum | Reduction::Max, _)
    )
}

/// The steps whose values at each point an instruction reads.
fn operands(job: &Job, steps: &Steps, instruction: Instruction) -> Vec<usize> {
    let inputs = |step: usize| job.program().steps()[step].inputs().map(NodeId::index);
    let varies = |step: &usize| steps.levels[*step] == Level::Point;
    match instruction {
        Instruction::Compute { step, .. } => {
            match (steps.arithmetic[step], job.program().steps()[step]) {
                (Some(arithmetic), _) => arithmetic.operands.into_iter().filter(varies).collect(),
                (_, Step::Gather(..)) => inputs(step).filter(varies).collect(),
                _ => inputs(step).collect(),
            }
        }
        Instruction::Spread { .. } => Vec::new(),
        Instruction::Fold { step } => inputs(step).collect(),
        Instruction::Store { write } => vec![job.program().results()[write].index()],
    }
}

pub(super) fn is_row_write(job: &Job, write: usize) -> bool {
    job.kind() == Kind::Rows && job.is_per_row(&job.writes()[write])
}

fn passes(job: &Job, how: &Steps, holds: bool) -> Vec<Pass> {
    let levels = &how.levels;
    let (steps, stages) = (job.program().steps(), job.program().stages());
    let last = stages.iter().copied().max().unwrap_or(0);
    let is_reduction = |step: usize| matches!(steps[step], Step::Reduce(..));
    let mut is_there = vec![false; steps.len()];
    let pass = |stage: usize| {
        let folds =
            (0..steps.len()).filter(|&step| is_reduction(step) && stages[step] == stage + 1);
        let writes = (0..job.writes().len()).filter(|&write| {
            !is_row_write(job, write) && stages[job.program().results()[write].index()] == stage
        });
        let ends = folds.map(|step| Instruction::Fold { step });
        let ends: Vec<_> = ends.chain(writes.map(|write| Instruction::Store { write })).collect();
        if !holds {
            is_there.fill(false);
        }
        let mut open: Vec<usize> = ends.iter().flat_map(|&end| operands(job, how, end)).collect();
        let mut made = Vec::new();
        while let Some(step) = open.pop() {
            if !std::mem::replace(&mut is_there[step], true) {
                let instruction = match levels[step] {
                    Level::Point => Instruction::Compute { step, register: 0 },
                    _ => Instruction::Spread { step, register: 0 },
                };
                open.extend(operands(job, how, instruction));
                made.push((step, instruction));
            }
        }
        made.sort_by_key(|&(step, _)| step);
        let is_ready = |&step: &usize| levels[step] == Level::Row && stages[step] == stage;
        Pass {
            row_steps: (0..steps.len())
                .filter(|&step| !is_reduction(step))
                .filter(is_ready)
                .collect(),
            instructions: made
                .into_iter()
                .map(|(_, instruction)| instruction)
                .chain(ends)
                .collect(),
        }
    };
    (0..=last).map(pass).collect()
}

/// Gives each value a register that none of its operands has, and counts the registers.
fn allocate(job: &Job, how: &Steps, passes: &mut [Pass]) -> usize {
    let levels = &how.levels;
    let mut all: Vec<_> = passes.iter_mut().flat_map(|pass| &mut pass.instructions).collect();
    let (mut last_readers, mut homes) = (vec![usize::MAX; levels.len()], vec![0; levels.len()]);
    for (index, instruction) in all.iter().enumerate() {
        operands(job, how, **instruction).into_iter().for_each(|step| last_readers[step] = index);
    }
    let (mut registers, mut free) = (0, Vec::new());
    for (index, instruction) in all.iter_mut().enumerate() {
        if let Instruction::Compute { step, register } | Instruction::Spread { step, register } =
            instruction
        {
            *register = free.pop().unwrap_or(registers);
            registers = registers.max(*register + 1);
            homes[*step] = *register;
        }
        for step in operands(job, how, **instruction) {
            if last_readers[step] == index {
                last_readers[step] = usize::MAX;
                free.push(homes[step]);
            }
        }
    }
    registers
}

fn list(job: &Job, how: &Steps, passes: &[Pass]) -> String {
    let levels = &how.levels;
    let program = job.program();
    let value = |index: usize| {
        let step = program.steps()[index];
        let inputs: Vec<_> = step.inputs().map(|input| format!("v{}", input.index())).collect();
        let function = program.function(step).unwrap_or_else(|| match step {
            Step::Read(read, _) | Step::Gather(read, _) => match job.reads()[read].tensor() {
                Some(input) => format!("read{read}_{}", job.input_types()[input]),
                None => format!("position{read}"),
            },
            Step::Parameter(parameter, _) => format!("parameter{parameter}"),
            Step::Constant(constant) => format!("constant_{:#x}", constant.to_bits()),
            Step::Reduce(reduction, _) => format!("row_{reduction:?}").to_lowercase(),
            _ => "product".into(),
        });
        format!("v{index} = {function}({})", inputs.join(", "))
    };
    let store = |write: usize| {
        let dtype =
            job.writes()[write].tensor().map(|output| job.output_types()[output].to_string());
        format!("write{write}_{}(v{})", dtype.unwrap_or_default(), program.results()[write].index())
    };
    let uniform = (0..levels.len()).filter(|&step| levels[step] == Level::Uniform);
    let mut lines: Vec<_> = uniform.map(|step| ("once", value(step))).collect();
    for pass in passes {
        lines.extend(pass.row_steps.iter().map(|&step| ("row", value(step))));
        for &instruction in &pass.instructions {
            match instruction {
                Instruction::Compute { step, .. } | Instruction::Fold { step } => {
                    let inner = how.arithmetic[step].and_then(|arithmetic| arithmetic.inner);
                    let both: Vec<_> = inner.into_iter().chain([step]).map(value).collect();
                    lines.push(("point", both.join("; ")));
                }
                Instruction::Store { write } => lines.push(("point", store(write))),
                Instruction::Spread { .. } => {}
            }
        }
    }
    let row_writes = (0..job.writes().len()).filter(|&write| is_row_write(job, write));
    lines.extend(row_writes.map(|write| ("row", store(write))));
    lines.into_iter().fold(String::new(), |mut text, (level, line)| {
        _ = writeln!(text, "{level:<6}{line}");
        text
    })
}
