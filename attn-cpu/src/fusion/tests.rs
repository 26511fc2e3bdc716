//! Jobs that take each path through the machine, on the host's instruction set and in plain Rust.

use std::sync::Arc;

use attn_api::DType::{BF16, F16, F32};
use attn_api::backend::fusion::{Activation, FusionBackend, Job, PreparedJob};
use attn_api::backend::{Prepared, Problem};
use attn_api::{AttentionBackend, Features, Hints, Result};
use attn_conformance::FusedCase;

use crate::simd::Portable;

/// Fusion alone, so that the tests' binary needs no attention kernel.
struct Only(fn(&Job) -> Result<PreparedJob>);

impl AttentionBackend for Only {
    fn name(&self) -> &str {
        "fusion only"
    }

    fn device(&self) -> String {
        "host".into()
    }

    fn features(&self) -> Features {
        unreachable!("there is no attention here")
    }

    fn plan(&self, _: &Problem, _: &Hints) -> Result<Prepared> {
        unreachable!("there is no attention here")
    }

    fn fusion(&self) -> Option<&dyn FusionBackend> {
        Some(self)
    }
}

impl FusionBackend for Only {
    fn plan(&self, job: &Job) -> Result<PreparedJob> {
        self.0(job)
    }
}

fn check(cases: &[FusedCase]) {
    let portable = |job: &Job| super::prepare(Portable::<4, 16>, Portable::<4, 16>, job);
    for (name, only) in [("native", Only(super::prepare_best)), ("portable", Only(portable))] {
        let backend: Arc<dyn AttentionBackend> = Arc::new(only);
        for case in cases {
            case.check(&backend).unwrap_or_else(|error| panic!("{name}, {}: {error}", case.name()));
        }
    }
}

#[test]
fn rows_of_every_length_of_strip_are_right() {
    let mut cases = FusedCase::sample();
    for columns in [1, 7, 32, 64, 107] {
        cases.extend([
            FusedCase::chain(F32, [131, columns]).with_nans(),
            FusedCase::softmax(F32, [131, columns]).with_nans(),
            FusedCase::norm(F32, [131, columns + 1], true, true),
            FusedCase::gate(F16, [5, columns], true),
            FusedCase::rope(F32, [1, 3, 2, columns], true),
            FusedCase::rope(F32, [1, 3, 1, columns], false),
            FusedCase::product(F32, [2, 7, columns, 9], [true; 2], 2, Some(Activation::Silu)),
        ]);
    }
    check(&cases);
}

#[test]
fn halves_are_right_in_every_length_of_strip() {
    for dtype in [F16, BF16] {
        for columns in [7, 32, 96, 107, 128] {
            check(&[
                FusedCase::chain(dtype, [131, columns]).with_nans(),
                FusedCase::chain(dtype, [2, columns]),
                FusedCase::gate(dtype, [131, columns], false),
                FusedCase::softmax(dtype, [600, columns]).with_nans(),
                FusedCase::norm(dtype, [600, columns], true, false).with_nans(),
                FusedCase::norm(dtype, [600, columns], true, true),
                FusedCase::norm(dtype, [600, columns], false, false),
                FusedCase::group_norm(dtype, [2, 3, 4, 8 * columns]),
                FusedCase::rope(dtype, [1, 3, 5, columns], true).with_nans(),
                FusedCase::rope(dtype, [2, 9, 1, columns], true),
                FusedCase::rope(dtype, [1, 3, 5, columns], false),
                FusedCase::rope(dtype, [2, 9, 1, columns], false).with_nans(),
                FusedCase::product(dtype, [2, 7, columns, 9], [true; 2], 2, Some(Activation::Gelu)),
            ]);
        }
    }
}

#[test]
fn rows_that_go_piece_by_piece_are_right() {
    check(&[
        FusedCase::group_norm(F32, [2, 3, 4, 531]),
        FusedCase::group_norm(BF16, [1, 2, 2, 17_001]),
        FusedCase::group_norm(F32, [1, 2, 170, 100]),
        FusedCase::norm(F32, [3, 16_385], true, true),
        FusedCase::rope(BF16, [1, 2, 1, 9001], true),
        FusedCase::rope(F32, [3, 301, 1, 32], false),
    ]);
}

#[test]
fn a_chain_that_is_put_off_to_the_next_tile_is_right() {
    // Equal tiles carry each other's chains, and a shorter last one cannot.
    for shape in [[2000, 107], [45, 1024], [5, 9001]] {
        check(&[
            FusedCase::softmax(F32, shape),
            FusedCase::softmax(F32, shape).with_nans(),
            FusedCase::norm(F32, shape, true, true),
            FusedCase::norm(F32, shape, true, false),
            FusedCase::norm(F32, shape, false, false),
            FusedCase::norm(F32, shape, false, true).with_nans(),
            FusedCase::softmax(BF16, shape).with_nans(),
            FusedCase::norm(F16, shape, true, true),
        ]);
    }
}

#[test]
fn outputs_that_go_round_the_cache_are_right_at_any_alignment() {
    check(&[
        FusedCase::chain(F32, [8200, 1024]),
        FusedCase::chain(F32, [8200, 1028]),
        FusedCase::chain(F32, [8200, 1027]),
        FusedCase::softmax(F32, [8200, 1024]),
        FusedCase::copy(BF16, [16_301, 1031], false),
        FusedCase::copy(F16, [16_400, 1024], false),
        FusedCase::chain(BF16, [16_400, 1032]),
        FusedCase::gate(F16, [16_400, 1032], false),
        FusedCase::rope(BF16, [1, 4100, 32, 64], true),
        FusedCase::norm(F32, [8200, 1028], true, false),
        FusedCase::rope(F32, [1, 2050, 32, 64], true),
    ]);
}
