//! Dropout's pattern, restated from its documented definition in unsigned arithmetic.

use crate::Position;

const GOLDEN: u32 = 0x9e37_79b9;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropout {
    pub(crate) rate: f32,
    pub(crate) seed: u64,
}

impl Dropout {
    /// What the weight at this position is multiplied by.
    pub(super) fn factor(self, at: Position) -> f64 {
        let rate = f64::from(self.rate);
        let is_kept = u64::from(self.draw(at)) >= (rate * 2_f64.powi(32)) as u64;
        if is_kept { 1.0 / (1.0 - rate) } else { 0.0 }
    }

    /// Uniform over the 32-bit numbers.
    fn draw(self, at: Position) -> u32 {
        let absorb = |start: u32, numbers: &[i64]| {
            numbers.iter().fold(start, |state, &number| mix(state.wrapping_add(number as u32)))
        };
        let halves = [self.seed >> 32, self.seed].map(|half| half as i64);
        let key = |n: u32| absorb(n.wrapping_mul(GOLDEN), &halves);
        let by_row = absorb(key(1), &[at.batch, at.head, at.row]);
        let by_head = absorb(key(2), &[at.batch, at.head]);
        let x = absorb(key(3), &[at.kv]).wrapping_mul(by_row | 1).wrapping_add(by_row ^ by_head);
        let sign_copies = if x >> 31 == 1 { 0xffff_0000 } else { 0 };
        // Adding 2^31 puts signed numbers in unsigned order.
        (x ^ (x >> 16 | sign_copies)).wrapping_mul(GOLDEN).wrapping_add(1 << 31)
    }
}

fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}
