//! One check in one type, on every path of a backend.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use attn_api::Error::{Unsupported, UnusableHint};
use attn_api::{AttentionBackend, Choice, DType, Feature, Hints};

use super::far_rows::FarRows;
use super::{Failure, Report, batches};
use crate::checks::{Body, Check, Procedure};
use crate::reference::{GradientReference, Reference};
use crate::{Accuracy, Case, Error, Outputs, Resident, Result};

/// Every GPU backend can fit its largest head size in this much shared memory.
const USUAL_SHARED_MEMORY: usize = 48 << 10;

/// What a report counts scenarios under, since they belong to no kernel family.
const OPERATIONS: &str = "operations";

pub(super) struct Trial<'a> {
    pub(super) backend: &'a Arc<dyn AttentionBackend>,
    pub(super) families: &'a [&'a str],
    /// Whether to leave out the backend's own choice.
    pub(super) is_forced: bool,
    pub(super) name: &'a str,
    pub(super) check: &'a Check,
    pub(super) report: Report,
}

/// What all the runs of a trial share.
struct Subject<'c> {
    case: &'c Case,
    reference: Reference,
    resident: Resident,
    far_rows: Option<FarRows>,
    /// With a backward pass, the paths are that pass's, and start from these results.
    backward: Option<(Outputs, GradientReference)>,
}

impl Trial<'_> {
    pub(super) fn run(mut self, dtype: DType) -> Report {
        let case = match &self.check.body {
            Body::Case(build) => build(dtype).expect("the suite's own cases are valid"),
            Body::Scenario(needs, run) => {
                let backend = self.backend;
                return self.run_scenario(needs, dtype, || run(backend, dtype));
            }
        };
        match guarded(|| self.set_up(&case)) {
            Ok(Some(subject)) => self.run_paths(subject),
            Ok(None) => {}
            Err(error) => self.fail(&case, &Hints::new(), None, &error),
        }
        self.report
    }

    fn run_scenario(
        mut self,
        needs: &[Feature],
        dtype: DType,
        run: impl FnOnce() -> Result<Accuracy>,
    ) -> Report {
        // A pool of bytes needs no feature of its own.
        let input = Feature::for_inputs(dtype).filter(|_| dtype.size() > 1);
        let listed = self.backend.features();
        let lacking = needs.iter().chain(&input).filter(|need| !listed.has(**need));
        let lacking: Vec<String> = lacking.map(Feature::to_string).collect();
        if !lacking.is_empty() {
            self.report.decline(self.name, lacking.join(", "));
            return self.report;
        }
        match guarded(run) {
            Ok(accuracy) => {
                self.report.pass(
                    self.name,
                    &Choice::new(OPERATIONS, ""),
                    accuracy.tolerance_used(),
                );
            }
            Err(error) => {
                let (check, path) = (self.name.into(), "hints: none".into());
                let (case, message) = (format!("in {dtype}"), describe(&error));
                self.report.fail(Some(OPERATIONS), Failure { check, path, case, message });
            }
        }
        self.report
    }

    fn set_up<'c>(&mut self, case: &'c Case) -> Result<Option<Subject<'c>>> {
        let mut resident = case.upload(self.backend)?;
        if let Some(lacking) = resident.lacking()? {
            self.report.decline(self.name, lacking);
            return Ok(None);
        }
        let wants_room = matches!(self.check.procedure, Procedure::FarRows);
        let far_rows = match wants_room.then(|| FarRows::allocate(self.backend, case)).transpose() {
            Ok(far_rows) => far_rows,
            Err(reason) => {
                self.report.skip(self.name, reason.to_string());
                return Ok(None);
            }
        };
        let reference = Reference::whole(case);
        self.check.confirm_answer(case, &reference)?;
        let mut backward = None;
        if case.has_backward() {
            let mut forward = run_forward(&mut resident)?;
            reference.judge(&forward)?;
            if case.options.active_heads.is_some() {
                let lse = case.spoil_results(forward.require("lse")?)?;
                forward = Outputs::forward(case.spoil_results(&forward.out)?, Some(lse));
                resident.start_from(&forward)?;
            }
            let gradients = GradientReference::whole(case, &forward);
            self.check.confirm_gradients(&gradients)?;
            backward = Some((forward, gradients));
        }
        Ok(Some(Subject { case, reference, resident, far_rows, backward }))
    }

    fn run_paths(&mut self, mut subject: Subject<'_>) {
        let base = match self.check.procedure {
            Procedure::SharedMemory(bytes) => Hints::new().with_shared_memory(bytes),
            Procedure::Reruns(_) if subject.backward.is_some() => Hints::new().with_determinism(),
            Procedure::Alone(_) => Hints::new().with_batch_invariance(),
            _ => Hints::new(),
        };
        // A backward pass has no split runs, in which its own family would meet a dirty workspace.
        let base = if subject.backward.is_some() { base.with_borrowed_workspace() } else { base };
        let own = if self.is_forced { None } else { self.run_path(&mut subject, &base, None) };
        let own = own.as_ref().map(Choice::family);
        let mut forced: Vec<Hints> =
            self.families.iter().map(|&family| base.clone().with_family(family)).collect();
        if forced.is_empty() {
            forced.push(base);
        }
        for hints in forced {
            let hints = hints.with_borrowed_workspace();
            // The backend's own choice has just run.
            if hints.family().is_some_and(|family| Some(family) != own) {
                self.run_path(&mut subject, &hints, own);
            }
            for &splits in self.check.splits {
                self.run_path(&mut subject, &hints.clone().with_splits(splits), own);
            }
        }
    }

    /// Gives the plan's choice, if it came to that. `own` is the family of the unforced run.
    fn run_path(
        &mut self,
        subject: &mut Subject<'_>,
        hints: &Hints,
        own: Option<&str>,
    ) -> Option<Choice> {
        let mut choice = None;
        let result = guarded(|| self.execute(subject, hints, &mut choice));
        let may_refuse = hints.family().is_some()
            || hints.splits().is_some()
            || hints.shared_memory().is_some_and(|bytes| bytes < USUAL_SHARED_MEMORY);
        // Such a check plans more than once, and a forced family may take only some of its batches.
        if matches!(self.check.procedure, Procedure::Updated(_) | Procedure::Alone(_))
            && matches!(result, Err(Error::Api(UnusableHint { .. })))
        {
            choice.take_if(|_| may_refuse);
        }
        match (result, &choice) {
            (Ok(accuracy), Some(choice)) => {
                self.report.pass(self.name, choice, accuracy.tolerance_used());
            }
            (Err(Error::Api(UnusableHint { .. })), None) if may_refuse => {
                hints.family().or(own).inspect(|family| self.report.leave_out(family));
            }
            (Err(Error::Api(UnusableHint { .. })), None) if hints.is_deterministic() => {
                self.report.decline(self.name, "determinism".into());
            }
            (Err(Error::Api(UnusableHint { .. })), None) if hints.is_batch_invariant() => {
                self.report.decline(self.name, "batch invariance".into());
            }
            (Err(error), _) => self.fail(subject.case, hints, choice.as_ref(), &error),
            (Ok(_), None) => unreachable!("every run has a plan"),
        }
        choice
    }

    fn execute(
        &self,
        subject: &mut Subject<'_>,
        hints: &Hints,
        choice: &mut Option<Choice>,
    ) -> Result<Accuracy> {
        let Subject { case, reference, resident, far_rows, backward } = subject;
        if let Some(far_rows) = far_rows {
            return reference.judge(&far_rows.run(self.backend, case, hints, choice)?);
        }
        let (backend, judged) = (self.backend, (*case, &*reference));
        let mut earlier = match self.check.procedure {
            Procedure::Updated(change) => {
                return batches::update(backend, judged, &change((*case).clone()), hints, choice);
            }
            Procedure::Alone(sequences) => {
                return batches::compare_alone(backend, judged, sequences, hints, choice);
            }
            Procedure::AfterOther(change) => Some(change((*case).clone()).upload(self.backend)?),
            _ => None,
        };
        let mut plan = match (earlier.as_mut().unwrap_or(resident), &backward) {
            (first, None) => first.plan(hints)?,
            (first, Some(_)) => first.plan_backward(hints)?,
        };
        *choice = Some(plan.choice().clone());
        let is_borrowed =
            hints.family().is_some() || hints.splits().is_some() || backward.is_some();
        let workspace = is_borrowed.then(|| plan.workspace_bytes());
        let mut run = |resident: &mut Resident| {
            if backward.is_some() {
                resident.poison_gradients(workspace)?;
                resident.run_backward(&mut plan)?;
            } else {
                resident.poison(workspace)?;
                resident.run(&mut plan)?;
            }
            resident.outputs()
        };
        let judge = |outputs: &Outputs| match &backward {
            None => reference.judge(outputs),
            Some((forward, _)) if !has_same_bits(forward, outputs, 2) => {
                Err(Error::Mismatch("the backward pass wrote to `out` or `lse`".into()))
            }
            Some((_, gradients)) => gradients.judge(outputs),
        };
        if let Some(earlier) = &mut earlier {
            backward.as_ref().map(|_| run_forward(earlier)).transpose()?;
            run(earlier)?;
        }

        let first = run(resident)?;
        let accuracy = judge(&first)?;
        if let Procedure::Reruns(count) = self.check.procedure {
            for rerun in 1..=count {
                let again = run(resident)?;
                if !has_same_bits(&first, &again, usize::MAX) {
                    let detail = judge(&again).err();
                    let detail = detail.map_or("both are in tolerance".into(), |e| e.to_string());
                    return Err(Error::Mismatch(format!(
                        "rerun {rerun} gave other bits: {detail}"
                    )));
                }
            }
        }
        Ok(accuracy)
    }

    fn fail(&mut self, case: &Case, hints: &Hints, choice: Option<&Choice>, error: &Error) {
        let (check, path, message) =
            (self.name.into(), describe_path(hints, choice), describe(error));
        let failure = Failure { check, path, case: format!("{case:?}"), message };
        self.report.fail(choice.map(Choice::family).or(hints.family()), failure);
    }
}

pub(super) fn describe_path(hints: &Hints, choice: Option<&Choice>) -> String {
    let asked = [
        hints.family().map(|family| format!("family {family}")),
        hints.splits().map(|splits| format!("{splits} splits")),
        hints.tile().map(|(rows, keys)| format!("a tile of {rows} x {keys}")),
        hints.shared_memory().map(|bytes| format!("{bytes} bytes of shared memory")),
        hints.is_deterministic().then(|| "determinism".into()),
        hints.is_batch_invariant().then(|| "batch invariance".into()),
        hints.capacity().map(|capacity| format!("{capacity:?}")),
    ];
    let asked: Vec<String> = asked.into_iter().flatten().collect();
    let asked = if asked.is_empty() { "none".into() } else { asked.join(", ") };
    format!("hints: {asked}; plan: {}", choice.map_or("none".into(), Choice::to_string))
}

pub(super) fn describe(error: &Error) -> String {
    match error {
        Error::Api(Unsupported { .. }) => format!("it declined what it lists: {error}"),
        _ => error.to_string(),
    }
}

/// With the backend's own choice of kernel.
fn run_forward(resident: &mut Resident) -> Result<Outputs> {
    let mut plan = resident.plan(&Hints::new())?;
    resident.run(&mut plan)?;
    resident.outputs()
}

/// Compares the first `count` results.
fn has_same_bits(a: &Outputs, b: &Outputs, count: usize) -> bool {
    a.named().zip(b.named()).take(count).all(|((_, a), (_, b))| a.bytes() == b.bytes())
}

/// Turns a backend's panic into a failure, so that the other checks still run.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let describe = |panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::Mismatch(format!("it panicked: {text}")))
    };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(describe)
}
