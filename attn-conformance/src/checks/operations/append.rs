//! Appending rotates and quantises each token's rows into its slot, and touches no other.
//!
//! Without a rotation every bit is fixed. With one, a value may be off by the roundings of its two
//! products, and must lie between what the two ends of that range round to.

use std::sync::Arc;

use attn_api::DType::{self, BF16, F8E4M3, F16, F32, I8};
use attn_api::{Append, AppendTensors, AttentionBackend, Feature, Pairing, Pool, Rope};

use crate::case::largest_code;
use crate::checks::Checks;
use crate::checks::build::{noise, tensor};
use crate::host_tensor::{rounded, unravel};
use crate::judge::Verdict;
use crate::reference::Wanted;
use crate::storage::{Placed, Storage};
use crate::tolerance::bits;
use crate::{Accuracy, Error, HostTensor, Result};

const PAGES: usize = 6;
const KV_HEADS: usize = 2;
const BASE: f64 = 10_000.0;
/// Past what bf16, f16 and then f32 hold exactly, and in no order.
const POSITIONS: [usize; 10] = [0, 1, 257, 4099, 3, 70_001, 1_000_003, 16_777_217, 200_000_033, 2];

#[derive(Clone, Copy)]
struct Setup {
    /// The sources' `B` and `L`.
    tokens: [usize; 2],
    page_size: usize,
    /// `D` and `Dv`. A latent cache has no values.
    sizes: [usize; 2],
    has_queries: bool,
    /// The pools' type, if it is not the sources'.
    pool: Option<DType>,
    has_fixed_scales: bool,
    /// The pairing, the first feature and the width.
    rope: Option<(Pairing, usize, usize)>,
    storage: Storage,
}

const PLAIN: Setup = Setup {
    tokens: [2, 10],
    page_size: 16,
    sizes: [64, 64],
    has_queries: false,
    pool: None,
    has_fixed_scales: false,
    rope: None,
    storage: Storage::Packed,
};
const HALVES: Setup = Setup { rope: Some((Pairing::Halves, 0, 64)), has_queries: true, ..PLAIN };
const NEIGHBOURS: Setup = Setup { rope: Some((Pairing::Neighbours, 0, 64)), ..HALVES };

pub(super) fn add(checks: &mut Checks) {
    let partial = |pairing, start, width| Setup { rope: Some((pairing, start, width)), ..HALVES };
    let into = |pool, setup| Setup { pool: Some(pool), ..setup };
    let fixed = |pool| Setup { has_fixed_scales: true, ..into(pool, PLAIN) };
    let odd = Setup { sizes: [37, 3], page_size: 7, ..partial(Pairing::Halves, 3, 22) };
    let latent = Setup { sizes: [576, 0], ..partial(Pairing::Neighbours, 512, 64) };
    let setups: [(&str, Setup, &[DType]); 17] = [
        ("plain", PLAIN, &[F32, F16, BF16]),
        ("narrowing", into(BF16, Setup { page_size: 1, tokens: [5, 1], ..PLAIN }), &[F32]),
        ("empty", Setup { tokens: [1, 0], ..HALVES }, &[F32]),
        ("rope/halves", HALVES, &[F32, BF16]),
        ("rope/neighbours", NEIGHBOURS, &[F32, F16]),
        ("rope/partial_halves", partial(Pairing::Halves, 0, 24), &[BF16]),
        ("rope/latent", latent, &[BF16]),
        ("fp8/computed_scales", into(F8E4M3, Setup { sizes: [128, 128], ..PLAIN }), &[F32, BF16]),
        ("fp8/fixed_scales", fixed(F8E4M3), &[F16]),
        ("fp8/rope", into(F8E4M3, HALVES), &[BF16]),
        ("int8/computed_scales", into(I8, PLAIN), &[F32, F16]),
        ("int8/fixed_scales", fixed(I8), &[BF16]),
        ("int8/rope", into(I8, NEIGHBOURS), &[F32]),
        ("view/position_major", Setup { storage: Storage::Swapped(1, 2), ..HALVES }, &[BF16]),
        ("view/transposed", into(F16, Setup { storage: Storage::Swapped(2, 3), ..odd }), &[F32]),
        ("view/odd_halves", Setup { storage: Storage::Offset(1), ..odd }, &[BF16]),
        ("view/odd_bytes", into(I8, Setup { storage: Storage::Offset(1), ..odd }), &[F16]),
    ];
    for (name, setup, dtypes) in setups {
        let run = move |backend: &_, dtype| setup.run(backend, dtype);
        let check = checks.scenario(format!("append/{name}"), &[Feature::Append], run);
        check.only(dtypes);
        if name == "view/odd_bytes" {
            check.small();
        }
    }
    checks.scenario("append/rope/angle", &[Feature::Append], known_angle).only(&[BF16]);
}

/// One source and its target, on the device, with what the target should hold.
struct Write {
    name: &'static str,
    source: HostTensor,
    placed_source: Placed,
    target: Target,
    scales: Option<Target>,
}

struct Target {
    placed: Placed,
    wanted: Vec<Wanted>,
}

impl Target {
    fn new(backend: &dyn AttentionBackend, before: &HostTensor, storage: Storage) -> Result<Self> {
        let wanted = before.values().map(Wanted::exactly).collect();
        Ok(Self { placed: Placed::input(backend, before, storage)?, wanted })
    }

    fn judge(&self, name: &str, verdict: &mut Verdict) -> Result<()> {
        verdict.compare(name, &self.placed.read(name)?, self.wanted.iter().copied().enumerate());
        Ok(())
    }
}

fn between(low: f32, high: f32) -> Wanted {
    let (low, high) = (f64::from(low), f64::from(high));
    Wanted { value: (low + high) / 2.0, allowed: (high - low).abs() / 2.0 }
}

impl Setup {
    /// Appends, and then updates the plan to other slots and positions and appends again.
    fn run(self, backend: &Arc<dyn AttentionBackend>, dtype: DType) -> Result<Accuracy> {
        let roles = [
            ("k pool", KV_HEADS, self.sizes[0]),
            ("v pool", KV_HEADS, self.sizes[1]),
            ("q", 3 * KV_HEADS * usize::from(self.has_queries), self.sizes[0]),
        ];
        let roles = roles.into_iter().filter(|(_, heads, size)| heads * size > 0);
        let writes = roles.map(|role| self.write(&**backend, dtype, role));
        let mut writes = writes.collect::<Result<Vec<_>>>()?;

        let (tokens, room) = (self.tokens[0] * self.tokens[1], PAGES * self.page_size);
        let (mut plan, mut verdict) = (None, Verdict::default());
        for step in 0..2 {
            // Runs of neighbours that cross pages, with gaps between the runs.
            let slot = |token: usize| match token == 3 - step {
                true => Append::SKIP,
                false => ((token + token / 7 * 3 + step * 13 + room - 5) % room) as u32,
            };
            let slots: Vec<u32> = (0..tokens).map(slot).collect();
            let positions: Vec<usize> = (0..tokens).map(|n| POSITIONS[n % 10] + step).collect();
            let mut append = Append::new(&slots);
            if let Some((pairing, start, width)) = self.rope {
                append =
                    append.rope(&Rope::new(pairing, width, BASE).starting_at(start), &positions);
            }
            let plan = match &mut plan {
                None => plan.insert(append.plan(backend, self.tensors(&mut writes)?)?),
                Some(plan) => {
                    plan.update(&append)?;
                    plan
                }
            };
            plan.run(self.tensors(&mut writes)?)?;
            for write in &mut writes {
                self.expect(write, &slots, &positions)?;
                write.target.judge(write.name, &mut verdict)?;
                let name = format!("{} scales", write.name);
                write.scales.iter().try_for_each(|scales| scales.judge(&name, &mut verdict))?;
            }
        }
        verdict.finish()
    }

    fn write(
        self,
        backend: &dyn AttentionBackend,
        dtype: DType,
        (name, heads, size): (&'static str, usize, usize),
    ) -> Result<Write> {
        let shape = [self.tokens[0], heads, self.tokens[1], size];
        let pool = self.pool.filter(|_| name != "q").unwrap_or(dtype);
        let is_quantised = matches!(pool, F8E4M3 | I8);
        let (values, own) = (noise(F32, &[2, shape.iter().product()], 1.0)?, name == "v pool");
        let source = HostTensor::generate(dtype, &shape, |place| match unravel(place, shape) {
            [0, 0, 4, _] => 0.0,
            [0, 1, 4, 1] if self.rope.is_none() => f32::NAN,
            [0, 0, 5, 2] if self.rope.is_none() && is_quantised => f32::NEG_INFINITY,
            // Each is halfway between two codes, under a scale of 1.
            [0, 1, 5, 0] => largest_code(pool),
            [0, 1, 5, feature] => [0.5, -1.5, 2.5, 17.0, -19.0][feature % 5],
            [.., token, _] => values.at(&[own.into(), place]) as f32 * [1.0, 30.0, 0.02][token % 3],
        })?;

        let target = if name == "q" { shape } else { [PAGES, heads, self.page_size, size] };
        let scales = match self.has_fixed_scales {
            true => tensor(F32, &[1, heads, 1, 1], |[_, head, ..]| [0.03, 1.0][head])?,
            false => noise(F32, &[PAGES, heads, self.page_size, 1], 1.0)?,
        };
        Ok(Write {
            name,
            placed_source: Placed::input(backend, &source, self.storage)?,
            source,
            target: Target::new(backend, &noise(pool, &target, 20.0)?, self.storage)?,
            scales: is_quantised
                .then(|| Target::new(backend, &scales, self.storage))
                .transpose()?,
        })
    }

    fn tensors(self, writes: &mut [Write]) -> Result<AppendTensors<'_>> {
        let mut tensors: Option<AppendTensors<'_>> = None;
        for Write { name, placed_source, target, scales, .. } in writes {
            let (source, rows) = (placed_source.view()?, target.placed.view_mut()?);
            if *name == "q" {
                tensors = tensors.map(|tensors| tensors.queries(source, rows));
                continue;
            }
            let pool = match scales {
                None => Pool::new(rows),
                Some(Target { placed, .. }) => match self.has_fixed_scales {
                    true => Pool::with_fixed_scales(rows, placed.view()?),
                    false => Pool::quantised(rows, placed.view_mut()?),
                },
            };
            tensors = Some(match tensors {
                None => AppendTensors::new(source, pool),
                Some(tensors) => tensors.values(source, pool),
            });
        }
        Ok(tensors.expect("there are keys"))
    }

    /// Records what one append should have written.
    fn expect(self, write: &mut Write, slots: &[u32], positions: &[usize]) -> Result<()> {
        let [_, heads, len, size] = write.source.four_axes();
        let dtype = write.target.placed.view()?.layout().dtype();
        let found = write.scales.as_ref().map(|scales| scales.placed.read("scales")).transpose()?;
        for row in 0..slots.len() * heads {
            let (head, token) = (row / len % heads, row / len / heads * len + row % len);
            let (page, slot) = (slots[token] as usize / self.page_size, slots[token] as usize);
            let to = match write.name {
                "q" => row,
                _ if slots[token] == Append::SKIP => continue,
                _ => (page * heads + head) * self.page_size + slot % self.page_size,
            };
            let values: Vec<f64> = (0..size).map(|f| write.source.value(row * size + f)).collect();
            let ranges = self.rotated(&values, (write.name != "v pool").then(|| positions[token]));
            let wanted = &mut write.target.wanted[to * size..][..size];
            let (Some(scales), Some(found)) = (&mut write.scales, &found) else {
                let round =
                    |&[low, high]: &[f32; 2]| between(rounded(dtype, low), rounded(dtype, high));
                wanted.iter_mut().zip(&ranges).for_each(|(wanted, range)| *wanted = round(range));
                continue;
            };
            let limit = largest_code(dtype);
            if !self.has_fixed_scales {
                scales.wanted[to] = computed_scale(&ranges, limit);
            }
            // The codes follow from the scale that was stored, which is judged by itself.
            let scale = found.at(&[page, head, slot % self.page_size, 0]) as f32;
            let code = |x: f32| match scale.is_nan() {
                true => 0.0,
                false => rounded(dtype, (x * scale.recip()).clamp(-limit, limit)),
            };
            for (wanted, &[low, high]) in wanted.iter_mut().zip(&ranges) {
                *wanted = between(code(low), code(high));
            }
        }
        Ok(())
    }

    /// The least and the greatest f32 that each feature may become at this position.
    fn rotated(self, row: &[f64], position: Option<usize>) -> Vec<[f32; 2]> {
        let mut ranges: Vec<[f32; 2]> = row.iter().map(|&value| [value as f32; 2]).collect();
        let Some(((pairing, start, width), position)) = self.rope.zip(position) else {
            return ranges;
        };
        for pair in 0..width / 2 {
            let [first, second] = match pairing {
                Pairing::Halves => [start + pair, start + width / 2 + pair],
                Pairing::Neighbours => [start + 2 * pair, start + 2 * pair + 1],
            };
            let angle = position as f64 * BASE.powf(-2.0 * pair as f64 / width as f64);
            let ((sin, cos), a, b) = (angle.sin_cos(), row[first], row[second]);
            let error = bits(22) * (a.abs() + b.abs());
            for (feature, value) in [(first, a * cos - b * sin), (second, b * cos + a * sin)] {
                ranges[feature] = [(value - error) as f32, (value + error) as f32];
            }
        }
        ranges
    }
}

fn computed_scale(ranges: &[[f32; 2]], limit: f32) -> Wanted {
    if !ranges.as_flattened().iter().all(|value| value.is_finite()) {
        return Wanted::exactly(f64::NAN);
    }
    let scale = |pick: fn(f32, f32) -> f32| {
        let sizes = ranges.iter().map(|[low, high]| pick(low.abs(), high.abs()));
        (sizes.fold(0.0, f32::max) * limit.recip()).max(bits(60) as f32)
    };
    between(scale(f32::min), scale(f32::max))
}

/// The pair (1, 0) at position 257 and frequency 1. An angle in bf16 would be that of 256.
fn known_angle(backend: &Arc<dyn AttentionBackend>, dtype: DType) -> Result<Accuracy> {
    let shape = [1, 1, 1, 2];
    let pair = HostTensor::from_f32(dtype, &[1.0, 0.0], &shape)?;
    let pair = Placed::input(&**backend, &pair, Storage::Packed)?;
    let mut pool = Placed::output(&**backend, dtype, &shape, Storage::Packed)?;
    let append = Append::new(&[0]).rope(&Rope::with_frequencies(Pairing::Halves, &[1.0]), &[257]);
    append.run(backend, AppendTensors::new(pair.view()?, Pool::new(pool.view_mut()?)))?;
    let (found, wanted) =
        (pool.read("pool")?.to_f32(), [0.8193, -0.5734].map(|x| rounded(dtype, x)));
    if found != wanted {
        return Err(Error::Mismatch(format!("the pair became {found:?}, not {wanted:?}")));
    }
    Ok(Accuracy::default())
}
