//! Runs every check on every path of a backend.

mod batches;
mod far_rows;
mod random;
mod report;
mod trial;

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{env, iter, thread};

use attn_api::{AttentionBackend, DType};

use crate::checks::{self, Check};
use crate::random::BLOCK;
use random::RandomRun;
pub use report::{Failure, Report};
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
    failure_folder: Option<PathBuf>,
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
    #[doc(hidden)]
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

    /// Saves the failed problems of [`run_random`](Self::run_random) here, and not in the system's
    /// temporary folder.
    pub fn failure_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.failure_folder = Some(folder.into());
        self
    }

    /// Calls `observer` after each check, from any thread, one call at a time.
    #[doc(hidden)]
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
        let (checks, families) = (checks::all(), self.families(backend));
        let selected = self.selected(&checks);
        let is_whole = self.filters.is_empty() && self.exceptions.is_empty();
        let empty = Report::new(&**backend, &families, is_whole);
        self.share(backend, selected.iter().map(|one| [one]), selected.len(), &empty, |one| {
            let ((name, check, dtype), report) = (one, empty.clone());
            let is_forced = self.family.is_some();
            let trial = Trial { backend, families: &families, is_forced, name, check, report };
            (name.clone(), trial.run(*dtype))
        })
    }

    /// Runs one random problem for each seed, over all the features that the backend lists, and
    /// judges it as the checks are. Filters do not apply.
    ///
    /// A failure names its seed, which gives that problem again on this backend in this release.
    /// The first ten that a case file can hold are [saved](Self::failure_folder). Each 50
    /// neighbouring seeds share their types, head sizes and kinds of options, so that a GPU compiles
    /// for them once.
    pub fn run_random(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        seeds: impl IntoIterator<Item = u64, IntoIter: Send>,
    ) -> Report {
        let families = self.families(backend);
        let empty = Report::new(&**backend, &families, false);
        let run = RandomRun {
            backend,
            families: &families,
            is_forced: self.family.is_some(),
            folder: &self.failure_folder.clone().unwrap_or_else(env::temp_dir),
            files: 0.into(),
        };
        let mut seeds = seeds.into_iter().peekable();
        let total = seeds.size_hint().0;
        // A thread takes a whole block, so that none waits for another's compiler.
        let blocks = iter::from_fn(|| {
            let block = seeds.peek()? / BLOCK;
            let same = iter::from_fn(|| seeds.next_if(|seed| seed / BLOCK == block));
            Some(Vec::from_iter(same.take(BLOCK as usize)))
        });
        self.share(backend, blocks, total, &empty, |seed| {
            let mut report = empty.clone();
            run.run(seed, &mut report);
            (format!("seed {seed}"), report)
        })
    }

    fn families<'s>(&'s self, backend: &Arc<dyn AttentionBackend>) -> Vec<&'s str> {
        self.family.as_deref().map_or(backend.families(), |family| vec![family])
    }

    /// Shares batches of `total` items among the threads. `run` gives an item's name and findings.
    fn share<T>(
        &self,
        backend: &Arc<dyn AttentionBackend>,
        batches: impl Iterator<Item: IntoIterator<Item = T>> + Send,
        total: usize,
        empty: &Report,
        run: impl Fn(T) -> (String, Report) + Sync,
    ) -> Report {
        const SOUND: &str = "no thread has panicked";
        let (batches, progress) = (Mutex::new(batches), Mutex::new((0, empty.clone())));
        let work = || {
            let mine = iter::from_fn(|| batches.lock().expect(SOUND).next());
            for (name, found) in mine.flatten().map(&run) {
                let (done, report) = &mut *progress.lock().expect(SOUND);
                *done += 1;
                if let Some(observer) = &self.observer {
                    let (backend, failures) = (backend.name(), found.failures());
                    observer(Progress { backend, check: &name, done: *done, total, failures });
                }
                report.absorb(found);
            }
        };
        let threads = self.threads.or(thread::available_parallelism().ok());
        thread::scope(|scope| {
            // With fewer threads than asked for, it only takes longer.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).map(drop);
            _ = (1..threads.map_or(1, NonZero::get).min(total)).try_for_each(spawn);
            work();
        });
        progress.into_inner().expect(SOUND).1.sorted()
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
