//! Runs every check on every path of a backend.

mod batches;
mod far_rows;
mod report;
mod trial;

use std::io::{self, Write};
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{env, thread};

use attn_api::{AttentionBackend, DType, registry};

use crate::checks::{self, Check};
pub use report::{Failure, Report, Survey};
use trial::Trial;

/// The backends that may not be skipped: the names, between commas, in the environment variable
/// `ATTN_REQUIRE`.
pub fn required_backends() -> Vec<String> {
    let names = env::var_os("ATTN_REQUIRE").unwrap_or_default();
    let names = names.to_string_lossy();
    names.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect()
}

/// Runs the whole suite on `backend`, and prints the report.
///
/// # Panics
///
/// If the backend does not conform.
#[track_caller]
pub fn assert_conforms(backend: &Arc<dyn AttentionBackend>) {
    let report = Suite::new().run(backend);
    assert!(report.is_success(), "{report}");
    // Written directly, since the harness would hide what was skipped or declined.
    writeln!(io::stderr().lock(), "{report}").expect("standard error is open");
}

/// A check that has just finished.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The backend's name.
    pub backend: &'a str,
    /// The check's name.
    pub check: &'a str,
    /// The checks finished on this backend, this one included.
    pub done: usize,
    /// The checks to run on this backend.
    pub total: usize,
    /// What this check found wrong.
    pub failures: &'a [Failure],
}

type Observer<'a> = Box<dyn Fn(Progress<'_>) + Send + Sync + 'a>;

/// The conformance suite.
///
/// Each check runs with the backend's own choice of kernel, and then with each of its
/// [families](AttentionBackend::families) and the check's split counts forced.
#[derive(Default)]
#[must_use]
pub struct Suite<'a> {
    filters: Vec<String>,
    exceptions: Vec<String>,
    family: Option<String>,
    is_small: bool,
    threads: Option<NonZero<usize>>,
    observer: Option<Observer<'a>>,
}

impl<'a> Suite<'a> {
    /// Every check, on as many threads as there are cores.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the checks whose name, such as `probe/needle/causal/bf16`, contains `text`. With
    /// several filters, one match is enough.
    pub fn filter(mut self, text: impl Into<String>) -> Self {
        self.filters.push(text.into());
        self
    }

    /// Leaves out the checks whose name contains `text`, whatever the filters say.
    pub fn except(mut self, text: impl Into<String>) -> Self {
        self.exceptions.push(text.into());
        self
    }

    /// Runs this kernel family alone.
    pub fn family(mut self, family: impl Into<String>) -> Self {
        self.family = Some(family.into());
        self
    }

    /// Keeps a few cheap checks that between them reach each kind of memory access, for tools such
    /// as compute-sanitizer.
    pub fn small(mut self) -> Self {
        self.is_small = true;
        self
    }

    /// Runs this many checks at once. 0 means one for each core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = NonZero::new(threads);
        self
    }

    /// Calls `observer` after each check, from any thread, one call at a time.
    pub fn on_progress(mut self, observer: impl Fn(Progress<'_>) + Send + Sync + 'a) -> Self {
        self.observer = Some(Box::new(observer));
        self
    }

    /// The names of the checks that would run.
    pub fn names(&self) -> Vec<String> {
        self.selected(&checks::all()).into_iter().map(|(name, ..)| name).collect()
    }

    /// Runs the checks on one backend.
    pub fn run(&self, backend: &Arc<dyn AttentionBackend>) -> Report {
        let checks = checks::all();
        let selected = self.selected(&checks);
        let listed = backend.families();
        let families = self.family.as_deref().map_or(listed, |family| vec![family]);
        let empty = Report::new(
            &**backend,
            &families,
            self.filters.is_empty() && self.exceptions.is_empty(),
        );
        let (next, progress) = (AtomicUsize::new(0), Mutex::new((0, empty.clone())));
        let work = || {
            while let Some((name, check, dtype)) =
                selected.get(next.fetch_add(1, Ordering::Relaxed))
            {
                let (is_forced, report) = (self.family.is_some(), empty.clone());
                let trial = Trial { backend, families: &families, is_forced, name, check, report };
                let found = trial.run(*dtype);
                let (done, report) = &mut *progress.lock().expect("the observer did not panic");
                *done += 1;
                if let Some(observer) = &self.observer {
                    let (backend, total) = (backend.name(), selected.len());
                    let failures = found.failures();
                    observer(Progress { backend, check: name, done: *done, total, failures });
                }
                report.absorb(found);
            }
        };
        let threads = self.threads.or(thread::available_parallelism().ok());
        thread::scope(|scope| {
            for _ in 1..threads.map_or(1, NonZero::get) {
                scope.spawn(work);
            }
            work();
        });
        progress.into_inner().expect("the observer did not panic").1.sorted()
    }

    /// Runs the checks on every registered backend. One with no device is skipped, unless the
    /// environment variable `ATTN_REQUIRE`, a list of names between commas, has it.
    pub fn run_registered(&self) -> Survey {
        let required = required_backends();
        let names: Vec<&str> = required.iter().map(String::as_str).collect();
        self.run_registered_requiring(&names)
    }

    /// [`run_registered`](Self::run_registered), with these names in place of `ATTN_REQUIRE`.
    pub fn run_registered_requiring(&self, names: &[&str]) -> Survey {
        let mut survey = Survey::requiring(names);
        for entry in registry::all() {
            survey.add(entry.name(), entry.open().map(|backend| self.run(&backend)));
        }
        survey
    }

    fn selected<'c>(&self, checks: &'c [Check]) -> Vec<(String, &'c Check, DType)> {
        let checks = checks.iter().filter(|check| check.is_small || !self.is_small);
        let named = checks.flat_map(|check| {
            check.dtypes.iter().map(move |&dtype| (format!("{}/{dtype}", check.name), check, dtype))
        });
        let is_kept = |name: &str| {
            self.filters.is_empty() || self.filters.iter().any(|text| name.contains(text))
        };
        let is_excepted = |name: &str| self.exceptions.iter().any(|text| name.contains(text));
        named.filter(|(name, ..)| is_kept(name) && !is_excepted(name)).collect()
    }
}
