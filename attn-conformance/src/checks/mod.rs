//! The checks: each is a case for any type, and a way to run it.
//!
//! A GPU compiles a kernel for each type, head size, expression and set of optional tensors. So
//! most checks share a head size of 64, and those that need a kernel of their own take turns over
//! the types.

mod backward;
mod block_masks;
pub(crate) mod build;
mod cache_model;
mod caches;
mod dropout;
mod expressions;
mod heads;
mod layouts;
mod library;
mod numerics;
mod operations;
mod options;
mod paging;
mod prefixes;
mod probes;
pub(crate) mod recipe;
mod selection;
mod sequences;
mod visibility;

use std::sync::Arc;

use attn_api::{AttentionBackend, DType, Feature};

use crate::reference::{GradientReference, Reference};
use crate::{Accuracy, Case, Error, Result};
pub(crate) use paging::sharing;

static DTYPES: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F8E4M3];
/// The types that have gradients.
static TRAINED: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// What is done with a case, besides judging its results.
#[derive(Clone, Copy)]
pub(crate) enum Procedure {
    Once,
    /// It runs this many more times, for the same bits. A backward pass is asked for determinism.
    Reruns(usize),
    /// The plan is made for, and first runs, the case as this function changes it.
    AfterOther(fn(Case) -> Case),
    /// It is planned for this many bytes of shared memory.
    SharedMemory(usize),
    /// Its rows are stored 2^30 elements apart.
    FarRows,
    /// The plan is made for the case as this function changes it, and updated back and forth.
    Updated(fn(Case) -> Case),
    /// Under batch invariance, each of these sequences gives the same bits alone.
    Alone(&'static [usize]),
}

type Script = dyn Fn(&Arc<dyn AttentionBackend>, DType) -> Result<Accuracy> + Send + Sync;

pub(crate) enum Body {
    /// One problem, which runs on every path.
    Case(Box<dyn Fn(DType) -> Result<Case> + Send + Sync>),
    /// Any calls and their judging, for a backend that lists these features.
    Scenario(Vec<Feature>, Box<Script>),
}

pub(crate) struct Check {
    pub(crate) name: String,
    pub(crate) body: Body,
    pub(crate) dtypes: Vec<DType>,
    /// The split counts to force, besides the backend's own.
    pub(crate) splits: &'static [usize],
    pub(crate) procedure: Procedure,
    pub(crate) is_small: bool,
    /// The first feature of each row, as worked out with no program.
    answer: Option<Vec<f64>>,
    /// The same for some gradients, by name.
    gradient_answers: Vec<(&'static str, Vec<f64>)>,
}

impl Check {
    fn only(&mut self, dtypes: &[DType]) -> &mut Self {
        self.dtypes = dtypes.into();
        self
    }

    /// In one type alone, which changes with `turn`.
    fn in_turn(&mut self, turn: usize) -> &mut Self {
        self.only(&[DTYPES[turn % DTYPES.len()]])
    }

    /// In one of the types that have gradients, which changes with `turn`.
    fn in_trained_turn(&mut self, turn: usize) -> &mut Self {
        self.only(&[TRAINED[turn % TRAINED.len()]])
    }

    fn splits(&mut self, splits: &'static [usize]) -> &mut Self {
        self.splits = splits;
        self
    }

    fn procedure(&mut self, procedure: Procedure) -> &mut Self {
        self.procedure = procedure;
        self
    }

    fn small(&mut self) -> &mut Self {
        self.is_small = true;
        self
    }

    fn answer(&mut self, rows: impl IntoIterator<Item = f64>) -> &mut Self {
        self.answer = Some(rows.into_iter().collect());
        self
    }

    fn gradient(&mut self, name: &'static str, rows: impl IntoIterator<Item = f64>) -> &mut Self {
        self.gradient_answers.push((name, rows.into_iter().collect()));
        self
    }

    /// Holds the reference itself to the known answer, in the one type that has exact inputs.
    pub(crate) fn confirm_answer(&self, case: &Case, reference: &Reference) -> Result<()> {
        let Some(answer) = self.answer.as_ref().filter(|_| case.q.dtype() == DType::F32) else {
            return Ok(());
        };
        let found = reference.out.iter().step_by(case.v.shape()[3]).map(|wanted| wanted.value);
        confirm(found.collect(), answer)
    }

    pub(crate) fn confirm_gradients(&self, reference: &GradientReference) -> Result<()> {
        self.gradient_answers.iter().try_for_each(|(name, answer)| {
            let wanted = reference.of(name);
            let found = wanted.iter().step_by(wanted.len() / answer.len());
            confirm(found.map(|(_, wanted)| wanted.value).collect(), answer)
        })
    }
}

fn confirm(found: Vec<f64>, answer: &[f64]) -> Result<()> {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-9 * b.abs();
    if found.len() == answer.len() && found.iter().zip(answer).all(is_close) {
        return Ok(());
    }
    Err(Error::Mismatch(format!("the reference itself gives {found:?}, not {answer:?}")))
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    /// Adds a check that runs once in every type.
    fn add(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(DType) -> Result<Case> + Send + Sync + 'static,
    ) -> &mut Check {
        self.push(name.into(), Body::Case(Box::new(build)))
    }

    /// Adds a check that makes its own calls, once in each type but fp8.
    fn scenario(
        &mut self,
        name: impl Into<String>,
        needs: &[Feature],
        run: impl Fn(&Arc<dyn AttentionBackend>, DType) -> Result<Accuracy> + Send + Sync + 'static,
    ) -> &mut Check {
        self.push(name.into(), Body::Scenario(needs.into(), Box::new(run))).only(&TRAINED)
    }

    fn push(&mut self, name: String, body: Body) -> &mut Check {
        self.0.push(Check {
            name,
            body,
            dtypes: DTYPES.into(),
            splits: &[],
            procedure: Procedure::Once,
            is_small: false,
            answer: None,
            gradient_answers: Vec::new(),
        });
        self.0.last_mut().expect("one was just added")
    }
}

pub(crate) fn all() -> Vec<Check> {
    let groups = [
        probes::add,
        visibility::add,
        sequences::add,
        numerics::add,
        layouts::add,
        options::add,
        expressions::add,
        library::add,
        block_masks::add,
        selection::add,
        backward::add,
        dropout::add,
        paging::add,
        prefixes::add,
        cache_model::add,
        caches::add,
        heads::add,
        operations::add,
    ];
    let mut checks = Checks::default();
    groups.iter().for_each(|add| add(&mut checks));
    checks.0
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_are_distinct() {
        let checks = all();
        assert_eq!(
            checks.iter().map(|check| &check.name).collect::<HashSet<_>>().len(),
            checks.len()
        );
    }

    #[test]
    fn masks_agree_with_their_predicates_and_their_schedules() {
        for check in all().iter().filter(|check| check.name.contains("mask")) {
            let Body::Case(build) = &check.body else { continue };
            let checked = build(DType::F32).and_then(|case| case.check_masks());
            checked.unwrap_or_else(|error| panic!("{}: {error}", check.name));
        }
    }
}
