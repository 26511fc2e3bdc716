//! What one head sees, and what that costs.

use std::fmt;
use std::str::FromStr;

use attn_api::{Error, Result};

use crate::invalid;

/// What one head sees, before the call's other masks.
///
/// As text it is `full`, `off`, or the first tokens and the window, such as `4+512`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeadMode {
    /// Every key.
    Full,
    /// None. The head gets no work, and its output is zero.
    Off,
    /// The keys with `j < first` or `|p - j| <= window`. A causal call still hides later keys.
    #[non_exhaustive]
    Window {
        /// The first tokens, on which most models rest their spare attention.
        first: usize,
        /// The distance seen on each side.
        window: usize,
    },
}

impl HeadMode {
    /// The first tokens and a window.
    pub const fn window(first: usize, window: usize) -> Self {
        Self::Window { first, window }
    }

    /// Whether the head does any work.
    pub fn is_active(self) -> bool {
        self != Self::Off
    }

    /// The mode that sees what either sees.
    pub fn union(self, other: Self) -> Self {
        match (self.reach(), other.reach()) {
            (None, _) => other,
            (_, None) => self,
            _ if self == Self::Full || other == Self::Full => Self::Full,
            (Some(a), Some(b)) => Self::window(a[0].max(b[0]), a[1].max(b[1])),
        }
    }

    /// The widest mode that sees only what both see.
    pub fn intersection(self, other: Self) -> Self {
        match (self.reach(), other.reach()) {
            _ if self == Self::Full => other,
            (Some(a), Some(b)) => Self::window(a[0].min(b[0]), a[1].min(b[1])),
            _ => Self::Off,
        }
    }

    /// The first tokens and the window, if it is active.
    pub(super) fn reach(self) -> Option<[usize; 2]> {
        match self {
            Self::Full => Some([usize::MAX; 2]),
            Self::Off => None,
            Self::Window { first, window } => Some([first, window]),
        }
    }

    /// Its share of a full head's scores, from 0 to 1.
    pub fn cost(self, workload: Workload) -> f64 {
        let Some([first, window]) = self.reach() else { return 0.0 };
        let tokens = workload.tokens().max(1) as f64;
        let (first, window) = (first as f64, window as f64);
        let triangle = |side: f64| side.max(0.0) * (side + 1.0) / 2.0;
        let hidden_behind = tokens - 1.0 - window - first;
        match workload {
            Workload::Causal(_) => 1.0 - triangle(hidden_behind) / triangle(tokens),
            Workload::Bidirectional(_) => {
                let ahead = triangle(tokens - 1.0 - window);
                let first_ahead = triangle(first.min(tokens) - 1.0 - window);
                1.0 - (triangle(hidden_behind) + ahead - first_ahead) / (tokens * tokens)
            }
            Workload::Decode(_) => 1.0 - hidden_behind.max(0.0) / tokens,
        }
    }
}

impl fmt::Display for HeadMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.pad("full"),
            Self::Off => f.pad("off"),
            Self::Window { first, window } => f.pad(&format!("{first}+{window}")),
        }
    }
}

impl FromStr for HeadMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once('+').map(|(first, window)| (first.parse(), window.parse()));
        match numbers {
            _ if text.eq_ignore_ascii_case("full") => Ok(Self::Full),
            _ if text.eq_ignore_ascii_case("off") => Ok(Self::Off),
            // A number's own parser takes a leading `+`.
            Some((Ok(first), Ok(window))) if !text.contains("++") => {
                Ok(Self::window(first, window))
            }
            _ => invalid(
                "head mode",
                format!(
                    "`{text:.40}` is not `full`, `off`, or first tokens and a window, as in `4+512`"
                ),
            ),
        }
    }
}

/// The calls that costs are counted for, with their number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// A whole text under a causal mask.
    Causal(usize),
    /// Every token sees every other.
    Bidirectional(usize),
    /// The last token alone.
    Decode(usize),
}

impl Workload {
    fn tokens(self) -> usize {
        let (Self::Causal(tokens) | Self::Bidirectional(tokens) | Self::Decode(tokens)) = self;
        tokens
    }
}
