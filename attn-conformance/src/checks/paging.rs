//! Keys and values in pages, and plans that serve batch after batch of them.

use std::sync::Arc;

use attn_api::DType::{self, BF16, Bool, F16, F32, I8, I64};
use attn_api::{Attention, AttentionBackend, Feature, PageTables, Tensors};

use super::build::{D, LONG, bounds, ramp, random, single};
use super::library::masked;
use super::options::{Setting, alibi, bias, key_padding, mask, sinks, softcap};
use super::probes::{counting, needles};
use super::sequences::ragged;
use super::{Check, Checks, Procedure, TRAINED};
use crate::case::Paging;
use crate::storage::{Placed, Storage, is_unwritten};
use crate::{Accuracy, Case, Error, Result};

/// One slot, odd, the two usual ones, and more than any tile.
const PAGE_SIZES: [usize; 5] = [1, 7, 16, 64, 300];

pub(super) fn add(checks: &mut Checks) {
    page_sizes(checks);
    known_answers(checks);
    layouts(checks);
    options(checks);
    updates(checks);
    invariance(checks);
    checks.scenario("paged/bad_tables", &[Feature::Paged], bad_tables).only(&[F32]);
}

impl Checks {
    /// Adds a check in every type that the queries of a cache may have.
    pub(super) fn serving(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(DType) -> Result<Case> + Send + Sync + 'static,
    ) -> &mut Check {
        self.add(name, build).only(&TRAINED)
    }
}

/// One step of an engine: decoding, a prompt's chunk, speculative runs, and idle entries.
pub(super) fn mixed(heads: [usize; 2], dtype: DType) -> Result<Case> {
    let (q_lens, kv_lens) = ([1, 90, 4, 0, 1, 2, 17], [705, 300, 129, 40, 1, 0, 17]);
    Ok(ragged(heads, &q_lens, &kv_lens, dtype)?.causal())
}

/// Three sequences decode a token each.
pub(super) fn decoding(size: usize, dtype: DType) -> Result<Case> {
    random([3, 8, 2, 1, 705, size], dtype)?.kv_lens(&[705, 64, 333]).with_garbage()
}

fn page_sizes(checks: &mut Checks) {
    for (turn, size) in PAGE_SIZES.into_iter().enumerate() {
        let name = |kind| format!("paged/size_{size}/{kind}");
        let batch = move |t| Ok(mixed([4, 2], t)?.paged(size));
        let check = checks.serving(name("mixed"), batch).splits(&[2]);
        match size {
            16 => check,
            7 => check.only(&[BF16]).small(),
            _ => check.in_trained_turn(turn + 2),
        };

        // Every key is some row's needle, so each side of every page, tile and split edge is tried.
        let every_key = |[_, _, row]: [usize; 3]| (row * 7 % LONG) as i64;
        let prefill = move |t| Ok(needles([1, 1, 1, LONG, LONG, 128], t, every_key)?.paged(size));
        let check = checks.serving(name("needle/prefill"), prefill).splits(&[2]);
        check.only(if size == 64 { &[F16, BF16] } else { &[BF16] });
        let edges = move |[batch, head, _]: [usize; 3]| {
            let (turn, step) = (batch * 16 + head, if batch < 3 { 64 } else { size });
            ((turn / 2 * step + 640 - turn % 2) % 640) as i64
        };
        let decode = move |t| Ok(needles([5, 16, 1, 1, 641, 128], t, edges)?.paged(size));
        let check = checks.serving(name("needle/decode"), decode).splits(&[1, 2, 5]);
        check.only(if size == 16 { &TRAINED } else { &[BF16] });
    }
    let window = |t| Ok(counting([1, 2, 1, 70, LONG, D], t, 1)?.window(130, 0).paged(16));
    checks.serving("paged/count_keys/window", window).only(&[BF16]).splits(&[2]);
    let speculative = |t| {
        let case = random([3, 8, 2, 5, 705, 128], t)?.q_lens(&[5, 2, 3]).kv_lens(&[705, 17, 320]);
        Ok(case.causal().with_garbage()?.paged(16))
    };
    checks.serving("paged/speculative", speculative).only(&[BF16]).splits(&[3]);
    for (name, rows) in [("decode", 1), ("prefill", 40)] {
        let shared = move |t| {
            let case = random([4, 4, 2, rows, 300, D], t)?.kv_lens(&[300, 200, 103, 170]);
            sharing(case.causal(), Paging { page_size: 16, shared_keys: 170 })
        };
        checks.serving(format!("paged/shared_pages/{name}"), shared).only(&[F32, BF16]);
    }
}

pub(crate) fn sharing(mut case: Case, paging: Paging) -> Result<Case> {
    for tensor in [&mut case.k, &mut case.v] {
        *tensor = tensor.gather(tensor.four_axes(), |[batch, head, key]| {
            Some([if key < paging.shared_keys { 0 } else { batch }, head, key])
        })?;
    }
    case.options.paging = Some(paging);
    Ok(case)
}

fn known_answers(checks: &mut Checks) {
    let garbage = |t| Ok(ramp(single(1, 13), t)?.paged(4));
    checks.serving("paged/garbage/13_in_pages_of_4", garbage).answer([6.0]);
    let window = |t| Ok(ramp(single(1, 40), t)?.causal().window_left(7).paged(16));
    checks.serving("paged/decode/window", window).answer([35.5]);
    let no_keys = |t| Ok(random([2, 2, 1, 3, 9, D], t)?.kv_lens(&[0, 0]).paged(16));
    checks.serving("paged/empty/lengths", no_keys).only(&[F32, BF16]);
    let no_sequences = |t| Ok(random([0, 2, 1, 3, 9, D], t)?.paged(16));
    checks.serving("paged/empty/batch", no_sequences).only(&[F32]);
}

fn layouts(checks: &mut Checks) {
    let storages: [(&str, &[&str], Storage); 5] = [
        ("slot_major", &["q", "k", "v", "out"], Storage::Swapped(1, 2)),
        ("head_major", &["k", "v"], Storage::Swapped(0, 1)),
        ("reversed_pages", &["k"], Storage::Reversed(0)),
        ("transposed", &["v"], Storage::Swapped(2, 3)),
        ("offset_1", &["k", "v"], Storage::Offset(1)),
    ];
    for (turn, (name, roles, storage)) in storages.into_iter().enumerate() {
        let build = move |t| Ok(mixed([4, 2], t)?.paged(16).stored(roles, storage));
        checks.serving(format!("paged/view/{name}"), build).in_trained_turn(turn + 2);
    }
    for (size, dtype) in [(40, F32), (100, F16), (256, BF16)] {
        let decode = move |t| Ok(decoding(size, t)?.paged(16));
        checks.serving(format!("paged/head_size/{size}/decode"), decode).only(&[dtype]);
        let prefill = move |t| Ok(random([1, 2, 1, 70, 200, size], t)?.causal().paged(64));
        checks.serving(format!("paged/head_size/{size}/prefill"), prefill).only(&[dtype]);
    }
}

/// No option may be lost, or read by a key's slot in place of its index.
fn options(checks: &mut Checks) {
    let settings: [(&str, Setting); 8] = [
        ("window", |case| Ok(case.window(200, 20).q_offsets(&[150, -3]))),
        ("softcap", softcap),
        ("alibi", alibi),
        ("bias", |case| bias(case, F32)),
        ("mask", |case| mask(case, Bool)),
        ("sinks", |case| sinks(case, F32)),
        ("dropout", |case| Ok(case.dropout(0.3, 5))),
        ("everything", |case| {
            let case = sinks(mask(bias(alibi(softcap(case)?)?, BF16)?, Bool)?, BF16)?;
            let by_key = key_padding(case, I64)?.window(250, 9).scale(0.2).dropout(0.1, 1);
            Ok(by_key.score(
                |s, at| s + (at.kv() % 5).to_f32() * 0.25,
                |s, at| s + (at.kv % 5) as f64 * 0.25,
            ))
        }),
    ];
    for (turn, (name, set)) in settings.into_iter().enumerate() {
        let paths = [("prefill", [2, 2, 1, 70, 270, D]), ("decode", [2, 8, 2, 1, 270, D])];
        for (other, (path, shape)) in paths.into_iter().enumerate() {
            let size = [16, 64, 7][(turn + other) % 3];
            let build = move |t| Ok(set(random(shape, t)?.kv_lens(&[270, 131]))?.paged(size));
            let check = checks.serving(format!("paged/option/{name}/{path}"), build);
            check.in_trained_turn(turn / 3 + turn + other).splits(&[2]);
        }
    }
    for (turn, name) in ["tree", "streaming", "window_by_head", "blocks"].into_iter().enumerate() {
        let build = move |t| Ok(masked(name, t)?.paged([16, 64][turn % 2]));
        checks.serving(format!("paged/mask/{name}"), build).in_trained_turn(turn + 2);
    }
}

/// The plan is made for the batch with the least work, so one that is sized by it falls short.
fn updates(checks: &mut Checks) {
    let shorter = Procedure::Updated(|case| case.kv_lens(&[3, 0, 70]));
    let decode = |t| Ok(random([3, 8, 2, 1, 1300, 128], t)?.kv_lens(&[1300, 64, 333]).paged(16));
    checks.serving("update/decode", decode).splits(&[3]).procedure(shorter);
    let unpaged = |t| Ok(random([3, 4, 2, 3, LONG, D], t)?.kv_lens(&[LONG, 200, 2]).causal());
    checks.serving("update/unpaged", unpaged).only(&[F16]).procedure(shorter);

    let regrouped = Procedure::Updated(|case| {
        case.ragged_queries(&bounds(&[40, 35, 40])).ragged_keys(&bounds(&[50, 35, 41]))
    });
    let batch = |t| Ok(mixed([4, 2], t)?.paged(16));
    checks.serving("update/mixed", batch).only(&[F32, BF16]).splits(&[2]).procedure(regrouped);
    let masked = |t| Ok(masked("streaming", t)?.paged(64));
    let earlier = Procedure::Updated(|case| case.q_lens(&[30]).kv_lens(&[100]).q_offsets(&[7]));
    checks.serving("update/mask", masked).only(&[F32]).procedure(earlier);
}

fn invariance(checks: &mut Checks) {
    /// The first sequences are the ones that also run alone.
    fn batch(size: usize, dtype: DType) -> Result<Case> {
        let own = [(1, 1500), (4, 700), (70, 330), (1, 90), (9, 1100)];
        let mates = (own.len()..64).map(|n| ([1, 1, 3, 0, 1, 8][n % 6], n * n % 97));
        let (q_lens, kv_lens): (Vec<_>, Vec<_>) = own.into_iter().chain(mates).rev().unzip();
        let shape = [1, 4, 1, q_lens.iter().sum(), kv_lens.iter().sum(), size];
        let case = random(shape, dtype)?.ragged_queries(&bounds(&q_lens));
        Ok(case.ragged_keys(&bounds(&kv_lens)).causal())
    }
    let alone = Procedure::Alone(&[63, 62, 61, 60, 59]);
    let paged = |t| Ok(batch(D, t)?.paged(16));
    checks.serving("invariance/paged", paged).only(&[F32, BF16]).splits(&[3]).procedure(alone);
    checks.serving("invariance/unpaged", |t| batch(128, t)).only(&[F16]).procedure(alone);
    let options = |t| {
        let windows = attn_sparse::masks::Per::head([900, 40, 2000, 300]);
        let keeps = |at: crate::Position| at.q - at.kv <= [900, 40, 2000, 300][at.head as usize];
        let case = batch(D, t)?.mask(attn_sparse::masks::SlidingWindow::causal(windows), keeps);
        Ok(sinks(softcap(case)?, F32)?.quantised(I8)?.paged(64))
    };
    checks.serving("invariance/options", options).only(&[F16]).procedure(alone);
    // Alone, such a sequence is uniform and has no padding.
    let padded = |t| {
        let case = random([3, 4, 2, 200, 1100, D], t)?.causal();
        case.q_lens(&[1, 200, 5]).kv_lens(&[1100, 200, 600]).with_garbage()
    };
    let check = checks.serving("invariance/padded", padded).only(&[F32]);
    check.procedure(Procedure::Alone(&[0, 1, 2]));
}

/// Tables that would lead outside the pool are refused, and nothing is written.
fn bad_tables(backend: &Arc<dyn AttentionBackend>, dtype: DType) -> Result<Accuracy> {
    let pool = random([3, 1, 1, 1, 4, D], dtype)?.k;
    let q = random(single(1, 1), dtype)?.q;
    let [q, pool] = [&q, &pool].map(|tensor| Placed::input(&**backend, tensor, Storage::Packed));
    let (q, pool) = (q?, pool?);
    let tables = [
        ("a length past its table", [2, 0], 9),
        ("a live id of -1", [2, u32::MAX], 5),
        ("a live id past the pool", [3, 0], 1),
    ];
    for (what, table, len) in tables {
        let mut out = Placed::output(&**backend, dtype, &[1, 1, 1, D], Storage::Packed)?;
        let tensors = Tensors::new(q.view()?, pool.view()?, pool.view()?, out.view_mut()?);
        let result = PageTables::new(4, [table], &[len])
            .and_then(|tables| Attention::new().paged(&tables).run(backend, tensors));
        if result.is_ok() || !is_unwritten(&out.read("out")?, 0) {
            return Err(Error::Mismatch(format!("{what} was not refused before the launch")));
        }
    }
    Ok(Accuracy::default())
}
