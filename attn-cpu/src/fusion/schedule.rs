//! Decides when each step of a program is computed, and which register holds it.

use std::sync::Arc;

use attn_api::Result;
use attn_api::backend::fusion::{Activation, Job, Level, Reduction, Step};

use super::chain::{Chain, Link, MAX_LINKS, codes};
use super::listing::list;
use super::order::{Stage, Task, stages};
use crate::backend::unsupported;

#[derive(Debug)]
pub(super) enum Instruction {
    /// Computes a step that no chain takes, at each point of the tile.
    Compute {
        step: usize,
        register: usize,
    },
    /// Repeats each row's value of a step along the row.
    Spread {
        step: usize,
        register: usize,
    },
    Chain(Chain),
}

/// One walk along a tile's rows.
#[derive(Debug, Default)]
pub(super) struct Pass {
    /// The steps with one value a row that are computed first.
    pub(super) row_steps: Vec<usize>,
    /// The job's reads that it makes at each point.
    pub(super) reads: Vec<usize>,
    pub(super) instructions: Vec<Instruction>,
}

/// Two chains of the held passes. A tile's last one is put off, and runs strip by strip with an
/// earlier one of the next tile. Memory then takes the writes while the arithmetic goes on.
#[derive(Clone, Copy)]
pub(super) struct Overlap {
    pub(super) late: usize,
    pub(super) carrier: usize,
}

/// The part of a kernel that depends on no size.
pub(super) struct Schedule {
    pub(super) levels: Vec<Level>,
    /// Whether only chains read a step, so that its rows may stay apart in a tensor.
    pub(super) may_have_gaps: Vec<bool>,
    /// For tiles that fit a register: values last from pass to pass.
    pub(super) held: Vec<Pass>,
    /// For longer rows: each pass computes what it needs again, piece by piece.
    pub(super) streamed: Vec<Pass>,
    pub(super) registers: usize,
    pub(super) chains: usize,
    pub(super) overlap: Option<Overlap>,
    pub(super) writes_pairs: bool,
    /// Whether no input has more than 16 bits.
    pub(super) reads_halves: bool,
    pub(super) listing: Arc<str>,
}

impl Schedule {
    /// With `writes_pairs`, the job's two writes are made as one.
    pub(super) fn new(job: &Job, writes_pairs: bool) -> Result<Self> {
        let (program, levels) = (job.program(), job.levels());
        if let Some(step) = program.steps().iter().find(|&&step| !is_known(step)) {
            return Err(unsupported(format!("the step {step:?}")));
        }
        let mut may_have_gaps = vec![true; levels.len()];
        for (index, step) in program.steps().iter().enumerate() {
            if codes(program, index).is_none() && !matches!(step, Step::Reduce(..)) {
                step.inputs().for_each(|input| may_have_gaps[input.index()] = false);
            }
        }
        // The even elements of pairs are taken as neighbouring words.
        may_have_gaps[program.results()[0].index()] &= !writes_pairs;
        let orders = [true, false].map(|holds| stages(job, &levels, holds));
        let listing = list(job, &levels, &orders[0]).into();
        let [mut held, mut streamed] = orders.map(|stages| {
            stages.into_iter().map(|stage| pass(job, stage, writes_pairs)).collect::<Vec<_>>()
        });
        let registers = streamed.chunks_mut(1).chain([&mut held[..]]);
        let registers = registers.map(|passes| allocate(job, &levels, passes)).max().unwrap_or(0);
        let chains = number_chains(&mut held).max(number_chains(&mut streamed));
        let overlap = overlap(&mut held);
        share_time(&mut held, overlap);
        share_time(&mut streamed, None);
        Ok(Self {
            levels,
            may_have_gaps,
            held,
            streamed,
            registers,
            chains,
            overlap,
            writes_pairs,
            reads_halves: job.input_types().iter().all(|dtype| dtype.size() <= 2),
            listing,
        })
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

/// Gathers neighbouring tasks into chains.
fn pass(job: &Job, stage: Stage, writes_pairs: bool) -> Pass {
    let (program, mut instructions) = (job.program(), Vec::new());
    let result = |write: usize| program.results()[write].index();
    let reads = stage.tasks.iter().filter_map(|task| match *task {
        Task::Compute(step) => match program.steps()[step] {
            Step::Read(read, _) => Some(read),
            _ => None,
        },
        _ => None,
    });
    let reads = reads.collect();
    for task in stage.tasks {
        match task {
            Task::Spread(step) => instructions.push(Instruction::Spread { step, register: 0 }),
            Task::Compute(step) if codes(program, step).is_none() => {
                instructions.push(Instruction::Compute { step, register: 0 });
            }
            Task::Compute(step) => last_chain(&mut instructions).compute(program, step),
            Task::Fold { step, input } => {
                last_chain(&mut instructions).push(input, Link::Fold { step, register: 0 });
            }
            Task::Write(0) if writes_pairs => {}
            Task::Write(write) => {
                let (first, evens) =
                    if writes_pairs { (0, Some(result(0))) } else { (write, None) };
                let link = Link::Write { write: first, evens, register: 0 };
                last_chain(&mut instructions).push(result(write), link);
            }
        }
    }
    Pass { row_steps: stage.row_steps, reads, instructions }
}

fn last_chain(instructions: &mut Vec<Instruction>) -> &mut Chain {
    if !matches!(instructions.last(), Some(Instruction::Chain(chain)) if !chain.is_full()) {
        instructions.push(Instruction::Chain(Chain::default()));
    }
    let Some(Instruction::Chain(chain)) = instructions.last_mut() else { unreachable!() };
    chain
}

/// The steps whose values at each point an instruction reads from memory.
fn operands(job: &Job, levels: &[Level], instruction: &Instruction) -> Vec<usize> {
    let varies = |step: &usize| levels[*step] == Level::Point;
    match instruction {
        Instruction::Compute { step, .. } => {
            let step = job.program().steps()[*step];
            let inputs = step.inputs().map(|input| input.index());
            inputs.filter(|input| varies(input) || !matches!(step, Step::Gather(..))).collect()
        }
        Instruction::Spread { .. } => Vec::new(),
        Instruction::Chain(chain) => {
            chain.links.iter().filter_map(|link| link.operand()).filter(varies).collect()
        }
    }
}

/// Gives each value that outlives its instruction a register that none of the instruction's
/// operands has, and counts the registers. A chain keeps only the values that are read again.
fn allocate(job: &Job, levels: &[Level], passes: &mut [Pass]) -> usize {
    let all: Vec<_> = passes.iter_mut().flat_map(|pass| &mut pass.instructions).collect();
    let (mut last_readers, mut homes) = (vec![None; levels.len()], vec![None; levels.len()]);
    for (index, instruction) in all.iter().enumerate() {
        for step in operands(job, levels, instruction) {
            last_readers[step] = Some(index);
        }
    }
    let (mut registers, mut free) = (0, Vec::new());
    for (index, instruction) in all.into_iter().enumerate() {
        let mut take = || {
            let register = free.pop().unwrap_or(registers);
            registers = registers.max(register + 1);
            register
        };
        let mut borrowed = Vec::new();
        match instruction {
            Instruction::Compute { step, register } | Instruction::Spread { step, register } => {
                *register = *homes[*step].insert(take());
            }
            Instruction::Chain(chain) => chain.links.retain_mut(|link| {
                match link {
                    Link::Keep { step, .. } if last_readers[*step] < Some(index) => return false,
                    Link::Keep { step, register } if last_readers[*step] > Some(index) => {
                        homes[*step] = Some(take());
                        *register = homes[*step];
                    }
                    Link::Fold { register, .. } | Link::Write { register, .. } => {
                        *register = take();
                        borrowed.push(*register);
                    }
                    _ => {}
                }
                true
            }),
        }
        free.extend(borrowed);
        let ended = operands(job, levels, instruction).into_iter();
        let ended = ended.filter(|&step| last_readers[step] == Some(index));
        free.extend(ended.filter_map(|step| homes[step].take()));
    }
    registers
}

fn chains(passes: &mut [Pass]) -> impl Iterator<Item = &mut Chain> {
    let instructions = passes.iter_mut().flat_map(|pass| &mut pass.instructions);
    instructions.filter_map(|instruction| match instruction {
        Instruction::Chain(chain) => Some(chain),
        _ => None,
    })
}

/// Gives each chain its index, and counts them.
fn number_chains(passes: &mut [Pass]) -> usize {
    chains(passes).enumerate().map(|(index, chain)| chain.index = index).count()
}

/// The last pass has no reductions, so nothing waits for its last chain.
fn overlap(passes: &mut [Pass]) -> Option<Overlap> {
    let (last, earlier) = passes.split_last_mut()?;
    let Some(Instruction::Chain(late)) = last.instructions.last() else { return None };
    let carrier = chains(earlier).last()?;
    let fits = late.links.len() + carrier.links.len() <= MAX_LINKS;
    fits.then_some(Overlap { late: late.index, carrier: carrier.index })
}

/// Gives each chain its part of a tile's time.
fn share_time(passes: &mut [Pass], overlap: Option<Overlap>) {
    let mut costs: Vec<_> = chains(passes).map(|chain| chain.cost() as f32).collect();
    if let Some(Overlap { late, carrier }) = overlap {
        costs[carrier] += std::mem::take(&mut costs[late]);
    }
    let (total, mut spent) = (costs.iter().sum::<f32>(), 0.0);
    for (chain, cost) in chains(passes).zip(costs) {
        chain.time = spent / total..(spent + cost) / total;
        spent += cost;
    }
}
