//! Which steps each pass over a row computes.

use super::summary::Summary;
use crate::backend::fusion::{Job, Kind, Level, Step};

#[derive(Clone, Debug)]
pub(super) struct Pass {
    /// The steps that vary along the row, and that the reductions and writes depend on.
    pub(super) needed: Vec<usize>,
    /// Those of them that no earlier pass needed.
    pub(super) fresh: Vec<usize>,
    /// The earlier ones that this pass uses directly, if the row stays in registers.
    pub(super) recalled: Vec<usize>,
    pub(super) reductions: Vec<usize>,
    pub(super) writes: Vec<usize>,
    /// What gives its one reduction, if it need not visit the row.
    pub(super) summary: Option<Summary>,
}

pub(super) fn is_written_once_a_row(job: &Job, write: usize) -> bool {
    job.kind == Kind::Rows && job.is_per_row(&job.writes[write])
}

/// Only the last pass has no reductions. It may have no writes either.
pub(super) fn of(job: &Job, summarises: bool) -> Vec<Pass> {
    let (steps, results) = (job.program.steps(), job.program.results());
    let (levels, stages) = (job.levels(), job.program.stages());
    let varies = |step: &usize| levels[*step] == Level::Point;
    let inputs = |step: usize| steps[step].inputs().map(|input| input.index());
    let mut is_known = vec![false; steps.len()];

    let pass = |stage: usize| {
        let reduces =
            |&step: &usize| matches!(steps[step], Step::Reduce(..)) && stages[step] == stage + 1;
        let reductions: Vec<_> = (0..steps.len()).filter(reduces).collect();
        let is_due = |&write: &usize| {
            stages[results[write].index()] == stage && !is_written_once_a_row(job, write)
        };
        let writes: Vec<_> = (0..results.len()).filter(is_due).collect();
        let summary = match reductions[..] {
            [second] if summarises && stage == 1 && writes.is_empty() => Summary::of(job, second),
            _ => None,
        };
        let reduced =
            reductions.iter().filter(|_| summary.is_none()).flat_map(|&step| inputs(step));
        let roots: Vec<_> = reduced.chain(writes.iter().map(|&w| results[w].index())).collect();

        let mut is_needed = vec![false; steps.len()];
        roots.iter().for_each(|&step| is_needed[step] = true);
        for step in (0..steps.len()).rev().filter(varies) {
            if is_needed[step] {
                inputs(step).for_each(|input| is_needed[input] = true);
            }
        }
        let needed: Vec<_> = (0..steps.len()).filter(|s| is_needed[*s] && varies(s)).collect();
        let fresh: Vec<_> = needed.iter().copied().filter(|&step| !is_known[step]).collect();
        let used = fresh.iter().flat_map(|&step| inputs(step)).chain(roots);
        let mut recalled: Vec<_> = used.filter(|&step| is_known[step]).collect();
        recalled.sort_unstable();
        recalled.dedup();
        fresh.iter().for_each(|&step| is_known[step] = true);
        Pass { needed, fresh, recalled, reductions, writes, summary }
    };
    (0..=stages.iter().copied().max().unwrap_or(0)).map(pass).collect()
}

/// The most values of one point that wait in registers between two passes.
pub(super) fn most_kept(passes: &[Pass]) -> usize {
    let kept_into = |later: usize| {
        let computed = passes[..later].iter().flat_map(|pass| &pass.fresh);
        computed.filter(|step| passes[later..].iter().any(|p| p.recalled.contains(step))).count()
    };
    (1..passes.len()).map(kept_into).max().unwrap_or(0)
}
