//! Random masks and score changes, each with its meaning in plain Rust.
//!
//! One generator gives their form, which a block of seeds shares, and another their numbers.

use std::sync::Arc;

use attn_api::expr::{Slot, Table};
use attn_api::{DType, SparseMask};
use attn_sparse::masks::{
    Causal, Chunked, Dilated, Documents, GlobalTokens, KeyRange, Per, PrefixLm, SlidingWindow,
    Streaming,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::among;
use super::lengths::{Batch, length};
use super::structure::Structure;
use crate::case::normal;
use crate::checks::recipe::{Recipe, STEPS};
use crate::mask_check::{lowered_keeps, point};
use crate::{Case, Position, Result};

type Keeps = Box<dyn Fn(Position) -> bool + Send + Sync>;
type Mask = (Arc<dyn SparseMask>, Keeps);

/// `bare` has its sequences, and no other option yet.
pub(super) fn add(
    bare: Case,
    numbers: &mut SmallRng,
    structure: &Structure,
    batch: &Batch,
) -> Result<Case> {
    let mut case = bare.clone();
    let mut source = Source { form: SmallRng::seed_from_u64(0), numbers, bare: &bare, batch };
    if let Some(seed) = structure.mask_form {
        source.form = SmallRng::seed_from_u64(seed);
        let (mask, keeps) = source.mask(2)?;
        case = case.mask(mask, keeps);
    }
    if let Some(seed) = structure.score_form {
        source.form = SmallRng::seed_from_u64(seed);
        for _ in 0..source.form.random_range(1..=2) {
            case = source.change_score(case)?;
        }
    }
    Ok(case)
}

struct Source<'a> {
    form: SmallRng,
    numbers: &'a mut SmallRng,
    bare: &'a Case,
    batch: &'a Batch,
}

fn both(mask: impl SparseMask, keeps: impl Fn(Position) -> bool + Send + Sync + 'static) -> Mask {
    (Arc::new(mask), Box::new(keeps))
}

impl Source<'_> {
    /// A length for all, for each head, for each sequence or for each of both.
    fn size(&mut self) -> (Per<usize>, impl Fn(Position) -> i64 + Send + Sync + use<>) {
        let Batch { sequences, heads, .. } = *self.batch;
        let [by_sequence, by_head] = [0.25; 2].map(|share| self.form.random_bool(share));
        let row = if by_head { heads } else { 1 };
        let count = row * if by_sequence { sequences } else { 1 };
        let most = self.batch.keys.longest() + 2;
        let sizes = Vec::from_iter((0..count).map(|_| length(self.numbers, most)));
        let per = match (by_sequence, by_head) {
            (false, false) => Per::from(sizes[0]),
            (false, true) => Per::head(sizes.clone()),
            (true, false) => Per::sequence(sizes.clone()),
            (true, true) => Per::sequence_and_head(heads, sizes.clone()),
        };
        let at = move |at: Position| {
            sizes[(at.batch as usize * row + at.head as usize % row) % count] as i64
        };
        (per, at)
    }

    /// For each sequence, up to three of its keys in rising order.
    fn tokens(&mut self) -> Vec<Vec<usize>> {
        let tokens = |sequence| {
            let len = self.batch.keys.len(sequence);
            let mut tokens =
                Vec::from_iter((0..len.min(3)).map(|_| self.numbers.random_range(0..len)));
            tokens.sort_unstable();
            tokens
        };
        (0..self.batch.sequences).map(tokens).collect()
    }

    fn recipe(&mut self) -> Recipe {
        let steps = Vec::from_iter((0..4).map(|_| self.form.random_range(0..STEPS)));
        Recipe::new(self.form.random(), steps)
    }

    fn mask(&mut self, depth: usize) -> Result<Mask> {
        let kind = self.form.random_range(0..if depth == 0 { 10 } else { 16 });
        if kind >= 10 {
            let ((a, keeps_a), (b, keeps_b)) = (self.mask(depth - 1)?, self.mask(depth - 1)?);
            return Ok(match kind {
                10 | 11 => both(a.and(b), move |at| keeps_a(at) && keeps_b(at)),
                12 => both(a.and(b.not()), move |at| keeps_a(at) && !keeps_b(at)),
                13 => both(a.not().or(b), move |at| !keeps_a(at) || keeps_b(at)),
                _ => both(a.or(b), move |at| keeps_a(at) || keeps_b(at)),
            });
        }
        let ((first, a), (second, b)) = (self.size(), self.size());
        Ok(match kind {
            0 => both(Causal, |at| at.kv <= at.q),
            1 => both(SlidingWindow::new(first, second), move |at| {
                (at.q - a(at)..=at.q + b(at)).contains(&at.kv)
            }),
            2 => both(Chunked::new(first), move |at| at.q.div_euclid(a(at)) == at.kv / a(at)),
            3 => both(PrefixLm::new(first), move |at| at.kv <= at.q || at.kv < a(at)),
            4 => both(Streaming::new(first, second), move |at| {
                at.kv <= at.q && (at.kv < a(at) || at.q - at.kv <= b(at))
            }),
            5 => both(Dilated::new(first), move |at| (at.q - at.kv) % a(at) == 0),
            6 => both(KeyRange::new(0, first), move |at| at.kv < a(at)),
            7 => {
                let tokens = self.tokens();
                both(GlobalTokens::each(Per::sequence(tokens.clone())), move |at| {
                    let mut tokens = tokens[at.batch as usize].iter();
                    tokens.any(|&token| [at.q, at.kv].contains(&(token as i64)))
                })
            }
            8 if self.batch.has_queries_among_keys() => self.documents(),
            8 => both(Causal, |at| at.kv <= at.q),
            _ => {
                let recipe = self.recipe();
                let alone = self.bare.clone().mask(recipe.clone(), |_| true).problem()?;
                both(recipe, move |at| lowered_keeps(&alone, &[], at))
            }
        })
    }

    fn documents(&mut self) -> Mask {
        let starts = self.tokens();
        let lengths = starts.iter().enumerate().map(|(sequence, starts)| {
            let edges = [&[0], &starts[..], &[self.batch.keys.len(sequence)]].concat();
            Vec::from_iter(edges.windows(2).map(|pair| pair[1] - pair[0]))
        });
        both(Documents::each(Per::sequence(lengths)), move |at| {
            let mut starts = starts[at.batch as usize].iter();
            starts.all(|&start| (at.q < start as i64) == (at.kv < start as i64))
        })
    }

    fn change_score(&mut self, case: Case) -> Result<Case> {
        let gain: f32 = self.numbers.random_range(0.25..1.5);
        let wide = f64::from(gain);
        Ok(match self.form.random_range(0..6) {
            0 => case.score(
                |s, _| s.tanh() * gain + (s * s + 1.0).sqrt(),
                move |s, _| s.tanh() * wide + (s * s + 1.0).sqrt(),
            ),
            1 => case.score(
                |s, at| (s * gain).when((at.kv() % 3).ne(0), s.max(-1.0)),
                move |s, at| if at.kv % 3 != 0 { s * wide } else { s.max(-1.0) },
            ),
            2 => {
                let entries = normal(DType::F32, &[length(self.numbers, 40)], 1.0, self.numbers)?;
                let (table, last) = (Table::new(entries.to_f32()), entries.len() as i64 - 1);
                case.score(
                    |s, at| s + table.at((at.q() - at.kv()) / 3 + at.head()),
                    move |s, at| {
                        let index = (at.q - at.kv).div_euclid(3) + at.head;
                        s + entries.value(index.clamp(0, last) as usize)
                    },
                )
            }
            3 | 4 if case.tables.is_empty() => {
                let (slot, heads) = (Slot::<f32>::new(), self.batch.heads);
                let dtype = among(&mut self.form, &[DType::F32, DType::F32, DType::BF16]);
                let buckets = length(self.numbers, 33);
                let table = normal(dtype, &[buckets, heads], 1.0, self.numbers)?;
                let place = move |at: Position| {
                    let bucket = ((at.kv - at.q).div_euclid(8) + 9).clamp(0, buckets as i64 - 1);
                    bucket as usize * heads + at.head as usize
                };
                case.table(&slot, table).score_reading(
                    |s, at| s + slot.at([(at.kv() - at.q()) / 8 + 9, at.head()]),
                    0,
                    place,
                    |s, entry| s + entry,
                )
            }
            _ => {
                let recipe = self.recipe();
                let alone = self.bare.clone().score(|s, at| recipe.change(s, at), |s, _| s);
                let alone = alone.problem()?;
                let added = move |at| {
                    let program = alone.score().expect("a score change was added");
                    f32::from_bits(program.evaluate(0.0, &point(&alone, at), &[]).to_bits())
                };
                case.score(|s, at| recipe.change(s, at), move |s, at| s + f64::from(added(at)))
            }
        })
    }
}
