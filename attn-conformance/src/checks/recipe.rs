//! Seeded random expressions whose results do not depend on how a device rounds.
//!
//! Their floats are small multiples of 1/4, on which every operation used here is exact. The
//! inexact ones are left to a check of their own, where nothing jumps.

use attn_api::SparseMask;
use attn_api::expr::{Bool, Coords, F32, I32, Table};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

/// The operations that a step can be. The first [`INTEGER_STEPS`] take integers alone.
pub(crate) const STEPS: usize = 41;
const INTEGER_STEPS: usize = 19;

/// Where integer division, shifts and wrapping go wrong.
const EDGES: [i32; 13] = [0, 1, -1, 2, -7, 7, 31, 32, 33, -32, 1 << 30, i32::MAX, i32::MIN];

#[derive(Clone)]
pub(crate) struct Recipe {
    seed: u64,
    steps: Vec<usize>,
    /// Whether every step takes one edge value by row and one by key.
    is_on_edges: bool,
}

impl Recipe {
    /// These steps in a seeded order, each on seeded earlier values.
    pub(crate) fn new(seed: u64, steps: impl IntoIterator<Item = usize>) -> Self {
        let mut steps: Vec<usize> = steps.into_iter().collect();
        steps.shuffle(&mut SmallRng::seed_from_u64(seed));
        Self { seed, steps, is_on_edges: false }
    }

    /// Every integer operation, on every pair of edge values.
    pub(super) fn on_edges() -> Self {
        Self { is_on_edges: true, ..Self::new(0, 0..INTEGER_STEPS) }
    }

    /// Adds one of eight levels to the score. A change in any step's value is likely to move it.
    pub(crate) fn change<'t>(&self, score: F32<'t>, at: Coords<'t>) -> F32<'t> {
        score + self.trace(at).level().to_f32() * 0.5
    }

    fn trace<'t>(&self, at: Coords<'t>) -> Tracer<'t> {
        let mut tracer = Tracer::new(at, self.seed, self.is_on_edges);
        self.steps.iter().for_each(|&step| tracer.step(step));
        tracer
    }
}

impl SparseMask for Recipe {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        let mut tracer = self.trace(at);
        tracer.level().ge(-2) ^ tracer.bool()
    }
}

struct Tracer<'t> {
    at: Coords<'t>,
    rng: SmallRng,
    edges: Option<[I32<'t>; 2]>,
    ints: Vec<I32<'t>>,
    floats: Vec<F32<'t>>,
    bools: Vec<Bool<'t>>,
    /// Of every step's value, so that none is pruned.
    checksum: I32<'t>,
}

impl<'t> Tracer<'t> {
    fn new(at: Coords<'t>, seed: u64, is_on_edges: bool) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let edges = Table::new(EDGES);
        let mut ints = vec![at.batch(), at.head(), at.kv_head(), at.q_len(), at.kv_len()];
        ints.extend([at.parameter(rng.random_range(-9..40)), at.constant(rng.random_range(-9..9))]);
        ints.extend([at.row(), at.q(), at.kv(), at.q() - at.kv()]);
        let quarters = |value: I32<'t>| (value - 40).to_f32() * 0.25;
        Self {
            at,
            rng,
            edges: is_on_edges
                .then(|| [at.row(), at.kv()].map(|n| edges.at(n % EDGES.len() as i32))),
            ints,
            floats: vec![
                at.constant(-0.75),
                at.parameter(2.5),
                quarters(at.q()),
                quarters(at.kv()),
            ],
            bools: vec![at.parameter(true), (at.row() & 8).eq(0), at.kv().lt(at.q())],
            checksum: at.head() + at.kv_head() * at.q_len() + at.batch() * at.kv_len(),
        }
    }

    /// From -4 to 3.
    fn level(&self) -> I32<'t> {
        (self.checksum * 0x2545_f491) >> 29
    }

    /// Later values are likelier, which makes the expression deep.
    fn pick<T: Copy>(rng: &mut SmallRng, pool: &[T]) -> T {
        pool[rng.random_range(0..pool.len()).max(rng.random_range(0..pool.len()))]
    }

    fn int(&mut self) -> I32<'t> {
        Self::pick(&mut self.rng, &self.ints)
    }

    fn bool(&mut self) -> Bool<'t> {
        Self::pick(&mut self.rng, &self.bools)
    }

    fn step(&mut self, step: usize) {
        let [a, b] = self.edges.unwrap_or([self.int(), self.int()]);
        let [x, y] = [(); 2].map(|()| Self::pick(&mut self.rng, &self.floats));
        let [p, q] = [self.bool(), self.bool()];
        let entries: [i32; 23] = std::array::from_fn(|_| self.rng.random_range(-50..50));
        match step {
            0 => self.add_int(a + b),
            1 => self.add_int(a - b),
            2 => self.add_int(a * b),
            3 => self.add_int(a / b),
            4 => self.add_int(a % b),
            5 => self.add_int(a.min(b)),
            6 => self.add_int(a.max(b)),
            7 => self.add_int(a & b),
            8 => self.add_int(a | b),
            9 => self.add_int(a ^ b),
            10 => self.add_int(a << b),
            11 => self.add_int(a >> b),
            12 => self.add_int(-a + !b),
            13 => self.add_int(a.abs()),
            14 => self.add_bool(a.lt(b)),
            15 => self.add_bool(a.le(b)),
            16 => self.add_bool(a.eq(b) ^ a.ne(3)),
            // Backends have ways of their own to divide by a number that is known early.
            17 => self.add_int(a / self.at.constant(-7) + b % self.at.constant(8) + b / -3 + a % 5),
            18 => self.add_int(Table::new(entries).at(b)),
            19 => self.add_int(a.when(p, b)),
            20 => self.add_int(p.to_i32()),
            21 => self.add_int(x.to_i32()),
            22 => self.add_float(x + y),
            23 => self.add_float(x - y),
            24 => self.add_float(((x * y).clamp(-99.0, 99.0) * 4.0).floor() * 0.25),
            25 => self.add_float(x.min(y)),
            26 => self.add_float(x.max(y)),
            27 => self.add_float(-x),
            28 => self.add_float(x.abs()),
            29 => self.add_float(x.floor()),
            30 => self.add_float((a % 64).to_f32()),
            31 => self.add_float(x.when(p, y)),
            32 => self.add_float(Table::new(entries.map(|n| n as f32 / 4.0)).at(a)),
            33 => self.add_bool(x.lt(y)),
            34 => self.add_bool(x.le(y)),
            35 => self.add_bool(x.eq(y) ^ x.ne(2.5)),
            36 => self.add_bool(p & q),
            37 => self.add_bool(p | q),
            38 => self.add_bool(p ^ !q),
            39 => self.add_bool(p.when(a.gt(b), q)),
            _ => self.add_bool(Table::new(entries.map(|n| n > 0)).at(a)),
        }
    }

    fn mix(&mut self, value: I32<'t>) {
        self.checksum = self.checksum * self.at.constant(31) + value;
    }

    fn add_int(&mut self, value: I32<'t>) {
        self.mix(value);
        self.ints.push(value);
    }

    fn add_float(&mut self, value: F32<'t>) {
        self.mix((value * self.at.constant(4.0)).to_i32());
        self.floats.push(value);
    }

    fn add_bool(&mut self, value: Bool<'t>) {
        self.mix(value.to_i32());
        self.bools.push(value);
    }
}

#[cfg(test)]
mod tests {
    use attn_sparse::masks::from_expr;

    use super::*;
    use crate::check_mask;

    #[test]
    fn random_masks_are_classified_as_brute_force_finds_them() {
        for seed in 0..150 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let steps: Vec<usize> = (0..=seed % 12).map(|_| rng.random_range(0..STEPS)).collect();
            let recipe = Recipe::new(seed, steps);
            // Without the checksum, which no interval could see through.
            let mask = from_expr(move |at| {
                let mut tracer = recipe.trace(at);
                let compared = tracer.int().le(tracer.int());
                if seed % 2 == 0 { compared & tracer.bool() } else { compared | !tracer.bool() }
            });
            let shape = [2, 2, rng.random_range(1..70), rng.random_range(1..90)];
            check_mask(mask, shape).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        }
    }
}
