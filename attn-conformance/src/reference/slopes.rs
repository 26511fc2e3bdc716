//! The derivatives of a changed score. They never come from attn-api's symbolic ones: the named
//! options have theirs written out here, and a user's change is differenced in f64.

use super::Wanted;
use crate::case::Trained;
use crate::tolerance::{EXPONENT, SCORE_CHANGE, SOFTCAP, bits};

/// A step on a score's way to the softmax.
pub(super) enum Stage<'a> {
    Softcap(f64),
    /// It adds the bias at this row-major place.
    Bias(usize),
    Change {
        /// Of the score and an entry.
        apply: &'a dyn Fn(f64, f64) -> f64,
        entry: f64,
        /// The table that holds the entry, and its place there.
        read: Option<(usize, usize)>,
    },
}

/// How a score moves with each thing that it was made of.
pub(super) struct Slopes {
    /// With the scaled dot product.
    pub(super) by_dot: Wanted,
    /// With the elements of trainable tensors, each at its row-major place.
    pub(super) by_element: Vec<(Trained, usize, Wanted)>,
}

impl Slopes {
    pub(super) fn new() -> Self {
        Self { by_dot: Wanted::exactly(1.0), by_element: Vec::new() }
    }

    pub(super) fn reset(&mut self) {
        self.by_dot = Wanted::exactly(1.0);
        self.by_element.clear();
    }

    /// Applies the chain rule for one more stage, which `input` enters.
    pub(super) fn follow(&mut self, stage: Stage<'_>, input: Wanted) {
        match stage {
            Stage::Softcap(cap) => {
                // A kernel takes 1 - tanh^2, whose error does not shrink as the result does.
                let tanh = (input.value / cap).tanh();
                let drift = (input.allowed / cap).min(1.0);
                let allowed = 2.0 * (SOFTCAP + drift) + EXPONENT;
                self.multiply(Wanted { value: 1.0 - tanh * tanh, allowed });
            }
            Stage::Bias(place) => {
                self.by_element.push((Trained::Bias, place, Wanted::exactly(1.0)));
            }
            Stage::Change { apply, entry, read } => {
                self.multiply(slope(|score| apply(score, entry), input));
                if let Some((table, place)) = read {
                    let at = |score| slope(|entry| apply(score, entry), Wanted::exactly(entry));
                    let (mut own, moved) = (at(input.value), at(input.value + input.allowed));
                    own.allowed += 2.0 * (moved.value - own.value).abs();
                    self.by_element.push((Trained::Table(table), place, own));
                }
            }
        }
    }

    fn multiply(&mut self, factor: Wanted) {
        self.by_dot = self.by_dot.times(factor);
        self.by_element.iter_mut().for_each(|(.., slope)| *slope = slope.times(factor));
    }
}

/// The slope of `function` at an inexact input. Near a kink, either side's slope is allowed.
fn slope(function: impl Fn(f64) -> f64, input: Wanted) -> Wanted {
    let (x, y) = (input.value, function(input.value));
    let step = (2.0 * input.allowed).max(bits(22) * (1.0 + x.abs()));
    let (left, right) = ((y - function(x - step)) / step, (function(x + step) - y) / step);
    let value = (left + right) / 2.0;
    Wanted { value, allowed: 1.5 * (right - left).abs() + SCORE_CHANGE * (1.0 + value.abs()) }
}

impl Wanted {
    /// The product of two inexact numbers.
    pub(super) fn times(self, other: Self) -> Self {
        let allowed =
            self.allowed * (other.value.abs() + other.allowed) + self.value.abs() * other.allowed;
        Self { value: self.value * other.value, allowed }
    }
}
