//! Tests of the CPU backend.

mod conformance;
mod gradients;
mod long;
mod plans;
mod scattered;
mod slow_tools;
mod sparsity;
mod threads;

use std::sync::Arc;

use attn_api::AttentionBackend;

fn cpu() -> Arc<dyn AttentionBackend> {
    Arc::new(attn_cpu::CpuBackend::new())
}

/// The family that `ATTN_CPU_FAMILY` names, which the host must have, or else all that it has.
fn families() -> Vec<&'static str> {
    let all = cpu().families();
    let Ok(name) = std::env::var("ATTN_CPU_FAMILY") else { return all };
    let family = all.iter().find(|&&family| family == name);
    vec![family.unwrap_or_else(|| panic!("this host has {all:?}, but not `{name}`"))]
}
