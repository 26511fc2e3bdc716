//! Puts a program's steps in order, so that most find their input in the step before.

use attn_api::backend::fusion::{Job, Kind, Level, Step};
use attn_api::ir::{BinaryOp, NodeId};

use super::chain::codes;

/// Work at each point of a tile.
#[derive(Clone, Copy, Debug)]
pub(super) enum Task {
    Compute(usize),
    /// Repeats each row's value of a step along the row.
    Spread(usize),
    /// Adds a step's values to a reduction.
    Fold {
        step: usize,
        input: usize,
    },
    Write(usize),
}

/// What is done between one set of reductions and the next.
pub(super) struct Stage {
    /// The steps with one value a row, which come first.
    pub(super) row_steps: Vec<usize>,
    pub(super) tasks: Vec<Task>,
}

pub(super) fn is_row_write(job: &Job, write: usize) -> bool {
    job.kind() == Kind::Rows && job.is_per_row(&job.writes()[write])
}

/// Unless it `holds` values from stage to stage, each computes all that it needs.
pub(super) fn stages(job: &Job, levels: &[Level], holds: bool) -> Vec<Stage> {
    let (steps, stages) = (job.program().steps(), job.program().stages());
    let mut walk = Walk { job, levels, is_there: vec![false; steps.len()], tasks: Vec::new() };
    let stage = |stage: usize| {
        for (is_there, &step) in walk.is_there.iter_mut().zip(steps) {
            *is_there &= holds && !is_centring(step, levels);
        }
        for (write, result) in job.program().results().iter().enumerate() {
            if !is_row_write(job, write) && stages[result.index()] == stage {
                walk.need(result.index(), false);
                walk.tasks.push(Task::Write(write));
            }
        }
        let mut row_steps = Vec::new();
        for step in (0..steps.len()).filter(|&step| levels[step] == Level::Row) {
            match steps[step] {
                Step::Reduce(_, input) if stages[step] == stage + 1 => {
                    walk.need(input.index(), false);
                    walk.tasks.push(Task::Fold { step, input: input.index() });
                }
                Step::Reduce(..) => {}
                _ => row_steps.extend((stages[step] == stage).then_some(step)),
            }
        }
        // Reads go first, so that they cut no chain in two.
        let mut tasks = std::mem::take(&mut walk.tasks);
        tasks.sort_by_key(|task| match *task {
            Task::Compute(step) => steps[step].inputs().next().is_some(),
            _ => true,
        });
        Stage { row_steps, tasks }
    };
    (0..=stages.iter().copied().max().unwrap_or(0)).map(stage).collect()
}

/// Taking a row's number off again is quicker than keeping the result, which crowds the cache.
fn is_centring(step: Step, levels: &[Level]) -> bool {
    let level = |id: NodeId| levels[id.index()];
    matches!(step, Step::Binary(BinaryOp::Sub, a, b) if (level(a), level(b)) == (Level::Point, Level::Row))
}

struct Walk<'a> {
    job: &'a Job,
    levels: &'a [Level],
    is_there: Vec<bool>,
    tasks: Vec<Task>,
}

impl Walk<'_> {
    /// Adds the tasks that give a step's value. A row's value needs none, unless it is `spread`.
    fn need(&mut self, index: usize, spread: bool) {
        let (program, varies) = (self.job.program(), self.levels[index] == Level::Point);
        if !(varies || spread) || std::mem::replace(&mut self.is_there[index], true) {
            return;
        }
        if !varies {
            return self.tasks.push(Task::Spread(index));
        }
        let step = program.steps()[index];
        let spreads = codes(program, index).is_none() && !matches!(step, Step::Gather(..));
        step.inputs().for_each(|input| self.need(input.index(), spreads));
        self.tasks.push(Task::Compute(index));
    }
}
