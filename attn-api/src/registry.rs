//! The backends linked into this program.
//!
//! A backend crate registers itself with [`register_backend!`](crate::register_backend). A crate
//! that nothing names is not linked, so a program writes `use that_crate as _;`. A backend also
//! works without the registry.

use std::sync::{Arc, OnceLock};

use crate::backend::Call;
use crate::plan::check_support;
use crate::{Attention, AttentionBackend, Error, Result, Tensors, View};

#[doc(hidden)]
pub use inventory;

type Opened = Result<Arc<dyn AttentionBackend>>;

/// A backend that may or may not have a device here.
#[derive(Debug)]
pub struct Registration {
    name: &'static str,
    priority: i32,
    probe: fn() -> Opened,
    opened: OnceLock<Opened>,
}

#[doc(hidden)]
pub struct Entry(pub &'static Registration);

inventory::collect!(Entry);

impl Registration {
    #[doc(hidden)]
    pub const fn new(name: &'static str, priority: i32, probe: fn() -> Opened) -> Self {
        Self { name, priority, probe, opened: OnceLock::new() }
    }

    /// The backend's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The backend, or why its device is missing. The probe runs once, at the first call.
    pub fn open(&self) -> Result<Arc<dyn AttentionBackend>> {
        self.opened.get_or_init(self.probe).clone()
    }
}

/// Registers a backend by its name, its priority in automatic choice (the highest goes first;
/// `cpu` has 0 and `cuda` 100), and a function that opens it or says why it cannot.
///
/// ```
/// attn_api::register_backend!("tpu", 50, || {
///     Err(attn_api::Error::Unavailable { backend: "tpu".into(), reason: "no device".into() })
/// });
///
/// assert!(attn_api::registry::all().iter().any(|entry| entry.name() == "tpu"));
/// ```
#[macro_export]
macro_rules! register_backend {
    ($name:expr, $priority:expr, $probe:expr $(,)?) => {
        const _: () = {
            static REGISTRATION: $crate::registry::Registration =
                $crate::registry::Registration::new($name, $priority, $probe);
            $crate::registry::inventory::submit!($crate::registry::Entry(&REGISTRATION));
        };
    };
}

/// Every registered backend, highest priority first. None is probed.
pub fn all() -> Vec<&'static Registration> {
    let mut all: Vec<_> = inventory::iter::<Entry>().map(|entry| entry.0).collect();
    all.sort_by_key(|entry| (std::cmp::Reverse(entry.priority), entry.name));
    all
}

/// Opens the backend with this name, or of several the one with the highest priority.
pub fn named(name: &str) -> Result<Arc<dyn AttentionBackend>> {
    let all = all();
    let known = || all.iter().map(|entry| entry.name).collect();
    let entry = all.iter().find(|entry| entry.name == name);
    entry.ok_or_else(|| Error::UnknownBackend { name: name.into(), known: known() })?.open()
}

/// The available backend with the highest priority. An [emulated](AttentionBackend::is_emulated)
/// device comes after every real one.
pub fn best() -> Result<Arc<dyn AttentionBackend>> {
    first_that(|_| Ok(()))
}

/// The backend with the highest priority that supports the problem and reaches its tensors where
/// they are. If there is none, the error gives each backend's reason.
pub fn best_for(
    attention: &Attention<View<'_>>,
    tensors: Tensors<'_>,
) -> Result<Arc<dyn AttentionBackend>> {
    let call = Call::new(attention, tensors)?;
    first_that(|backend| check_support(backend, &call))
}

fn first_that(accepts: impl Fn(&dyn AttentionBackend) -> Result<()>) -> Opened {
    let (mut reasons, mut emulated) = (Vec::new(), None);
    for entry in all() {
        match entry.open().and_then(|backend| accepts(&*backend).map(|()| backend)) {
            Ok(backend) if backend.is_emulated() => emulated = emulated.or(Some(backend)),
            Ok(backend) => return Ok(backend),
            Err(reason) => reasons.push(reason),
        }
    }
    emulated.ok_or(Error::NoBackend { reasons })
}
