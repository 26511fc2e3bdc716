// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! A mask with its own classifier and its own check, and a score change that reads a table.

use attn_conformance::{Case, Position, Result, check_mask};
use attn_kit::backend::Problem;
use attn_kit::expr::{Bool, Coords, F32, Table};
use attn_kit::masks::Causal;
use attn_kit::{Coverage, DType, Error, Pattern, Region, SparseMask, registry};

/// A query sees its own page of text, and the last `SUMMARY` keys of every other page.
#[derive(Clone, Copy)]
struct Summaries {
    page: i32,
}

const SUMMARY: i32 = 3;
const PAGE: i64 = 50;
const MASK: Summaries = Summaries { page: PAGE as i32 };

impl SparseMask for Summaries {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        (at.q() / self.page).eq(at.kv() / self.page) | (at.kv() % self.page).ge(self.page - SUMMARY)
    }

    fn classify(&self, region: &Region) -> Option<Coverage> {
        let (page, queries, keys) = (i64::from(self.page), region.positions(), region.keys());
        let pages = |first: i64, last: i64| first.div_euclid(page)..=last.div_euclid(page);
        let last_key = keys.end as i64 - 1;
        let (own, seen) =
            (pages(queries.start, queries.end - 1), pages(keys.start as i64, last_key));
        if seen.start() != seen.end() {
            None
        } else if own == seen {
            Some(Coverage::Full)
        } else if !own.contains(seen.start()) && last_key % page < page - i64::from(SUMMARY) {
            Some(Coverage::Empty)
        } else {
            Some(Coverage::Partial)
        }
    }

    fn check(&self, _: &Problem) -> attn_kit::Result<()> {
        if self.page < SUMMARY {
            let reason = "a page is shorter than its summary".into();
            return Err(Error::InvalidOption { option: "summaries", reason });
        }
        Ok(())
    }
}

fn keeps(Position { q, kv, .. }: Position) -> bool {
    q.div_euclid(PAGE) == kv / PAGE || kv % PAGE >= PAGE - i64::from(SUMMARY)
}

const RATES: [f32; 2] = [0.5, 0.125];

/// Fades far keys by the log of their distance, at a rate for each head, and bounds the result.
fn fade<'t>(score: F32<'t>, at: Coords<'t>) -> F32<'t> {
    let distance = (at.q() - at.kv()).abs().to_f32();
    ((score - Table::new(RATES).at(at.head()) * (distance + 1.0).ln()) / 4.0).tanh() * 4.0
}

fn faded(score: f64, Position { head, q, kv, .. }: Position) -> f64 {
    let distance = (q - kv).abs() as f64;
    ((score - f64::from(RATES[head as usize]) * distance.ln_1p()) / 4.0).tanh() * 4.0
}

#[test]
fn passes_the_mask_check() -> Result<()> {
    for shape in [[1, 2, 300, 300], [2, 1, 7, 420], [1, 1, 260, 130]] {
        check_mask(MASK, shape)?;
    }
    Ok(())
}

#[test]
fn is_counted_and_refused() -> Result<()> {
    let density = Pattern::of(MASK, [1, 1, 200, 200])?.density();
    assert!((density - (50.0 + 3.0 * 3.0) / 200.0).abs() < 1e-9, "{density}");
    let short = Pattern::of(Summaries { page: 2 }, [1, 1, 200, 200]);
    assert!(matches!(short, Err(Error::InvalidOption { .. })));
    Ok(())
}

#[test]
fn gives_the_reference_results_and_gradients() -> Result<()> {
    let case = Case::random([2, 2, 1, 90, 230, 16], DType::F32, 1)?
        .mask(Causal.and(MASK), |at| at.kv <= at.q && keeps(at))
        .score(fade, faded);
    case.check_masks()?;
    case.judge(&case.run(&registry::named("tiled")?)?)?;

    let trained = case.random_d_out(2)?;
    trained.judge(&trained.run(&registry::named("cpu")?)?)?;
    Ok(())
}
