use attn_api::SparseMask;
use attn_api::expr::{Bool, Coords, F32, I32, Table};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// The expression that this seed draws, from every operation of the language.
pub struct RandomMask(pub u64);

impl SparseMask for RandomMask {
    fn keep<'t>(&self, at: Coords<'t>) -> Bool<'t> {
        Drawing { rng: SmallRng::seed_from_u64(self.0), at }.truth(3)
    }
}

struct Drawing<'t> {
    rng: SmallRng,
    at: Coords<'t>,
}

impl<'t> Drawing<'t> {
    fn pick(&mut self, choices: u32) -> u32 {
        self.rng.random_range(0..choices)
    }

    fn number(&mut self) -> i32 {
        let edges = [0, -1, 7, 31, 32, 1 << 26, i32::MAX, i32::MAX - 20, i32::MIN];
        if self.pick(4) == 0 {
            *edges.choose(&mut self.rng).unwrap()
        } else {
            self.pick(50) as i32 - 12
        }
    }

    fn real(&mut self) -> f32 {
        let edges =
            [0.0, -0.0, 1e-40, f32::MAX, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN];
        if self.pick(8) == 0 {
            *edges.choose(&mut self.rng).unwrap()
        } else {
            self.rng.random_range(-9.0..20.0)
        }
    }

    fn truth(&mut self, depth: u32) -> Bool<'t> {
        let below = depth.saturating_sub(1);
        match self.pick(if depth == 0 { 9 } else { 14 }) {
            0 => self.int(depth).lt(self.int(below)),
            1 => self.int(depth).le(self.int(below)),
            2 => self.int(depth).eq(self.int(below)),
            3 => self.int(depth).ne(self.int(below)),
            4 => self.float(depth).lt(self.float(below)),
            5 => self.float(depth).le(self.float(below)),
            6 => self.float(depth).eq(self.float(below)),
            7 => self.float(depth).ne(self.float(below)),
            8 => Table::new((0..40).map(|_| self.pick(6) > 0)).at(self.int(below)),
            9 => self.truth(below) & self.truth(below),
            10 => self.truth(below) | self.truth(below),
            11 => self.truth(below) ^ self.truth(below),
            12 => !self.truth(below),
            _ => self.truth(below).when(self.truth(below), self.truth(below)),
        }
    }

    fn int(&mut self, depth: u32) -> I32<'t> {
        let at = self.at;
        if depth == 0 {
            return match self.pick(16) {
                0..4 => at.kv(),
                4..6 => at.q(),
                6 => at.row(),
                7 => at.head(),
                8 => [at.batch(), at.kv_head(), at.q_len(), at.kv_len()][self.pick(4) as usize],
                9 => at.constant(self.number()),
                _ => at.parameter(self.number()),
            };
        }
        let (a, shallow) = (self.int(depth - 1), self.pick(depth));
        match self.pick(19) {
            0 => a + self.int(shallow),
            1 => a - self.int(shallow),
            2 => a * self.int(shallow),
            3 => a / self.int(shallow),
            4 => a % self.int(shallow),
            5 => a.min(self.int(shallow)),
            6 => a.max(self.int(shallow)),
            7 => a & self.int(shallow),
            8 => a | self.int(shallow),
            9 => a ^ self.int(shallow),
            10 => a << self.int(shallow),
            11 => a >> self.int(shallow),
            12 => -a,
            13 => !a,
            14 => a.abs(),
            15 => self.float(shallow).to_i32(),
            16 => self.truth(0).to_i32(),
            17 => a.when(self.truth(0), self.int(shallow)),
            _ => Table::new((0..self.pick(80)).map(|_| self.number())).at(a),
        }
    }

    fn float(&mut self, depth: u32) -> F32<'t> {
        if depth == 0 {
            return if self.pick(2) == 0 {
                self.at.parameter(self.real())
            } else {
                self.int(0).to_f32()
            };
        }
        let (a, shallow) = (self.float(depth - 1), self.pick(depth));
        match self.pick(15) {
            0 => a + self.float(shallow),
            1 => a - self.float(shallow),
            2 => a * self.float(shallow),
            3 => a / self.float(shallow),
            4 => a.min(self.float(shallow)),
            5 => a.max(self.float(shallow)),
            6 => -a,
            7 => a.abs(),
            8 => a.exp(),
            9 => a.ln(),
            10 => a.tanh(),
            11 => a.sqrt(),
            12 => a.floor(),
            13 => a.when(self.truth(0), self.float(shallow)),
            _ => Table::new((0..self.pick(80)).map(|_| self.real())).at(self.int(shallow)),
        }
    }
}
