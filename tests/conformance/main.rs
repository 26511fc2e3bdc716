//! Every linked backend passes the suite, and stands up to size, time and scarcity.

mod exhaustion;
mod growth;
mod huge;
mod limits;
mod process;
mod suite;

use std::fmt::Display;
use std::io::{Write, stderr};
use std::sync::Arc;

use attn_conformance::required_backends;
use attn_kit::{AttentionBackend, registry};

type Backend = Arc<dyn AttentionBackend>;
type Outcome<T = ()> = anyhow::Result<T>;

/// Writes directly, since the harness hides what a passing test prints.
fn say(text: impl Display) {
    writeln!(stderr().lock(), "{text}").unwrap();
}

/// The backend, if it has a device. Otherwise it is reported as skipped, unless it is required.
fn open(name: &str) -> Option<Backend> {
    let skip = |reason: &attn_kit::Error| {
        assert!(!required_backends().iter().any(|required| required == name), "{reason}");
        say(format_args!("SKIPPED {name}: {reason}"));
    };
    registry::named(name).inspect_err(skip).ok()
}

/// A module with one test for each backend, whose name the function gets.
macro_rules! on_each_backend {
    ($(#[$attribute:meta])* $module:ident: $test:expr) => {
        mod $module {
            use super::*;

            crate::on_each_backend!(@ $(#[$attribute])* cpu: $test);
            crate::on_each_backend!(@ $(#[$attribute])* cuda: $test);
            crate::on_each_backend!(@ $(#[$attribute])* wgpu: $test);
        }
    };
    (@ $(#[$attribute:meta])* $name:ident: $test:expr) => {
        #[test]
        $(#[$attribute])*
        fn $name() -> crate::Outcome {
            $test(stringify!($name))
        }
    };
}
use on_each_backend;
