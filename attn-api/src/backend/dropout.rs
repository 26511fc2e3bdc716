use std::sync::LazyLock;

use crate::expr::{Bool, Coords, Handle, I32, Trace};
use crate::ir::{Program, Scalar};
use crate::{Error, Result};

const GOLDEN: u32 = 0x9e37_79b9;
/// The multipliers of MurmurHash3's finaliser.
const MIXERS: [u32; 2] = [0x85eb_ca6b, 0xc2b2_ae35];

/// Which weights survive dropout, and what they are multiplied by.
///
/// After the softmax, a weight is multiplied by [`factor`](Self::factor) where
/// [`keep`](Self::keep) gives true, and by 0 elsewhere. The denominator and the LSE do not change.
///
/// For sequence `b`, query head `h`, query row `i` and key `j`, in wrapping 32-bit arithmetic:
///
/// ```text
/// mix(x): x ^= x >> 16; x *= 0x85ebca6b; x ^= x >> 13; x *= 0xc2b2ae35; x ^= x >> 16  (unsigned)
/// key(n) = mix(low32(seed) + mix(high32(seed) + n * 0x9e3779b9))
/// a = mix(mix(mix(key(1) + b) + h) + i)
/// w = mix(mix(key(2) + b) + h)
/// x = mix(key(3) + j) * (a | 1) + (a ^ w)
/// y = (x ^ (x >> 16)) * 0x9e3779b9                               (this shift keeps the sign)
/// keep = y >= floor(rate * 2^32) - 2^31                          (y as a signed integer)
/// ```
#[derive(Clone, Debug)]
pub struct Dropout {
    keep: Program,
    factor: f32,
}

impl Dropout {
    /// `None` for a rate of 0.
    pub(super) fn new(rate: f32, seed: u64) -> Result<Option<Self>> {
        static KEEP: LazyLock<Program> = LazyLock::new(|| Trace::record(|at| keep(at).id()));
        if !(0.0..1.0).contains(&rate) {
            let reason = format!("the rate is {rate}, but must be at least 0 and below 1");
            return Err(Error::option("dropout", reason));
        }
        if rate == 0.0 {
            return Ok(None);
        }
        let high = |n: u32| mix_word(((seed >> 32) as u32).wrapping_add(n.wrapping_mul(GOLDEN)));
        let key = |n| mix_word((seed as u32).wrapping_add(high(n))).cast_signed();
        let threshold = (f64::from(rate) * (1_u64 << 32) as f64) as i64 - (1 << 31);
        let parameters = [key(1), key(2), key(3), threshold as i32].map(Scalar::I32).to_vec();
        let factor = (1.0 - f64::from(rate)).recip() as f32;
        Ok(Some(Self { keep: Program { parameters, ..KEEP.clone() }, factor }))
    }

    /// Makes key 0 draw what key `keys` did.
    pub(super) fn skip_keys(&mut self, keys: usize) {
        let key_seed = &mut self.keep.parameters[2];
        *key_seed = Scalar::I32(key_seed.to_bits().wrapping_add(keys as u32).cast_signed());
    }

    /// Whether a weight survives. Its nodes are the same for every seed and rate, which reach it as
    /// four parameters. It reads no score, table or tensor, and six operations vary by score.
    pub fn keep(&self) -> &Program {
        &self.keep
    }

    /// `1 / (1 - rate)`.
    pub fn factor(&self) -> f32 {
        self.factor
    }
}

fn keep(at: Coords<'_>) -> Bool<'_> {
    let [row_seed, head_seed, key_seed, threshold] = [0; 4].map(|value| at.parameter(value));
    let by_head = |seed| mix(at, mix(at, at.batch() + seed) + at.head());
    let by_row = mix(at, by_head(row_seed) + at.row());
    let offset = by_row ^ by_head(head_seed);
    let x = mix(at, at.kv() + key_seed) * (by_row | at.constant(1)) + offset;
    ((x ^ (x >> at.constant(16))) * at.constant(GOLDEN.cast_signed())).ge(threshold)
}

fn mix<'t>(at: Coords<'t>, x: I32<'t>) -> I32<'t> {
    let word = |value: u32| at.constant(value.cast_signed());
    let fold = |x: I32<'t>, bits| x ^ ((x >> word(bits)) & word(u32::MAX >> bits));
    fold(fold(fold(x, 16) * word(MIXERS[0]), 13) * word(MIXERS[1]), 16)
}

fn mix_word(x: u32) -> u32 {
    let fold = |x: u32, bits: u32| x ^ (x >> bits);
    fold(fold(fold(x, 16).wrapping_mul(MIXERS[0]), 13).wrapping_mul(MIXERS[1]), 16)
}
