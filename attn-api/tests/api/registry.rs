use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use attn_api::{Error, register_backend, registry};

use crate::support::{Options, Spy, assert_refused, placeholders};

static PROBES: AtomicUsize = AtomicUsize::new(0);

register_backend!("spy", 1, || Ok(Arc::new(Spy::default())));
register_backend!("missing", 9, || {
    PROBES.fetch_add(1, Ordering::Relaxed);
    Err(Error::Unavailable { backend: "missing".into(), reason: "plug it in".into() })
});

#[test]
fn backends_are_listed_by_priority_and_probed_once() {
    assert!(registry::all().iter().map(|entry| entry.name()).eq(["missing", "spy"]));
    assert!(Arc::ptr_eq(&registry::best().unwrap(), &registry::named("spy").unwrap()));
    assert_refused(registry::named("missing").map(drop), "plug it in");
    assert_refused(registry::named("tpu").map(drop), "`tpu`; this build has: missing, spy");
    assert_eq!(PROBES.load(Ordering::Relaxed), 1);
}

#[test]
fn automatic_choice_gives_every_reason() {
    let choose = |heads| registry::best_for(&Options::new(), placeholders([1, heads, 1, 2, 2]));
    assert_eq!(choose(1).unwrap().name(), "spy");
    let reasons = "plug it in\n  backend `spy` does not support grouped heads";
    assert_refused(choose(2).map(drop), reasons);
}
