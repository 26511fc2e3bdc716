//! Blocks chosen by their contents: the choice against its definition, and attention over it.

use std::ops::Range;
use std::sync::Arc;

use attn_api::DType::{BF16, F8E4M3, F16, F32, I8};
use attn_api::{AttentionBackend, DType, Feature, Tensors};
use attn_sparse::approximate::{Selection, Selector};
use attn_sparse::masks::Documents;

use super::Checks;
use super::build::{D, bounds, given, tensor, with_nans};
use crate::storage::{Placed, Storage};
use crate::{Accuracy, Case, Error, HostTensor, Outputs, Position, Result};

/// How far a weight in f32 may be from its value in f64, as a share of that value.
const WEIGHT_ERROR: f64 = 1e-3;

type Backend = Arc<dyn AttentionBackend>;

/// A [`Selection`], as the reference reads it.
#[derive(Clone, Copy)]
enum Rule {
    Mass { share: f32, block: usize, is_by_group: bool },
    Pages { pages: usize, size: usize },
}

const fn mass(share: f32, block: usize) -> Rule {
    Rule::Mass { share, block, is_by_group: false }
}

impl Rule {
    fn selector(self, backend: &Backend) -> Result<Selector> {
        let selection = match self {
            Self::Mass { share, block, is_by_group: false } => Selection::top_mass(share, block),
            Self::Mass { share, block, .. } => Selection::top_mass(share, block).by_group(),
            Self::Pages { pages, size } => Selection::top_pages(pages, size),
        };
        Ok(Selector::new(backend, selection.nearby(NEARBY as usize))?)
    }

    fn block(self) -> [usize; 2] {
        match self {
            Self::Mass { block, .. } => [block; 2],
            Self::Pages { size, .. } => [1, size],
        }
    }
}

const NEARBY: i64 = 3;

pub(super) fn add(checks: &mut Checks) {
    use Feature::{BlockSelection, InactiveHeads, Paged, QuantisedKeys};
    type Build = fn(DType) -> Result<Case>;
    let prefill: Build = |t| Ok(clustered([2, 4, 2, 200, 430, D], t)?.causal());
    let decode: Build = |t| {
        let case = clustered([3, 6, 2, 2, 2200, D], t)?.causal();
        case.kv_lens(&[2200, 33, 700]).q_lens(&[1, 2, 2]).with_garbage()
    };
    let documents: Build = |t| {
        let keeps = |at: Position| at.kv <= at.q && (at.q < 170) == (at.kv < 170);
        let case = clustered([1, 2, 1, 500, 500, D], t)?.causal().softcap(9.0).alibi(&[0.01, 0.1]);
        Ok(case.mask(Documents::from_lengths(&[170, 330]), keeps).position_major())
    };
    let ragged: Build = |t| {
        let case = clustered([1, 2, 2, 140, 700, 21], t)?.stored(&["k"], Storage::Reversed(2));
        let (queries, keys) = (bounds(&[100, 0, 37, 3]), bounds(&[400, 9, 291, 0]));
        Ok(case.ragged_queries(&queries).ragged_keys(&keys).window_left(250))
    };
    let heads_off: Build = |t| {
        let active = [false, true, true, false, false, false];
        let mut case = clustered([1, 6, 2, 100, 400, D], t)?.active_heads(&active);
        case.q = with_nans(&case.q, |[_, head, ..]| !active[head])?;
        case.k = with_nans(&case.k, |[_, head, ..]| head == 1)?;
        Ok(case.compact_output())
    };
    let by_group = Rule::Mass { share: 0.7, block: 32, is_by_group: true };
    let pages = |pages| Rule::Pages { pages, size: 16 };

    let mut add = |name: &str,
                   needs: &[Feature],
                   rule,
                   dtypes: &[DType],
                   build: Build,
                   store: fn(Case) -> Result<Case>| {
        let run = move |backend: &Backend, t| {
            let case = store(build(t)?)?;
            check(backend, &mut Rule::selector(rule, backend)?, rule, &case, &case.k)
        };
        checks
            .scenario(format!("selection/{name}"), &[needs, &[BlockSelection]].concat(), run)
            .only(dtypes);
    };
    add("mass/causal", &[], mass(0.8, 32), &[F32, F16, BF16, F8E4M3], prefill, Ok);
    add("mass/none", &[], mass(0.0, 32), &[BF16], prefill, Ok);
    add("mass/all", &[], mass(1.0, 32), &[BF16], prefill, Ok);
    add("mass/other_options", &[], mass(0.6, 32), &[F16], documents, Ok);
    add("mass/ragged", &[], mass(0.7, 25), &[F16], ragged, Ok);
    add("mass/heads_off", &[InactiveHeads], by_group, &[BF16], heads_off, Ok);
    add("mass/paged", &[Paged], mass(0.8, 32), &[BF16], prefill, |case| Ok(case.paged(7)));
    add("pages/unpaged", &[], pages(9), &[F32, BF16], decode, Ok);
    add("mass/negative_scale", &[], mass(0.8, 32), &[BF16], prefill, |case| Ok(case.scale(-0.2)));
    add("pages/negative_scale", &[], pages(9), &[BF16], decode, |case| Ok(case.scale(-0.2)));
    add("pages/all", &[], pages(138), &[BF16], decode, Ok);
    add("pages/int8", &[Paged, QuantisedKeys], pages(9), &[F16], decode, |case| {
        case.paged(16).quantised(I8)
    });
    add("pages/fp8", &[QuantisedKeys], pages(9), &[BF16], decode, |case| case.quantised(F8E4M3));

    checks.scenario("selection/ties", &[BlockSelection], ties).only(&[BF16]).small();
    checks.scenario("selection/outlier", &[BlockSelection], outlier).only(&[BF16]);
    checks.scenario("selection/nan", &[BlockSelection], nan).only(&[BF16]);
    let unpaged = |backend: &Backend, t| steps(backend, t, |case| case);
    checks.scenario("selection/steps/unpaged", &[BlockSelection], unpaged).only(&[BF16]);
    let paged = |backend: &Backend, t| steps(backend, t, |case| case.paged(16));
    checks.scenario("selection/steps/paged", &[BlockSelection, Paged], paged).only(&[BF16]);
}

/// Rows that resemble their neighbours, so that blocks differ in weight.
fn clustered(shape: [usize; 6], dtype: DType) -> Result<Case> {
    let noise = |numbers: [usize; 5]| {
        let mix = |hash: u64, n: usize| {
            (hash ^ hash >> 29 ^ n as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        (mix(numbers.into_iter().fold(1, mix), 0) >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let values = |seed| {
        move |[b, h, row, f]: [usize; 4]| {
            2.0 * noise([seed, b, h, row / 40, f]) + noise([f, row, h, b, seed])
        }
    };
    given(shape, dtype, [&values(1), &values(2), &values(3)])
}

/// Selects and attends. Gives the mask, and the output.
fn run(backend: &Backend, selector: &mut Selector, case: &Case) -> Result<(HostTensor, Outputs)> {
    let (options, [k, v]) = case.as_stored()?;
    let place = |role, tensor: &_| Placed::input(&**backend, tensor, case.storage_of(role));
    let (options, q, k, v) =
        (options.try_map(place)?, place("q", &case.q)?, place("k", &k)?, place("v", &v)?);
    let mut out = Placed::output(&**backend, case.out_dtype, &case.out_shape(), Storage::Packed)?;
    let (options, q, k) = (options.try_map(|_, tensor| tensor.view())?, q.view()?, k.view()?);
    selector
        .select(&options, q, k)?
        .run(backend, Tensors::new(q, k, v.view()?, out.view_mut()?))?;
    let mask = selector.mask().expect("it has just selected");
    let mask = HostTensor::from_f32(DType::Bool, &mask.to_f32().wait()?, mask.layout().shape())?;
    Ok((mask, Outputs::forward(out.read("out")?, None)))
}

/// The choice must be right for the keys `seen`, and the output for that choice.
fn check(
    backend: &Backend,
    selector: &mut Selector,
    rule: Rule,
    case: &Case,
    seen: &HostTensor,
) -> Result<Accuracy> {
    let (mask, outputs) = run(backend, selector, case)?;
    let ([sequences, units, row_blocks, _], judged) =
        (mask.four_axes(), Case { k: seen.clone(), ..case.clone() });
    let (heads, mut dropped) = (case.q.shape()[1] / units, 0);
    for place in 0..sequences * units * row_blocks {
        let [_, sequence, unit, block] =
            crate::host_tensor::unravel(place, [1, sequences, units, row_blocks]);
        let row =
            Row { case: &judged, rule, sequence, heads: unit * heads..(unit + 1) * heads, block };
        let is_kept = |key| mask.at(&[sequence, unit, block, key]) != 0.0;
        dropped += row.judge(is_kept, mask.shape()[3]).map_err(|fault| {
            Error::Mismatch(format!(
                "in row {:?} of the selection, {fault}",
                [sequence, unit, block]
            ))
        })?;
    }
    let case = case.clone().without_lse();
    match rule {
        Rule::Mass { share: 1.0, .. } => case.judge(&outputs),
        Rule::Pages { pages, size } if pages * size >= case.k.shape()[2] => case.judge(&outputs),
        _ if dropped == 0 => Err(Error::Mismatch("the selection dropped nothing".into())),
        _ => case.block_mask(mask, rule.block()).judge(&outputs),
    }
}

/// One row of a selection.
struct Row<'c> {
    case: &'c Case,
    rule: Rule,
    sequence: usize,
    heads: Range<usize>,
    block: usize,
}

impl Row<'_> {
    fn rows(&self) -> Range<usize> {
        let size = self.rule.block()[0];
        self.block * size..self.case.queries(self.sequence).len.min((self.block + 1) * size)
    }

    fn keys(&self, block: usize) -> Range<usize> {
        let size = self.rule.block()[1];
        block * size..self.case.keys(self.sequence).len.min((block + 1) * size)
    }

    fn active_heads(&self) -> impl Iterator<Item = usize> {
        self.heads.clone().filter(|&head| self.case.is_active(head))
    }

    fn any_score(&self, block: usize, test: impl Fn(Position) -> bool) -> bool {
        let rows = self.active_heads().flat_map(|head| self.rows().map(move |row| (head, row)));
        let mut starts = rows.map(|(head, row)| self.case.position(self.sequence, head, row));
        starts.any(|at| self.keys(block).any(|key| test(Position { kv: key as i64, ..at })))
    }

    fn logit(&self, head: usize, block: usize) -> f64 {
        let (case, options) = (self.case, &self.case.options);
        let (queries, keys) = (case.queries(self.sequence), case.keys(self.sequence));
        let (size, kv_head) =
            (case.q.shape()[3], case.position(self.sequence, head, 0).kv_head as usize);
        let factors = options.input_scales.as_ref();
        let factor = factors.map_or(1.0, |[q, k, _]| {
            q.at(&[self.sequence, head]) * k.at(&[self.sequence, kv_head])
        });
        let scale = options.scale.map_or((size as f64).sqrt().recip(), f64::from);
        let term = |feature| {
            let query = self
                .rows()
                .map(|row| case.q.at(&[queries.batch, head, queries.start + row, feature]));
            let query = scale * query.sum::<f64>() / self.rows().len() as f64;
            let products = self.keys(block).map(|key| {
                let at = |feature| [keys.batch, kv_head, keys.start + key, feature];
                let scale = options.kv_scales.as_ref().map_or(1.0, |[scales, _]| scales.at(&at(0)));
                query * case.k.at(&at(feature)) * scale
            });
            match self.rule {
                Rule::Mass { .. } => products.sum::<f64>() / self.keys(block).len() as f64,
                Rule::Pages { .. } => products.fold(f64::NEG_INFINITY, f64::max),
            }
        };
        (0..size).map(term).sum::<f64>() * factor
    }

    /// Counts the candidates that were dropped.
    fn judge(&self, is_kept: impl Fn(usize) -> bool, width: usize) -> Result<usize, String> {
        let (blocks, hidden): (Vec<_>, Vec<_>) =
            (0..width).partition(|&block| self.any_score(block, |at| self.case.keeps(at)));
        if let Some(block) = hidden.into_iter().find(|&block| is_kept(block)) {
            return Err(format!("the hidden block {block} is kept"));
        }
        let mut weights = vec![0.0; blocks.len()];
        for head in self.active_heads() {
            let own: Vec<f64> = blocks.iter().map(|&block| self.logit(head, block).exp()).collect();
            let sum = own.iter().sum::<f64>() * self.active_heads().count() as f64;
            weights.iter_mut().zip(own).for_each(|(weight, own)| *weight += own / sum);
        }

        let (mut total, mut count, mut lightest, mut heaviest_dropped) =
            (0.0, 0, f64::INFINITY, 0.0);
        for (&block, &weight) in blocks.iter().zip(&weights) {
            let is_forced =
                block == blocks[0] || self.any_score(block, |at| (at.q - at.kv).abs() <= NEARBY);
            match (is_kept(block), is_forced) {
                (false, true) => {
                    return Err(format!(
                        "block {block} is the first or a near one, but is dropped"
                    ));
                }
                (false, false) => heaviest_dropped = weight.max(heaviest_dropped),
                (true, _) => (total, count) = (total + weight, count + 1),
            }
            lightest = if is_kept(block) && !is_forced { weight.min(lightest) } else { lightest };
        }
        let (is_whole, has_choice) = (count == blocks.len(), lightest.is_finite());
        let (is_short, is_long) = match self.rule {
            Rule::Mass { share: 1.0, .. } => (true, false),
            Rule::Mass { share, .. } => {
                let share = f64::from(share);
                (total < share - WEIGHT_ERROR, total - lightest > share + WEIGHT_ERROR)
            }
            Rule::Pages { pages, .. } => (count < pages, count > pages),
        };
        if is_short && !is_whole || is_long && has_choice {
            return Err(format!(
                "{count} of {} blocks are kept, with a weight of {total}",
                blocks.len()
            ));
        } else if heaviest_dropped > lightest * (1.0 + WEIGHT_ERROR) {
            return Err(format!(
                "a weight of {heaviest_dropped:e} is dropped, but {lightest:e} is kept"
            ));
        }
        Ok(blocks.len() - count)
    }
}

fn expect_mask(backend: &Backend, rule: Rule, case: &Case, wanted: &[f32]) -> Result<Accuracy> {
    let found = run(backend, &mut rule.selector(backend)?, case)?.0.to_f32();
    if found != wanted {
        return Err(Error::Mismatch(format!("the selection is {found:?}, not {wanted:?}")));
    }
    Ok(Accuracy::default())
}

/// Among equal pages, the latest are kept.
fn ties(backend: &Backend, dtype: DType) -> Result<Accuracy> {
    let case = given([1, 1, 1, 1, 128, D], dtype, [&|_| 1.0; 3])?;
    expect_mask(
        backend,
        Rule::Pages { pages: 4, size: 16 },
        &case,
        &[1., 0., 0., 0., 0., 1., 1., 1.],
    )
}

/// One page is so far ahead that the others' exponentials are 0 in f32. They are still ranked.
fn outlier(backend: &Backend, dtype: DType) -> Result<Accuracy> {
    let key = |[.., key, _]: [usize; 4]| match key / 16 {
        0 => 64.0,
        2 => 1.0,
        _ => -1.0,
    };
    let case = given([1, 1, 1, 1, 128, D], dtype, [&|_| 1.0, &key, &|_| 1.0])?;
    expect_mask(
        backend,
        Rule::Pages { pages: 3, size: 16 },
        &case,
        &[1., 0., 1., 0., 0., 0., 0., 1.],
    )
}

/// An estimate that meets a NaN drops nothing, so the NaN reaches the output as it would have.
fn nan(backend: &Backend, dtype: DType) -> Result<Accuracy> {
    let mut case = clustered([1, 1, 1, 1, 256, D], dtype)?;
    case.k = with_nans(&case.k, |[.., key, feature]| (key, feature) == (100, 5))?;
    expect_mask(backend, mass(0.1, 32), &case, &[1.0; 8])
}

/// A decode loop crosses a page's edge and is cut back. After the first step the old pages are
/// zeroed, so only bounds that were kept give the right choice.
fn steps(backend: &Backend, dtype: DType, store: fn(Case) -> Case) -> Result<Accuracy> {
    let (whole, rule) =
        (clustered([2, 2, 1, 1, 330, D], dtype)?, Rule::Pages { pages: 5, size: 16 });
    let (mut selector, mut accuracy) = (rule.selector(backend)?, Accuracy::default());
    let recent = |index: [usize; 4]| if index[2] < 288 { 0.0 } else { whole.k.at(&index) as f32 };
    for (step, len) in [303, 304, 305, 306, 299].into_iter().enumerate() {
        let mut case = store(whole.clone().kv_lens(&[320, len]));
        if step > 0 {
            case.k = tensor(dtype, whole.k.shape(), recent)?;
        }
        accuracy = accuracy.and(check(backend, &mut selector, rule, &case, &whole.k)?);
    }
    selector.forget();
    let mut case = store(whole.clone().kv_lens(&[320, 299]));
    case.k = tensor(dtype, whole.k.shape(), |index| -whole.k.at(&index) as f32)?;
    Ok(accuracy.and(check(backend, &mut selector, rule, &case, &case.k)?))
}
