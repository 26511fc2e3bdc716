//! Rotary position embeddings.

use std::sync::Arc;

use crate::internal::try_with_capacity;
use crate::{Error, Result};

/// Which two features turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Feature `i` with `i + width / 2`, as in GPT-NeoX and Hugging Face's Llama.
    Halves,
    /// Feature `2i` with `2i + 1`, as in GPT-J.
    Neighbours,
}

/// A rotary position embedding: at position `p`, pair `i` turns by `p * frequency[i]`.
///
/// Angles are taken in f64, so they stay accurate at any position. The values are checked when an
/// [`Append`](crate::Append) is planned.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rope {
    pairing: Pairing,
    start: usize,
    width: usize,
    frequencies: Frequencies,
}

#[derive(Clone, Debug)]
enum Frequencies {
    FromBase(f64),
    Listed(Arc<[f64]>),
}

impl Rope {
    /// Turns the first `width` features, with frequencies of `base ^ (-2i / width)`.
    pub fn new(pairing: Pairing, width: usize, base: f64) -> Self {
        Self { pairing, start: 0, width, frequencies: Frequencies::FromBase(base) }
    }

    /// Turns one pair for each frequency, which suits scaled embeddings such as Llama 3's.
    pub fn with_frequencies(pairing: Pairing, frequencies: &[f64]) -> Self {
        let width = 2 * frequencies.len();
        Self { pairing, start: 0, width, frequencies: Frequencies::Listed(frequencies.into()) }
    }

    /// Leaves the features before this one as they are. Latent attention turns only the last ones.
    pub fn starting_at(mut self, feature: usize) -> Self {
        self.start = feature;
        self
    }

    /// The frequencies, for rows of `features`.
    pub(crate) fn checked(&self, features: usize) -> Result<Arc<[f64]>> {
        let (start, width) = (self.start, self.width);
        let reason = match &self.frequencies {
            _ if width == 0 || width % 2 == 1 => {
                format!("its width is {width}, not even and above 0")
            }
            _ if start.saturating_add(width) > features => {
                format!("it turns {width} features from {start}, but a row has {features}")
            }
            Frequencies::FromBase(base) if base.is_normal() && *base > 0.0 => {
                let frequency = |pair| base.powf(-2.0 * pair as f64 / width as f64);
                return Ok((0..width / 2).map(frequency).collect());
            }
            Frequencies::FromBase(base) => format!("its base of {base} is not finite and above 0"),
            Frequencies::Listed(all) => match all.iter().find(|value| !value.is_finite()) {
                Some(value) => format!("a frequency of {value} is not finite"),
                None => return Ok(all.clone()),
            },
        };
        Err(Error::option("rope", reason))
    }

    pub(super) fn at(&self, positions: &[usize], features: usize) -> Result<Rotation> {
        let frequencies = self.checked(features)?;
        let mut cos_sin = try_with_capacity(positions.len().saturating_mul(frequencies.len()))?;
        for &position in positions {
            cos_sin.extend(frequencies.iter().map(|frequency| {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                [cos as f32, sin as f32]
            }));
        }
        let Self { pairing, start, width, .. } = *self;
        Ok(Rotation { pairing, start, width, cos_sin: Arc::new(cos_sin) })
    }
}

/// A [`Rope`] at the positions of one step's tokens.
#[derive(Clone, Debug)]
pub struct Rotation {
    pairing: Pairing,
    start: usize,
    width: usize,
    cos_sin: Arc<Vec<[f32; 2]>>,
}

impl Rotation {
    /// Which features turn together.
    pub fn pairing(&self) -> Pairing {
        self.pairing
    }

    /// The first feature that turns.
    pub fn start(&self) -> usize {
        self.start
    }

    /// The number of features that turn: even, at least 2, and inside the row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The cosine and sine for each token, and in it for each of the `width / 2` pairs.
    pub fn cos_sin(&self) -> &[[f32; 2]] {
        &self.cos_sin
    }

    pub(crate) fn features(&self, pair: usize) -> [usize; 2] {
        match self.pairing {
            Pairing::Halves => [self.start + pair, self.start + self.width / 2 + pair],
            Pairing::Neighbours => [self.start + 2 * pair, self.start + 2 * pair + 1],
        }
    }
}
