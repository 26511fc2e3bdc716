//! Heads that are off give zeros or nothing, and nothing that they own is read.

use attn_api::DType::{self, BF16, F8E4M3, F16, F32, I8};

use super::Checks;
use super::backward::d_lse;
use super::build::{D, LONG, random};
use super::library::masked;
use super::options::{alibi, bias, sinks};
use super::paging::{decoding, mixed};
use crate::{Case, Result};

/// In groups of two: partly on, off, on, and partly on from its other head.
const PAIRS: [bool; 8] = [false, true, false, false, true, true, true, false];
/// In groups of four: off, and partly on.
const FOURS: [bool; 8] = [false, false, false, false, true, false, true, true];

pub(super) fn add(checks: &mut Checks) {
    for (kind, is_compact) in [("zeros", false), ("compact", true)] {
        let with = move |case: Case, active: &[bool]| {
            let case = case.active_heads(active);
            if is_compact { case.compact_output() } else { case }.with_garbage()
        };
        forward(checks, kind, with, usize::from(is_compact));
        backward(checks, kind, with, usize::from(is_compact));
    }
}

trait With: Fn(Case, &[bool]) -> Result<Case> + Copy + Send + Sync + 'static {}
impl<F: Fn(Case, &[bool]) -> Result<Case> + Copy + Send + Sync + 'static> With for F {}

/// Options by head, which go by a head's own number and not by its place in a compact output.
fn by_head(dtype: DType, rows: usize) -> Result<Case> {
    let case = random([2, 8, 4, rows, 150, D], dtype)?.q_lens(&[rows, rows / 2]);
    Ok(sinks(bias(alibi(case)?, F32)?, F32)?.dropout(0.2, 9))
}

fn forward(checks: &mut Checks, kind: &str, with: impl With, turn: usize) {
    let name = |path: &str| format!("inactive_heads/{kind}/{path}");
    let prefill = move |t| with(random([1, 8, 4, 200, 230, D], t)?.causal(), &PAIRS);
    let types = [[F32, BF16], [F16, F8E4M3]][turn];
    checks.add(name("prefill"), prefill).only(&types).splits(&[2]);
    let ungrouped = move |t| {
        let case = random([2, 3, 3, 140, 140, 128], t)?.position_major();
        with(case, &[false, true, false])
    };
    checks.add(name("ungrouped"), ungrouped).only(&[BF16]);
    let decode = move |t| with(decoding(128, t)?, &FOURS);
    checks.serving(name("decode"), decode).in_trained_turn(2 * turn).splits(&[1, 3]);
    let paged = move |t| {
        let case = with(mixed([8, 4], t)?, &PAIRS)?;
        Ok(if turn == 0 { case } else { case.quantised(I8)? }.paged(16))
    };
    let check = checks.serving(name("paged"), paged).only(&[BF16]).splits(&[2]);
    if turn == 0 {
        check.small();
    }
    for (path, rows) in [("options/prefill", 70), ("options/decode", 2)] {
        let build = move |t| with(by_head(t, rows)?, &PAIRS);
        checks.serving(name(path), build).in_trained_turn(turn + rows % 3).splits(&[2]);
    }
    let mask = move |t| with(masked("window_by_head", t)?, &[false, true]);
    checks.serving(name("by_head_window"), mask).in_trained_turn(turn + 1);
    let none = move |t| with(sinks(random([2, 2, 1, 5, 9, D], t)?, F32)?, &[false; 2]);
    checks.add(name("all_off"), none).only(&[F32]);
}

fn backward(checks: &mut Checks, kind: &str, with: impl With, turn: usize) {
    let name = |path: &str| format!("backward/inactive_heads/{kind}/{path}");
    let grouped = move |t| with(random([1, 8, 4, 140, 270, D], t)?.causal(), &PAIRS);
    let types = [[F32, BF16], [F16, BF16]][turn];
    checks.add_trained(name("grouped"), grouped).only(&types);
    let ungrouped = move |t| with(random([2, 3, 3, 130, 130, 128], t)?, &[false, true, false]);
    checks.add_trained(name("ungrouped"), ungrouped).only(&[BF16]);
    let few_rows = move |t| {
        let case = random([2, 8, 2, 3, LONG, D], t)?.kv_lens(&[LONG, 70]);
        with(case.position_major(), &FOURS)
    };
    checks.add_trained(name("few_rows"), few_rows).only(&types[..1]);
    let options = move |t| d_lse(with(by_head(t, 40)?, &PAIRS)?);
    checks.add_trained(name("options"), options).in_trained_turn(2 * turn);
    let none = move |t| with(sinks(random([2, 2, 1, 5, 9, D], t)?, F32)?, &[false; 2]);
    checks.add_trained(name("all_off"), none).only(&[F32]);
}
