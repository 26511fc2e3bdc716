//! The whole conformance suite, on every family that the host can run.

use std::sync::Arc;

use attn_api::AttentionBackend;
use attn_cpu::CpuBackend;

#[test]
fn every_family_conforms() {
    let cpu: Arc<dyn AttentionBackend> = Arc::new(CpuBackend::new());
    attn_conformance::assert_conforms(&cpu);
}
