//! Runs and judges the problem of one seed.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use attn_api::Error::UnusableHint;
use attn_api::{AttentionBackend, Hints, Plan};

use super::trial::{describe, describe_path, guarded};
use super::{Failure, Report};
use crate::random::{Drawn, draw};
use crate::{Accuracy, Case, Error, Result};

/// One fault can fail thousands of problems.
const MOST_FILES: usize = 10;

pub(super) struct RandomRun<'a> {
    pub(super) backend: &'a Arc<dyn AttentionBackend>,
    pub(super) families: &'a [&'a str],
    /// Whether every problem must take the one listed family, or be left out.
    pub(super) is_forced: bool,
    pub(super) folder: &'a Path,
    pub(super) files: AtomicUsize,
}

impl RandomRun<'_> {
    pub(super) fn run(&self, seed: u64, report: &mut Report) {
        let name = format!("seed {seed}");
        let drawn = draw(seed, &self.backend.features(), self.families);
        let drawn = drawn.unwrap_or_else(|error| panic!("{name} gives no valid case: {error}"));
        let mut plans = Vec::new();
        let result = guarded(|| self.execute(&drawn, &mut plans, report));
        let choice = plans.last().map(|(_, plan)| plan.choice());
        match (result, choice) {
            (Ok(accuracy), Some(choice)) => report.pass(&name, choice, accuracy.tolerance_used()),
            (Ok(_), None) => unreachable!("every run has a plan"),
            (Err(Error::Api(UnusableHint { .. })), _) if self.is_forced => {}
            (Err(error), _) => {
                let paths =
                    plans.iter().map(|(hints, plan)| describe_path(hints, Some(plan.choice())));
                let path = Vec::from_iter(paths).join("; backward ");
                let message = format!("{}\n{}", describe(&error), self.save(seed, &drawn.case));
                let failure =
                    Failure { check: name, path, case: format!("{:?}", drawn.case), message };
                report.fail(choice.map(|choice| choice.family()), failure);
            }
        }
    }

    fn execute(
        &self,
        drawn: &Drawn,
        plans: &mut Vec<(Hints, Plan)>,
        report: &mut Report,
    ) -> Result<Accuracy> {
        let mut resident = drawn.case.upload(self.backend)?;
        plans.push(self.first_usable(&drawn.forward, report, |hints| resident.plan(hints))?);
        resident.lend(drawn.lends_workspace.then(|| plans[0].1.workspace_bytes()))?;
        resident.run(&mut plans[0].1)?;
        if drawn.case.has_backward() {
            // This looks at the workspace's guard bytes, before it is replaced.
            resident.outputs()?;
            let plan = |hints: &Hints| resident.plan_backward(hints);
            plans.push(self.first_usable(&drawn.backward, report, plan)?);
            resident.lend(drawn.lends_workspace.then(|| plans[1].1.workspace_bytes()))?;
            resident.run_backward(&mut plans[1].1)?;
        }
        drawn.case.judge(&resident.outputs()?)
    }

    fn first_usable(
        &self,
        wishes: &[Hints],
        report: &mut Report,
        mut plan: impl FnMut(&Hints) -> attn_api::Result<Plan>,
    ) -> Result<(Hints, Plan)> {
        let mut wishes = wishes.iter().peekable();
        loop {
            let mut hints = wishes.next().expect("the last wish returns").clone();
            let keeps_family =
                wishes.peek().is_some_and(|next| self.is_forced || next.family().is_some());
            if self.is_forced {
                hints = hints.with_family(self.families[0]);
            }
            let planned = plan(&hints);
            if matches!(planned, Err(UnusableHint { .. })) {
                hints.family().filter(|_| !keeps_family).inspect(|family| report.leave_out(family));
                if wishes.peek().is_some() {
                    continue;
                }
            }
            return Ok((hints, planned?));
        }
    }

    /// Says where the case went, or why it did not.
    fn save(&self, seed: u64, case: &Case) -> String {
        if let Some(option) = case.beyond_files() {
            return format!("not saved: a case file cannot hold {option}");
        }
        if self.files.fetch_add(1, Ordering::Relaxed) >= MOST_FILES {
            return format!("not saved: {MOST_FILES} cases already are");
        }
        let save = || {
            std::fs::create_dir_all(self.folder).map_err(Error::io(self.folder))?;
            let prefix = format!("seed-{seed}-");
            let mut names = tempfile::Builder::new();
            let file = names.prefix(&prefix).suffix(".safetensors").tempfile_in(self.folder);
            let path = file.map_err(Error::io(self.folder))?.into_temp_path();
            case.save(&path)?;
            path.keep().map_err(|error| Error::io(self.folder)(error.error))
        };
        match save() {
            Ok(path) => format!("saved, without its strides and hints, as {}", path.display()),
            Err(error) => format!("not saved: {error}"),
        }
    }
}
