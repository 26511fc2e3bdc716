//! Random appends, forks, truncations and frees on a [`KvCache`], beside plain lists of rows.

use std::collections::HashSet;
use std::sync::Arc;

use attn_api::DType::{self, F8E4M3, F32, I8};
use attn_api::{
    Attention, AttentionBackend, CacheConfig, Feature, KvCache, Pairing, Rope, SequenceId, Tensor,
};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::Checks;
use super::build::D;
use crate::{Accuracy, Error, Result};

const OPERATIONS: usize = 90;
const LAYERS: usize = 2;
const Q_HEADS: usize = 2;
/// Few enough that the pool often fills.
const SLOTS: usize = 36;
const ROPE_BASE: f64 = 100.0;
/// Rows are stored exactly and outputs stay below 2, so this leaves room for f32 sums alone.
const TOLERANCE: f64 = 2e-5;

/// A kind of cache. It has one key and value head.
#[derive(Clone, Copy)]
struct Kind {
    dtype: DType,
    page_size: usize,
    value_size: usize,
    /// The pairing, and the first of the features that turn.
    rope: Option<(Pairing, usize)>,
}

pub(super) fn add(checks: &mut Checks) {
    use Feature::{Append, Band, CopyPages, GroupedHeads, Paged, QuantisedKeys, Ragged};
    let plain = Kind { dtype: F32, page_size: 4, value_size: D, rope: None };
    let kinds = [
        ("rope", Kind { rope: Some((Pairing::Halves, 0)), ..plain }),
        (
            "latent",
            Kind { page_size: 1, value_size: 48, rope: Some((Pairing::Neighbours, 48)), ..plain },
        ),
        ("fp8", Kind { dtype: F8E4M3, page_size: 3, ..plain }),
        ("int8", Kind { dtype: I8, ..plain }),
    ];
    let needs = [Paged, Append, CopyPages, Ragged, Band, GroupedHeads, QuantisedKeys];
    for (name, kind) in kinds {
        let needs = &needs[..needs.len() - usize::from(kind.dtype == F32)];
        let run = move |backend: &_, _| run(backend, kind).map(|()| Accuracy::default());
        checks.scenario(format!("cache/model/{name}"), needs, run).only(&[F32]);
    }
}

impl Kind {
    fn is_latent(self) -> bool {
        self.value_size < D
    }

    fn config(self) -> CacheConfig {
        let config = CacheConfig::new(LAYERS, 1, D, self.dtype, SLOTS / self.page_size);
        let config = if self.is_latent() { config.latent(self.value_size) } else { config };
        let rope = self
            .rope
            .map(|(pairing, start)| Rope::new(pairing, D - start, ROPE_BASE).starting_at(start));
        rope.into_iter().fold(config.page_size(self.page_size), CacheConfig::rope)
    }

    /// A row that quantising leaves as it is. Rows differ in size, so a stale scale shows.
    fn row(self, rng: &mut SmallRng) -> Vec<f32> {
        let largest: i8 = if self.dtype == I8 { 127 } else { 14 };
        let step = [0.25, 0.5, 1.0, 2.0][rng.random_range(0..4_usize)]
            / f32::from(largest.cast_unsigned().next_power_of_two());
        let codes =
            (0..D).map(
                |feature| if feature == 5 { largest } else { rng.random_range(-largest..=largest) },
            );
        codes.map(|code| f32::from(code) * step).collect()
    }

    fn rotated(self, row: &[f32], position: usize) -> Vec<f64> {
        let mut row: Vec<f64> = row.iter().map(|&value| value.into()).collect();
        let Some((pairing, start)) = self.rope else { return row };
        let (tail, pairs) = (&mut row[start..], (D - start) / 2);
        for pair in 0..pairs {
            let (i, j) = if pairing == Pairing::Halves {
                (pair, pair + pairs)
            } else {
                (2 * pair, 2 * pair + 1)
            };
            let (sin, cos) =
                (position as f64 / ROPE_BASE.powf(pair as f64 / pairs as f64)).sin_cos();
            (tail[i], tail[j]) = (tail[i] * cos - tail[j] * sin, tail[j] * cos + tail[i] * sin);
        }
        row
    }
}

/// One token's rotated key and its value.
type Token = [Vec<f64>; 2];
/// A sequence's tokens in each layer.
type Text = [Vec<Token>; LAYERS];

fn attend(q: &[f64], tokens: &[Token], features: usize) -> Vec<f64> {
    let dot = |[k, _]: &Token| q.iter().zip(k).map(|(a, b)| a * b).sum::<f64>();
    let weights: Vec<f64> =
        tokens.iter().map(|token| (dot(token) / (D as f64).sqrt()).exp()).collect();
    let weighted =
        |feature: usize| tokens.iter().zip(&weights).map(|([_, v], w)| w * v[feature]).sum::<f64>();
    (0..features).map(|feature| weighted(feature) / weights.iter().sum::<f64>()).collect()
}

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Mismatch(fault())) }
}

struct Model<'b> {
    backend: &'b Arc<dyn AttentionBackend>,
    kind: Kind,
    rng: SmallRng,
    cache: KvCache,
    texts: Vec<(SequenceId, Text)>,
    /// How many steps met a full pool, and how many copied a page.
    full_steps: usize,
    copying_steps: usize,
}

fn run(backend: &Arc<dyn AttentionBackend>, kind: Kind) -> Result<()> {
    let (rng, cache) =
        (SmallRng::seed_from_u64(kind.page_size as u64), KvCache::new(backend, &kind.config())?);
    let mut model =
        Model { backend, kind, rng, cache, texts: Vec::new(), full_steps: 0, copying_steps: 0 };
    for turn in 0..OPERATIONS {
        model.operate().and_then(|()| model.check_pages()).map_err(|error| match error {
            Error::Mismatch(fault) => Error::Mismatch(format!("in operation {turn}, {fault}")),
            other => other,
        })?;
    }
    let is_thorough = model.full_steps > 0 && (model.copying_steps > 0 || kind.page_size == 1);
    ensure(is_thorough, || "the operations never filled the pool, or never copied a page".into())?;
    std::mem::take(&mut model.texts).into_iter().try_for_each(|(id, _)| model.cache.free(id))?;
    model.check_pages()
}

impl Model<'_> {
    fn operate(&mut self) -> Result<()> {
        self.texts.shuffle(&mut self.rng);
        let (choice, count) = (self.rng.random_range(0..10), self.texts.len());
        match (choice, self.texts.last_mut()) {
            (0, _) | (_, None) if count < 6 => self.texts.push((self.cache.add(), Text::default())),
            (1 | 2, Some((id, text))) if count < 6 => {
                let fork = (self.cache.fork(*id)?, text.clone());
                self.texts.push(fork);
            }
            (3, Some((id, text))) => {
                let len = self.rng.random_range(0..=text[0].len());
                text.iter_mut().for_each(|tokens| tokens.truncate(len));
                self.cache.truncate(*id, len)?;
            }
            (0..5, Some((id, _))) => {
                self.cache.free(*id)?;
                self.texts.pop();
            }
            _ => self.step()?,
        }
        Ok(())
    }

    /// Grows the first few texts. One step in five is abandoned after all its writes.
    fn step(&mut self) -> Result<()> {
        let Self { backend, kind, rng, cache, texts, .. } = self;
        let mut grown = texts[..rng.random_range(1..=texts.len().min(3))].to_vec();
        let batch: Vec<_> =
            grown.iter().map(|(id, _)| (*id, rng.random_range(0..6_usize))).collect();
        let (needed, free) = (cache.pages_needed(&batch)?, cache.free_pages());
        let mut step = match cache.step(&batch) {
            Err(attn_api::Error::CacheFull { .. }) if needed > free => {
                self.full_steps += 1;
                return Ok(());
            }
            step => step?,
        };
        let pages = |len: usize| len.div_ceil(kind.page_size);
        let lens = grown.iter().zip(&batch).map(|((_, text), (_, new))| (text[0].len(), new));
        self.copying_steps +=
            usize::from(needed > lens.map(|(len, new)| pages(len + new) - pages(len)).sum());

        let count = step.slots().len();
        for layer in 0..LAYERS {
            let (mut rows, mut wanted): ([Vec<f32>; 3], Vec<f64>) = Default::default();
            for ((_, text), &(_, new)) in grown.iter_mut().zip(&batch) {
                for position in text[layer].len()..text[layer].len() + new {
                    let (k, v) = (kind.row(rng), kind.row(rng));
                    let key = kind.rotated(&k, position);
                    let value = if kind.is_latent() {
                        key.clone()
                    } else {
                        v.iter().map(|&x| x.into()).collect()
                    };
                    text[layer].push([key, value]);
                    for q in [(); Q_HEADS].map(|()| kind.row(rng)) {
                        wanted.extend(attend(
                            &kind.rotated(&q, position),
                            &text[layer],
                            kind.value_size,
                        ));
                        rows[0].extend(q);
                    }
                    rows[1].extend(k);
                    rows[2].extend(v);
                }
            }
            let upload =
                |n: usize, heads| Tensor::from_slice(backend, &rows[n], &[1, count, heads, D]);
            let zeros = |features| Tensor::zeros(backend, F32, &[1, count, Q_HEADS, features]);
            let (inputs, mut rotated, mut out) = (
                [upload(0, Q_HEADS)?, upload(1, 1)?, upload(2, 1)?],
                zeros(D)?,
                zeros(kind.value_size)?,
            );
            let [q, k, v] = inputs.each_ref().map(|input| input.view().transpose(1, 2));
            let queries = Some((q?, rotated.view_mut().transpose(1, 2)?));
            step.append(layer, k?, Some(v?).filter(|_| !kind.is_latent()), queries)?;
            let (q, result) = (rotated.view().transpose(1, 2)?, out.view_mut().transpose(1, 2)?);
            step.attend(layer, &Attention::new().causal(), q, result, None)?;
            for (place, (found, wanted)) in out.to_f32().wait()?.into_iter().zip(wanted).enumerate()
            {
                let fault = || {
                    format!(
                        "output {place} of layer {layer} for {batch:?} is {found}, not {wanted}"
                    )
                };
                ensure((f64::from(found) - wanted).abs() <= TOLERANCE, fault)?;
            }
        }
        if rng.random_range(0..5) > 0 {
            step.commit()?;
            texts.splice(..grown.len(), grown);
        }
        Ok(())
    }

    /// The lengths are the texts' own, and every page is either free or in some table.
    fn check_pages(&self) -> Result<()> {
        let (ids, lens): (Vec<_>, Vec<_>) =
            self.texts.iter().map(|(id, text)| (*id, text[0].len())).unzip();
        let (tables, free) = (self.cache.tables(&ids)?, self.cache.free_pages());
        ensure(tables.lens() == lens, || {
            format!("the lengths are {:?}, not {lens:?}", tables.lens())
        })?;
        let held = tables.ids().iter().collect::<HashSet<_>>().len();
        ensure(held + free == SLOTS / self.kind.page_size, || {
            format!("{held} pages are held and {free} are free")
        })
    }
}
